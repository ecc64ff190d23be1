"""Zero-copy Arrow columns over numpy arrays.

For a small result, Arrow's type inference and compute functions cost more than computing the result.
"""

import numpy as np
import pyarrow as pa
from numba import njit

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, make_read_only

_TEXT, _NUMBER, _TIME = pa.string(), pa.float64(), pa.timestamp("ms", "UTC")
_INTEGERS = [pa.from_numpy_dtype(np.dtype(code)) for code in "bBhHiIqQ"]
_INTEGER_IDS = frozenset(kind.id for kind in _INTEGERS)
_LISTS = {kind.id: pa.list_(kind) for kind in (*_INTEGERS, _TEXT, _TIME)}


def wrap_array(values: IntArray | FloatArray, kind: pa.DataType, bits: IntArray | None = None) -> pa.Array:
    """`values` must be contiguous and of that fixed-width type. `bits` is the `pack_bitmap` of those not null."""
    validity = None if bits is None else pa.py_buffer(bits)
    return pa.Array.from_buffers(kind, len(values), [validity, pa.py_buffer(values)])


def wrap_floats(values: FloatArray, bits: IntArray) -> pa.Array:
    """`values` must be contiguous float64."""
    return wrap_array(values, _NUMBER, bits)


def wrap_timestamps(ticks: IntArray, bits: IntArray) -> pa.Array:
    """Takes the result of `to_milliseconds`."""
    return wrap_array(ticks, _TIME, bits)


def to_timestamps(seconds: FloatArray) -> pa.Array:
    """Unix seconds as a column for users. NaN becomes null."""
    return wrap_timestamps(*to_milliseconds(seconds))


def wrap_lists(offsets: IntArray, values: pa.Array) -> pa.Array:
    """Lists of ids or of times."""
    starts = pa.py_buffer(offsets.astype(np.int32, copy=False))
    return pa.Array.from_buffers(_LISTS[values.type.id], len(offsets) - 1, [None, starts], 0, 0, [values])


def are_plain_integers(ids: pa.Array | pa.ChunkedArray) -> bool:
    """Whether numpy can view them without a copy."""
    return ids.type.id in _INTEGER_IDS and not ids.null_count


def take_ids(ids: pa.Array | pa.ChunkedArray, rows: IntArray) -> pa.Array | pa.ChunkedArray:
    """`ids.take(rows)`."""
    return wrap_array(ids.to_numpy().take(rows), ids.type) if are_plain_integers(ids) else ids.take(rows)


@njit(cache=True)
def pack_bitmap(flags: BoolArray) -> IntArray:
    bits = np.zeros((len(flags) + 7) // 8, np.uint8)
    for index, flag in enumerate(flags):
        bits[index >> 3] |= flag << (index & 7)
    return bits


@njit(cache=True)
def to_milliseconds(seconds: FloatArray) -> tuple[IntArray, IntArray]:
    """Whole milliseconds, and the bitmap of those that are not NaN."""
    ticks, known = np.zeros(len(seconds), np.int64), np.zeros(len(seconds), np.bool_)
    for index, time_s in enumerate(seconds):
        if not np.isnan(time_s):
            ticks[index], known[index] = np.rint(time_s * 1000), True
    return ticks, pack_bitmap(known)


class StringDecoder:
    """Decodes integer codes into a string column."""

    def __init__(self, strings: list[str]) -> None:
        _, offsets, characters = pa.array(strings).buffers()
        self._offsets = make_read_only(np.frombuffer(offsets, np.int32))
        self._characters = make_read_only(np.frombuffer(characters, np.uint8))

    def decode(self, codes: IntArray) -> pa.Array:
        """A negative code gives null."""
        buffers = _decode_strings(self._offsets, self._characters, codes)
        return pa.Array.from_buffers(_TEXT, len(codes), list(map(pa.py_buffer, buffers)))


@njit(cache=True)
def _decode_strings(starts: IntArray, characters: IntArray, codes: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    offsets = np.zeros(len(codes) + 1, np.int32)
    for index, code in enumerate(codes):
        offsets[index + 1] = offsets[index] + (starts[code + 1] - starts[code] if code >= 0 else 0)
    text = np.empty(offsets[-1], np.uint8)
    for index, code in enumerate(codes):
        for character in range(offsets[index + 1] - offsets[index]):
            text[offsets[index] + character] = characters[starts[code] + character]
    return pack_bitmap(codes >= 0), offsets, text
