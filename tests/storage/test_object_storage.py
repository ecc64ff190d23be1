"""Outputs and models on s3://, without Ray."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mobility import RouteModel, read_network
from mobility.errors import ModelFormatError, OutputError
from mobility.network.io import write_network
from mobility.storage.atomic_outputs import publish_directory
from mobility.storage.locations import Location
from mobility.tables.schemas import ROUTES
from mobility.tables.source import read_table
from mobility.tables.writers import open_table_output

pytestmark = pytest.mark.s3
ROOT = Path(__file__).parents[2]


def write_routes(uri, trip_count):
    with open_table_output(uri) as output:
        output.write([pa.table({"trip_id": np.arange(trip_count), "edges": [[trip_count]] * trip_count})])


@pytest.mark.parametrize("name", ["output", "output.parquet", "output.csv", "day 1 100%.parquet"])
def test_a_rerun_replaces_an_output_and_leaves_no_other_objects(bucket, name):
    for trip_count in (5, 3):
        write_routes(f"{bucket}/rerun-{name}/{name}", trip_count)
    assert read_table(f"{bucket}/rerun-{name}/{name}", ROUTES)["trip_id"].to_pylist() == [0, 1, 2]
    assert all(path.startswith(name) for path in Location.from_path(f"{bucket}/rerun-{name}").list_relative_paths())


def test_a_killed_upload_changes_nothing(bucket):
    write_routes(f"{bucket}/killed/old", 3)
    for name in ("old", "new"):
        command = [
            sys.executable,
            "-m",
            "tests.storage.writer_process",
            "exit-during-upload",
            f"{bucket}/killed/{name}",
        ]
        assert subprocess.run(command, cwd=ROOT).returncode == 9
    assert len(pd.read_parquet(f"{bucket}/killed/old")) == 3
    with pytest.raises(FileNotFoundError):
        pq.read_table(f"{bucket}/killed/new")
    write_routes(f"{bucket}/killed/new", 2)
    assert len(pd.read_parquet(f"{bucket}/killed/new")) == 2


def test_a_reader_sees_the_old_or_the_new_rows_after_every_write(bucket, monkeypatch):
    uri, row_counts = f"{bucket}/observed", []

    def read_after(operation):
        def call_and_read(*arguments):
            operation(*arguments)
            row_counts.append(pq.read_table(uri).num_rows)

        return call_and_read

    write_routes(uri, 2)
    for name in ("copy_to", "delete"):
        monkeypatch.setattr(Location, name, read_after(getattr(Location, name)))
    with open_table_output(uri) as output:
        output.write([pa.table({"trip_id": [0, 1, 2]})])
        row_counts.append(pq.read_table(uri).num_rows)
    assert row_counts == sorted(row_counts) and set(row_counts) == {2, 3}


def test_foreign_objects_concurrent_runs_and_a_whole_bucket_are_rejected(bucket):
    Location.from_path(f"{bucket}/foreign/notes.txt").write_bytes(b"notes")
    with pytest.raises(OutputError, match=r"notes\.txt"):
        write_routes(f"{bucket}/foreign", 1)
    with open_table_output(f"{bucket}/leased.csv") as output:
        with pytest.raises(OutputError, match="Another run"):
            write_routes(f"{bucket}/leased.csv", 1)
        output.write([pa.table({"trip_id": [7], "edges": [[1]]})])
    assert read_table(f"{bucket}/leased.csv", ROUTES)["trip_id"].to_pylist() == [7]
    with pytest.raises(OutputError, match="whole bucket"):
        write_routes(bucket, 1)


def test_models_and_networks_round_trip_and_corruption_is_detected(bucket):
    model = RouteModel.load(ROOT / "tests/released/format-2/routes")
    with publish_directory(f"{bucket}/network") as staging_directory:
        write_network(model.network, staging_directory)
    assert read_network(f"{bucket}/network").edges == model.network.edges
    model_directory = Location.from_path(f"{bucket}/model")
    queries = {"query_id": [1], "origin_edge": [3], "destination_edge": [12]}
    model.save(model_directory)
    assert RouteModel.load(f"{bucket}/model").predict(queries) == model.predict(queries)
    weights = model_directory / next(
        name for name in model_directory.list_relative_paths() if name.startswith("weights")
    )
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(ModelFormatError, match="checksum differs"):
        RouteModel.load(model_directory)
