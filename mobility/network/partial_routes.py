"""Routes that start and end part-way along an edge. Every length, duration and geometry of a route comes from here."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import shapely
from numba import njit

from mobility.geo.spatial_index import SegmentGrid, project_onto_segment
from mobility.kernels.arrays import FloatArray, IntArray, ObjectArray, Ragged
from mobility.network.graph import Network
from mobility.network.legs import trace_traversals
from mobility.tables.columns import flatten_lists, get_floats


class PartialRoutes(NamedTuple):
    """Lists of edge indices, each driven from a fraction of its first edge to a fraction of its last."""

    edges: Ragged
    start_fractions: FloatArray
    end_fractions: FloatArray

    @classmethod
    def from_whole_edges(cls, edges: Ragged) -> PartialRoutes:
        route_count = len(edges.offsets) - 1
        return cls(edges, np.zeros(route_count), np.ones(route_count))

    @classmethod
    def from_offsets(
        cls, network: Network, edges: Ragged, start_offsets_m: FloatArray, end_offsets_m: FloatArray
    ) -> PartialRoutes:
        """An offset of NaN selects the whole edge."""
        first_edges, last_edges = get_end_edges(edges)
        return cls(
            edges,
            np.nan_to_num(convert_offsets_to_fractions(network, first_edges, start_offsets_m), nan=0.0),
            np.nan_to_num(convert_offsets_to_fractions(network, last_edges, end_offsets_m), nan=1.0),
        )

    @classmethod
    def from_table(cls, network: Network, table: pa.Table) -> PartialRoutes:
        """Reads the columns `edges` and, if present, `start_offset_m` and `end_offset_m`."""
        offsets, edge_ids = flatten_lists(table["edges"])
        edges = Ragged(offsets, network.edge_ids.find_rows(edge_ids))
        return cls.from_offsets(network, edges, get_floats(table, "start_offset_m"), get_floats(table, "end_offset_m"))

    def take(self, rows: IntArray) -> PartialRoutes:
        return PartialRoutes(self.edges.take(rows), self.start_fractions[rows], self.end_fractions[rows])

    def compute_offsets_m(self, network: Network) -> tuple[FloatArray, FloatArray]:
        """The columns `start_offset_m` and `end_offset_m`. The values of an empty route are arbitrary."""
        return _compute_offsets_m(*self.edges, self.start_fractions, self.end_fractions, network.length_m)

    def compute_intervals(self) -> tuple[FloatArray, FloatArray]:
        """For each item of `edges.values`, the fractions of that edge at which driving starts and ends."""
        return _compute_intervals(*self.edges, self.start_fractions, self.end_fractions)

    def compute_driven_fractions(self) -> FloatArray:
        """For each item of `edges.values`, the fraction of that edge that is driven."""
        starts, ends = self.compute_intervals()
        return ends - starts

    def sum_driven(self, edge_values: FloatArray) -> FloatArray:
        """Sums a per-edge quantity, such as length or time, over the driven part of each route."""
        return _sum_driven(*self.edges, self.start_fractions, self.end_fractions, edge_values)

    def build_lines(self, network: Network) -> ObjectArray:
        """A shapely line in WGS84 for each route, or None for an empty route."""
        lines, rows = np.full(len(self.start_fractions), None, object), np.flatnonzero(self.edges.sizes)
        if len(rows):
            offsets = np.append(0, self.edges.offsets[rows + 1])
            starts, ends = self.compute_intervals()
            times_s = np.zeros(len(starts))
            first_point, last_point, points, _, _ = trace_traversals(
                network, offsets, self.edges.values, starts, ends, times_s
            )
            point_counts = last_point[offsets[1:] - 1] - first_point[offsets[:-1]] + 1
            shapely.linestrings(points, indices=rows.repeat(point_counts), out=lines)
        return lines


@njit(cache=True)
def _compute_offsets_m(
    offsets: IntArray, edges: IntArray, start_fractions: FloatArray, end_fractions: FloatArray, length_m: FloatArray
) -> tuple[FloatArray, FloatArray]:
    start_offsets_m, end_offsets_m = np.zeros(len(offsets) - 1), np.zeros(len(offsets) - 1)
    for row in range(len(offsets) - 1):
        if offsets[row] < offsets[row + 1]:
            start_offsets_m[row] = start_fractions[row] * length_m[edges[offsets[row]]]
            end_offsets_m[row] = end_fractions[row] * length_m[edges[offsets[row + 1] - 1]]
    return start_offsets_m, end_offsets_m


@njit(cache=True)
def _compute_intervals(
    offsets: IntArray, edges: IntArray, start_fractions: FloatArray, end_fractions: FloatArray
) -> tuple[FloatArray, FloatArray]:
    starts, ends = np.zeros(len(edges)), np.ones(len(edges))
    for row in range(len(offsets) - 1):
        first, last = offsets[row], offsets[row + 1] - 1
        if first <= last:
            starts[first] = start_fractions[row]
            ends[last] = max(starts[last], end_fractions[row])
    return starts, ends


@njit(cache=True)
def _sum_driven(
    offsets: IntArray, edges: IntArray, start_fractions: FloatArray, end_fractions: FloatArray, edge_values: FloatArray
) -> FloatArray:
    starts, ends = _compute_intervals(offsets, edges, start_fractions, end_fractions)
    sums = np.zeros(len(offsets) - 1)
    for row in range(len(sums)):
        for index in range(offsets[row], offsets[row + 1]):
            sums[row] += edge_values[edges[index]] * (ends[index] - starts[index])
    return sums


def convert_offsets_to_fractions(network: Network, edges: IntArray, offsets_m: FloatArray) -> FloatArray:
    """Distances from the start of `edges` as fractions from 0 to 1. NaN, for an unknown offset, stays NaN."""
    return (offsets_m / np.maximum(network.length_m[edges], 1e-9)).clip(0, 1)


def get_end_edges(routes: Ragged) -> tuple[IntArray, IntArray]:
    """Each route's first and last edge. An empty route gets arbitrary valid edges."""
    padded = np.append(routes.values, 0)
    return padded[routes.offsets[:-1]], padded[routes.offsets[1:] - 1]


def build_route_lines(network: Network, table: pa.Table) -> ObjectArray:
    """The geometry of each row of a table of routes."""
    return PartialRoutes.from_table(network, table).build_lines(network)


def project_onto_edges(network: Network, edges: IntArray, lon: FloatArray, lat: FloatArray) -> FloatArray:
    """The fraction of each edge at which it is nearest to the corresponding point."""
    x_m, y_m = network.projection.to_metres(lon, lat)
    return _project_onto_edges(network.segment_index, network.shapes.offsets, edges.astype(np.int64), x_m, y_m)


@njit(cache=True)
def _project_onto_edges(
    grid: SegmentGrid, offsets: IntArray, edges: IntArray, x_m: FloatArray, y_m: FloatArray
) -> FloatArray:
    fractions = np.zeros(len(edges))
    for index, edge in enumerate(edges):
        min_squared_distance = np.inf
        for segment in range(offsets[edge], offsets[edge + 1] - 1):
            squared_distance, ratio = project_onto_segment(grid, segment, x_m[index], y_m[index])
            if squared_distance < min_squared_distance:
                start, end = grid.point_fractions[segment], grid.point_fractions[segment + 1]
                min_squared_distance, fractions[index] = squared_distance, start + ratio * (end - start)
    return fractions
