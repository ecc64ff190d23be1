"""Sums by integer key, which merge across partitions."""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray, IntArray


class KeyedSums(NamedTuple):
    """Sorted distinct keys, and a row of sums for each."""

    keys: IntArray
    values: FloatArray

    @classmethod
    def from_rows(cls, keys: IntArray, values: FloatArray) -> KeyedSums:
        """Sums the rows of `values` that have equal `keys`."""
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
        return cls(keys[starts], np.add.reduceat(values[order], starts))

    def merge(self, other: KeyedSums) -> KeyedSums:
        return KeyedSums.from_rows(np.append(self.keys, other.keys), np.concatenate([self.values, other.values]))
