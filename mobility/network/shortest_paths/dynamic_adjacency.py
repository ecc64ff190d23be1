"""The graph that contraction changes: it gains shortcuts and loses vertices."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import IntArray, compute_offsets, ensure_capacity


class DynamicAdjacency(NamedTuple):
    """Growable rows in one pool. Of `n` vertices, `v` has its out-arcs in row `v` and its in-arcs in row `n + v`."""

    starts: IntArray
    sizes: IntArray
    capacities: IntArray
    # The pool: each arc's other endpoint, and its cost.
    neighbours: IntArray
    costs: IntArray


def build_adjacency(source: IntArray, target: IntArray, costs: IntArray, vertex_count: int) -> DynamicAdjacency:
    rows = np.concatenate([source, target + vertex_count])
    order, sizes = np.argsort(rows, kind="stable"), np.bincount(rows, minlength=2 * vertex_count)
    neighbours = np.concatenate([target, source])[order].astype(np.uint32)
    return DynamicAdjacency(compute_offsets(sizes)[:-1], sizes, sizes.copy(), neighbours, np.tile(costs, 2)[order])


@njit(cache=True)
def add_shortcuts(adjacency: DynamicAdjacency, pool_size: int, shortcuts: IntArray) -> tuple[DynamicAdjacency, int]:
    """A full row moves to the end of the pool, of which `pool_size` slots are used."""
    starts, sizes, capacities, neighbours, costs = adjacency
    for index in range(len(shortcuts)):
        tail, head, cost = shortcuts[index, 0], shortcuts[index, 1], shortcuts[index, 2]
        for row, neighbour in ((tail, head), (len(sizes) // 2 + head, tail)):
            slot, end = starts[row], starts[row] + sizes[row]
            while slot < end and neighbours[slot] != neighbour:
                slot += 1
            if slot < end:
                costs[slot] = min(costs[slot], cost)
                continue
            if sizes[row] == capacities[row]:
                old_start, starts[row], capacities[row] = starts[row], pool_size, 2 * sizes[row] + 2
                pool_size += capacities[row]
                neighbours, costs = ensure_capacity(neighbours, pool_size), ensure_capacity(costs, pool_size)
                for offset in range(sizes[row]):
                    neighbours[starts[row] + offset] = neighbours[old_start + offset]
                    costs[starts[row] + offset] = costs[old_start + offset]
            neighbours[starts[row] + sizes[row]], costs[starts[row] + sizes[row]] = neighbour, cost
            sizes[row] += 1
    return DynamicAdjacency(starts, sizes, capacities, neighbours, costs), pool_size


@njit(cache=True, _nrt=False)
def remove_neighbour(adjacency: DynamicAdjacency, row: int, neighbour: int) -> None:
    """`row` must contain `neighbour`."""
    starts, sizes, _, neighbours, costs = adjacency
    slot = starts[row]
    while neighbours[slot] != neighbour:
        slot += 1
    sizes[row] -= 1
    neighbours[slot], costs[slot] = neighbours[starts[row] + sizes[row]], costs[starts[row] + sizes[row]]
