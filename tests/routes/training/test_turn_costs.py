from itertools import pairwise

import numpy as np
import pytest
from scipy.special import logsumexp

from mobility.execution.local import LocalExecutor
from mobility.kernels.arrays import make_read_only
from mobility.network.shortest_paths.dijkstra import build_reverse_adjacency
from mobility.routes.costs import MIN_TURN_COST
from mobility.routes.training.bucket_search import create_bucket_search, reset_search, run_bucket_search
from mobility.routes.training.choice_likelihood import OUTLIER_PROBABILITY, compute_gradient, group_choices
from tests.oracles import build_random_network, compute_costs_to, list_turns, to_lists


def test_the_cost_gradient_matches_finite_differences(train_on_random_network):
    model, _, _, trips = train_on_random_network(0)
    network, trips, rng = model.network, trips.take(np.arange(15) % 12), np.random.default_rng(0)
    turns = list_turns(network)
    # Small enough that no exit lies beyond the search's margin.
    costs, direction = rng.uniform(0.05, 0.2, len(turns)), rng.normal(size=len(turns))

    def compute_loss(costs):
        total = 0.0
        for route in to_lists(trips.edges):
            remaining = compute_costs_to(turns, costs, route[-1])
            via_costs = {turn: cost + remaining.get(turn[1], np.inf) for turn, cost in zip(turns, costs, strict=True)}
            for turn in pairwise(route):
                exits = logsumexp([-cost for other, cost in via_costs.items() if other[0] == turn[0]])
                total -= np.log(np.exp(-via_costs[turn] - exits) + OUTLIER_PROBABILITY)
        return total

    executor, graph = LocalExecutor(), (network.turns, build_reverse_adjacency(network.turns), costs)
    partitions = executor.store_partitions([trips.take(np.arange(9)), trips.take(np.arange(9, len(trips)))])
    gradient = group_choices(executor.broadcast(network), partitions, 3).reduce(
        lambda _, choices: compute_gradient(*graph, choices, np.arange(len(choices.destinations))), None
    )
    assert gradient @ direction == pytest.approx(
        (compute_loss(costs + 1e-7 * direction) - compute_loss(costs)) / 1e-7, rel=1e-3
    )


@pytest.mark.parametrize("max_turn_cost", [3, 1e5])
def test_bucket_search_equals_dijkstra_within_its_margin_and_bucket_width(max_turn_cost):
    network, rng = build_random_network(1), np.random.default_rng(0)
    turns = list_turns(network)
    costs = np.append(max_turn_cost, MIN_TURN_COST + rng.exponential(0.5, len(turns) - 1))
    adjacency = make_read_only(build_reverse_adjacency(network.turns))
    search = create_bucket_search(adjacency, costs)
    tolerance = 1e-5 if max_turn_cost == 3 else 5 * search.bucket_width
    for destination, origin in rng.integers(network.edge_count, size=(30, 2)).tolist():
        reached_count = run_bucket_search(adjacency, search, destination, np.array([origin], np.int32), 1.0)
        expected, reached = compute_costs_to(turns, costs, destination), search.reached_edges[:reached_count].tolist()
        assert sorted(reached) == np.flatnonzero(np.isfinite(search.costs)).tolist()
        for edge, cost in expected.items():
            if edge == origin or cost <= expected.get(origin, np.inf) + 1 - tolerance:
                assert search.costs[edge] == pytest.approx(cost, abs=tolerance)
        for index, edge in enumerate(reached[1:], 1):
            assert network.turns.target[adjacency.turns[search.next_slots[edge]]] in reached[:index]
        reset_search(search, reached_count)
