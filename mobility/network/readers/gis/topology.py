"""Finds the nodes and links of a line layer, from its node id columns or else from its geometry."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy
import shapely

from mobility.errors import InputError
from mobility.geo.geodesy import Projection, compute_haversine_m
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, ObjectArray, Ragged, compute_offsets
from mobility.network.readers.crs import transform_to_wgs84
from mobility.network.readers.gis.layer import Layer
from mobility.network.readers.links import build_edge_ids, split_into_links
from mobility.network.wkb import encode_lines
from mobility.tables.columns import BadValueError, normalize_ids
from mobility.tables.ids import IdIndex

# In OSMnx's undirected graphs, `from` and `to` keep the direction that `u` and `v` have lost.
_NODE_COLUMN_PAIRS = (
    *(("from", "to"), ("u", "v"), ("source", "target"), ("from_node", "to_node"), ("from_node_id", "to_node_id")),
    *(("start_node", "end_node"), ("fnode", "tnode")),
)
_NODE_ID_COLUMNS = ("node_id", "osmid", "id")
# Columns hold node ids only if this share of lines end near their nodes. `from` and `to` may also be street names.
_MAX_NODE_GAP_M, _MIN_CONSISTENT_SHARE = 50.0, 0.9
_SNAP_DISTANCE_M = 0.1


class LayerLinks(NamedTuple):
    """Link `i` is part of the row `rows[i]` of `layer`, and runs through `points[first[i] ..= last[i]]`."""

    layer: Layer
    rows: IntArray
    points: FloatArray
    first: IntArray
    last: IntArray
    # Rows of `nodes`.
    source: IntArray
    target: IntArray
    nodes: pa.Table

    def find_reverse_twins(self) -> BoolArray:
        """Marks the links that another link repeats in reverse, through the same points."""
        cumulative = np.append(0, np.cumsum(np.rint(np.nan_to_num(self.points) * 1e6).astype(np.int64).sum(axis=1)))
        checksums = cumulative[np.maximum(self.first, self.last) + 1] - cumulative[np.minimum(self.first, self.last)]
        forward, backward = (
            pd.util.hash_pandas_object(pd.DataFrame({"start": start, "end": end, "shape": checksums}), index=False)
            for start, end in ((self.source, self.target), (self.target, self.source))
        )
        return np.where(self.source == self.target, forward.duplicated(keep=False), backward.isin(forward))

    def orient_ends(self, links: IntArray, is_backward: BoolArray) -> tuple[IntArray, IntArray]:
        """The source and target node of each edge."""
        source, target = self.source[links], self.target[links]
        return np.where(is_backward, target, source), np.where(is_backward, source, target)

    def build_edge_columns(self, row_ids: pa.Array, links: IntArray, is_backward: BoolArray) -> dict[str, pa.Array]:
        """The id, nodes and geometry of the edges that `list_directed_edges` returned."""
        source, target = self.orient_ends(links, is_backward)
        first, last = self.first[links], self.last[links]
        return {
            "edge_id": build_edge_ids(row_ids, self.rows, links, np.diff(links, prepend=-1) == 0),
            "source": self.nodes["node_id"].take(source),
            "target": self.nodes["node_id"].take(target),
            "geometry": encode_lines(
                self.points, np.where(is_backward, last, first), np.where(is_backward, first, last)
            ),
        }


def connect_by_node_ids(
    layer: Layer, nodes: Layer | None, declared_pair: tuple[str, str] | None, origin: str, left_out: Counter[str]
) -> LayerLinks | None:
    """One link for each row, or None if the layer has no columns of node ids."""
    pairs = [pair for pair in _NODE_COLUMN_PAIRS if all(map(layer.find_column, pair))]
    if not (pairs := [declared_pair] if declared_pair else pairs):
        return None
    geometries = _keep_lines(layer.geometries, origin)
    if (is_multipart := shapely.get_num_geometries(geometries) > 1).any():
        geometries[is_multipart] = shapely.line_merge(geometries[is_multipart], directed=True)
    points = transform_to_wgs84(shapely.get_coordinates(geometries), layer.crs, origin)
    lines = Ragged(compute_offsets(shapely.get_num_coordinates(geometries)), points)
    for pair in pairs:
        try:
            columns = [normalize_ids(layer.get_column(name)).cast(pa.string()) for name in pair]
            encoded = normalize_ids(pa.concat_arrays(columns)).dictionary_encode()
        except BadValueError as error:
            if declared_pair:
                raise InputError(f"{origin}, columns `{pair[0]}` and `{pair[1]}`: {error}") from None
            continue
        node_ids, end_nodes = encoded.dictionary, encoded.indices.fill_null(-1).to_numpy().reshape(2, -1)
        positions = _look_up_node_positions(node_ids, nodes, origin)
        if np.isnan(positions).any():
            positions = np.where(
                np.isnan(positions), _infer_node_positions(lines, end_nodes, len(positions)), positions
            )
        is_located = np.append(~np.isnan(positions[:, 0]), False)[end_nodes].all(axis=0)
        if is_located.mean() <= 0.5:
            continue
        rows = np.flatnonzero(is_located)
        links, gaps_m = _attach_lines(layer.take(rows), lines.take(rows), end_nodes[:, rows], node_ids, positions)
        if declared_pair or (gaps_m < _MAX_NODE_GAP_M).mean() >= _MIN_CONSISTENT_SHARE:
            left_out["rows whose nodes have no id or no position"] += len(layer) - len(rows)
            return links
    if declared_pair:
        raise InputError(
            f"{origin}: most rows have no `{declared_pair[0]}` or `{declared_pair[1]}`. Name other columns."
        )
    return None


def connect_by_geometry(layer: Layer, origin: str, left_out: Counter[str]) -> LayerLinks:
    """Lines connect where they end together or share a point. Lines that only cross, as at a bridge, do not."""
    geometries = _keep_lines(layer.geometries, origin)
    rows = np.flatnonzero(shapely.length(geometries) > 0)
    left_out["rows without a line"] += len(layer) - len(rows)
    if not len(rows):
        raise InputError(f"{origin} has no lines.")
    parts, part_rows = shapely.get_parts(geometries[rows], return_index=True)
    points = transform_to_wgs84(shapely.get_coordinates(parts), layer.crs, origin)
    point_parts = np.arange(len(parts)).repeat(shapely.get_num_coordinates(parts))
    is_distinct = np.append(True, (np.diff(point_parts) != 0) | np.diff(points, axis=0).any(axis=1))
    points, point_parts = points[is_distinct], point_parts[is_distinct]
    has_next = np.append(np.diff(point_parts) == 0, False)
    is_end = has_next != np.roll(has_next, 1)
    vertices = _merge_points(points, is_end)

    # Both directions of a road pass through the same vertices, so only a third neighbour makes a junction.
    segments, point_count = np.flatnonzero(has_next), len(points)
    low, high = np.sort([vertices[segments], vertices[segments + 1]], axis=0)
    segment_ends = np.concatenate(np.divmod(pd.unique(low * point_count + high), point_count))
    is_junction = np.bincount(segment_ends, minlength=point_count) > 2
    is_junction[vertices[is_end]] = True
    first, last = split_into_links(has_next, is_junction[vertices])
    end_points = np.column_stack([first, last]).ravel()
    end_nodes, junctions = pd.factorize(vertices[end_points])
    positions = np.empty((len(junctions), 2))
    positions[end_nodes] = points[end_points]
    nodes = pa.table({"node_id": np.arange(len(positions)), "lon": positions[:, 0], "lat": positions[:, 1]})
    link_rows = part_rows[point_parts[first]]
    return LayerLinks(layer.take(rows), link_rows, points, first, last, end_nodes[::2], end_nodes[1::2], nodes)


def _attach_lines(
    layer: Layer, lines: Ragged[np.floating], end_nodes: IntArray, node_ids: pa.Array, positions: FloatArray
) -> tuple[LayerLinks, FloatArray]:
    """Orients each line from source to target, and also returns its distance from them. A missing line is straight."""
    straight = np.flatnonzero(lines.sizes < 2)
    points = np.vstack([lines.values, positions[end_nodes[:, straight].T.ravel()]])
    first, last = lines.offsets[:-1].copy(), lines.offsets[1:] - 1
    first[straight] = len(lines.values) + 2 * np.arange(len(straight))
    last[straight] = first[straight] + 1

    def measure_gap_m(start: IntArray, end: IntArray) -> FloatArray:
        start_gap_m = compute_haversine_m(*points[start].T, *positions[end_nodes[0]].T)
        return start_gap_m + compute_haversine_m(*points[end].T, *positions[end_nodes[1]].T)

    forward_gap_m, backward_gap_m = measure_gap_m(first, last), measure_gap_m(last, first)
    first, last = np.where(backward_gap_m < forward_gap_m, [last, first], [first, last])
    is_located = ~np.isnan(positions[:, 0])
    nodes = pa.table({"node_id": node_ids, "lon": positions[:, 0], "lat": positions[:, 1]}).filter(is_located)
    source, target = (is_located.cumsum() - 1)[end_nodes]
    links = LayerLinks(layer, np.arange(len(layer)), points, first, last, source, target, nodes)
    return links, np.minimum(forward_gap_m, backward_gap_m)


def _look_up_node_positions(node_ids: pa.Array, nodes: Layer | None, origin: str) -> FloatArray:
    """Lon and lat of each node that the layer of nodes has, and NaN for the others."""
    positions = np.full((len(node_ids), 2), np.nan)
    if nodes is not None and nodes.find_column(*_NODE_ID_COLUMNS):
        nodes = nodes.take(np.flatnonzero(shapely.get_num_coordinates(nodes.geometries) == 1))
        try:
            rows = IdIndex(node_ids).find_rows(normalize_ids(nodes.get_column(*_NODE_ID_COLUMNS)))
        except BadValueError as error:
            raise InputError(f"{origin}, ids of nodes: {error}") from None
        points = transform_to_wgs84(shapely.get_coordinates(nodes.geometries), nodes.crs, origin)
        positions[rows[rows >= 0]] = points[rows >= 0]
    return positions


def _infer_node_positions(lines: Ragged[np.floating], end_nodes: IntArray, node_count: int) -> FloatArray:
    """The point at which most of each node's lines end. A line may be reversed, so its other end gets a lower vote."""
    rows = np.flatnonzero((lines.sizes >= 2) & (end_nodes >= 0).all(axis=0))
    end_points = lines.values[np.append(lines.offsets[rows], lines.offsets[rows + 1] - 1)]
    codes, candidates = pd.factorize(end_points[:, 0] + 1j * end_points[:, 1])
    voters = np.append(end_nodes[:, rows], end_nodes[::-1, rows])
    votes = scipy.sparse.coo_array(
        (np.repeat([1.0, 0.9], len(codes)), (voters, np.tile(codes, 2))), (node_count, len(candidates))
    )
    votes.sum_duplicates()
    # All lines of a dead end have the same two ends. The dead end is the one at which fewer lines meet.
    order = np.lexsort((-np.bincount(codes)[votes.col], votes.data.round(3), votes.row))
    winners = order[np.diff(votes.row[order], append=-1) != 0]
    positions = np.full((node_count, 2), np.nan)
    positions[votes.row[winners]] = np.column_stack([candidates.real, candidates.imag])[votes.col[winners]]
    return positions


def _merge_points(points: FloatArray, is_end: BoolArray) -> IntArray:
    """Each point's vertex. Equal points share one, as do a line's end and the points within `_SNAP_DISTANCE_M`."""
    codes, distinct = pd.factorize(points[:, 0] + 1j * points[:, 1])
    points_m = np.column_stack(
        Projection.from_points(distinct.real, distinct.imag).to_metres(distinct.real, distinct.imag)
    )
    ends = np.unique(codes[is_end])
    tree = scipy.spatial.KDTree(points_m, balanced_tree=False)
    neighbors = tree.query(points_m[ends], k=4, distance_upper_bound=_SNAP_DISTANCE_M)[1]
    end_indices, ranks = np.nonzero(neighbors < len(distinct))
    pairs = (ends[end_indices], neighbors[end_indices, ranks])
    adjacency = scipy.sparse.coo_array((np.ones(len(ranks)), pairs), (len(distinct), len(distinct)))
    return scipy.sparse.csgraph.connected_components(adjacency, directed=False)[1].astype(np.int64)[codes]


def _keep_lines(geometries: ObjectArray, origin: str) -> ObjectArray:
    """Replaces other geometries, and lines with a non-finite coordinate, with None."""
    types = shapely.GeometryType
    is_line = np.isin(shapely.get_type_id(geometries), [types.LINESTRING, types.LINEARRING, types.MULTILINESTRING])
    if not is_line.any() and shapely.is_geometry(geometries).any():
        raise InputError(f"{origin} has no lines. A network's roads are lines, and not points or polygons.")
    with np.errstate(invalid="ignore"):
        is_line &= np.isfinite(shapely.length(geometries))
    return np.where(is_line, geometries, np.array(None))
