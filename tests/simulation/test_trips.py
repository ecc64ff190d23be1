from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import shapely

from mobility import InputError, Network
from mobility.network.partial_routes import PartialRoutes, build_route_lines
from mobility.network.restrictions import build_restriction_columns
from mobility.network.shortest_paths.dijkstra import find_shortest_paths
from mobility.routes.evaluation.metrics import compute_overlap
from mobility.routes.trips import RouteStatus, validate_routes
from mobility.simulation.city import simulate_city
from mobility.simulation.trips import SimulationSettings, simulate_trips
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from tests.oracles import build_random_network, to_lists, violates_restriction


@pytest.mark.parametrize("seed", range(3))
def test_trips_on_any_network_are_valid_routes_with_fixes_on_them(seed):
    network, settings = (
        build_random_network(seed, text_ids=seed == 1),
        SimulationSettings(trips=60, gps_noise_m=0, seed=seed),
    )
    routes, gps = next(simulate_trips(network, settings))
    assert (routes, gps) == next(simulate_trips(network, settings))
    assert set(validate_routes(network, conform_table(routes, ROUTES), 2)["status"].to_pylist()) == {RouteStatus.OK}
    assert_fixes_lie_on_routes(network, routes, gps)
    trips, times = gps["trip_id"].to_numpy(), gps["time"].to_numpy()
    assert ((routes["start_time"].to_numpy()[trips] <= times) & (times <= routes["end_time"].to_numpy()[trips])).all()
    assert np.diff(times)[np.diff(trips) == 0].max() == np.timedelta64(15, "s")


def assert_fixes_lie_on_routes(network, routes, gps):
    lines = build_route_lines(network, routes)[gps["trip_id"].to_numpy()]
    assert shapely.distance(shapely.points(gps["lon"], gps["lat"]), lines).max() < 1e-5


def test_trips_show_preferences_noise_hotspots_and_rush_hours(city, city_trips):
    edges = city_trips.edges
    fastest_routes = find_shortest_paths(
        city.turns, city.free_flow_time_s[city.turns.target], edges.first_values, edges.last_values
    )
    assert 50 < compute_overlap(city, PartialRoutes.from_whole_edges(fastest_routes), city_trips.routes).f1 < 85
    routes = set(map(tuple, to_lists(edges)))
    assert len(routes) > len({(route[0], route[-1]) for route in routes})
    assert np.sort(np.bincount(edges.first_values))[-city.edge_count // 10 :].sum() > 0.35 * len(city_trips)
    hours = city_trips.start_s // 3600 % 24
    speeds_mps = edges.sum_rows(city.length_m[edges.values]) / (city_trips.end_s - city_trips.start_s)
    is_rush_hour, is_night = np.isin(hours, (7, 8)), np.isin(hours, (2, 3))
    assert is_rush_hour.sum() > 3 * is_night.sum()
    assert speeds_mps[is_rush_hour].mean() < 0.8 * speeds_mps[is_night].mean()


def test_drivers_make_u_turns_only_at_the_ends_of_a_road():
    nodes = {"node_id": range(8), "lon": np.arange(8) / 1000, "lat": np.zeros(8)}
    source, target = [*range(7), *range(1, 8)], [*range(1, 8), *range(7)]
    network = Network(nodes, {"edge_id": range(14), "source": source, "target": target})
    routes, _ = next(simulate_trips(network, SimulationSettings(trips=200)))
    turns = {turn for route in routes["edges"].to_pylist() for turn in pairwise(route)}
    assert {target[first] for first, second in turns if source[first] == target[second]} == {0, 7}


def test_routes_obey_restrictions_via_edges_and_end_on_first_arrival():
    unrestricted = simulate_city(blocks=6, seed=1)
    routes, _ = next(simulate_trips(unrestricted, SimulationSettings(trips=60, trip_km=0.6)))
    forbidden_paths = {tuple(route[:3]) for route in routes["edges"].to_pylist() if len(route) >= 3}
    edges = unrestricted.edges
    for name, column in build_restriction_columns(forbidden_paths, unrestricted.edge_ids.ids).items():
        edges = edges.append_column(name, column)
    network = Network(unrestricted.nodes, edges)
    assert network.edge_count > edges.num_rows
    routes, gps = next(simulate_trips(network, SimulationSettings(trips=500, trip_km=0.6, gps_noise_m=0)))
    for route in routes["edges"].to_pylist():
        assert not violates_restriction(route, forbidden_paths)
        assert route[-1] not in route[:-1]
    assert_fixes_lie_on_routes(network, routes, gps)


def test_network_without_a_cycle_is_rejected():
    nodes = pa.table({"node_id": [0, 1], "lon": [0.0, 0.1], "lat": [0.0, 0.0]})
    with pytest.raises(InputError, match="no two edges that are mutually reachable"):
        next(simulate_trips(Network(nodes, {"edge_id": [0], "source": [0], "target": [1]}), SimulationSettings()))
