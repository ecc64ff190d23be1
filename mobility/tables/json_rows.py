"""Result tables as JSON, for HTTP answers and GeoJSON files."""

from itertools import pairwise
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.kernels.arrays import ObjectArray
from mobility.tables.columns import combine_chunks

Row = dict[str, Any]


def to_json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def to_json_rows(table: pa.Table) -> list[Row]:
    """Results as objects for `to_json`. Times become ISO 8601, in UTC if they have a zone, and WKB becomes GeoJSON."""
    names = table.schema.names
    columns = [_to_json_values(combine_chunks(column)) for column in table.columns]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def to_geojson(shapes: ObjectArray) -> list[Any]:
    """Shapely geometries, or None, as GeoJSON for `to_json`."""
    return [shape and orjson.Fragment(shape) for shape in shapely.to_geojson(shapes)]


def _to_json_values(column: pa.Array) -> Any:
    if pa.types.is_list(column.type):
        offsets, flat = column.offsets.to_numpy(), column.values
        values = flat.to_numpy() if pa.types.is_integer(flat.type) else _to_json_values(flat)
        return [values[first:end] for first, end in pairwise(offsets.tolist())]
    if pa.types.is_timestamp(column.type):
        suffix = "Z" if column.type.tz else ""
        # Many times faster than `strftime`.
        text = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
        column = pc.binary_join_element_wise(pc.binary_replace_slice(text, 10, 11, "T"), suffix, "")
    elif column.type == pa.binary():
        return to_geojson(shapely.from_wkb(column.to_numpy(zero_copy_only=False)))
    return column.to_pylist()
