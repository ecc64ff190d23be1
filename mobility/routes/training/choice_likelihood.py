"""The likelihood of the turns that trips took, under given turn costs.

At each junction, an exit is modelled as chosen with probability proportional to exp(-cheapest cost to the destination
through it), so costs are in nats. One backward search serves all trips to a destination, and the gradient of a cheapest
cost is the indicator of the cheapest route.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.execution.partitions import Broadcast, Partitions
from mobility.kernels.arrays import FloatArray, IntArray, group_indices, make_read_only
from mobility.network.graph import Network, Turns
from mobility.network.shortest_paths.dijkstra import ReverseAdjacency
from mobility.routes.training.bucket_search import BucketSearch, create_bucket_search, reset_search, run_bucket_search
from mobility.routes.trips import Trips, find_route_turns

# An exit that costs this much more than the trip's first edge gets probability 0.
_SEARCH_MARGIN = 5.0
# Added to each choice's probability, which limits the influence of a detour or a badly matched route.
OUTLIER_PROBABILITY = 0.025
# A choice is encoded as its destination above these bits, and its turn below.
_TURN_BITS = 32


class DestinationChoices(NamedTuple):
    """For each of `destinations`, the distinct turns that trips to it took, in CSR form, and how often."""

    destinations: IntArray
    offsets: IntArray
    turns: IntArray
    counts: IntArray


def group_choices(network: Broadcast[Network], trips: Partitions[Trips], count: int) -> Partitions[DestinationChoices]:
    """`count` partitions. All choices on the way to one destination are in one of them."""
    return trips.exchange(_split_choices, (network, count), count).map(_merge_choices)


def _split_choices(shared: tuple[Broadcast[Network], int], trips: Trips) -> list[IntArray]:
    network, count = shared[0].get(), shared[1]
    turns = find_route_turns(network, trips.edges)
    destinations = trips.edges.last_values[turns.row_indices].astype(np.int64)
    offsets, order = group_indices(destinations % count, count)
    return np.split((destinations << _TURN_BITS | turns.values)[order], offsets[1:-1])


def _merge_choices(_: None, pieces: list[IntArray]) -> DestinationChoices:
    choices, counts = np.unique(np.concatenate(pieces), return_counts=True)
    destinations, starts = np.unique(choices >> _TURN_BITS, return_index=True)
    turns = (choices % (1 << _TURN_BITS)).astype(np.int32)
    return DestinationChoices(destinations, np.append(starts, len(choices)), turns, counts.astype(np.int32))


def compute_gradient(
    turns: Turns,
    reverse_adjacency: ReverseAdjacency,
    turn_costs: FloatArray,
    choices: DestinationChoices,
    rows: IntArray,
) -> FloatArray:
    """Of the negative log-likelihood of the choices of the destinations at `rows`, with respect to `turn_costs`."""
    graph = make_read_only((turns, reverse_adjacency, turn_costs))
    search = create_bucket_search(reverse_adjacency, turn_costs)
    return _compute_gradient(*graph, search, make_read_only(choices), rows)


@njit(cache=True, nogil=True)
def _compute_gradient(
    turns: Turns,
    reverse_adjacency: ReverseAdjacency,
    costs: FloatArray,
    search: BucketSearch,
    all_choices: DestinationChoices,
    rows: IntArray,
) -> FloatArray:
    gradient, flow = np.zeros(len(costs), np.float32), np.zeros(len(search.costs), np.float32)
    odds = np.empty(np.diff(turns.offsets).max())
    for row in rows:
        destination, start, end = all_choices.destinations[row], all_choices.offsets[row], all_choices.offsets[row + 1]
        choices = all_choices.turns[start:end]
        reached_count = run_bucket_search(
            reverse_adjacency, search, np.int64(destination), turns.source[choices], _SEARCH_MARGIN
        )
        for choice, count in zip(choices, all_choices.counts[start:end]):  # noqa: B905 - numba has no `strict`
            state, total_odds = turns.source[choice], 0.0
            first, last = turns.offsets[state], turns.offsets[state + 1]
            for turn in range(first, last):
                odds[turn - first] = np.exp(search.costs[state] - costs[turn] - search.costs[turns.target[turn]])
                total_odds += odds[turn - first]
            inlier_weight = count * odds[choice - first] / (odds[choice - first] + OUTLIER_PROBABILITY * total_odds)
            for turn in range(first, last):
                residual = inlier_weight * ((turn == choice) - odds[turn - first] / total_odds)
                gradient[turn] += residual
                flow[turns.target[turn]] += residual
        # Each exit's residual also applies to every turn of the cheapest route from it.
        for index in range(reached_count - 1, 0, -1):
            edge = search.reached_edges[index]
            if flow[edge]:
                next_turn = reverse_adjacency.turns[search.next_slots[edge]]
                gradient[next_turn] += flow[edge]
                flow[turns.target[next_turn]] += flow[edge]
                flow[edge] = 0.0
        flow[destination] = 0.0
        reset_search(search, reached_count)
    return gradient
