"""What validation trips say of a model's errors: how often its routes are right, and how far drivers deviate."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray, Ragged

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel

_DISTANCE_FLOOR_KM = 0.1


class Calibration(NamedTuple):
    """Nothing here refers to an edge, so it holds on another map."""

    # With x = -log_prob and the distance d between the end edges: -log_prob = w0 * x + w1 * d ** w2 * x ** w3.
    log_prob_weights: FloatArray
    # Log ratios by which the 10th percentile is lowered (row 0) and the 90th raised (row 1). A route's is a constant. A
    # query's is further to that, and has a weight for each of `compute_margin_inputs`.
    route_margins: FloatArray
    query_margins: FloatArray
    # Typical lengths of likely routes, and for each the quantiles of the detour statistic at `DETOUR_PERCENTILES`.
    detour_lengths_m: FloatArray
    detour_quantiles: FloatArray
    # A query's median over its route's. Drivers who leave the likeliest route tend to take longer.
    query_median_ratio: float = 1.0


def calibrate_log_probs(model: RouteModel, routes: Ragged, log_probs: FloatArray) -> FloatArray:
    """Maps the search's log-probabilities to calibrated ones. Routes between the same two edges keep their order."""
    if model.calibration is None:
        return log_probs
    distance_km = compute_end_distances_km(model.scorer.geometry.endpoints_km, *routes)
    return apply_log_prob_weights(model.calibration.log_prob_weights, distance_km, log_probs)


@njit(cache=True)
def compute_end_distances_km(endpoints_km: FloatArray, offsets: IntArray, edges: IntArray) -> FloatArray:
    """From the end of each route's first edge to the start of its last, plus a floor."""
    distance_km = np.full(len(offsets) - 1, _DISTANCE_FLOOR_KM)
    for row in range(len(distance_km)):
        if offsets[row] < offsets[row + 1]:
            first, last = endpoints_km[edges[offsets[row]]], endpoints_km[edges[offsets[row + 1] - 1]]
            distance_km[row] += np.hypot(first[2] - last[0], first[3] - last[1])
    return distance_km


@njit(cache=True)
def apply_log_prob_weights(weights: FloatArray, distance_km: FloatArray, log_probs: FloatArray) -> FloatArray:
    calibrated = np.empty(len(log_probs))
    for row, log_prob in enumerate(log_probs):
        x = abs(log_prob)
        calibrated[row] = 0.0 - (weights[0] * x + weights[1] * distance_km[row] ** weights[2] * x ** weights[3])
    return calibrated
