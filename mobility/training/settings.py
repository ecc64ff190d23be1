"""Settings of the training loop, importable without torch."""

import math
from typing import Literal, Self

from pydantic import Field

from mobility.settings import Settings


class LoopSettings(Settings):
    epochs: int = Field(default=10, ge=1)
    """The maximum number of passes over the training data."""
    batch_size: int = Field(default=32, ge=1)
    """Examples in a step, over all workers together."""
    learning_rate: float = Field(default=1e-3, gt=0)
    """The learning rate, or its peak under the one-cycle schedule."""
    gpu_batch_factor: int = Field(default=1, ge=1)
    """On GPUs, multiply `batch_size` by up to this for each worker, and the learning rate by the square root."""
    min_gpu_steps: int = Field(default=1000, ge=1)
    """`gpu_batch_factor` applies only as far as it leaves this many steps in all epochs together."""
    optimizer: Literal["adamw", "amsgrad"] = "adamw"
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """Adam's beta1."""
    weight_decay: float = Field(default=0.0, ge=0)
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    patience: int = Field(default=5, ge=1)
    """Stop after this many epochs without a lower validation loss."""
    mixed_precision: bool = True
    """Use 16-bit arithmetic on a GPU, and on a CPU that has bfloat16 instructions."""
    threads: int | None = Field(default=None, ge=1)
    """CPU threads for each worker. Default: its share of a node's cores. Only large batches benefit from several."""
    seed: int = Field(default=0, ge=0)

    def limit_batch_size(self, example_count: int, min_step_count: int) -> Self:
        """A copy whose `batch_size` is small enough to give about `min_step_count` steps, but at least 4."""
        limit = max(4, math.ceil(example_count * self.epochs / max(min_step_count, 1)))
        return self.replace_values({"batch_size": min(self.batch_size, limit)})

    def scale_to_gpus(self, example_count: int, worker_count: int) -> Self:
        """A copy with the batch that `gpu_batch_factor` allows.

        Adam's rate grows with the square root of the batch. So does `weight_decay`, which the rate multiplies, so that
        weights decay equally in an epoch.
        """
        max_factor = self.gpu_batch_factor * worker_count if self.gpu_batch_factor > 1 else 1
        factor = max(1, min(max_factor, example_count * self.epochs / (self.batch_size * self.min_gpu_steps)))
        return self.replace_values(
            {
                "batch_size": round(self.batch_size * factor),
                "learning_rate": self.learning_rate * math.sqrt(factor),
                "weight_decay": self.weight_decay * math.sqrt(factor),
                "gpu_batch_factor": 1,
            }
        )
