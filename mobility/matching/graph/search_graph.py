"""Packs links, turns, edges and their costs into record arrays for the kernels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mobility.geo.spatial_index import SegmentGrid
from mobility.kernels.arrays import Ragged, compute_offsets, make_read_only
from mobility.matching.graph.costs import MatchingCosts
from mobility.matching.graph.dead_ends import find_dead_ends
from mobility.matching.graph.links import Links
from mobility.matching.graph.priors import compute_turn_penalties_m
from mobility.matching.jit import RecordArray, njit_no_alloc
from mobility.network.graph import Network

# A search reads most fields of a link together. A link's successors are nearly always contiguous, starting at
# `first_successor`, which is used for prefetching.
_LINK = np.dtype(
    [
        *((name, np.float32) for name in ("end_x_m", "end_y_m", "length_m", "cost_m", "time_s", "occupancy_cost")),
        *((name, np.int32) for name in ("first_exit", "end_exit", "first_edge", "end_edge", "reverse")),
        *((name, np.int32) for name in ("dead_end_parent", "first_successor")),
    ],
    align=True,
)
_EXIT = np.dtype(
    [
        ("link", np.int32),
        ("cost_m", np.float32),
        *((name, np.bool_) for name in ("is_reversal", "enters_dead_end", "is_forbidden")),
    ],
    align=True,
)
# Edges are stored in link order, and `row` is the edge's index in the network. `offset_m` is its start along the link,
# and its shape is the points `first_point ..= last_point` of the grid. `junction` is its source node if it is the
# first edge of its link, and otherwise -1. `length_m` is measured along the shape; `network_length_m` is as declared.
_EDGE = np.dtype(
    [
        *((name, np.float64) for name in ("offset_m", "length_m", "network_length_m")),
        *((name, np.float32) for name in ("time_s", "origin_cost", "destination_cost")),
        *((name, np.int32) for name in ("row", "junction", "first_point", "last_point")),
        ("is_destination_only", np.bool_),
    ],
    align=True,
)


class SearchGraph(NamedTuple):
    links: RecordArray
    exits: RecordArray
    edges: RecordArray
    grid: SegmentGrid


def build_search_graph(restricted: Network, links: Links, costs: MatchingCosts) -> SearchGraph:
    """`links` and `costs` are those of `restricted.unrestricted`."""
    network, turn_penalties_m = restricted.unrestricted, compute_turn_penalties_m(restricted)
    turns, edges, turn_m = network.turns, links.edges, costs.turn_m + turn_penalties_m
    link_count, order, turn_links = len(edges.sizes), edges.values, links.edge_links[turns.source]
    exit_turns = np.flatnonzero(edges.last_values[turn_links] == turns.source)
    exit_turns = exit_turns[np.argsort(turn_links[exit_turns], kind="stable")]
    exit_offsets = compute_offsets(np.bincount(turn_links[exit_turns], minlength=link_count))
    internal_turn_m = np.bincount(turn_links[links.is_internal], turn_m[links.is_internal], link_count)
    end_points = network.shapes.offsets[edges.last_values + 1] - 1
    successors = links.edge_links[turns.target[exit_turns]]
    dead_ends = find_dead_ends(exit_offsets, successors, links.reverse)
    first_successors = np.full(link_count, link_count, np.int32)
    np.minimum.at(first_successors, Ragged(exit_offsets, successors).row_indices, successors)
    graph = SearchGraph(
        _pack_records(
            _LINK,
            end_x_m=network.shapes.x_m[end_points],
            end_y_m=network.shapes.y_m[end_points],
            length_m=np.maximum(edges.sum_rows(links.edge_lengths_m[order]), 1e-3),
            cost_m=edges.sum_rows(costs.edge_m[order]) + internal_turn_m,
            time_s=edges.sum_rows(costs.time_s[order]),
            occupancy_cost=edges.sum_rows(costs.occupancy[order]) / edges.sizes,
            first_exit=exit_offsets[:-1],
            end_exit=exit_offsets[1:],
            first_edge=edges.offsets[:-1],
            end_edge=edges.offsets[1:],
            reverse=links.reverse,
            dead_end_parent=dead_ends.parent,
            first_successor=first_successors,
        ),
        _pack_records(
            _EXIT,
            link=successors,
            cost_m=turn_m[exit_turns],
            is_reversal=links.is_reversal[exit_turns],
            enters_dead_end=dead_ends.is_inward[successors],
            is_forbidden=turn_penalties_m[exit_turns] > 0,
        ),
        _pack_records(
            _EDGE,
            offset_m=links.edge_offsets_m[order],
            length_m=links.edge_lengths_m[order],
            network_length_m=network.length_m[order],
            time_s=np.maximum(costs.time_s[order], 1e-3),
            origin_cost=costs.origin[order],
            destination_cost=costs.destination[order],
            row=order,
            junction=np.where(np.diff(edges.row_indices, prepend=-1), network.source[order], -1),
            first_point=links.point_offsets[:-1],
            last_point=links.point_offsets[1:] - 1,
            is_destination_only=restricted.is_destination_only[order],
        ),
        links.grid,
    )
    return make_read_only(graph)


@njit_no_alloc
def find_edge(graph: SearchGraph, link: int, offset_m: float) -> int:
    """The index in `graph.edges` of the edge at `offset_m` along `link`."""
    edge, end = graph.links[link].first_edge, graph.links[link].end_edge
    while edge + 1 < end and graph.edges[edge + 1].offset_m < offset_m:
        edge += 1
    return edge


def _pack_records(dtype: np.dtype[np.void], **fields: NDArray[np.generic]) -> RecordArray:
    # Zero-filled, so that the padding bytes, and thus the fingerprint, are equal in every process.
    records = np.zeros(len(next(iter(fields.values()))), dtype)
    for name, values in fields.items():
        records[name] = values
    return records
