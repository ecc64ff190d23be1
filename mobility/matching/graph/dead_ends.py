"""Finds dead-end trees of two-way roads, which a search enters only to reach a candidate.

A U-turn costs the same at the root of such a tree as anywhere inside it, so no shortest path passes through one.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, IntArray


class DeadEnds(NamedTuple):
    # Whether each link leads away from the root of a tree.
    is_inward: BoolArray
    # The inward link that precedes each link on the path from the root, or -1.
    parent: IntArray


@njit(cache=True)
def find_dead_ends(exit_offsets: IntArray, exits: IntArray, reverse: IntArray) -> DeadEnds:
    """Prunes the trees from their leaves. `exits` lists the successors of each link."""
    link_count = len(reverse)
    is_inward, parent = np.zeros(link_count, np.bool_), np.full(link_count, -1, np.int32)
    in_degrees = np.zeros(link_count, np.int32)
    for link in exits:
        in_degrees[link] += 1
    for leaf in range(link_count):
        link = leaf
        while link >= 0 and not is_inward[link] and 0 <= reverse[link] != link and reverse[reverse[link]] == link:
            successors = exits[exit_offsets[link] : exit_offsets[link + 1]]
            # No road outside the tree may enter or leave the link's end node.
            is_dead_end = in_degrees[reverse[link]] == len(successors) and not is_inward[reverse[link]]
            for successor in successors:
                is_dead_end &= successor == reverse[link] or is_inward[successor]
            if not is_dead_end:
                break
            is_inward[link] = True
            for successor in successors:
                parent[successor] = link
            siblings = exits[exit_offsets[reverse[link]] : exit_offsets[reverse[link] + 1]]
            link = _find_parent(siblings, reverse, is_inward)
    return DeadEnds(is_inward, parent)


@njit(cache=True)
def _find_parent(siblings: IntArray, reverse: IntArray, is_inward: BoolArray) -> int:
    """The reverse of a sibling that is not inward, or -1."""
    for sibling in siblings:
        if not is_inward[sibling]:
            return reverse[sibling]
    return -1
