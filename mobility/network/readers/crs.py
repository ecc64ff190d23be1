"""Transforms coordinates to WGS84."""

import numpy as np

from mobility.errors import CoordinateError
from mobility.geo.geodesy import is_valid_lon_lat
from mobility.kernels.arrays import FloatArray
from mobility.network.readers.options import format_option_hint

# Without a declared CRS, a larger extent is more likely in metres than in degrees.
_MAX_UNDECLARED_EXTENT_DEG = 10


def transform_to_wgs84(points: FloatArray, crs: object, origin: str) -> FloatArray:
    """Takes rows of x and y, and any CRS that pyproj accepts, or None. A point without coordinates stays NaN."""
    # PROJ is slow to load, and only these readers need it.
    from pyproj import Transformer
    from pyproj.exceptions import ProjError

    hint = f"To declare the CRS, {format_option_hint('crs=...', '--crs EPSG:NUMBER')}."
    has_coordinates = ~np.isnan(points).any(axis=1)
    if crs is not None:
        try:
            points = np.column_stack(Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(*points.T))
        except ProjError:
            raise CoordinateError(
                f"{origin}: the CRS {str(crs)[:60]!r} cannot be transformed to WGS84. {hint}"
            ) from None
    located = points[has_coordinates]
    is_too_wide = crs is None and len(located) and np.ptp(located, axis=0).max() > _MAX_UNDECLARED_EXTENT_DEG
    if is_too_wide or not is_valid_lon_lat(*located.T).all():
        reason = "has coordinates outside its CRS" if crs else "declares no CRS, and its coordinates are not degrees"
        raise CoordinateError(f"{origin} {reason}. {hint}")
    return points
