"""Admission control: bounds the number of requests and the bytes that a replica holds."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from mobility.serving.http.messages import HttpError, QueueFullError
from mobility.serving.settings import RequestLimits

# The byte budget, in bodies of the maximum size.
_MAX_QUEUED_BODIES = 8
# A body up to this size is admitted even when large uploads have exhausted the byte budget.
_SMALL_BODY_BYTES = 16 << 10


class RequestQueue:
    """Bytes count as they arrive, and a request counts once its body is complete, so slow uploads block nobody."""

    def __init__(self, max_requests: int, limits: RequestLimits) -> None:
        self._limits = limits
        self._free_slots = max_requests
        self._free_bytes = _MAX_QUEUED_BODIES * limits.body_bytes

    @asynccontextmanager
    async def admit_request(self, request: Request) -> AsyncIterator[bytes]:
        """Yields the body, and holds a slot until exit. Raises HttpError as soon as a limit is exceeded."""
        body = bytearray()
        try:
            if request.method != "GET":
                await self._read_body(request, body)
            self._check_free_slot()
            self._free_slots -= 1
            try:
                yield bytes(body)
            finally:
                self._free_slots += 1
        finally:
            self._free_bytes += len(body)

    async def _read_body(self, request: Request, body: bytearray) -> None:
        self._check_body_size(int(request.headers.get("content-length", 0)))
        timeout_s = self._limits.body_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                async for chunk in request.stream():
                    body += chunk
                    self._free_bytes -= len(chunk)
                    self._check_body_size(len(body))
                    self._check_free_slot()
                    if self._free_bytes < 0 and len(body) > _SMALL_BODY_BYTES:
                        raise QueueFullError
        except TimeoutError:
            raise HttpError("RequestTimeout", f"The body did not arrive within {timeout_s:g} s.", 408) from None
        except ClientDisconnect:
            raise HttpError("InvalidBody", "The connection closed before the end of the body.") from None

    def _check_free_slot(self) -> None:
        if not self._free_slots:
            raise QueueFullError

    def _check_body_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise HttpError("TooBig", f"The body exceeds the limit of {self._limits.body_bytes} bytes.", 413)
