"""Trips that share an id stay separate, and a trip that spans files stays whole."""

import pandas as pd
import pyarrow as pa
import pytest

import mobility
from mobility.tables.schemas import GPS
from mobility.tables.source import Source


def build_stays(trip_ids, days=None, **columns):
    stays = pd.DataFrame({"utrip_id": trip_ids, "city_id": 5, **columns})
    if days is None:
        return stays
    checkin = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    return stays.assign(checkin=checkin, checkout=checkin + pd.Timedelta(days=2))


SEPARATED = ["0/1", "0/1", "2", "1/1", "1/1"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([build_stays([1, 1, 2], [0, 2, 0]), build_stays([1, 1], [60, 62])], SEPARATED),
        ([build_stays([1, 1, 2], [0, 2, 0]), build_stays([1, 1], [0, 2])], SEPARATED),
        ([build_stays([1, 1, 2]), build_stays([1, 1])], SEPARATED),
        ([build_stays([1, 1, 2], [0, 2, 0]), build_stays([1, 1], [4, 6])], [1, 1, 2, 1, 1]),
        ([build_stays([1, 1, 2], [0, 60, 0]), build_stays([1, 1], [30, 90])], [1, 1, 2, 1, 1]),
        ([build_stays([1, 1, 2], user_id=7), build_stays([1, 1], user_id=7)], [1, 1, 2, 1, 1]),
        ([build_stays([2, 1, 1]), build_stays([1, 1])], [2, 1, 1, 1, 1]),
        ([build_stays([1, 2, 1]), build_stays([2, 1, 2])], [1, 2, 1, 2, 1, 2]),
        ([build_stays([1, 1, 1, 2, 2], user_id=[7, 7, 8, 7, None])], ["7/1", "7/1", "8/1", "2", "2"]),
    ],
)
def test_stays_are_grouped_into_trips(tmp_path, files, expected):
    for index, stays in enumerate(files):
        stays.to_csv(tmp_path / f"{index}.csv", index=False)
    assert mobility.read_table(tmp_path, "stays")["utrip_id"].to_pylist() == expected


@pytest.mark.parametrize("second_ids", [[1, 1], [1, 1, 2]])
def test_undated_stays_whose_id_fills_a_file_are_ambiguous(tmp_path, second_ids):
    build_stays([1, 1]).to_csv(tmp_path / "a.csv", index=False)
    build_stays(second_ids).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(mobility.InputError, match=r"1 fills the file a and begins b.*user_id=@file"):
        mobility.read_table(tmp_path, "stays")
    stays = mobility.read_table(tmp_path, "stays", columns={"user_id": "@file"})
    assert stays["utrip_id"].to_pylist()[:4] == ["a/1", "a/1", "b/1", "b/1"]


def test_users_of_a_frame_are_separated():
    stays = mobility.read_table(build_stays([1, 1, 2], user_id=[7.0, 12_345_678_901.0, None]), "stays")
    assert stays["utrip_id"].to_pylist() == ["7/1", "12345678901/1", "2"]


def test_batches_of_a_large_input_have_separate_trips(tmp_path, monkeypatch):
    monkeypatch.setattr("mobility.tables.source.SAMPLE_BYTES", 1)
    monkeypatch.setattr("mobility.tables.source._BUCKET_ROWS", 20)
    for day in range(10):
        times = [1_700_000_000 + 86_400 * day + step for step in range(6)]
        fixes = pd.DataFrame({"trip_id": [1, 1, 2, 2, 3, 3], "time": times, "lon": 10.0, "lat": 50.0})
        fixes.to_csv(tmp_path / f"day{day}.csv", index=False)
    source = Source.open(tmp_path, GPS)
    assert source.table is None
    streamed = pa.concat_tables(source.iter_batches()).sort_by("time")
    assert streamed.equals(mobility.read_table(tmp_path, "gps"))
    assert len(streamed["trip_id"].unique()) == 30
