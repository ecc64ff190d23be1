"""Ragged operations in torch whose results have a shape that does not depend on the data."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A capacity is this many standard deviations above the mean size, so that few steps in a thousand exceed it.
_CAPACITY_MARGIN = 3.5
# Matrix kernels are fastest on whole tiles.
_CAPACITY_MULTIPLE = 16


class Sizer:
    """Decides the length of each array of one batch: its capacity or, without `capacities`, its exact size."""

    def __init__(self, capacities: Mapping[str, int] | None = None) -> None:
        self._capacities = capacities
        self.sizes: dict[str, Tensor] = {}

    def get_length(self, name: str, size: Tensor) -> int:
        self.sizes[name] = size
        return max(int(size), 1) if self._capacities is None else self._capacities[name]

    def check_capacities(self) -> Tensor | bool:
        """False if an array was truncated. The batch's indices are then in range, but wrong."""
        if self._capacities is None:
            return True
        return torch.stack([size <= self._capacities[name] for name, size in self.sizes.items()]).all()


def estimate_capacities(samples: list[Sizer]) -> dict[str, int]:
    sizes = defaultdict[str, list[int]](list)
    for sample in samples:
        for name, size in sample.sizes.items():
            sizes[name].append(int(size))
    bounds = {name: max(np.mean(values) + _CAPACITY_MARGIN * np.std(values), *values) for name, values in sizes.items()}
    return {name: int(bound // _CAPACITY_MULTIPLE + 1) * _CAPACITY_MULTIPLE for name, bound in bounds.items()}


class Ranges(NamedTuple):
    """Concatenated ranges. Padding has the value 0 and belongs to the last range."""

    values: Tensor
    range_indices: Tensor
    is_valid: Tensor


def expand_ranges(starts: Tensor, sizes: Tensor, length: int) -> Ranges:
    """Concatenates `range(start, start + size)` for each pair, and pads or truncates the result to `length`."""
    ends, positions = sizes.cumsum(0), torch.arange(length, device=starts.device)
    boundaries = ends.new_zeros(length + 1).scatter_add_(0, ends[:-1].clamp(max=length), torch.ones_like(ends[:-1]))
    range_indices, is_valid = boundaries[:-1].cumsum(0), positions < ends[-1]
    values = (starts - ends + sizes).index_select(0, range_indices) + positions
    return Ranges(values * is_valid, range_indices, is_valid)


def deduplicate_indices(indices: Tensor, bound: int, sizer: Sizer, name: str) -> tuple[Tensor, Tensor]:
    """The distinct `indices`, padded with zeros, and the position of each index among them. All are below `bound`.

    It neither sorts nor initialises a table, so its time does not grow with `bound`.
    """
    occurrences = torch.arange(len(indices), device=indices.device)
    representatives = indices.new_empty(bound).scatter_(0, indices, occurrences).index_select(0, indices)
    counts = (representatives == occurrences).cumsum(0)
    length = sizer.get_length(name, counts[-1])
    positions = counts.index_select(0, representatives).clamp(max=length) - 1
    return indices.new_zeros(length).scatter_(0, positions, indices), positions
