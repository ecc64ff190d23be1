"""Throughput and latency under wrk, beside a no-op deployment behind the same HAProxy. Then the two targets
of `benchmarks.serving_limits`: latency beside hostile requests, and shutdown under load. Takes about 4 minutes.

python -m benchmarks.serving ROUTE_MODEL TEST_ROUTES DESTINATION_MODEL STAYS [SECONDS [REPLICAS]]
"""

import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from benchmarks import serving_limits
from mobility import RouteModel
from mobility.network.legs import interpolate_positions
from mobility.runtime.session import ComputeOptions
from mobility.serving.http.arrow_codec import write_stream
from mobility.serving.http.auth import AccessPolicy
from mobility.serving.http.messages import ARROW_MEDIA_TYPE
from mobility.serving.server import deploy_applications, start_serve
from mobility.serving.settings import MODEL_KINDS, ServingSettings
from mobility.simulation.trips import build_edge_queries
from mobility.tables.schemas import ROUTES
from mobility.tables.source import read_table
from mobility.tables.stays import STAYS

PORT = 18_000
ROUND_COUNT = 3
QUERY_COUNT, TRIP_COUNT, BULK_QUERY_COUNT = 4000, 500, 10_000
WRK_SCRIPT = """
local requests, index = {}, 0
function init(args)
  for line in io.lines(args[1]) do
    local path, body = line:match("([^\\t]*)\\t(.*)")
    requests[#requests + 1] = body == "" and wrk.format("GET", path) or wrk.format("POST", path, nil, body)
  end
end
function request()
  index = index % #requests + 1
  return requests[index]
end
function done(run, latency)
  local failed = run.errors.status + run.errors.read + run.errors.write + run.errors.connect + run.errors.timeout
  print(run.requests, run.duration, failed, latency:percentile(50), latency:percentile(99))
end
"""


class WrkResult(NamedTuple):
    requests_per_s: float
    p50_ms: float
    p99_ms: float
    # For each request, summed over all of Ray's processes.
    cpu_ms: float


def create_no_op_app():
    async def respond(request):
        await request.body()
        return Response(b"{}", media_type="application/json")

    return Starlette(routes=[Route("/request", respond, methods=["POST"])])


def build_workloads(network, queries, stays):
    """Returns (path, body) pairs by workload. Each request of a workload is a different test trip."""
    queries = queries[:QUERY_COUNT]
    bodies = [json.dumps({"queries": [query]}) for query in queries.to_pylist()]
    origins, destinations = (
        interpolate_positions(network, network.edge_ids.find_rows(queries[f"{end}_edge"]), np.full(len(queries), 0.5))
        for end in ("origin", "destination")
    )
    points = np.stack([*origins[:2], *destinations[:2]], axis=1)
    trips = defaultdict(list)
    for stay in stays.filter(pc.is_in(stays["utrip_id"], stays["utrip_id"].unique()[:TRIP_COUNT])).to_pylist():
        trips[stay["utrip_id"]].append(stay)
    return {
        "no-op": [("/no-op/request", body) for body in bodies],
        "/v1/routes": [("/v1/routes", body) for body in bodies],
        "/route/v1": [("/route/v1/car/{:.6f},{:.6f};{:.6f},{:.6f}".format(*row), "") for row in points],
        "/v1/destinations": [("/v1/destinations", json.dumps({"stays": trip})) for trip in trips.values()],
    }


def get_server_cpu_s():
    return sum(sum(process.cpu_times()[:2]) for process in psutil.Process().children(recursive=True))


def run_wrk(requests, connection_count, seconds):
    with TemporaryDirectory() as directory:
        script_path, requests_path = Path(directory, "script.lua"), Path(directory, "requests")
        script_path.write_text(WRK_SCRIPT)
        requests_path.write_text("".join(f"{path}\t{body}\n" for path, body in requests))
        options = ["-t1", f"-c{connection_count}", f"-d{seconds}", "--timeout", "20", "-s", script_path]
        start_cpu_s = get_server_cpu_s()
        output = subprocess.check_output(["wrk", *options, f"http://127.0.0.1:{PORT}", "--", requests_path], text=True)
    count, duration_us, failure_count, p50_us, p99_us = map(float, output.splitlines()[-1].split())
    assert not failure_count, output
    cpu_ms = 1000 * (get_server_cpu_s() - start_cpu_s) / count
    return WrkResult(1e6 * count / duration_us, p50_us / 1000, p99_us / 1000, cpu_ms)


def measure_bulk_rates(model, queries):
    """Routes per second in process, and over HTTP including the encoding and decoding of the Arrow streams."""
    start_s = time.perf_counter()
    expected = model.predict(queries)
    predict_end_s = time.perf_counter()
    with httpx.Client(base_url=f"http://127.0.0.1:{PORT}", timeout=300, trust_env=False, verify=False) as client:
        response = client.post("/v1/routes", content=write_stream(queries), headers={"content-type": ARROW_MEDIA_TYPE})
    actual = pa.ipc.open_stream(response.content).read_all()
    http_end_s = time.perf_counter()
    assert actual == expected
    return len(queries) / (predict_end_s - start_s), len(queries) / (http_end_s - predict_end_s)


def main(route_model, test_routes, destination_model, stays, seconds="3", replicas="1"):
    model, queries = (
        RouteModel.load(route_model),
        build_edge_queries(read_table(test_routes, ROUTES)[:BULK_QUERY_COUNT]),
    )
    model.predict(queries[:10])
    workloads = build_workloads(model.network, queries, read_table(stays, STAYS))
    scaling = {role: {"max_replicas": 1} for role in MODEL_KINDS}
    scaling["routes"] = {"min_replicas": int(replicas), "max_replicas": int(replicas)}
    settings = ServingSettings().replace_values(
        {"routes": route_model, "destinations": destination_model, "scaling": scaling}
    )
    with (
        start_serve("127.0.0.1", PORT, ComputeOptions("local")),
        deploy_applications(settings, AccessPolicy.from_settings(settings, private=True)),
    ):
        # Serve reads its environment variables on import, so this must follow `start_serve`.
        from ray import serve

        options = {"num_replicas": int(replicas), "max_ongoing_requests": 512, "ray_actor_options": {"num_cpus": 0}}
        no_op = serve.deployment(
            serve.ingress(create_no_op_app)(), logging_config={"enable_access_log": False}, **options
        )
        serve.run(no_op.bind(), name="no-op", route_prefix="/no-op")
        time.sleep(3)
        for requests in workloads.values():
            run_wrk(requests, 8, 1)
        results, bulk_rates = defaultdict(list), []
        for _ in range(ROUND_COUNT):
            for connection_count in (64, 1):
                for name, requests in workloads.items():
                    results[connection_count, name].append(run_wrk(requests, connection_count, seconds))
            bulk_rates.append(measure_bulk_rates(model, queries))

    print(f"Medians of {ROUND_COUNT} interleaved rounds of {seconds} s.")
    for (connection_count, name), rounds in results.items():
        median, baselines = WrkResult(*np.median(rounds, axis=0)), results[connection_count, "no-op"]
        ratios = [result.requests_per_s / base.requests_per_s for result, base in zip(rounds, baselines, strict=True)]
        print(
            f"{connection_count:2} connections, {name:16} {median.requests_per_s:6.0f}/s, "
            f"{statistics.median(ratios):4.0%} of no-op ({min(ratios):.0%} to {max(ratios):.0%}), "
            f"p50 {median.p50_ms:.2f} ms, p99 {median.p99_ms:.1f} ms, {median.cpu_ms:.2f} CPU-ms"
        )
    predict_rate, http_rate = np.median(bulk_rates, axis=0)
    ratio = statistics.median(http / predict for predict, http in bulk_rates)
    print(f"{len(queries)} queries a call: {predict_rate:.0f}/s by predict, {http_rate:.0f}/s over Arrow, {ratio:.0%}")
    serving_limits.main(route_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
