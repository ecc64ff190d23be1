"""A real `mobility serve` under hostile load: the latency of ordinary requests, and the requests that shutdown loses.

python -m benchmarks.serving_limits ROUTE_MODEL [SIGTERM|SIGINT]
"""

import os
import signal
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import psutil
import pyarrow as pa

from mobility import RouteModel
from mobility.network.legs import interpolate_positions
from mobility.network.partial_routes import build_route_lines
from mobility.serving.settings import RequestLimits
from mobility.tables.json_rows import to_json
from tests.serving.api_requests import build_queries
from tests.serving.servers import create_client, run_serve_command

LIMITS = RequestLimits()
SLOW_UPLOAD_COUNT, SLOW_UPLOAD_BYTES = 256, 256 << 10
# A costly request that has not finished by then is abandoned, which also measures the work done after a disconnect.
COSTLY_TIMEOUT_S = 6
PAUSE_S = 0.1


def sample_points(network, count, seed=0):
    edges = np.random.default_rng(seed).choice(np.flatnonzero(network.strong_components == 0), count)
    return np.column_stack(interpolate_positions(network, edges, np.full(count, 0.5))[:2]).round(6).tolist()


def build_fixes(points):
    return [{"trip_id": 1, "lon": lon, "lat": lat} for lon, lat in points]


def build_ordinary_requests(model):
    """Each is a path and a body."""
    pair = sample_points(model.network, 2, seed=1)
    queries = build_queries([pair])
    (line,) = build_route_lines(model.network, model.predict(pa.Table.from_pylist(queries)))
    trace = [line.interpolate(fraction, normalized=True).coords[0] for fraction in np.linspace(0, 1, 200)]
    return [
        ("/v1/routes", to_json({"queries": queries})),
        ("/route/v1/any", to_json({"coordinates": pair, "steps": True})),
        ("/v1/recover", to_json({"gps": build_fixes(trace)})),
        ("/match/v1/any", to_json({"coordinates": trace[::4]})),
    ]


def build_costly_requests(model):
    """The most items that the limits allow, scattered over the whole network."""
    points = sample_points(model.network, 2 * max(LIMITS.queries, LIMITS.gps))
    queries = build_queries(zip(points[::2], points[1::2], strict=True))[: LIMITS.queries]
    routes = model.predict(pa.Table.from_pylist(queries[:200]))["edges"].to_pylist()
    routes *= LIMITS.body_bytes // len(to_json([{"edges": edges} for edges in routes]))
    details = {"steps": True, "annotations": True, "overview": "full"}
    route = {"coordinates": points[: LIMITS.route_points], **details}
    table = {"coordinates": points[: int(LIMITS.matrix_cells**0.5)], "annotations": ["duration", "distance"]}
    requests = {
        "scattered fixes": ("/v1/recover", {"gps": build_fixes(points[: LIMITS.gps])}),
        "scattered /match": ("/match/v1/any", {"coordinates": points[: LIMITS.match_points], **details}),
        "queries with geometry": ("/v1/routes", {"queries": queries, "geometry": True}),
        "/route with via points": ("/route/v1/any", route),
        "the same, shortest": ("/route/v1/any", route | {"prefer": "shortest"}),
        "/table": ("/table/v1/any", table),
        "routes to score": ("/v1/score", {"routes": [{"edges": edges} for edges in routes]}),
    }
    return {name: (path, to_json(document)) for name, (path, document) in requests.items()}


def measure_latencies_s(client, requests, is_finished):
    latencies_s = []
    while not latencies_s or not is_finished():
        for path, body in requests:
            start_s = time.perf_counter()
            client.post(path, content=body).raise_for_status()
            latencies_s.append(time.perf_counter() - start_s)
        time.sleep(PAUSE_S)
    return latencies_s


def report_latencies(name, latencies_s, note=""):
    median_ms, max_ms = 1000 * np.percentile(latencies_s, [50, 100])
    print(f"Beside {name:24} {len(latencies_s):3} requests, median {median_ms:4.0f} ms, max {max_ms:4.0f} ms. {note}")


def get_replica_cpu_s(server):
    replicas = (*server.find_replicas("Routes"), *server.find_replicas("Recovery"))
    return sum(sum(replica.cpu_times()[:2]) for replica in replicas)


def measure_beside_slow_uploads(server, ordinary):
    head = f"POST /v1/routes HTTP/1.1\r\nHost: localhost\r\nContent-Length: {LIMITS.body_bytes}\r\n\r\n".encode()
    with ExitStack() as stack:
        # Together they fill the queue's byte budget.
        for _ in range(SLOW_UPLOAD_COUNT):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(
                head + b" " * SLOW_UPLOAD_BYTES
            )
        end_s = time.monotonic() + 3
        latencies_s = measure_latencies_s(server.http, ordinary, lambda: time.monotonic() > end_s)
    report_latencies(f"{SLOW_UPLOAD_COUNT} slow uploads", latencies_s)


def measure_beside_request(server, ordinary, name, path, body):
    def send_request():
        start_s = time.perf_counter()
        with create_client(server.port) as client, suppress(httpx.ReadTimeout):
            response = client.post(path, content=body, timeout=COSTLY_TIMEOUT_S)
            return f"It got {response.status_code} in {time.perf_counter() - start_s:.1f} s"
        return f"It was abandoned after {COSTLY_TIMEOUT_S} s"

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(send_request)
        latencies_s = measure_latencies_s(server.http, ordinary, future.done)
    start_cpu_s = get_replica_cpu_s(server)
    time.sleep(2)
    report_latencies(name, latencies_s, f"{future.result()}; then {get_replica_cpu_s(server) - start_cpu_s:.2f} CPU-s.")


def measure_shutdown(server, requests, signal_number):
    """A client for each request sends it repeatedly, on a new connection, until the server has exited."""

    def run_client(path, body):
        records = []
        with create_client(server.port) as client:
            while server.process.poll() is None:
                start_s = time.monotonic()
                try:
                    outcome = client.post(path, content=body, headers={"connection": "close"}).status_code
                except httpx.TransportError as error:
                    outcome = type(error).__name__
                records.append((start_s, time.monotonic(), outcome))
                time.sleep(0 if outcome == 200 else PAUSE_S)
        return records

    with ThreadPoolExecutor(len(requests)) as executor:
        futures = [executor.submit(run_client, *request) for request in requests]
        time.sleep(3)
        signal_s = time.monotonic()
        # A terminal sends SIGINT to the whole process group.
        for process in [server.process, *(server.list_descendants() if signal_number == signal.SIGINT else ())]:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if process is server.process or os.getpgid(process.pid) == os.getpgid(server.process.pid):
                    process.send_signal(signal_number)
        exit_code = server.process.wait()
        print(f"{signal_number.name}: exit code {exit_code} after {time.monotonic() - signal_s:.1f} s.")
    records = [record for future in futures for record in future.result()]
    print("  In flight at the signal:", Counter(outcome for start, end, outcome in records if start <= signal_s < end))
    print("  Sent after it:", Counter(outcome for start, _, outcome in records if start > signal_s))


def main(route_model, signal_name="SIGTERM"):
    model = RouteModel.load(route_model)
    ordinary, costly = build_ordinary_requests(model), build_costly_requests(model)
    points = sample_points(model.network, 2000)
    slow = [
        ("/v1/recover", to_json({"gps": build_fixes(points)})),
        ("/v1/routes", to_json({"queries": build_queries(zip(points[::2], points[1::2], strict=True))})),
        ("/match/v1/any", to_json({"coordinates": points[:500]})),
    ]
    with run_serve_command(["--routes", route_model, "--max-replicas", "1"]) as server:
        end_s = time.monotonic() + 2
        report_latencies("nothing", measure_latencies_s(server.http, ordinary, lambda: time.monotonic() > end_s))
        measure_beside_slow_uploads(server, ordinary)
        for name, request in costly.items():
            measure_beside_request(server, ordinary, name, *request)
        measure_shutdown(server, 2 * (ordinary + slow), signal.Signals[signal_name])
    print(f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")


if __name__ == "__main__":
    main(*sys.argv[1:])
