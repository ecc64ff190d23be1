"""The detour score: a statistic of a route's deviation, as a percentile among validation trips of similar length."""

import numpy as np

from mobility.kernels.arrays import FloatArray
from mobility.routes.calibration import Calibration
from mobility.routes.detours.comparison import RouteComparison

DETOUR_PERCENTILES = np.append(np.arange(99.0), [99.0, 99.5])
# Extra length multiplies the statistic by up to exp(_LENGTH_WEIGHT), and has most of that effect at a log ratio of
# `_LENGTH_SCALE`. Beyond it, improbability alone separates a long way round from a usual one such as a motorway.
_LENGTH_WEIGHT, _LENGTH_SCALE, _LENGTH_FLOOR_M = 4.0, 0.12, 100.0
# Where the likeliest route is itself unlikely, drivers vary more.
_UNCERTAINTY_EXPONENT = 0.45
_MAX_GROUP_COUNT, _MIN_GROUP_SIZE = 8, 400


def compute_detour_statistics(comparison: RouteComparison) -> FloatArray:
    """0 for the likely route, and greater for a less probable or longer one. NaN if there is no likely route."""
    log_ratio = np.log((comparison.length_m + _LENGTH_FLOOR_M) / (comparison.likely_length_m + _LENGTH_FLOOR_M))
    length_factor = np.exp(_LENGTH_WEIGHT * np.tanh(np.maximum(log_ratio, 0) / _LENGTH_SCALE))
    excess = (1 + np.maximum(comparison.log_prob_gaps, 0)) * length_factor - 1
    return excess / (1 - comparison.likely_log_probs) ** _UNCERTAINTY_EXPONENT


def fit_detour_quantiles(comparison: RouteComparison) -> tuple[FloatArray, FloatArray]:
    """`detour_lengths_m` and `detour_quantiles`, from equal groups of trips by the length of the likely route."""
    statistics, length_m = compute_detour_statistics(comparison), comparison.likely_length_m
    rows = np.flatnonzero(np.isfinite(statistics))
    if not len(rows):
        return np.zeros(0), np.zeros((0, len(DETOUR_PERCENTILES)))
    group_count = min(max(len(rows) // _MIN_GROUP_SIZE, 1), _MAX_GROUP_COUNT)
    groups = np.array_split(rows[np.argsort(length_m[rows], kind="stable")], group_count)
    quantiles = [np.percentile(statistics[group], DETOUR_PERCENTILES) for group in groups]
    return np.array([np.median(length_m[group]) for group in groups]), np.array(quantiles)


def compute_detour_scores(calibration: Calibration | None, comparison: RouteComparison) -> FloatArray:
    """The percentage of comparable trips that deviate less, interpolated between the two groups nearest in length."""
    statistics = compute_detour_statistics(comparison)
    if calibration is None or not len(calibration.detour_lengths_m):
        return np.full(len(statistics), np.nan)
    lengths_m, scores = calibration.detour_lengths_m, np.zeros(len(statistics))
    positions = np.interp(comparison.likely_length_m, lengths_m, np.arange(len(lengths_m)))
    for group, quantiles in enumerate(calibration.detour_quantiles):
        scores += np.maximum(1 - np.abs(positions - group), 0) * _compute_percentiles(statistics, quantiles)
    return np.where(np.isnan(statistics), np.nan, scores)


def _compute_percentiles(statistics: FloatArray, quantiles: FloatArray) -> FloatArray:
    """Past the last quantile, the result approaches 100 as for a Pareto tail, so routes keep their order."""
    last = DETOUR_PERCENTILES[-1]
    tail = 100 - (100 - last) * (1 + quantiles[-1]) / (1 + statistics)
    percentiles = np.where(statistics > quantiles[-1], tail, np.interp(statistics, quantiles, DETOUR_PERCENTILES))
    return np.where(statistics > 0, percentiles, 0.0)
