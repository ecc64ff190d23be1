"""Lazy shortest-path costs from any edge to a few target edges (CH-Potentials: Strasser and Zeitz, 2021).

Set the targets once, then query as many edges as needed. The hierarchy's vertices are the network's edges. Each target
has one lane of a SIMD vector, so neighbouring targets cost little more than one. A lane's costs do not depend on the
other lanes, even by rounding.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, ensure_aligned
from mobility.kernels.simd import (
    compute_less_mask,
    fill_vector,
    load_vector,
    select_if_less,
    store_vector,
    take_minimum,
)

MAX_TARGETS = 8


class ContractionHierarchy(NamedTuple):
    """A contraction hierarchy of `n` vertices, numbered by rank, in CSR layout.

    Row `v` lists the arcs from `v` to higher vertices, and row `n + v` those from higher vertices to `v`. Indices are
    unsigned because numba then omits its check for negative indices.

    The kernels here take the result of `tabulate_core`, in which the highest vertices form a core, with empty rows and
    a table of all pairs' costs. Models up to format 3 store that form.
    """

    # The vertex of each edge.
    ranks: IntArray
    offsets: IntArray
    # Each arc's higher vertex, and its cost.
    neighbours: IntArray
    arc_costs: FloatArray
    # Item `[b, a]` is the cost from core vertex `a` to core vertex `b`. Empty if there is no core.
    core_costs: FloatArray


class HierarchyWorkspace(NamedTuple):
    """Scratch space for one thread."""

    # `MAX_TARGETS` items for each vertex: its costs to the targets if `is_final`, and else by downward arcs only.
    costs: FloatArray
    is_final: BoolArray
    pending_bitset: IntArray
    # The vertices to reset for the next targets.
    touched: IntArray
    stack: IntArray
    # Each lane's edge, or -1.
    target_edges: IntArray
    # The core vertices at which shortest paths to the targets leave the core, and their costs to the targets.
    core_exits: IntArray
    exit_costs: FloatArray
    # Items `_TOUCHED_COUNT`, `_EXIT_COUNT` and `_SELECTED_LANE`.
    scalars: IntArray


_TOUCHED_COUNT, _EXIT_COUNT, _SELECTED_LANE = range(3)


def create_hierarchy_workspace(hierarchy: ContractionHierarchy) -> HierarchyWorkspace:
    vertex_count, core_size = len(hierarchy.ranks), len(hierarchy.core_costs)
    return HierarchyWorkspace(
        costs=ensure_aligned(np.full(vertex_count * MAX_TARGETS, np.inf, np.float32)),
        is_final=np.zeros(vertex_count, bool),
        pending_bitset=np.zeros(vertex_count // 64 + 1, np.uint64),
        touched=np.empty(2 * vertex_count, np.uint32),
        stack=np.empty(len(hierarchy.neighbours) + 2, np.uint32),
        target_edges=np.full(MAX_TARGETS, -1),
        core_exits=np.empty(core_size, np.uint32),
        exit_costs=ensure_aligned(np.zeros(core_size * MAX_TARGETS, np.float32)),
        scalars=np.zeros(3, np.int64),
    )


@njit(cache=True, nogil=True, _nrt=False)
def set_target(hierarchy: ContractionHierarchy, workspace: HierarchyWorkspace, target_edge: int) -> None:
    """Selects the target of `compute_cost_to_target`. If it is a target already, memoised costs are kept."""
    for lane in range(MAX_TARGETS):
        if workspace.target_edges[lane] == target_edge:
            workspace.scalars[_SELECTED_LANE] = lane
            return
    workspace.target_edges[0], workspace.scalars[_SELECTED_LANE] = target_edge, 0
    for lane in range(1, MAX_TARGETS):
        workspace.target_edges[lane] = -1
    _search_from_targets(hierarchy, workspace)


@njit(cache=True, nogil=True, _nrt=False)
def set_targets(hierarchy: ContractionHierarchy, workspace: HierarchyWorkspace, target_edges: IntArray) -> None:
    """Gives each of up to `MAX_TARGETS` edges the lane of its index. If they are unchanged, memoised costs are kept."""
    has_changed = False
    for lane in range(MAX_TARGETS):
        edge = target_edges[lane] if lane < len(target_edges) else -1
        has_changed |= workspace.target_edges[lane] != edge
        workspace.target_edges[lane] = edge
    if has_changed:
        _search_from_targets(hierarchy, workspace)


@njit(cache=True, _nrt=False)
def _search_from_targets(hierarchy: ContractionHierarchy, workspace: HierarchyWorkspace) -> None:
    """The backward upward search, as far as the core."""
    ranks, offsets, neighbours, arc_costs, core_costs = hierarchy
    costs, is_final, pending_bitset, touched, _, target_edges, core_exits, _, scalars = workspace
    for index in range(scalars[_TOUCHED_COUNT]):
        store_vector(costs, touched[index] * MAX_TARGETS, fill_vector(np.inf, MAX_TARGETS))
        is_final[touched[index]] = False
    one, core_start, touched_count, exit_count = np.uint64(1), len(ranks) - len(core_costs), 0, 0
    for lane in range(MAX_TARGETS):
        if target_edges[lane] >= 0:
            vertex = ranks[target_edges[lane]]
            costs[vertex * MAX_TARGETS + lane] = 0.0
            pending_bitset[vertex >> 6] |= one << np.uint64(vertex & 63)
    # Arcs only lead to higher ranks, so scanning a bitset in ascending order replaces a priority queue.
    for word in range(len(pending_bitset)):
        while pending_bitset[word]:
            vertex = np.uint32(64 * word + np.int64(trailing_zeros(pending_bitset[word])))
            pending_bitset[word] &= pending_bitset[word] - one
            touched[touched_count] = vertex
            touched_count += 1
            if vertex >= core_start:
                core_exits[exit_count] = vertex - core_start
                exit_count += 1
                continue
            vertex_costs = load_vector(costs, vertex * MAX_TARGETS, MAX_TARGETS)
            for arc in range(offsets[len(ranks) + vertex], offsets[len(ranks) + vertex + 1]):
                neighbour = neighbours[arc]
                old_costs = load_vector(costs, neighbour * MAX_TARGETS, MAX_TARGETS)
                store_vector(costs, neighbour * MAX_TARGETS, take_minimum(vertex_costs + arc_costs[arc], old_costs))
                pending_bitset[neighbour >> np.uint32(6)] |= one << np.uint64(neighbour & 63)
    scalars[_TOUCHED_COUNT] = touched_count
    scalars[_EXIT_COUNT] = _prune_core_exits(core_costs, core_start, workspace, exit_count)


@njit(cache=True, forceinline=True, _nrt=False)
def _prune_core_exits(core_costs: FloatArray, core_start: int, workspace: HierarchyWorkspace, exit_count: int) -> int:
    """Keeps an exit in the lanes for which no other exit is as cheap from it. Returns the number of exits kept."""
    core_exits, exit_costs, kept_count = workspace.core_exits, workspace.exit_costs, 0
    for index in range(exit_count):
        via_others = fill_vector(np.inf, MAX_TARGETS)
        for other in range(exit_count):
            other_costs = load_vector(workspace.costs, (core_start + core_exits[other]) * MAX_TARGETS, MAX_TARGETS)
            core_cost = core_costs[core_exits[other], core_exits[index]] if other != index else np.float32(np.inf)
            via_others = take_minimum(other_costs + core_cost, via_others)
        own_costs = load_vector(workspace.costs, (core_start + core_exits[index]) * MAX_TARGETS, MAX_TARGETS)
        store_vector(exit_costs, index * MAX_TARGETS, select_if_less(via_others, own_costs, np.inf, own_costs))
    for index in range(exit_count):
        own_costs = load_vector(exit_costs, index * MAX_TARGETS, MAX_TARGETS)
        core_exits[kept_count] = core_exits[index]
        store_vector(exit_costs, kept_count * MAX_TARGETS, own_costs)
        kept_count += compute_less_mask(own_costs, np.inf) != 0
    return kept_count


@njit(cache=True, forceinline=True, _nrt=False)
def compute_cost_to_target(hierarchy: ContractionHierarchy, workspace: HierarchyWorkspace, edge: int) -> float:
    """The minimum sum of turn costs from `edge` to the target of `set_target`, or infinity if it is unreachable."""
    return workspace.costs[compute_costs_to_targets(hierarchy, workspace, edge) + workspace.scalars[_SELECTED_LANE]]


@njit(cache=True, forceinline=True, _nrt=False)
def compute_costs_to_targets(hierarchy: ContractionHierarchy, workspace: HierarchyWorkspace, edge: int) -> np.int64:
    """Returns the index in `workspace.costs` of the vector of costs from `edge` to all targets."""
    ranks, offsets, neighbours, arc_costs, core_costs = hierarchy
    costs, is_final, _, touched, stack, _, core_exits, exit_costs, scalars = workspace
    stack[0], stack_size, core_start = ranks[edge], 1, len(ranks) - len(core_costs)
    while stack_size:
        vertex, previous_size = stack[stack_size - 1], stack_size
        if not is_final[vertex]:
            min_costs = load_vector(costs, vertex * MAX_TARGETS, MAX_TARGETS)
            if vertex >= core_start:
                for index in range(scalars[_EXIT_COUNT]):
                    core_cost = core_costs[core_exits[index], np.uint32(vertex - core_start)]
                    via_exit = load_vector(exit_costs, index * MAX_TARGETS, MAX_TARGETS) + core_cost
                    min_costs = take_minimum(via_exit, min_costs)
            for arc in range(offsets[vertex], offsets[vertex + 1]):
                neighbour = neighbours[arc]
                via_arc = load_vector(costs, neighbour * MAX_TARGETS, MAX_TARGETS) + arc_costs[arc]
                min_costs = take_minimum(via_arc, min_costs)
                # A branchless push of each neighbour that is not computed yet. `vertex` is revisited after them.
                stack[stack_size] = neighbour
                stack_size += not is_final[neighbour]
            if stack_size > previous_size:
                continue
            store_vector(costs, vertex * MAX_TARGETS, min_costs)
            is_final[vertex], touched[scalars[_TOUCHED_COUNT]] = True, vertex
            scalars[_TOUCHED_COUNT] += 1
        stack_size -= 1
    return np.int64(ranks[edge]) * MAX_TARGETS
