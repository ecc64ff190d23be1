"""What applies to every request: access control, metrics, and the refusal of new requests during shutdown."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mobility.serving.http.auth import AccessPolicy
from mobility.serving.http.messages import ApiResponse, HttpError, build_error_response

_HEADERS_BY_STATUS = {
    401: {"www-authenticate": 'Basic realm="Mobility"'},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
# A larger body may not fit the socket's buffer, and would remain in the process after it is sent.
_MAX_UNFLUSHED_BYTES = 1 << 20


@dataclass
class Activity:
    """The number of requests in progress, and whether new ones are refused."""

    request_count: int = 0
    is_draining: bool = False


@dataclass
class AdmissionMiddleware:
    app: ASGIApp
    access: AccessPolicy
    activity: Activity
    # Takes the endpoint, the status code, the latency in seconds, and the number of results with each status.
    record_request: Callable[[str, int, float, Mapping[str, int]], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            # The lifespan call lasts as long as the replica, so it must not count as a request.
            await self.app(scope, receive, send)
            return
        # Serve mounts each application at its route prefix, but the routes are absolute.
        scope["root_path"] = ""
        start_s, app, unrouted_endpoint, is_admitted = time.perf_counter(), self.app, "unknown", True
        try:
            self._check_request(scope)
        except HttpError as error:
            app, unrouted_endpoint, is_admitted = build_response(scope, build_error_response(error)), "access", False

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                endpoint = scope["route"].name if "route" in scope else unrouted_endpoint
                counts = scope.get("mobility.status_counts", {})
                self.record_request(endpoint, message["status"], time.perf_counter() - start_s, counts)
            elif len(message.get("body", b"")) > _MAX_UNFLUSHED_BYTES:
                # The server flushes its buffer before it accepts the next message.
                await send({**message, "more_body": True})
                message = {**message, "body": b""}
            await send(message)

        self.activity.request_count += is_admitted
        try:
            await app(scope, receive, record_and_send)
        finally:
            self.activity.request_count -= is_admitted

    def _check_request(self, scope: Scope) -> None:
        if scope["path"] != "/healthz":
            headers = dict(scope["headers"])
            self.access.check_host_and_origin(headers)
            self.access.check_token(headers)
        if self.activity.is_draining:
            raise HttpError("NotReady", "The server is stopping, and accepts no new request.", 503)


def build_response(scope: Scope, result: ApiResponse, headers: dict[str, str] | None = None) -> Response:
    scope["mobility.status_counts"] = result.status_counts
    headers = _HEADERS_BY_STATUS.get(result.status_code, {}) | (headers or {})
    return Response(result.body, result.status_code, headers, result.media_type)
