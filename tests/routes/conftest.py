from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from mobility import RouteModel
from mobility.execution.local import LocalExecutor
from mobility.routes.settings import PRESETS
from mobility.routes.training import export
from mobility.routes.training.encoding import BatchEncoder
from mobility.routes.training.neuromlr import NeuroMLR
from mobility.routes.training.stages import train_route_model
from mobility.routes.trips import Trips, validate_routes
from mobility.simulation.trips import SimulationSettings, simulate_trips
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from mobility.training.weights import view_as_tensors
from tests.oracles import build_random_network


class TrainingResult(NamedTuple):
    model: RouteModel
    module: NeuroMLR
    encoder: BatchEncoder
    trips: Trips


class RecordingExecutor(LocalExecutor):
    def train(self, task, settings, datasets, on_start):
        self.task, self.examples = task, datasets["train"].collect(lambda _, table: table)[0]
        return super().train(task, settings, datasets, on_start)


@pytest.fixture(scope="session")
def train_on_random_network():
    """Briefly trains a model on a network with degenerate edges. Results are cached."""
    return _train_on_random_network


@cache
def _train_on_random_network(seed, preset="default", **overrides):
    network, executor = build_random_network(seed, text_ids=seed % 2 == 1), RecordingExecutor(device="cpu")
    routes, _ = next(simulate_trips(network, SimulationSettings(trips=200, days=1, trip_km=1, seed=seed)))
    trips = Trips.from_table(validate_routes(network, conform_table(routes, ROUTES), 2))

    loop = {"epochs": 3, "learning_rate": 0.02, "batch_size": 16}
    settings = PRESETS[preset].replace_values({"hidden": (20, 12, 7), "anchors": 6, "loop": loop, **overrides})
    train, valid = trips.take(np.arange(150)), trips.take(np.arange(150, 200))
    # Without compression, search must agree with the torch module.
    with mock.patch.object(export, "compress_weights", lambda weights: weights):
        model = train_route_model(network, train, valid, settings, executor)
    module = executor.task.create_module().eval()
    module.load_state_dict(view_as_tensors(model.trainable_state.weights))
    return TrainingResult(model, module, BatchEncoder(executor.task.tables, torch.device("cpu")), trips)
