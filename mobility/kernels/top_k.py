"""Top-k selection on dense and sparse rows."""

import numpy as np
from numba import njit
from scipy import sparse

from mobility.kernels.arrays import FloatArray, IntArray, compute_offsets
from mobility.kernels.heap import heap_pop, heap_push

_BLOCK_SIZE = 32


@njit(cache=True)
def _block_exceeds(values: FloatArray, start: int, threshold: float) -> bool:
    """Has no branch and no signed index, so that it compiles to a few vector instructions."""
    exceeds = False
    for offset in range(_BLOCK_SIZE):
        exceeds |= values[np.uint64(start + offset)] > threshold
    return exceeds


@njit(cache=True, nogil=True)
def find_top_indices(values: FloatArray, count: int) -> IntArray:
    """The indices of the `count` largest values, in descending order of value."""
    count = min(count, len(values))
    heap_keys, heap_indices = np.empty(count + 1, np.float32), np.empty(count + 1, np.int32)
    heap_size, threshold = 0, np.float32(-np.inf)
    for start in range(0, len(values), _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, len(values))
        if heap_size == count and stop - start == _BLOCK_SIZE and not _block_exceeds(values, start, threshold):
            continue
        for index in range(start, stop):
            if values[index] > threshold or heap_size < count:
                heap_size = heap_push(heap_keys, heap_indices, heap_size, values[index], index)
                if heap_size > count:
                    heap_size = heap_pop(heap_keys, heap_indices, heap_size)[2]
                threshold = heap_keys[0]
    top_indices = np.empty(count, np.int32)
    while heap_size:
        _, index, heap_size = heap_pop(heap_keys, heap_indices, heap_size)
        top_indices[heap_size] = index
    return top_indices


def find_top_columns(scores: FloatArray, count: int) -> IntArray:
    """For each row of float32 scores, the columns of the `count` largest, in descending order of score."""
    row_count, column_count = scores.shape
    count = min(count, column_count)
    boundaries = np.arange(row_count + 1)
    return _find_top_per_row(boundaries * column_count, scores.ravel(), boundaries * count).reshape(row_count, count)


def backfill_rankings(rankings: IntArray, fallback: IntArray) -> IntArray:
    """Extends each row with the `fallback` items that it lacks, to the width of `fallback`. Padding is -1."""
    row_keys = np.arange(len(fallback))[:, None] << 32
    merged = np.hstack([rankings, np.where(np.isin(row_keys + fallback, row_keys + rankings), -1, fallback)])
    return np.take_along_axis(merged, np.argsort(merged < 0, axis=1, kind="stable"), 1)[:, : fallback.shape[1]]


def prune_rows(matrix: sparse.csr_array, count: int) -> sparse.csr_array:
    """Keeps the `count` largest values of each row, stored in descending order."""
    input_offsets, values = matrix.indptr.astype(np.int64), matrix.data.astype(np.float32, copy=False)
    sizes = np.minimum(np.diff(input_offsets), count)
    output_offsets = compute_offsets(sizes)
    kept = _find_top_per_row(input_offsets, values, output_offsets) + np.repeat(input_offsets[:-1], sizes)
    return sparse.csr_array((values[kept], matrix.indices[kept], output_offsets), matrix.shape)


@njit(cache=True, nogil=True)
def _find_top_per_row(input_offsets: IntArray, values: FloatArray, output_offsets: IntArray) -> IntArray:
    top_indices = np.empty(output_offsets[-1], np.int32)
    for row in range(len(input_offsets) - 1):
        count = output_offsets[row + 1] - output_offsets[row]
        row_indices = find_top_indices(values[input_offsets[row] : input_offsets[row + 1]], count)
        for rank in range(len(row_indices)):
            top_indices[output_offsets[row] + rank] = row_indices[rank]
    return top_indices
