"""Fits a `CountModel`. Tasks count each partition, and one more task sums and prunes those counts."""

from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from mobility.destinations.emde.cleora import ItemGraphs, build_covisit_graph, build_transition_graph
from mobility.destinations.encoding import COUNTRY, build_prefixes
from mobility.destinations.examples import get_trip_rows
from mobility.destinations.ranking.counts import (
    CONTEXTS,
    ITEM_TABLES,
    UNUSED_TABLES,
    CountModel,
    CountStatistics,
    CountTables,
    TrainingStays,
    compute_context_keys,
)
from mobility.destinations.vocabulary import Vocabulary
from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import FloatArray, IntArray, group_indices
from mobility.kernels.top_k import prune_rows

# The model stores the most recent trips, up to about this many stays.
MAX_STORED_STAYS = 2_000_000
_MAX_ROW_SIZE = 128
# The successors of a city that a random walk considers after its first step, and the rows that are walked from at once.
_MAX_DIFFUSION_STEPS, _DIFFUSION_BLOCK_ROWS = 32, 4096
_HOURS_PER_DAY = 24
# An item's distribution over the hours of the day is smoothed with this many stays of its category's.
_HOUR_PRIOR_STAYS = 5


class _Totals(NamedTuple):
    """Counts that are added across partitions."""

    transitions: sparse.csr_array
    covisits: sparse.csr_array
    item_trips: IntArray
    item_hours: sparse.csr_array
    country_transitions: sparse.csr_array
    category_transitions: sparse.csr_array


class _Records(NamedTuple):
    """Arrays that are concatenated across partitions: each context with its next item, and the stays to store."""

    context_keys: IntArray
    context_items: IntArray
    items: IntArray
    prefix_lengths: IntArray
    times: FloatArray


def fit_counts(
    examples: Partitions[pa.Table], vocabulary: Vocabulary, *, has_diffusion: bool = False
) -> tuple[CountModel, ItemGraphs]:
    counts = examples.exchange(_count_partition, vocabulary, 1)
    return counts.collect(_build_count_model, (vocabulary, has_diffusion))[0]


def _count_partition(vocabulary: Vocabulary, examples: pa.Table) -> list[tuple[_Totals, _Records]]:
    stays, item_count = vocabulary.encode_examples(examples)[0], vocabulary.item_count
    trips, rows, has_item = get_trip_rows(stays.prefix_lengths), stays.target_rows, stays.items >= 0
    distinct_trip_items = np.unique(trips.row_indices[has_item] * item_count + stays.items[has_item])
    is_timed = has_item & np.isfinite(stays.days[:, 0])
    hours = (stays.days[is_timed, 0] * _HOURS_PER_DAY).astype(np.int64) % _HOURS_PER_DAY
    countries, country_count = stays.categorical[:, COUNTRY], vocabulary.count_codes("countries")
    category_count = vocabulary.count_codes("categories")
    totals = _Totals(
        build_transition_graph(stays.items, stays.prefix_lengths, item_count),
        build_covisit_graph(stays.items, stays.prefix_lengths, item_count),
        np.bincount(distinct_trip_items % item_count, minlength=item_count),
        _count_pairs(stays.items[is_timed], hours, item_count, _HOURS_PER_DAY),
        _count_pairs(countries[rows - 1], countries[rows], country_count, country_count),
        _count_pairs(stays.categories[rows - 1], stays.categories[rows], category_count, category_count),
    )
    keys = compute_context_keys(stays, build_prefixes(stays, rows, with_details=True, with_final_flag=True))
    prefixes, contexts = np.nonzero((keys >= 0) & ~np.isin(CONTEXTS, UNUSED_TABLES))
    min_time = 1 - MAX_STORED_STAYS / vocabulary.item_visit_counts.sum()
    is_stored = stays.times[trips.first_values][trips.row_indices] >= min_time
    stored = stays.items[is_stored], stays.prefix_lengths[is_stored], stays.times[is_stored]
    return [(totals, _Records(keys[prefixes, contexts], stays.items[rows[prefixes]], *stored))]


def _count_pairs(rows: IntArray, columns: IntArray, row_count: int, column_count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), (row_count, column_count))


def _build_count_model(
    shared: tuple[Vocabulary, bool], partitions: list[tuple[_Totals, _Records]]
) -> tuple[CountModel, ItemGraphs]:
    vocabulary, has_diffusion = shared
    partial_totals, partial_records = zip(*partitions, strict=True)
    totals = _Totals._make(reduce(add, values) for values in zip(*partial_totals, strict=True))
    records = _Records._make(np.concatenate(values) for values in zip(*partial_records, strict=True))
    item_count = vocabulary.item_count
    forward = totals.transitions[: item_count + 1, item_count + 1 :]
    transitions, start_counts = forward[:-1, :-1], forward[-1:, :-1].toarray()[0]
    item_tables = {
        "successors": _normalize_rows(transitions, smoothing=1),
        "covisits": _normalize_rows(totals.covisits, smoothing=0),
    }
    if has_diffusion:
        item_tables["diffusion"] = _compute_diffusion(item_tables["covisits"])
    context_keys, key_indices, context_counts = np.unique(records.context_keys, return_inverse=True, return_counts=True)
    context_table = _count_pairs(key_indices, records.context_items, len(context_keys), item_count)
    empty_table = sparse.csr_array(transitions.shape, dtype=np.float32)
    tables = [
        *(item_tables.get(name, empty_table) for name in ITEM_TABLES),
        _normalize_rows(context_table, smoothing=1),
    ]
    matrix = sparse.vstack(tables, format="csr")
    model = CountModel(
        CountTables(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data),
        _index_training_stays(records, item_count),
        CountStatistics(
            context_keys,
            context_counts.astype(np.int32),
            _compute_item_features(vocabulary, start_counts, totals.item_trips, transitions),
            _compute_transition_log_probs(totals.country_transitions),
            _compute_transition_log_probs(totals.category_transitions),
            _compute_hour_log_ratios(totals.item_hours, vocabulary),
        ),
    )
    return model, ItemGraphs(totals.transitions, totals.covisits)


def _normalize_rows(counts: sparse.csr_array, smoothing: float) -> sparse.csr_array:
    """Each row's largest counts, divided by the row's total plus `smoothing`."""
    totals = counts.sum(axis=1) + smoothing
    pruned = prune_rows(counts, _MAX_ROW_SIZE)
    pruned.data /= np.repeat(totals, np.diff(pruned.indptr))
    return pruned


def _compute_diffusion(step_probs: sparse.csr_array) -> sparse.csr_array:
    """The probabilities of where a random walk is after two or three steps, on its most probable paths."""
    likely_steps, blocks = prune_rows(step_probs, _MAX_DIFFUSION_STEPS), []
    for start in range(0, step_probs.shape[0], _DIFFUSION_BLOCK_ROWS):
        after_two = prune_rows(step_probs[start : start + _DIFFUSION_BLOCK_ROWS] @ likely_steps, _MAX_ROW_SIZE)
        blocks.append(prune_rows((after_two + after_two @ likely_steps) / 2, _MAX_ROW_SIZE))
    return sparse.vstack(blocks, format="csr")


def _index_training_stays(stays: _Records, item_count: int) -> TrainingStays:
    rows_by_time = np.argsort(stays.times, kind="stable")
    rows_by_time = rows_by_time[stays.items[rows_by_time] >= 0]
    item_offsets, order = group_indices(stays.items[rows_by_time], item_count)
    item_rows = rows_by_time[order]
    # Trips are stored by start time. In a file sorted by user, the input order would link one user's trips.
    trips = get_trip_rows(stays.prefix_lengths)
    trips = trips.take(np.argsort(stays.times[trips.first_values], kind="stable"))
    stored_rows = np.argsort(trips.values).astype(np.int32)
    return TrainingStays(
        stays.items[trips.values],
        trips.row_indices.astype(np.int32),
        trips.offsets,
        item_offsets,
        stored_rows[item_rows],
        stays.times[item_rows],
    )


def _compute_item_features(
    vocabulary: Vocabulary, start_counts: FloatArray, trip_counts: IntArray, transitions: sparse.csr_array
) -> FloatArray:
    """[items + 1, 6]: log popularity and smoothed log rates per visit. The last row is for unseen items."""
    visit_counts = vocabulary.item_visit_counts
    event_counts = (
        start_counts,
        vocabulary.item_final_counts,
        visit_counts - trip_counts,  # revisits
        transitions.diagonal(),  # consecutive stays
        np.diff(transitions.indptr),  # distinct successors
    )
    rates = ((counts + 0.5) / (visit_counts + 2) for counts in event_counts)
    features = np.stack([visit_counts / visit_counts.mean(), *rates], axis=1)
    return np.vstack([np.log(features), np.log(features.min(axis=0))]).astype(np.float32)


def _compute_transition_log_probs(transitions: sparse.csr_array) -> FloatArray:
    """[previous label, next label], smoothed."""
    counts = transitions.toarray() + 1 / transitions.shape[0]
    return np.log(counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)


def _compute_hour_log_ratios(item_hours: sparse.csr_array, vocabulary: Vocabulary) -> FloatArray:
    if not vocabulary.traits.has_hours:
        return np.zeros((vocabulary.item_count + 1, 0), np.float32)

    def smooth_rows(counts: FloatArray, prior: FloatArray | float) -> FloatArray:
        return (counts + _HOUR_PRIOR_STAYS * prior) / (counts.sum(axis=-1, keepdims=True) + _HOUR_PRIOR_STAYS)

    counts = item_hours.toarray()
    counts = (2 * counts + np.roll(counts, 1, 1) + np.roll(counts, -1, 1)) / 4
    category_counts = np.zeros((vocabulary.count_codes("categories"), _HOURS_PER_DAY))
    np.add.at(category_counts, vocabulary.item_categories, counts)
    overall = smooth_rows(counts.sum(axis=0), 1 / _HOURS_PER_DAY)
    probs = smooth_rows(counts, smooth_rows(category_counts, overall)[vocabulary.item_categories])
    return np.log(np.vstack([probs, overall]) / overall).astype(np.float32)
