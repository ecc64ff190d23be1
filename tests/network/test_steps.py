"""Turn-by-turn steps on small maps. Node 23 lies in column 2 and row 3 of a grid."""

from itertools import pairwise

import numpy as np
import pytest

from mobility.kernels.arrays import Ragged
from mobility.network.junctions import RoadAttributes
from mobility.network.partial_routes import PartialRoutes
from mobility.network.steps import build_steps
from tests.network.extracts import list_node_pairs, make_restriction, make_way, read_osm


def build_route_steps(network, *nodes):
    edges = np.array([list_node_pairs(network).index(pair) for pair in pairwise(nodes)])
    route = network.substitute_copies(Ragged(np.array([0, len(edges)]), edges))
    (steps,) = build_steps(network, RoadAttributes.from_network(network), PartialRoutes.from_whole_edges(route))
    assert [steps[0].maneuver_type, steps[-1].maneuver_type] == ["depart", "arrive"]
    return steps


def list_maneuvers(network, *nodes):
    return [(step.maneuver_type, step.modifier) for step in build_route_steps(network, *nodes)[1:-1]]


def test_steps_name_ramps_road_numbers_and_ferries(tmp_path):
    network = read_osm(
        tmp_path,
        make_way(1, [12, 22, 92], highway="motorway", ref="A 3"),
        make_way(2, [22, 61], highway="motorway_link", oneway="yes"),
        make_way(3, [61, 91], highway=None, route="ferry"),
    )
    steps = build_route_steps(network, 12, 22, 61, 91)
    assert [(step.maneuver_type, step.modifier, step.ref, step.is_ferry) for step in steps] == [
        ("depart", None, "A 3", False),
        ("off ramp", "slight right", "", False),
        ("notification", "straight", "", True),
        ("arrive", None, "", True),
    ]
    assert list_maneuvers(network, 12, 22, 92) == []


@pytest.mark.parametrize(("start", "side"), [(14, "slight left"), (16, "slight right")])
def test_ramp_merges_toward_the_motorway(tmp_path, start, side):
    motorway = make_way(1, [15, 55, 95], highway="motorway")
    network = read_osm(tmp_path, motorway, make_way(2, [start, 55], highway="motorway_link", oneway="yes"))
    assert list_maneuvers(network, start, 55, 95) == [("merge", side)]
    assert list_maneuvers(network, 15, 55, 95) == []


def test_fork_names_the_side_even_if_both_branches_bend_left(tmp_path):
    ways = [[15, 45], [45, 96], [45, 98]]
    network = read_osm(
        tmp_path, *(make_way(n, way, highway="motorway_link", oneway="yes") for n, way in enumerate(ways, 1))
    )
    assert list_maneuvers(network, 15, 45, 96) == [("fork", "slight right")]
    assert list_maneuvers(network, 15, 45, 98) == [("fork", "slight left")]


@pytest.mark.parametrize(
    ("ring", "driving_side", "exits"),
    [([45, 54, 65, 56, 45], "right", [1, 2, 3]), ([45, 56, 65, 54, 45], "left", [3, 2, 1])],
)
def test_roundabout_counts_exits_and_determines_the_driving_side(tmp_path, ring, driving_side, exits):
    arms = {"South": [54, 51], "East": [65, 95], "North": [56, 59], "West": [45, 15]}
    roads = (make_way(number, nodes, name=name) for number, (name, nodes) in enumerate(arms.items(), 2))
    network = read_osm(tmp_path, make_way(1, ring, junction="roundabout"), *roads)
    assert RoadAttributes.from_network(network).driving_side == driving_side
    for (name, (_, end)), exit_number in zip(arms.items(), exits, strict=False):
        steps = build_route_steps(network, 15, *ring[: exit_number + 1], end)[1:-1]
        assert [(step.maneuver_type, step.exit_number, step.name) for step in steps] == [
            ("roundabout", exit_number, name),
            ("exit roundabout", exit_number, name),
        ]
    assert [step.exit_number for step in build_route_steps(network, 15, *ring[:2])] == [None] * 3


def test_intersections_list_every_road_and_which_may_be_entered(tmp_path):
    ways = make_way(1, [15, 35], name="A"), make_way(2, [35, 55], name="A"), make_way(3, [35, 38])
    others = make_way(4, [32, 35], oneway="yes"), make_way(5, [51, 55, 59], name="B")
    network = read_osm(tmp_path, *ways, *others, make_restriction("no_left_turn", 1, 35, 3))
    depart, turn, _ = build_route_steps(network, 15, 35, 55, 59)
    assert depart.intersections[1] == (1, [0, 90, 180, 270], [False, True, False, False], 3, 1)
    assert (turn.maneuver_type, turn.modifier, turn.bearing_before, turn.bearing_after) == (
        "end of road",
        "left",
        90,
        0,
    )
