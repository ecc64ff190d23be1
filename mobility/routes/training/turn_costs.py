"""Learns a cost for each turn, such that drivers mostly take the cheapest route.

The costs maximise the likelihood in `choice_likelihood`. Tasks compute its gradient, and this process holds only the
parameters. Effects shared along a street, or by a class of road or turn, generalise to the edges that no trip used.
"""

import math
from concurrent.futures import CancelledError
from dataclasses import dataclass
from threading import Event
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mobility.execution.executor import Executor
from mobility.execution.partitions import Broadcast, Partitions
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.graph import Network, Turns
from mobility.network.roads import MAX_ROAD_CLASSES
from mobility.network.shortest_paths.dijkstra import ReverseAdjacency, build_reverse_adjacency
from mobility.progress import ProgressReporter
from mobility.routes.costs import MIN_TURN_COST, Costs
from mobility.routes.training.choice_likelihood import DestinationChoices, compute_gradient, group_choices
from mobility.routes.training.state import CostEffects
from mobility.routes.training.trip_partitions import count_trips
from mobility.routes.trips import Trips

STEP_COUNT = 400
_EPOCH_COUNT = 3
# Few trips get fewer steps, since more do not raise the validation F1.
_MIN_TRIPS_PER_STEP, _MIN_STEP_COUNT = 8, 100
# In destinations. The maximum limits the work on a large city, where even one epoch covers most roads many times.
_BATCH_SIZE_RANGE = (64, 384)
# A step's tasks. A fixed number, so that the result does not depend on the machine's core count.
_TASK_COUNT = 4
# Limits a task's memory: the choices of this many partitions of trips make one partition.
_TRIP_PARTITIONS_PER_TASK = 8
# The bounds between sharp right, right, slight right, straight on, and the same to the left, in radians.
_ANGLE_BIN_EDGES = (-2.2, -0.9, -0.3, 0.3, 0.9, 2.2)
# Initial values for those bins and for a U-turn, before the softplus.
_INITIAL_ANGLE_EFFECTS = (1.0, 0.5, 0.0, -1.0, 0.0, 0.5, 1.0, 3.0)
# `CostEffects.shared` holds the intercept, then the effects of road classes, of angle bins and of pairs of classes.
_SHARED_OFFSETS = np.cumsum([1, MAX_ROAD_CLASSES, len(_INITIAL_ANGLE_EFFECTS), MAX_ROAD_CLASSES**2])
# Each effect's learning rate and prior precision: the shared ones, the columns of `CostEffects.edges`, and `turns`.
_HYPERPARAMETERS = ((0.2, 0), (0.2, 0), (0.2, 0), (0.2, 1), (0.2, 5), (0.3, 10), (0.4, 5), (0.8, 1), (0.8, 1))
# A diagonal prior lets overlapping effects each move, so together they forget too fast. Chosen on validation trips.
_INFORMATION_WEIGHT = 8


class CostSchedule(NamedTuple):
    step_count: int = STEP_COUNT
    # The weight of the evidence behind the initial effects. With 0, they are only a starting point.
    retention: float = 0.0
    seed: int = 0


def _create_shared_effects() -> FloatArray:
    shared = np.zeros(_SHARED_OFFSETS[-1])
    shared[_SHARED_OFFSETS[1] : _SHARED_OFFSETS[2]] = _INITIAL_ANGLE_EFFECTS
    return shared


def shrink_effects(effects: CostEffects, retention: float) -> CostEffects:
    """Keeps the fraction `retention` of each effect's difference from its initial value, and of its information."""
    shrunk = CostEffects._make(array * retention for array in effects)
    return shrunk._replace(shared=shrunk.shared + (1 - retention) * _create_shared_effects())


class CostModel:
    """Computes costs from effects. An edge's effects multiply its base cost, and a turn's go through a softplus."""

    def __init__(self, network: Network, road_class: IntArray) -> None:
        self.network, self.turns, self.road_class = network, network.turns, road_class
        self.angle_bin = np.where(
            network.is_u_turn, len(_ANGLE_BIN_EDGES) + 1, np.digitize(network.turn_angle, _ANGLE_BIN_EDGES)
        )
        self.class_pair = road_class[self.turns.source] * MAX_ROAD_CLASSES + road_class[self.turns.target]
        # The geometric mean of length and free-flow time, about 1 for 100 m of an ordinary street.
        self.base_costs = np.sqrt(network.length_m * network.free_flow_time_s * 10) / 100

    def create_effects(self) -> CostEffects:
        shared = _create_shared_effects()
        edges, turns = np.zeros((len(self.base_costs), 4), np.float16), np.zeros(len(self.angle_bin), np.float16)
        return CostEffects(shared, np.zeros_like(shared), edges, edges, turns, turns)

    def export_costs(self, effects: CostEffects) -> Costs:
        shared, edges = np.split(effects.shared, _SHARED_OFFSETS[:-1]), effects.edges.T.astype(np.float64)
        return Costs(*(costs.astype(np.float32) for costs in self.compute_costs([*shared, *edges, effects.turns])[0]))

    def compute_costs(self, effects: list[FloatArray]) -> tuple[Costs, FloatArray]:
        """`effects` are in the order of `_HYPERPARAMETERS`. Also returns the derivative of each turn's softplus."""
        intercept, classes, angles, class_pairs, streets, node_pairs, edges, entries, turns = effects
        edge_costs = self.base_costs * np.exp((intercept + classes)[self.road_class] + streets + node_pairs + edges)
        odds = np.exp(angles[self.angle_bin] + class_pairs[self.class_pair] + entries[self.turns.target] + turns)
        turn_costs = edge_costs[self.turns.target] + np.log1p(odds) + MIN_TURN_COST
        return Costs(edge_costs, turn_costs), odds / (1 + odds)


@dataclass
class _Effect:
    """Parameters under a Gaussian prior, fitted by Adagrad with momentum.

    Earlier evidence is part of the prior, by a diagonal Laplace approximation at the initial `values`.
    """

    values: FloatArray
    information: FloatArray
    retention: float
    learning_rate: float
    base_precision: float

    def __post_init__(self) -> None:
        self.momentum, self.squared_gradients = np.zeros_like(self.values), self.information.copy()
        evidence = _INFORMATION_WEIGHT * self.information
        self.precision = self.base_precision + self.retention * evidence
        self.weighted_prior_mean = self.retention * (self.base_precision + evidence) * self.values

    def apply_gradient(self, gradient: FloatArray, batch_fraction: float, rate_factor: float) -> None:
        self.momentum += 0.1 * (gradient - self.momentum)
        self.squared_gradients += gradient**2
        rates = self.learning_rate * rate_factor / (np.sqrt(self.squared_gradients) + 1)
        # The prior's step is implicit, so it is stable at any precision.
        self.values += rates * (batch_fraction * self.weighted_prior_mean - self.momentum)
        self.values /= 1 + rates * batch_fraction * self.precision


class _CostOptimizer:
    def __init__(self, model: CostModel, initial: CostEffects, retention: float) -> None:
        self.model = model
        self.streets, self.node_pairs = _label_streets(model), _label_node_pairs(model.network)
        values = self._unpack(initial.shared, initial.edges, initial.turns)
        information = self._unpack(initial.shared_information, initial.edge_information, initial.turn_information)
        self.effects = [
            _Effect(values[index], information[index], retention, *hyperparameters)
            for index, hyperparameters in enumerate(_HYPERPARAMETERS)
        ]

    def compute_turn_costs(self) -> FloatArray:
        self._costs, self._slopes = self.model.compute_costs(self._expand([effect.values for effect in self.effects]))
        return self._costs.turns.astype(np.float32)

    def apply_gradient(self, cost_gradient: FloatArray, batch_fraction: float, rate_factor: float) -> None:
        """`cost_gradient` is with respect to the last result of `compute_turn_costs`."""
        model, edge_count = self.model, len(self.streets)
        edges = np.bincount(model.turns.target, cost_gradient, edge_count) * self._costs.edges
        turns = cost_gradient * self._slopes
        gradients = (
            edges.sum(keepdims=True),
            np.bincount(model.road_class, edges, MAX_ROAD_CLASSES),
            np.bincount(model.angle_bin, turns, len(_INITIAL_ANGLE_EFFECTS)),
            np.bincount(model.class_pair, turns, MAX_ROAD_CLASSES**2),
            np.bincount(self.streets, edges),
            np.bincount(self.node_pairs, edges),
            edges,
            np.bincount(model.turns.target, turns, edge_count),
            turns,
        )
        for effect, gradient in zip(self.effects, gradients, strict=True):
            effect.apply_gradient(gradient.astype(np.float32), batch_fraction, rate_factor)

    def pack(self, effects: list[FloatArray]) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The shared, the edges' and the turns' array of `CostEffects`."""
        expanded = self._expand(effects)
        local = np.column_stack(expanded[4:8]), expanded[8]
        edges, turns = (np.minimum(array, np.finfo(np.float16).max).astype(np.float16) for array in local)
        return np.concatenate(expanded[:4]), edges, turns

    def _expand(self, effects: list[FloatArray]) -> list[FloatArray]:
        """Gives each edge the values of its street and of its node pair."""
        return [*effects[:4], effects[4][self.streets], effects[5][self.node_pairs], *effects[6:]]

    def _unpack(self, shared: FloatArray, edges: FloatArray, turns: FloatArray) -> list[FloatArray]:
        """The inverse of `pack`. After a change of map, a group's edges may differ, and it takes their mean."""
        groups = (
            np.bincount(labels, values) / np.bincount(labels)
            for labels, values in ((self.streets, edges[:, 0]), (self.node_pairs, edges[:, 1]))
        )
        arrays = *np.split(shared, _SHARED_OFFSETS[:-1]), *groups, edges[:, 2], edges[:, 3], turns
        return [array.astype(np.float32) for array in arrays]


class _GradientStep(NamedTuple):
    # With the edges' spatial ranks.
    graph: Broadcast[tuple[Turns, ReverseAdjacency, IntArray]]
    turn_costs: FloatArray
    # The range of a partition's shuffled destinations, in epochs.
    start: float
    end: float
    seed: int


def fit_cost_effects(
    model: CostModel,
    shared_network: Broadcast[Network],
    initial: CostEffects,
    trips: Partitions[Trips],
    schedule: CostSchedule,
    executor: Executor,
    cancellation: Event | None = None,
) -> CostEffects:
    """Raises CancelledError after the current step if `cancellation` is set."""
    # Steps take turns among the groups of partitions.
    group_count = math.ceil(len(trips) / (_TASK_COUNT * _TRIP_PARTITIONS_PER_TASK))
    choices = group_choices(shared_network, trips, _TASK_COUNT * group_count)
    destination_count = choices.reduce(_count_destinations, None)
    batch_size = np.clip(_EPOCH_COUNT * destination_count // STEP_COUNT, *_BATCH_SIZE_RANGE)
    batch_fraction = min(float(batch_size / destination_count), 1 / group_count)
    graph = executor.broadcast((model.turns, build_reverse_adjacency(model.turns), model.network.spatial_ranks))
    optimizer = _CostOptimizer(model, initial, schedule.retention)
    step_count = min(schedule.step_count, max(_MIN_STEP_COUNT, count_trips(trips) // _MIN_TRIPS_PER_STEP))
    progress = ProgressReporter("Turn costs, steps", step_count)
    for step in range(step_count):
        if cancellation is not None and cancellation.is_set():
            raise CancelledError
        if step == step_count // 2:
            early_sums = [effect.squared_gradients.copy() for effect in optimizer.effects]
        visit, group = divmod(step, group_count)
        start, end = (index * batch_fraction * group_count for index in (visit, visit + 1))
        gradient = choices.take(range(group * _TASK_COUNT, (group + 1) * _TASK_COUNT)).reduce(
            _compute_step_gradient, _GradientStep(graph, optimizer.compute_turn_costs(), start, end, schedule.seed)
        )
        optimizer.apply_gradient(gradient, batch_fraction, min(1, 2 * (1 - step / step_count)))
        progress.advance()

    # Near the optimum, an epoch's squared gradients add up to the Fisher information.
    late_epoch_count = max((step_count - step_count // 2) * batch_fraction, 0.5)
    information = [
        schedule.retention * effect.information + (effect.squared_gradients - early_sum) / late_epoch_count
        for effect, early_sum in zip(optimizer.effects, early_sums, strict=True)
    ]
    packed = zip(
        optimizer.pack([effect.values for effect in optimizer.effects]), optimizer.pack(information), strict=True
    )
    return CostEffects(*(array for pair in packed for array in pair))


def _count_destinations(_: None, choices: DestinationChoices) -> int:
    return len(choices.destinations)


def _compute_step_gradient(step: _GradientStep, choices: DestinationChoices) -> FloatArray:
    count = len(choices.destinations)
    epochs, positions = np.divmod(np.arange(round(step.start * count), round(step.end * count)), max(count, 1))
    for epoch in np.unique(epochs):
        order = np.random.default_rng([step.seed, epoch]).permutation(count)
        positions[epochs == epoch] = order[positions[epochs == epoch]]
    turns, adjacency, spatial_ranks = step.graph.get()
    # Searches from near destinations overlap, so each finds much of its graph in the processor's cache.
    positions = positions[spatial_ranks[choices.destinations[positions]].argsort(kind="stable")]
    return compute_gradient(turns, adjacency, step.turn_costs, choices, positions)


def _label_streets(model: CostModel) -> IntArray:
    """A label shared by edges of one road class that continue straight into each other."""
    turns, road_class = model.turns, model.road_class
    continues = (model.angle_bin == len(_ANGLE_BIN_EDGES) // 2) & (road_class[turns.source] == road_class[turns.target])
    arcs = np.ones(continues.sum()), (turns.source[continues], turns.target[continues])
    return sparse.csgraph.connected_components(sparse.csr_array(arcs, (len(road_class),) * 2), directed=False)[1]


def _label_node_pairs(network: Network) -> IntArray:
    """A label shared by the edges between two nodes, in either direction."""
    low, high = np.sort([network.source, network.target], axis=0).astype(np.int64)
    return np.unique(low * network.node_count + high, return_inverse=True)[1]
