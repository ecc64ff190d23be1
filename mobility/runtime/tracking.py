"""Sends training losses and metrics to TensorBoard or MLflow."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Protocol

from mobility.errors import InputError, OutputError
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import Location

if TYPE_CHECKING:
    from mlflow import MlflowClient


class Tracker(Protocol):
    """One run. It is picklable, since Ray Train calls its callbacks in another process."""

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None: ...


@dataclass(frozen=True)
class _TensorBoardRun:
    directory: Location

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """Each call adds a file, since an object store cannot append. TensorBoard reads them in order of name."""
        from tensorboardX import SummaryWriter

        with TemporaryDirectory() as staging_directory:
            with SummaryWriter(staging_directory) as writer:
                for name, value in scalars.items():
                    writer.add_scalar(name, value, step)
            (events,) = Path(staging_directory).iterdir()
            (self.directory / f"events.out.tfevents.{time.time_ns()}").write_bytes(events.read_bytes())


@dataclass(frozen=True)
class _MlflowRun:
    uri: str
    run_id: str

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        client = _connect_to_mlflow(self.uri)
        from mlflow.entities import Metric

        time_ms = time.time_ns() // 1_000_000
        client.log_batch(self.run_id, [Metric(name, value, time_ms, step) for name, value in scalars.items()])


@contextmanager
def open_trackers(options: ComputeOptions) -> Iterator[list[Tracker]]:
    """Starts a run in each tracker that `options` name. Raises at once if one cannot be written to."""
    run_name, trackers = datetime.now(UTC).strftime("%Y-%m-%dT%H-%M-%S"), list[Tracker]()
    with ExitStack() as stack:
        if options.tensorboard is not None:
            trackers.append(_TensorBoardRun(Location.from_path(options.tensorboard) / run_name))
            trackers[-1].write_scalars({}, 0)
        if options.mlflow is not None:
            trackers.append(stack.enter_context(_open_mlflow_run(options.mlflow, run_name)))
        yield trackers


def write_metrics(trackers: Sequence[Tracker], metrics: Mapping[str, object], step: int = 0) -> None:
    """Writes the numbers in the nested mapping `metrics`. A tracker's failure is a warning, and training continues."""
    scalars = dict(_flatten_metrics(metrics))
    for tracker in trackers:
        try:
            tracker.write_scalars(scalars, step)
        except Exception as error:
            logging.getLogger(__name__).warning(f"Warning: could not record the metrics of step {step}: {error}")


def _flatten_metrics(metrics: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _flatten_metrics(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}", float(value)


@contextmanager
def _open_mlflow_run(uri: str, run_name: str) -> Iterator[_MlflowRun]:
    try:
        client = _connect_to_mlflow(uri)
    except ImportError:
        raise InputError("--mlflow needs an extra: pip install 'mobility[mlflow]'") from None
    except Exception as error:
        raise InputError(f"Invalid --mlflow: {error}") from None
    experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "mobility")
    try:
        experiment = client.get_experiment_by_name(experiment_name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(experiment_name)
        run_id = client.create_run(experiment_id, run_name=run_name).info.run_id
    except Exception as error:
        raise OutputError(f"Cannot start a run in the MLflow experiment {experiment_name!r}: {error}") from None
    status = "FAILED"
    try:
        yield _MlflowRun(uri, run_id)
        status = "FINISHED"
    finally:
        try:
            client.set_terminated(run_id, status)
        except Exception as error:
            logging.getLogger(__name__).warning(f"Warning: could not end the MLflow run {run_id}: {error}")


def _connect_to_mlflow(uri: str) -> MlflowClient:
    # MLflow reads this on import, and otherwise reports its usage to its makers.
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    return MlflowClient(uri)
