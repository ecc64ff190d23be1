"""Personal history comes from the caller, and a trained model holds nothing about users."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from mobility.cli.main import app
from mobility.destinations.evaluation import compute_target_ranks, summarize_ranks
from mobility.destinations.examples import build_query_examples, get_last_rows, replace_column
from mobility.destinations.history import MAX_HISTORY_LENGTH, HistoryIndex
from mobility.destinations.model import DestinationModel
from mobility.destinations.settings import PRESETS
from mobility.errors import EmptyResultError, InputError
from mobility.tables.ids import IdIndex
from tests.destinations.factories import QUICK_SETTINGS, conform_stays, train_model

RELEASED = Path(__file__).parents[1] / "released" / "format-2"
CITY_COUNT = 60
SCHEMA = pa.schema(
    {"user_id": pa.string(), "utrip_id": pa.int64(), "city_id": pa.int64(), "checkin": pa.timestamp("s")}
)
DAY_S = 86_400
# The manifest's entries that depend on the time of training.
UNSTABLE_KEYS = dict.fromkeys(["provenance", "manifest_sha256"])


def build_table(rows):
    """Each row is (user, trip, city, day)."""
    rows = [(*row[:3], None if row[3] is None else (18_000 + row[3]) * DAY_S) for row in rows]
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def simulate_regular_users(user_count, seed):
    """Each user has 8 trips from a random city to one of two personal cities."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(user_count):
        personal_cities, start_day = rng.integers(1, CITY_COUNT, 2), int(rng.integers(100))
        for trip in range(8):
            cities = rng.integers(1, CITY_COUNT), rng.choice(personal_cities)
            for index, city in enumerate(cities):
                rows.append((f"user-{seed}-{user}", 8 * user + trip, int(city), start_day + 30 * trip + index))
    return build_table(rows)


@pytest.fixture(scope="module")
def personal_model():
    return train_model(simulate_regular_users(200, seed=0), PRESETS["default"].replace_values(QUICK_SETTINGS))


@pytest.fixture(scope="module")
def new_users():
    return simulate_regular_users(30, seed=1)


def find_history(history_rows, query_rows):
    """The cities in each query trip's history."""
    index = HistoryIndex.from_stays(conform_stays(build_table(history_rows)), IdIndex(pa.array(range(5000))))
    examples = build_query_examples(conform_stays(build_table(query_rows)))
    history = index.find_earlier_stays(examples).select_rows(get_last_rows(examples))
    return [history.items[start:stop].tolist() for start, stop in zip(history.starts, history.stops, strict=True)]


USERS, DAYS = st.sampled_from(["a", "b", "c", None]), st.integers(0, 5)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    history=st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 3), st.none() | st.integers(1, 9), DAYS)),
    queries=st.lists(st.tuples(USERS, DAYS), min_size=1, max_size=4),
)
def test_dated_history_matches_a_plain_filter(history, queries):
    query_rows = [(user, trip, 1, day + lag) for trip, (user, day) in enumerate(queries) for lag in (0, 2)]
    expected = [
        sorted(city for owner, _, city, day in history if owner == user and city and day < start_day)
        for user, start_day in queries
    ]
    assert list(map(sorted, find_history(history, query_rows))) == expected


def test_undated_history_ends_at_the_query_trip():
    history = [("a", trip, 10 + trip, None) for trip in range(3)]
    queries = [("a", 1, 11, None), ("a", 9, 5, None), ("a", 2, 12, 0), ("b", 0, 10, None)]
    assert find_history(history, queries) == [[10], [10, 11, 12], [10, 11], []]


def test_an_undated_stay_in_a_dated_history_is_not_assumed_to_be_earlier():
    assert find_history([("a", 0, 10, 0), ("a", 1, 11, None)], [("a", 2, 5, 3)]) == [[10]]


def test_a_long_history_keeps_its_most_recent_stays():
    history = [("a", 0, day, day) for day in range(MAX_HISTORY_LENGTH + 10)]
    assert find_history(history, [("a", 1, 1, 4000)]) == [list(range(10, MAX_HISTORY_LENGTH + 10))]


def test_history_improves_accuracy_for_users_unseen_in_training(personal_model, new_users):
    stays = conform_stays(new_users)
    anonymous, personal = (
        summarize_ranks(compute_target_ranks(personal_model, stays, "last", history=history))["methods"]["model"][
            "hit_rate_at_4"
        ]
        for history in (None, personal_model.index_history(stays))
    )
    assert anonymous < 20 < 60 < personal


def test_a_prediction_uses_only_its_users_earlier_stays(personal_model, new_users):
    query = new_users.filter(pc.field("utrip_id") == 4)
    expected = personal_model.predict(query, scores=True, history=new_users.filter(pc.field("utrip_id") < 4))
    assert personal_model.predict(query, scores=True, history=new_users) == expected
    assert personal_model.predict(query, scores=True) != expected
    assert personal_model.predict(query, history=new_users[:0]) == personal_model.predict(query)


def test_history_requires_user_ids_in_both_tables(personal_model, new_users):
    with pytest.raises(InputError, match="`history` has no `user_id`"):
        personal_model.predict(new_users, history=new_users.drop_columns("user_id"))
    with pytest.raises(InputError, match="stays have no `user_id`"):
        personal_model.predict(new_users.drop_columns("user_id"), history=new_users)


def test_stored_files_do_not_depend_on_user_ids(tmp_path):
    stays = simulate_regular_users(20, seed=2)
    renamed = replace_column(stays, "user_id", pc.utf8_reverse(stays["user_id"]))
    for name, table in (("original", stays), ("renamed", renamed)):
        train_model(table, PRESETS["default"].replace_values(QUICK_SETTINGS)).save(tmp_path / name)
    # A manifest holds the digest of every file.
    original, other = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("original", "renamed"))
    assert original | UNSTABLE_KEYS == other | UNSTABLE_KEYS
    assert not list((tmp_path / "original").glob("users*"))


def test_a_training_user_id_does_not_change_a_prediction(personal_model):
    stays = simulate_regular_users(200, seed=0)[:64]
    anonymous = stays.drop_columns("user_id")
    assert personal_model.predict(stays, scores=True) == personal_model.predict(anonymous, scores=True)


def test_stored_trips_are_ordered_by_time_and_not_by_user(personal_model):
    stays = personal_model.generator.counts.training_stays
    times = stays.item_times[np.argsort(stays.item_rows)]
    assert (np.diff(times[stays.trip_offsets[:-1]]) >= 0).all()


def test_an_old_model_uses_stored_history_until_it_is_dropped_or_replaced(tmp_path):
    model, stays = DestinationModel.load(RELEASED / "destinations"), pq.read_table(RELEASED / "stays.parquet")
    anonymous = model.predict(stays.drop_columns("user_id"), scores=True)
    assert model.has_stored_history
    assert model.predict(stays, scores=True) != anonymous
    assert model.predict(stays, scores=True, history=stays[:0]) == anonymous
    model.drop_stored_history().save(tmp_path / "model")
    stripped = DestinationModel.load(tmp_path / "model")
    assert not stripped.has_stored_history
    assert stripped.predict(stays, scores=True) == anonymous
    assert len(stripped.generator.counts.tables.items) < len(model.generator.counts.tables.items)


def run_command(line):
    CliRunner().invoke(app, ["destinations", *line.split()], catch_exceptions=False)


def test_commands_take_history_and_an_empty_run_keeps_the_output(personal_model, new_users, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    personal_model.save("model")
    pq.write_table(new_users, "stays.parquet")
    expected = personal_model.predict(new_users, history=new_users)
    run_command("predict model --stays stays.parquet --history stays.parquet --out next.parquet")
    assert pq.read_table("next.parquet") == expected != personal_model.predict(new_users)
    run_command("evaluate model --stays stays.parquet --history stays.parquet --out report")
    assert json.loads(Path("report/metrics.json").read_text())["methods"]["model"]["hit_rate_at_4"] > 60

    pq.write_table(new_users[:0], "empty.parquet")
    with pytest.raises(EmptyResultError, match="no trip was predicted"):
        run_command("predict model --stays empty.parquet --out next.parquet")
    assert pq.read_table("next.parquet") == expected
