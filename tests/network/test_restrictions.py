import pickle
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from mobility import InputError, Matcher, Network, RouteModel, read_network
from mobility.kernels.arrays import Ragged, compute_offsets
from mobility.network.io import write_network
from mobility.network.restrictions import build_restriction_columns
from mobility.network.subnetworks import find_largest_component
from mobility.routes.settings import RouteSettings
from mobility.routes.training.stages import train_route_model
from mobility.routes.trips import RouteStatus, Trips, find_route_turns, validate_routes
from mobility.simulation.city import simulate_city
from mobility.simulation.trips import SimulationSettings, simulate_trips
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from tests.network.extracts import make_restriction, make_way, read_osm
from tests.oracles import build_random_network, compute_costs_from, split_by_time, violates_restriction


def sample_walks(network, rng, sizes):
    walks = []
    for size in sizes:
        walk = [int(rng.integers(network.edge_count))]
        while len(walk) < size and len(exits := np.flatnonzero(network.source == network.target[walk[-1]])):
            walk.append(int(rng.choice(exits)))
        walks.append(tuple(walk))
    return [walk for walk in walks if len(walk) > 1]


def compute_jaccard(first, second):
    return len(set(first) & set(second)) / len(set(first) | set(second))


def add_forbidden_paths(network, paths):
    columns = dict(zip(network.edges.column_names, network.edges.columns, strict=True))
    return Network(network.nodes, pa.table(columns | build_restriction_columns(paths, network.edge_ids.ids)))


@pytest.mark.parametrize("seed", range(4))
def test_the_turn_graph_has_exactly_the_routes_that_break_no_restriction(seed):
    rng, unrestricted = np.random.default_rng(seed), build_random_network(seed, node_count=12, text_ids=seed % 2)
    paths = sample_walks(unrestricted, rng, [2] * 8 + [3, 4, 5] * 60)
    network, walks = add_forbidden_paths(unrestricted, paths), sample_walks(unrestricted, rng, [7] * 1500)
    routes = network.substitute_copies(
        Ragged(compute_offsets(np.array([len(walk) for walk in walks])), np.concatenate(walks))
    )
    turns = find_route_turns(network, routes)
    expected = [violates_restriction(walk, paths) for walk in walks]
    assert (turns.sum_rows(turns.values < 0) > 0).tolist() == expected
    assert 0.1 < np.mean(expected) < 0.9
    assert network.edge_ids.take(routes.values) == unrestricted.edge_ids.take(np.concatenate(walks))


def test_restrictions_survive_a_directory_and_the_largest_component(tmp_path):
    unrestricted = build_random_network(0)
    paths = sample_walks(unrestricted, np.random.default_rng(0), [2, 3, 4] * 10)
    network = add_forbidden_paths(unrestricted, paths)
    write_network(network, tmp_path)
    assert all(map(np.array_equal, read_network(tmp_path).turns, network.turns, strict=True))
    core, kept = read_network(tmp_path, largest_component=True), find_largest_component(network)
    assert find_largest_component(core).all()
    assert len(core.forbidden_paths.sizes) == len({path for path in paths if kept[list(path)].all()}) > 0


@pytest.mark.parametrize(
    "column", [{"forbidden_turns": ["[12]", "[10]", None]}, {"forbidden_paths": [None, "[7", None]}]
)
def test_a_restriction_that_is_no_path_is_rejected(column):
    nodes = {"node_id": [1, 2, 3], "lon": [0.0, 0.001, 0.001], "lat": [0.0, 0.0, 0.001]}
    with pytest.raises(InputError, match=r"edge 11 \(row 2\) forbids"):
        Network(nodes, {"edge_id": [10, 11, 12], "source": [1, 2, 2], "target": [2, 3, 1], **column})


def test_a_pickled_network_shares_its_derived_arrays():
    unrestricted = build_random_network(0)
    network = add_forbidden_paths(unrestricted, sample_walks(unrestricted, np.random.default_rng(0), [2, 3]))
    arrays = [lambda n: n.turns.target, lambda n: n.segment_index.segments, lambda n: n.bearings[0], lambda n: n.x_m]
    before, buffers = [array(network) for array in arrays], []
    reloaded = pickle.loads(pickle.dumps(network, 5, buffer_callback=buffers.append), buffers=buffers)
    for array, expected in zip(arrays, before, strict=True):
        assert np.shares_memory(array(reloaded), expected)
        assert not expected.flags.writeable
        assert not array(reloaded).flags.writeable


def test_simulated_and_predicted_routes_obey_restrictions(tmp_path):
    unrestricted = simulate_city(blocks=8, seed=1)
    paths = sample_walks(unrestricted, np.random.default_rng(0), [2, 3, 3, 4] * 40)
    network = add_forbidden_paths(unrestricted, paths)
    routes, gps = next(simulate_trips(network, SimulationSettings(trips=300, trip_km=0.8)))
    train, valid, _ = split_by_time(Trips.from_table(validate_routes(network, conform_table(routes, ROUTES), 2)))
    settings = RouteSettings(hidden=(32, 16)).replace_values({"loop": {"epochs": 1}})
    train_route_model(network, train, valid, settings).save(tmp_path / "model")
    model, ids = RouteModel.load(tmp_path / "model"), unrestricted.edge_ids.ids.to_numpy()
    forbidden = [tuple(ids[list(path)]) for path in paths]
    queries = {
        "query_id": range(len(paths)),
        "origin_edge": [path[0] for path in forbidden],
        "destination_edge": [path[-1] for path in forbidden],
    }
    for table in (routes, model.predict(queries), model.predict(queries, search="greedy")):
        assert not any(violates_restriction(route, forbidden) for route in table["edges"].to_pylist())
    turns = list(zip(network.turns.source.tolist(), network.turns.target.tolist(), strict=True))
    costs = np.where(network.is_mid_road_u_turn, np.inf, 1.0)
    is_reachable = [path[-1] in network.edge_rows[list(compute_costs_from(turns, costs, path[0]))] for path in paths]
    assert [status == "ok" for status in model.predict(queries)["status"].to_pylist()] == is_reachable
    assert np.mean(is_reachable) > 0.5

    # A route may end inside a forbidden path.
    starts = [path[:2] for path in forbidden if len(path) > 2 and not violates_restriction(path[:2], forbidden)]
    first, second = zip(*starts, strict=True)
    actual = model.predict({"query_id": range(len(first)), "origin_edge": first, "destination_edge": second})
    assert np.mean([len(route) <= 2 for route in actual["edges"].to_pylist()]) > 0.9

    # The matcher numbers edges without copies, and must still recover the simulated routes.
    driven = dict(zip(routes["trip_id"].to_pylist(), routes["edges"].to_pylist(), strict=True))
    recovered = Matcher(model).match(gps).to_pylist()
    overlaps = [compute_jaccard(route["edges"] or (), driven[route["trip_id"]]) for route in recovered]
    assert len(overlaps) >= len(driven)
    assert np.mean(overlaps) > 0.75


def test_a_forbidden_turn_that_was_driven_is_recovered_and_then_counted(tmp_path):
    arms = [make_way(1, [2, 32]), make_way(2, [32, 42]), make_way(3, [32, 35]), make_way(4, [42, 45, 35])]
    network = read_osm(tmp_path, *arms, make_restriction("no_left_turn", 1, 32, 3))
    corners = [0.0005 + 0.002j, 0.003 + 0.002j, 0.003 + 0.0045j]
    track = np.concatenate([np.linspace(a, b, 6, endpoint=False) for a, b in pairwise(corners)])
    gps = {"trip_id": [1] * 12, "time": 1.7e9 + 5 * np.arange(12), "lon": track.real, "lat": track.imag}
    routes = Matcher(network).match(gps)
    assert routes["edges"].to_pylist() == [[10000, 30000]]
    assert validate_routes(network, conform_table(routes, ROUTES), 2)["status"].to_pylist() == [
        RouteStatus.FORBIDDEN_TURN
    ]
