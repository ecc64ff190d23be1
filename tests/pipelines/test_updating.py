"""`routes migrate`, `routes update` and `routes evaluate --baseline`, through the command line's entry point."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from mobility import Matcher, RouteModel, evaluate_route_model, read_table
from mobility.network.io import write_network
from mobility.network.migration.fingerprint import get_network_fingerprint
from mobility.routes.search.scoring import Blend
from tests.map_edits import edit_network

REMOVED_ROWS = (100, 300)


@pytest.fixture(scope="module")
def edited(city):
    return edit_network(city, split_fraction=0.1, removed_rows=REMOVED_ROWS)


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, city, city_tables, route_model, edited):
    directory = tmp_path_factory.mktemp("updating")
    route_model.save(directory / "model")
    write_network(edited.network, directory / "new-network")
    routes, gps = city_tables
    pq.write_table(routes.sort_by("start_time")[1700:], directory / "test.parquet")
    pq.write_table(Matcher(city).match(gps[:3000]), directory / "recovered.parquet")
    return directory


@pytest.mark.parametrize("out", ["migrated.csv", "migrated.geojson", "migrated"])
def test_migrated_routes_keep_their_times_and_are_refused_on_the_old_network(run_command, work_directory, edited, out):
    output = run_command(f"routes migrate --routes recovered.parquet --from model --to new-network --out {out}")
    old = read_table(work_directory / "recovered.parquet", "routes").to_pandas()
    new = read_table(work_directory / out, "routes").to_pandas()
    survives = old["edges"].map(lambda edges: len(edges) > 0 and set(REMOVED_ROWS).isdisjoint(edges))
    assert f"{survives.sum()} ok" in output
    assert "road_removed" in output
    assert set(new["network_fingerprint"]) == {get_network_fingerprint(edited.network)}
    pd.testing.assert_frame_equal(
        new[["trip_id", "start_time", "end_time"]], old[["trip_id", "start_time", "end_time"]], check_dtype=False
    )
    for before, after in zip(old[survives].itertuples(), new[survives].itertuples(), strict=True):
        entry_s = dict(zip(after.edges, after.entry_times, strict=True))
        actual = [entry_s[edited.edge_ids[edge][0]] for edge in before.edges[1:]]
        np.testing.assert_allclose(actual, before.entry_times[1:], rtol=0, atol=2e-3)
    assert "routes migrate" in run_command(f"routes evaluate model --routes {out} --out refused", exit_code=2)


def test_a_baseline_that_is_better_fails_the_job_after_the_report_is_written(run_command, work_directory, route_model):
    # Without the learned costs, a briefly trained network predicts worse routes.
    worse = replace(route_model, blend=Blend(1.0, 0.0))
    worse.save(work_directory / "worse")
    command = "routes evaluate worse --routes test.parquet --baseline model --out compared --fail-if-worse"
    command += " --observations test.parquet"
    assert "300 of 300 routes scored" in run_command(command, exit_code=3)
    metrics = json.loads((work_directory / "compared/metrics.json").read_text())
    routes = pd.read_parquet(work_directory / "test.parquet")
    assert metrics == evaluate_route_model(worse, routes, baseline=route_model, observations=routes)
    assert metrics["traffic"]["trips_with_observations"] > 0
    comparison = metrics["baseline"]["comparisons"]["edge_queries"]
    expected = evaluate_route_model(route_model, work_directory / "test.parquet", baseline=route_model)
    assert comparison["baseline_f1"] == pytest.approx(expected["methods"]["model"]["f1"])
    assert expected["baseline"]["comparisons"]["edge_queries"]["difference_high"] == pytest.approx(0, abs=1e-9)
    page = (work_directory / "compared/report.html").read_text()
    assert all(title in page for title in ("Against the baseline", "Travel times", "What observed traffic adds"))
    run_command(f"{command} --tolerance {-comparison['difference']}")


def test_an_update_takes_a_new_map_and_gps_at_once(run_command, work_directory, city_tables, route_model, edited):
    routes, gps = (table.to_pandas() for table in city_tables)
    gps[gps["trip_id"].isin(routes.nlargest(60, "start_time")["trip_id"])].to_parquet(work_directory / "gps.parquet")
    run_command("routes update model --network new-network --gps gps.parquet --half-life-days 5 --out updated")
    updated = RouteModel.load(work_directory / "updated")
    assert get_network_fingerprint(updated.network) == get_network_fingerprint(edited.network)
    [update], provenance = updated.manifest["updates"], updated.manifest["provenance"]
    assert update["network"]["edges"]["removed"] == len(REMOVED_ROWS)
    assert update["trips"]["learned"] > 50
    assert 0.2 < update["trips"]["retention"] < 0.8
    assert provenance["data_start"] == route_model.manifest["provenance"]["data_start"]
    assert provenance["data_end"] > route_model.manifest["provenance"]["data_end"]
    assert "already learned" in run_command("routes update updated --gps gps.parquet --out repeated", exit_code=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model", "Nothing to update with"),
        ("model --routes test.parquet --gps test.parquet", "not both"),
        ("model --routes test.parquet --half-life-days 0", "Invalid half-life"),
        (f"{Path(__file__).parents[1]}/released/format-3/routes --routes test.parquet", "Train it once more"),
    ],
    ids=["no-input", "two-inputs", "half-life", "old-format"],
)
def test_an_impossible_update_is_refused(run_command, work_directory, arguments, message):
    assert message in run_command(f"routes update {arguments} --out refused", exit_code=2)
    assert not (work_directory / "refused").exists()
