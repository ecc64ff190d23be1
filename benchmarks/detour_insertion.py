"""Inserts simulated detours into real routes."""

from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from mobility import Network
from mobility.kernels.arrays import IntArray

_ATTEMPT_COUNT, _CANDIDATE_COUNT, _TOLERANCE = 4, 12, 0.02


class DetourGenerator:
    """Replaces a random section of a route by the shortest paths to and from a random node."""

    def __init__(self, network: Network, seed: int) -> None:
        self.network, self.rng = network, np.random.default_rng(seed)
        longest_first = np.argsort(-network.length_m[: network.edges.num_rows])
        ends = zip(network.source[longest_first].tolist(), network.target[longest_first].tolist(), strict=True)
        self.edge_by_nodes = dict(zip(ends, longest_first.tolist(), strict=True))
        edges, shape = np.array(list(self.edge_by_nodes.values())), (network.node_count,) * 2
        lengths_m = network.length_m[edges] + 1e-6
        self.forward = sparse.csr_array((lengths_m, (network.source[edges], network.target[edges])), shape)
        self.backward = self.forward.T.tocsr()

    def insert_detour(self, route: IntArray, extra_fraction: float, *, allow_loops: bool) -> IntArray | None:
        """The route, longer by `extra_fraction`, or None. Without `allow_loops`, the detour visits no node twice."""
        network, route_m = self.network, self.network.length_m[route].sum()
        for _ in range(_ATTEMPT_COUNT if len(route) > 3 else 0):
            first, stop = np.sort(self.rng.choice(np.arange(1, len(route)), 2, replace=False))
            start_node, end_node = network.source[route[first]], network.source[route[stop]]
            target_m = network.length_m[route[first:stop]].sum() + extra_fraction * route_m
            (to_m, parents), (from_m, successors) = (
                csgraph.dijkstra(graph, indices=node, return_predecessors=True, limit=target_m)
                for graph, node in ((self.forward, start_node), (self.backward, end_node))
            )
            vias = np.flatnonzero(np.abs(to_m + from_m - target_m) < _TOLERANCE * route_m)
            for via in self.rng.permutation(vias)[:_CANDIDATE_COUNT]:
                nodes = _follow_tree(parents, via)[::-1] + _follow_tree(successors, via)[1:]
                edges = [self.edge_by_nodes[pair] for pair in pairwise(nodes)]
                detoured = np.concatenate([route[:first], edges, route[stop:]]).astype(route.dtype)
                if allow_loops or len(np.unique(network.source[detoured[1:]])) == len(detoured) - 1:
                    return detoured
        return None


def _follow_tree(parents: IntArray, node: int) -> list[int]:
    nodes = [int(node)]
    while parents[nodes[-1]] >= 0:
        nodes.append(int(parents[nodes[-1]]))
    return nodes
