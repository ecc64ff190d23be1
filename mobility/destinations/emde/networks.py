"""The networks that map a prefix's sketches to the sketch of its next item.

For inference, both take the fields of `Sketches`, then the numeric and the categorical features. An item's score is the
log geometric mean of its buckets' probabilities, up to a scale factor and a constant per prefix. `forward` takes a
fixed-shape batch, builds the same sketches in torch, and returns the mean loss.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mobility.destinations.emde.sketches import SKETCHES_PER_PREFIX
from mobility.destinations.encoding import AFFILIATE, COUNTRY, FINAL_FLAG, NUMERIC_FEATURES
from mobility.destinations.sampled_softmax import compute_sampled_losses
from mobility.destinations.scores import apply_linear
from mobility.destinations.settings import NetworkSettings

_PERIOD_COUNT = 8
_SHORTCUT_LAYER_COUNT = 2


class FeatureEncoder(nn.Module):
    """Embeds categorical features, and encodes numeric ones as sinusoids of several periods, or zeros if missing."""

    periods: Tensor

    def __init__(self, category_sizes: Sequence[int], large_size: int, small_size: int, enabled: bool) -> None:
        super().__init__()
        self.columns = list(range(len(category_sizes))) if enabled else [FINAL_FLAG]
        sizes = [large_size if column in (COUNTRY, AFFILIATE) else small_size for column in self.columns]
        self.embeddings = nn.ModuleList(
            nn.Embedding(category_sizes[column], size) for column, size in zip(self.columns, sizes, strict=True)
        )
        for weight in self.embeddings.parameters():
            nn.init.normal_(weight, std=0.1)
        self.register_buffer("periods", 2.0 ** torch.arange(_PERIOD_COUNT if enabled else 0))
        self.output_size = sum(sizes) + 2 * len(NUMERIC_FEATURES) * len(self.periods)

    def forward(self, numeric: Tensor, categorical: Tensor) -> Tensor:
        angles = (numeric[:, :, None] / self.periods).flatten(1)
        sinusoids = torch.cat([angles.sin(), angles.cos()], 1).nan_to_num(0.0) / _PERIOD_COUNT**0.5
        embedded = [embed(categorical[:, column]) for column, embed in zip(self.columns, self.embeddings, strict=True)]
        return torch.cat([sinusoids, *embedded], 1)


def project_sketches(bucket_matrix: Tensor, offsets: Tensor, buckets: Tensor, weights: Tensor) -> Tensor:
    """Multiplies sparse sketches by a matrix that has one row per bucket."""
    return functional.embedding_bag(
        buckets, bucket_matrix, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def _sum_item_buckets(codes: Tensor, bucket_matrix: Tensor) -> Tensor:
    """For each item, the sum of its buckets' rows."""
    return functional.embedding_bag(codes, bucket_matrix, mode="sum")


class PaperNetwork(nn.Module):
    """The published residual network. On a CPU, its first layer gathers only the rows of the non-zero buckets."""

    codes: Tensor

    def __init__(self, codes: Tensor, width: int, category_sizes: Sequence[int], settings: NetworkSettings) -> None:
        super().__init__()
        self.register_buffer("codes", codes)
        self.normalize_first = settings.normalize_first
        self.width, self.bucket_count = width, codes.shape[1] * width
        hidden_size, sketch_size = settings.hidden, SKETCHES_PER_PREFIX * self.bucket_count
        self.feature_encoder = FeatureEncoder(category_sizes, 120, 20, settings.features)
        bound = (sketch_size + self.feature_encoder.output_size) ** -0.5
        # Each projection holds the first layer and the shortcut's projection, concatenated.
        self.sketch_projection = nn.Parameter(torch.empty(sketch_size, 2 * hidden_size).uniform_(-bound, bound))
        self.feature_projection = nn.Linear(self.feature_encoder.output_size, 2 * hidden_size)
        nn.init.uniform_(self.feature_projection.weight, -bound, bound)
        self.layers = nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(settings.blocks))
        self.norms = nn.ModuleList(nn.BatchNorm1d(hidden_size) for _ in range(settings.blocks + 1))
        self.dropout = nn.Dropout(settings.dropout)
        self.output = nn.Linear(hidden_size, self.bucket_count)

    def compute_log_sketch(self, projected: Tensor, numeric: Tensor, categorical: Tensor) -> Tensor:
        """[prefixes, buckets]: each partition's log probabilities, from sketches times `sketch_projection`."""
        state, shortcut = (projected + self.feature_projection(self.feature_encoder(numeric, categorical))).chunk(2, 1)
        state = first_state = self._activate(0, state)
        for index, layer in enumerate(self.layers, 1):
            assert isinstance(layer, nn.Linear)
            state = apply_linear(state, layer.weight, layer.bias)
            if index <= _SHORTCUT_LAYER_COUNT:
                state = state + shortcut
            elif not self.normalize_first:
                state = state + first_state
            state = self._activate(index, state)
        logits = apply_linear(state, self.output.weight, self.output.bias)
        return logits.unflatten(1, (-1, self.width)).float().log_softmax(2).flatten(1)

    def forward(self, items: Tensor, weights: Tensor, numeric: Tensor, categorical: Tensor, targets: Tensor) -> Tensor:
        """`items` is [prefixes, stays]: the first item, the last, and the sequence. `weights` has the same shape."""
        sketch_indices = torch.arange(items.shape[1], device=items.device).clamp(max=SKETCHES_PER_PREFIX - 1)
        rows = self.codes[items] + sketch_indices[:, None] * self.bucket_count
        sketches = weights.new_zeros(len(items), len(self.sketch_projection))
        sketches.scatter_add_(1, rows.flatten(1), weights[:, :, None].expand_as(rows).flatten(1))
        sketches = functional.normalize(sketches.unflatten(1, (-1, self.width)), dim=2).flatten(1)
        if sketches.is_cpu and not torch.compiler.is_compiling():
            prefixes, buckets = sketches.nonzero(as_tuple=True)
            offsets = torch.searchsorted(prefixes.contiguous(), torch.arange(len(items) + 1))
            projected = project_sketches(self.sketch_projection, offsets, buckets, sketches[prefixes, buckets])
        else:
            projected = sketches @ self.sketch_projection
        return -self.compute_log_sketch(projected, numeric, categorical).gather(1, self.codes[targets].long()).mean()

    def score_items(
        self, offsets: Tensor, buckets: Tensor, weights: Tensor, numeric: Tensor, categorical: Tensor
    ) -> Tensor:
        """[prefixes, items]"""
        sketches = torch.arange(len(offsets) - 1, dtype=buckets.dtype, device=buckets.device) % SKETCHES_PER_PREFIX
        rows = buckets + sketches.repeat_interleave(offsets.diff()) * self.bucket_count
        projected = project_sketches(self.sketch_projection, offsets[::SKETCHES_PER_PREFIX].contiguous(), rows, weights)
        log_probs = self.compute_log_sketch(projected, numeric, categorical) / self.codes.shape[1]
        return _sum_item_buckets(self.codes, log_probs.T.contiguous()).T

    def _activate(self, layer_index: int, state: Tensor) -> Tensor:
        norm = self.norms[layer_index]
        if self.normalize_first:
            return self.dropout(functional.leaky_relu(norm(state)))
        return self.dropout(norm(functional.leaky_relu(state)))


class TiedNetwork(nn.Module):
    """Ties the input and output weights: one embedding per bucket projects the sketches and yields the logits.

    Decoding sums an item's bucket logits, so summing its bucket embeddings first gives the same scores, and lets
    training use a sampled softmax over items.
    """

    codes: Tensor

    def __init__(self, codes: Tensor, width: int, category_sizes: Sequence[int], settings: NetworkSettings) -> None:
        super().__init__()
        self.register_buffer("codes", codes)
        hidden_size = settings.hidden
        self.scale = codes.shape[1] ** -0.5
        self.bucket_embeddings = nn.Parameter(torch.randn(codes.shape[1] * width, hidden_size) * hidden_size**-0.5)
        self.feature_encoder = FeatureEncoder(category_sizes, 24, 8, settings.features)
        self.input = nn.Linear(SKETCHES_PER_PREFIX * hidden_size + self.feature_encoder.output_size, 2 * hidden_size)
        self.layers = nn.ModuleList(nn.Linear(2 * hidden_size, 2 * hidden_size) for _ in range(settings.blocks))
        self.dropout = nn.Dropout(settings.dropout)
        self.output = nn.Linear(2 * hidden_size, hidden_size + SKETCHES_PER_PREFIX)

    def encode_prefixes(self, projected: Tensor, numeric: Tensor, categorical: Tensor) -> Tensor:
        """[prefixes, hidden], from the sketches projected by `bucket_embeddings`."""
        sketches = self.dropout(functional.normalize(projected, dim=1)).unflatten(0, (-1, SKETCHES_PER_PREFIX))
        state = self.input(torch.cat([sketches.flatten(1) * 4, self.feature_encoder(numeric, categorical)], 1))
        for layer in self.layers:
            state = state + layer(self.dropout(functional.leaky_relu(state)))
        output = self.output(self.dropout(functional.leaky_relu(state)))
        # Gated skip connections from the input sketches favour repeated and similar items.
        gates = 2 + 2 * output[:, :SKETCHES_PER_PREFIX, None]
        return output[:, SKETCHES_PER_PREFIX:] + (sketches * gates).sum(1)

    def forward(
        self,
        items: Tensor,
        sketch_weights: Tensor,
        numeric: Tensor,
        categorical: Tensor,
        is_target: Tensor,
        output_items: Tensor,
        log_inclusion_probs: Tensor,
    ) -> Tensor:
        """`items` is [lanes, steps], and `sketch_weights` [lanes, steps * sketches, steps]. Padding is no target."""
        # One gather for all items, so that `bucket_embeddings` gets a single gradient tensor.
        vectors = self.compute_item_vectors(torch.cat([items.flatten(), output_items]))
        input_vectors, output_vectors = vectors.split([items.numel(), len(output_items)])
        projected = (sketch_weights @ input_vectors.unflatten(0, items.shape)).flatten(0, 1)
        states = self.encode_prefixes(projected, numeric.flatten(0, 1), categorical.flatten(0, 1))
        losses = compute_sampled_losses(states, output_vectors, output_items, log_inclusion_probs)
        return (losses * is_target).sum() / is_target.sum().clamp(min=1)

    def compute_queries(
        self, offsets: Tensor, buckets: Tensor, weights: Tensor, numeric: Tensor, categorical: Tensor
    ) -> Tensor:
        """[prefixes, hidden]. Its product with an item's vector is the item's score."""
        projected = project_sketches(self.bucket_embeddings, offsets, buckets, weights)
        return self.encode_prefixes(projected, numeric, categorical)

    def compute_item_vectors(self, items: Tensor | slice = slice(None)) -> Tensor:
        return _sum_item_buckets(self.codes[items], self.bucket_embeddings) * self.scale


SketchNetwork = PaperNetwork | TiedNetwork
NETWORK_CLASSES: dict[str, type[SketchNetwork]] = {"paper": PaperNetwork, "tied": TiedNetwork}
