import json
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from mobility.destinations.emde.cleora import (
    build_transition_graph,
    initialize_vectors,
    propagate_in_shards,
    run_cleora,
)
from mobility.destinations.evaluation import compute_target_ranks, summarize_ranks
from mobility.destinations.examples import build_trip_examples
from mobility.destinations.settings import PRESETS
from mobility.errors import InputError
from mobility.execution.local import LocalExecutor
from mobility.pipelines.destinations import (
    evaluate_destinations,
    map_trips,
    predict_destinations,
    train_destinations,
)
from mobility.runtime.session import ComputeOptions, open_ray_session
from mobility.tables.source import Source
from mobility.tables.stays import STAYS
from tests.destinations.factories import QUICK_SETTINGS, build_stays, conform_stays, encode_stays

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]
TWO_WORKERS = ComputeOptions(workers=2)


def test_examples_are_those_of_one_process(training_stays, tmp_path, ray_executor):
    # Without dates the order of rows decides, and here every trip is spread over the files.
    shuffled = training_stays.drop_columns("checkin").take(np.random.default_rng(0).permutation(len(training_stays)))
    for number in range(3):
        pq.write_table(shuffled.slice(number * 2500, 2500), tmp_path / f"{number}.parquet")
    source = Source.open(tmp_path, STAYS)
    on_ray, local = (
        map_trips(executor, source, build_trip_examples).to_pandas() for executor in (ray_executor, LocalExecutor())
    )
    pd.testing.assert_frame_equal(on_ray, local)


def test_sharded_cleora_is_exact(training_stays, ray_executor):
    stays, vocabulary = encode_stays(training_stays)
    graph = build_transition_graph(stays.items, stays.prefix_lengths, vocabulary.item_count)
    start = initialize_vectors(graph.shape[0], 32, np.random.default_rng(0))
    sharded = run_cleora(graph, start, (1, 3), partial(propagate_in_shards, ray_executor))
    np.testing.assert_array_equal(list(sharded), list(run_cleora(graph, start, (1, 3))))


@pytest.fixture(scope="module")
def training_run(cluster, training_stays, tmp_path_factory):
    """Two workers train with --gpus 0 while the driver sees a GPU. Returns the model, its path and the devices used."""

    def record_device(module, device):
        driver_devices.add(str(device))
        return module

    driver_devices, directory = set(), tmp_path_factory.mktemp("training")
    pq.write_table(training_stays, directory / "train.parquet")
    settings, compute = PRESETS["default"].replace_values(QUICK_SETTINGS), ComputeOptions(workers=2, gpus=0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        # In a CUDA build of torch, the optimizer would otherwise look for that GPU's driver.
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
        monkeypatch.setattr(torch.nn.Module, "to", record_device)
        model = train_destinations(directory / "train.parquet", directory / "model", settings, compute)
    return model, directory / "model", driver_devices


def test_gpus_0_keeps_the_driver_off_a_gpu_that_it_sees(training_run):
    *_, driver_devices = training_run
    assert driver_devices == {"cpu"}


def test_two_workers_train_predict_and_evaluate(training_run, test_stays, tmp_path):
    (model, directory, _), test = training_run, tmp_path / "test.parquet"
    pq.write_table(test_stays, test)

    predict_destinations(directory, test, tmp_path / "predictions", TWO_WORKERS)
    assert pq.read_table(tmp_path / "predictions") == model.predict(test_stays)
    evaluate_destinations(directory, test, tmp_path / "report", TWO_WORKERS, targets="all")
    methods = json.loads((tmp_path / "report" / "metrics.json").read_text())["methods"]
    assert methods["emde"] == pytest.approx(
        summarize_ranks(compute_target_ranks(model, conform_stays(test_stays), "all"))["methods"]["emde"]
    )
    assert methods["emde"]["hit_rate_at_4"] > methods["popularity"]["hit_rate_at_4"] + 15

    history = test_stays.select(["user_id", "city_id"]).append_column("utrip_id", pa.repeat("old", len(test_stays)))
    pq.write_table(history, tmp_path / "history.parquet")
    predict_destinations(directory, test, tmp_path / "predictions", TWO_WORKERS, history=tmp_path / "history.parquet")
    assert pq.read_table(tmp_path / "predictions") == model.predict(test_stays, history=history)

    pq.write_table(build_stays(["5"], ["Atlantis"], ["6"], ["7"], ["8"]), test)
    predict_destinations(directory, test, tmp_path / "predictions", TWO_WORKERS)
    assert pq.read_table(tmp_path / "predictions") == model.predict(pq.read_table(test))


def test_a_workers_input_error_reaches_the_user(tmp_path, ray_executor):
    def raise_input_error(stays):
        raise InputError(f"Trip {stays['utrip_id'][0]} is wrong.")

    (tmp_path / "stays.csv").write_text("utrip_id,city_id\n1,2\n")
    with pytest.raises(InputError) as caught, open_ray_session(TWO_WORKERS):
        map_trips(ray_executor, Source.open(tmp_path / "stays.csv", STAYS), raise_input_error)
    assert str(caught.value) == "Trip 1 is wrong."
