"""A Ray cluster of several nodes on this machine, and a client for its Jobs API."""

import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import httpx
import psutil

from mobility.runtime.session import EMBEDDED_RAY_ENVIRONMENT, NO_TELEMETRY_ENVIRONMENT
from mobility.serving.server import iter_free_ports

RAY_EXECUTABLE = Path(sys.executable).with_name("ray")
UNSHARE_MOUNTS_COMMAND = ["unshare", "--mount", "--map-root-user"]
_OBJECT_STORE_BYTES = 400 << 20
# So that a lost node is noticed in seconds.
_SYSTEM_CONFIG = '{"health_check_period_ms": 1000}'
# `ray start` adds no node to a cluster that is bound to loopback, so this does what `ray.cluster_utils` does.
_WORKER_SCRIPT = f"""
import os, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict.fromkeys(["node_manager_port", "min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
options = RayParams(gcs_address=sys.argv[1], num_cpus=1, object_store_memory={_OBJECT_STORE_BYTES}, **ports)
# The GPU is logical: Ray schedules by it, and no card exists.
options.update(num_gpus=1)
# Each node deletes the job's working directory before it unpacks its own copy, so they must not share one.
options.update(include_log_monitor=False, runtime_env_dir_name=f"resources-{{os.getpid()}}")
node = Node(options, head=False)
signal.pause()
"""
_COMMANDS_SCRIPT = """
from mobility.cli.main import app
from mobility.runtime.session import ComputeOptions, open_ray_session
with open_ray_session(ComputeOptions()):
    for arguments in {!r}:
        assert not app(arguments, standalone_mode=False)
"""


def wait_until(condition, timeout_s=600):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def kill_process_tree(process):
    """Sends SIGKILL to `process` and its descendants."""
    processes = [process]
    with suppress(psutil.NoSuchProcess):
        processes += process.children(recursive=True)
    for tree_process in processes:
        with suppress(psutil.NoSuchProcess):
            tree_process.kill()


class Cluster:
    """A head that runs no tasks, and one-core workers that see `head_only_directory` as empty."""

    def __init__(self, directory, head_only_directory):
        self.directory, self.head_only_directory = directory, head_only_directory
        self.nodes = []
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        token = secrets.token_hex(16)
        self.port, dashboard_port, client_port, agent_port = islice(iter_free_ports(), 4)
        self.url = f"http://127.0.0.1:{dashboard_port}"
        self.http = httpx.Client(base_url=self.url, headers={"authorization": f"Bearer {token}"}, trust_env=False)
        self.http.timeout = 60
        self.environment = (
            os.environ
            | NO_TELEMETRY_ENVIRONMENT
            | EMBEDDED_RAY_ENVIRONMENT
            | {"HOME": str(directory), "RAY_AUTH_TOKEN": token}
        )
        self.environment |= {"PATH": f"{RAY_EXECUTABLE.parent}:{os.environ['PATH']}", "RAY_worker_niceness": "0"}
        ports = {"port": self.port, "dashboard-port": dashboard_port, "ray-client-server-port": client_port}
        ports |= {"dashboard-agent-listen-port": agent_port, "min-worker-port": 0, "max-worker-port": 0}
        self._head_options = {**ports, "num-cpus": 0, "object-store-memory": _OBJECT_STORE_BYTES, "temp-dir": directory}

    def start(self):
        options = (f"--{key}={value}" for key, value in self._head_options.items())
        self._start_node(RAY_EXECUTABLE, "start", "--head", "--block", "--system-config", _SYSTEM_CONFIG, *options)
        wait_until(self._have_all_nodes_joined)
        self.add_workers(2)

    def add_workers(self, count):
        mount_wrapper = [
            *UNSHARE_MOUNTS_COMMAND,
            "sh",
            "-c",
            'mount -t tmpfs none "$0" && exec "$@"',
            self.head_only_directory,
        ]
        for _ in range(count):
            self._start_node(*mount_wrapper, sys.executable, "-c", _WORKER_SCRIPT, f"127.0.0.1:{self.port}")
            # Nodes that start concurrently would choose the same socket.
            wait_until(self._have_all_nodes_joined)

    def _have_all_nodes_joined(self):
        time.sleep(0.5)
        assert all(node.poll() is None for node in self.nodes), (self.directory / "nodes.log").read_text()
        with suppress(httpx.HTTPError):
            nodes = self.http.get("/api/v0/nodes").raise_for_status().json()["data"]["result"]["result"]
            return sum(node["state"] == "ALIVE" for node in nodes) == len(self.nodes)
        return False

    def find_processes(self, text):
        """Yields (node, process) for each process whose command line contains `text`."""
        for node in self.nodes:
            for process in node.children(recursive=True):
                with suppress(psutil.Error):
                    if text in " ".join(process.cmdline()):
                        yield node, process

    def kill_node(self, node):
        self.nodes.remove(node)
        kill_process_tree(node)
        node.wait()

    def stop(self):
        for node in self.nodes[::-1]:
            self.kill_node(node)

    def submit(self, *arguments):
        """Runs the installed command, with no working directory."""
        return self._submit_entrypoint("mobility", *arguments)

    def run_script(self, script):
        """Returns the log of a job that runs Python code."""
        return self._submit_entrypoint("python", "-c", script).wait_for_exit("SUCCEEDED")

    def run_commands(self, *commands):
        """Runs several commands in one job, which starts their workers once."""
        return self.run_script(_COMMANDS_SCRIPT.format([list(map(str, command)) for command in commands]))

    def submit_from_checkout(self, module, *arguments):
        submission_id = secrets.token_hex(4)
        options = "--address", self.url, "--submission-id", submission_id, "--no-wait", "--working-dir", "."
        command = [RAY_EXECUTABLE, "job", "submit", *options, "--", "python", "-m", module, *map(str, arguments)]
        checkout = Path(__file__).parents[2]
        result = subprocess.run(command, cwd=checkout, env=self.environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return Job(self, submission_id)

    def _submit_entrypoint(self, *command):
        response = self.http.post("/api/jobs/", json={"entrypoint": shlex.join(map(str, command))})
        return Job(self, response.raise_for_status().json()["submission_id"])

    def _start_node(self, *command):
        with (self.directory / "nodes.log").open("a") as log:
            self.nodes.append(psutil.Popen(command, env=self.environment, stdout=log, stderr=log, cwd=self.directory))


@dataclass
class Job:
    cluster: Cluster
    submission_id: str

    @property
    def status(self):
        return self.cluster.http.get(f"/api/jobs/{self.submission_id}").json()["status"]

    @property
    def log(self):
        return self.cluster.http.get(f"/api/jobs/{self.submission_id}/logs").json()["logs"]

    def wait_for(self, condition):
        """Waits until `condition` returns a true value, and fails if the job ends first."""

        def check_condition():
            assert self.status in ("PENDING", "RUNNING"), self.log
            return condition()

        return wait_until(check_condition)

    def wait_for_exit(self, expected_status):
        """Asserts that the job ends with `expected_status`, and returns its log."""
        wait_until(lambda: time.sleep(0.3) or self.status not in ("PENDING", "RUNNING"), 600)
        assert self.status == expected_status, self.log
        return self.log

    def kill_driver(self):
        driver = self.cluster.http.get(f"/api/jobs/{self.submission_id}").json()["driver_info"]
        os.kill(int(driver["pid"]), signal.SIGKILL)

    def cancel(self):
        self.cluster.http.post(f"/api/jobs/{self.submission_id}/stop").raise_for_status()
