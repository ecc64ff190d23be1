"""Combines the scorers, the counts and the personal history into candidate lists with the ranker's features.

Stored rankers depend on the order of the features.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mobility.destinations.emde.ensemble import EmdeEnsemble
from mobility.destinations.encoding import (
    BOOKER_COUNTRY,
    COUNTRY,
    FINAL_FLAG,
    IS_FINAL,
    NOT_FINAL,
    EncodedStays,
    Prefixes,
    fill_nan,
)
from mobility.destinations.positions import compute_distances_km
from mobility.destinations.ranking import personal
from mobility.destinations.ranking.companions import compute_companion_features, compute_stay_times
from mobility.destinations.ranking.counts import USER_CONTEXT, CountModel
from mobility.destinations.ranking.features import USED_COLUMNS, CandidateQueries, compute_candidate_features
from mobility.destinations.scores import DenseScores, ItemScores
from mobility.destinations.sequence.ensemble import SequenceEnsemble
from mobility.destinations.vocabulary import Vocabulary
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.kernels.top_k import find_top_columns

# Added to the count features before taking their logarithm.
_LOG_OFFSET = 1e-3
_RECENT_STAY_COUNT = 8
_MIN_LOG_PROB = -16


class CandidateLists(NamedTuple):
    """`items` [prefixes, length] is padded with -1. Features are [prefixes, length, ...] and [prefixes, ...]."""

    items: IntArray
    item_features: FloatArray
    prefix_features: FloatArray


class _FeatureBlocks(NamedTuple):
    """Arrays [prefixes, length] or [prefixes, length, columns], and arrays [prefixes] or [prefixes, columns]."""

    items: list[np.ndarray]
    prefixes: list[np.ndarray]


@dataclass(frozen=True)
class CandidateGenerator:
    """Everything that is fitted on the training trips before the ranker.

    `is_legacy` marks a model trained in formats 1 to 3, whose ranker has only the base features.
    """

    emde: EmdeEnsemble
    sequence: SequenceEnsemble | None
    counts: CountModel
    is_legacy: bool = False

    @property
    def vocabulary(self) -> Vocabulary:
        return self.emde.vocabulary

    def score_prefixes(self, stays: EncodedStays, prefixes: Prefixes) -> dict[str, ItemScores]:
        """The scores of `emde`, and of `sequence` if the model has it."""
        scores = {"emde": self.emde.score_prefixes(stays, prefixes)}
        if self.is_legacy:
            return {"emde": DenseScores(scores["emde"].score_all(), np.arange(self.vocabulary.item_count))}
        if self.sequence is not None:
            scores["sequence"] = self.sequence.score_prefixes(stays, prefixes)
        return scores

    def generate_candidates(
        self, stays: EncodedStays, prefixes: Prefixes, scores: Mapping[str, ItemScores], list_length: int
    ) -> CandidateLists:
        if self.is_legacy:
            return self._generate_legacy_candidates(stays, prefixes, scores["emde"], list_length)
        first_scores, *other_scores = (each.score_frequent() for each in scores.values())
        frequent_scores = sum(other_scores, first_scores)
        scorer_items = self.vocabulary.frequent_items[find_top_columns(frequent_scores, list_length // 2)]
        queries = personal.PersonalQueries(
            stays.items, stays.prefix_lengths, stays.days[:, 0].copy(), prefixes.rows, prefixes.get_target_days(stays)
        )
        visits = personal.compute_personal_features(queries, prefixes.history, self._item_context, list_length // 3)
        required_items = np.hstack([visits.top_items, scorer_items])
        items, counts, context_counts = self._select_items(stays, prefixes, scorer_items, required_items, list_length)
        blocks, columns = _FeatureBlocks([], []), USED_COLUMNS[self.emde.settings.ranker.diffusion]
        self._add_base_features(blocks, stays, prefixes, items, np.take(counts, columns, 2), context_counts)
        _add_score_features(blocks, items, scores)
        self._add_personal_features(blocks, items, visits)
        if self.vocabulary.is_dated:
            self._add_time_features(blocks, stays, prefixes, items)
        if self.vocabulary.traits.has_categories:
            last_categories = stays.categories[prefixes.rows - 1, None] * (
                stays.prefix_lengths[prefixes.rows, None] > 0
            )
            categories = self._look_up(self.vocabulary.item_categories, items, 0)
            blocks.items.append(self.counts.statistics.category_log_probs[last_categories, categories])
            blocks.items.append((categories == last_categories) & (categories > 0))
        if self.vocabulary.traits.has_positions:
            self._add_distance_features(blocks, stays, prefixes, items, visits.top_items[:, :1])
        return _concatenate_blocks(items, blocks)

    def _generate_legacy_candidates(
        self, stays: EncodedStays, prefixes: Prefixes, scores: ItemScores, list_length: int
    ) -> CandidateLists:
        emde_items = find_top_columns(scores.score_all(), list_length // 2)
        items, counts, context_counts = self._select_items(stays, prefixes, emde_items, emde_items[:, :0], list_length)
        top_scores, item_scores = scores.score_candidates(emde_items), scores.score_candidates(items)
        # An unseen item is a candidate only if it is in the prefix. It gets EMDE's fourth highest score.
        item_scores = np.where(np.isinf(item_scores), top_scores[:, :4].min(1, keepdims=True), item_scores)
        log_normalizer = _compute_log_normalizer(top_scores)
        blocks = _FeatureBlocks([], [])
        self._add_base_features(blocks, stays, prefixes, items, counts, context_counts)
        blocks.items[2:2] = [item_scores - log_normalizer, item_scores - top_scores[:, -1:]]
        blocks.prefixes.append(top_scores[:, :1] - log_normalizer)
        return _concatenate_blocks(items, blocks)

    def _select_items(
        self, stays: EncodedStays, prefixes: Prefixes, scorer_items: IntArray, required_items: IntArray, length: int
    ) -> tuple[IntArray, FloatArray, IntArray]:
        """The candidates, their count features, and the number of training examples of each prefix's contexts."""
        context_rows, context_counts = self.counts.find_contexts(stays, prefixes)
        context_counts[:, USER_CONTEXT] += prefixes.history.lengths
        queries = CandidateQueries(
            *(stays.items, stays.prefix_lengths, stays.times, prefixes.rows),
            *(context_rows, scorer_items, required_items, prefixes.history),
        )
        items, features = compute_candidate_features(self.counts.tables, self.counts.training_stays, queries, length)
        return items, features, context_counts

    def _add_base_features(
        self,
        blocks: _FeatureBlocks,
        stays: EncodedStays,
        prefixes: Prefixes,
        items: IntArray,
        count_features: FloatArray,
        context_counts: IntArray,
    ) -> None:
        rows, statistics = prefixes.rows, self.counts.statistics
        # `item_features` has one extra row, for unseen and missing items.
        unseen = self.vocabulary.item_count
        item_rows = np.where((items < 0) | (items >= unseen), unseen, items)
        recent_items = stays.get_earlier_items(rows[:, None], np.arange(1, _RECENT_STAY_COUNT + 1))
        first_items = stays.get_first_items(rows)[:, None]
        countries, recent_countries, first_countries = (
            self._look_up(self.vocabulary.item_countries, each, 0) for each in (items, recent_items, first_items)
        )
        last_countries, booker_countries = prefixes.categorical[:, [COUNTRY]], prefixes.categorical[:, [BOOKER_COUNTRY]]
        blocks.items.extend(
            [
                _take_log(count_features),
                np.take(statistics.item_features, item_rows, 0),
                item_rows == unseen,
                items == first_items,
                *(items == recent_items[:, [age]] for age in range(3)),
                statistics.country_log_probs[last_countries, countries],
                *((countries == other) & (other > 0) for other in (last_countries, booker_countries, first_countries)),
                (countries[:, None] == recent_countries[:, :, None]).sum(1, np.int8) * (countries > 0),
            ]
        )
        last_item_rows = np.minimum(recent_items[:, 0], unseen)
        blocks.prefixes.extend(
            [
                np.arcsinh(fill_nan(prefixes.numeric, 0)),
                np.isnan(prefixes.numeric),
                prefixes.categorical[:, [FINAL_FLAG]] == [NOT_FINAL, IS_FINAL],
                np.log1p(context_counts),
                statistics.item_features[last_item_rows],
                last_item_rows == unseen,
                recent_items[:, 1:3] == recent_items[:, :1],
                (recent_countries == last_countries).sum(1),
                (last_countries == booker_countries) & (last_countries > 0),
                stays.times[rows - 1] * (stays.prefix_lengths[rows] > 0),
            ]
        )

    def _add_personal_features(
        self, blocks: _FeatureBlocks, items: IntArray, visits: personal.PersonalFeatures
    ) -> None:
        vocabulary = self.vocabulary
        is_used = np.ones(personal.FEATURE_COUNT, bool)
        is_used[personal.HOUR_COLUMN : personal.CONTEXT_COLUMN] = vocabulary.traits.has_hours
        is_used[personal.CONTEXT_COLUMN : personal.CATEGORY_COLUMN] = (
            vocabulary.traits.has_categories,
            vocabulary.traits.has_positions,
        )
        is_used[personal.CATEGORY_COLUMN : personal.VISIT_COLUMN] = vocabulary.traits.has_categories
        is_used[personal.VISIT_COLUMN + 1 :] = vocabulary.is_dated
        features = personal.gather_personal_features(visits, items, self._look_up(vocabulary.item_categories, items, 0))
        blocks.items.append(_take_log(np.compress(is_used, features, 2)))
        blocks.prefixes.append(np.log1p(visits.totals[:, is_used[: personal.WEIGHT_COUNT]]))

    def _add_time_features(
        self, blocks: _FeatureBlocks, stays: EncodedStays, prefixes: Prefixes, items: IntArray
    ) -> None:
        companions, is_training_trip = compute_companion_features(
            self.counts.training_stays, self._stay_times, stays, prefixes, items
        )
        blocks.items.append(_take_log(companions))
        target_days, history = prefixes.get_target_days(stays), prefixes.history
        last_days = np.where(stays.prefix_lengths[prefixes.rows] > 0, stays.days[prefixes.rows - 1, 0], np.nan)
        history_ends = np.full(len(items), np.nan)
        history_ends[history.lengths > 0] = history.days[history.stops[history.lengths > 0] - 1]
        gaps_days = np.column_stack([target_days - last_days, last_days - history_ends])
        blocks.prefixes.append(np.log(0.01 + np.abs(np.where(np.isfinite(gaps_days), gaps_days, 1))))
        blocks.prefixes.extend([is_training_trip, last_days > self.vocabulary.time_quantiles[-1]])
        if self.vocabulary.traits.has_hours:
            days = np.where(np.isnan(target_days), last_days, target_days)
            hour_log_ratios = self.counts.statistics.hour_log_ratios
            hours = (fill_nan(days, 0) % 1 * hour_log_ratios.shape[1]).astype(np.int64) % hour_log_ratios.shape[1]
            item_rows = np.minimum(items, self.vocabulary.item_count)
            blocks.items.append(hour_log_ratios[item_rows, hours[:, None]] * np.isfinite(days)[:, None])
            angles = 2 * np.pi * days[:, None] / [1, 7]
            blocks.prefixes.append(fill_nan(np.hstack([np.sin(angles), np.cos(angles)]), 0))

    def _add_distance_features(
        self, blocks: _FeatureBlocks, stays: EncodedStays, prefixes: Prefixes, items: IntArray, usual_items: IntArray
    ) -> None:
        """Log distances from the last stay, the first and the user's most usual item, and the implied log speed."""
        rows, vocabulary = prefixes.rows, self.vocabulary
        lengths = stays.prefix_lengths[rows]
        candidates_km, usual_km = (
            self._look_up(vocabulary.item_positions_km, each, np.nan) for each in (items, usual_items)
        )
        origins_km = [stays.positions_km[rows - lag, None] for lag in (np.minimum(lengths, 1), lengths)]
        distances = np.stack([compute_distances_km(candidates_km, each) for each in (*origins_km, usual_km)], 2)
        distances[lengths == 0] = np.nan
        log_distances = np.log(0.02 + distances / vocabulary.move_scale_km)
        log_hours = np.log(0.05 + 24 * np.abs(prefixes.get_target_days(stays) - stays.days[rows - 1, 0]))
        blocks.items.extend([fill_nan(log_distances, 0), fill_nan(log_distances[:, :, 0] - log_hours[:, None], 0)])
        blocks.prefixes.append(np.isnan(distances[:, :, 0]).all(1))

    def _look_up(self, values: np.ndarray, items: IntArray, default: float) -> np.ndarray:
        """`values[items]`, with `default` for missing and unseen items."""
        result = np.take(values, items, 0, mode="clip")
        result[(items < 0) | (items >= self.vocabulary.item_count)] = default
        return result

    def __getstate__(self) -> dict[str, object]:
        """Includes the derived arrays, so that the workers of a node share them."""
        return {**vars(self), "_stay_times": self._stay_times, "_item_context": self._item_context}

    @cached_property
    def _stay_times(self) -> FloatArray:
        return compute_stay_times(self.counts.training_stays)

    @cached_property
    def _item_context(self) -> personal.ItemContext:
        vocabulary = self.vocabulary
        return personal.ItemContext(vocabulary.item_categories, vocabulary.item_positions_km / vocabulary.move_scale_km)


def _add_score_features(blocks: _FeatureBlocks, items: IntArray, scores: Mapping[str, ItemScores]) -> None:
    """Each scorer's log probabilities within the list, and then their mean, with the confidence of each."""
    log_probs = []
    for each in scores.values():
        values = np.maximum(each.score_candidates(items), -1e4)
        log_probs.append(np.maximum(values - _compute_log_normalizer(values), _MIN_LOG_PROB))
    mean = np.mean(log_probs, 0)
    for values in (*log_probs, mean - _compute_log_normalizer(mean)):
        blocks.items.append(values)
        blocks.prefixes.extend([values.max(1), (np.exp(values) * values).sum(1)])
    blocks.prefixes.append(_compute_log_normalizer(mean))


def _compute_log_normalizer(scores: FloatArray) -> FloatArray:
    maxima = scores.max(1, keepdims=True)
    return maxima + np.log(np.exp(scores - maxima).sum(1, keepdims=True))


def _take_log(features: FloatArray) -> FloatArray:
    """In place."""
    features += _LOG_OFFSET
    return np.log(features, out=features)


def _concatenate_blocks(items: IntArray, blocks: _FeatureBlocks) -> CandidateLists:
    item_blocks = [block.reshape(*items.shape, -1) for block in blocks.items]
    prefix_features = np.column_stack(blocks.prefixes).astype(np.float32)
    return CandidateLists(items, np.concatenate(item_blocks, 2, dtype=np.float32), prefix_features)
