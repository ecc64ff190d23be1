"""Turns a fold's held-out stays into the ranker's training cases, which resemble the queries that callers make."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from mobility.destinations.encoding import FINAL_FLAG, IS_FINAL, EncodedStays, Prefixes, build_prefixes, plan_batches
from mobility.destinations.examples import get_trip_rows
from mobility.destinations.folds import Fold, draw_trip_numbers
from mobility.destinations.history import HistoryIndex
from mobility.destinations.lanes import build_array_table
from mobility.destinations.ranking.candidates import CandidateGenerator, CandidateLists
from mobility.destinations.settings import RankerSettings
from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.kernels.top_k import find_top_columns
from mobility.training.threads import limit_torch_threads

BOOST_EXPONENTS = np.array([0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, -0.1, -0.25], np.float32)
_BOOSTED_ITEM_COUNT = 200
_MAX_BOOST_BATCH_COUNT = 4
_BATCH_SIZE = 128
# The fractions of held-out trips that have no dates and booking details, an unknown first city, and no history.
_FEATURE_MASK_FRACTION = 0.08
_UNKNOWN_CITY_FRACTION = 0.03
_NO_HISTORY_FRACTION = 0.25
# This fraction of histories end early, as a periodic export does, by up to a fraction of the training period.
_STALE_HISTORY_FRACTION = 0.4
_MAX_HISTORY_LAG_FRACTION = 0.4
_HISTORY_COLUMNS = ("user_id", "utrip_id", "city_id", "checkin_day", "file_order")


class HeldOutCases(NamedTuple):
    """`table` is the ranker's input, and has no column if there is no ranker or no case.

    `boost_hits` [2, exponents] counts, among `boost_case_count` targets, those in boosted EMDE's top 4 and top 20.
    """

    table: pa.Table
    case_count: int
    recalled_count: int
    boost_case_count: int
    boost_hits: IntArray


class _FoldContext(NamedTuple):
    fold: Fold
    generator: CandidateGenerator
    history: HistoryIndex
    settings: RankerSettings


def build_held_out_cases(
    examples: Partitions[pa.Table], fold: Fold, generator: CandidateGenerator, settings: RankerSettings
) -> Partitions[HeldOutCases]:
    """A held-out trip has what a caller would pass as its history: its user's earlier stays, held out or not."""
    user_ids = pa.chunked_array(examples.collect(_list_held_out_users, fold), pa.string()).unique()
    stays = pa.concat_tables(examples.collect(_select_user_stays, user_ids), promote_options="default")
    history = HistoryIndex.from_examples(stays.sort_by("file_order"), generator.vocabulary.city_index)
    return examples.map(_build_partition_cases, _FoldContext(fold, generator, history, settings))


def _get_user_ids(examples: pa.Table) -> pa.Array:
    if "user_id" not in examples.column_names:
        return pa.nulls(examples.num_rows, pa.string())
    return examples["user_id"].combine_chunks()


def _list_held_out_users(fold: Fold, examples: pa.Table) -> pa.Array:
    return _get_user_ids(examples).filter(fold.assign_roles(examples).is_in_held_out_trip).drop_null().unique()


def _select_user_stays(user_ids: pa.Array, examples: pa.Table) -> pa.Table:
    stays = examples.select([name for name in _HISTORY_COLUMNS if name in examples.column_names])
    stays = stays.filter(pc.is_in(_get_user_ids(examples), user_ids))
    return stays.set_column(stays.column_names.index("utrip_id"), "utrip_id", stays["utrip_id"].cast(pa.string()))


def _build_partition_cases(context: _FoldContext, examples: pa.Table) -> HeldOutCases:
    generator, settings = context.generator, context.settings
    roles = context.fold.assign_roles(examples)
    held_out = examples.filter(roles.is_in_held_out_trip)
    stays, prefixes, targets = _sample_prefixes(context, held_out, roles.is_held_out[roles.is_in_held_out_trip])
    tables, recalled_count, boost_case_count = [], 0, 0
    boost_hits = np.zeros((2, len(BOOST_EXPONENTS)), np.int64)
    batches = plan_batches(stays, prefixes, _BATCH_SIZE)
    with limit_torch_threads(1), torch.inference_mode():
        for index, indices in enumerate(batches):
            batch = prefixes.select_rows(indices)
            scores = generator.score_prefixes(stays, batch)
            # Scoring every item is expensive, and a sample suffices to fit one exponent.
            if not settings.enabled or index % (1 + len(batches) // _MAX_BOOST_BATCH_COUNT) == 0:
                log_boost = generator.vocabulary.item_log_boosts
                boost_hits += _count_boosted_hits(scores["emde"].score_all(), log_boost, targets[indices])
                boost_case_count += len(indices)
            if settings.enabled:
                candidates = generator.generate_candidates(stays, batch, scores, settings.shortlist)
                is_target = candidates.items == targets[indices, None]
                recalled_count += int(is_target.sum())
                tables.append(_tabulate_cases(candidates, is_target))
    table = pa.concat_tables(tables).combine_chunks() if tables else pa.table({})
    return HeldOutCases(table, len(targets), recalled_count, boost_case_count, boost_hits)


def _tabulate_cases(candidates: CandidateLists, is_target: BoolArray) -> pa.Table:
    target_indices = np.where(is_target.any(1), is_target.argmax(1), is_target.shape[1])
    arrays = candidates._replace(item_features=candidates.item_features.astype(np.float16))._asdict()
    return build_array_table(arrays | {"target_indices": target_indices})


def _sample_prefixes(
    context: _FoldContext, examples: pa.Table, is_held_out: BoolArray
) -> tuple[EncodedStays, Prefixes, IntArray]:
    """The stays with some of their columns masked, prefixes of the held-out targets, and those targets."""
    vocabulary, seed = context.generator.vocabulary, context.fold.seed
    stays = vocabulary.encode_examples(examples)[0]
    rows = stays.target_rows[is_held_out[stays.target_rows]]
    # Callers that know `is_final` mostly ask for final stays, so those of whole trips occur with and without it.
    is_final = stays.categorical[rows, FINAL_FLAG] == IS_FINAL
    repeated_rows = rows[is_final & is_held_out[rows - 1]]
    flag_probs = np.append(np.where(is_final, 0.9 * ~is_held_out[rows - 1], 0.15), np.ones(len(repeated_rows)))
    rows = np.append(rows, repeated_rows)
    targets, first_rows = stays.items[rows], get_trip_rows(stays.prefix_lengths).first_values
    mask_numbers, unknown_numbers, history_numbers, lag_numbers = (
        draw_trip_numbers(examples, seed + offset) for offset in range(1, 5)
    )
    stays = stays.mask_optional_columns(mask_numbers < _FEATURE_MASK_FRACTION)
    is_unknown = (unknown_numbers < _UNKNOWN_CITY_FRACTION) & (stays.prefix_lengths == 0)
    stays.items[is_unknown] = max(vocabulary.item_count, stays.items.max(initial=0) + 1)

    flag_numbers, detail_numbers = np.random.default_rng(seed).random((2, len(rows)))
    has_final_flag = flag_numbers < flag_probs
    has_details = detail_numbers < np.where(has_final_flag, 0.85, 0.5)
    prefixes = build_prefixes(stays, rows, with_details=has_details, with_final_flag=has_final_flag)

    max_lag_days = _MAX_HISTORY_LAG_FRACTION * np.ptp(vocabulary.time_quantiles) * vocabulary.is_dated
    lag_days = np.where(history_numbers > 1 - _STALE_HISTORY_FRACTION, lag_numbers * max_lag_days, 0)
    if "user_id" in examples.column_names:
        history = context.history.find_earlier_stays(examples, lag_days[first_rows])
        prefixes = prefixes._replace(
            history=history.clear_rows(history_numbers < _NO_HISTORY_FRACTION).select_rows(rows)
        )
    return stays, prefixes, targets


def _count_boosted_hits(scores: FloatArray, log_boost: FloatArray, targets: IntArray) -> IntArray:
    top_items = find_top_columns(scores, _BOOSTED_ITEM_COUNT)
    rows, target_indices = np.nonzero(top_items == targets[:, None])
    boosted = scores[rows[:, None], top_items[rows]] + BOOST_EXPONENTS[:, None, None] * log_boost[top_items[rows]]
    ranks = (boosted >= boosted[:, np.arange(len(rows)), target_indices, None]).sum(axis=2)
    return np.array([(ranks <= cutoff).sum(axis=1) for cutoff in (4, 20)])
