"""Fixed-shape training examples.

A lane is a row of `length` steps, each of which is one target. It holds several whole trips of equal length, or a part
of a long trip, so a network processes each stay once for all the prefixes that contain it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from mobility.destinations.examples import get_trip_rows
from mobility.kernels.arrays import IntArray, concatenate_ranges
from mobility.training.settings import LoopSettings
from mobility.training.task import copy_to_device


def pack_lanes(prefix_lengths: IntArray, length: int) -> tuple[IntArray, IntArray]:
    """Two arrays [lanes, length]: each step's row, and its index in its trip's segment. Padding is -1 and 0."""
    trips = get_trip_rows(prefix_lengths)
    segment_counts = -(-(trips.sizes - 1) // length)
    offsets = concatenate_ranges(np.zeros_like(segment_counts), segment_counts) * length + 1
    starts = trips.offsets[:-1].repeat(segment_counts) + offsets
    sizes = np.minimum(trips.sizes.repeat(segment_counts) - offsets, length)
    row_blocks, depth_blocks = [np.empty((0, length), np.int64)], [np.empty((0, length), np.int64)]
    for size in np.unique(sizes).tolist():
        per_lane, selected = length // size, starts[sizes == size]
        lane_starts = np.pad(selected, (0, -len(selected) % per_lane), constant_values=-length).reshape(-1, per_lane, 1)
        rows = np.maximum(lane_starts + np.arange(size), -1).reshape(len(lane_starts), -1)
        rows = np.pad(rows, ((0, 0), (0, length - rows.shape[1])), constant_values=-1)
        row_blocks.append(rows)
        depth_blocks.append(np.where(rows < 0, 0, np.arange(length) % size))
    return np.vstack(row_blocks), np.vstack(depth_blocks).astype(np.int32)


def compute_step_lags(depths: Tensor) -> tuple[Tensor, Tensor]:
    """[steps, steps]: how far each step follows each other. [lanes, steps, steps]: whether it is in the prefix."""
    steps = torch.arange(depths.shape[1], device=depths.device)
    lags = steps[:, None] - steps
    return lags.clamp(min=0), (lags >= 0) & (lags <= depths[:, :, None])


def convert_batch_to_lanes(loop: LoopSettings, length: int) -> LoopSettings:
    """A copy whose `batch_size` counts lanes instead of targets."""
    return loop.replace_values({"batch_size": math.ceil(loop.batch_size / length)})


def build_array_table(arrays: Mapping[str, NDArray[Any]]) -> pa.Table:
    """One column for each array, whose first axis is the rows. `read_array_table` restores the other axes."""
    fields, columns = [], []
    for name, array in arrays.items():
        columns.append(pa.FixedSizeListArray.from_arrays(array.reshape(-1), math.prod(array.shape[1:])))
        fields.append(":".join([name, *map(str, array.shape[1:])]))
    return pa.table(columns, fields)


def read_array_table(table: pa.Table, device: torch.device) -> dict[str, Tensor]:
    tensors = {}
    for field, column in zip(table.column_names, table.columns, strict=True):
        name, *shape = field.split(":")
        chunks = [chunk.flatten().to_numpy().reshape(-1, *map(int, shape)) for chunk in column.chunks]
        chunks = chunks or [np.empty((0, *map(int, shape)), column.type.value_type.to_pandas_dtype())]
        # Copying chunk by chunk avoids a second temporary of the column's size.
        tensors[name] = copy_to_device(chunks[0][:0], device).new_empty(len(table), *map(int, shape))
        for destination, chunk in zip(tensors[name].split([len(chunk) for chunk in chunks]), chunks, strict=True):
            destination.copy_(copy_to_device(chunk, device))
    return tensors
