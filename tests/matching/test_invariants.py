"""Properties that hold for any trace on any network."""

from itertools import pairwise

import numpy as np
import pyarrow.compute as pc
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.geo.geodesy import compute_haversine_m
from mobility.matching.diagnostics.summary import RecoverySummary
from mobility.matching.matcher import Matcher
from mobility.matching.settings import RecoverySettings
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import GPS
from tests.matching.synthetic_networks import build_random_network

TRIP_COUNT, TRIP_FIX_COUNT = 12, 40
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)


@st.composite
def draw_scenario(draw):
    """A matcher on a random network, and random walks with ties, gaps, stops and jumps."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    town = build_random_network(rng)
    steps = rng.normal(0, 1, (TRIP_COUNT, TRIP_FIX_COUNT, 2)) * rng.choice(
        [3, 30, 120], (TRIP_COUNT, TRIP_FIX_COUNT, 1)
    )
    points = (rng.uniform(200, 700, (TRIP_COUNT, 1, 2)) + steps.cumsum(axis=1)).reshape(-1, 2)
    intervals_s = draw(st.sampled_from([[0, 1, 10, 60, 400], [1, 5], [15] * 9 + [5000], [0, 0, 60]]))
    ids = {draw(st.sampled_from(["trip_id", "vehicle_id"])): np.arange(TRIP_COUNT).repeat(TRIP_FIX_COUNT)}
    gps = conform_table(town.build_gps(points, rng.choice(intervals_s, len(points)).cumsum(), **ids), GPS)
    return Matcher(town.network, RecoverySettings(max_speed_kph=draw(st.sampled_from([60, 250])))), gps


@seeded
@given(draw_scenario())
def test_routes_are_connected_and_within_the_speed_limit(scenario):
    matcher, gps = scenario
    network, routes = matcher.network, matcher.recover(gps).build_route_table()
    routes = routes.filter(pc.equal(routes["status"], "ok")).to_pylist()
    assert routes
    for route in routes:
        edges, driven_m = route["edges"], network.length_m[route["edges"]]
        assert all(network.target[first] == network.source[second] for first, second in pairwise(edges))
        assert 0 <= route["start_offset_m"] <= driven_m[0]
        assert 0 <= route["end_offset_m"] <= driven_m[-1]
        driven_m[-1] = route["end_offset_m"]
        driven_m[0] -= route["start_offset_m"]
        assert driven_m.min() >= 0
        assert route["length_m"] == pytest.approx(driven_m.sum(), abs=1e-6)
        assert 0 <= route["confidence"] <= 1
        assert route["entry_times"][0] == route["start_time"]
        durations_s = np.diff([time.timestamp() for time in (*route["entry_times"], route["end_time"])])
        assert all(driven_m <= matcher.max_speed_mps * durations_s + 1e-3)


@seeded
@given(draw_scenario())
def test_fixes_lie_on_their_routes(scenario):
    matcher, gps = scenario
    recovery = matcher.recover(gps)
    fixes, routes = recovery.build_fix_table().to_pandas(), recovery.build_route_table().to_pylist()
    fixes, routes = fixes[fixes["status"] == "matched"], [route for route in routes if route["status"] == "ok"]
    parts = fixes.groupby(["trip_id", "part"])
    assert len(routes) == parts.ngroups
    for route in routes:
        part_fixes = parts.get_group((route["trip_id"], route["part"]))
        assert len(part_fixes) >= 2
        assert set(part_fixes["edge_id"]) <= set(route["edges"])
        endpoints = [[route[f"{end}_lon"], route[f"{end}_lat"]] for end in ("origin", "destination")]
        assert endpoints == part_fixes[["lon", "lat"]].to_numpy()[[0, -1]].tolist()
    lon, lat, snapped_lon, snapped_lat = fixes[["lon", "lat", "snapped_lon", "snapped_lat"]].to_numpy().T
    assert compute_haversine_m(lon, lat, snapped_lon, snapped_lat) == pytest.approx(
        fixes["distance_m"].to_numpy(), abs=0.01
    )
    lines = shapely.from_wkb(matcher.network.edges["geometry"].to_numpy())[fixes["edge_id"].astype(int)]
    assert shapely.distance(lines, shapely.points(snapped_lon, snapped_lat)).max() < 1e-6


@seeded
@given(draw_scenario(), st.integers(1, TRIP_COUNT - 1))
def test_results_and_summaries_do_not_depend_on_batching(scenario, split_trip):
    matcher, gps = scenario
    split_row = split_trip * TRIP_FIX_COUNT
    whole, head, tail = recoveries = [matcher.recover(batch) for batch in (gps, gps[:split_row], gps[split_row:])]
    head_rows, tail_rows, all_rows = (recovery.build_route_table().to_pylist() for recovery in (head, tail, whole))
    assert head_rows + tail_rows == all_rows
    expected, head_summary, tail_summary = (RecoverySummary.from_recovery(recovery, matcher) for recovery in recoveries)
    merged = head_summary.merge(tail_summary)
    assert merged.conflicts.table.select(["kind", "trip_count"]) == expected.conflicts.table.select(
        ["kind", "trip_count"]
    )
    assert merged.totals.fix_counts.tolist() == expected.totals.fix_counts.tolist()
    assert merged.totals.fix_counts.sum() == len(gps)
