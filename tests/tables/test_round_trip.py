"""Any table, in any format, compression, chunking and row order, reads back the same or is refused."""

import bz2
import gzip
import json
import lzma
import pickle
from compression import zstd
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import geopandas as gpd
import pandas as pd
import pyarrow as pa
import pyogrio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mobility
from mobility.errors import AmbiguousValueError
from mobility.tables.bad_rows import SplitReport
from mobility.tables.readers import splits
from mobility.tables.schemas import GPS
from mobility.tables.source import Source, stream_split

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}
TEXT_WRITERS = {
    "comma.csv": lambda frame: frame.to_csv(index=False),
    "german.csv": lambda frame: (
        "\ufeffExport\r\n\r\n" + frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    ),
    "a.tsv": lambda frame: frame.to_csv(index=False, sep="\t"),
    "a.jsonl": lambda frame: frame.to_json(orient="records", lines=True),
    "a.json": lambda frame: json.dumps(frame.to_dict("records"), indent=1),
}
TIME_SPELLINGS = [
    None,
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%d %H:%M:%S",
    "%d.%m.%Y %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p",
    "%Y%m%d%H%M%S",
]
TEXT_IDS = st.sampled_from(["007", "a", 'b "c"', "d\ne", "f,g;h", "川A1", "é[[\\", "1e5", "None"])


def build_fixes(ids):
    degrees = st.integers(-80_000, 80_000).map(lambda thousandths: thousandths / 1000)
    times = st.integers(1_000_000_000, 1_900_000_000)
    return st.lists(
        st.fixed_dictionaries({"trip_id": ids, "time": times, "lon": degrees, "lat": degrees}), min_size=1, max_size=30
    )


def write_table(frame, path, compression):
    if path.name in TEXT_WRITERS:
        Path(f"{path}{compression}").write_bytes(COMPRESSORS[compression](TEXT_WRITERS[path.name](frame).encode()))
    elif path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=4, compression="zstd" if compression else None)
    elif path.suffix == ".xlsx":
        pyogrio.write_dataframe(frame, path)
    else:
        points = gpd.points_from_xy(frame["lon"], frame["lat"], crs=4326)
        pyogrio.write_dataframe(gpd.GeoDataFrame(frame[["trip_id", "time"]], geometry=points), path)


@pytest.mark.parametrize("name", [*TEXT_WRITERS, "a.parquet", "a.geojson", "a.gpkg", "a.xlsx"])
@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(
    fixes=build_fixes(st.integers(-5, 10**12)) | build_fixes(TEXT_IDS),
    spelling=st.sampled_from(TIME_SPELLINGS),
    compression=st.sampled_from(["", "", *COMPRESSORS]),
    chunk_bytes=st.integers(60, 2000),
    sample_bytes=st.sampled_from([1, 1 << 20]),
    columns=st.permutations(["trip_id", "time", "lon", "lat"]),
)
def test_a_table_reads_back_the_same_or_is_rejected(
    name, fixes, spelling, compression, chunk_bytes, sample_bytes, columns
):
    frame = pd.DataFrame(fixes)[columns]
    times = pd.to_datetime(frame["time"], unit="s")
    frame["time"] = times.dt.strftime(spelling) if spelling else frame["time"]
    with (
        TemporaryDirectory() as directory,
        patch.object(splits, "CHUNK_BYTES", chunk_bytes if name in TEXT_WRITERS else 20 * chunk_bytes),
        patch("mobility.tables.source.SAMPLE_BYTES", sample_bytes),
    ):
        write_table(frame, Path(directory, name), compression)
        try:
            source = Source.open(directory, GPS)
            worker_splits = pickle.loads(pickle.dumps(source.splits))
            streamed = [table for split in worker_splits for table in stream_split(split, source.types, SplitReport())]
            tables = [pa.concat_tables(streamed), source.read(), mobility.read_table(frame, "gps")]
        except AmbiguousValueError as error:
            # The only ambiguity in these tables is a day that could be a month.
            assert spelling.startswith(("%d", "%m")) and (times.dt.day <= 12).any() and "--day-first" in str(error)
            tables = [mobility.read_table(directory, "gps", day_first=spelling.startswith("%d"))]
    for table in tables:
        assert table.to_pylist() == fixes
