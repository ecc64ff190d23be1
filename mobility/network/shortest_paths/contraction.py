"""Builds a contraction hierarchy (Geisberger et al., 2008) of the turn graph: edges are vertices, turns are arcs.

Bypassing a vertex needs a shortcut only where the path through it is the shortest. Contraction changes no distance, so
the table of one search from a vertex answers that for all its neighbours, and is kept while it reaches far enough.
A search for witnesses at each step would cost as many times more as a vertex has neighbours, which on grids is dozens.
"""

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray, compute_offsets, concatenate_ranges
from mobility.network.graph import Turns
from mobility.network.shortest_paths.dynamic_adjacency import (
    DynamicAdjacency,
    add_shortcuts,
    build_adjacency,
    remove_neighbour,
)
from mobility.network.shortest_paths.hierarchy import ContractionHierarchy
from mobility.network.shortest_paths.witness_search import (
    CostTable,
    WitnessWorkspace,
    create_empty_table,
    create_witness_workspace,
    look_up_cost,
    update_tables,
)

# Costs become integers that sum to this, so that comparisons are exact. Random low bits make shortest paths unique.
_TOTAL_COST, _MAX_TIE_BREAKER = 2.0**60, 1 << 12
# The terms of a priority: shortcuts for each arc removed, log2 of those arcs' mean cost, and each level below.
_SHORTCUT_WEIGHT, _COST_WEIGHT, _PRIORITY_STEP = 4.0, 6.0, 0.25
# This many near vertices go through this many rounds before the next ones do, which bounds the tables' memory.
_BLOCK_SIZE, _BLOCK_ROUND_COUNT = 16_384, 24
# The length of a witness search, and what each pair of an in-arc and an out-arc of the bypassed vertex adds to it.
_MIN_SCAN_COUNT, _SCANS_PER_PAIR = 600, 0.5
# A table is replaced only by one that covers 2 ** this times its area.
_MIN_EXTENT_GAIN = 2.0


def build_hierarchy(turns: Turns, turn_costs: FloatArray, spatial_ranks: IntArray) -> ContractionHierarchy:
    """Builds the hierarchy, without a core, for positive `turn_costs`. A turn of infinite cost is absent from it.

    `spatial_ranks` is a permutation of the edges that keeps near ones together. It affects only speed.
    """
    vertex_count, rng = len(spatial_ranks), np.random.default_rng(0)
    is_arc = (turns.source != turns.target) & np.isfinite(turn_costs)
    costs = turn_costs[is_arc].astype(np.float64)
    scale = _TOTAL_COST / max(costs.sum(), 1.0)
    integer_costs = (costs * scale).astype(np.int64) + rng.integers(1, _MAX_TIE_BREAKER, len(costs))
    tails, heads = spatial_ranks[turns.source[is_arc]], spatial_ranks[turns.target[is_arc]]
    adjacency = build_adjacency(tails, heads, integer_costs, vertex_count)
    order, adjacency = _contract_vertices(adjacency, create_witness_workspace(vertex_count))
    ranks, rows = np.argsort(order).astype(np.uint32), np.append(order, order + vertex_count)
    slots = concatenate_ranges(adjacency.starts[rows], adjacency.sizes[rows])
    return ContractionHierarchy(
        ranks[spatial_ranks],
        compute_offsets(adjacency.sizes[rows]).astype(np.uint32),
        ranks[adjacency.neighbours[slots]],
        (adjacency.costs[slots] / scale).astype(np.float32),
        np.zeros((0, 0), np.float32),
    )


@njit(cache=True, nogil=True)
def _contract_vertices(adjacency: DynamicAdjacency, workspace: WitnessWorkspace) -> tuple[IntArray, DynamicAdjacency]:
    """Returns the vertices in order of rank. Each one's rows then hold only arcs to and from higher ranks.

    Each round contracts the vertices whose priority is below a rising threshold. A priority is recomputed only when
    its last value is below the threshold.
    """
    vertex_count, empty_table = len(workspace.rows), create_empty_table()
    remaining, mean_cost = np.arange(vertex_count), _TOTAL_COST / max(len(adjacency.costs) // 2, 1)
    order, tables, searched = np.empty(vertex_count, np.int64), [empty_table] * vertex_count, [0][:0]
    # The priority of a contracted vertex is infinite.
    levels, local_terms = np.zeros(vertex_count, np.float32), np.zeros(vertex_count, np.float32)
    pool_size, contracted_count, first_round = np.int64(len(adjacency.neighbours)), 0, 1
    while len(remaining):
        for start in range(0, len(remaining), _BLOCK_SIZE):
            for threshold in _PRIORITY_STEP * np.arange(first_round, first_round + _BLOCK_ROUND_COUNT):
                for vertex in remaining[start : start + _BLOCK_SIZE]:
                    if levels[vertex] + local_terms[vertex] > threshold:
                        continue
                    shortcuts = _find_shortcuts(adjacency, workspace, tables, searched, vertex, threshold)
                    local_terms[vertex] = _compute_local_term(adjacency, vertex, len(shortcuts), mean_cost)
                    if levels[vertex] + local_terms[vertex] <= threshold:
                        order[contracted_count], tables[vertex], local_terms[vertex] = vertex, empty_table, np.inf
                        contracted_count += 1
                        _detach_vertex(adjacency, levels, vertex)
                        adjacency, pool_size = add_shortcuts(adjacency, pool_size, shortcuts)
            while len(remaining) > _BLOCK_SIZE and len(searched):
                vertex = searched.pop()
                tables[vertex], workspace.extents[vertex] = empty_table, -np.inf
        remaining, first_round = remaining[local_terms[remaining] < np.inf], first_round + _BLOCK_ROUND_COUNT
    return order, adjacency


@njit(cache=True, _nrt=False)
def _compute_local_term(adjacency: DynamicAdjacency, vertex: int, shortcut_count: int, mean_cost: float) -> float:
    """Deferring vertices with long arcs thins the graph evenly, which keeps degrees and search spaces small."""
    degree, total_cost = 0, 0.0
    for row in (vertex, len(adjacency.sizes) // 2 + vertex):
        for arc in range(adjacency.starts[row], adjacency.starts[row] + adjacency.sizes[row]):
            degree, total_cost = degree + 1, total_cost + adjacency.costs[arc]
    if not degree:
        return 0.0
    return _SHORTCUT_WEIGHT * shortcut_count / degree + _COST_WEIGHT * np.log2(total_cost / degree / mean_cost)


@njit(cache=True)
def _find_shortcuts(
    adjacency: DynamicAdjacency,
    workspace: WitnessWorkspace,
    tables: list[CostTable],
    searched: list[int],
    vertex: int,
    threshold: float,
) -> IntArray:
    """The tail, head and cost of each arc that is needed to preserve shortest paths through `vertex`.

    `tables` has the result of each vertex's last search. The sources of new searches are appended to `searched`.
    """
    starts, sizes, _, neighbours, _ = adjacency
    in_row = len(tables) + vertex
    shortcuts, shortcut_count = np.empty((sizes[in_row] * sizes[vertex], 3), np.int64), 0
    scan_count = _MIN_SCAN_COUNT + int(_SCANS_PER_PAIR * len(shortcuts))
    # Arcs double in cost as the threshold rises by `_COST_WEIGHT`, so each scan then covers four times the area.
    extent = np.log2(scan_count) + 2 * threshold / _COST_WEIGHT
    for in_arc in range(starts[in_row], starts[in_row] + sizes[in_row]):
        tail = np.int64(neighbours[in_arc])
        end, is_exact = _append_shortcuts(adjacency, tables[tail], in_arc, vertex, shortcuts, shortcut_count)
        if not is_exact and extent >= workspace.extents[tail] + _MIN_EXTENT_GAIN:
            searched.extend(update_tables(adjacency, workspace, tables, tail, scan_count, extent))
            end, _ = _append_shortcuts(adjacency, tables[tail], in_arc, vertex, shortcuts, shortcut_count)
        shortcut_count = end
    return shortcuts[:shortcut_count]


@njit(cache=True, _nrt=False)
def _append_shortcuts(
    adjacency: DynamicAdjacency, table: CostTable, in_arc: int, vertex: int, shortcuts: IntArray, count: int
) -> tuple[int, bool]:
    """Appends the paths of `in_arc` and an out-arc of `vertex` for which `table` has no witness.

    Returns the new `count` of `shortcuts`, and whether a longer search could find no witness either.
    """
    starts, sizes, _, neighbours, arc_costs = adjacency
    tail, in_cost, first_row, is_exact = neighbours[in_arc], arc_costs[in_arc], count, True
    # The lookups have their own loop, without a dependent branch, so that their cache misses overlap.
    for index in range(sizes[vertex]):
        shortcuts[first_row + index, 2] = look_up_cost(table, neighbours[starts[vertex] + index])
    for index in range(sizes[vertex]):
        head, cost = neighbours[starts[vertex] + index], in_cost + arc_costs[starts[vertex] + index]
        if cost <= shortcuts[first_row + index, 2]:
            shortcuts[count, 0], shortcuts[count, 1], shortcuts[count, 2] = tail, head, cost
            count, is_exact = count + 1, is_exact and cost <= table.radius
    return count, is_exact


@njit(cache=True, _nrt=False)
def _detach_vertex(adjacency: DynamicAdjacency, levels: FloatArray, vertex: int) -> None:
    """Removes `vertex` from its neighbours' rows, and raises their levels above its own."""
    starts, sizes, _, neighbours, _ = adjacency
    for side in (0, len(levels)):
        for arc in range(starts[side + vertex], starts[side + vertex] + sizes[side + vertex]):
            neighbour = neighbours[arc]
            levels[neighbour] = max(levels[neighbour], levels[vertex] + _PRIORITY_STEP)
            remove_neighbour(adjacency, len(levels) - side + neighbour, vertex)
