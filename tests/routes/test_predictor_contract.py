"""What every route predictor guarantees, whatever its settings, search method, network or model format."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import shapely

from mobility import RouteModel
from mobility.geo.geodesy import compute_haversine_m
from mobility.kernels.arrays import Ragged
from mobility.network.legs import interpolate_positions
from mobility.network.partial_routes import build_route_lines
from mobility.routes.trips import find_route_turns

QUERY_COUNT = 150
COLUMNS = ["query_id", "status", "edges", "length_m", "duration_s", "log_prob", "method"]
COLUMNS += ["start_offset_m", "end_offset_m", "origin_snap_m", "destination_snap_m", "duration_p10_s", "duration_p90_s"]


@pytest.fixture(params=["default", "text ids", "paper", "restrictions", "format 1", "format 2"], scope="module")
def model(request, train_on_random_network):
    if request.param.startswith("format"):
        return RouteModel.load(Path(__file__).parents[1] / "released" / request.param.replace(" ", "-") / "routes")
    if request.param == "restrictions":
        return request.getfixturevalue("restricted_model")
    seed, preset = {"default": (0, "default"), "text ids": (1, "default"), "paper": (2, "paper")}[request.param]
    return train_on_random_network(seed, preset).model


@pytest.fixture(params=["edge", "node", "point"])
def queries(request, model):
    network, rng, columns = model.network, np.random.default_rng(0), {"query_id": np.arange(QUERY_COUNT)[::-1]}
    for end in ("origin", "destination"):
        edges = rng.integers(network.edges.num_rows, size=QUERY_COUNT)
        lon, lat, _ = interpolate_positions(network, edges, rng.random(QUERY_COUNT))
        columns |= {
            "edge": {f"{end}_edge": network.edge_ids.take(edges)},
            "node": {f"{end}_node": network.node_ids.take(network.source[edges])},
            "point": {f"{end}_lon": lon + rng.normal(0, 3e-5, QUERY_COUNT), f"{end}_lat": lat},
        }[request.param]
    return pa.table(columns)


@pytest.mark.parametrize("search", ["exact", "greedy"])
def test_every_query_gets_a_legal_route_or_a_status(model, queries, search):
    network, routes = model.network, model.predict(queries, search=search)
    assert routes.column_names == COLUMNS
    assert routes["query_id"] == queries["query_id"]
    assert routes["status"].to_pylist().count("ok") > 5
    for query, route in zip(queries.to_pylist(), routes.to_pylist(), strict=True):
        if route["status"] == "unreachable":
            assert list(route.values())[2:] == [[], *[None] * 10]
        elif route["edges"]:
            assert route["status"] == "ok" or (search, route["status"]) == ("greedy", "not_arrived")
            edges = network.edge_ids.find_rows(pa.array(route["edges"], network.edge_ids.ids.type))
            turns = find_route_turns(
                network, network.substitute_copies(Ragged(np.array([0, len(edges)]), edges))
            ).values
            assert (turns >= 0).all()
            assert not network.is_mid_road_u_turn[turns].any()
            expected_m = network.length_m[edges[:-1]].sum() - route["start_offset_m"] + route["end_offset_m"]
            assert route["length_m"] == pytest.approx(expected_m, abs=1e-6)
            assert route["log_prob"] <= 0 <= route["duration_s"]
            assert (route["origin_snap_m"] is None) == ("origin_lon" not in query)
            if "origin_edge" in query and route["status"] == "ok":
                assert (route["edges"][0], route["edges"][-1]) == (query["origin_edge"], query["destination_edge"])
                assert route["length_m"] == pytest.approx(network.length_m[edges].sum())
        else:
            assert (query["origin_node"], route["length_m"]) == (query["destination_node"], 0)


def test_an_answer_does_not_depend_on_the_other_queries(model, queries):
    parts = [model.predict_unchecked(queries[start:end]) for start, end in pairwise([0, 1, 7, QUERY_COUNT])]
    assert pa.concat_tables(parts) == model.predict(queries)


@pytest.mark.parametrize("queries", ["point"], indirect=True)
def test_geometry_ends_at_the_reported_snap_distances(model, queries):
    routes = model.predict(queries)
    is_routed = np.equal(routes["status"].to_pylist(), "ok") & (routes["length_m"].to_numpy() > 0)
    lines, routes, queries = (
        build_route_lines(model.network, routes)[is_routed],
        routes.filter(is_routed),
        queries.filter(is_routed),
    )
    for end, index in (("origin", 0), ("destination", -1)):
        lon, lat = shapely.get_coordinates(shapely.get_point(lines, index)).T
        distance_m = compute_haversine_m(lon, lat, queries[f"{end}_lon"].to_numpy(), queries[f"{end}_lat"].to_numpy())
        assert distance_m == pytest.approx(routes[f"{end}_snap_m"].to_numpy(), abs=0.05, rel=0.01)
