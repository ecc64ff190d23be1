"""Splits routes at loops and forbidden turns, so that training loses none of their length."""

from dataclasses import replace

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, IntArray, Ragged
from mobility.network.graph import Network
from mobility.routes.trips import Trips, find_loop_midpoints, find_route_turns


def split_trips(network: Network, trips: Trips, min_edges: int) -> Trips:
    """The parts of at least `min_edges` edges. Each is a legal route that repeats no edge, and keeps its trip's key.

    A loop is split at its midpoint: a part that went all round it would be no evidence of the way between its ends.
    """
    edges, originals = trips.edges, network.edge_rows[trips.edges.values]
    starts_part = find_loop_midpoints(edges.offsets, originals, network.edge_count)
    turns = find_route_turns(network, edges)
    starts_part[(np.arange(len(turns.values)) + turns.row_indices + 1)[turns.values < 0]] = True
    if not starts_part.any():
        return (
            trips
            if edges.sizes.min(initial=min_edges) >= min_edges
            else trips.take(np.flatnonzero(edges.sizes >= min_edges))
        )
    starts_part[edges.offsets[:-1]] = True
    offsets = np.append(np.flatnonzero(starts_part), len(originals))
    trip = edges.row_indices[offsets[:-1]]
    is_first, is_last = offsets[:-1] == edges.offsets[trip], offsets[1:] == edges.offsets[trip + 1]
    boundary_s = np.append(trips.entry_s, np.nan)[offsets]
    # Without entry times, a later part keeps the trip's start for its hour, and has no duration.
    has_own_start = ~is_first & ~np.isnan(boundary_s[:-1])
    end_s = np.where(is_last, trips.end_s[trip], boundary_s[1:])
    parts = Trips(
        network.substitute_copies(Ragged(offsets, originals)),
        trips.keys[trip],
        np.where(has_own_start, boundary_s[:-1], trips.start_s[trip]),
        np.where(is_first | has_own_start, end_s, np.nan),
        trips.entry_s,
        np.where(is_first, trips.start_fractions[trip], 0.0),
        np.where(is_last, trips.end_fractions[trip], 1.0),
        np.where(np.column_stack([is_first, is_first, is_last, is_last]), trips.coordinates[trip], np.nan),
    )
    return parts.take(np.flatnonzero(parts.edges.sizes >= min_edges))


def cut_loops(network: Network, trips: Trips) -> Trips:
    """Removes what lies between the first and the last visit to an edge. The times of a loop become unknown."""
    originals = Ragged(trips.edges.offsets, network.edge_rows[trips.edges.values])
    is_kept = _mark_loop_free_items(*originals, network.edge_count)
    precedes_loop = np.append(~is_kept[1:], False)
    return replace(
        trips,
        edges=network.substitute_copies(originals.filter_values(is_kept)),
        end_s=np.where(originals.sum_rows(~is_kept) > 0, np.nan, trips.end_s),
        entry_s=np.where(precedes_loop, np.nan, trips.entry_s)[is_kept],
    )


@njit(cache=True)
def _mark_loop_free_items(offsets: IntArray, edges: IntArray, edge_count: int) -> BoolArray:
    last_visit, is_kept = np.empty(edge_count, np.int64), np.zeros(len(edges), np.bool_)
    for route in range(len(offsets) - 1):
        for index in range(offsets[route], offsets[route + 1]):
            last_visit[edges[index]] = index
        index = offsets[route]
        while index < offsets[route + 1]:
            is_kept[index] = True
            index = last_visit[edges[index]] + 1
    return is_kept
