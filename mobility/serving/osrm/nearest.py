"""`/nearest/v1`: the roads nearest to a point."""

import numpy as np

from mobility.geo.spatial_index import find_edges_in_radius
from mobility.kernels.arrays import FloatArray, IntArray, Ragged
from mobility.network.junctions import compute_turn_angles
from mobility.network.legs import interpolate_positions
from mobility.routes.search.candidates import MAX_SNAP_M, Points
from mobility.serving.endpoints.base import Job
from mobility.serving.http.messages import HttpError
from mobility.serving.osrm.endpoint import OsrmEndpoint
from mobility.serving.osrm.requests import OsrmRequest, concatenate_points
from mobility.serving.osrm.roads import encode_geometry
from mobility.tables.json_rows import Row

_SEARCH_RADII_M = (30.0, 120.0, MAX_SNAP_M)
# Room for the largest `number` of roads, with their two directions, their copies and those that a bearing excludes.
_MAX_NEARBY_EDGES = 1024
_NO_SEGMENT = {"code": "NoSegment", "message": "Could not find a matching segment for coordinate."}


class OsrmNearestEndpoint(OsrmEndpoint):
    """A result is a road between two junctions, whose two directions count once."""

    def compute_result(self, request: OsrmRequest) -> Job[Row]:
        points, results = concatenate_points([request]), []
        for index in range(len(request.points)):
            results.append(self._find_waypoints(request, points.take(np.array([index]))))
            yield
        if len(results) > 1:
            return {"waypoints": [waypoints or _NO_SEGMENT for waypoints in results]}
        if not results[0]:
            raise HttpError(_NO_SEGMENT["code"], _NO_SEGMENT["message"])
        return {"waypoints": results[0]}

    def _find_waypoints(self, request: OsrmRequest, point: Points) -> list[Row]:
        network, max_radius_m = self.model.network, np.fmin(point.radius_m, MAX_SNAP_M).item()
        for radius_m in _SEARCH_RADII_M:
            roads, fractions = self._find_roads(point, min(radius_m, max_radius_m))
            if len(fractions) >= request.number or radius_m >= max_radius_m:
                break
        nearest = np.arange(min(len(fractions), request.number))
        roads, fractions = roads.take(nearest), fractions[nearest]
        edges = roads.first_values
        locations = np.column_stack(interpolate_positions(network, edges, fractions)[:2])
        waypoints = self.roads.build_waypoints(
            edges, locations, np.column_stack(point[:2]), [request.generate_hints] * len(edges)
        )
        node_ids = self.roads.get_segment_node_ids(network, edges, fractions)
        offsets, lon, lat, _, _ = network.shapes
        for index, (waypoint, edge) in enumerate(zip(waypoints, edges.tolist(), strict=True)):
            edge_ids = network.edge_ids.take(roads.values[roads.offsets[index] : roads.offsets[index + 1]]).to_pylist()
            waypoint |= {"nodes": node_ids[index], "edge_ids": edge_ids}
            if request.geometries:
                line = np.column_stack([degrees[offsets[edge] : offsets[edge + 1]] for degrees in (lon, lat)])
                waypoint["geometry"] = encode_geometry(line, request.geometries)
        return waypoints

    def _find_roads(self, point: Points, radius_m: float) -> tuple[Ragged, FloatArray]:
        """Each road's edges, nearest road first, and the fraction of its first edge that is nearest to `point`."""
        network = self.model.network
        edges: IntArray = np.empty(_MAX_NEARBY_EDGES, np.int32)
        distances_m, fractions = np.empty(_MAX_NEARBY_EDGES), np.empty(_MAX_NEARBY_EDGES)
        x_m, y_m = (values.item() for values in network.projection.to_metres(point.lon, point.lat))
        count = find_edges_in_radius(network.segment_index, x_m, y_m, radius_m, edges, distances_m, fractions)
        edges, distances_m, fractions = edges[:count], distances_m[:count], fractions[:count]
        deviations = compute_turn_angles(point.bearing, interpolate_positions(network, edges, fractions).bearing)
        kept = np.flatnonzero((edges < network.edges.num_rows) & ~(np.abs(deviations) > point.bearing_range))
        # The two directions of a road have the same pair of arms.
        arms = self.roads.attributes.arms
        ends = np.sort([arms.at_source[edges[kept]], arms.at_target[edges[kept]]], axis=0).astype(np.int64)
        keys = ends[0] * len(arms.bearings.values) + ends[1]
        order = np.lexsort((edges[kept], keys))
        kept, starts = kept[order], np.flatnonzero(np.diff(keys[order], prepend=-1))
        nearest_first = np.argsort(distances_m[kept[starts]], kind="stable")
        return Ragged(np.append(starts, len(kept)), edges[kept]).take(nearest_first), fractions[kept[starts]][
            nearest_first
        ]
