"""Joins a Ray cluster, or starts a private one that makes no outbound connection.

Ray reads some of its settings when it is imported, so import it only inside `open_ray_session`.
"""

import logging
import os
import secrets
import site
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

from mobility.errors import InputError

NO_TELEMETRY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray reports once even when opted out. This is not a URL, so that fails before a socket is opened.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_GRAFANA_HOST": "DISABLED",
}
EMBEDDED_RAY_ENVIRONMENT = {
    # Makes the node's address 127.0.0.1, on Linux too, with no probe toward a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
}
# Set while this module's own Ray runs.
_is_embedded = Event()


@dataclass(frozen=True)
class ComputeOptions:
    """The values of --address, --workers, --gpus, --tensorboard and --mlflow."""

    address: str | None = None
    workers: int | None = None
    gpus: float | None = None
    tensorboard: str | None = None
    mlflow: str | None = None

    @property
    def cluster_address(self) -> str | None:
        """`ray job submit` sets RAY_ADDRESS for its driver, and a Python caller may have connected to Ray already."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        if not address and (ray := sys.modules.get("ray")) and ray.is_initialized() and not _is_embedded.is_set():
            return ray.get_runtime_context().gcs_address
        return None if address in ("", "local") else address

    @property
    def requires_ray(self) -> bool:
        """Otherwise a job too small to repay Ray's start-up may run in this process."""
        values = self.workers, self.gpus, self.cluster_address, self.tensorboard, self.mlflow
        return any(value is not None for value in values)


@contextmanager
def open_ray_session(compute: ComputeOptions) -> Iterator[None]:
    """Ray is connected within the block. An InputError or OSError from a worker leaves it unwrapped."""
    is_embedded = compute.cluster_address is None
    with override_environment(NO_TELEMETRY_ENVIRONMENT | (EMBEDDED_RAY_ENVIRONMENT if is_embedded else {})):
        import ray

        owns_connection = not ray.is_initialized()
        try:
            if owns_connection and is_embedded:
                with _start_embedded_ray(compute), _configure_ray_data():
                    yield
            else:
                if owns_connection:
                    _connect_to_cluster(compute)
                with _configure_ray_data():
                    yield
        except Exception as error:
            if (root_error := _find_root_error(error)) is None:
                raise
            raise root_error from None
        finally:
            if owns_connection:
                ray.shutdown()


def _connect_to_cluster(compute: ComputeOptions) -> None:
    import ray

    try:
        ray.init(compute.cluster_address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise InputError(f"No Ray cluster answers at {compute.cluster_address}: {error}") from None


@contextmanager
def _start_embedded_ray(compute: ComputeOptions) -> Iterator[None]:
    import ray

    # The head asks cloud metadata addresses where it runs unless it finds this file in HOME. So Ray's own
    # processes get a private HOME, while this one and the workers keep the user's, with its credentials.
    worker_environment = {
        "HOME": str(Path.home()),
        # The watcher is one more process for each training run, and the only node is never drained.
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    }
    with (
        TemporaryDirectory(prefix="mobility-") as home,
        override_environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}),
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with override_environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
            ray.init(
                "local",
                num_cpus=max(compute.workers, get_cpu_count()) if compute.workers else None,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                runtime_env={"env_vars": worker_environment},
                # Lineage restores the objects of a lost node, and to do so keeps every task's arguments in memory.
                _system_config={"lineage_pinning_enabled": False},
            )
        _is_embedded.set()
        try:
            yield
        finally:
            _is_embedded.clear()


def get_cpu_count() -> int:
    """The cores that this process may use, under its CPU affinity and its cgroup's quota."""
    # Imported here to keep `mobility --help` fast.
    import joblib

    return joblib.cpu_count()


@contextmanager
def _configure_ray_data() -> Iterator[None]:
    """A Python caller's own datasets keep their settings."""
    import ray.data

    context, logger = ray.data.DataContext.get_current().copy(), logging.getLogger("ray.data")
    context.execution_options.preserve_order = True
    # The default shuffle's tasks hold a core while they wait for their inputs. After the loss of a node, that leaves
    # none to compute the lost inputs again, and the job hangs.
    context.shuffle_strategy = "sort_shuffle_pull_based"
    # Ray's own wrapper loses its cause on the way to the driver.
    context.raise_original_map_exception = True
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    warnings.filterwarnings("ignore", "The maximum number of concurrent tasks", module="ray")
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with ray.data.DataContext.current(context):
            yield
    finally:
        logger.setLevel(previous_level)


def _find_root_error(error: BaseException | None) -> BaseException | None:
    """Ray wraps what a worker raises in classes of its own, whose text is a traceback."""
    while error is not None:
        if isinstance(error, InputError | OSError) and not type(error).__module__.startswith("ray"):
            return error
        error = getattr(error, "cause", None) or error.__cause__
    return None


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
