"""Exact and greedy search for the most likely route between two edges."""

from enum import IntEnum

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray, ensure_capacity
from mobility.kernels.heap import heap_pop, heap_push
from mobility.network.shortest_paths.hierarchy import compute_cost_to_target
from mobility.routes.search.pair_costs import PairWorkspace
from mobility.routes.search.scoring import ScoringWorkspace, TurnScorer, begin_query, score_exits
from mobility.routes.search.selection import QueryEndpoints, SelectionProblem, get_penalty, select_endpoints
from mobility.routes.search.workspaces import MAX_GREEDY_STEPS, DijkstraWorkspace

# After expanding this many states, exact search falls back to the cheapest route.
MAX_STATES = 10_000
# Greedy search stops this much further from the destination than its closest approach.
MAX_GREEDY_DIVERGENCE_KM = 2.0


class SearchOutcome(IntEnum):
    FOUND = 0
    CHEAPEST = 1
    NOT_ARRIVED = 2
    UNREACHABLE = 3


@njit(cache=True, nogil=True)
def search_routes(
    scorer: TurnScorer,
    scoring: ScoringWorkspace,
    dijkstra: DijkstraWorkspace,
    pairs: PairWorkspace,
    problem: SelectionProblem,
    penalties: FloatArray,
    traffic: FloatArray,
    order: IntArray,
    greedy: bool,
    max_states: int,
    endpoints: QueryEndpoints,
) -> tuple[IntArray, IntArray, FloatArray, IntArray]:
    """Fills `endpoints`, and returns the routes' offsets and edges, their log-probabilities and `SearchOutcome`s.

    Queries are answered in `order`, which changes only the speed, unless they have a continuity. A query is answered
    without `penalties` first, so that they change nothing about a route that avoids their edges.
    """
    query_count = len(order)
    offsets, buffer_starts = np.zeros(query_count + 1, np.int64), np.empty(query_count, np.int64)
    buffer, total_size = np.empty(32 * query_count, np.int32), 0
    log_probs = np.full(query_count, np.nan)
    outcomes = np.full(query_count, SearchOutcome.UNREACHABLE.value, np.int8)
    for query in order:
        size = 0
        for applied in (penalties[:0], penalties):
            select_endpoints(scorer, scoring, dijkstra, pairs, problem, applied, query, endpoints)
            origin, destination = endpoints.first_edges[query], endpoints.last_edges[query]
            dijkstra.route[0], size, log_prob, outcome = origin, 0, np.nan, SearchOutcome.UNREACHABLE.value
            if endpoints.needs_search[query]:
                begin_query(scorer, scoring, origin, destination, traffic[query])
                size, log_prob, outcome = _search_route(scorer, scoring, dijkstra, applied, greedy, max_states)
            elif origin >= 0:
                size, log_prob, outcome = 1, 0.0, SearchOutcome.FOUND.value
            log_probs[query], outcomes[query] = log_prob, outcome
            if not _sum_penalties(penalties, dijkstra.route[:size]):
                break
        buffer = ensure_capacity(buffer, total_size + size)
        for index in range(size):
            buffer[total_size + index] = dijkstra.route[index]
        buffer_starts[query], offsets[query + 1], total_size = total_size, size, total_size + size
    edges = np.empty(total_size, np.int32)
    for query in range(query_count):
        for index in range(offsets[query + 1]):
            edges[offsets[query] + index] = buffer[buffer_starts[query] + index]
        offsets[query + 1] += offsets[query]
    return offsets, edges, log_probs, outcomes


@njit(cache=True, forceinline=True, _nrt=False)
def _sum_penalties(penalties: FloatArray, edges: IntArray) -> float:
    total = 0.0
    for edge in edges:
        total += get_penalty(penalties, edge)
    return total


@njit(cache=True, _nrt=False)
def _search_route(
    scorer: TurnScorer,
    scoring: ScoringWorkspace,
    dijkstra: DijkstraWorkspace,
    penalties: FloatArray,
    greedy: bool,
    max_states: int,
) -> tuple[int, float, int]:
    """Writes the route to `dijkstra.route`, and returns its size, its log-probability and the `SearchOutcome`."""
    destination, route = scoring.query_edges[1], dijkstra.route
    if greedy:
        size, log_prob = _walk_greedily(scorer, scoring, penalties, route)
        has_arrived = size > 1 and route[size - 1] == destination
        return size, log_prob, SearchOutcome.FOUND.value if has_arrived else SearchOutcome.NOT_ARRIVED.value
    size, cost, _ = run_dijkstra(scorer, scoring, dijkstra, penalties, np.bool_(True), max_states, 0.0)
    if size:
        return size, _sum_penalties(penalties, route[1 : size - 1]) - cost, SearchOutcome.FOUND.value
    size, _, _ = run_dijkstra(scorer, scoring, dijkstra, penalties, np.bool_(False), len(route), 0.0)
    if not size:
        return 0, np.nan, SearchOutcome.UNREACHABLE.value
    return size, _compute_log_prob(scorer, scoring, route[:size]), SearchOutcome.CHEAPEST.value


@njit(cache=True, nogil=True, _nrt=False)
def run_dijkstra(
    scorer: TurnScorer,
    scoring: ScoringWorkspace,
    dijkstra: DijkstraWorkspace,
    penalties: FloatArray,
    by_likelihood: bool | np.bool_,
    max_states: int,
    margin: float,
) -> tuple[int, float, int]:
    """Dijkstra's algorithm for the query begun on `scoring`. It scores a state only when it pops it.

    Costs are negative log-probabilities if `by_likelihood`, and otherwise reduced turn costs, which makes this A*.
    Entering an edge adds its item of `penalties`, unless it is the destination, which every route enters once.
    With a `margin`, the search continues that far past the destination's cost and records the turns that it scores.
    Returns the route's size (0 on failure), its cost, and the number of turns recorded.
    """
    costs, parents, reached, keys, items, route, scored_turns, scored_costs = dijkstra
    origin, destination, offsets = scoring.query_edges[0], scoring.query_edges[1], scorer.geometry.offsets
    heap_size, reached_count, state_count, turn_count = heap_push(keys, items, 0, 0.0, origin), 0, 0, 0
    route_size, route_cost = 0, np.inf
    while heap_size and state_count < max_states and keys[0] < route_cost + margin:
        cost, state, heap_size = heap_pop(keys, items, heap_size)
        if cost > costs[state]:
            continue
        if state == destination and state_count:
            route_size, route_cost = _reconstruct_route(parents, origin, destination, route), cost
            continue
        if by_likelihood:
            score_exits(scorer, scoring, np.int64(state))
        else:
            _fill_reduced_costs(scorer, scoring, np.int64(state))
        state_count += 1
        for turn in range(offsets[state], offsets[state + 1]):
            edge, turn_cost = scorer.geometry.target[turn], scoring.exit_costs[turn - offsets[state]]
            turn_cost += get_penalty(penalties, edge) if edge != destination else 0.0
            if margin and turn_cost < np.inf:
                scored_turns[turn_count], scored_costs[turn_count] = turn, turn_cost
                turn_count += 1
            if cost + turn_cost < costs[edge] and (edge != origin or edge == destination):
                if costs[edge] == np.inf:
                    reached[reached_count] = edge
                    reached_count += 1
                costs[edge], parents[edge] = cost + turn_cost, state
                heap_size = heap_push(keys, items, heap_size, costs[edge], edge)
    for index in range(reached_count):
        costs[reached[index]] = np.inf
    return route_size, route_cost, turn_count


@njit(cache=True, forceinline=True, _nrt=False)
def _fill_reduced_costs(scorer: TurnScorer, scoring: ScoringWorkspace, state: int) -> None:
    first_turn, potential = (
        scorer.geometry.offsets[state],
        compute_cost_to_target(scorer.hierarchy, scoring.potentials, state),
    )
    for turn in range(first_turn, scorer.geometry.offsets[state + 1]):
        remaining = compute_cost_to_target(scorer.hierarchy, scoring.potentials, scorer.geometry.target[turn])
        cost = scorer.search_costs[turn] + remaining
        scoring.exit_costs[turn - first_turn] = max(cost - potential, 0.0) if cost < np.inf else np.inf


@njit(cache=True, _nrt=False)
def _reconstruct_route(parents: IntArray, origin: int, destination: int, route: IntArray) -> int:
    size, edge = 2, parents[destination]
    while edge != origin:
        size, edge = size + 1, parents[edge]
    route[size - 1] = destination
    for index in range(size - 2, 0, -1):
        route[index] = parents[route[index + 1]]
    return size


@njit(cache=True, _nrt=False)
def _walk_greedily(
    scorer: TurnScorer, scoring: ScoringWorkspace, penalties: FloatArray, route: IntArray
) -> tuple[int, float]:
    """Always takes the likeliest exit. A walk that does not arrive is truncated at its closest approach."""
    geometry, destination, log_prob = scorer.geometry, scoring.query_edges[1], 0.0
    closest_km, closest = np.inf, (1, 0.0)
    for size in range(1, MAX_GREEDY_STEPS + 2):
        state = np.int64(route[size - 1])
        if state == destination and size > 1:
            return size, log_prob
        ends = geometry.endpoints_km
        distance_km = np.hypot(ends[state, 2] - ends[destination, 2], ends[state, 3] - ends[destination, 3])
        if distance_km < closest_km:
            closest_km, closest = distance_km, (size, log_prob)
        exit_count = geometry.offsets[state + 1] - geometry.offsets[state]
        if exit_count == 0 or distance_km > closest_km + MAX_GREEDY_DIVERGENCE_KM:
            break
        score_exits(scorer, scoring, state)
        likeliest, min_cost = 0, np.inf
        for slot in range(exit_count):
            edge = geometry.target[geometry.offsets[state] + slot]
            cost = scoring.exit_costs[slot] + (get_penalty(penalties, edge) if edge != destination else 0.0)
            if cost < min_cost:
                likeliest, min_cost = slot, cost
        if min_cost == np.inf:
            break
        route[size] = geometry.target[geometry.offsets[state] + likeliest]
        log_prob -= scoring.exit_costs[likeliest]
    return closest


@njit(cache=True, _nrt=False)
def _compute_log_prob(scorer: TurnScorer, scoring: ScoringWorkspace, route: IntArray) -> float:
    log_prob = 0.0
    for index in range(len(route) - 1):
        state, slot = np.int64(route[index]), 0
        while scorer.geometry.target[scorer.geometry.offsets[state] + slot] != route[index + 1]:
            slot += 1
        score_exits(scorer, scoring, state)
        log_prob -= scoring.exit_costs[slot]
    return log_prob
