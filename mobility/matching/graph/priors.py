"""Converts from a network with turn restrictions to `Network.unrestricted`, on which the matcher runs.

Drivers do make forbidden turns, and maps age. So a forbidden turn is penalised and not removed: it is matched if the
fixes show it, and a legal path is preferred otherwise. The unrestricted network has no edge copies, so all edge indices
in `mobility.matching` are rows of the edges table.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray
from mobility.network.graph import Network

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel

# About one short block. This value was not tuned.
_FORBIDDEN_TURN_PENALTY_M = 150.0


class RoutePriors(NamedTuple):
    """A route model's costs and usage counts, for the edges and turns of its unrestricted network."""

    network: Network
    turn_costs: FloatArray
    edge_costs: FloatArray
    edge_time_s: FloatArray
    # How many training trips made each turn, and started and ended on each edge.
    turn_counts: FloatArray
    origin_counts: FloatArray
    destination_counts: FloatArray

    @classmethod
    def from_model(cls, model: RouteModel) -> RoutePriors:
        restricted, usage = model.network, model.usage
        network, turns, original = restricted.unrestricted, restricted.turns, restricted.edge_rows
        turn_indices = network.find_turns(original[turns.source], original[turns.target])
        edge_costs = model.costs.edges[: network.edge_count]
        turn_costs, leaves_original = edge_costs[network.turns.target], turns.source < network.edge_count
        turn_costs[turn_indices[leaves_original]] = model.turn_costs[leaves_original]
        return cls(
            network,
            turn_costs,
            edge_costs,
            model.edge_time_s[: network.edge_count],
            np.bincount(turn_indices, usage.turns, len(turn_costs)),
            np.bincount(original, usage.origins),
            np.bincount(original, usage.destinations),
        )


def compute_turn_penalties_m(network: Network) -> FloatArray:
    """The penalty of each turn of `network.unrestricted`, for being forbidden or entering a private road."""
    turns, is_private = network.unrestricted.turns, network.is_destination_only
    is_forbidden = network.find_turns(turns.source, turns.target) < 0
    return _FORBIDDEN_TURN_PENALTY_M * (is_forbidden | (is_private[turns.target] & ~is_private[turns.source]))
