"""Route search, against the torch module and plain Dijkstra."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.network.shortest_paths.contraction import build_hierarchy
from mobility.routes.queries import get_edge_candidates
from mobility.routes.search.algorithms import MAX_GREEDY_DIVERGENCE_KM, SearchOutcome
from mobility.routes.search.mlp import compress_weights
from mobility.routes.search.workspaces import MAX_GREEDY_STEPS
from mobility.routes.training.fixed_shapes import Sizer
from tests.oracles import compute_costs_from, compute_costs_to, is_connected, list_turns, to_lists

MODELS = [(0, "default", {}), (1, "default", {}), (2, "paper", {}), (3, "default", {"gcn": False, "lipschitz": False})]


def get_search_costs(model):
    return np.where(model.network.is_mid_road_u_turn, math.inf, model.turn_costs)


def compute_negative_log_probs(trained, turns, origin, destination, time_s):
    model, module, encoder, _ = trained
    states, traffic = torch.arange(model.network.edge_count), model.get_traffic_vectors(np.array([time_s]))
    query = torch.tensor([origin]), torch.tensor([destination]), torch.tensor(traffic)
    with torch.no_grad():
        logits = module.compute_logits(encoder.encode_choices(states, states * 0, *query, Sizer()))
    scores = model.blend.network * logits.double()
    if model.blend.costs:
        remaining = compute_costs_to(turns, get_search_costs(model), destination)
        via_costs = model.turn_costs + np.array([remaining.get(target, math.inf) for _, target in turns])
        scores -= model.blend.costs * torch.tensor(via_costs)
    by_state = scores.split(np.diff(model.network.turns.offsets).tolist())
    costs = torch.cat([-exits.log_softmax(0) for exits in by_state]).nan_to_num(math.inf, math.inf).numpy()
    return np.where(model.network.is_mid_road_u_turn, math.inf, costs)


def search_edge_pairs(model, origins, destinations, time_s, **options):
    origins = get_edge_candidates(model.network, origins, is_origin=True)
    return model.search(origins, get_edge_candidates(model.network, destinations, is_origin=False), time_s, **options)


def run_random_queries(trained, seed, query_count=80, **options):
    """Checks what holds for every search method, and yields each route with the oracle's turn costs and optimum."""
    model, rng = trained.model, np.random.default_rng(seed)
    assert model.traffic.width > 0
    turns = list_turns(model.network)
    origins, destinations = rng.integers(model.network.edge_count, size=(2, query_count))
    origins[0], destinations[0] = 0, model.network.edge_count - 1
    time_s = rng.choice(trained.trips.start_s, query_count)
    result = search_edge_pairs(model, origins, destinations, time_s, **options)
    for query, route in enumerate(to_lists(result.routes.edges)):
        origin, destination = int(origins[query]), int(destinations[query])
        costs = compute_negative_log_probs(trained, turns, origin, destination, time_s[query])
        optimum = compute_costs_from(turns, costs, origin).get(destination)
        assert (optimum is None) == (result.outcomes[query] == SearchOutcome.UNREACHABLE) == (route == [])
        if route:
            turn_costs = dict(zip(turns, costs, strict=True))
            assert route[0] == origin
            assert is_connected(model.network, route)
            assert -result.log_probs[query] == pytest.approx(sum(map(turn_costs.get, pairwise(route))), abs=2e-3)
            yield route, destination, result.outcomes[query], turn_costs, optimum


@pytest.mark.parametrize(("seed", "preset", "overrides"), MODELS)
@settings(derandomize=True, deadline=None, database=None, max_examples=5)
@given(query_seed=st.integers(0, 2**32))
def test_exact_search_equals_dijkstra_over_all_turns(train_on_random_network, seed, preset, overrides, query_seed):
    results = list(run_random_queries(train_on_random_network(seed, preset, **overrides), query_seed, 24))
    assert 0 < len(results) < 24
    for route, destination, outcome, turn_costs, optimum in results:
        assert (route[-1], outcome) == (destination, SearchOutcome.FOUND)
        assert sum(map(turn_costs.get, pairwise(route))) == pytest.approx(optimum, abs=2e-3)


@pytest.mark.parametrize(("seed", "preset"), [(1, "default"), (2, "paper")])
def test_search_falls_back_to_the_cheapest_route_after_max_states(train_on_random_network, seed, preset):
    trained, fallback_count = train_on_random_network(seed, preset), 0
    search_costs = get_search_costs(trained.model)
    for route, destination, outcome, turn_costs, _ in run_random_queries(trained, seed, max_states=3):
        assert route[-1] == destination
        if outcome == SearchOutcome.CHEAPEST:
            fallback_count += 1
            cost = sum(map(dict(zip(turn_costs, search_costs, strict=True)).get, pairwise(route)))
            assert cost == pytest.approx(
                compute_costs_to(list(turn_costs), search_costs, destination)[route[0]], rel=1e-4
            )
    assert fallback_count > 10


def test_greedy_search_takes_the_likeliest_exit_and_truncates_at_its_closest_point(train_on_random_network):
    trained, outcomes = train_on_random_network(2, "paper"), set()
    network = trained.model.network
    for route, destination, outcome, turn_costs, _ in run_random_queries(trained, 2, search="greedy"):
        walk, positions = route[:1], np.column_stack([network.x_m, network.y_m])[network.target]
        distances_km = np.linalg.norm(positions - positions[destination], axis=1) / 1000
        while walk[-1] != destination and len(walk) <= MAX_GREEDY_STEPS:
            exits = [turn for turn in turn_costs if turn[0] == walk[-1]]
            if not exits or distances_km[walk[-1]] > distances_km[walk].min() + MAX_GREEDY_DIVERGENCE_KM:
                break
            walk.append(min(exits, key=turn_costs.get)[1])
        arrived = walk[-1] == destination
        assert route == (walk if arrived else walk[: distances_km[walk].argmin() + 1])
        assert outcome == (SearchOutcome.FOUND if arrived else SearchOutcome.NOT_ARRIVED)
        outcomes.add(outcome)
    assert outcomes == {SearchOutcome.FOUND, SearchOutcome.NOT_ARRIVED}


@pytest.mark.parametrize("max_states", [0, 10_000])
def test_a_hierarchy_of_format_2_gives_no_mid_road_u_turn(city, route_model, max_states):
    """That hierarchy was contracted with these turns, so its distances are only lower bounds."""
    model = replace(route_model, hierarchy=build_hierarchy(city.turns, route_model.turn_costs, city.spatial_ranks))
    first, second = (edges[city.is_mid_road_u_turn] for edges in (city.turns.source, city.turns.target))
    assert len(first)
    result = search_edge_pairs(model, first, second, np.full(len(first), np.nan), max_states=max_states)
    for route, last in zip(to_lists(result.routes.edges), second, strict=True):
        assert route[-1] == last
        assert is_connected(city, route)
        assert set(pairwise(route)).isdisjoint(zip(first, second, strict=True))


@pytest.mark.parametrize(("seed", "preset"), [(1, "default"), (2, "paper")])
def test_compressed_weights_give_nearly_the_same_routes(train_on_random_network, seed, preset):
    model = train_on_random_network(seed, preset).model
    compressed = replace(model, weights=compress_weights(model.weights))
    assert 4 * compressed.weights.state.nbytes == model.weights.state.nbytes
    edges, time_s = np.random.default_rng(0).integers(model.network.edge_count, size=(2, 300)), np.full(300, np.nan)
    expected, actual = (search_edge_pairs(each, *edges, time_s) for each in (model, compressed))
    # Parallel edges are tied, so rounding decides between them.
    assert sum(map(list.__eq__, to_lists(actual.routes.edges), to_lists(expected.routes.edges), strict=True)) > 270
    assert actual.log_probs == pytest.approx(expected.log_probs, rel=0.05, abs=0.05, nan_ok=True)
