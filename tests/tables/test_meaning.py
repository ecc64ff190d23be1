"""Times, identity and missing values: one reading is read, and two are refused, in files and frames alike."""

import errno
import io
import json
import zipfile

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mobility
from mobility import InputError
from mobility.errors import AmbiguousValueError
from mobility.storage.locations import Location
from mobility.tables.conformance import conform_table
from mobility.tables.ids import IdIndex
from mobility.tables.options import ReadOptions, attach_options
from mobility.tables.readers import splits
from mobility.tables.schemas import GPS, QUERIES
from mobility.tables.source import Source
from mobility.tables.time_zones import get_time_zone

START = 1_700_000_000


@pytest.fixture(params=["file", "frame"])
def read(request, tmp_path):
    def read_csv(text, kind="gps", **options):
        (tmp_path / "a.csv").write_text(text)
        frame = pd.read_csv(io.StringIO(text), keep_default_na=False)
        return mobility.read_table(tmp_path / "a.csv" if request.param == "file" else frame, kind, **options)

    return read_csv


def format_fixes(times, name="time"):
    return f"trip_id,{name},lon,lat\n" + "".join(f"1,{time},10,50\n" for time in times)


def build_trip(start_s=START, lat=50.0, count=20, **ids):
    steps = np.arange(count)
    return pd.DataFrame({**ids, "time": start_s + 10 * steps, "lon": 10 + steps / 1000, "lat": lat})


@pytest.mark.parametrize(
    ("time", "options", "expected_s", "zone"),
    [
        ("202311142213", {}, START - 20, None),
        (START, {}, START, "UTC"),
        (START * 10**6, {}, START, "UTC"),
        (START * 10**9, {"zone": "Asia/Tokyo"}, START, "Asia/Tokyo"),
        (15_000, {"time_format": "ms"}, 15, "UTC"),
        (45244.5, {"time_format": "excel"}, 1_699_963_200, None),
        ("2023-11-14 22:13:20", {}, START, None),
        ("2023-11-14 23:13:20", {"zone": "Europe/Berlin"}, START, "Europe/Berlin"),
        ("2023-11-15T06:13:20+08:00", {}, START, "+08:00"),
        ("2023-11-14T22:13:20Z", {}, START, "UTC"),
        ("Tue Nov 14 22:13:20 +0000 2023", {"time_format": "%a %b %d %H:%M:%S %z %Y"}, START, "UTC"),
        ("2023-11-14 23:13:20 CET", {"time_format": "%Y-%m-%d %H:%M:%S %Z"}, START, "UTC"),
        ("00:01:05", {"time_format": "%H:%M:%S"}, 65, None),
    ],
)
def test_a_time_is_read_with_its_zone(read, time, options, expected_s, zone):
    table = read(format_fixes([time]), **options)
    for conformed in (table, conform_table(table, GPS)):
        assert (conformed["time"].to_pylist(), get_time_zone(conformed.schema, "time")) == ([expected_s], zone)


@pytest.mark.parametrize(
    ("times", "option"),
    [
        ([2023111422], "--time-format"),
        ([2311142213], "--time-format"),
        (range(0, 150_000, 15_000), "--time-format"),
        (["22:13:20"], "--time-format"),
        (["2023-11-14 22:13:20 CET"], "--time-format"),
        (["2023-11-14 22:13:20", "2023-11-14 22:13:30+01:00"], "--zone"),
        (["01/02/2024"], "--day-first"),
    ],
)
def test_a_time_with_two_readings_or_none_is_rejected(read, times, option):
    with pytest.raises(InputError, match=f"`time`.*{option}"):
        read(format_fixes(times))


def test_a_column_name_declares_its_unit(read):
    assert read(format_fixes([0, 15_000], "timestamp_ms"))["time"].to_pylist() == [0, 15]


def test_times_of_day_across_midnight_are_rejected(read):
    with pytest.raises(InputError, match="across midnight"):
        read(format_fixes(["23:59:55", "00:00:05"]), time_format="%H:%M:%S")


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(("start", "count"), [("00:58", 5), ("00:00", 150), ("23:58", 5), ("01:58", 5)])
def test_row_order_settles_the_repeated_hour(read, start, count, step):
    instants = pd.date_range(f"2024-10-{26 if start > '12' else 27} {start}", periods=count, freq="min", tz="UTC")[
        ::step
    ]
    table = read(format_fixes(instants.tz_convert("Europe/Berlin").tz_localize(None)), zone="Europe/Berlin")
    assert table["time"].to_pylist() == [instant.timestamp() for instant in instants]


@pytest.mark.parametrize("time", ["2023-11-14 22:13:20", START])
def test_an_unrecognised_time_column_must_be_declared(read, time):
    text = format_fixes([time], "stime")
    with pytest.raises(AmbiguousValueError, match="--columns time=stime"):
        read(text)
    assert read(text, columns="time=stime")["time"].to_pylist() == [START]
    assert "time" not in read(text, columns="time=@none").column_names


def test_a_date_column_does_not_hide_an_unrecognised_time_column(read):
    with pytest.raises(AmbiguousValueError, match="time=stime"):
        read("trip_id,date,stime,lon,lat\n1,2023-11-14,2023-11-14 22:13:20,10,50\n")
    queries = read("query_id,origin_edge,destination_edge,date,time\n1,2,3,2023-11-14,22:13:20\n", "queries")
    assert queries["time"].to_pylist() == [START]


@pytest.mark.parametrize("name", [None, "timestamp"])
def test_a_time_index_counts(name):
    index = pd.DatetimeIndex(["2023-11-14 23:13:20"], tz="Europe/Berlin", name=name)
    table = conform_table(pd.DataFrame({"trip_id": 1, "lon": 10, "lat": 50}, index), GPS)
    assert (table["time"].to_pylist(), get_time_zone(table.schema, "time")) == ([START], "Europe/Berlin")


@pytest.mark.parametrize(
    "ids", [{"id": range(20), "user_id": 7}, {"order_id": None, "vehicle_id": 7}, {"trip_id": range(20), "taxi_id": 7}]
)
def test_a_per_row_or_empty_column_is_no_trip_id(read, ids):
    table = read(build_trip(**ids).to_csv(index=False))
    assert "trip_id" not in table.column_names and table["vehicle_id"].to_pylist() == [7] * 20


def test_a_passenger_count_says_whether_a_vehicle_is_occupied(read):
    assert read("vehicle_id,lon,lat,occupancy\n1,2,3,0\n1,2,3,2\n")["occupied"].to_pylist() == [False, True]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["Paris", "NA", "NULL", "\\N"], ["Paris", None, None, None]),
        (["ZA", "NA", "NULL"], ["ZA", "NA", None]),
    ],
)
def test_missing_markers_are_missing_except_for_namibia(read, ids, expected):
    table = read("utrip_id,city_id,hotel_country\n" + "".join(f"1,{each},NA\n" for each in ids), "stays")
    assert (table["city_id"].to_pylist(), table["hotel_country"].unique().to_pylist()) == (expected, ["NA"])


def test_a_marker_that_is_a_known_id_is_an_id():
    queries = {"query_id": [1, 2], "origin_edge": ["NA", "NULL"], "destination_edge": ["e1", "e1"]}
    schema = QUERIES.with_known_ids(IdIndex(pa.array(["e1", "NA"])), IdIndex(pa.array([1])))
    assert conform_table(queries, schema)["origin_edge"].to_pylist() == ["NA", None]


def test_a_thousands_separator_must_be_declared(read):
    text = 'trip_id,edges,start_offset_m\n1,[1],"1,234"\n'
    with pytest.raises(AmbiguousValueError, match=r"`start_offset_m`.*'1,234'.*--decimal"):
        read(text, "routes")
    assert [read(text, "routes", decimal=mark)["start_offset_m"][0].as_py() for mark in ".,"] == [1234, 1.234]


@pytest.mark.parametrize(
    ("trips", "expected"),
    [
        ([build_trip(), build_trip(START + 3, 50.1)], ["0/1", "1/1"]),
        ([build_trip(), build_trip(START + 86_400)], ["0/1", "1/1"]),
        ([build_trip()[:10], build_trip()[10:]], [1, 1]),
        ([build_trip()[index::3] for index in range(3)], [1, 1, 1]),
        ([build_trip()[:10], build_trip()[10:], build_trip(START + 86_400)], ["0/1", "0/1", "2/1"]),
    ],
    ids=["vehicles", "days", "spanning", "shuffled", "spanning and days"],
)
def test_trips_of_different_files_merge_only_if_continuous(tmp_path, trips, expected):
    for index, trip in enumerate(trips):
        trip.assign(trip_id=1).to_csv(tmp_path / f"{index}.csv", index=False)
    ids = mobility.read_table(tmp_path, "gps")["trip_id"].to_pylist()
    assert ids == [trip_id for trip_id, trip in zip(expected, trips, strict=True) for _ in range(len(trip))]


@pytest.mark.parametrize(("vehicles", "expected"), [(["7", "8"], [7, 8]), (["007", "a b/c"], ["007", "a b/c"])])
def test_hive_partitions_are_columns(tmp_path, vehicles, expected):
    pd.concat([build_trip(trip_id=1, vehicle_id=each) for each in vehicles]).to_parquet(
        tmp_path, partition_cols=["vehicle_id"]
    )
    assert mobility.read_table(tmp_path, "gps")["vehicle_id"].unique().to_pylist() == expected


def test_every_track_and_file_of_a_mixed_directory_is_its_own_trip(tmp_path):
    track = '<trk><trkseg><trkpt lat="1" lon="2"/></trkseg></trk>'
    (tmp_path / "ride.gpx").write_text(f'<gpx>{track * 2}<rte><rtept lat="1" lon="2"/></rte></gpx>')
    (tmp_path / "ride-2.gpx").write_text(f"<gpx>{track}</gpx>")
    (tmp_path / "van.csv").write_text("lon,lat\n2,1\n")
    (tmp_path / "desktop.ini").write_text("[.ShellClassInfo]\n")
    (tmp_path / "empty.csv").touch()
    ids = mobility.read_table(tmp_path, "gps")["trip_id"].to_pylist()
    assert ids == ["ride-2.gpx", "ride.gpx", "ride.gpx-2", "ride.gpx-3", "van.csv"]


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp", "a.zip", "a.geojson", "a.parquet", "frame"])
def test_geometries_are_read_in_their_declared_crs(tmp_path, name):
    trip = build_trip(trip_id="Zoë")
    frame = gpd.GeoDataFrame(
        trip[["trip_id", "time"]], geometry=gpd.points_from_xy(trip.lon, trip.lat), crs=4326
    ).to_crs(32632)
    if name != "frame":
        (frame.to_parquet if name == "a.parquet" else frame.to_file)(tmp_path / name.replace("zip", "shp"))
    if name == "a.zip":
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for path in list(tmp_path.iterdir()):
                archive.write(path, path.name)
                path.unlink()
        (tmp_path / name).write_bytes(buffer.getvalue())
    pd.testing.assert_frame_equal(
        mobility.read_table(frame if name == "frame" else tmp_path, "gps").to_pandas(),
        trip,
        check_dtype=False,
        atol=1e-7,
        rtol=0,
    )


def test_one_of_several_layers_must_be_chosen(tmp_path):
    for layer in "ab":
        gpd.GeoDataFrame({"trip_id": [layer]}, geometry=gpd.points_from_xy([1], [2]), crs=4326).to_file(
            tmp_path / "a.gpkg", layer=layer
        )
    with pytest.raises(InputError, match="--layer"):
        mobility.read_table(tmp_path, "gps")
    assert mobility.read_table(tmp_path, "gps", layer="b")["trip_id"].to_pylist() == ["b"]


def test_a_json_key_that_first_appears_late_is_read(tmp_path):
    records = [{"trip_id": 1, "lon": 1, "lat": 2}] * 5000 + [
        {"trip_id": 1, "lon": 1, "lat": 2, "timestamp": "2023-11-14T23:13:20+01:00"}
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert mobility.read_table(tmp_path, "gps")["time"].drop_null().to_pylist() == [START]


def test_a_large_input_is_sampled_and_then_validated_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "CHUNK_BYTES", 160)
    monkeypatch.setattr("mobility.tables.source.SAMPLE_BYTES", 1)
    rows = ["1,2,3.0"] * 2000
    rows[100] = "1,2,bad"
    (tmp_path / "a.csv").write_text("trip_id,lon,lat\n" + "\n".join(rows))
    source = Source.open(tmp_path, GPS)
    assert (source.is_complete, source.bad_row_count, source.row_count) == (False, 0, pytest.approx(2000, rel=0.1))
    assert sum(map(len, source.iter_batches())) == source.row_count == 2000
    assert source.bad_rows["row"].to_pylist() == [101]

    rows[100] = "007,2,3"
    (tmp_path / "a.csv").write_text("trip_id,lon,lat\n" + "\n".join(rows))
    with pytest.raises(AmbiguousValueError, match="--text-ids"):
        list(Source.open(tmp_path, GPS).iter_batches())
    assert mobility.read_table(tmp_path, "gps")["trip_id"].unique().to_pylist() == ["1", "007"]


def test_a_column_beyond_the_sample_must_be_declared(tmp_path, monkeypatch):
    monkeypatch.setattr("mobility.tables.source.SAMPLE_BYTES", 1)
    for index in range(20):
        trip = build_trip(vehicle_id=index, count=1)
        (trip if index == 1 else trip.drop(columns="time")).to_json(
            tmp_path / f"{index:02}.jsonl", orient="records", lines=True
        )
    with pytest.raises(InputError, match="--columns time=time"):
        list(Source.open(tmp_path, GPS).iter_batches())
    source = Source.open(attach_options(Location.from_path(tmp_path), ReadOptions(mapping=(("time", "time"),))), GPS)
    assert pa.concat_tables(source.iter_batches())["time"].drop_null().to_pylist() == [START]


def test_a_json_id_beyond_int64_is_exact(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"trip_id": 2**64 - 1, "lon": 1, "lat": 2}))
    assert mobility.read_table(tmp_path, "gps")["trip_id"].to_pylist() == [str(2**64 - 1)]


@pytest.mark.parametrize("name", ["order_id", "time", "geometry", "lon", "occupied", "note"])
@pytest.mark.parametrize("values", [[{"x": 1}] * 5, [[[1]]] * 5, pa.array([b"\xff"] * 5, pa.large_binary())])
def test_a_column_of_an_unusable_type_is_rejected_if_it_is_used(name, values):
    position = {} if name == "geometry" else {"lon": [1] * 5, "lat": [2] * 5}
    table = {"vehicle_id": [1] * 5, **position, name: values}
    if name == "note":
        assert conform_table(table, GPS).column_names == ["vehicle_id", "lon", "lat"]
    else:
        with pytest.raises(InputError, match=f"`{name}`"):
            conform_table(table, GPS)


@pytest.mark.parametrize(
    ("time", "time_format"), [("083059", "%H%M%S"), ("30659", "s"), ("30659000", "ms"), ("083059", "%Y%m%d %H%M%S")]
)
def test_a_numeric_time_of_day_is_joined_to_its_date(read, time, time_format):
    text = f"trip_id,date,time,lon,lat\n1,20240131,{time},10,50\n"
    with pytest.raises(AmbiguousValueError, match="--time-format"):
        read(text)
    expected_s = pd.Timestamp("2024-01-31 08:30:59+01:00").timestamp()
    assert read(text, time_format=time_format, zone="Europe/Berlin")["time"].to_pylist() == [expected_s]


def test_numbers_that_run_like_a_clock_need_a_format(read):
    text = format_fixes(["083050", "083059", "083101"])
    with pytest.raises(AmbiguousValueError, match="%H%M%S"):
        read(text)
    assert read(text, time_format="%H%M%S")["time"].to_pylist() == [30650, 30659, 30661]


def test_a_one_digit_offset_is_not_applied_twice(read):
    table = read(format_fixes(["2024-01-31 08:30:00+8"]), zone="Asia/Shanghai")
    assert table["time"].to_pylist() == [pd.Timestamp("2024-01-31 00:30Z").timestamp()]


@pytest.mark.parametrize(
    "time", ["20240131T083000Z", "31Jan2024:08:30:00", "20240131083000123", "2024年1月31日8时30分"]
)
def test_unusual_times_in_an_unrecognised_column_are_noticed(read, time):
    with pytest.raises(AmbiguousValueError, match="time=Zeit"):
        read(format_fixes([time], "Zeit"))


def test_a_second_header_in_another_order_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("trip_id,lon,lat\n1,10,50\n1,10,50\ntrip_id,lat,lon\n2,50,10\n")
    with pytest.raises(InputError, match="second header"):
        mobility.read_table(tmp_path, "gps")


@pytest.mark.parametrize(("code", "expected"), [(errno.EIO, OSError), (errno.EACCES, InputError), (None, InputError)])
def test_a_storage_failure_is_not_an_input_error(tmp_path, code, expected):
    error = splits.translate_read_error(OSError(code, "failed"), Location.from_path(tmp_path), "cannot be read")
    assert isinstance(error, expected)


def test_a_time_split_over_columns_is_refused():
    fixes = {
        "trip_id": [1, 1],
        "lon": [1.0, 1.1],
        "lat": [2.0, 2.0],
        "Year": 2024,
        "Month": 1,
        "Day": 31,
        "Hour": [9, 8],
    }
    with pytest.raises(AmbiguousValueError, match="has `year`, `month` and `day`"):
        conform_table(pd.DataFrame(fixes), GPS)


def format_zoned_fixes(zones, name="timezone"):
    return f"trip_id,time,{name},lon,lat\n" + "".join(f"1,2024-07-01 12:00,{zone},10,50\n" for zone in zones)


@pytest.mark.parametrize(
    ("zones", "options", "utc_hours", "expected_zone"),
    [
        (["Europe/Berlin", "Europe/Berlin"], {}, [10, 10], "Europe/Berlin"),
        (["Europe/Lisbon", "+08:00"], {}, [11, 4], "UTC"),
        (["", ""], {}, [12, 12], None),
        (["-240", "-240"], {"zone": "-04:00"}, [16, 16], "-04:00"),
        (["Asia/Tokyo", "Asia/Tokyo"], {"columns": "time_zone=@none"}, [12, 12], None),
    ],
)
def test_a_time_zone_column_gives_zoneless_times_their_zone(read, zones, options, utc_hours, expected_zone):
    gps = read(format_zoned_fixes(zones), **options)
    assert [time_s % 86_400 / 3600 for time_s in gps["time"].to_pylist()] == utc_hours
    assert get_time_zone(gps.schema, "time") == expected_zone
    assert gps.column_names == ["trip_id", "time", "lon", "lat"]


def test_an_unreadable_time_zone_is_refused_only_if_a_time_needs_it(read):
    with pytest.raises(AmbiguousValueError, match=r"'-240' in `time_zone`.*--zone"):
        read(format_zoned_fixes(["-240"], "utc_offset"))
    assert read(f"trip_id,time,utc_offset,lon,lat\n1,{START},-240,10,50\n")["time"].to_pylist() == [START]


def test_a_time_zone_column_applies_to_lists_of_times():
    times = [["1970-01-02 08:00", "1970-01-02 08:01"], ["1970-01-02 01:00"]]
    routes = {"trip_id": [1, 2], "edges": [[1], [2]], "entry_times": times, "tz": ["+08:00", "+01:00"]}
    assert mobility.read_table(pa.table(routes), "routes")["entry_times"].to_pylist() == [[86_400, 86_460], [86_400]]
