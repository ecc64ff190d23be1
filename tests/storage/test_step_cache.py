import hashlib
import io
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from mobility.kernels.arrays import IntArray
from mobility.storage.fingerprints import compute_fingerprint
from mobility.storage.locations import Location
from mobility.storage.step_cache import StepCache, decode_result, encode_result
from mobility.training.settings import LoopSettings


class Item(NamedTuple):
    values: IntArray
    point: tuple[float, float] | None


@dataclass
class StepResult:
    table: pa.Table
    optional_table: pa.Table | None
    items: list[Item]
    history: list[dict[str, float]]
    row_count: int


def compute_result():
    items = [Item(np.arange(6, dtype=np.uint32).reshape(2, 3), (1.5, -2.0)), Item(np.empty(0, np.int8), None)]
    table = pa.table({"id": ["007", None], "edges": [[2**60], []]})
    return StepResult(table, None, items, [{"loss": 0.1, "valid_loss": float("nan")}, {}], 3)


def fail_if_called():
    raise AssertionError("the result was computed again")


@pytest.fixture
def step_cache(tmp_path):
    return StepCache(Location.from_path(tmp_path))


def test_a_cached_result_round_trips(step_cache):
    step_cache.get_or_compute(StepResult, "inputs", compute_result)
    actual = step_cache.get_or_compute(StepResult, "inputs", fail_if_called)
    assert repr(actual) == repr(compute_result())
    assert actual.table == compute_result().table
    assert actual.items[0].values.flags.writeable


def test_cache_hits_are_reported(step_cache):
    assert not step_cache.load_or_compute(StepResult, "inputs", compute_result)[1]
    assert step_cache.load_or_compute(StepResult, "inputs", fail_if_called)[1]


def test_numpy_scalars_are_decoded_as_their_annotated_types():
    content = encode_result((np.int64(3), np.float32(0.5), np.int64(4)))
    count, share, total = decode_result(tuple[int, float, IntArray], content)
    assert (type(count), type(share), type(total)) == (int, float, np.ndarray)
    assert (count, share, total) == (3, 0.5, 4)


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: content[:-9], lambda content: content[:-1] + b"?", lambda _: b"", lambda _: encode_result("text")],
    ids=["truncated", "altered", "empty", "wrong-type"],
)
def test_a_corrupt_entry_is_computed_again(step_cache, corrupt):
    step_cache.get_or_compute(int, "inputs", lambda: 1)
    entry = step_cache.get_entry_location("inputs")
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert step_cache.get_or_compute(int, "inputs", lambda: 2) == 2


def test_a_pickled_array_is_never_loaded():
    buffer = io.BytesIO()
    np.save(buffer, np.array([{}], object), allow_pickle=True)
    payload = pa.compress(msgspec.msgpack.encode(msgspec.msgpack.Ext(1, buffer.getvalue())), "lz4", asbytes=True)
    with pytest.raises(ValueError, match="allow_pickle"):
        decode_result(IntArray, hashlib.sha256(payload).digest() + payload)


def test_any_change_to_the_inputs_changes_the_fingerprint():
    values = np.arange(4)
    variants = [
        values,
        values[::-1],
        values.reshape(2, 2),
        values.view(np.float64),
        [values[:1], values[1:]],
        [values[:2], values[2:]],
        [[1], 2],
        [[1, 2]],
        1,
        "1",
        pa.table({"a": values}),
        pa.table({"b": values}),
        pa.table({"a": values})[1:],
        pa.table({"a": [0, 1, 2, None]}),
        LoopSettings(),
        LoopSettings(seed=1),
        compute_result(),
    ]
    assert len(set(map(compute_fingerprint, variants))) == len(variants)


def test_a_fingerprint_is_equal_in_another_process():
    script = (
        f"from {LoopSettings.__module__} import LoopSettings; import {compute_fingerprint.__module__} as module;"
        f"print(module.{compute_fingerprint.__name__}(LoopSettings()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == compute_fingerprint(
        LoopSettings()
    )
