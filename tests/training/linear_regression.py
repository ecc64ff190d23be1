"""A linear regression task with known coefficients."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from mobility.training.task import ShardContext, copy_to_device, shuffle_rows


def build_datasets(valid_slopes=(1, 2, 3), train_size=161):
    inputs = np.random.default_rng(0).normal(size=(train_size, 3)).astype(np.float32)

    def build_table(inputs, slopes):
        return pa.table([*inputs.T, inputs @ np.array(slopes, np.float32)], ["a", "b", "c", "target"])

    return {"train": build_table(inputs, (1, 2, 3)), "valid": build_table(inputs[:21], valid_slopes)}


class LinearRegression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(3, 1, bias=False)

    def forward(self, inputs, targets):
        return ((self.line(inputs)[:, 0] - targets) ** 2).mean()


@dataclass
class LinearRegressionExamples:
    values: torch.Tensor
    context: ShardContext
    crash_marker_path: Path | None

    def plan_epoch(self, completed_fraction):
        if self.crash_marker_path and 0 < completed_fraction < 1 and not self.crash_marker_path.exists():
            # Waits for the last checkpoint to be stored.
            time.sleep(5)
            self.crash_marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return shuffle_rows(len(self.values), self.context)

    def build_batch(self, indices):
        return self.values[indices, :3], self.values[indices, 3]


@dataclass
class LinearRegressionTask:
    initial_weights: dict | None = None
    # If given, workers create this file and kill themselves in their second epoch, unless it exists.
    crash_marker_path: Path | None = None

    def create_module(self):
        return LinearRegression()

    def load_examples(self, table, context):
        values = copy_to_device(np.column_stack(table.columns), context.device)
        return LinearRegressionExamples(values, context, self.crash_marker_path)
