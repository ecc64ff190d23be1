"""The training loop. It runs in one process, or as one rank of a torch process group."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import torch
import torch.distributed as distributed
from numpy.random import SeedSequence
from torch import Tensor

from mobility.errors import InputError
from mobility.progress import ProgressReporter
from mobility.training.cuda_graphs import GraphedFunction
from mobility.training.settings import LoopSettings
from mobility.training.task import DeviceExamples, ShardContext, TrainingTask
from mobility.training.threads import limit_torch_threads
from mobility.training.weights import view_as_tensors

_VALIDATION_BATCH_FACTOR = 8
_WARM_UP_FRACTION = 0.1


@dataclass
class TrainingState:
    """The state needed to resume after an epoch. `history` has one record for each epoch."""

    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    gradient_scaler: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainingResult:
    """The weights of the epoch with the lowest validation loss."""

    weights: dict[str, Tensor]
    history: list[dict[str, float]]
    best_epoch: int


def _log_epoch(record: dict[str, float], epochs: int) -> None:
    validation_text = f", validation {record['valid_loss']:.4f}" if "valid_loss" in record else ""
    logging.getLogger(__name__).info(
        f"Epoch {record['epoch']:.0f}/{epochs}: loss {record['train_loss']:.4f}{validation_text} "
        f"({record['seconds']:.1f} s)"
    )


def train_module(
    task: TrainingTask,
    settings: LoopSettings,
    datasets: Mapping[str, pa.Table],
    *,
    device: torch.device | None = None,
    resume: TrainingState | None = None,
    on_epoch: Callable[[TrainingState], None] | None = None,
) -> TrainingResult:
    """Trains on `device`, by default a GPU if there is one.

    `datasets` holds this rank's shard of `train` and, optionally, of `valid`. Without validation examples, every epoch
    runs and the last one's weights are kept.
    """
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with limit_torch_threads(settings.threads):
        return _run_epochs(_TrainingRun(task, settings, datasets, device), resume, on_epoch)


def _run_epochs(
    run: _TrainingRun, resume: TrainingState | None, on_epoch: Callable[[TrainingState], None] | None
) -> TrainingResult:
    settings, progress = run.settings, resume or TrainingState()
    if resume is not None:
        run.module.load_state_dict(resume.weights)
        run.optimizer.load_state_dict({**run.optimizer.state_dict(), "state": resume.optimizer})
        # The scaler's state is empty if the checkpoint is from a device that needs none.
        run.scaler.load_state_dict(run.scaler.state_dict() | resume.gradient_scaler)
    for epoch in range(len(progress.history) + 1, settings.epochs + 1):
        if epoch - progress.best_epoch > settings.patience:
            break
        start_time = time.perf_counter()
        record = {"epoch": epoch, "train_loss": run.train_epoch(epoch)}
        if run.valid.step_count:
            record["valid_loss"] = run.compute_validation_loss()
        if not all(map(math.isfinite, record.values())):
            raise InputError(
                f"The loss is not finite in epoch {epoch}. Lower the learning rate from {settings.learning_rate:g}."
            )
        progress.weights = run.module.state_dict()
        progress.optimizer = run.optimizer.state_dict()["state"]
        progress.gradient_scaler = run.scaler.state_dict()
        if all(record["valid_loss"] < earlier["valid_loss"] for earlier in progress.history if run.valid.step_count):
            progress.best_epoch = epoch
            progress.best_weights = {name: value.to("cpu", copy=True) for name, value in progress.weights.items()}
        seconds = run.sum_over_ranks(time.perf_counter() - start_time) / run.world_size
        progress.history.append({**record, "seconds": seconds})
        _log_epoch(progress.history[-1], settings.epochs)
        if on_epoch is not None:
            on_epoch(progress)
    return TrainingResult(progress.best_weights, progress.history, progress.best_epoch)


def _select_half_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that this device computes natively, if any."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else None


@dataclass(frozen=True)
class _Shard:
    """One rank's part of a data set. `examples` is None if it is empty. `step_count` is equal on all ranks."""

    examples: DeviceExamples | None
    step_count: int
    row_fraction: float


class _TrainingRun:
    """One rank's module, optimizer and examples.

    Ranks start from equal weights and sum their gradients. They exchange nothing else, so constant buffers stay local.
    """

    def __init__(
        self, task: TrainingTask, settings: LoopSettings, datasets: Mapping[str, pa.Table], device: torch.device
    ) -> None:
        self.task, self.device = task, device
        self.rank, self.world_size = 0, 1
        if distributed.is_initialized():
            self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        self.settings = settings
        if device.type == "cuda":
            self.settings = settings.scale_to_gpus(int(self.sum_over_ranks(len(datasets["train"]))), self.world_size)
        torch.manual_seed(settings.seed)
        self.module = task.create_module()
        if task.initial_weights is not None:
            self.module.load_state_dict(view_as_tensors(task.initial_weights))
        self.module.to(device)
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.parameters,
            betas=(settings.momentum, 0.999),
            weight_decay=self.settings.weight_decay,
            amsgrad=settings.optimizer == "amsgrad",
            fused=True,
        )
        self.half_dtype = _select_half_dtype(device) if settings.mixed_precision else None
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.half_dtype is torch.float16)
        self.train = self._load_shard(datasets["train"], is_training=True)
        self.valid = self._load_shard(datasets.get("valid", pa.table({})), is_training=False)
        self.graphed_step = GraphedFunction(self._compute_gradients, device) if device.type == "cuda" else None

    def train_epoch(self, epoch: int) -> float:
        """The mean loss of an example."""
        settings, examples, step_count = self.settings, self.train.examples, self.train.step_count
        torch.manual_seed(int(SeedSequence([settings.seed, epoch, self.rank]).generate_state(1)[0]))
        self.module.train()
        plan = [None] * step_count if examples is None else examples.plan_epoch((epoch - 1) / settings.epochs)
        total_loss = torch.zeros((), device=self.device)
        progress = ProgressReporter(f"Epoch {epoch}/{settings.epochs}, steps", step_count)
        for step, indices in zip(range(step_count), plan, strict=True):
            if indices is None:
                # A rank with an empty shard must still take part in the all-reduce.
                loss, gradients = self._differentiate(self.parameters[0].sum() * 0)
            else:
                loss, gradients = (self.graphed_step or self._compute_gradients)(indices)
            self._apply_gradients(gradients, (epoch - 1 + (step + 0.5) / step_count) / settings.epochs)
            total_loss += loss
            progress.advance()
        return self.sum_over_ranks(total_loss.item()) / step_count

    @torch.no_grad()
    def compute_validation_loss(self) -> float:
        torch.manual_seed(self.settings.seed)
        self.module.eval()
        plan = () if self.valid.examples is None else self.valid.examples.plan_epoch(1.0)
        total_loss = sum(self._compute_loss(self.valid, indices) for indices in plan)
        return self.sum_over_ranks(float(total_loss)) / self.valid.step_count

    def sum_over_ranks(self, value: float) -> float:
        if self.world_size == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.all_reduce(total)
        return total.item()

    def _load_shard(self, table: pa.Table, *, is_training: bool) -> _Shard:
        row_count = self.sum_over_ranks(len(table))
        step_count = math.ceil(row_count / self.settings.batch_size / (1 if is_training else _VALIDATION_BATCH_FACTOR))
        if not len(table):
            return _Shard(None, step_count, 0.0)
        examples = self.task.load_examples(table, ShardContext(self.device, step_count, is_training))
        return _Shard(examples, step_count, len(table) / row_count)

    def _compute_loss(self, shard: _Shard, indices: Tensor) -> Tensor:
        """This rank's term of the mean loss over all ranks."""
        assert shard.examples is not None
        batch = shard.examples.build_batch(indices)
        with torch.autocast(self.device.type, self.half_dtype, enabled=self.half_dtype is not None):
            return self.module(*batch).float() * shard.row_fraction

    def _compute_gradients(self, indices: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self._differentiate(self._compute_loss(self.train, indices))

    def _differentiate(self, loss: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        gradients = torch.autograd.grad(self.scaler.scale(loss), self.parameters, materialize_grads=True)
        # The fused optimizer requires a gradient to have its parameter's strides.
        return loss.detach(), [gradient.contiguous() for gradient in gradients]

    def _apply_gradients(self, gradients: Sequence[Tensor], completed_fraction: float) -> None:
        if self.world_size > 1:
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(flat)
            gradients = flat.split([gradient.numel() for gradient in gradients])
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)
        self.optimizer.param_groups[0]["lr"] = self._compute_learning_rate(completed_fraction)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _compute_learning_rate(self, completed_fraction: float) -> float:
        if self.settings.schedule == "constant":
            return self.settings.learning_rate
        return self.settings.learning_rate * min(
            completed_fraction / _WARM_UP_FRACTION, (1 - completed_fraction) / (1 - _WARM_UP_FRACTION)
        )
