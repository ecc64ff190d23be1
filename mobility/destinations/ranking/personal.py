"""Features of a user's own visits: the stays of the personal history, followed by those of the prefix.

Most features weight each visit by its similarity to the target, and give an item's fraction of the total weight.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.destinations.history import MAX_HISTORY_LENGTH, UserHistory
from mobility.destinations.ranking.features import view_read_only
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.kernels.top_k import find_top_indices

# The columns of weighted fractions: WEIGHT_COUNT in all, of which those from HOUR_COLUMN need times of day, and those
# from CONTEXT_COLUMN categories or positions. Stored rankers depend on this order.
(
    _UNIFORM,
    _RECENT,
    _SLOW_RECENT,
    _LAST_MONTH,
    _AFTER_LAST,
    _BEFORE_LAST,
    _AFTER_LAST_AND_GAP,
    _GAP,
    _HOUR,
    _NARROW_HOUR,
    _WIDE_HOUR,
    _HOUR_OF_WEEK,
    _HOUR_OF_DAY_TYPE,
    _AFTER_LAST_AND_HOUR,
    _AFTER_CATEGORY,
    _AFTER_NEARBY,
    WEIGHT_COUNT,
) = range(17)
HOUR_COLUMN, CONTEXT_COLUMN = _HOUR, _AFTER_CATEGORY
# The fractions of the item's category, and then the item's visit count, recency, age and visits in the last hours.
CATEGORY_COLUMN = WEIGHT_COUNT
VISIT_COLUMN = CATEGORY_COLUMN + 2
FEATURE_COUNT = VISIT_COLUMN + 4
_MAX_PREFIX_LENGTH = 256
# Added to a column's total weight, so that a few dissimilar visits give small fractions.
_SMOOTHING = 0.3


class PersonalQueries(NamedTuple):
    """`items`, `prefix_lengths` and `days`, the check-ins, describe all stays. The other fields describe prefixes."""

    items: IntArray
    prefix_lengths: IntArray
    days: FloatArray
    rows: IntArray
    target_days: FloatArray


class ItemContext(NamedTuple):
    """Each item's category, and its position in units of a typical move."""

    categories: IntArray
    positions: FloatArray


class PersonalFeatures(NamedTuple):
    """The features of prefix `i` are `values[offsets[i] : offsets[i + 1]]`, one row for each of its visited `items`.

    `category_values` is [prefixes, categories, 2], `totals` [prefixes, WEIGHT_COUNT], and `top_items` padded with -1.
    """

    offsets: IntArray
    items: IntArray
    values: FloatArray
    category_values: FloatArray
    totals: FloatArray
    top_items: IntArray


def compute_personal_features(
    queries: PersonalQueries, history: UserHistory, context: ItemContext, top_count: int
) -> PersonalFeatures:
    """`top_items` lists the `top_count` items with the largest sum of fractions."""
    query_count = len(queries.rows)
    capacity = int((history.lengths + np.minimum(queries.prefix_lengths[queries.rows], _MAX_PREFIX_LENGTH)).sum())
    result = PersonalFeatures(
        np.zeros(query_count + 1, np.int64),
        np.zeros(capacity + 1, np.int32),
        np.zeros((capacity, FEATURE_COUNT), np.float32),
        np.zeros((query_count, context.categories.max() + 1, 2), np.float32),
        np.zeros((query_count, WEIGHT_COUNT), np.float32),
        np.full((query_count, top_count), -1, np.int32),
    )
    _fill_features(queries, view_read_only(history), view_read_only(context), result)
    return result


def gather_personal_features(features: PersonalFeatures, candidates: IntArray, categories: IntArray) -> FloatArray:
    """[prefixes, length, FEATURE_COUNT], non-negative. `categories` are those of `candidates`."""
    result = np.zeros((*candidates.shape, FEATURE_COUNT), np.float32)
    _gather_features(features, candidates, categories, result)
    return result


@njit(cache=True, nogil=True)
def _gather_features(
    features: PersonalFeatures, candidates: IntArray, categories: IntArray, result: FloatArray
) -> None:
    # The last slot is never set, and serves the padding -1.
    slots = np.full(max(candidates.max(), features.items.max()) + 2, -1, np.int32)
    for query in range(len(candidates)):
        for entry in range(features.offsets[query], features.offsets[query + 1]):
            slots[features.items[entry]] = entry
        for rank, item in enumerate(candidates[query]):
            if slots[item] >= features.offsets[query]:
                for column in range(FEATURE_COUNT):
                    result[query, rank, column] = features.values[slots[item], column]
            for column in range(2 * (categories[query, rank] > 0)):
                result[query, rank, CATEGORY_COLUMN + column] = features.category_values[
                    query, categories[query, rank], column
                ]


@njit(cache=True, nogil=True)
def _fill_features(
    queries: PersonalQueries, history: UserHistory, context: ItemContext, result: PersonalFeatures
) -> None:
    slots = np.full(max(len(context.categories), queries.items.max() + 1), -1, np.int32)
    items = np.empty(MAX_HISTORY_LENGTH + _MAX_PREFIX_LENGTH, np.int32)
    days, weights = np.empty(len(items)), np.empty(WEIGHT_COUNT, np.float32)
    for query, row in enumerate(queries.rows):
        count = 0
        for index in range(history.starts[query], history.stops[query]):
            items[count] = history.items[index]
            days[count] = history.days[index] if np.isfinite(history.days[index]) else np.nan
            count += 1
        for index in range(row - min(queries.prefix_lengths[row], _MAX_PREFIX_LENGTH), row):
            items[count], days[count] = queries.items[index], queries.days[index]
            count += 1
        start = stop = result.offsets[query]
        for visit in range(count):
            item = items[visit]
            if item < 0:
                continue
            if slots[item] < start:
                slots[item], result.items[stop] = stop, item
                stop += 1
            _compute_weights(items[:count], days[:count], visit, queries.target_days[query], context, weights)
            for column in range(WEIGHT_COUNT):
                result.values[slots[item], column] += weights[column]
                result.totals[query, column] += weights[column]
            if item < len(context.categories):
                result.category_values[query, context.categories[item], 0] += weights[_UNIFORM]
                result.category_values[query, context.categories[item], 1] += weights[_HOUR]
            now = days[count - 1] if np.isnan(queries.target_days[query]) else queries.target_days[query]
            _record_visit(now - days[visit], result.values[slots[item]])
        result.offsets[query + 1] = stop
        _normalize_and_rank(result, query)


@njit(cache=True)
def _normalize_and_rank(result: PersonalFeatures, query: int) -> None:
    start, stop = result.offsets[query], result.offsets[query + 1]
    sums = np.zeros(stop - start, np.float32)
    for entry in range(start, stop):
        for column in range(WEIGHT_COUNT):
            result.values[entry, column] /= result.totals[query, column] + _SMOOTHING
            sums[entry - start] += result.values[entry, column]
    for category in range(result.category_values.shape[1]):
        result.category_values[query, category, 0] /= result.totals[query, _UNIFORM] + _SMOOTHING
        result.category_values[query, category, 1] /= result.totals[query, _HOUR] + _SMOOTHING
    for rank, index in enumerate(find_top_indices(sums, result.top_items.shape[1])):
        result.top_items[query, rank] = result.items[start + index]


@njit(cache=True)
def _record_visit(age_days: float, values: FloatArray) -> None:
    """Visits arrive oldest first. The values are scaled to the offset that their logarithm is taken with."""
    if age_days >= 0:
        values[VISIT_COLUMN + 1] = 1 / (1 + 4 * age_days)
        values[VISIT_COLUMN + 2] = max(values[VISIT_COLUMN + 2], age_days * 1e-3)
        values[VISIT_COLUMN + 3] += 1e-2 * (age_days < 0.5)
    values[VISIT_COLUMN] += 1e-3


@njit(cache=True)
def _compute_weights(
    items: IntArray, days: FloatArray, visit: int, target_day: float, context: ItemContext, weights: FloatArray
) -> None:
    """The weights of `visit`, where the last of `items` is the prefix's last stay."""
    age, last_item, last_day = len(items) - 1 - visit, items[-1], days[-1]
    previous_item, previous_day = (items[visit - 1], days[visit - 1]) if visit else (np.int32(-1), np.nan)
    # Without the target's time, the previous stays' times of day are compared instead.
    day, query_day = (previous_day, last_day) if np.isnan(target_day) else (days[visit], target_day)
    hours = _compute_cyclic_difference(day - query_day, 1.0) * 24
    gap_ratio = np.log((abs(days[visit] - previous_day) + 0.01) / (abs(target_day - last_day) + 0.01))
    recency, is_after_last = np.exp(-0.01 * age), previous_item == last_item >= 0
    weights[_UNIFORM], weights[_RECENT], weights[_SLOW_RECENT] = 1, np.exp(-0.1 * age), recency
    weights[_LAST_MONTH] = _apply_gaussian(last_day - days[visit], 30.0)
    weights[_AFTER_LAST] = is_after_last * np.sqrt(recency)
    weights[_BEFORE_LAST] = age > 0 and items[visit + 1] == last_item >= 0
    weights[_GAP] = _apply_gaussian(gap_ratio, 0.7)
    weights[_AFTER_LAST_AND_GAP] = is_after_last * weights[_GAP]
    weights[_HOUR] = _apply_gaussian(hours, 1.0)
    weights[_NARROW_HOUR] = _apply_gaussian(hours, 0.35) * recency
    weights[_WIDE_HOUR] = _apply_gaussian(hours, 3.0) * recency
    weights[_HOUR_OF_WEEK] = _apply_gaussian(_compute_cyclic_difference(day - query_day, 7.0) * 24, 2.0)
    weights[_HOUR_OF_DAY_TYPE] = (_is_weekend(day) == _is_weekend(query_day)) * weights[_HOUR] * recency
    weights[_AFTER_LAST_AND_HOUR] = is_after_last * weights[_WIDE_HOUR]
    weights[_AFTER_CATEGORY] = weights[_AFTER_NEARBY] = 0
    if 0 <= previous_item < len(context.categories) and 0 <= last_item < len(context.categories):
        weights[_AFTER_CATEGORY] = context.categories[previous_item] == context.categories[last_item] > 0
        squared_distance = 0.0
        for axis in range(3):
            squared_distance += (context.positions[previous_item, axis] - context.positions[last_item, axis]) ** 2
        weights[_AFTER_NEARBY] = _apply_gaussian(np.sqrt(squared_distance), 0.4)


@njit(cache=True, forceinline=True)
def _apply_gaussian(value: float, scale: float) -> float:
    """0 for NaN, and beyond four times `scale`."""
    return np.exp(-0.5 * (value / scale) ** 2) if abs(value) < 4 * scale else 0.0


@njit(cache=True, forceinline=True)
def _compute_cyclic_difference(difference: float, period: float) -> float:
    return difference - period * np.floor(difference / period + 0.5)


@njit(cache=True, forceinline=True)
def _is_weekend(day: float) -> bool:
    """Day 0 is a Thursday."""
    return abs(_compute_cyclic_difference(day - 3, 7.0)) < 1
