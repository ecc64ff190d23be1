"""Recovery ends a part, and does not invent driving, where the map or the feed has a gap."""

import numpy as np
import pyarrow as pa
import pytest

from mobility.matching.diagnostics.summary import RecoverySummary
from mobility.matching.matcher import Matcher
from mobility.network.graph import Network
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import GPS
from tests.matching.synthetic_networks import (
    CORNERS,
    ROUTE,
    SyntheticNetwork,
    build_edge_ids,
    build_two_way_roads,
    sample_polyline,
)

# A street from a to d, and a way around the block between b and c.
NODES = {"a": (-400, 0), "b": (0, 0), "c": (250, 0), "d": (650, 0), "e": (0, 200), "f": (250, 200)}
ROADS = build_two_way_roads(*"abefcd")
EASTWARD = [(-350, 0), (600, 0)]


def recover_with_conflicts(network, gps):
    matcher = Matcher(network)
    recovery = matcher.recover(conform_table(gps, GPS))
    conflicts = RecoverySummary.from_recovery(recovery, matcher).conflicts.table.to_pylist()
    return recovery.build_route_table(), [
        (row["kind"], row["trip_count"], row["from_edge"], row["to_edge"]) for row in conflicts
    ]


@pytest.mark.parametrize(("step_m", "every_s"), [(10, 1), (50, 5), (100, 10), (150, 15)])
@pytest.mark.parametrize(
    ("extra_roads", "expected"), [([], ("missing_road", 3, "a>b", "c>d")), (["cb"], ("wrong_way", 3, "c>b", "c>b"))]
)
def test_an_unusable_street_splits_the_route(extra_roads, expected, step_m, every_s):
    town = SyntheticNetwork(NODES, ROADS + extra_roads)
    traces = [sample_polyline(EASTWARD, step_m, 3, seed) for seed in range(3)]
    gps = pa.concat_tables(
        town.build_gps(points, every_s=every_s, trip_id=[trip] * len(points)) for trip, points in enumerate(traces)
    )
    routes, conflicts = recover_with_conflicts(town.network, gps)
    assert routes["edges"].to_pylist() == [["a>b"], ["c>d"]] * 3
    assert conflicts == [expected]


def test_a_detour_is_kept_if_fixes_lie_on_it_or_the_feed_is_sparse():
    town = SyntheticNetwork(NODES, ROADS)
    corners = [EASTWARD[0], *(NODES[name] for name in "befc"), EASTWARD[1]]
    for gps in (town.build_gps(sample_polyline(corners, 150, 3), every_s=15), town.build_gps(EASTWARD, every_s=140)):
        routes, conflicts = recover_with_conflicts(town.network, gps)
        assert (routes["edges"].to_pylist(), conflicts) == ([build_edge_ids("a b e f c d")], [])


def test_a_detour_without_a_fix_has_low_confidence():
    town = SyntheticNetwork(NODES, ROADS)
    points = np.vstack([sample_polyline([(-350, 0), (-50, 0)]), sample_polyline([(300, 0), (600, 0)])])
    routes = Matcher(town.network).match(town.build_gps(points, [*range(0, 35, 5), *range(70, 105, 5)]))
    assert routes["edges"].to_pylist() == [build_edge_ids("a b e f c d")]
    assert routes["confidence"][0].as_py() < 0.9


def test_a_trip_wholly_against_a_one_way_street_has_a_conflict_and_no_route():
    town = SyntheticNetwork({"a": (0, 0), "b": (1000, 0)}, ["ba"])
    routes, conflicts = recover_with_conflicts(
        town.network, town.build_gps(sample_polyline([(100, 0), (900, 0)], noise_m=3))
    )
    assert (routes["status"].to_pylist(), conflicts) == (["unreachable"], [("wrong_way", 1, "b>a", "b>a")])


def test_a_forbidden_turn_that_the_fixes_show_is_matched_and_reported(town):
    turns = [[ROUTE[3]] if edge == ROUTE[2] else [] for edge in town.network.edges["edge_id"].to_pylist()]
    network = Network(town.network.nodes, town.network.edges.append_column("forbidden_turns", pa.array(turns)))
    routes, conflicts = recover_with_conflicts(network, town.build_gps(sample_polyline(CORNERS)))
    assert (routes["edges"].to_pylist(), conflicts) == ([ROUTE], [("forbidden_turn", 1, *ROUTE[2:4])])


def test_a_private_road_may_end_a_trip_and_splits_a_trip_through_it():
    town = SyntheticNetwork(NODES, ROADS + build_two_way_roads("b", "c"))
    is_private = pa.array([edge in ("b>c", "c>b") for edge in town.network.edges["edge_id"].to_pylist()])
    network = Network(town.network.nodes, town.network.edges.append_column("destination_only", is_private))
    routes, conflicts = recover_with_conflicts(network, town.build_gps(sample_polyline([(-350, 0), (200, 0)])))
    assert (routes["edges"].to_pylist(), conflicts) == ([build_edge_ids("a b c")], [])
    routes, conflicts = recover_with_conflicts(network, town.build_gps(sample_polyline(EASTWARD)))
    assert (routes["edges"].to_pylist(), conflicts) == (
        [build_edge_ids("a b c"), ["c>d"]],
        [("forbidden_turn", 1, "b>c", "c>d")],
    )


@pytest.mark.parametrize("gap_s", [1800, 86_400])
@pytest.mark.parametrize("restart_x_m", [100, 500, 550])
def test_a_long_gap_ends_the_part_and_is_no_conflict(town, gap_s, restart_x_m):
    points = np.vstack(
        [sample_polyline([(100, 200), (500, 200)]), sample_polyline([(restart_x_m, 200), (restart_x_m + 400, 200)])]
    )
    routes, conflicts = recover_with_conflicts(
        town.network, town.build_gps(points, 5 * np.arange(18) + gap_s * (np.arange(18) > 8))
    )
    assert (routes["length_m"].to_pylist(), conflicts) == (pytest.approx([400, 400], abs=1), [])


def test_a_gap_that_the_drive_accounts_for_is_bridged():
    town = SyntheticNetwork(
        {"a": (0, 0), "b": (500, 0), "c": (15_500, 0), "d": (16_000, 0)}, build_two_way_roads(*"abcd")
    )
    points = np.vstack([sample_polyline([(100, 0), (500, 0)]), sample_polyline([(15_500, 0), (15_900, 0)])])
    routes = Matcher(town.network).match(town.build_gps(points, 5 * np.arange(18) + 1200 * (np.arange(18) > 8)))
    assert routes["edges"].to_pylist() == [build_edge_ids("a b c d")]


def test_a_u_turn_far_from_a_node_adds_no_road():
    town = SyntheticNetwork({"a": (0, 0), "b": (3000, 0)}, build_two_way_roads("a", "b"))
    routes, conflicts = recover_with_conflicts(
        town.network, town.build_gps(sample_polyline([(100, 0), (600, 0), (100, 0)]))
    )
    assert (routes["edges"].to_pylist(), conflicts) == ([["a>b"], ["b>a"]], [])
    assert sum(routes["length_m"].to_pylist()) == pytest.approx(1000, abs=51)


def test_only_the_driven_part_counts(town, matcher):
    (row,) = matcher.match(town.build_gps(sample_polyline([(30, 204), (600, 200), (600, 600), (950, 596)]))).to_pylist()
    assert (row["start_offset_m"], row["end_offset_m"], row["length_m"]) == pytest.approx((30, 150, 1320), abs=0.5)
    parked = town.build_gps(np.random.default_rng(0).normal((300, 200), 10, (100, 2)), every_s=15)
    assert matcher.match(parked)["length_m"].to_pylist() == [0]


@pytest.mark.parametrize(("step_s", "expected"), [(15, [["a>b"], ["c>d"]]), (45, [build_edge_ids("a b e f c d")])])
def test_a_detour_between_two_fixes_needs_enough_time(step_s, expected):
    town = SyntheticNetwork(NODES, ROADS)
    points = [(-320, 0), (-170, 0), (-20, 0), (270, 0), (420, 0), (570, 0)]
    gps = town.build_gps(points, np.cumsum([0, 15, 15, step_s, 15, 15]))
    assert Matcher(town.network).match(gps)["edges"].to_pylist() == expected
