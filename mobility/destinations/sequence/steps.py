"""The GRU's inputs. A step reads one stay and predicts the next, and all of its features are small integer codes."""

from typing import NamedTuple

import numpy as np

from mobility.destinations.encoding import (
    AFFILIATE,
    BOOKER_COUNTRY,
    COUNTRY,
    DEVICE,
    FINAL_FLAG,
    IS_FINAL,
    NOT_FINAL,
    EncodedStays,
    fill_nan,
)
from mobility.destinations.examples import get_trip_rows
from mobility.destinations.vocabulary import Vocabulary
from mobility.kernels.arrays import FloatArray, IntArray

_DURATION_CODE_COUNT = 64
_MAX_STAY_INDEX = 16
_PERIOD_COUNT = 24
# Columns of `describe_stays`. Those before FINAL_COLUMN need dates or booking details.
FINAL_COLUMN = 10
DIRECTION_COLUMN = 12


class StepInputs(NamedTuple):
    """Arrays [lanes, steps, ...] that describe the stay that each step reads. `labels` is its country and category."""

    items: IntArray
    labels: IntArray
    positions_km: FloatArray
    features: IntArray


def get_feature_sizes(vocabulary: Vocabulary) -> list[int]:
    """The number of codes in each column of `describe_stays`."""
    labels = map(vocabulary.count_codes, ("countries", "devices", "affiliates"))
    return [*labels, *[_DURATION_CODE_COUNT] * 3, 8, 25, 28, _PERIOD_COUNT + 1, 3, _MAX_STAY_INDEX + 1, 2]


def describe_stays(stays: EncodedStays, rows: IntArray) -> IntArray:
    """[*rows.shape, features]: codes of what each stay's booking reveals, apart from its location. 0 means unknown."""
    indices, categorical = stays.prefix_lengths[rows], stays.categorical[rows]
    checkin, checkout = stays.days[rows, 0], stays.days[rows, 1]
    previous = stays.days[rows - (indices > 0)]
    previous_end = np.where(np.isnan(previous[..., 1]), previous[..., 0], previous[..., 1])
    durations = np.stack(
        [
            checkout - checkin,
            np.where(indices > 0, checkin - previous_end, np.nan),
            checkin - stays.days[rows - indices, 0],
        ],
        axis=-1,
    )
    duration_codes = np.minimum(2 + 3 * np.log2(1 + 1440 * np.abs(durations)), _DURATION_CODE_COUNT - 1)
    # A reversed trip has negated days.
    day = np.abs(checkin)
    period = np.where(np.isnan(day), np.nan, np.minimum(stays.times[rows] * _PERIOD_COUNT, _PERIOD_COUNT - 1))
    calendar = np.stack([day % 7, day % 1 * 24, day % 365.25 / 14, period], axis=-1)
    features = np.zeros((*rows.shape, DIRECTION_COLUMN + 1), np.int16)
    features[..., :3] = categorical[..., [BOOKER_COUNTRY, DEVICE, AFFILIATE]]
    features[..., 3:6] = fill_nan(np.where(durations < 0, 1, duration_codes), 0)
    features[..., 6:FINAL_COLUMN] = fill_nan(calendar + 1, 0)
    features[..., FINAL_COLUMN] = categorical[..., FINAL_FLAG]
    features[..., FINAL_COLUMN + 1] = np.minimum(indices, _MAX_STAY_INDEX)
    return features


def build_step_inputs(stays: EncodedStays, rows: IntArray) -> StepInputs:
    features = describe_stays(stays, rows)
    # A stay that another follows is not final, whether or not the table states that.
    features[..., FINAL_COLUMN] = 0
    labels = np.stack([stays.categorical[rows, COUNTRY], stays.categories[rows]], axis=-1).astype(np.int16)
    return StepInputs(stays.items[rows], labels, stays.positions_km[rows], features)


def reverse_trips(stays: EncodedStays) -> EncodedStays:
    """Each trip backwards in time, in the same rows. Only the fields that steps read are valid."""
    trips = get_trip_rows(stays.prefix_lengths)
    source_rows = trips.last_values[trips.row_indices] - stays.prefix_lengths
    flipped = EncodedStays._make(values[source_rows] for values in stays)
    flipped.categorical[:, FINAL_FLAG] = np.where(flipped.prefix_lengths == 0, IS_FINAL, NOT_FINAL)
    checkin, checkout = flipped.days.T
    days = -np.column_stack([np.where(np.isnan(checkout), checkin, checkout), checkin + 0 * checkout])
    return flipped._replace(prefix_lengths=stays.prefix_lengths, days=days)
