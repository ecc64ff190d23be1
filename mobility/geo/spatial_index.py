"""A uniform grid index of edge geometry, for radius and nearest-edge queries."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    Ragged,
    compute_offsets,
    ensure_capacity,
    make_read_only,
)
from mobility.kernels.prefetch import prefetch

_MIN_CELL_SIZE_M = 100.0
_MAX_CELL_COUNT = 4_000_000
# A cell lists runs of consecutive segments, which share cache lines.
_PREFETCH_STRIDE = 3
_INITIAL_RADIUS_M = 25.0
_MAX_TIED_EDGES = 32


class SegmentGrid(NamedTuple):
    """Square cells, each listing the straight segments that cross it. Segment `i` joins points `i` and `i + 1`."""

    west_m: float
    south_m: float
    cell_size_m: float
    column_count: int
    row_count: int
    cell_offsets: IntArray
    segments: IntArray
    # The remaining arrays have one item for each shape point.
    x_m: FloatArray
    y_m: FloatArray
    point_edges: IntArray
    # The point's position along its edge, from 0 to 1.
    point_fractions: FloatArray


def build_segment_grid(offsets: IntArray, x_m: FloatArray, y_m: FloatArray) -> SegmentGrid:
    """Indexes polylines. Edge `e` consists of the points `offsets[e] : offsets[e + 1]`."""
    point_edges = Ragged(offsets, x_m).row_indices.astype(np.int32)
    is_segment = point_edges[1:] == point_edges[:-1]
    along_m = np.append(0, np.cumsum(np.hypot(np.diff(x_m), np.diff(y_m)) * is_segment))
    along_m -= along_m[offsets[:-1]][point_edges]
    fractions = along_m / np.maximum(along_m[offsets[1:] - 1], 1e-9)[point_edges]

    west_m, south_m, width_m, height_m = x_m.min(), y_m.min(), np.ptp(x_m), np.ptp(y_m)
    cell_size_m = float(max(_MIN_CELL_SIZE_M, np.sqrt(width_m * height_m / _MAX_CELL_COUNT)))
    column_count, row_count = int(width_m / cell_size_m) + 1, int(height_m / cell_size_m) + 1
    cells, segments = _rasterize_segments(
        (x_m - west_m) / cell_size_m, (y_m - south_m) / cell_size_m, is_segment, column_count, row_count
    )
    cell_offsets = compute_offsets(np.bincount(cells, minlength=column_count * row_count))
    segments = segments[np.argsort(cells, kind="stable")]
    extent = float(west_m), float(south_m), cell_size_m, column_count, row_count
    return make_read_only(SegmentGrid(*extent, cell_offsets, segments, x_m, y_m, point_edges, fractions))


@njit(cache=True)
def _rasterize_segments(
    x: FloatArray, y: FloatArray, is_segment: BoolArray, column_count: int, row_count: int
) -> tuple[IntArray, IntArray]:
    """Returns every pair of a cell and a segment that crosses it. `x` and `y` are in units of cells."""
    cells, segments, pair_count = np.empty(len(x), np.int64), np.empty(len(x), np.int32), 0
    for segment in np.flatnonzero(is_segment):
        left, right = (segment, segment + 1) if x[segment] <= x[segment + 1] else (segment + 1, segment)
        for column in range(int(x[left]), min(int(x[right]), column_count - 1) + 1):
            entry_y, exit_y = y[left], y[right]
            if x[right] > x[left]:
                slope = (y[right] - y[left]) / (x[right] - x[left])
                entry_y = y[left] + slope * (max(x[left], column) - x[left])
                exit_y = y[left] + slope * (min(x[right], column + 1) - x[left])
            for row in range(max(int(min(entry_y, exit_y)), 0), min(int(max(entry_y, exit_y)), row_count - 1) + 1):
                cells, segments = ensure_capacity(cells, pair_count + 1), ensure_capacity(segments, pair_count + 1)
                cells[pair_count], segments[pair_count] = row * column_count + column, segment
                pair_count += 1
    return cells[:pair_count], segments[:pair_count]


@njit(cache=True, inline="always")
def _compute_cell_range(
    centre_m: float, radius_m: float, origin_m: float, cell_size_m: float, cell_count: int
) -> tuple[int, int]:
    """The half-open range of cells along one axis that lie within `radius_m` of `centre_m`."""
    start = min(max((centre_m - radius_m - origin_m) / cell_size_m, 0.0), cell_count)
    end = min(max((centre_m + radius_m - origin_m) / cell_size_m + 1, 0.0), cell_count)
    return int(start), int(end)


@njit(cache=True, forceinline=True, _nrt=False)
def project_onto_segment(grid: SegmentGrid, segment: int, x_m: float, y_m: float) -> tuple[float, float]:
    """Returns the squared distance to the segment's nearest point, and that point's fraction of the segment."""
    east_m, north_m = grid.x_m[segment + 1] - grid.x_m[segment], grid.y_m[segment + 1] - grid.y_m[segment]
    dx_m, dy_m = x_m - grid.x_m[segment], y_m - grid.y_m[segment]
    fraction = min(max((dx_m * east_m + dy_m * north_m) / max(east_m * east_m + north_m * north_m, 1e-12), 0.0), 1.0)
    return (dx_m - fraction * east_m) ** 2 + (dy_m - fraction * north_m) ** 2, fraction


@njit(cache=True, forceinline=True, _nrt=False)
def find_segment(offsets: IntArray, point_fractions: FloatArray, edge: int, fraction: float) -> tuple[int, float]:
    """Returns the segment at `fraction` of `edge`, and that position's fraction of the segment."""
    segment = offsets[edge]
    while segment + 2 < offsets[edge + 1] and (
        point_fractions[segment + 1] < fraction or point_fractions[segment + 1] == 0
    ):
        segment += 1
    segment_span = max(point_fractions[segment + 1] - point_fractions[segment], 1e-12)
    return segment, min(max((fraction - point_fractions[segment]) / segment_span, 0.0), 1.0)


@njit(cache=True, forceinline=True, _nrt=False)
def _prefetch_segments(grid: SegmentGrid, segments: IntArray) -> None:
    for segment in segments[::_PREFETCH_STRIDE]:
        prefetch(grid.x_m, segment)
        prefetch(grid.y_m, segment)
        prefetch(grid.point_edges, segment)
        prefetch(grid.point_fractions, segment)


@njit(cache=True)
def find_edges_in_radius(
    grid: SegmentGrid,
    x_m: float,
    y_m: float,
    radius_m: float,
    edges: IntArray,
    distances_m: FloatArray,
    fractions: FloatArray,
) -> int:
    """Writes the nearest point of each edge within `radius_m` to the three output arrays, and returns the count.

    The results are unordered. If they exceed the arrays' capacity, the nearest are kept.
    """
    first_column, end_column = _compute_cell_range(x_m, radius_m, grid.west_m, grid.cell_size_m, grid.column_count)
    first_row, end_row = _compute_cell_range(y_m, radius_m, grid.south_m, grid.cell_size_m, grid.row_count)
    for row in range(first_row, end_row):
        cell = row * grid.column_count
        _prefetch_segments(
            grid, grid.segments[grid.cell_offsets[cell + first_column] : grid.cell_offsets[cell + end_column]]
        )
    edge_count = 0
    for row in range(first_row, end_row):
        cell = row * grid.column_count
        for entry in range(grid.cell_offsets[cell + first_column], grid.cell_offsets[cell + end_column]):
            segment = grid.segments[entry]
            squared_distance, segment_fraction = project_onto_segment(grid, segment, x_m, y_m)
            if squared_distance > radius_m * radius_m:
                continue
            slot = 0
            while slot < edge_count and edges[slot] != grid.point_edges[segment]:
                slot += 1
            if slot == len(edges):
                slot = int(np.argmax(distances_m))
            elif slot == edge_count:
                distances_m[slot] = np.inf
                edge_count += 1
            if np.sqrt(squared_distance) < distances_m[slot]:
                edges[slot], distances_m[slot] = grid.point_edges[segment], np.sqrt(squared_distance)
                start_fraction, end_fraction = grid.point_fractions[segment], grid.point_fractions[segment + 1]
                fractions[slot] = start_fraction + segment_fraction * (end_fraction - start_fraction)
    return edge_count


@njit(cache=True, nogil=True)
def compute_edge_distances_m(grid: SegmentGrid, x_m: FloatArray, y_m: FloatArray, limit_m: float) -> FloatArray:
    """Each point's distance to its nearest edge, or infinity if that exceeds `limit_m`."""
    distances_m = np.empty(len(x_m))
    for point in range(len(x_m)):
        x, y, min_squared_distance = x_m[point], y_m[point], np.inf
        first_column, end_column = _compute_cell_range(x, limit_m, grid.west_m, grid.cell_size_m, grid.column_count)
        first_row, end_row = _compute_cell_range(y, limit_m, grid.south_m, grid.cell_size_m, grid.row_count)
        for row in range(first_row, end_row):
            cell = row * grid.column_count
            for entry in range(grid.cell_offsets[cell + first_column], grid.cell_offsets[cell + end_column]):
                squared_distance, _ = project_onto_segment(grid, grid.segments[entry], x, y)
                min_squared_distance = min(min_squared_distance, squared_distance)
        distances_m[point] = np.sqrt(min_squared_distance) if min_squared_distance <= limit_m**2 else np.inf
    return distances_m


@njit(cache=True)
def find_nearest_edges(
    grid: SegmentGrid, x_m: FloatArray, y_m: FloatArray, limit_m: float, tie_m: float
) -> tuple[IntArray, IntArray, FloatArray]:
    """Finds each point's nearest edge within `limit_m`, and all edges that are at most `tie_m` further away.

    Returns the offsets of each point's results, the edges, and the point's fraction of each edge.
    """
    edges = np.empty(_MAX_TIED_EDGES, np.int32)
    distances_m, fractions = np.empty(_MAX_TIED_EDGES), np.empty(_MAX_TIED_EDGES)
    offsets = np.zeros(len(x_m) + 1, np.int64)
    result_edges, result_fractions, result_count = np.empty(len(x_m), np.int32), np.empty(len(x_m)), 0
    for point in range(len(x_m)):
        radius_m, edge_count, min_distance_m = min(_INITIAL_RADIUS_M, limit_m), 0, np.inf
        while True:
            edge_count = find_edges_in_radius(
                grid, x_m[point], y_m[point], radius_m + tie_m, edges, distances_m, fractions
            )
            min_distance_m = distances_m[:edge_count].min() if edge_count else np.inf
            if min_distance_m <= radius_m or radius_m >= limit_m:
                break
            radius_m = min(3 * radius_m, limit_m)
        result_edges = ensure_capacity(result_edges, result_count + edge_count)
        result_fractions = ensure_capacity(result_fractions, result_count + edge_count)
        for slot in range(edge_count):
            if min_distance_m <= limit_m and distances_m[slot] <= min_distance_m + tie_m:
                result_edges[result_count], result_fractions[result_count] = edges[slot], fractions[slot]
                result_count += 1
        offsets[point + 1] = result_count
    return offsets, result_edges[:result_count], result_fractions[:result_count]
