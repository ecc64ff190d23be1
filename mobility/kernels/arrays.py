"""Array type aliases, ragged arrays, and aligned read-only views."""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
FloatArray = NDArray[np.floating]
IntArray = NDArray[np.integer]
ObjectArray = NDArray[np.object_]

CACHE_LINE_BYTES = 64
# 2 ** 64 divided by the golden ratio, for multiplicative hashing.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# mypy infers a named tuple's type parameter as invariant, so the variance is declared.
Scalar_co = TypeVar("Scalar_co", bound=np.generic, default=np.integer, covariant=True)


def compute_offsets(sizes: IntArray | BoolArray) -> IntArray:
    """The exclusive prefix sum of `sizes`, followed by the total."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: IntArray, sizes: IntArray) -> IntArray:
    """Concatenates `range(start, start + size)` for each pair."""
    offsets = compute_offsets(sizes)
    return (starts - offsets[:-1]).repeat(sizes) + np.arange(offsets[-1])


@njit(cache=True)
def ensure_capacity[Scalar: np.generic](buffer: NDArray[Scalar], size: int) -> NDArray[Scalar]:
    """Returns `buffer`, or a larger copy of it if it holds fewer than `size` items."""
    if size <= len(buffer):
        return buffer
    resized = np.empty(2 * size, buffer.dtype)
    resized[: len(buffer)] = buffer
    return resized


class Ragged(NamedTuple, Generic[Scalar_co]):
    """Rows of varying length in CSR layout: row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    offsets: IntArray
    values: NDArray[Scalar_co]

    @property
    def sizes(self) -> IntArray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def row_indices(self) -> IntArray:
        """The row index of each value."""
        return np.arange(len(self.offsets) - 1).repeat(self.sizes)

    @property
    def first_values(self) -> NDArray[Scalar_co]:
        """Each row's first value. No row may be empty."""
        return self.values[self.offsets[:-1]]

    @property
    def last_values(self) -> NDArray[Scalar_co]:
        """Each row's last value. No row may be empty."""
        return self.values[self.offsets[1:] - 1]

    def get_value_indices(self, rows: IntArray) -> IntArray:
        """The indices into `values` of the given rows' items."""
        return concatenate_ranges(self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows])

    def take(self, rows: IntArray) -> Ragged[Scalar_co]:
        sizes = self.offsets[rows + 1] - self.offsets[rows]
        return Ragged(compute_offsets(sizes), self.values[self.get_value_indices(rows)])

    def filter_values(self, mask: BoolArray) -> Ragged[Scalar_co]:
        """The same rows with only the values for which `mask` is true."""
        return Ragged(compute_offsets(mask)[self.offsets], self.values[mask])

    def sum_rows(self, weights: FloatArray | IntArray | BoolArray) -> FloatArray:
        """Sums `weights`, which has one item for each value, over each row."""
        return np.bincount(self.row_indices, weights, len(self.offsets) - 1).astype(np.float64, copy=False)


def group_indices(keys: IntArray, group_count: int) -> Ragged:
    """Row `k` of the result lists the indices at which `keys` equals `k`, in ascending order."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    return Ragged(compute_offsets(np.bincount(keys, minlength=group_count)), order)


def concatenate_ragged[Scalar: np.generic](parts: Sequence[Ragged[Scalar]]) -> Ragged[Scalar]:
    """Concatenates the rows of `parts`."""
    sizes = np.concatenate([part.sizes for part in parts])
    return Ragged(compute_offsets(sizes), np.concatenate([part.values for part in parts]))


def allocate_aligned_zeros[Scalar: np.generic](shape: Sequence[int], dtype: np.dtype[Scalar]) -> NDArray[Scalar]:
    """Allocates zeros that start on a cache line, so that vector loads do not straddle two lines."""
    buffer = np.zeros(math.prod(shape) * dtype.itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(tuple(shape), dtype, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)


def ensure_aligned[Scalar: np.generic](array: NDArray[Scalar]) -> NDArray[Scalar]:
    """Returns `array` if it is contiguous and starts on a cache line, or else a copy that does."""
    if array.ctypes.data % CACHE_LINE_BYTES == 0 and array.flags.c_contiguous:
        return array
    copy = allocate_aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def make_read_only[Value](value: Value) -> Value:
    """Replaces an array, or every array in nested tuples, with an aligned read-only view. Other values are unchanged.

    Arrays from Ray's object store are read-only too, so numba compiles each kernel for one signature only.
    """
    if isinstance(value, np.ndarray):
        view = ensure_aligned(value).view()
        view.flags.writeable = False
        return cast(Value, view)
    if isinstance(value, tuple):
        return cast(Value, getattr(value, "_make", tuple)(map(make_read_only, value)))
    return value
