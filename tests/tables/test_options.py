"""What users declare about their files, and what becomes of bad rows."""

import csv

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from typer import Typer
from typer.testing import CliRunner

import mobility
from mobility import InputError
from mobility.cli.main import app
from mobility.cli.options import FlagsOnlyConfig, ReadFlags, expand_option_groups
from mobility.geo.gcj02 import from_gcj02, to_gcj02
from mobility.network.io import write_network
from mobility.tables import bad_rows
from mobility.tables.conformance import conform_table
from mobility.tables.readers import splits
from mobility.tables.schemas import GPS, QUERIES, ROUTES
from mobility.tables.source import Source
from mobility.tables.stays import STAYS
from tests.matching.synthetic_networks import CORNERS, ROUTE, build_grid_network, sample_polyline


@pytest.fixture
def read(tmp_path):
    def read(text, kind="gps", **options):
        (tmp_path / "cab7.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return mobility.read_table(tmp_path / "cab7.txt", kind, **options).to_pydict()

    return read


def read_with_bad_rows(directory, text, schema):
    (directory / "a.txt").write_text(text)
    source = Source.open(directory, schema)
    return source.read().to_pydict(), [tuple(row.values())[1:] for row in source.bad_rows.to_pylist()]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Breite;Länge\n52,5;4,25\n", "lat=Breite,lon=länge"),
        ("Breite;Länge;Farbe\n52,5;4,25;rot\n", "Breite=lat,Länge=lon,vehicle_id=@file"),
        ("lon,lat\n52.5,4.25\n", {"lon": "lat", "lat": "lon"}),
        ("lon,lat\n52.5,4.25\n", ["lat", "lon"]),
        ("52.5 x 4.25\n", "latitude,_,longitude"),
        ("52,5;4,25\n", "lat lon"),
    ],
)
def test_columns_are_mapped_or_listed_and_a_file_can_name_its_vehicle(read, text, columns):
    assert read(text, columns=columns) == {"vehicle_id": ["cab7"], "lon": [4.25], "lat": [52.5]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "latt=a"}, "Invalid --columns latt=a"),
        ({"columns": "time=Zeit"}, "no column `Zeit`"),
        ({"columns": "lat,lon"}, "other than the 2 columns that --columns lists"),
        ({"zone": "Lisbon"}, "Invalid --zone"),
        ({"datum": "nad27"}, "wgs84 or gcj02"),
        ({"encoding": "klingon"}, "Invalid --encoding"),
        ({"time_format": "yyyy-MM-dd"}, "Invalid --time-format"),
    ],
)
def test_mistaken_options_are_named(read, options, message):
    with pytest.raises(InputError, match=message):
        read("trip_id,lon,lat\n1,2,3\n", **options)


def test_our_own_names_win_and_a_row_number_is_no_trip(read):
    fixes = read("id,taxi_id,timestamp,time,x,lon,lat\n1,2,3,4,5,6,7\n")
    assert fixes == {"vehicle_id": [2], "time": [4], "lon": [6], "lat": [7]}


def test_files_of_one_name_in_different_directorys_are_different_vehicles(tmp_path):
    for day in ("a", "b"):
        (tmp_path / day).mkdir()
        (tmp_path / day / "1.5.csv").write_text("lon,lat,speed\n1,2,3\n")
    (tmp_path / "README").write_text("Two days.")
    assert mobility.read_table(tmp_path, "gps")["vehicle_id"].to_pylist() == ["a/1.5", "b/1.5"]


def test_an_encoding_can_be_declared(read):
    assert read("trip_id,lon,lat\n川A1,1,2\n".encode("gb18030"), encoding="gb18030")["trip_id"] == ["川A1"]


@pytest.mark.parametrize(
    ("written", "ids"),
    [
        (["7.0", ""], [7, None]),
        (["70.00", "0.000", "100"], [70, 0, 100]),
        (["7.0", "7.50"], ["7.0", "7.50"]),
        (["7.0", "7."], ["7.0", "7."]),
        (["7.0", "7.0.0"], ["7.0", "7.0.0"]),
    ],
)
def test_whole_ids_written_with_decimals_are_integers(read, written, ids):
    assert read("trip,city\n" + "".join(f"1,{each}\n" for each in written), "stays")["city_id"] == ids


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M"])
def test_local_times_are_read_in_their_zone(read, spelling):
    moments = pd.date_range("2024-01-15 11:00", periods=9, freq="557h", tz="UTC")
    local = [*moments.tz_convert("Europe/Lisbon").strftime(spelling), "2024-07-01T12:00:00+02:00"]
    fixes = read("trip_id,time,lon,lat\n" + "".join(f"1,{time},0,0\n" for time in local), zone="Europe/Lisbon")
    assert fixes["time"] == [*(moment.timestamp() for moment in moments), 1719828000]


def test_a_zone_applies_to_naive_timestamps_but_not_to_unix_times():
    for time, expected in ((pd.Timestamp("1970-01-02"), 57_600), (86_400, 86_400)):
        frame = pd.DataFrame({"trip_id": [1], "time": time, "lon": 0, "lat": 0})
        assert mobility.read_table(frame, "gps", zone="+08:00")["time"].to_pylist() == [expected]


def test_a_local_time_that_came_twice_is_a_bad_row(read):
    text = "trip_id,time,lon,lat\n1,2024-10-27 00:30,0,0\n1,2024-10-27 01:30,0,0\n"
    assert read(text, zone="Europe/Lisbon")["time"] == [1729985400, None]


@pytest.mark.parametrize("date", ["01/02/2024", "1.2.24"])
def test_the_order_of_day_and_month_can_be_declared(read, date):
    text = f"trip_id,time,lon,lat\n1,{date},0,0\n"
    assert [read(text, day_first=first)["time"] for first in (True, False)] == [[1706745600], [1704153600]]


def test_a_late_row_or_another_file_settles_the_dates(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "CHUNK_BYTES", 64)
    (tmp_path / "a.csv").write_text("trip_id,time,lon,lat\n" + "1,01/02/2024,0,0\n" * 9)
    with pytest.raises(InputError, match="day or month first"):
        Source.open(tmp_path, GPS)
    (tmp_path / "b.csv").write_text((tmp_path / "a.csv").read_text() + "1,13/02/2024,0,0\n")
    assert Source.open(tmp_path, GPS).read()["time"].to_pylist() == [1706745600] * 18 + [1707782400]
    (tmp_path / "c.csv").write_text("trip_id,time,lon,lat\n1,02/13/2024,0,0\n")
    with pytest.raises(InputError, match=r"a\.csv.*day or month first"):
        Source.open(tmp_path, GPS)


def test_bad_fixes_keep_their_trips_and_have_reasons(tmp_path):
    rows = ["2,soon,1,1", "3,5,west,1", "4,5,1,1,1", "5,5,1", "6,5,1,999", ",5,1,1", "1.23E+18,5,1,1"]
    fixes, bad = read_with_bad_rows(tmp_path, "trip_id,time,lon,lat\n" + "\n".join(rows) + "\n1,5,1,1" * 7, GPS)
    assert fixes["trip_id"][:6] == [2, 3, 4, 5, 6, 1]
    assert fixes["lat"][:6] == [None, None, None, None, 999, 1]
    places = [(1, "time", "soon"), (2, "lon", "west"), (3, "", "1"), (4, "lat", None), (5, "lat", "999.0")]
    assert [row[:3] for row in bad] == [*places, (6, "trip_id", None), (7, "trip_id", "1.23E+18")]
    assert [row[3].split()[:2] for row in bad[:3]] == [["is", "not"], ["is", "not"], ["lies", "beyond"]]


def test_a_query_with_a_bad_time_is_not_answered_as_if_it_had_none(tmp_path):
    queries, _ = read_with_bad_rows(
        tmp_path, "query_id,origin_edge,destination_edge,time\n1,2,3,soon\n2,2,3,\n", QUERIES
    )
    assert (queries["query_id"], queries["origin_edge"]) == ([1, 2], [None, 2])


def test_a_bad_route_has_no_edges_and_a_bad_stay_keeps_its_city(tmp_path):
    routes, bad = read_with_bad_rows(tmp_path, "trip_id,edges,entry_times\n1,1 2,5 6\n2,1 2,5 x\n", ROUTES)
    assert (routes["edges"], bad[0][:3]) == ([[1, 2], []], (2, "entry_times", "x"))
    stays, _ = read_with_bad_rows(tmp_path, "utrip_id,city_id,checkin\n1,2,2024-01-31\n1,3,soon\n", STAYS)
    assert (stays["city_id"], stays["checkin"][1]) == ([2, 3], None)


def test_a_trip_without_a_usable_line_keeps_one_row(tmp_path):
    lines = ["[]", "[[1,2],[3", "[[1,2],[3,x]]", *["[[1,2],[3,4]]"] * 3]
    text = "TRIP_ID,POLYLINE\n" + "".join(f'{number},"{line}"\n' for number, line in enumerate(lines))
    fixes, bad = read_with_bad_rows(tmp_path, text, GPS)
    assert (fixes["trip_id"][:5], fixes["lon"][:5]) == ([0, 1, 2, 3, 3], [None, None, None, 1, 3])
    assert [row[0] for row in bad] == [1, 2, 3]


def test_bad_lines_of_json_are_counted_and_saved_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(bad_rows, "MAX_KEPT_ROWS", 2)
    text = '{"trip_id": 1, "lon": 1, "lat": 2}\n' * 3 + "=1+1\n" * 3
    (tmp_path / "a.jsonl").write_text(text)
    assert mobility.read_table(tmp_path / "a.jsonl", "gps", bad_rows=tmp_path / "bad.csv").num_rows == 3
    saved = list(csv.DictReader((tmp_path / "bad.csv").read_text().splitlines()))
    assert [(row["row"], row["value"]) for row in saved] == [("4", "'=1+1"), ("5", "'=1+1")]


def test_a_table_in_memory_is_rejected_at_a_bad_value():
    with pytest.raises(InputError, match="column `lon`, row 2: 'west'"):
        conform_table({"trip_id": [1, 1, 1], "lon": ["1", "west", "2"], "lat": [0, 0, 0]}, GPS)


def test_gcj02_is_undone_in_china_and_left_alone_elsewhere():
    random = np.random.default_rng(0)
    lon, lat = random.uniform(75, 134, 1000), random.uniform(18, 53, 1000)
    assert np.allclose(from_gcj02(*to_gcj02(lon, lat)), (lon, lat), rtol=0, atol=1e-7)
    assert np.array_equal(from_gcj02(-lon, lat), (-lon, lat))


def test_a_command_takes_reading_options_from_flags_and_from_its_config(tmp_path):
    town = build_grid_network(centre=(104.06, 30.67))
    write_network(town.network, tmp_path / "roads")
    gps = town.build_gps(sample_polyline(CORNERS)).to_pandas()
    gps["lon"], gps["lat"] = to_gcj02(gps["lon"].to_numpy(), gps["lat"].to_numpy())
    gps.set_axis(["a", "b", "c", "d"], axis=1).to_csv(tmp_path / "feed.csv", index=False)
    config = f"network: {tmp_path}/roads\nout: unused\nmax-gap-s: 90\ncolumns: {{trip_id: a, time: b, lon: c, lat: d}}"
    (tmp_path / "run.yaml").write_text(config)
    flags = ["--config", tmp_path / "run.yaml", "--out", tmp_path / "out.parquet", "--datum", "gcj02"]
    command = ["routes", "recover", "--gps", *map(str, [tmp_path / "feed.csv", *flags])]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    assert pq.read_table(tmp_path / "out.parquet")["edges"].to_pylist() == [ROUTE]

    (tmp_path / "run.yaml").write_text(config + "\nmax_gaps: 1")
    with pytest.raises(InputError, match=r"run\.yaml: max_gaps"):
        CliRunner().invoke(app, command, catch_exceptions=False)
    with pytest.raises(InputError, match=r"run\.yaml: .*max_gaps: no such option"):
        CliRunner().invoke(app, ["routes", "predict", "--config", f"{tmp_path}/run.yaml"], catch_exceptions=False)


def test_a_python_call_takes_a_path(tmp_path):
    town = build_grid_network()
    town.build_gps(sample_polyline(CORNERS)).to_pandas().to_csv(tmp_path / "feed.csv")
    assert mobility.Matcher(town.network).match(str(tmp_path / "feed.csv"))["edges"].to_pylist() == [ROUTE]


def test_config_values_mean_what_their_flags_mean(tmp_path):
    received = []
    command = Typer()

    @command.command()
    @expand_option_groups()
    def run(reader: ReadFlags, config: FlagsOnlyConfig = None) -> None:
        received.append(reader)

    (tmp_path / "run.yaml").write_text(
        "zone: +10:00\nlayer: 010\nmonth-first: yes\ninterval_s: 1e1\nencoding:\ntime-format: s"
    )
    flags = ["--zone", "+10:00", "--layer", "010", "--month-first", "--interval-s", "1e1", "--time-format", "s"]
    for arguments in (["--config", str(tmp_path / "run.yaml")], flags):
        assert CliRunner().invoke(command, arguments, catch_exceptions=False).exit_code == 0
    assert received == [ReadFlags(zone="+10:00", layer="010", day_first=False, interval_s=10, time_format="s")] * 2
