"""Training, prediction and evaluation through the Jobs API, with everything on S3."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from mobility import DestinationModel, RouteModel, read_network
from mobility.destinations.settings import DestinationSettings
from mobility.errors import OutputError
from mobility.execution.local import LocalExecutor
from mobility.pipelines.destinations import train_destinations
from mobility.pipelines.train_routes import fit_route_model
from mobility.routes.settings import RouteSettings
from mobility.routes.trips import get_routes_schema
from mobility.runtime.session import ComputeOptions
from mobility.simulation.stays import simulate_stays
from mobility.simulation.trips import build_edge_queries
from mobility.storage.atomic_outputs import get_cache_directory, get_work_directory, publish_directory
from mobility.storage.locations import Location
from mobility.tables.source import Source
from tests.destinations.factories import QUICK_SETTINGS

pytestmark = [pytest.mark.ray, pytest.mark.s3]


def upload_file(content, uri):
    if isinstance(content, pa.Table):
        pq.write_table(content, uri)
    else:
        Location.from_path(uri).write_bytes(yaml.safe_dump(content).encode())
    return uri


def read_methods(report_uri):
    return json.loads(Location.from_path(f"{report_uri}/metrics.json").read_bytes())["methods"]


def test_training_that_loses_a_node_and_then_its_driver_equals_one_process(
    job_cluster, bucket, network_uri, city_tables
):
    inputs = {
        "routes": upload_file(city_tables[0][:600], f"{bucket}/jobs/train.parquet"),
        "valid": upload_file(city_tables[0][600:700], f"{bucket}/jobs/valid.parquet"),
    }
    settings = {"hidden": [16, 8], "loop": {"epochs": 40, "patience": 40, "threads": 1}}
    config = upload_file({"network": network_uri, "gpus": 0, **inputs, **settings}, f"{bucket}/jobs/train.yaml")
    out = Location.from_path(f"{bucket}/jobs/model")
    arguments = "routes", "train", "--config", config, "--out", out

    job = job_cluster.submit(*arguments)
    job.wait_for(lambda: any("snapshot" in name for name in get_cache_directory(out).list_relative_paths()))
    node, worker = next(job_cluster.find_processes("ray::RayTrainWorker"))
    # Otherwise the job might end before the competing run has seen its heartbeat.
    worker.suspend()
    with pytest.raises(OutputError, match="Another run"), publish_directory(out):
        pass
    job_cluster.kill_node(node)
    job.wait_for(lambda: "Resumed from the checkpoint" in job.log)
    job.kill_driver()
    job.wait_for_exit("FAILED")
    assert not out.list_relative_paths()

    job_cluster.add_workers(1)
    log = job_cluster.submit(*arguments).wait_for_exit("SUCCEEDED")
    assert "Resumed from the checkpoint" in log and "Epoch 1/40" not in log
    assert not get_work_directory(out).list_relative_paths()
    network, actual = read_network(network_uri), RouteModel.load(out)
    sources = (Source.open(uri, get_routes_schema(network)) for uri in inputs.values())
    expected = fit_route_model(network, *sources, RouteSettings().replace_values(settings), LocalExecutor(device="cpu"))
    np.testing.assert_equal((*actual.weights, *actual.costs), (*expected.weights, *expected.costs))
    assert actual.manifest["metrics"] == expected.manifest["metrics"]


def test_models_are_applied_and_evaluated(job_cluster, bucket, route_model, city_tables, tmp_path):
    directory, routes, stays = f"{bucket}/jobs/applied", city_tables[0][1600:], simulate_stays(300, 60, seed=1)
    queries = build_edge_queries(routes)
    route_model.save(f"{directory}/routes")
    pq.write_table(simulate_stays(1000, 60, seed=0), tmp_path / "stays.parquet")
    settings = DestinationSettings().replace_values(QUICK_SETTINGS)
    train_destinations(tmp_path / "stays.parquet", f"{directory}/destinations", settings, ComputeOptions("local"))
    inputs = {
        "routes predict": ("--queries", upload_file(queries, f"{directory}/q")),
        "routes evaluate": ("--routes", upload_file(routes, f"{directory}/r")),
        "destinations predict": ("--stays", upload_file(stays, f"{directory}/s")),
        "destinations evaluate": ("--stays", f"{directory}/s"),
    }
    job_cluster.run_commands(
        *(
            (*command.split(), f"{directory}/{command.split()[0]}", *flags, "--out", f"{directory}/{command}")
            for command, flags in inputs.items()
        )
    )

    def read_predictions(name):
        location = Location.from_path(f"{directory}/{name} predict")
        return pq.read_table(location.path, filesystem=location.filesystem)

    assert read_predictions("routes").drop_columns("geometry").to_pylist() == route_model.predict(queries).to_pylist()
    assert read_predictions("destinations") == DestinationModel.load(f"{directory}/destinations").predict(stays)
    methods = read_methods(f"{directory}/routes evaluate")
    assert methods["model"]["f1"] > methods["shortest_path"]["f1"]
    methods = read_methods(f"{directory}/destinations evaluate")
    assert methods["model"]["hit_rate_at_4"] > methods["popularity"]["hit_rate_at_4"]


GPU_SCRIPT = """
import logging, os, ray, pyarrow as pa
from mobility.execution.executor import DeviceLoader
from mobility.runtime import resources
from mobility.runtime.inputs import open_source
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.tables.schemas import QUERIES

logging.basicConfig()
source = open_source(pa.table(dict.fromkeys(["query_id", "origin_edge", "destination_edge"], range(9))), QUERIES)
options = ComputeOptions(workers=1, gpus=0.5)
with open_executor(options, Workload.DESTINATION_PREDICTION, 9) as executor:
    loader = DeviceLoader(lambda device: (device, len(ray.get_gpu_ids()), os.urandom(8)))
    results = list(executor.map_batches(source, lambda loaded, _: loaded, loader, 1))
    print(f"{len(results)} batches, {len(set(results))} load on", *results[0][:2])
    resources.check_gpus(options, 1, 3)
"""


def test_gpu_actors_load_once_and_a_missing_gpu_is_reported(job_cluster):
    log = job_cluster.run_script(GPU_SCRIPT)
    assert "3 batches, 1 load on cuda 1" in log
    assert re.search(r"Waiting for 3 x 1 GPU.* of 2 GPU free", log), log


TWO_NODE_SCRIPT = """
import sys
sys.path.append({checkout!r})
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.training.settings import LoopSettings
from tests.training import linear_regression

with open_executor(ComputeOptions(workers=2, gpus=0), Workload.ROUTE_TRAINING, 1) as executor:
    sys.modules["ray"].cloudpickle.register_pickle_by_value(linear_regression)
    datasets = {{"train": executor.store_partitions([linear_regression.build_datasets()["train"]])}}
    settings = LoopSettings(epochs=20, learning_rate=0.1, mixed_precision=False)
    result = executor.train(linear_regression.LinearRegressionTask(), settings, datasets)
    print("Slopes:", result.weights["line.weight"][0].round().tolist())
"""


def test_two_nodes_train_together_without_shared_storage(job_cluster):
    log = job_cluster.run_script(TWO_NODE_SCRIPT.format(checkout=str(Path(__file__).parents[2])))
    assert "Slopes: [1.0, 2.0, 3.0]" in log
