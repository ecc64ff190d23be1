"""The sampled softmax of both scorers, with a fixed number of negatives and the log-Q correction."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.training.task import copy_to_device

MASKED_LOGIT = -1e4
_POPULARITY_EXPONENT = 0.75


class PrefixLogits(NamedTuple):
    """[states, steps]: items that are always in the softmax, padded with -1. A repeated item sums its terms."""

    items: Tensor
    logits: Tensor


def compute_inclusion_probs(visit_counts: IntArray, sample_size: int) -> FloatArray:
    """Probabilities that sum to `sample_size`, and are proportional to a power of `visit_counts` where below 1."""
    weights = visit_counts**_POPULARITY_EXPONENT
    descending = -np.sort(-weights)
    # Entry `i` is the factor if the `i` largest weights have probability 1. It increases up to the correct `i`.
    factors = (sample_size - np.arange(sample_size)) / np.cumsum(descending[::-1])[::-1][:sample_size]
    return np.minimum(weights * factors.max(), 1)


class NegativeSampler:
    """Systematic sampling, which draws distinct items with given inclusion probabilities in a fixed shape."""

    def __init__(self, visit_counts: IntArray, sample_size: int, device: torch.device) -> None:
        sample_size = min(sample_size, len(visit_counts))
        probs = compute_inclusion_probs(visit_counts, sample_size)
        self.boundaries = copy_to_device(np.cumsum(probs)[:-1], device)
        self.log_probs = copy_to_device(np.log(probs).astype(np.float32), device)
        self.offsets = torch.arange(sample_size, dtype=torch.float64, device=device)

    def append_negatives(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The flattened `targets`, then new negatives in ascending order, and their log inclusion probabilities."""
        negatives = torch.searchsorted(self.boundaries, self.offsets + torch.rand_like(self.offsets[:1]))
        items = torch.cat([targets.flatten().clamp(min=0), negatives])
        return items, self.log_probs[items]


def compute_sampled_losses(
    states: Tensor, vectors: Tensor, items: Tensor, log_inclusion_probs: Tensor, prefix: PrefixLogits | None = None
) -> Tensor:
    """For each state, the cross-entropy of its target among the negatives and the items of its `prefix`.

    `items` and `log_inclusion_probs` are from `append_negatives`. The target's logit is corrected like a negative's.
    Otherwise training overrates every item that is more probable for some state than it is to be sampled.
    """
    sizes = [len(states), len(items) - len(states)]
    (targets, negatives), (target_vectors, negative_vectors) = items[:, None].split(sizes), vectors.split(sizes)
    target_log_probs, negative_log_probs = log_inclusion_probs.split(sizes)
    target_logits = (states * target_vectors).sum(1).float() - target_log_probs
    other_logits, excluded = torch.full_like(target_logits, MASKED_LOGIT), targets
    if prefix is not None:
        is_target = prefix.items == targets
        revisit_logits = prefix.logits.masked_fill(~is_target, MASKED_LOGIT).logsumexp(1)
        target_logits = torch.where(is_target.any(1), revisit_logits, target_logits)
        other_logits = prefix.logits.masked_fill(is_target, MASKED_LOGIT).logsumexp(1)
        excluded = torch.cat([targets, prefix.items], 1)
    # Two last columns are for these logits. Writing into them, unlike concatenating, does not copy the matrix.
    biases = functional.pad(-negative_log_probs, (0, 2))
    logits = functional.linear(states, functional.pad(negative_vectors, (0, 0, 0, 2)), biases).float()
    columns = torch.searchsorted(negatives[:, 0], excluded).clamp(max=len(negatives) - 1)
    masks = (negatives[columns, 0] == excluded) * MASKED_LOGIT
    last_columns = torch.arange(len(negatives), len(negatives) + 2, device=states.device).expand(len(states), 2)
    logits.scatter_add_(
        1, torch.cat([columns, last_columns], 1), torch.cat([masks, other_logits[:, None], target_logits[:, None]], 1)
    )
    return functional.cross_entropy(logits, last_columns[:, 1], reduction="none")
