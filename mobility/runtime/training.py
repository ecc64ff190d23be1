"""The training loop on Ray Train. Import this only inside `open_ray_session`."""

import json
import logging
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any, NamedTuple

import pyarrow as pa
import ray
import ray.train
import torch
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.v2._internal.constants import CHECKPOINT_MANAGER_SNAPSHOT_FILENAME
from ray.util.queue import Queue

from mobility.errors import InputError
from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import FloatArray
from mobility.runtime.datasets import iterate_blocks
from mobility.runtime.partitions import split_into_shards
from mobility.runtime.resources import (
    check_gpus,
    count_worker_slots,
    create_driver_queue,
    list_nodes,
    report_waiting,
    select_thread_count,
)
from mobility.runtime.session import ComputeOptions
from mobility.runtime.single_machine import SingleMachineConfig, SingleMachineTrainer
from mobility.runtime.tracking import Tracker, write_metrics
from mobility.storage.fingerprints import compute_fingerprint
from mobility.storage.locations import Location
from mobility.storage.step_cache import StepCache
from mobility.training.checkpoints import load_checkpoint, save_checkpoint
from mobility.training.loop import TrainingResult, TrainingState, train_module
from mobility.training.settings import LoopSettings
from mobility.training.task import TrainingTask

logger = logging.getLogger("mobility")

# Reporting a checkpoint can take a second, so short epochs do not each get one.
_CHECKPOINT_INTERVAL_S = 20.0
_MAX_FAILURES = 5
_MAX_THREADS = 8


class _EncodableResult(NamedTuple):
    """`TrainingResult`, in types that `StepCache` stores."""

    weights: dict[str, FloatArray]
    history: list[dict[str, float]]
    best_epoch: int


class TrackingCallback(ray.train.UserCallback):
    """Writes each epoch's record under `stage`. Ray Train's controller calls it, on the driver's node."""

    def __init__(self, trackers: Sequence[Tracker], stage: str) -> None:
        self._trackers, self._stage = trackers, stage

    def after_report(self, run_context: object, metrics: list[dict[str, float]], checkpoint: object) -> None:
        record = dict(metrics[0])
        write_metrics(self._trackers, {self._stage: record}, int(record.pop("epoch")))


def train_on_ray(
    task: TrainingTask,
    settings: LoopSettings,
    options: ComputeOptions,
    step_cache: StepCache | None,
    datasets: Mapping[str, Partitions[pa.Table]],
    callbacks: Sequence[ray.train.UserCallback],
    on_start: Callable[[], object],
) -> TrainingResult:
    """Resumes from the last checkpoint if a worker dies, or, with `step_cache`, if a killed run is started again."""
    run_trainer = partial(_run_trainer, task, settings, options, datasets, callbacks, on_start)
    if step_cache is None:
        with TemporaryDirectory(prefix="mobility-") as directory:
            # Workers on other nodes could not store checkpoints here.
            result = run_trainer(Location.from_path(directory) / "run", options.cluster_address is None)
    else:
        fingerprints = {name: data.compute_fingerprint() for name, data in datasets.items()}
        inputs = compute_fingerprint([task, settings, fingerprints])
        # Ray Train resumes a run whose name it finds in the storage.
        checkpoints = step_cache.get_entry_location(("checkpoints", inputs))
        result = step_cache.get_or_compute(_EncodableResult, inputs, partial(run_trainer, checkpoints, True))
        checkpoints.delete()
    weights = {name: torch.tensor(array) for name, array in result.weights.items()}
    return TrainingResult(weights, result.history, result.best_epoch)


def _run_trainer(
    task: TrainingTask,
    settings: LoopSettings,
    options: ComputeOptions,
    datasets: Mapping[str, Partitions[pa.Table]],
    callbacks: Sequence[ray.train.UserCallback],
    on_start: Callable[[], object],
    checkpoints: Location,
    saves_checkpoints: bool,
) -> _EncodableResult:
    scaling, thread_count = _configure_scaling(settings, options)
    settings = settings.replace_values({"threads": thread_count})
    _discard_corrupt_checkpoints(checkpoints)
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    # Ray Train's own split drops rows, and deals the rest differently after each restart.
    shards, schemas = dict[str, Any](), {}
    for name, partitions in datasets.items():
        rank_shards, schemas[name] = split_into_shards(partitions, scaling.num_workers)
        shards |= {f"{name}-{rank}": shard for rank, shard in enumerate(rank_shards)}
    trainer_class, torch_config_class = (
        (SingleMachineTrainer, SingleMachineConfig) if options.cluster_address is None else (TorchTrainer, TorchConfig)
    )
    with _forward_logs(scaling, on_start) as log_queue, _restore_sigint_handler():
        result = trainer_class(
            _run_worker,
            train_loop_config={
                "task": ray.put(task),
                "settings": settings,
                "log_queue": log_queue,
                "schemas": schemas,
                "saves_checkpoints": saves_checkpoints,
                "reports_every_epoch": bool(callbacks),
            },
            datasets=shards,
            dataset_config=ray.train.DataConfig(datasets_to_split=[]),
            scaling_config=scaling,
            torch_config=torch_config_class(select_backend(scaling.resources_per_worker["GPU"]), timeout_s=600),
            run_config=ray.train.RunConfig(
                name=checkpoints.name,
                storage_path=checkpoints.parent.path,
                storage_filesystem=checkpoints.filesystem,
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
                # Threads that spin while they wait make training many times slower on a node with other work.
                worker_runtime_env={"env_vars": {"OMP_WAIT_POLICY": "PASSIVE"}},
                callbacks=list(callbacks),
                failure_config=ray.train.FailureConfig(max_failures=_MAX_FAILURES),
            ),
        ).fit()
    if isinstance(result.return_value, InputError):
        raise result.return_value
    return result.return_value


def _configure_scaling(settings: LoopSettings, options: ComputeOptions) -> tuple[ray.train.ScalingConfig, int]:
    """Also returns each worker's thread count."""
    worker_count = options.workers or 1
    gpus = options.gpus if options.gpus is not None else int(count_worker_slots(list_nodes(), 0, 1) >= worker_count)
    if gpus:
        check_gpus(options, gpus, worker_count)
    thread_count = select_thread_count(list_nodes(), worker_count, gpus, settings.threads or _MAX_THREADS)
    resources = {"CPU": thread_count, "GPU": gpus}
    return ray.train.ScalingConfig(
        num_workers=worker_count, use_gpu=gpus > 0, resources_per_worker=resources
    ), thread_count


def select_backend(gpus_per_worker: float) -> str:
    """Left to torch, the backend is NCCL alone wherever a GPU is visible. NCCL refuses two ranks on one card."""
    return "cpu:gloo,cuda:nccl" if gpus_per_worker >= 1 else "gloo"


def _discard_corrupt_checkpoints(checkpoints: Location) -> None:
    """Ray rewrites its list of checkpoints in place. Truncated by a kill or a full disk, it would fail every rerun."""
    try:
        json.loads((checkpoints / CHECKPOINT_MANAGER_SNAPSHOT_FILENAME).read_bytes())
    except ValueError:
        checkpoints.delete()


@contextmanager
def _restore_sigint_handler() -> Iterator[None]:
    """Ray Train's own handler outlives `fit`. It would ignore later interrupts, and keep the controller alive."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


@contextmanager
def _forward_logs(scaling: ray.train.ScalingConfig, on_start: Callable[[], object]) -> Iterator[Queue]:
    """Carries rank 0's log to the driver, whose terminal shows none of Ray's, and reports workers that cannot start."""
    log_queue, has_started = create_driver_queue(), Event()

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not has_started.is_set():
                has_started.set()
                on_start()
            if logger.isEnabledFor(record.levelno):
                logger.handle(record)

    worker_count, cpus, gpus = scaling.num_workers, *map(scaling.resources_per_worker.get, ("CPU", "GPU"))

    def is_waiting() -> bool:
        return not has_started.is_set() or count_worker_slots(list_nodes(), cpus, gpus) < worker_count

    listener = QueueListener(log_queue, Forwarder())
    listener.start()
    try:
        with report_waiting(is_waiting, worker_count, cpus, gpus):
            yield log_queue
    finally:
        listener.stop()
        log_queue.shutdown(force=True)


def _read_shards(schemas: Mapping[str, pa.Schema]) -> dict[str, pa.Table]:
    rank, tables = ray.train.get_context().get_world_rank(), {}
    for name, schema in schemas.items():
        blocks = iterate_blocks(ray.train.get_dataset_shard(f"{name}-{rank}"))
        tables[name] = pa.concat_tables([schema.empty_table(), *blocks])
    return tables


def _run_worker(config: dict[str, Any]) -> _EncodableResult | InputError | None:
    is_rank_0 = ray.train.get_context().get_world_rank() == 0
    if is_rank_0:
        logger.setLevel(logging.DEBUG)
        logger.handlers = [QueueHandler(config["log_queue"])]
        logger.debug("The workers have started")
    resume = None
    if (checkpoint := ray.train.get_checkpoint()) is not None:
        with checkpoint.as_directory() as directory:
            resume = load_checkpoint(Path(directory))
        logger.info(f"Resumed from the checkpoint of epoch {len(resume.history)}")

    def on_epoch(progress: TrainingState) -> None:
        history = progress.history
        # Every rank must report equally often, and the loop gives them all the same history.
        elapsed_s = sum(record["seconds"] for record in history)
        previous_elapsed_s = elapsed_s - history[-1]["seconds"]
        is_due = elapsed_s // _CHECKPOINT_INTERVAL_S > previous_elapsed_s // _CHECKPOINT_INTERVAL_S
        if config["saves_checkpoints"] and (is_due or len(history) == 1):
            with TemporaryDirectory() as directory:
                if is_rank_0:
                    save_checkpoint(progress, Path(directory))
                ray.train.report(history[-1], ray.train.Checkpoint.from_directory(directory) if is_rank_0 else None)
        elif config["reports_every_epoch"]:
            ray.train.report(history[-1])

    try:
        task, shards = ray.get(config["task"]), _read_shards(config["schemas"])
        fitted = train_module(task, config["settings"], shards, device=get_device(), resume=resume, on_epoch=on_epoch)
    except InputError as error:
        # If it were raised, Ray would retry as if the worker had died.
        return error
    weights = {name: tensor.numpy() for name, tensor in fitted.weights.items()}
    return _EncodableResult(weights, fitted.history, fitted.best_epoch) if is_rank_0 else None
