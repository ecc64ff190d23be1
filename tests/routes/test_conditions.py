"""Closures and reported speeds, against plain Dijkstra."""

import math
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from mobility import InputError
from mobility.network.legs import interpolate_positions
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.alternatives import find_alternatives
from mobility.routes.queries import get_edge_candidates
from mobility.routes.search.algorithms import SearchOutcome
from mobility.routes.search.candidates import Points
from mobility.routes.search.scoring import begin_query, score_exits
from mobility.routes.travel_time.live_traffic import EMPTY_REPORTS, EMPTY_SPEEDS, LiveTraffic
from mobility.routes.waypoints import LegFailure, find_legs
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import QUERIES
from tests.oracles import compute_costs_from, to_lists

NOW_S = 1.7e9


def build_point_queries(network, count, seed=0):
    rng = np.random.default_rng(seed)
    lon, lat, _ = interpolate_positions(
        network, rng.integers(network.edge_count, size=2 * count), rng.random(2 * count)
    )
    origins = {"query_id": range(count), "origin_lon": lon[:count], "origin_lat": lat[:count]}
    return pa.table({**origins, "destination_lon": lon[count:], "destination_lat": lat[count:]})


def get_busiest_rows(model, count):
    return np.unique(model.network.edge_rows[np.argsort(-model.usage.edges, kind="stable")[:count]])


def build_live_traffic(model, *reports):
    """Each report is an edge id, a speed or None, a start and an end."""
    rows = [dict(zip(EMPTY_REPORTS.column_names, (str(edge), *rest), strict=True)) for edge, *rest in reports]
    return LiveTraffic(model, EMPTY_SPEEDS, pa.Table.from_pylist(rows, EMPTY_REPORTS.schema))


def test_a_zoneless_time_is_refused_only_where_its_zone_decides_whether_a_closure_applies(restricted_model):
    traffic = build_live_traffic(restricted_model, (0, None, NOW_S, NOW_S + 3 * 86_400))
    assert traffic.get_model(NOW_S + 86_400, NOW_S, None).conditions.is_closed[0]
    assert traffic.get_model(NOW_S - 86_400, NOW_S, None) is restricted_model
    assert traffic.get_model(NOW_S + 3600, NOW_S, "+08:00").conditions.is_closed[0]
    with pytest.raises(InputError, match="no time zone"):
        traffic.get_model(NOW_S + 3600, NOW_S, None)


def compute_turn_costs(model, origin, destination):
    """Every turn's negative log-probability."""
    workspace, costs = model.workspaces[0], []
    begin_query(model.scorer, workspace, origin, destination, model.get_traffic_vectors(np.array([np.nan]))[0])
    for edge, exit_count in enumerate(np.diff(model.network.turns.offsets).tolist()):
        score_exits(model.scorer, workspace, edge)
        costs += workspace.exit_costs[:exit_count].tolist()
    return np.array(costs)


@pytest.mark.parametrize("max_states", [0, 10_000])
def test_search_and_its_fallback_are_optimal_under_closures_and_jams(restricted_model, max_states):
    network, rows = restricted_model.network, get_busiest_rows(restricted_model, 24)
    reports = [(row, None if index % 2 else 4.0, None, None) for index, row in enumerate(rows)]
    model = build_live_traffic(restricted_model, *reports).get_model(NOW_S, NOW_S)
    turns = list(zip(network.turns.source.tolist(), network.turns.target.tolist(), strict=True))
    penalties, is_closed = model.conditions.penalties, np.isin(network.edge_rows, rows[1::2])
    assert (np.isinf(penalties) == is_closed).all()
    assert ((penalties > 0) == np.isin(network.edge_rows, rows)).all()
    origins, destinations = np.random.default_rng(0).integers(network.edges.num_rows, size=(2, 30))
    origins[0], destinations[1] = rows[1], rows[3]
    ends = (get_edge_candidates(network, edges, is_origin=edges is origins) for edges in (origins, destinations))
    result = model.search(*ends, np.full(30, np.nan), max_states=max_states)
    assert (result.outcomes[:2] == SearchOutcome.UNREACHABLE).all()
    for query, route in enumerate(to_lists(result.routes.edges)):
        origin = int(origins[query])
        if not route:
            reachable = compute_costs_from(turns, model.scorer.search_costs + penalties[network.turns.target], origin)
            assert is_closed[origin] or destinations[query] not in network.edge_rows[list(reachable)]
            continue
        assert not is_closed[route].any()
        likelihood_costs = compute_turn_costs(model, origin, route[-1])
        costs = (likelihood_costs if max_states else model.scorer.search_costs) + penalties[network.turns.target]
        indices = [turns.index(turn) for turn in pairwise(route)]
        if indices:
            assert costs[indices].sum() == pytest.approx(compute_costs_from(turns, costs, origin)[route[-1]], abs=1e-3)
        assert -result.log_probs[query] == pytest.approx(likelihood_costs[indices].sum(), abs=1e-3)


@pytest.mark.parametrize("speed_kph", [None, 1.0, 200.0])
@pytest.mark.parametrize("search", ["exact", "greedy"])
def test_a_report_changes_only_the_routes_that_use_its_edge(city, route_model, speed_kph, search):
    queries, (edge,) = build_point_queries(city, 400), get_busiest_rows(route_model, 1)
    model = build_live_traffic(route_model, (edge, speed_kph, None, None)).get_model(math.nan, NOW_S)
    before, after = (each.predict(queries, search=search).to_pylist() for each in (route_model, model))
    affected = [(old, new) for old, new in zip(before, after, strict=True) if edge in old["edges"]]
    assert 10 < len(affected) == sum(old != new for old, new in zip(before, after, strict=True))
    still_used_count = sum(edge in new["edges"] for _, new in affected)
    if speed_kph is None:
        assert still_used_count == 0
        assert search == "greedy" or all(new["status"] == "ok" for _, new in affected)
    elif speed_kph == 1:
        assert still_used_count < len(affected) / 5
    else:
        assert all(new["edges"] == old["edges"] and new["duration_s"] < old["duration_s"] for old, new in affected)


def test_a_route_takes_its_reported_time_on_reported_edges(city, route_model):
    model = build_live_traffic(route_model, *((edge, 3.6, None, None) for edge in range(0, city.edge_count, 2)))
    model, time_s = model.get_model(math.nan, NOW_S), np.full(50, np.nan)
    table = model.predict(build_point_queries(city, 50))
    routes = PartialRoutes.from_table(city, table)
    durations_s, is_reported = model.compute_traversal_durations_s(routes, time_s), routes.edges.values % 2 == 0
    lengths_m = city.length_m[routes.edges.values] * routes.compute_driven_fractions()
    assert durations_s[is_reported] == pytest.approx(lengths_m[is_reported])
    assert routes.edges.sum_rows(durations_s) == pytest.approx(table["duration_s"].to_numpy(), rel=1e-4)


def test_a_report_applies_from_its_start_until_its_end(city, route_model):
    query = build_point_queries(city, 1)
    edges = route_model.predict(query)["edges"][0].as_py()
    closed, jammed = edges[len(edges) // 2], edges[len(edges) // 2 + 1]
    live = build_live_traffic(
        route_model, (closed, None, NOW_S + 100, NOW_S + 200), (jammed, 1.0, NOW_S + 300, None), ("x", None, None, None)
    )
    offsets_s = [300, 99, 100, math.nan, 200, 199, 1e6]
    queries = query.take([0] * 7).append_column("time", pa.array(NOW_S + np.array(offsets_s), from_pandas=True))
    routes = live.predict_unchecked(conform_table(queries, QUERIES), NOW_S)["edges"].to_pylist()
    usual = route_model.predict(queries)["edges"].to_pylist()
    assert [route == expected for route, expected in zip(routes, usual, strict=True)] == [0, 1, 0, 1, 1, 0, 0]
    assert closed not in routes[2]
    assert jammed not in routes[0]
    assert live.get_model(math.nan, NOW_S) is route_model
    assert live.get_model(math.nan, NOW_S + 150).conditions.is_closed.nonzero()[0].tolist() == [closed]


@pytest.mark.parametrize("shortest", [False, True])
def test_legs_and_alternatives_avoid_closed_edges(city, route_model, shortest):
    closed, queries = get_busiest_rows(route_model, 30), build_point_queries(city, 30)
    model = route_model.close_edges(closed)
    lon, lat = (np.append(queries[f"origin_{axis}"], queries[f"destination_{axis}"]) for axis in ("lon", "lat"))
    options = np.arange(0, 61, 3), np.full(20, np.nan), np.zeros(20, bool), np.full(20, shortest)
    used_counts = []
    for each in (route_model, model):
        results = find_legs(each, Points.from_coordinates(lon, lat), *options)
        routes = [leg.edges for legs in results if not isinstance(legs, LegFailure) for leg in legs]
        assert len(routes) > 30
        alternatives = [edges for route in routes for edges, _ in find_alternatives(each, route, np.nan, 2)]
        assert alternatives
        used_counts.append(np.isin(np.concatenate(routes + alternatives), closed).sum())
    assert used_counts[0] > used_counts[1] == 0


@pytest.mark.parametrize(("closed_edges", "message"), [([3, "x"], "1 id.*'x'"), ("34", "a list"), ([None], "1 id")])
def test_closed_edges_must_be_ids_of_the_network(city, route_model, closed_edges, message):
    with pytest.raises(InputError, match=message):
        route_model.predict(build_point_queries(city, 1), closed_edges=closed_edges)
