"""The base class of all endpoints, and the division of a large request into slices."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from mobility.errors import InputError
from mobility.kernels.arrays import IntArray
from mobility.serving.http.messages import ApiRequest, ApiResponse, HttpError, build_error_response
from mobility.serving.settings import RequestLimits

# A computation that yields between its slices. Its caller may run other requests there, or abandon it.
type Job[Result] = Generator[None, None, Result]

_SLICE_CPU_S = 0.1
_MAX_GROWTH_FACTOR = 4
# Bounds a slice of costly items that follows slices of cheap ones.
_MAX_SLICE_SIZE = 4096


class Endpoint(ABC):
    @abstractmethod
    def create_job(self, request: ApiRequest) -> Job[ApiResponse]:
        """The job may raise HttpError or InputError."""

    def handle_batch(self, requests: Sequence[ApiRequest]) -> list[ApiResponse]:
        """Returns the responses that `create_job` would. A subclass may share work between the requests."""
        return [run_job(catch_request_errors(self.create_job(request))) for request in requests]


def run_job[Result](job: Job[Result]) -> Result:
    while True:
        try:
            next(job)
        except StopIteration as stop:
            return stop.value


def catch_request_errors(job: Job[ApiResponse]) -> Job[ApiResponse]:
    try:
        return (yield from job)
    except (HttpError, InputError) as error:
        return build_error_response(error)


def iter_slices(count: int, first_size: int = 64) -> Iterator[slice]:
    """Covers `range(count)` with at least one slice. Each size is a multiple of `first_size` that takes `_SLICE_CPU_S`.

    The time is that of the whole process, because the consumer may resume in another thread.
    """
    start, size = 0, first_size
    while True:
        start_cpu_s = time.process_time()
        yield slice(start, min(start + size, count))
        if (start := start + size) >= count:
            return
        factor = min(_SLICE_CPU_S / max(time.process_time() - start_cpu_s, 1e-6), _MAX_GROWTH_FACTOR)
        size = max(int(min(size * factor, _MAX_SLICE_SIZE)) // first_size, 1) * first_size


def create_expansion_budget(limits: RequestLimits) -> IntArray:
    """The `expansion_budget` of `Matcher.recover` for one request."""
    return np.array([0, limits.match_expansions])
