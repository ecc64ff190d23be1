"""Classifies moves from one edge to the next, with OSRM's manoeuvre types and modifiers."""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import BoolArray, IntArray, ObjectArray, Ragged
from mobility.network.graph import Network
from mobility.network.junctions import MINOR_RANK, RoadAttributes, compute_turn_angles

_MODIFIER_BOUNDS_DEG = (-175, -120, -40, -20, 21, 41, 121, 176)
_MODIFIERS = np.array(
    ["uturn", "sharp left", "left", "slight left", "straight", "slight right", "right", "sharp right", "uturn"], object
)
_MIN_U_TURN_DEG = 125
# A move within this angle continues straight.
_MAX_STRAIGHT_DEG = 35
# Without a rival, a move needs no instruction within the first angle, or within the second if it stays on its road.
_MAX_BEND_DEG, _MAX_SAME_ROAD_BEND_DEG = 50, 90
# The branches of a fork lie within this angle of the straight line.
_MAX_FORK_DEG = 42
# At a T junction, every road lies within this range of angles.
_T_JUNCTION_DEG = (55, 125)
# The type of a move that needs no instruction.
NO_MANEUVER = ""


class Maneuvers(NamedTuple):
    """One item for each move."""

    types: ObjectArray
    modifiers: ObjectArray
    # Whether the move passes an exit of a roundabout without taking it.
    passes_exit: BoolArray


class _Alternatives(NamedTuple):
    """The other legal moves from each move's first edge, apart from U-turns. One item for each."""

    move_count: int
    moves: IntArray
    edges: IntArray
    angles: IntArray

    def has_any(self, mask: BoolArray | slice = slice(None)) -> BoolArray:
        """Marks the moves that have an alternative in `mask`."""
        return np.bincount(self.moves[mask], minlength=self.move_count) > 0


def classify_moves(network: Network, roads: RoadAttributes, before: IntArray, after: IntArray) -> Maneuvers:
    """`after[i]` follows `before[i]`. A roundabout has a manoeuvre at its entry and at its exit."""
    bearings = roads.arms.get_end_bearings(before)
    angles = compute_turn_angles(bearings, roads.arms.get_start_bearings(after))
    others = _find_alternatives(network, roads, before, after, bearings)
    is_same_road, is_new_road = _compare_roads(roads, before, after)
    is_rival, is_branch = _find_rivals(roads, before, after, angles, others, is_same_road)
    arms = roads.arms.bearings.take(network.target[before])

    has_straighter_rival = others.has_any(is_rival & (np.abs(others.angles) < np.abs(angles)[others.moves]))
    is_obvious = (np.abs(angles) <= _MAX_STRAIGHT_DEG) & ~has_straighter_rival
    max_bend_deg = np.where(is_same_road, _MAX_SAME_ROAD_BEND_DEG, _MAX_BEND_DEG)
    is_obvious |= ~others.has_any(is_rival) & (np.abs(angles) <= max_bend_deg)
    joins_main_road = is_new_road & (
        (roads.ranks[after] < roads.ranks[before]) | (roads.is_link[before] & ~roads.is_link[after])
    )
    is_turn = (~is_obvious | joins_main_road) & (others.has_any() | ((arms.sizes > 2) & ~is_same_road))

    is_u_turn = (network.source[before] == network.target[after]) & (np.abs(angles) > _MIN_U_TURN_DEG)
    is_on_roundabout, was_on_roundabout = roads.is_roundabout[after], roads.is_roundabout[before]
    enters_ramp = roads.is_ramp[after] & ~roads.is_ramp[before] & others.has_any()
    merge_sides, is_fork = _find_merge_sides(network, roads, before, after, bearings), others.has_any(is_branch)
    names, conditions = zip(
        ("continue", is_u_turn),
        (NO_MANEUVER, was_on_roundabout & is_on_roundabout),
        ("roundabout", is_on_roundabout),
        ("exit roundabout", was_on_roundabout),
        ("off ramp", enters_ramp & roads.is_expressway[before]),
        ("on ramp", enters_ramp),
        ("merge", merge_sides != 0),
        ("fork", is_fork),
        ("continue", is_turn & is_same_road),
        ("end of road", is_turn & _is_t_junction(arms, bearings)),
        ("turn", is_turn),
        ("notification", roads.is_ferry[before] != roads.is_ferry[after]),
        ("new name", is_new_road),
        (NO_MANEUVER, np.ones(len(before), bool)),
        strict=True,
    )
    types = np.array(names, object)[np.argmax(conditions, axis=0)]

    # Where roads diverge or converge at a small angle, the driver needs the side and not the angle.
    is_diverging = np.where(is_fork[others.moves], is_branch, np.abs(others.angles) <= _MAX_BEND_DEG)
    is_left = others.angles < angles[others.moves]
    sides = others.has_any(is_diverging & is_left).astype(int) - others.has_any(is_diverging & ~is_left)
    sides = np.where(merge_sides != 0, merge_sides, sides)
    needs_side = (types == "merge") | (types == "fork") | (enters_ramp & (np.abs(angles) <= _MAX_STRAIGHT_DEG))
    modifiers = _MODIFIERS[
        np.where(needs_side, len(_MODIFIERS) // 2 + sides, np.digitize(angles, _MODIFIER_BOUNDS_DEG))
    ]
    is_exit = ~roads.is_roundabout[others.edges] & (roads.ranks[others.edges] < MINOR_RANK)
    passes_exit = was_on_roundabout & is_on_roundabout & others.has_any(is_exit)
    return Maneuvers(types, np.where(is_u_turn, "uturn", modifiers), passes_exit)


def get_successors(network: Network, edges: IntArray) -> Ragged:
    """The edges that may follow each of `edges`, apart from the one that leads straight back."""
    successors = Ragged(network.turns.offsets, network.turns.target).take(edges)
    is_reversal = network.target[successors.values] == network.source[edges][successors.row_indices]
    return successors.filter_values(~is_reversal)


def _find_alternatives(
    network: Network, roads: RoadAttributes, before: IntArray, after: IntArray, bearings: IntArray
) -> _Alternatives:
    edges = get_successors(network, before)
    edges = edges.filter_values(network.edge_rows[edges.values] != network.edge_rows[after][edges.row_indices])
    angles = compute_turn_angles(bearings[edges.row_indices], roads.arms.get_start_bearings(edges.values))
    return _Alternatives(len(before), edges.row_indices, edges.values, angles)


def _find_rivals(
    roads: RoadAttributes,
    before: IntArray,
    after: IntArray,
    angles: IntArray,
    others: _Alternatives,
    is_same_road: BoolArray,
) -> tuple[BoolArray, BoolArray]:
    """Marks the alternatives that a driver could mistake for the move, and those of them that form a fork with it."""
    before, after, angles = (column[others.moves] for column in (before, after, angles))
    is_same_road = is_same_road[others.moves]
    ranks, is_link = roads.ranks[others.edges], roads.is_link[others.edges]
    rank_gaps = ranks - np.maximum(roads.ranks[before], roads.ranks[after])
    is_rival = (rank_gaps < np.where(is_same_road, 1, 2)) & (~is_link | roads.is_link[before] | roads.is_link[after])
    is_similar = (is_link == roads.is_link[after]) & (np.abs(rank_gaps) <= 1)
    is_similar &= (_compare_roads(roads, before, others.edges)[0] == is_same_road) | (ranks < roads.ranks[after])
    is_narrow = np.maximum(np.abs(others.angles), np.abs(angles)) <= _MAX_FORK_DEG
    # A road that runs straight on is obvious beside one that bends away, except on a ramp.
    is_balanced = (np.abs(others.angles) <= 2 * np.abs(angles) + _MODIFIER_BOUNDS_DEG[4]) | roads.is_ramp[before]
    return is_rival, is_rival & is_similar & is_narrow & is_balanced


def _compare_roads(roads: RoadAttributes, before: IntArray, after: IntArray) -> tuple[BoolArray, BoolArray]:
    """Whether each move stays on a road, and whether it enters another. Numbers decide unless both edges have names."""
    names, refs = roads.names, roads.refs
    has_name, has_ref = names.take(after) != "", refs.take(after) != ""
    is_same = np.where(
        has_name & (names.take(before) != ""),
        names.codes[before] == names.codes[after],
        has_ref & (refs.codes[before] == refs.codes[after]),
    )
    return is_same, ~is_same & (has_name | has_ref)


def _find_merge_sides(
    network: Network, roads: RoadAttributes, before: IntArray, after: IntArray, bearings: IntArray
) -> IntArray:
    """-1 where a ramp joins an expressway that lies to its left, 1 where that lies to its right, and otherwise 0."""
    sides = np.zeros(len(before), np.int64)
    if len(moves := np.flatnonzero(roads.is_ramp[before] & roads.is_expressway[after])):
        incoming = network.incoming_edges.take(network.target[before[moves]])
        angles = compute_turn_angles(
            bearings[moves][incoming.row_indices], roads.arms.get_end_bearings(incoming.values)
        )
        is_mainline = roads.is_expressway[incoming.values] & (np.abs(angles) < 90)
        # A mainline that comes from the left heads further to the right than the ramp does.
        sides[moves] = np.sign(incoming.sum_rows(np.where(angles < 0, 1, -1) * is_mainline))
    return sides


def _is_t_junction(arms: Ragged, bearings: IntArray) -> BoolArray:
    angles = compute_turn_angles(bearings[arms.row_indices], arms.values)
    is_lateral = (np.abs(angles) >= _T_JUNCTION_DEG[0]) & (np.abs(angles) <= _T_JUNCTION_DEG[1])
    return (arms.sizes == 3) & (
        arms.sum_rows(is_lateral & (angles < 0)) * arms.sum_rows(is_lateral & (angles > 0)) == 1
    )
