"""Validates a table or frame in memory, by the rules for files."""

import os
from functools import lru_cache
from typing import TYPE_CHECKING

import orjson
import pyarrow as pa

from mobility.errors import InputError
from mobility.storage.locations import Location
from mobility.tables.column_matching import DATE, TRACE, ZONE, Schema, match_columns, require_columns
from mobility.tables.columns import Kind, combine_chunks
from mobility.tables.options import DEFAULT_OPTIONS, ReadOptions
from mobility.tables.source import read_table
from mobility.tables.time_zones import TIME_ZONE_KEY, with_time_zone
from mobility.tables.times import convert_plain_times
from mobility.tables.validation import (
    MAX_DEGREES,
    Batch,
    infer_options,
    is_in_degrees,
    reject_unrecognized_times,
    validate_batch,
)

if TYPE_CHECKING:
    import pandas as pd

type TableSource = pa.Table | pd.DataFrame | str | os.PathLike[str] | Location

# Up to this many strings are checked faster in Python than by Arrow.
_MAX_SCANNED_ROWS = 1000
_STRING, _FLOAT = pa.string(), pa.float64()
_INTEGER_TYPES = (pa.int64(), pa.int32(), pa.uint64())
_INTEGER_TYPE_IDS = {data_type.id for data_type in _INTEGER_TYPES}
_TYPES_BY_ID = {data_type.id: data_type for data_type in (*_INTEGER_TYPES, _STRING, _FLOAT, pa.bool_())}
# The Arrow types that need no conversion.
_CONFORMED_TYPE_IDS = {Kind.ID: _INTEGER_TYPE_IDS, Kind.NUMBER: {_FLOAT.id}, Kind.FLAG: {pa.bool_().id}}


def conform_table(
    data: TableSource, schema: Schema, origin: str | None = None, options: ReadOptions = DEFAULT_OPTIONS
) -> pa.Table:
    """The schema's columns of an Arrow table, a frame or a path, under the schema's names and in the types of `Kind`.

    Raises InputError, naming `origin`, the column and the row, if one is missing or cannot be read. A path is read
    as `read_table` reads it, so a server must never pass on a request's text as `data`.
    """
    origin = origin or f"The {schema.name} table"
    if not isinstance(data, pa.Table):
        if isinstance(data, str | os.PathLike | Location):
            return read_table(data, schema)
        data = convert_frame(data, schema, origin, options)
    if options is DEFAULT_OPTIONS and (table := _conform_typed_table(data, schema, origin)) is not None:
        return table
    return validate_batch(Batch(data), schema, infer_options([(origin, data)], schema, options), origin).table


def _conform_typed_table(table: pa.Table, schema: Schema, origin: str) -> pa.Table | None:
    """What `validate_batch` returns, or None if a value may need its checks. They cost more than a small answer."""
    input_schema = table.schema
    names = tuple(input_schema.names)
    layout = match_columns(schema, names, origin)
    if TRACE in layout or DATE in layout or ZONE in layout:
        return None
    require_columns(schema, layout, names, origin)
    columns, zones, is_unchanged = {}, {}, len(layout) == len(names)
    for name, input_name in layout.items():
        index, kind = names.index(input_name), schema.columns[name]
        chunks = table.column(index)
        column = original = combine_chunks(chunks)
        if kind is Kind.TIME:
            field = input_schema.field(index)
            if column.type == _FLOAT and TIME_ZONE_KEY in (field.metadata or ()):
                zones[name] = field.metadata[TIME_ZONE_KEY].decode()
            elif (times := convert_plain_times(column, input_name)) is None:
                return None
            else:
                column, zones[name] = times[0], times[1] or ""
        elif kind in (Kind.TEXT, Kind.NUMBER) and column.type.id in _INTEGER_TYPE_IDS:
            column = column.cast(_STRING if kind is Kind.TEXT else _FLOAT, safe=False)
        elif column.type.id not in _CONFORMED_TYPE_IDS.get(kind, ()) and not _is_plain_text(column, kind, schema):
            return None
        if schema.on_bad_row == "null_value" and name in MAX_DEGREES and is_in_degrees(column, name).false_count:
            return None
        columns[name] = column
        is_unchanged &= column is original and name == input_name and chunks.num_chunks == 1
    # `infer_options` tests such a column, and one repeated value proves that it does not number the rows.
    is_tested = schema.is_gps and "trip_id" in layout and (layout["trip_id"] != "trip_id" or "vehicle_id" in layout)
    if is_tested and not (len(ids := columns["trip_id"]) > 1 and ids[0].is_valid and ids[0] == ids[1]):
        return None
    if len(layout) < len(names):
        reject_unrecognized_times(table, layout, schema, DEFAULT_OPTIONS, origin)
    if is_unchanged:
        return table
    fields = tuple((name, column.type.id, zones.get(name)) for name, column in columns.items())
    # `pa.table` would check and convert each array again.
    rows = pa.Array.from_buffers(_build_row_type(fields), table.num_rows, [None], 0, 0, list(columns.values()))
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(rows)])


@lru_cache(maxsize=256)
def _build_row_type(fields: tuple[tuple[str, int, str | None], ...]) -> pa.StructType:
    """Each field is a name, the id of an Arrow type, and a time zone, which is empty for zoneless times."""
    return pa.struct(
        with_time_zone(pa.field(name, _FLOAT), zone) if zone is not None else pa.field(name, _TYPES_BY_ID[type_id])
        for name, type_id, zone in fields
    )


def _is_plain_text(column: pa.Array, kind: Kind, schema: Schema) -> bool:
    """Whether it is a short column of text without missing-value markers or numbers such as 1.2E+18 and 7.0."""
    if kind not in (Kind.ID, Kind.TEXT) or len(column) > _MAX_SCANNED_ROWS or column.type != _STRING:
        return False
    values = set(column.to_pylist()) - {None}
    text = "".join(values)
    return schema.missing_markers.isdisjoint(values) and "+" not in text and (kind is Kind.ID or ".0" not in text)


def convert_frame(data: pd.DataFrame, schema: Schema, origin: str, options: ReadOptions) -> pa.Table:
    try:
        if not hasattr(data, "iloc"):
            return pa.table(data)
        frame, crs = data, getattr(data, "crs", None) if hasattr(data, "to_wkb") else None
        for level, name in enumerate(data.index.names):
            index = data.index.get_level_values(level)
            name = name or (schema.time_columns[0] if index.dtype.kind == "M" and schema.time_columns else None)
            frame = frame if name is None or name in frame.columns else frame.assign(**{str(name): index})
        names = tuple(map(str, frame.columns))
        used = match_columns(schema, names, origin, options).values()
        columns = []
        for name, (_, series) in zip(names, frame.items(), strict=True):
            try:
                # GeoPandas stores geometries as Python objects.
                columns.append(pa.array(series.to_wkb() if hasattr(series, "to_wkb") else series, from_pandas=True))
            except pa.ArrowException, OverflowError:
                if name in used:
                    raise
                columns.append(pa.nulls(len(frame)))
        metadata = {"geo": orjson.dumps({"columns": {data.geometry.name: {"crs": crs.to_wkt()}}})} if crs else None
        return pa.Table.from_arrays(columns, names, metadata=metadata)
    except InputError:
        raise
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{origin} must be a path, an Arrow table or a frame with one type a column: {error}"
        ) from None
