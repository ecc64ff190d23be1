"""GCJ-02, the coordinates that maps of China must use. They lie some hundreds of metres from WGS84."""

import numpy as np

from mobility.kernels.arrays import BoolArray, FloatArray

# Krasovsky's ellipsoid.
_SEMI_MAJOR_AXIS_M, _ECCENTRICITY_SQUARED = 6_378_245.0, 0.006693421622965943
_WEST, _EAST, _SOUTH, _NORTH = 72.004, 137.8347, 0.8293, 55.8271
# The offset changes so slowly that each iteration gains two digits.
_ITERATIONS = 3


def is_near_china(lon: FloatArray, lat: FloatArray) -> BoolArray:
    """Elsewhere, GCJ-02 is WGS84."""
    return (lon >= _WEST) & (lon <= _EAST) & (lat >= _SOUTH) & (lat <= _NORTH)


def to_gcj02(lon: FloatArray, lat: FloatArray) -> tuple[FloatArray, FloatArray]:
    inside = is_near_china(lon, lat)
    points = np.stack([lon, lat])
    points[:, inside] += _compute_offset(*points[:, inside])
    return points[0], points[1]


def from_gcj02(lon: FloatArray, lat: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The inverse, to within a centimetre."""
    inside = is_near_china(lon, lat)
    points = np.stack([lon, lat])
    shifted = estimate = points[:, inside]
    for _ in range(_ITERATIONS):
        estimate = shifted - _compute_offset(*estimate)
    points[:, inside] = estimate
    return points[0], points[1]


def _compute_offset(lon: FloatArray, lat: FloatArray) -> FloatArray:
    x, y = lon - 105, lat - 35

    def sum_sines(angle: FloatArray, *terms: tuple[float, float]) -> FloatArray:
        return (
            2
            / 3
            * np.sum([amplitude_m * np.sin(np.pi * frequency * angle) for amplitude_m, frequency in terms], axis=0)
        )

    shared_m, root = sum_sines(x, (20, 6), (20, 2)), np.sqrt(np.abs(x))
    east_m = 300 + x + 2 * y + 0.1 * (x * x + x * y + root) + shared_m
    east_m += sum_sines(x, (20, 1), (40, 1 / 3), (150, 1 / 12), (300, 1 / 30))
    north_m = -100 + 2 * x + 3 * y + 0.2 * (y * y + root) + 0.1 * x * y + shared_m
    north_m += sum_sines(y, (20, 1), (40, 1 / 3), (160, 1 / 12), (320, 1 / 30))
    radius_factor = 1 - _ECCENTRICITY_SQUARED * np.sin(np.radians(lat)) ** 2
    parallel_m = _SEMI_MAJOR_AXIS_M / np.sqrt(radius_factor) * np.cos(np.radians(lat))
    meridian_m = _SEMI_MAJOR_AXIS_M * (1 - _ECCENTRICITY_SQUARED) / radius_factor**1.5
    return np.degrees([east_m / parallel_m, north_m / meridian_m])
