"""A matrix's points as the terminals of its paths, and the cells whose paths make no turn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.geo.geodesy import is_valid_lon_lat
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged, group_indices
from mobility.network.graph import Network
from mobility.network.shortest_paths.many_to_many import Terminals
from mobility.routes.search.candidates import TIE_M, Candidates, Points, Snapper
from mobility.routes.search.selection import can_replace_origin, compute_direct_fraction, is_same_position

# So high that a candidate in a large component serves only where no other is connected.
_FALLBACK_COST = 1000.0


class Snaps(NamedTuple):
    """Each point's cheapest candidate. A point without one has the edge -1."""

    edges: IntArray
    fractions: FloatArray
    snap_m: FloatArray


def snap_points(snapper: Snapper, points: Points, slope: float, *, is_origin: bool) -> Candidates:
    """The candidates of `predict`, with those of its fallback. Their costs are divided by `slope`."""

    def snap(snapper: Snapper, rows: IntArray, extra_cost: float) -> tuple[Candidates, IntArray]:
        candidates, _ = snapper.snap(points.take(rows), np.full(len(rows), np.nan), is_origin=is_origin)
        return candidates._replace(costs=candidates.costs / slope + extra_cost), rows.repeat(
            np.diff(candidates.offsets)
        )

    near, near_rows = snap(snapper, np.flatnonzero(is_valid_lon_lat(points.lon, points.lat)), 0)
    isolated_rows = np.setdiff1d(near_rows, near_rows[snapper.network.is_in_large_component[near.edges]])
    far, far_rows = snap(snapper._replace(large_components_only=True), isolated_rows, _FALLBACK_COST)
    return Candidates.concatenate([near, far]).regroup(*group_indices(np.append(near_rows, far_rows), len(points.lon)))


def select_snaps(candidates: Candidates) -> Snaps:
    lists = Ragged(candidates.offsets, candidates.edges)
    order = np.append(np.lexsort([candidates.costs, lists.row_indices]), -1)
    best = np.where(lists.sizes > 0, order[lists.offsets[:-1]], -1)
    fractions, snap_m = (np.append(column, np.nan)[best] for column in (candidates.fractions, candidates.snap_m))
    return Snaps(np.append(candidates.edges, -1)[best], fractions, snap_m)


def build_sources(
    network: Network, origins: Candidates, turn_costs: FloatArray, channels: Sequence[FloatArray]
) -> Terminals:
    """Paths begin after their first turn. `channels` are the edges' costs, and then the values to sum."""
    turns = Ragged(network.turns.offsets, network.turns.target)
    exits, turn_indices = turns.take(origins.edges), turns.get_value_indices(origins.edges)
    values = _compute_remainders(origins.edges, origins.fractions, channels)[exits.row_indices]
    values[:, 0] += origins.costs[exits.row_indices] + turn_costs[turn_indices]
    values[:, 1:] += np.column_stack([channel[exits.values] for channel in channels[1:]])
    return Terminals(exits.offsets[origins.offsets], exits.values, values)


def build_targets(network: Network, destinations: Candidates, channels: Sequence[FloatArray]) -> Terminals:
    """Paths end on a candidate or a copy of it, less the part beyond the point."""
    copies = network.variants.take(destinations.edges)
    values = -_compute_remainders(copies.values, destinations.fractions[copies.row_indices], channels)
    values[:, 0] += destinations.costs[copies.row_indices]
    return Terminals(copies.offsets[destinations.offsets], copies.values, values)


def apply_direct_paths(
    network: Network, origins: Candidates, destinations: Candidates, channels: Sequence[FloatArray], cells: FloatArray
) -> None:
    """Overwrites the `cells`, channels by origins by destinations, for which a part of one edge is cheaper."""
    start_values = np.column_stack([channel[origins.edges] for channel in channels]).astype(np.float64)
    # Wide enough to hold the rest of the edge, whatever length the network declares for it.
    shapes = network.shapes
    x_m, y_m = (Ragged(shapes.offsets, axis).take(origins.edges) for axis in (shapes.x_m, shapes.y_m))
    rows = x_m.row_indices
    reach_m = np.zeros(len(origins.edges))
    np.maximum.at(reach_m, rows, np.hypot(x_m.values - origins.x_m[rows], y_m.values - origins.y_m[rows]))
    _apply_direct_paths(origins, destinations, start_values, reach_m + TIE_M, cells)


def find_equal_points(origins: Points, destinations: Points) -> BoolArray:
    return (origins.lon[:, None] == destinations.lon) & (origins.lat[:, None] == destinations.lat)


def _compute_remainders(edges: IntArray, fractions: FloatArray, channels: Sequence[FloatArray]) -> FloatArray:
    return np.column_stack([channel[edges] for channel in channels]) * (1 - fractions)[:, None]


@njit(cache=True, nogil=True)
def _apply_direct_paths(
    origins: Candidates, destinations: Candidates, start_values: FloatArray, reach_m: FloatArray, cells: FloatArray
) -> None:
    by_x = np.argsort(destinations.x_m)
    sorted_x_m, columns = destinations.x_m[by_x], np.searchsorted(destinations.offsets, by_x, side="right") - 1
    for row in range(cells.shape[1]):
        for start in range(origins.offsets[row], origins.offsets[row + 1]):
            west_m, east_m = origins.x_m[start] - reach_m[start], origins.x_m[start] + reach_m[start]
            for index in range(np.searchsorted(sorted_x_m, west_m), np.searchsorted(sorted_x_m, east_m)):
                end, column = by_x[index], columns[index]
                fraction = compute_direct_fraction(origins, start, destinations, end)
                if fraction < 0:
                    continue
                cost = _compute_direct_end_costs(origins, row, start, destinations, column, end)
                cost += fraction * start_values[start, 0]
                if cost < cells[0, row, column]:
                    cells[0, row, column] = cost
                    for channel in range(1, len(cells)):
                        cells[channel, row, column] = fraction * start_values[start, channel]


@njit(cache=True, _nrt=False)
def _compute_direct_end_costs(
    origins: Candidates, row: int, start: int, destinations: Candidates, column: int, end: int
) -> float:
    """Each end counts as the cheapest candidate that it can replace, since `predict` takes a direct route for those."""
    origin_cost = destination_cost = np.inf
    for other in range(origins.offsets[row], origins.offsets[row + 1]):
        if can_replace_origin(origins, start, other):
            origin_cost = min(origin_cost, origins.costs[other])
    for other in range(destinations.offsets[column], destinations.offsets[column + 1]):
        if is_same_position(destinations, end, destinations, other):
            destination_cost = min(destination_cost, destinations.costs[other])
    return origin_cost + destination_cost
