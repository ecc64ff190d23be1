from dataclasses import replace

import numpy as np
import pytest

from mobility import Network, read_network
from mobility.execution.local import LocalExecutor
from mobility.routes.evaluation.scores import average_scores, score_trips, summarize_scores
from mobility.routes.settings import PRESETS, RouteSettings
from mobility.routes.training.stages import train_route_model
from mobility.routes.trips import Trips, split_rows_by_time, validate_routes
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from mobility.tables.source import read_table
from tests.oracles import split_by_time

FAST_SETTINGS = RouteSettings(hidden=(16,), anchors=8).replace_values({"loop": {"epochs": 2}})


def test_the_model_beats_every_baseline_on_simulated_trips(route_model, city_trips):
    train, _, test = split_by_time(city_trips)
    metrics = summarize_scores(score_trips(route_model, test))
    f1 = {method: scores["f1"] for method, scores in metrics["methods"].items()}
    assert f1["model"] > max(f1["shortest_path"], f1["quickest_path"], f1["turn_frequencies"]) + 2
    assert f1["network_alone"] > f1["shortest_path"] + 5
    assert metrics["methods"]["model"]["reachability"] == 100
    assert metrics["methods"]["model"]["reachability_distance_m"] == 0
    for grouping in ("by_length", "by_popularity"):
        assert sum(group["trips"] for group in metrics[grouping]) == len(test)
    assert metrics["trips_seen_in_training"] == 0
    assert summarize_scores(score_trips(route_model, train.sample(20)))["trips_seen_in_training"] == 20


def test_test_figures_come_from_a_model_that_saw_no_test_trip_and_the_saved_one_saw_all(city, city_trips):
    trips = city_trips.sample(300)
    train, valid, test = (trips.take(np.sort(rows)) for rows in split_rows_by_time(trips.start_s))
    final_model, scored_model = (
        train_route_model(city, trips, None, FAST_SETTINGS),
        train_route_model(city, train, valid, FAST_SETTINGS),
    )
    assert final_model.manifest["metrics"]["test"] == average_scores(score_trips(scored_model, test))
    assert (final_model.usage.origins.sum(), scored_model.usage.origins.sum()) == (300, 180)
    assert "newest 40%" in final_model.manifest["learned_from"]
    assert final_model.manifest["data_fingerprint"] != scored_model.manifest["data_fingerprint"]
    assert scored_model.traffic.slots.max() * 600 <= train.end_s.max() + 3600


@pytest.mark.parametrize(("max_turns", "expected_count"), [(None, 100), (1000, 40)])
def test_on_large_inputs_neuromlr_continues_on_the_newest_trips_alone(city, city_trips, max_turns, expected_count):
    class RecordingExecutor(LocalExecutor):
        def train(self, task, settings, datasets, on_start):
            trip_counts.append(sum(map(len, datasets["train"].values)))
            return super().train(task, settings, datasets, on_start)

    trip_counts, settings = [], FAST_SETTINGS.replace_values({"max_turns": max_turns})
    model = train_route_model(city, city_trips.sample(100), None, settings, RecordingExecutor())
    assert trip_counts == [60, expected_count]
    assert model.usage.origins.sum() == 100


def test_routes_without_times_train_without_traffic_and_use_road_speeds(city, city_trips):
    trips = city_trips.sample(100)
    untimed = replace(trips, start_s=trips.start_s * np.nan, end_s=trips.end_s * np.nan)
    model = train_route_model(city, untimed, untimed, FAST_SETTINGS)
    route = model.predict({"query_id": [0], "origin_edge": [0], "destination_edge": [90], "time": [1.7e9]})
    assert model.traffic.width == 0
    assert route["duration_s"][0].as_py() == pytest.approx(city.free_flow_time_s[route["edges"][0].as_py()].sum())


@pytest.mark.parametrize("preset", PRESETS)
def test_a_road_with_no_choices_and_five_trips_still_trains(preset):
    ring = {"edge_id": range(8), "source": range(8), "target": [*range(1, 8), 0]}
    network = Network({"node_id": range(8), "lon": np.arange(8) / 1e3, "lat": np.arange(8) % 2 / 1e3}, ring)
    routes = {"trip_id": range(5), "edges": [list(range(6))] * 5, "start_time": [0] * 5, "end_time": [60] * 5}
    trips = Trips.from_table(validate_routes(network, conform_table(routes, ROUTES), 2))
    model = train_route_model(network, trips, None, PRESETS[preset].replace_values({"loop": {"epochs": 1}}))
    route = model.predict({"query_id": [0], "origin_edge": [6], "destination_edge": [1]}).to_pylist()[0]
    assert (route["edges"], route["log_prob"]) == ([6, 7, 0, 1], 0)


def test_accuracy_on_chengdu_stays_above_a_floor(real_data):
    network = read_network(real_data / "chengdu/network")
    train, valid = (
        Trips.from_table(validate_routes(network, read_table(real_data / f"chengdu/routes/{name}.parquet", ROUTES), 2))
        for name in ("train", "valid")
    )
    assert train_route_model(network, train, valid.sample(800), FAST_SETTINGS).manifest["metrics"]["validation_f1"] > 92
