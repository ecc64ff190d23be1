"""Searches for witnesses: paths that are cheaper than a shortcut, and so make it redundant.

One label-correcting search serves several near sources, each in a lane of a SIMD vector. Every cost that it finds is
that of a real path, so ending it early can only cause a redundant shortcut, never a wrong distance.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import HASH_MULTIPLIER, FloatArray, IntArray, ensure_aligned
from mobility.kernels.simd import compute_less_mask, load_vector, store_vector, take_minimum
from mobility.network.shortest_paths.dynamic_adjacency import DynamicAdjacency

_UNREACHED_BIT = 62
_UNREACHED = 1 << _UNREACHED_BIT
_LANE_COUNT = 16
_ROW_BITS = 14
_MAX_ROW_COUNT = (1 << _ROW_BITS) - 1
# Further sources come from this first fraction of a search's scans.
_SOURCE_SCAN_FRACTION = 0.05
# Each round scans the vertices whose key exceeds the lowest by at most this fraction, which replaces a priority queue.
_ROUND_WIDTH = 0.15


class CostTable(NamedTuple):
    """Upper bounds of the costs from one source. Those below `radius` are exact."""

    # A hash table, which the sources of a search share. An entry is -1, or a vertex followed by `_ROW_BITS` of its row.
    entries: IntArray
    # By row. The last item is for the vertices that the search did not reach.
    costs: IntArray
    radius: int


class WitnessWorkspace(NamedTuple):
    # For each vertex: its row in the current search, or `_MAX_ROW_COUNT`, and the `extent` of its last search.
    rows: IntArray
    extents: FloatArray
    # For each row: its vertex, its vector of costs, and a lower bound of those that changed since its last scan.
    vertices: IntArray
    costs: IntArray
    keys: IntArray
    # For each lane: its source, and the cost at which it starts, which is the source's key.
    sources: IntArray
    start_costs: IntArray


def create_witness_workspace(vertex_count: int) -> WitnessWorkspace:
    return WitnessWorkspace(
        np.full(vertex_count, _MAX_ROW_COUNT, np.uint16),
        np.full(vertex_count, -np.inf),
        np.empty(_MAX_ROW_COUNT, np.uint32),
        ensure_aligned(np.full(_MAX_ROW_COUNT * _LANE_COUNT, _UNREACHED)),
        np.full(_MAX_ROW_COUNT, _UNREACHED),
        np.empty(_LANE_COUNT, np.int64),
        np.empty(_LANE_COUNT, np.int64),
    )


@njit(cache=True)
def create_empty_table() -> CostTable:
    return CostTable(np.full(1, -1), np.full(1, _UNREACHED), 0)


@njit(cache=True, forceinline=True, _nrt=False)
def look_up_cost(table: CostTable, vertex: int) -> int:
    row = table.entries[_find_slot(table.entries, vertex)] & _MAX_ROW_COUNT
    return table.costs[np.uint64(min(row, len(table.costs) - 1))]


@njit(cache=True)
def update_tables(
    adjacency: DynamicAdjacency,
    workspace: WitnessWorkspace,
    tables: list[CostTable],
    source: int,
    scan_count: int,
    extent: float,
) -> IntArray:
    """Searches from `source` for about `scan_count` scans. Returns the vertices whose tables it replaced.

    `extent` is log2 of the area that the search covers. Near vertices get a table too if theirs covers under half that.
    """
    row_count, lane_count, radius = _run_search(adjacency, workspace, source, scan_count, extent - 1)
    rows, extents, vertices, labels, keys, sources, start_costs = workspace
    entries = np.full(2 << int(np.log2(row_count) + 0.75), -1)
    for row in range(row_count):
        entries[_find_slot(entries, vertices[row])] = np.int64(vertices[row]) << _ROW_BITS | row
        rows[vertices[row]] = _MAX_ROW_COUNT
    for lane in range(lane_count):
        costs, start_cost = np.empty(row_count + 1, np.int64), start_costs[lane]
        for row in range(row_count):
            costs[row] = labels[row * _LANE_COUNT + lane] - start_cost
        costs[row_count] = _UNREACHED
        tables[sources[lane]], extents[sources[lane]] = CostTable(entries, costs, radius - start_cost), extent
    labels[: row_count * _LANE_COUNT], keys[:row_count] = _UNREACHED, _UNREACHED
    return sources[:lane_count]


@njit(cache=True, forceinline=True, _nrt=False)
def _find_slot(entries: IntArray, vertex: int) -> np.uint64:
    """The slot that holds `vertex`, or else a free one. `entries` has a power of two of them."""
    mask = np.uint64(len(entries) - 1)
    slot = np.uint64(vertex) * HASH_MULTIPLIER >> np.uint64(32) & mask
    while entries[slot] >= 0 and entries[slot] >> _ROW_BITS != vertex:
        slot = slot + np.uint64(1) & mask
    return slot


@njit(cache=True, _nrt=False)
def _run_search(
    adjacency: DynamicAdjacency, workspace: WitnessWorkspace, source: int, scan_count: int, min_extent: float
) -> tuple[int, int, int]:
    """Returns the number of rows, the number of lanes, and the cost below which all are exact."""
    starts, sizes, _, neighbours, arc_costs = adjacency
    rows, extents, vertices, labels, keys, sources, start_costs = workspace
    rows[source], vertices[0], keys[0], extents[source] = 0, source, 0, -np.inf
    row_count, lane_count, scanned_count, radius = 1, 0, 0, 0
    while scanned_count < scan_count and radius < _UNREACHED:
        max_key = radius + np.int64(_ROUND_WIDTH * radius)
        for row in range(row_count):
            if keys[row] > max_key:
                continue
            vertex, key = vertices[row], keys[row]
            is_near = scanned_count <= _SOURCE_SCAN_FRACTION * scan_count
            if is_near and lane_count < _LANE_COUNT and extents[vertex] < min_extent:
                sources[lane_count], start_costs[lane_count], extents[vertex] = vertex, key, np.inf
                labels[row * _LANE_COUNT + lane_count] = key
                lane_count += 1
            if row_count + sizes[vertex] > _MAX_ROW_COUNT:
                return row_count, lane_count, radius
            label, keys[row] = load_vector(labels, row * _LANE_COUNT, _LANE_COUNT), _UNREACHED
            scanned_count += 1
            for arc in range(starts[vertex], starts[vertex] + sizes[vertex]):
                head, cost = neighbours[np.uint64(arc)], arc_costs[np.uint64(arc)]
                if rows[head] == _MAX_ROW_COUNT:
                    rows[head], vertices[row_count] = row_count, head
                    row_count += 1
                head_row = rows[head]
                new_label, old_label = label + cost, load_vector(labels, head_row * _LANE_COUNT, _LANE_COUNT)
                store_vector(labels, head_row * _LANE_COUNT, take_minimum(new_label, old_label))
                # A branch here would often be mispredicted.
                is_unchanged = np.int64(compute_less_mask(new_label, old_label) == 0)
                keys[head_row] = min(keys[head_row], key + cost | is_unchanged << _UNREACHED_BIT)
        radius = _UNREACHED
        for row in range(row_count):
            radius = min(radius, keys[row])
    return row_count, lane_count, radius
