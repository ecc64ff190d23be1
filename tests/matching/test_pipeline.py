"""`routes recover`, and the scoring of recovery."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import mobility
from mobility import InputError, Network
from mobility.cli.main import app
from mobility.matching.matcher import Matcher
from mobility.matching.settings import RecoverySettings
from mobility.network.io import write_network
from mobility.pipelines.recover import RecoveryRun
from mobility.pipelines.recovery_evaluation import evaluate_recovery_sample
from mobility.reports.page import render_page
from mobility.routes.trips import RouteStatus, validate_routes
from mobility.tables.schemas import GPS, ROUTES
from mobility.tables.source import Source, read_table
from mobility.tables.time_zones import get_time_zone
from tests.matching.conftest import train_small_model
from tests.matching.synthetic_networks import CORNERS, ROUTE, sample_polyline


def run_recover(*arguments):
    result = CliRunner().invoke(app, ["routes", "recover", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def inputs(tmp_path, town):
    """Options for a feed with a whole trip, a split one, a lone fix and a trip off the map."""
    traces = {
        "=whole": np.repeat(sample_polyline(CORNERS), [2] + [1] * 24, axis=0),
        "split": sample_polyline([(200, 500), (200, -700), (800, -700), (800, 500)]),
        "lone": [(100, 200)],
        "lost": sample_polyline([(0, -600), (500, -600)]),
    }
    tables = [town.build_gps(points, trip_id=[name] * len(points)) for name, points in traces.items()]
    pq.write_table(pa.concat_tables([*tables, tables[0].slice(3, 1)]), tmp_path / "gps.parquet")
    write_network(town.network, tmp_path / "network")
    return "--gps", tmp_path / "gps.parquet", "--network", tmp_path / "network"


def test_the_output_directory_holds_routes_a_summary_that_adds_up_and_a_report(tmp_path, inputs):
    printed = run_recover(*inputs, "--out", tmp_path / "out", "--fixes", tmp_path / "fixes.csv")
    routes, fixes = pd.read_parquet(tmp_path / "out"), pd.read_csv(tmp_path / "fixes.csv")
    summary = json.loads((tmp_path / "out" / "_summary.json").read_text())
    assert routes["trip_id"].tolist() == ["=whole", "split", "split", "lone", "lost"]
    rejected = {"too_few_points": 1, "off_network": 1, "unreachable": 0}
    assert summary["trips"] == {"in": 4, "recovered": 2, "rejected": rejected}
    assert (summary["split_trips"], summary["routes"]) == (1, 3)
    assert fixes["row"].tolist() == list(range(1, pq.read_metadata(inputs[1]).num_rows + 1))
    counted = {"matched": summary["fixes"]["matched"], **summary["fixes"]["dropped"]}
    assert {name: count for name, count in counted.items() if count} == fixes["status"].value_counts().to_dict()
    assert (summary["fixes"]["in"], counted["duplicate"]) == (len(fixes), 1)
    assert summary["length_km"] == pytest.approx(routes["length_m"].sum() / 1000, abs=1e-3)
    conflicts = pq.read_table(tmp_path / "out" / "_map_conflicts.parquet")
    assert conflicts.select(["kind", "example_trip_id"]).to_pylist() == [
        {"kind": "missing_road", "example_trip_id": "split"}
    ]
    assert json.loads(conflicts.schema.metadata[b"geo"])["primary_column"] == "geometry"
    assert "<td>=whole</td>" in (tmp_path / "out" / "_report.html").read_text()
    assert "rejected: off_network" in printed
    assert (tmp_path / "out" / "_report.html").read_text().count("<img") == 5


def test_csv_output_is_valid_routes_input(tmp_path, town, inputs):
    run_recover(*inputs, "--out", tmp_path / "out.csv")
    routes = read_table(tmp_path / "out.csv", ROUTES)
    assert (routes["trip_id"][0].as_py(), routes["edges"][0].as_py()) == ("=whole", ROUTE)
    assert len(routes["entry_times"][0]) == len(ROUTE)
    assert validate_routes(town.network, routes, 2)["status"].to_pylist()[:3] == [RouteStatus.OK] * 3
    assert json.loads((tmp_path / "_out.csv.summary.json").read_text())["routes"] == 3


def test_geojson_with_a_model(tmp_path, town_model, inputs):
    town_model.save(tmp_path / "model")
    outputs = "--out", tmp_path / "out.geojson", "--fixes", tmp_path / "fixes.geojson"
    run_recover(*inputs[:2], "--model", tmp_path / "model", *outputs)
    routes, fixes = (json.loads(path.read_text())["features"] for path in outputs[1::2])
    assert [each["geometry"] and each["geometry"]["type"] for each in routes] == ["LineString"] * 3 + [None] * 2
    assert all((each["geometry"] is not None) == (each["properties"]["status"] == "matched") for each in fixes)


def test_input_errors_name_their_cause_and_keep_the_previous_output(tmp_path, inputs):
    out = tmp_path / "out"
    out.mkdir()
    (out / "_files.json").write_text('["old.parquet"]')
    (out / "old.parquet").write_text("old")
    gps = pq.read_table(inputs[1])
    pq.write_table(gps.rename_columns({"lon": "lat", "lat": "lon"}), tmp_path / "swapped.parquet")
    pq.write_table(gps.filter(pc.equal(gps["trip_id"], "lone")), tmp_path / "lone.parquet")
    pyarrow.csv.write_csv(gps.slice(0, 0), tmp_path / "empty.csv")
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in [
        (["--gps", tmp_path / "swapped.parquet", *inputs[2:]], r"swapped\.parquet.*be swapped"),
        (["--gps", tmp_path / "empty.csv", *inputs[2:]], "no fixes"),
        (["--gps", tmp_path / "lone.parquet", *inputs[2:]], "no route was recovered.*1 too_few_points"),
        (inputs[:2], "--network or --model"),
        ([*inputs, "--fixes", out / "fixes.csv"], "overlap"),
        ([*inputs, "--fixes", inputs[1]], "would replace the input"),
        ([*inputs, "--noise-m", "-1"], "noise_m"),
    ]:
        with pytest.raises(InputError, match=message):
            run_recover(*arguments, "--out", out)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_model_path_uses_the_model(tmp_path, town, town_model):
    town_model.save(tmp_path / "model")
    gps = town.build_gps(sample_polyline(CORNERS, 600, 5), every_s=60)
    assert (
        Matcher(f"{tmp_path}/model/").match(gps) == Matcher(town_model).match(gps) != Matcher(town.network).match(gps)
    )


def test_recovery_and_evaluation_on_a_network_with_a_forbidden_path(tmp_path, town):
    forbidden_paths = [
        json.dumps([ROUTE[2:4]]) if edge == ROUTE[1] else None for edge in town.network.edges["edge_id"].to_pylist()
    ]
    network = Network(
        town.network.nodes, town.network.edges.append_column("forbidden_paths", pa.array(forbidden_paths))
    )
    assert network.edge_count > network.unrestricted.edge_count
    model = train_small_model(network)
    model.save(tmp_path / "model")
    write_network(network, tmp_path / "network")
    pq.write_table(town.build_gps(sample_polyline(CORNERS)), tmp_path / "gps.parquet")
    for kind in ("network", "model"):
        run_recover("--gps", tmp_path / "gps.parquet", f"--{kind}", tmp_path / kind, "--out", tmp_path / "out")
        assert pq.read_table(tmp_path / "out")["edges"].to_pylist() == [ROUTE]
        assert json.loads((tmp_path / "out" / "_summary.json").read_text())["length_km"] == pytest.approx(
            1.2, abs=0.002
        )
        (conflict,) = pq.read_table(tmp_path / "out" / "_map_conflicts.parquet").to_pylist()
        assert (conflict["kind"], conflict["from_edge"], conflict["to_edge"]) == ("forbidden_turn", *ROUTE[2:4])
    pq.write_table(pa.table({"trip_id": [1], "edges": [ROUTE]}), tmp_path / "routes.parquet")
    gps, routes = Source.open(tmp_path / "gps.parquet", GPS), Source.open(tmp_path / "routes.parquet", ROUTES)
    (scores,) = evaluate_recovery_sample(model, gps, routes, [10])[0]["intervals"]
    assert (scores["network"]["f1"], scores["model"]["f1"]) == pytest.approx((100, 100), abs=0.01)


def test_a_real_gcj02_feed_is_rejected_until_it_is_declared(real_data, tmp_path):
    network, feed = real_data / "chengdu/network", real_data / "formats/chengdu_gcj02.csv"
    with pytest.raises(InputError, match="--datum gcj02"):
        Matcher(network).match(feed)
    with pytest.raises(InputError, match="--datum gcj02"):
        run_recover("--gps", feed, "--network", network, "--out", tmp_path / "out")
    _, fixes = Matcher(network).match_fixes(mobility.read_table(feed, "gps", datum="gcj02"))
    assert np.nanmedian(fixes["distance_m"].to_numpy()) < 10


@pytest.mark.ray
@pytest.mark.parametrize("kind", ["vehicles", "untimed trips"])
def test_ray_and_local_results_are_equal(tmp_path, cluster, city, city_tables, kind):
    gps = city_tables[1].slice(0, 6000).select(["trip_id", "time", "lon", "lat"])
    if kind == "vehicles":
        vehicles = pa.array([f"cab {number % 40}" for number in gps["trip_id"].to_pylist()])
        gps = gps.set_column(0, "vehicle_id", vehicles).take(np.random.default_rng(0).permutation(len(gps)))
    else:
        gps = gps.drop_columns("time")
    (tmp_path / "gps").mkdir()
    for number in range(5):
        pq.write_table(gps.slice(1200 * number, 1200), tmp_path / "gps" / f"{number}.parquet")
    write_network(city, tmp_path / "network")
    outputs = "--out", tmp_path / "out", "--fixes", tmp_path / "fixes"
    run_recover("--gps", tmp_path / "gps", "--network", tmp_path / "network", *outputs, "--workers", 2)

    routes, fixes = Matcher(city).match_fixes(gps)
    order = [("trip_id", "ascending"), ("part", "ascending")]
    assert len(routes) > 100
    assert (
        pq.read_table(tmp_path / "out").drop_columns("geometry").sort_by(order).to_pylist()
        == routes.sort_by(order).to_pylist()
    )
    assert (
        pq.read_table(tmp_path / "fixes").sort_by("row").drop_columns(["row", "geometry"]).to_pylist()
        == fixes.to_pylist()
    )
    summary = json.loads((tmp_path / "out" / "_summary.json").read_text())
    assert (summary["fixes"]["in"], summary["trips"]["in"]) == (len(gps), len(pc.unique(routes["trip_id"])))


@pytest.mark.ray
def test_ray_names_a_feed_from_another_city(tmp_path, cluster, city, inputs):
    write_network(city, tmp_path / "elsewhere")
    with pytest.raises(InputError, match="another city"):
        run_recover(*inputs[:2], "--network", tmp_path / "elsewhere", "--out", tmp_path / "out", "--workers", 1)
    assert not (tmp_path / "out").exists()


@pytest.mark.ray
def test_a_shard_is_reused_only_for_the_same_fixes_roads_and_settings(
    tmp_path, ray_executor, city, city_tables, route_model
):
    gps, saved = city_tables[1].slice(0, 3000), ray_executor.step_cache.directory

    def count_new_shards(fixes, matcher):
        before = len(saved.list_relative_paths())
        pq.write_table(fixes, tmp_path / "gps.parquet")
        run = RecoveryRun(Source.open(tmp_path / "gps.parquet", GPS), matcher, ray_executor)
        order = [("trip_id", "ascending"), ("part", "ascending")]
        routes = pa.concat_tables(chunk for chunk, _ in run.iter_chunks(lambda table: table))
        assert routes.sort_by(order) == matcher.match(fixes).sort_by(order)
        return len(saved.list_relative_paths()) - before

    assert count_new_shards(gps, Matcher(city)) == 4
    assert count_new_shards(gps, Matcher(city)) == 0
    assert count_new_shards(gps[:-1], Matcher(city)) == 1
    assert count_new_shards(gps, Matcher(city, RecoverySettings(noise_m=30))) == 4
    assert count_new_shards(gps, Matcher(route_model)) == 4


def test_scoring_against_routes_and_against_the_dense_match(tmp_path, city_tables, route_model):
    routes, gps = tmp_path / "routes.parquet", tmp_path / "gps.parquet"
    pq.write_table(city_tables[0].slice(0, 150), routes)
    pq.write_table(city_tables[1], gps)
    gps = Source.open(gps, GPS)
    metrics, sections = evaluate_recovery_sample(route_model, gps, Source.open(routes, ROUTES), [1, 120])
    dense, sparse = json.loads(json.dumps(metrics, allow_nan=False))["intervals"]
    assert metrics["trips"] == 150
    assert dense["network"]["f1"] > 98 > sparse["model"]["f1"] > sparse["network"]["f1"]
    assert "With the model" in render_page("", "", sections)

    metrics, _ = evaluate_recovery_sample(route_model, gps, None, [1])
    assert metrics["intervals"][0]["network"]["f1"] == pytest.approx(100, abs=0.01)

    pq.write_table(city_tables[0].slice(0, 1).set_column(0, "trip_id", pa.array(["nobody"])), routes)
    with pytest.raises(InputError, match="share no `trip_id`"):
        evaluate_recovery_sample(route_model, gps, Source.open(routes, ROUTES))
    with pytest.raises(InputError, match="positive"):
        evaluate_recovery_sample(route_model, gps, None, [0])


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".geojson"])
@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo", "+08:00"])
def test_output_times_keep_the_input_zone(tmp_path, town, zone, suffix):
    gps, time_type = town.build_gps(sample_polyline(CORNERS)), pa.timestamp("ms", zone)
    times = pc.multiply(gps["time"], 1000).cast(pa.int64()).cast(time_type)
    pq.write_table(gps.drop_columns("time").append_column("time", times), tmp_path / "gps.parquet")
    write_network(town.network, tmp_path / "network")
    routes_path, fixes_path = tmp_path / f"routes{suffix}", tmp_path / "fixes.parquet"
    input_options = "--gps", tmp_path / "gps.parquet", "--network", tmp_path / "network"
    run_recover(*input_options, "--out", routes_path, "--fixes", fixes_path)
    assert pq.read_table(fixes_path)["time"].equals(times)
    routes = read_table(routes_path, ROUTES)
    assert routes["start_time"][0].as_py() == routes["entry_times"][0][0].as_py() == gps["time"][0].as_py()
    for column in ("start_time", "end_time", "entry_times"):
        # Text formats keep whether a time has a zone, but not the zone's name.
        actual_zone = get_time_zone(routes.schema, column)
        assert actual_zone == zone if suffix == ".parquet" else (actual_zone is None) == (zone is None)
