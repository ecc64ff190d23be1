"""EMDE's training examples: tables that tasks build from partitions, and batches that the device builds from them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from mobility.destinations.encoding import (
    BOOKER_COUNTRY,
    CATEGORICAL_FEATURES,
    DATE_FEATURES,
    FINAL_FLAG,
    IS_FINAL,
    NUMERIC_FEATURES,
    TARGET_DATE_FEATURES,
    EncodedStays,
    build_prefixes,
)
from mobility.destinations.examples import TRIP_END_FEATURES
from mobility.destinations.lanes import build_array_table, compute_step_lags, pack_lanes, read_array_table
from mobility.destinations.sampled_softmax import NegativeSampler
from mobility.destinations.settings import DestinationSettings
from mobility.destinations.vocabulary import Vocabulary
from mobility.kernels.arrays import IntArray
from mobility.training.task import ShardContext, shuffle_rows

# If `network.missing` is not 0, training masks this fraction of labels, of whole feature rows, and of a tied network's
# input items, so that the network handles unseen values and queries with fewer columns.
_DROPOUT = 0.03


def build_example_table(shared: tuple[Vocabulary, DestinationSettings, int], examples: pa.Table) -> pa.Table:
    """One row per lane for a tied network, or per prefix. `shared` ends with the maximum length of a sequence."""
    vocabulary, settings, length = shared
    stays = vocabulary.encode_examples(examples)[0]
    is_selected = (stays.categorical[:, FINAL_FLAG] == IS_FINAL) | (settings.network.examples != "final")
    if settings.network.kind == "tied":
        rows, depths = pack_lanes(stays.prefix_lengths, length)
        arrays = {"items": stays.items[np.maximum(rows - 1, 0)], "depths": depths}
    else:
        rows = stays.target_rows[is_selected[stays.target_rows]]
        margin, lags = int(not settings.sketches.whole_history), np.arange(1, length + 1)
        sequences = stays.get_earlier_items(rows[:, None], lags + margin)
        sequences[lags > stays.prefix_lengths[rows, None] - 2 * margin] = -1
        arrays = {"items": np.column_stack([stays.get_first_items(rows), stays.get_earlier_items(rows, 1), sequences])}
    targets = np.where((rows >= 0) & is_selected[rows], stays.items[rows], -1)
    return build_array_table({**arrays, **_encode_features(stays, rows), "targets": targets})


def _encode_features(stays: EncodedStays, rows: IntArray) -> dict[str, NDArray[Any]]:
    """`inherited` holds the categorical features of a target whose details are unknown."""
    full, inherited = (
        build_prefixes(stays, rows.ravel(), with_details=flag, with_final_flag=True, with_trip_end=True)
        for flag in (True, False)
    )
    arrays = {"numeric": full.numeric, "categorical": full.categorical, "inherited": inherited.categorical}
    return {name: values.reshape(*rows.shape, values.shape[1]) for name, values in arrays.items()}


class _MaskedExamples:
    def __init__(self, settings: DestinationSettings, table: pa.Table, context: ShardContext) -> None:
        self.settings, self.context, self.row_count = settings, context, len(table)
        self.tensors = read_array_table(table, context.device)
        self.dropout = _DROPOUT if settings.network.missing else 0.0

    def plan_epoch(self, completed_fraction: float) -> Iterable[Tensor]:
        return shuffle_rows(self.row_count, self.context)

    def draw_features(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The numeric and the categorical features, masked at random as `build_prefixes` masks a query's."""
        numeric, categorical, inherited = (
            self.tensors[name][indices] for name in ("numeric", "categorical", "inherited")
        )
        numeric_columns = torch.arange(len(NUMERIC_FEATURES), device=indices.device)
        columns = torch.arange(len(CATEGORICAL_FEATURES), device=indices.device)
        numbers = torch.rand((4, *numeric.shape[:-1], 1), device=indices.device)
        lacks_details, lacks_flag, lacks_trip_end = numbers[:3] < self.settings.network.missing
        lacks_columns = numbers[3] < self.dropout
        lacks_trip_end = lacks_flag | (lacks_trip_end & (categorical[..., FINAL_FLAG, None] != IS_FINAL))
        numeric_mask = (
            (lacks_details & _is_within(numeric_columns, TARGET_DATE_FEATURES))
            | (lacks_trip_end & (numeric_columns >= len(NUMERIC_FEATURES) - len(TRIP_END_FEATURES)))
            | (lacks_columns & _is_within(numeric_columns, DATE_FEATURES))
        )
        is_dropped = torch.rand(categorical.shape, device=indices.device) < self.dropout
        is_dropped = is_dropped | (lacks_columns & (columns >= BOOKER_COUNTRY))
        categorical_mask = torch.where(columns == FINAL_FLAG, lacks_flag, is_dropped)
        categorical = torch.where(lacks_details, inherited, categorical)
        return numeric.masked_fill(numeric_mask, torch.nan), categorical * ~categorical_mask


class LaneExamples(_MaskedExamples):
    """Batches for `TiedNetwork`."""

    def __init__(
        self, settings: DestinationSettings, visit_counts: IntArray, table: pa.Table, context: ShardContext
    ) -> None:
        super().__init__(settings, table, context)
        self.sampler = NegativeSampler(visit_counts, settings.network.negatives, context.device)

    def build_batch(self, indices: Tensor) -> Sequence[Tensor]:
        items, depths, targets = (self.tensors[name][indices] for name in ("items", "depths", "targets"))
        lags, is_in_prefix = compute_step_lags(depths)
        is_first, is_last = is_in_prefix & (lags == depths[:, :, None]), is_in_prefix & (lags == 0)
        sketches = self.settings.sketches
        is_in_sequence = is_in_prefix if sketches.whole_history else is_in_prefix & ~is_first & ~is_last
        is_known = (items >= 0) & (torch.rand(items.shape, device=items.device) >= self.dropout)
        weights = torch.stack([is_first.float(), is_last.float(), is_in_sequence * sketches.decay**lags], 2)
        weights = weights.flatten(1, 2) * is_known[:, None]
        outputs = self.sampler.append_negatives(targets)
        return items.clamp(min=0), weights, *self.draw_features(indices), targets.flatten() >= 0, *outputs


class PrefixExamples(_MaskedExamples):
    """Batches for `PaperNetwork`."""

    def plan_epoch(self, completed_fraction: float) -> Iterable[Tensor]:
        # Batch normalisation requires two examples.
        shape = self.context.step_count, max(2, math.ceil(self.row_count / self.context.step_count))
        groups = [torch.arange(self.row_count, device=self.context.device)]
        if self.settings.network.examples == "alternating":
            is_final = self.tensors["categorical"][:, FINAL_FLAG] == IS_FINAL
            groups = [rows for rows in (groups[0][~is_final], groups[0][is_final]) if len(rows)]
        size = math.ceil(math.prod(shape) / len(groups))
        sequences = [
            torch.cat([rows[torch.randperm(len(rows), device=rows.device)] for _ in range(0, size, len(rows))])[:size]
            for rows in groups
        ]
        return torch.stack(sequences, 1).flatten()[: math.prod(shape)].view(shape)

    def build_batch(self, indices: Tensor) -> Sequence[Tensor]:
        items = self.tensors["items"][indices]
        ages = (torch.arange(items.shape[1], device=items.device) - 2).clamp(min=0)
        weights = (items >= 0) * self.settings.sketches.decay**ages
        return items.clamp(min=0), weights, *self.draw_features(indices), self.tensors["targets"][indices]


def _is_within(columns: Tensor, interval: slice) -> Tensor:
    return (columns >= interval.start) & (columns < interval.stop)
