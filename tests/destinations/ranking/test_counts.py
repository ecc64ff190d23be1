from collections import Counter

import numpy as np
import pytest
from scipy import sparse

from mobility.destinations.encoding import build_prefixes
from mobility.destinations.history import UserHistory
from mobility.destinations.ranking import counting, features
from mobility.destinations.ranking.counting import fit_counts
from mobility.destinations.ranking.counts import CONTEXTS, ITEM_TABLES
from mobility.execution.partitions import LocalPartitions
from mobility.kernels.top_k import backfill_rankings, find_top_columns, prune_rows
from tests.destinations.factories import build_examples, build_stays, encode_stays, generate_trips


@pytest.mark.parametrize(("columns", "top"), [(1, 4), (31, 4), (500, 1), (500, 40), (64, 64)])
def test_top_columns_match_a_full_sort(columns, top):
    scores = np.random.default_rng(columns).normal(size=(20, columns)).round(1).astype(np.float32)
    scores[scores < -1] = -np.inf
    best = find_top_columns(scores, top)
    np.testing.assert_equal(np.take_along_axis(scores, best, 1), -np.sort(-scores)[:, :top])
    assert all(len(set(row)) == len(row) for row in best)


def test_pruning_keeps_the_largest_of_each_row():
    matrix = sparse.csr_array(np.array([[1, 0, 3, 2], [0, 0, 0, 0], [0, 5, 0, 0]], np.float32))
    assert prune_rows(matrix, 2).toarray().tolist() == [[0, 0, 3, 2], [0, 0, 0, 0], [0, 5, 0, 0]]


def test_backfilling_repeats_nothing():
    assert backfill_rankings(np.array([[2, -1], [0, 1]]), np.array([[2, 0, 1], [1, 0, -1]])).tolist() == [
        [2, 0, 1],
        [0, 1, -1],
    ]


@pytest.mark.parametrize("seed", range(3))
def test_candidate_features_match_direct_counts(seed):
    trips = generate_trips(np.random.default_rng(seed))
    stays, vocabulary = encode_stays(build_stays(*trips))
    examples, boundary = build_examples(build_stays(*trips)), sum(map(len, trips[:20]))
    counts = fit_counts(LocalPartitions([examples[:boundary], examples[boundary:]]), vocabulary)[0]
    city_ids = vocabulary.city_index.ids.to_pylist()
    prefixes = build_prefixes(stays, stays.target_rows, with_details=False, with_final_flag=False)
    emde_items = np.tile(np.arange(vocabulary.item_count, dtype=np.int32), (len(prefixes.rows), 1))
    history = UserHistory(
        np.array([0, -1, 2, 0], np.int32), np.zeros(4), prefixes.history.starts, prefixes.history.stops + 4
    )
    context_rows = counts.find_contexts(stays, prefixes)[0]
    queries = features.CandidateQueries(
        stays.items,
        stays.prefix_lengths,
        stays.times,
        prefixes.rows,
        context_rows,
        emde_items,
        emde_items[:, :0].copy(),
        history,
    )
    candidates, values = features.compute_candidate_features(counts.tables, counts.training_stays, queries, 16)

    def compute_frequencies(context):
        size = len(context)
        successors = Counter(t[i] for t in trips for i in range(size, len(t)) if t[i - size : i] == context)
        return {city: successors[city] / (successors.total() + 1) for city in city_ids}

    city_prefixes = [trip[:length] for trip in trips for length in range(1, len(trip))]
    for prefix, items, item_features in zip(city_prefixes, candidates, values, strict=True):
        assert sorted(items) == [-1] * (16 - len(city_ids)) + list(range(len(city_ids)))
        after_one, after_two = compute_frequencies(prefix[-1:]), compute_frequencies(prefix[-2:])
        for item, row in zip(items[: len(city_ids)], item_features, strict=False):
            city, context_features = city_ids[item], dict(zip(CONTEXTS, row[features.CONTEXT_COLUMN :], strict=False))
            assert row[0] == pytest.approx(after_one[city])
            assert context_features["last_two"] == pytest.approx(after_two[city] * (len(prefix) > 1))
            assert context_features["user"] == pytest.approx({0: 2 / 5, 2: 1 / 5}.get(item, 0))
            assert row[features.REVISIT_COLUMN] == prefix.count(city)
            shares_a_trip = any(city in trip and set(trip) & set(prefix[-5:]) for trip in trips)
            if city not in prefix:
                assert (row[features.NEIGHBOUR_COLUMN] > 0) == shares_a_trip


@pytest.mark.parametrize("has_diffusion", [False, True])
def test_diffusion_is_the_mean_of_two_and_three_steps_over_covisits(has_diffusion, monkeypatch):
    monkeypatch.setattr(counting, "_DIFFUSION_BLOCK_ROWS", 3)
    stays = build_stays(*generate_trips(np.random.default_rng(0)))
    vocabulary, examples = encode_stays(stays)[1], LocalPartitions([build_examples(stays)])
    tables, size = fit_counts(examples, vocabulary, has_diffusion=has_diffusion)[0].tables, vocabulary.item_count
    matrix = sparse.csr_array((tables.frequencies, tables.items, tables.offsets), (len(tables.offsets) - 1, size))
    steps, diffusion = (matrix.toarray()[ITEM_TABLES.index(name) * size :][:size] for name in ("covisits", "diffusion"))
    assert steps.sum() > size / 2
    np.testing.assert_allclose(diffusion, has_diffusion * (steps @ steps + steps @ steps @ steps) / 2, atol=1e-6)
