"""Decodes JSON items into an Arrow table of raw values. `mobility.tables` gives the values their meaning."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

import orjson
import pyarrow as pa

from mobility.serving.http.arrow_codec import MAX_STRING_LENGTH
from mobility.serving.http.messages import HttpError
from mobility.tables.json_rows import Row

# The Arrow types to try for a column, by the Python types of its values.
_ARROW_TYPES: dict[frozenset[type], tuple[pa.DataType, ...]] = {
    frozenset([int]): (pa.int64(), pa.uint64()),
    frozenset([float]): (pa.float64(),),
    frozenset([int, float]): (pa.float64(),),
    frozenset([bool]): (pa.bool_(),),
    frozenset([str]): (pa.string(),),
}


def parse_json(body: bytes, error_code: str = "InvalidBody") -> object:
    """Raises HttpError if `body` is not JSON."""
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(body)
    try:
        # Python's encoder writes a DataFrame's nulls as NaN, which orjson rejects.
        return json.loads(body, parse_constant=lambda name: None if name == "NaN" else float(name))
    except (ValueError, RecursionError) as error:
        raise HttpError(error_code, f"The body is not JSON: {error}.") from None


def join_json_arrays(arrays: Sequence[bytes]) -> orjson.Fragment:
    """One array with the items of all `arrays`. If there are several, none may be empty."""
    return orjson.Fragment(arrays[0] if len(arrays) == 1 else b"[%b]" % b",".join(array[1:-1] for array in arrays))


def remove_invalid_ids(rows: Sequence[Row], id_keys: Collection[str]) -> dict[int, str]:
    """Removes the values that no id column could hold, and returns an error message for each affected row."""
    errors = {}
    for key in id_keys:
        for index, row in enumerate(rows):
            if not _is_valid_id(row.get(key)):
                del row[key]
                errors[index] = f"`{key}` must be a 64-bit integer or a string of up to {MAX_STRING_LENGTH} characters."
    return errors


def build_table(rows: Sequence[Row], keys: Sequence[str]) -> pa.Table:
    return pa.Table.from_arrays([_build_column([row.get(key) for row in rows]) for key in keys], keys)


def _is_valid_id(value: object) -> bool:
    if isinstance(value, str):
        # An unpaired surrogate cannot be encoded.
        return len(value) <= MAX_STRING_LENGTH and value == value.encode(errors="replace").decode()
    return -(2**63) <= value < 2**64 if type(value) is int else value is None or type(value) is float


def _build_column(values: list[Any]) -> pa.Array:
    """A column of lists, objects or mixed types becomes text, as it would be in a CSV file."""
    for arrow_type in _ARROW_TYPES.get(frozenset(map(type, values)) - {NoneType}, ()):
        with suppress(pa.ArrowInvalid, OverflowError, UnicodeError):
            return pa.array(values, arrow_type, from_pandas=False)
    texts = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
    return pa.array([text and text.encode(errors="replace") for text in texts], pa.string())
