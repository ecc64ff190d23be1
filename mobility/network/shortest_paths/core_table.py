"""Prepares a contraction hierarchy for queries: a table replaces its dense top, and its vertices are renumbered."""

import numpy as np
from numba import njit

from mobility.kernels.arrays import (
    FloatArray,
    IntArray,
    Ragged,
    allocate_aligned_zeros,
    compute_offsets,
    make_read_only,
)
from mobility.kernels.simd import load_vector, store_vector, take_minimum
from mobility.network.shortest_paths.hierarchy import ContractionHierarchy

_MAX_CORE_SIZE = 4096
_BLOCK_WIDTH = 32


def tabulate_core(hierarchy: ContractionHierarchy, spatial_ranks: IntArray) -> ContractionHierarchy:
    """The same costs, in the form that `hierarchy.py` queries. A hierarchy that has a core keeps it.

    `spatial_ranks` has one item for each edge, and affects only speed: near vertices then share cache lines.
    """
    vertex_count = len(hierarchy.ranks)
    core_size = len(hierarchy.core_costs) or min(vertex_count, int(12 * vertex_count**0.5), _MAX_CORE_SIZE)
    core_start = vertex_count - core_size
    levels = compute_levels(hierarchy.offsets, hierarchy.neighbours)
    levels[core_start:] = levels.max() + 1
    order = sort_vertices(hierarchy, levels, spatial_ranks)
    core_order = order[core_start:] - core_start
    if len(hierarchy.core_costs):
        core_costs = hierarchy.core_costs[np.ix_(core_order, core_order)]
    else:
        core_costs = allocate_aligned_zeros((core_size, core_size), np.dtype(np.float32))
        _fill_core_costs(hierarchy.offsets, hierarchy.neighbours, hierarchy.arc_costs, core_order, core_costs)
    return make_read_only(renumber_vertices(hierarchy, order, core_start)._replace(core_costs=core_costs))


def sort_vertices(hierarchy: ContractionHierarchy, levels: IntArray, spatial_ranks: IntArray) -> IntArray:
    """The vertices by level, and within a level by the spatial rank of their edges."""
    keys = levels.astype(np.int64) << 32
    keys[hierarchy.ranks] += spatial_ranks
    return keys.argsort(kind="stable")


def renumber_vertices(hierarchy: ContractionHierarchy, order: IntArray, core_start: int) -> ContractionHierarchy:
    """Vertex `order[v]` becomes `v`. Those from `core_start` lose their arcs."""
    numbers = np.empty(len(order), np.uint32)
    numbers[order] = np.arange(len(order))
    rows = np.append(order[:core_start], len(order) + order[:core_start])
    arcs = Ragged(hierarchy.offsets.astype(np.int64), hierarchy.neighbours)
    sizes, indices = np.zeros((2, len(order)), np.int64), arcs.get_value_indices(rows)
    sizes[:, :core_start] = arcs.sizes[rows].reshape(2, -1)
    return hierarchy._replace(
        ranks=numbers[hierarchy.ranks],
        offsets=compute_offsets(sizes.ravel()).astype(np.uint32),
        neighbours=numbers[hierarchy.neighbours[indices]],
        arc_costs=hierarchy.arc_costs[indices],
    )


@njit(cache=True)
def compute_levels(offsets: IntArray, neighbours: IntArray) -> IntArray:
    """Each vertex's level exceeds those of its lower neighbours, so any order by level is a valid ranking."""
    vertex_count = len(offsets) // 2
    levels = np.zeros(vertex_count, np.int32)
    for vertex in range(vertex_count):
        for row in (vertex, vertex_count + vertex):
            for arc in range(offsets[row], offsets[row + 1]):
                levels[neighbours[arc]] = max(levels[neighbours[arc]], levels[vertex] + 1)
    return levels


@njit(cache=True, nogil=True)
def _fill_core_costs(
    offsets: IntArray, neighbours: IntArray, arc_costs: FloatArray, core_order: IntArray, core_costs: FloatArray
) -> None:
    """An upward and a downward sweep (PHAST: Delling et al., 2011) from each block of `_BLOCK_WIDTH` core vertices."""
    vertex_count, core_size = len(offsets) // 2, len(core_order)
    core_start, costs = vertex_count - core_size, np.empty(core_size * _BLOCK_WIDTH, np.float32)
    for first_column in range(0, core_size, _BLOCK_WIDTH):
        lane_count = min(_BLOCK_WIDTH, core_size - first_column)
        costs[:] = np.inf
        for lane in range(lane_count):
            costs[core_order[first_column + lane] * _BLOCK_WIDTH + lane] = 0.0
        for vertex in range(core_start, vertex_count):
            vertex_costs = load_vector(costs, (vertex - core_start) * _BLOCK_WIDTH, _BLOCK_WIDTH)
            for arc in range(offsets[vertex], offsets[vertex + 1]):
                index = (neighbours[arc] - core_start) * _BLOCK_WIDTH
                via_arc = vertex_costs + arc_costs[arc]
                store_vector(costs, index, take_minimum(via_arc, load_vector(costs, index, _BLOCK_WIDTH)))
        for vertex in range(vertex_count - 1, core_start - 1, -1):
            min_costs = load_vector(costs, (vertex - core_start) * _BLOCK_WIDTH, _BLOCK_WIDTH)
            for arc in range(offsets[vertex_count + vertex], offsets[vertex_count + vertex + 1]):
                index = (neighbours[arc] - core_start) * _BLOCK_WIDTH
                min_costs = take_minimum(load_vector(costs, index, _BLOCK_WIDTH) + arc_costs[arc], min_costs)
            store_vector(costs, (vertex - core_start) * _BLOCK_WIDTH, min_costs)
        for row in range(core_size):
            for lane in range(lane_count):
                core_costs[row, first_column + lane] = costs[core_order[row] * _BLOCK_WIDTH + lane]
