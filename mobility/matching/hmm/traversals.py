"""Builds the edge sequence of one part from its decoded states, and removes edges that only GPS error supports."""

import numpy as np
from numba import njit

from mobility.kernels.arrays import IntArray, ensure_capacity
from mobility.kernels.prefetch import prefetch
from mobility.matching.graph.search_graph import SearchGraph, find_edge
from mobility.matching.hmm.decoder import Lattice, Transition
from mobility.matching.jit import ZERO, Record, RecordArray, njit_no_alloc
from mobility.matching.preprocessing.observations import compute_distance_to_m

# One pass over `graph.edges[edge]`. `route_m` and `typical_s` are the distance and typical time from the route's start.
TRAVERSAL = np.dtype(
    [
        *((name, np.float64) for name in ("route_m", "typical_s", "entry_s")),
        *((name, np.int32) for name in ("edge", "junction")),
    ]
)
_MAX_SPUR_EDGE_COUNT = 24


@njit(cache=True)
def build_traversals(
    graph: SearchGraph, lattice: Lattice, observations: RecordArray, traversals: RecordArray, first: int
) -> tuple[RecordArray, int]:
    """Writes the route from `traversals[first]` on. Returns `traversals` and the route's end.

    Sets each observation's `traversal`, and its `route_m` to the offset along that edge.
    """
    end, link = first, ZERO
    for observation in observations:
        state = lattice.states[observation.state]
        edge = find_edge(graph, state.link, state.offset_m)
        if end == first:
            traversals = ensure_capacity(traversals, end + 1)
            end = _append_edges(traversals, end, edge, edge + 1)
        elif state.transition != Transition.HOLD:
            path = lattice.paths[state.first_link : state.end_link]
            traversals = ensure_capacity(traversals, end + _count_edges(graph, link, path))
            end = _append_path(graph, traversals, end, link, state.transition == Transition.REVERSE, path, edge)
        link = state.link
        observation.traversal, observation.route_m = end - 1 - first, state.offset_m - graph.edges[edge].offset_m
    return traversals, end


@njit_no_alloc
def _count_edges(graph: SearchGraph, link: int, path: IntArray) -> int:
    count = graph.links[link].end_edge - graph.links[link].first_edge
    for path_link in path:
        first, end = graph.links[path_link].first_edge, graph.links[path_link].end_edge
        prefetch(graph.edges, first, end - first)
        count += end - first
    return count


@njit_no_alloc
def _append_edges(traversals: RecordArray, end: int, first_edge: int, end_edge: int) -> int:
    for edge in range(first_edge, end_edge):
        traversals[end].edge = edge
        end += 1
    return end


@njit_no_alloc
def _append_path(
    graph: SearchGraph, traversals: RecordArray, end: int, link: int, is_reversed: bool, path: IntArray, last_edge: int
) -> int:
    """Extends a route that ends on `link` along `path` to `last_edge`."""
    edge = traversals[end - 1].edge + 1
    if is_reversed:
        # A route can reverse only at a node, so it contains the edge of the U-turn in both directions.
        remaining_count = graph.links[link].end_edge - edge
        link = graph.links[link].reverse
        edge = graph.links[link].first_edge + remaining_count
        if len(path) == 0:
            last_edge = max(last_edge, edge)
    for index in range(len(path) - 1, -1, -1):
        end = _append_edges(traversals, end, edge, graph.links[link].end_edge + ZERO)
        link = path[index]
        edge = graph.links[link].first_edge
    return _append_edges(traversals, end, edge, last_edge + 1)


@njit_no_alloc
def remove_spurs(graph: SearchGraph, route: RecordArray, observations: RecordArray, error_m: float) -> int:
    """Removes each loop that has no observation further than `error_m` from its junction. Returns the new edge count.

    Also sets the traversals' `route_m` and `typical_s`, and makes the observations' `route_m` relative to the route.
    """
    end = observation_count = ZERO
    for index in range(len(route)):
        edge = route[index].edge
        end = _find_spur_start(graph, route[:end], observations[:observation_count], edge, error_m)
        traversal = route[end]
        traversal.edge, traversal.junction = edge, graph.edges[edge].junction
        traversal.route_m = traversal.typical_s = 0.0
        if end:
            previous = route[end - 1]
            traversal.route_m = previous.route_m + graph.edges[previous.edge].length_m
            traversal.typical_s = previous.typical_s + graph.edges[previous.edge].time_s
        while observation_count < len(observations) and observations[observation_count].traversal == index:
            observation = observations[observation_count]
            observation.traversal, observation.route_m = end, traversal.route_m + observation.route_m
            observation_count += 1
        end += 1
    return end


@njit_no_alloc
def _find_spur_start(
    graph: SearchGraph, route: RecordArray, observations: RecordArray, next_edge: int, error_m: float
) -> int:
    """Returns how many traversals to keep before `next_edge`. Observations on the others move to its junction."""
    edge, start = graph.edges[next_edge], len(route) - 1
    if edge.junction < 0:
        return len(route)
    # The vehicle never passed the source node of the first edge.
    min_start = max(len(route) - _MAX_SPUR_EDGE_COUNT, 1)
    while start >= min_start and route[start].junction != edge.junction:
        start -= 1
    # A loop that avoids a forbidden turn is kept.
    if start < min_start or _is_forbidden_turn(graph, graph.edges[route[start - 1].edge], edge):
        return len(route)
    x_m, y_m, first = graph.grid.x_m[edge.first_point], graph.grid.y_m[edge.first_point], len(observations)
    while first and observations[first - 1].traversal >= start:
        first -= 1
        if compute_distance_to_m(observations[first], x_m, y_m) > error_m:
            return len(route)
    for observation in observations[first:]:
        observation.traversal, observation.route_m = start, route[start].route_m
    return start


@njit_no_alloc
def _is_forbidden_turn(graph: SearchGraph, from_edge: Record, to_edge: Record) -> bool:
    link, to_link = (
        graph.links[graph.grid.point_edges[from_edge.first_point]],
        graph.grid.point_edges[to_edge.first_point],
    )
    is_forbidden = False
    for turn in graph.exits[link.first_exit : link.end_exit]:
        is_forbidden |= turn.link == to_link and turn.is_forbidden
    return is_forbidden


@njit_no_alloc
def remove_stubs(
    graph: SearchGraph,
    route: RecordArray,
    observations: RecordArray,
    min_straight_m: float,
    min_first_m: float,
    min_last_m: float,
) -> int:
    """Removes the first and last edge if too little of it was driven. Returns the new edge count.

    The minimum is `min_straight_m` where the route continues straight, and otherwise `min_first_m` or `min_last_m`.
    """
    first, end = 0, len(route)
    if end > 1:
        min_m = min_straight_m if _is_straight(graph, route[0], route[1]) else min_first_m
        first += _is_stub(graph, route[0], route[1].route_m - observations[0].route_m, min_m)
    if end - first > 1:
        min_m = min_straight_m if _is_straight(graph, route[-2], route[-1]) else min_last_m
        end -= _is_stub(graph, route[-1], observations[-1].route_m - route[-1].route_m, min_m)
    for index in range(first, end):
        route[index - first] = route[index]
    return end - first


@njit_no_alloc
def _is_stub(graph: SearchGraph, traversal: Record, driven_m: float, min_driven_m: float) -> bool:
    return driven_m < min(min_driven_m, graph.edges[traversal.edge].length_m / 2) + 1e-3


@njit_no_alloc
def _is_straight(graph: SearchGraph, before: Record, after: Record) -> bool:
    """Whether the turn between two consecutive traversals is under 45 degrees."""
    x_m, y_m = graph.grid.x_m, graph.grid.y_m
    last, first = graph.edges[before.edge].last_point, graph.edges[after.edge].first_point
    heading = complex(x_m[last] - x_m[last - 1], y_m[last] - y_m[last - 1])
    turn = complex(x_m[first + 1] - x_m[first], y_m[first + 1] - y_m[first]) * heading.conjugate()
    return turn.real > abs(turn.imag)
