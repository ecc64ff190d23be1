"""Which model is live as its files change, and how changes reach the replicas."""

import asyncio
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.errors import InputError
from mobility.routes.travel_time.live_traffic import EMPTY_SPEEDS, SPEED_TTL_S
from mobility.serving.replicas.deployments import load_model_version
from mobility.serving.replicas.registry import ModelVersion, Registry
from mobility.serving.settings import RequestLimits, ServingSettings
from mobility.serving.traffic_state import TrafficUpdate
from mobility.storage.model_format import MANIFEST_NAME

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


class TextModelStore:
    """Stores models that consist of a manifest with a name. The name `corrupt` fails to load."""

    def __init__(self, directory):
        self.manifest = Path(directory, MANIFEST_NAME)
        self.is_available = True
        self.write_count = 0
        self.write("a")
        self.registry = Registry(ServingSettings(routes=str(directory)), self.load)

    def write(self, name):
        # The padding changes the size, so that detection does not depend on the resolution of modification times.
        self.write_count += 1
        self.manifest.write_text(name)
        self.manifest.with_name("padding").write_text(" " * self.write_count)

    def load(self, kind, path, version, validate):
        if not self.is_available:
            raise OSError("The storage is unavailable.")
        if (name := self.manifest.read_text()) == "corrupt":
            raise InputError("The model is corrupt.")
        return ModelVersion(version, name, {"network_fingerprint": name.partition("-")[0]}, {})


@seeded
@given(st.lists(st.sampled_from(["a", "b", "c", "corrupt", "toggle_storage", "check", "reload"]), max_size=25))
def test_live_model_is_the_last_valid_one_that_could_be_read(actions):
    async def run_scenario(store):
        registry, expected, versions = store.registry, "a", {}
        for action in actions:
            before = registry.state
            if action == "toggle_storage":
                store.is_available = not store.is_available
            elif action in ("check", "reload"):
                await (registry.check_models() if action == "check" else registry.reload_models())
                if store.is_available:
                    stored = store.manifest.read_text()
                    expected = expected if stored == "corrupt" else stored
                    assert list(registry.state.load_errors) == ["routes"] * (stored == "corrupt")
            else:
                store.write(action)
            state, live = registry.state, registry.state.models["routes"]
            assert live.reference == expected
            assert versions.setdefault(live.version, expected) == expected
            has_changed = (state.models, state.load_errors) != (before.models, before.load_errors)
            assert state.revision.number == before.revision.number + has_changed

    with TemporaryDirectory() as directory:
        asyncio.run(run_scenario(TextModelStore(directory)))


_REPORTS = st.tuples(st.sampled_from("abc"), st.integers(0, 100), st.sampled_from([0, 60, 600, 2 * SPEED_TTL_S]))


@seeded
@given(st.lists(st.lists(_REPORTS, min_size=1, max_size=4), max_size=6), st.integers(1, 3))
def test_every_subscriber_has_the_latest_speeds_when_a_report_returns(batches, subscriber_count):
    async def run_scenario(registry):
        now_s, expected, states = time.time(), {}, {}
        subscribed = asyncio.Barrier(subscriber_count + 1)

        async def subscribe(subscriber_id):
            # Polling with an outdated revision subscribes and returns at once.
            states[subscriber_id] = await registry.poll_state(
                subscriber_id, registry.state.revision._replace(number=-1)
            )
            await subscribed.wait()
            while True:
                states[subscriber_id] = await registry.poll_state(subscriber_id, states[subscriber_id].revision)

        tasks = [asyncio.create_task(subscribe(str(index))) for index in range(subscriber_count)]
        await subscribed.wait()
        for batch in batches:
            rows = [{"edge_id": edge, "speed_kph": kph, "time": now_s - age_s} for edge, kph, age_s in batch]
            for row in rows:
                if row["time"] >= expected.get(row["edge_id"], {"time": now_s - SPEED_TTL_S})["time"]:
                    expected[row["edge_id"]] = row
            await registry.update_traffic(
                TrafficUpdate(pa.Table.from_pylist(rows, EMPTY_SPEEDS.schema), network_fingerprint="a")
            )
            for state in states.values():
                assert {row["edge_id"]: row for row in state.traffic.speeds.to_pylist()} == expected
        for task in tasks:
            task.cancel()

    with TemporaryDirectory() as directory:
        asyncio.run(run_scenario(TextModelStore(directory).registry))


def test_speeds_survive_a_new_model_but_not_a_new_network(tmp_path):
    speeds = pa.table([["7"], [10.0], [time.time()]], schema=EMPTY_SPEEDS.schema)
    update = TrafficUpdate(speeds, network_fingerprint="a")

    async def run_scenario(store):
        await store.registry.update_traffic(update)
        for name, expected_count in (("a-retrained", 1), ("b", 0)):
            store.write(name)
            await store.registry.reload_models()
            assert store.registry.state.traffic.row_count == expected_count
        # A replica that still has the old model accepted this one.
        await store.registry.update_traffic(update)
        assert store.registry.state.traffic.row_count == 0

    asyncio.run(run_scenario(TextModelStore(tmp_path)))


def truncate_weights(path, model):
    next(path.glob("weights.*")).write_bytes(b"")


def remove_directory(path, model):
    shutil.rmtree(path)


def save_nan_weights(path, model):
    replace(model, weights=model.weights._replace(layers=model.weights.layers * np.nan)).save(path)


def save_nan_weights_that_examples_skip(path, model):
    save_nan_weights(path, replace(model, blend=model.blend._replace(network=0.0, costs=1.0)))


def save_nan_travel_times(path, model):
    edge_times_s, *others = model.travel_times
    replace(model, travel_times=model.travel_times._make([edge_times_s * np.nan, *others])).save(path)


@pytest.mark.parametrize(
    "corrupt",
    [truncate_weights, remove_directory, save_nan_weights, save_nan_weights_that_examples_skip, save_nan_travel_times],
)
def test_corrupt_model_is_rejected_and_its_replacement_is_loaded(tmp_path, model, corrupt):
    path = tmp_path / "model"
    model.save(path)

    async def run_scenario():
        registry = Registry(
            ServingSettings(routes=str(path)), partial(load_model_version, RequestLimits(), lambda _: None)
        )
        first = registry.state.models["routes"]
        corrupt(path, model)
        assert list(await registry.reload_models()) == ["routes"]
        assert registry.state.models["routes"] is first

        poll = asyncio.create_task(registry.poll_state(None, registry.state.revision))
        replace(model, manifest=model.manifest | {"metrics": {"new": 1}}).save(path)
        assert await registry.reload_models() == {}
        second = (await poll or registry.state).models["routes"]
        assert second.version != first.version
        assert second.description["metrics"] == {"new": 1}

    asyncio.run(run_scenario())
