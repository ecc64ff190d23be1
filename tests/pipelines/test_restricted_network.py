"""Every command on a network with turn restrictions via a way, whose edges have restriction copies."""

import json

import pyarrow.parquet as pq
import pytest

from mobility import RouteModel, read_network
from mobility.network.io import write_network


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, restricted_city, restricted_tables, restricted_model):
    assert restricted_city.edge_count > restricted_city.edges.num_rows
    directory = tmp_path_factory.mktemp("restricted")
    write_network(restricted_city, directory / "network")
    restricted_model.save(directory / "model")
    for name, table in zip(("routes", "gps"), restricted_tables, strict=True):
        pq.write_table(table, directory / f"{name}.parquet")
    (directory / "fast.yaml").write_text("hidden: [16]\nloop: {epochs: 3, mixed_precision: false}\n")
    return directory


def test_network_commands_and_simulation(run_command, work_directory, restricted_city):
    assert f"{restricted_city.edges.num_rows:,}" in run_command("network inspect network")
    run_command("network convert model --out converted")
    assert read_network(work_directory / "converted").edge_count == restricted_city.edge_count
    assert "20 simulated trips" in run_command("simulate routes --network network --trips 20 --out simulated")


@pytest.mark.parametrize("source", ["--network network", "--model model"])
def test_recovered_routes_are_scored_from_coordinates_and_serve_as_queries(run_command, work_directory, source):
    run_command(f"routes recover {source} --gps gps.parquet --out recovered.parquet")
    output = run_command("routes evaluate model --routes recovered.parquet --out scores")
    assert output.index("Model, coordinates") < output.index("Shortest path")
    metrics = json.loads((work_directory / "scores/metrics.json").read_text())
    assert metrics["trips_with_coordinates"] == metrics["trips"] > 550
    assert metrics["methods"]["model_coordinates"]["f1"] > 60
    assert all(scores["reachability"] > 99 for name, scores in metrics["methods"].items() if "greedy" not in name)

    run_command("routes predict model --queries recovered.parquet --out predicted.geojson")
    features = json.loads((work_directory / "predicted.geojson").read_text())["features"]
    assert sum(feature["properties"]["status"] == "ok" for feature in features) > 550


def test_recovery_is_scored(run_command, work_directory):
    run_command("routes evaluate model --gps gps.parquet --routes routes.parquet --intervals 60 --out recovery")
    assert json.loads((work_directory / "recovery/metrics.json").read_text())["trips"] == 600


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
def test_one_command_goes_from_gps_to_a_model(run_command, work_directory):
    output = run_command("routes train --network network --gps gps.parquet --config fast.yaml --out trained")
    assert "Model, coordinates" in output
    manifest = RouteModel.load(work_directory / "trained").manifest
    assert manifest["inputs"]["routes"]["ok"] > 550
    assert "newest 40%" in manifest["learned_from"]
    assert manifest["metrics"]["test"]["model"]["f1"] > manifest["metrics"]["test"]["shortest_path"]["f1"]
