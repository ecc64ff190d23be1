"""Stored routes moved between two versions of a network, against the known edits."""

from operator import eq

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility import InputError, Network, migrate_routes, read_network
from mobility.network.migration.fingerprint import get_network_fingerprint
from tests.map_edits import edit_network
from tests.oracles import build_random_network

METRES_PER_DEGREE = 111_195


def build_network(points_m, streets, **columns):
    """Each street is a string of node names, driven in that order. Its edge has that string as its id."""
    nodes = [(name, x / METRES_PER_DEGREE, y / METRES_PER_DEGREE) for name, (x, y) in points_m.items()]
    positions = {name: f"{lon!r} {lat!r}" for name, lon, lat in nodes}
    edges = {
        "edge_id": streets,
        "source": [street[0] for street in streets],
        "target": [street[-1] for street in streets],
        "geometry": [f"LINESTRING ({', '.join(map(positions.get, street))})" for street in streets],
    }
    return Network(pd.DataFrame(nodes, columns=["node_id", "lon", "lat"]), pd.DataFrame(edges | columns))


def migrate_route(edges, old, new, **columns):
    table = pa.table({"trip_id": [1], "edges": [edges], **{name: [value] for name, value in columns.items()}})
    return migrate_routes(table, old, new).to_pylist()[0]


def sample_walks(network, rng):
    walks = []
    for edge in rng.integers(network.edge_count, size=40).tolist():
        walk = [edge]
        while len(walk) < 8 and len(
            exits := np.setdiff1d(np.flatnonzero(network.source == network.target[walk[-1]]), walk)
        ):
            walk.append(int(rng.choice(exits)))
        walks.append(network.edge_ids.take(np.array(walk)).to_pylist())
    return walks


@settings(derandomize=True, deadline=None, database=None, max_examples=8)
@given(st.integers(0, 1000), st.booleans())
def test_renumbered_networks_with_degenerate_edges_map_exactly(seed, text_ids):
    old = build_random_network(seed, text_ids=text_ids)
    edited, walks = edit_network(old, seed=seed), sample_walks(old, np.random.default_rng(seed))
    migrated = migrate_routes(pa.table({"edges": walks}), old, edited.network)
    assert migrated["edges"].to_pylist() == [edited.convert_route(walk) for walk in walks]


@pytest.mark.parametrize("shift_m", [0, 4])
def test_routes_survive_splits_and_merges_unless_their_road_is_removed(city, city_tables, shift_m):
    routes, removed = city_tables[0][:400], list(range(0, city.edge_count, 60))
    edited = edit_network(city, split_fraction=0.3, removed_rows=removed, shift_m=shift_m)
    routes = routes.select(["trip_id", "edges"])
    migrated, old_routes = migrate_routes(routes, city, edited.network), routes["edges"].to_pylist()
    survives = np.array([set(removed).isdisjoint(route) for route in old_routes])
    assert 0.05 < survives.mean() < 0.95
    assert migrated["status"].to_pylist() == np.where(survives, "ok", "road_removed").tolist()
    expected = [
        edited.convert_route(route) if is_kept else [] for route, is_kept in zip(old_routes, survives, strict=True)
    ]
    # A junction that moves along a straight road leaves a metre or two of the old edge on its neighbour.
    min_equal_fraction = 0.98 if shift_m else 1
    assert np.mean(list(map(eq, migrated["edges"].to_pylist(), expected, strict=True))) >= min_equal_fraction
    restored = migrate_routes(migrated.filter(survives), edited.network, city)
    originals = routes.filter(survives)["edges"].to_pylist()
    assert np.mean(list(map(eq, restored["edges"].to_pylist(), originals, strict=True))) >= min_equal_fraction


def test_routes_migrate_to_a_network_with_restriction_copies(restricted_city, restricted_tables):
    edited, routes = edit_network(restricted_city, split_fraction=1), restricted_tables[0]["edges"].to_pylist()
    migrated = migrate_routes(
        pa.table({"edges": list(map(edited.convert_route, routes))}), edited.network, restricted_city
    )
    assert migrated["edges"].to_pylist() == routes


def test_offsets_and_entry_times_follow_a_split_and_a_merge():
    points = {"a": (0, 0), "b": (100, 0), "c": (200, 0), "d": (300, 0), "e": (400, 0), "f": (500, 0)}
    old, new = build_network(points, ["abc", "cd", "def"]), build_network(points, ["ab", "bcde", "ef"])
    start = pd.Timestamp("2024-05-01 12:00", tz="Europe/Lisbon")
    times = [start + pd.Timedelta(seconds=seconds) for seconds in (0, 30, 40)]
    end = start + pd.Timedelta(seconds=100)
    route = migrate_route(
        ["abc", "cd", "def"], old, new, start_offset_m=50, end_offset_m=150, entry_times=times, end_time=end, fare=7.5
    )
    assert (route["edges"], route["fare"], route["end_time"]) == (["ab", "bcde", "ef"], 7.5, end)
    assert [route[name] for name in ("start_offset_m", "end_offset_m", "length_m")] == pytest.approx(
        [50, 50, 400], abs=0.01
    )
    assert [(time - start).total_seconds() for time in route["entry_times"]] == pytest.approx([0, 10, 80], abs=0.01)
    assert str(route["entry_times"][0].tzinfo) == "Europe/Lisbon"

    route = migrate_route(["abc", "cd"], old, new, start_offset_m=150)
    assert route["edges"] == ["bcde"]
    assert [route["start_offset_m"], route["end_offset_m"]] == pytest.approx([50, 200], abs=0.01)
    assert migrate_route(["abc"], old, new)["start_offset_m"] is None


def test_a_route_goes_round_a_new_roundabout():
    arms = {"s": (0, -200), "w": (-200, 0), "e": (200, 0), "n": (0, 200)}
    old = build_network(arms | {"x": (0, 0)}, ["sx", "xw", "xe", "xn"])
    ring = {"S": (0, -18), "E": (18, 0), "N": (0, 18), "W": (-18, 0)}
    new = build_network(arms | ring, ["sS", "Ww", "Ee", "Nn", "SE", "EN", "NW", "WS"])
    route = migrate_route(["sx", "xw"], old, new)
    assert route["edges"] == ["sS", "SE", "EN", "NW", "Ww"]
    assert route["bridged_m"] > 0


@pytest.mark.parametrize("main_road", [["ab", "bc", "cd"], ["abcd"]], ids=["same-edges", "merged"])
def test_a_removed_side_road_is_not_replaced_by_the_unchanged_road_beside_it(main_road):
    points = {"a": (0, 0), "b": (100, 0), "c": (160, 0), "d": (260, 0), "p": (130, 10)}
    old, new = build_network(points, ["ab", "bc", "cd", "bpc"]), build_network(points, main_road)
    assert migrate_route(["ab", "bpc", "cd"], old, new)["status"] == "road_removed"
    assert migrate_route(["ab", "bc", "cd"], old, new)["edges"] == main_road


def test_a_reversed_one_way_street_counts_as_removed_and_a_cut_junction_as_disconnected():
    points = {"a": (0, 0), "b": (100, 0), "B": (100, 0), "c": (200, 0)}
    old = build_network(points, ["ab", "bc"])
    assert migrate_route(["ab", "bc"], old, build_network(points, ["ab", "cb"]))["status"] == "road_removed"
    assert migrate_route(["ab", "bc"], old, build_network(points, ["ab", "Bc"]))["status"] == "disconnected"


def test_a_u_turn_moves_to_the_end_of_an_extended_dead_end():
    points = {"a": (0, 0), "b": (100, 0), "c": (300, 0)}
    route = migrate_route(["ab", "ba"], build_network(points, ["ab", "ba"]), build_network(points, ["abc", "cba"]))
    assert (route["edges"], route["bridged_m"]) == (["abc", "cba"], pytest.approx(400, abs=0.1))


def test_a_way_id_identifies_a_road_that_was_redrawn_far_away():
    points = {"a": (0, 0), "b": (100, 0), "c": (400, 0), "p": (150, 70), "q": (350, 70)}
    old = build_network(points, ["ab", "bc"], osm_way_id=[1, 2])
    for way_ids, expected in (([1, 2, 2], ["ab", "bp", "pqc"]), ([1, 3, 3], [])):
        new = build_network(points, ["ab", "bp", "pqc"], osm_way_id=way_ids)
        assert migrate_route(["ab", "bc"], old, new, end_offset_m=200)["edges"] == expected


def test_an_added_shape_point_changes_an_openstreetmap_edge_id_but_not_the_route(tmp_path):
    networks = []
    for references in ((1, 2, 3), (1, 9, 2, 3)):
        nodes = {1: (0, 0), 2: (0.005, 0), 3: (0.01, 0), 4: (0.005, 0.006), 9: (0.002, 0.0001)}
        xml = [f'<node id="{node}" lon="{lon}" lat="{lat}"/>' for node, (lon, lat) in nodes.items()]
        for way, way_nodes in enumerate((references, (2, 4)), 1):
            members = "".join(f'<nd ref="{node}"/>' for node in way_nodes)
            xml.append(f'<way id="{way}">{members}<tag k="highway" v="residential"/></way>')
        (tmp_path / "map.osm").write_text(f'<osm version="0.6">{"".join(xml)}</osm>')
        networks.append(read_network(tmp_path / "map.osm"))
    assert migrate_route([10000, 10002], *networks)["edges"] == [10000, 10004]


def test_invalid_rows_get_a_status_and_keep_their_index():
    network = build_network({"a": (0, 0), "b": (100, 0), "c": (200, 0)}, ["ab", "bc"])
    routes = pd.DataFrame(
        {
            "query_id": range(6),
            "edges": [["ab", "ab", "bc"], ["ab", "zz"], ["bc", "ab"], [], None, ["ab"]],
            "status": ["ok", "ok", "ok", "unreachable", None, "not_arrived"],
        }
    )
    migrated = migrate_routes(routes, network, network).to_pydict()
    assert migrated["status"] == ["ok", "unknown_edge", "disconnected", "unreachable", "no_route", "not_arrived"]
    assert (migrated["query_id"], migrated["edges"]) == (list(range(6)), [["ab", "bc"], [], [], [], [], ["ab"]])
    assert migrate_routes(routes[:0], network, network).num_rows == 0


def test_the_fingerprint_depends_only_on_ids_and_shapes(city):
    edges = city.edges.to_pandas()
    equivalent = edges[::-1].assign(edge_id=edges["edge_id"].astype(str), speed_kph=10.0)
    assert get_network_fingerprint(Network(city.nodes, equivalent)) == get_network_fingerprint(city)
    swapped = Network(city.nodes, edges.assign(edge_id=edges["edge_id"].replace({0: 1, 1: 0})))
    others = (
        swapped,
        Network(city.nodes, edges[1:]),
        Network(city.nodes, edges.assign(source=edges["target"], target=edges["source"])),
    )
    assert len({get_network_fingerprint(network) for network in (city, *others)}) == 4


def test_the_fingerprint_of_a_network_never_changes():
    """Stored routes hold it."""
    assert get_network_fingerprint(build_network({"a": (0, 0), "b": (100, 0)}, ["ab", "ba"])) == "nb8735b85c211fdf0"


def test_routes_of_another_network_and_maps_of_another_area_are_refused():
    points = {"a": (0, 0), "b": (100, 0), "c": (200, 0), "x": (0, 5000), "y": (100, 5000)}
    old, new = build_network(points, ["ab", "bc"]), build_network(points, ["abc"])
    with pytest.raises(InputError, match=f"belong to the network {get_network_fingerprint(new)}"):
        migrate_route(["ab"], old, new, network_fingerprint=get_network_fingerprint(new))
    with pytest.raises(InputError, match="shares no road"):
        migrate_route(["ab"], old, build_network(points, ["xy"]))
