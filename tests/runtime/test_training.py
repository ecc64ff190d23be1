import logging
import signal
import struct

import pytest

from mobility import InputError
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import Location
from mobility.storage.step_cache import StepCache
from mobility.training.loop import train_module
from mobility.training.settings import LoopSettings
from tests.training import linear_regression

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]


def read_tensorboard_scalars(directory):
    """Parses TFRecord files: a length, its checksum, an event, and its checksum."""
    from tensorboardX.proto.event_pb2 import Event

    scalars = {}
    for path in sorted(directory.glob("*/events.out.tfevents.*")):
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            for value in event.summary.value:
                scalars.setdefault(value.tag, {})[event.step] = value.simple_value
    return scalars


def test_two_workers_survive_a_crash_match_one_process_and_are_tracked(tmp_path, caplog, monkeypatch):
    from ray import cloudpickle
    from ray._private.state import actors

    monkeypatch.setattr(logging.getLogger("mobility"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("mobility"), "propagate", False)
    caplog.set_level(logging.INFO, "mobility")
    cloudpickle.register_pickle_by_value(linear_regression)
    # A step covers every row, so the sharding does not change it. One worker has no validation row.
    settings = LoopSettings(epochs=3, batch_size=200, learning_rate=0.1, mixed_precision=False)
    tables = linear_regression.build_datasets()
    tables["valid"] = tables["valid"][:1]
    task = linear_regression.LinearRegressionTask(crash_marker_path=tmp_path / "crashed")
    options = ComputeOptions(workers=2, gpus=0, tensorboard=str(tmp_path / "runs"))
    with open_executor(options, Workload.ROUTE_TRAINING, 1, StepCache(Location.from_path(tmp_path))) as executor:
        datasets = {name: executor.store_partitions([table[:50], table[50:]]) for name, table in tables.items()}
        sigint_handler = signal.getsignal(signal.SIGINT)
        result = executor.train(task, settings, datasets)
        assert signal.getsignal(signal.SIGINT) is sigint_handler
        assert executor.train(task, settings, datasets).history == result.history, "it is in the step cache"
        executor.record_metrics({"test": {"f1": 0.5, "note": "text"}})
    actor_classes = {actor["ActorClassName"] for actor in actors().values()}
    assert actor_classes & {"TrainController", "PlacementGroupCleaner", "PreemptionWatcher"} == {"TrainController"}
    reported = [message.split(":")[0] for message in caplog.messages if not message.startswith("Waiting")]
    assert reported == ["Epoch 1/3", "Resumed from the checkpoint of epoch 1", "Epoch 2/3", "Epoch 3/3"]
    expected = train_module(linear_regression.LinearRegressionTask(), settings, tables)
    assert result.weights["line.weight"].numpy() == pytest.approx(expected.weights["line.weight"].numpy(), abs=1e-4)
    scalars = read_tensorboard_scalars(tmp_path / "runs")
    assert scalars["metrics/test/f1"] == {0: 0.5}
    for name in ("train_loss", "valid_loss"):
        expected_losses = {record["epoch"]: record[name] for record in expected.history}
        assert scalars[f"1-LinearRegression/{name}"] == pytest.approx(expected_losses, rel=0.02)


@pytest.mark.parametrize(("gpus", "message"), [(64, "Lower --gpus"), (1.5, "a whole number")])
def test_an_impossible_gpu_request_is_rejected(gpus, message):
    with (
        open_executor(ComputeOptions(gpus=gpus), Workload.ROUTE_TRAINING, 1) as executor,
        pytest.raises(InputError, match=message),
    ):
        executor.train(linear_regression.LinearRegressionTask(), LoopSettings(), {})


@pytest.mark.parametrize(
    ("nodes", "worker_count", "gpus", "expected"),
    [
        ([{"CPU": 8}], 4, 0, 2),
        ([{"CPU": 8}] * 4, 4, 0, 8),
        ([{"CPU": 0}, {"CPU": 4}, {"CPU": 16}], 5, 0, 4),
        ([{"CPU": 64}, {"CPU": 4, "GPU": 2}], 2, 1, 2),
        ([{"CPU": 12, "GPU": 1}, {"CPU": 12, "GPU": 1}], 4, 0.4, 6),
        ([{"CPU": 12, "GPU": 1}, {"CPU": 12, "GPU": 1}], 5, 0.4, 1),
        ([{"CPU": 64}], 1, 1, 1),
    ],
)
def test_workers_share_the_cores_of_all_suitable_nodes(nodes, worker_count, gpus, expected):
    from mobility.runtime.resources import select_thread_count

    assert select_thread_count(nodes, worker_count, gpus, 8) == expected


def test_only_workers_with_whole_gpus_use_nccl():
    from mobility.runtime.training import select_backend

    assert ["nccl" in select_backend(gpus) for gpus in (0, 0.5, 1, 2)] == [False, False, True, True]
