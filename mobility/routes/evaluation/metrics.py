"""The paper's precision and recall of a predicted route against the driven one."""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes


class Overlap(NamedTuple):
    """For each trip, the shared length as a fraction of the predicted length, and of the driven length."""

    precision: FloatArray
    recall: FloatArray

    def take(self, rows: IntArray) -> Overlap:
        return Overlap(self.precision[rows], self.recall[rows])

    @property
    def f1(self) -> float:
        """The harmonic mean of the two averages, in percent."""
        precision, recall = self.precision.mean(), self.recall.mean()
        return float(200 * precision * recall / (precision + recall)) if precision + recall else 0.0


class EdgeIntervals(NamedTuple):
    """One item for each traversal of an edge: its trip, and the fractions of the edge at which it starts and ends."""

    trip_indices: IntArray
    edges: IntArray
    starts: FloatArray
    ends: FloatArray

    @classmethod
    def from_routes(cls, routes: PartialRoutes) -> EdgeIntervals:
        return cls(routes.edges.row_indices, routes.edges.values, *routes.compute_intervals())


def compute_overlap(network: Network, predicted: PartialRoutes, driven: PartialRoutes) -> Overlap:
    """`compute_interval_overlap` for trips of one route each."""
    trip_count = len(driven.start_fractions)
    return compute_interval_overlap(network, trip_count, *map(EdgeIntervals.from_routes, (predicted, driven)))


def compute_interval_overlap(
    network: Network, trip_count: int, predicted: EdgeIntervals, driven: EdgeIntervals
) -> Overlap:
    """Compares the driven parts of edges as sets, counting a restriction copy as its edge. An empty route scores 0."""
    both = EdgeIntervals._make(map(np.append, predicted, driven, strict=True))
    predicted_m, driven_m, union_m = (_measure_union_m(network, trip_count, each) for each in (predicted, driven, both))
    shared_m = (predicted_m + driven_m - union_m).clip(0, np.minimum(predicted_m, driven_m))
    return Overlap(shared_m / np.maximum(predicted_m, 1e-9), shared_m / np.maximum(driven_m, 1e-9))


def _measure_union_m(network: Network, trip_count: int, intervals: EdgeIntervals) -> FloatArray:
    trip_indices, edges, starts, ends = intervals
    keys = trip_indices.astype(np.int64) * network.edge_count + network.edge_rows[edges]
    order = np.lexsort((starts, keys))
    # Each key gets its own unit interval on one axis, so that one running maximum merges all overlaps.
    shifts = np.cumsum(np.diff(keys[order], prepend=-1) != 0)
    starts, ends = starts[order] + shifts, ends[order] + shifts
    covered_until = np.append(0, np.maximum.accumulate(ends))[:-1]
    fractions = np.maximum(ends - np.maximum(starts, covered_until), 0)
    return np.bincount(trip_indices[order], fractions * network.length_m[edges[order]], trip_count)
