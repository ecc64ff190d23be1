"""Prometheus metrics, exported by Ray. Label values come from fixed sets, never from a request."""

import urllib.request
from collections.abc import Mapping

import ray
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.serve.metrics import Counter, Histogram

from mobility.serving.http.messages import HttpError

_LATENCY_BUCKETS_S = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30]
_SCRAPE_TIMEOUT_S = 20


class ReplicaMetrics:
    def __init__(self) -> None:
        self._requests = Counter("mobility_requests", "Requests by HTTP status.", ("endpoint", "status"))
        self._results = Counter("mobility_results", "Results by status.", ("endpoint", "status"))
        self._latency = Histogram("mobility_latency_seconds", "Time in a replica.", _LATENCY_BUCKETS_S, ("endpoint",))
        self.batch_size = Histogram("mobility_batch_size", "Requests in a batch.", [2**n for n in range(10)])

    def record_request(self, endpoint: str, status_code: int, latency_s: float, counts: Mapping[str, int]) -> None:
        """`counts` is the number of results with each status."""
        self._latency.observe(latency_s, {"endpoint": endpoint})
        self._requests.inc(1, {"endpoint": endpoint, "status": str(status_code)})
        for status, count in counts.items():
            if count:
                self._results.inc(count, {"endpoint": endpoint, "status": status})


def scrape_node_metrics() -> bytes:
    """Relays the metrics agent of this node, whose port needs Ray's token. No public API loads that token."""
    node_id = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
    request = urllib.request.Request(
        f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics",
        headers=get_auth_headers_if_auth_enabled({}),
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=_SCRAPE_TIMEOUT_S) as response:
            return response.read()
    except OSError as error:
        raise HttpError("NotReady", f"Ray's metrics agent did not respond: {error}", 503) from None
