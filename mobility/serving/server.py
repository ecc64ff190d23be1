"""`mobility serve`: starts Ray and the applications, and logs model changes until SIGINT or SIGTERM.

Functions import Ray Serve themselves, because it reads `FAST_PATH_ENVIRONMENT` once, on import.
"""

import logging
import random
import signal
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mobility.errors import InputError
from mobility.runtime.session import ComputeOptions, get_cpu_count, open_ray_session, override_environment
from mobility.serving.endpoints.service import load_model
from mobility.serving.http.auth import AccessPolicy, is_loopback
from mobility.serving.settings import ServingSettings

# Ray reads these when it starts. The configs in serve/ set the same on a cluster.
FAST_PATH_ENVIRONMENT = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # Lets this process, which has no event loop, call the registry.
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "1",
    # Over gRPC, a reference to a model in the object store would never be released.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0",
    # HAProxy's access log, which its metrics are made from too, would hold the coordinates in OSRM's URLs.
    "RAY_SERVE_HAPROXY_LOG_TARGET": "/dev/null",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    # Every request is idempotent, so it is retried on another replica if its replica dies.
    "RAY_SERVE_HAPROXY_RETRY_ON": "conn-failure empty-response",
    # Without an access log there are few records, so they need no buffering.
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    # An overloaded replica must not be replaced by the slow fallback proxy. A dead replica is removed
    # when it refuses connections.
    "RAY_SERVE_HAPROXY_HEALTH_CHECK_FALL": "200",
    # Serve kills a proxy that misses three of these checks, and on a busy machine its imports can take 15 s.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30",
    # Fits the URL of the longest trace.
    "RAY_SERVE_HAPROXY_TUNE_BUFSIZE": "65536",
    "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": "60",
    "RAY_worker_niceness": "0",
}
_HAPROXY_FILES = ("CONFIG_FILE_LOC", "SOCKET_PATH", "SERVER_STATE_FILE", "EXPORTER_SOCKET_PATH", "METRICS_SOCKET_PATH")
# Above the ports of Ray's workers, and below those of Serve's replicas.
_UNRESERVED_PORTS = range(20_000, 30_000)
# For HAProxy to deliver the last responses.
_RELAY_TIME_S = 1.0
_logger = logging.getLogger(__name__)


def run_server(settings: ServingSettings, host: str, port: int, token: str | None, compute: ComputeOptions) -> None:
    """Returns after SIGINT or SIGTERM. Raises InputError if the server cannot start."""
    if not settings.models:
        raise InputError("Give --routes, --destinations or both: the model directories that training wrote.")
    embedded = compute.cluster_address is None
    # A cluster's Serve may be listening on any address already.
    access = AccessPolicy.from_settings(settings, token, private=embedded and is_loopback(host))
    if embedded:
        host = _resolve_bind_address(host, port)
    # Not resolved, so that retargeting a symbolic link loads the new model.
    paths: dict[str, str] = {
        kind: path if "://" in path else str(Path(path).expanduser().absolute())
        for kind, path in settings.models.items()
    }
    settings = settings.replace_values(paths)
    if embedded:
        # Reports an invalid model before Ray's slow start.
        for kind, path in settings.models.items():
            load_model(kind, path)
    # A shell starts a background job with SIGINT ignored.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        start_serve(host, port, compute) as url,
        deploy_applications(settings, access, keep=embedded),
    ):
        _logger.info(f"Serving at {url} with API docs at /docs. Ctrl-C stops it.")
        _log_model_changes(settings)


@contextmanager
def start_serve(host: str, port: int, compute: ComputeOptions) -> Iterator[str]:
    """Yields the URL of a running Ray Serve. An embedded one uses HAProxy, with private files and ports."""
    with (
        # HAProxy's socket paths may have 97 characters, of which Ray takes 57, so TMPDIR could be too long.
        TemporaryDirectory(prefix="mobility-", dir="/tmp") as directory,
        override_environment(
            FAST_PATH_ENVIRONMENT | build_isolation_environment(directory) if compute.cluster_address is None else {}
        ),
        open_ray_session(compute),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        from ray import serve
        from ray.serve.context import _get_global_client

        # Ray's handler would exit before the requests in flight are answered.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        serve.start(http_options={"host": host, "port": port}, logging_config={"enable_access_log": False})
        # A Serve that was already running keeps its address, and no public API returns it.
        client = _get_global_client()
        assert client is not None
        address = client.http_config
        yield f"http://{f'[{address.host}]' if ':' in str(address.host) else address.host}:{address.port}/"


def build_isolation_environment(directory: str) -> dict[str, str]:
    """Ray's default ports and paths are fixed, so two servers on one machine would conflict."""
    names = ("HAPROXY_METRICS_PORT", "FALLBACK_PROXY_HTTP_PORT")
    return {
        **{f"RAY_SERVE_{name}": str(port) for name, port in zip(names, iter_free_ports(), strict=False)},
        **{f"RAY_SERVE_HAPROXY_{name}": f"{directory}/{number}" for number, name in enumerate(_HAPROXY_FILES)},
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": directory,
        # Ray's default of four threads causes contention on a few cores.
        "RAY_SERVE_HAPROXY_NBTHREAD": str(min(max(get_cpu_count() // 2, 1), 4)),
        # No load balancer in front of an embedded HAProxy needs time to deregister a replica.
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
    }


def iter_free_ports() -> Iterator[int]:
    """Avoids ephemeral ports, which one of Ray's sockets might bind before the caller does."""
    for port in random.SystemRandom().sample(_UNRESERVED_PORTS, len(_UNRESERVED_PORTS)):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def _resolve_bind_address(host: str, port: int) -> str:
    """Raises InputError if `port` is in use, because HAProxy would share it and receive only some requests."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return probe.getsockname()[0]
    except (OSError, UnicodeError, TypeError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


@contextmanager
def deploy_applications(settings: ServingSettings, access: AccessPolicy, *, keep: bool = False) -> Iterator[None]:
    """On exit, waits for the accepted requests, and then deletes the applications unless `keep` is set.

    A server that is about to stop with its Ray keeps them, because HAProxy answers 404 once they are deleted.
    """
    from ray import serve
    from ray.exceptions import RayError
    from ray.serve.exceptions import RayServeException

    from mobility.serving.replicas.deployments import (
        ROUTE_PREFIXES,
        build_application,
        get_application_name,
        get_registry_handle,
    )

    _logger.info("Starting the replicas. The first start compiles the kernels, which takes a few minutes.")
    targets = [
        serve.RunTarget(
            build_application(role, settings, access),
            get_application_name(role),
            ROUTE_PREFIXES[role] if index else "/",
        )
        for index, role in enumerate(settings.roles)
    ]
    try:
        try:
            serve.run_many(targets)
        except (RuntimeError, RayServeException) as error:
            raise InputError(f"The server did not start. {str(error).strip().splitlines()[-1]}") from None
        try:
            yield
        finally:
            _logger.info("Finishing the accepted requests. A second Ctrl-C abandons them.")
            with suppress(RayError, RayServeException):
                if not get_registry_handle(settings).drain_replicas.remote().result():
                    _logger.warning(f"Abandoning the requests that outlasted {settings.shutdown_timeout_s:g} s.")
            time.sleep(_RELAY_TIME_S)
    finally:
        # All applications stop concurrently, and the caller must outlive the slowest.
        for blocking in () if keep else (False, True):
            for target in reversed(targets):
                serve.delete(target.name, _blocking=blocking)


def _log_model_changes(settings: ServingSettings) -> None:
    from ray.exceptions import RayError
    from ray.serve.exceptions import RayServeException

    from mobility.serving.replicas.deployments import get_registry_handle

    registry, revision, last_messages = get_registry_handle(settings), None, dict[str, str]()
    while True:
        try:
            state = registry.poll_state.remote(None, revision).result()
        except RayError, RayServeException:
            time.sleep(1)
            continue
        if state is None:
            continue
        revision = state.revision
        for kind, model in state.models.items():
            message = f"The {kind} model {model.version} is live."
            if kind in state.load_errors:
                message = f"Refused a new {kind} model. {state.load_errors[kind]} {message}"
            if message != last_messages.get(kind):
                last_messages[kind] = message
                _logger.info(message)
