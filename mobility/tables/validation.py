"""Gives a batch of rows its meaning, by the same rules for files, frames and requests."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import AmbiguousValueError, InputError
from mobility.geo.gcj02 import from_gcj02
from mobility.kernels.arrays import BoolArray, FloatArray
from mobility.tables.column_matching import (
    DATE,
    FILE_NAME,
    NO_COLUMN,
    ROW_NUMBER,
    TRACE,
    ZONE,
    Layout,
    Schema,
    match_columns,
    normalize_name,
    require_columns,
)
from mobility.tables.columns import Kind, combine_chunks, convert_column, decode_column, get_floats
from mobility.tables.options import ReadOptions
from mobility.tables.time_zones import TIME_ZONE_KEY, get_time_zone, with_time_zone
from mobility.tables.times import find_day_orders, is_time_column, join_date, parse_times
from mobility.tables.traces import ParsedTraces, parse_point_times, parse_traces
from mobility.tables.values import BadValueError, ParseContext, RowError, clean_text, keep_where, to_mask

# The format of the Porto taxi data fixes this.
_POLYLINE_INTERVAL_S = 15.0
# Fewer rows than this can have distinct trip ids by chance.
_MIN_ROWS_FOR_ROW_NUMBERS = 4
MAX_DEGREES = {"lon": 180, "lat": 90}


class Batch(NamedTuple):
    """Rows as a reader found them."""

    table: pa.Table
    # Rows that could not be split into columns.
    errors: Sequence[RowError] = ()
    # The number of bytes of the stored file that these rows account for.
    size_bytes: float = 0
    # Columns from a format without types, in which only its spelling shows that an id is an integer.
    untyped_columns: frozenset[str] = frozenset()


class ValidatedBatch(NamedTuple):
    table: pa.Table
    errors: list[RowError]
    layout: Layout


def infer_options(sample: Sequence[tuple[str, pa.Table]], schema: Schema, options: ReadOptions) -> ReadOptions:
    """Adds what a sample of named tables proves: the order of day and month, and which columns are no trip id."""
    day_orders, is_trip_id = set[bool](), dict[str, bool]()
    for origin, table in sample:
        layout = match_columns(schema, tuple(table.column_names), origin, options)
        columns = {
            name: _get_column(table, input_name)
            for name, input_name in layout.items()
            if input_name[:1] != "@" and name in (*schema.time_columns, DATE, "trip_id")
        }
        for name in columns.keys() - {"trip_id"}:
            day_orders |= find_day_orders(columns[name]) if columns[name].type == pa.string() else set()
        if not schema.is_gps or "trip_id" not in columns:
            continue
        name = layout["trip_id"]
        # A column named `trip_id` is trusted, unless `vehicle_id` can take its place.
        if normalize_name(name) != "tripid" or "vehicle_id" in layout:
            is_id = _is_trip_id_column(columns["trip_id"], schema, _has_lines(table, layout))
            is_trip_id |= {} if is_id is None else {name: is_id or is_trip_id.get(name, False)}
    if options.day_first is None and len(day_orders) == 1:
        options = replace(options, day_first=day_orders.pop())
    ignored = options.ignored_columns | {name for name, is_id in is_trip_id.items() if not is_id}
    if ignored == options.ignored_columns:
        return options
    # Another alias may take the ignored column's place.
    return infer_options(sample, schema, replace(options, ignored_columns=frozenset(ignored)))


def _is_trip_id_column(column: pa.Array, schema: Schema, has_lines: bool) -> bool | None:
    """False if the column is empty or gives each fix its own value, and None if it has too few rows to tell."""
    context = ParseContext(missing_markers=schema.missing_markers)
    try:
        ids = convert_column(column, Kind.ID, context).drop_null()
    except BadValueError:
        return True
    if not len(ids) and not context.errors:
        return False
    if has_lines or len(ids) < len(column) or any(len(each.unique()) < len(each) for each in (ids[:1000], ids)):
        return True
    return False if len(ids) >= _MIN_ROWS_FOR_ROW_NUMBERS else None


def _has_lines(table: pa.Table, layout: Layout) -> bool:
    # Validation reports a column of an unusable type.
    with suppress(pa.ArrowException, KeyError):
        return parse_traces(_get_column(table, layout[TRACE])[:100], None, ParseContext()).are_lines
    return False


def _get_column(table: pa.Table, name: str) -> pa.Array:
    return decode_column(combine_chunks(table.column(table.column_names.index(name))))


def validate_batch(
    batch: Batch, schema: Schema, options: ReadOptions, origin: str, label: str | None = None, first_row: int = 1
) -> ValidatedBatch:
    """The conformed rows, and the errors of the bad ones. `label` names the file, and is None for a table in memory.

    Raises InputError if a column is missing or ambiguous, or at a bad row, unless a file's schema allows it.
    """
    table, in_file, names = batch.table, label is not None, tuple(batch.table.column_names)
    layout = dict(match_columns(schema, names, origin, options, in_file))
    if TRACE in layout and "trip_id" not in layout and _has_lines(table, layout):
        layout["trip_id"] = ROW_NUMBER
    require_columns(schema, layout, [name for name in names if name not in options.ignored_columns], origin, in_file)
    reject_unrecognized_times(table, layout, schema, options, origin)
    if DATE in layout and "time" not in layout:
        layout["time"] = layout.pop(DATE)

    def read_column(name: str) -> pa.Array:
        if layout[name] not in (FILE_NAME, ROW_NUMBER):
            return _get_column(table, layout[name])
        numbers = pa.array(first_row + np.arange(table.num_rows))
        if layout[name] == FILE_NAME:
            return pa.repeat(label or "", table.num_rows)
        is_line_id = label and TRACE in layout and name == "trip_id"
        return pc.binary_join_element_wise(label, numbers.cast(pa.string()), "-") if is_line_id else numbers

    columns, zones, errors = dict[str, pa.Array](), dict[str, str | None](), list(batch.errors)
    traces, points = None, dict[str, FloatArray]()
    row_zones = _clean_zones(read_column(ZONE)) if ZONE in layout else None
    # Parsing times needs the ids and the sizes of the traces.
    for name in sorted((name for name in layout if name not in (DATE, ZONE)), key=schema.time_columns.__contains__):
        keys = [columns[key] for key in schema.ids if key in columns]
        markers = frozenset() if layout[name] == FILE_NAME else schema.missing_markers
        context = ParseContext(options, name, layout[name], schema.relative_times, markers, keys, errors)
        column, context.row_zones = read_column(name), row_zones
        try:
            if name == TRACE:
                traces = parse_traces(column, table.schema.metadata, context)
                points = {"lon": traces.lon, "lat": traces.lat}
                context.require(
                    (traces.sizes > 0) | _mark_rows(errors, len(column)) | (not in_file), column, "is empty."
                )
            elif name == "time" and traces is not None and traces.are_lines:
                default_s = _POLYLINE_INTERVAL_S * (normalize_name(layout[TRACE]) == "polyline")
                points = {
                    "time": parse_point_times(column, traces.sizes, options.interval_s or default_s, context),
                    **points,
                }
            elif name in schema.time_columns and TIME_ZONE_KEY in _get_metadata(table, layout[name], column):
                columns[name] = column
                context.time_zone = get_time_zone(table.schema, layout[name])
                if options.zone and context.time_zone is None and column.type == pa.float64():
                    stamps = pc.round(pc.multiply(column, 1e6)).cast(pa.int64()).view(pa.timestamp("us"))
                    columns[name] = parse_times(stamps, context)
                context.time_zone = context.time_zone and (options.zone or context.time_zone)
            else:
                if name == "time" and DATE in layout:
                    column = join_date(column, read_column(DATE), context)
                columns[name] = convert_column(column, schema.columns[name], context)
                if schema.on_bad_row == "null_value" and name in MAX_DEGREES:
                    columns[name] = _require_degrees(columns[name], context)
        except (AmbiguousValueError, BadValueError, pa.ArrowException) as error:
            error_class = AmbiguousValueError if isinstance(error, AmbiguousValueError) else InputError
            raise error_class(f"{origin}, column `{layout[name]}`: {error}") from None
        if name in schema.time_columns:
            has_values = name in points or columns[name].null_count < len(column)
            zones[name] = context.time_zone if has_values else options.zone or "UTC"
    if errors and (not in_file or schema.on_bad_row == "raise"):
        column_text = f", column `{errors[0].column}`" if errors[0].column else ""
        raise InputError(f"{origin}{column_text}, row {first_row + errors[0].rows[0]}: {errors[0].describe_first()}")

    unreadable = _mark_rows(errors, table.num_rows)
    if in_file:
        errors += _find_unusable_rows(columns, layout, schema, unreadable)
    if errors:
        nulled = unreadable if schema.on_bad_row == "null_row" else _mark_rows(batch.errors, table.num_rows)
        columns |= {
            name: _set_rows_to_null(column, nulled) for name, column in columns.items() if name not in schema.ids
        }
    result = pa.table({name: columns[name] for name in layout if name in columns})
    keep = ~_mark_rows(errors, table.num_rows) | _has_id(columns, schema) if errors else None
    if traces is not None:
        result = _explode_traces(result, traces, points, unreadable, keep)
    elif keep is not None:
        result = result.filter(keep)
    fields = [with_time_zone(each, zones[each.name]) if each.name in zones else each for each in result.schema]
    result = pa.Table.from_arrays(result.columns, schema=pa.schema(fields))
    return ValidatedBatch(_convert_gcj02(result) if options.datum == "gcj02" else result, errors, layout)


def is_in_degrees(values: pa.Array, axis: str) -> pa.Array:
    """False where a `lon` or `lat` is out of range."""
    return pc.invert(pc.greater(pc.abs(values), MAX_DEGREES[axis]))


def _require_degrees(degrees: pa.Array, context: ParseContext) -> pa.Array:
    is_valid = is_in_degrees(degrees, context.name)
    context.require(is_valid, degrees, "is not in degrees. Convert it to WGS84, or check for swapped `lon` and `lat`.")
    return keep_where(is_valid, degrees)


def _clean_zones(column: pa.Array) -> pa.Array | None:
    """None if the column names no zone."""
    zones = clean_text(column.cast(pa.string())) if not column.type.num_fields else pa.nulls(0)
    return zones if zones.null_count < len(zones) else None


def _get_metadata(table: pa.Table, name: str, column: pa.Array) -> dict[bytes, bytes]:
    """The field metadata of a column that has the type of conformed times."""
    return (column.type in (pa.float64(), pa.list_(pa.float64())) and table.schema.field(name).metadata) or {}


def reject_unrecognized_times(
    table: pa.Table, layout: Layout, schema: Schema, options: ReadOptions, origin: str
) -> None:
    """Raises AmbiguousValueError if `layout` has no time column although another column holds times."""
    if not schema.time_columns or layout.keys() & schema.time_columns:
        return
    expected = schema.time_columns[0]
    if (expected, NO_COLUMN) in options.mapping:
        return
    if {"year", "month", "day"} <= {name.strip().lower() for name in table.schema.names}:
        raise AmbiguousValueError(
            f"{origin} has no `{expected}` column, but has `year`, `month` and `day`. Join the parts of the time into "
            f"a column `{expected}`, or give --columns {expected}={NO_COLUMN} to ignore them."
        )
    for index, name in enumerate(table.schema.names):
        if name not in layout.values() and is_time_column(column := table.column(index), name):
            raise AmbiguousValueError(
                f"{origin} has no `{expected}` column, but `{name}` holds times such as "
                f"{column.drop_null()[0].cast(pa.string()).as_py()[:40]!r}. Give --columns {expected}={name} to use "
                f"them, or --columns {expected}={NO_COLUMN} to ignore them."
            )


def _mark_rows(errors: Sequence[RowError], row_count: int) -> BoolArray:
    marked = np.zeros(row_count, bool)
    for error in errors:
        marked[error.rows] = True
    return marked


def _has_id(columns: dict[str, pa.Array], schema: Schema) -> BoolArray:
    return np.logical_or.reduce([to_mask(columns[name].is_valid()) for name in columns.keys() & schema.ids])


def _set_rows_to_null(column: pa.Array, rows: BoolArray) -> pa.Array:
    nulled = keep_where(pa.array(~rows), column)
    return nulled.fill_null([]) if pa.types.is_list(column.type) else nulled


def _find_unusable_rows(
    columns: dict[str, pa.Array], layout: Layout, schema: Schema, skip: BoolArray
) -> list[RowError]:
    """Readable rows without a position or an id. They keep their values, which diagnose a swapped or projected feed."""
    errors = list[RowError]()

    def require_valid(name: str, valid: BoolArray, reason: str) -> None:
        ParseContext(input_name=layout[name], errors=errors).require(valid | skip, columns[name], reason)

    if schema.is_gps and "lon" in columns:
        lon, lat = (np.abs(columns[name].to_numpy(zero_copy_only=False)) for name in ("lon", "lat"))
        if not (lon.max(initial=0) <= 180 and lat.max(initial=0) <= 90):
            swapped = (lat > 90) & (lat <= 180) & (lon <= 90)
            require_valid(
                "lat", ~swapped, "is beyond the pole. Longitude and latitude look swapped: exchange their names."
            )
            for name, degrees, limit in (("lon", lon, 180), ("lat", lat, 90)):
                require_valid(name, ~np.isnan(degrees), "is empty.")
                require_valid(
                    name, swapped | ~(degrees > limit), "is not in degrees. Convert the coordinates to WGS84."
                )
    # A query or a route without an id is still usable.
    if schema.is_gps or schema.on_bad_row == "null_value":
        name = next(name for name in schema.ids if name in columns)
        if columns[name].null_count:
            require_valid(name, _has_id(columns, schema), "is empty.")
    return errors


def _explode_traces(
    table: pa.Table, traces: ParsedTraces, points: dict[str, FloatArray], unreadable: BoolArray, keep: BoolArray | None
) -> pa.Table:
    """One row for each point. A bad or empty trace keeps one row, so that its trip appears in the results."""
    usable = (traces.sizes > 0) & ~unreadable
    rows = np.repeat(np.arange(len(usable)), np.where(usable, traces.sizes, True if keep is None else keep))
    table = table.take(rows)
    for name, values in points.items():
        column = np.full(len(rows), np.nan)
        column[usable[rows]] = values[np.repeat(usable, traces.sizes)]
        table = table.append_column(name, pa.array(column, from_pandas=True))
    return table


def _convert_gcj02(table: pa.Table) -> pa.Table:
    for prefix in ("", "origin_", "destination_"):
        names = [f"{prefix}lon", f"{prefix}lat"]
        if set(names) <= set(table.column_names):
            for name, degrees in zip(names, from_gcj02(*(get_floats(table, name) for name in names)), strict=True):
                table = table.set_column(table.column_names.index(name), name, pa.array(degrees, from_pandas=True))
    return table
