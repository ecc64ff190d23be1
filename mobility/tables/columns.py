"""Converts a column to the type of its kind, and reads converted columns."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum, auto

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.kernels.arrays import FloatArray, IntArray, Ragged, compute_offsets
from mobility.tables.geometries import parse_geometries
from mobility.tables.ids import are_integers, cast_ids
from mobility.tables.times import parse_times
from mobility.tables.values import BadValueError as BadValueError
from mobility.tables.values import (
    ParseContext,
    clean_text,
    keep_where,
    match_regex,
    may_contain,
    parse_numbers,
    to_mask,
)

_TRUE, _FALSE = pa.array(["t", "true", "y", "yes"]), pa.array(["f", "false", "n", "no"])
_TEXT_TYPES = {data_type.id for data_type in (pa.large_string(), pa.string_view(), pa.null())}


class Kind(IntEnum):
    """Ids become integers or strings, numbers float64, times float64 Unix seconds, and geometry WKB."""

    ID = auto()
    ID_LIST = auto()
    NUMBER = auto()
    TIME = auto()
    TIME_LIST = auto()
    TEXT = auto()
    FLAG = auto()
    GEOMETRY = auto()
    # Passed through as it is read.
    ANY = auto()


def convert_column(column: pa.Array, kind: Kind, context: ParseContext | None = None) -> pa.Array:
    """Raises BadValueError if the column is not of that kind. With a `context`, bad values are recorded there."""
    active_context = context or ParseContext()
    try:
        converted = _PARSERS[kind](decode_column(column), active_context)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise BadValueError(f"cannot use {column.type} values here ({error}).") from None
    if context is None and active_context.errors:
        raise BadValueError(active_context.errors[0].describe_first())
    return converted


def normalize_ids(column: pa.Array) -> pa.Array:
    """Ids as integers if all of them print as integers, and otherwise as text. Raises BadValueError."""
    ids = convert_column(column, Kind.ID)
    return cast_ids(ids, pa.int64()) if are_integers(ids.cast(pa.string())) else ids


def decode_column(column: pa.Array) -> pa.Array:
    """The column without extension types, dictionary encoding or large string types."""
    if isinstance(column, pa.UuidArray):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    column = column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column
    return column.cast(pa.string()) if column.type.id in _TEXT_TYPES else column


def get_floats(table: pa.Table, name: str) -> FloatArray:
    """A conformed number or time column, with NaN for missing values or for a missing column."""
    index = table.schema.get_field_index(name)
    return np.full(table.num_rows, np.nan) if index < 0 else table.column(index).to_numpy()


def combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def flatten_lists(column: pa.Array | pa.ChunkedArray) -> tuple[IntArray, pa.Array]:
    """The offsets and values of a list column, in which a missing list counts as empty."""
    return compute_offsets(pc.list_value_length(column).fill_null(0).to_numpy()), pc.list_flatten(column)


def to_ragged(column: pa.Array | pa.ChunkedArray) -> Ragged:
    """A column of lists of numbers."""
    offsets, values = flatten_lists(column)
    return Ragged(offsets, values.to_numpy(zero_copy_only=False))


def build_list_column(offsets: IntArray, values: pa.Array | IntArray | FloatArray) -> pa.Array:
    return pa.ListArray.from_arrays(offsets.astype(np.int32), values)


def _parse_text(column: pa.Array, context: ParseContext) -> pa.Array:
    text = column.cast(pa.string())
    missing = pc.is_in(text, pa.array(context.missing_markers, pa.string()))
    if not missing.true_count:
        return text
    # Among two-letter codes, NA is Namibia.
    others = text.filter(pc.invert(missing)).drop_null()
    if not match_regex(others, "^[A-Z]{2}$").false_count and (len(others) or context.name.endswith("country")):
        missing = pc.and_(missing, pc.not_equal(text, "NA"))
    return keep_where(pc.invert(missing), text)


def _parse_labels(column: pa.Array, context: ParseContext) -> pa.Array:
    """pandas writes an integer `user_id` with gaps as 7.0, which must equal the 7 of another table."""
    if not context.name.endswith("_id"):
        return _parse_text(column, context)
    text = _parse_ids(column, context).cast(pa.string())
    return pc.replace_substring_regex(text, r"^(\d+)\.0+$", r"\1") if may_contain(text, b".") else text


def _parse_ids(column: pa.Array, context: ParseContext) -> pa.Array:
    if pa.types.is_integer(column.type):
        return column
    if pa.types.is_floating(column.type):
        # pandas stores an integer column with a missing value as floats.
        largest = 2.0 ** (np.finfo(column.type.to_pandas_dtype()).nmant + 1)
        column = keep_where(pc.invert(pc.is_nan(column)), column)
        exact = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), largest))
        context.require(exact, column, "is not an exact id. Store ids as integers or text.")
        return keep_where(exact, column).cast(pa.int64())
    text = _parse_text(column, context)
    if not may_contain(text, b"+"):
        return text
    # Rounded ids would merge different trips.
    exact = pc.invert(match_regex(text, r"^\d[.,]\d+[Ee]\+\d\d$"))
    context.require(exact, text, "is an id that has been rounded. Export the ids as text.")
    return keep_where(exact, text)


def _parse_flags(column: pa.Array, context: ParseContext) -> pa.Array:
    """A count, such as of passengers, is true unless it is 0."""
    if column.type != pa.string():
        return keep_where(pc.equal(column, column), column).cast(pa.bool_())
    encoded = column.dictionary_encode()
    text = pc.utf8_lower(clean_text(encoded.dictionary))
    false = pc.or_(pc.is_in(text, _FALSE), match_regex(text, r"^0+([.,]0*)?$"))
    valid = pc.or_(pc.or_(false, pc.is_in(text, _TRUE)), match_regex(text, r"^\d+([.,]0*)?$"))
    context.require(valid.take(encoded.indices), column, "is not true, false or a count.")
    return keep_where(valid, pc.invert(false)).take(encoded.indices)


def _parse_geometry(column: pa.Array, context: ParseContext) -> pa.Array:
    if column.type != pa.string():
        return column.cast(pa.binary())
    text = clean_text(column)
    wkb = pa.array(shapely.to_wkb(parse_geometries(text)), pa.binary())
    context.require(pc.or_(text.is_null(), wkb.is_valid()), column, "is not WKT, such as LINESTRING (0 0, 1 1).")
    return wkb


def _split_lists(column: pa.Array) -> pa.Array:
    """Lists as JSON, Python and numpy print them, or as bare items between commas, semicolons or spaces."""
    inner = pc.utf8_trim(column, "[](){} \t\r\n")
    inner = keep_where(pc.invert(pc.is_in(inner, pa.array(["", "NA", "NULL", "\\N"]))), inner)
    # Splitting at a pattern costs ten times as much as splitting at fixed text.
    if not match_regex(inner, r"""[\s;"'\]]|,,""").true_count:
        return pc.split_pattern(inner, ",")
    if not match_regex(inner, r'^"[^"\\]*"(,"[^"\\]*")*$').false_count:
        return pc.split_pattern(pc.utf8_slice_codeunits(inner, 1, -1), '","')
    quoted = pc.split_pattern_regex(pc.utf8_trim(inner, "\"'"), r"""["'][][\s,;]+["']""")
    lists = pc.if_else(match_regex(inner, r"""^["']"""), quoted, pc.split_pattern_regex(inner, r"[][\s,;]+"))
    json_rows = np.flatnonzero(to_mask(match_regex(column, r'^\[.*(\\|",\s*null|null,\s*")')))
    items = lists.to_pylist() if len(json_rows) else lists
    for row in json_rows:
        with suppress(orjson.JSONDecodeError):
            items[row] = [item if item is None else str(item) for item in orjson.loads(column[row].as_py())]
    return pa.array(items, lists.type)


def _parse_lists(column: pa.Array, kind: Kind, context: ParseContext) -> pa.Array:
    offsets, values = flatten_lists(_split_lists(column) if column.type == pa.string() else column)
    parents = np.repeat(np.arange(len(column)), np.diff(offsets)) if kind is Kind.TIME else np.empty(0, int)
    item_context = replace(context, errors=[], series_keys=[pa.array(parents)])
    item_context.row_zones = context.row_zones and context.row_zones.take(parents)
    values = convert_column(values, kind, item_context)
    for error in item_context.errors:
        rows, first_items = np.unique(np.searchsorted(offsets, error.rows, "right") - 1, return_index=True)
        context.errors.append(error._replace(rows=rows, values=error.values.take(first_items)))
    context.time_zone = item_context.time_zone
    return build_list_column(offsets, values)


_PARSERS: dict[Kind, Callable[[pa.Array, ParseContext], pa.Array]] = {
    Kind.ID: _parse_ids,
    Kind.ID_LIST: lambda column, context: _parse_lists(column, Kind.ID, context),
    Kind.NUMBER: parse_numbers,
    Kind.TIME: parse_times,
    Kind.TIME_LIST: lambda column, context: _parse_lists(column, Kind.TIME, context),
    Kind.TEXT: _parse_labels,
    Kind.FLAG: _parse_flags,
    Kind.GEOMETRY: _parse_geometry,
    Kind.ANY: lambda column, _: column,
}
