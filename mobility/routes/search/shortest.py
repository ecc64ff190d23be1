"""The shortest route by length between two snapped points."""

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, IntArray, make_read_only
from mobility.kernels.scratch import ThreadLocal
from mobility.network.graph import Network
from mobility.network.legs import Leg
from mobility.network.shortest_paths.dijkstra import (
    build_reverse_adjacency,
    create_shortest_path_tree,
    run_backward_dijkstra,
)
from mobility.routes.costs import mask_mid_road_u_turns

# As in OSRM, a route turns round at a dead end. At a junction it does so only if no other route exists.
_JUNCTION_U_TURN_PENALTY_M = 1e7


class ShortestPathRouter:
    """It is thread-safe."""

    def __init__(self, network: Network) -> None:
        turns = network.turns
        is_junction_u_turn = network.is_u_turn & (np.diff(turns.offsets) > 1)[turns.source]
        costs_m = network.length_m[turns.target] + _JUNCTION_U_TURN_PENALTY_M * is_junction_u_turn
        self._network, self._turn_costs_m = network, make_read_only(mask_mid_road_u_turns(network, costs_m))
        self._reverse_adjacency, self._trees = (
            make_read_only(build_reverse_adjacency(turns)),
            ThreadLocal(create_shortest_path_tree, turns),
        )

    def find_leg(
        self, starts: list[tuple[int, float]], ends: list[tuple[int, float]], is_closed: BoolArray
    ) -> Leg | None:
        """The shortest route from any of `starts` to any of `ends`, which are edges with fractions along them.

        `is_closed` has an item for each edge, or is empty.
        """
        network, turns, tree, turn_costs_m = self._network, self._network.turns, self._trees.get(), self._turn_costs_m
        if is_closed.any():
            starts, ends = ([end for end in positions if not is_closed[end[0]]] for positions in (starts, ends))
            turn_costs_m = make_read_only(np.where(is_closed[turns.target], np.inf, turn_costs_m))
        start_turns = [np.arange(turns.offsets[edge], turns.offsets[edge + 1]) for edge, _ in starts]
        exits, best_leg, best_m = turns.target[np.concatenate(start_turns)], None, np.inf
        for end_edge, end in ends:
            for first, start in starts:
                if network.edge_rows[first] == end_edge and start <= end:
                    return Leg(np.array([first]), start, end)
        for end_edge, end in ends:
            for last in network.variants.take(np.array([end_edge])).values.tolist():
                run_backward_dijkstra(self._reverse_adjacency, turn_costs_m, tree, last, exits, 0.0)
                for (first, start), first_turns in zip(starts, start_turns, strict=True):
                    # Searching from the exits also finds the way round to a point further back on the first edge.
                    costs_m = turn_costs_m[first_turns] + tree.costs[turns.target[first_turns]]
                    ends_m = (1 - start) * network.length_m[first] - (1 - end) * network.length_m[last]
                    if (length_m := costs_m.min(initial=np.inf) + ends_m) < best_m:
                        second = turns.target[first_turns[costs_m.argmin()]]
                        best_leg, best_m = (
                            Leg(_follow_tree(turns.target, tree.next_turns, first, second, last), start, end),
                            length_m,
                        )
        return best_leg


@njit(cache=True)
def _follow_tree(turn_targets: IntArray, next_turns: IntArray, first: int, second: int, last: int) -> IntArray:
    edges = [np.int64(first), np.int64(second)]
    while edges[-1] != last:
        edges.append(np.int64(turn_targets[next_turns[edges[-1]]]))
    return np.array(edges)
