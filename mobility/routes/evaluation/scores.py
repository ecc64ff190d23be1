"""Scores a model and the baselines trip by trip, and aggregates the scores."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from typing import Any

import numpy as np
import pyarrow as pa

from mobility.geo.geodesy import compute_haversine_m
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes, get_end_edges
from mobility.network.shortest_paths.dijkstra import find_shortest_paths
from mobility.routes.evaluation.baselines import compute_baseline_costs
from mobility.routes.evaluation.metrics import Overlap, compute_overlap
from mobility.routes.model import RouteModel
from mobility.routes.queries import get_edge_candidates, get_node_candidates
from mobility.routes.search.candidates import Candidates
from mobility.routes.search.scoring import NETWORK_ALONE
from mobility.routes.trips import COORDINATE_COLUMNS, Trips, find_route_turns

# An edge is popular if at least this many training trips drove it, and unseen if none did.
POPULAR_TRIP_COUNT = 10
COORDINATE_METHOD = "model_coordinates"
_LENGTH_GROUP_COUNT = 5
_MEASURES = ("precision", "recall", "arrived", "gap_m")


def get_edge_queries(network: Network, trips: Trips) -> tuple[Candidates, Candidates]:
    """The queries from each trip's first edge to its last."""
    return (
        get_edge_candidates(network, trips.edges.first_values, is_origin=True),
        get_edge_candidates(network, trips.edges.last_values, is_origin=False),
    )


def score_trips(model: RouteModel, trips: Trips) -> pa.Table:
    """A row for each trip: its attributes, and a column `method.measure` for each method and measure.

    The measures of `COORDINATE_METHOD` are NaN for a trip without coordinates.
    """
    network, driven = model.network, trips.routes
    predictions = _predict_edge_queries(model, trips)
    trip_counts = np.bincount(network.edge_rows, model.usage.edges)[network.edge_rows]
    columns = {
        "length_m": driven.sum_driven(network.length_m),
        "origin_trip_count": trip_counts[trips.edges.first_values],
        "destination_trip_count": trip_counts[trips.edges.last_values],
        "in_training": np.isin(trips.keys, model.usage.trip_keys),
    }
    measures = {COORDINATE_METHOD: _measure_coordinate_queries(model, trips)} | {
        method: _measure_routes(network, routes, PartialRoutes.from_whole_edges(trips.edges))
        for method, routes in predictions.items()
    }
    for method, values in measures.items():
        columns |= {f"{method}.{name}": column for name, column in zip(_MEASURES, values, strict=True)}
    return pa.table(columns)


def predict_coordinate_queries(model: RouteModel, trips: Trips) -> PartialRoutes:
    """The routes from each trip's first GPS fix to its last. The trips' times are on the model's clock."""
    coordinates = dict(zip(COORDINATE_COLUMNS, trips.coordinates.T, strict=True))
    queries = pa.table({"query_id": np.arange(len(trips)), **coordinates, "time": trips.start_s})
    return PartialRoutes.from_table(model.network, model.predict_unchecked(queries))


def _measure_routes(network: Network, predicted: PartialRoutes, driven: PartialRoutes) -> FloatArray:
    """`_MEASURES` by trips."""
    destination, last_nodes = (
        network.target[driven.edges.last_values],
        network.target[get_end_edges(predicted.edges)[1]],
    )
    reached = np.where(predicted.edges.sizes, last_nodes, network.source[driven.edges.first_values])
    gap_m = compute_haversine_m(
        network.lon[reached], network.lat[reached], network.lon[destination], network.lat[destination]
    )
    return np.array([*compute_overlap(network, predicted, driven), reached == destination, gap_m])


def _measure_coordinate_queries(model: RouteModel, trips: Trips) -> FloatArray:
    """`_MEASURES` by trips. A route arrives if its status is `ok`; otherwise it misses by the direct distance."""
    measures, rows = np.full((len(_MEASURES), len(trips)), np.nan), np.flatnonzero(trips.has_coordinates)
    if len(rows):
        trips = trips.take(rows)
        predicted = predict_coordinate_queries(model, trips)
        arrived = predicted.edges.sizes > 0
        gap_m = np.where(arrived, 0, compute_haversine_m(*trips.coordinates.T))
        measures[:, rows] = *compute_overlap(model.network, predicted, trips.routes), arrived, gap_m
    return measures


def _predict_edge_queries(model: RouteModel, trips: Trips) -> dict[str, PartialRoutes]:
    network, time_s = model.network, trips.start_s
    queries = get_edge_queries(network, trips)
    node_queries = (
        get_node_candidates(model.snapper, network.source[trips.edges.first_values], is_origin=True),
        get_node_candidates(model.snapper, network.target[trips.edges.last_values], is_origin=False),
    )
    with ThreadPoolExecutor() as threads:
        baselines = {
            name: threads.submit(_find_cheapest_routes, network, costs, queries[0].edges, queries[1].edges)
            for name, costs in compute_baseline_costs(model).items()
        }
        results = {
            "model": model.search(*queries, time_s),
            "model_greedy": model.search(*queries, time_s, search="greedy"),
        }
        if model.blend != NETWORK_ALONE:
            results["network_alone"] = model.search(*queries, time_s, blend=NETWORK_ALONE)
            results["costs_alone"] = model.search(*queries, time_s, max_states=0)
        node_result = model.search(*node_queries, time_s)
    return {
        **{name: result.routes for name, result in results.items()},
        **{name: future.result() for name, future in baselines.items()},
        "model_node_to_node": node_result.routes,
    }


def _find_cheapest_routes(
    network: Network, turn_costs: FloatArray, origins: IntArray, destinations: IntArray
) -> PartialRoutes:
    """To whichever of each destination and its restriction copies is the cheapest to reach."""
    variants = network.variants.take(destinations)
    routes = find_shortest_paths(network.turns, turn_costs, origins[variants.row_indices], variants.values)
    turns = find_route_turns(network, routes)
    costs = np.where(routes.sizes, turns.sum_rows(turn_costs[turns.values]), np.inf)
    return PartialRoutes.from_whole_edges(routes.take(np.lexsort((costs, variants.row_indices))[variants.offsets[:-1]]))


def average_scores(scores: pa.Table) -> dict[str, dict[str, float]]:
    """Each method's averages over the trips that it scored. All but the distance are percentages."""
    averages = {}
    for method in (name.removesuffix(".recall") for name in scores.column_names if name.endswith(".recall")):
        measures = np.array([scores[f"{method}.{name}"].to_numpy() for name in _MEASURES])
        precision, recall, arrived, gap_m = measures[:, ~np.isnan(measures[0])]
        if len(precision):
            averages[method] = {
                "precision": 100 * float(precision.mean()),
                "recall": 100 * float(recall.mean()),
                "f1": Overlap(precision, recall).f1,
                "reachability": 100 * float(arrived.mean()),
                "reachability_distance_m": float(gap_m.mean()),
            }
    return averages


def summarize_scores(scores: pa.Table) -> dict[str, Any]:
    """The entries of metrics.json about route choice, from the rows of `score_trips`."""
    return {
        "trips": scores.num_rows,
        "trips_with_coordinates": int(np.isfinite(scores[f"{COORDINATE_METHOD}.recall"].to_numpy()).sum()),
        "trips_seen_in_training": int(scores["in_training"].to_numpy().sum()),
        "methods": average_scores(scores),
        "by_length": _summarize_groups(scores, _group_by_length(scores["length_m"].to_numpy() / 1000)),
        "by_popularity": _summarize_groups(scores, _group_by_popularity(scores)),
    }


def _summarize_groups(scores: pa.Table, masks: dict[str, BoolArray]) -> list[dict[str, Any]]:
    return [
        {"group": name, "trips": int(mask.sum()), "methods": average_scores(scores.filter(mask))}
        for name, mask in masks.items()
        if mask.any()
    ]


def _group_by_length(length_km: FloatArray) -> dict[str, BoolArray]:
    quantiles = np.quantile(length_km, np.linspace(0, 1, _LENGTH_GROUP_COUNT + 1)[1:-1]).round(1)
    return {
        f"{low:g} to {high:g} km" if high < np.inf else f"over {low:g} km": (length_km >= low) & (length_km < high)
        for low, high in pairwise(np.unique([0, *quantiles, np.inf]))
    }


def _group_by_popularity(scores: pa.Table) -> dict[str, BoolArray]:
    names = ("unseen", "rare", "popular")
    origin, destination = (
        np.digitize(scores[f"{end}_trip_count"].to_numpy(), [1, POPULAR_TRIP_COUNT])
        for end in ("origin", "destination")
    )
    return {
        f"{names[first]} to {names[last]}": (origin == first) & (destination == last)
        for first, last in product((2, 1, 0), repeat=2)
    }
