"""Rejects GPS fixes or query endpoints that are offset, swapped, not in degrees, or outside the network's area."""

import logging
from typing import NamedTuple

import numpy as np

from mobility.errors import CoordinateError
from mobility.geo.geodesy import is_valid_lon_lat
from mobility.kernels.arrays import HASH_MULTIPLIER, BoolArray, FloatArray
from mobility.network.graph import Network
from mobility.network.offset_detection import (
    ALIGNED_ON_ROAD_SHARE,
    MIN_POINT_COUNT,
    ON_ROAD_DISTANCE_M,
    CoordinateOffset,
    OffsetCause,
    detect_offset,
)

_AREA_MARGIN_M = 1000.0
# An offset of half a block moves points onto other streets. Snapping and matching tolerate a smaller one.
_MIN_REJECTED_OFFSET_M = 50.0
_MAX_INSPECTED_POINT_COUNT, _SAMPLE_SIZE = 20_000, 400
# Cells of about 50 m.
_CELLS_PER_DEGREE = 2000

_CORRECTIONS = {
    OffsetCause.POINTS_IN_GCJ02: (
        "That is the offset of China's GCJ-02 datum. Convert the coordinates to WGS84, or read them with "
        '--datum gcj02 (datum="gcj02" in mobility.read_table).'
    ),
    OffsetCause.NETWORK_IN_GCJ02: (
        "Either WGS84 coordinates were converted from GCJ-02 in error (--datum gcj02), or the network is in GCJ-02 "
        "and must be converted to WGS84."
    ),
    OffsetCause.UNKNOWN: "The likely cause is another datum. Convert the coordinates and the network to WGS84.",
}


def check_coordinates(
    network: Network, lon: FloatArray, lat: FloatArray, snap_distances_m: FloatArray, source_name: str
) -> CoordinateOffset | None:
    """Runs `CoordinateSample.check`, unless the snap distances already show that it would find nothing.

    `snap_distances_m` is NaN or infinite for a point that was not snapped. Points with a NaN coordinate are ignored.
    """
    point_count = np.count_nonzero(np.isfinite(lon + lat))
    if np.count_nonzero(snap_distances_m <= ON_ROAD_DISTANCE_M) >= ALIGNED_ON_ROAD_SHARE * point_count:
        return None
    has_results = bool(np.isfinite(snap_distances_m).any())
    if has_results and point_count < MIN_POINT_COUNT:
        return None
    return CoordinateSample.from_points(network, lon, lat).check(network, source_name, has_results=has_results)


class CoordinateSample(NamedTuple):
    """A summary of points, of bounded size, that can be merged across batches. Large batches' counts are estimates."""

    # Points with two finite coordinates.
    point_count: float
    in_degrees_count: float
    inside_count: float
    inside_if_swapped_count: float
    # The lon and lat of one of the points, for error messages.
    example: tuple[float, float] | None
    # Rows of lon and lat inside the network's area, in hash order.
    points: FloatArray

    @classmethod
    def from_points(cls, network: Network, lon: FloatArray, lat: FloatArray) -> CoordinateSample:
        rows = np.flatnonzero(np.isfinite(lon) & np.isfinite(lat))
        if not len(rows):
            return cls(0, 0, 0, 0, None, np.empty((0, 2)))
        inspected_rows = rows[:: len(rows) // _MAX_INSPECTED_POINT_COUNT + 1]
        lon, lat = lon[inspected_rows], lat[inspected_rows]
        is_inside, median_row = _is_inside_area(network, lon, lat), np.argpartition(lon, len(lon) // 2)[len(lon) // 2]
        return cls(
            len(rows),
            len(rows) * float(is_valid_lon_lat(lon, lat).mean()),
            len(rows) * float(is_inside.mean()),
            len(rows) * float(_is_inside_area(network, lat, lon).mean()),
            (float(lon[median_row]), float(lat[median_row])),
            _sample_distinct_points(np.column_stack([lon, lat])[is_inside]),
        )

    def merge(self, other: CoordinateSample) -> CoordinateSample:
        return CoordinateSample(
            self.point_count + other.point_count,
            self.in_degrees_count + other.in_degrees_count,
            self.inside_count + other.inside_count,
            self.inside_if_swapped_count + other.inside_if_swapped_count,
            self.example or other.example,
            _sample_distinct_points(np.concatenate([self.points, other.points])),
        )

    def find_offset(self, network: Network) -> CoordinateOffset | None:
        return detect_offset(network, self.points[:, 0], self.points[:, 1])

    def check(self, network: Network, source_name: str, *, has_results: bool) -> CoordinateOffset | None:
        """Raises CoordinateError for an offset of 50 m or more. Logs a warning for a smaller one, and returns it.

        If the points gave no result and most lie outside the network's area, raises CoordinateError with the likely
        cause. Otherwise points outside it are valid: a network may cover only part of a feed.
        """
        if not has_results and 2 * self.inside_count < self.point_count:
            raise CoordinateError(f"{source_name}: {self._describe_area_mismatch(network)}")
        if offset := self.find_offset(network):
            message = f"{source_name}: {describe_offset(offset)}"
            if offset.length_m >= _MIN_REJECTED_OFFSET_M:
                raise CoordinateError(message)
            logging.getLogger(__name__).warning(message)
        return offset

    def _describe_area_mismatch(self, network: Network) -> str:
        example = "A typical point is at lon {:.5f}, lat {:.5f}".format(*self.example or ())
        if self.inside_if_swapped_count > self.inside_count:
            return f"{example}. Longitude and latitude appear to be swapped: exchange them."
        if 2 * self.in_degrees_count < self.point_count:
            return f"{example}, which is not in degrees. Convert the coordinates to WGS84."
        (lon,), (lat,) = network.projection.to_degrees(np.zeros(1), np.zeros(1))
        return (
            f"{example}, but the network is centred on lon {lon:.5f}, lat {lat:.5f}. The points appear to be from "
            "another city or area: use a network or model that covers them."
        )


def describe_offset(offset: CoordinateOffset) -> str:
    east_or_west, north_or_south = "east" if offset.east_m > 0 else "west", "north" if offset.north_m > 0 else "south"
    return (
        f"The coordinates are offset {abs(offset.east_m):.0f} m {east_or_west} and {abs(offset.north_m):.0f} m "
        f"{north_or_south} from the roads: {offset.on_road_share:.0%} are within {ON_ROAD_DISTANCE_M:.0f} m of a road, "
        f"and {offset.corrected_on_road_share:.0%} would be without the offset. {_CORRECTIONS[offset.cause]}"
    )


def _is_inside_area(network: Network, lon: FloatArray, lat: FloatArray) -> BoolArray:
    """Which points lie in the network's bounding box, extended by `_AREA_MARGIN_M`."""
    grid, (x_m, y_m) = network.segment_index, network.projection.to_metres(lon, lat)
    half_width_m, half_height_m = grid.column_count * grid.cell_size_m / 2, grid.row_count * grid.cell_size_m / 2
    return (
        is_valid_lon_lat(lon, lat)
        & (np.abs(x_m - grid.west_m - half_width_m) < half_width_m + _AREA_MARGIN_M)
        & (np.abs(y_m - grid.south_m - half_height_m) < half_height_m + _AREA_MARGIN_M)
    )


def _sample_distinct_points(points: FloatArray) -> FloatArray:
    """A bottom-k sample by cell hash: a parked vehicle counts once, and the cells do not depend on the batching."""
    columns, rows = np.floor((points.T + 180) * _CELLS_PER_DEGREE).astype(np.uint64)
    hashes = (columns << np.uint64(32) | rows) * HASH_MULTIPLIER
    hashes = (hashes ^ hashes >> np.uint64(32)) * HASH_MULTIPLIER
    return points[np.unique(hashes, return_index=True)[1][:_SAMPLE_SIZE]]
