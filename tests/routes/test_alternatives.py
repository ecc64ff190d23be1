"""Alternative routes, against probabilities computed one turn at a time."""

from itertools import combinations, pairwise

import numpy as np
import pytest

from mobility.routes.alternatives import MAX_SHARED, MAX_STRETCH, find_alternatives
from mobility.routes.evaluation.scores import get_edge_queries
from mobility.routes.search.scoring import begin_query, score_exits


def compute_log_prob(model, route):
    workspace, turns, log_prob = model.workspaces[0], model.network.turns, 0.0
    traffic = model.get_traffic_vectors(np.array([np.nan]))[0]
    begin_query(model.scorer, workspace, int(route[0]), int(route[-1]), traffic)
    for edge, successor in pairwise(route.tolist()):
        score_exits(model.scorer, workspace, edge)
        exits = turns.target[turns.offsets[edge] : turns.offsets[edge + 1]].tolist()
        log_prob -= workspace.exit_costs[exits.index(successor)]
    return log_prob


def test_alternatives_are_distinct_and_sorted_by_likelihood(city, route_model, city_trips):
    queries, alternative_count = get_edge_queries(city, city_trips.take(np.arange(40))), 0
    likeliest = route_model.search(*queries, np.full(40, np.nan)).routes.edges
    for best in np.split(likeliest.values, likeliest.offsets[1:-1]):
        alternatives = find_alternatives(route_model, best, np.nan, 3)
        alternative_count += len(alternatives)
        routes = [best, *(route for route, _ in alternatives)]
        log_probs = [compute_log_prob(route_model, route) for route in routes]
        assert log_probs[1:] == pytest.approx([log_prob for _, log_prob in alternatives], abs=1e-4)
        assert log_probs == sorted(log_probs, reverse=True)
        for likelier, route in combinations(routes, 2):
            assert (route[0], route[-1]) == (best[0], best[-1])
            assert len(set(city.target[route[:-1]])) == len(route) - 1
            assert city.length_m[np.intersect1d(likelier, route)].sum() < MAX_SHARED * city.length_m[route].sum()
            assert city.length_m[route].sum() <= MAX_STRETCH * city.length_m[best].sum()
    assert alternative_count > 20
