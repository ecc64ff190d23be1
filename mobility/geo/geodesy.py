"""Great-circle distances, and a local map projection, on a spherical Earth."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from mobility.kernels.arrays import BoolArray, FloatArray

EARTH_RADIUS_M = 6_371_008.8


def compute_haversine_m(lon_a: FloatArray, lat_a: FloatArray, lon_b: FloatArray, lat_b: FloatArray) -> FloatArray:
    lat_a, lat_b = np.radians(lat_a), np.radians(lat_b)
    lon_term = np.sin(np.radians(lon_b - lon_a) / 2) ** 2 * np.cos(lat_a) * np.cos(lat_b)
    return 2 * EARTH_RADIUS_M * np.arcsin(np.sqrt(np.minimum(np.sin((lat_b - lat_a) / 2) ** 2 + lon_term, 1)))


@register_jitable
def is_valid_lon_lat(lon: FloatArray, lat: FloatArray) -> BoolArray:
    """Which points are within the range of WGS84 degrees. False for NaN. A kernel may call it with scalars."""
    return (np.abs(lon) <= 180) & (np.abs(lat) <= 90)


class Projection(NamedTuple):
    """A stereographic projection to metres. It is conformal at any latitude and across the antimeridian.

    Its scale error is +0.15% at 500 km from the centre.
    """

    # The rows are the unit vectors east, north and up at the centre, in Earth-centred coordinates.
    axes: FloatArray

    @classmethod
    def from_points(cls, lon: FloatArray, lat: FloatArray) -> Projection:
        """The projection centred on the points' centroid."""
        x, y, z = np.mean(_compute_unit_vectors(lon, lat), axis=1)
        lon_rad, lat_rad = np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))
        east = [-np.sin(lon_rad), np.cos(lon_rad), 0]
        north = [-np.sin(lat_rad) * np.cos(lon_rad), -np.sin(lat_rad) * np.sin(lon_rad), np.cos(lat_rad)]
        up = [np.cos(lat_rad) * np.cos(lon_rad), np.cos(lat_rad) * np.sin(lon_rad), np.sin(lat_rad)]
        return cls(np.array([east, north, up]))

    def to_metres(self, lon: FloatArray, lat: FloatArray) -> tuple[FloatArray, FloatArray]:
        return project_to_metres(self.axes, lon, lat)

    def to_degrees(self, x_m: FloatArray, y_m: FloatArray) -> tuple[FloatArray, FloatArray]:
        east, north = x_m / EARTH_RADIUS_M, y_m / EARTH_RADIUS_M
        x, y, z = np.einsum("ij,in->jn", self.axes, np.stack([east, north, 1 - (east**2 + north**2) / 4]))
        return np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))


@register_jitable
def project_to_metres(axes: FloatArray, lon: FloatArray, lat: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Implements `Projection.to_metres`. A kernel may call it with scalar `lon` and `lat`."""
    x, y, z = _compute_unit_vectors(lon, lat)
    east = axes[0, 0] * x + axes[0, 1] * y
    north = axes[1, 0] * x + axes[1, 1] * y + axes[1, 2] * z
    up = axes[2, 0] * x + axes[2, 1] * y + axes[2, 2] * z
    scale = 2 * EARTH_RADIUS_M / np.maximum(1 + up, 1e-12)
    return east * scale, north * scale


@register_jitable
def _compute_unit_vectors(lon: FloatArray, lat: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    lon, lat = np.radians(lon), np.radians(lat)
    cos_lat = np.cos(lat)
    return cos_lat * np.cos(lon), cos_lat * np.sin(lon), np.sin(lat)
