import bz2
import gzip
from itertools import pairwise

import numpy as np
import osmium
import pytest
import shapely

from mobility import InputError, read_network
from mobility.kernels.arrays import Ragged
from mobility.network.readers import limits
from mobility.routes.trips import find_route_turns
from tests.network.extracts import list_node_pairs, make_document, make_node, make_restriction, make_way, read_osm

BOTH, FORWARD, BACKWARD = [(11, 21), (21, 11)], [(11, 21)], [(21, 11)]
# Four arms around node 22: west, east, south and north.
CROSS = [make_way(1, [12, 22]), make_way(2, [22, 32]), make_way(3, [21, 22]), make_way(4, [22, 23])]
# A dual carriageway, east along row 1 and west along row 3, with a crossing of two ways in column 2.
DUAL = [
    *(
        make_way(number, nodes, oneway="yes")
        for number, nodes in enumerate([[11, 21], [21, 31], [33, 23], [23, 13]], 1)
    ),
    *(make_way(number, nodes) for number, nodes in enumerate([[21, 22], [23, 22], [20, 21], [23, 24]], 5)),
]


def is_route_allowed(network, *nodes):
    row = {pair: row for row, pair in enumerate(list_node_pairs(network))}
    route = Ragged(np.array([0, len(nodes) - 1]), np.array([row[pair] for pair in pairwise(nodes)]))
    return bool((find_route_turns(network, network.substitute_copies(route)).values >= 0).all())


def test_ways_are_split_at_junctions_and_keep_their_shape_and_ids(tmp_path):
    name = "Rua 20, São=João %20% @ 北路"
    network = read_osm(
        tmp_path,
        make_way(7, [11, 12, 12, 22, 32], name=name),
        make_way(8, [22, 23], oneway="yes"),
        make_way(9, [12, 13], highway="footway"),
    )
    assert list_node_pairs(network) == [(11, 22), (22, 11), (22, 32), (32, 22), (22, 23)]
    assert network.edges["edge_id"].to_pylist() == [70000, 70001, 70006, 70007, 80000]
    assert network.edges["osm_way_id"].to_pylist() == [7, 7, 7, 7, 8]
    assert network.edges["name"].to_pylist() == [name] * 4 + [None]
    assert (
        shapely.from_wkb(network.edges["geometry"][1].as_py()).wkt
        == "LINESTRING (0.002 0.002, 0.001 0.002, 0.001 0.001)"
    )
    assert network.length_m == pytest.approx(np.array([2, 2, 1, 1, 1]) * 111.2, abs=0.1)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        *(({"oneway": value}, FORWARD) for value in ("yes", "true", "1")),
        *(({"oneway": value}, BACKWARD) for value in ("-1", "reverse")),
        *(({"oneway": value}, BOTH) for value in ("no", "false", "0", "alternating")),
        ({"oneway": "reversible"}, []),
        ({"highway": "motorway"}, FORWARD),
        ({"highway": "motorway", "oneway": "no"}, BOTH),
        ({"highway": "motorway", "oneway": "-1"}, BACKWARD),
        ({"highway": "motorway_link"}, BOTH),
        ({"junction": "roundabout"}, FORWARD),
        ({"junction": "circular", "oneway": "no"}, BOTH),
        ({"oneway": "yes", "oneway__bicycle": "no"}, FORWARD),
        ({"oneway__motor_vehicle": "yes"}, FORWARD),
        ({"access": "private"}, BOTH),
        ({"access": "destination"}, BOTH),
        ({"access": "no", "motor_vehicle": "yes"}, BOTH),
        ({"access": "no", "motorcar": "unknown"}, []),
        ({"vehicle": "yes", "motorcar": "no"}, []),
        ({"motor_vehicle": "agricultural;forestry"}, []),
        ({"motor_vehicle": "agricultural; destination"}, BOTH),
        ({"vehicle__forward": "no"}, BACKWARD),
        ({"highway": "service", "service": "emergency_access"}, []),
        ({"highway": "service", "area": "yes"}, []),
        ({"highway": "track"}, []),
        ({"highway": "track", "motorcar": "yes"}, BOTH),
        ({"highway": "footway", "access": "yes"}, []),
        ({"highway": "construction", "motorcar": "yes"}, []),
    ],
)
def test_tags_decide_which_ways_a_car_may_drive(tmp_path, tags, expected):
    network = read_osm(tmp_path, make_way(1, [11, 21], **tags), make_way(2, [55, 56], oneway="yes"))
    assert list_node_pairs(network) == [*expected, (55, 56)]
    assert sum(network.left_out.values()) == (not expected)


def test_speed_limits_have_units_directions_and_implicit_values(tmp_path):
    cases = [
        ({"maxspeed": "50"}, 50, 50),
        ({"maxspeed": "30 mph"}, 48.28, 48.28),
        ({"maxspeed": "10 knots", "maxspeed__backward": "7.5km/h"}, 18.52, 7.5),
        ({"maxspeed": "DE:rural", "maxspeed__forward": "70;60"}, 60, 100),
        ({"maxspeed__type": "GB:nsl_single"}, 96.56, 96.56),
        ({"source__maxspeed": "DE:zone30"}, 30, 30),
        ({"maxspeed": "none", "source__maxspeed": "sign"}, np.nan, np.nan),
    ]
    network = read_osm(tmp_path, *(make_way(row, [row, row + 10], **case[0]) for row, case in enumerate(cases, 1)))
    expected = [speed for case in cases for speed in case[1:]]
    assert network.edges["speed_kph"].to_numpy() == pytest.approx(expected, abs=0.01, nan_ok=True)


def test_a_way_that_leaves_the_extract_is_not_bridged_and_keeps_its_ids(tmp_path):
    network = read_osm(tmp_path, make_way(1, [500, 11, 12, 501, 14, 15, 502, 17], oneway="yes"), make_way(2, [501, 33]))
    assert list_node_pairs(network) == [(11, 12), (14, 15)]
    assert network.edges["edge_id"].to_pylist() == [10002, 10008]
    assert network.left_out == {"parts of ways beyond the extract": 2}


def test_order_duplicates_and_compression_do_not_matter(tmp_path):
    elements = [*CROSS, make_restriction("no_left_turn", 1, 22, 4)]
    expected = read_osm(tmp_path, *elements)
    with osmium.SimpleWriter(tmp_path / "map.osm.pbf") as writer:
        osmium.apply(tmp_path / "map.osm", writer)
    shuffled = make_document(*elements[::-1], CROSS[1], *map(make_node, range(99, 0, -1))).encode()
    for name, pack in {"A.OSM": bytes, "a.osm.gz": gzip.compress, "a.osm.bz2": bz2.compress, "a.xml": bytes}.items():
        (tmp_path / name).write_bytes(pack(shuffled))
    for file in tmp_path.iterdir():
        network = read_network(file)
        assert (network.nodes, network.edges) == (expected.nodes, expected.edges)


def test_negative_ids_and_locations_on_ways_are_read(tmp_path):
    network = read_osm(
        tmp_path, make_node(-44), make_way(-1, [11, -44], oneway="yes"), make_way(1, [-44, 12], oneway="yes")
    )
    assert list_node_pairs(network) == [(11, -44), (-44, 12)]
    assert network.lon.tolist() == [0.004, 0.001, 0.001]
    placed = (
        make_way(1, [1, 2]).replace('ref="1"', 'ref="1" lon="5" lat="6"').replace('ref="2"', 'ref="2" lon="5" lat="7"')
    )
    (tmp_path / "overpass.osm").write_text(make_document(placed))
    assert read_network(tmp_path / "overpass.osm").lat.tolist() == [6, 7]


@pytest.mark.parametrize(
    ("relation", "forbidden"),
    [
        (make_restriction("no_left_turn", 1, 22, 4), {(12, 23)}),
        (make_restriction("only_straight_on", 1, 22, 2), {(12, 23), (12, 21), (12, 12)}),
        (make_restriction("no_u_turn", 1, 22, 1), {(12, 12)}),
        (make_restriction("no_entry", [1, 3], 22, 4), {(12, 23), (21, 23)}),
        (make_restriction(None, 1, 22, 4, restriction__motorcar="no_left_turn"), {(12, 23)}),
        (make_restriction("no_left_turn", 1, 22, 4, except_="psv;bicycle"), {(12, 23)}),
        (make_restriction("no_left_turn", 1, 22, 4, except_="psv; motorcar"), set()),
        (make_restriction(None, 1, 22, 4, restriction__hgv="no_left_turn"), set()),
        (make_restriction(None, 1, 22, 4, restriction__conditional="no_left_turn @ (07:00-09:00)"), set()),
        (make_restriction("no_left_turn", 1, 22, 4, hour_on="7"), {(12, 23)}),
        (make_restriction("no_right_turn_on_red", 1, 22, 3), set()),
        (make_restriction("only_left_turn", 1, 22, 999), set()),
        (make_restriction("no_left_turn", 1, 55, 4), set()),
    ],
)
def test_a_restriction_via_a_node_forbids_the_expected_turns(tmp_path, relation, forbidden):
    network, arms = read_osm(tmp_path, *CROSS, relation), (12, 32, 21, 23)
    assert {(a, b) for a in arms for b in arms if not is_route_allowed(network, a, 22, b)} == forbidden
    assert sum(network.left_out.values()) == (not forbidden)


@pytest.mark.parametrize("via", [[5, 6], [6, 5]])
def test_a_restriction_through_ways_applies_only_to_routes_from_its_first_way(tmp_path, via):
    network = read_osm(tmp_path, *DUAL, make_restriction("no_u_turn", 1, via, 4))
    assert not is_route_allowed(network, 11, 21, 22, 23, 13)
    assert is_route_allowed(network, 11, 21, 22, 23, 24)
    assert is_route_allowed(network, 20, 21, 22, 23, 13)
    network = read_osm(tmp_path, *DUAL, make_restriction("only_u_turn", 1, via, 4))
    assert is_route_allowed(network, 11, 21, 22, 23, 13)
    assert is_route_allowed(network, 20, 21, 22, 23, 24)
    assert not is_route_allowed(network, 11, 21, 22, 23, 24)
    assert not is_route_allowed(network, 11, 21, 31)
    unrestricted = read_osm(tmp_path, *DUAL, make_restriction("only_u_turn", 1, via, 4), turn_restrictions=False)
    assert is_route_allowed(unrestricted, 11, 21, 22, 23, 24)


@pytest.mark.parametrize(
    ("tags", "passable"),
    [
        ({"barrier": "bollard"}, False),
        ({"barrier": "bollard", "motor_vehicle": "yes"}, True),
        ({"barrier": "gate"}, True),
        ({"barrier": "gate", "access": "no"}, False),
        ({"motor_vehicle": "no"}, False),
        ({"highway": "crossing", "motor_vehicle": "no"}, True),
        ({"barrier": "toll_booth"}, True),
    ],
)
def test_barriers_and_access_tags_on_nodes_block_passage(tmp_path, tags, passable):
    network = read_osm(tmp_path, make_node(21, **tags), make_way(1, [11, 21, 31]))
    if passable:
        assert list_node_pairs(network) == [(11, 31), (31, 11)]
    else:
        assert [is_route_allowed(network, *route) for route in ([11, 21, 31], [31, 21, 11], [11, 21, 11])] == [
            False,
            False,
            True,
        ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.osm.pbf", "<html>Not actual</html>", "cannot be read as OpenStreetMap"),
        (
            "a.osm",
            make_document(make_node(1), make_node(2), make_way(1, [1, 2]))[:-20],
            "cannot be read as OpenStreetMap",
        ),
        ("a.osm", "", "cannot be read as OpenStreetMap"),
        ("a.osm", make_document(make_node(1)), "no ways"),
        ("a.osm", make_document(make_way(1, [1, 2])), "not their nodes"),
        ("a.docx", "", "no known network suffix"),
    ],
)
def test_a_bad_file_is_rejected_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_network(tmp_path / name)


def test_too_large_a_file_and_options_for_other_formats_are_rejected(tmp_path):
    with (tmp_path / "planet.osm.pbf").open("wb") as file:
        file.truncate(limits.MAX_COMPRESSED_BYTES + 1)
    with pytest.raises(InputError, match="the limit is"):
        read_network(tmp_path / "planet.osm.pbf")
    with pytest.raises(InputError, match="`directed` is for GIS"):
        read_osm(tmp_path, *CROSS, directed=False)


def test_a_real_extract_has_the_roads_that_osmnx_finds(real_data):
    osmnx = pytest.importorskip("osmnx")
    path = real_data / "formats/osm/Laufamholzstrasse.osm.xml"
    network, expected = read_network(path), {}
    for *_, attributes in osmnx.graph_from_xml(path, simplify=False, retain_all=True).edges(data=True):
        expected[attributes["osmid"]] = expected.get(attributes["osmid"], 0) + attributes["length"]
    actual = network.edges.to_pandas().groupby("osm_way_id")["length_m"].sum().to_dict()
    assert actual == pytest.approx({way: expected[way] for way in actual}, rel=1e-4)
    assert len(actual) > 10


def test_edges_list_the_osm_id_of_each_point(real_data):
    edges = read_network(real_data / "formats/porto/greater-porto.osm.pbf").edges
    node_ids = edges["osm_node_ids"].to_pylist()
    assert [ids[0] for ids in node_ids] == edges["source"].to_pylist()
    assert [ids[-1] for ids in node_ids] == edges["target"].to_pylist()
    points = shapely.get_coordinates(shapely.from_wkb(edges["geometry"].to_numpy()))
    flat_ids = np.concatenate(node_ids)
    assert len(np.unique(np.column_stack([flat_ids, points]), axis=0)) == len(np.unique(flat_ids))
    assert "roundabout" in edges["junction"].to_pylist()
