"""The costs of edges and turns, in nats."""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray
from mobility.network.graph import Network

# The hierarchy sums costs in float32, which must distinguish a route from the same route less one turn.
MIN_TURN_COST = 0.01


class Costs(NamedTuple):
    edges: FloatArray
    # The cost of making the turn plus that of driving the edge that it leads to.
    turns: FloatArray


def compute_length_costs(network: Network) -> Costs:
    """Costs for a model that learns none."""
    edges = (network.length_m / 100).astype(np.float32)
    return Costs(edges, edges[network.turns.target] + np.float32(MIN_TURN_COST))


def mask_mid_road_u_turns(network: Network, turn_costs: FloatArray) -> FloatArray:
    """`turn_costs` as every search uses them: infinite for a U-turn where two ways merely meet."""
    return np.where(network.is_mid_road_u_turn, turn_costs.dtype.type(np.inf), turn_costs)
