"""Fits edge times and hourly factors to timed paths. Each iteration is one sum over the partitions.

A path is expected to take `(the sum of its edges' times + a trip's overhead) * its hour's factor`. Each iteration
multiplies an edge's time by the mean ratio of observed to expected duration over its paths, with Nesterov momentum.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import FloatArray, IntArray, Ragged, make_read_only
from mobility.network.graph import Network
from mobility.routes.travel_time.edge_times import (
    HOURS_PER_WEEK,
    TimedPaths,
    TravelTimes,
    compute_hour_of_week,
    extract_timed_paths,
)
from mobility.routes.trips import Trips

# The edge times are fitted once without each fold of the trips, and once with all, in the last column.
FOLD_COUNT = 5
_COLUMN_COUNT = FOLD_COUNT + 1
_ITERATION_COUNT, _MOMENTUM = 32, 0.85
# The strength of the priors: in traversals for an edge, in seconds of driving for an hour or a road class, and in trips
# for the overhead.
_PRIOR_TRAVERSALS, _PRIOR_DRIVING_S, _PRIOR_TRIPS = 2.0, 3000.0, 50.0
# A single edge's time is skewed by signals, and its mean is needed. A trip's outliers are mostly stops.
_MAX_EDGE_RATIO, _MAX_TRIP_LOG_RATIO = 5.0, 0.4
# As a fraction of the mean duration. It binds if the trips were selected by duration.
_MAX_OVERHEAD_FRACTION = 0.1
_MIN_EDGE_S = 1e-3
# An edge's prior is proportional to its free-flow time plus this, since a short edge's time is mostly at its junction.
JUNCTION_DELAY_S = 3.0


class EdgeEvidence(NamedTuple):
    """What further training needs of earlier trips. Their weights decay at each update."""

    # For each row of `network.edges`.
    traversals: FloatArray
    # For each hour of the week.
    driving_s: FloatArray
    # `edge_s` spreads the overhead over the edges. A trip takes `driving_fraction * their sum + overhead_s`.
    driving_fraction: float
    overhead_s: float


class EdgeFit(NamedTuple):
    travel_times: TravelTimes
    # Folds by edges: the times fitted without each fold. In an update they have the new trips' overall scale, so that
    # the correction does not learn again the drift that the average takes up.
    fold_edge_s: FloatArray
    evidence: EdgeEvidence


class _Paths(NamedTuple):
    """Timed paths over rows of `network.edges`."""

    edges: Ragged
    fractions: FloatArray
    duration_s: FloatArray
    hours: IntArray
    folds: IntArray


class _Parameters(NamedTuple):
    # Rows of `network.edges` by `_COLUMN_COUNT`.
    edge_s: FloatArray
    hour_factor: FloatArray
    overhead_s: float


class _Sums(NamedTuple):
    # Laid out like `edge_s`: the sum of the residuals, or of ones, of the paths over each edge.
    edges: FloatArray
    # For each hour, the clipped observed time and the time expected without the hour's factor.
    hours: FloatArray
    # Over paths of several edges, with residual r and expected time b: the sums of 1, r, b, 1/b, r/b and 1/b^2.
    trips: FloatArray

    def merge(self, other: _Sums) -> _Sums:
        return _Sums(*map(np.add, self, other, strict=True))


def get_folds(timed: TimedPaths) -> IntArray:
    return (timed.keys % FOLD_COUNT).astype(np.int64)


def fit_edge_times(
    network: Network,
    partitions: Partitions[Trips],
    time_zone: str | None,
    previous: tuple[TravelTimes, EdgeEvidence] | None = None,
) -> EdgeFit | None:
    """Returns None if no trip has a duration. The result is averaged with `previous`, weighted by the evidence.

    An edge with few traversals is shrunk toward its road class, and an hour of the week toward its hour of the day.
    """
    paths, row_count = partitions.map(_extract_paths, (network, time_zone)), network.edges.num_rows
    initial_s = (
        network.free_flow_time_s + JUNCTION_DELAY_S * (network.length_m > 0) if previous is None else previous[0].edge_s
    )
    prior_s = np.maximum(initial_s[:row_count], _MIN_EDGE_S)
    prior_factor = np.ones(HOURS_PER_WEEK) if previous is None else previous[0].hour_factor[:HOURS_PER_WEEK]
    parameters = _Parameters(_repeat_columns(prior_s), prior_factor.astype(float), 0.0)
    traversals, hour_sums, _ = paths.reduce(partial(_sum_residuals, is_counting=True), parameters, _Sums.merge)
    if not hour_sums.any():
        return None
    prior_s = prior_s * hour_sums[0].sum() / (hour_sums[1] @ prior_factor)
    edge_s, hour_factor, overhead_s = _iterate(paths, network.road_class[:row_count], traversals, prior_s, prior_factor)

    _, (observed_s, driving_s), trip_sums = paths.reduce(
        _sum_residuals, _Parameters(edge_s, hour_factor, overhead_s), _Sums.merge
    )
    driving_fraction = 1 - overhead_s * trip_sums[0] / driving_s.sum()
    edge_s = edge_s * (observed_s.sum() / (driving_s @ hour_factor) / driving_fraction)
    evidence = EdgeEvidence(traversals[:, -1].astype(np.float32), driving_s, float(driving_fraction), overhead_s)
    held_out_traversals = traversals[:, -1:] - traversals
    total_s = np.vdot(held_out_traversals, edge_s) * (driving_s @ hour_factor)
    if previous is not None:
        old_times, old = previous
        edge_s = _average(old_times.edge_s[:row_count, None], old.traversals[:, None], edge_s, traversals)
        hour_factor = _average(prior_factor, old.driving_s, hour_factor, driving_s)
        overhead = _average(np.array(old[2:]), np.array(old.driving_s.sum()), np.array(evidence[2:]), driving_s.sum())
        evidence = EdgeEvidence(old.traversals + evidence.traversals, old.driving_s + driving_s, *overhead.tolist())
    drift = float(total_s / (np.vdot(held_out_traversals, edge_s) * (driving_s @ hour_factor)))
    edge_s = np.ascontiguousarray((edge_s[network.edge_rows] * (network.length_m > 0)[:, None]).T, float)
    hour_factor = np.append(hour_factor, np.average(hour_factor, weights=evidence.driving_s))
    return EdgeFit(TravelTimes(edge_s[-1].copy(), hour_factor), drift * edge_s[:-1], evidence)


def _iterate(
    paths: Partitions[_Paths],
    road_class: IntArray,
    traversals: FloatArray,
    prior_s: FloatArray,
    prior_factor: FloatArray,
) -> _Parameters:
    fitted = lookahead = _Parameters(_repeat_columns(prior_s), prior_factor.astype(float), 0.0)
    for _ in range(_ITERATION_COUNT):
        sums = paths.reduce(_sum_residuals, lookahead, _Sums.merge)
        total_s = (traversals + sums.edges) * lookahead.edge_s
        actual_s, expected_s = (np.bincount(road_class, each) for each in (total_s[:, -1], traversals[:, -1] * prior_s))
        prior_s = prior_s * _compute_shrunk_ratio(actual_s, expected_s, 1.0)[road_class]
        edge_s = (total_s + _PRIOR_TRAVERSALS * prior_s[:, None]) / (traversals + _PRIOR_TRAVERSALS)
        hour_factor = _fit_hour_factor(sums.hours[0], sums.hours[1], prior_factor)
        overhead_s = _step_overhead(lookahead.overhead_s, *sums.trips)
        lookahead = _Parameters(
            (edge_s * (edge_s / fitted.edge_s) ** _MOMENTUM).astype(np.float32),
            hour_factor,
            max(overhead_s + _MOMENTUM * (overhead_s - fitted.overhead_s), 0.0),
        )
        fitted = _Parameters(edge_s.astype(np.float32), hour_factor, overhead_s)
    return fitted


def _fit_hour_factor(observed_s: FloatArray, driving_s: FloatArray, prior_factor: FloatArray) -> FloatArray:
    """The mean factor stays that of `prior_factor`, so that only the edges carry the overall scale."""
    expected_s = driving_s * prior_factor
    observed_s = observed_s * expected_s.sum() / observed_s.sum()
    daily = _compute_shrunk_ratio(observed_s.reshape(7, 24).sum(axis=0), expected_s.reshape(7, 24).sum(axis=0), 1.0)
    return prior_factor * _compute_shrunk_ratio(observed_s, expected_s, np.tile(daily, 7))


def _step_overhead(
    overhead_s: float,
    count: float,
    residual_sum: float,
    total_s: float,
    inverse_sum: float,
    product_sum: float,
    square_sum: float,
) -> float:
    """A gradient step on the part of the residuals that a change of the overall scale cannot remove."""
    if not count:
        return 0.0
    step_s = (product_sum - residual_sum * inverse_sum / count) / (square_sum * (1 + _PRIOR_TRIPS / count))
    return float(np.clip(overhead_s + step_s / 2, 0, _MAX_OVERHEAD_FRACTION * total_s / count))


def _compute_shrunk_ratio(observed_s: FloatArray, expected_s: FloatArray, prior: FloatArray | float) -> FloatArray:
    return (observed_s + _PRIOR_DRIVING_S * prior) / (expected_s + _PRIOR_DRIVING_S)


def _average(old: FloatArray, old_weights: FloatArray, new: FloatArray, new_weights: FloatArray) -> FloatArray:
    """A weighted mean, which is `new` where both weights are 0."""
    return new + (old - new) * old_weights / np.maximum(old_weights + new_weights, 1e-9)


def _repeat_columns(edge_s: FloatArray) -> FloatArray:
    return edge_s.astype(np.float32)[:, None].repeat(_COLUMN_COUNT, axis=1)


def _extract_paths(shared: tuple[Network, str | None], trips: Trips) -> _Paths:
    network, time_zone = shared
    timed = extract_timed_paths(network, trips, time_zone)
    edges, fractions = timed.paths.edges, timed.paths.compute_driven_fractions().astype(np.float32)
    rows = Ragged(edges.offsets, network.edge_rows[edges.values].astype(np.int32))
    return _Paths(rows, fractions, timed.duration_s, compute_hour_of_week(timed.start_s), get_folds(timed))


def _sum_residuals(parameters: _Parameters, paths: _Paths, *, is_counting: bool = False) -> _Sums:
    return _Sums(*_accumulate(make_read_only(parameters), make_read_only(paths), is_counting))


@njit(cache=True, nogil=True)
def _accumulate(parameters: _Parameters, paths: _Paths, is_counting: bool) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The fields of `_Sums`. If `is_counting`, each residual counts as 1 and the observed times are not clipped."""
    edge_sums, hour_sums, trip_sums = np.zeros_like(parameters.edge_s), np.zeros((2, HOURS_PER_WEEK)), np.zeros(6)
    (offsets, edges), fractions = paths.edges, paths.fractions
    base_s, residuals = np.zeros(_COLUMN_COUNT, np.float32), np.zeros(_COLUMN_COUNT, np.float32)
    for path in range(len(offsets) - 1):
        is_trip, hour = offsets[path + 1] - offsets[path] > 1, paths.hours[path]
        base_s[:] = parameters.overhead_s * is_trip
        for index in range(offsets[path], offsets[path + 1]):
            for column in range(_COLUMN_COUNT):
                base_s[column] += fractions[index] * parameters.edge_s[edges[index], column]
        for column in range(_COLUMN_COUNT):
            ratio = paths.duration_s[path] / (base_s[column] * parameters.hour_factor[hour])
            residuals[column] = 1.0 if is_counting else _compute_residual(ratio, is_trip)
        residuals[paths.folds[path]] = 0
        for index in range(offsets[path], offsets[path + 1]):
            for column in range(_COLUMN_COUNT):
                edge_sums[edges[index], column] += fractions[index] * residuals[column]
        residual, driving_s = residuals[-1], base_s[-1]
        clipped_s = (1 + residual) * driving_s * parameters.hour_factor[hour]
        hour_sums[0, hour] += paths.duration_s[path] if is_counting else clipped_s
        hour_sums[1, hour] += driving_s
        if is_trip:
            # The floor keeps a few very short trips from deciding the overhead.
            inverse = 1 / max(driving_s, 60.0)
            for item, term in enumerate(
                (1.0, 1.0 * residual, 1.0 * driving_s, inverse, residual * inverse, inverse**2)
            ):
                trip_sums[item] += term
    return edge_sums, hour_sums, trip_sums


@njit(cache=True, inline="always")
def _compute_residual(ratio: float, is_trip: bool) -> float:
    if is_trip:
        return min(max(np.log(ratio), -_MAX_TRIP_LOG_RATIO), _MAX_TRIP_LOG_RATIO)
    return min(max(ratio, 1 / _MAX_EDGE_RATIO), _MAX_EDGE_RATIO) - 1
