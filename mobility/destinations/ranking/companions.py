"""Features from companion trips: training trips that were at the prefix's last item at exactly the same time."""

import numpy as np
from numba import njit

from mobility.destinations.encoding import EncodedStays, Prefixes
from mobility.destinations.ranking.counts import TrainingStays
from mobility.destinations.ranking.features import bisect_item_times, view_read_only
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray

_MAX_COMPANION_COUNT = 128
FEATURE_COUNT = 3


def compute_stay_times(training: TrainingStays) -> FloatArray:
    """The time of each of `training.items`, or NaN for a missing item."""
    times = np.full(len(training.items), np.nan, np.float32)
    times[training.item_rows] = training.item_times
    return times


def compute_companion_features(
    training: TrainingStays, stay_times: FloatArray, stays: EncodedStays, prefixes: Prefixes, candidates: IntArray
) -> tuple[FloatArray, BoolArray]:
    """Features [prefixes, length, FEATURE_COUNT], and whether each prefix is itself a training trip's known part.

    For the companions that went on to a candidate, the features are their number, the number of those that arrived at
    the target's time, and the most earlier stays that one shares with the prefix. All are scaled by 0.01.
    """
    features, is_training_trip = (
        np.zeros((*candidates.shape, FEATURE_COUNT), np.float32),
        np.zeros(len(candidates), bool),
    )
    target_times = np.where(np.isnan(prefixes.get_target_days(stays)), np.float32(-1), stays.times[prefixes.rows])
    times, stay_times = np.where(np.isnan(stays.days[:, 0]), np.float32(-1), stays.times), stay_times.view()
    stay_times.flags.writeable = False
    arrays = stays.items, stays.prefix_lengths, times, prefixes.rows, target_times
    _fill_features(view_read_only(training), stay_times, *arrays, candidates, features, is_training_trip)
    return features, is_training_trip


@njit(cache=True, nogil=True)
def _fill_features(
    training: TrainingStays,
    stay_times: FloatArray,
    items: IntArray,
    prefix_lengths: IntArray,
    times: FloatArray,
    rows: IntArray,
    target_times: FloatArray,
    candidates: IntArray,
    features: FloatArray,
    is_training_trip: BoolArray,
) -> None:
    for query, row in enumerate(rows):
        if not prefix_lengths[row] or not 0 <= items[row - 1] < len(training.item_offsets) - 1:
            continue
        stop = bisect_item_times(training, items[row - 1], times[row - 1])
        for entry in range(stop - 1, max(training.item_offsets[items[row - 1]], stop - _MAX_COMPANION_COUNT) - 1, -1):
            # The last level also stands for every time after the training period.
            if training.item_times[entry] != times[row - 1] or times[row - 1] == 1:
                break
            match_row = training.item_rows[entry]
            trip = training.trip_indices[match_row]
            shared_count = 0
            for lag in range(1, min(prefix_lengths[row], match_row - training.trip_offsets[trip] + 1)):
                is_same_item = training.items[match_row - lag] == items[row - 1 - lag]
                shared_count += is_same_item and stay_times[match_row - lag] == times[row - 1 - lag]
            if match_row + 1 == training.trip_offsets[trip + 1] or training.items[match_row + 1] < 0:
                is_training_trip[query] |= 0 < shared_count == prefix_lengths[row] - 1
                continue
            for rank, item in enumerate(candidates[query]):
                if item == training.items[match_row + 1]:
                    features[query, rank, 0] += 0.01
                    features[query, rank, 1] += 0.01 * (stay_times[match_row + 1] == target_times[query])
                    features[query, rank, 2] = max(features[query, rank, 2], 0.01 * shared_count)
