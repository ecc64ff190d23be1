"""Row errors, missing-value markers, and text as numbers."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import AmbiguousValueError
from mobility.kernels.arrays import BoolArray, IntArray
from mobility.tables.options import DEFAULT_OPTIONS, ReadOptions

NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# These mean "missing" in ids and categories too, where `None` and `nan` could be names.
MISSING_MARKERS = frozenset({"", "NA", "N/A", "#N/A", "NULL", "null", "NaN", "\\N"})
_MISSING_VALUES = pa.array(sorted({"none", "nat", *map(str.lower, MISSING_MARKERS)}))


class BadValueError(Exception):
    """A value is not of its column's kind."""


class RowError(NamedTuple):
    """Ascending row indices, their input values, and the reason why these are invalid."""

    rows: IntArray
    values: pa.Array
    reason: str
    column: str = ""

    def describe_first(self) -> str:
        return f"{str(self.values[0].as_py())[:80]!r} {self.reason}"


@dataclass
class ParseContext:
    """The parameters for parsing one column, and the errors and the time zone that parsing finds."""

    options: ReadOptions = DEFAULT_OPTIONS
    # The column's name in the schema, and in the input.
    name: str = ""
    input_name: str = ""
    relative_times: bool = False
    missing_markers: frozenset[str] = frozenset()
    # Rows that are equal in these columns form one time series.
    series_keys: list[pa.Array] = field(default_factory=list)
    errors: list[RowError] = field(default_factory=list)
    time_zone: str | None = "UTC"
    # Each row's zone, if the input has such a column.
    row_zones: pa.Array | None = None

    def require(self, valid: pa.Array | BoolArray, values: pa.Array, reason: str) -> None:
        """Records an error for each row where `valid` is false. Null counts as true."""
        valid = pa.array(valid) if isinstance(valid, np.ndarray) else valid
        if valid.false_count:
            rows = np.flatnonzero(to_mask(pc.invert(valid)))
            self.errors.append(RowError(rows, values.take(rows), reason, self.input_name))


def reject_ambiguous(ambiguous: pa.Array, values: pa.Array, reason: str) -> None:
    """Raises AmbiguousValueError at the first row where `ambiguous` is true."""
    if ambiguous.true_count:
        raise AmbiguousValueError(f"{str(values.filter(ambiguous)[0].as_py())[:80]!r} {reason}")


def take_head(column: pa.Array, count: int = 200) -> pa.Array:
    """The first `count` values that are not null."""
    head = column[: 2 * count].drop_null()
    return (head if len(head) >= count else column.drop_null())[:count]


def to_mask(flags: pa.Array) -> BoolArray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def match_regex(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern)


def may_contain(text: pa.Array, characters: bytes) -> bool:
    """False only if no value has any of `characters`. Scanning the buffer is ten times faster than Arrow's search."""
    buffer = text.buffers()[2]
    data = b"" if buffer is None else buffer.to_pybytes()
    return any(character in data for character in characters)


def keep_where(condition: pa.Array, values: pa.Array) -> pa.Array:
    """`values`, with null where `condition` is not true."""
    return pc.if_else(condition, values, pa.scalar(None, values.type))


def clean_text(column: pa.Array) -> pa.Array:
    """Trimmed text with ASCII digits and minus signs, and null for each spelling of a missing value."""
    if pc.string_is_ascii(column).false_count:
        column = pc.replace_substring(pc.utf8_normalize(column, "NFKC"), "\N{MINUS SIGN}", "-")
    text = pc.ascii_trim_whitespace(column)
    return keep_where(pc.invert(pc.is_in(pc.ascii_lower(text), _MISSING_VALUES)), text)


def try_cast(text: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        # A cast that fails still scans the whole array, so a short prefix is tried first.
        text[:16].cast(data_type)
        return text.cast(data_type)
    return None


def parse_numbers(column: pa.Array, context: ParseContext) -> pa.Array:
    if column.type != pa.string():
        return column.cast(pa.float64(), safe=False)
    decimal = context.options.decimal
    if decimal != "," and (numbers := try_cast(column, pa.float64())) and not pc.is_finite(numbers).false_count:
        return numbers
    text = clean_text(column)
    if decimal is None and not context.name.endswith(("lon", "lat")):
        # In degrees, a comma can only be a decimal mark. Elsewhere another value must show that it is one.
        grouped = match_regex(text, r"^[+-]?[1-9]\d{0,2}[,.]\d{3}$")
        commas = match_regex(text, r"^[+-]?\d+,\d+$")
        ambiguous = pc.and_not(grouped, commas) if pc.and_not(commas, grouped).true_count else pc.and_(grouped, commas)
        reject_ambiguous(ambiguous, text, "could have a decimal mark or a thousands separator. Give --decimal.")
    if decimal is not None:
        separator = "," if decimal == "." else "."
        grouped = match_regex(text, rf"^[+-]?\d{{1,3}}(\{separator}\d{{3}})+(\{decimal}\d*)?$")
        text = pc.if_else(grouped, pc.replace_substring(text, separator, ""), text)
    text = text if decimal == "." else pc.replace_substring(text, ",", ".")
    valid = match_regex(text, NUMBER_PATTERN)
    context.require(valid, column, "is not a plain number. Write it like -1234.56.")
    return keep_where(valid, text).cast(pa.float64())
