import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mobility import InputError, RouteModel
from tests.oracles import is_connected


def build_edge_queries(network, count=200, seed=0):
    origins, destinations = np.random.default_rng(seed).integers(network.edge_count, size=(2, count))
    ends = {"origin_edge": network.edge_ids.take(origins), "destination_edge": network.edge_ids.take(destinations)}
    return pa.table({"query_id": np.arange(count)[::-1], **ends})


def get_edge_indices(network, route):
    return network.edge_ids.find_rows(pa.array(route["edges"], network.edge_ids.ids.type))


def build_point_columns(network, edge, fraction, end):
    a, b = network.source[edge], network.target[edge]
    return {
        f"{end}_{name}": [axis[a] + fraction * (axis[b] - axis[a])]
        for name, axis in (("lon", network.lon), ("lat", network.lat))
    }


def test_node_queries_run_from_node_to_node_without_passing_either_twice(train_on_random_network):
    model = train_on_random_network(0).model
    network = model.network
    origins, destinations = np.divmod(np.arange(network.node_count**2), network.node_count)
    ends = {"origin_node": network.node_ids.take(origins), "destination_node": network.node_ids.take(destinations)}
    routes = model.predict(pa.table({"query_id": origins, **ends})).to_pylist()
    reaches = np.eye(network.node_count, dtype=bool)
    reaches[network.source, network.target] = True
    reaches = np.linalg.matrix_power(reaches, network.node_count)
    for origin, destination, route in zip(origins, destinations, routes, strict=True):
        assert route["status"] == ("ok" if reaches[origin, destination] else "unreachable")
        if origin == destination:
            assert (route["edges"], route["length_m"]) == ([], 0)
        elif route["status"] == "ok":
            rows = get_edge_indices(network, route)
            assert is_connected(network, rows)
            assert (network.source[rows[0]], network.target[rows[-1]]) == (origin, destination)
            assert origin not in network.target[rows]
            assert destination not in network.source[rows]


def test_points_on_one_road_choose_its_direction_or_go_round_the_block(city, route_model):
    pairs = list(zip(city.source, city.target, strict=True))
    two_way = next(edge for edge, (a, b) in enumerate(pairs) if (b, a) in pairs)
    one_way = [edge for edge, (a, b) in enumerate(pairs) if (b, a) not in pairs][8]

    def predict_edges(edge, start, stop):
        query = {
            "query_id": [0],
            **build_point_columns(city, edge, start, "origin"),
            **build_point_columns(city, edge, stop, "destination"),
        }
        return route_model.predict(pa.table(query))["edges"][0].as_py()

    assert predict_edges(two_way, 0.3, 0.7) == [two_way]
    assert predict_edges(two_way, 0.7, 0.3) == [pairs.index(pairs[two_way][::-1])]
    assert predict_edges(one_way, 0.3, 0.7) == [one_way]
    lap = predict_edges(one_way, 0.7, 0.3)
    assert lap[0] == lap[-1] == one_way
    assert len(lap) >= 5
    assert is_connected(city, lap)


def test_an_invalid_query_gets_its_status_and_affects_no_other(city, route_model):
    point = {"origin_lon": city.lon[20], "origin_lat": city.lat[20]}
    cases = [
        ({"origin_edge": 0, "destination_edge": 50}, "ok"),
        ({"origin_edge": -5, "destination_edge": 50}, "unknown_edge"),
        ({"origin_node": 20, "destination_node": 10**6}, "unknown_node"),
        ({**point, "destination_node": 100}, "ok"),
        ({**point, "origin_lat": city.lat[20] + 1, "destination_node": 100}, "off_network"),
        ({**point, "origin_lat": 95.0, "destination_node": 100}, "invalid_coordinates"),
        ({"origin_lon": city.lon[20], "destination_node": 100}, "invalid_coordinates"),
        ({"origin_edge": 0}, "missing_endpoint"),
        ({"origin_node": 20, "destination_node": 100}, "ok"),
    ]
    frame = pd.DataFrame([query for query, _ in cases]).assign(query_id=list("abcdefghi"))
    routes = route_model.predict(frame)
    assert routes["status"].to_pylist() == [status for _, status in cases]
    assert city.source[routes["edges"][3][0].as_py()] == city.source[routes["edges"][8][0].as_py()] == 20
    assert route_model.predict(frame[:0]).schema == routes.schema


def test_a_table_that_is_not_queries_is_refused(route_model):
    with pytest.raises(InputError, match="`destination_edge` or `destination_node` or"):
        route_model.predict(pa.table({"query_id": [1], "origin_edge": [1]}))
    with pytest.raises(InputError, match="'exact' or 'greedy'"):
        route_model.predict(build_edge_queries(route_model.network), search="fast")


def test_the_rush_hour_takes_longer_than_the_night(city, route_model):
    queries = build_edge_queries(city).to_pandas()
    rush_s, night_s = (
        np.nansum(route_model.predict(queries.assign(time=time))["duration_s"])
        for time in ("2025-03-04T08:15:00Z", "2025-03-04T03:15:00+01:00")
    )
    assert rush_s > 1.3 * night_s


def test_saving_pickling_and_threads_change_no_answer(city, route_model, tmp_path):
    queries = build_edge_queries(city, 3000)
    expected = route_model.predict(queries)
    route_model.save(tmp_path / "model")
    loaded = RouteModel.load(tmp_path / "model")
    assert {file.suffix for file in (tmp_path / "model").rglob("*.*")} == {".json", ".safetensors", ".parquet"}
    assert pickle.loads(pickle.dumps(loaded)).predict(queries) == expected
    with ThreadPoolExecutor(4) as threads:
        assert all(routes == expected for routes in threads.map(loaded.predict, [queries] * 8))


def test_prediction_imports_neither_ray_nor_torch(route_model, tmp_path):
    route_model.save(tmp_path / "model")
    program = (
        "import sys, mobility; model = mobility.RouteModel.load(sys.argv[1]);"
        "print(model.predict({'query_id': [1], 'origin_edge': [0], 'destination_edge': [50]})['status'][0],"
        "{'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "model"], text=True) == "ok set()\n"


def test_a_damaged_or_newer_model_is_refused(route_model, tmp_path):
    with pytest.raises(InputError, match="not a model"):
        RouteModel.load(tmp_path)
    route_model.save(tmp_path)
    weights, manifest = next(tmp_path.glob("weights.*")), tmp_path / "manifest.json"
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(InputError, match=r"weights\..*safetensors.*checksum differs"):
        RouteModel.load(tmp_path)
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    with pytest.raises(InputError, match="format 99"):
        RouteModel.load(tmp_path)
