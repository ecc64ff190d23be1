"""One copy of a model's tables serves all the workers of a node, and every run makes the same training tasks."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from mobility.destinations.examples import build_trip_examples
from mobility.destinations.settings import PRESETS
from mobility.destinations.training import fit_destination_model
from mobility.execution.local import LocalExecutor
from mobility.simulation.stays import simulate_stays
from mobility.storage.fingerprints import compute_fingerprint
from mobility.training.loop import TrainingResult
from tests.destinations.factories import QUICK_SETTINGS, conform_stays

# Less than a byte for each of the fixtures' items.
_SMALL_BYTES = 128


def round_trip_out_of_band(model):
    """The model as Ray's object store returns it, the buffers that it may view, and the size of the rest."""
    buffers = []
    pickled = pickle.dumps(model, 5, buffer_callback=buffers.append)
    buffers = [bytes(buffer.raw()) for buffer in buffers]
    return pickle.loads(pickled, buffers=buffers), buffers, len(pickled)


def list_buffers(value):
    """The address and size of every array and tensor that can be reached from `value`, cached ones included."""
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray):
        yield value.ctypes.data, value.nbytes
    elif isinstance(value, pa.Array):
        yield from ((buffer.address, buffer.size) for buffer in value.buffers() if buffer)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from list_buffers(item)
    elif hasattr(value, "__dict__"):
        yield from list_buffers(vars(value))


def list_private_sizes(model, buffers):
    shared = [(np.frombuffer(buffer, np.uint8).ctypes.data, len(buffer)) for buffer in buffers]
    return [
        size
        for address, size in list_buffers(model)
        if size > _SMALL_BYTES and not any(0 <= address - start < length for start, length in shared)
    ]


@pytest.mark.parametrize("used", [False, True])
def test_a_stored_model_answers_from_the_shared_buffers_and_leaves_them_unchanged(model, test_stays, tmp_path, used):
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    if used:
        loaded.predict(test_stays)
    fetched, buffers, in_band_size = round_trip_out_of_band(loaded)
    before = [bytearray(buffer) for buffer in buffers]
    assert fetched.predict(test_stays, scores=True) == model.predict(test_stays, scores=True)
    assert list_private_sizes(fetched, buffers) == []
    assert in_band_size < 20_000 < sum(map(len, buffers))
    assert buffers == before


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
def test_ray_object_store_shares_model_buffers(default_model, test_stays):
    import ray

    reference = ray.put(default_model)
    first, second = ray.get(reference), ray.get(reference)
    assert first is not second
    assert first.predict(test_stays) == second.predict(test_stays) == default_model.predict(test_stays)
    tables = [{buffer for buffer in list_buffers(each) if buffer[1] > _SMALL_BYTES} for each in (first, second)]
    assert len(tables[0]) > 30
    assert tables[0] == tables[1]


def collect_task_digests(seed):
    """The digests of the tasks that a run passes to its trainer, which here only initialises weights from `seed`."""
    tasks = []

    class RecordingExecutor(LocalExecutor):
        def train(self, task, loop, datasets):
            assert getattr(task.settings, "popularity", None) is None, "a fitted value could differ between runs"
            tasks.append(compute_fingerprint([task, loop, datasets["train"].compute_fingerprint()]))
            torch.manual_seed(seed)
            return TrainingResult(task.create_module().state_dict(), [], 1)

    settings = (
        PRESETS["default"]
        .replace_values(QUICK_SETTINGS)
        .replace_values({"members": 2, "ranker": {"enabled": False, "cases": 400}})
    )
    fit_destination_model(
        build_trip_examples(conform_stays(simulate_stays(400, 150, seed=0))), settings, RecordingExecutor()
    )
    return tasks


def test_a_new_process_makes_the_same_tasks():
    script = f"import {__name__} as test; print(*test.collect_task_digests(1))"
    environment = os.environ | {"PYTHONHASHSEED": "random", "OMP_NUM_THREADS": "2"}
    subprocess_digests = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment
    )
    digests = collect_task_digests(0)
    assert len(set(digests)) == 5, "both scorers for one fold, then the sequence network and two members"
    assert subprocess_digests.decode().split() == digests
