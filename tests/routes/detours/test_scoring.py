from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mobility import RouteModel
from tests.oracles import to_lists

# Search and scoring add the float32 terms in different orders.
LOG_PROB_TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def driven(city_tables):
    """The routes that `route_model` was neither trained nor calibrated on."""
    return city_tables[0].sort_by("start_time")[1600:]


@pytest.fixture(scope="module")
def predicted(route_model, driven):
    edges = driven["edges"].to_pylist()
    ends = {"origin_edge": [route[0] for route in edges], "destination_edge": [route[-1] for route in edges]}
    return route_model.predict(pa.table({"query_id": driven["trip_id"], **ends, "time": driven["start_time"]}))


def score_edge_lists(model, routes):
    return model.score(pd.DataFrame({"trip_id": range(len(routes)), "edges": routes})).to_pylist()


def test_a_predicted_route_scores_as_the_likely_one(route_model, driven, predicted):
    routes = pa.table({"trip_id": driven["trip_id"], "edges": predicted["edges"], "start_time": driven["start_time"]})
    scores = route_model.score(routes)
    assert scores["log_prob"].to_numpy() == pytest.approx(predicted["log_prob"].to_numpy(), abs=LOG_PROB_TOLERANCE)
    assert scores["length_m"] == scores["likely_length_m"] == predicted["length_m"]
    assert scores["deviation_index"].null_count == len(routes)
    assert not scores["detour_score"].to_numpy().any()


def test_a_driven_route_is_compared_with_the_predicted_one(route_model, driven, predicted):
    scores = route_model.score(driven).to_pylist()
    for route, likely, score in zip(driven.to_pylist(), predicted.to_pylist(), scores, strict=True):
        differences = [
            index for index, pair in enumerate(zip(route["edges"], likely["edges"], strict=False)) if pair[0] != pair[1]
        ]
        assert (score["trip_id"], score["status"]) == (route["trip_id"], "ok")
        assert score["deviation_index"] == min(differences, default=None)
        assert score["likely_length_m"] == pytest.approx(likely["length_m"])
        assert score["log_prob"] <= likely["log_prob"] + LOG_PROB_TOLERANCE
        assert score["duration_p10_s"] < score["duration_s"] < score["duration_p90_s"]


def test_a_detour_score_is_a_percentile_among_the_validation_trips(route_model, city_tables):
    scores = route_model.score(city_tables[0].sort_by("start_time")[1200:1600])["detour_score"].to_numpy()
    for percentile in (80, 90, 95):
        assert (scores > percentile).mean() == pytest.approx(1 - percentile / 100, abs=0.01)


def test_probabilities_are_calibrated_on_new_trips(route_model, driven, predicted):
    scores = route_model.score(driven)
    exact_fraction = scores["deviation_index"].null_count / len(scores)
    assert np.exp(predicted["log_prob"].to_numpy()).mean() == pytest.approx(exact_fraction, abs=0.06)


def test_calibration_changes_no_route(route_model, driven, predicted):
    ends = {
        f"{end}_edge": [route[index] for route in driven["edges"].to_pylist()]
        for end, index in (("origin", 0), ("destination", -1))
    }
    queries = pa.table({"query_id": driven["trip_id"], **ends, "time": driven["start_time"]})
    uncalibrated = route_model.replace_components(calibration=None).predict(queries)
    assert uncalibrated["edges"] == predicted["edges"]
    assert uncalibrated["log_prob"] != predicted["log_prob"]


def test_each_further_loop_raises_the_detour_score(route_model, city, predicted):
    edge_by_nodes = {pair: edge for edge, pair in enumerate(zip(city.source, city.target, strict=True))}
    route = next(
        edges
        for edges in predicted["edges"].to_pylist()
        if len(edges) > 8 and (city.target[edges[3]], city.source[edges[3]]) in edge_by_nodes
    )
    loop = [edge_by_nodes[city.target[route[3]], city.source[route[3]]], route[3]]
    scores = score_edge_lists(route_model, [route[:4] + count * loop + route[4:] for count in range(5)])
    assert {score["status"] for score in scores} == {"ok"}
    assert scores[1]["detour_score"] > 90
    for previous, score in pairwise(scores):
        assert previous["detour_score"] < score["detour_score"] < 100
        assert previous["log_prob"] > score["log_prob"] > -np.inf


def test_bad_routes_get_a_status_and_leave_the_others_unchanged(route_model, driven):
    route = driven["edges"][0].as_py()
    scores = score_edge_lists(route_model, [[], [10**9, 1], route, route[:1] + route[3:], None, route[:1]])
    assert [score["status"] for score in scores] == [
        "too_short",
        "unknown_edge",
        "ok",
        "disconnected",
        "too_short",
        "ok",
    ]
    assert all(list(scores[row].values())[2:] == [None] * 8 for row in (0, 1, 3, 4))
    assert scores[2] == score_edge_lists(route_model, [route])[0] | {"trip_id": 2}
    assert (scores[5]["log_prob"], scores[5]["detour_score"]) == (0, 0)
    assert route_model.score(driven[:0]).schema == route_model.score(driven[:1]).schema


def test_the_deviation_index_counts_repeated_edges(route_model, driven):
    routes = driven["edges"].to_pylist()
    plain, doubled = (
        score_edge_lists(route_model, [np.repeat(route, count).tolist() for route in routes]) for count in (1, 2)
    )
    assert [score["deviation_index"] for score in doubled] == [
        score["deviation_index"] and 2 * score["deviation_index"] for score in plain
    ]
    assert any(score["deviation_index"] for score in plain)


def test_a_forbidden_turn_has_no_probability_but_a_detour_score(restricted_model, restricted_city, restricted_tables):
    paths = [
        restricted_city.edge_ids.take(np.array(path)).to_pylist() for path in to_lists(restricted_city.forbidden_paths)
    ]
    for score in score_edge_lists(restricted_model, paths):
        assert (score["status"], score["log_prob"]) == ("forbidden_turn", None)
        assert score["duration_s"] > 0
        assert (score["detour_score"] is None) == (score["likely_length_m"] is None)
    assert set(restricted_model.score(restricted_tables[0])["status"].to_pylist()) == {"ok"}


def test_a_model_of_an_earlier_format_scores_without_percentiles():
    directory = Path(__file__).parents[2] / "released" / "format-2"
    model = RouteModel.load(directory / "routes")
    predicted = model.predict(directory / "queries.parquet").to_pandas().query("status == 'ok'")
    scores = model.score(predicted.rename(columns={"query_id": "trip_id"})).to_pandas()
    assert scores.likely_length_m.notna().all()
    assert scores.duration_s.notna().all()
    assert scores[["duration_p10_s", "duration_p90_s", "detour_score"]].isna().all(axis=None)
