"""A small network that scores a candidate list, trained with a listwise softmax loss."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

from mobility.destinations.lanes import read_array_table
from mobility.destinations.ranking.candidates import CandidateLists
from mobility.destinations.sampled_softmax import MASKED_LOGIT
from mobility.destinations.scores import assign_weights
from mobility.destinations.settings import RankerSettings
from mobility.execution.executor import Executor
from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import FloatArray
from mobility.training.task import ShardContext, shuffle_rows
from mobility.training.weights import WeightArrays, view_as_arrays

_STANDARDIZATION_SAMPLE_SIZE = 512
_MIN_STEP_COUNT = 300


class _StandardizedLinear(nn.Module):
    """A linear layer on standardised features. A feature that was constant in training has scale 0."""

    mean: Tensor
    scale: Tensor

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(input_size))
        self.register_buffer("scale", torch.ones(input_size))
        self.linear = nn.Linear(input_size, output_size)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear((features - self.mean).mul_(self.scale))


class RankerNetwork(nn.Module):
    """Takes the fields of `CandidateLists`. Scores an item from its features, the prefix's, and the list's mean.

    With `is_calibrated`, the softmax has one more class, for a target outside the list. Formats 1 to 3 lack it.
    """

    def __init__(
        self, item_feature_count: int, prefix_feature_count: int, hidden_size: int, is_calibrated: bool = True
    ) -> None:
        super().__init__()
        self.item_encoder = _StandardizedLinear(item_feature_count, hidden_size)
        self.prefix_encoder = _StandardizedLinear(prefix_feature_count, hidden_size)
        self.list_encoder = nn.Sequential(
            nn.Linear(2 * hidden_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 2 * hidden_size)
        )
        self.hidden_layer = nn.Linear(hidden_size, hidden_size)
        self.outside_layer = nn.Linear(2 * hidden_size, 1) if is_calibrated else None

    def compute_log_probs(self, items: Tensor, item_features: Tensor, prefix_features: Tensor) -> Tensor:
        """[prefixes, length + 1]. The last column is for a target outside the list."""
        prefix_state = self.prefix_encoder(prefix_features)
        state = self.item_encoder(item_features).add_(prefix_state[:, None]).relu_()
        mask = (items >= 0).to(state.dtype)
        mean_state = ((mask / mask.sum(1, keepdim=True))[:, None] @ state)[:, 0]
        context = torch.cat([prefix_state, mean_state], 1)
        bias, output_weights = self.list_encoder(context).chunk(2, 1)
        state = self.hidden_layer(state).add_(bias[:, None]).relu_()
        logits = ((output_weights + 0.1)[:, None] @ state.mT)[:, 0].float().masked_fill(items < 0, -torch.inf)
        if self.outside_layer is None:
            return functional.pad(logits, (0, 1), value=MASKED_LOGIT).log_softmax(1)
        return torch.cat([logits, self.outside_layer(context).float()], 1).log_softmax(1)

    def forward(self, items: Tensor, item_features: Tensor, prefix_features: Tensor, target_indices: Tensor) -> Tensor:
        return functional.nll_loss(self.compute_log_probs(items, item_features, prefix_features), target_indices)


class _RankerExamples:
    def __init__(self, table: pa.Table, context: ShardContext) -> None:
        self.tensors, self.row_count, self.context = read_array_table(table, context.device), len(table), context

    def plan_epoch(self, completed_fraction: float) -> Iterable[Tensor]:
        return shuffle_rows(self.row_count, self.context)

    def build_batch(self, indices: Tensor) -> Sequence[Tensor]:
        items, item_features, prefix_features, target_indices = (
            self.tensors[name].index_select(0, indices) for name in (*CandidateLists._fields, "target_indices")
        )
        return items, item_features.float(), prefix_features, target_indices


@dataclass(frozen=True)
class RankerTask:
    """`standardization` holds the `mean` and `scale` buffers of both encoders."""

    standardization: WeightArrays
    hidden_size: int
    initial_weights: None = None

    def create_module(self) -> RankerNetwork:
        sizes = (len(self.standardization[f"{name}.mean"]) for name in ("item_encoder", "prefix_encoder"))
        network = RankerNetwork(next(sizes), next(sizes), self.hidden_size)
        network.load_state_dict({name: torch.tensor(each) for name, each in self.standardization.items()}, strict=False)
        return network

    def load_examples(self, table: pa.Table, context: ShardContext) -> _RankerExamples:
        return _RankerExamples(table, context)


@dataclass(frozen=True)
class Ranker:
    weights: WeightArrays
    device: str = "cpu"

    def score_candidates(self, candidates: CandidateLists) -> FloatArray:
        """[prefixes, length]: each item's log probability."""
        tensors = (torch.from_numpy(array).to(self.device) for array in candidates)
        return self._network.compute_log_probs(*tensors)[:, :-1].contiguous().cpu().numpy()

    def __getstate__(self) -> dict[str, object]:
        return {"weights": self.weights, "device": self.device}

    @cached_property
    def _network(self) -> RankerNetwork:
        item_size, prefix_size, hidden_size = (
            len(self.weights[name]) for name in ("item_encoder.mean", "prefix_encoder.mean", "hidden_layer.bias")
        )
        with torch.device("meta"):
            network = RankerNetwork(item_size, prefix_size, hidden_size, "outside_layer.bias" in self.weights)
        return assign_weights(network, self.weights, self.device)


def train_ranker(cases: Partitions[pa.Table], case_count: int, settings: RankerSettings, executor: Executor) -> Ranker:
    """`cases` holds the fields of `CandidateLists`, and `target_indices`: each target's index, or the list's length."""
    moments = cases.reduce(_sum_moments, None, _add_moments)
    standardization: WeightArrays = {}
    for name, (count, total, squared_total) in zip(("item_encoder", "prefix_encoder"), moments, strict=True):
        mean = total / count
        std = np.sqrt(np.maximum(squared_total / count - mean**2, 0))
        standardization[f"{name}.mean"] = mean.astype(np.float32)
        standardization[f"{name}.scale"] = ((std > 1e-4) / np.maximum(std, 0.3)).astype(np.float32)
    loop = settings.loop.limit_batch_size(case_count, _MIN_STEP_COUNT)
    result = executor.train(RankerTask(standardization, settings.hidden), loop, {"train": cases})
    return Ranker(view_as_arrays(result.weights))


def _sum_moments(_: None, cases: pa.Table) -> list[FloatArray]:
    """For a sample of the items, and of the prefixes: [3, features], the sums of their powers 0, 1 and 2."""
    stride = 1 + len(cases) // _STANDARDIZATION_SAMPLE_SIZE
    sample = read_array_table(cases.take(np.arange(0, len(cases), stride)), torch.device("cpu"))
    features = sample["item_features"][sample["items"] >= 0].double(), sample["prefix_features"].double()
    return [torch.stack([(values**power).sum(0) for power in range(3)]).numpy() for values in features]


def _add_moments(first: list[FloatArray], second: list[FloatArray]) -> list[FloatArray]:
    return [left + right for left, right in zip(first, second, strict=True)]
