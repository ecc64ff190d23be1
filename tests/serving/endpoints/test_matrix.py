"""`/v1/matrix` and OSRM's table service, against the Python API and with real clients."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import routingpy

from mobility.geo.geodesy import compute_haversine_m
from mobility.serving.http.arrow_codec import write_stream
from tests.serving.api_requests import (
    ID_OFFSET,
    build_arrow_request,
    format_coordinates,
    interpolate_edge,
    send_request,
)
from tests.serving.servers import TIMEOUT_S, TOKEN

TIME = "2031-03-04T08:30:00Z"


@pytest.fixture(scope="module")
def points(model):
    edges = np.random.default_rng(0).choice(np.flatnonzero(model.network.strong_components == 0), 40, replace=False)
    return np.round([interpolate_edge(model.network, edge, 0.4) for edge in edges], 6).tolist()


@pytest.fixture(scope="module")
def items(points):
    return [{"lon": lon, "lat": lat} for lon, lat in points]


@pytest.fixture(scope="module")
def busy_edge_ids(model):
    return (ID_OFFSET + model.usage.edges.argsort()[-5:]).tolist()


def assert_equal_matrices(actual, expected, tolerance=0.0):
    np.testing.assert_allclose(np.array(actual, float), expected, rtol=0, atol=tolerance)


def test_matrix_equals_the_python_api(client, routes, model, items, busy_edge_ids):
    origins, destinations = pa.Table.from_pylist(items), pa.Table.from_pylist(items[:7])
    expected = model.compute_matrix(origins, destinations, TIME, closed_edges=busy_edge_ids)
    document = {"origins": items, "destinations": items[:7], "time": TIME, "closed_edges": busy_edge_ids}
    actual = client.post("/v1/matrix", json=document).json()
    assert_equal_matrices([actual["duration_s"], actual["length_m"]], expected)

    request = build_arrow_request("matrix", origins, f"time={TIME}&closed_edges={','.join(map(str, busy_edge_ids))}")
    table = send_request(routes, request._replace(body=request.body + write_stream(destinations)))
    cells = table["origin_index"].to_numpy(), table["destination_index"].to_numpy()
    assert_equal_matrices(table["duration_s"].to_numpy(), expected.duration_s[cells])
    assert table.num_rows == expected.duration_s.size


def test_matrix_and_table_respect_the_servers_closures(client, model, points, items, busy_edge_ids):
    usual, expected = (
        model.compute_matrix(pa.Table.from_pylist(items), closed_edges=ids) for ids in (None, busy_edge_ids)
    )
    assert np.nansum(expected.length_m) > np.nansum(usual.length_m)
    client.post("/v1/traffic", json={"closures": [{"edge_id": edge_id} for edge_id in busy_edge_ids]})
    assert_equal_matrices(client.post("/v1/matrix", json={"origins": items}).json()["length_m"], expected.length_m)
    table = client.post("/table/v1/car", json={"coordinates": points, "annotations": ["distance"]}).json()
    assert_equal_matrices(table["distances"], expected.length_m, 0.051)


def test_invalid_point_fails_alone_and_an_oversized_matrix_is_refused(client, items):
    document = {"origins": [items[0], {"lon": "?", "lat": 1}], "destinations": [7, *items[:2]]}
    actual = client.post("/v1/matrix", json=document).json()
    assert np.isnan(np.array(actual["duration_s"], float)).tolist() == [[True, False, False], [True] * 3]
    assert [actual[name][0]["index"] for name in ("errors", "destination_errors")] == [1, 0]
    assert client.post("/v1/matrix", json={"origins": []}).json() == {"duration_s": [], "length_m": []}
    assert client.post("/v1/matrix", json={"origins": items * 26}).status_code == 413
    swapped = [{"lon": item["lat"], "lat": item["lon"]} for item in items]
    assert client.post("/v1/matrix", json={"origins": swapped}).json()["code"] == "InvalidCoordinates"


def test_table_falls_back_to_a_straight_line(client, model, points):
    """Every edge but the destination's own is closed around it."""
    network = model.network
    (nearest,) = client.get(f"/nearest/v1/car/{format_coordinates(points[1:2])}").json()["waypoints"]
    edges = np.array(nearest["edge_ids"]) - ID_OFFSET
    is_near = np.isin(network.target, [*network.source[edges], *network.target[edges]])
    closed = ",".join(str(ID_OFFSET + int(edge)) for edge in np.setdiff1d(np.flatnonzero(is_near), edges))
    url = f"/table/v1/car/{format_coordinates(points[:2])}?sources=0&closed_edges={closed}&radiuses=5;5"
    assert client.get(url).json()["durations"] == [[0, None]]
    actual = client.get(f"{url}&fallback_speed=10&scale_factor=2").json()
    assert actual["fallback_speed_cells"] == [[0, 1]]
    assert actual["durations"][0] == pytest.approx([0, compute_haversine_m(*points[0], *points[1]) / 5], abs=0.06)


def test_routingpy_matrix(client, model, points, items):
    expected = model.compute_matrix(pa.Table.from_pylist(items[3:5]), pa.Table.from_pylist(items))
    actual = routingpy.OSRM(str(client.base_url), auth=("", TOKEN)).matrix(points, sources=[3, 4])
    assert_equal_matrices([actual.durations, actual.distances], expected, 0.051)
    assert actual.durations[0][3] == 0


def test_vroom_solves_a_delivery_problem(backend, model, points, items, tmp_path):
    durations_s = model.compute_matrix(pa.Table.from_pylist(items[:13])).duration_s
    problem = {
        "vehicles": [{"id": number, "start": points[0], "end": points[0], "capacity": [6]} for number in (1, 2)],
        "jobs": [{"id": index, "location": points[index], "delivery": [1]} for index in range(1, 13)],
    }
    (tmp_path / "problem.json").write_text(json.dumps(problem))
    with backend.serve_http(token=None) as client:
        # In this process, VROOM would hold the GIL while it waits for the server.
        address = "-a", "car:127.0.0.1", "-p", f"car:{client.base_url.port}"
        command = Path(sys.executable).with_name("vroom"), *address, "-g", "-t", "1", "-i", tmp_path / "problem.json"
        solution = json.loads(subprocess.check_output(command, timeout=TIMEOUT_S))
    tours = [[0, *(step["id"] for step in route["steps"][1:-1]), 0] for route in solution["routes"]]
    assert sorted(stop for tour in tours for stop in tour[1:-1]) == list(range(1, 13))
    for tour, route in zip(tours, solution["routes"], strict=True):
        assert route["duration"] == pytest.approx(durations_s[tour[:-1], tour[1:]].sum(), abs=len(tour))
        assert route["geometry"]
    unoptimized = [0, *range(1, 7), 0, *range(7, 13), 0]
    assert solution["summary"]["duration"] < durations_s[unoptimized[:-1], unoptimized[1:]].sum()
