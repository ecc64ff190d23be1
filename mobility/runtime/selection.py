"""Selects a command's `Executor`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

from mobility.execution.executor import Executor
from mobility.execution.local import LocalExecutor
from mobility.runtime.session import ComputeOptions, open_ray_session
from mobility.runtime.tracking import open_trackers
from mobility.storage.step_cache import StepCache

# Less parallel work than this does not repay Ray's start-up.
_MIN_RAY_CPU_S = 20.0


class Workload(Enum):
    """Each value is a rough estimate of the CPU-seconds per input row that Ray can run in parallel."""

    RECOVERY = 2e-5
    ROUTE_PREDICTION = 1e-4
    ROUTE_EVALUATION = 4e-4
    # Its cost depends on the network too, and only Ray Train writes checkpoints.
    ROUTE_TRAINING = math.inf
    # An update, or training from Python, which has no output beside which to keep checkpoints.
    SHORT_ROUTE_TRAINING = 5e-4
    DESTINATION_PREDICTION = 4e-5
    DESTINATION_EVALUATION = 1.3e-4
    DESTINATION_TRAINING = 1.1e-4


@contextmanager
def open_executor(
    options: ComputeOptions, workload: Workload, row_count: int, step_cache: StepCache | None = None
) -> Iterator[Executor]:
    """Ray if `options` ask for it or the job is large, and otherwise this process."""
    if options.requires_ray or row_count * workload.value > _MIN_RAY_CPU_S:
        with open_trackers(options) as trackers, open_ray_session(options):
            from mobility.runtime.ray_executor import RayExecutor

            is_training = workload.name.endswith("_TRAINING")
            yield RayExecutor(options, step_cache, is_training=is_training, trackers=trackers)
    else:
        yield LocalExecutor()
