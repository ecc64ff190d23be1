"""Resolves barriers and from-via-to restrictions to paths of edges."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mobility.kernels.arrays import BoolArray, IntArray, Ragged, group_indices
from mobility.network.restrictions import MAX_PATH_EDGES, EdgePath

_MAX_SEARCH_STEPS = 10_000


@dataclass(frozen=True)
class WayGraph:
    """Directed edges in ascending order of `way`. The two directions of a link have the same `link`."""

    way: IntArray
    link: IntArray
    # Node indices below `node_count`.
    source: IntArray
    target: IntArray
    node_count: int

    def find_paths_past_barriers(self, is_barrier: BoolArray) -> Iterator[EdgePath]:
        """Every turn at the marked nodes but the U-turn."""
        incoming = np.flatnonzero(is_barrier[self.target])
        exits = self._outgoing.take(self.target[incoming])
        first, second = incoming[exits.row_indices], exits.values
        passes = (self.link[first] != self.link[second]) | (first == second)
        return zip(first[passes].tolist(), second[passes].tolist(), strict=True)

    def find_paths_via_node(self, from_way: int, node: int, to_way: int) -> list[EdgePath]:
        incoming = (edge for edge in self.get_edges(from_way) if self.target[edge] == node)
        return [(edge, onto) for edge in incoming for onto in self._get_exits(edge) if self.way[onto] == to_way]

    def find_paths_via_ways(self, from_way: int, via_ways: set[int], to_way: int) -> list[EdgePath]:
        """The paths that use every via way, in any order, and no link twice."""
        paths: list[EdgePath] = []
        stack: list[EdgePath] = [(edge,) for edge in self.get_edges(from_way)]
        for _ in range(_MAX_SEARCH_STEPS):
            if not stack:
                return paths
            path = stack.pop()
            for onto in self._get_exits(path[-1]):
                way, is_new_link = self.way[onto], self.link[onto] not in self.link[list(path)]
                if way == to_way and via_ways == {self.way[edge] for edge in path[1:]}:
                    paths.append((*path, onto))
                elif way in via_ways and is_new_link and len(path) < MAX_PATH_EDGES - 1:
                    stack.append((*path, onto))
        return []

    def find_deviations(self, paths: list[EdgePath]) -> Iterator[EdgePath]:
        """Every path that follows a prefix of one of `paths` and then leaves them."""
        prefixes = {path[:size] for path in paths for size in range(1, len(path) + 1)}
        for prefix in prefixes - set(paths):
            yield from ((*prefix, onto) for onto in self._get_exits(prefix[-1]) if (*prefix, onto) not in prefixes)

    def get_edges(self, way: int) -> range:
        return range(self.way.searchsorted(way), self.way.searchsorted(way, "right"))

    @cached_property
    def _outgoing(self) -> Ragged:
        return group_indices(self.source, self.node_count)

    def _get_exits(self, edge: int) -> list[int]:
        offsets, edges = self._outgoing
        return edges[offsets[self.target[edge]] : offsets[self.target[edge] + 1]].tolist()
