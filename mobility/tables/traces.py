"""GPS whose positions are geometries: Porto's POLYLINE, lists of coordinates, and WKT or WKB points and lines."""

from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concatenate_ranges
from mobility.tables.columns import Kind, convert_column, flatten_lists, to_ragged
from mobility.tables.geometries import parse_geometries
from mobility.tables.values import BadValueError, ParseContext, keep_where, match_regex, parse_numbers, to_mask

_LIST_OF_TIMES = r"^\s*\[|^[\d.]+(\s*,\s*[\d.]+){2}|^\d{9,}(\.\d+)?\s*,\s*\d{9}"
_POINT, _LINESTRING, _MULTILINESTRING = 0, 1, 5


class ParsedTraces(NamedTuple):
    """Row `i` has the next `sizes[i]` points."""

    sizes: IntArray
    lon: FloatArray
    lat: FloatArray
    are_lines: bool = True


def parse_traces(column: pa.Array, metadata: dict[bytes, bytes] | None, context: ParseContext) -> ParsedTraces:
    """Points in WGS84, from the CRS in the table's GeoParquet `metadata`. An invalid row has none."""
    is_json = column.type == pa.string() and 2 * match_regex(column, r"^\s*\[").true_count > len(column.drop_null())
    parse = _parse_lists if pa.types.is_nested(column.type) else _parse_json if is_json else _parse_geometries
    (sizes, lon, lat, are_lines), valid = parse(column)
    valid[np.searchsorted(compute_offsets(sizes), np.flatnonzero(~np.isfinite(lon + lat)), "right") - 1] = False
    reason = "is not a point or a line like [[lon, lat], [lon, lat]] or LINESTRING (0 0, 1 1)."
    context.require(valid | to_mask(column.is_null()), column, reason)
    if not valid.all():
        sizes, lon, lat = sizes * valid, lon[np.repeat(valid, sizes)], lat[np.repeat(valid, sizes)]
    crs = orjson.loads((metadata or {}).get(b"geo", b"{}")).get("columns", {}).get(context.input_name, {}).get("crs")
    if crs not in (None, "EPSG:4326"):
        # pyproj is slow to import, and WGS84 does not need it.
        from pyproj import Transformer
        from pyproj.exceptions import ProjError

        try:
            lon, lat = Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(lon, lat)
        except ProjError as error:
            raise BadValueError(f"its CRS cannot be converted to WGS84 ({error!s:.100}).") from None
    return ParsedTraces(sizes, lon, lat, are_lines)


def parse_point_times(column: pa.Array, sizes: IntArray, interval_s: float, context: ParseContext) -> FloatArray:
    """The time of each point, from a list for each row, or else from the row's start time and `interval_s`."""
    offsets = compute_offsets(sizes)
    if not (column.type.num_fields or (column.type == pa.string() and match_regex(column, _LIST_OF_TIMES).true_count)):
        start_s = convert_column(column, Kind.TIME, context).to_numpy(zero_copy_only=False)
        return np.repeat(start_s, sizes) + interval_s * (np.arange(offsets[-1]) - np.repeat(offsets[:-1], sizes))
    lists, time_s = to_ragged(convert_column(column, Kind.TIME_LIST, context)), np.full(offsets[-1], np.nan)
    aligned = lists.sizes == sizes
    context.require(aligned | (lists.sizes == 0) | (sizes == 0), column, "does not have one time for each point.")
    time_s[np.repeat(aligned, sizes)] = lists.values[np.repeat(aligned, lists.sizes)]
    return time_s


def _parse_json(column: pa.Array) -> tuple[ParsedTraces, BoolArray]:
    """Splits `[[x,y],[x,y]]` at its commas, which is several times faster than a JSON parser."""
    text = pc.ascii_trim_whitespace(column)
    if match_regex(text, r"^\[\s*\[[^][,]*,[^][,]*,").true_count:
        # Drops elevations.
        text = pc.replace_substring_regex(text, r"(\[[^][,]*,[^][,]*),[^][]*\]", r"\1]")
    offsets, items = flatten_lists(pc.split_pattern(keep_where(pc.invert(match_regex(text, r"^\[\s*\]$")), text), ","))
    sizes = np.diff(offsets) // 2
    valid = to_mask(pc.ends_with(text, "]")) & (np.diff(offsets) % 2 == 0)
    valid &= pc.count_substring(text, "]").fill_null(0).to_numpy() == sizes + 1
    values = parse_numbers(pc.ascii_trim(items, '[]" \r\n\t'), ParseContext()).to_numpy(zero_copy_only=False)
    values = values if valid.all() else values[concatenate_ranges(offsets[:-1], 2 * sizes)]
    return ParsedTraces(sizes, values[::2], values[1::2]), valid


def _parse_lists(column: pa.Array) -> tuple[ParsedTraces, BoolArray]:
    offsets, points = flatten_lists(column)
    starts, values = flatten_lists(points)
    numbers = np.append(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), [np.nan, np.nan])
    lon_indices = np.where(np.diff(starts) >= 2, starts[:-1], len(values))
    return ParsedTraces(np.diff(offsets), numbers[lon_indices], numbers[lon_indices + 1]), np.ones(len(column), bool)


def _parse_geometries(column: pa.Array) -> tuple[ParsedTraces, BoolArray]:
    if column.type == pa.binary() and pc.equal(pc.binary_length(column), 21).true_count == len(column) > 0:
        # Little-endian 2D points have one layout, and need no GEOS object each.
        points = np.frombuffer(pc.binary_slice(column, 0, 21).buffers()[2], "u1,<u4,<f8,<f8", len(column))
        if (points["f0"] == 1).all() and (valid := points["f1"] == 1).all():
            return ParsedTraces(valid.astype(np.int64), points["f2"].copy(), points["f3"].copy(), False), valid
    geometries = parse_geometries(column)
    types = shapely.get_type_id(geometries)
    lon, lat = shapely.get_coordinates(geometries).T
    traces = ParsedTraces(
        shapely.get_num_coordinates(geometries), lon, lat, _POINT not in types or _LINESTRING in types
    )
    return traces, np.isin(types, (_POINT, _LINESTRING, _MULTILINESTRING))
