"""The `Executor` that runs everything in this process."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from mobility.execution.executor import DeviceLoader, Executor
from mobility.execution.partitions import Broadcast, LocalPartitions, Partitions
from mobility.tables.partitioning import assign_buckets
from mobility.tables.source import Source
from mobility.training.settings import LoopSettings

if TYPE_CHECKING:
    from mobility.training.loop import TrainingResult
    from mobility.training.task import TrainingTask


@dataclass(frozen=True)
class _LocalBroadcast[Value]:
    value: Value

    def get(self) -> Value:
        return self.value


class LocalExecutor(Executor):
    def __init__(self, *, device: str | None = None) -> None:
        """`device` is torch's name of a device. By default, training uses a GPU if there is one."""
        super().__init__(None)
        self._device = device

    @property
    def parallelism(self) -> int:
        return 1

    @property
    def local(self) -> Executor:
        return self

    def map_batches[Shared, Result](
        self,
        source: Source,
        function: Callable[[Shared, pa.Table], Result],
        shared: Shared | DeviceLoader[Shared],
        batch_rows: int,
    ) -> Iterator[Result]:
        loaded = self._load_shared(shared)
        return (function(loaded, table) for table in source.iter_batches(batch_rows))

    def map_groups[Shared, Result](
        self,
        source: Source,
        keys: Sequence[str],
        function: Callable[[Shared, pa.Table], Result],
        shared: Shared | DeviceLoader[Shared],
    ) -> Iterator[Result]:
        yield function(self._load_shared(shared), _read_numbered_rows(source))

    def map_tasks[Shared, Item, Result](
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> list[Result]:
        return [function(shared, item) for item in items]

    def load_batches[Shared, Value](
        self, source: Source, function: Callable[[Shared, pa.Table], Value], shared: Shared, partition_rows: int
    ) -> Partitions[Value]:
        return LocalPartitions(
            function(shared, table) for table in _rebatch_tables(source.iter_batches(), partition_rows)
        )

    def load_groups[Shared, Value](
        self,
        source: Source,
        keys: Sequence[str],
        function: Callable[[Shared, pa.Table], Value],
        shared: Shared,
        partition_rows: int,
    ) -> Partitions[Value]:
        # Ray has only the estimate of the row count, which reading replaces.
        bucket_count = max(math.ceil(source.row_count / partition_rows), 1)
        table = _read_numbered_rows(source)
        buckets = assign_buckets(table, keys, bucket_count)
        order = np.argsort(buckets, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1)
        return LocalPartitions(function(shared, table.take(rows)) for rows in groups)

    def store_partitions[Value](self, values: Iterable[Value]) -> Partitions[Value]:
        return LocalPartitions(values)

    def broadcast[Value](self, value: Value) -> Broadcast[Value]:
        return _LocalBroadcast(value)

    def train(
        self,
        task: TrainingTask,
        settings: LoopSettings,
        datasets: Mapping[str, Partitions[pa.Table]],
        on_start: Callable[[], object] = lambda: None,
    ) -> TrainingResult:
        # torch takes seconds to import, and only training needs it.
        import torch

        from mobility.training.loop import train_module

        device = None if self._device is None else torch.device(self._device)
        tables = {name: pa.concat_tables(data.collect(lambda _, table: table)) for name, data in datasets.items()}
        on_start()
        return train_module(task, settings, tables, device=device)

    def _load_shared[Shared](self, shared: Shared | DeviceLoader[Shared]) -> Shared:
        return shared.load(self._device or "cpu") if isinstance(shared, DeviceLoader) else shared


def _read_numbered_rows(source: Source) -> pa.Table:
    table = source.read()
    return table.append_column("row", pa.array(np.arange(table.num_rows)))


def _rebatch_tables(tables: Iterator[pa.Table], row_count: int) -> Iterator[pa.Table]:
    """At least one table. Each but the last has `row_count` rows."""
    pending = next(tables)
    while True:
        while pending.num_rows > row_count:
            yield pending[:row_count].combine_chunks()
            pending = pending[row_count:]
        if (table := next(tables, None)) is None:
            break
        pending = pa.concat_tables([pending, table])
    yield pending.combine_chunks()
