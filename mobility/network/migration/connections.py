"""Short paths between two positions on a network's edges, regardless of turn restrictions."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray

# A search covers a junction or a roundabout, so it keeps its labels in short arrays and scans them.
_MAX_LABELS = 128
# The edge count of a connection that stays on one edge.
SAME_EDGE = -1
# How much of a new edge the old network lacks: nothing, its exact shape, or most of the road.
UNCHANGED, CHANGED, ADDED = range(3)


class ConnectionGraph(NamedTuple):
    """The rows of a network's `edges`."""

    outgoing_offsets: IntArray
    outgoing_edges: IntArray
    source: IntArray
    target: IntArray
    length_m: FloatArray
    change_levels: IntArray


class ConnectionWorkspace(NamedTuple):
    """One item for each label of a search. `path` receives the edges of the result."""

    nodes: IntArray
    distances_m: FloatArray
    parents: IntArray
    edges: IntArray
    is_settled: BoolArray
    path: IntArray


@njit(cache=True)
def create_connection_workspace() -> ConnectionWorkspace:
    nodes, parents, edges, path = np.empty((4, _MAX_LABELS), np.int64)
    return ConnectionWorkspace(nodes, np.empty(_MAX_LABELS), parents, edges, np.empty(_MAX_LABELS, np.bool_), path)


@njit(cache=True)
def find_connection(
    graph: ConnectionGraph,
    workspace: ConnectionWorkspace,
    start: tuple[int, float],
    end: tuple[int, float],
    min_m: float,
    max_m: float,
    min_change_level: int,
) -> tuple[float, int]:
    """Connects two positions, each an edge and a fraction of it, by the shortest way of `min_m` to `max_m`.

    Returns the distance, or infinity, and the number of edges in between, which are in `workspace.path`. The distance
    is negative if `end` lies behind `start` on the same edge.
    """
    (start_edge, start_fraction), (end_edge, end_fraction) = start, end
    along_m = (end_fraction - start_fraction) * graph.length_m[start_edge]
    ends_m = (1 - start_fraction) * graph.length_m[start_edge] + end_fraction * graph.length_m[end_edge]
    is_around_loop = graph.source[end_edge] == graph.target[end_edge] and ends_m < -along_m
    if start_edge == end_edge and min_m <= along_m <= max_m and not is_around_loop:
        return along_m, SAME_EDGE
    if ends_m > max_m:
        return np.inf, 0
    between_m, edge_count = _find_path(
        graph, workspace, graph.target[start_edge], graph.source[end_edge], max_m - ends_m, min_change_level
    )
    return ends_m + between_m, edge_count


@njit(cache=True)
def _find_path(
    graph: ConnectionGraph,
    workspace: ConnectionWorkspace,
    start_node: int,
    end_node: int,
    max_m: float,
    min_change_level: int,
) -> tuple[float, int]:
    """Dijkstra's algorithm. Returns the length, or infinity, and the number of edges in `workspace.path`."""
    nodes, distances_m, parents, edges, is_settled, _ = workspace
    nodes[0], distances_m[0], parents[0] = start_node, 0.0, -1
    label, label_count = 0, 1
    while nodes[label] != end_node:
        is_settled[label] = True
        for index in range(graph.outgoing_offsets[nodes[label]], graph.outgoing_offsets[nodes[label] + 1]):
            edge = graph.outgoing_edges[index]
            distance_m, slot = distances_m[label] + graph.length_m[edge], 0
            if distance_m > max_m or graph.change_levels[edge] < min_change_level:
                continue
            while slot < label_count and nodes[slot] != graph.target[edge]:
                slot += 1
            if slot < _MAX_LABELS and (slot == label_count or distance_m < distances_m[slot]):
                nodes[slot], distances_m[slot], is_settled[slot] = graph.target[edge], distance_m, False
                parents[slot], edges[slot] = label, edge
                label_count = max(label_count, slot + 1)
        label = -1
        for slot in range(label_count):
            if not is_settled[slot] and (label < 0 or distances_m[slot] < distances_m[label]):
                label = slot
        if label < 0:
            return np.inf, 0
    return distances_m[label], _trace_path(workspace, label)


@njit(cache=True)
def _trace_path(workspace: ConnectionWorkspace, last_label: int) -> int:
    edge_count, label = 0, last_label
    while workspace.parents[label] >= 0:
        edge_count, label = edge_count + 1, workspace.parents[label]
    label = last_label
    for index in range(edge_count - 1, -1, -1):
        workspace.path[index], label = workspace.edges[label], workspace.parents[label]
    return edge_count
