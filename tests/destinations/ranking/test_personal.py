import numpy as np
import pytest

from mobility.destinations.encoding import build_prefixes
from mobility.destinations.history import UserHistory
from mobility.destinations.ranking import personal
from mobility.destinations.ranking.companions import compute_companion_features, compute_stay_times
from mobility.destinations.ranking.counting import fit_counts
from mobility.execution.partitions import LocalPartitions
from tests.destinations.factories import build_examples, build_stays, build_vocabulary


@pytest.mark.parametrize("seed", range(3))
def test_personal_features_match_direct_sums(seed):
    rng = np.random.default_rng(seed)
    items, days = rng.integers(0, 6, 43).astype(np.int32), np.sort(rng.uniform(0, 20, 43))
    # The first 40 stays are the history, the next two the prefix, and the last is the target.
    history = UserHistory(items[:40], days[:40], np.array([0, 40]), np.array([40, 40]))
    queries = personal.PersonalQueries(
        items[40:], np.arange(3, dtype=np.int32), days[40:], np.array([2, 2]), days[[42, 42]]
    )
    context = personal.ItemContext(np.array([1, 1, 2, 2, 2, 0, 1], np.int32), np.zeros((7, 3), np.float32))
    candidates = np.tile(np.arange(7, dtype=np.int32), (2, 1))
    visits = personal.compute_personal_features(queries, history, context, 3)
    features = personal.gather_personal_features(visits, candidates, context.categories[candidates])

    hours = ((days[:42] - days[42] + 0.5) % 1 - 0.5) * 24
    hour_weights, counts = np.exp(-(hours**2) / 2), np.bincount(items[:42], minlength=7)
    expected = np.bincount(items[:42], hour_weights, 7) / (hour_weights.sum() + 0.3)
    np.testing.assert_allclose(features[0, :, personal.HOUR_COLUMN], expected, atol=1e-3)
    np.testing.assert_allclose(features[0, :, 0], counts / 42.3, rtol=1e-5)
    assert features[0, 6, personal.CATEGORY_COLUMN] == pytest.approx(counts[:2].sum() / 42.3)
    np.testing.assert_allclose(features[1, :, 0], np.bincount(items[40:42], minlength=7) / 2.3, rtol=1e-5)
    assert set(visits.top_items[1]) == {*items[40:42], -1}


def build_dated_examples(trips, start_days):
    days = [start_day + index for trip, start_day in zip(trips, start_days, strict=True) for index in range(len(trip))]
    return build_examples(build_stays(*trips).append_column("checkin", [np.datetime64("2020-01-01") + days]))


def test_companions_were_at_the_last_city_on_the_same_date():
    examples = build_dated_examples([[1, 2, 3], [4, 2, 5], [1, 2, 4], [5, 4, None], [1, 1]], [0, 0, 1, 3, 9])
    vocabulary = build_vocabulary(examples)
    training = fit_counts(LocalPartitions([examples]), vocabulary)[0].training_stays
    stays = vocabulary.encode_examples(build_dated_examples([[1, 2, None], [5, 4, None]], [0, 3]))[0]
    prefixes = build_prefixes(stays, np.array([2, 5]), with_details=True, with_final_flag=True)
    candidates = np.tile(np.arange(5, dtype=np.int32), (2, 1))
    features, is_training_trip = compute_companion_features(
        training, compute_stay_times(training), stays, prefixes, candidates
    )
    assert (100 * features[0]).round().tolist() == [[0, 0, 0], [0, 0, 0], [1, 1, 1], [0, 0, 0], [1, 1, 0]]
    assert not features[1].any() and is_training_trip.tolist() == [False, True]
