"""Applies an ensemble of trained sequence networks to prefixes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from mobility.destinations.encoding import FINAL_FLAG, EncodedStays, Prefixes
from mobility.destinations.lanes import compute_step_lags
from mobility.destinations.scores import FactorizedScores, MeanScores, Scorer, assign_weights
from mobility.destinations.sequence.network import ItemAttributes, SequenceNetwork
from mobility.destinations.sequence.steps import FINAL_COLUMN, build_step_inputs, describe_stays, get_feature_sizes
from mobility.destinations.settings import SequenceSettings
from mobility.destinations.vocabulary import Vocabulary
from mobility.kernels.arrays import FloatArray
from mobility.training.weights import WeightArrays


def create_sequence_network(
    attributes: ItemAttributes, vocabulary: Vocabulary, settings: SequenceSettings
) -> SequenceNetwork:
    assert settings.hidden is not None
    label_sizes = [vocabulary.count_codes("countries"), vocabulary.count_codes("categories")]
    return SequenceNetwork(
        attributes, label_sizes, get_feature_sizes(vocabulary), settings.hidden, settings.window, settings.dropout
    )


@dataclass(frozen=True)
class SequenceEnsemble(Scorer):
    """`members` holds each network's weights. Scores are the members' mean."""

    members: list[WeightArrays]
    settings: SequenceSettings

    def score_prefixes(self, stays: EncodedStays, prefixes: Prefixes) -> MeanScores:
        """Each prefix is one lane, which ends with its last stay. An empty prefix is read as one unknown stay."""
        rows = prefixes.rows
        lengths = np.minimum(stays.prefix_lengths[rows], self.settings.window)[:, None]
        lags = np.arange(max(lengths.max(), 1), 0, -1)
        is_padding = lags > lengths
        inputs = build_step_inputs(stays, rows[:, None] - lags * ~is_padding)
        for values, unknown in zip(inputs, (-1, 0, np.nan, 0), strict=True):
            values[is_padding] = unknown
        target_features = describe_stays(stays, rows)
        target_features[~prefixes.has_details, :FINAL_COLUMN] = 0
        target_features[:, FINAL_COLUMN] = prefixes.categorical[:, FINAL_FLAG]
        items, labels, positions_km, features, depths, targets = map(
            self.convert_to_tensor, (*inputs, np.maximum(lengths - lags, 0), target_features[:, None])
        )
        step_lags, scores = compute_step_lags(depths), []
        for network, item_vectors in zip(self._networks, self.item_vectors, strict=True):
            vectors = network.embed_items(items, labels, positions_km)
            states = network.encode_steps(vectors, features, depths)
            queries, logits = network.decode_steps(states, vectors, *step_lags, targets)
            scores.append(FactorizedScores(queries[:, 0], item_vectors, inputs.items, logits[:, 0].cpu().numpy()))
        return MeanScores(scores)

    def compute_item_vectors(self) -> list[FloatArray]:
        items = torch.arange(self.vocabulary.item_count, device=self.device)
        return [network.compute_output_vectors(items).cpu().numpy() for network in self._networks]

    @cached_property
    def _networks(self) -> list[SequenceNetwork]:
        return [self._load_network(weights) for weights in self.members]

    def _load_network(self, weights: WeightArrays) -> SequenceNetwork:
        with torch.device("meta"):
            attributes = ItemAttributes(*(torch.empty(weights[name].shape) for name in ItemAttributes._fields))
            network = create_sequence_network(attributes, self.vocabulary, self.settings)
        return assign_weights(network, weights, self.device)
