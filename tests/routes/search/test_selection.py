"""Queries between coordinates: offsets, the selection of end edges, and the coordinate checks."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from mobility import Network
from mobility.errors import CoordinateError
from mobility.network.legs import interpolate_positions
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.search.candidates import FEATURE_NAMES, Points
from mobility.routes.settings import RouteSettings
from mobility.routes.training.endpoint_weights import (
    average_lateral_offsets_m,
    learn_endpoint_weights,
    sum_lateral_offsets,
)
from mobility.routes.training.stages import train_route_model
from mobility.routes.trips import Trips, validate_routes
from mobility.routes.waypoints import LegFailure, find_legs
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES

M_PER_DEGREE = 111_195


def build_model(nodes_m, node_pairs, routes, **edge_columns):
    """A model of length costs on the equator."""
    lon, lat = np.array(nodes_m, float).T / M_PER_DEGREE
    source, target = np.array(node_pairs).T
    edges = {"edge_id": range(len(source)), "source": source, "target": target, **edge_columns}
    network = Network({"node_id": range(len(lon)), "lon": lon, "lat": lat}, edges)
    trips = Trips.from_table(
        validate_routes(network, conform_table({"trip_id": range(len(routes)), "edges": routes}, ROUTES), 2)
    )
    settings = RouteSettings(hidden=(8,), anchors=2, learned_costs=False).replace_values({"loop": {"epochs": 1}})
    return train_route_model(network, trips, trips, settings)


def predict_route(model, origin_m, destination_m, **columns):
    names = ("origin_lon", "origin_lat", "destination_lon", "destination_lat")
    query = dict(zip(names, np.array([*origin_m, *destination_m]) / M_PER_DEGREE, strict=True))
    return model.predict(pa.Table.from_pylist([{"query_id": 0, **query, **columns}])).to_pylist()[0]


def find_request_legs(model, points_m, *, continue_straight=False, shortest=False):
    points = Points.from_coordinates(*(np.array(points_m, float) / M_PER_DEGREE).T.copy())
    options = np.array([np.nan]), np.array([continue_straight]), np.array([shortest])
    return find_legs(model, points, np.array([0, len(points_m)]), *options)[0]


@pytest.fixture(scope="module")
def dual_carriageway():
    """Edge 0 runs east along y = 0 for 2 km, and edge 2 west along y = 12. Edges 4 and 5 are a street further east."""
    nodes_m = [(0, 0), (2000, 0), (2000, 12), (0, 12), (2400, 0)]
    node_pairs = [(0, 1), (1, 2), (2, 3), (3, 0), (1, 4), (4, 1)]
    return build_model(nodes_m, node_pairs, [[0, 4], [5, 1, 2], [3, 0, 4], [2, 3]])


@pytest.mark.parametrize("y_m", [0, 5, 7])
def test_the_origin_takes_the_carriageway_that_leads_to_the_destination(dual_carriageway, y_m):
    route = predict_route(dual_carriageway, (1800, y_m), (2200, 0))
    assert route["edges"] == [0, 4]
    assert (route["start_offset_m"], route["end_offset_m"], route["length_m"]) == pytest.approx((1800, 200, 400), 1e-3)
    assert (route["origin_snap_m"], route["destination_snap_m"]) == pytest.approx((y_m, 0), abs=0.05)


@pytest.mark.parametrize("distance_m", [0, 20])
def test_near_points_cost_only_the_part_driven(dual_carriageway, distance_m):
    route = predict_route(dual_carriageway, (900, 0), (900 + distance_m, 0))
    assert route["length_m"] == pytest.approx(distance_m, abs=0.05)
    assert route["duration_s"] == pytest.approx(distance_m / (30 / 3.6), abs=0.01)


def test_a_junction_to_itself_costs_nothing(dual_carriageway):
    assert predict_route(dual_carriageway, (2000, 0), (2000, 0))["length_m"] == 0


def test_points_on_one_edge_are_joined_directly_whatever_its_popularity(city, route_model):
    edges = np.arange(city.edge_count)
    origins, destinations = (
        interpolate_positions(city, edges, np.full(len(edges), fraction)) for fraction in (0.25, 0.75)
    )
    queries = {"query_id": edges, "origin_lon": origins.lon, "origin_lat": origins.lat}
    routes = route_model.predict({**queries, "destination_lon": destinations.lon, "destination_lat": destinations.lat})
    assert routes["length_m"].to_numpy() == pytest.approx(city.length_m / 2, abs=0.1)


def test_origin_bearing_selects_the_direction(dual_carriageway):
    east, west = (predict_route(dual_carriageway, (2300, 0), (2100, 0), origin_bearing=b) for b in (80.0, 265.0))
    assert (east["edges"], west["edges"]) == ([4, 5], [5])
    assert (east["length_m"], west["length_m"]) == pytest.approx((400, 200), 1e-3)


def test_waypoints_give_the_route_of_predict_and_join_at_each_via_point(dual_carriageway):
    (leg,) = find_request_legs(dual_carriageway, [(1800, 7), (2200, 0)])
    route = predict_route(dual_carriageway, (1800, 7), (2200, 0))
    assert (leg.edges.tolist(), leg.start_fraction * 2000) == (
        route["edges"],
        pytest.approx(route["start_offset_m"], 1e-3),
    )
    via_m = [(100, 0), (1000, 6), (500, 12)]
    first, second = find_request_legs(dual_carriageway, via_m)
    assert (first.edges[-1], first.end_fraction) == (second.edges[0], second.start_fraction)
    via_m = [(1900, 0), (2200, 0), (2100, 0)]
    assert find_request_legs(dual_carriageway, via_m)[1].edges.tolist() == [5]
    assert find_request_legs(dual_carriageway, via_m, continue_straight=True)[1].edges.tolist() == [4, 5]
    assert find_request_legs(dual_carriageway, [(0, 0), (0, 900)]) == LegFailure(1)


@pytest.mark.parametrize("shortest", [False, True])
def test_no_u_turn_evades_a_restriction_where_two_ways_meet(shortest):
    """The left turn at node 1 is forbidden, and node 2 merely joins two ways."""
    nodes_m = [(-400, 0), (0, 0), (30, 0), (600, 0), (600, 300), (0, 300)]
    two_way = [(1, 2), (2, 3), (3, 4), (4, 5), (5, 1)]
    node_pairs = [(0, 1), *two_way, *((target, source) for source, target in two_way)]
    model = build_model(nodes_m, node_pairs, [[0, 1, 2]], forbidden_turns=[[10], *[None] * 10])
    (leg,) = find_request_legs(model, [(-200, 0), (0, 150)], shortest=shortest)
    assert leg.edges.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("shortest", [False, True])
def test_a_route_continues_straight_from_a_via_point_on_a_private_road(shortest):
    nodes_m, node_pairs = [(0, 0), (300, 0), (300, 300), (0, 300)], [(0, 1), (1, 2), (2, 3), (3, 0), (1, 3)]
    model = build_model(nodes_m, node_pairs, [[0, 4, 3]], destination_only=[False, True, True, False, False])
    legs = find_request_legs(model, [(150, 0), (300, 150), (0, 150)], continue_straight=True, shortest=shortest)
    assert [model.network.edge_rows[leg.edges].tolist() for leg in legs] == [[0, 1], [1, 2, 3]]


def test_training_learns_that_fixes_lie_beside_their_road(city, route_model, city_trips):
    trips, rng = city_trips.sample(400), np.random.default_rng(0)
    fractions, points = rng.uniform(0.3, 0.7, (2, len(trips))), []
    for edges, end_fractions in zip((trips.edges.first_values, trips.edges.last_values), fractions, strict=True):
        lon, lat, bearing = interpolate_positions(city, edges, end_fractions)
        right_m = 6 * np.array([np.cos(np.radians(bearing)), -np.sin(np.radians(bearing))])
        points += city.projection.to_degrees(*(city.projection.to_metres(lon, lat) + right_m))
    trips = replace(trips, start_fractions=fractions[0], end_fractions=fractions[1], coordinates=np.transpose(points))
    counts = np.bincount(np.append(trips.edges.first_values, trips.edges.last_values), minlength=city.edge_count)
    assert average_lateral_offsets_m(sum_lateral_offsets(city, trips)) == pytest.approx(
        6 * counts / (counts + 0.5), abs=0.05
    )

    weights = learn_endpoint_weights(route_model, trips.take(np.arange(200)), seed=0)
    assert weights.origin[FEATURE_NAMES.index("right_side")] < -1
    held_out = trips.take(np.arange(200, 400))
    names = ("origin_lon", "origin_lat", "destination_lon", "destination_lat")
    queries = {"query_id": range(200), **dict(zip(names, held_out.coordinates.T, strict=True))}
    before, after = (
        np.mean(
            PartialRoutes.from_table(city, model.predict(queries)).edges.first_values == held_out.edges.first_values
        )
        for model in (route_model, replace(route_model, endpoint_weights=weights))
    )
    assert after > max(before, 0.9)


@pytest.mark.parametrize(("change", "message"), [("swap", "swapped"), ("move", "another city"), ("shift", "offset")])
def test_misplaced_queries_are_refused(city, route_model, change, message):
    rng = np.random.default_rng(0)
    lon, lat, _ = interpolate_positions(city, rng.integers(city.edge_count, size=400), rng.random(400))
    lon, lat = {"swap": (lat, lon), "move": (lon + 1, lat), "shift": (lon + 0.0008, lat + 0.0005)}[change]
    origins = {"query_id": range(200), "origin_lon": lon[:200], "origin_lat": lat[:200]}
    with pytest.raises(CoordinateError, match=message):
        route_model.predict({**origins, "destination_lon": lon[200:], "destination_lat": lat[200:]})
