"""Positions along edges, and the geometry of routes that pass through waypoints."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.geo.spatial_index import find_segment
from mobility.kernels.arrays import FloatArray, IntArray, Ragged, compute_offsets
from mobility.network.graph import Network, Shapes

_FRACTION_TOLERANCE = 1e-6


class Leg(NamedTuple):
    """Edge indices, driven from `start_fraction` of the first to `end_fraction` of the last."""

    edges: IntArray
    start_fraction: float
    end_fraction: float


class EdgePositions(NamedTuple):
    lon: FloatArray
    lat: FloatArray
    # The edge's direction there, in degrees clockwise from north.
    bearing: FloatArray


class LegGeometry(NamedTuple):
    """Many routes. A traversal is the part of one edge that one leg drives."""

    # Each route's range of legs, and each leg's range of traversals.
    route_offsets: IntArray
    leg_offsets: IntArray
    # For each traversal. Within a route, its last point is the next one's first.
    edges: IntArray
    start_fractions: FloatArray
    end_fractions: FloatArray
    first_point: IntArray
    last_point: IntArray
    # For each point: lon and lat, and the distance and time since its route began.
    points: FloatArray
    along_m: FloatArray
    along_s: FloatArray


def interpolate_positions(network: Network, edges: IntArray, fractions: FloatArray) -> EdgePositions:
    point_fractions = network.segment_index.point_fractions
    return EdgePositions(*_interpolate_positions(network.shapes, point_fractions, edges.astype(np.int64), fractions))


def concatenate_legs(legs: Sequence[Leg]) -> tuple[Ragged, FloatArray, FloatArray]:
    """The fields of a `PartialRoutes` with a route for each leg."""
    edges, start_fractions, end_fractions = zip(*legs, strict=True)
    offsets = compute_offsets(np.array(list(map(len, edges))))
    return (
        Ragged(offsets, np.concatenate(edges, dtype=np.int32)),
        np.array(start_fractions, float),
        np.array(end_fractions, float),
    )


def build_leg_geometry(network: Network, routes: Sequence[Sequence[Leg]], times_s: FloatArray) -> LegGeometry:
    """`times_s` has the time for the whole of each edge of each leg.

    A leg of several edges loses its first or last one if it drives nothing of it.
    """
    legs, start_fractions, end_fractions = concatenate_legs([leg for route in routes for leg in route])
    first, last = legs.offsets[:-1], legs.offsets[1:] - 1
    starts, ends, is_kept = np.zeros(len(times_s)), np.ones(len(times_s)), np.ones(len(times_s), bool)
    starts[first], ends[last] = start_fractions, end_fractions
    is_kept[first] = (first == last) | (start_fractions <= 1 - _FRACTION_TOLERANCE)
    is_kept[last[(last - first + is_kept[first] > 1) & (end_fractions < _FRACTION_TOLERANCE)]] = False
    (leg_offsets, edges), starts, ends = legs.filter_values(is_kept), starts[is_kept], ends[is_kept]
    route_offsets = compute_offsets(np.array(list(map(len, routes))))
    trace = trace_traversals(network, leg_offsets[route_offsets], edges, starts, ends, times_s[is_kept])
    return LegGeometry(route_offsets, leg_offsets, edges, starts, ends, *trace)


def trace_traversals(
    network: Network, offsets: IntArray, edges: IntArray, starts: FloatArray, ends: FloatArray, times_s: FloatArray
) -> tuple[IntArray, IntArray, FloatArray, FloatArray, FloatArray]:
    """The last five fields of `LegGeometry`, for the non-empty routes that `offsets` cuts out of the traversals."""
    edges, point_fractions = edges.astype(np.int64, copy=False), network.segment_index.point_fractions
    return _trace_traversals(
        network.shapes, point_fractions, offsets, edges, starts, ends, network.length_m[edges], times_s
    )


@njit(cache=True, inline="always")
def _interpolate_position(
    shapes: Shapes, point_fractions: FloatArray, edge: int, fraction: float
) -> tuple[float, float, float]:
    point, ratio = find_segment(shapes.offsets, point_fractions, edge, fraction)
    lon = shapes.lon[point] + ratio * ((shapes.lon[point + 1] - shapes.lon[point] + 180) % 360 - 180)
    east_m, north_m = shapes.x_m[point + 1] - shapes.x_m[point], shapes.y_m[point + 1] - shapes.y_m[point]
    return (
        lon - 360 * np.rint(lon / 360),
        shapes.lat[point] + ratio * (shapes.lat[point + 1] - shapes.lat[point]),
        np.degrees(np.arctan2(east_m, north_m)) % 360,
    )


@njit(cache=True)
def _interpolate_positions(
    shapes: Shapes, point_fractions: FloatArray, edges: IntArray, fractions: FloatArray
) -> FloatArray:
    positions = np.empty((3, len(edges)))
    for index in range(len(edges)):
        lon, lat, bearing = _interpolate_position(shapes, point_fractions, edges[index], fractions[index])
        positions[0, index], positions[1, index], positions[2, index] = lon, lat, bearing
    return positions


@njit(cache=True)
def _trace_traversals(
    shapes: Shapes,
    point_fractions: FloatArray,
    offsets: IntArray,
    edges: IntArray,
    starts: FloatArray,
    ends: FloatArray,
    lengths_m: FloatArray,
    times_s: FloatArray,
) -> tuple[IntArray, IntArray, FloatArray, FloatArray, FloatArray]:
    capacity = 0
    for edge in edges:
        capacity += shapes.offsets[edge + 1] - shapes.offsets[edge]
    first_point, last_point = np.empty(len(edges), np.int64), np.empty(len(edges), np.int64)
    points, along_m, along_s, last = np.empty((capacity, 2)), np.zeros(capacity), np.zeros(capacity), -1
    for route in range(len(offsets) - 1):
        last, first = last + 1, offsets[route]
        points[last, 0], points[last, 1], _ = _interpolate_position(
            shapes, point_fractions, edges[first], starts[first]
        )
        for traversal in range(first, offsets[route + 1]):
            edge, fraction, first_point[traversal] = edges[traversal], starts[traversal], last
            for point in range(shapes.offsets[edge] + 1, shapes.offsets[edge + 1]):
                is_end = point == shapes.offsets[edge + 1] - 1 or point_fractions[point] >= ends[traversal]
                if point_fractions[point] <= fraction and not is_end:
                    continue
                step = (ends[traversal] if is_end else point_fractions[point]) - fraction
                last, fraction = last + 1, fraction + step
                points[last, 0], points[last, 1] = shapes.lon[point], shapes.lat[point]
                along_m[last] = along_m[last - 1] + step * lengths_m[traversal]
                along_s[last] = along_s[last - 1] + step * times_s[traversal]
                if is_end:
                    lon, lat, _ = _interpolate_position(shapes, point_fractions, edge, ends[traversal])
                    points[last, 0], points[last, 1] = lon, lat
                    break
            last_point[traversal] = last
    return first_point, last_point, points[: last + 1], along_m[: last + 1], along_s[: last + 1]
