"""A scorer's output for a batch of prefixes. Scores are log probabilities, up to a constant for each prefix."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from functools import cached_property, reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.dlpack import from_dlpack

from mobility.destinations.encoding import EncodedStays, Prefixes
from mobility.destinations.vocabulary import Vocabulary
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.training.weights import WeightArrays, view_as_tensors


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`. CPU inference uses oneDNN, which unlike torch's default backend uses AVX-512 on all vendors' CPUs."""
    if weight.requires_grad or not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def assign_weights[Network: nn.Module](network: Network, weights: WeightArrays, device: str = "cpu") -> Network:
    """Prepares a network on the meta device for inference. On the CPU it shares the memory of `weights`."""
    network.load_state_dict(view_as_tensors(weights), assign=True)
    return network.eval().requires_grad_(False).to(device)


class DenseScores(NamedTuple):
    """[prefixes, items]"""

    matrix: FloatArray
    frequent_items: IntArray

    def score_all(self) -> FloatArray:
        return self.matrix

    def score_frequent(self) -> FloatArray:
        return np.take(self.matrix, self.frequent_items, 1)

    def score_candidates(self, items: IntArray) -> FloatArray:
        """-inf for an item outside the vocabulary."""
        is_known = (items >= 0) & (items < self.matrix.shape[1])
        return np.where(is_known, np.take_along_axis(self.matrix, items * is_known, 1), np.float32(-np.inf))


class ItemVectors(NamedTuple):
    """The vectors of all items and of the frequent ones on a scorer's device, and all of them as a read-only array."""

    all: Tensor
    frequent: Tensor
    host: FloatArray


class FactorizedScores(NamedTuple):
    """The product of `queries` and an item's vector. Each of a prefix's `pointer_items` adds exp(`pointer_logits`)."""

    queries: Tensor
    vectors: ItemVectors
    pointer_items: IntArray | None = None
    pointer_logits: FloatArray | None = None

    def score_all(self) -> FloatArray:
        scores = apply_linear(self.queries, self.vectors.all).cpu().numpy()
        if self.pointer_items is not None and self.pointer_logits is not None:
            rows, steps = np.nonzero((self.pointer_items >= 0) & (self.pointer_items < scores.shape[1]))
            np.logaddexp.at(scores, (rows, self.pointer_items[rows, steps]), self.pointer_logits[rows, steps])
        return scores

    def score_frequent(self) -> FloatArray:
        """Without the pointer, whose items are candidates anyway."""
        return apply_linear(self.queries, self.vectors.frequent).cpu().numpy()

    def score_candidates(self, items: IntArray) -> FloatArray:
        """-inf for an item that is neither in the vocabulary nor among `pointer_items`."""
        scores = np.empty(items.shape, np.float32)
        _multiply_candidates(self.queries.contiguous().cpu().numpy(), self.vectors.host, items, scores)
        if self.pointer_items is not None and self.pointer_logits is not None:
            _add_pointer(self.pointer_items, self.pointer_logits, items, scores)
        return scores


@njit(cache=True, fastmath={"reassoc", "contract"}, nogil=True)
def _multiply_candidates(queries: FloatArray, vectors: FloatArray, items: IntArray, scores: FloatArray) -> None:
    """Gathering the vectors for a batched product would take four times as long."""
    for row in range(len(items)):
        for column, item in enumerate(items[row]):
            total = np.float32(-np.inf)
            if 0 <= item < len(vectors):
                total = np.float32(0)
                for axis in range(queries.shape[1]):
                    total += queries[row, axis] * vectors[item, axis]
            scores[row, column] = total


@njit(cache=True, nogil=True)
def _add_pointer(pointer_items: IntArray, pointer_logits: FloatArray, items: IntArray, scores: FloatArray) -> None:
    for row in range(len(items)):
        for step, pointer_item in enumerate(pointer_items[row]):
            for column, item in enumerate(items[row]):
                if item == pointer_item >= 0:
                    scores[row, column] = np.logaddexp(scores[row, column], pointer_logits[row, step])


class MeanScores(NamedTuple):
    """The mean of several networks' scores."""

    members: list[FactorizedScores]

    def score_all(self) -> FloatArray:
        return self._average([each.score_all() for each in self.members])

    def score_frequent(self) -> FloatArray:
        """The first network's, which suffice to select candidates."""
        return self.members[0].score_frequent()

    def score_candidates(self, items: IntArray) -> FloatArray:
        return self._average([each.score_candidates(items) for each in self.members])

    def _average(self, matrices: list[FloatArray]) -> FloatArray:
        total = reduce(iadd, matrices)
        total /= len(matrices)
        return total


type ItemScores = DenseScores | FactorizedScores | MeanScores


@dataclass(frozen=True)
class Scorer(ABC):
    """Trained networks that score every item for a prefix, on the torch device `device`."""

    vocabulary: Vocabulary
    device: str = field(default="cpu", kw_only=True)

    @abstractmethod
    def score_prefixes(self, stays: EncodedStays, prefixes: Prefixes) -> ItemScores: ...

    @abstractmethod
    def compute_item_vectors(self) -> list[FloatArray]:
        """An array [items, size] for each `FactorizedScores` that `score_prefixes` builds."""

    def __getstate__(self) -> dict[str, object]:
        """Pickles derived data as numpy arrays, which the workers of a node share. Each would copy a tensor."""
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"_vectors": self._vectors}

    def convert_to_tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    @cached_property
    def item_vectors(self) -> list[ItemVectors]:
        return [self._move_vectors(*pair) for pair in self._vectors]

    def _move_vectors(self, vectors: FloatArray, frequent_vectors: FloatArray) -> ItemVectors:
        host = vectors.view()
        host.flags.writeable = False
        return ItemVectors(from_dlpack(vectors).to(self.device), from_dlpack(frequent_vectors).to(self.device), host)

    @cached_property
    def _vectors(self) -> list[tuple[FloatArray, FloatArray]]:
        return [(vectors, vectors[self.vocabulary.frequent_items]) for vectors in self.compute_item_vectors()]
