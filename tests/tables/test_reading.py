import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mobility import InputError
from mobility.tables.conformance import conform_table
from mobility.tables.ids import IdIndex
from mobility.tables.readers import splits
from mobility.tables.schemas import GPS, ROUTES
from mobility.tables.source import Source, add_other_columns, read_table

CLEAN = "trip_id,time,lon,lat\n007,2024-01-31 08:30:00,4.5,52.25\nb,2024-01-31 08:30:15,-4.125,52\n"
EXPECTED = {"trip_id": ["007", "b"], "time": [1706689800.0, 1706689815.0], "lon": [4.5, -4.125], "lat": [52.25, 52.0]}
SAVED_AS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1).replace("\nb", "\rb"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(" ", "T").replace(",", "   ").replace("b ", "b   "),
    "quotes after spaces": CLEAN.replace(",", '", "').replace("\n", '"\n"').join('""')[:-2],
    "a separator ends each row": CLEAN.replace("5\n", "5,\n").replace("52\n", "52,,\n"),
    "a repeated header": CLEAN.replace("\nb", "\ntrip_id,time,lon,lat\nb"),
    "totals": CLEAN + "Total,,0.375,104.25\n",
    "a footer": CLEAN + "Exported by Fleet 2\n",
    "common names": CLEAN.replace("trip_id,time,lon,lat", "TrackId,Timestamp,lng,Latitude (deg)"),
    "vague names": CLEAN.replace("trip_id,time,lon,lat", "id,ts,X,Y"),
    "date and time apart": CLEAN.replace("time", "Date,Time").replace("31 ", "31,"),
    "twelve hours": CLEAN.replace("2024-01-31 08:30:00", "1/31/2024 8:30 AM").replace(
        "2024-01-31 08:30:15", "1/31/2024 8:30:15 AM"
    ),
    "zone by name": CLEAN.replace(":00,", ":00 UTC,").replace(":15,", ":15 UTC,"),
    "typeset minus": CLEAN.replace("-4", "\N{MINUS SIGN}4"),
    "tabs": CLEAN.replace(",", "\t"),
    "title": "Fleet export\n\n" + CLEAN,
    "padded title": "Fleet export,,,\n,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\nb", "\n\n,,,\nb") + "\n\n",
    "a line of spaces": CLEAN.replace("\nb", "\n   \nb"),
    "day first": CLEAN.replace("2024-01-31", "31/01/2024"),
    "month first": CLEAN.replace("2024-01-31", "01/31/2024"),
    "month name": CLEAN.replace("2024-01-31", "31 Jan 2024"),
    "compact dates": CLEAN.replace("2024-01-31 08:30:", "202401310830"),
    "spaces": CLEAN.replace(",", ", "),
    "other names": CLEAN.replace("trip_id,time,lon", "Trip ID,TIME,Lon"),
    "zones": CLEAN.replace(" 08:30:00", "T09:30:00+01:00").replace(" 08:30:15", "T08:30:15Z"),
    "seconds": CLEAN.replace("2024-01-31 08:30:00", "1706689800").replace("2024-01-31 08:30:15", "1706689815"),
    "milliseconds": CLEAN.replace("2024-01-31 08:30:00", "1706689800000").replace(
        "2024-01-31 08:30:15", "1706689815000"
    ),
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, variant):
    (tmp_path / "gps [1].csv").write_bytes(SAVED_AS[variant].encode())
    assert read_table(tmp_path / "gps [1].csv", GPS).to_pydict() == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("4.", "west"), "most rows are bad .2 of 2.*column `lon`, row 1: 'west5'"),
        (CLEAN.replace("2024-01-31", "31/01/24"), "two-digit year.*--day-first"),
        (CLEAN.replace("2024-01-31", "31/01/2024", 1).replace("2024-01-31", "01/31/2024"), "day or month first"),
        (CLEAN.replace("007", '"007'), "quote that is never closed, in '.007"),
        (CLEAN.replace(",52\n", ',"52\n') + "c,0,1,2\n", "quote that is never closed"),
        (CLEAN.replace(",lat", ",lat,Lat"), "two `lat` columns"),
        (CLEAN.replace("trip_id", "Fahrzeug"), "lacks `trip_id` or `vehicle_id`.*vehicle_id=@file"),
        (CLEAN.split("\n", 1)[1], "If the file has no header"),
        (CLEAN.replace("2024-01-31", "01/02/2024"), "column `time`: '01/02/2024 08:30:00'"),
        (CLEAN.replace(",lat", ",Breite"), "lacks `lat`.*--columns lat=NAME"),
        (CLEAN.replace("2024-01-31 08:30:", "45322.354"), "spreadsheet's count of days"),
        (CLEAN.replace(",4.5", ",4,5").replace("4.125", "4,125"), "'52.25' lies beyond the last column"),
        ("", "is empty"),
    ],
)
def test_a_csv_that_cannot_be_read_for_sure_names_the_cause(tmp_path, text, message):
    (tmp_path / "gps.csv").write_text(text)
    with pytest.raises(InputError, match=rf"gps\.csv.*({message})"):
        read_table(tmp_path / "gps.csv", GPS)


@pytest.mark.parametrize("cell", ['"[1, 2, 3]"', "[1 2 3]", '"1,2,3"', "1 2 3", "\"['1', '2', '3']\""])
def test_edge_lists_in_csv(tmp_path, cell):
    (tmp_path / "routes.csv.gz").write_bytes(gzip.compress(f"trip_id,edges\n1,{cell}\n2,[]\n".encode()))
    assert read_table(tmp_path / "routes.csv.gz", ROUTES).to_pydict() == {
        "trip_id": [1, 2],
        "edges": [[1, 2, 3], []],
    }


def test_a_directory_has_one_type_for_each_column(tmp_path):
    (tmp_path / "a.csv").write_text("trip_id,lon,lat\n9007199254740993,1,2\n")
    (tmp_path / "_summary.json").write_text("{}")
    assert read_table(tmp_path, GPS)["trip_id"].to_pylist() == [2**53 + 1]
    pq.write_table(pa.table({"trip_id": ["007"], "lon": [1], "lat": [2], "time": [5]}), tmp_path / "b.parquet")
    table = read_table(tmp_path, GPS)
    assert (table["trip_id"].to_pylist(), table["time"].to_pylist()) == (["9007199254740993", "007"], [None, 5])
    assert read_table(tmp_path / "*.parquet", GPS).num_rows == read_table(f"file://{tmp_path}/a.csv", GPS).num_rows == 1


def test_a_large_file_is_read_in_splits_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "CHUNK_BYTES", 5000)
    rows = np.arange(3000)
    pq.write_table(
        pa.table({"trip_id": rows, "lon": rows % 90, "lat": rows % 90}), tmp_path / "gps.parquet", row_group_size=500
    )
    source = Source.open(tmp_path / "gps.parquet", GPS)
    assert len(source.splits) > 2
    assert np.array_equal(source.read()["trip_id"], rows)


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_table(tmp_path / "gps.parquet", GPS)
    (tmp_path / "gps.parquet").write_text(CLEAN)
    with pytest.raises(InputError, match=r"gps\.parquet cannot be read as Parquet"):
        read_table(tmp_path, GPS)


def test_ids_that_pandas_made_floats_are_used_only_if_exact():
    frame = pd.DataFrame({"trip_id": [1, None], "lon": 0, "lat": 0})
    assert conform_table(frame, GPS)["trip_id"].to_pylist() == [1, None]
    with pytest.raises(InputError, match="not an exact id"):
        conform_table(frame.assign(trip_id=[2**60 + 1, None]), GPS)


def test_ids_are_found_exactly_whatever_their_type():
    index = IdIndex(pa.array([2**60, 2**60 + 1, 7]))
    assert index.find_rows(pa.array([2**60 + 1, None, 7])).tolist() == [1, -1, 2]
    assert index.find_rows(pa.array([2**60 + 1, 2**63], pa.uint64())).tolist() == [1, -1]
    assert index.find_rows(pa.array(["7", "007", "7.0"])).tolist() == [2, -1, 2]


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_number_finds_text_that_has_decimals(repeats):
    index = IdIndex(pa.array(["7.0", "8.00", "9.0", "9", "6.5", "006", "x"]))
    assert index.find_rows(pa.array([7, 8, 9, 6] * repeats)).tolist() == [0, 1, 3, -1] * repeats


@pytest.mark.parametrize("kind", [pa.int8(), pa.int32(), pa.int64(), pa.uint64()])
def test_text_finds_only_the_integer_that_prints_as_it(kind):
    limits = np.iinfo(kind.to_pandas_dtype())
    known = sorted({limits.min, 0, 7, limits.max})
    wrapped = [str(number + shift) for number in known for shift in (0, 1, -1, 2**limits.bits, -(2**limits.bits))]
    text = [*wrapped, "", "-0", "+7", " 7", "7e0", "0x7", "7.5", "\u0667", "9" * 40]
    rows = {str(number): row for row, number in enumerate(known)}
    index = IdIndex(pa.array(known, kind))
    assert index.find_rows(pa.chunked_array([text[:3], text[3:]])).tolist() == [rows.get(each, -1) for each in text]
    assert [index.find_rows(pa.array([each]))[0] for each in text] == [rows.get(each, -1) for each in text]


def test_may_does_not_make_short_month_names_unreadable():
    fixes = {"trip_id": [1, 1], "lon": [0, 0], "lat": [0, 0], "time": ["20 May 2016", "7 Jun 2016"]}
    assert conform_table(fixes, GPS)["time"].to_pylist() == [1463702400, 1465257600]


def test_whole_days_from_a_spreadsheet_are_not_taken_for_seconds(tmp_path):
    (tmp_path / "a.csv").write_text("trip_id,edges,start_time,time,lon,lat\n1,[],42510,42510,0,0\n")
    with pytest.raises(InputError, match="`start_time`: '42510' could be seconds or a spreadsheet's count of days"):
        read_table(tmp_path, ROUTES)
    assert read_table(tmp_path, GPS)["time"].to_pylist() == [42510]


def test_other_columns_can_be_passed_through(tmp_path):
    routes = {"route_id": [1], "edges": [[4, 5]], "fare": [7.5], "tags": [["a"]], "meta": [{"k": 1}]}
    pq.write_table(pa.table(routes), tmp_path / "a.parquet")
    pq.write_table(pa.table({"route_id": [2], "edges": [[6]], "paid": [True]}), tmp_path / "b.parquet")
    assert Source.open(tmp_path, add_other_columns(tmp_path, ROUTES)).read().to_pydict() == {
        "trip_id": [1, 2],
        "edges": [[4, 5], [6]],
        "fare": [7.5, None],
        "tags": [["a"], None],
        "meta": [{"k": 1}, None],
        "paid": [None, True],
    }
