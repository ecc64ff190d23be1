"""Assigns requests to threads by their size, so that a costly request delays no ordinary one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from mobility.serving.endpoints.base import Job, create_expansion_budget
from mobility.serving.endpoints.service import ModelService
from mobility.serving.http.messages import ApiRequest, ApiResponse


class _SizeLimits(NamedTuple):
    """The largest request, in bytes, that runs in a batch, and the largest that runs in the medium executor."""

    batched: int
    medium: int


_DEFAULT_SIZE_LIMITS = _SizeLimits(0, 64 << 10)
_SIZE_LIMITS = {
    **dict.fromkeys(("routes", "recover", "score", "destinations"), _SizeLimits(4 << 10, 64 << 10)),
    # A point of an OSRM request has few bytes for its cost, and these services cannot run in slices.
    "route": _SizeLimits(256, 1 << 10),
    "match": _SizeLimits(512, 8 << 10),
    "nearest": _SizeLimits(256, 64 << 10),
}


class Scheduler:
    """The kernels release the GIL. Thread counts are low because every thread allocates its own search workspace."""

    def __init__(self) -> None:
        self._batch_executor = ThreadPoolExecutor(1, "batch")
        self._medium_executor, self._large_executor = ThreadPoolExecutor(2, "medium"), ThreadPoolExecutor(1, "large")

    async def run_batch(self, service: ModelService, requests: list[ApiRequest]) -> list[ApiResponse]:
        return await asyncio.wrap_future(self._batch_executor.submit(service.handle_batch, requests))

    async def run_request(self, service: ModelService, request: ApiRequest) -> ApiResponse:
        """Each slice joins the end of its executor's queue, so the requests that share an executor take turns.

        The work stops if the caller is cancelled, as it is when the client disconnects.
        """
        budget = create_expansion_budget(service.limits)
        job = service.create_job(request._replace(expansion_budget=budget))
        executor = self._large_executor if _is_large(request) else self._medium_executor
        try:
            while (response := await asyncio.wrap_future(executor.submit(_run_slice, job))) is None:
                pass
        finally:
            # Interrupts the matcher, which cannot divide a trip into slices.
            budget[1] = -1
        return response


def can_batch(request: ApiRequest) -> bool:
    """Whether the request is cheap enough to run in a batch, whose other requests wait for it."""
    is_small = 0 < _get_size_bytes(request) <= _SIZE_LIMITS.get(request.endpoint, _DEFAULT_SIZE_LIMITS).batched
    return is_small and "shortest" not in request.query_string and b'"shortest"' not in request.body


def _is_large(request: ApiRequest) -> bool:
    return _get_size_bytes(request) > _SIZE_LIMITS.get(request.endpoint, _DEFAULT_SIZE_LIMITS).medium


def _get_size_bytes(request: ApiRequest) -> int:
    return len(request.body) + len(request.coordinates)


def _run_slice(job: Job[ApiResponse]) -> ApiResponse | None:
    """Returns None if the job has further slices."""
    try:
        return next(job)
    except StopIteration as stop:
        return stop.value
