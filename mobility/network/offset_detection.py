"""Detects a systematic offset between points and the roads, which snapping and matching would treat as noise.

A correction is tested with a likelihood ratio. Each corrected point's distance to the nearest road is ranked among
those of reference points around it. If the correction is wrong, the ranks are uniform, whatever the local road density
and however far from the roads the original points lie. If it is right, they are low.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from mobility.geo.gcj02 import from_gcj02, is_near_china, to_gcj02
from mobility.geo.spatial_index import SegmentGrid, compute_edge_distances_m
from mobility.kernels.arrays import FloatArray
from mobility.network.graph import Network

ON_ROAD_DISTANCE_M = 15.0
# GPS fixes without an offset exceed this share. Random points in a dense city reach about half.
ALIGNED_ON_ROAD_SHARE = 0.75
# Fewer points cannot reach `_MIN_LOG_LIKELIHOOD_RATIO`.
MIN_POINT_COUNT = 5

# By Markov's inequality, independent points pass a wrong correction with a probability below 1e-4. The bound is loose.
_MIN_LOG_LIKELIHOOD_RATIO = np.log(1e4)
_MIN_ON_ROAD_GAIN = 1.5
# A network may lack the roads of many points, so a known datum need not put most of them on a road.
_MIN_DATUM_ON_ROAD_SHARE, _MIN_SHIFT_ON_ROAD_SHARE = 0.2, 0.6

_REFERENCE_COUNT, _REFERENCE_RADIUS_M, _MAX_RANKED_DISTANCE_M = 31, 500.0, 30.0
# Models of the rank, scaled to [0, 1], of a point without an offset: a mixture of an exponential and a uniform
# distribution. The rows describe accurate fixes, noisy fixes or dense roads, and a network that lacks most roads.
_MODEL_PRIORS, _MODEL_SCALES, _MODEL_INLIER_SHARES = np.array([[0.8, 0.1, 0.95], [0.1, 0.3, 0.9], [0.1, 0.1, 0.3]]).T
_COLLINEAR_TOLERANCE_M, _MAX_COLLINEAR_WEIGHT = 30.0, 4.0

_MAX_SHIFT_M, _COARSE_STEP_M, _FINE_STEP_M = 1000.0, 20.0, 4.0
_MIN_SHIFT_SEARCH_POINT_COUNT = 100
# For each round of the coarse search: the number of points evaluated, and the number of shifts kept.
_SEARCH_ROUNDS = ((8, 1000), (24, 100), (100, 1))


class OffsetCause(Enum):
    POINTS_IN_GCJ02 = auto()
    NETWORK_IN_GCJ02 = auto()
    UNKNOWN = auto()


class CoordinateOffset(NamedTuple):
    """The displacement of the points from their roads, and the share of points on a road with and without it."""

    cause: OffsetCause
    east_m: float
    north_m: float
    on_road_share: float
    corrected_on_road_share: float

    @property
    def length_m(self) -> float:
        return float(np.hypot(self.east_m, self.north_m))


def detect_offset(network: Network, lon: FloatArray, lat: FloatArray) -> CoordinateOffset | None:
    """Tests GCJ-02 in both directions, then any shift of up to 1 km. Takes distinct points in random order."""
    if len(lon) < MIN_POINT_COUNT:
        return None
    grid, points_m = network.segment_index, np.stack(network.projection.to_metres(lon, lat))
    if _compute_on_road_share(grid, points_m) >= ALIGNED_ON_ROAD_SHARE:
        return None
    if is_near_china(lon, lat).any():
        for cause, convert in (OffsetCause.POINTS_IN_GCJ02, from_gcj02), (OffsetCause.NETWORK_IN_GCJ02, to_gcj02):
            corrected_m = np.stack(network.projection.to_metres(*convert(lon, lat)))
            if offset := _evaluate_correction(grid, points_m, corrected_m, cause):
                return offset
    if len(lon) < _MIN_SHIFT_SEARCH_POINT_COUNT:
        return None
    return _evaluate_correction(grid, points_m, points_m + _find_best_shift_m(grid, points_m), OffsetCause.UNKNOWN)


def _evaluate_correction(
    grid: SegmentGrid, points_m: FloatArray, corrected_m: FloatArray, cause: OffsetCause
) -> CoordinateOffset | None:
    """Returns the offset if `corrected_m` fits the roads significantly better than both chance and `points_m`."""
    min_share, threshold = _MIN_DATUM_ON_ROAD_SHARE, _MIN_LOG_LIKELIHOOD_RATIO
    if cause is OffsetCause.UNKNOWN:
        # Bonferroni correction: this shift is the best of a whole lattice.
        min_share, threshold = _MIN_SHIFT_ON_ROAD_SHARE, threshold + np.log(_COARSE_SHIFTS_M.shape[1])
    share, corrected_share = _compute_on_road_share(grid, points_m), _compute_on_road_share(grid, corrected_m)
    if corrected_share < max(_MIN_ON_ROAD_GAIN * share, min_share):
        return None
    weights = _compute_independence_weights(points_m)
    log_ratio = _compute_log_likelihood_ratio(grid, corrected_m, weights)
    if log_ratio < threshold or log_ratio - _compute_log_likelihood_ratio(grid, points_m, weights) < threshold:
        return None
    east_m, north_m = np.median(points_m - corrected_m, axis=1).tolist()
    return CoordinateOffset(cause, east_m, north_m, share, corrected_share)


def _compute_log_likelihood_ratio(grid: SegmentGrid, points_m: FloatArray, weights: FloatArray) -> float:
    """Compares the hypothesis that the points lie on roads with the hypothesis that they are placed at random."""
    distances_m = _compute_distances_m(grid, points_m, _MAX_RANKED_DISTANCE_M)[:, None]
    references_m = points_m[:, :, None] + _REFERENCE_SHIFTS_M[:, None, :]
    reference_distances_m = _compute_distances_m(grid, references_m, _MAX_RANKED_DISTANCE_M)
    # A rank is an interval, which ties widen.
    lower = (reference_distances_m < distances_m).sum(axis=1, keepdims=True) / (_REFERENCE_COUNT + 1)
    upper = ((reference_distances_m <= distances_m).sum(axis=1, keepdims=True) + 1) / (_REFERENCE_COUNT + 1)
    inlier_mass = (np.exp(-lower / _MODEL_SCALES) - np.exp(-upper / _MODEL_SCALES)) / -np.expm1(-1 / _MODEL_SCALES)
    densities = _MODEL_INLIER_SHARES * inlier_mass / (upper - lower) + 1 - _MODEL_INLIER_SHARES
    return float(np.logaddexp.reduce(np.log(_MODEL_PRIORS) + weights @ np.log(densities)))


def _compute_independence_weights(points_m: FloatArray) -> FloatArray:
    """Limits the total weight of collinear points: one coincidence moves all of them onto a parallel road."""
    angles = np.radians(np.arange(180))
    lateral_m = np.column_stack([np.cos(angles), np.sin(angles)]) @ points_m
    # Disjoint value ranges let one sorted array serve all directions.
    lateral_m += np.arange(len(angles))[:, None] * (np.ptp(lateral_m) + 2 * _COLLINEAR_TOLERANCE_M)
    sorted_m = np.sort(lateral_m, axis=1).ravel()
    starts, ends = sorted_m.searchsorted([lateral_m - _COLLINEAR_TOLERANCE_M, lateral_m + _COLLINEAR_TOLERANCE_M])
    return np.minimum(_MAX_COLLINEAR_WEIGHT / (ends - starts).max(axis=0), 1.0)


def _find_best_shift_m(grid: SegmentGrid, points_m: FloatArray) -> FloatArray:
    """Searches a coarse lattice by successive elimination, then a fine lattice around the best shift."""
    shifts_m = _COARSE_SHIFTS_M
    for point_count, shift_count in _SEARCH_ROUNDS:
        shifts_m = _select_shifts_m(grid, points_m[:, :point_count], shifts_m, ON_ROAD_DISTANCE_M, shift_count)
    shifts_m = shifts_m + _build_lattice_m(_COARSE_STEP_M, _FINE_STEP_M)
    return _select_shifts_m(grid, points_m[:, :_MIN_SHIFT_SEARCH_POINT_COUNT], shifts_m, ON_ROAD_DISTANCE_M / 2, 1)


def _select_shifts_m(
    grid: SegmentGrid, points_m: FloatArray, shifts_m: FloatArray, limit_m: float, shift_count: int
) -> FloatArray:
    """Keeps, in order, the `shift_count` shifts that move the most points to within `limit_m` of a road."""
    distances_m = _compute_distances_m(grid, points_m[:, :, None] + shifts_m[:, None, :], limit_m)
    return shifts_m[:, np.sort(np.argsort(-np.isfinite(distances_m).sum(axis=0), kind="stable")[:shift_count])]


def _compute_on_road_share(grid: SegmentGrid, points_m: FloatArray) -> float:
    return float(np.isfinite(_compute_distances_m(grid, points_m, ON_ROAD_DISTANCE_M)).mean())


def _compute_distances_m(grid: SegmentGrid, points_m: FloatArray, limit_m: float) -> FloatArray:
    """`points_m` has any shape, with x and y along its first axis."""
    x_m, y_m = np.ascontiguousarray(points_m).reshape(2, -1)
    return compute_edge_distances_m(grid, x_m, y_m, limit_m).reshape(points_m.shape[1:])


def _build_lattice_m(radius_m: float, step_m: float) -> FloatArray:
    """Lattice points within `radius_m`, shortest first: on a street grid many shifts tie, and the shortest must win."""
    steps_m = np.arange(-radius_m, radius_m + 1, step_m)
    shifts_m = np.stack(np.meshgrid(steps_m, steps_m)).reshape(2, -1)
    lengths_m = np.hypot(*shifts_m)
    return shifts_m[:, np.argsort(lengths_m, kind="stable")[: np.count_nonzero(lengths_m <= radius_m)]]


def _build_spiral_m(point_count: int, radius_m: float) -> FloatArray:
    """Vogel's spiral, which covers a disc evenly and aligns with no street grid."""
    indices = np.arange(1, point_count + 1)
    angles = indices * np.pi * (3 - np.sqrt(5))
    return radius_m * np.sqrt(indices / point_count) * np.stack([np.cos(angles), np.sin(angles)])


_COARSE_SHIFTS_M = _build_lattice_m(_MAX_SHIFT_M, _COARSE_STEP_M)
_REFERENCE_SHIFTS_M = _build_spiral_m(_REFERENCE_COUNT, _REFERENCE_RADIUS_M)
