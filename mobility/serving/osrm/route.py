"""`/route/v1`: the most likely route through a list of points."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import numpy as np

from mobility.errors import InputError
from mobility.kernels.arrays import compute_offsets
from mobility.network.legs import Leg
from mobility.routes.alternatives import find_alternatives
from mobility.routes.model import RouteModel
from mobility.routes.travel_time.live_traffic import LiveTraffic
from mobility.routes.waypoints import LegFailure, find_legs
from mobility.serving.endpoints.base import Job
from mobility.serving.http.messages import ApiRequest, ApiResponse, HttpError, build_error_response
from mobility.serving.osrm.endpoint import OsrmEndpoint, build_response
from mobility.serving.osrm.requests import OsrmRequest, concatenate_points
from mobility.serving.osrm.responses import RoutePlan, serialize_routes
from mobility.serving.osrm.roads import RoadIndex
from mobility.serving.settings import RequestLimits
from mobility.tables.json_rows import Row


class OsrmRouteEndpoint(OsrmEndpoint):
    def __init__(self, traffic: LiveTraffic, roads: RoadIndex, limits: RequestLimits) -> None:
        super().__init__(traffic.model, roads, limits)
        self.traffic = traffic

    def compute_result(self, request: OsrmRequest) -> Job[Row]:
        yield from ()
        (result,) = self._find_routes(self._get_model(request, time.time()), [request])
        if isinstance(result, HttpError):
            raise result
        return result

    def handle_batch(self, requests: Sequence[ApiRequest]) -> list[ApiResponse]:
        """Requests under the same traffic conditions share one search call."""
        responses: dict[int, ApiResponse] = {}
        groups: dict[RouteModel, dict[int, OsrmRequest]] = defaultdict(dict)
        now_s = time.time()
        for index, api_request in enumerate(requests):
            try:
                request = self.parse(api_request)
                groups[self._get_model(request, now_s)][index] = request
            except (HttpError, InputError) as error:
                responses[index] = build_error_response(error)
        for model, group in groups.items():
            for (index, request), result in zip(
                group.items(), self._find_routes(model, [*group.values()]), strict=True
            ):
                responses[index] = (
                    build_error_response(result) if isinstance(result, HttpError) else build_response(request, result)
                )
        return [responses[index] for index in range(len(requests))]

    def _get_model(self, request: OsrmRequest, now_s: float) -> RouteModel:
        return self.traffic.get_model(request.depart_at.time_s, now_s, request.depart_at.zone).close_edges(
            request.closed_edges
        )

    def _find_routes(self, model: RouteModel, requests: list[OsrmRequest]) -> list[Row | HttpError]:
        outcomes = find_legs(
            model,
            concatenate_points(requests),
            compute_offsets(np.array([len(request.points) for request in requests])),
            np.array([request.model_time_s for request in requests]),
            np.array([request.continue_straight for request in requests]),
            np.array([request.prefer == "shortest" for request in requests]),
        )
        plans_by_request = [
            [] if isinstance(outcome, LegFailure) else _build_plans(model, request, outcome)
            for request, outcome in zip(requests, outcomes, strict=True)
        ]
        all_plans = [plan for plans in plans_by_request for plan in plans]
        serialized = iter(serialize_routes(model, self.roads, all_plans))
        results: list[Row | HttpError] = []
        for request, outcome, plans in zip(requests, outcomes, plans_by_request, strict=True):
            if isinstance(outcome, LegFailure):
                results.append(_to_http_error(outcome))
            else:
                routes, (waypoints, *_) = zip(*islice(serialized, len(plans)), strict=True)
                results.append({"routes": routes, "waypoints": [waypoints[i] for i in request.waypoints] or waypoints})
        return results


def _build_plans(model: RouteModel, request: OsrmRequest, legs: list[Leg]) -> list[RoutePlan]:
    """The route and its alternatives. As in OSRM, a route with via points has none."""
    routes = [legs]
    if request.alternatives and len(legs) == 1:
        alternatives = find_alternatives(model, legs[0].edges, request.model_time_s, request.alternatives)
        routes += [[legs[0]._replace(edges=edges)] for edges, _ in alternatives]
    return [RoutePlan(request, route, range(len(request.points)), request.model_time_s) for route in routes]


def _to_http_error(failure: LegFailure) -> HttpError:
    if failure.unmatched_point is None:
        return HttpError("NoRoute", "No route connects the points.")
    return HttpError("NoSegment", f"Could not find a matching segment for coordinate {failure.unmatched_point}.")
