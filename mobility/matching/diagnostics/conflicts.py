"""Finds and counts the locations where the fixes contradict the map."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import shapely

from mobility.geo.spatial_index import find_nearest_edges
from mobility.kernels.arrays import FloatArray, IntArray, ObjectArray, Ragged, compute_offsets, concatenate_ranges
from mobility.matching.results import Recovery
from mobility.matching.schemas import build_conflict_schema
from mobility.matching.statuses import get_status_names
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes, get_end_edges

_SAMPLE_SPACING_M, _MAX_SEGMENT_SAMPLE_COUNT = 25.0, 16
# A sample is compared with its nearest road within _ROAD_DISTANCE_M, and with roads up to _TIE_DISTANCE_M further.
_ROAD_DISTANCE_M, _TIE_DISTANCE_M = 20.0, 8.0
_MIN_ALIGNED_COSINE, _MAX_OPPOSED_COSINE = 0.5, -0.8
# GPS error alone can move a vehicle backward by less than this.
_MIN_WRONG_WAY_M = 50.0
_MAX_GEOMETRY_POINT_COUNT = 100


class ConflictKind(IntEnum):
    MISSING_ROAD = 0
    WRONG_WAY = 1
    FORBIDDEN_TURN = 2


class MapConflicts(NamedTuple):
    """`table` has the conflict schema. Each row of `keys` is a kind and two node or edge indices."""

    keys: IntArray
    table: pa.Table

    def merge(self, other: MapConflicts) -> MapConflicts:
        """Adds the conflicts of other trips."""
        return MapConflicts(np.vstack([self.keys, other.keys]), pa.concat_tables([self.table, other.table])).aggregate()

    def aggregate(self) -> MapConflicts:
        """Keeps the first row of each key, with the sum of their trip counts, and sorts by descending count."""
        keys, first_rows, groups = np.unique(self.keys, axis=0, return_index=True, return_inverse=True)
        trip_counts = np.bincount(groups, self.table["trip_count"].to_numpy(), len(keys)).astype(np.int64)
        order, column = np.argsort(-trip_counts, kind="stable"), self.table.schema.get_field_index("trip_count")
        table = self.table.take(first_rows[order]).set_column(column, "trip_count", pa.array(trip_counts[order]))
        return MapConflicts(keys[order], table)


class _Occurrences(NamedTuple):
    """An item for each time that a trip met a conflict."""

    keys: IntArray
    trips: IntArray
    from_edges: IntArray
    to_edges: IntArray
    lines: ObjectArray


class _Breaks(NamedTuple):
    """Ranges of fixes that no route covers, including the matched fix at either end."""

    trips: IntArray
    first_fixes: IntArray
    last_fixes: IntArray
    # The part that follows a break between two parts, and -1 for a break at the start or end of a trip.
    next_parts: IntArray


def find_conflicts(recovery: Recovery, restricted: Network, max_speed_mps: float) -> MapConflicts:
    """`restricted` is the network with its turn restrictions."""
    by_kind = *_classify_breaks(recovery, restricted, max_speed_mps), _find_forbidden_turns(recovery, restricted)
    keys, trips, from_edges, to_edges, lines = map(np.concatenate, zip(*by_kind, strict=True))
    edge_ids = recovery.network.edge_ids.ids
    columns = [
        pa.array(get_status_names(ConflictKind)).take(keys[:, 0]),
        np.ones(len(keys), np.int64),
        edge_ids.take(from_edges),
        edge_ids.take(to_edges),
        recovery.get_trip_ids().take(trips).cast(pa.string()),
        recovery.get_vehicle_ids().take(trips).cast(pa.string()),
        shapely.to_wkb(lines),
    ]
    table = pa.Table.from_arrays(columns, schema=build_conflict_schema(edge_ids.type))
    # A trip counts once for each conflict.
    rows = np.unique(np.column_stack([keys, trips]), axis=0, return_index=True)[1]
    return MapConflicts(keys[rows], table.take(rows)).aggregate()


def _build_keys(kind: ConflictKind, first: IntArray, second: IntArray) -> IntArray:
    return np.column_stack([np.full(len(first), kind.value), first, second])


def _build_edge_lines(network: Network, *edges: IntArray) -> ObjectArray:
    """A line for each row of the columns `edges`."""
    offsets = np.arange(len(edges[0]) + 1) * len(edges)
    return PartialRoutes.from_whole_edges(Ragged(offsets, np.column_stack(edges).ravel())).build_lines(network)


def _build_turn_occurrences(
    network: Network, trips: IntArray, from_edges: IntArray, to_edges: IntArray
) -> _Occurrences:
    keys = _build_keys(ConflictKind.FORBIDDEN_TURN, from_edges, to_edges)
    return _Occurrences(keys, trips, from_edges, to_edges, _build_edge_lines(network, from_edges, to_edges))


def _find_forbidden_turns(recovery: Recovery, restricted: Network) -> _Occurrences:
    """For a forbidden path, finds its last turn."""
    edges, part_indices = recovery.edges.values, recovery.edges.row_indices
    indices = np.flatnonzero(part_indices[1:] == part_indices[:-1])
    indices = indices[
        restricted.find_turns(restricted.substitute_copies(recovery.edges).values[indices], edges[indices + 1]) < 0
    ]
    trips = recovery.matches.parts["trip"][part_indices[indices]]
    return _build_turn_occurrences(recovery.network, trips, edges[indices], edges[indices + 1])


def _find_breaks(recovery: Recovery, max_speed_mps: float) -> _Breaks:
    parts, trips, fixes = recovery.matches.parts, recovery.traces.trips, recovery.traces.fixes
    next_parts, has_route = np.flatnonzero(parts["follows_conflict"]), recovery.edges.sizes > 0
    first_parts = np.flatnonzero(parts["number"] == 0)
    last_parts = np.flatnonzero(np.diff(parts["trip"], append=-1) != 0)
    trip_indices, last_fixes = np.arange(len(trips)), trips["end_fix"] - 1
    # A trip without a route is one leading break.
    leading_ends = np.where(has_route[first_parts], parts["first_fix"][first_parts], last_fixes)
    trailing_starts = np.where(has_route[last_parts], parts["last_fix"][last_parts], last_fixes)
    breaks = _Breaks(
        np.concatenate([parts["trip"][next_parts], trip_indices, trip_indices]),
        np.concatenate([parts["last_fix"][next_parts - 1], trips["first_fix"], trailing_starts]),
        np.concatenate([parts["first_fix"][next_parts], leading_ends, last_fixes]),
        np.append(next_parts, np.full(2 * len(trips), -1)),
    )
    breaks = _Breaks(*(field[breaks.first_fixes < breaks.last_fixes] for field in breaks))
    # A jump that no vehicle could make is an error of the feed, and not of the map.
    elapsed_s = fixes["clock_s"][breaks.last_fixes] - fixes["clock_s"][breaks.first_fixes]
    is_jump = _compute_displacements_m(recovery, breaks) > max_speed_mps * elapsed_s + _MIN_WRONG_WAY_M
    return _Breaks(*(field[~is_jump] for field in breaks))


def _compute_displacements_m(recovery: Recovery, breaks: _Breaks) -> FloatArray:
    first, last = recovery.traces.fixes[breaks.first_fixes], recovery.traces.fixes[breaks.last_fixes]
    return np.hypot(last["x_m"] - first["x_m"], last["y_m"] - first["y_m"])


def _classify_breaks(recovery: Recovery, restricted: Network, max_speed_mps: float) -> list[_Occurrences]:
    """A break at either end of a trip is usually a car park or the map's border, so it is never a missing road."""
    network, breaks = recovery.network, _find_breaks(recovery, max_speed_mps)
    opposed_edges = _find_opposed_edges(recovery, breaks)
    is_wrong_way = (opposed_edges >= 0) & (_compute_displacements_m(recovery, breaks) >= _MIN_WRONG_WAY_M)
    edges = opposed_edges[is_wrong_way]
    keys = _build_keys(ConflictKind.WRONG_WAY, edges, edges)
    wrong_ways = _Occurrences(keys, breaks.trips[is_wrong_way], edges, edges, _build_edge_lines(network, edges))

    breaks = _Breaks(*(field[~is_wrong_way & (breaks.next_parts >= 0)] for field in breaks))
    first_edges, last_edges = get_end_edges(recovery.edges)
    from_edges, to_edges = last_edges[breaks.next_parts - 1], first_edges[breaks.next_parts]
    keys = _build_keys(ConflictKind.MISSING_ROAD, network.target[from_edges], network.source[to_edges])
    # Both directions of travel are one missing road.
    keys[:, 1:].sort(axis=1)
    # The part was split because the vehicle drove through a private road.
    is_through_traffic = restricted.is_destination_only[from_edges] & ~restricted.is_destination_only[to_edges]
    keys[is_through_traffic] = _build_keys(ConflictKind.FORBIDDEN_TURN, from_edges, to_edges)[is_through_traffic]
    return [wrong_ways, _Occurrences(keys, breaks.trips, from_edges, to_edges, _build_trace_lines(recovery, breaks))]


def _build_trace_lines(recovery: Recovery, breaks: _Breaks) -> ObjectArray:
    """The fixes of each break, evenly subsampled to at most _MAX_GEOMETRY_POINT_COUNT."""
    traces, segment_counts = recovery.traces, breaks.last_fixes - breaks.first_fixes
    sizes = np.minimum(segment_counts + 1, _MAX_GEOMETRY_POINT_COUNT)
    line_indices = np.arange(len(sizes)).repeat(sizes)
    ranks = np.arange(len(line_indices)) - compute_offsets(sizes)[line_indices]
    fix_indices = breaks.first_fixes[line_indices] + ranks * segment_counts[line_indices] // (sizes[line_indices] - 1)
    rows = traces.fixes["row"][fix_indices]
    return np.asarray(shapely.linestrings(traces.lon[rows], traces.lat[rows], indices=line_indices), object)


def _find_opposed_edges(recovery: Recovery, breaks: _Breaks) -> IntArray:
    """For each break, the one-way edge that it follows furthest in reverse, or -1.

    It is -1 unless more of the break runs against one-way edges than along no edge at all.
    """
    network, fixes, break_count = recovery.network, recovery.traces.fixes, len(breaks.trips)
    segment_counts = breaks.last_fixes - breaks.first_fixes
    segment_fixes = concatenate_ranges(breaks.first_fixes, segment_counts)
    starts, ends = (
        fixes["x_m"][indices] + 1j * fixes["y_m"][indices] for indices in (segment_fixes, segment_fixes + 1)
    )
    # The direction across a long gap says nothing about the path.
    vectors = (ends - starts) * ~fixes["follows_gap"][segment_fixes + 1]
    sample_counts = np.minimum(np.ceil(np.abs(vectors) / _SAMPLE_SPACING_M), _MAX_SEGMENT_SAMPLE_COUNT).astype(np.int64)
    segments = np.arange(len(vectors)).repeat(sample_counts)
    steps = vectors[segments] / sample_counts[segments]
    points = starts[segments] + steps * (np.arange(len(segments)) - compute_offsets(sample_counts)[segments] + 0.5)
    sample_breaks, sample_lengths_m = np.arange(break_count).repeat(segment_counts)[segments], np.abs(steps)

    grid = network.segment_index
    offsets, edges, fractions = find_nearest_edges(
        grid, points.real.copy(), points.imag.copy(), _ROAD_DISTANCE_M, _TIE_DISTANCE_M
    )
    near_edges = Ragged(offsets, edges)
    samples = near_edges.row_indices
    shape_points = np.searchsorted(2.0 * grid.point_edges + grid.point_fractions, 2.0 * edges + fractions) - 1
    shape_points = shape_points.clip(network.shapes.offsets[edges], network.shapes.offsets[edges + 1] - 2)
    headings = np.arctan2(
        grid.y_m[shape_points + 1] - grid.y_m[shape_points], grid.x_m[shape_points + 1] - grid.x_m[shape_points]
    )
    cosines = np.cos(headings - np.angle(steps)[samples])
    is_aligned = near_edges.sum_rows(cosines > _MIN_ALIGNED_COSINE) > 0
    is_opposed_edge = (cosines < _MAX_OPPOSED_COSINE) & ~is_aligned[samples]
    is_opposed = near_edges.sum_rows(is_opposed_edge) > 0
    opposed_m = np.bincount(sample_breaks, sample_lengths_m * is_opposed, break_count)
    unmapped_m = np.bincount(sample_breaks, sample_lengths_m * ~(is_opposed | is_aligned), break_count)

    samples = samples[is_opposed_edge]
    pairs, groups = np.unique(sample_breaks[samples] * network.edge_count + edges[is_opposed_edge], return_inverse=True)
    pairs = pairs[np.argsort(-np.bincount(groups, sample_lengths_m[samples]), kind="stable")]
    opposed_breaks, longest = np.unique(pairs // network.edge_count, return_index=True)
    opposed_edges = np.full(break_count, -1)
    opposed_edges[opposed_breaks] = pairs[longest] % network.edge_count
    return np.where(opposed_m > np.maximum(unmapped_m, _MIN_WRONG_WAY_M), opposed_edges, -1)
