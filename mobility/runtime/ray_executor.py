"""The `Executor` on Ray Data, Ray tasks and Ray Train. Import this only inside `open_ray_session`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

import pyarrow as pa
import ray

from mobility.execution.executor import DeviceLoader, Executor
from mobility.execution.local import LocalExecutor
from mobility.execution.partitions import Broadcast, Partitions
from mobility.runtime.broadcast import RayBroadcast
from mobility.runtime.datasets import (
    apply_to_bucket,
    list_blocks,
    map_blocks,
    map_source,
    materialize_source,
    shuffle_source,
)
from mobility.runtime.memory import release_free_memory
from mobility.runtime.partitions import RayPartitions, stream_results
from mobility.runtime.session import ComputeOptions
from mobility.runtime.tracking import Tracker, write_metrics
from mobility.storage.step_cache import StepCache
from mobility.tables.source import Source
from mobility.training.settings import LoopSettings

if TYPE_CHECKING:
    from mobility.training.loop import TrainingResult
    from mobility.training.task import TrainingTask

# A worker holds one bucket at a time.
_BUCKET_ROW_COUNT, _MIN_BUCKET_COUNT = 250_000, 4


class RayExecutor(Executor):
    def __init__(
        self,
        options: ComputeOptions,
        step_cache: StepCache | None,
        *,
        is_training: bool = False,
        trackers: Sequence[Tracker] = (),
    ) -> None:
        """`options.workers` counts training workers if `is_training`, and otherwise limits the concurrent tasks."""
        super().__init__(step_cache)
        self._options, self._trackers, self._training_numbers = options, trackers, count(1)
        self._data_options = replace(options, workers=None) if is_training else options

    @property
    def parallelism(self) -> int:
        return self._data_options.workers or max(int(ray.cluster_resources().get("CPU", 0)), 1)

    @property
    def local(self) -> Executor:
        # On a cluster, a GPU that the driver sees is one that Ray may have assigned to another job.
        may_use_gpu = self._options.cluster_address is None and self._options.gpus != 0
        return LocalExecutor(device=None if may_use_gpu else "cpu")

    def map_batches[Shared, Result](
        self,
        source: Source,
        function: Callable[[Shared, pa.Table], Result],
        shared: Shared | DeviceLoader[Shared],
        batch_rows: int,
    ) -> Iterator[Result]:
        if not source.row_count:
            return self.local.map_batches(source, function, shared, batch_rows)
        return map_source(source, function, shared, self._data_options, batch_rows, self.parallelism)

    def map_groups[Shared, Result](
        self,
        source: Source,
        keys: Sequence[str],
        function: Callable[[Shared, pa.Table], Result],
        shared: Shared | DeviceLoader[Shared],
    ) -> Iterator[Result]:
        if not source.row_count:
            yield from self.local.map_groups(source, keys, function, shared)
            return
        # The bucket count, and so the order of the results, depends only on the source.
        bucket_count = max(math.ceil(source.row_count / _BUCKET_ROW_COUNT), _MIN_BUCKET_COUNT)
        buckets, index = shuffle_source(source, keys, bucket_count, self._data_options)
        apply = partial(apply_to_bucket, function, index)
        if isinstance(shared, DeviceLoader) and self._options.gpus:
            yield from map_blocks(buckets, apply, shared, self._data_options)
        else:
            yield from stream_results(list_blocks(buckets)[0], apply, shared, self._get_task_limit)

    def _get_task_limit(self) -> int:
        """Without --workers, tasks beyond the current cores stay pending, which makes the autoscaler add nodes."""
        return self._data_options.workers or 2 * self.parallelism

    def map_tasks[Shared, Item, Result](
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> list[Result]:
        return self.store_partitions(items).collect(function, shared)

    def load_batches[Shared, Value](
        self, source: Source, function: Callable[[Shared, pa.Table], Value], shared: Shared, partition_rows: int
    ) -> Partitions[Value]:
        if not source.row_count:
            return self.store_partitions([function(shared, source.read())])
        blocks, row_counts = list_blocks(materialize_source(source, self._data_options))
        return RayPartitions.from_blocks(blocks, row_counts, partition_rows, function, shared)

    def load_groups[Shared, Value](
        self,
        source: Source,
        keys: Sequence[str],
        function: Callable[[Shared, pa.Table], Value],
        shared: Shared,
        partition_rows: int,
    ) -> Partitions[Value]:
        if not source.row_count:
            return self.store_partitions(self.local.map_groups(source, keys, function, shared))
        buckets, index = shuffle_source(source, keys, math.ceil(source.row_count / partition_rows), self._data_options)
        return RayPartitions[pa.Table](list_blocks(buckets)[0]).map(partial(apply_to_bucket, function, index), shared)

    def store_partitions[Value](self, values: Iterable[Value]) -> Partitions[Value]:
        return RayPartitions([ray.put(value) for value in values])

    def broadcast[Value](self, value: Value) -> Broadcast[Value]:
        shared = RayBroadcast(value)
        # Pickling a model computes its search index.
        release_free_memory()
        return shared

    def train(
        self,
        task: TrainingTask,
        settings: LoopSettings,
        datasets: Mapping[str, Partitions[pa.Table]],
        on_start: Callable[[], object] = lambda: None,
    ) -> TrainingResult:
        # torch takes seconds to import, and only training needs it.
        from mobility.runtime.training import TrackingCallback, train_on_ray

        release_free_memory()
        stage = f"{next(self._training_numbers)}-{type(task).__name__.removesuffix('Task')}"
        callbacks = [TrackingCallback(self._trackers, stage)] if self._trackers else []
        return train_on_ray(task, settings, self._options, self.step_cache, datasets, callbacks, on_start)

    def record_metrics(self, metrics: Mapping[str, object]) -> None:
        write_metrics(self._trackers, {"metrics": metrics})
