"""The route commands, run through the command line's entry point."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import sync_playwright

from mobility import RouteModel
from mobility.network.io import write_network
from mobility.tables.columns import to_ragged


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, city, city_tables, route_model):
    directory = tmp_path_factory.mktemp("routes")
    write_network(city, directory / "network")
    route_model.save(directory / "model")
    routes = city_tables[0].sort_by("start_time")
    edges = to_ragged(routes["edges"])
    queries = {"origin_edge": edges.first_values, "destination_edge": edges.last_values, "time": routes["start_time"]}
    tables = {
        "routes": routes,
        "test": routes[1700:],
        "gps": city_tables[1],
        "queries": pa.table({"query_id": routes["trip_id"], **queries}),
    }
    for name, table in tables.items():
        pq.write_table(table, directory / f"{name}.parquet")
    (directory / "quick.yaml").write_text("hidden: [16]\nloop: {epochs: 3, mixed_precision: false}\n")
    return directory


def test_predict_matches_the_python_api(run_command, work_directory, route_model):
    assert "2,000 ok" in run_command("routes predict model --queries queries.parquet --out predicted")
    expected = route_model.predict(pq.read_table(work_directory / "queries.parquet"))
    assert (
        pq.read_table(work_directory / "predicted", columns=expected.column_names).to_pylist() == expected.to_pylist()
    )
    run_command("routes predict model --queries queries.parquet --out greedy.geojson --search greedy")
    features = json.loads((work_directory / "greedy.geojson").read_text())["features"]
    assert {(feature["geometry"]["type"], feature["properties"]["method"]) for feature in features} == {
        ("LineString", "greedy")
    }


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ("query_id,origin_edge,destination_edge\n1,-1,-2\n", "no query has a route (0 ok, 1 unknown_edge)"),
        ("query_id,origin_lon,origin_lat,destination_lon,destination_lat\n1,100.5,1.5,100.6,1.5\n", "another city"),
    ],
)
def test_a_run_with_no_result_fails_and_keeps_the_previous_output(run_command, work_directory, queries, message):
    run_command("routes predict model --queries queries.parquet --out kept.csv")
    previous = (work_directory / "kept.csv").read_bytes()
    (work_directory / "unanswerable.csv").write_text(queries)
    assert message in run_command("routes predict model --queries unanswerable.csv --out kept.csv", exit_code=2)
    assert (work_directory / "kept.csv").read_bytes() == previous


def test_evaluate_writes_metrics_and_warns_of_trips_seen_in_training(run_command, work_directory):
    output = run_command("routes evaluate model --routes test.parquet --out scores")
    metrics = json.loads((work_directory / "scores/metrics.json").read_text())
    assert f"{metrics['methods']['turn_frequencies']['f1']:.1f}" in output
    assert (metrics["trips"], "overestimate" in output) == (300, False)
    assert "trained on 1,200 of these 2,000" in run_command(
        "routes evaluate model --routes routes.parquet --out scores"
    )


def test_evaluate_scores_recovery(run_command, work_directory):
    run_command("routes evaluate model --gps gps.parquet --routes test.parquet --intervals 60 --out recovery")
    assert json.loads((work_directory / "recovery/metrics.json").read_text())["trips"] == 300


def test_simulate_writes_routes_and_gps_marked_as_simulated(run_command, work_directory):
    assert "50 simulated trips" in run_command("simulate routes --network network --trips 50 --out simulated")
    for name in ("routes", "gps"):
        assert pd.read_parquet(work_directory / f"simulated/{name}.parquet")["trip_id"].nunique() == 50
        assert pq.read_schema(work_directory / f"simulated/{name}.parquet").metadata[b"simulated"] == b"true"


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("routes predict network --queries queries.parquet --out x", "not a model"),
        ("routes predict model --queries routes.parquet --out x", "routes.parquet lacks `origin_edge`"),
        ("routes predict model --queries queries.parquet --out queries.parquet", "would replace the input"),
        ("routes predict model --queries queries.parquet --out model", "would replace the input"),
        ("routes evaluate model --out x", "Give --routes"),
        ("routes train --network network --out x", "either --routes or --gps"),
        ("routes train --network network --routes routes.parquet --out network", "would replace the input"),
        ("routes train --network model --routes routes.parquet --out network", "did not write"),
        ("routes train --network nowhere --routes routes.parquet --out x", "no such file"),
        ("simulate routes --network network --trips 5 --out x --config quick.yaml", "hidden: Extra inputs"),
    ],
)
def test_invalid_input_exits_with_2_and_one_message(run_command, work_directory, command_line, message):
    output = run_command(command_line, exit_code=2)
    assert message in output
    assert output.count("\n") == 1
    assert not (work_directory / "x").exists()


@pytest.mark.browser
def test_the_report_embeds_its_figures_escapes_text_and_fits_a_phone(run_command, work_directory):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    shutil.copy(work_directory / "test.parquet", work_directory / "<i>.parquet")
    run_command("routes evaluate model --routes <i>.parquet --out shown")
    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.goto((work_directory / "shown/report.html").as_uri())
        content, width = page.content(), page.evaluate("document.documentElement.scrollWidth")
    assert width == 360
    assert "Routes from &lt;i&gt;.parquet" in content
    assert re.findall(r'(?:src|href)="(.{14})', content) == ["data:image/png"] * 8


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
class TestOnRay:
    def test_predict_and_evaluate_match_one_process(self, run_command, work_directory, route_model):
        queries = pa.concat_tables([pq.read_table(work_directory / "queries.parquet")] * 25)
        queries = queries.set_column(0, "query_id", pa.array(np.arange(queries.num_rows)))
        pq.write_table(queries, work_directory / "many.parquet")
        run_command("routes predict model --queries many.parquet --out many-out.parquet --workers 2")
        expected = route_model.predict(queries).to_pandas()
        assert pd.read_parquet(work_directory / "many-out.parquet", columns=list(expected)).equals(expected)
        run_command("routes evaluate model --routes test.parquet --out local")
        run_command("routes evaluate model --routes test.parquet --out ray-workers --workers 2")
        assert (work_directory / "local/metrics.json").read_text() == (
            work_directory / "ray-workers/metrics.json"
        ).read_text()

    def test_an_input_error_on_a_worker_is_reported_without_a_traceback(self, run_command, work_directory):
        table = pq.read_table(work_directory / "queries.parquet")
        pq.write_table(table.set_column(3, "time", pa.repeat("noon", table.num_rows)), work_directory / "bad.parquet")
        output = run_command("routes predict model --queries bad.parquet --out x --workers 1", exit_code=2)
        assert "bad.parquet, column `time`, row 1: 'noon'" in output
        assert "Traceback" not in output

    def test_two_workers_reach_one_workers_accuracy(self, run_command, work_directory):
        (work_directory / "same.yaml").write_text(
            "dropout: 0\ncut_share: 0\n" + (work_directory / "quick.yaml").read_text()
        )
        train = "routes train --network network --routes routes.parquet --valid test.parquet --config same.yaml"
        assert "Epoch 3/3" in run_command(f"{train} --out one --workers 1")
        run_command(f"{train} --out two --workers 2")
        one_worker, two_workers = (RouteModel.load(work_directory / name).manifest for name in ("one", "two"))
        for one_worker_epoch, two_worker_epoch in zip(one_worker["history"], two_workers["history"], strict=True):
            assert two_worker_epoch["valid_loss"] == pytest.approx(one_worker_epoch["valid_loss"], rel=0.005)
        assert two_workers["metrics"]["validation_f1"] == pytest.approx(one_worker["metrics"]["validation_f1"], abs=0.5)
        assert not list(work_directory.glob(".*"))
