"""The probability that a recovered part is correct, by logistic regression on features of its decoding.

A part is correct if at least 90% of its length was driven, and at most 200 m of it lies over 75 m from the true route.
`python -m benchmarks.recovery_confidence fit` prints the coefficients.
"""

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray
from mobility.matching.hmm.decoder import Transition
from mobility.matching.jit import RecordArray, njit_no_alloc

FEATURE_NAMES = (
    "intercept",
    "mean_step_cost",
    "mean_ambiguity",
    "log_mean_step_length",
    "log_noise",
    "log_length",
    "root_max_detour",
    "max_detour_speed",
    "max_step_cost",
    "has_conflict",
)
NETWORK_COEFFICIENTS = (5.8802, -0.2581, -2.9884, -0.3828, -0.5757, 0.0259, 0.0171, -0.1523, -0.2602, -0.1828)
LEARNED_COEFFICIENTS = (5.4002, -0.2725, -2.9343, -0.2793, -0.3866, -0.0423, 0.015, -0.2606, -0.1475, -0.2626)

# A wrong state makes about this much of the route wrong, in addition to its own step.
_STEP_PADDING_M = 100.0
# The length feature is clipped to the range in which the coefficients were fitted.
_MIN_LENGTH_M = 100.0


@njit_no_alloc
def extract_features(
    observations: RecordArray, states: RecordArray, noise_m: float, has_conflict: bool, features: FloatArray
) -> None:
    """Fills `features` in the order of FEATURE_NAMES. Means are over the part's steps, weighted by length."""
    total_m = cost_sum = ambiguity_sum = length_sum = max_detour_m = max_speed_mps = max_cost = 0.0
    for index in range(len(observations)):
        state = states[observations[index].state]
        cost = max(state.score - states[state.previous].score if index else state.emission_cost, 0.0)
        step_m = abs(observations[index].route_m - observations[max(index - 1, 0)].route_m) + _STEP_PADDING_M
        total_m, length_sum = total_m + step_m, length_sum + step_m * step_m
        cost_sum, ambiguity_sum = cost_sum + step_m * cost, ambiguity_sum + step_m * state.ambiguity
        max_cost = max(max_cost, cost)
        if index and state.transition != Transition.HOLD:
            max_detour_m, max_speed_mps = max(max_detour_m, state.detour_m), max(max_speed_mps, state.detour_speed_mps)
    features[0], features[1], features[2] = 1.0, cost_sum / total_m, ambiguity_sum / total_m
    features[3], features[4] = np.log(length_sum / total_m), np.log(noise_m)
    features[5] = np.log(max(observations[-1].route_m - observations[0].route_m, _MIN_LENGTH_M))
    features[6], features[7], features[8], features[9] = np.sqrt(max_detour_m), max_speed_mps, max_cost, has_conflict


@njit(cache=True)
def compute_confidence(parts: RecordArray, coefficients: tuple[float, ...]) -> FloatArray:
    """Uses no matrix product, whose rounding would make a trip's result depend on its row index."""
    confidence = np.empty(len(parts))
    for index, part in enumerate(parts):
        logit = 0.0
        for feature_index, coefficient in enumerate(coefficients):
            logit += coefficient * part.features[feature_index]
        confidence[index] = 1 / (1 + np.exp(-logit))
    return confidence
