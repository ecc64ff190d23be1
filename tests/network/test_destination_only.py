import re

import numpy as np
import pyarrow as pa
import pytest

from mobility import InputError, Network, RouteModel, read_network
from mobility.kernels.arrays import Ragged, compute_offsets
from mobility.network.subnetworks import find_largest_component
from mobility.routes.settings import RouteSettings
from mobility.routes.training.stages import train_route_model
from mobility.routes.trips import Trips, validate_routes
from mobility.simulation.city import simulate_city
from mobility.simulation.trips import SimulationSettings, simulate_trips
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from tests.network.extracts import list_node_pairs, make_node, make_restriction, make_way, read_osm
from tests.network.readers.test_osm import is_route_allowed
from tests.network.test_restrictions import add_forbidden_paths, sample_walks
from tests.oracles import build_random_network, compute_costs_from, split_by_time, violates_restriction

# A public road 11-21-22-32-31-41, to which the tests add a shortcut 21-31.
DETOUR = [make_way(1, [11, 21]), make_way(2, [21, 22, 32, 31]), make_way(3, [31, 41])]


def list_reachable_rows(network, row):
    turns = list(zip(network.turns.source.tolist(), network.turns.target.tolist(), strict=True))
    return set(network.edge_rows[list(compute_costs_from(turns, np.ones(len(turns)), row))].tolist())


def has_route(network, first_pair, last_pair):
    pairs = list_node_pairs(network)
    return pairs.index(last_pair) in list_reachable_rows(network, pairs.index(first_pair))


@pytest.mark.parametrize("tags", [{"access": "private"}, {"motor_vehicle": "destination"}])
@pytest.mark.parametrize("turn_restrictions", [True, False])
def test_a_private_road_starts_or_ends_a_route_but_is_no_shortcut(tmp_path, tags, turn_restrictions):
    network = read_osm(tmp_path, *DETOUR, make_way(4, [21, 31], **tags), turn_restrictions=turn_restrictions)
    assert is_route_allowed(network, 11, 21, 31)
    assert is_route_allowed(network, 21, 31, 41)
    assert find_largest_component(network).all()
    edges = np.array([[0, 6, 4]])
    for graph, is_legal in ((network, False), (network.unrestricted, True)):
        driven = graph.substitute_copies(Ragged(np.array([0, 3]), edges.ravel())).values
        assert (graph.find_turns(driven[:-1], driven[1:]) >= 0).all() == is_legal


def test_a_private_gate_closes_its_road_to_through_traffic(tmp_path):
    gate = make_node(20, barrier="gate", access="private")
    network = read_osm(tmp_path, gate, *DETOUR, make_way(4, [21, 20, 31]))
    assert is_route_allowed(network, 11, 21, 20, 31)
    assert not is_route_allowed(network, 11, 21, 20, 31, 41)


def test_public_roads_behind_a_private_one_are_reachable_but_no_shortcut(tmp_path):
    campus = [make_way(4, [21, 20], access="private"), make_way(5, [20, 30]), make_way(6, [30, 31], access="private")]
    network = read_osm(tmp_path, *DETOUR, *campus)
    assert is_route_allowed(network, 11, 21, 20, 30)
    assert is_route_allowed(network, 20, 30, 31, 41)
    assert not is_route_allowed(network, 11, 21, 20, 30, 31, 41)


def test_a_mandatory_turn_into_a_private_road_applies(tmp_path):
    ways = [make_way(1, [11, 21]), make_way(2, [21, 31], access="private"), make_way(3, [21, 22])]
    network = read_osm(tmp_path, *ways, make_restriction("only_straight_on", 1, 21, 2))
    assert has_route(network, (11, 21), (21, 31))
    assert not has_route(network, (11, 21), (21, 22))


@pytest.mark.parametrize("seed", range(5))
def test_legal_routes_are_private_only_at_their_ends_and_break_no_restriction(seed):
    rng, unrestricted = np.random.default_rng(seed), build_random_network(seed, node_count=16)
    paths = sample_walks(unrestricted, rng, [2, 3, 4] * 5)
    restricted = add_forbidden_paths(unrestricted, paths)
    is_private = rng.random(unrestricted.edge_count) < 0.2
    network = Network(restricted.nodes, restricted.edges.append_column("destination_only", pa.array(is_private)))
    walks = sample_walks(unrestricted, rng, [6] * 1000)
    routes = network.substitute_copies(
        Ragged(compute_offsets(np.array([len(walk) for walk in walks])), np.concatenate(walks))
    )
    # Enclaves count as private, and only an edge with a terminal copy can be in one.
    may_be_private = np.isin(np.arange(len(is_private)), network.edge_rows[network.is_terminal_copy])
    assert may_be_private[is_private].all()
    outcomes = []
    for walk, driven in zip(walks, np.split(routes.values, routes.offsets[1:-1]), strict=True):
        is_legal = bool((network.find_turns(driven[:-1], driven[1:]) >= 0).all())
        pattern = "".join("x" if is_private[row] else "?" if may_be_private[row] else "." for row in walk)
        if violates_restriction(walk, paths) or re.search(r"\..*x.*\.", pattern):
            assert not is_legal
        elif re.fullmatch(r"x*\.*x*", pattern):
            assert is_legal
        outcomes.append(is_legal)
    assert 0.1 < np.mean(outcomes) < 0.9


@pytest.mark.parametrize("seed", range(5))
def test_private_roads_disconnect_no_part_of_a_two_way_network(seed):
    rng, node_count = np.random.default_rng(seed), 25
    # A random tree with a few more roads.
    roads = sorted({(int(rng.integers(node)), node) for node in [*range(1, node_count), *range(20, node_count)]})
    source, target = np.array([*roads, *(road[::-1] for road in roads)]).T
    is_private = np.tile(rng.random(len(roads)) < 0.3, 2)
    nodes = {"node_id": range(node_count), "lon": rng.random(node_count) / 100, "lat": rng.random(node_count) / 100}
    edges = {"edge_id": range(len(source)), "source": source, "target": target, "destination_only": is_private}
    network = Network(nodes, edges)
    for row in range(len(source)):
        assert set(target[list(list_reachable_rows(network, row))]) | {source[row]} >= set(range(node_count))


def test_a_stored_model_keeps_its_profile_and_routes_no_through_traffic(tmp_path):
    city = simulate_city(blocks=6, seed=1)
    # Both directions of a road get the same value.
    is_private = (city.source + city.target) % 7 == 0
    edges = city.edges.append_column("destination_only", pa.array(is_private))
    network = read_network((city.nodes, edges), profile="bicycle")
    routes, _ = next(simulate_trips(network, SimulationSettings(trips=200, trip_km=0.6)))
    train, valid, _ = split_by_time(Trips.from_table(validate_routes(network, conform_table(routes, ROUTES), 2)))
    settings = RouteSettings(hidden=(32, 16)).replace_values({"loop": {"epochs": 1}})
    train_route_model(network, train, valid, settings).save(tmp_path / "model")
    model = RouteModel.load(tmp_path / "model")
    assert model.network.profile == "bicycle"
    assert all(map(np.array_equal, model.network.turns, network.turns, strict=True))
    with pytest.raises(InputError, match="built for the profile 'bicycle'"):
        read_network(tmp_path / "model", profile="car")

    rows = np.flatnonzero(is_private & find_largest_component(network))
    origins, destinations = city.edge_ids.take(rows), city.edge_ids.take(np.roll(rows, len(rows) // 2))
    predicted = model.predict({"query_id": rows, "origin_edge": origins, "destination_edge": destinations})
    assert set(predicted["status"].to_pylist()) == {"ok"}
    is_local = np.isin(np.arange(city.edge_count), network.edge_rows[network.is_terminal_copy])
    for route in predicted["edges"].to_pylist():
        assert re.fullmatch(r"x+\.*x*", "".join(np.where(is_local[city.edge_ids.find_rows(pa.array(route))], "x", ".")))
