"""A real `mobility serve`, over HTTP."""

import re
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pyarrow as pa
import pytest
import routingpy
from mappymatch.constructs.trace import Trace
from mappymatch.matchers.osrm import OsrmMatcher

from mobility.serving.http.arrow_codec import write_stream
from mobility.serving.http.messages import ARROW_MEDIA_TYPE
from tests.serving.api_requests import (
    ID_OFFSET,
    build_json_request,
    build_osrm_request,
    build_queries,
    format_coordinates,
    get_points,
    group_by_trip,
    sample_point_pairs,
    send_request,
)
from tests.serving.conftest import LIMITS
from tests.serving.servers import ALLOWED_ORIGIN, TOKEN, wait_until

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def pair(model):
    return sample_point_pairs(model.network, 1)[0]


def test_every_endpoint_equals_its_in_process_service(server, routes, recovery, destinations, pair, traces):
    stays = [{"utrip_id": "a", "city_id": ID_OFFSET + 1}]
    for service, request in (
        (routes, build_json_request("routes", queries=build_queries([pair]), geometry=True)),
        (recovery, build_json_request("recover", gps=traces)),
        (destinations, build_json_request("destinations", stays=stays, top=2)),
    ):
        assert server.http.post(f"/v1/{request.endpoint}", content=request.body).json() == send_request(
            service, request
        )
    longest = [point for point in get_points(group_by_trip(traces)[0][:2]) for _ in range(500)]
    for service, request in (
        (routes, build_osrm_request("route", pair)),
        (recovery, build_osrm_request("match", longest)),
    ):
        assert server.http.get(f"/{request.endpoint}/v1/car/{request.coordinates}").json() == send_request(
            service, request
        )


def test_arrow_request_gets_an_arrow_response(server, model):
    queries = pa.Table.from_pylist(build_queries(sample_point_pairs(model.network, 2000)))
    response = server.http.post("/v1/routes", content=write_stream(queries), headers={"content-type": ARROW_MEDIA_TYPE})
    assert response.headers["content-type"] == ARROW_MEDIA_TYPE
    assert pa.ipc.open_stream(response.content).read_all() == model.predict(queries)


def test_models_are_described(server, model):
    description, network = server.get_models(), model.network
    assert description["routes"]["bounds"] == [
        network.lon.min(),
        network.lat.min(),
        network.lon.max(),
        network.lat.max(),
    ]
    assert description["routes"]["metrics"] == model.manifest["metrics"]
    assert description["routes"]["version"] != description["destinations"]["version"]
    assert LIMITS.items() <= description["limits"].items()


def test_routingpy(server, routes, pair):
    client = routingpy.OSRM(server.url, auth=("", TOKEN))
    points = [list(point) for point in (*pair, pair[0])]
    direction = client.directions(points, steps=True, annotations=True, overview="full", radiuses=[50, 50, 50])
    assert direction.distance == pytest.approx(
        send_request(routes, build_osrm_request("route", points))["routes"][0]["distance"], abs=2
    )
    assert direction.geometry[0] == pytest.approx(pair[0], abs=2e-5)
    assert client.directions(points[:2], alternatives=True, geometries="geojson")[0].duration > 0
    with pytest.raises(routingpy.exceptions.RouterApiError, match="NoSegment"):
        client.directions([points[0], [0, 0]])


def test_mappymatch(server, model, traces):
    trip = pa.Table.from_pylist(group_by_trip(traces)[0])
    trace = Trace.from_dataframe(trip.to_pandas(), xy=False, lat_column="lat", lon_column="lon")
    matches = OsrmMatcher(server.url.replace("//", f"//user:{TOKEN}@")).match_trace(trace).matches
    assert len(matches) == len(trip) - 1
    assert {int(match.road.road_id.start) for match in matches} <= set(model.network.nodes["node_id"].to_pylist())


def test_every_port_requires_the_token(server, pair):
    listeners = set()
    for process in server.list_descendants():
        with suppress(psutil.Error):
            listeners |= {item.laddr for item in process.net_connections() if item.status == psutil.CONN_LISTEN}
    assert {address.ip for address in listeners if address.port == server.port} == {"127.0.0.1"}
    authenticated = set()
    for address in listeners:
        for path in (
            f"/route/v1/car/{format_coordinates(pair)}",
            "/v1/models",
            "/metrics",
            "/",
            "/v1/recover",
            "/v1/destinations",
        ):
            # Ray's gRPC ports do not speak HTTP/1.
            with suppress(httpx.TransportError):
                response = httpx.get(f"http://127.0.0.1:{address.port}{path}", timeout=5, trust_env=False)
                assert response.status_code != 200, (address, path)
                if "Mobility" in response.headers.get("www-authenticate", ""):
                    authenticated.add(address)
    # The public port and each replica's own.
    assert len(authenticated) >= 4
    assert {address.ip for address in authenticated} == {"127.0.0.1"}


def test_only_an_allowed_origin_is_accepted(server):
    preflight_headers = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, allowed in ((ALLOWED_ORIGIN, True), ("http://localhost:1", False)):
        preflight = httpx.options(
            f"{server.url}/v1/recover", headers={"origin": origin, **preflight_headers}, trust_env=False
        )
        response = server.http.post("/v1/recover", json={"gps": []}, headers={"origin": origin})
        for item in (preflight, response):
            assert (item.is_success, item.headers.get("access-control-allow-origin")) == (
                allowed,
                origin if allowed else None,
            )


def test_oversized_body_is_rejected_before_it_is_uploaded(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {10**10}"
        connection.sendall(f"POST /v1/routes HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunked_body = iter([b" " * LIMITS["body_bytes"], b"{}"])
    assert server.http.post("/v1/routes", content=chunked_body).status_code == 413
    assert server.http.post("/v1/routes", json={"queries": [{}] * (LIMITS["queries"] + 1)}).status_code == 413


def test_slow_uploads_time_out_and_block_no_other_request(server):
    headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {LIMITS['body_bytes']}"
    with ExitStack() as stack:
        # More than `max_queue`, and more declared bytes than the queue holds.
        uploads = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60)) for _ in range(40)]
        for upload in uploads:
            upload.sendall(f"POST /v1/recover HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
        statuses = set()
        while not select.select(uploads, [], [], 0.2)[0]:
            statuses.add(server.http.post("/v1/recover", json={"gps": []}).status_code)
        assert statuses == {200}
        assert {upload.recv(12) for upload in uploads} == {b"HTTP/1.1 408"}


def test_concurrent_requests_get_the_responses_that_they_would_get_alone(server, routes, model):
    queries = build_queries(sample_point_pairs(model.network, 48))
    requests = [build_json_request("routes", queries=[query]) for query in queries]
    requests[7] = requests[7]._replace(body=b"not JSON")
    with ThreadPoolExecutor(16) as executor:
        actual = list(executor.map(lambda request: server.http.post("/v1/routes", content=request.body), requests))
    assert [response.json() for response in actual] == [send_request(routes, request) for request in requests]


def test_openapi_examples_succeed(server):
    responses = {}
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            examples = {"path": {}, "query": {}}
            for item in filter(lambda item: "example" in item, operation.get("parameters", ())):
                examples[item["in"]][item["name"]] = item["example"]
            body = (
                operation["requestBody"]["content"]["application/json"]["example"]
                if "requestBody" in operation
                else None
            )
            responses[operation["operationId"]] = server.http.request(
                method, path.format(**examples["path"]), params=examples["query"], json=body
            )
    assert {response.status_code for response in responses.values()} == {200}
    assert [responses[name].json()["results"][0]["status"] for name in ("routes", "recover", "score")] == ["ok"] * 3


def test_unknown_paths_get_json_errors(server):
    codes = {
        "/trip/v1/car/1,2;3,4": "InvalidService",
        "/route/v1/1,2;3,4": "InvalidUrl",
        "/v1/routes": "MethodNotAllowed",
    }
    codes |= {"/page/..%2fserver.py": "NotFound", "/v1/recover/x": "NotFound"}
    codes |= {f"/match/v1/car/{'1,2;' * 15_000}": "TooBig"}
    assert {path: server.http.get(path).json()["code"] for path in codes} == codes


def test_schemathesis_finds_no_violation(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--seed", "1", "--max-examples", "10", "--checks", checks, "--exclude-path", "/metrics"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
    result = subprocess.run(
        [*command, "--header", f"Authorization: Bearer {TOKEN}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    server.http.delete("/v1/traffic").raise_for_status()
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 300


def test_metrics_count_requests_and_neither_metrics_nor_logs_contain_user_data(server):
    longitude, trip = "-30.0012345", "trip-of-a-private-person"
    for service in ("route", "match"):
        for query in ("", "?steps=maybe"):
            server.http.get(f"/{service}/v1/car/{longitude},40;-30.003,40.001{query}")
    server.http.get(f"/elsewhere/{longitude}")
    server.http.post("/v1/recover", json={"gps": [{"trip_id": trip, "lon": float(longitude), "lat": "?"}]})
    expected = [
        r'ray_mobility_requests_total\{.*endpoint="route".*status="400"',
        r'ray_mobility_results_total\{.*endpoint="recover".*status="too_few_points"',
        r'ray_mobility_latency_seconds_bucket\{.*endpoint="match".*le="\+Inf".*\} [1-9]',
        r'ray_mobility_latency_seconds_sum\{.*endpoint="match".*\} [0-9.]*[1-9]',
        r"ray_mobility_batch_size_bucket",
    ]

    def scrape_if_complete():
        text = server.http.get("/metrics").text
        return all(re.search(pattern, text) for pattern in expected) and text

    texts = [wait_until(scrape_if_complete, "the metrics")]
    replica = re.search(r'latency_seconds_count\{.*(WorkerId="\w+").*endpoint="match".* (\S+)', texts[0])
    buckets = re.findall(rf'latency_seconds_bucket\{{.*{replica[1]}.*endpoint="match".*le="(.*?)".* (\S+)', texts[0])
    counts = [count for _, count in sorted((float(bound), float(count)) for bound, count in buckets)]
    assert counts == sorted(counts)
    assert counts[-2:] == [float(replica[2])] * 2
    haproxy = next(child.cmdline() for child in server.list_descendants() if child.name() == "haproxy")
    files = [*server.directory.rglob("*"), *Path(haproxy[haproxy.index("-f") + 1]).parent.iterdir()]
    texts += [file.read_text(errors="replace") for file in files if file.is_file()]
    assert sum(file.name.startswith("replica_") for file in files) >= 3
    assert any("started successfully" in text for text in texts)
    assert not [secret for secret in (longitude, trip, TOKEN) for text in texts if secret in text]
