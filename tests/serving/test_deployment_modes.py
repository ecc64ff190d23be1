"""A server with one model and no token, and the configs for a cluster."""

import ipaddress
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import pytest
import yaml

from mobility.runtime.session import EMBEDDED_RAY_ENVIRONMENT, NO_TELEMETRY_ENVIRONMENT
from mobility.serving.server import FAST_PATH_ENVIRONMENT, build_isolation_environment
from mobility.serving.settings import ServingSettings
from tests.cluster.nodes import kill_process_tree
from tests.serving.api_requests import ID_OFFSET, format_coordinates, get_points, group_by_trip
from tests.serving.servers import (
    TIMEOUT_S,
    TOKEN,
    build_clean_environment,
    find_free_port,
    run_process,
    run_serve_command,
    wait_until,
)

ROOT = Path(__file__).parents[2]
STAYS = {"stays": [{"utrip_id": 1, "city_id": ID_OFFSET + 1}]}


def test_config_files_match_the_command():
    lines = (ROOT / "serve/fast-path.env").read_text().splitlines()
    assert dict(line.replace('"', "").split("=") for line in lines if not line.startswith("#")) == FAST_PATH_ENVIRONMENT
    plain = yaml.safe_load((ROOT / "serve/config.yaml").read_text())
    kuberay = yaml.safe_load(yaml.safe_load((ROOT / "serve/kuberay.yaml").read_text())["spec"]["serveConfigV2"])
    assert kuberay["logging_config"] == plain["logging_config"]
    for kuberay_application, plain_application in zip(kuberay["applications"], plain["applications"], strict=True):
        assert len(ServingSettings().replace_values(kuberay_application.pop("args")).roles) == 3
        assert kuberay_application.items() < plain_application.items()


@pytest.mark.ray
def test_destinations_only_server_stays_on_loopback_and_exits_cleanly(model_directory, tmp_path):
    strace = shutil.which("strace") or pytest.skip("strace is not installed")
    trace = [strace, "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-e", "signal=none", "-o", tmp_path / "trace"]
    home = ["env", f"HOME={tmp_path}"]
    with run_serve_command(["--destinations", model_directory / "destinations"], prefix=[*trace, *home]) as server:
        assert len(server.http.post("/v1/destinations", json=STAYS).json()["results"]) == 1
        assert server.http.get("/route/v1/car/1,2;3,4").json()["code"] == "NoModel"
        assert server.get_models()["replicas"] == {"destinations": 1}
        assert server.http.get("/", headers={"host": "rebound.example"}).status_code == 403
        wait_until(lambda: "Serving at" in server.output, "the end of the start")
        (command,) = psutil.Process(server.process.pid).children()
        command.terminate()
        # strace ends when the last process that it follows has. It fails itself if Ray kills one that is just starting.
        assert server.process.wait(TIMEOUT_S) == 0 or "strace: ptrace(PTRACE_LISTEN" in server.output
        assert "Traceback" not in server.output
    peers = set(re.findall(r'port=htons\(\d+\).*?"(?:::ffff:)?([\d.:a-f]+)"', (tmp_path / "trace").read_text()))
    assert peers
    assert [peer for peer in map(ipaddress.ip_address, peers) if not (peer.is_loopback or peer.is_unspecified)] == []


@pytest.mark.ray
def test_serve_deploy_runs_the_config(model_directory, traces):
    bin_directory, port, dashboard = Path(sys.executable).parent, find_free_port(), find_free_port()
    config = yaml.safe_load((ROOT / "serve/config.yaml").read_text())
    config["http_options"]["port"] = port
    config["applications"][0]["args"].update({kind: str(model_directory / kind) for kind in ("routes", "destinations")})
    with TemporaryDirectory(prefix="serve-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        (directory / "config.yaml").write_text(yaml.safe_dump(config))
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        (directory / "ray-token").write_text(secrets.token_hex(32))
        environment = (
            build_clean_environment(directory)
            | NO_TELEMETRY_ENVIRONMENT
            | EMBEDDED_RAY_ENVIRONMENT
            | FAST_PATH_ENVIRONMENT
            | build_isolation_environment(name)
        )
        environment |= {
            "HOME": name,
            "PYTHONPATH": str(ROOT),
            "RAY_AUTH_TOKEN_PATH": str(directory / "ray-token"),
            "MOBILITY_TOKEN": TOKEN,
        }
        head = [
            bin_directory / "ray",
            "start",
            "--head",
            "--block",
            "--port",
            find_free_port(),
            "--ray-client-server-port",
            find_free_port(),
            "--dashboard-agent-listen-port",
            find_free_port(),
            "--dashboard-port",
            dashboard,
        ]
        with run_process(head, port, directory, environment, TOKEN) as cluster:
            wait_until(lambda: cluster.process.poll() is not None or "Ray runtime started" in cluster.output, "Ray")
            deploy = [
                bin_directory / "serve",
                "deploy",
                directory / "config.yaml",
                "--address",
                f"http://127.0.0.1:{dashboard}",
            ]
            result = subprocess.run(deploy, env=environment, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr + cluster.output
            wait_until(cluster.is_ready, "the applications")
            match = f"/match/v1/car/{format_coordinates(get_points(group_by_trip(traces)[0]))}"
            assert cluster.http.get(match).json()["code"] == "Ok"
            assert cluster.http.post("/v1/destinations", json=STAYS).is_success
            wait_until(lambda: "ray_mobility_requests_total" in cluster.http.get("/metrics").text, "the metrics")
            assert httpx.get(cluster.url + match, trust_env=False).status_code == 401
            # After SIGTERM, the node would drain for half a minute.
            kill_process_tree(psutil.Process(cluster.process.pid))
