"""Recent congestion: how much slower than expected the trips were that ended before a departure's slot began."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.kernels.keyed_sums import KeyedSums
from mobility.routes.travel_time.edge_times import TimedPaths
from mobility.routes.travel_time.traffic import SLOT_S

# The time constants of the exponential averages over the whole network, in slots. Zones use the second.
_TIME_CONSTANTS = (3.0, 18.0, 144.0)
NETWORK_LEVEL_COUNT = len(_TIME_CONSTANTS)
# A departure this many slots after the last observation sees none.
_HORIZON_SLOTS = 36
# The network is shrunk toward no congestion, and a zone toward the network, by this many trips.
_PRIOR_NETWORK_TRIPS, _PRIOR_ZONE_TRIPS = 10.0, 5.0
_MAX_LOG_RATIO = 0.6
# A model stores the slots of its last four weeks.
_MAX_STORED_SLOTS = 28 * 86_400 // SLOT_S


class Congestion(NamedTuple):
    # The sorted slots that follow an observation.
    slots: IntArray
    # For each slot, mean log ratios of observed to expected duration: `NETWORK_LEVEL_COUNT` for the network, and then
    # each zone's difference from the network.
    levels: FloatArray

    @classmethod
    def from_delays(cls, delays: KeyedSums, zone_count: int) -> Congestion:
        """Takes the result of `sum_delays`."""
        end_slots, zones = np.divmod(delays.keys, zone_count)
        slots = np.unique(np.unique(end_slots)[:, None] + np.arange(1, _HORIZON_SLOTS + 1))
        return cls(slots, _filter_delays(slots, end_slots, zones, delays.values.copy(), zone_count))

    def overlay(self, other: Congestion) -> Congestion:
        """The slots of both. Where both have a slot, `other` decides."""
        slots, rows = np.unique(np.append(other.slots, self.slots), return_index=True)
        return Congestion(slots, np.vstack([other.levels, self.levels])[rows])

    def keep_latest(self) -> Congestion:
        return Congestion(self.slots[-_MAX_STORED_SLOTS:].copy(), self.levels[-_MAX_STORED_SLOTS:].copy())


def sum_delays(
    trips: TimedPaths, expected_s: FloatArray, edge_s: FloatArray, edge_zones: IntArray, zone_count: int
) -> KeyedSums:
    """The weighted sum of log ratios and the sum of weights, keyed by `the slot of the trip's end * zone_count + zone`.

    A trip's weight in a zone is the fraction of its expected time that it spends there.
    """
    edges, trip = trips.paths.edges.values, trips.paths.edges.row_indices
    weights = edge_s[edges] * trips.paths.compute_driven_fractions() / trips.paths.sum_driven(edge_s)[trip]
    log_ratios = np.log(trips.duration_s / expected_s).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    keys = (trips.end_s // SLOT_S).astype(np.int64)[trip] * zone_count + edge_zones[edges]
    return KeyedSums.from_rows(keys, np.column_stack([weights * log_ratios[trip], weights]))


@njit(cache=True)
def _filter_delays(
    slots: IntArray, end_slots: IntArray, zones: IntArray, sums: FloatArray, zone_count: int
) -> FloatArray:
    levels = np.zeros((len(slots), NETWORK_LEVEL_COUNT + zone_count), np.float32)
    # The decayed sums of log ratios and of weights, for each column of `levels`.
    ratios, weights, index = np.zeros(levels.shape[1]), np.zeros(levels.shape[1]), 0
    for row, slot in enumerate(slots):
        for column in range(levels.shape[1]):
            time_constant = _TIME_CONSTANTS[column if column < NETWORK_LEVEL_COUNT else 1]
            decay = np.exp((slots[max(row - 1, 0)] - slot) / time_constant)
            ratios[column], weights[column] = ratios[column] * decay, weights[column] * decay
        while index < len(end_slots) and end_slots[index] < slot:
            for rank in range(NETWORK_LEVEL_COUNT + 1):
                column = rank if rank < NETWORK_LEVEL_COUNT else rank + zones[index]
                ratios[column] += sums[index, 0]
                weights[column] += sums[index, 1]
            index += 1
        for column in range(NETWORK_LEVEL_COUNT):
            levels[row, column] = ratios[column] / (weights[column] + _PRIOR_NETWORK_TRIPS)
        for column in range(NETWORK_LEVEL_COUNT, levels.shape[1]):
            excess = ratios[column] - weights[column] * levels[row, 1]
            levels[row, column] = excess / (weights[column] + _PRIOR_ZONE_TRIPS)
    return levels
