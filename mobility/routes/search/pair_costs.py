"""The cost of the cheapest route between each of a query's first edges and each of up to `MAX_TARGETS` last edges."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.kernels.heap import heap_pop, heap_push
from mobility.kernels.simd import fill_vector, load_vector, store_vector, take_minimum
from mobility.network.shortest_paths.hierarchy import MAX_TARGETS, compute_costs_to_targets
from mobility.routes.search.scoring import ScoringWorkspace, TurnScorer
from mobility.routes.search.workspaces import DijkstraWorkspace


class PairWorkspace(NamedTuple):
    """A row for each origin candidate, and a lane for each target of the hierarchy's workspace."""

    # -1 for a candidate that is excluded.
    first_edges: IntArray
    last_edges: IntArray
    # Each lane's destination candidate.
    ends: IntArray
    # What each row and lane adds to a pair's cost, for `search_penalized_pair`.
    row_costs: FloatArray
    lane_costs: FloatArray
    # Rows by lanes: the sum of the costs of the turns, of which there is at least one.
    turn_costs: FloatArray


def create_pair_workspace(row_count: int) -> PairWorkspace:
    indices, turn_costs = np.empty((2, MAX_TARGETS), np.int64), np.empty((row_count, MAX_TARGETS), np.float32)
    return PairWorkspace(
        np.empty(row_count, np.int64), indices[0], indices[1], np.empty(row_count), np.empty(MAX_TARGETS), turn_costs
    )


@njit(cache=True, forceinline=True, _nrt=False)
def fill_pair_costs(scorer: TurnScorer, scoring: ScoringWorkspace, pairs: PairWorkspace, row_count: int) -> None:
    """Fills `pairs.turn_costs` from the hierarchy, which knows no penalties."""
    geometry, potentials = scorer.geometry, scoring.potentials
    for row in range(row_count):
        first, min_costs = pairs.first_edges[row], fill_vector(np.inf, MAX_TARGETS)
        if first >= 0:
            for turn in range(geometry.offsets[first], geometry.offsets[first + 1]):
                index = compute_costs_to_targets(scorer.hierarchy, potentials, geometry.target[turn])
                via_turn = load_vector(potentials.costs, index, MAX_TARGETS) + scorer.search_costs[turn]
                min_costs = take_minimum(via_turn, min_costs)
        store_vector(pairs.turn_costs, row * MAX_TARGETS, min_costs)


@njit(cache=True, _nrt=False)
def search_penalized_pair(
    scorer: TurnScorer,
    scoring: ScoringWorkspace,
    dijkstra: DijkstraWorkspace,
    penalties: FloatArray,
    pairs: PairWorkspace,
    row_count: int,
    lane_count: int,
) -> None:
    """Gives the cheapest pair its `turn_costs` with the `penalties` of the edges entered, and the others infinity.

    One A* search runs from all rows to all lanes. No penalty is negative, so the hierarchy gives lower bounds.
    """
    costs, roots, reached, keys, items = dijkstra[:5]
    offsets, heap_size, reached_count = scorer.geometry.offsets, 0, 0
    min_cost, best_row, best_lane, next_row = np.inf, 0, 0, 0
    # A label is the cost so far plus the lower bound of the rest. The first iterations expand the rows' edges.
    while next_row < row_count or (heap_size and keys[0] < min_cost):
        if next_row < row_count:
            row, state, label, next_row = next_row, pairs.first_edges[next_row], -np.inf, next_row + 1
            if state < 0:
                continue
            cost = pairs.row_costs[row]
        else:
            label, state, heap_size = heap_pop(keys, items, heap_size)
            if label > costs[state]:
                continue
            row, cost = roots[state], label - _compute_lower_bound(scorer, scoring, pairs, lane_count, state)
            for lane in range(lane_count):
                if pairs.last_edges[lane] == state and cost + pairs.lane_costs[lane] < min_cost:
                    min_cost, best_row, best_lane = cost + pairs.lane_costs[lane], row, lane
        for turn in range(offsets[state], offsets[state + 1]):
            edge = scorer.geometry.target[turn]
            remaining = _compute_lower_bound(scorer, scoring, pairs, lane_count, edge)
            # Rounding must not let a label fall below its parent's, which would reopen states.
            new_label = max(cost + scorer.search_costs[turn] + penalties[edge] + remaining, label)
            if new_label < costs[edge]:
                if costs[edge] == np.inf:
                    reached[reached_count] = edge
                    reached_count += 1
                costs[edge], roots[edge] = new_label, row
                heap_size = heap_push(keys, items, heap_size, new_label, edge)
    for index in range(reached_count):
        costs[reached[index]] = np.inf
    for row in range(row_count):
        store_vector(pairs.turn_costs, row * MAX_TARGETS, fill_vector(np.inf, MAX_TARGETS))
    if min_cost < np.inf:
        pairs.turn_costs[best_row, best_lane] = min_cost - pairs.row_costs[best_row] - pairs.lane_costs[best_lane]


@njit(cache=True, forceinline=True, _nrt=False)
def _compute_lower_bound(
    scorer: TurnScorer, scoring: ScoringWorkspace, pairs: PairWorkspace, lane_count: int, edge: int
) -> float:
    index, min_cost = compute_costs_to_targets(scorer.hierarchy, scoring.potentials, edge), np.inf
    for lane in range(lane_count):
        min_cost = min(min_cost, scoring.potentials.costs[index + lane] + pairs.lane_costs[lane])
    return min_cost
