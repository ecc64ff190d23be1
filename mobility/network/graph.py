"""A road network as arrays. Internally, a node or an edge is identified by its row index."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.errors import InputError
from mobility.geo.geodesy import Projection, compute_haversine_m, is_valid_lon_lat
from mobility.geo.morton import compute_morton_codes
from mobility.geo.spatial_index import SegmentGrid, build_segment_grid
from mobility.kernels.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    Ragged,
    compute_offsets,
    concatenate_ranges,
    group_indices,
    make_read_only,
)
from mobility.network.components import label_components
from mobility.network.edge_copies import ExpandedGraph, add_terminal_copies, apply_forbidden_paths, rank_outgoing_edges
from mobility.network.profiles import ProfileName, get_profile
from mobility.network.restrictions import read_forbidden_paths
from mobility.network.roads import compute_free_flow_speeds_kph, encode_road_classes
from mobility.network.schemas import EDGES, NODES, RESTRICTION_COLUMNS
from mobility.network.wkb import decode_lines
from mobility.tables.columns import get_floats
from mobility.tables.conformance import TableSource, conform_table
from mobility.tables.geometries import parse_geometries
from mobility.tables.ids import IdIndex

# A smaller strong component is a fragment, such as a car park or a road that the map's boundary cuts off.
_MIN_LARGE_COMPONENT_EDGES = 1000


class Turns(NamedTuple):
    """The legal moves from edge to edge, U-turns included. Edge `e` has the turns `offsets[e] .. offsets[e + 1]`."""

    offsets: IntArray
    source: IntArray
    target: IntArray


class Shapes(NamedTuple):
    """Edge `e` runs through the points `offsets[e] .. offsets[e + 1]`, at least two, from source to target."""

    offsets: IntArray
    lon: FloatArray
    lat: FloatArray
    x_m: FloatArray
    y_m: FloatArray


class EdgeIds(NamedTuple):
    """The id of every edge. A copy has the id of its original, and looking up that id returns the original."""

    ids: pa.Array
    row_index: IdIndex

    def find_rows(self, ids: pa.Array | pa.ChunkedArray) -> IntArray:
        """Each id's row, or -1 where it is unknown or missing."""
        return self.row_index.find_rows(ids)

    def take(self, rows: IntArray) -> pa.Array:
        return self.ids.take(rows)


def _read_only_property[Value](compute: Callable[[Any], Value]) -> cached_property[Value]:
    """A cached property whose arrays are read-only, as they are in a Ray worker, so that kernels compile once."""
    return cached_property(wraps(compute)(lambda network: make_read_only(compute(network))))


class Network:
    """Directed edges between nodes. Derived arrays are computed on first use, and pickled with the network.

    Edge indices past the last row of `edges` are copies; see `edge_copies`.
    """

    def __init__(self, nodes: TableSource, edges: TableSource, origin: str = "The network") -> None:
        """Raises InputError, naming `origin`, if the tables are not a valid network."""
        self.origin = origin
        # How many objects of the input the reader omitted, by reason.
        self.left_out: dict[str, int] = {}
        self.nodes = conform_table(nodes, NODES)
        self.edges = conform_table(edges, EDGES)
        if self.edges.num_rows == 0:
            raise InputError(f"{origin} has no edges.")
        self.profile = self._read_profile()
        self.node_ids = self._build_id_index(self.nodes, "node_id")
        edge_index = self._build_id_index(self.edges, "edge_id")
        self.edge_ids = EdgeIds(edge_index.ids, edge_index)
        self.lon: FloatArray = make_read_only(get_floats(self.nodes, "lon"))
        self.lat: FloatArray = make_read_only(get_floats(self.nodes, "lat"))
        self._reject_rows(
            ~is_valid_lon_lat(self.lon, self.lat),
            "node",
            "has no valid lon and lat. Give WGS84 degrees, and check that the two are not swapped",
        )
        self.source: IntArray = make_read_only(self.node_ids.find_rows(self.edges["source"]))
        self.target: IntArray = make_read_only(self.node_ids.find_rows(self.edges["target"]))
        self._reject_rows(
            (self.source < 0) | (self.target < 0), "edge", "has a source or target that is not among the nodes"
        )
        length_m = get_floats(self.edges, "length_m")
        self._reject_rows((length_m < 0) | np.isinf(length_m), "edge", "has a negative or infinite length_m")
        self.projection: Projection = make_read_only(Projection.from_points(self.lon, self.lat))
        self.x_m, self.y_m = make_read_only(self.projection.to_metres(self.lon, self.lat))
        self.forbidden_paths: Ragged = make_read_only(read_forbidden_paths(self.edges, edge_index))
        self._expanded: ExpandedGraph | None = make_read_only(self._expand_graph())
        if self._expanded is not None:
            self.source, self.target = make_read_only((self.source[self.edge_rows], self.target[self.edge_rows]))
            self.edge_ids = self.edge_ids._replace(ids=self.edge_ids.take(self.edge_rows))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: make_read_only(value) for name, value in state.items()})

    @property
    def node_count(self) -> int:
        return len(self.lon)

    @property
    def edge_count(self) -> int:
        """The number of edges, copies included."""
        return len(self.source)

    @_read_only_property
    def edge_rows(self) -> IntArray:
        """Each edge's row in `edges`, which is its own index unless it is a copy."""
        return np.arange(self.edge_count, dtype=np.int32) if self._expanded is None else self._expanded.original

    @_read_only_property
    def variants(self) -> Ragged:
        """For each row of `edges`, that edge and its copies. A route to the edge may end on any of them."""
        return group_indices(self.edge_rows, self.edges.num_rows)

    @_read_only_property
    def is_destination_only(self) -> BoolArray:
        """Marks the edges that the column `destination_only` closes to through traffic."""
        return self._read_destination_only()[self.edge_rows]

    @_read_only_property
    def is_terminal_copy(self) -> BoolArray:
        """Marks the copies that only end a route: no turn leads from one back to a public edge."""
        return np.arange(self.edge_count) >= self.edge_count - len(self._terminal_edges)

    @property
    def has_reverse_edge(self) -> BoolArray:
        """Marks the rows of `edges` for which another row runs from their target to their source."""
        source, target = (ends[: self.edges.num_rows].astype(np.int64) for ends in (self.source, self.target))
        return np.isin(target * self.node_count + source, source * self.node_count + target)

    @property
    def _terminal_edges(self) -> IntArray:
        return np.zeros(0, np.int64) if self._expanded is None else self._expanded.terminal_edges

    @property
    def unrestricted(self) -> Network:
        """The same edges with every turn and all through traffic allowed, and therefore without copies."""
        return self if self._expanded is None else self._unrestricted

    @cached_property
    def _unrestricted(self) -> Network:
        return self.drop_columns(*RESTRICTION_COLUMNS, "destination_only")

    def drop_columns(self, *names: str) -> Network:
        """A network whose `edges` table lacks these optional columns."""
        kept = [name for name in self.edges.column_names if name not in names]
        return Network(self.nodes, self.edges.select(kept), self.origin)

    @_read_only_property
    def length_m(self) -> FloatArray:
        """The column `length_m`, or else the length of the edge's shape."""
        given_m = get_floats(self.edges, "length_m")[self.edge_rows]
        if not np.isnan(given_m).any():
            return given_m
        offsets, lon, lat, _, _ = self.shapes
        cumulative_m = np.append(0, np.cumsum(compute_haversine_m(lon[:-1], lat[:-1], lon[1:], lat[1:])))
        return np.where(np.isnan(given_m), cumulative_m[offsets[1:] - 1] - cumulative_m[offsets[:-1]], given_m)

    @_read_only_property
    def road_class(self) -> IntArray:
        """Each edge's road class: an index from 0 that edges with one `highway` or `road_class` share."""
        return encode_road_classes(self.edges)[self.edge_rows]

    @_read_only_property
    def free_flow_time_s(self) -> FloatArray:
        """The time to traverse each edge at its free-flow speed."""
        return self.length_m / compute_free_flow_speeds_kph(self.edges, get_profile(self.profile))[self.edge_rows] * 3.6

    @_read_only_property
    def outgoing_edges(self) -> Ragged:
        """The outgoing edges of each node. No route begins on a copy, so copies are excluded."""
        return group_indices(self.source[: self.edges.num_rows], self.node_count)

    @_read_only_property
    def incoming_edges(self) -> Ragged:
        """The incoming edges of each node, copies included."""
        return group_indices(self.target, self.node_count)

    @_read_only_property
    def turns(self) -> Turns:
        if self._expanded is None:
            successors = self.outgoing_edges.take(self.target)
        else:
            successors = self._expanded.successors.filter_values(self._expanded.successors.values >= 0)
        return Turns(successors.offsets, successors.row_indices.astype(np.int32), successors.values)

    def find_turns(self, first: IntArray, second: IntArray) -> IntArray:
        """The turn from each edge of `first` onto that of `second` or a copy, or -1 if there is no such legal turn."""
        are_adjacent = self.target[first] == self.source[second]
        offsets, ranks = self._move_numbering
        moves = np.where(are_adjacent, offsets[first] + ranks[second], -1)
        return moves if self._expanded is None else self._turn_by_move[moves]

    @_read_only_property
    def _move_numbering(self) -> tuple[IntArray, IntArray]:
        """A move is any pair of adjacent edges, legal or not. Its index is `offsets[first] + ranks[second]`."""
        return compute_offsets(self.outgoing_edges.sizes[self.target]), rank_outgoing_edges(self.outgoing_edges)[
            self.edge_rows
        ]

    @_read_only_property
    def _turn_by_move(self) -> IntArray:
        """-1 for a forbidden move. An extra last item maps the move -1 to the turn -1."""
        offsets, ranks = self._move_numbering
        turns = np.full(offsets[-1] + 1, -1)
        turns[offsets[self.turns.source] + ranks[self.turns.target]] = np.arange(len(self.turns.source))
        return turns

    def substitute_copies(self, routes: Ragged) -> Ragged:
        """Takes routes of rows of `edges`, or -1, and substitutes a copy wherever the preceding edges lead to one."""
        if self.edge_count == self.edges.num_rows:
            return routes
        edges = routes.values.copy()
        has_next = np.append((np.diff(routes.row_indices) == 0) & (edges[1:] >= 0), False)[: len(edges)] & (edges >= 0)
        pending = np.flatnonzero(has_next)
        while len(pending):
            turns = self.find_turns(edges[pending], routes.values[pending + 1])
            successors = np.where(turns < 0, routes.values[pending + 1], self.turns.target[turns])
            has_changed = successors != edges[pending + 1]
            pending = pending[has_changed] + 1
            edges[pending] = successors[has_changed]
            pending = pending[has_next[pending]]
        return Ragged(routes.offsets, edges)

    @_read_only_property
    def is_u_turn(self) -> BoolArray:
        """Which turns lead straight back to the node before."""
        return self.source[self.turns.source] == self.target[self.turns.target]

    @_read_only_property
    def is_mid_road_u_turn(self) -> BoolArray:
        """Which turns are U-turns at a node that only joins two two-way roads. No route search takes them."""
        row_count = self.edges.num_rows
        source, target = self.source[:row_count], self.target[:row_count]
        is_mid_road = (self.outgoing_edges.sizes == 2) & (np.bincount(target, minlength=self.node_count) == 2)
        # Two pairs of integers are equal if their sums and their maxima are.
        is_mid_road &= np.bincount(source, target, self.node_count) == np.bincount(target, source, self.node_count)
        max_successor, max_predecessor = np.zeros((2, self.node_count), source.dtype)
        np.maximum.at(max_successor, source, target)
        np.maximum.at(max_predecessor, target, source)
        is_mid_road &= max_successor == max_predecessor
        has_forward_turn = np.bincount(self.turns.source[~self.is_u_turn], minlength=self.edge_count) > 0
        return self.is_u_turn & (is_mid_road[self.target] & has_forward_turn)[self.turns.source]

    @_read_only_property
    def bearings(self) -> tuple[FloatArray, FloatArray]:
        """Each edge's direction at its start and at its end, in radians anticlockwise from east."""
        offsets, _, _, x_m, y_m = self.shapes
        directions = np.arctan2(np.diff(y_m), np.diff(x_m))
        return directions[offsets[:-1]], directions[offsets[1:] - 2]

    @_read_only_property
    def turn_angle(self) -> FloatArray:
        """Radians from -pi to pi; a left turn is positive."""
        start, end = self.bearings
        return (start[self.turns.target] - end[self.turns.source] + np.pi) % (2 * np.pi) - np.pi

    @_read_only_property
    def shapes(self) -> Shapes:
        """Each edge's geometry, oriented from source to target, or else a straight line."""
        points, sizes = self._decode_geometry()
        has_line = sizes >= 2
        offsets = compute_offsets(np.where(has_line, sizes, 2))
        first, last = offsets[:-1], offsets[1:] - 1
        lon, lat = np.empty((2, offsets[-1]))
        lon[first], lat[first] = self.lon[self.source], self.lat[self.source]
        lon[last], lat[last] = self.lon[self.target], self.lat[self.target]
        indices = concatenate_ranges(first[has_line], sizes[has_line])
        lon[indices], lat[indices] = points[np.repeat(has_line, sizes)].T
        is_invalid = np.add.reduceat(~is_valid_lon_lat(lon, lat), first) > 0
        self._reject_rows(is_invalid, "edge", "has geometry that is not in WGS84 degrees")
        x_m, y_m = self.projection.to_metres(lon, lat)

        def measure_gap_m(point_indices: IntArray, nodes: IntArray) -> FloatArray:
            return np.hypot(x_m[point_indices] - self.x_m[nodes], y_m[point_indices] - self.y_m[nodes])

        forward_gap_m = measure_gap_m(first, self.source) + measure_gap_m(last, self.target)
        is_reversed = measure_gap_m(last, self.source) + measure_gap_m(first, self.target) < forward_gap_m
        order, counts = np.arange(offsets[-1]), np.diff(offsets)
        order = np.where(np.repeat(is_reversed, counts), np.repeat(first + last, counts) - order, order)
        return Shapes(offsets, lon[order], lat[order], x_m[order], y_m[order])

    @_read_only_property
    def segment_index(self) -> SegmentGrid:
        return build_segment_grid(self.shapes.offsets, self.shapes.x_m, self.shapes.y_m)

    @property
    def strong_components(self) -> IntArray:
        """Each edge's strong component in the turn graph, largest first. A terminal copy counts as its edge."""
        base_count = self.edge_count - len(self._terminal_edges)
        base = np.append(np.arange(base_count), self._terminal_edges)
        return label_components(base[self.turns.source], base[self.turns.target], base_count, "strong")[base]

    @_read_only_property
    def is_in_large_component(self) -> BoolArray:
        labels = self.strong_components
        return (np.bincount(labels[~self.is_terminal_copy]) >= _MIN_LARGE_COMPONENT_EDGES)[labels]

    @_read_only_property
    def spatial_ranks(self) -> IntArray:
        """Each edge's rank by the position of its target on a space-filling curve."""
        ranks = np.empty(self.edge_count, np.int32)
        codes = compute_morton_codes(self.x_m, self.y_m)[self.target]
        ranks[codes.argsort(kind="stable")] = np.arange(self.edge_count)
        return ranks

    @_read_only_property
    def large_component_index(self) -> SegmentGrid:
        """`grid` with only the edges of large strong components."""
        grid = self.segment_index
        is_kept = self.is_in_large_component[grid.point_edges[grid.segments]]
        cell_offsets, segments = Ragged(grid.cell_offsets, grid.segments).filter_values(is_kept)
        return grid._replace(cell_offsets=cell_offsets, segments=segments)

    def _decode_geometry(self) -> tuple[FloatArray, IntArray]:
        """The points of the column `geometry`, and the number of points of each edge."""
        if "geometry" not in self.edges.column_names:
            return np.empty((0, 2)), np.zeros(self.edge_count, np.int64)
        wkb = self.edges["geometry"]
        if self.edge_count > len(wkb):
            wkb = wkb.take(self.edge_rows)
        if (points := decode_lines(wkb.combine_chunks())) is not None:
            return points.values, points.sizes
        lines = parse_geometries(wkb.combine_chunks())
        line_types = [shapely.GeometryType.LINESTRING, shapely.GeometryType.MULTILINESTRING]
        is_invalid = wkb.is_valid().to_numpy() & ~np.isin(shapely.get_type_id(lines), line_types)
        self._reject_rows(is_invalid, "edge", "has geometry that is not a WKB or WKT line")
        return shapely.get_coordinates(lines), shapely.get_num_coordinates(lines).astype(np.int64)

    def _read_profile(self) -> ProfileName:
        names = self.edges["profile"].drop_null().unique().to_pylist() if "profile" in self.edges.column_names else []
        if len(names) > 1:
            raise InputError(f"{self.origin}: `profile` holds both {names[0]!r} and {names[1]!r}; expected one value.")
        return get_profile(names[0] if names else None).name

    def _read_destination_only(self) -> BoolArray:
        if "destination_only" not in self.edges.column_names:
            return np.zeros(self.edges.num_rows, bool)
        return pc.fill_null(self.edges["destination_only"], False).to_numpy()

    def _expand_graph(self) -> ExpandedGraph | None:
        """Validates the forbidden paths. Returns None if every turn is allowed."""
        paths, is_destination_only = self.forbidden_paths, self._read_destination_only()
        if not len(paths.values) and not is_destination_only.any():
            return None
        rows, has_previous = paths.values, np.diff(paths.row_indices, prepend=-1) == 0
        is_disconnected = (rows < 0) | (has_previous & (self.source[rows] != self.target[np.roll(rows, 1)]))
        self._reject_rows(
            np.bincount(paths.first_values[paths.row_indices[is_disconnected]], minlength=1) > 0,
            "edge",
            "forbids edges that are not connected to it. Write `forbidden_turns` like [4, 7] and `forbidden_paths` "
            "like [[4, 9]], with edge ids in driving order",
        )
        graph = apply_forbidden_paths(paths, self.outgoing_edges, self.target)
        if is_destination_only.any():
            graph = add_terminal_copies(graph, is_destination_only, self.source, self.target)
        return graph

    def _build_id_index(self, table: pa.Table, column: str) -> IdIndex:
        ids = table[column]
        if ids.null_count:
            row = int(np.argmax(ids.is_null().to_numpy()))
            raise InputError(f"{self.origin}: `{column}` is empty in row {row + 1}. Give every row an id.")
        index = IdIndex(ids)
        if (duplicate := index.find_duplicate()) is not None:
            raise InputError(
                f"{self.origin}: `{column}` {duplicate!r} appears more than once. Give every row its own id."
            )
        return index

    def _reject_rows(self, is_invalid: BoolArray, kind: Literal["node", "edge"], reason: str) -> None:
        """Raises InputError, naming the first invalid row, if there is one."""
        if is_invalid.any():
            row = int(np.argmax(is_invalid))
            row_id = (self.node_ids if kind == "node" else self.edge_ids).ids[row].as_py()
            raise InputError(f"{self.origin}: {kind} {row_id!r} (row {row + 1}) {reason}.")
