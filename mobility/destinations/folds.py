"""Holds out trips, so that the ranker learns from prefixes on which the scorers and the counts were not fitted.

Queries may come after the training period or within it, and their earlier stays may be among the training trips, as
with `--unlabelled`. A fold holds out cases of each kind.
"""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mobility.destinations.examples import find_targets, get_trip_rows, mask_locations
from mobility.destinations.settings import RankerSettings
from mobility.destinations.summary import QUANTILE_LEVELS, ExampleSummary
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.tables.columns import get_floats

_MAX_FOLD_COUNT = 3
# The maximum fraction of the trips that a fold holds out as the latest, and at random.
_MAX_HELD_OUT_FRACTION = 0.15
# On large data, the fractions of the cases that come from the latest trips, from random trips and from final stays.
_CASE_FRACTIONS = (0.15, 0.45, 0.4)


class TripRoles(NamedTuple):
    """Masks of rows: those that the fold trains on, those of trips with a held-out stay, and the held-out stays."""

    is_training: BoolArray
    is_in_held_out_trip: BoolArray
    is_held_out: BoolArray


class Fold(NamedTuple):
    """Trips that start within `latest` are held out, and later ones are unused.

    An earlier trip is held out if its random number is within `whole`. Within `final`, only its final stay is.
    """

    time_column: str
    seed: int
    latest: tuple[float, float]
    whole: tuple[float, float]
    final: tuple[float, float]

    @property
    def holds_out_random_trips(self) -> bool:
        return self.whole[1] > self.whole[0]

    def assign_roles(self, examples: pa.Table) -> TripRoles:
        trips = get_trip_rows(examples["prefix_length"].to_numpy())
        first_rows = trips.first_values[trips.row_indices]
        start_times, numbers = (
            get_floats(examples, self.time_column)[first_rows],
            draw_trip_numbers(examples, self.seed),
        )
        is_earlier = ~(start_times > self.latest[0])
        is_whole = _is_within(start_times, self.latest) | (is_earlier & _is_within(numbers, self.whole))
        is_final = find_targets(examples) & (get_floats(examples, "is_final") == 1)
        is_final &= is_earlier & _is_within(numbers, self.final)
        has_final = trips.sum_rows(is_final)[trips.row_indices] > 0
        return TripRoles(is_earlier & ~is_whole, is_whole | has_final, is_whole | is_final)


def select_training_trips(fold: Fold, examples: pa.Table) -> pa.Table:
    roles = fold.assign_roles(examples)
    return mask_locations(examples, roles.is_held_out).filter(roles.is_training)


def draw_trip_numbers(examples: pa.Table, seed: int) -> FloatArray:
    """For each row, a uniform number in (0, 1] that depends only on `seed` and its trip, not on the partitioning."""
    keys = (examples["file_order"].to_numpy() - examples["prefix_length"].to_numpy()).astype(np.int64)
    return ((_hash_integers(_hash_integers(keys) + np.uint64(seed)) >> np.uint64(11)) + 1) / 2.0**53


def plan_folds(summary: ExampleSummary, settings: RankerSettings, seed: int) -> list[Fold]:
    """Folds with about `settings.cases` cases in all, if the data has that many. Large data needs only one."""
    holdout = settings.holdout or (None if summary.time_column == "checkin_day" else "latest")
    uses_latest, uses_random = holdout != "random", holdout != "latest"
    needed, final = settings.cases / summary.target_count, 0.0
    fold_capacity = _MAX_HELD_OUT_FRACTION * (uses_latest + uses_random)
    fold_count = min(_MAX_FOLD_COUNT, math.ceil(0.75 * needed / fold_capacity))
    latest, whole = (
        min(_MAX_HELD_OUT_FRACTION, needed / (uses_latest + uses_random)) * is_used
        for is_used in (uses_latest, uses_random)
    )
    if uses_random and needed < _MAX_HELD_OUT_FRACTION:
        latest, whole = needed * _CASE_FRACTIONS[0] * uses_latest, needed * _CASE_FRACTIONS[1]
        final = min(0.25, settings.cases * _CASE_FRACTIONS[2] / max(summary.final_count, 1))
    quantiles = summary.quantiles[summary.time_column].values
    times = np.interp(1 - latest * np.arange(fold_count + 1), QUANTILE_LEVELS, quantiles).tolist()
    return [
        Fold(
            summary.time_column,
            seed,
            (times[index + 1], times[index]),
            (index * whole, (index + 1) * whole),
            (1 - final, 1),
        )
        for index in range(fold_count)
    ]


def _is_within(values: FloatArray, interval: tuple[float, float]) -> BoolArray:
    return (values > interval[0]) & (values <= interval[1])


def _hash_integers(values: IntArray) -> IntArray:
    """SplitMix64."""
    state = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)
