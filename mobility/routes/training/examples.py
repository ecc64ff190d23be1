"""Trips as NeuroMLR's training task."""

import math
from dataclasses import dataclass
from itertools import chain, islice, repeat

import numpy as np
import pyarrow as pa
import torch
from scipy import sparse
from torch import Tensor

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.routes.settings import RouteSettings
from mobility.routes.training.encoding import BatchEncoder, GraphTables
from mobility.routes.training.fixed_shapes import Sizer, estimate_capacities, expand_ranges
from mobility.routes.training.neuromlr import ChoiceBatch, NeuroMLR
from mobility.tables.columns import to_ragged
from mobility.training.task import ShardContext, copy_to_device
from mobility.training.weights import WeightArrays

_CALIBRATION_STEP_COUNT = 32
# A trip that is ended early keeps at least this fraction of its choices.
_MIN_CUT_FRACTION = 0.4


@dataclass(frozen=True)
class RouteTask:
    """The training loop's `TrainingTask`. Its examples are tables from `build_example_table`."""

    settings: RouteSettings
    tables: GraphTables[FloatArray | IntArray]
    node_features: FloatArray
    traffic_width: int
    embedded_edge_count: int
    initial_weights: WeightArrays | None = None

    def create_module(self) -> NeuroMLR:
        tables, shape = self.tables, (len(self.node_features),) * 2
        propagation = sparse.csr_array((tables.arc_weights, tables.arc_senders, tables.arc_offsets), shape)
        return NeuroMLR(self.settings, self.node_features, propagation, self.embedded_edge_count, self.traffic_width)

    def load_examples(self, table: pa.Table, context: ShardContext) -> RouteExamples:
        if not context.is_training:
            return RouteExamples(self, table, context, None)
        # Array sizes are measured on the CPU, on a sample of steps.
        examples = RouteExamples(self, table, context._replace(device=torch.device("cpu")), None)
        steps = chain.from_iterable(map(examples.plan_epoch, repeat(0.0)))
        sizers = [Sizer() for _ in range(_CALIBRATION_STEP_COUNT)]
        for indices, sizer in zip(islice(steps, len(sizers)), sizers, strict=True):
            examples.build_batch(indices, sizer)
        return RouteExamples(self, table, context, estimate_capacities(sizers))


class RouteExamples:
    """An epoch concatenates the choices of shuffled trips, and gives each step an equal part of that sequence."""

    def __init__(
        self, task: RouteTask, table: pa.Table, context: ShardContext, capacities: dict[str, int] | None
    ) -> None:
        """Without `capacities`, each batch has its exact shape."""
        self._encoder, self._capacities = BatchEncoder(task.tables, context.device), capacities
        self._step_count, self._cut_share = context.step_count, task.settings.cut_share * context.is_training
        choices = to_ragged(table["choices"])
        traffic = to_ragged(table["traffic"]).values.reshape(len(table), task.traffic_width)
        # Padding reads the first choice, so there must be one.
        arrays = choices.offsets.astype(np.int64), np.append(choices.values, np.int32(0)), traffic
        self._offsets, self._choices, self._traffic = (copy_to_device(array, context.device) for array in arrays)
        self._origins, self._destinations = (
            copy_to_device(table[name].to_numpy(), context.device).long() for name in ("origin", "destination")
        )
        self._trips_per_step = len(table) / context.step_count
        # A step holds parts of more trips if they are short.
        self._trip_capacity = min(len(table), math.ceil(2 * self._trips_per_step) + 16)
        cut_sizes = np.where(choices.sizes > 2, choices.sizes * (1 + _MIN_CUT_FRACTION) / 2 + 0.5, choices.sizes)
        expected_count = len(choices.values) - self._cut_share * (choices.sizes - cut_sizes).sum()
        self._choice_capacity = max(1, math.ceil(expected_count / context.step_count))

    def plan_epoch(self, completed_fraction: float) -> Tensor:
        """[steps, 4, trip capacity]: trips, their destinations, and the start and size of their ranges of choices."""
        device, trip_count = self._offsets.device, len(self._origins)
        # Trips without a choice go last, where they occupy no step's capacity.
        trips = (torch.rand(trip_count, device=device) + (self._offsets.diff() == 0)).argsort()
        starts, sizes = self._offsets[trips], self._offsets.diff()[trips]
        # Data augmentation: a prefix of a trip is also a route to the edge where that prefix ends.
        is_cut = (torch.rand(trip_count, device=device) < self._cut_share) & (sizes > 2)
        fractions = torch.empty(trip_count, device=device).uniform_(_MIN_CUT_FRACTION, 1)
        sizes = torch.where(is_cut, (sizes * fractions).ceil().long(), sizes)
        last_exits = self._encoder.tables.turn_targets[self._choices[starts + sizes - 1]]
        destinations = torch.where(is_cut, last_exits, self._destinations[trips])

        ends = sizes.cumsum(0)
        bounds = (torch.arange(self._step_count + 1, device=device) * ends[-1] // self._step_count)[:, None]
        slots = torch.searchsorted(ends, bounds[:-1], right=True) + torch.arange(self._trip_capacity, device=device)
        is_trip, slots = slots < trip_count, slots.clamp(max=trip_count - 1)
        trip_starts = (ends - sizes)[slots]
        first, last = trip_starts.clamp(bounds[:-1], bounds[1:]), ends[slots].clamp(bounds[:-1], bounds[1:])
        ranges = starts[slots] + first - trip_starts, (last - first) * is_trip
        return torch.stack([trips[slots], destinations[slots], *ranges], dim=1)

    def build_batch(self, indices: Tensor, sizer: Sizer | None = None) -> tuple[ChoiceBatch, Tensor, Tensor]:
        trips, destinations, starts, sizes = indices
        sizer, choices = sizer or Sizer(self._capacities), expand_ranges(starts, sizes, self._choice_capacity)
        # Padding repeats the step's first choices, with weight 0, so that it takes as many turns as real choices do.
        positions = torch.arange(self._choice_capacity, device=indices.device) % sizes.sum().clamp(min=1)
        taken_turns = self._choices.index_select(0, choices.values.index_select(0, positions))
        batch = self._encoder.encode_choices(
            self._encoder.tables.turn_sources.index_select(0, taken_turns),
            choices.range_indices,
            self._origins.index_select(0, trips),
            destinations,
            self._traffic.index_select(0, trips),
            sizer,
        )
        return batch, taken_turns, (choices.is_valid & sizer.check_capacities()) / self._trips_per_step
