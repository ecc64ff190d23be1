"""Partitions in Ray's object store. Import this only inside `open_ray_session`."""

import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
import ray.data

from mobility.execution.executor import DeviceLoader
from mobility.execution.partitions import Partitions, reduce_tree
from mobility.kernels.arrays import IntArray, compute_offsets
from mobility.runtime.broadcast import RayBroadcast
from mobility.runtime.memory import release_free_memory
from mobility.runtime.resources import get_driver_node_options

# While one task is slow, the others' results wait in the object store.
_MAX_RESULTS_PER_TASK = 3
# After a task of this duration, allocating its memory again costs little in comparison.
_MIN_RELEASE_DURATION_S = 2.0


class RayPartitions[Value](Partitions[Value]):
    """Tasks compute the partitions, and Ray computes again those that are lost with a node."""

    def __init__(self, references: list[ray.ObjectRef[Value]]) -> None:
        self.references = references

    @classmethod
    def from_blocks[Shared](
        cls,
        blocks: list[ray.ObjectRef[pa.Table]],
        row_counts: Sequence[int],
        partition_rows: int,
        function: Callable[[Shared, pa.Table], Value],
        shared: Shared,
    ) -> RayPartitions[Value]:
        """`function(shared, table)` for consecutive slices of `partition_rows` rows of the concatenated blocks."""
        offsets, call = compute_offsets(np.array(row_counts)), ray.put((function, shared))
        references = []
        for start, end in pairwise([*range(0, offsets[-1], partition_rows), offsets[-1]]):
            slices = _locate_rows(offsets, start, end)
            references.append(_apply_to_slices.remote(call, slices, *(blocks[each.block] for each in slices)))
        return cls(references)

    def __len__(self) -> int:
        return len(self.references)

    def __add__(self, other: Partitions[Value]) -> Partitions[Value]:
        assert isinstance(other, RayPartitions)
        return RayPartitions(self.references + other.references)

    def take(self, indices: Iterable[int]) -> Partitions[Value]:
        return RayPartitions([self.references[index] for index in indices])

    def exchange[Piece](
        self, function: Callable[..., Sequence[Piece]], shared: object, count: int
    ) -> Partitions[list[Piece]]:
        call, cut_partition = ray.put((function, shared)), _cut_partition.options(num_returns=count)
        pieces = [cut_partition.remote(call, reference) for reference in self.references]
        # With one return value, Ray gives a reference in place of a list.
        groups = zip(*pieces, strict=True) if count > 1 else [pieces]
        return RayPartitions([_list_values.remote(*group) for group in groups])

    def zip[Other](self, other: Partitions[Other]) -> Partitions[tuple[Value, Other]]:
        assert isinstance(other, RayPartitions)
        return RayPartitions(
            [_pair_values.remote(*pair) for pair in zip(self.references, other.references, strict=True)]
        )

    def map[Result](self, function: Callable[..., Result], shared: object = None) -> RayPartitions[Result]:
        call = ray.put((function, shared))
        return RayPartitions([_apply_to_partition.remote(call, reference) for reference in self.references])

    def collect[Result](self, function: Callable[..., Result], shared: object = None) -> list[Result]:
        return ray.get(self.map(function, shared).references)

    def reduce[Result](
        self,
        function: Callable[..., Result],
        shared: object,
        combine: Callable[[Result, Result], Result] = operator.add,
    ) -> Result:
        # Each reference is dropped once its merge is submitted, so that the store can free its value after the merge.
        results, combine_reference = self.map(function, shared).references[::-1], ray.put(combine)
        leaves = (results.pop() for _ in self.references)
        return ray.get(reduce_tree(leaves, len(self), lambda group: _combine_values.remote(combine_reference, *group)))


def stream_results[Shared, Result](
    blocks: Sequence[ray.ObjectRef[pa.Table]],
    function: Callable[[Shared, pa.Table], Result],
    shared: Shared | DeviceLoader[Shared],
    get_task_limit: Callable[[], int],
) -> Iterator[Result]:
    """`function(shared, block)` for each block, in order, with a bounded number of tasks and of unread results.

    Ray Data would do the same, but its scheduler polls, which costs the driver as much as all its other work.
    """
    call = ray.put((partial(_apply_with_broadcast, function), RayBroadcast(shared)))
    waiting, submitted, running = deque(blocks), deque[ray.ObjectRef[Result]](), list[ray.ObjectRef[Result]]()
    try:
        while waiting or submitted:
            task_limit = get_task_limit()
            while waiting and len(running) < task_limit and len(submitted) < _MAX_RESULTS_PER_TASK * task_limit:
                submitted.append(_apply_to_partition.remote(call, waiting.popleft()))
                running.append(submitted[-1])
            if submitted[0] in running:
                _, running = ray.wait(running, fetch_local=False)
            else:
                yield ray.get(submitted.popleft())
    finally:
        for reference in running:
            ray.cancel(reference)


def _apply_with_broadcast[Shared](
    function: Callable[[Shared, pa.Table], object], shared: RayBroadcast[Shared], block: pa.Table
) -> object:
    return function(shared.get(), block)


def split_into_shards(partitions: Partitions[pa.Table], count: int) -> tuple[list[ray.data.Dataset], pa.Schema]:
    """`count` datasets of consecutive rows, whose sizes differ by at most 1, and their schema.

    Their blocks are in the store of the driver's node. Those of a lost node could not be computed again while the
    restarted training workers hold every core.
    """
    assert isinstance(partitions, RayPartitions)
    row_counts, schemas = zip(*partitions.collect(lambda _, table: (table.num_rows, table.schema)), strict=True)
    offsets, shards = compute_offsets(np.array(row_counts)), []
    copy_slices = _copy_slices.options(**get_driver_node_options())
    for start, end in pairwise(np.arange(count + 1) * offsets[-1] // count):
        slices = _locate_rows(offsets, start, end) or [_BlockSlice(0, 0, 0)]
        blocks = copy_slices.remote(slices, [partitions.references[each.block] for each in slices])
        shards.append(ray.data.from_arrow_refs(list(blocks)))
    return shards, schemas[0]


class _BlockSlice(NamedTuple):
    block: int
    start: int
    end: int


def _locate_rows(offsets: IntArray, start: int, end: int) -> list[_BlockSlice]:
    """The non-empty slices that hold rows `start` to `end` of the blocks that begin at `offsets`."""
    bounds = offsets.clip(start, end)
    return [
        _BlockSlice(block, int(bounds[block] - offsets[block]), int(bounds[block + 1] - offsets[block]))
        for block in np.flatnonzero(np.diff(bounds)).tolist()
    ]


@ray.remote
def _apply_to_partition(call: tuple[Callable[..., Any], object], partition: object) -> object:
    (function, shared), start_s = call, time.monotonic()
    result = function(shared, partition)
    if time.monotonic() - start_s > _MIN_RELEASE_DURATION_S:
        release_free_memory()
    return result


@ray.remote
def _apply_to_slices(call: tuple[Callable[..., Any], object], slices: list[_BlockSlice], *blocks: pa.Table) -> object:
    function, shared = call
    tables = (block[start:end] for block, (_, start, end) in zip(blocks, slices, strict=True))
    return function(shared, pa.concat_tables(tables).combine_chunks())


@ray.remote
def _copy_slices(slices: list[_BlockSlice], blocks: list[ray.ObjectRef[pa.Table]]) -> Iterator[pa.Table]:
    for block, (_, start, end) in zip(blocks, slices, strict=True):
        yield ray.get(block)[start:end]


@ray.remote
def _cut_partition(call: tuple[Callable[..., Sequence[Any]], object], partition: object) -> object:
    function, shared = call
    pieces = tuple(function(shared, partition))
    return pieces if len(pieces) > 1 else pieces[0]


@ray.remote
def _list_values(*values: object) -> list[object]:
    return list(values)


@ray.remote
def _pair_values(first: object, second: object) -> tuple[object, object]:
    return first, second


@ray.remote
def _combine_values(combine: Callable[[Any, Any], object], *values: object) -> object:
    return reduce(combine, values)
