"""The sequence network.

An item's vector is the sum of its own, its country's, its category's and a projection of its position. It serves as
both input and output. One softmax spans the items and the prefix's stays, so an item's probability is its own term plus
those of the stays at it. That pointer can also select an item that training never saw.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mobility.destinations.lanes import compute_step_lags
from mobility.destinations.sampled_softmax import MASKED_LOGIT, PrefixLogits, compute_sampled_losses

_FEATURE_SIZE = 32
_POINTER_SIZE = 32
# The first component of every output state is this constant, so that of an item's vector is its bias.
_BIAS_SCALE = 4.0
_PRIOR_EXPONENT = 0.75
# An item with this many visits has half the variance of a popular one in its own vector.
_SHRINKAGE_VISITS = 4


class ItemAttributes(NamedTuple):
    """Constant tensors with one row per item. `frequencies` is [3, count], and has no column without positions."""

    visit_counts: Tensor
    labels: Tensor
    positions_km: Tensor
    frequencies: Tensor


class _FeatureEmbedding(nn.Module):
    """The sum of one embedding for each column."""

    def __init__(self, code_counts: Sequence[int], size: int, std: float) -> None:
        super().__init__()
        self.tables = nn.ParameterList(torch.randn(count, size) * std for count in code_counts)

    def forward(self, codes: Tensor) -> Tensor:
        pairs = zip(codes.long().unbind(-1), self.tables.parameters(), strict=True)
        return reduce(torch.add, [functional.embedding(column, table) for column, table in pairs])


class SequenceNetwork(nn.Module):
    visit_counts: Tensor
    labels: Tensor
    positions_km: Tensor
    frequencies: Tensor

    def __init__(
        self,
        attributes: ItemAttributes,
        label_sizes: Sequence[int],
        feature_sizes: Sequence[int],
        hidden_size: int,
        window: int,
        dropout: float,
    ) -> None:
        super().__init__()
        for name, tensor in attributes._asdict().items():
            self.register_buffer(name, tensor)
        item_size = hidden_size // 2
        self.own_vectors = nn.Parameter(torch.randn(len(attributes.visit_counts), item_size) * 0.03)
        self.label_embedding = _FeatureEmbedding(label_sizes, item_size, 0.03)
        self.position_projection = nn.Parameter(torch.randn(2 * attributes.frequencies.shape[1], item_size) * 0.03)
        self.stay_embedding = _FeatureEmbedding(feature_sizes, _FEATURE_SIZE, 0.03)
        self.target_embedding = _FeatureEmbedding(feature_sizes, 2 * _FEATURE_SIZE, 0.03)
        self.input_norm = nn.RMSNorm(item_size, 1e-4)
        self.cell = nn.GRUCell(item_size + _FEATURE_SIZE, hidden_size)
        self.hidden_layer = nn.Linear(hidden_size + 2 * _FEATURE_SIZE, hidden_size)
        self.output = nn.Linear(hidden_size, item_size - 1 + _POINTER_SIZE + window)
        self.pointer_keys = nn.Linear(hidden_size, _POINTER_SIZE)
        self.dropout = nn.Dropout(dropout)

    def embed_items(self, items: Tensor, labels: Tensor, positions_km: Tensor) -> Tensor:
        """An item outside the vocabulary has only the vectors of its labels and its position."""
        is_known = (items >= 0) & (items < len(self.visit_counts))
        items = (items * is_known).long()
        visit_counts = (self.visit_counts[items] * is_known)[..., None]
        scales = (visit_counts / (visit_counts + _SHRINKAGE_VISITS)).sqrt()
        vectors = functional.embedding(items, self.own_vectors) * scales + self.label_embedding(labels)
        if self.frequencies.shape[1]:
            # A matrix product would run in 16 bits under autocast, which cannot resolve a position.
            angles = (positions_km[..., None] * self.frequencies).sum(-2)
            waves = torch.cat([angles.sin(), angles.cos()], -1).nan_to_num(0.0) * angles.shape[-1] ** -0.5
            vectors = vectors + waves @ self.position_projection
        return vectors

    def compute_output_vectors(self, items: Tensor) -> Tensor:
        vectors = self.embed_items(items, self.labels[items], self.positions_km[items])
        priors = self.visit_counts[items].log()[..., None] * (_PRIOR_EXPONENT / _BIAS_SCALE)
        return vectors + functional.pad(priors, (0, vectors.shape[-1] - 1))

    def encode_steps(self, vectors: Tensor, features: Tensor, depths: Tensor) -> Tensor:
        """[lanes, steps, hidden]: the GRU's states. It restarts where `depths` is 0."""
        inputs = torch.cat([self.dropout(self.input_norm(vectors)) * 0.5, self.stay_embedding(features)], 2)
        state, states = inputs.new_zeros(len(inputs), self.cell.hidden_size), []
        for step_inputs, is_continued in zip(inputs.unbind(1), (depths > 0)[:, :, None].unbind(1), strict=True):
            state = self.cell(step_inputs, state * is_continued)
            states.append(state)
        return torch.stack(states, 1)

    def decode_steps(
        self, states: Tensor, vectors: Tensor, lags: Tensor, is_in_prefix: Tensor, target_features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For as many last steps as `target_features` has: the output states, and the logit of each step's stay."""
        steps = slice(-target_features.shape[1], None)
        hidden = self.hidden_layer(torch.cat([states[:, steps], self.target_embedding(target_features)], 2))
        outputs = self.output(self.dropout(states[:, steps] + hidden.relu()))
        item_size = vectors.shape[2]
        queries = functional.pad(outputs[:, :, : item_size - 1], (1, 0), value=_BIAS_SCALE)
        pointer_queries = functional.pad(outputs[:, :, : item_size - 1 + _POINTER_SIZE], (1, 0), value=_BIAS_SCALE)
        keys = torch.cat([vectors, self.pointer_keys(states) * _POINTER_SIZE**-0.5], 2)
        lag_logits = outputs[:, :, item_size - 1 + _POINTER_SIZE :].gather(2, lags[steps].expand(len(states), -1, -1))
        # The offset makes a revisit about as probable as the item's own term, at initialisation.
        logits = (pointer_queries @ keys.mT + lag_logits).float() + self.visit_counts.sum().log() * 0.75
        return queries, logits.masked_fill(~is_in_prefix[:, steps], MASKED_LOGIT)

    def forward(
        self,
        items: Tensor,
        input_items: Tensor,
        labels: Tensor,
        positions_km: Tensor,
        features: Tensor,
        depths: Tensor,
        target_features: Tensor,
        weights: Tensor,
        output_items: Tensor,
        log_inclusion_probs: Tensor,
    ) -> Tensor:
        """The weighted mean loss. `input_items` is `items`, with some of them masked as unknown."""
        vectors = self.embed_items(input_items, labels, positions_km)
        states = self.encode_steps(vectors, features, depths)
        lags, is_in_prefix = compute_step_lags(depths)
        queries, pointer_logits = self.decode_steps(states, vectors, lags, is_in_prefix, target_features)
        known_items = items.flatten().clamp(min=0)
        prefix_vectors, output_vectors = self.compute_output_vectors(torch.cat([known_items, output_items])).split(
            [len(known_items), len(output_items)]
        )
        is_in_prefix = is_in_prefix & (items >= 0)[:, None]
        # An item's own term is added to the pointer's at its first stay.
        is_first_visit = (is_in_prefix & (items[:, None] == items[:, :, None])).sum(2) == 1
        own_logits = (queries @ prefix_vectors.unflatten(0, items.shape).mT).float()
        logits = pointer_logits.logaddexp(own_logits.masked_fill(~is_first_visit[:, None], MASKED_LOGIT))
        prefix = PrefixLogits(
            torch.where(is_in_prefix, items[:, None], -1).flatten(0, 1),
            logits.masked_fill(~is_in_prefix, MASKED_LOGIT).flatten(0, 1),
        )
        losses = compute_sampled_losses(
            queries.flatten(0, 1), output_vectors, output_items, log_inclusion_probs, prefix
        )
        return (losses * weights.flatten()).sum() / weights.sum().clamp(min=1)
