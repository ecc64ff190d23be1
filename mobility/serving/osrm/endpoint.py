"""The base class of OSRM's services."""

from abc import abstractmethod

from mobility.routes.model import RouteModel
from mobility.serving.endpoints.base import Endpoint, Job
from mobility.serving.http.messages import ApiRequest, ApiResponse
from mobility.serving.osrm.requests import OsrmRequest, parse_request
from mobility.serving.osrm.roads import RoadIndex
from mobility.serving.settings import RequestLimits
from mobility.tables.json_rows import Row, to_json

_WAYPOINT_FIELDS = ("waypoints", "tracepoints", "sources", "destinations")


class OsrmEndpoint(Endpoint):
    def __init__(self, model: RouteModel, roads: RoadIndex, limits: RequestLimits) -> None:
        self.model, self.roads, self.limits = model, roads, limits

    @abstractmethod
    def compute_result(self, request: OsrmRequest) -> Job[Row]:
        """The response's fields other than `code`. The job may raise HttpError or InputError."""

    def parse(self, api_request: ApiRequest) -> OsrmRequest:
        """Raises HttpError or InputError."""
        return parse_request(api_request, self.limits, self.model)

    def create_job(self, request: ApiRequest) -> Job[ApiResponse]:
        parsed = self.parse(request)
        return build_response(parsed, (yield from self.compute_result(parsed)))


def build_response(request: OsrmRequest, result: Row) -> ApiResponse:
    if request.skip_waypoints:
        result = {name: value for name, value in result.items() if name not in _WAYPOINT_FIELDS}
    return ApiResponse(200, to_json({"code": "Ok", **result}), status_counts={"Ok": 1})
