"""Fits the weights that select a query's end edges, by maximising the expected F1 of validation trips."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from mobility.kernels.arrays import FloatArray, IntArray, Ragged, compute_offsets
from mobility.network.graph import Network
from mobility.network.legs import interpolate_positions
from mobility.routes.evaluation.metrics import compute_overlap
from mobility.routes.model import RouteModel
from mobility.routes.search.candidates import (
    BEARING_FEATURE,
    FEATURE_NAMES,
    EndpointWeights,
    Points,
    compute_trip_bearings,
)
from mobility.routes.trips import Trips

_PRIOR_PRECISION = 0.5
# For trips without coordinates: a Student's t error along each axis, typical of a phone in a city.
_POSITION_NOISE_M, _NOISE_DEGREES_OF_FREEDOM = 6.0, 3
# Routes carry no bearings, so all are simulated, with the same distribution.
_BEARING_NOISE_DEGREES = 15.0
# Distance, a bearing mismatch and route cost may never make a candidate more attractive.
_NON_NEGATIVE_FEATURES = (
    "distance_short_range",
    "distance_mid_range",
    "distance_linear",
    "lateral_residual",
    "trip_bearing_mismatch",
    "bearing_mismatch",
)
_MIN_ROUTE_WEIGHT = 0.02
_BATCH_SIZE = 250
# A fix further to the side is clipped, and an edge's mean is shrunk toward 0 by this many fixes.
_MAX_LATERAL_OFFSET_M, _PRIOR_FIX_COUNT = 25.0, 0.5


class CandidatePairs(NamedTuple):
    """Every connected pair of an origin and a destination candidate, sorted by example."""

    examples: IntArray
    # The origin's features, the destination's, and the route's.
    features: FloatArray
    f1: FloatArray


def sum_lateral_offsets(network: Network, trips: Trips) -> FloatArray:
    """Two rows, which add up over sets of trips: for each edge, the sum of the displacements to its right
    of the fixes at which trips began or ended on it, in metres, and their count.
    """
    lon, lat = np.vstack([trips.coordinates[:, :2], trips.coordinates[:, 2:]]).T
    rows = np.flatnonzero(np.isfinite(lon))
    edges = network.edge_rows[np.append(trips.edges.first_values, trips.edges.last_values)[rows]]
    snapped = interpolate_positions(network, edges, np.append(trips.start_fractions, trips.end_fractions)[rows])
    to_metres, bearing, row_count = network.projection.to_metres, np.radians(snapped.bearing), network.edges.num_rows
    east_m, north_m = np.subtract(to_metres(lon[rows], lat[rows]), to_metres(snapped.lon, snapped.lat))
    right_m = (east_m * np.cos(bearing) - north_m * np.sin(bearing)).clip(-_MAX_LATERAL_OFFSET_M, _MAX_LATERAL_OFFSET_M)
    return np.stack([np.bincount(edges, right_m, row_count), np.bincount(edges, minlength=row_count)], dtype=float)


def average_lateral_offsets_m(sums: FloatArray) -> FloatArray:
    """Takes the result of `sum_lateral_offsets`."""
    return (sums[0] / (sums[1] + _PRIOR_FIX_COUNT)).astype(np.float32)


def learn_endpoint_weights(model: RouteModel, trips: Trips, seed: int) -> EndpointWeights:
    """`model` must not have been trained on `trips`."""
    rng = np.random.default_rng(seed)
    batches = np.array_split(np.arange(len(trips)), -(-len(trips) // _BATCH_SIZE))
    parts = [build_candidate_pairs(model, trips.take(rows), rng) for rows in batches]
    parts = [part._replace(examples=part.examples + 2 * rows[0]) for part, rows in zip(parts, batches, strict=True)]
    return fit_endpoint_weights(CandidatePairs(*map(np.concatenate, zip(*parts, strict=True))), model.endpoint_weights)


def build_candidate_pairs(model: RouteModel, trips: Trips, rng: np.random.Generator) -> CandidatePairs:
    """Each trip gives two examples: without a bearing, and with a simulated one."""
    network, snapper = model.network, model.snapper
    origin_points, start_fractions, true_bearing = _get_or_simulate_points(model, trips, rng, is_origin=True)
    destination_points, end_fractions, _ = _get_or_simulate_points(model, trips, rng, is_origin=False)
    trip_bearings = compute_trip_bearings(network, *origin_points[:2], *destination_points[:2])
    origins, origin_features = snapper.snap(origin_points, trip_bearings, is_origin=True)
    destinations, destination_features = snapper.snap(destination_points, trip_bearings, is_origin=False)

    origin_counts, destination_counts = np.diff(origins.offsets), np.diff(destinations.offsets)
    pair_offsets = compute_offsets(origin_counts * destination_counts)
    trip = Ragged(pair_offsets, pair_offsets).row_indices
    destination_rank, origin_rank = np.divmod(np.arange(len(trip)) - pair_offsets[trip], origin_counts[trip])
    origin, destination = origins.offsets[trip] + origin_rank, destinations.offsets[trip] + destination_rank
    # Each pair is a query of its own.
    query_offsets = np.arange(len(trip) + 1)
    pairs = origins.regroup(query_offsets, origin), destinations.regroup(query_offsets, destination)
    result, endpoints = model.select_and_search(*pairs, model.get_traffic_vectors(trips.start_s)[trip])
    predicted = result.routes
    driven = trips.routes._replace(start_fractions=start_fractions, end_fractions=end_fractions).take(trip)
    precision, recall = compute_overlap(network, predicted, driven)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-9)

    route_features = [endpoints.route_costs, np.log1p(endpoints.route_costs)]
    features = np.column_stack([origin_features[origin], destination_features[destination], *route_features])
    bearing = true_bearing + _BEARING_NOISE_DEGREES * rng.standard_t(_NOISE_DEGREES_OF_FREEDOM, len(trips))
    with_bearing, candidate_bearing = (
        features.copy(),
        interpolate_positions(network, origins.edges, origins.fractions).bearing,
    )
    with_bearing[:, BEARING_FEATURE] = 1 - np.cos(np.radians(bearing[trip] - candidate_bearing[origin]))
    rows = np.flatnonzero(predicted.edges.sizes)
    examples = np.append(trip[rows], len(trips) + trip[rows])
    return CandidatePairs(examples, np.vstack([features[rows], with_bearing[rows]]), np.tile(f1[rows], 2))


def fit_endpoint_weights(pairs: CandidatePairs, initial: EndpointWeights) -> EndpointWeights:
    """Maximises the expected F1 under a softmax over each example's pairs, with a Gaussian prior at `initial`."""
    if not len(pairs.f1):
        return initial
    prior = np.concatenate([initial.origin, initial.destination, initial.route])
    _, starts, example = np.unique(pairs.examples, return_index=True, return_inverse=True)

    def compute_loss_and_gradient(weights: FloatArray) -> tuple[float, FloatArray]:
        costs = pairs.features @ weights
        odds = np.exp(np.minimum.reduceat(costs, starts)[example] - costs)
        probabilities = odds / np.add.reduceat(odds, starts)[example]
        expected_f1 = np.add.reduceat(probabilities * pairs.f1, starts)
        gradient = (probabilities * (pairs.f1 - expected_f1[example])) @ pairs.features
        penalty = _PRIOR_PRECISION / 2 * np.square(weights - prior).sum()
        return penalty - expected_f1.sum(), gradient + _PRIOR_PRECISION * (weights - prior)

    lower_bounds = [0 if name in _NON_NEGATIVE_FEATURES else -np.inf for name in FEATURE_NAMES]
    bounds = optimize.Bounds([*lower_bounds, *lower_bounds, _MIN_ROUTE_WEIGHT, 0])
    weights = optimize.minimize(compute_loss_and_gradient, prior, jac=True, bounds=bounds, method="L-BFGS-B").x
    origin, destination, route = np.split(weights, [len(FEATURE_NAMES), 2 * len(FEATURE_NAMES)])
    return initial._replace(origin=origin, destination=destination, route=route)


def _get_or_simulate_points(
    model: RouteModel, trips: Trips, rng: np.random.Generator, *, is_origin: bool
) -> tuple[Points, FloatArray, FloatArray]:
    """One end of each trip: its point, its fraction along the end edge, and that edge's bearing there."""
    edges = trips.edges.first_values if is_origin else trips.edges.last_values
    fractions = trips.start_fractions if is_origin else trips.end_fractions
    given = trips.coordinates.T[:2] if is_origin else trips.coordinates.T[2:]
    # Offsets of whole edges would put every simulated point on a node, where distance tells no candidates apart.
    is_unknown = np.isnan(fractions) | (np.isnan(given[0]) & np.isclose(fractions, float(not is_origin), atol=1e-3))
    fractions = np.where(is_unknown, rng.random(len(trips)), fractions)
    lon, lat, bearing = interpolate_positions(model.network, edges, fractions)
    noise_m = _POSITION_NOISE_M * rng.standard_t(_NOISE_DEGREES_OF_FREEDOM, (2, len(trips)))
    simulated = model.network.projection.to_degrees(*(model.network.projection.to_metres(lon, lat) + noise_m))
    return Points.from_coordinates(*np.where(np.isnan(given), simulated, given)), fractions, bearing
