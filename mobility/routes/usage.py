"""How often the training trips used each part of the network."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mobility.kernels.arrays import IntArray
from mobility.network.graph import Network
from mobility.routes.trips import Trips, find_route_turns


class Usage(NamedTuple):
    """The number of training trips that made each turn, and that drove, began on and ended on each edge."""

    turns: IntArray
    edges: IntArray
    origins: IntArray
    destinations: IntArray
    trip_keys: NDArray[np.uint64]


def count_usage(network: Network, trips: Trips) -> Usage:
    turns = np.bincount(find_route_turns(network, trips.edges).values, minlength=len(network.turns.target))
    edges, origins, destinations = (
        np.bincount(indices, minlength=network.edge_count).astype(np.int32)
        for indices in (trips.edges.values, trips.edges.first_values, trips.edges.last_values)
    )
    return Usage(turns.astype(np.int32), edges, origins, destinations, np.unique(trips.keys))


def add_usage(first: Usage, second: Usage) -> Usage:
    turns, edges, origins, destinations = (first[field] + second[field] for field in range(4))
    return Usage(turns, edges, origins, destinations, np.union1d(first.trip_keys, second.trip_keys))


def fade_usage(usage: Usage, retention: float, seed: int) -> Usage:
    """Multiplies the counts by `retention`. They are rounded at random, so that small counts also fade."""
    rng = np.random.default_rng(seed)
    turns, edges, origins, destinations = (
        (retention * counts + rng.random(len(counts))).astype(np.int32) for counts in usage[:4]
    )
    return Usage(turns, edges, origins, destinations, usage.trip_keys)
