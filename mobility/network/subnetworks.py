"""The largest strong component of a network, and networks made of a subset of its edges."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import BoolArray
from mobility.network.graph import Network
from mobility.network.restrictions import build_restriction_columns
from mobility.network.schemas import RESTRICTION_COLUMNS


def find_largest_component(network: Network) -> BoolArray:
    """Marks the rows of `edges` in the largest set whose members all reach each other by legal turns."""
    return np.bincount(network.edge_rows, network.strong_components == 0) > 0


def select_edges(network: Network, is_selected: BoolArray) -> Network:
    """The network of the selected rows of `edges`, with their nodes and restrictions."""
    names = [name for name in network.edges.column_names if name not in RESTRICTION_COLUMNS]
    edges, paths = network.edges.select(names).filter(is_selected), network.forbidden_paths
    paths = paths.take(np.flatnonzero(paths.sum_rows(~is_selected[paths.values]) == 0))
    new_rows = (is_selected.cumsum() - 1)[paths.values].tolist()
    new_paths = (tuple(new_rows[start:end]) for start, end in pairwise(paths.offsets.tolist()))
    columns = dict(zip(names, edges.columns, strict=True))
    columns |= build_restriction_columns(new_paths, edges["edge_id"].combine_chunks())
    rows = np.flatnonzero(is_selected)
    nodes = network.nodes.take(np.union1d(network.source[rows], network.target[rows]))
    return Network(nodes, pa.table(columns), network.origin)
