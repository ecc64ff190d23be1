"""Random networks with edge cases, and reference implementations of the searches."""

import heapq
import math

import numpy as np
import pyarrow as pa

from mobility import Network
from mobility.routes.trips import split_rows_by_time


def build_random_network(seed, node_count=40, text_ids=False):
    """Has one-way and parallel edges, zero-length self-loops, a dead end and a disconnected component."""
    rng = np.random.default_rng(seed)
    positions = rng.uniform(0, 0.02, (node_count, 2))
    main_count = node_count - 4
    neighbours = np.argsort(np.linalg.norm(positions[:main_count, None] - positions[None, :main_count], axis=2), axis=1)
    pairs = [(node, int(neighbour)) for node in range(main_count) for neighbour in neighbours[node, 1:4]]
    pairs += [(head, tail) for tail, head in pairs if (head, tail) not in pairs and rng.random() < 0.7]
    pairs += [pairs[0], pairs[5], (3, 3), (7, 7), (0, main_count)]
    pairs += [(main_count + 1, main_count + 2), (main_count + 2, main_count + 1)]
    source, target = np.array(pairs).T
    length_m = np.linalg.norm(positions[source] - positions[target], axis=1) * 1e5 * rng.uniform(1, 1.3, len(pairs))

    def make_ids(rows):
        return [f"{row:03}" for row in rows] if text_ids else 2**60 + 7 * np.asarray(rows)

    edge_columns = {"edge_id": make_ids(range(len(pairs))), "source": make_ids(source), "target": make_ids(target)}
    return Network(
        pa.table({"node_id": make_ids(range(node_count)), "lon": 10 + positions[:, 0], "lat": 50 + positions[:, 1]}),
        pa.table(edge_columns | {"length_m": length_m}),
    )


def list_turns(network):
    """Each turn's two edges, in the network's order of turns."""
    edges = range(network.edge_count)
    return [(first, second) for first in edges for second in edges if network.target[first] == network.source[second]]


def compute_costs_from(turns, costs, origin):
    """The minimum cost from `origin` to each reachable edge. A turn of infinite cost is absent."""
    adjacency = {}
    for (edge, next_edge), cost in zip(turns, costs, strict=True):
        if cost < math.inf:
            adjacency.setdefault(edge, []).append((next_edge, float(cost)))
    settled, queue = {}, [(0.0, origin)]
    while queue:
        cost, edge = heapq.heappop(queue)
        if edge not in settled:
            settled[edge] = cost
            for next_edge, turn_cost in adjacency.get(edge, ()):
                heapq.heappush(queue, (cost + turn_cost, next_edge))
    return settled


def compute_costs_to(turns, costs, destination):
    return compute_costs_from([(second, first) for first, second in turns], costs, destination)


def to_lists(ragged):
    return [row.tolist() for row in np.split(ragged.values, ragged.offsets[1:-1])]


def is_connected(network, edges):
    return all(network.target[edges[:-1]] == network.source[edges[1:]])


def violates_restriction(route, forbidden_paths):
    """Whether `route` contains one of `forbidden_paths` in full."""
    route = tuple(route)
    return any(route[start : start + len(path)] == path for path in forbidden_paths for start in range(len(route)))


def split_by_time(trips):
    return tuple(map(trips.take, split_rows_by_time(trips.start_s)))
