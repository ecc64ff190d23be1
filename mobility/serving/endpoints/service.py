"""Builds the endpoints of a role from a model, and dispatches batches of requests to them."""

import logging
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import orjson

import mobility
from mobility.errors import InputError
from mobility.kernels.arrays import IntArray
from mobility.matching.matcher import Matcher
from mobility.network.migration.fingerprint import get_network_fingerprint
from mobility.routes.model import RouteModel
from mobility.routes.travel_time.live_traffic import LiveTraffic
from mobility.serving.endpoints.analysis import AggregationEndpoint, ScoreEndpoint
from mobility.serving.endpoints.base import Endpoint, Job, catch_request_errors
from mobility.serving.endpoints.closures import build_edge_reports, transfer_closures
from mobility.serving.endpoints.destinations import DestinationsEndpoint
from mobility.serving.endpoints.examples import (
    Examples,
    build_destination_examples,
    build_route_examples,
    build_warm_up_requests,
)
from mobility.serving.endpoints.matrix import MatrixEndpoint
from mobility.serving.endpoints.recovery import RecoveryEndpoint
from mobility.serving.endpoints.road_map import RoadMapEndpoint, build_road_segments, compute_bounds
from mobility.serving.endpoints.routes import RoutesEndpoint
from mobility.serving.endpoints.traffic import TrafficEndpoint
from mobility.serving.http.messages import ARROW_MEDIA_TYPE, ApiRequest, ApiResponse, HttpError, build_error_response
from mobility.serving.osrm.match import OsrmMatchEndpoint
from mobility.serving.osrm.nearest import OsrmNearestEndpoint
from mobility.serving.osrm.roads import RoadIndex
from mobility.serving.osrm.route import OsrmRouteEndpoint
from mobility.serving.osrm.table import OsrmTableEndpoint
from mobility.serving.settings import ModelKind, RequestLimits, Role
from mobility.serving.traffic_state import TrafficState

if TYPE_CHECKING:
    from mobility.destinations.model import DestinationModel


class PreparedModel(NamedTuple):
    """A model and everything that serving derives from it, built once so that the replicas on a node share it."""

    model: Any
    # The model's entry in `/v1/models`.
    description: dict[str, Any]
    examples: Examples
    # None for a destination model.
    matcher: Matcher | None = None
    roads: RoadIndex | None = None
    road_segments: IntArray | None = None


def load_model(kind: ModelKind, path: str | Path) -> RouteModel | DestinationModel:
    return (mobility.RouteModel if kind == "routes" else mobility.DestinationModel).load(path)


def prepare_model(model: RouteModel | DestinationModel) -> PreparedModel:
    if isinstance(model, RouteModel):
        # Example requests may not reach these: search skips NeuroMLR where the costs decide.
        for name, values in model.weights._asdict().items():
            if np.isnan(values).any():
                raise InputError(f"The model has NaN in `weights.{name}`. Train it again.")
        network = model.network
        description = {"nodes": network.node_count, "edges": network.edge_count, "bounds": compute_bounds(network)}
        description |= {name: model.manifest.get(name) for name in ("trips", "metrics")}
        # A model of format 1 or 2 has no entry, and counts hours in UTC.
        description |= {
            "time_zone": model.manifest.get("time_zone", "UTC"),
            "has_osm_ids": "osm_way_id" in network.edges.column_names,
        }
        description |= {"profile": network.profile, "network_fingerprint": get_network_fingerprint(network)}
        # Computed here, so that it is pickled with the model.
        _ = model.matrix_index
        derived = Matcher(model), RoadIndex.from_network(network), build_road_segments(model)
        return PreparedModel(model, description, build_route_examples(model), *derived)
    # An older model stores its training users' visits, which any client could recover by sending a `user_id`.
    model = model.drop_stored_history()
    description = {"cities": len(model.city_ids), "popular_cities": model.get_popular_city_ids(3)}
    description |= {name: model.metadata.get(name) for name in ("stays", "metrics")}
    return PreparedModel(model, description, build_destination_examples(model))


@dataclass(frozen=True)
class ModelService:
    """The endpoints of one role for one model version. A new model or a traffic report produces a new instance."""

    prepared: PreparedModel
    version: str
    limits: RequestLimits
    endpoints: dict[str, Endpoint]

    @classmethod
    def create(cls, role: Role, prepared: PreparedModel, version: str, limits: RequestLimits) -> ModelService:
        """Warms up every endpoint. Raises InputError if the model's response to an example is invalid."""
        model, _, _, matcher, roads, road_segments = prepared
        endpoints: dict[str, Endpoint]
        if matcher is None or roads is None or road_segments is None:
            endpoints = {"destinations": DestinationsEndpoint(model, limits)}
        elif role == "recovery":
            match = OsrmMatchEndpoint(model, roads, limits, matcher)
            endpoints = {"recover": RecoveryEndpoint(matcher, limits), "match": match}
        else:
            endpoints = {
                "network": RoadMapEndpoint(road_segments),
                "score": ScoreEndpoint(model, limits),
                "aggregate": AggregationEndpoint(model, limits),
                "nearest": OsrmNearestEndpoint(model, roads, limits),
            }
        service = cls(prepared, version, limits, endpoints)
        service = service.replace_traffic(TrafficState()) if role == "routes" else service
        service._warm_up()
        return service

    def replace_traffic(self, state: TrafficState) -> ModelService:
        """Applies to the routes role only."""
        model, roads, limits = self.prepared.model, self.prepared.roads, self.limits
        assert roads is not None
        state = state._replace(closures=transfer_closures(model.network, state.closures))
        traffic = LiveTraffic(model, state.speeds, build_edge_reports(state.closures))
        endpoints: dict[str, Endpoint] = {
            "routes": RoutesEndpoint(traffic, limits),
            "route": OsrmRouteEndpoint(traffic, roads, limits),
            "matrix": MatrixEndpoint(traffic, limits),
            "table": OsrmTableEndpoint(traffic, roads, limits),
            "traffic": TrafficEndpoint(model.network, state, limits),
        }
        return replace(self, endpoints=self.endpoints | endpoints)

    def handle_batch(self, requests: Sequence[ApiRequest]) -> list[ApiResponse]:
        """Returns a response for each request, in order. Never raises."""
        responses: dict[int, ApiResponse] = {}
        for name in {request.endpoint for request in requests}:
            indices = [index for index, request in enumerate(requests) if request.endpoint == name]
            batch = [requests[index] for index in indices]
            responses.update(zip(indices, _call_isolating_failures(self.endpoints[name], batch), strict=True))
        return [responses[index]._replace(model_version=self.version) for index in range(len(requests))]

    def create_job(self, request: ApiRequest) -> Job[ApiResponse]:
        """The job never raises."""
        try:
            response = yield from catch_request_errors(self.endpoints[request.endpoint].create_job(request))
        except Exception as error:
            response = _report_failure(error)
        return response._replace(model_version=self.version)

    def _warm_up(self) -> None:
        for request in build_warm_up_requests(self.prepared.examples):
            if request.endpoint in self.endpoints:
                (response,) = self.endpoints[request.endpoint].handle_batch([request])
                rows = () if request.accept == ARROW_MEDIA_TYPE else orjson.loads(response.body).get("results", ())
                if any(map(_has_nan_score, rows)):
                    raise InputError("The model returns NaN for an example request. Train it again.")


def _call_isolating_failures(endpoint: Endpoint, requests: Sequence[ApiRequest]) -> list[ApiResponse]:
    """Retries a failed batch one request at a time, so that only the request that causes the failure gets a 500."""
    try:
        return endpoint.handle_batch(requests)
    except Exception as error:
        if len(requests) > 1:
            return [_call_isolating_failures(endpoint, [request])[0] for request in requests]
        return [_report_failure(error)]


def _report_failure(error: Exception) -> ApiResponse:
    # The exception's message may quote the request, so it is not logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("ray.serve").error(f"{type(error).__name__} at\n{frames}")
    return build_error_response(HttpError("InternalError", "The server's log has the traceback.", 500))


def _has_nan_score(row: dict[str, Any]) -> bool:
    """orjson writes NaN as null."""
    scores = (row.get(name, 0) for name in ("log_prob", "duration_s", "score_1"))
    return row.get("status", "ok") == "ok" and None in scores
