"""Every endpoint on a network with turn restrictions via a way, whose edges have copies in the search graph."""

import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from mobility import Matcher, RouteModel
from mobility.serving.endpoints.service import ModelService, prepare_model
from mobility.serving.http.messages import ApiRequest
from mobility.serving.settings import RequestLimits
from mobility.serving.traffic_state import TrafficState
from tests.oracles import violates_restriction
from tests.serving.api_requests import (
    build_json_request,
    build_osrm_request,
    build_queries,
    interpolate_edge,
    send_batch,
    send_request,
)


@pytest.fixture(scope="module")
def model():
    model = RouteModel.load(Path(__file__).parents[2] / "released" / "format-2" / "routes")
    assert model.network.edge_count > model.network.edges.num_rows
    return model


@pytest.fixture(scope="module")
def services(model):
    return {
        role: ModelService.create(role, prepare_model(model), "1", RequestLimits()) for role in ("routes", "recovery")
    }


@pytest.fixture(scope="module")
def forbidden_paths(model):
    offsets, edges = model.network.forbidden_paths
    return [tuple(edges[start:end].tolist()) for start, end in pairwise(offsets) if end - start > 2]


@pytest.fixture(scope="module")
def pairs(model, forbidden_paths):
    """Along each forbidden path, and along all of it but the last edge, where a route ends on a copy."""
    ends = [(path[0], path[last]) for path in forbidden_paths for last in (-1, -2)]
    pairs = [[interpolate_edge(model.network, edge, 0.5) for edge in edges] for edges in ends]
    return [[(round(lon, 7), round(lat, 7)) for lon, lat in pair] for pair in pairs]


def get_node_paths(network, paths):
    return [
        tuple(network.node_ids.take(np.append(network.source[path[0]], network.target[list(path)])).to_pylist())
        for path in paths
    ]


def test_routes_obey_the_restrictions_and_agree_between_endpoints(services, model, forbidden_paths, pairs):
    network, queries = model.network, build_queries(pairs)
    expected = model.predict(pa.Table.from_pylist(queries)).to_pylist()
    rows = send_request(services["routes"], build_json_request("routes", queries=queries, geometry=True))["results"]
    assert all(row.pop("geometry") for row in rows)
    assert rows == expected
    forbidden_nodes = get_node_paths(network, forbidden_paths)
    for options in ("alternatives=2", "prefer=shortest"):
        requests = (build_osrm_request("route", pair, f"steps=true&annotations=true&{options}") for pair in pairs)
        for row, result in zip(expected, send_batch(services["routes"], *requests), strict=True):
            best = result["routes"][0]
            if "alternatives" in options:
                totals = row["length_m"], row["duration_s"]
                assert (best["distance"], best["duration"]) == pytest.approx(totals, abs=0.1)
            for route in result["routes"]:
                assert not violates_restriction(route["legs"][0]["annotation"]["nodes"], forbidden_nodes)


def test_recovered_routes_agree_between_endpoints(services, model, forbidden_paths):
    for path in forbidden_paths:
        points = [interpolate_edge(model.network, edge, fraction) for edge in path[:-1] for fraction in (0.3, 0.7)]
        fixes = [{"trip_id": 1, "lon": lon, "lat": lat} for lon, lat in points]
        (expected,) = Matcher(model).match(pa.Table.from_pylist(fixes)).to_pylist()
        recovered, matched = send_batch(
            services["recovery"],
            build_json_request("recover", gps=fixes, geometry=True),
            build_osrm_request("match", points, "steps=true&annotations=true"),
        )
        assert recovered["results"][0]["edges"] == model.network.edge_ids.take(np.array(path[:-1])).to_pylist()
        assert recovered["results"][0]["length_m"] == expected["length_m"]
        assert matched["matchings"][0]["distance"] == pytest.approx(expected["length_m"], abs=0.1)


def test_reported_speeds_apply_to_copies(services, model, pairs):
    reports = [{"edge_id": edge_id, "speed_kph": 3.6} for edge_id in model.network.edges["edge_id"].to_pylist()]
    (response,) = services["routes"].handle_batch(
        [build_json_request("traffic", speeds=reports)._replace(method="POST")]
    )
    congested = services["routes"].replace_traffic(TrafficState().apply_update(response.traffic_update, time.time()))
    rows = send_request(congested, build_json_request("routes", queries=build_queries(pairs)))["results"]
    assert [row["duration_s"] for row in rows] == pytest.approx([row["length_m"] for row in rows], rel=1e-5)


def test_road_map_has_each_road_once(services, model):
    (response,) = services["routes"].handle_batch([ApiRequest("network")])
    roads = set(map(frozenset, zip(model.network.source.tolist(), model.network.target.tolist(), strict=True)))
    assert np.frombuffer(response.body, "<i4").reshape(-1, 5).shape[0] == len(roads)
