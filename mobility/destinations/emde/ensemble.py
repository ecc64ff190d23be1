"""Applies an ensemble of trained EMDE networks to prefixes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mobility.destinations.emde.networks import NETWORK_CLASSES, PaperNetwork, SketchNetwork, TiedNetwork
from mobility.destinations.emde.sketches import compute_prefix_sketches
from mobility.destinations.encoding import EncodedStays, Prefixes
from mobility.destinations.scores import DenseScores, FactorizedScores, ItemScores, Scorer, assign_weights
from mobility.destinations.settings import DestinationSettings
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.training.weights import WeightArrays


def build_network_inputs(
    stays: EncodedStays, prefixes: Prefixes, codes: IntArray, settings: DestinationSettings
) -> list[FloatArray | IntArray]:
    normalize = settings.network.kind == "paper" or settings.sketches.normalize_partitions
    sketches = compute_prefix_sketches(stays, prefixes.rows, codes, settings.sketches, normalize=normalize)
    return [*sketches, prefixes.numeric, prefixes.categorical]


def create_network(codes: IntArray, category_sizes: Sequence[int], settings: DestinationSettings) -> SketchNetwork:
    assert settings.sketches.width is not None
    network_class = NETWORK_CLASSES[settings.network.kind]
    return network_class(torch.tensor(codes), settings.sketches.width, category_sizes, settings.network)


def load_network(
    weights: WeightArrays, category_sizes: Sequence[int], settings: DestinationSettings, device: str = "cpu"
) -> SketchNetwork:
    with torch.device("meta"):
        network = create_network(get_codes(weights), category_sizes, settings)
    return assign_weights(network, weights, device)


def get_codes(weights: WeightArrays) -> IntArray:
    return np.asarray(weights["codes"], np.int32)


@dataclass(frozen=True)
class EmdeEnsemble(Scorer):
    """`members` holds each network's weights. Scores are the members' mean, without the popularity boost."""

    members: list[WeightArrays]
    settings: DestinationSettings

    def score_prefixes(self, stays: EncodedStays, prefixes: Prefixes) -> ItemScores:
        outputs = list(self._run_networks(stays, prefixes))
        if self.settings.network.kind == "tied":
            return FactorizedScores(torch.cat(outputs, 1) / len(outputs), self.item_vectors[0])
        return DenseScores(torch.stack(outputs).mean(0).cpu().numpy(), self.vocabulary.frequent_items)

    def compute_item_vectors(self) -> list[FloatArray]:
        vectors = [each.compute_item_vectors().cpu() for each in self._networks if isinstance(each, TiedNetwork)]
        return [torch.cat(vectors, 1).numpy()] if vectors else []

    def _run_networks(self, stays: EncodedStays, prefixes: Prefixes) -> Iterator[Tensor]:
        for network, weights in zip(self._networks, self.members, strict=True):
            inputs = map(
                self.convert_to_tensor, build_network_inputs(stays, prefixes, get_codes(weights), self.settings)
            )
            yield (
                network.score_items(*inputs) if isinstance(network, PaperNetwork) else network.compute_queries(*inputs)
            )

    @cached_property
    def _networks(self) -> list[SketchNetwork]:
        return [load_network(each, self.vocabulary.category_sizes, self.settings, self.device) for each in self.members]
