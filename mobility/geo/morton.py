"""Morton codes, by which near points mostly sort near each other."""

import numpy as np

from mobility.kernels.arrays import FloatArray, IntArray

_BIT_COUNT = 16


def compute_morton_codes(x_m: FloatArray, y_m: FloatArray) -> IntArray:
    """Interleaves the bits of each point's column and row, on a square grid that covers all the points."""
    cell_size_m = max(np.ptp(x_m), np.ptp(y_m), 1.0) / (2**_BIT_COUNT - 1)
    indices = np.arange(2**_BIT_COUNT)
    spread = np.sum([(indices >> bit & 1) << 2 * bit for bit in range(_BIT_COUNT)], axis=0)
    columns, rows = (((values - values.min()) / cell_size_m).astype(np.int64) for values in (x_m, y_m))
    return spread[columns] | spread[rows] << 1
