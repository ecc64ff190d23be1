"""Evaluates recovery: downsamples dense GPS, matches the remaining fixes, and compares with reference routes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.matching.matcher import Matcher
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes, get_end_edges, project_onto_edges
from mobility.routes.evaluation.metrics import EdgeIntervals, Overlap, compute_interval_overlap
from mobility.tables.columns import get_floats

CONFIDENCE_GROUP_COUNT = 5


class TripRoutes(NamedTuple):
    """The routes of `trip_count` trips. A trip may have any number of parts."""

    parts: PartialRoutes
    trip_indices: IntArray
    trip_count: int

    @classmethod
    def from_table(cls, network: Network, routes: pa.Table, trip_count: int) -> TripRoutes:
        """The table's `trip_id` must be a trip index."""
        return cls(PartialRoutes.from_table(network, routes), routes["trip_id"].to_numpy(), trip_count)

    def count_edges(self) -> FloatArray:
        return np.bincount(self.trip_indices, self.parts.edges.sizes, self.trip_count)

    def extend_to_whole_edges(self) -> TripRoutes:
        return self._replace(parts=PartialRoutes.from_whole_edges(self.parts.edges))

    def trim_to_fixes(self, network: Network, gps: pa.Table) -> TripRoutes:
        """Cuts whole end edges where each trip's first and last fix project onto them.

        `gps` has trip indices, and a fix for every trip. Ends that already have an offset are kept.
        """
        gps, parts = downsample_fixes(gps, np.inf), self.parts
        fix_trips, rows = gps["trip_id"].to_numpy(), np.flatnonzero(parts.edges.sizes)
        lon, lat, (first_edges, last_edges) = get_floats(gps, "lon"), get_floats(gps, "lat"), get_end_edges(parts.edges)
        starts, ends = parts.start_fractions.copy(), parts.end_fractions.copy()
        for fractions, whole_fraction, edges, step in ((starts, 0, first_edges, 1), (ends, 1, last_edges, -1)):
            trips, indices = np.unique(self.trip_indices[rows[::step]], return_index=True)
            end_rows = rows[::step][indices]
            fixes = np.searchsorted(fix_trips, trips) if step == 1 else np.searchsorted(fix_trips, trips, "right") - 1
            projected = project_onto_edges(network, edges[end_rows], lon[fixes], lat[fixes])
            fractions[end_rows] = np.where(fractions[end_rows] == whole_fraction, projected, fractions[end_rows])
        return self._replace(parts=PartialRoutes(parts.edges, starts, ends))

    def compute_overlap(self, network: Network, reference: TripRoutes) -> Overlap:
        """Precision and recall for each trip, over the driven parts of all its routes."""
        recovered_intervals, reference_intervals = (
            EdgeIntervals(trip_indices[parts.edges.row_indices], parts.edges.values, *parts.compute_intervals())
            for parts, trip_indices, _ in (self, reference)
        )
        return compute_interval_overlap(network, self.trip_count, recovered_intervals, reference_intervals)


def downsample_fixes(gps: pa.Table, interval_s: float) -> pa.Table:
    """Keeps each trip's first fix, each fix that is `interval_s` or more after the previous kept one, and its last."""
    gps = gps.take(pc.sort_indices(gps, [("trip_id", "ascending"), ("time", "ascending")])).combine_chunks()
    trips = gps["trip_id"].combine_chunks().dictionary_encode().indices.to_numpy()
    return gps.filter(_select_fixes(trips, get_floats(gps, "time"), float(interval_s)))


@njit(cache=True)
def _select_fixes(trips: IntArray, time_s: FloatArray, interval_s: float) -> BoolArray:
    is_kept, previous_s = np.zeros(len(trips), np.bool_), 0.0
    for index in range(len(trips)):
        is_endpoint = index == 0 or index == len(trips) - 1 or trips[index - 1] != trips[index + 1]
        if is_endpoint or time_s[index] - previous_s >= interval_s:
            is_kept[index], previous_s = True, time_s[index]
    return is_kept


def index_fixes(gps: pa.Table, trip_indices: IntArray) -> pa.Table:
    """The fixes that have a time, a position and a trip index other than -1, with that index as `trip_id`."""
    table = gps.select(["time", "lon", "lat"]).append_column("trip_id", pa.array(trip_indices, pa.int64()))
    return table.filter(
        (trip_indices >= 0) & np.isfinite(get_floats(gps, "time") + get_floats(gps, "lon") + get_floats(gps, "lat"))
    )


def compute_trip_confidence(routes: pa.Table, trip_count: int) -> FloatArray:
    """The length-weighted mean over each trip's parts. The table's `trip_id` must be a trip index."""
    trips = routes["trip_id"].to_numpy()
    length_m, confidence = (np.nan_to_num(get_floats(routes, name)) for name in ("length_m", "confidence"))
    total_m = np.bincount(trips, length_m, trip_count)
    return np.bincount(trips, length_m * confidence, trip_count) / np.maximum(total_m, 1e-9)


def evaluate_intervals(
    matchers: Mapping[str, Matcher], gps: pa.Table, reference: TripRoutes, intervals_s: Sequence[float]
) -> list[dict[str, Any]]:
    """For each interval, each matcher's scores in percent. `gps` is a result of `index_fixes`."""
    results = []
    for interval_s in intervals_s:
        sparse = downsample_fixes(gps, interval_s)
        scores = {name: _evaluate_matcher(matcher, sparse, reference) for name, matcher in matchers.items()}
        results.append({"interval_s": interval_s, "fixes": sparse.num_rows, **scores})
    return results


def _evaluate_matcher(matcher: Matcher, gps: pa.Table, reference: TripRoutes) -> dict[str, Any]:
    network, routes = matcher.network, matcher.recover(gps).build_route_table()
    recovered = TripRoutes.from_table(network, routes, reference.trip_count)
    overlap = recovered.compute_overlap(network, reference)
    ranking = np.argsort(compute_trip_confidence(routes, reference.trip_count), kind="stable")
    ranking = ranking[recovered.count_edges()[ranking] > 0]
    return {
        "precision": float(100 * overlap.precision.mean()),
        "recall": float(100 * overlap.recall.mean()),
        "f1": overlap.f1,
        "recovered": 100 * len(ranking) / reference.trip_count,
        # Equal groups of the recovered trips, by ascending confidence.
        "f1_by_confidence": [
            overlap.take(group).f1 if len(group) else None for group in np.array_split(ranking, CONFIDENCE_GROUP_COUNT)
        ],
    }
