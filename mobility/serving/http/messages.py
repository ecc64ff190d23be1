"""Picklable requests and responses, which can be batched and forwarded between replicas."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl

from mobility.errors import CoordinateError, InputError
from mobility.kernels.arrays import IntArray
from mobility.serving.traffic_state import TrafficUpdate
from mobility.tables.json_rows import to_json

JSON_MEDIA_TYPE = "application/json"
ARROW_MEDIA_TYPE = "application/vnd.apache.arrow.stream"
BINARY_MEDIA_TYPE = "application/octet-stream"
# The media types of the files that a request may upload.
FILE_SUFFIXES = {"text/csv": ".csv", "application/gpx+xml": ".gpx"}
_MAX_MESSAGE_LENGTH = 1000
_FLAG_HINT = "In a request, flags are options: --time-format is `time_format`, --month-first is `day_first=false`."


class ApiRequest(NamedTuple):
    endpoint: str
    body: bytes = b""
    query_string: str = ""
    content_type: str = JSON_MEDIA_TYPE
    accept: str = JSON_MEDIA_TYPE
    # The path parameters of an OSRM URL.
    profile: str = ""
    coordinates: str = ""
    method: str = "GET"
    # Set by the scheduler, which lowers its limit to interrupt `Matcher.recover`.
    expansion_budget: IntArray | None = None

    @property
    def query_values(self) -> dict[str, str]:
        return dict(parse_qsl(self.query_string, keep_blank_values=True))


class ApiResponse(NamedTuple):
    status_code: int
    body: bytes
    media_type: str = JSON_MEDIA_TYPE
    # The number of results with each status, for the metrics.
    status_counts: Mapping[str, int] = {}
    model_version: str = ""
    # A change that the registry must apply before the response is sent.
    traffic_update: TrafficUpdate | None = None


class HttpError(Exception):
    """An error response. Its body has OSRM's format on every endpoint: a `code` and a `message`."""

    def __init__(self, code: str, message: str, status_code: int = 400) -> None:
        super().__init__(code, message, status_code)


class QueueFullError(HttpError):
    def __init__(self) -> None:
        super().__init__("TooManyRequests", "The request queue is full. Retry after the Retry-After delay.", 429)


def build_error_response(error: HttpError | InputError) -> ApiResponse:
    if isinstance(error, InputError):
        message = f"{error} {_FLAG_HINT}" if re.search(r" --[a-z]", str(error)) else str(error)
        error = HttpError("InvalidCoordinates" if isinstance(error, CoordinateError) else "InvalidValue", message)
    code, message, status_code = error.args
    # The message may quote a request that contains unpaired surrogates.
    message = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    return ApiResponse(status_code, to_json({"code": code, "message": message}), status_counts={code: 1})
