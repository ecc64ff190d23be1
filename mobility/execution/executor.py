"""The operations that a command distributes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from mobility.execution.partitions import Broadcast, Partitions
from mobility.storage.step_cache import StepCache
from mobility.tables.source import Source
from mobility.training.settings import LoopSettings

if TYPE_CHECKING:
    from mobility.training.loop import TrainingResult
    from mobility.training.task import TrainingTask


@dataclass(frozen=True)
class DeviceLoader[Shared]:
    """Builds `shared` once in each worker, from torch's name of its device. With --gpus, the workers are GPU actors."""

    load: Callable[[str], Shared]


class Executor(ABC):
    """Runs functions in this process or on Ray, with equal results. Each node receives `shared` once."""

    def __init__(self, step_cache: StepCache | None) -> None:
        self.step_cache = step_cache

    @property
    @abstractmethod
    def parallelism(self) -> int:
        """The number of tasks that can run at once."""

    @property
    @abstractmethod
    def local(self) -> Executor:
        """The executor for steps that take less time than distributing them would."""

    @abstractmethod
    def map_batches[Shared, Result](
        self,
        source: Source,
        function: Callable[[Shared, pa.Table], Result],
        shared: Shared | DeviceLoader[Shared],
        batch_rows: int,
    ) -> Iterator[Result]:
        """Applies `function` to each batch of `source`, in order."""

    @abstractmethod
    def map_groups[Shared, Result](
        self,
        source: Source,
        keys: Sequence[str],
        function: Callable[[Shared, pa.Table], Result],
        shared: Shared | DeviceLoader[Shared],
    ) -> Iterator[Result]:
        """Applies `function` to one or more partitions of `source`. Rows with equal `keys` share a partition.

        A partition is sorted by an added column `row`, the index in `source`.
        """

    @abstractmethod
    def map_tasks[Shared, Item, Result](
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> list[Result]:
        """Applies `function` to each item, in order."""

    @abstractmethod
    def load_batches[Shared, Value](
        self, source: Source, function: Callable[[Shared, pa.Table], Value], shared: Shared, partition_rows: int
    ) -> Partitions[Value]:
        """Applies `function` to consecutive slices of `partition_rows` rows. The rows of `source` are independent."""

    @abstractmethod
    def load_groups[Shared, Value](
        self,
        source: Source,
        keys: Sequence[str],
        function: Callable[[Shared, pa.Table], Value],
        shared: Shared,
        partition_rows: int,
    ) -> Partitions[Value]:
        """Applies `function` to hash partitions of about `partition_rows` rows, in the form that `map_groups` gives."""

    @abstractmethod
    def store_partitions[Value](self, values: Iterable[Value]) -> Partitions[Value]:
        """One partition for each of `values`."""

    @abstractmethod
    def broadcast[Value](self, value: Value) -> Broadcast[Value]:
        """For a large part of `shared` that is equal in many calls."""

    @abstractmethod
    def train(
        self,
        task: TrainingTask,
        settings: LoopSettings,
        datasets: Mapping[str, Partitions[pa.Table]],
        on_start: Callable[[], object] = lambda: None,
    ) -> TrainingResult:
        """Runs the training loop. Each worker receives a shard of `train` and of `valid`, if `datasets` has it.

        A shard consists of consecutive rows. Shard sizes differ by at most 1 between the workers. `on_start` is
        called, on any thread, once the workers hold their cores. A cached result does not call it.
        """

    def record_metrics(self, metrics: Mapping[str, object]) -> None:  # noqa: B027
        """Sends the numbers in a nested mapping to --tensorboard and --mlflow, which only Ray serves."""

    def get_or_compute[Result](
        self, result_type: type[Result], inputs: object, compute: Callable[[], Result]
    ) -> Result:
        """Runs `compute` in this process, unless an interrupted run cached its result for the same `inputs`."""
        return compute() if self.step_cache is None else self.step_cache.get_or_compute(result_type, inputs, compute)
