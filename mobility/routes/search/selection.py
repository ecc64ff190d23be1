"""Selects a query's first and last edge among its candidates, by their costs and the cost of the route between."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged
from mobility.network.shortest_paths.hierarchy import MAX_TARGETS, set_targets
from mobility.routes.search.candidates import TIE_M, Candidates
from mobility.routes.search.pair_costs import PairWorkspace, fill_pair_costs, search_penalized_pair
from mobility.routes.search.scoring import ScoringWorkspace, TurnScorer
from mobility.routes.search.workspaces import DijkstraWorkspace


class Continuity(IntEnum):
    """How a query's origin depends on the destination selected for the query before it."""

    NONE = 0
    SAME_POSITION = 1
    SAME_EDGE = 2


class SelectionProblem(NamedTuple):
    """A batch of queries, and what selection needs of the model besides its `TurnScorer`."""

    origins: Candidates
    destinations: Candidates
    # A `Continuity` for each query.
    continuity: IntArray
    edge_costs: FloatArray
    variants: Ragged
    is_terminal_copy: BoolArray
    # `EndpointWeights.route`.
    route_weights: FloatArray


class QueryEndpoints(NamedTuple):
    """One item for each query. Without a connected pair of candidates, its edges and candidates are -1."""

    first_edges: IntArray
    # May be a restriction copy.
    last_edges: IntArray
    origin_candidates: IntArray
    destination_candidates: IntArray
    start_fractions: FloatArray
    end_fractions: FloatArray
    # False if the route is a part of its first edge.
    needs_search: BoolArray
    # The cost of the cheapest route, and that of the pair, which includes the candidates' own.
    route_costs: FloatArray
    pair_costs: FloatArray

    @classmethod
    def allocate(cls, query_count: int) -> QueryEndpoints:
        indices, floats = np.full((4, query_count), -1), np.zeros((4, query_count))
        return cls._make([*indices, *floats[:2], np.zeros(query_count, bool), *floats[2:]])


@njit(cache=True, _nrt=False)
def select_endpoints(
    scorer: TurnScorer,
    scoring: ScoringWorkspace,
    dijkstra: DijkstraWorkspace,
    pairs: PairWorkspace,
    problem: SelectionProblem,
    penalties: FloatArray,
    query: int,
    selected: QueryEndpoints,
) -> None:
    """Fills the row `query` of `selected`. A query with a continuity needs the row before it.

    With `penalties`, that row must hold the selection without them.
    """
    origins, destinations, variants = problem.origins, problem.destinations, problem.variants
    starts = range(origins.offsets[query], origins.offsets[query + 1])
    ends = range(destinations.offsets[query], destinations.offsets[query + 1])
    unpenalized_route_cost = selected.route_costs[query]
    selected.first_edges[query] = selected.last_edges[query] = -1
    selected.origin_candidates[query] = selected.destination_candidates[query] = -1
    selected.needs_search[query], selected.pair_costs[query] = False, np.inf
    if not len(starts) or not len(ends) or (problem.continuity[query] and selected.last_edges[query - 1] < 0):
        return
    has_point = not np.isnan(origins.snap_m[starts.start]) or not np.isnan(destinations.snap_m[ends.start])
    weights = (problem.route_weights[0], problem.route_weights[1]) if has_point else (1.0, 0.0)
    for start in starts:
        first = _get_first_edge(problem, selected, query, start)
        pairs.first_edges[start - starts.start] = -1 if first < 0 or get_penalty(penalties, first) == np.inf else first
    _select_direct_pair(problem, pairs, penalties, weights, query, selected)

    lane_count = 0
    for end in ends:
        copies = range(variants.offsets[destinations.edges[end]], variants.offsets[destinations.edges[end] + 1])
        for copy in copies:
            if get_penalty(penalties, variants.values[copy]) < np.inf:
                pairs.last_edges[lane_count], pairs.ends[lane_count] = variants.values[copy], end
                lane_count += 1
            is_last = end == ends.stop - 1 and copy == copies.stop - 1
            if lane_count < MAX_TARGETS and not (is_last and lane_count):
                continue
            set_targets(scorer.hierarchy, scoring.potentials, pairs.last_edges[:lane_count])
            if len(penalties) and len(starts) * len(ends) * len(copies) > 1:
                # A* needs costs that add up, so the logarithm is replaced by its tangent.
                slope = weights[0] + weights[1] / (1 + unpenalized_route_cost)
                _fill_end_costs(problem, pairs, penalties, slope, query, lane_count)
                search_penalized_pair(scorer, scoring, dijkstra, penalties, pairs, len(starts), lane_count)
            else:
                fill_pair_costs(scorer, scoring, pairs, len(starts))
            _select_searched_pair(problem, pairs, penalties, weights, query, lane_count, selected)
            lane_count = 0
    if selected.needs_search[query] and problem.continuity[query] != Continuity.SAME_EDGE.value:
        _take_direct_route(problem, penalties, query, selected)


@njit(cache=True, forceinline=True, _nrt=False)
def _select_direct_pair(
    problem: SelectionProblem,
    pairs: PairWorkspace,
    penalties: FloatArray,
    weights: tuple[float, float],
    query: int,
    selected: QueryEndpoints,
) -> None:
    origins, destinations = problem.origins, problem.destinations
    for start in range(origins.offsets[query], origins.offsets[query + 1]):
        first = pairs.first_edges[start - origins.offsets[query]]
        for end in range(destinations.offsets[query], destinations.offsets[query + 1]):
            fraction = compute_direct_fraction(origins, start, destinations, end)
            if first < 0 or fraction < 0:
                continue
            route_cost = fraction * (problem.edge_costs[first] + get_penalty(penalties, first))
            cost = origins.costs[start] + destinations.costs[end]
            cost += weights[0] * route_cost + weights[1] * np.log1p(route_cost)
            if cost < selected.pair_costs[query]:
                _record_pair(problem, query, start, end, first, first, route_cost, cost, selected)
                selected.end_fractions[query] = destinations.fractions[end] if fraction else origins.fractions[start]


@njit(cache=True, forceinline=True, _nrt=False)
def _select_searched_pair(
    problem: SelectionProblem,
    pairs: PairWorkspace,
    penalties: FloatArray,
    weights: tuple[float, float],
    query: int,
    lane_count: int,
    selected: QueryEndpoints,
) -> None:
    origins, destinations = problem.origins, problem.destinations
    for start in range(origins.offsets[query], origins.offsets[query + 1]):
        row = start - origins.offsets[query]
        first = pairs.first_edges[row]
        if first < 0:
            continue
        # Turn costs cover none of the first edge and all of the last.
        first_cost = _compute_remaining_cost(problem, penalties, first, origins.fractions[start])
        for lane in range(lane_count):
            last, end = pairs.last_edges[lane], pairs.ends[lane]
            undriven_cost = _compute_remaining_cost(problem, penalties, last, destinations.fractions[end])
            route_cost = max(first_cost + pairs.turn_costs[row, lane] - undriven_cost, 0.0)
            cost = origins.costs[start] + destinations.costs[end] + weights[0] * route_cost
            if cost >= selected.pair_costs[query] or compute_direct_fraction(origins, start, destinations, end) >= 0:
                continue
            cost += weights[1] * np.log1p(route_cost)
            if cost < selected.pair_costs[query]:
                _record_pair(problem, query, start, end, first, last, route_cost, cost, selected)
                selected.needs_search[query] = True


@njit(cache=True, forceinline=True, _nrt=False)
def _take_direct_route(problem: SelectionProblem, penalties: FloatArray, query: int, selected: QueryEndpoints) -> None:
    """If one edge leads straight between the selected positions, only a bearing justifies another direction.

    This is no term of a pair's cost, because it must not change which positions stored models select.
    """
    origins, destinations = problem.origins, problem.destinations
    selected_start, selected_end = selected.origin_candidates[query], selected.destination_candidates[query]
    for start in range(origins.offsets[query], origins.offsets[query + 1]):
        for end in range(destinations.offsets[query], destinations.offsets[query + 1]):
            edge, fraction = origins.edges[start], destinations.fractions[end] - origins.fractions[start]
            if (
                edge == destinations.edges[end]
                and fraction >= 0
                and not get_penalty(penalties, edge)
                and can_replace_origin(origins, start, selected_start)
                and is_same_position(destinations, end, destinations, selected_end)
            ):
                route_cost = fraction * problem.edge_costs[edge]
                _record_pair(problem, query, start, end, edge, edge, route_cost, selected.pair_costs[query], selected)
                selected.needs_search[query] = False


@njit(cache=True, forceinline=True, _nrt=False)
def _fill_end_costs(
    problem: SelectionProblem, pairs: PairWorkspace, penalties: FloatArray, slope: float, query: int, lane_count: int
) -> None:
    origins, destinations = problem.origins, problem.destinations
    for start in range(origins.offsets[query], origins.offsets[query + 1]):
        row = start - origins.offsets[query]
        if pairs.first_edges[row] >= 0:
            first_cost = _compute_remaining_cost(problem, penalties, pairs.first_edges[row], origins.fractions[start])
            pairs.row_costs[row] = origins.costs[start] / slope + first_cost
    for lane in range(lane_count):
        end = pairs.ends[lane]
        undriven_cost = _compute_remaining_cost(problem, penalties, pairs.last_edges[lane], destinations.fractions[end])
        pairs.lane_costs[lane] = destinations.costs[end] / slope - undriven_cost


@njit(cache=True, forceinline=True, _nrt=False)
def _compute_remaining_cost(problem: SelectionProblem, penalties: FloatArray, edge: int, fraction: float) -> float:
    return (1 - fraction) * (problem.edge_costs[edge] + get_penalty(penalties, edge))


@njit(cache=True, forceinline=True, _nrt=False)
def _record_pair(
    problem: SelectionProblem,
    query: int,
    start: int,
    end: int,
    first: int,
    last: int,
    route_cost: float,
    pair_cost: float,
    selected: QueryEndpoints,
) -> None:
    selected.first_edges[query], selected.last_edges[query] = first, last
    selected.origin_candidates[query], selected.destination_candidates[query] = start, end
    selected.start_fractions[query] = problem.origins.fractions[start]
    selected.end_fractions[query] = problem.destinations.fractions[end]
    selected.route_costs[query], selected.pair_costs[query] = route_cost, pair_cost


@njit(cache=True, forceinline=True, _nrt=False)
def _get_first_edge(problem: SelectionProblem, selected: QueryEndpoints, query: int, start: int) -> np.int64:
    """The edge on which the origin candidate `start` begins a route, or -1 if the query's continuity excludes it."""
    origins, destinations, continuity = problem.origins, problem.destinations, problem.continuity[query]
    if continuity != Continuity.NONE.value:
        previous = selected.destination_candidates[query - 1]
        if not is_same_position(origins, start, destinations, previous):
            return np.int64(-1)
        if continuity == Continuity.SAME_EDGE.value:
            if origins.edges[start] != destinations.edges[previous]:
                return np.int64(-1)
            # A restriction that began in the previous route still applies. A terminal copy has no way back, though.
            if selected.needs_search[query - 1] and not problem.is_terminal_copy[selected.last_edges[query - 1]]:
                return np.int64(selected.last_edges[query - 1])
    return np.int64(origins.edges[start])


@njit(cache=True, forceinline=True, _nrt=False)
def get_penalty(penalties: FloatArray, edge: int) -> float:
    """`penalties` is `RoadConditions.penalties`, which may be empty."""
    return penalties[edge] if len(penalties) else 0.0


@njit(cache=True, forceinline=True, _nrt=False)
def compute_direct_fraction(origins: Candidates, start: int, destinations: Candidates, end: int) -> float:
    """The fraction of the origin's edge that leads to the destination with no turn, or -1 if a turn is needed."""
    if origins.edges[start] == destinations.edges[end] and origins.fractions[start] <= destinations.fractions[end]:
        return destinations.fractions[end] - origins.fractions[start]
    return 0.0 if is_same_position(origins, start, destinations, end) else -1.0


@njit(cache=True, forceinline=True, _nrt=False)
def can_replace_origin(origins: Candidates, start: int, other: int) -> bool:
    """Whether the candidate `start` lies where `other` does, and fits the query's bearing as well."""
    fits_bearing = origins.bearing_mismatches[start] <= origins.bearing_mismatches[other]
    return fits_bearing and is_same_position(origins, start, origins, other)


@njit(cache=True, forceinline=True, _nrt=False)
def is_same_position(candidates: Candidates, index: int, others: Candidates, other_index: int) -> bool:
    east_m, north_m = candidates.x_m[index] - others.x_m[other_index], candidates.y_m[index] - others.y_m[other_index]
    return east_m**2 + north_m**2 <= TIE_M**2
