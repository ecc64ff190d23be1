"""`/table/v1`: travel times and distances between points."""

import time

import numpy as np

from mobility.geo.geodesy import compute_haversine_m
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.legs import interpolate_positions
from mobility.routes.matrix.builder import MatrixBuilder
from mobility.routes.travel_time.live_traffic import LiveTraffic
from mobility.serving.endpoints.base import Job
from mobility.serving.endpoints.matrix import check_cell_count, compute_matrix_in_slices, encode_matrix
from mobility.serving.http.messages import HttpError
from mobility.serving.osrm.endpoint import OsrmEndpoint
from mobility.serving.osrm.requests import OsrmRequest, concatenate_points
from mobility.serving.osrm.roads import RoadIndex
from mobility.serving.settings import RequestLimits
from mobility.tables.json_rows import Row


class OsrmTableEndpoint(OsrmEndpoint):
    def __init__(self, traffic: LiveTraffic, roads: RoadIndex, limits: RequestLimits) -> None:
        super().__init__(traffic.model, roads, limits)
        self.traffic = traffic

    def compute_result(self, request: OsrmRequest) -> Job[Row]:
        points, requested = concatenate_points([request]), np.array(request.points)
        sides = [np.array(indices or range(len(requested))) for indices in (request.sources, request.destinations)]
        check_cell_count(len(sides[0]), len(sides[1]), self.limits, status_code=400)
        model = self.traffic.get_model(request.depart_at.time_s, time.time(), request.depart_at.zone).close_edges(
            request.closed_edges
        )
        builder = MatrixBuilder(model, points.take(sides[0]), points.take(sides[1]), request.model_time_s)

        result: Row = {}
        fallback_points = []
        all_snaps = builder.origin_snaps, builder.destination_snaps
        for name, indices, snaps in zip(("sources", "destinations"), sides, all_snaps, strict=True):
            for index in indices[snaps.edges < 0]:
                raise HttpError("NoSegment", f"Could not find a matching segment for coordinate {index}.")
            snapped = np.column_stack(interpolate_positions(model.network, snaps.edges, snaps.fractions)[:2])
            has_hints = [request.generate_hints] * len(indices)
            result[name] = self.roads.build_waypoints(snaps.edges, snapped, requested[indices], has_hints)
            fallback_points.append(snapped if request.fallback_coordinate == "snapped" else requested[indices])

        duration_s, length_m = yield from compute_matrix_in_slices(builder, len(sides[0]))
        if request.fallback_speed is not None:
            result["fallback_speed_cells"] = _fill_missing_cells(
                duration_s, length_m, fallback_points[0], fallback_points[1], request.fallback_speed
            )
        if "duration" in (request.annotations or ["duration"]):
            result["durations"] = yield from encode_matrix((duration_s * request.scale_factor).round(1))
        if "distance" in request.annotations:
            result["distances"] = yield from encode_matrix(length_m.round(1))
        return result


def _fill_missing_cells(
    duration_s: FloatArray, length_m: FloatArray, origins: FloatArray, destinations: FloatArray, speed_m_s: float
) -> IntArray:
    """Gives the pairs without a route the straight line, and returns their indices."""
    rows, columns = np.nonzero(np.isnan(duration_s))
    length_m[rows, columns] = compute_haversine_m(*origins[rows].T, *destinations[columns].T)
    duration_s[rows, columns] = length_m[rows, columns] / speed_m_s
    return np.column_stack([rows, columns])
