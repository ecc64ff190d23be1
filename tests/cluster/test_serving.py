"""`mobility serve --address`, with replicas on other nodes and the model on S3."""

import subprocess
import sys

import pytest

from mobility.simulation.trips import build_edge_queries
from tests.cluster.nodes import wait_until
from tests.serving.servers import TIMEOUT_S, TOKEN, find_free_port, run_process

pytestmark = [pytest.mark.ray, pytest.mark.s3]


def test_serve_attaches_to_a_cluster_and_leaves_it_running(job_cluster, bucket, route_model, city_tables, tmp_path):
    route_model.save(model := f"{bucket}/serving/model")
    queries = build_edge_queries(city_tables[0][:5]).select(["query_id", "origin_edge", "destination_edge"])
    address, port = f"127.0.0.1:{job_cluster.port}", find_free_port()
    start_script = f"import ray, ray.serve; ray.init({address!r}); ray.serve.start(http_options={{'port': {port}}})"
    subprocess.run([sys.executable, "-c", start_script], env=job_cluster.environment, check=True)
    command = [sys.executable, "-m", "mobility", "serve", "--routes", model, "--address", address]
    with run_process(command, port, tmp_path, job_cluster.environment | {"MOBILITY_TOKEN": TOKEN}, TOKEN) as server:
        wait_until(lambda: server.is_ready() and "Serving at" in server.output)
        assert f"Serving at {server.url}/" in server.output
        results = server.http.post("/v1/routes", json={"queries": queries.to_pylist()}).json()["results"]
        assert [row["edges"] for row in results] == route_model.predict(queries)["edges"].to_pylist()
        assert any(node is not job_cluster.nodes[0] for node, _ in job_cluster.find_processes(":Routes"))
        coordinates = f"{route_model.network.lon[0]:.5f}17,{route_model.network.lat[0]:.5f}"
        assert server.http.get(f"/route/v1/car/{coordinates};{coordinates}").json()["code"] == "Ok"
        server.process.terminate()
        assert server.process.wait(TIMEOUT_S) == 0
        assert "Traceback" not in server.output
    wait_until(lambda: not list(job_cluster.find_processes("ServeReplica")))
    assert all(node.poll() is None for node in job_cluster.nodes)
    logs = list(job_cluster.directory.glob("session_latest/logs/serve/*.log"))
    assert logs and not [log for log in logs if coordinates in log.read_text()]
