"""Scaling, failures and model updates on a real Ray, under load."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa
import pytest

from mobility.tables.json_rows import to_json
from tests.serving.api_requests import (
    ID_OFFSET,
    build_queries,
    format_coordinates,
    get_points,
    group_by_trip,
    sample_point_pairs,
)
from tests.serving.servers import TOKEN, create_client, wait_until

pytestmark = pytest.mark.ray


@contextmanager
def generate_load(server, clients, requests, pause_s=0.0):
    """Yields the responses so far. Each client sends `requests`, as (path, body or None), in a loop."""
    responses, stop = [], threading.Event()

    def run_client():
        with create_client(server.port, TOKEN) as http:
            while not stop.wait(pause_s):
                responses.extend(http.request("POST" if body else "GET", path, content=body) for path, body in requests)

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(run_client) for _ in range(clients)]
        try:
            yield responses
        finally:
            stop.set()
    for future in futures:
        future.result()


def count_statuses(responses):
    return Counter(response.status_code for response in responses)


def build_route_request(model, count):
    return "/v1/routes", to_json({"queries": build_queries(sample_point_pairs(model.network, count))})


@pytest.fixture
def requests_for_all_endpoints(model, traces):
    return [
        build_route_request(model, 1),
        (f"/route/v1/car/{format_coordinates(sample_point_pairs(model.network, 1)[0])}", None),
        (f"/match/v1/car/{format_coordinates(get_points(group_by_trip(traces)[0]))}", None),
        ("/v1/recover", to_json({"gps": group_by_trip(traces)[0]})),
        ("/v1/destinations", to_json({"stays": [{"utrip_id": 1, "city_id": ID_OFFSET + 1}]})),
    ]


def test_overload_returns_429_and_memory_stays_bounded(server, traces):
    (replica,) = server.find_replicas("Recovery")
    request = "/v1/recover", to_json({"gps": traces * 4}) + b" " * 400_000

    def measure_rss_after(count):
        wait_until(lambda: len(responses) >= count, "responses")
        return replica.memory_info().rss

    with generate_load(server, 48, [request], pause_s=0.02) as responses:
        early_rss, late_rss = measure_rss_after(200), measure_rss_after(650)
        assert server.http.post("/v1/routes", json={"queries": []}).status_code == 200
    assert set(count_statuses(responses)) == {200, 429}
    assert {response.headers["retry-after"] for response in responses if response.status_code == 429} == {"1"}
    # The bodies sent in between come to 180 MB.
    assert late_rss - early_rss < 60e6


def test_new_model_goes_live_without_a_failed_request(server, model, model_directory, requests_for_all_endpoints):
    old = server.get_models()["routes"]["version"]
    slower = replace(model, travel_times=model.travel_times._replace(edge_s=2 * model.edge_time_s))

    def get_versions(path):
        return {response.headers.get("x-model-version") for response in responses if response.url.path == path}

    try:
        with generate_load(server, 2, requests_for_all_endpoints, pause_s=0.02) as responses:
            wait_until(lambda: len(responses) > 10, "responses")
            slower.save(model_directory / "routes")
            wait_until(
                lambda: len(get_versions("/v1/routes")) == len(get_versions("/v1/recover")) == 2, "the new model"
            )
    finally:
        model.save(model_directory / "routes")
        restored = server.http.post("/v1/models/reload")
    assert set(count_statuses(responses)) == {200}
    durations = {
        response.headers["x-model-version"] == old: response.json()["results"][0]["duration_s"]
        for response in responses
        if response.url.path == "/v1/routes"
    }
    queries = pa.Table.from_pylist(json.loads(dict(requests_for_all_endpoints)["/v1/routes"])["queries"])
    expected = {is_old: each.predict(queries)["duration_s"][0].as_py() for is_old, each in enumerate((slower, model))}
    assert durations == pytest.approx(expected)
    assert durations[False] > 1.5 * durations[True]
    assert restored.json()["routes"]["version"] == old


def test_killed_replica_is_replaced_while_the_model_files_are_corrupt(
    server, model, model_directory, requests_for_all_endpoints
):
    version, (path, body) = server.get_models()["routes"]["version"], requests_for_all_endpoints[3]
    before = server.http.post(path, content=body)
    try:
        next((model_directory / "routes").glob("weights.*")).write_bytes(b"broken")
        refused = server.http.post("/v1/models/reload")
        assert (refused.status_code, refused.json()["code"]) == (409, "ModelRefused")
        assert "weights." in server.get_models()["routes"]["refused"]
        (replica,) = server.find_replicas("Recovery")
        replica.kill()
        wait_until(
            lambda: server.find_replicas("Recovery") not in ([], [replica]) and server.is_ready(), "a new replica"
        )
        after = server.http.post(path, content=body)
        assert after.headers["x-replica"] != before.headers["x-replica"]
        assert (after.json(), after.headers["x-model-version"]) == (before.json(), version)
        wait_until(lambda: server.http.get(requests_for_all_endpoints[2][0]).is_success, "matching")
        assert "Refused a new routes model" in server.output
    finally:
        model.save(model_directory / "routes")
        server.http.post("/v1/models/reload").raise_for_status()


def test_autoscaling_and_registry_restart_preserve_speeds_and_closures(server, model, request):
    request.addfinalizer(lambda: server.http.delete("/v1/traffic").raise_for_status())
    closures = [{"closure_id": "planned", "edge_id": ID_OFFSET, "start": "2099-01-01T00:00Z"}]
    assert server.http.post("/v1/traffic", json={"closures": closures}).json()["accepted"] == 1
    speeds = [{"edge_id": ID_OFFSET + edge, "speed_kph": 3.6} for edge in range(model.network.edge_count)]

    def uses_reported_speeds(response):
        return response.json()["results"][0]["duration_s"] == pytest.approx(response.json()["results"][0]["length_m"])

    def get_replica_counts():
        return server.get_models()["replicas"]

    wait_until(lambda: get_replica_counts()["routes"] == 1, "one replica")
    assert server.http.post("/v1/traffic", json={"speeds": speeds}).json() == {"accepted": len(speeds), "errors": []}
    with generate_load(server, 16, [build_route_request(model, 200)]) as responses:
        wait_until(lambda: len({response.headers.get("x-replica") for response in responses}) == 2, "a second replica")
        wait_until(
            lambda: get_replica_counts() == {"routes": 2, "recovery": 1, "destinations": 1}, "the count of replicas"
        )
    assert set(count_statuses(responses)) == {200}
    assert all(
        map(
            uses_reported_speeds, {response.headers["x-replica"]: response for response in reversed(responses)}.values()
        )
    )
    with generate_load(server, 1, [build_route_request(model, 1)], pause_s=0.05) as responses:
        wait_until(lambda: len(server.find_replicas("Routes")) == 1, "the second replica to stop")
    assert set(count_statuses(responses)) == {200}

    # The registry's successor receives the speeds from the replicas.
    (registry,) = server.find_replicas("Registry")
    with generate_load(server, 1, [build_route_request(model, 1)], pause_s=0.05) as responses:
        registry.kill()
        wait_until(lambda: server.http.post("/v1/models/reload").is_success, "a new registry")
        wait_until(lambda: server.http.post("/v1/traffic", json={"speeds": speeds[:1]}).is_success, "a report")
    assert all(map(uses_reported_speeds, responses))
    assert server.get_models()["live_speeds"] == len(speeds)
    assert [each["closure_id"] for each in server.http.get("/v1/traffic").json()["closures"]] == ["planned"]
