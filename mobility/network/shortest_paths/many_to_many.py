"""Cheapest paths between many edges, with two more sums along each (RPHAST: Delling, Goldberg and Werneck, 2011).

The hierarchy is restricted to the vertices above the sources, and to those above the targets. Each is then swept in
order of rank, with one source in each lane of a SIMD vector.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray, ensure_aligned, make_read_only
from mobility.kernels.simd import compute_less_mask, fill_vector, load_vector, select_if_less, store_vector
from mobility.network.graph import Turns
from mobility.network.shortest_paths.core_table import compute_levels, renumber_vertices, sort_vertices
from mobility.network.shortest_paths.hierarchy import ContractionHierarchy

LANE_COUNT = 16
# A label is a vector of costs, followed by a vector for each of the two sums.
_LABEL_SIZE = 3 * LANE_COUNT


class Terminals(NamedTuple):
    """Where paths may begin or end: point `p` has the items `offsets[p] .. offsets[p + 1]`."""

    offsets: IntArray
    # A path begins and ends at the end of such an edge.
    edges: IntArray
    # For each item, what it adds to a path's cost and to each of its sums.
    values: FloatArray


class UnpackedHierarchy(NamedTuple):
    """A hierarchy without a core, and what each of its arcs stands for."""

    hierarchy: ContractionHierarchy
    # For a shortcut, its two arcs. For a turn, -1 and the edge that it enters.
    halves: IntArray

    def sum_arcs(self, edge_values: FloatArray) -> FloatArray:
        """For each arc, the sum of `edge_values` over the edges that it enters."""
        return make_read_only(_sum_arcs(self.hierarchy.offsets, self.halves, edge_values.astype(np.float32)))


class RestrictedGraph(NamedTuple):
    """The vertices above some terminals, renumbered in order of rank, with their arcs in one direction."""

    # The hierarchy's number of each vertex.
    vertices: IntArray
    offsets: IntArray
    neighbours: IntArray
    # Arcs by 3: the cost and the two sums.
    arc_values: FloatArray
    # With these vertices in place of edges.
    terminals: Terminals


def unpack_hierarchy(
    hierarchy: ContractionHierarchy, turns: Turns, turn_costs: FloatArray, spatial_ranks: IntArray
) -> UnpackedHierarchy:
    """Takes the result of `build_hierarchy` for the other arguments. `spatial_ranks` affects only speed."""
    order = sort_vertices(hierarchy, compute_levels(hierarchy.offsets, hierarchy.neighbours), spatial_ranks)
    hierarchy = make_read_only(renumber_vertices(hierarchy, order, len(order)))
    halves = _find_halves(hierarchy, turns, turn_costs.astype(np.float32))
    return UnpackedHierarchy(hierarchy, make_read_only(halves))


def restrict_hierarchy(
    hierarchy: ContractionHierarchy, arc_sums: tuple[FloatArray, FloatArray], terminals: Terminals, *, is_source: bool
) -> RestrictedGraph:
    terminal_vertices, vertex_count = hierarchy.ranks[terminals.edges], len(hierarchy.ranks)
    offsets = hierarchy.offsets[: vertex_count + 1] if is_source else hierarchy.offsets[vertex_count:]
    vertices, *arcs = _restrict_arcs(offsets, hierarchy.neighbours, (hierarchy.arc_costs, *arc_sums), terminal_vertices)
    local = Terminals(terminals.offsets, vertices.searchsorted(terminal_vertices), terminals.values.astype(np.float32))
    return make_read_only(RestrictedGraph(vertices, arcs[0], arcs[1], arcs[2], local))


def compute_path_sums(sources: RestrictedGraph, targets: RestrictedGraph, order: IntArray) -> FloatArray:
    """3 by sources by targets: the cheapest path's cost and its sums, which are arbitrary if the cost is infinite.

    Sources are taken in `order`, which is fastest if it keeps near ones together.
    """
    _, *shared = np.intersect1d(sources.vertices, targets.vertices, assume_unique=True, return_indices=True)
    meeting_vertices = np.full(len(targets.vertices), -1)
    meeting_vertices[shared[1]] = shared[0]
    upward, downward = (
        ensure_aligned(np.zeros(len(graph.vertices) * _LABEL_SIZE, np.float32)) for graph in (sources, targets)
    )
    return _sweep_blocks(sources, targets, meeting_vertices, order, upward, downward)


@njit(cache=True, nogil=True)
def _find_halves(hierarchy: ContractionHierarchy, turns: Turns, turn_costs: FloatArray) -> IntArray:
    """Gives each arc its cheapest explanation: a turn, or two arcs through a lower vertex."""
    ranks, offsets, neighbours, arc_costs, _ = hierarchy
    vertex_count = len(ranks)
    halves, min_costs = np.empty((len(neighbours), 2), np.int32), np.full(len(neighbours), np.inf, np.float32)
    for turn in range(len(turn_costs)):
        tail, head = np.int64(ranks[turns.source[turn]]), np.int64(ranks[turns.target[turn]])
        row, neighbour = (tail, head) if tail < head else (vertex_count + head, tail)
        for arc in range(offsets[row], offsets[row + 1]):
            if neighbours[arc] == neighbour and turn_costs[turn] < min_costs[arc]:
                min_costs[arc], halves[arc, 0], halves[arc, 1] = turn_costs[turn], -1, turns.target[turn]
    arc_by_neighbour = np.full(vertex_count, -1, np.int32)
    for middle in range(vertex_count):
        for side in (0, vertex_count):
            own_arcs = range(offsets[side + middle], offsets[side + middle + 1])
            for own_arc in own_arcs:
                arc_by_neighbour[neighbours[own_arc]] = own_arc
            opposite_row = vertex_count - side + middle
            for opposite_arc in range(offsets[opposite_row], offsets[opposite_row + 1]):
                row = side + neighbours[opposite_arc]
                for arc in range(offsets[row], offsets[row + 1]):
                    half = arc_by_neighbour[neighbours[arc]]
                    if half >= 0 and arc_costs[half] + arc_costs[opposite_arc] < min_costs[arc]:
                        min_costs[arc] = arc_costs[half] + arc_costs[opposite_arc]
                        halves[arc, 0], halves[arc, 1] = half, opposite_arc
            for own_arc in own_arcs:
                arc_by_neighbour[neighbours[own_arc]] = -1
    return halves


@njit(cache=True, nogil=True)
def _sum_arcs(offsets: IntArray, halves: IntArray, edge_values: FloatArray) -> FloatArray:
    sums, vertex_count = np.empty(len(halves), np.float32), len(offsets) // 2
    for vertex in range(vertex_count):
        for row in (vertex, vertex_count + vertex):
            for arc in range(offsets[row], offsets[row + 1]):
                first, second = halves[arc, 0], halves[arc, 1]
                sums[arc] = edge_values[second] if first < 0 else sums[first] + sums[second]
    return sums


@njit(cache=True, nogil=True)
def _restrict_arcs(
    offsets: IntArray,
    neighbours: IntArray,
    arc_columns: tuple[FloatArray, FloatArray, FloatArray],
    terminal_vertices: IntArray,
) -> tuple[IntArray, IntArray, IntArray, FloatArray]:
    """The first four fields of `RestrictedGraph`."""
    is_kept, numbers = np.zeros(len(offsets) - 1, np.bool_), np.empty(len(offsets) - 1, np.uint32)
    vertices, vertex_count, arc_count = np.empty(len(is_kept), np.uint32), 0, 0
    for vertex in terminal_vertices:
        is_kept[vertex] = True
    for vertex in range(len(is_kept)):
        if is_kept[vertex]:
            vertices[vertex_count], numbers[vertex] = vertex, vertex_count
            vertex_count += 1
            for arc in range(offsets[vertex], offsets[vertex + 1]):
                is_kept[neighbours[arc]] = True
                arc_count += 1
    new_offsets, new_neighbours = np.zeros(vertex_count + 1, np.uint32), np.empty(arc_count, np.uint32)
    arc_values, arc_count = np.empty((arc_count, 3), np.float32), 0
    for index in range(vertex_count):
        for arc in range(offsets[vertices[index]], offsets[vertices[index] + 1]):
            new_neighbours[arc_count] = numbers[neighbours[arc]]
            for column in range(3):
                arc_values[arc_count, column] = arc_columns[column][arc]
            arc_count += 1
        new_offsets[index + 1] = arc_count
    return vertices[:vertex_count], new_offsets, new_neighbours, arc_values


@njit(cache=True, nogil=True)
def _sweep_blocks(
    sources: RestrictedGraph,
    targets: RestrictedGraph,
    meeting_vertices: IntArray,
    order: IntArray,
    upward: FloatArray,
    downward: FloatArray,
) -> FloatArray:
    ends, cell = targets.terminals, np.empty(_LABEL_SIZE, np.float32)
    sums = np.empty((3, len(order), len(ends.offsets) - 1), np.float32)
    for start in range(0, len(order), LANE_COUNT):
        rows = order[start : start + LANE_COUNT]
        _sweep_upward(sources, rows, upward)
        _sweep_downward(targets, meeting_vertices, upward, downward)
        for column in range(sums.shape[2]):
            label = _create_unreached_label()
            for item in range(ends.offsets[column], ends.offsets[column + 1]):
                label = _relax_label(label, _load_label(downward, ends.edges[item]), ends.values, item)
            _store_label(cell, 0, label)
            for lane in range(len(rows)):
                for channel in range(3):
                    sums[channel, rows[lane], column] = cell[channel * LANE_COUNT + lane]
    return sums


@njit(cache=True, _nrt=False)
def _sweep_upward(graph: RestrictedGraph, rows: IntArray, labels: FloatArray) -> None:
    _, offsets, neighbours, arc_values, starts = graph
    for vertex in range(len(offsets) - 1):
        store_vector(labels, vertex * _LABEL_SIZE, fill_vector(np.inf, LANE_COUNT))
    for lane in range(len(rows)):
        for item in range(starts.offsets[rows[lane]], starts.offsets[rows[lane] + 1]):
            index = starts.edges[item] * _LABEL_SIZE + lane
            if starts.values[item, 0] < labels[index]:
                for channel in range(3):
                    labels[index + channel * LANE_COUNT] = starts.values[item, channel]
    for vertex in range(len(offsets) - 1):
        label = _load_label(labels, vertex)
        if compute_less_mask(label[0], np.inf):
            for arc in range(offsets[vertex], offsets[vertex + 1]):
                relaxed = _relax_label(_load_label(labels, neighbours[arc]), label, arc_values, arc)
                _store_label(labels, neighbours[arc], relaxed)


@njit(cache=True, _nrt=False)
def _sweep_downward(graph: RestrictedGraph, meeting_vertices: IntArray, upward: FloatArray, labels: FloatArray) -> None:
    _, offsets, neighbours, arc_values, _ = graph
    for vertex in range(len(offsets) - 2, -1, -1):
        meeting_vertex = meeting_vertices[vertex]
        label = _load_label(upward, meeting_vertex) if meeting_vertex >= 0 else _create_unreached_label()
        for arc in range(offsets[vertex], offsets[vertex + 1]):
            label = _relax_label(label, _load_label(labels, neighbours[arc]), arc_values, arc)
        _store_label(labels, vertex, label)


type _Label = tuple[FloatArray, FloatArray, FloatArray]


@njit(cache=True, forceinline=True, _nrt=False)
def _create_unreached_label() -> _Label:
    return fill_vector(np.inf, LANE_COUNT), fill_vector(0, LANE_COUNT), fill_vector(0, LANE_COUNT)


@njit(cache=True, forceinline=True, _nrt=False)
def _load_label(labels: FloatArray, vertex: int) -> _Label:
    index = np.int64(vertex) * _LABEL_SIZE
    return (
        load_vector(labels, index, LANE_COUNT),
        load_vector(labels, index + LANE_COUNT, LANE_COUNT),
        load_vector(labels, index + 2 * LANE_COUNT, LANE_COUNT),
    )


@njit(cache=True, forceinline=True, _nrt=False)
def _store_label(labels: FloatArray, vertex: int, label: _Label) -> None:
    index = np.int64(vertex) * _LABEL_SIZE
    store_vector(labels, index, label[0])
    store_vector(labels, index + LANE_COUNT, label[1])
    store_vector(labels, index + 2 * LANE_COUNT, label[2])


@njit(cache=True, forceinline=True, _nrt=False)
def _relax_label(label: _Label, parent: _Label, values: FloatArray, row: int) -> _Label:
    """In each lane, the cheaper of `label` and `parent` plus `values[row]`."""
    costs = parent[0] + values[np.uint64(row), 0]
    return (
        select_if_less(costs, label[0], costs, label[0]),
        select_if_less(costs, label[0], parent[1] + values[np.uint64(row), 1], label[1]),
        select_if_less(costs, label[0], parent[2] + values[np.uint64(row), 2], label[2]),
    )
