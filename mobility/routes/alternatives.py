"""Alternative routes by the via-edge method.

Each edge near the likeliest route represents the likeliest route through it. These are tried in order of likelihood.
"""

import numpy as np
from numba import njit
from scipy import sparse
from scipy.sparse import csgraph

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, group_indices
from mobility.routes.model import RouteModel
from mobility.routes.search.algorithms import run_dijkstra
from mobility.routes.search.scoring import begin_query

# An alternative shares at most this fraction of its length with each likelier route.
MAX_SHARED = 0.7
# It is at most this many times as long as the likeliest route, and its log-probability at most this much lower.
MAX_STRETCH = 1.5
MAX_LOG_PROB_GAP = 12.0
_MAX_STATES = 4000


def find_alternatives(
    model: RouteModel, likeliest: IntArray, time_s: float, count: int
) -> list[tuple[IntArray, float]]:
    """Up to `count` more routes between the first and last edge of `likeliest`, each with its log-probability."""
    origin, destination, turns = int(likeliest[0]), int(likeliest[-1]), model.network.turns
    if origin == destination:
        return []
    scoring, dijkstra = model.workspaces
    begin_query(model.scorer, scoring, origin, destination, model.get_traffic_vectors(np.array([time_s]))[0])
    penalties = model.conditions.penalties
    _, _, turn_count = run_dijkstra(model.scorer, scoring, dijkstra, penalties, np.True_, _MAX_STATES, MAX_LOG_PROB_GAP)
    scored, costs = dijkstra.scored_turns[:turn_count], dijkstra.scored_costs[:turn_count]
    # From here an edge is its index in `edges`, so that the work does not grow with the network.
    edges, local = np.unique(
        np.concatenate([turns.source[scored], turns.target[scored], likeliest]), return_inverse=True
    )
    source, target, best_route = np.split(local, [turn_count, 2 * turn_count])
    forward_costs, predecessors = _compute_shortest_path_tree(source, target, costs, len(edges), best_route[0])
    backward_costs, successors = _compute_shortest_path_tree(target, source, costs, len(edges), best_route[-1])
    via_costs = forward_costs + backward_costs
    vias = np.flatnonzero(via_costs < forward_costs[best_route[-1]] + MAX_LOG_PROB_GAP)
    vias = vias[np.argsort(via_costs[vias], kind="stable")]
    nodes = np.unique(model.network.target[edges], return_inverse=True)[1]
    length_m = model.network.length_m[edges]
    routes = _select_distinct_routes(vias, predecessors, successors, best_route, length_m, nodes, count)
    penalties = penalties[edges] if len(penalties) else np.zeros(len(edges))
    return [(edges[route], float(penalties[route[1:-1]].sum() - via_costs[via])) for via, route in routes]


def _compute_shortest_path_tree(
    source: IntArray, target: IntArray, costs: FloatArray, vertex_count: int, root: int
) -> tuple[FloatArray, IntArray]:
    """Each vertex's cost from `root`, and its parent."""
    # The CSR constructor keeps arcs of zero cost.
    offsets, order = group_indices(source, vertex_count)
    graph = sparse.csr_array((costs[order], target[order], offsets), (vertex_count, vertex_count))
    return csgraph.dijkstra(graph, indices=root, return_predecessors=True)


@njit(cache=True, nogil=True)
def _select_distinct_routes(
    vias: IntArray,
    predecessors: IntArray,
    successors: IntArray,
    likeliest: IntArray,
    length_m: FloatArray,
    nodes: IntArray,
    count: int,
) -> list[tuple[int, IntArray]]:
    """The first `count` via routes that differ enough and visit no node twice before their last edge."""
    edge_count = len(predecessors)
    is_used = np.zeros((count + 1, edge_count), np.bool_)
    for edge in likeliest:
        is_used[0, edge] = True
    max_length_m, selected = MAX_STRETCH * length_m[likeliest].sum(), [(0, likeliest)][:0]
    buffer, last_via = np.empty(2 * edge_count + 1, np.int64), np.full(edge_count, -1)
    for via in vias:
        first = last = edge_count
        buffer[first] = via
        while predecessors[buffer[first]] >= 0:
            buffer[first - 1] = predecessors[buffer[first]]
            first -= 1
        while successors[buffer[last]] >= 0:
            buffer[last + 1] = successors[buffer[last]]
            last += 1
        route, route_m, has_loop = buffer[first : last + 1], 0.0, False
        for edge in route:
            has_loop |= last_via[nodes[edge]] == via and edge != route[-1]
            last_via[nodes[edge]], route_m = via, route_m + length_m[edge]
        if has_loop or route_m > max_length_m:
            continue
        if _compute_max_shared_m(route, is_used[: len(selected) + 1], length_m) >= MAX_SHARED * route_m:
            continue
        selected.append((via, route.copy()))
        if len(selected) == count:
            break
        for edge in route:
            is_used[len(selected), edge] = True
    return selected


@njit(cache=True)
def _compute_max_shared_m(route: IntArray, is_used: BoolArray, length_m: FloatArray) -> float:
    max_shared_m = 0.0
    for is_on_other_route in is_used:
        shared_m = 0.0
        for edge in route:
            shared_m += length_m[edge] * is_on_other_route[edge]
        max_shared_m = max(max_shared_m, shared_m)
    return max_shared_m
