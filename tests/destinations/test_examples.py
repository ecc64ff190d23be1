import numpy as np
import pyarrow as pa
import pytest

from mobility.destinations.encoding import COUNTRY, FINAL_FLAG, IS_FINAL, MONTH, NUMERIC_FEATURES, build_prefixes
from mobility.destinations.examples import build_query_examples, build_trip_examples
from mobility.destinations.loading import StayPartitions, build_training_examples
from mobility.errors import InputError
from mobility.execution.partitions import LocalPartitions
from tests.destinations.factories import build_stays, conform_stays, encode_stays

DATED = pa.table(
    {
        "utrip_id": ["a", "b", "a", "a", "a"],
        "city_id": [7, 9, 5, 5, 8],
        "checkin": ["2016-02-01", "2016-05-01", "2016-01-29", "2016-02-05", "2016-03-06"],
        "checkout": ["2016-02-03", "2016-05-02", "2016-02-01", "2016-02-06", "2016-03-10"],
        "hotel_country": ["Gondal", "Elbonia", "Gondal", "Gondal", "Sokovia"],
    }
)


def test_features_of_each_prefix():
    examples = build_trip_examples(conform_stays(DATED)).slice(0, 4).to_pydict()
    assert examples["city_id"] == [5, 7, 5, 8]
    assert examples["cities_so_far"] == [0, 1, 2, 2]
    assert examples["nights"] == [3, 2, 1, 4]
    assert examples["days_since_start"] == [0, 3, 7, 37]
    assert examples["days_since_previous"][1:] == [0, 2, 29]
    assert examples["days_so_far"][1:] == [3, 5, 8]
    assert examples["days_to_end"] == [41, 38, 34, 4]
    assert examples["is_final"] == [0, 0, 0, 1]


@pytest.mark.parametrize("seed", range(5))
def test_order_is_stable_by_checkin(seed):
    rng = np.random.default_rng(seed)
    trips, days = rng.integers(0, 8, 80).tolist(), (rng.integers(0, 4, 80) * 86_400).tolist()
    examples = build_trip_examples(conform_stays({"utrip_id": trips, "city_id": range(80), "checkin": days}))
    assert examples["city_id"].to_pylist() == sorted(range(80), key=lambda row: (trips.index(trips[row]), days[row]))


def test_a_trip_that_lacks_a_date_goes_by_row_but_an_undated_target_goes_last():
    stays = {"utrip_id": [1, 1, 1, 2, 2, 2], "city_id": [1, 2, 3, None, 5, 6], "checkin": [9, None, 1, None, 9, 1]}
    assert build_trip_examples(conform_stays(stays))["city_id"].to_pylist() == [1, 2, 3, 6, 5, None]


def test_queries_get_exactly_one_stay_to_predict():
    examples = build_query_examples(conform_stays(build_stays([1, 2], [3, None], [None])))
    assert examples["city_id"].to_pylist() == [1, 2, None, 3, None, None]
    assert examples["utrip_id"].to_pylist() == [0, 0, 0, 1, 1, 2]
    assert np.isnan(examples["is_final"].to_numpy()).all()


def test_row_numbers_say_which_stay_is_final_unless_a_flag_does():
    stays = {"utrip_id": [1, 2, 3], "city_id": [None] * 3, "row_num": [4, 2, 4], "total_rows": [4, 4, 4]}
    assert build_query_examples(conform_stays(stays | {"is_final": [None, None, False]}))["is_final"].to_pylist() == [
        1,
        0,
        0,
    ]


def load_training_examples(*tables):
    """The tables after the first are unlabelled."""
    sources = [StayPartitions(LocalPartitions([conform_stays(each)]), not index) for index, each in enumerate(tables)]
    return pa.concat_tables(build_training_examples(sources, None).values)


def test_unlabelled_trips_have_no_known_end_and_stay_apart():
    examples = load_training_examples(build_stays([1, 2]), build_stays(["x", "2"]))
    assert examples["file_order"].to_pylist() == [0, 1, 2, 3]
    assert examples["city_id"].to_pylist() == ["1", "2", "x", "2"]
    assert examples["prefix_length"].to_pylist() == [0, 1, 0, 1]
    np.testing.assert_equal(examples["is_final"].to_numpy(), [0, 1, 0, np.nan])


@pytest.mark.parametrize(
    ("trips", "expected"), [([[1, 0], [2, 0]], [1, None, 2, None]), ([[1, 0], [0, 2]], [1, 0, 0, 2])]
)
def test_zero_is_a_city_only_if_a_trip_continues_after_it(trips, expected):
    assert load_training_examples(build_stays(*trips))["city_id"].to_pylist() == expected


def test_target_features_are_masked():
    stays, vocabulary = encode_stays(DATED)
    rows = np.array([2, 3])
    unmasked, masked = (build_prefixes(stays, rows, with_details=flag, with_final_flag=flag) for flag in (True, False))
    assert unmasked.categorical[1, [MONTH, FINAL_FLAG]].tolist() == [3, IS_FINAL]
    assert masked.categorical[1, [MONTH, FINAL_FLAG]].tolist() == [2, 0]
    assert vocabulary.labels["countries"].take(unmasked.categorical[:, COUNTRY] - 1).to_pylist() == ["Gondal"] * 2
    np.testing.assert_equal(unmasked.numeric[:, NUMERIC_FEATURES.index("days_to_end")], [np.nan, 4])
    assert np.isnan(masked.numeric[:, NUMERIC_FEATURES.index("nights") :]).all()


def test_a_stay_without_a_trip_is_rejected():
    with pytest.raises(InputError, match="row 2: `utrip_id` is empty"):
        conform_stays({"utrip_id": ["a", None], "city_id": [1, 2]})
