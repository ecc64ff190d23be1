"""Traces and networks that map matchers often match incorrectly without an error."""

import numpy as np
import pyarrow as pa
import pytest

from mobility import InputError
from mobility.matching.matcher import Matcher
from mobility.network.graph import Network
from tests.matching.synthetic_networks import (
    CORNERS,
    ROUTE,
    SyntheticNetwork,
    build_edge_ids,
    build_grid_network,
    build_two_way_roads,
    sample_polyline,
)

SEEDS = range(20)


@pytest.fixture(scope="module", params=["network", "model"])
def matcher(request, town):
    return Matcher(town.network if request.param == "network" else request.getfixturevalue("town_model"))


def match_edges(matcher, gps):
    return matcher.match(gps)["edges"].to_pylist()


def match_fix_statuses(matcher, gps):
    return matcher.match_fixes(gps)[1]["status"].to_pylist()


@pytest.mark.parametrize("position", [0, 1, 9, -2, -1])
@pytest.mark.parametrize(("outlier", "every_s", "reason"), [((9e4, 9e4), 5, "jump"), ((500, -400), 60, "off_network")])
def test_one_fix_off_the_map_is_dropped(town, matcher, position, outlier, every_s, reason):
    points = sample_polyline(CORNERS)
    points[position] = outlier
    gps = town.build_gps(points, every_s=every_s)
    expected = ["matched"] * len(points)
    expected[position] = reason
    assert match_edges(matcher, gps) == [ROUTE]
    assert match_fix_statuses(matcher, gps) == expected


@pytest.mark.parametrize("outlier_count", [1, 2])
@pytest.mark.parametrize(("step_m", "every_s"), [(10, 1), (25, 2)])
def test_a_burst_of_fixes_on_another_street_makes_no_detour(town, matcher, step_m, every_s, outlier_count):
    points = sample_polyline(CORNERS, step_m)
    points[200 // step_m :][:outlier_count] = (300, 0)
    gps = town.build_gps(points, every_s=every_s)
    assert match_edges(matcher, gps) == [ROUTE]
    assert len(points) - match_fix_statuses(matcher, gps).count("matched") == outlier_count


def test_one_fix_on_another_street_makes_no_detour(town, matcher):
    points = sample_polyline(CORNERS)
    points[5] = (350, 0)
    assert match_edges(matcher, town.build_gps(points)) == [ROUTE]
    assert match_fix_statuses(matcher, town.build_gps(points))[5] == "jump"


@pytest.mark.parametrize(("step_m", "every_s"), [(10, 1), (50, 5), (200, 20)])
def test_a_trace_that_leaves_the_map_comes_back_as_parts(town, matcher, step_m, every_s):
    points = sample_polyline([(200, 500), (200, -700), (800, -700), (800, 500)], step_m)
    routes = matcher.match(town.build_gps(points, every_s=every_s))
    assert routes["edges"].to_pylist() == [build_edge_ids("1,3 1,2 1,1 1,0"), build_edge_ids("4,0 4,1 4,2 4,3")]
    assert routes["part"].to_pylist() == [0, 1]
    assert routes["end_time"][0].as_py() < routes["start_time"][1].as_py()


@pytest.mark.parametrize("every_s", [1, 15, 60])
@pytest.mark.parametrize(("noise_m", "jitter_m"), [(0, 10), (5, 5), (4, 15)])
@pytest.mark.parametrize(
    "parking_position", [(300, 200), (400, 200), (600, 200)], ids=["mid-block", "junction", "corner"]
)
def test_parking_on_the_way_invents_nothing(town, matcher, parking_position, noise_m, jitter_m, every_s):
    for seed in SEEDS:
        before = sample_polyline([CORNERS[0], parking_position], 10 * min(every_s, 10), noise_m, seed)
        after = sample_polyline([parking_position, *CORNERS[1:]], 10 * min(every_s, 10), noise_m, seed + 100)
        parked = np.random.default_rng(seed).normal(parking_position, jitter_m, (120, 2))
        assert match_edges(matcher, town.build_gps(np.vstack([before, parked, after]), every_s=every_s)) == [ROUTE], (
            seed
        )


@pytest.mark.parametrize("every_s", [1, 60])
@pytest.mark.parametrize("parking_position", [(300, 200), (400, 200)])
def test_a_vehicle_that_only_parks_gets_one_edge(town, matcher, parking_position, every_s):
    for seed in SEEDS:
        parked = np.random.default_rng(seed).normal(parking_position, 12, (200, 2))
        assert [len(edges) for edges in match_edges(matcher, town.build_gps(parked, every_s=every_s))] == [1], seed


@pytest.mark.parametrize(("step_m", "every_s"), [(10, 1), (50, 5), (150, 15)])
@pytest.mark.parametrize("turn_at_m", [550, 600])
def test_a_real_u_turn_is_kept(town, matcher, turn_at_m, step_m, every_s):
    for seed in SEEDS:
        points = sample_polyline([(100, 200), (turn_at_m, 200), (100, 200)], step_m, 4, seed)
        assert match_edges(matcher, town.build_gps(points, every_s=every_s)) == [
            build_edge_ids("0,1 1,1 2,1 3,1 2,1 1,1 0,1")
        ], seed


@pytest.mark.parametrize(("step_m", "every_s"), [(10, 1), (200, 20)])
def test_a_second_lap_is_kept(town, matcher, step_m, every_s):
    lap = [(400, 200), (400, 400), (200, 400), (200, 200)]
    gps = town.build_gps(sample_polyline([(300, 200), *lap, *lap, (500, 200)], step_m, 3), every_s=every_s)
    expected = [build_edge_ids("1,1 2,1 2,2 1,2 1,1 2,1 2,2 1,2 1,1 2,1 3,1")]
    assert match_edges(matcher, gps) == expected
    assert match_edges(matcher, gps.drop_columns("time")) == expected


def test_laps_of_a_ring_without_junctions_and_of_a_single_looped_edge():
    ring = [(300 * np.cos(angle), 300 * np.sin(angle)) for angle in np.arange(12) * np.pi / 6]
    names = [str(number) for number in range(12)]
    points = sample_polyline(ring * 3)[2:-2]
    pieces = SyntheticNetwork(dict(zip(names, ring, strict=True)), list(zip(names, names[1:] + names[:1], strict=True)))
    assert match_edges(Matcher(pieces.network), pieces.build_gps(points)) == [build_edge_ids(" ".join(names * 3))]
    loop = SyntheticNetwork({"0": ring[0]}, [("0", "0", "loop", ring[1:])])
    assert match_edges(Matcher(loop.network), loop.build_gps(points)) == [["loop"] * 3]


def test_a_tunnel_is_bridged_and_timed():
    nodes = {"a": (0, 0), "b": (500, 0), "c": (2500, 1500), "d": (4500, 0), "e": (5000, 0)}
    town = SyntheticNetwork(nodes, build_two_way_roads(*nodes))
    points = np.vstack([sample_polyline([(100, 0), (500, 0)], 20), sample_polyline([(4500, 0), (4900, 0)], 20)])
    (row,) = Matcher(town.network).match(town.build_gps(points, [*range(21), *range(270, 291)])).to_pylist()
    assert row["edges"] == build_edge_ids("a b c d e")
    entries_s = [(time - row["start_time"]).total_seconds() for time in row["entry_times"]]
    assert entries_s == pytest.approx([0, 20, 145, 270], abs=0.5)


def test_uneven_sampling(town, matcher):
    for seed in SEEDS:
        seconds = np.array([0, 1, 2, 3, 31, 32, 62, 63, 64, 66, 84, 119, 120])
        assert match_edges(matcher, town.build_gps(sample_polyline(CORNERS, 10, 4, seed)[seconds], seconds)) == [
            ROUTE
        ], seed


@pytest.mark.parametrize("tick_s", [10, 60, 1e9])
def test_fixes_that_share_a_timestamp_keep_their_order(town, matcher, tick_s):
    points = sample_polyline(CORNERS)
    gps = town.build_gps(points, np.arange(len(points)) * 5 // tick_s * tick_s)
    assert match_edges(matcher, gps) == [ROUTE]
    assert set(match_fix_statuses(matcher, gps)) == {"matched"}


def test_repeated_rows_are_dropped(town, matcher):
    gps = town.build_gps(sample_polyline(CORNERS))
    assert matcher.match(pa.concat_tables([gps, gps])) == matcher.match(gps)
    assert match_fix_statuses(matcher, pa.concat_tables([gps, gps])) == ["matched"] * len(gps) + ["duplicate"] * len(
        gps
    )


@pytest.mark.parametrize("every_s", [10, 30, 60])
@pytest.mark.parametrize("aside_m", [6, 12, 20])
def test_fixes_beside_junctions_make_no_spurs(town, matcher, aside_m, every_s):
    points = [(200, 200 + aside_m / 2), (300, 200), (400, 200 + aside_m), (500, 200), (601, 200 - aside_m), (700, 200)]
    points.append((800, 200 - aside_m / 2))
    assert match_edges(matcher, town.build_gps(points, every_s=every_s)) == [build_edge_ids("1,1 2,1 3,1 4,1")]


@pytest.mark.parametrize("every_s", [1, 30, 120])
@pytest.mark.parametrize("behind_m", [3, 15, 30])
def test_a_fix_behind_the_last_on_a_one_way_edge_makes_no_lap(behind_m, every_s):
    town = SyntheticNetwork({"a": (0, 0), "b": (150, 0), "c": (150, 100), "d": (0, 100)}, ["ab", "bc", "cd", "da"])
    gps = town.build_gps([(90, 2), (90 - behind_m, -1)], every_s=every_s)
    assert match_edges(Matcher(town.network), gps) == [["a>b"]]


@pytest.mark.parametrize(("bend_m", "name"), [(0, "straight"), (60, "north"), (-60, "south")])
def test_parallel_edges_are_distinguished_by_their_shapes(bend_m, name):
    parallel = [("b", "c", "straight", []), ("b", "c", "north", [(400, 60)]), ("b", "c", "south", [(400, -60)])]
    town = SyntheticNetwork({"a": (0, 0), "b": (200, 0), "c": (600, 0), "d": (800, 0)}, ["ab", *parallel, "cd"])
    points = sample_polyline([(100, 0), (200, 0), (400, bend_m), (600, 0), (700, 0)], noise_m=4)
    assert match_edges(Matcher(town.network), town.build_gps(points)) == [["a>b", name, "c>d"]]


@pytest.mark.parametrize(("first", "kind"), [(2**53 + 1, pa.int64()), (2**63 + 1, pa.uint64())])
def test_large_ids_come_back_exactly(town, first, kind):
    names = town.network.edges["edge_id"].to_pylist()
    edges = town.network.edges.set_column(0, "edge_id", pa.array(range(first, first + len(names)), kind))
    gps = pa.concat_tables(
        town.build_gps(sample_polyline(CORNERS), trip_id=pa.array([first + trip] * 25, kind)) for trip in (1, 0)
    )
    routes, fixes = Matcher(Network(town.network.nodes, edges)).match_fixes(gps.to_pandas())
    assert routes["trip_id"].to_pylist() == [first + 1, first]
    assert routes["edges"].to_pylist() == [[first + names.index(name) for name in ROUTE]] * 2
    assert fixes["edge_id"][0].as_py() == first + names.index(ROUTE[0])


def test_one_fix_is_too_few(town, matcher):
    (row,) = matcher.match(town.build_gps([(100, 200)])).to_pylist()
    assert (row["status"], row["edges"], row["confidence"]) == ("too_few_points", [], None)


def test_two_fixes_are_enough(town, matcher):
    assert match_edges(matcher, town.build_gps([(100, 200), (900, 200)], every_s=90)) == [
        build_edge_ids("0,1 1,1 2,1 3,1 4,1 5,1")
    ]


def test_a_hundred_thousand_fixes(town, matcher):
    lap = [(800, 200), (800, 800), (200, 800), (200, 200)]
    points = sample_polyline([(300, 200), *lap * 420, (300, 200)], 10, 5)
    assert len(points) > 100_000
    one_lap = build_edge_ids("1,1 2,1 3,1 4,1 4,2 4,3 4,4 3,4 2,4 1,4 1,3 1,2 1,1")
    assert match_edges(matcher, town.build_gps(points, every_s=1)) == [one_lap * 420 + one_lap[:1]]


def test_a_network_cut_into_components_gives_parts():
    nodes = {"a": (0, 0), "b": (300, 0), "c": (600, 0), "d": (680, 0), "e": (1000, 0), "f": (1300, 0)}
    town = SyntheticNetwork(nodes, build_two_way_roads(*"abc") + build_two_way_roads(*"def"))
    matcher = Matcher(town.network)
    assert match_edges(matcher, town.build_gps(sample_polyline([(100, 0), (1200, 0)]))) == [
        build_edge_ids("a b c"),
        build_edge_ids("d e f"),
    ]
    assert matcher.match(town.build_gps([(100, 0), (1200, 0)], every_s=100))["status"].to_pylist() == ["unreachable"]


def test_a_nearer_road_that_leads_nowhere_is_not_taken():
    nodes = {"a": (0, 0), "b": (1000, 0), "c": (300, 12), "d": (700, 12)}
    town = SyntheticNetwork(nodes, build_two_way_roads("a", "b") + build_two_way_roads("c", "d"))
    assert match_edges(Matcher(town.network), town.build_gps(sample_polyline([(100, 8), (900, 8)]))) == [["a>b"]]


@pytest.mark.parametrize("centre", [(13.4, 52.5), (104.1, 30.7)])
def test_swapped_coordinates_are_named(centre):
    town = build_grid_network(centre=centre)
    gps = town.build_gps(sample_polyline(CORNERS)).rename_columns({"lon": "lat", "lat": "lon"})
    with pytest.raises(InputError, match="swapped"):
        Matcher(town.network).match(gps)


def test_a_feed_from_another_city_is_named(matcher):
    with pytest.raises(InputError, match=r"lon 2\.3.*another city"):
        matcher.match(build_grid_network(centre=(2.3, 48.9)).build_gps(sample_polyline(CORNERS)))


def test_coordinates_in_metres_are_named(matcher):
    with pytest.raises(InputError, match="not in degrees"):
        matcher.match(pa.table({"trip_id": [1, 1], "lon": [391e3, 392e3], "lat": [5819e3, 5820e3]}))


@pytest.mark.parametrize("centre", [(15.6, 78.2), (179.995, -16.8), (0, 89.999)])
def test_high_latitudes_and_the_180th_meridian(centre):
    town = build_grid_network(centre=centre)
    routes, fixes = Matcher(town.network).match_fixes(town.build_gps(sample_polyline(CORNERS, noise_m=4)))
    assert routes["edges"].to_pylist() == [ROUTE]
    assert routes["length_m"][0].as_py() == pytest.approx(1200, abs=15)
    assert fixes["distance_m"].to_numpy().max() < 15


def test_a_small_loop_that_avoids_a_forbidden_turn_is_kept():
    nodes = {"w": (-300, 0), "j": (0, 0), "n": (0, 300), "a": (12, 0), "b": (0, -12)}
    town = SyntheticNetwork(nodes, [("w", "j"), ("j", "n"), ("j", "a"), ("a", "b"), ("b", "j")])
    edges = town.network.edges.append_column("forbidden_turns", pa.array([["j>n"], [], [], [], []]))
    gps = town.build_gps([(-200, 0), (-100, 0), (0, 100), (0, 200)], every_s=20)
    assert Matcher(town.network).match(gps)["edges"].to_pylist() == [build_edge_ids("w j n")]
    assert Matcher(Network(town.network.nodes, edges)).match(gps)["edges"].to_pylist() == [
        build_edge_ids("w j a b j n")
    ]
