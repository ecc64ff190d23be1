"""Runs an installed wheel in a subprocess, without the environment variables that disable Ray's telemetry."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from mobility.runtime.session import EMBEDDED_RAY_ENVIRONMENT, NO_TELEMETRY_ENVIRONMENT
from tests.deploy.installs import copy_kernel_cache, install_from_wheel

pytestmark = pytest.mark.ray

READ_CREDENTIALS_SCRIPT = """
from pathlib import Path
from mobility.runtime.session import ComputeOptions, open_ray_session

def read_credentials():
    import mobility
    return f'{(Path.home() / "credentials").read_text()} {mobility.__file__}'

with open_ray_session(ComputeOptions()):
    import ray
    print(read_credentials(), ray.get(ray.remote(read_credentials).remote()), sep="\\n")
"""


@pytest.fixture
def wheel_environment(tmp_path_factory):
    return install_from_wheel(tmp_path_factory.getbasetemp())


@pytest.fixture
def default_variables(tmp_path):
    (tmp_path / "home").mkdir()
    removed_names = {
        *EMBEDDED_RAY_ENVIRONMENT,
        *NO_TELEMETRY_ENVIRONMENT,
        "RAY_ADDRESS",
        "RAY_AUTH_TOKEN",
        "AWS_EC2_METADATA_DISABLED",
        "PYTHONPATH",
    }
    variables = {name: value for name, value in os.environ.items() if name not in removed_names}
    return {**variables, "HOME": str(tmp_path / "home")}


def test_the_driver_and_the_workers_keep_the_users_home_and_install(tmp_path, wheel_environment, default_variables):
    (tmp_path / "home/credentials").write_text("secret")
    command = [wheel_environment.get_executable("python"), "-c", READ_CREDENTIALS_SCRIPT]
    output = subprocess.check_output(command, cwd=tmp_path, env=default_variables, text=True)
    assert output.splitlines() == [f"secret {wheel_environment.package_directory / '__init__.py'}"] * 2
    assert not (tmp_path / "home/ray_bootstrap_config.yaml").exists()


def test_the_demo_runs_and_uses_only_loopback_addresses(tmp_path, wheel_environment, default_variables):
    strace = shutil.which("strace") or pytest.skip("strace is not installed")
    trace_command = [
        strace,
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,bind",
        "-e",
        "signal=none",
        "-o",
        tmp_path / "trace",
    ]
    copy_kernel_cache(wheel_environment)
    command = [*trace_command, wheel_environment.get_executable("mobility"), "demo"]
    result = subprocess.run(command, cwd=tmp_path, env=default_variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "simulated trips" in result.stdout
    reports = re.findall(r"Report: (.*)", result.stdout)
    assert [Path(report).is_file() for report in reports] == [True, True]
    methods = json.loads((tmp_path / "mobility-demo/evaluation/metrics.json").read_text())["methods"]
    assert methods["model"]["f1"] > max(methods[name]["f1"] for name in ("shortest_path", "turn_frequencies"))
    methods = json.loads((tmp_path / "mobility-demo/destinations/report/metrics.json").read_text())["methods"]
    model, successors, popularity = (methods[name]["hit_rate_at_4"] for name in ("model", "successors", "popularity"))
    assert model > successors > popularity

    peers = re.findall(r'port=htons\((\d+)\).*?"([\d.:a-f]+)"', (tmp_path / "trace").read_text())
    assert len(peers) > 10
    addresses = {ipaddress.ip_address(host.removeprefix("::ffff:")) for _, host in peers}
    assert {address for address in addresses if not address.is_loopback} == set()
    assert [peer for peer in peers if peer[0] == "53"] == [], "a DNS query was sent"
