"""Splits lines into links, and links into edges. A link is the undirected section of a line between two junctions."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.geo.geodesy import compute_haversine_m
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, concatenate_ranges


def split_into_links(has_next: BoolArray, is_junction: BoolArray) -> tuple[IntArray, IntArray]:
    """Returns each link's first and last point. `has_next` marks the points that a segment joins to the next one."""
    has_previous = np.append(False, has_next[:-1])[: len(has_next)]
    first = np.flatnonzero(has_next & (is_junction | ~has_previous))
    return first, np.flatnonzero(has_previous & (is_junction | ~has_next))


def measure_links_m(points: FloatArray, first: IntArray, last: IntArray) -> FloatArray:
    """The length of each link through the rows `first ..= last` of `points`, where `first < last`."""
    segments_m = np.append(compute_haversine_m(*points[:-1].T, *points[1:].T), 0)
    return np.add.reduceat(segments_m, np.column_stack([first, last]).ravel())[::2]


def list_directed_edges(is_forward_open: BoolArray, is_backward_open: BoolArray) -> tuple[IntArray, BoolArray]:
    """For each edge, its link and whether it runs against that link. A link's edges are consecutive."""
    links, is_backward = np.nonzero(np.column_stack([is_forward_open, is_backward_open]))
    return links, is_backward.astype(bool)


def build_edge_ids(row_ids: pa.Array, link_rows: IntArray, links: IntArray, is_return: BoolArray) -> pa.Array:
    """Row 7 gives edge 7, and edge -7 in the opposite direction. If the row is split, its links are 7_1, 7_2, ..."""
    ids, link_counts = row_ids.take(link_rows), np.bincount(link_rows)
    if (link_counts > 1).any():
        ids, suffixes = (
            ids.cast(pa.string()),
            pa.array(concatenate_ranges(np.ones_like(link_counts), link_counts)).cast(pa.string()),
        )
        ids = pc.if_else(link_counts[link_rows] > 1, pc.binary_join_element_wise(ids, suffixes, "_"), ids)
    ids = ids.take(links)
    if not is_return.any():
        return ids
    if pa.types.is_signed_integer(ids.type) and (numbers := ids.to_numpy()).min() >= 0:
        # Zero has no negative.
        return pa.array(np.where(is_return, -np.where(numbers == 0, numbers.max() + 1, numbers), numbers))
    ids = ids.cast(pa.string())
    return pc.if_else(is_return, pc.binary_join_element_wise("-", ids, ""), ids)
