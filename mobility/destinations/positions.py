"""Coordinates of stays: Cartesian positions, their Fourier features, and H3 cells."""

import h3
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.destinations.examples import replace_column
from mobility.geo.geodesy import EARTH_RADIUS_M, is_valid_lon_lat
from mobility.kernels.arrays import FloatArray
from mobility.tables.columns import get_floats

FREQUENCY_COUNT = 32


def compute_positions_km(lon: FloatArray, lat: FloatArray) -> FloatArray:
    """[points, 3]: float32 coordinates from the Earth's centre, or NaN for a point that is missing or invalid."""
    lon, lat = np.radians(np.where(is_valid_lon_lat(lon, lat), (lon, lat), np.nan))
    unit_vectors = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=1)
    return (unit_vectors * (EARTH_RADIUS_M / 1000)).astype(np.float32)


def read_positions_km(stays: pa.Table) -> FloatArray:
    if "lon" not in stays.column_names:
        return np.full((stays.num_rows, 3), np.nan, np.float32)
    return compute_positions_km(get_floats(stays, "lon"), get_floats(stays, "lat"))


def convert_to_degrees(positions_km: FloatArray) -> FloatArray:
    """[points, 2]: longitude and latitude."""
    x, y, z = positions_km.astype(np.float64).T
    return np.degrees(np.stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))], axis=1))


def compute_distances_km(first_km: FloatArray, second_km: FloatArray) -> FloatArray:
    """Chord lengths, which are close to great-circle distances and have the same order."""
    differences = first_km - second_km
    return np.sqrt(np.einsum("...x,...x->...", differences, differences))


def draw_frequencies(move_scale_km: float, rng: np.random.Generator) -> FloatArray:
    """[3, FREQUENCY_COUNT]: random directions, in radians per km, that resolve from half a typical move to 16."""
    scales_km = move_scale_km * np.geomspace(0.5, 16, FREQUENCY_COUNT)
    return (rng.standard_normal((3, FREQUENCY_COUNT)) / scales_km).astype(np.float32)


def assign_cells(stays: pa.Table, resolution: int) -> pa.Table:
    """Gives each stay that has coordinates and no `city_id` the id of its H3 cell, as text."""
    lon, lat = get_floats(stays, "lon"), get_floats(stays, "lat")
    city_ids = stays["city_id"].combine_chunks().cast(pa.string())
    mask = is_valid_lon_lat(lon, lat) & city_ids.is_null().to_numpy(zero_copy_only=False)
    # h3 has no array interface.
    cells = pa.array(np.frompyfunc(h3.latlng_to_cell, 3, 1)(lat[mask], lon[mask], resolution), pa.string())
    return replace_column(stays, "city_id", pc.replace_with_mask(city_ids, pa.array(mask), cells))


def compute_cell_centres(cells: pa.Array) -> FloatArray:
    """[cells, 2]: longitude and latitude, or NaN for an id that is not an H3 cell."""
    centres = [h3.cell_to_latlng(cell)[::-1] if h3.is_valid_cell(cell) else (np.nan, np.nan) for cell in cells.tolist()]
    return np.array(centres).reshape(-1, 2)


def ensure_city_column(stays: pa.Table) -> pa.Table:
    """Adds a null `city_id` to stays that have only coordinates."""
    if "city_id" in stays.column_names:
        return stays
    return stays.append_column("city_id", pa.nulls(stays.num_rows, pa.int64()))
