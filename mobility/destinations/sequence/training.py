"""Trains the sequence network on lanes of trips, read forwards and backwards."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from mobility.destinations.encoding import IS_FINAL
from mobility.destinations.lanes import build_array_table, convert_batch_to_lanes, pack_lanes, read_array_table
from mobility.destinations.positions import draw_frequencies
from mobility.destinations.sampled_softmax import NegativeSampler
from mobility.destinations.sequence.ensemble import SequenceEnsemble, create_sequence_network
from mobility.destinations.sequence.network import ItemAttributes, SequenceNetwork
from mobility.destinations.sequence.steps import (
    DIRECTION_COLUMN,
    FINAL_COLUMN,
    build_step_inputs,
    describe_stays,
    reverse_trips,
)
from mobility.destinations.settings import SequenceSettings
from mobility.destinations.training_set import TrainingSet, transfer_weights
from mobility.destinations.vocabulary import Vocabulary
from mobility.kernels.arrays import FloatArray
from mobility.training.task import ShardContext, copy_to_device, shuffle_rows
from mobility.training.weights import WeightArrays, view_as_arrays

# The probabilities of masking, for a target: its dates and booking details, and `is_final`. For a lane: the dates and
# booking details of all its stays. For a stay: each feature.
_DETAIL_DROPOUT = 0.25
_FINAL_FLAG_DROPOUT = 0.25
_LANE_DROPOUT = 0.03
_FEATURE_DROPOUT = 0.03
# An input item is masked as unknown with the first probability, plus the second divided by its visits.
_ITEM_DROPOUT = 0.02
_RARE_ITEM_DROPOUT = 0.3
_FINAL_WEIGHT = 2.0
_REVERSAL_END_FRACTION = 0.75
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SequenceTask:
    vocabulary: Vocabulary
    frequencies: FloatArray
    settings: SequenceSettings
    initial_weights: WeightArrays | None = None

    def create_module(self) -> SequenceNetwork:
        vocabulary = self.vocabulary
        attributes = (
            vocabulary.item_visit_counts.astype(np.float32),
            np.column_stack([vocabulary.item_countries, vocabulary.item_categories]),
            vocabulary.item_positions_km,
            self.frequencies,
        )
        return create_sequence_network(ItemAttributes(*map(torch.tensor, attributes)), vocabulary, self.settings)

    def load_examples(self, table: pa.Table, context: ShardContext) -> _SequenceExamples:
        return _SequenceExamples(self, table, context)


class _SequenceExamples:
    """Row `2 * i` of each tensor is lane `i`, and the next row is its reverse."""

    def __init__(self, task: SequenceTask, table: pa.Table, context: ShardContext) -> None:
        assert task.settings.negatives is not None
        visit_counts = task.vocabulary.item_visit_counts
        self.lanes = {name: values.flatten(0, 1) for name, values in read_array_table(table, context.device).items()}
        self.lane_count, self.context, self.reversed_fraction = len(table), context, task.settings.reversed_fraction
        self.sampler = NegativeSampler(visit_counts, task.settings.negatives, context.device)
        self.item_dropout = copy_to_device(_ITEM_DROPOUT + _RARE_ITEM_DROPOUT / visit_counts, context.device)
        self.columns = torch.arange(DIRECTION_COLUMN + 1, device=context.device)

    def plan_epoch(self, completed_fraction: float) -> Iterable[Tensor]:
        lanes = shuffle_rows(self.lane_count, self.context)
        reversed_fraction = self.reversed_fraction * (completed_fraction < _REVERSAL_END_FRACTION)
        return 2 * lanes + (torch.rand(lanes.shape, device=lanes.device) < reversed_fraction)

    def build_batch(self, indices: Tensor) -> Sequence[Tensor]:
        lanes = {name: values[indices] for name, values in self.lanes.items()}
        items, targets, features, target_features = (
            lanes[name] for name in ("items", "targets", "features", "target_features")
        )

        def draw_mask(probability: Tensor | float, *shape: int) -> Tensor:
            return torch.rand(shape, device=indices.device) < probability

        weights = (targets >= 0) * torch.where(target_features[:, :, FINAL_COLUMN] == IS_FINAL, _FINAL_WEIGHT, 1.0)
        is_optional = self.columns < FINAL_COLUMN
        lane_mask = draw_mask(_LANE_DROPOUT, len(items), 1, 1)
        stay_mask = is_optional & (lane_mask | draw_mask(_FEATURE_DROPOUT, *features.shape))
        target_mask = (stay_mask | (is_optional & draw_mask(_DETAIL_DROPOUT, *items.shape, 1))) | (
            (self.columns == FINAL_COLUMN) & draw_mask(_FINAL_FLAG_DROPOUT, *items.shape, 1)
        )
        input_items = items.masked_fill(draw_mask(self.item_dropout[items], *items.shape), -1)
        return (
            *(items, input_items, lanes["labels"], lanes["positions_km"], features * ~stay_mask, lanes["depths"]),
            *(target_features * ~target_mask, weights, *self.sampler.append_negatives(targets)),
        )


def build_sequence_lanes(shared: tuple[Vocabulary, int], examples: pa.Table) -> pa.Table:
    """`shared` holds the lanes' length. Each column is [lanes, 2 directions, steps, ...]."""
    vocabulary, length = shared
    forward = vocabulary.encode_examples(examples)[0]
    rows, depths = pack_lanes(forward.prefix_lengths, length)
    directions = []
    for direction, stays in enumerate((forward, reverse_trips(forward))):
        inputs, target_features = build_step_inputs(stays, np.maximum(rows - 1, 0)), describe_stays(stays, rows)
        inputs.features[..., DIRECTION_COLUMN] = target_features[..., DIRECTION_COLUMN] = direction
        targets = np.where(rows < 0, -1, stays.items[rows])
        directions.append(inputs._asdict() | {"depths": depths, "target_features": target_features, "targets": targets})
    return build_array_table({name: np.stack([each[name] for each in directions], 1) for name in directions[0]})


def train_sequence_ensemble(data: TrainingSet, previous: SequenceEnsemble | None) -> SequenceEnsemble:
    """Continues from `previous`, if given, and then reads no trip backwards."""
    vocabulary, settings = data.vocabulary, data.settings.sequence
    assert settings.members is not None
    length, members = min(settings.window, data.max_prefix_length), []
    lanes = data.examples.map(build_sequence_lanes, (vocabulary, length))
    for member in range(settings.members):
        _logger.info(f"Training sequence network {member + 1}/{settings.members} on {data.target_count:,} prefixes")
        loop = data.adapt_loop(settings.loop.replace_values({"seed": data.settings.loop.seed + member}))
        if previous:
            trained = previous.members[member]
            frequencies = np.asarray(trained["frequencies"], np.float32)
            task = SequenceTask(vocabulary, frequencies, settings.replace_values({"reversed_fraction": 0}))
            task = replace(task, initial_weights=transfer_weights(task, trained, ItemAttributes._fields))
        else:
            frequencies = draw_frequencies(vocabulary.move_scale_km, np.random.default_rng(loop.seed))
            task = SequenceTask(vocabulary, frequencies[:, : None if vocabulary.traits.has_positions else 0], settings)
        result = data.executor.train(task, convert_batch_to_lanes(loop, length), {"train": lanes})
        members.append(view_as_arrays(result.weights))
    return SequenceEnsemble(vocabulary, members, settings)
