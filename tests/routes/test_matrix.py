"""Matrices, against `predict`."""

import math
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from mobility import InputError, RouteModel
from mobility.cli.main import app
from mobility.errors import CoordinateError
from mobility.network.legs import interpolate_positions
from mobility.routes.matrix.tables import POINTS, prepare_matrix
from mobility.tables.conformance import conform_table
from tests.routes.test_conditions import NOW_S, build_live_traffic, get_busiest_rows


def sample_points(network, count, seed=0):
    rng = np.random.default_rng(seed)
    lon, lat, _ = interpolate_positions(network, rng.integers(network.edges.num_rows, size=count), rng.random(count))
    return pd.DataFrame({"lon": lon + rng.normal(0, 2e-5, count), "lat": lat})


def predict_cells(model, origins, destinations, **columns):
    pairs = origins.add_prefix("origin_").merge(destinations.add_prefix("destination_"), "cross")
    return model.predict(pairs.assign(query_id=pairs.index, **columns)).to_pandas()


def assert_close_to_predict(matrix, routes, min_share):
    for name, cells in matrix._asdict().items():
        actual, expected = cells.ravel(), routes[name].to_numpy()
        assert (np.isnan(actual) == np.isnan(expected)).all()
        assert np.nanmedian(np.abs(actual - expected) / np.maximum(expected, 1)) < 0.05
    assert np.isclose(matrix.length_m.ravel(), routes["length_m"], atol=0.1, equal_nan=True).mean() > min_share


@pytest.fixture(params=["city", "restrictions", "degenerate edges", "format 2"])
def model(request, train_on_random_network):
    if request.param == "format 2":
        return RouteModel.load(Path(__file__).parents[1] / "released/format-2/routes")
    if request.param == "degenerate edges":
        return train_on_random_network(1, "default").model
    return request.getfixturevalue("route_model" if request.param == "city" else "restricted_model")


def test_cells_agree_with_predict_and_the_diagonal_is_zero(model):
    points = sample_points(model.network, 35)
    matrix = model.compute_matrix(points)
    assert not np.diagonal(matrix, axis1=1, axis2=2).any()
    assert_close_to_predict(matrix, predict_cells(model, points, points), 0.6)


def test_near_points_on_one_road_are_joined_directly(city, route_model):
    edges = np.arange(0, city.edge_count, 9)
    ends = [interpolate_positions(city, edges, np.full(len(edges), fraction)) for fraction in (0.4, 0.6)]
    matrix = route_model.compute_matrix(*({"lon": end.lon, "lat": end.lat} for end in ends))
    assert matrix.length_m.diagonal() == pytest.approx(0.2 * city.length_m[edges], abs=0.1)


@pytest.mark.parametrize("speed_kph", [None, 2.0, 150.0])
def test_reports_change_the_cells_that_meet_them_as_they_change_predict(restricted_model, speed_kph):
    points, rows = sample_points(restricted_model.network, 30), get_busiest_rows(restricted_model, 4)
    model = build_live_traffic(restricted_model, *((row, speed_kph, None, None) for row in rows)).get_model(
        NOW_S, NOW_S
    )
    before, after = (each.compute_matrix(points) for each in (restricted_model, model))
    old_routes, new_routes = (predict_cells(each, points, points) for each in (restricted_model, model))
    was_equal = np.isclose(before.length_m.ravel(), old_routes["length_m"], atol=0.01)
    is_met = old_routes["edges"].map(lambda edges: np.isin(edges, rows).any()).to_numpy()
    assert (was_equal & is_met).sum() > 30
    assert ((before.duration_s != after.duration_s).ravel() == is_met)[was_equal & (before.length_m.ravel() > 0)].all()
    for name, cells in after._asdict().items():
        assert np.nanmedian(np.abs(cells.ravel() / new_routes[name] - 1)[is_met]) < 0.05


@settings(derandomize=True, deadline=None, database=None, max_examples=8)
@given(start=st.integers(0, 40), size=st.integers(0, 20))
def test_a_cell_does_not_depend_on_its_slice(city, route_model, start, size):
    points = conform_table(sample_points(city, 40), POINTS)
    builder = prepare_matrix(route_model.close_edges(get_busiest_rows(route_model, 3)), points, points, math.nan)
    expected = np.array(builder.compute_rows(0, 40))[:, start : start + size]
    np.testing.assert_array_equal(builder.compute_rows(start, start + size), expected)


@pytest.mark.parametrize("time", ["2024-01-03T08:10:00Z", pd.Timestamp("2024-01-03T09:10+01:00"), 1704269400])
def test_the_departure_is_read_like_a_query_time(city, route_model, time):
    points = sample_points(city, 12)
    matrix = route_model.compute_matrix(points, time=time)
    assert_close_to_predict(matrix, predict_cells(route_model, points, points, time=1704269400), 0.6)
    assert matrix.duration_s.sum() > 1.02 * route_model.compute_matrix(points, time=1704250000).duration_s.sum()


def test_unusable_points_give_nan_and_bad_input_is_refused(city, route_model):
    points = sample_points(city, 4)
    points.loc[1, "lon"], points.loc[2, "lat"] = np.nan, 41.0
    is_usable = np.array([True, False, False, True])
    assert (np.isfinite(route_model.compute_matrix(points)) == np.outer(is_usable, is_usable)).all()
    assert route_model.compute_matrix(points, points[:0]).length_m.shape == (4, 0)
    assert route_model.compute_matrix(points[:0], points).length_m.shape == (0, 4)
    with pytest.raises(CoordinateError, match=r"destinations.*swapped"):
        route_model.compute_matrix(points, points.set_axis(["lat", "lon"], axis=1))
    with pytest.raises(InputError, match="time"):
        route_model.compute_matrix(points, time="soon")
    with pytest.raises(InputError, match="exceeds"):
        route_model.compute_matrix(pa.table({"lon": np.zeros(20_000), "lat": np.zeros(20_000)}))


def test_the_commands_give_the_answers_of_python(city, route_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    origins, destinations, closed = sample_points(city, 5), sample_points(city, 7, 1), get_busiest_rows(route_model, 20)
    origins.loc[4, "lat"] = 41.0
    route_model.save("model")
    origins.assign(point_id=list("abcde")).to_csv("origins.csv", index=False)
    destinations.to_parquet("destinations.parquet")
    pd.DataFrame({"edge_id": closed}).to_csv("closed.csv", index=False)
    queries = origins.add_prefix("origin_").join(destinations.add_prefix("destination_")).assign(query_id=range(5))
    queries.to_parquet("queries.parquet")
    for arguments in (
        "matrix model --origins origins.csv --destinations destinations.parquet --time 2024-01-03T08:10 --zone UTC",
        "predict model --queries queries.parquet",
    ):
        options = "--closed-edges", "closed.csv", "--out", f"{arguments.split()[0]}.parquet"
        assert CliRunner().invoke(app, ["routes", *arguments.split(), *options], catch_exceptions=False).exit_code == 0
    expected = route_model.compute_matrix(origins, destinations, "2024-01-03T08:10Z", closed_edges=closed)
    written = pd.read_parquet("matrix.parquet")
    assert list(zip(written["origin_id"], written["destination_id"], strict=True)) == list(product("abcde", range(7)))
    np.testing.assert_allclose(written[["duration_s", "length_m"]].T, np.reshape(expected, (2, -1)), rtol=1e-6)
    routes = route_model.predict(queries, closed_edges=closed)["edges"]
    assert pq.read_table("predict.parquet")["edges"].to_pylist() == routes.to_pylist()
    assert routes != route_model.predict(queries)["edges"]
