"""The edges on which a route may start or end, and the cost of each before the route itself is known."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.geo.spatial_index import SegmentGrid, find_edges_in_radius, find_segment
from mobility.kernels.arrays import FloatArray, IntArray, Ragged, compute_offsets
from mobility.network.graph import Network
from mobility.routes.conditions import NO_PENALTIES
from mobility.routes.usage import Usage

# Positions this close count as the same, such as the two directions of a road.
TIE_M = 1.0
MAX_CANDIDATES = 6
MAX_SNAP_M = 500.0
_MAX_LARGE_COMPONENT_SNAP_M = 100.0
# A candidate may be this much further from the point than the nearest road.
_MARGIN_M = 50.0
_MAX_NEARBY_EDGES = 48
_NODE_TOLERANCE_M = 0.25

FEATURE_NAMES = (
    "distance_short_range",
    "distance_mid_range",
    "distance_linear",
    "bearing_mismatch",
    "right_side",
    "at_node",
    "lateral_residual",
    "trip_bearing_mismatch",
    "log_endpoint_count",
    "log_trip_count",
    "log_length",
    "log_unit_cost",
)
_FEATURE_COUNT = len(FEATURE_NAMES)
_FIRST_EDGE_FEATURE = FEATURE_NAMES.index("log_endpoint_count")
BEARING_FEATURE = FEATURE_NAMES.index("bearing_mismatch")


class Candidates(NamedTuple):
    """Query `q` has the candidates `offsets[q] .. offsets[q + 1]`. Edges are rows of `network.edges`, never copies."""

    offsets: IntArray
    edges: IntArray
    # The position along the edge, from 0 to 1.
    fractions: FloatArray
    # The snapped position and its distance from the query's point. NaN unless the query gives a point.
    x_m: FloatArray
    y_m: FloatArray
    snap_m: FloatArray
    costs: FloatArray
    # From `compute_bearing_mismatch`; 0 unless the query gives a bearing.
    bearing_mismatches: FloatArray

    @classmethod
    def from_edges(cls, edges: Ragged, fraction: float, costs: FloatArray | None = None) -> Candidates:
        count = len(edges.values)
        missing, costs = np.full(count, np.nan), np.zeros(count) if costs is None else costs
        fractions = np.full(count, fraction)
        return cls(
            edges.offsets, edges.values.astype(np.int32), fractions, missing, missing, missing, costs, np.zeros(count)
        )

    @classmethod
    def concatenate(cls, parts: list[Candidates]) -> Candidates:
        offsets = compute_offsets(np.concatenate([np.diff(part.offsets) for part in parts]))
        return cls(offsets, *map(np.concatenate, zip(*(part[1:] for part in parts), strict=True)))

    def take(self, queries: IntArray) -> Candidates:
        offsets, indices = Ragged(self.offsets, np.arange(len(self.edges))).take(queries)
        return self.regroup(offsets, indices)

    def regroup(self, offsets: IntArray, indices: IntArray) -> Candidates:
        """The candidates at `indices`, assigned to queries by `offsets`."""
        return Candidates._make([offsets, *(column[indices] for column in self[1:])])


class EndpointWeights(NamedTuple):
    """A pair of candidates costs the weighted sum of its features plus the cost of the cheapest route between them."""

    # One weight for each of `FEATURE_NAMES`.
    origin: FloatArray
    destination: FloatArray
    # The weights of the route's cost, and of log(1 + cost).
    route: FloatArray
    # For each row of `network.edges`, how far to its right trips' first and last fixes lay on average. May be empty.
    lateral_offsets_m: FloatArray


_DEFAULT_FEATURE_WEIGHTS = np.array([1.0, 1.7, 1.5, 4.5, 0.0, 0.4, 0.5, 0.0, -1.5, 0.0, 1.0, 0.0])
# The prior mean of the fit, and the weights of models that were stored without any.
DEFAULT_ENDPOINT_WEIGHTS = EndpointWeights(
    _DEFAULT_FEATURE_WEIGHTS, _DEFAULT_FEATURE_WEIGHTS, np.array([0.7, 2.0]), np.zeros(0, np.float32)
)


class Points(NamedTuple):
    """Points in WGS84, with optional constraints on the edges that they snap to. NaN sets no constraint."""

    lon: FloatArray
    lat: FloatArray
    radius_m: FloatArray
    # Degrees clockwise from north. Without a `bearing_range` it is a feature, and with one also a constraint.
    bearing: FloatArray
    bearing_range: FloatArray

    @classmethod
    def from_coordinates(cls, lon: FloatArray, lat: FloatArray, bearing: FloatArray | None = None) -> Points:
        missing = np.full(len(lon), np.nan)
        return cls(lon, lat, missing, missing if bearing is None else bearing, missing)

    def take(self, rows: IntArray) -> Points:
        return Points(*(column[rows] for column in self))


class EdgeStatistics(NamedTuple):
    """One item for each row of `network.edges`, summed over its copies."""

    length_m: FloatArray
    first_point: IntArray
    # The features that do not depend on the point, for an origin and for a destination.
    origin_features: FloatArray
    destination_features: FloatArray


class SnappedPoints(NamedTuple):
    candidates: Candidates
    # Candidates by `FEATURE_NAMES`.
    features: FloatArray


class Snapper(NamedTuple):
    """Finds the candidates of points."""

    network: Network
    statistics: EdgeStatistics
    weights: EndpointWeights
    large_components_only: bool = False
    # If not empty, edges whose item is infinite are closed, and are no candidates.
    penalties: FloatArray = NO_PENALTIES

    def snap(self, points: Points, trip_bearings: FloatArray, *, is_origin: bool) -> SnappedPoints:
        """Up to `MAX_CANDIDATES` of lowest cost for each point, and none for a point with no road in range.

        `trip_bearings` are from `compute_trip_bearings`.
        """
        grid = self.network.large_component_index if self.large_components_only else self.network.segment_index
        limit_m = _MAX_LARGE_COMPONENT_SNAP_M if self.large_components_only else MAX_SNAP_M
        x_m, y_m = self.network.projection.to_metres(points.lon, points.lat)
        constraints = np.empty((len(x_m), 4))
        constraints.T[:] = np.fmin(points.radius_m, limit_m), points.bearing, points.bearing_range, trip_bearings
        weights = self.weights.origin if is_origin else self.weights.destination
        offsets, edges, columns, features = _snap_points(
            grid,
            self.statistics,
            self.penalties,
            weights,
            self.weights.lateral_offsets_m,
            x_m,
            y_m,
            constraints,
            is_origin,
        )
        return SnappedPoints(Candidates(offsets, edges, *columns.T.copy()), features)

    def get_log_endpoint_counts(self, edges: IntArray, *, is_origin: bool) -> FloatArray:
        features = self.statistics.origin_features if is_origin else self.statistics.destination_features
        return features[edges, 0].astype(np.float64)


def compute_trip_bearings(
    network: Network,
    origin_lon: FloatArray,
    origin_lat: FloatArray,
    destination_lon: FloatArray,
    destination_lat: FloatArray,
) -> FloatArray:
    """The direction from each origin to its destination, in degrees clockwise from north. NaN without both points."""
    with np.errstate(invalid="ignore"):
        origin_x_m, origin_y_m = network.projection.to_metres(origin_lon, origin_lat)
        destination_x_m, destination_y_m = network.projection.to_metres(destination_lon, destination_lat)
        return np.degrees(np.arctan2(destination_x_m - origin_x_m, destination_y_m - origin_y_m))


def compute_edge_statistics(network: Network, usage: Usage, edge_costs: FloatArray) -> EdgeStatistics:
    row_count = network.edges.num_rows
    origins, destinations, trips = (
        np.log1p(np.bincount(network.edge_rows, counts)) for counts in (usage.origins, usage.destinations, usage.edges)
    )
    length_m = network.length_m[:row_count]
    shared = [trips, np.log(0.1 + length_m / 100), np.log((edge_costs[:row_count] + 0.01) / (length_m / 100 + 0.01))]
    features = (np.column_stack([counts, *shared]).astype(np.float32) for counts in (origins, destinations))
    return EdgeStatistics(length_m, network.shapes.offsets, *features)


@njit(cache=True, nogil=True)
def _snap_points(
    grid: SegmentGrid,
    statistics: EdgeStatistics,
    penalties: FloatArray,
    weights: FloatArray,
    lateral_offsets_m: FloatArray,
    x_m: FloatArray,
    y_m: FloatArray,
    constraints: FloatArray,
    is_origin: bool,
) -> tuple[IntArray, IntArray, FloatArray, FloatArray]:
    """Returns the offsets, the edges, the last six fields of `Candidates` as columns, and the features.

    The columns of `constraints` are the maximum distance, the bearing, its range, and the trip's bearing.
    """
    capacity = MAX_CANDIDATES * len(x_m) + 1
    offsets, edges = np.zeros(len(x_m) + 1, np.int64), np.empty(capacity, np.int32)
    columns, features = np.empty((capacity, 6)), np.empty((capacity, _FEATURE_COUNT), np.float32)
    nearby = np.empty(_MAX_NEARBY_EDGES, np.int32), np.empty(_MAX_NEARBY_EDGES), np.empty(_MAX_NEARBY_EDGES)
    nearby_edges, distances_m, fractions = nearby
    edge_features = statistics.origin_features if is_origin else statistics.destination_features
    for point in range(len(x_m)):
        first = end = offsets[point]
        count = _find_nearby_edges(
            grid, statistics, penalties, x_m[point], y_m[point], constraints[point], is_origin, *nearby
        )
        for index in range(count):
            edge, fraction, distance_m = nearby_edges[index], fractions[index], distances_m[index]
            snapped_x_m, snapped_y_m, east, north = _locate_on_edge(grid, statistics.first_point, edge, fraction)
            right_m = (x_m[point] - snapped_x_m) * north - (y_m[point] - snapped_y_m) * east
            # The row after the point's candidates is scratch space.
            row = features[end]
            row[0], row[1], row[2] = np.log1p((distance_m / 3) ** 2), np.log1p((distance_m / 15) ** 2), distance_m / 10
            row[3] = compute_bearing_mismatch(constraints[point, 1], east, north)
            row[4], row[5] = min(max(right_m / 5, -1.0), 1.0), fraction <= 0 or fraction >= 1
            row[6] = np.log1p(((right_m - (lateral_offsets_m[edge] if len(lateral_offsets_m) else 0.0)) / 4) ** 2)
            row[7] = compute_bearing_mismatch(constraints[point, 3], east, north)
            for feature in range(_FIRST_EDGE_FEATURE, _FEATURE_COUNT):
                row[feature] = edge_features[edge, feature - _FIRST_EDGE_FEATURE]
            cost = 0.0
            for feature in range(_FEATURE_COUNT):
                cost += weights[feature] * row[feature]
            slot = end
            if end - first == MAX_CANDIDATES:
                slot = first + np.argmax(columns[first:end, 4])
                if cost >= columns[slot, 4]:
                    continue
                for feature in range(_FEATURE_COUNT):
                    features[slot, feature] = row[feature]
            else:
                end += 1
            edges[slot], columns[slot, 0], columns[slot, 1] = edge, fraction, snapped_x_m
            columns[slot, 2], columns[slot, 3], columns[slot, 4] = snapped_y_m, distance_m, cost
            columns[slot, 5] = row[BEARING_FEATURE]
        offsets[point + 1] = end
    return offsets, edges[: offsets[-1]], columns[: offsets[-1]], features[: offsets[-1]]


@njit(cache=True, _nrt=False)
def _find_nearby_edges(
    grid: SegmentGrid,
    statistics: EdgeStatistics,
    penalties: FloatArray,
    x_m: float,
    y_m: float,
    constraint: FloatArray,
    is_origin: bool,
    edges: IntArray,
    distances_m: FloatArray,
    fractions: FloatArray,
) -> int:
    """Fills the last three arrays with the allowed edges within `_MARGIN_M` of the nearest, and returns their count."""
    limit_m, bearing, bearing_range = constraint[0], constraint[1], constraint[2]
    max_mismatch = 1 - np.cos(np.radians(bearing_range)) + 1e-9
    radius_m = min(_MARGIN_M + 15, limit_m)
    while True:
        count, nearest_m, nearest_drivable_m = 0, np.inf, np.inf
        for index in range(find_edges_in_radius(grid, x_m, y_m, radius_m, edges, distances_m, fractions)):
            edge, fraction = edges[index], fractions[index]
            if edge >= len(statistics.length_m) or (len(penalties) and penalties[edge] == np.inf):
                continue
            if max_mismatch < 2:
                _, _, east, north = _locate_on_edge(grid, statistics.first_point, edge, fraction)
                if compute_bearing_mismatch(bearing, east, north) > max_mismatch:
                    continue
            nearest_m = min(nearest_m, distances_m[index])
            if _is_drivable(statistics.length_m[edge], fraction, is_origin):
                nearest_drivable_m = min(nearest_drivable_m, distances_m[index])
            edges[count], distances_m[count], fractions[count] = edge, distances_m[index], fraction
            count += 1
        if nearest_m + _MARGIN_M <= radius_m or radius_m >= limit_m:
            break
        radius_m = min(nearest_m + _MARGIN_M if count else 3 * radius_m, limit_m)
    # An origin at the end of an edge duplicates the edges that leave that node, and a destination likewise.
    # Such a candidate is kept only if nothing as near replaces it.
    kept_count = 0
    for index in range(count):
        is_distinct = _is_drivable(statistics.length_m[edges[index]], fractions[index], is_origin)
        is_needed = is_distinct or distances_m[index] + TIE_M < nearest_drivable_m
        if is_needed and distances_m[index] <= nearest_m + _MARGIN_M:
            edges[kept_count], fractions[kept_count] = edges[index], fractions[index]
            distances_m[kept_count] = distances_m[index]
            kept_count += 1
    return kept_count


@njit(cache=True, inline="always")
def _is_drivable(length_m: float, fraction: float, is_origin: bool) -> bool:
    return length_m * (1 - fraction if is_origin else fraction) > _NODE_TOLERANCE_M


@njit(cache=True, _nrt=False)
def _locate_on_edge(
    grid: SegmentGrid, first_point: IntArray, edge: int, fraction: float
) -> tuple[float, float, float, float]:
    """The position in metres, and the east and north components of the edge's unit direction there."""
    point, ratio = find_segment(first_point, grid.point_fractions, edge, fraction)
    east_m, north_m = grid.x_m[point + 1] - grid.x_m[point], grid.y_m[point + 1] - grid.y_m[point]
    length_m = max(np.sqrt(east_m**2 + north_m**2), 1e-9)
    return grid.x_m[point] + ratio * east_m, grid.y_m[point] + ratio * north_m, east_m / length_m, north_m / length_m


@njit(cache=True, _nrt=False)
def compute_bearing_mismatch(bearing: float, east: float, north: float) -> float:
    """From 0 if the unit direction equals `bearing` to 2 if it is opposite. 0 if `bearing` is not finite."""
    if not np.isfinite(bearing):
        return 0.0
    return 1 - np.sin(np.radians(bearing)) * east - np.cos(np.radians(bearing)) * north
