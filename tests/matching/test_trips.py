"""Grouping, cleaning and splitting a feed."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from mobility.matching.matcher import Matcher
from mobility.matching.settings import RecoverySettings
from mobility.tables.partitioning import TRIP_KEYS, assign_buckets
from tests.matching.synthetic_networks import CORNERS, ROUTE, START_S, build_edge_ids, sample_polyline

EAST, ONWARD = sample_polyline([(100, 200), (500, 200)]), sample_polyline([(500, 200), (900, 200)])
EAST_ROUTE, ONWARD_ROUTE = build_edge_ids("0,1 1,1 2,1 3,1"), build_edge_ids("2,1 3,1 4,1 5,1")


def build_vehicle_feed(town, points, times_s=None, **columns):
    return town.build_gps(points, times_s, vehicle_id=["007"] * len(points), **columns)


def test_only_occupied_runs_become_trips(town, matcher):
    occupied = [True] * 5 + [False] * 7 + [True] * 5
    routes, fixes = matcher.match_fixes(
        build_vehicle_feed(town, sample_polyline([(100, 200), (900, 200)]), occupied=occupied)
    )
    assert routes.select(["trip_id", "vehicle_id", "edges"]).to_pydict() == {
        "trip_id": ["007-0", "007-1"],
        "vehicle_id": ["007", "007"],
        "edges": [build_edge_ids("0,1 1,1 2,1"), build_edge_ids("3,1 4,1 5,1")],
    }
    assert fixes["trip_id"].to_pylist() == ["007-0"] * 5 + [None] * 7 + ["007-1"] * 5
    assert fixes["status"].to_pylist() == ["matched" if each else "vacant" for each in occupied]


def test_a_long_gap_ends_the_trip_of_a_vehicle_and_the_part_of_a_given_trip(town, matcher):
    points, times_s = sample_polyline([(100, 200), (900, 200)], 100), [0, 10, 20, 30, 700, 710, 720, 730, 740]
    assert matcher.match(build_vehicle_feed(town, points, times_s))["part"].to_pylist() == [0, 0]
    assert matcher.match(town.build_gps(points, times_s))["part"].to_pylist() == [0, 1]
    assert (
        len(Matcher(town.network, RecoverySettings(max_gap_s=900)).match(build_vehicle_feed(town, points, times_s)))
        == 1
    )


def test_a_feed_that_is_always_slow_is_not_cut(town, matcher):
    assert matcher.match(build_vehicle_feed(town, CORNERS, np.arange(4) * 900))["edges"].to_pylist() == [ROUTE]


@pytest.mark.parametrize("jitter_m", [0, 5, 15])
def test_a_long_stop_cuts_and_a_red_light_does_not(town, matcher, jitter_m):
    def build_feed(waiting):
        stop = np.random.default_rng(0).normal((500, 200), jitter_m, (waiting, 2))
        return build_vehicle_feed(town, np.vstack([EAST, stop, ONWARD]))

    routes, fixes = matcher.match_fixes(build_feed(200))
    assert routes["edges"].to_pylist() == [EAST_ROUTE, ONWARD_ROUTE]
    assert Counter(fixes["status"].to_pylist())["stopped"] in range(195, 203)
    assert matcher.match(build_feed(20))["edges"].to_pylist() == [build_edge_ids("0,1 1,1 2,1 3,1 4,1 5,1")]


def test_a_vehicle_that_never_moves_has_no_trip(town, matcher):
    routes, fixes = matcher.match_fixes(
        build_vehicle_feed(town, np.random.default_rng(0).normal((500, 200), 10, (500, 2)))
    )
    assert len(routes) == 0
    assert set(fixes["status"].to_pylist()) == {"stopped"}


def test_each_unusable_fix_gets_its_reason(town, matcher):
    columns = town.build_gps(sample_polyline(CORNERS)).to_pydict()
    columns["trip_id"][3], columns["lon"][6], columns["lat"][9], columns["time"][12] = None, None, 95.0, None
    routes, fixes = matcher.match_fixes(pa.table(columns))
    assert routes["edges"].to_pylist() == [ROUTE]
    reasons = {row: status for row, status in enumerate(fixes["status"].to_pylist()) if status != "matched"}
    assert reasons == {3: "missing_id", 6: "bad_position", 9: "bad_position", 12: "missing_time"}


def test_a_lasting_jump_splits_the_route(town, matcher):
    gps = town.build_gps(
        np.vstack([sample_polyline([(100, 0), (300, 0)], 10), sample_polyline([(700, 1000), (900, 1000)], 10)]),
        every_s=1,
    )
    assert matcher.match(gps)["edges"].to_pylist() == [build_edge_ids("0,0 1,0 2,0"), build_edge_ids("3,5 4,5 5,5")]


def test_two_vehicles_may_use_the_same_trip_id(town, matcher):
    gps = pa.concat_tables(
        town.build_gps(points, trip_id=[1] * 9, vehicle_id=[name] * 9) for name, points in (("b", EAST), ("a", ONWARD))
    )
    routes = matcher.match(gps).select(["vehicle_id", "edges"]).to_pydict()
    assert routes == {"vehicle_id": ["b", "a"], "edges": [EAST_ROUTE, ONWARD_ROUTE]}


def test_every_trip_has_a_row_in_input_order(town, matcher):
    traces = {"z": EAST, "lost": EAST - (0, 900), "lone": EAST[:1], "void": EAST * np.nan, "a": ONWARD}
    gps = pa.concat_tables(town.build_gps(points, trip_id=[name] * len(points)) for name, points in traces.items())
    routes = matcher.match(gps)
    assert routes["trip_id"].to_pylist() == list(traces)
    assert routes["status"].to_pylist() == ["ok", "off_network", "too_few_points", "too_few_points", "ok"]


def test_no_fixes_give_no_routes(town, matcher):
    gps = town.build_gps(EAST)
    for empty, full in zip(matcher.match_fixes(gps.slice(0, 0)), matcher.match_fixes(gps), strict=True):
        assert empty == full.slice(0, 0)


def test_a_trip_without_times_has_none(town, matcher):
    for gps in (town.build_gps(EAST).drop_columns("time"), town.build_gps(EAST, np.zeros(9))):
        (row,) = matcher.match(gps).to_pylist()
        assert (row["edges"], row["start_time"], row["entry_times"]) == (EAST_ROUTE, None, [None] * 3)


def test_a_wait_counts_toward_the_edge_where_it_happened(town, matcher):
    points = np.vstack(
        [
            sample_polyline([(100, 200), (380, 200)], 10),
            [(380, 200)] * 59,
            sample_polyline([(380, 200), (700, 200)], 10),
        ]
    )
    (row,) = matcher.match(town.build_gps(points, every_s=1)).to_pylist()
    assert [time.timestamp() - START_S for time in row["entry_times"]] == pytest.approx([0, 10, 90, 110], abs=0.1)
    assert row["end_time"].timestamp() - START_S == 120


@pytest.mark.parametrize("bad_time_s", [-START_S, 1e9])
@pytest.mark.parametrize("bad_rows", [[0], [7], [24], [3, 20]])
@pytest.mark.parametrize("id_column", ["trip_id", "vehicle_id"])
def test_a_outlier_timestamp_drops_only_its_fix(town, matcher, bad_rows, bad_time_s, id_column):
    times_s = 5.0 * np.arange(25)
    times_s[bad_rows] = bad_time_s
    routes, fixes = matcher.match_fixes(town.build_gps(sample_polyline(CORNERS), times_s, **{id_column: ["a"] * 25}))
    assert routes["edges"].to_pylist() == [ROUTE]
    assert fixes["status"].to_pylist() == ["bad_time" if row in bad_rows else "matched" for row in range(25)]


@pytest.mark.parametrize("resolution_s", [10, 60])
def test_newest_first_rows_with_equal_times_keep_their_order(town, matcher, resolution_s):
    times_s = 5 * np.arange(25) // resolution_s * resolution_s
    gps = town.build_gps(sample_polyline(CORNERS), times_s)
    assert matcher.match(gps.take(np.arange(25)[::-1])) == matcher.match(gps)
    assert matcher.match(gps.sort_by([("time", "descending")])) == matcher.match(gps)


def test_trip_numbers_that_restart_for_each_vehicle_fill_all_buckets():
    gps = pa.table({"vehicle_id": np.arange(2000).repeat(5), "trip_id": np.tile(np.arange(5), 2000)})
    buckets = assign_buckets(gps, TRIP_KEYS, 400)
    assert len(set(buckets)) == 400
    assert np.array_equal(assign_buckets(gps[1234:], TRIP_KEYS, 400), buckets[1234:])
