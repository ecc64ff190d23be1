"""The costs of edges and turns, from the network alone or from a route model's priors."""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray
from mobility.matching.graph.links import Links
from mobility.matching.graph.priors import RoutePriors
from mobility.network.graph import Network

# Tuned together with `DecoderWeights`.
_RIGHT_ANGLE_COST_M, _JUNCTION_COST_M, _PACE_EXPONENT = 40.0, 10.0, 0.05
_LEARNED_EDGE_WEIGHT, _LEARNED_TURN_WEIGHT = 0.4, 0.2
_TURN_FREQUENCY_M_PER_NAT, _PRIOR_TURN_COUNT = 80.0, 8.0
_OCCUPANCY_WEIGHT, _ENDPOINT_WEIGHT = 0.5, 0.45
_ENDPOINT_LENGTH_PRIOR, _ENDPOINT_VOLUME_PRIOR, _ENDPOINT_SPREAD_M = 0.6, 0.3, 50.0
# Twice this is less than the cost of a U-turn, so no route reverses only to start or end on a popular edge.
_MAX_ENDPOINT_COST = 1.5


class MatchingCosts(NamedTuple):
    # For each edge and for each turn, in equivalent metres of typical road.
    edge_m: FloatArray
    turn_m: FloatArray
    # For each edge: its typical time, and the cost in nats of any observation on it, a trip's first, and its last.
    time_s: FloatArray
    occupancy: FloatArray
    origin: FloatArray
    destination: FloatArray


def compute_network_costs(network: Network, links: Links) -> MatchingCosts:
    """Prefers short paths with few turns and junctions, on faster roads."""
    pace = _compute_pace(network.free_flow_time_s, network)
    edge_m = links.edge_lengths_m * (pace / np.quantile(pace, 0.1)) ** _PACE_EXPONENT
    zeros = np.zeros(network.edge_count)
    return MatchingCosts(edge_m, _compute_turn_costs_m(network, links), network.free_flow_time_s, zeros, zeros, zeros)


def compute_learned_costs(priors: RoutePriors, links: Links) -> MatchingCosts:
    """Adds the model's costs and counts to length and turn costs, which still decide where there were few trips."""
    network, turns, length_m = priors.network, priors.network.turns, links.edge_lengths_m
    turn_costs = np.maximum(priors.turn_costs - priors.edge_costs[turns.target], 0).astype(np.float64)
    # At this scale, the total cost of the training trips equals their total length.
    counts = priors.turn_counts + 1e-9
    m_per_nat = (counts @ length_m[turns.target]) / (counts @ priors.turn_costs)

    prior_probs = np.exp(-np.minimum(turn_costs, 50))
    prior_probs /= np.bincount(turns.source, prior_probs)[turns.source]
    exit_counts = np.bincount(turns.source, priors.turn_counts)[turns.source]
    turn_probs = (priors.turn_counts + _PRIOR_TURN_COUNT * prior_probs) / (exit_counts + _PRIOR_TURN_COUNT)
    turn_m = _compute_turn_costs_m(network, links) + _LEARNED_TURN_WEIGHT * m_per_nat * turn_costs

    volumes = np.bincount(turns.target, counts, network.edge_count) + 1e-9
    # A vehicle is observed more often where it moves slowly.
    log_speeds = -np.log(_compute_pace(priors.edge_time_s, network))
    return MatchingCosts(
        length_m + _LEARNED_EDGE_WEIGHT * (m_per_nat * priors.edge_costs - length_m),
        turn_m - _TURN_FREQUENCY_M_PER_NAT * np.log(turn_probs),
        priors.edge_time_s,
        _OCCUPANCY_WEIGHT * (log_speeds - np.average(log_speeds, weights=volumes)),
        _compute_endpoint_costs(priors.origin_counts, volumes, length_m),
        _compute_endpoint_costs(priors.destination_counts, volumes, length_m),
    )


def _compute_pace(time_s: FloatArray, network: Network) -> FloatArray:
    """In seconds per metre. An edge of zero length gets the pace of an urban street."""
    return (time_s + 1e-4) / (network.length_m + 1e-3)


def _compute_turn_costs_m(network: Network, links: Links) -> FloatArray:
    is_junction = network.outgoing_edges.sizes[network.target[network.turns.source]] > 2
    costs_m = _RIGHT_ANGLE_COST_M * np.abs(network.turn_angle) / (np.pi / 2) + _JUNCTION_COST_M * is_junction
    return np.where(links.is_internal, 0, costs_m)


def _compute_endpoint_costs(counts: FloatArray, volumes: FloatArray, length_m: FloatArray) -> FloatArray:
    """The negative log density of trip endpoints on each edge, with pseudo-counts for length and for volume."""
    extent_m = length_m + _ENDPOINT_SPREAD_M
    pseudo_counts = _ENDPOINT_LENGTH_PRIOR * extent_m / extent_m.mean()
    pseudo_counts += _ENDPOINT_VOLUME_PRIOR * volumes * counts.sum() / volumes.sum()
    costs = -np.log((counts + pseudo_counts) / extent_m)
    costs = _ENDPOINT_WEIGHT * (costs - np.average(costs, weights=counts + 1e-9))
    return np.clip(costs, -_MAX_ENDPOINT_COST, _MAX_ENDPOINT_COST)
