"""`/match/v1`: the route that a GPS trace followed."""

import copy
import math
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mobility.errors import CoordinateError
from mobility.geo.spatial_index import find_nearest_edges
from mobility.kernels.arrays import FloatArray, IntArray, Ragged, concatenate_ranges
from mobility.matching.matcher import Matcher
from mobility.matching.results import Recovery
from mobility.matching.statuses import FixStatus
from mobility.network.graph import Network
from mobility.network.legs import Leg
from mobility.routes.model import RouteModel
from mobility.routes.search.candidates import TIE_M
from mobility.routes.waypoints import has_road_in_range
from mobility.serving.endpoints.base import Job
from mobility.serving.endpoints.recovery import recover_within_budget
from mobility.serving.http.messages import HttpError
from mobility.serving.osrm.endpoint import OsrmEndpoint
from mobility.serving.osrm.options import MAX_TIMESTAMP_S
from mobility.serving.osrm.requests import OsrmRequest, concatenate_points
from mobility.serving.osrm.responses import RoutePlan, serialize_routes
from mobility.serving.osrm.roads import RoadIndex
from mobility.serving.settings import RequestLimits
from mobility.tables.columns import get_floats
from mobility.tables.json_rows import Row

# As in OSRM, a radius is a standard deviation, and a fix with no road within this many is an outlier.
_OUTLIER_DEVIATIONS = 3
# GPS error can place a fix this far behind the previous one.
_MAX_BACKTRACK_M = 60.0
# A fix with no road within its radius has no position.
_ROADLESS_STATUSES = (FixStatus.OFF_NETWORK.value, FixStatus.BAD_POSITION.value, FixStatus.DUPLICATE.value)


class OsrmMatchEndpoint(OsrmEndpoint):
    """Each part of a recovered trip is one of OSRM's `matchings`."""

    def __init__(self, model: RouteModel, roads: RoadIndex, limits: RequestLimits, matcher: Matcher) -> None:
        super().__init__(model, roads, limits)
        gapless_matcher = copy.copy(matcher)
        gapless_matcher.settings = matcher.settings.replace_values({"max_gap_s": MAX_TIMESTAMP_S})
        # By the value of the `gaps` option.
        self._matchers = {"split": matcher, "ignore": gapless_matcher}

    def compute_result(self, request: OsrmRequest) -> Job[Row]:
        matcher = self._matchers[request.gaps]
        gps = self._build_gps_table(request, matcher.settings.max_gap_s)
        recovery = recover_within_budget(matcher, gps, request.expansion_budget, self.limits)
        yield
        has_road = not np.isin(recovery.traces.statuses, _ROADLESS_STATUSES).all()
        try:
            recovery.check_coordinates("The trace")
        except CoordinateError as error:
            raise HttpError("NoMatch" if has_road else "NoSegment", str(error)) from None
        if not has_road:
            raise HttpError("NoSegment", "Could not find a matching segment for any coordinate.")
        originals = _find_original_fixes(recovery)
        if not (parts := _find_parts(request, recovery, originals)):
            raise HttpError("NoMatch", "Could not match the trace, or all of its `waypoints` to one route.")
        serialized = serialize_routes(self.model, self.roads, [plan for plan, _ in parts])
        alternative_counts = _get_alternative_counts(recovery)[originals].tolist()
        matchings: list[Row] = []
        tracepoints: list[Row | None] = [None] * len(request.points)
        for (plan, confidence), (route, waypoints) in zip(parts, serialized, strict=True):
            waypoint_indices = {point: index for index, point in enumerate(request.waypoints or plan.points)}
            for point, waypoint in zip(plan.points, waypoints, strict=True):
                tracepoints[point] = waypoint | {
                    "matchings_index": len(matchings),
                    "waypoint_index": waypoint_indices.get(point),
                    "alternatives_count": alternative_counts[point],
                }
            matchings.append({**route, "confidence": confidence})
        return {"matchings": matchings, "tracepoints": tracepoints}

    def _build_gps_table(self, request: OsrmRequest, max_gap_s: float) -> pa.Table:
        """Each gap starts a new trip. An outlier has no longitude."""
        points = concatenate_points([request])
        time_s = np.array(request.timestamps or [math.nan] * len(request.points))
        trip_ids = np.cumsum(np.diff(time_s, prepend=np.nan) > max_gap_s)
        is_outlier = ~np.isnan(points.radius_m)
        if is_outlier.any():
            radius_m = _OUTLIER_DEVIATIONS * points.radius_m
            is_outlier &= ~has_road_in_range(self.model, points._replace(radius_m=radius_m))
        lon = np.where(is_outlier, np.nan, points.lon)
        return pa.table({"trip_id": trip_ids, "time": time_s, "lon": lon, "lat": points.lat})


def _find_original_fixes(recovery: Recovery) -> IntArray:
    """Each fix's own index, or for one that the matcher dropped as a repeat, that of the fix which it repeats."""
    traces = recovery.traces
    has_moved = (np.diff(traces.lon, prepend=np.nan) != 0) | (np.diff(traces.lat, prepend=np.nan) != 0)
    is_original = has_moved | (traces.statuses != FixStatus.DUPLICATE.value)
    return np.maximum.accumulate(np.where(is_original, np.arange(len(is_original)), 0))


def _get_alternative_counts(recovery: Recovery) -> IntArray:
    """By input row. The count of an unmatched fix is arbitrary."""
    trips, counts = recovery.traces.trips, np.zeros(recovery.gps.num_rows, np.int64)
    indices = concatenate_ranges(trips["first_fix"], trips["end_fix"] - trips["first_fix"])
    counts[recovery.traces.fixes["row"][indices]] = recovery.matches.snaps["alternative_count"][indices]
    return counts


def _find_parts(request: OsrmRequest, recovery: Recovery, originals: IntArray) -> list[tuple[RoutePlan, float]]:
    """Returns the route and the confidence of each matched part."""
    network, fixes = recovery.network, recovery.build_fix_table().take(originals)
    trip_ids = fixes["trip_id"].to_numpy()
    (edge_offsets, edges), start_fractions, end_fractions = recovery.partial_routes
    fix_edges, fix_parts = network.edge_ids.find_rows(fixes["edge_id"]), fixes["part"].fill_null(-1).to_numpy()
    fractions = _compute_fractions(
        network, fix_edges, get_floats(fixes, "snapped_lon"), get_floats(fixes, "snapped_lat")
    )
    routes, parts = recovery.build_route_table().select(["trip_id", "part", "status", "confidence"]), []
    for row, part in enumerate(routes.to_pylist()):
        points = np.flatnonzero((trip_ids == part["trip_id"]) & (fix_parts == part["part"]))
        if part["status"] == "ok" and len(points) > 1 and np.isin(request.waypoints, points).all():
            route = Leg(edges[edge_offsets[row] : edge_offsets[row + 1]], start_fractions[row], end_fractions[row])
            legs = _split_at_fixes(network, route, fix_edges[points[1:-1]], fractions[points[1:-1]])
            time_s = request.timestamps[points[0]] if request.timestamps else math.nan
            parts.append((RoutePlan(request, legs, points.tolist(), time_s, route), part["confidence"]))
    return parts


def _compute_fractions(network: Network, edges: IntArray, lon: FloatArray, lat: FloatArray) -> FloatArray:
    """The position of each snapped fix along its edge, from 0 to 1. An unmatched fix has the edge -1."""
    matched, fractions = np.flatnonzero(edges >= 0), np.zeros(len(edges))
    x_m, y_m = network.projection.to_metres(lon[matched], lat[matched])
    offsets, candidate_edges, candidate_fractions = find_nearest_edges(network.segment_index, x_m, y_m, TIE_M, TIE_M)
    fix_indices = matched[Ragged(offsets, candidate_edges).row_indices]
    is_matched_edge = candidate_edges == edges[fix_indices]
    fractions[fix_indices[is_matched_edge]] = candidate_fractions[is_matched_edge]
    return fractions


def _split_at_fixes(network: Network, route: Leg, fix_edges: IntArray, fix_fractions: FloatArray) -> list[Leg]:
    """Splits `route` at its interior fixes. A position is (index in the route, fraction), and never decreases."""
    edges, length_m = route.edges.tolist(), network.length_m[route.edges]
    start_m = np.cumsum(length_m) - length_m
    positions, end = [(0, route.start_fraction)], (len(edges) - 1, route.end_fraction)
    for edge, fraction in zip(fix_edges.tolist(), fix_fractions.tolist(), strict=True):
        previous = positions[-1]
        min_m = start_m[previous[0]] + previous[1] * length_m[previous[0]] - _MAX_BACKTRACK_M
        index = max(int(np.searchsorted(start_m, min_m)) - 1, 0)
        while index < len(edges) and (edges[index] != edge or start_m[index] + fraction * length_m[index] < min_m):
            index += 1
        positions.append(min(max(previous, (index, fraction)), end) if index < len(edges) else previous)
    return [
        Leg(route.edges[first : last + 1], start, stop) for (first, start), (last, stop) in pairwise([*positions, end])
    ]
