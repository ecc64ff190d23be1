"""Shortest-path trees to one destination, by backward Dijkstra on the turn graph.

Turn costs are non-negative. A turn of infinite cost is never taken.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged, ensure_capacity, group_indices
from mobility.kernels.heap import heap_pop, heap_push
from mobility.network.graph import Turns


class ReverseAdjacency(NamedTuple):
    """Edge `e` is entered by the turns `turns[offsets[e] : offsets[e + 1]]`, from the matching `source_edges`."""

    offsets: IntArray
    turns: IntArray
    source_edges: IntArray


class ShortestPathTree(NamedTuple):
    """The result of the last search, and scratch space for one thread."""

    # Each edge's cost to the destination, or infinity if the search did not reach it.
    costs: FloatArray
    # The turn to take from each reached edge.
    next_turns: IntArray
    # The settled edges in order of cost, followed by those that were reached but not settled.
    reached_edges: IntArray
    # Two items: the number of edges settled, and the number reached.
    counts: IntArray
    is_origin: BoolArray
    heap_keys: FloatArray
    heap_items: IntArray


def build_reverse_adjacency(turns: Turns) -> ReverseAdjacency:
    offsets, order = group_indices(turns.target, len(turns.offsets) - 1)
    return ReverseAdjacency(offsets.astype(np.uint32), order.astype(np.uint32), turns.source[order].astype(np.uint32))


def create_shortest_path_tree(turns: Turns) -> ShortestPathTree:
    edge_count, heap_capacity = len(turns.offsets) - 1, len(turns.target) + 2
    return ShortestPathTree(
        np.full(edge_count, np.inf),
        np.empty(edge_count, np.uint32),
        np.empty(edge_count, np.uint32),
        np.zeros(2, np.int64),
        np.zeros(edge_count, np.bool_),
        np.empty(heap_capacity),
        np.empty(heap_capacity, np.uint32),
    )


@njit(cache=True, nogil=True)
def run_backward_dijkstra(
    adjacency: ReverseAdjacency,
    turn_costs: FloatArray,
    tree: ShortestPathTree,
    destination: int,
    origins: IntArray,
    cost_margin: float,
) -> None:
    """Settles every edge whose cost exceeds the highest cost among `origins` by at most `cost_margin`."""
    costs, next_turns, reached_edges, counts, is_origin, heap_keys, heap_items = tree
    for index in range(counts[1]):
        costs[reached_edges[index]] = np.inf
    unsettled_origin_count = 0
    for origin in origins:
        unsettled_origin_count += not is_origin[origin]
        is_origin[origin] = True
    costs[destination] = 0.0
    heap_size, settled_count, max_cost = heap_push(heap_keys, heap_items, 0, 0.0, destination), 0, np.inf
    while heap_size and heap_keys[0] <= max_cost:
        cost, edge, heap_size = heap_pop(heap_keys, heap_items, heap_size)
        if cost > costs[edge]:
            continue
        reached_edges[settled_count] = edge
        settled_count += 1
        if is_origin[edge]:
            unsettled_origin_count -= 1
            if unsettled_origin_count == 0:
                max_cost = cost + cost_margin
        for slot in range(adjacency.offsets[edge], adjacency.offsets[edge + 1]):
            predecessor, new_cost = adjacency.source_edges[slot], cost + turn_costs[adjacency.turns[slot]]
            if new_cost < costs[predecessor]:
                costs[predecessor], next_turns[predecessor] = new_cost, adjacency.turns[slot]
                heap_size = heap_push(heap_keys, heap_items, heap_size, new_cost, predecessor)
    counts[0] = counts[1] = settled_count
    for index in range(heap_size):
        if heap_keys[index] == costs[heap_items[index]]:
            reached_edges[counts[1]] = heap_items[index]
            counts[1] += 1
    for origin in origins:
        is_origin[origin] = False


def find_shortest_paths(turns: Turns, turn_costs: FloatArray, origins: IntArray, destinations: IntArray) -> Ragged:
    """The minimum-cost route for each pair of edges, including both, or an empty route if there is none."""
    group_offsets, order = group_indices(destinations, len(turns.offsets) - 1)
    routes = _find_grouped_routes(
        turns,
        build_reverse_adjacency(turns),
        turn_costs.astype(np.float64),
        create_shortest_path_tree(turns),
        group_offsets,
        origins[order],
    )
    return Ragged(*routes).take(np.argsort(order))


@njit(cache=True, nogil=True)
def _find_grouped_routes(
    turns: Turns,
    adjacency: ReverseAdjacency,
    turn_costs: FloatArray,
    tree: ShortestPathTree,
    group_offsets: IntArray,
    origins: IntArray,
) -> tuple[IntArray, IntArray]:
    """Destination edge `d` has the origins `group_offsets[d] : group_offsets[d + 1]`, which share one search."""
    offsets, edges, edge_count = np.zeros(len(origins) + 1, np.int64), np.empty(len(origins), np.int32), 0
    for destination in range(len(group_offsets) - 1):
        start, end = group_offsets[destination], group_offsets[destination + 1]
        if start < end:
            run_backward_dijkstra(adjacency, turn_costs, tree, destination, origins[start:end], 0.0)
        for query in range(start, end):
            edges, edge = ensure_capacity(edges, edge_count + tree.counts[0]), origins[query]
            while tree.costs[edge] < np.inf:
                edges[edge_count] = edge
                edge_count += 1
                if edge == destination:
                    break
                edge = turns.target[tree.next_turns[edge]]
            offsets[query + 1] = edge_count
    return offsets, edges[:edge_count]
