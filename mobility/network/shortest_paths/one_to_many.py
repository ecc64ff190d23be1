"""Cheapest paths from one point to many by Dijkstra's algorithm, for costs that have no hierarchy."""

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.kernels.heap import heap_pop, heap_push
from mobility.network.graph import Turns
from mobility.network.shortest_paths.many_to_many import Terminals

# The targets are tested each time that this many more edges are settled.
_CHECK_INTERVAL = 2048


@njit(cache=True, nogil=True)
def search_path_sums(
    turns: Turns,
    turn_costs: FloatArray,
    edge_values: FloatArray,
    sources: Terminals,
    targets: Terminals,
    is_needed: BoolArray,
) -> FloatArray:
    """Channels by sources by targets: the cheapest path's cost, then its sum of each column of `edge_values`.

    A cell's cost is infinite if it has no path, or is false in `is_needed`.
    """
    edge_count, sum_count = edge_values.shape
    cells = np.full((1 + sum_count, is_needed.shape[0], is_needed.shape[1]), np.inf, np.float32)
    costs, sums = np.empty(edge_count), np.empty((edge_count, sum_count), np.float32)
    keys = np.empty(len(turn_costs) + len(sources.edges) + 1)
    items = np.empty(len(keys), np.int32)
    for row in range(len(is_needed)):
        columns, heap_size, settled_count = np.flatnonzero(is_needed[row]), 0, 0
        if not len(columns):
            continue
        costs[:] = np.inf
        for item in range(sources.offsets[row], sources.offsets[row + 1]):
            edge = sources.edges[item]
            if sources.values[item, 0] < costs[edge]:
                costs[edge] = sources.values[item, 0]
                for channel in range(sum_count):
                    sums[edge, channel] = sources.values[item, 1 + channel]
                heap_size = heap_push(keys, items, heap_size, costs[edge], edge)
        while heap_size:
            cost, edge, heap_size = heap_pop(keys, items, heap_size)
            if cost > costs[edge]:
                continue
            for turn in range(turns.offsets[edge], turns.offsets[edge + 1]):
                successor, new_cost = turns.target[turn], cost + turn_costs[turn]
                if new_cost < costs[successor]:
                    costs[successor] = new_cost
                    for channel in range(sum_count):
                        sums[successor, channel] = sums[edge, channel] + edge_values[successor, channel]
                    heap_size = heap_push(keys, items, heap_size, new_cost, successor)
            settled_count += 1
            if settled_count % _CHECK_INTERVAL == 0 and _are_final(targets, columns, costs, cost):
                break
        for column in columns:
            for item in range(targets.offsets[column], targets.offsets[column + 1]):
                edge = targets.edges[item]
                if costs[edge] + targets.values[item, 0] < cells[0, row, column]:
                    cells[0, row, column] = costs[edge] + targets.values[item, 0]
                    for channel in range(sum_count):
                        cells[1 + channel, row, column] = sums[edge, channel] + targets.values[item, 1 + channel]
    return cells


@njit(cache=True, _nrt=False)
def _are_final(targets: Terminals, columns: IntArray, costs: FloatArray, settled_cost: float) -> bool:
    """Whether no edge that costs more than `settled_cost` can improve any of `columns`."""
    for column in columns:
        min_cost = lower_bound = np.inf
        for item in range(targets.offsets[column], targets.offsets[column + 1]):
            cost, end_cost = costs[targets.edges[item]], targets.values[item, 0]
            min_cost, lower_bound = min(min_cost, cost + end_cost), min(lower_bound, min(cost, settled_cost) + end_cost)
        if lower_bound < min_cost:
            return False
    return True
