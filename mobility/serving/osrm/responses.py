"""Serialises routes in OSRM's format: overview, legs, steps and annotations."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely

from mobility.kernels.arrays import FloatArray, Ragged, compute_offsets, concatenate_ranges
from mobility.network.graph import Network
from mobility.network.legs import Leg, LegGeometry, build_leg_geometry, concatenate_legs
from mobility.network.partial_routes import PartialRoutes
from mobility.network.profiles import PROFILES
from mobility.network.steps import Intersection, Step, build_steps
from mobility.routes.model import RouteModel
from mobility.serving.osrm.requests import OsrmRequest
from mobility.serving.osrm.roads import RoadIndex, encode_geometry
from mobility.tables.json_rows import Row

# A simplified overview deviates by at most one pixel on a map of this width.
_OVERVIEW_PIXELS = 1000
# As in OSRM, `depart` and `arrive` name the side of a point that lies this far from the road.
_MIN_SIDE_M, _MAX_SIDE_M = 5, 300
_ANNOTATION_METADATA = {"datasource_names": ["model"]}


class RoutePlan(NamedTuple):
    """One route of a request. Leg `i` runs from the request's point `points[i]` to its point `points[i + 1]`."""

    request: OsrmRequest
    legs: Sequence[Leg]
    points: Sequence[int]
    time_s: float
    # A route without stops that `legs` divide. It is timed as one trip, whereas other legs are a trip each.
    whole_route: Leg | None = None

    def list_stops(self) -> list[int]:
        """The indices in `points` at which a leg of the response starts or ends."""
        waypoints = set(self.request.waypoints or self.points)
        return [index for index, point in enumerate(self.points) if point in waypoints]


def serialize_routes(model: RouteModel, roads: RoadIndex, plans: Sequence[RoutePlan]) -> list[tuple[Row, list[Row]]]:
    """Returns for each plan its Route object, and a Waypoint object for each of its points."""
    if not plans:
        return []
    geometry = build_leg_geometry(model.network, [plan.legs for plan in plans], _compute_edge_times_s(model, plans))
    serializer = _RouteSerializer(model.network, roads, geometry._replace(points=geometry.points.round(6)))
    traversals = [
        [slice(*bounds) for bounds in pairwise(geometry.leg_offsets[np.add(plan.list_stops(), first_leg)].tolist())]
        for plan, first_leg in zip(plans, geometry.route_offsets.tolist(), strict=False)
    ]
    steps = serializer.build_steps(
        [leg for plan, legs in zip(plans, traversals, strict=True) if plan.request.steps for leg in legs]
    )
    all_waypoints, results = iter(serializer.build_waypoints(plans)), []
    for plan, legs, overview in zip(plans, traversals, serializer.build_overviews(plans), strict=True):
        route, waypoints = (
            serializer.build_route(plan.request, legs, steps, overview),
            list(islice(all_waypoints, len(plan.points))),
        )
        for leg, stops in zip(route["legs"] if plan.request.steps else (), pairwise(plan.list_stops()), strict=False):
            for step, stop in zip((leg["steps"][0], leg["steps"][-1]), stops, strict=True):
                if _MIN_SIDE_M <= waypoints[stop]["distance"] <= _MAX_SIDE_M:
                    step["maneuver"]["modifier"] = _get_side(step["maneuver"], plan.request.points[plan.points[stop]])
        results.append((route, waypoints))
    return results


def _compute_edge_times_s(model: RouteModel, plans: Sequence[RoutePlan]) -> FloatArray:
    """For each edge of each leg, the time for its whole length. The driven parts sum to the model's durations."""
    trips = [(leg, plan.time_s) for plan in plans for leg in ([plan.whole_route] if plan.whole_route else plan.legs)]
    routes = PartialRoutes(*concatenate_legs([leg for leg, _ in trips]))
    time_s = np.array([time_s for _, time_s in trips])
    times_s = model.compute_traversal_durations_s(routes, time_s) / np.maximum(routes.compute_driven_fractions(), 1e-12)
    # Each leg of a divided route begins with the edge on which the previous one ended.
    sizes = np.array([len(leg.edges) for plan in plans for leg in plan.legs])
    repeats = np.cumsum([bool(index and plan.whole_route) for plan in plans for index in range(len(plan.legs))])
    return times_s[np.arange(sizes.sum()) - repeats.repeat(sizes)]


class _RouteSerializer(NamedTuple):
    """A traversal is the part of one edge that one leg drives. `geometry` holds those of all routes."""

    network: Network
    roads: RoadIndex
    geometry: LegGeometry

    def build_waypoints(self, plans: Sequence[RoutePlan]) -> list[Row]:
        geometry = self.geometry
        leg_starts, route_ends = geometry.leg_offsets[:-1], geometry.leg_offsets[geometry.route_offsets[1:]] - 1
        traversals = np.insert(leg_starts, geometry.route_offsets[1:], route_ends)
        point_indices = np.insert(
            geometry.first_point[leg_starts], geometry.route_offsets[1:], geometry.last_point[route_ends]
        )
        requested = np.array([plan.request.points[point] for plan in plans for point in plan.points])
        has_hints = [plan.request.generate_hints for plan in plans for _ in plan.points]
        return self.roads.build_waypoints(
            geometry.edges[traversals], geometry.points[point_indices], requested, has_hints
        )

    def build_steps(self, legs: Sequence[slice]) -> Iterator[list[Step]]:
        """Each leg is a range of traversals."""
        if not legs:
            return iter(())
        geometry, (starts, ends) = self.geometry, np.array([(leg.start, leg.stop) for leg in legs]).T
        edges = Ragged(compute_offsets(ends - starts), geometry.edges[concatenate_ranges(starts, ends - starts)])
        routes = PartialRoutes(edges, geometry.start_fractions[starts], geometry.end_fractions[ends - 1])
        return iter(build_steps(self.network, self.roads.attributes, routes))

    def build_overviews(self, plans: Sequence[RoutePlan]) -> list[FloatArray]:
        geometry = self.geometry
        offsets = np.append(
            geometry.first_point[geometry.leg_offsets[geometry.route_offsets[:-1]]], len(geometry.points)
        )
        overviews = [geometry.points[start:end] for start, end in pairwise(offsets.tolist())]
        simplified = np.flatnonzero([plan.request.overview == "simplified" for plan in plans])
        if len(simplified):
            sizes = np.diff(offsets)[simplified]
            points = geometry.points[concatenate_ranges(offsets[simplified], sizes)]
            lines = shapely.linestrings(points, indices=np.repeat(np.arange(len(simplified)), sizes))
            bounds = shapely.bounds(lines)
            tolerance = (bounds[:, 2:] - bounds[:, :2]).max(axis=1) / _OVERVIEW_PIXELS
            lines = shapely.simplify(lines, tolerance, preserve_topology=False)
            points, ends = shapely.get_coordinates(lines), shapely.get_num_coordinates(lines).cumsum().tolist()
            for index, (start, end) in zip(simplified.tolist(), pairwise([0, *ends]), strict=True):
                overviews[index] = points[start:end]
        return overviews

    def build_route(
        self, request: OsrmRequest, legs: list[slice], steps: Iterator[list[Step]], overview: FloatArray
    ) -> Row:
        """If the request has `steps`, consumes an item of `steps` for each leg."""
        route = self._compute_totals(
            self.geometry.first_point[legs[0].start], self.geometry.last_point[legs[-1].stop - 1]
        )
        route["weight_name"] = "duration"
        route["legs"] = [self._build_leg(request, leg, next(steps) if request.steps else []) for leg in legs]
        if request.overview in ("simplified", "full"):
            route["geometry"] = encode_geometry(overview, request.geometries)
        return route

    def _compute_totals(self, first_point: int, last_point: int) -> Row:
        along_m, along_s = self.geometry.along_m, self.geometry.along_s
        distance = round(along_m.item(last_point) - along_m.item(first_point), 1)
        duration = round(along_s.item(last_point) - along_s.item(first_point), 1)
        return {"distance": distance, "duration": duration, "weight": duration}

    def _build_leg(self, request: OsrmRequest, traversals: slice, steps: list[Step]) -> Row:
        geometry = self.geometry
        first_point, last_point = geometry.first_point[traversals.start], geometry.last_point[traversals.stop - 1]
        leg: Row = self._compute_totals(first_point, last_point) | {"summary": "", "steps": []}
        if steps:
            boundaries = np.append(geometry.first_point[traversals], last_point)
            locations = geometry.points[boundaries].tolist()
            point_ranges = pairwise(boundaries[[*(step.intersections[0].edge_index for step in steps), -1]].tolist())
            leg["steps"] = [
                self._build_step(request, step, locations, *points)
                for step, points in zip(steps, point_ranges, strict=True)
            ]
            leg["summary"] = _summarize_steps(leg["steps"])
        if request.annotations:
            points = slice(first_point, last_point + 1)
            leg["annotation"] = {name: self._build_annotation(name, traversals, points) for name in request.annotations}
            leg["annotation"] |= {"metadata": _ANNOTATION_METADATA} if "datasources" in request.annotations else {}
        if request.overview == "by_legs":
            leg["geometry"] = encode_geometry(geometry.points[first_point : last_point + 1], request.geometries)
        return leg

    def _build_step(
        self, request: OsrmRequest, step: Step, locations: list[list[float]], first_point: int, last_point: int
    ) -> Row:
        """`locations` has the start of each edge of the leg, and the leg's end."""
        points = self.geometry.points
        line = points[first_point : last_point + 1] if last_point > first_point else points[[first_point] * 2]
        intersections = [_build_intersection(each, locations[each.edge_index]) for each in step.intersections]
        return {
            **self._compute_totals(first_point, last_point),
            "geometry": encode_geometry(line, request.geometries),
            "name": step.name,
            **_drop_empty_fields(ref=step.ref, rotary_name=step.rotary_name),
            "mode": "ferry" if step.is_ferry else PROFILES[self.network.profile].travel_mode,
            "driving_side": self.roads.attributes.driving_side,
            "maneuver": {
                "type": step.maneuver_type,
                "bearing_before": step.bearing_before,
                "bearing_after": step.bearing_after,
                "location": intersections[0]["location"],
                **_drop_empty_fields(modifier=step.modifier, exit=step.exit_number),
            },
            "intersections": intersections,
        }

    def _build_annotation(self, name: str, traversals: slice, points: slice) -> Any:
        geometry, network = self.geometry, self.network
        edges = geometry.edges[traversals]
        segment_counts = geometry.last_point[traversals] - geometry.first_point[traversals]
        match name:
            case "nodes":
                return self.roads.list_node_ids(network, edges, geometry.end_fractions[traversals], segment_counts)
            case "edge_ids":
                return network.edge_ids.take(edges.repeat(segment_counts)).to_pylist()
            case "way_ids":
                return network.edges["osm_way_id"].take(network.edge_rows[edges].repeat(segment_counts)).to_pylist()
            case "distance":
                return np.diff(geometry.along_m[points]).round(2)
            case "speed":
                return (np.diff(geometry.along_m[points]) / np.maximum(np.diff(geometry.along_s[points]), 1e-9)).round(
                    1
                )
            case "datasources":
                return [0] * int(segment_counts.sum())
            case _:
                return np.diff(geometry.along_s[points]).round(2)


def _build_intersection(intersection: Intersection, location: list[float]) -> Row:
    _, bearings, entry, in_index, out_index = intersection
    row = {"location": location, "bearings": bearings, "entry": entry, "in": in_index, "out": out_index}
    row.pop("in" if in_index is None else "out" if out_index is None else "", None)
    return row


def _drop_empty_fields(**fields: Any) -> Row:
    return {name: value for name, value in fields.items() if value}


def _get_side(maneuver: Row, point: tuple[float, float]) -> str:
    """On which side of a `depart` or `arrive` manoeuvre `point` lies. One of its two bearings is 0."""
    (lon, lat), bearing = maneuver["location"], math.radians(maneuver["bearing_before"] + maneuver["bearing_after"])
    east, north = ((point[0] - lon + 180) % 360 - 180) * math.cos(math.radians(lat)), point[1] - lat
    return "right" if east * math.cos(bearing) > north * math.sin(bearing) else "left"


def _summarize_steps(steps: list[Row]) -> str:
    """The names or numbers of the two roads with the greatest distance, in driving order."""
    distances_m: Counter[str] = Counter()
    for step in steps:
        if name := step["name"] or step.get("ref"):
            distances_m[name] += step["distance"]
    longest = dict(distances_m.most_common(2))
    return ", ".join(name for name in distances_m if name in longest)
