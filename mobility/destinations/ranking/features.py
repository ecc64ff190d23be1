"""The kernel that selects each prefix's candidates and computes their count features.

Features come from the count tables, the prefix, the user's history, and neighbours: training trips that visited the
same items at a similar time, as in session-based kNN. They are summed in a sparse accumulator with one slot per item.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from mobility.destinations.history import UserHistory
from mobility.destinations.ranking.counts import (
    CONTEXTS,
    ITEM_TABLES,
    UNUSED_TABLES,
    USER_CONTEXT,
    CountTables,
    TrainingStays,
)
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.kernels.prefetch import prefetch
from mobility.kernels.top_k import find_top_indices

# The first column of each feature group, which stored rankers depend on. Each item table has three columns from 0: the
# last stay's frequency, the decayed sum over earlier stays, and the sum of square roots over all.
CONTEXT_COLUMN = 3 * len(ITEM_TABLES)
NEIGHBOUR_COLUMN = CONTEXT_COLUMN + len(CONTEXTS)
PRIOR_COLUMN = NEIGHBOUR_COLUMN + 6
REVISIT_COLUMN = PRIOR_COLUMN + 1
TIME_GAP_COLUMN = REVISIT_COLUMN + 5
FEATURE_COUNT = TIME_GAP_COLUMN + 3
_COLUMN_TABLES = [*np.repeat(ITEM_TABLES, 3), *CONTEXTS, *[""] * (FEATURE_COUNT - NEIGHBOUR_COLUMN)]
# The columns that a ranker reads from format 4, by the value of `ranker.diffusion`.
USED_COLUMNS = {
    True: np.flatnonzero(~np.isin(_COLUMN_TABLES, UNUSED_TABLES)),
    False: np.flatnonzero(~np.isin(_COLUMN_TABLES, [*UNUSED_TABLES, "diffusion"])),
}

# How many of a prefix's most recent stays are used for item tables, for finding neighbours, and for revisit features.
_TABLE_WINDOW = 8
_NEIGHBOUR_WINDOW = 5
_REVISIT_WINDOW = 256
_NEIGHBOURS_PER_STAY = 120
# A neighbour contributes this many stays on each side of its matching stay.
_NEIGHBOUR_RADIUS = 7
_RECENCY_DECAY = 0.7

# For functions that do not allocate. Reference counting of their arrays would take longer than their work.
njit_inline = njit(cache=True, fastmath=True, forceinline=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)


class CandidateQueries(NamedTuple):
    """`items`, `prefix_lengths` and `times` are those of `EncodedStays`. The other fields have one row per prefix.

    `scorer_items` are the networks' best items in order. `required_items`, padded with -1, are always candidates.
    """

    items: IntArray
    prefix_lengths: IntArray
    times: FloatArray
    rows: IntArray
    context_rows: IntArray
    scorer_items: IntArray
    required_items: IntArray
    history: UserHistory


class _FeatureAccumulator(NamedTuple):
    """`slots` maps an item to its row of `features`, or -1, and `items` is the inverse. `size[0]` rows are in use."""

    slots: IntArray
    items: IntArray
    features: FloatArray
    size: IntArray


class _NeighbourTrips(NamedTuple):
    """For each neighbour: the row and time of its first matching stay, and a bit for each matching prefix stay.

    `trip_slots` maps a training trip to its neighbour index plus 1, or to 0.
    """

    rows: IntArray
    times: FloatArray
    similarities: FloatArray
    match_bits: IntArray
    trip_slots: IntArray


def compute_candidate_features(
    tables: CountTables, training: TrainingStays, queries: CandidateQueries, list_length: int
) -> tuple[IntArray, FloatArray]:
    """Candidates [prefixes, list_length], padded with -1, and their FEATURE_COUNT non-negative features.

    The candidates are the prefix's most recent items, the best of `scorer_items`, `required_items`, and those with the
    highest prior.
    """
    item_count = max(len(training.item_offsets) - 1, queries.items.max(initial=0) + 1)
    max_neighbours = _NEIGHBOUR_WINDOW * _NEIGHBOURS_PER_STAY
    candidates = np.full((len(queries.rows), list_length), -1, np.int32)
    features = np.zeros((len(queries.rows), list_length, FEATURE_COUNT), np.float32)
    _fill_candidates(
        view_read_only(tables),
        view_read_only(training),
        queries._replace(history=view_read_only(queries.history)),
        _FeatureAccumulator(
            np.full(item_count, -1, np.int32),
            np.empty(item_count, np.int32),
            np.empty((item_count, TIME_GAP_COLUMN), np.float32),
            np.zeros(1, np.int64),
        ),
        _NeighbourTrips(
            np.empty(max_neighbours, np.int32),
            np.empty(max_neighbours, np.float32),
            np.empty(max_neighbours, np.float32),
            np.empty(max_neighbours, np.int32),
            np.zeros(len(training.trip_offsets), np.int16),
        ),
        candidates,
        features,
    )
    return candidates, features


def view_read_only[Arrays: tuple[Any, ...]](arrays: Arrays) -> Arrays:
    """Arrays from Ray are read-only. Without this, numba would compile a second specialisation for them.

    Unlike `make_read_only`, it never copies an unaligned array, which would cost a table's size in every batch.
    """
    views: list[Any] = [array.view() for array in arrays]
    for view in views:
        view.flags.writeable = False
    return type(arrays)(*views)


@njit(cache=True, nogil=True)
def _fill_candidates(
    tables: CountTables,
    training: TrainingStays,
    queries: CandidateQueries,
    accumulator: _FeatureAccumulator,
    neighbours: _NeighbourTrips,
    candidates: IntArray,
    features: FloatArray,
) -> None:
    history = queries.history
    for query, row in enumerate(queries.rows):
        prefix = queries.items[row - min(queries.prefix_lengths[row], _REVISIT_WINDOW) : row]
        query_time = queries.times[row - 1] if len(prefix) else np.float32(1)
        _add_revisit_features(prefix, accumulator)
        visited_count = accumulator.size[0]
        _add_table_features(tables, len(training.item_offsets) - 1, prefix, queries.context_rows[query], accumulator)
        _add_history_features(history.items[history.starts[query] : history.stops[query]], accumulator)
        neighbour_count = _find_neighbours(training, prefix, query_time, neighbours)
        _add_neighbour_features(training, neighbours, neighbour_count, query_time, accumulator)
        selected = _select_candidates(
            accumulator, visited_count, queries.scorer_items[query], queries.required_items[query], candidates.shape[1]
        )
        for slot in selected:
            prefetch(training.item_offsets, accumulator.items[slot])
        for rank, slot in enumerate(selected):
            candidates[query, rank] = accumulator.items[slot]
            for column in range(TIME_GAP_COLUMN):
                features[query, rank, column] = accumulator.features[slot, column]
            _write_time_gaps(training, accumulator.items[slot], query_time, features[query, rank])
        for slot in range(accumulator.size[0]):
            accumulator.slots[accumulator.items[slot]] = -1
        accumulator.size[0] = 0


@njit_inline
def _ensure_slot(accumulator: _FeatureAccumulator, item: int) -> int:
    """The item's slot, allocated and zeroed on first use."""
    slots, items, features, size = accumulator
    if slots[item] < 0:
        slots[item], items[size[0]] = size[0], item
        for column in range(TIME_GAP_COLUMN):
            features[size[0], column] = 0
        size[0] += 1
    return slots[item]


@njit_inline
def _add_revisit_features(prefix: IntArray, accumulator: _FeatureAccumulator) -> None:
    """For the prefix's items, newest first: count, decayed count, recency, and counts next to the last item."""
    features = accumulator.features
    for age in range(len(prefix)):
        position = len(prefix) - 1 - age
        if prefix[position] >= 0:
            slot = _ensure_slot(accumulator, prefix[position])
            features[slot, REVISIT_COLUMN] += 1
            features[slot, REVISIT_COLUMN + 1] += _RECENCY_DECAY**age
            features[slot, REVISIT_COLUMN + 2] = max(features[slot, REVISIT_COLUMN + 2], 1 / (1 + age))
            features[slot, REVISIT_COLUMN + 3] += position > 0 and prefix[position - 1] == prefix[-1]
            features[slot, REVISIT_COLUMN + 4] += age > 0 and prefix[position + 1] == prefix[-1]


@njit_inline
def _add_table_features(
    tables: CountTables, item_count: int, prefix: IntArray, context_rows: IntArray, accumulator: _FeatureAccumulator
) -> None:
    features = accumulator.features
    offsets, items, frequencies = tables
    for age in range(min(len(prefix), _TABLE_WINDOW)):
        item, weight = prefix[-1 - age], np.float32(_RECENCY_DECAY**age)
        for table in range(len(ITEM_TABLES) if 0 <= item < item_count else 0):
            for entry in range(offsets[table * item_count + item], offsets[table * item_count + item + 1]):
                slot = _ensure_slot(accumulator, items[entry])
                features[slot, 3 * table + (age > 0)] += weight * frequencies[entry]
                features[slot, 3 * table + 2] += np.sqrt(weight * frequencies[entry])
    for context, row in enumerate(context_rows):
        if row >= 0:
            for entry in range(offsets[row], offsets[row + 1]):
                features[_ensure_slot(accumulator, items[entry]), CONTEXT_COLUMN + context] = frequencies[entry]


@njit_inline
def _add_history_features(history_items: IntArray, accumulator: _FeatureAccumulator) -> None:
    """Each item's frequency in the user's history, smoothed as in a context table."""
    features = accumulator.features
    for item in history_items:
        if item >= 0:
            features[_ensure_slot(accumulator, item), CONTEXT_COLUMN + USER_CONTEXT] += 1 / (len(history_items) + 1)


@njit_inline
def bisect_item_times(training: TrainingStays, item: int, time: float) -> int:
    """The index in `item_times` of the item's first stay after `time`."""
    low, high = training.item_offsets[item], training.item_offsets[item + 1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if training.item_times[middle] <= time else (low, middle)
    return low


@njit_inline
def _find_neighbours(training: TrainingStays, prefix: IntArray, query_time: float, neighbours: _NeighbourTrips) -> int:
    """Finds the trips that visited the prefix's most recent items nearest to `query_time`. Returns their count."""
    count = 0
    for age in range(min(len(prefix), _NEIGHBOUR_WINDOW)):
        item = prefix[-1 - age]
        is_repeated = False
        for newer_age in range(age):
            is_repeated |= prefix[-1 - newer_age] == item
        if is_repeated or not 0 <= item < len(training.item_offsets) - 1:
            continue
        low, high = training.item_offsets[item], training.item_offsets[item + 1]
        weight = _RECENCY_DECAY**age / np.log(8 + high - low)
        centre = bisect_item_times(training, item, query_time)
        start = max(low, min(centre - _NEIGHBOURS_PER_STAY // 2, high - _NEIGHBOURS_PER_STAY))
        stop = min(high, start + _NEIGHBOURS_PER_STAY)
        # The neighbours' rows are scattered over arrays that exceed the cache.
        for entry in range(start, stop):
            prefetch(training.trip_indices, training.item_rows[entry])
            prefetch(training.items, training.item_rows[entry])
        for entry in range(start, stop):
            trip = training.trip_indices[training.item_rows[entry]]
            prefetch(training.trip_offsets, trip)
            if neighbours.trip_slots[trip] == 0:
                neighbours.rows[count], neighbours.times[count] = training.item_rows[entry], training.item_times[entry]
                neighbours.similarities[count], neighbours.match_bits[count] = 0, 0
                count += 1
                neighbours.trip_slots[trip] = count
            neighbour = neighbours.trip_slots[trip] - 1
            if not neighbours.match_bits[neighbour] >> age:
                neighbours.match_bits[neighbour] |= 1 << age
                neighbours.similarities[neighbour] += weight
    return count


@njit_inline
def _add_neighbour_features(
    training: TrainingStays,
    neighbours: _NeighbourTrips,
    neighbour_count: int,
    query_time: float,
    accumulator: _FeatureAccumulator,
) -> None:
    """Each neighbour adds six weighted votes to the items around its matching stay. Resets `trip_slots`."""
    features, items = accumulator.features, training.items
    for neighbour in range(neighbour_count):
        match_row, match_bits = neighbours.rows[neighbour], neighbours.match_bits[neighbour]
        trip = training.trip_indices[match_row]
        neighbours.trip_slots[trip] = 0
        start = max(training.trip_offsets[trip], match_row - _NEIGHBOUR_RADIUS)
        stop = min(training.trip_offsets[trip + 1], match_row + _NEIGHBOUR_RADIUS + 1)
        similarity, time_gap = neighbours.similarities[neighbour], abs(neighbours.times[neighbour] - query_time)
        vote = similarity / np.sqrt(stop - start)
        slow_decay, fast_decay = np.exp(-time_gap / 0.15), np.exp(-time_gap / 0.015)
        has_several_matches = match_bits & (match_bits - 1) != 0
        for row in range(start, stop):
            if row != match_row and items[row] >= 0:
                slot, proximity_vote = _ensure_slot(accumulator, items[row]), vote / abs(row - match_row)
                follows_last_item = row == match_row + 1 and match_bits & 1 == 1
                features[slot, NEIGHBOUR_COLUMN] += vote * similarity
                features[slot, NEIGHBOUR_COLUMN + 1] += vote * slow_decay
                features[slot, NEIGHBOUR_COLUMN + 2] += proximity_vote * fast_decay
                features[slot, NEIGHBOUR_COLUMN + 3] += proximity_vote * has_several_matches
                features[slot, NEIGHBOUR_COLUMN + 4] += proximity_vote * similarity * (row > match_row)
                features[slot, NEIGHBOUR_COLUMN + 5] += vote * np.exp(-time_gap / 0.001) * follows_last_item


@njit(cache=True, fastmath=True)
def _select_candidates(
    accumulator: _FeatureAccumulator,
    visited_count: int,
    scorer_items: IntArray,
    required_items: IntArray,
    list_length: int,
) -> IntArray:
    """The slots of the candidates. An item's prior is the mean of its features, each divided by its column's total."""
    slots, _, features, size = accumulator
    for item in scorer_items:
        _ensure_slot(accumulator, item)
    column_scales = np.full(PRIOR_COLUMN, 1e-9, np.float32)
    for slot in range(size[0]):
        for column in range(PRIOR_COLUMN):
            column_scales[column] += features[slot, column]
    for column in range(PRIOR_COLUMN):
        # The smoothing limits the weight of a column with a small total.
        column_scales[column] = 1 / (PRIOR_COLUMN * (column_scales[column] + 0.1))
    priorities = np.empty(size[0], np.float32)
    for slot in range(size[0]):
        prior = np.float32(0)
        for column in range(PRIOR_COLUMN):
            prior += features[slot, column] * column_scales[column]
        features[slot, PRIOR_COLUMN] = prior
        priorities[slot] = prior + (slot < min(visited_count, list_length // 4))
    for rank, item in enumerate(scorer_items):
        priorities[slots[item]] += 1 if rank < list_length // 3 else 0.1 / (10 + rank)
    for item in required_items:
        if item >= 0 and slots[item] >= 0:
            priorities[slots[item]] += 1
    return find_top_indices(priorities, list_length)


@njit_inline
def _write_time_gaps(training: TrainingStays, item: int, query_time: float, features: FloatArray) -> None:
    """Popularity around `query_time`: the gap to the item's 1st, 4th and 16th stay, on whichever side is nearer."""
    for column in range(TIME_GAP_COLUMN, FEATURE_COUNT):
        features[column] = 1
    if item < len(training.item_offsets) - 1:
        next_entry = bisect_item_times(training, item, query_time)
        for column in range(TIME_GAP_COLUMN, FEATURE_COUNT):
            distance = 4 ** (column - TIME_GAP_COLUMN)
            if next_entry - distance >= training.item_offsets[item]:
                features[column] = query_time - training.item_times[next_entry - distance]
            if next_entry + distance <= training.item_offsets[item + 1]:
                features[column] = min(features[column], training.item_times[next_entry + distance - 1] - query_time)
