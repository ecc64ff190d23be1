"""For each edge, node and turn of a new network, the one of the old network that it continues."""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.graph import Network
from mobility.network.migration.edge_matching import EdgeMatches, NetworkChange

# An edge continues the old network if this fraction of it has a match.
_MIN_COVERAGE = 0.5
# A match that ends this near the end of its old edge reaches that edge's junction.
_JUNCTION_RADIUS_M = 30.0


class Sources(NamedTuple):
    """Old indices, or -1 for what is new."""

    rows: IntArray
    nodes: IntArray
    # Turns between rows, not copies.
    turns: IntArray
    # For a turn that continues along one old edge, its row. Such a turn has no source in `turns`.
    continued_rows: IntArray


def find_main_matches(change: NetworkChange) -> IntArray:
    """For each new row, the index of its longest match, or -1 if most of the edge is new."""
    matches = change.mapping.matches
    fractions = matches.new_ends - matches.new_starts
    coverage = np.bincount(matches.new_rows, fractions, change.new.edges.num_rows)
    return np.where(coverage >= _MIN_COVERAGE, _select_matches(change.new, matches, fractions), -1)


def find_sources(change: NetworkChange) -> Sources:
    old, new, mapping = change
    matches = mapping.matches
    nodes = np.full(new.node_count, -1)
    for old_ends, new_ends, is_shared in (
        (old.source, new.source, (matches.old_starts == 0) & (matches.new_starts == 0)),
        (old.target, new.target, (matches.old_ends == 1) & (matches.new_ends == 1)),
    ):
        nodes[new_ends[matches.new_rows[is_shared]]] = old_ends[matches.old_rows[is_shared]]

    # A turn leaves the last match of one edge for the first match of the next.
    before = _select_matches(new, matches, matches.new_ends)[new.edge_rows[new.turns.source]]
    after = _select_matches(new, matches, -matches.new_starts)[new.edge_rows[new.turns.target]]
    is_matched, first, second = (before >= 0) & (after >= 0), matches.take(before), matches.take(after)
    is_continued = is_matched & (first.old_rows == second.old_rows) & (after == before + 1)
    shift_m = np.maximum(
        (1 - first.old_ends) * mapping.old_length_m[first.old_rows],
        second.old_starts * mapping.old_length_m[second.old_rows],
    )
    is_at_junction = is_matched & ~is_continued & (shift_m < _JUNCTION_RADIUS_M)
    return Sources(
        np.append(matches.old_rows, -1)[find_main_matches(change)],
        nodes,
        np.where(is_at_junction, old.find_turns(first.old_rows, second.old_rows), -1),
        np.where(is_continued, first.old_rows, -1),
    )


def _select_matches(new: Network, matches: EdgeMatches, scores: FloatArray) -> IntArray:
    """For each new row, the index of its match of highest score, or -1."""
    order = np.lexsort((scores, matches.new_rows))
    best = order[np.diff(matches.new_rows[order], append=-1) != 0]
    selected = np.full(new.edges.num_rows, -1)
    selected[matches.new_rows[best]] = best
    return selected
