"""Trains an ensemble of EMDE networks."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from mobility.destinations.emde.cleora import ItemGraphs, propagate_in_shards
from mobility.destinations.emde.ensemble import EmdeEnsemble, create_network, get_codes
from mobility.destinations.emde.examples import LaneExamples, PrefixExamples, build_example_table
from mobility.destinations.emde.networks import SketchNetwork
from mobility.destinations.emde.sketches import compute_item_codes, extend_item_codes
from mobility.destinations.lanes import convert_batch_to_lanes
from mobility.destinations.settings import DestinationSettings
from mobility.destinations.training_set import TrainingSet, transfer_weights
from mobility.destinations.vocabulary import Vocabulary
from mobility.errors import InputError
from mobility.kernels.arrays import IntArray
from mobility.training.settings import LoopSettings
from mobility.training.task import DeviceExamples, ShardContext
from mobility.training.weights import WeightArrays, view_as_arrays

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmdeTask:
    vocabulary: Vocabulary
    codes: IntArray
    settings: DestinationSettings
    initial_weights: WeightArrays | None = None

    def create_module(self) -> SketchNetwork:
        return create_network(self.codes, self.vocabulary.category_sizes, self.settings)

    def load_examples(self, table: pa.Table, context: ShardContext) -> DeviceExamples:
        if self.settings.network.kind == "tied":
            return LaneExamples(self.settings, self.vocabulary.item_visit_counts, table, context)
        return PrefixExamples(self.settings, table, context)


def train_ensemble(data: TrainingSet, graphs: ItemGraphs, previous: EmdeEnsemble | None = None) -> EmdeEnsemble:
    """Continues from `previous`, if given. Raises InputError if the settings select no training example."""
    vocabulary, settings = data.vocabulary, data.settings
    assert settings.members is not None and settings.sketches.width is not None
    if settings.network.examples == "final" and not data.final_count:
        raise InputError("No trip has a final stay with a city. Set `network.examples` to `all`.")
    members = []
    for member in range(settings.members):
        _logger.info(f"Training EMDE network {member + 1}/{settings.members} on {data.target_count:,} prefixes")
        loop = data.adapt_loop(settings.loop.replace_values({"seed": settings.loop.seed + member}))
        rng = np.random.default_rng(loop.seed)
        if previous is None:
            propagate = partial(propagate_in_shards, data.executor)
            task = EmdeTask(
                vocabulary, compute_item_codes(graphs, vocabulary, settings.sketches, propagate, rng), settings
            )
        else:
            trained = previous.members[member]
            codes = extend_item_codes(get_codes(trained), graphs.covisits, settings.sketches.width, rng)
            task = EmdeTask(vocabulary, codes, settings)
            task = replace(task, initial_weights=transfer_weights(task, trained, ["codes"]))
        weights = _train_network(data, task, loop)
        if settings.fine_tune_epochs and data.final_count:
            loop = loop.replace_values({"epochs": settings.fine_tune_epochs, "learning_rate": loop.learning_rate / 10})
            final_settings = settings.replace_values({"network": {"examples": "final"}})
            weights = _train_network(data, replace(task, settings=final_settings, initial_weights=weights), loop)
        members.append(weights)
    return EmdeEnsemble(vocabulary, members, settings)


def _train_network(data: TrainingSet, task: EmdeTask, loop: LoopSettings) -> WeightArrays:
    length = min(task.settings.sketches.history, data.max_prefix_length)
    table = data.examples.map(build_example_table, (task.vocabulary, task.settings, length))
    if task.settings.network.kind == "tied":
        loop = convert_batch_to_lanes(loop, length)
    return view_as_arrays(data.executor.train(task, loop, {"train": table}).weights)
