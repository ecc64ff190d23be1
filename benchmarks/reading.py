"""Points read per CPU-second from each format, beside pandas and GDAL on the same files.

python -m benchmarks.reading [COPIES of the Porto sample, of 71,700 points each]
"""

import gzip
import json
import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyogrio

import mobility
from benchmarks.measuring import DATA, measure_cpu_s


def read_porto_with_pandas(path: Path) -> object:
    return np.concatenate([np.reshape(json.loads(line), (-1, 2)) for line in pd.read_csv(path)["POLYLINE"]])


def write_files(directory: Path, copies: int) -> tuple[int, dict[str, Callable[[Path], object]]]:
    """The number of points in each file, and its peer."""
    header, *rows = (DATA / "formats" / "porto" / "train.csv").read_text().splitlines(keepends=True)
    (directory / "porto.csv").write_text(header + "".join(rows) * copies)
    points = mobility.read_table(directory / "porto.csv", "gps").to_pandas()
    points["time"] = pd.to_datetime(points["time"], unit="s", utc=True)
    points.to_parquet(directory / "points.parquet")
    points["time"] = np.datetime_as_string(points["time"].to_numpy("datetime64[s]"), timezone="UTC")
    points.to_csv(directory / "points.csv", index=False)
    (directory / "points.csv.gz").write_bytes(gzip.compress((directory / "points.csv").read_bytes(), 1))
    points.to_json(directory / "points.jsonl", orient="records", lines=True)
    fixes = points.dropna().itertuples()
    track = "".join(f'<trkpt lat="{fix.lat}" lon="{fix.lon}"><time>{fix.time}</time></trkpt>\n' for fix in fixes)
    (directory / "points.gpx").write_text(f'<gpx version="1.1"><trk><trkseg>{track}</trkseg></trk></gpx>')
    features = [
        {"type": "Feature", "properties": {}, "geometry": {"type": "LineString", "coordinates": json.loads(line)}}
        for line in pd.read_csv(directory / "porto.csv")["POLYLINE"]
    ]
    (directory / "lines.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    read_csv_with_pandas = partial(pd.read_csv, parse_dates=["time"], date_format="ISO8601")
    return len(points), {
        "porto.csv": read_porto_with_pandas,
        "points.csv": read_csv_with_pandas,
        "points.csv.gz": read_csv_with_pandas,
        "points.parquet": pd.read_parquet,
        "points.jsonl": partial(pd.read_json, lines=True, convert_dates=["time"]),
        "lines.geojson": pyogrio.read_arrow,
        "points.gpx": partial(pyogrio.read_arrow, layer="track_points"),
    }


def main(copies: int = 15) -> None:
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as directory:
        count, peers = write_files(Path(directory), copies)
        print(f"{count:,} points\n{'':16}{'Mobility':>12}{'peer':>12}")
        for name, peer in peers.items():
            readers = partial(mobility.read_table, kind="gps"), peer
            rates = [
                count / min(measure_cpu_s(partial(read, Path(directory) / name)) for _ in range(2)) for read in readers
            ]
            print(f"{name:16}{rates[0]:12,.0f}{rates[1]:12,.0f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
