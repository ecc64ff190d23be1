"""Backward Dijkstra with a bucket queue (Dial's algorithm), for the many searches that learning the costs takes.

The order within a bucket is arbitrary. That is exact while no turn costs less than a bucket's width, which holds unless
some turn costs over 65,000 times `MIN_TURN_COST`. A cost is otherwise too high by at most a width for each turn.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.network.shortest_paths.dijkstra import ReverseAdjacency
from mobility.routes.costs import MIN_TURN_COST

# The queue is circular, and spans more than the highest turn cost.
_MAX_BUCKET_COUNT = 1 << 16


class BucketSearch(NamedTuple):
    """The result of the last search, and scratch space for one thread."""

    # The turns' costs by their slot in the reverse adjacency, which spares the search a cache miss for each.
    slot_costs: FloatArray
    # Each edge's cost to the destination, or infinity if the search did not reach it, and the slot of its next turn.
    costs: FloatArray
    next_slots: IntArray
    # Every reached edge, after the edge that its next turn leads to.
    reached_edges: IntArray
    is_settled: BoolArray
    is_origin: BoolArray
    # Each bucket is a linked list of entries, which ends at entry 0.
    bucket_width: float
    first_entries: IntArray
    next_entries: IntArray
    entry_edges: IntArray


def create_bucket_search(adjacency: ReverseAdjacency, turn_costs: FloatArray) -> BucketSearch:
    """`turn_costs` are finite."""
    edge_count, max_cost = len(adjacency.offsets) - 1, float(turn_costs.max())
    bucket_width = max(MIN_TURN_COST, max_cost / (_MAX_BUCKET_COUNT - 3))
    return BucketSearch(
        turn_costs.astype(np.float32, copy=False)[adjacency.turns],
        np.full(edge_count, np.inf, np.float32),
        np.empty(edge_count, np.uint32),
        np.empty(edge_count, np.uint32),
        np.zeros(edge_count, np.bool_),
        np.zeros(edge_count, np.bool_),
        bucket_width,
        np.zeros(1 << int(max_cost / bucket_width + 2).bit_length(), np.uint32),
        np.empty(len(turn_costs) + 2, np.uint32),
        np.empty(len(turn_costs) + 2, np.uint32),
    )


@njit(cache=True, nogil=True, _nrt=False)
def run_bucket_search(
    adjacency: ReverseAdjacency,
    search: BucketSearch,
    destination: int,
    origins: IntArray,
    cost_margin: float,
) -> int:
    """Settles every edge whose cost exceeds the highest among `origins` by at most `cost_margin`.

    Returns the number of reached edges. Pass it to `reset_search` before the next search.
    """
    slot_costs, costs, next_slots, reached_edges, is_settled, is_origin = search[:6]
    (bucket_width, first_entries, next_entries, entry_edges), (offsets, _, source_edges) = search[6:], adjacency
    pending_origin_count, scale, mask = 0, 1 / bucket_width, np.uint64(len(first_entries) - 1)
    for origin in origins:
        pending_origin_count += not is_origin[origin]
        is_origin[origin] = True
    costs[destination], first_entries[0], next_entries[1], entry_edges[1] = 0.0, 1, 0, destination
    bucket, entry_count, popped_count, reached_count, max_cost = 0, 1, 0, 0, np.inf
    while popped_count < entry_count and bucket * bucket_width <= max_cost:
        entry = first_entries[np.uint64(bucket) & mask]
        if not entry:
            bucket += 1
            continue
        edge, first_entries[np.uint64(bucket) & mask] = entry_edges[entry], next_entries[entry]
        popped_count += 1
        if is_settled[edge]:
            continue
        cost, is_settled[edge], reached_edges[reached_count] = costs[edge], True, edge
        reached_count += 1
        if is_origin[edge]:
            pending_origin_count -= 1
            if pending_origin_count == 0:
                max_cost = cost + cost_margin
        for slot in range(offsets[edge], offsets[edge + np.uint32(1)]):
            predecessor, new_cost = source_edges[np.uint64(slot)], cost + slot_costs[np.uint64(slot)]
            if new_cost < costs[predecessor] and not is_settled[predecessor]:
                costs[predecessor], next_slots[predecessor] = new_cost, slot
                entry_count += 1
                index = np.uint64(np.int64(new_cost * scale)) & mask
                entry_edges[entry_count], next_entries[entry_count] = predecessor, first_entries[index]
                first_entries[index] = entry_count
    for origin in origins:
        is_origin[origin] = False
    return _drain_queue(search, np.uint64(bucket), entry_count - popped_count, reached_count)


@njit(cache=True, _nrt=False)
def _drain_queue(search: BucketSearch, bucket: np.uint64, entry_count: int, reached_count: int) -> int:
    """Appends the queued edges to the reached ones, with their tentative costs. Returns the new count."""
    while entry_count:
        index = bucket & np.uint64(len(search.first_entries) - 1)
        entry, search.first_entries[index] = search.first_entries[index], 0
        while entry:
            edge, entry = search.entry_edges[entry], search.next_entries[entry]
            entry_count -= 1
            if not search.is_settled[edge]:
                search.is_settled[edge], search.reached_edges[reached_count] = True, edge
                reached_count += 1
        bucket += np.uint64(1)
    return reached_count


@njit(cache=True, _nrt=False)
def reset_search(search: BucketSearch, reached_count: int) -> None:
    for edge in search.reached_edges[:reached_count]:
        search.costs[edge], search.is_settled[edge] = np.inf, False
