"""Finds which parts of a new network's edges are which parts of an old network's.

Each stage takes the old edges that the earlier stages left, and the new edges that they did not cover. A removed road
is therefore never matched to an unchanged road beside it.

1. Edges of equal shape, and then edges of one OpenStreetMap way between the same two nodes.
2. Edges that lie on new ones all along: splits and merges.
3. Edges that were redrawn, in whole or in part.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import InputError
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged, compute_offsets, make_read_only
from mobility.network.graph import Network
from mobility.network.migration.connections import ADDED, CHANGED, UNCHANGED, ConnectionGraph
from mobility.network.migration.fingerprint import hash_shapes
from mobility.network.migration.shape_matching import EdgeShapes, match_shapes

# How far a road may move and count as unchanged, as the same road, and as the same road if its way id is equal.
_EXACT_RADIUS_M = 0.5
_REDRAWN_RADIUS_M = 30.0
_SAME_WAY_RADIUS_M = 100.0
# The ends of a redrawn edge and of its match are one junction if they are this near.
JUNCTION_SHIFT_M = 15.0
# A match that shrinks further than this is a crossing road.
_MIN_LENGTH_RATIO = 0.3


class EdgeMatches(NamedTuple):
    """Pairs of equivalent intervals, in fractions of an edge, sorted by old row and then in driving order."""

    old_rows: IntArray
    old_starts: FloatArray
    old_ends: FloatArray
    new_rows: IntArray
    new_starts: FloatArray
    new_ends: FloatArray
    # Whether the two intervals have the same shape.
    is_exact: BoolArray

    def take(self, rows: IntArray | BoolArray) -> EdgeMatches:
        return EdgeMatches._make(column[rows] for column in self)


class NetworkMapping(NamedTuple):
    """All that is needed to move routes from an old network to a new one."""

    matches: EdgeMatches
    # Old row `e` has the matches `offsets[e] : offsets[e + 1]`.
    offsets: IntArray
    # The length of each old row's shape.
    old_length_m: FloatArray
    # The new network.
    graph: ConnectionGraph

    def count_changes(self) -> dict[str, int]:
        """Old edges by what became of them, and the new edges that match none."""
        matches, old_count = self.matches, len(self.old_length_m)
        match_counts = np.diff(self.offsets)
        is_whole = matches.is_exact & (matches.new_starts == 0) & (matches.new_ends == 1)
        kept = int((is_whole & (match_counts[matches.old_rows] == 1)).sum())
        exact, matched = len(np.unique(matches.old_rows[matches.is_exact])), int((match_counts > 0).sum())
        return {
            "kept": kept,
            "split_or_merged": exact - kept,
            "redrawn": matched - exact,
            "removed": old_count - matched,
            "added": len(self.graph.length_m) - len(np.unique(matches.new_rows)),
        }


class NetworkChange(NamedTuple):
    old: Network
    new: Network
    mapping: NetworkMapping

    @classmethod
    def from_networks(cls, old: Network, new: Network) -> NetworkChange:
        """Raises InputError if no edge matches."""
        mapping = match_networks(old, new)
        if not len(mapping.matches.old_rows):
            raise InputError(
                f"{new.origin} shares no road with {old.origin}. Give a map of the same area, in the same datum."
            )
        return cls(old, new, mapping)


def match_networks(old: Network, new: Network) -> NetworkMapping:
    """Matches rows of `edges`. Ids may all differ, and restrictions are ignored."""
    old_ways, new_ways = _encode_jointly(old.edges, new.edges, "osm_way_id")
    old_shapes, new_shapes = _project_shapes(old, new, old_ways), _project_shapes(new, new, new_ways)
    old_count, new_count = old.edges.num_rows, new.edges.num_rows

    def build_graph(exact: EdgeMatches, redrawn: EdgeMatches) -> ConnectionGraph:
        coverage, redrawn_coverage = (
            np.bincount(each.new_rows, each.new_ends - each.new_starts, new_count) for each in (exact, redrawn)
        )
        is_unchanged = ((1 - coverage) * new_shapes.length_m <= _EXACT_RADIUS_M) & (coverage > 0)
        levels = np.select([is_unchanged, coverage + redrawn_coverage > 0.5], [UNCHANGED, CHANGED], ADDED)
        ends = new.source[:new_count], new.target[:new_count]
        return make_read_only(ConnectionGraph(*new.outgoing_edges, *ends, new_shapes.length_m, levels))

    def match_remaining(exact: EdgeMatches, radius_m: float, same_way_radius_m: float) -> EdgeMatches:
        rows = np.flatnonzero(np.bincount(exact.old_rows, minlength=old_count) == 0)
        if not len(rows):
            return exact.take(rows)
        graph = build_graph(exact, exact.take(rows[:0]))
        old_rows, *old_ends, new_rows, new_starts, new_ends = match_shapes(
            old_shapes, new_shapes, new.segment_index, graph, rows, radius_m, same_way_radius_m
        ).T
        is_exact = np.full(len(old_rows), radius_m == _EXACT_RADIUS_M)
        found = EdgeMatches._make(
            (old_rows.astype(np.int64), *old_ends, new_rows.astype(np.int64), new_starts, new_ends, is_exact)
        )
        return found.take((found.new_ends > found.new_starts) & (found.old_ends > found.old_starts))

    matches = _match_whole_edges(old, new, old_shapes, new_shapes)
    aligned = match_remaining(matches, _EXACT_RADIUS_M, _EXACT_RADIUS_M)
    coverage = np.bincount(aligned.old_rows, aligned.old_ends - aligned.old_starts, old_count)
    matches = _merge_matches(matches, aligned.take(coverage[aligned.old_rows] > 1 - 1e-9))
    redrawn = match_remaining(matches, _REDRAWN_RADIUS_M, _SAME_WAY_RADIUS_M)
    redrawn = _snap_to_junctions(redrawn, old_shapes.length_m, new_shapes.length_m)
    graph, matches = build_graph(matches, redrawn), _merge_matches(matches, redrawn)
    offsets = compute_offsets(np.bincount(matches.old_rows, minlength=old_count))
    return make_read_only(NetworkMapping(matches, offsets, old_shapes.length_m, graph))


def _snap_to_junctions(matches: EdgeMatches, old_length_m: FloatArray, new_length_m: FloatArray) -> EdgeMatches:
    """Where a junction moved, removes the match that overshoots it, and extends the one that falls short."""
    old_spans, new_spans = matches.old_ends - matches.old_starts, matches.new_ends - matches.new_starts
    old_m: FloatArray
    new_m: FloatArray
    old_m, new_m = old_spans * old_length_m[matches.old_rows], new_spans * new_length_m[matches.new_rows]
    is_minor = (new_m < JUNCTION_SHIFT_M) & (old_spans < 0.5)
    matches = matches.take((new_spans > 0.5) | ~(is_minor | (new_m < _MIN_LENGTH_RATIO * old_m)))
    old_m, new_m = old_length_m[matches.old_rows], new_length_m[matches.new_rows]
    # An edge much shorter than the shift would be stretched over its neighbour's match.
    limit_m = np.minimum((matches.new_ends - matches.new_starts) * new_m, JUNCTION_SHIFT_M)
    snaps_start = np.diff(matches.old_rows, prepend=-1) != 0
    snaps_start &= np.maximum(matches.old_starts * old_m, matches.new_starts * new_m) < limit_m
    snaps_end = np.diff(matches.old_rows, append=-1) != 0
    snaps_end &= np.maximum((1 - matches.old_ends) * old_m, (1 - matches.new_ends) * new_m) < limit_m
    return matches._replace(
        old_starts=np.where(snaps_start, 0, matches.old_starts),
        new_starts=np.where(snaps_start, 0, matches.new_starts),
        old_ends=np.where(snaps_end, 1, matches.old_ends),
        new_ends=np.where(snaps_end, 1, matches.new_ends),
    )


def _merge_matches(first: EdgeMatches, second: EdgeMatches) -> EdgeMatches:
    both = EdgeMatches._make(map(np.append, first, second, strict=True))
    return both.take(np.argsort(both.old_rows, kind="stable"))


def _encode_jointly(old: pa.Table, new: pa.Table, column: str) -> list[IntArray]:
    """For each table, codes that are equal where the ids in `column` are, and -1 where there is none."""
    if column not in old.column_names or column not in new.column_names:
        return [np.full(table.num_rows, -1, np.int32) for table in (old, new)]
    is_same_type = old[column].type == new[column].type
    ids = [table[column] if is_same_type else table[column].cast(pa.string()) for table in (old, new)]
    codes = pc.dictionary_encode(pa.concat_arrays([each.combine_chunks() for each in ids])).indices
    return np.split(codes.fill_null(-1).to_numpy(), [old.num_rows])


def _project_shapes(network: Network, frame: Network, way_codes: IntArray) -> EdgeShapes:
    """The rows of `network` in the projection of `frame`."""
    offsets = network.shapes.offsets[: network.edges.num_rows + 1]
    x_m, y_m = frame.projection.to_metres(network.shapes.lon[: offsets[-1]], network.shapes.lat[: offsets[-1]])
    steps_m = np.append(np.hypot(np.diff(x_m), np.diff(y_m)), 0)
    steps_m[offsets[1:] - 1] = 0
    length_m = Ragged(offsets, steps_m).sum_rows(steps_m)
    fractions = network.segment_index.point_fractions
    return make_read_only(EdgeShapes(offsets, x_m, y_m, fractions, length_m, way_codes))


def _match_whole_edges(old: Network, new: Network, old_shapes: EdgeShapes, new_shapes: EdgeShapes) -> EdgeMatches:
    id_codes = _encode_jointly(old.edges, new.edges, "edge_id")
    node_codes = _encode_jointly(old.nodes, new.nodes, "node_id")
    old_keys, new_keys = (
        pd.DataFrame(
            {
                "row": (rows := np.arange(network.edges.num_rows)),
                "id": ids,
                "shape": hash_shapes(network),
                "length": network.length_m[rows].round(1),
                "way": shapes.way_codes,
                "source": nodes[network.source[rows]],
                "target": nodes[network.target[rows]],
            }
        )
        for network, shapes, ids, nodes in zip((old, new), (old_shapes, new_shapes), id_codes, node_codes, strict=True)
    )
    new_rows = np.full(len(old_keys), -1)
    # Edges of equal shape, such as parallel ones without geometry, are told apart by their other values.
    for keys in (["shape", "length", "way", "id"], ["shape", "length", "way"], ["shape", "length"], ["shape"]):
        left, right = (table.assign(rank=table.groupby(keys, sort=False).cumcount()) for table in (old_keys, new_keys))
        pairs = left.merge(right, on=[*keys, "rank"])
        new_rows[pairs["row_x"]] = pairs["row_y"]
        old_keys, new_keys = old_keys[new_rows[old_keys["row"]] < 0], new_keys[~new_keys["row"].isin(pairs["row_y"])]
    keys = ["way", "source", "target"]
    left, right = (table[table["way"] >= 0].drop_duplicates(keys, keep=False) for table in (old_keys, new_keys))
    first, second = left.merge(right, on=keys)[["row_x", "row_y"]].to_numpy().T
    # Ids that were renumbered can be equal by chance.
    shift_m = np.abs(_get_end_points(old_shapes, first) - _get_end_points(new_shapes, second)).max(axis=0)
    is_exact = new_rows >= 0
    new_rows[first[shift_m < _SAME_WAY_RADIUS_M]] = second[shift_m < _SAME_WAY_RADIUS_M]
    rows = np.flatnonzero(new_rows >= 0)
    starts, ends = np.zeros(len(rows)), np.ones(len(rows))
    return EdgeMatches(rows, starts, ends, new_rows[rows], starts, ends, is_exact[rows])


def _get_end_points(shapes: EdgeShapes, rows: IntArray) -> FloatArray:
    points = np.stack([shapes.offsets[rows], shapes.offsets[rows + 1] - 1])
    return np.concatenate([shapes.x_m[points], shapes.y_m[points]])
