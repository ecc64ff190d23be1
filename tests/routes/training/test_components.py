import threading

import numpy as np
import pyarrow as pa
import pytest

from mobility import Network, RouteModel
from mobility.execution.local import LocalExecutor
from mobility.routes.search.mlp import compress_weights
from mobility.routes.settings import RouteSettings
from mobility.routes.training import components, trip_partitions
from mobility.routes.training.components import continue_training, export_components
from mobility.routes.training.road_classes import list_road_classes, look_up_road_classes
from mobility.routes.training.state import transfer_state
from mobility.routes.training.trip_partitions import (
    sample_trips,
    split_partitions_by_time,
    store_trips,
    sum_usage,
)
from mobility.routes.trips import Trips
from mobility.routes.usage import count_usage, fade_usage
from mobility.storage.fingerprints import compute_fingerprint
from tests.oracles import split_by_time

EXECUTOR = LocalExecutor(device="cpu")


def get_settings(model):
    return RouteSettings.model_validate(model.manifest["settings"])


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_stored_state_exports_the_models_own_components(train_on_random_network, preset, tmp_path):
    train_on_random_network(2, preset).model.save(tmp_path / "model")
    model = RouteModel.load(tmp_path / "model")
    weights, costs, _ = export_components(model.network, model.trainable_state, get_settings(model), EXECUTOR)
    assert compute_fingerprint([weights, costs]) == compute_fingerprint([compress_weights(model.weights), model.costs])


def test_a_state_moves_to_a_renumbered_network_without_changing_a_cost_or_a_vector(route_model):
    old, rng = route_model.network, np.random.default_rng(0)
    rows, nodes = rng.permutation(old.edges.num_rows), rng.permutation(old.node_count)
    new = Network(old.nodes.take(nodes), old.edges.take(rows))
    turns = old.find_turns(rows[new.turns.source], rows[new.turns.target])
    state = transfer_state(route_model.trainable_state, new, rows, nodes, turns)
    weights, costs, _ = export_components(new, state, get_settings(route_model), EXECUTOR)
    assert costs.turns == pytest.approx(route_model.costs.turns[turns], rel=1e-5)
    expected = route_model.weights[1][rows].astype(np.float32)
    assert np.abs(weights[1] - expected).max() <= 0.01 * np.abs(expected).max()


def test_road_class_codes_do_not_depend_on_a_later_maps_frequencies(city):
    def relabel(labels):
        edges = city.edges.select(["edge_id", "source", "target"])
        return Network(city.nodes, edges.append_column("highway", pa.array(np.resize(labels, len(edges)))))

    labels = list_road_classes(relabel(["service", "primary", "primary"]))
    assert labels == ("primary", "service")
    codes = look_up_road_classes(relabel(["service", "service", "primary", "living_street", "trunk"]), labels)
    # The last two are new, and get the codes of the classes of the nearest speed.
    assert codes[:5].tolist() == [1, 1, 0, 1, 0]
    assert (look_up_road_classes(relabel(["trunk"]), tuple(map(str, range(15)))) == 15).all()


def test_new_trips_move_the_costs_less_the_more_old_evidence_is_retained(train_on_random_network):
    model, _, _, trips = train_on_random_network(0)
    new_trips, changes = store_trips(trips.take(np.arange(180, 200)), EXECUTOR), []
    for retention in (1, 0.01):
        updated = continue_training(model, new_trips, get_settings(model), EXECUTOR, retention)
        changes.append(np.abs(np.log(updated.costs.turns / model.costs.turns)).mean())
        assert updated.usage.origins.sum() == pytest.approx(150 * retention + 20, abs=4)
        assert len(updated.usage.trip_keys) == 170
        assert not np.array_equal(*(each.trainable_state.weights["output_layer.weight"] for each in (model, updated)))
    assert 0 < changes[0] < 0.9 * changes[1]


def test_fading_keeps_the_expected_total_of_small_counts(route_model):
    usage = route_model.usage._replace(turns=np.ones(10_000, np.int32))
    assert fade_usage(usage, 0.9, 0).turns.mean() == pytest.approx(0.9, abs=0.02)


def test_partitioned_trips_give_the_splits_samples_and_counts_of_whole_ones(city, city_trips, monkeypatch):
    monkeypatch.setattr(trip_partitions, "PARTITION_TRIP_COUNT", 170)
    partitions = store_trips(city_trips, EXECUTOR)
    assert len(partitions) > 4
    for split, expected in zip(split_partitions_by_time(partitions, EXECUTOR), split_by_time(city_trips), strict=True):
        assert sorted(Trips.concatenate(split.values).keys) == sorted(expected.keys)
    assert compute_fingerprint(sample_trips(partitions, 3, EXECUTOR)) == compute_fingerprint(city_trips.sample(3))
    usage = sum_usage(EXECUTOR.broadcast(city), partitions)
    assert compute_fingerprint(usage) == compute_fingerprint(count_usage(city, city_trips))


def test_a_failed_training_stops_the_thread_that_learns_the_costs(train_on_random_network, monkeypatch):
    model, _, _, trips = train_on_random_network(0)
    executor, thread_count = LocalExecutor(), threading.active_count()
    # A run of this many steps would not end.
    monkeypatch.setattr(components, "STEP_COUNT", 10**9)
    monkeypatch.setattr("mobility.routes.training.turn_costs._MIN_STEP_COUNT", 10**9)
    monkeypatch.setattr(executor, "train", lambda task, loop, datasets, on_start: on_start() and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        continue_training(model, store_trips(trips, executor), get_settings(model), executor, 1.0)
    assert threading.active_count() == thread_count
