"""Matches an old edge's shape to the new network, by the Viterbi algorithm over points sampled along it.

A sample's states are the nearby new edges that run its way, and an unmatched state for where the road is gone.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.geo.spatial_index import SegmentGrid, find_edges_in_radius, find_segment
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.migration.connections import (
    CHANGED,
    SAME_EDGE,
    UNCHANGED,
    ConnectionGraph,
    ConnectionWorkspace,
    create_connection_workspace,
    find_connection,
)

_SAMPLE_SPACING_M = 10.0
# The first and last sample lie this far inside the edge, where only one of a junction's roads fits them.
_INSET_M = 0.1
_MAX_NEARBY_EDGES = 64
_MAX_CANDIDATES = 8
_UNMATCHED = _MAX_CANDIDATES
# A unit of cost is this distance from a sample, or this difference between the lengths of a step on the two maps.
_COST_SCALE_M = 10.0
_HEADING_WEIGHT = 3.0
_OTHER_WAY_COST = 0.5
# The cost of distance from the same OpenStreetMap way is capped, because a way that was redrawn is the same road.
_MAX_SAME_WAY_COST = 2.0
_UNMATCHED_COST = 3.5
_SWITCH_COST = 2.0

# An old edge with the fractions at which a match starts and ends, then the same for the new edge.
type _Match = tuple[float, float, float, float, float, float]


class EdgeShapes(NamedTuple):
    """A network's edges in the new network's projection. `way_codes` is -1 without an OpenStreetMap way."""

    offsets: IntArray
    x_m: FloatArray
    y_m: FloatArray
    point_fractions: FloatArray
    length_m: FloatArray
    way_codes: IntArray


class _Lattice(NamedTuple):
    """Each sample's fraction of the old edge and number of candidates, and those candidates."""

    sample_fractions: FloatArray
    candidate_counts: IntArray
    edges: IntArray
    fractions: FloatArray
    costs: FloatArray


@njit(cache=True)
def match_shapes(
    old: EdgeShapes,
    new: EdgeShapes,
    grid: SegmentGrid,
    graph: ConnectionGraph,
    old_rows: IntArray,
    radius_m: float,
    same_way_radius_m: float,
) -> FloatArray:
    """The matches of `old_rows` to the changed edges of `graph`, in driving order, as rows of `_Match`."""
    matches, workspace = [(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)], create_connection_workspace()
    for row in old_rows:
        lattice = _build_lattice(old, new, grid, graph, row, radius_m, same_way_radius_m)
        spacing_m = old.length_m[row] / (len(lattice.sample_fractions) - 1)
        limits_m = -min(radius_m, _SAMPLE_SPACING_M), spacing_m + 2 * radius_m
        states = _decode_states(graph, workspace, lattice, spacing_m, limits_m)
        _append_matches(matches, graph, workspace, lattice, states, row, limits_m)
    return np.array(matches)[1:]


@njit(cache=True)
def _locate_point(shapes: EdgeShapes, edge: int, fraction: float) -> tuple[float, float, float]:
    """The x, y and heading at `fraction` of `edge`."""
    segment, ratio = find_segment(shapes.offsets, shapes.point_fractions, edge, fraction)
    east_m, north_m = shapes.x_m[segment + 1] - shapes.x_m[segment], shapes.y_m[segment + 1] - shapes.y_m[segment]
    return shapes.x_m[segment] + ratio * east_m, shapes.y_m[segment] + ratio * north_m, math.atan2(north_m, east_m)


@njit(cache=True)
def _build_lattice(
    old: EdgeShapes,
    new: EdgeShapes,
    grid: SegmentGrid,
    graph: ConnectionGraph,
    row: int,
    radius_m: float,
    same_way_radius_m: float,
) -> _Lattice:
    sample_count, way = max(2, math.ceil(old.length_m[row] / _SAMPLE_SPACING_M)) + 1, old.way_codes[row]
    inset = _INSET_M / max(old.length_m[row], 4 * _INSET_M)
    shape = sample_count, _MAX_CANDIDATES
    lattice = _Lattice(
        np.linspace(inset, 1 - inset, sample_count),
        np.zeros(sample_count, np.int64),
        np.empty(shape, np.int64),
        np.empty(shape),
        np.empty(shape),
    )
    edges = np.empty(_MAX_NEARBY_EDGES, np.int32)
    distances_m, fractions = np.empty(_MAX_NEARBY_EDGES), np.empty(_MAX_NEARBY_EDGES)
    for sample in range(sample_count):
        x_m, y_m, heading = _locate_point(old, row, lattice.sample_fractions[sample])
        search_radius_m = radius_m if way < 0 else same_way_radius_m
        for slot in range(find_edges_in_radius(grid, x_m, y_m, search_radius_m, edges, distances_m, fractions)):
            edge, cost = edges[slot], distances_m[slot] / _COST_SCALE_M
            # The grid also holds restriction copies, which follow the last row.
            if edge >= len(graph.change_levels) or graph.change_levels[edge] == UNCHANGED:
                continue
            if way >= 0 and new.way_codes[edge] == way:
                cost = min(cost, _MAX_SAME_WAY_COST)
            elif distances_m[slot] > radius_m:
                continue
            elif way >= 0:
                cost += _OTHER_WAY_COST
            cost += _HEADING_WEIGHT * (1 - math.cos(_locate_point(new, edge, fractions[slot])[2] - heading))
            if cost < _UNMATCHED_COST + _SWITCH_COST:
                _add_candidate(lattice, sample, edge, fractions[slot], cost)
    return lattice


@njit(cache=True)
def _add_candidate(lattice: _Lattice, sample: int, edge: int, fraction: float, cost: float) -> None:
    """Keeps the candidates of lowest cost."""
    slot = lattice.candidate_counts[sample]
    if slot < _MAX_CANDIDATES:
        lattice.candidate_counts[sample] += 1
    else:
        slot = np.argmax(lattice.costs[sample])
        if cost >= lattice.costs[sample, slot]:
            return
    lattice.edges[sample, slot], lattice.fractions[sample, slot], lattice.costs[sample, slot] = edge, fraction, cost


@njit(cache=True)
def _get_position(lattice: _Lattice, sample: int, state: int) -> tuple[int, float]:
    return lattice.edges[sample, state], lattice.fractions[sample, state]


@njit(cache=True)
def _decode_states(
    graph: ConnectionGraph,
    workspace: ConnectionWorkspace,
    lattice: _Lattice,
    spacing_m: float,
    limits_m: tuple[float, float],
) -> IntArray:
    sample_count = len(lattice.sample_fractions)
    totals = np.full((sample_count, _UNMATCHED + 1), np.inf)
    parents = np.full((sample_count, _UNMATCHED + 1), _UNMATCHED)
    totals[0, : lattice.candidate_counts[0]] = lattice.costs[0, : lattice.candidate_counts[0]]
    totals[0, _UNMATCHED] = _UNMATCHED_COST
    for sample in range(1, sample_count):
        previous, best_parent = totals[sample - 1], np.argmin(totals[sample - 1])
        if previous[best_parent] + _SWITCH_COST < previous[_UNMATCHED]:
            parents[sample, _UNMATCHED] = best_parent
        totals[sample, _UNMATCHED] = min(previous[best_parent] + _SWITCH_COST, previous[_UNMATCHED]) + _UNMATCHED_COST
        for state in range(lattice.candidate_counts[sample]):
            best, end = previous[_UNMATCHED] + _SWITCH_COST, _get_position(lattice, sample, state)
            for parent in range(lattice.candidate_counts[sample - 1]):
                if previous[parent] < best:
                    start = _get_position(lattice, sample - 1, parent)
                    distance_m, _ = find_connection(
                        graph, workspace, start, end, limits_m[0], limits_m[1], np.int64(CHANGED)
                    )
                    total = previous[parent] + abs(distance_m - spacing_m) / _COST_SCALE_M
                    if total < best:
                        best, parents[sample, state] = total, parent
            totals[sample, state] = best + lattice.costs[sample, state]
    states = np.full(sample_count, np.argmin(totals[-1]))
    for sample in range(sample_count - 1, 0, -1):
        states[sample - 1] = parents[sample, states[sample]]
    return states


@njit(cache=True)
def _append_matches(
    matches: list[_Match],
    graph: ConnectionGraph,
    workspace: ConnectionWorkspace,
    lattice: _Lattice,
    states: IntArray,
    row: int,
    limits_m: tuple[float, float],
) -> None:
    """Splits each run of matched samples where the new network's edges end."""
    last_sample, old_start, new_start = len(states) - 1, 0.0, 0.0
    for sample, state in enumerate(states):
        if state == _UNMATCHED:
            continue
        (edge, fraction), old_fraction = _get_position(lattice, sample, state), lattice.sample_fractions[sample]
        inset = _INSET_M / max(graph.length_m[edge], _INSET_M)
        if sample == 0:
            new_start = fraction - inset if fraction > 2 * inset else 0.0
        elif states[sample - 1] == _UNMATCHED:
            old_start, new_start = old_fraction, fraction
        if sample == last_sample:
            old_fraction, fraction = 1.0, fraction + inset if fraction < 1 - 2 * inset else 1.0
        if sample == last_sample or states[sample + 1] == _UNMATCHED:
            matches.append((float(row), old_start, old_fraction, float(edge), new_start, fraction))
            continue
        end = _get_position(lattice, sample + 1, states[sample + 1])
        distance_m, edge_count = find_connection(
            graph, workspace, (edge, fraction), end, limits_m[0], limits_m[1], np.int64(CHANGED)
        )
        if edge_count == SAME_EDGE:
            continue
        old_fraction_per_m = (lattice.sample_fractions[sample + 1] - old_fraction) / max(distance_m, 1e-9)
        old_end = old_fraction + (1 - fraction) * graph.length_m[edge] * old_fraction_per_m
        matches.append((float(row), old_start, old_end, float(edge), new_start, 1.0))
        for passed_edge in workspace.path[:edge_count]:
            old_start, old_end = old_end, old_end + graph.length_m[passed_edge] * old_fraction_per_m
            matches.append((float(row), old_start, old_end, float(passed_edge), 0.0, 1.0))
        old_start, new_start = old_end, 0.0
