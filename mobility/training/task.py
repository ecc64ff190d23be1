"""What the training loop needs from a model: a module, and examples that stay on the training device."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mobility.training.weights import WeightArrays


class ShardContext(NamedTuple):
    """How one worker's shard is used. An epoch has `step_count` steps."""

    device: torch.device
    step_count: int
    is_training: bool


class DeviceExamples(Protocol):
    """One worker's examples, as tensors on its device."""

    def plan_epoch(self, completed_fraction: float) -> Iterable[Tensor]:
        """The argument of `build_batch` for each step, on the device. They have few distinct shapes.

        `completed_fraction` of the epochs precede this one. Random numbers come from torch's seeded generators.
        """

    def build_batch(self, indices: Tensor) -> Sequence[Any]:
        """The module's arguments.

        A GPU replays this method and the module as a CUDA graph. Neither may therefore read a tensor's value on the
        host, copy from the host, depend on mutable Python state, or have a shape that depends on values.
        """


class TrainingTask(Protocol):
    """It holds no examples: each worker receives its shard of them as a table, with one row for each."""

    @property
    def initial_weights(self) -> WeightArrays | None:
        """The state dict to start from, or None for the module's own initialisation."""

    def create_module(self) -> nn.Module:
        """A new module. Called with a batch, it returns the mean loss of an example."""

    def load_examples(self, table: pa.Table, context: ShardContext) -> DeviceExamples:
        """`table` has at least one row."""


def copy_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Also copies for the CPU, since an array from Ray's object store is read-only and torch does not enforce that."""
    return torch.tensor(array, device=device)


def shuffle_rows(row_count: int, context: ShardContext) -> Tensor:
    """[steps, batch]: every row in random order. Fewer than `step_count` rows are repeated, to fill the matrix."""
    batch_size = math.ceil(row_count / context.step_count)
    positions = torch.arange(context.step_count * batch_size, device=context.device) % row_count
    return torch.randperm(row_count, device=context.device)[positions].view(context.step_count, batch_size)
