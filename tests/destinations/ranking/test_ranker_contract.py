"""The contract of every ranker: the default model, the paper preset, each scorer alone and the baselines."""

import numpy as np
import pytest

from mobility.destinations.encoding import build_prefixes
from mobility.destinations.examples import build_trip_examples
from mobility.destinations.ranking.baselines import BASELINE_RANKERS
from tests.destinations.factories import build_stays, conform_stays


class RankerUnderTest:
    def __init__(self, model, method):
        self.model, self.method, self.item_count = model, method, len(model.city_ids)

    def encode_stays(self, table):
        return self.model.generator.vocabulary.encode_examples(build_trip_examples(conform_stays(table)))[0]

    def rank_items(self, stays, rows, top):
        if self.method in BASELINE_RANKERS:
            return BASELINE_RANKERS[self.method](self.model.generator.counts, stays, rows, top)
        prefixes = build_prefixes(stays, rows, with_details=True, with_final_flag=True)
        return self.model.rank_items(stays, prefixes, top, [self.method])[self.method].items


@pytest.fixture(
    params=[
        ("default_model", "model"),
        ("paper_model", "model"),
        *(("default_model", name) for name in ("emde", "sequence", "scorers")),
        *(("default_model", name) for name in BASELINE_RANKERS),
    ],
    ids="-".join,
)
def ranker(request):
    fixture_name, method = request.param
    return RankerUnderTest(request.getfixturevalue(fixture_name), method)


@pytest.fixture
def stays(ranker, test_stays):
    return ranker.encode_stays(test_stays.slice(0, 400))


@pytest.mark.parametrize("top", [1, 4, 60])
def test_items_are_distinct_and_valid(ranker, stays, top):
    items = ranker.rank_items(stays, stays.target_rows, top)
    assert items.shape == (len(stays.target_rows), top)
    assert ((items >= 0) & (items < max(ranker.item_count, stays.items.max() + 1))).all()
    assert (np.diff(np.sort(items)) > 0).all()


def test_a_shorter_ranking_is_a_prefix_of_a_longer_one(ranker, stays):
    short, long = (ranker.rank_items(stays, stays.target_rows, top) for top in (4, 40))
    np.testing.assert_array_equal(short, long[:, :4])


def test_padding_follows_every_known_item(ranker):
    stays = ranker.encode_stays(build_stays([5, 6]))
    (items,) = ranker.rank_items(stays, stays.target_rows, ranker.item_count + 3)
    assert sorted(items[: ranker.item_count]) == list(range(ranker.item_count))
    assert items[ranker.item_count :].tolist() == [-1] * 3


def test_a_ranking_does_not_depend_on_the_batch(ranker, stays):
    rows = stays.target_rows
    np.testing.assert_array_equal(ranker.rank_items(stays, rows[::-7], 4), ranker.rank_items(stays, rows, 4)[::-7])


def test_a_ranking_does_not_depend_on_the_target_or_later_stays(ranker, stays):
    rows = np.flatnonzero(stays.prefix_lengths == 2)
    altered = stays._replace(items=np.where(stays.prefix_lengths >= 2, 0, stays.items))
    np.testing.assert_array_equal(ranker.rank_items(altered, rows, 4), ranker.rank_items(stays, rows, 4))


def test_empty_unseen_and_missing_prefixes_are_ranked(ranker):
    stays = ranker.encode_stays(build_stays([5], [10**12, 5], [None, 5]))
    items = ranker.rank_items(stays, np.array([0, 2, 4]), 4)
    assert [len(set(row) - {-1}) for row in items.tolist()] == [4] * 3


def test_no_prefixes_give_an_empty_ranking(ranker, stays):
    assert ranker.rank_items(stays, stays.target_rows[:0], 4).shape == (0, 4)


def test_hit_rate_exceeds_the_baseline(ranker, test_stays):
    """Popularity must beat a random ranking, and every other ranker must beat popularity."""

    def compute_hit_rate(ranker):
        return (ranker.rank_items(stays, rows, 4) == stays.items[rows, None]).any(axis=1).mean()

    stays = ranker.encode_stays(test_stays)
    rows = stays.target_rows
    if ranker.method == "popularity":
        baseline = 4 / ranker.item_count
    else:
        baseline = compute_hit_rate(RankerUnderTest(ranker.model, "popularity"))
    assert compute_hit_rate(ranker) > baseline + 0.15
