"""Every format gives the same fixes, in whatever splits and in whichever process it is read."""

import bz2
import csv
import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

import mobility
from mobility import InputError
from mobility.tables.bad_rows import SplitReport
from mobility.tables.readers import splits
from mobility.tables.schemas import GPS, ROUTES
from mobility.tables.source import Source, stream_split
from mobility.tables.writers import open_table_output

START = 1706689800
LINES = {"Zoë": [[4.5, 52.25], [-4.125, 52.0], [4.0, 52.5]], "Zoë-2": [[5.5, 51.0], [5.25, 51.5]]}
FIXES = [
    {"trip_id": trip, "time": START + 15 * step, "lon": lon, "lat": lat}
    for trip, line in LINES.items()
    for step, (lon, lat) in enumerate(line)
]
CSV = pd.DataFrame(FIXES).to_csv(index=False)


def format_iso(seconds):
    return f"{np.datetime64(seconds, 's')}Z"


def get_point_times(line):
    return [START + 15 * step for step in range(len(line))]


def build_feature(kind, coordinates, **properties):
    return {"type": "Feature", "properties": properties, "geometry": {"type": kind, "coordinates": coordinates}}


def build_collection(features, **options):
    return json.dumps({"type": "FeatureCollection", "features": features}, **options).encode()


def build_json_lines(items):
    return "".join(json.dumps(item) + "\n" for item in items).encode()


def build_gpx(body, prologue=""):
    return f'<?xml version="1.0"?>{prologue}<gpx xmlns="http://www.topografix.com/GPX/1/1">{body}</gpx>'.encode()


def build_track(line):
    points = (
        f'<trkpt lat="{lat}" lon="{lon}"><ele>3</ele><time>{format_iso(time)}</time></trkpt>'
        for (lon, lat), time in zip(line, get_point_times(line), strict=True)
    )
    return f"<trk><name>x</name><trkseg>{''.join(points)}</trkseg></trk>"


def build_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.csv", content)
    return buffer.getvalue()


def build_parquet(columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


POINTS = [build_feature("Point", [fix["lon"], fix["lat"], 9], trip=fix["trip_id"], time=fix["time"]) for fix in FIXES]
PORTO = "TRIP_ID,TIMESTAMP,POLYLINE\n" + "".join(f'"{trip}","{START}","{line}"\n' for trip, line in LINES.items())
FILES = {
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.csv.zip": build_zip(CSV),
    "no suffix": CSV.encode(),
    "a.csv.bz2": bz2.compress(CSV.encode(), 1),
    "no suffix, Parquet": build_parquet(pd.DataFrame(FIXES)),
    "a.jsonl": build_json_lines(FIXES),
    "a.jsonl.gz": gzip.compress(
        build_json_lines({**fix, "lon": str(fix["lon"]), "time": format_iso(fix["time"])} for fix in FIXES)
    ),
    "array.json": json.dumps(FIXES, indent=1).encode("utf-8-sig"),
    "points.geojson": build_collection([{**point, "id": number} for number, point in enumerate(POINTS)]),
    "points.geojsonl": build_json_lines(POINTS),
    "lines.geojson": build_collection(
        [
            build_feature(
                "LineString",
                [[*point, 7] for point in line],
                id=trip,
                coordTimes=list(map(format_iso, get_point_times(line))),
            )
            for trip, line in LINES.items()
        ],
        indent=2,
    ),
    "segments.geojson": build_collection(
        [
            build_feature(
                "MultiLineString",
                [line],
                trip_id=trip,
                coordinateProperties={"times": [get_point_times(line)]},
            )
            for trip, line in LINES.items()
        ]
    ),
    "Zoë.gpx": build_gpx(
        '<wpt lat="1" lon="1"><time>2020-01-01T00:00:00Z</time></wpt>' + "".join(map(build_track, LINES.values()))
    ),
    "porto.csv": PORTO.encode(),
    "porto.parquet": build_parquet(
        {"TRIP_ID": list(LINES), "TIMESTAMP": [START] * 2, "POLYLINE": list(LINES.values())}
    ),
    "fmm.csv": "".join(
        ["id;geom;timestamp\n"]
        + [
            f"{trip};{shapely.LineString(line)};{','.join(map(str, get_point_times(line)))}\n"
            for trip, line in LINES.items()
        ]
    ).encode(),
    "geo.parquet": build_parquet(
        {
            **pd.DataFrame(FIXES)[["trip_id", "time"]].to_dict("list"),
            "geometry": shapely.to_wkb(shapely.points([[fix["lon"], fix["lat"]] for fix in FIXES])),
        }
    ),
}


def read_as_worker(source):
    """As a worker does, from the file itself."""
    file_splits = pickle.loads(pickle.dumps(source.splits))
    return pa.concat_tables(
        table for split in file_splits for table in stream_split(split, source.types, SplitReport())
    )


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_fixes(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    source = Source.open(tmp_path / name, GPS)
    assert source.read().to_pylist() == read_as_worker(source).to_pylist() == FIXES
    assert source.bad_row_count == 0


def test_frames_are_read_as_their_files_are():
    assert mobility.read_table(pd.read_csv(io.StringIO(PORTO)), "gps").to_pylist() == FIXES
    frame = pd.DataFrame(FIXES).rename(columns={"lon": "Longitude", "lat": "Breite"})
    assert mobility.read_table(frame, "gps", columns={"lat": "Breite"}).to_pylist() == FIXES


def test_a_line_has_the_interval_that_is_declared(tmp_path):
    (tmp_path / "a.csv").write_text(PORTO)
    assert mobility.read_table(tmp_path, "gps", interval_s=2)["time"].to_pylist()[:2] == [START, START + 2]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl", "a.json"])
def test_chunks_may_end_anywhere(tmp_path, monkeypatch, seed, name):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(splits, "CHUNK_BYTES", int(random.integers(200, 600)))
    monkeypatch.setattr("mobility.tables.source.SAMPLE_BYTES", 150)
    ids = ["a", 'b "c"', "d\ne", "f,g", "é[[\\", "007"]
    fixes = [{"trip_id": str(random.choice(ids)), "lon": row / 4, "lat": 1.0} for row in range(100)]
    writer = csv.DictWriter(text := io.StringIO(), fixes[0])
    writer.writeheader()
    writer.writerows(fixes)
    contents = {"csv": text.getvalue().encode(), "jsonl": build_json_lines(fixes), "json": json.dumps(fixes).encode()}
    (tmp_path / name).write_bytes(contents.get(name.split(".")[-1]) or gzip.compress(contents["csv"]))
    source = Source.open(tmp_path / name, GPS)
    assert source.read().to_pylist() == read_as_worker(source).to_pylist() == fixes


@pytest.mark.parametrize("name", ["out", "out.parquet", "out.csv", "out.geojson"])
@pytest.mark.parametrize("edges", [[[2**60 + 1, 7], []], [['a"b', "c\\d"], ["007"]]])
def test_recovered_routes_are_valid_input(tmp_path, name, edges):
    stamp = pa.timestamp("ms", "UTC")
    entry_ms = [[1000 * START + 500, None], [None] * len(edges[1])]
    routes = {
        "trip_id": ["=a", "007"],
        "edges": edges,
        "start_time": pa.array([1000 * START, None], stamp),
        "entry_times": pa.array(entry_ms, pa.list_(stamp)),
    }
    with open_table_output(tmp_path / name) as output:
        output.write([pa.table(routes)], lambda _: np.array([shapely.LineString(LINES["Zoë"]), None]))
    expected = {**routes, "start_time": [START, None], "entry_times": [[START + 0.5, None], entry_ms[1]]}
    assert mobility.read_table(tmp_path / name, "routes").to_pydict() == expected


LAUGHS = '<!DOCTYPE gpx [<!ENTITY a "ha"><!ENTITY b "&a;&a;&a;">]>'
REFUSED = {
    "bomb.csv.gz": (lambda: gzip.compress(CSV.encode() + b"\n" * (40 << 20)), "decompresses to over 200 times"),
    "bomb.zip": (lambda: build_zip(b"[" + b"{}," * (14 << 20)), "decompresses to over 200 times"),
    "bomb.parquet": (
        lambda: build_parquet(
            {"trip_id": pa.DictionaryArray.from_arrays([0] * 9999, ["a" * 99999]), "geom": [None] * 9999}
        ),
        "decompresses to over 1,000 times",
    ),
    "line.csv": (lambda: CSV.encode() + b"a" * (2 * splits.MAX_LINE_BYTES), "a line of over 16 MB"),
    "wide.csv": (lambda: b"trip_id,lon,lat" + b",a" * 3000 + b"\n", "over 2,000 columns"),
    "deep.json": (lambda: b'[{"]]":[],"a":' * 5000, "not valid JSON"),
    "deep.gpx": (lambda: build_gpx("<a>" * 5000), "cannot be read"),
    "laughs.gpx": (lambda: build_gpx("&b;", LAUGHS), "DOCTYPE"),
    "cut.gpx": (lambda: FILES["Zoë.gpx"][:-20], "truncated"),
    "cut.geojson": (lambda: FILES["lines.geojson"][:-20], "truncated"),
    "cut.csv.gz": (lambda: FILES["a.csv.gz"][:-20], "truncated"),
    "kml.gpx": (lambda: b"<kml/>", "not a GPX file"),
    "virtual.geojson": (lambda: b'<OGRVRTDataSource><OGRVRTLayer name="a"/></OGRVRTDataSource>', "cannot be read"),
    "utf-16.txt": (lambda: CSV.encode("utf-16"), "--encoding"),
    "windows.csv": (lambda: CSV.encode("cp1252"), "--encoding"),
    "windows.jsonl": (lambda: json.dumps(FIXES[0], ensure_ascii=False).encode("cp1252"), "--encoding"),
    "windows.geojson": (lambda: build_collection(POINTS).replace(b"\\u00eb", b"\xeb"), "--encoding"),
    "late.csv": (lambda: b"trip_id,lon,lat\n" + b"a,1,2\n" * 50_000 + b"\xe9,1,2\n", "--encoding"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_files_that_are_damaged_or_past_a_limit_are_rejected(tmp_path, name):
    content, message = REFUSED[name]
    (tmp_path / name).write_bytes(content())
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        Source.open(tmp_path / name, GPS)


def test_long_shapes_are_read_and_nested_ones_are_bad_rows(tmp_path):
    lines = shapely.MultiLineString([np.ones((2000, 3))] * 2)
    nested = struct.pack("<BII", 1, 5, 1) * 300_000
    shapes = [shapely.to_wkb(lines, flavor="iso"), shapely.to_wkb(shapely.set_srid(lines, 4326), include_srid=True)]
    (tmp_path / "a.parquet").write_bytes(build_parquet({"geom": [*shapes, nested]}))
    (tmp_path / "b.csv").write_text(f'wkt,speed\n"{lines}",1\n{"GEOMETRYCOLLECTION(" * 300_000},1\n')
    source = Source.open(tmp_path, GPS)
    assert (source.row_count, source.bad_rows["row"].to_pylist()) == (3 * 4000 + 2, [3, 2])


def test_real_files_have_the_points_that_other_readers_find(real_data):
    directory = real_data / "formats"
    porto = mobility.read_table(directory / "porto/train.csv", "gps").drop_null()
    points = [point for line in pd.read_csv(directory / "porto/train.csv")["POLYLINE"] for point in json.loads(line)]
    assert np.array_equal(np.column_stack([porto["lon"], porto["lat"]]), points)
    cabs = mobility.read_table(directory / "cabspotting", "gps", columns="lat,lon,occupied,time").to_pandas()
    plain = np.loadtxt(directory / "cabspotting/new_abgibo.txt")
    assert np.array_equal(cabs[cabs["vehicle_id"] == "new_abgibo"].iloc[:, :4].astype(float), plain)
    tracks = mobility.read_table(directory / "gpx", "gps").to_pandas().groupby("trip_id").size()
    assert tracks.to_dict() == {path.stem: path.read_text().count("<trkpt") for path in directory.glob("gpx/*")}
    matched = Source.open(directory / "stockholm/mr.txt", ROUTES).read()
    paths = pd.read_csv(directory / "stockholm/mr.txt", sep=";")["cpath"]
    assert matched["edges"].to_pylist() == [json.loads(f"[{path}]") for path in paths]
