"""Runs real servers as child processes."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from mobility.serving.server import iter_free_ports

TOKEN = "a-token-for-the-tests"
ALLOWED_ORIGIN = "http://localhost:18999"
TIMEOUT_S = 300


def wait_until(condition, description):
    """Returns the first truthy value of `condition`."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {description}."
        time.sleep(0.2)
    return value


def find_free_port():
    return next(iter_free_ports())


def create_client(port, token=None):
    """Without `verify`, which would load the certificate store for each client."""
    headers = {"authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=TIMEOUT_S, verify=False, trust_env=False
    )


def build_clean_environment(directory):
    """Removes the variables of Ray and the token, so that the server must set its own safe defaults."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "MOBILITY_TOKEN"))}
    return inherited | {"RAY_TMPDIR": str(directory), "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


@dataclass
class ServerProcess:
    process: subprocess.Popen
    port: int
    # Holds Ray's logs, and the server's own output as output.txt.
    directory: Path
    http: httpx.Client

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def output(self):
        return (self.directory / "output.txt").read_text()

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def find_replicas(self, deployment):
        replicas = []
        for child in self.list_descendants():
            with suppress(psutil.Error):
                if "ServeReplica" in (title := " ".join(child.cmdline())) and f":{deployment}" in title:
                    replicas.append(child)
        return replicas

    def is_ready(self):
        assert self.process.poll() is None, self.output
        with suppress(httpx.TransportError):
            return self.http.get("/healthz", headers={"authorization": ""}).status_code == 200
        return False

    def get_models(self):
        return self.http.get("/v1/models").raise_for_status().json()


@contextmanager
def run_process(command, port, directory, environment, token):
    """On exit, terminates the process and then kills its remaining descendants."""
    with (directory / "output.txt").open("w") as output, create_client(port, token) as http:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=subprocess.STDOUT)
        server = ServerProcess(process, port, directory, http)
        try:
            yield server
        finally:
            descendants = server.list_descendants() if process.poll() is None else []
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            for child in (*descendants, process):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            print(server.output)


@contextmanager
def run_serve_command(arguments, settings=None, token=None, prefix=()):
    # Ray's socket paths must be short.
    with TemporaryDirectory(prefix="serve-", ignore_cleanup_errors=True) as name:
        directory, port = Path(name), find_free_port()
        (directory / "settings.yaml").write_text(json.dumps(settings or {}))
        command = [*prefix, sys.executable, "-m", "mobility", "serve", *arguments, "--port", port]
        environment = build_clean_environment(directory) | ({"MOBILITY_TOKEN": token} if token else {})
        with run_process(
            [*command, "--config", directory / "settings.yaml"], port, directory, environment, token
        ) as server:
            wait_until(server.is_ready, "the server")
            yield server
