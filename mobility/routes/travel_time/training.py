"""Learns travel times from partitions of trips. The driver holds per-edge sums and a bounded sample."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans

from mobility.execution.executor import Executor
from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import FloatArray, make_read_only
from mobility.kernels.keyed_sums import KeyedSums
from mobility.network.graph import Network
from mobility.routes.travel_time.congestion import Congestion
from mobility.routes.travel_time.correction_fit import Examples, fit_correction
from mobility.routes.travel_time.duration_model import Correction, DurationModel, sum_trip_delays
from mobility.routes.travel_time.edge_fit import FOLD_COUNT, EdgeFit, fit_edge_times, get_folds
from mobility.routes.travel_time.edge_times import HOURS_PER_WEEK, TimedPaths, TravelTimes, extract_timed_trips
from mobility.routes.travel_time.features import (
    FeatureSources,
    build_edge_table,
    compute_edge_centres_km,
    compute_features,
)
from mobility.routes.trips import Trips

MAX_CORRECTION_TRIPS = 100_000
_MAX_ZONE_COUNT, _TRIPS_PER_ZONE, _ZONE_SAMPLE_SIZE = 64, 300, 5000
_HASH_RANGE = 2**32


class _FoldInputs(NamedTuple):
    fit: EdgeFit
    edge_table: FloatArray
    zone_count: int


def fit_travel_times(
    network: Network,
    partitions: Partitions[Trips],
    time_zone: str | None,
    executor: Executor,
    *,
    previous: tuple[TravelTimes, DurationModel | None] | None = None,
    decay: float = 1.0,
) -> tuple[TravelTimes, DurationModel | None]:
    """The second item is None if no trip has a duration. `decay` multiplies the weight of the trips behind `previous`.

    The correction sees each trip's time under edge times that were fitted without it, as a query's would be.
    """
    old_times, old = previous or (TravelTimes(network.free_flow_time_s, np.ones(HOURS_PER_WEEK + 1)), None)
    old_evidence = old and old.evidence._replace(
        traversals=old.evidence.traversals * np.float32(decay), driving_s=old.evidence.driving_s * decay
    )
    fit = fit_edge_times(network, partitions, time_zone, old_evidence and (old_times, old_evidence))
    trips = partitions.map(_extract_trips, (network, time_zone))
    trip_count = trips.reduce(_count_trips, None)
    if fit is None or not trip_count:
        return (old_times if fit is None else fit.travel_times), old
    new_weight = 1 - old_evidence.driving_s.sum() / fit.evidence.driving_s.sum() if old_evidence else 1.0
    # A correction that most of the evidence is new to starts again, with new zones and feature ranges.
    old = old if new_weight <= 0.5 else None
    zone_centres = old.zone_centres if old else _choose_zone_centres(network, fit, trip_count)

    # A training trip must not count toward the popularity of its own edges.
    training_table = build_edge_table(network, np.maximum(fit.evidence.traversals - 1, 0), zone_centres)
    inputs = _FoldInputs(fit, training_table, len(zone_centres))
    congestion = Congestion.from_delays(trips.reduce(_sum_delays, inputs, KeyedSums.merge), len(zone_centres))
    examples = trips.reduce(_build_examples, (inputs, congestion, MAX_CORRECTION_TRIPS / trip_count), Examples.merge)
    [correction] = executor.map_tasks(_fit_correction, examples, [(old and old.correction, float(new_weight))])
    edge_table = build_edge_table(network, fit.evidence.traversals, zone_centres)
    congestion = (old.congestion.overlay(congestion) if old else congestion).keep_latest()
    return fit.travel_times, DurationModel(correction, edge_table, zone_centres, congestion, fit.evidence)


def _choose_zone_centres(network: Network, fit: EdgeFit, trip_count: int) -> FloatArray:
    """Zones by lon and lat: k-means over the edges, weighted by the time driven on them."""
    row_count, rng = network.edges.num_rows, np.random.default_rng(0)
    weights = fit.evidence.traversals * fit.travel_times.edge_s[:row_count]
    points_km = compute_edge_centres_km(network)[rng.choice(row_count, _ZONE_SAMPLE_SIZE, p=weights / weights.sum())]
    centres_km, _ = kmeans(points_km, min(1 + trip_count // _TRIPS_PER_ZONE, _MAX_ZONE_COUNT), iter=1, rng=rng)
    return np.column_stack(network.projection.to_degrees(*(1000 * centres_km.T)))


def _extract_trips(shared: tuple[Network, str | None], trips: Trips) -> TimedPaths:
    return extract_timed_trips(shared[0], trips, shared[1])


def _count_trips(_: None, trips: TimedPaths) -> int:
    return len(trips.keys)


def _iter_folds(fit: EdgeFit, trips: TimedPaths) -> Iterator[tuple[TimedPaths, TravelTimes]]:
    """Each fold's trips, and the times that were fitted without them."""
    folds = get_folds(trips)
    for fold in range(FOLD_COUNT):
        yield trips.take(np.flatnonzero(folds == fold)), fit.travel_times._replace(edge_s=fit.fold_edge_s[fold])


def _sum_delays(inputs: _FoldInputs, trips: TimedPaths) -> KeyedSums:
    parts = (
        sum_trip_delays(fold, times, inputs.fit.evidence, inputs.edge_table, inputs.zone_count)
        for fold, times in _iter_folds(inputs.fit, trips)
    )
    return reduce(KeyedSums.merge, parts)


def _build_examples(shared: tuple[_FoldInputs, Congestion, float], trips: TimedPaths) -> Examples:
    """Trips are sampled by their keys, so that the sample does not depend on the partitions."""
    inputs, congestion, fraction = shared
    trips, parts = trips.take(np.flatnonzero(trips.keys // _HASH_RANGE < fraction * _HASH_RANGE)), []
    for fold, times in _iter_folds(inputs.fit, trips):
        sources = make_read_only(FeatureSources(inputs.edge_table, *times, congestion))
        features, base_s = compute_features(sources, fold.paths, fold.start_s)
        parts.append(Examples(features, base_s * times.hour_factor[-1], fold.duration_s))
    return reduce(Examples.merge, parts)


def _fit_correction(examples: Examples, continuation: tuple[Correction | None, float]) -> Correction:
    return fit_correction(examples, *continuation)
