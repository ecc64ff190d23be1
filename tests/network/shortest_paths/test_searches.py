import math
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from mobility.kernels.arrays import compute_offsets, make_read_only
from mobility.network.graph import Turns
from mobility.network.shortest_paths import contraction, core_table, witness_search
from mobility.network.shortest_paths.contraction import build_hierarchy
from mobility.network.shortest_paths.core_table import tabulate_core
from mobility.network.shortest_paths.dijkstra import (
    build_reverse_adjacency,
    create_shortest_path_tree,
    find_shortest_paths,
    run_backward_dijkstra,
)
from mobility.network.shortest_paths.hierarchy import compute_cost_to_target, create_hierarchy_workspace, set_target
from mobility.simulation.city import simulate_city
from tests.oracles import build_random_network, compute_costs_to, list_turns, to_lists

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
# Few distinct values cause many ties, and their sums are exact.
POSITIVE_COSTS = st.sampled_from([1.0, 2.0, 3.0, 0.25, 40.0, math.inf])
NON_NEGATIVE_COSTS = POSITIVE_COSTS | st.just(0.0)


@st.composite
def draw_turn_graph(draw, cost_strategy):
    """Any directed graph: its `Turns`, their costs, and their pairs of edges for the oracle."""
    edge_count = draw(st.integers(1, 14))
    successors = st.sets(st.integers(0, edge_count - 1), max_size=4)
    pairs = [(edge, successor) for edge in range(edge_count) for successor in sorted(draw(successors))]
    source, target = np.array(pairs, np.int32).reshape(-1, 2).T
    turns = make_read_only(Turns(compute_offsets(np.bincount(source, minlength=edge_count)), source, target))
    return turns, np.array([draw(cost_strategy) for _ in pairs], float), pairs


def assert_hierarchy_matches_dijkstra(hierarchy, pairs, costs, destinations, edges):
    workspace = create_hierarchy_workspace(hierarchy)
    for destination in destinations:
        expected = compute_costs_to(pairs, costs, destination)
        set_target(hierarchy, workspace, destination)
        actual = [compute_cost_to_target(hierarchy, workspace, edge) for edge in edges]
        assert actual == pytest.approx([expected.get(edge, math.inf) for edge in edges], rel=1e-5)


@seeded
@given(draw_turn_graph(POSITIVE_COSTS), st.integers(1, 14), st.data())
def test_hierarchy_matches_dijkstra_for_any_core_size(graph, max_core_size, data):
    turns, costs, pairs = graph
    spatial_ranks = np.array(data.draw(st.permutations(range(len(turns.offsets) - 1))))
    with mock.patch.object(core_table, "_MAX_CORE_SIZE", max_core_size):
        hierarchy = tabulate_core(build_hierarchy(turns, costs, spatial_ranks), spatial_ranks)
    assert np.isfinite(hierarchy.arc_costs).all()
    edges = data.draw(st.permutations(range(len(turns.offsets) - 1)))
    # The repeated destination exercises the memoised costs.
    assert_hierarchy_matches_dijkstra(hierarchy, pairs, costs, edges + edges[-1:], edges)


@pytest.mark.parametrize(
    ("seed", "node_count", "infinite_share"), [(0, 60, 0), (1, 150, 0.1), (2, 150, 0.4), (3, 60, 1)]
)
def test_hierarchy_matches_dijkstra_on_road_networks(seed, node_count, infinite_share):
    network, rng = build_random_network(seed, node_count), np.random.default_rng(seed)
    pairs = list_turns(network)
    is_absent = network.is_mid_road_u_turn | (rng.random(len(pairs)) < infinite_share)
    costs = np.where(is_absent, np.inf, rng.lognormal(0, 1, len(pairs)))
    hierarchy, edges = (
        tabulate_core(build_hierarchy(network.turns, costs, network.spatial_ranks), network.spatial_ranks),
        rng.permutation(network.edge_count).tolist(),
    )
    assert len(hierarchy.core_costs) < network.edge_count
    assert_hierarchy_matches_dijkstra(hierarchy, pairs, costs, edges[:20], edges)


@pytest.mark.parametrize("cost_sigma", [0, 2], ids=["ties", "heavy-tailed"])
def test_hierarchy_of_several_blocks_matches_dijkstra_and_has_few_redundant_arcs(cost_sigma):
    network, rng = simulate_city(75), np.random.default_rng(0)
    turns = network.turns
    assert network.edge_count > contraction._BLOCK_SIZE
    costs = rng.lognormal(0, cost_sigma, len(turns.target))
    hierarchy = build_hierarchy(turns, costs, network.spatial_ranks)
    pairs = list(zip(turns.source.tolist(), turns.target.tolist(), strict=True))
    edges = rng.permutation(network.edge_count).tolist()
    assert_hierarchy_matches_dijkstra(tabulate_core(hierarchy, network.spatial_ranks), pairs, costs, edges[:3], edges)

    edge_by_vertex, is_redundant = np.argsort(hierarchy.ranks), []
    graph = sparse.csr_array((costs, (turns.source, turns.target)), (network.edge_count,) * 2)
    for vertex in rng.integers(network.edge_count // 2, network.edge_count, 200):
        arcs, min_costs = slice(*hierarchy.offsets[vertex : vertex + 2]), dijkstra(graph, True, edge_by_vertex[vertex])
        is_redundant.extend(hierarchy.arc_costs[arcs] > 1.0001 * min_costs[edge_by_vertex[hierarchy.neighbours[arcs]]])
    assert np.mean(is_redundant) < 0.1


def test_hierarchy_matches_dijkstra_if_a_witness_search_exceeds_its_rows():
    """Edge 0 leads to more edges than a search has rows, and they all lead to edge 1, which leads back."""
    edge_count = witness_search._MAX_ROW_COUNT + 10
    pairs = [(0, edge) for edge in range(2, edge_count)] + [(1, 0)] + [(edge, 1) for edge in range(2, edge_count)]
    source, target = np.array(pairs, np.int32).T
    turns, ranks = Turns(compute_offsets(np.bincount(source)), source, target), np.arange(edge_count)
    costs = np.random.default_rng(0).uniform(1, 2, len(pairs))
    costs[edge_count - 2] = 1e9
    with mock.patch.object(core_table, "_MAX_CORE_SIZE", 4):
        hierarchy = tabulate_core(build_hierarchy(turns, costs, ranks), ranks)
    assert_hierarchy_matches_dijkstra(hierarchy, pairs, costs, [0, 1, 2], range(20))


@seeded
@given(draw_turn_graph(NON_NEGATIVE_COSTS), st.data())
def test_shortest_paths_match_dijkstra(graph, data):
    turns, costs, pairs = graph
    edges, costs_by_pair = st.integers(0, len(turns.offsets) - 2), dict(zip(pairs, costs, strict=True))
    queries = data.draw(st.lists(st.tuples(edges, edges), min_size=1))
    routes = to_lists(find_shortest_paths(turns, costs, *np.array(queries).T))
    for (origin, destination), route in zip(queries, routes, strict=True):
        expected_cost = compute_costs_to(pairs, costs, destination).get(origin)
        if expected_cost is None:
            assert route == []
        else:
            assert (route[0], route[-1]) == (origin, destination)
            assert sum(costs_by_pair[pair] for pair in pairwise(route)) == expected_cost


@seeded
@given(draw_turn_graph(NON_NEGATIVE_COSTS), st.sampled_from([0.0, 1.0, 5.0]), st.data())
def test_backward_dijkstra_settles_exactly_the_edges_within_the_margin(graph, cost_margin, data):
    turns, costs, pairs = graph
    edges, adjacency, tree = (
        st.integers(0, len(turns.offsets) - 2),
        build_reverse_adjacency(turns),
        create_shortest_path_tree(turns),
    )
    # One tree serves all searches, so that state left by a previous search would show.
    for destination, origins in data.draw(st.lists(st.tuples(edges, st.lists(edges, min_size=1)), min_size=2)):
        run_backward_dijkstra(adjacency, costs, tree, destination, np.array(origins), cost_margin)
        all_costs = compute_costs_to(pairs, costs, destination)
        max_cost = max(all_costs.get(origin, math.inf) for origin in origins) + cost_margin
        settled_count, reached_count = tree.counts
        settled_costs = {edge: tree.costs[edge] for edge in tree.reached_edges[:settled_count].tolist()}
        assert settled_costs == {edge: cost for edge, cost in all_costs.items() if cost <= max_cost}
        assert list(settled_costs.values()) == sorted(settled_costs.values())
        assert sorted(tree.reached_edges[:reached_count]) == np.flatnonzero(np.isfinite(tree.costs)).tolist()
