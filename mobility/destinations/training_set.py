"""What the training of a scorer needs: partitioned examples, their vocabulary, and an executor."""

from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa
import torch

from mobility.destinations.settings import DestinationSettings
from mobility.destinations.vocabulary import Vocabulary
from mobility.execution.executor import Executor
from mobility.execution.partitions import Partitions
from mobility.training.settings import LoopSettings
from mobility.training.task import TrainingTask
from mobility.training.weights import WeightArrays, view_as_arrays


@dataclass(frozen=True)
class TrainingSet:
    """`settings` come from `resolve_sizes`. With `is_update`, networks continue from trained weights."""

    examples: Partitions[pa.Table]
    target_count: int
    final_count: int
    max_prefix_length: int
    vocabulary: Vocabulary
    settings: DestinationSettings
    executor: Executor
    is_update: bool

    def adapt_loop(self, loop: LoopSettings) -> LoopSettings:
        """`loop` with the schedule of an update, if this is one, and a batch that gives `least_steps` steps."""
        least_steps, update = self.settings.least_steps, self.settings.update
        if self.is_update:
            least_steps = least_steps * update.epochs // max(loop.epochs, update.epochs)
            learning_rate = loop.learning_rate * update.learning_rate_factor
            changes = {"epochs": update.epochs, "learning_rate": learning_rate, "seed": loop.seed + update.seed}
            loop = loop.replace_values(changes)
        return loop.limit_batch_size(self.target_count, least_steps)


def transfer_weights(task: TrainingTask, trained: WeightArrays, constants: Collection[str]) -> WeightArrays:
    """The weights of the task's new module, overwritten by `trained` except for `constants`.

    The rows of items and labels that `trained` lacks keep their seeded initial values.
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        weights = view_as_arrays(task.create_module().state_dict())
    for name, values in trained.items():
        if name not in constants:
            weights[name][tuple(map(slice, values.shape))] = values
    return weights
