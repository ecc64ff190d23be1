"""Trains NeuroMLR and the turn costs, from nothing or from a stored state, and exports them for search."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from mobility.execution.executor import Executor
from mobility.execution.partitions import Broadcast, Partitions
from mobility.kernels.arrays import IntArray
from mobility.network.graph import Network
from mobility.network.shortest_paths.contraction import build_hierarchy
from mobility.network.shortest_paths.hierarchy import ContractionHierarchy
from mobility.routes.costs import Costs, compute_length_costs, mask_mid_road_u_turns
from mobility.routes.model import RouteModel
from mobility.routes.search.mlp import InferenceWeights
from mobility.routes.settings import RouteSettings
from mobility.routes.training.anchors import compute_node_features
from mobility.routes.training.encoding import build_graph_tables, build_propagation_matrix
from mobility.routes.training.examples import RouteTask
from mobility.routes.training.export import export_weights
from mobility.routes.training.road_classes import list_road_classes, look_up_road_classes
from mobility.routes.training.state import EDGE_EMBEDDING_KEY, NODE_OFFSETS_KEY, CostEffects, TrainableState
from mobility.routes.training.trip_partitions import build_example_table, prepare_trips, sum_usage
from mobility.routes.training.turn_costs import STEP_COUNT, CostModel, CostSchedule, fit_cost_effects
from mobility.routes.travel_time.traffic import Traffic
from mobility.routes.trips import Trips
from mobility.routes.usage import Usage, add_usage, fade_usage
from mobility.training.settings import LoopSettings
from mobility.training.weights import WeightArrays, view_as_arrays

logger = logging.getLogger(__name__)

# Only this many of the busiest edges get an embedding, so that a step costs no more on a larger network.
_MAX_EMBEDDED_EDGES = 16_384
_MIN_TRIPS_FOR_EMBEDDING = 3
# An update gives the turn costs at least this fraction of the steps of a first training.
_MIN_COST_STEP_FRACTION = 0.2


class SearchComponents(NamedTuple):
    weights: InferenceWeights
    costs: Costs
    hierarchy: ContractionHierarchy


class Evidence(NamedTuple):
    """Trips from `prepare_trips`. `usage` may also count earlier trips, and `valid` only selects the best epoch."""

    trips: Partitions[Trips]
    usage: Usage
    traffic: Traffic
    time_zone: str | None
    valid: Partitions[Trips] | None = None
    # The subset of `trips` that NeuroMLR trains on. Default: all.
    network_trips: Partitions[Trips] | None = None


class ComponentTrainer:
    """Holds what every training and export on one network needs."""

    def __init__(
        self, network: Network, settings: RouteSettings, executor: Executor, state: TrainableState | None = None
    ) -> None:
        """With `state`, keeps its anchors and road classes."""
        self._settings, self._executor, self._network = settings, executor, network
        self._road_classes = list_road_classes(network) if state is None else state.road_classes
        road_class = look_up_road_classes(network, self._road_classes)
        self._cost_model = CostModel(network, road_class)
        self._tables = build_graph_tables(network, road_class, build_propagation_matrix(network))
        self._node_features, self._anchors = compute_node_features(network, state and state.anchors, settings, executor)
        # The network is serialized last, with the derived arrays that it has cached by now.
        self.shared_network: Broadcast[Network] = executor.broadcast(network)

    def fit(
        self, evidence: Evidence, loop: LoopSettings, schedule: CostSchedule, initial: TrainableState | None = None
    ) -> tuple[TrainableState, dict[str, Any]]:
        """The state, and the manifest's entries about the epochs."""
        embedding_rows = _select_embedded_edges(evidence.usage)
        weights = initial and _adapt_weights(initial, embedding_rows, evidence.traffic.width)
        task = self._create_task(embedding_rows, evidence.traffic.width, weights)
        shared = self.shared_network, evidence.traffic, evidence.time_zone
        splits = {"train": evidence.network_trips or evidence.trips, "valid": evidence.valid}
        datasets = {name: trips.map(build_example_table, shared) for name, trips in splits.items() if trips is not None}
        logger.info(f"Training NeuroMLR {'with' if evidence.traffic.width else 'without'} traffic")
        # The costs do not depend on NeuroMLR, so they use the cores that it leaves idle. If they started first,
        # their tasks would keep its workers from starting.
        with ThreadPoolExecutor(1) as background:
            cancellation = Event()
            start_costs = cache(
                lambda: background.submit(self._fit_costs, evidence.trips, schedule, initial, cancellation)
            )
            try:
                fitted, pending = self._executor.train(task, loop, datasets, start_costs), start_costs()
                if not pending.done():
                    logger.info("Finishing the turn costs")
                effects = pending.result()
            finally:
                cancellation.set()
        weights = {
            name: array.astype(np.float16) if name in (NODE_OFFSETS_KEY, EDGE_EMBEDDING_KEY) else array
            for name, array in view_as_arrays(fitted.weights).items()
        }
        state = TrainableState(weights, embedding_rows, self._road_classes, self._anchors, effects)
        return state, {"history": fitted.history, "best_epoch": fitted.best_epoch}

    def export(self, state: TrainableState) -> SearchComponents:
        network, effects = self._network, state.cost_effects
        costs = compute_length_costs(network) if effects is None else self._cost_model.export_costs(effects)
        task = self._create_task(state.embedding_rows, len(state.weights["traffic_projection"]), state.weights)
        jobs: tuple[Callable[[], Any], ...] = (
            partial(build_hierarchy, network.turns, mask_mid_road_u_turns(network, costs.turns), network.spatial_ranks),
            partial(export_weights, task),
        )
        hierarchy, weights = self._executor.store_partitions(jobs).collect(lambda _, job: job())
        return SearchComponents(weights, costs, hierarchy)

    def _create_task(self, embedding_rows: IntArray, traffic_width: int, weights: WeightArrays | None) -> RouteTask:
        # After a change of map, the table may have rows that no edge uses.
        table = (weights or {}).get(EDGE_EMBEDDING_KEY)
        embedded_edge_count = int(embedding_rows.max()) if table is None else len(table) - 1
        tables = self._tables._replace(embedding_rows=embedding_rows.astype(np.int64))
        return RouteTask(self._settings, tables, self._node_features, traffic_width, embedded_edge_count, weights)

    def _fit_costs(
        self, trips: Partitions[Trips], schedule: CostSchedule, initial: TrainableState | None, cancellation: Event
    ) -> CostEffects | None:
        if not self._settings.learned_costs:
            return None
        effects = (initial and initial.cost_effects) or self._cost_model.create_effects()
        inputs = (
            self._network.nodes,
            self._network.edges,
            self._road_classes,
            effects,
            trips.compute_fingerprint(),
            schedule,
        )
        fit = partial(
            fit_cost_effects,
            self._cost_model,
            self.shared_network,
            effects,
            trips,
            schedule,
            self._executor,
            cancellation,
        )
        return self._executor.get_or_compute(CostEffects, inputs, fit)


def limit_epochs(settings: RouteSettings, usage: Usage) -> LoopSettings:
    """`settings.loop`, with the epochs that `max_turns` allows on the trips of `usage`."""
    loop = settings.loop
    if settings.max_turns is None:
        return loop
    return loop.replace_values({"epochs": min(loop.epochs, max(2, settings.max_turns // int(usage.turns.sum())))})


def export_components(
    network: Network, state: TrainableState, settings: RouteSettings, executor: Executor
) -> SearchComponents:
    """`state` is on `network`: it was trained there, or comes from `transfer_state`."""
    return ComponentTrainer(network, settings, executor, state).export(state)


def continue_training(
    model: RouteModel, trips: Partitions[Trips], settings: RouteSettings, executor: Executor, retention: float
) -> RouteModel:
    """Trains NeuroMLR and the costs on new `trips`, and adds them to the usage. Other components are unchanged.

    `retention`, from 0 to 1, is the weight of an earlier trip, where a new one has 1.
    """
    initial = model.trainable_state
    assert initial is not None
    trainer = ComponentTrainer(model.network, settings, executor, initial)
    trips = prepare_trips(trainer.shared_network, trips, settings)
    new_usage = sum_usage(trainer.shared_network, trips)
    # Each update rounds with other random numbers.
    usage = add_usage(fade_usage(model.usage, retention, len(model.usage.trip_keys)), new_usage)
    new_fraction = float(new_usage.turns.sum() / usage.turns.sum())
    # The new trips get as many passes as they would among all trips, at a rate that leaves the older ones their part.
    loop = limit_epochs(settings, usage)
    epochs = min(loop.epochs, model.manifest.get("best_epoch", loop.epochs))
    loop = loop.replace_values({"epochs": epochs, "learning_rate": loop.learning_rate * new_fraction})
    schedule = CostSchedule(math.ceil(STEP_COUNT * max(new_fraction, _MIN_COST_STEP_FRACTION)), retention, loop.seed)
    evidence = Evidence(trips, usage, model.traffic, model.manifest.get("time_zone"))
    state, _ = trainer.fit(evidence, loop, schedule, initial)
    return replace(model, **trainer.export(state)._asdict(), usage=usage, trainable_state=state)


def _select_embedded_edges(usage: Usage) -> IntArray:
    """Each edge's row in the embedding table, or 0."""
    busiest = np.argsort(-usage.edges, kind="stable")[:_MAX_EMBEDDED_EDGES]
    busiest = busiest[usage.edges[busiest] >= _MIN_TRIPS_FOR_EMBEDDING]
    rows = np.zeros(len(usage.edges), np.int16)
    rows[busiest] = np.arange(1, len(busiest) + 1)
    return rows


def _adapt_weights(state: TrainableState, embedding_rows: IntArray, traffic_width: int) -> WeightArrays:
    """The state's weights for other `embedding_rows`. A newly embedded edge starts from row 0, which is zero."""
    weights: WeightArrays = dict(state.weights)
    if EDGE_EMBEDDING_KEY in weights:
        old_rows, is_embedded = np.zeros(embedding_rows.max() + 1, np.int64), embedding_rows > 0
        old_rows[embedding_rows[is_embedded]] = state.embedding_rows[is_embedded]
        weights[EDGE_EMBEDDING_KEY] = weights[EDGE_EMBEDDING_KEY][old_rows]
    if len(projection := weights["traffic_projection"]) != traffic_width:
        weights["traffic_projection"] = np.zeros((traffic_width, projection.shape[1]), np.float32)
    return weights
