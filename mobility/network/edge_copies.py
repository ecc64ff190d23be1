"""Encodes turn restrictions and destination-only access in the turn graph, so that no search needs to handle them.

A forbidden turn is omitted. The other rules depend on how an edge was reached, and a copy of the edge holds that state:

- Each inner edge of a forbidden path has a copy that only the path's prefix leads to. The last turn is omitted.
- Each destination-only edge has a terminal copy. Turns from public edges lead to terminal copies, and these lead only
  to each other. So the edge itself serves the start of a route, and the copy serves the end.

Stored models index their arrays by edge and turn, so the numbering that this module produces must never change.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import BoolArray, IntArray, Ragged, concatenate_ragged
from mobility.network.components import find_reachable, label_components


class ExpandedGraph(NamedTuple):
    """The rows of the edges table, then the copies for forbidden paths, then the terminal copies."""

    # The table row of each edge.
    original: IntArray
    # For each edge, one item for each row that leaves its target node: the edge that this move leads to, or -1.
    successors: Ragged
    # The edge that each terminal copy stands for.
    terminal_edges: IntArray


def apply_forbidden_paths(paths: Ragged, outgoing: Ragged, target: IntArray) -> ExpandedGraph:
    """`paths` lists connected sequences of table rows, and `outgoing` the rows that leave each node."""
    turns = paths.take(np.flatnonzero(paths.sizes == 2))
    long_paths = paths.take(np.flatnonzero(paths.sizes > 2))
    offsets, values = long_paths.offsets.tolist(), long_paths.values.tolist()
    forbidden = {tuple(values[start:end]) for start, end in pairwise(offsets)}
    prefixes = sorted({path[:size] for path in forbidden for size in range(2, len(path))})
    copies = {prefix: edge for edge, prefix in enumerate(prefixes, len(target))}
    if copies:
        forbidden |= set(zip(turns.first_values.tolist(), turns.last_values.tolist(), strict=True))

    # Each item is (edge, next row, successor).
    overrides = [(*prefix, copy) for prefix, copy in copies.items() if len(prefix) == 2 and prefix not in forbidden]
    for prefix, copy in copies.items():
        node = target[prefix[-1]]
        for next_row in outgoing.values[outgoing.offsets[node] : outgoing.offsets[node + 1]].tolist():
            # Restrictions can overlap, so every suffix counts, the longest first.
            suffixes = [(*prefix[start:], next_row) for start in range(len(prefix))]
            successor = next((copies[suffix] for suffix in suffixes if suffix in copies), next_row)
            overrides.append((copy, next_row, successor if forbidden.isdisjoint(suffixes) else -1))

    original = np.append(np.arange(len(target)), np.array([prefix[-1] for prefix in prefixes], np.int64))
    successors, ranks = outgoing.take(target[original]), rank_outgoing_edges(outgoing)
    successors.values[successors.offsets[turns.first_values] + ranks[turns.last_values]] = -1
    edges, next_rows, replacements = np.array(overrides, np.int64).reshape(-1, 3).T
    successors.values[successors.offsets[edges] + ranks[next_rows]] = replacements
    return ExpandedGraph(original.astype(np.int32), successors, np.zeros(0, np.int64))


def add_terminal_copies(
    graph: ExpandedGraph, is_destination_only: BoolArray, source: IntArray, target: IntArray
) -> ExpandedGraph:
    """The three arrays have one item for each table row."""
    original, successors, _ = graph
    is_local = is_destination_only[original]
    is_local |= _find_enclaves(successors, is_local, source[original], target[original])
    local_edges = np.flatnonzero(is_local)
    # The extra last item maps a forbidden move to itself.
    terminal_copy = np.full(len(original) + 1, -1, np.int32)
    terminal_copy[local_edges] = len(original) + np.arange(len(local_edges))
    copies = terminal_copy[successors.values]
    enters_local = ~is_local[successors.row_indices] & (copies >= 0)
    redirected = Ragged(successors.offsets, np.where(enters_local, copies, successors.values))
    copy_successors = Ragged(successors.offsets, copies).take(local_edges)
    return ExpandedGraph(
        np.append(original, original[local_edges]), concatenate_ragged([redirected, copy_successors]), local_edges
    )


def rank_outgoing_edges(outgoing: Ragged) -> IntArray:
    """Each table row's index among the rows that leave its source node."""
    ranks = np.empty(len(outgoing.values), np.int32)
    ranks[outgoing.values] = np.arange(len(ranks)) - outgoing.offsets[outgoing.row_indices]
    return ranks


def _find_enclaves(successors: Ragged, is_private: BoolArray, source: IntArray, target: IntArray) -> BoolArray:
    """Marks the edges that reach the main public network, or are reached from it, only through private edges.

    They count as destination-only too; otherwise no route could enter or leave them.
    """
    legal = successors.filter_values(successors.values >= 0)
    first, second = legal.row_indices, legal.values
    # Entering a private road only to turn around in it is through traffic, and not access.
    is_access = ~(is_private[first] & (source[first] == target[second]))
    first, second = first[is_access], second[is_access]
    is_public = ~is_private[first] & ~is_private[second]
    strong = label_components(first[is_public], second[is_public], len(is_private), "strong")
    # The rest runs on the far smaller graph of public strong components, in which a private edge is a vertex too.
    sizes, is_between = np.bincount(strong), strong[first] != strong[second]
    first, second, is_public = strong[first[is_between]], strong[second[is_between]], is_public[is_between]
    weak = label_components(first, second, len(sizes), "weak")
    # The main network is the largest public strong component of each weak component. The lowest edge breaks a tie.
    candidates = strong[~is_private]
    by_size = candidates[np.argsort(-sizes[candidates], kind="stable")]
    is_main, is_enclave = np.zeros((2, len(sizes)), bool)
    is_main[by_size[np.unique(weak[by_size], return_index=True)[1]]] = True
    for tails, heads in ((first, second), (second, first)):
        is_public_reach = find_reachable(tails[is_public], heads[is_public], is_main)
        is_enclave |= find_reachable(tails, heads, is_main) & ~is_public_reach
    return is_enclave[strong]
