"""`/v1/network`: the road segments that the map page draws."""

import numpy as np

from mobility.kernels.arrays import IntArray, Ragged
from mobility.network.graph import Network
from mobility.routes.model import RouteModel
from mobility.serving.endpoints.base import Endpoint, Job
from mobility.serving.http.messages import BINARY_MEDIA_TYPE, ApiRequest, ApiResponse

# A main road has this free-flow speed, or more trips than this quantile of all edges.
_MAIN_ROAD_KPH = 45
_MAIN_ROAD_USAGE_QUANTILE = 0.9


class RoadMapEndpoint(Endpoint):
    def __init__(self, segments: IntArray) -> None:
        self.segments = segments

    def create_job(self, request: ApiRequest) -> Job[ApiResponse]:
        yield from ()
        return ApiResponse(200, self.segments.tobytes(), BINARY_MEDIA_TYPE)


def compute_bounds(network: Network) -> list[float]:
    """West, south, east and north. East exceeds 180 if the network crosses the antimeridian."""
    lon = network.lon % 360 if np.ptp(network.lon) > 180 else network.lon
    return [float(bound) for bound in (lon.min(), network.lat.min(), lon.max(), network.lat.max())]


def build_road_segments(model: RouteModel) -> IntArray:
    """Five little-endian int32 for each segment: both ends' lon and lat in microdegrees, and 1 for a main road."""
    network, trip_counts = model.network, model.usage.edges
    offsets, lon, lat, _, _ = network.shapes
    is_fast = (3.6 * network.length_m >= _MAIN_ROAD_KPH * network.free_flow_time_s - 1e-6) & (network.length_m > 0)
    is_main = is_fast | (trip_counts > np.quantile(trip_counts, _MAIN_ROAD_USAGE_QUANTILE))
    lon = np.where(lon < compute_bounds(network)[0] - 90, lon + 360, lon)
    # With each point packed into one int64, sorting deduplicates the two directions of a road.
    points = np.rint(np.stack([lon, lat], axis=1) * 1e6).astype("<i4").view("<i8")[:, 0]
    point_edges = Ragged(offsets, lon).row_indices
    starts = np.flatnonzero(point_edges[:-1] == point_edges[1:])
    segments, is_main = np.sort(np.stack([points[starts], points[starts + 1]], axis=1)), is_main[point_edges[starts]]
    order = np.lexsort((~is_main, segments[:, 1], segments[:, 0]))
    order = order[np.append(True, np.diff(segments[order], axis=0).any(axis=1))]
    return np.column_stack([segments[order].view("<i4"), is_main[order].astype("<i4")])
