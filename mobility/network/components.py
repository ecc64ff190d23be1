"""Connected components and reachability in a directed graph that is given as arcs."""

from typing import Literal

import numpy as np

# SciPy imports its subpackages on first use, and most commands never need them.
import scipy

from mobility.kernels.arrays import BoolArray, IntArray


def label_components(
    source: IntArray, target: IntArray, vertex_count: int, connection: Literal["weak", "strong"]
) -> IntArray:
    """Each vertex's component, numbered in descending order of size."""
    adjacency = _build_adjacency(source, target, vertex_count)
    labels = scipy.sparse.csgraph.connected_components(adjacency, connection=connection)[1]
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]


def find_reachable(source: IntArray, target: IntArray, is_start: BoolArray) -> BoolArray:
    """Marks the start vertices and all vertices that they reach."""
    root, starts = len(is_start), np.flatnonzero(is_start)
    adjacency = _build_adjacency(np.append(source, np.full(len(starts), root)), np.append(target, starts), root + 1)
    is_reached = np.zeros(root + 1, bool)
    is_reached[scipy.sparse.csgraph.breadth_first_order(adjacency, root, return_predecessors=False)] = True
    return is_reached[:root]


def _build_adjacency(source: IntArray, target: IntArray, vertex_count: int) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((np.ones(len(source), bool), (source, target)), (vertex_count, vertex_count))
