"""`DestinationModel.predict`, evaluation and storage, for every preset."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import mobility
from mobility.destinations.evaluation import compute_target_ranks, summarize_ranks
from mobility.destinations.examples import add_row_numbers, build_trip_examples
from mobility.destinations.settings import PRESETS
from mobility.destinations.training import fit_destination_model
from mobility.errors import InputError
from tests.destinations.factories import (
    QUICK_SETTINGS,
    build_booking_test_files,
    build_stays,
    conform_stays,
    train_model,
)


def get_cities(predictions):
    return [[value for name, value in row.items() if name.startswith("city")] for row in predictions.to_pylist()]


def get_scores(predictions):
    return np.column_stack([predictions[name] for name in predictions.column_names if name.startswith("score")])


def test_the_ranker_uses_the_final_flag_for_returns(default_model, test_stays):
    methods = summarize_ranks(compute_target_ranks(default_model, conform_stays(test_stays), "last"))[
        "returns_to_first_city"
    ]["methods"]
    assert methods["model_informed"]["mrr"] > methods["model"]["mrr"] > methods["successors"]["mrr"]


def test_round_trip(model, test_stays, tmp_path):
    model.save(tmp_path / "model")
    assert {path.suffix for path in (tmp_path / "model").iterdir()} == {".json", ".safetensors", ".parquet"}
    loaded = mobility.DestinationModel.load(tmp_path / "model")
    assert loaded.predict(test_stays.to_pandas(), scores=True) == model.predict(test_stays, scores=True)


@pytest.mark.parametrize("top", [1, 4, 60])
def test_cities_are_distinct_and_in_order_of_score(model, test_stays, top):
    predictions = model.predict(test_stays, top, scores=True)
    assert predictions["utrip_id"].to_pylist() == test_stays["utrip_id"].unique().to_pylist()
    assert all(len(set(row) - {None}) == top for row in get_cities(predictions))
    assert (np.diff(get_scores(predictions)) <= 0).all()
    assert (get_scores(predictions)[:, 0] > 0).all()


def test_scores_do_not_depend_on_other_trips(model, test_stays):
    together = model.predict(test_stays.take(np.random.default_rng(0).permutation(len(test_stays))), scores=True)
    for row in (0, 150, 299):
        alone = model.predict(test_stays.filter(pc.field("utrip_id") == together["utrip_id"][row]), scores=True)
        assert get_cities(alone) == get_cities(together.slice(row, 1))
        np.testing.assert_allclose(get_scores(alone), get_scores(together.slice(row, 1)), rtol=1e-3)


@pytest.mark.parametrize("method", ["model", "model_informed"])
def test_evaluation_sees_no_more_than_a_query(model, test_stays, method):
    frame = test_stays.slice(0, 100).to_pandas()
    prefix_lengths = frame.groupby("utrip_id").cumcount()
    frame["is_final"] = frame["utrip_id"] != frame["utrip_id"].shift(-1)
    rows, queries = np.flatnonzero(prefix_lengths > 0), []
    for row in rows:
        query = frame.iloc[row - prefix_lengths[row] : row + 1].assign(utrip_id=row).to_dict("records")
        queries += query[:-1] + ([query[-1] | {"city_id": None, "hotel_country": None}] * (method != "model"))
    predictions = get_cities(model.predict(pa.Table.from_pylist(queries), 20))
    expected = [
        row.index(city) + 1 if city in row else 0 for row, city in zip(predictions, frame["city_id"][rows], strict=True)
    ]
    assert compute_target_ranks(model, conform_stays(frame), "all")[method].to_pylist() == expected


def test_a_concealed_stay_is_the_one_to_predict(model, test_stays):
    frame, _ = build_booking_test_files(test_stays)
    blank = frame.assign(city_id=frame["city_id"].replace(0, np.nan), is_final=frame["city_id"] == 0)
    blank = blank.drop(columns=["row_num", "total_rows"])
    assert model.predict(frame) == model.predict(blank)
    assert model.predict(frame) != model.predict(frame[frame["city_id"] != 0])
    as_text = model.predict(blank.assign(city_id=blank["city_id"].astype(str)))
    assert get_cities(as_text) == [list(map(str, row)) for row in get_cities(model.predict(frame))]


def test_unseen_missing_and_long_trips_get_predictions(model):
    stays = build_stays([5], [10**12], [None], [5, None, 6], [5, 6] * 400)
    for name in ("hotel_country", "affiliate_id", "booker_country"):
        stays = stays.append_column(name, pa.repeat("never seen", len(stays)))
    predictions = model.predict(stays, scores=True)
    assert all(len(set(row) - {None}) == 4 for row in get_cities(predictions))
    assert np.isfinite(get_scores(predictions)).all()


def test_a_trip_may_return_to_a_city_that_training_never_saw(default_model):
    stays = build_stays(["Atlantis", "5", "Atlantis", "5", None]).append_column("is_final", [[False] * 4 + [True]])
    assert "Atlantis" in get_cities(default_model.predict(stays, 20))[0]


def test_empty_input_keeps_the_schema(model, test_stays):
    assert model.predict(test_stays.slice(0, 0)).schema == model.predict(test_stays).schema


@pytest.mark.parametrize("top", [0, -1, 2.5, 10**9])
def test_top_out_of_range(default_model, test_stays, top):
    with pytest.raises(InputError, match="`top`"):
        default_model.predict(test_stays, top)


@pytest.mark.parametrize("ids", [["007", "7", "=1+1"], [2**63 - 1, -(2**62), 0]])
def test_ids_come_back_exactly_even_from_a_tiny_model(ids):
    first, second, third = ids
    model = train_model(build_stays(*[[third, first, second]] * 12), PRESETS["default"].replace_values(QUICK_SETTINGS))
    predictions = model.predict({"utrip_id": ids[:2], "city_id": [first, third]})
    assert predictions["utrip_id"].to_pylist() == ids[:2]
    assert predictions["city_id_1"].to_pylist() == [second, first]
    assert set(get_cities(predictions)[0]) == {*ids, None}


def test_training_rejects_single_stay_trips():
    with pytest.raises(InputError, match="No trip has two stays"):
        train_model(build_stays([1], [2]), PRESETS["default"])


def test_a_trip_of_unknown_cities_gets_the_most_frequent_next_cities(model, training_stays):
    frame = training_stays.to_pandas()
    frequencies = frame[frame["utrip_id"].duplicated()]["city_id"].value_counts(normalize=True)[:4]
    predictions = model.predict(build_stays([10**12], [None], [5, 10**12, 6], [5, 6]), scores=True)
    assert predictions["status"].to_pylist() == ["unknown_city"] * 3 + ["ok"]
    assert get_cities(predictions)[:2] == [frequencies.index.tolist()] * 2 != get_cities(predictions)[2:]
    np.testing.assert_allclose(get_scores(predictions)[0], frequencies, rtol=1e-3)


def test_the_country_of_an_unknown_city_beats_popularity(default_model, test_stays):
    trips = test_stays.to_pandas().groupby("utrip_id", sort=False)
    queries, targets = trips.nth(0).assign(city_id=10**12), trips.nth(1)["city_id"]

    def count_hits(stays):
        return sum(city in row for city, row in zip(targets, get_cities(default_model.predict(stays)), strict=True))

    assert count_hits(queries) > count_hits(queries.drop(columns="hotel_country"))


def test_scores_are_calibrated_probabilities(default_model, test_stays):
    metrics = mobility.evaluate_destination_model(default_model, test_stays, targets="all")
    bins = metrics["calibration"]["model"]["bins"]
    assert sum(each["cases"] for each in bins) == metrics["cases"]
    assert metrics["calibration"]["model"]["error"] < 10
    # The remainder is the probability of a city outside the candidate list.
    totals = get_scores(default_model.predict(test_stays, 100, scores=True)).sum(axis=1)
    assert 0.8 < totals.mean() < 0.999

    top_4 = {name: values["hit_rate_at_4"] for name, values in metrics["methods"].items()}
    assert metrics["gains"]["sequence"]["hit_rate_at_4"] == top_4["scorers"] - top_4["emde"]
    assert metrics["gains"]["ranker_informed"]["hit_rate_at_4"] == top_4["model_informed"] - top_4["scorers_informed"]


def test_na_is_a_missing_city_unless_the_model_has_a_city_of_that_name(default_model, tmp_path):
    (tmp_path / "stays.csv").write_text("utrip_id,city_id\n1,5\n1,NA\n")
    expected = default_model.predict(build_stays([5]), scores=True).drop_columns("utrip_id")
    assert default_model.predict(tmp_path / "stays.csv", scores=True).drop_columns("utrip_id") == expected
    trips = [["5", "6"], ["NA", "ZA"]] * 4
    examples = build_trip_examples(add_row_numbers(build_stays(*trips)))
    model = fit_destination_model(examples, PRESETS["default"].replace_values(QUICK_SETTINGS))
    as_city = model.predict_conformed(add_row_numbers(build_stays(["5", "NA"])), 4, scores=True)["score_1"]
    as_missing = model.predict(build_stays(["5"]), scores=True)["score_1"]
    assert model.predict(tmp_path / "stays.csv", scores=True)["score_1"] == as_city != as_missing


def test_users_who_share_a_trip_id_are_refused(default_model):
    with pytest.raises(InputError, match="share a `utrip_id`"):
        default_model.predict(pa.table({"utrip_id": [1, 1], "user_id": [7, 8], "city_id": [3, 4]}))
