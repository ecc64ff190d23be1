"""Moves routes to a new network.

A route's edges expand to their matches, of which dynamic programming selects a connected chain. The chain may skip
matches, which stray at a rebuilt junction, and it bridges gaps. A way round a removed road would be another route, so a
bridge between two exact matches uses only changed edges, and a long bridge only added ones.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged, compute_offsets, concatenate_ranges
from mobility.network.migration.connections import (
    ADDED,
    CHANGED,
    SAME_EDGE,
    UNCHANGED,
    ConnectionGraph,
    ConnectionWorkspace,
    create_connection_workspace,
    find_connection,
)
from mobility.network.migration.edge_matching import JUNCTION_SHIFT_M, NetworkMapping
from mobility.network.partial_routes import PartialRoutes, get_end_edges

# The longest gap that is only rounding, that of a rebuilt junction, that of a realigned road, and one at a route's end.
_MIN_GAP_M = 1.0
_MAX_JUNCTION_GAP_M = 100.0
_MAX_GAP_M = 1000.0
_MAX_END_GAP_M = 30.0
# A bridge may be this much longer than its gap, as the way round a new roundabout is, or this many times as long.
_MAX_DETOUR_M = 100.0
_MAX_DETOUR_RATIO = 1.5
_MAX_OVERLAP_M = 30.0


class MigrationStatus(IntEnum):
    OK = 0
    ROAD_REMOVED = 1
    DISCONNECTED = 2
    UNKNOWN_EDGE = 3
    NO_ROUTE = 4


class MigratedRoutes(NamedTuple):
    """Routes of the new network's rows. Unless its status is OK, a route is empty."""

    routes: PartialRoutes
    statuses: IntArray
    # For each route, the length of new road that matches none of the old route.
    bridged_m: FloatArray
    # For each new edge, where the old route enters it: an index into the old `edges.values`, plus the fraction of that
    # edge's driven part.
    entry_positions: FloatArray


class MatchedIntervals(NamedTuple):
    """The matches of the driven parts of routes. Route `r` has the items `offsets[r] : offsets[r + 1]`."""

    offsets: IntArray
    new_rows: IntArray
    new_starts: FloatArray
    new_ends: FloatArray
    is_exact: BoolArray
    # Where an item starts and ends: in metres from the start of its route, and as in `entry_positions`.
    starts_m: FloatArray
    ends_m: FloatArray
    start_positions: FloatArray
    end_positions: FloatArray


def migrate_partial_routes(mapping: NetworkMapping, routes: PartialRoutes) -> MigratedRoutes:
    """`routes` are connected, and of the old network's rows."""
    edges, intervals = routes.edges, match_intervals(mapping, routes)
    length_m, is_removed = routes.sum_driven(mapping.old_length_m), np.diff(mapping.offsets)[edges.values] == 0
    end_edges = np.stack(get_end_edges(edges))
    has_exact_end = np.append(intervals.is_exact, True)[np.stack([intervals.offsets[:-1], intervals.offsets[1:] - 1])]
    # A junction that was redrawn may have absorbed a very short first or last edge.
    is_absorbed = (mapping.old_length_m[end_edges] < JUNCTION_SHIFT_M) & ~has_exact_end
    has_removed_end = ((np.diff(mapping.offsets)[end_edges] == 0) & ~is_absorbed).any(axis=0)
    offsets, new_edges, positions, start_fractions, end_fractions, bridged_m = _chain_intervals(
        mapping.graph, intervals, length_m, ~has_removed_end
    )
    matched_m = Ragged(intervals.offsets, intervals.new_rows).sum_rows(intervals.ends_m - intervals.starts_m)
    statuses = np.select(
        [
            edges.sizes == 0,
            np.diff(offsets) > 0,
            (edges.sum_rows(is_removed) > 0) | (length_m - matched_m > _MAX_END_GAP_M),
        ],
        [MigrationStatus.NO_ROUTE, MigrationStatus.OK, MigrationStatus.ROAD_REMOVED],
        MigrationStatus.DISCONNECTED,
    )
    migrated = PartialRoutes(Ragged(offsets, new_edges), start_fractions, end_fractions)
    return MigratedRoutes(migrated, statuses.astype(np.int8), bridged_m, positions)


def match_intervals(mapping: NetworkMapping, routes: PartialRoutes) -> MatchedIntervals:
    edges, (starts, ends) = routes.edges, routes.compute_intervals()
    cumulative_m = np.append(0, np.cumsum((ends - starts) * mapping.old_length_m[edges.values]))
    entry_m = cumulative_m[:-1] - cumulative_m[edges.offsets[:-1]].repeat(edges.sizes)
    counts = np.diff(mapping.offsets)[edges.values]
    traversals, indices = (
        np.arange(len(counts)).repeat(counts),
        concatenate_ranges(mapping.offsets[edges.values], counts),
    )
    starts, ends, matches = starts[traversals], ends[traversals], mapping.matches.take(indices)
    bounds = np.stack([np.maximum(starts, matches.old_starts), np.minimum(ends, matches.old_ends)])
    ratios = (bounds - matches.old_starts) / (matches.old_ends - matches.old_starts)
    new_bounds = matches.new_starts * (1 - ratios) + matches.new_ends * ratios
    bounds_m = entry_m[traversals] + (bounds - starts) * mapping.old_length_m[matches.old_rows]
    positions = traversals + (bounds - starts) / np.maximum(ends - starts, 1e-12)
    # A route may start at the very end of an edge, or end at its very start.
    is_driven = (bounds[0] < bounds[1]) | ((bounds[0] == bounds[1]) & (starts == ends))
    columns = matches.new_rows, *new_bounds, matches.is_exact, *bounds_m, *positions
    offsets = compute_offsets(is_driven)[compute_offsets(counts)[edges.offsets]]
    return MatchedIntervals(offsets, *(column[is_driven] for column in columns))


@njit(cache=True)
def _chain_intervals(
    graph: ConnectionGraph, intervals: MatchedIntervals, length_m: FloatArray, is_eligible: BoolArray
) -> tuple[IntArray, IntArray, FloatArray, FloatArray, FloatArray, FloatArray]:
    route_count, workspace = len(length_m), create_connection_workspace()
    offsets = np.zeros(route_count + 1, np.int64)
    start_fractions, end_fractions, bridged_m = np.zeros((3, route_count))
    costs, links = np.empty(len(intervals.new_rows)), np.empty(len(intervals.new_rows), np.int64)
    edges, positions = [np.int32(0) for _ in range(0)], [0.0 for _ in range(0)]
    for route in range(route_count):
        item = -1
        if is_eligible[route]:
            item = _select_chain(graph, workspace, intervals, route, length_m[route], costs, links)
        if item >= 0:
            start_fractions[route] = intervals.new_starts[item]
            edges.append(np.int32(intervals.new_rows[item]))
            positions.append(np.floor(intervals.start_positions[item]))
            while links[item] >= 0:
                bridged_m[route] += _append_edges(edges, positions, graph, workspace, intervals, item, links[item])
                item = links[item]
            end_fractions[route] = intervals.new_ends[item]
        offsets[route + 1] = len(edges)
    return offsets, np.array(edges), np.array(positions), start_fractions, end_fractions, bridged_m


@njit(cache=True)
def _connect_intervals(
    graph: ConnectionGraph, workspace: ConnectionWorkspace, intervals: MatchedIntervals, first: int, second: int
) -> tuple[float, int]:
    start = intervals.new_rows[first], intervals.new_ends[first]
    end = intervals.new_rows[second], intervals.new_starts[second]
    gap_m, min_change_level = intervals.starts_m[second] - intervals.ends_m[first], UNCHANGED
    if gap_m > _MAX_JUNCTION_GAP_M:
        min_change_level = ADDED
    elif intervals.is_exact[first] and intervals.is_exact[second]:
        min_change_level = CHANGED
    # The rest of an edge that a bridge starts or ends on is part of the bridge.
    drives_unchanged_road = (start[1] < 1 and graph.change_levels[start[0]] == UNCHANGED) or (
        end[1] > 0 and graph.change_levels[end[0]] == UNCHANGED
    )
    if gap_m > _MIN_GAP_M and min_change_level > UNCHANGED and drives_unchanged_road:
        return np.inf, 0
    max_m = max(gap_m + _MAX_DETOUR_M, gap_m * _MAX_DETOUR_RATIO)
    is_u_turn = graph.source[start[0]] == graph.target[end[0]] and graph.target[start[0]] == graph.source[end[0]]
    if is_u_turn and gap_m <= _MIN_GAP_M and intervals.end_positions[first] % 1 == 0:
        # A route can turn back only at a node, which is further on if a dead end was extended.
        max_m = _MAX_GAP_M
    return find_connection(graph, workspace, start, end, -_MAX_OVERLAP_M, max_m, min_change_level)


@njit(cache=True)
def _select_chain(
    graph: ConnectionGraph,
    workspace: ConnectionWorkspace,
    intervals: MatchedIntervals,
    route: int,
    length_m: float,
    costs: FloatArray,
    links: IntArray,
) -> int:
    """Returns the first item of the route's best chain, or -1. `links` gets each item's successor, or -1.

    A chain costs the length that it skips, plus the difference in length between each gap and its bridge.
    """
    start, end, has_passed_exact = intervals.offsets[route], intervals.offsets[route + 1], False
    for item in range(end - 1, start - 1, -1):
        remaining_m = length_m - intervals.ends_m[item]
        costs[item] = np.inf if has_passed_exact or remaining_m > _MAX_END_GAP_M else max(remaining_m, 0.0)
        links[item] = -1
        has_passed_exact |= intervals.is_exact[item]
        for successor in range(item + 1, end):
            gap_m = max(intervals.starts_m[successor] - intervals.ends_m[item], 0.0)
            if gap_m >= costs[item] or gap_m > _MAX_GAP_M:
                break
            if costs[successor] + gap_m < costs[item]:
                distance_m, _ = _connect_intervals(graph, workspace, intervals, item, successor)
                cost = costs[successor] + gap_m + abs(distance_m - gap_m)
                if cost < costs[item]:
                    costs[item], links[item] = cost, successor
    best_item, best_cost = -1, np.inf
    for item in range(start, end):
        if intervals.starts_m[item] <= _MAX_END_GAP_M and costs[item] + intervals.starts_m[item] < best_cost:
            best_item, best_cost = item, costs[item] + intervals.starts_m[item]
        if intervals.is_exact[item]:
            break
    return best_item


@njit(cache=True)
def _append_edges(
    edges: list[np.int32],
    positions: list[float],
    graph: ConnectionGraph,
    workspace: ConnectionWorkspace,
    intervals: MatchedIntervals,
    first: int,
    second: int,
) -> float:
    """Appends the edges after item `first`, up to that of `second`. Returns the length between the two items."""
    distance_m, edge_count = _connect_intervals(graph, workspace, intervals, first, second)
    if edge_count != SAME_EDGE:
        end_position = intervals.start_positions[second]
        position_per_m = (end_position - intervals.end_positions[first]) / max(distance_m, 1e-9)
        remaining_m = distance_m - (1 - intervals.new_ends[first]) * graph.length_m[intervals.new_rows[first]]
        for index in range(edge_count + 1):
            edge = workspace.path[index] if index < edge_count else intervals.new_rows[second]
            edges.append(np.int32(edge))
            positions.append(end_position - max(remaining_m, 0.0) * position_per_m)
            remaining_m -= graph.length_m[edge]
    return max(distance_m, 0.0)
