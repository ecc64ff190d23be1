"""Models moved to edited maps and trained further, from Python."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from mobility import evaluate_route_model, migrate_routes, train_route_model, update_route_model
from mobility.network.subnetworks import select_edges
from mobility.routes.updating.new_trips import compute_retention
from mobility.simulation.trips import SimulationSettings, build_edge_queries, simulate_trips
from tests.map_edits import edit_network


def test_renumbering_changes_no_prediction(city, city_tables, route_model):
    edited, routes = edit_network(city), city_tables[0][:300]
    updated = update_route_model(route_model, network=edited.network)
    expected = route_model.predict(build_edge_queries(routes)).to_pandas()
    new_routes = migrate_routes(routes, city, edited.network)
    actual = updated.predict(build_edge_queries(new_routes)).to_pandas()
    assert actual["edges"].map(list).tolist() == expected["edges"].map(edited.convert_route).tolist()
    for name in ("log_prob", "duration_s"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-2, atol=1e-2)


def test_trip_counts_follow_splits(city, route_model):
    edited = edit_network(city, split_fraction=0.3)
    updated = update_route_model(route_model, network=edited.network)
    assert updated.manifest["updates"][-1]["network"]["retention"] == 1
    old, new = route_model.usage, updated.usage
    # The edited network's ids are its rows.
    for old_row, new_rows in edited.edge_ids.items():
        assert (new.edges[new_rows] == old.edges[old_row]).all()
        assert abs(new.origins[new_rows].sum() - old.origins[old_row]) <= 1
    taken_turns = np.flatnonzero(old.turns)
    before, after = (
        np.array([edited.edge_ids[row][end] for row in rows[taken_turns]])
        for rows, end in ((city.turns.source, -1), (city.turns.target, 0))
    )
    np.testing.assert_array_equal(new.turns[updated.network.find_turns(before, after)], old.turns[taken_turns])
    first, second = np.array([rows for rows in edited.edge_ids.values() if len(rows) == 2]).T
    np.testing.assert_array_equal(new.turns[updated.network.find_turns(first, second)], new.edges[first])


def test_a_model_keeps_its_accuracy_on_a_network_with_restriction_copies(restricted_model, restricted_tables):
    updated = update_route_model(restricted_model, network=restricted_model.network)
    assert updated.usage.edges.sum() == restricted_model.usage.edges.sum()
    metrics = evaluate_route_model(updated, restricted_tables[0][:300], baseline=restricted_model)
    assert abs(metrics["baseline"]["comparisons"]["edge_queries"]["difference"]) < 1


def test_a_model_routes_over_new_roads_and_learns_them_from_new_trips(city, city_tables):
    is_new = (np.arange(city.edge_count) % 40 == 0) & (city.edges["highway"].to_numpy() == "residential")
    routes = city_tables[0].to_pandas().drop(columns="network_fingerprint")
    uses_new_road = routes["edges"].map(lambda edges: is_new[edges].any())
    old_routes, new_routes = routes[~uses_new_road], routes[uses_new_road]
    settings = {"hidden": [16], "anchors": 8, "loop": {"epochs": 3}}
    model = train_route_model(
        select_edges(city, ~is_new), routes=old_routes[:600], valid=old_routes[600:700], settings=settings
    )
    moved = update_route_model(model, network=city)
    trained = update_route_model(moved, routes=new_routes[::2])
    assert not moved.usage.edges[is_new].any()
    assert 0.8 < moved.manifest["updates"][-1]["network"]["retention"] < 1
    assert trained.usage.edges[is_new].any()
    for better, worse in ((moved, model), (trained, moved)):
        metrics = evaluate_route_model(better, new_routes[1::2], baseline=worse)
        assert metrics["baseline"]["comparisons"]["edge_queries"]["difference"] > 0.5


def test_a_model_moved_to_a_much_denser_map_is_no_worse_than_the_quickest_path(city, city_tables):
    arterials = select_edges(city, city.edges["highway"].to_numpy() != "residential")
    routes = next(simulate_trips(arterials, SimulationSettings(trips=700, gps_interval_s=3600)))[0]
    settings = {"hidden": [16], "anchors": 8, "loop": {"epochs": 3}}
    model = train_route_model(arterials, routes=routes[:600], valid=routes[600:], settings=settings)
    moved = update_route_model(model, network=city)
    assert moved.manifest["updates"][-1]["network"]["retention"] < 0.5
    methods = evaluate_route_model(moved, city_tables[0][:500])["methods"]
    assert methods["model"]["f1"] > methods["quickest_path"]["f1"]


def test_retention_halves_with_each_half_life_since_the_newest_evidence():
    day_s, trained_at = 86_400, (datetime.now(UTC) - timedelta(days=20, hours=1)).isoformat()
    manifest = {"provenance": {"data_end": "1970-01-11T00:00:00Z", "trained_at": trained_at}}
    assert compute_retention(manifest, 20 * day_s, 10) == pytest.approx(0.5)
    assert compute_retention(manifest, 5 * day_s, 10) == 1
    assert compute_retention(manifest, None, 10) == pytest.approx(0.25)
    updates = [{"trips": {"median_start_s": 30 * day_s}}, {"network": {}}, {"trips": {"median_start_s": 12 * day_s}}]
    assert compute_retention(manifest | {"updates": updates}, 40 * day_s, 10) == pytest.approx(0.5)
