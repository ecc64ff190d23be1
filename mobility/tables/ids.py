"""Maps a user's ids to row indices, and finds one type for a column of ids."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.kernels.arrays import IntArray
from mobility.tables.values import match_regex


class IdIndex:
    """Distinct ids. The number 7 names the same row as the text "7" or "7.0"; "007" names another."""

    def __init__(self, ids: pa.Array | pa.ChunkedArray) -> None:
        self.ids = ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids

    def find_rows(self, ids: pa.Array | pa.ChunkedArray) -> IntArray:
        """Each id's row, or -1 where it is unknown or missing."""
        if ids.null_count:
            rows: IntArray = np.full(len(ids), -1, np.int32)
            rows[ids.is_valid().to_numpy(zero_copy_only=False)] = self.find_rows(ids.drop_null())
            return rows
        if ids.type != self.ids.type:
            text = ids.cast(pa.string())
            if pa.types.is_integer(self.ids.type):
                return self.find_rows(_parse_integers(text, self.ids.type))
            rows = self.find_rows(text)
            return np.where(rows < 0, self._stripped_index.find_rows(text), rows) if (rows < 0).any() else rows
        if not 0 < len(ids) < len(self.ids):
            # Arrow builds a hash table for each call, which is cheaper only for many ids.
            return pc.index_in(ids, self.ids).fill_null(-1).to_numpy().copy()
        known, order = self._sorted
        if pa.types.is_integer(ids.type):
            queries, numbers = ids.to_numpy(), known.to_numpy()
            positions = numbers.searchsorted(queries) % len(known)
            return np.where(numbers[positions] == queries, order[positions], -1)
        first, after = (pc.search_sorted(known, ids, side=side).to_numpy() for side in ("left", "right"))
        return np.where(first < after, order[first % len(known)], -1)

    def take(self, rows: IntArray) -> pa.Array:
        return self.ids.take(rows)

    def find_duplicate(self) -> int | str | None:
        """The first duplicate id, if there is one."""
        repeats = np.flatnonzero(pc.index_in(self.ids, self.ids).to_numpy() != np.arange(len(self.ids)))
        return self.ids[repeats[0]].as_py() if len(repeats) else None

    def __getstate__(self) -> dict[str, object]:
        """Includes the sorted ids, so that the workers of a node share one copy."""
        return {"ids": self.ids, "_sorted": self._sorted}

    @cached_property
    def _sorted(self) -> tuple[pa.Array, IntArray]:
        order = pc.sort_indices(self.ids).to_numpy().astype(np.int32)
        return self.ids.take(order), order

    @cached_property
    def _stripped_index(self) -> IdIndex:
        return IdIndex(_strip_zero_decimals(self.ids))


def _parse_integers(text: pa.Array | pa.ChunkedArray, data_type: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """The integers of type `data_type` that print as `text`, and null where there is none."""
    text = _strip_zero_decimals(text)
    digits = pc.if_else(match_regex(text, r"^-?[0-9]{1,20}$"), text, None)
    numbers = digits.cast(pa.decimal128(20)).cast(data_type, safe=False)
    return pc.if_else(pc.equal(numbers.cast(pa.string()), text), numbers, None)


def are_integers(text: pa.Array) -> bool:
    """Whether every id would print exactly the same as a 64-bit integer, but for decimals that are all 0."""
    distinct = _strip_zero_decimals(pc.run_end_encode(text).values)
    try:
        # A cast is slow to fail, since it goes on to the end.
        distinct[:16].cast(pa.int64())
        return not pc.equal(distinct.cast(pa.int64()).cast(pa.string()), distinct).false_count
    except pa.ArrowInvalid:
        return False


def cast_ids(ids: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Ids, or lists of them, in the type of their whole column."""
    if ids.type == data_type:
        return ids
    if pa.types.is_list(data_type):
        return pa.ListArray.from_arrays(ids.offsets, cast_ids(ids.values, data_type.value_type))
    if ids.type != pa.string():
        return ids.cast(data_type)
    runs = pc.run_end_encode(ids)
    numbers = pa.RunEndEncodedArray.from_arrays(runs.run_ends, _strip_zero_decimals(runs.values).cast(data_type))
    return pc.run_end_decode(numbers)


def _strip_zero_decimals(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """pandas writes an integer column with gaps as 7.0, and a spreadsheet or database may write 7.00."""
    if not pc.any(pc.match_substring(text, ".0")).as_py():
        return text
    return pc.replace_substring_regex(text, r"\.0+$", "")


def find_common_id_type(types: set[pa.DataType]) -> pa.DataType:
    """A type that holds ids, or lists of ids, of all these types."""
    if len(types) == 1:
        return next(iter(types))
    if all(map(pa.types.is_list, types)):
        return pa.list_(find_common_id_type({each.value_type for each in types}))
    return pa.int64() if all(map(pa.types.is_integer, types)) and pa.uint64() not in types else pa.string()
