"""Contracts chains of edges without a junction into links, so that a search crosses each chain in one step."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.spatial import KDTree

from mobility.geo.spatial_index import SegmentGrid, build_segment_grid
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged
from mobility.network.graph import Network

# An observation gets one candidate on each link, so a link must not bend back past the same point.
_MAX_BEND_RAD = np.radians(100)
# Opposite edges whose centroids are this close are the two directions of one road.
_SAME_ROAD_TOLERANCE_M = 1.0


class Links(NamedTuple):
    """Lengths are measured along the projected shapes."""

    edges: Ragged
    # For each link: the link in the opposite direction on the same road, or -1.
    reverse: IntArray
    # For each edge: its link, its offset along that link, and its length.
    edge_links: IntArray
    edge_offsets_m: FloatArray
    edge_lengths_m: FloatArray
    # For each turn: whether it reverses on the same road, and whether it lies inside a link.
    is_reversal: BoolArray
    is_internal: BoolArray
    # Indexes the edges' shapes, in the order of `edges`. Its `edge` holds the link, and its `fraction` the offset in
    # metres along the link. `point_offsets` gives the first point of each shape.
    grid: SegmentGrid
    point_offsets: IntArray


def build_links(network: Network) -> Links:
    turns = network.turns
    lengths_m, centroids = _measure_edges(network)
    is_reversal = (
        network.is_u_turn
        & (turns.source != turns.target)
        & (np.abs(centroids[turns.source] - centroids[turns.target]) < _SAME_ROAD_TOLERANCE_M)
    )
    reverse_edges = np.full(network.edge_count, -1, np.int32)
    reverse_edges[turns.source[is_reversal]] = turns.target[is_reversal]
    edges, is_interior = _find_chains(network, ~is_reversal, reverse_edges)
    order, row_indices = edges.values, edges.row_indices

    edge_links, offsets_m = np.empty(len(order), np.int32), np.empty(len(order))
    edge_links[order] = row_indices
    cumulative_m = np.append(0, np.cumsum(lengths_m[order]))
    offsets_m[order] = cumulative_m[:-1] - cumulative_m[edges.offsets[row_indices]]
    reverse = np.where(reverse_edges[edges.last_values] < 0, -1, edge_links[reverse_edges[edges.last_values]])
    is_internal = is_interior[network.target[turns.source]] & ~is_reversal

    shapes = network.shapes
    points = Ragged(shapes.offsets, np.arange(len(shapes.x_m))).take(order)
    grid = build_segment_grid(points.offsets, shapes.x_m[points.values], shapes.y_m[points.values])
    point_edges = order[grid.point_edges]
    point_offsets_m = offsets_m[point_edges] + grid.point_fractions * lengths_m[point_edges]
    grid = grid._replace(point_edges=edge_links[point_edges], point_fractions=point_offsets_m)
    return Links(edges, reverse, edge_links, offsets_m, lengths_m, is_reversal, is_internal, grid, points.offsets)


def _find_chains(network: Network, is_forward: BoolArray, reverse_edges: IntArray) -> tuple[Ragged, BoolArray]:
    """Returns the edges of each link, and which nodes are interior to a link."""
    turns, source, target = network.turns, network.source, network.target
    # Spatial order keeps neighbouring links close in memory, which reduces the search's cache misses.
    spatial_order = KDTree(np.column_stack([network.x_m, network.y_m])[source], balanced_tree=False).indices
    order, is_interior = spatial_order.astype(np.int32), _find_pass_through_nodes(network, is_forward)
    if is_interior.any():
        next_turns = np.zeros(network.edge_count, np.int64)
        next_turns[turns.source[is_forward]] = np.flatnonzero(is_forward)
        next_edges, angles = turns.target[next_turns], network.turn_angle[next_turns]
        start_edges = np.argsort(is_interior[source], kind="stable")
        _split_at_bends(start_edges, source, target, next_edges, reverse_edges, angles, is_interior)
        order = _order_chains(spatial_order[~is_interior[source[spatial_order]]], target, next_edges, is_interior)
    return Ragged(np.append(np.flatnonzero(~is_interior[source[order]]), len(order)), order), is_interior


def _measure_edges(network: Network) -> tuple[FloatArray, NDArray[np.complexfloating]]:
    """Returns each edge's length, and its centroid as a complex number."""
    offsets, _, _, x_m, y_m = network.shapes
    points = x_m + 1j * y_m
    segments_m = np.append(np.abs(np.diff(points)), 0) + 1e-9
    segments_m[offsets[1:] - 1] = 0
    lengths_m = np.add.reduceat(segments_m, offsets[:-1])
    centroids = np.add.reduceat(segments_m * (points + np.roll(points, -1)) / 2, offsets[:-1]) / lengths_m
    return lengths_m, np.asarray(centroids, np.complex128)


def _find_pass_through_nodes(network: Network, is_forward: BoolArray) -> BoolArray:
    """The nodes at which each entering edge has one successor, and each leaving edge one predecessor."""
    turns = network.turns
    is_pass_through = (network.outgoing_edges.sizes > 0) & (network.outgoing_edges.sizes <= 2)
    is_pass_through[network.target[np.bincount(turns.source[is_forward], minlength=network.edge_count) != 1]] = False
    is_pass_through[network.source[np.bincount(turns.target[is_forward], minlength=network.edge_count) != 1]] = False
    return is_pass_through


@njit(cache=True)
def _split_at_bends(
    start_edges: IntArray,
    source: IntArray,
    target: IntArray,
    next_edges: IntArray,
    reverse_edges: IntArray,
    angles: FloatArray,
    is_interior: BoolArray,
) -> None:
    """Clears `is_interior` so that no link exceeds _MAX_BEND_RAD or is a cycle. Both directions share the splits."""
    is_visited = np.zeros(len(source), np.bool_)
    for edge in start_edges:
        if is_visited[edge]:
            continue
        is_interior[source[edge]] = False
        bend_rad = 0.0
        while True:
            is_visited[edge] = True
            if reverse_edges[edge] >= 0:
                is_visited[reverse_edges[edge]] = True
            if not is_interior[target[edge]]:
                break
            bend_rad += angles[edge]
            if abs(bend_rad) > _MAX_BEND_RAD:
                is_interior[target[edge]], bend_rad = False, 0.0
            edge = next_edges[edge]


@njit(cache=True)
def _order_chains(start_edges: IntArray, target: IntArray, next_edges: IntArray, is_interior: BoolArray) -> IntArray:
    """Lists the edges of each chain in driving order."""
    order, count = np.empty(len(target), np.int32), 0
    for edge in start_edges:
        has_next = True
        while has_next:
            order[count] = edge
            count += 1
            edge, has_next = next_edges[edge], is_interior[target[edge]]
    return order
