"""Measures the road that recovery invents when streets that vehicles used are missing from the map.

python -m benchmarks.recovery_missing_roads MODEL [--split test] [--seed 100] [--seed-count 10]
"""

from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import typer
from scipy.spatial import KDTree

import mobility
from benchmarks.measuring import DATA
from mobility.cli.display import print_table
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged
from mobility.matching.matcher import Matcher
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.model import RouteModel

STREET_COUNT, MIN_STREET_LENGTH_M, MAX_STREET_LENGTH_M = 25, 150.0, 400.0
# Road further than INVENTED_DISTANCE_M from the reference route is invented. A trip fails above MAX_INVENTED_M of it.
INVENTED_DISTANCE_M, MAX_INVENTED_M = 75.0, 200.0
_SAMPLE_SPACING_M = 15.0


class RouteSamples(NamedTuple):
    """Evenly spaced points on routes. The third coordinate separates the trips in a spatial index."""

    points: FloatArray
    length_m: FloatArray
    row_indices: IntArray


class Experiment(NamedTuple):
    """The trips that used a removed street, and their routes on the complete map. Trip ids are integers."""

    matcher: Matcher
    gps: pa.Table
    reference: pa.Table
    is_removed: BoolArray


def read_chengdu_split(split: str) -> tuple[pa.Table, pa.Table]:
    """Returns the split's fixes and routes."""
    routes = mobility.read_table(DATA / "chengdu" / "routes" / f"{split}.parquet", "routes")
    gps = mobility.read_table(DATA / "chengdu" / "gps.parquet", "gps")
    return gps.filter(pc.is_in(gps["trip_id"], routes["trip_id"].combine_chunks())), routes


def sample_routes(network: Network, table: pa.Table, whole_edges: bool = False) -> RouteSamples:
    routes = PartialRoutes.from_table(network, table)
    routes = PartialRoutes.from_whole_edges(routes.edges) if whole_edges else routes
    edges, (starts, ends) = routes.edges.values, routes.compute_intervals()
    driven_m = network.length_m[edges] * (ends - starts)
    counts = np.ceil(driven_m / _SAMPLE_SPACING_M).astype(int).clip(1)
    items = np.arange(len(edges)).repeat(counts)
    ranks = np.arange(len(items)) - (counts.cumsum() - counts)[items]
    fractions = starts[items] + (ends - starts)[items] * (ranks + 0.5) / counts[items]
    shapes = network.shapes
    point_edges = Ragged(shapes.offsets, shapes.x_m).row_indices
    positions = 2.0 * point_edges + network.segment_index.point_fractions
    x_m, y_m = (np.interp(2.0 * edges[items] + fractions, positions, axis) for axis in (shapes.x_m, shapes.y_m))
    row_indices = routes.edges.row_indices[items]
    points = np.column_stack([x_m, y_m, 1e6 * table["trip_id"].to_numpy()[row_indices]])
    return RouteSamples(points, (driven_m / counts)[items], row_indices)


def measure_invented_m(network: Network, routes: pa.Table, reference: pa.Table, whole_edges: bool) -> FloatArray:
    """For each row of `routes`, the length that lies far from its trip's rows in `reference`."""
    samples, index = sample_routes(network, routes, whole_edges), KDTree(sample_routes(network, reference, True).points)
    is_far = np.isinf(index.query(samples.points, distance_upper_bound=INVENTED_DISTANCE_M)[0])
    return np.bincount(samples.row_indices, samples.length_m * is_far, len(routes))


def choose_streets(network: Network, reference: pa.Table, seed: int) -> BoolArray:
    """Draws driven streets uniformly, and marks their edges in both directions."""
    low, high = np.sort([network.source, network.target], axis=0).astype(np.int64)
    streets = low * network.node_count + high
    driven = PartialRoutes.from_table(network, reference).edges.values
    length_m = network.length_m[driven]
    eligible = np.unique(streets[driven[(length_m >= MIN_STREET_LENGTH_M) & (length_m <= MAX_STREET_LENGTH_M)]])
    return np.isin(streets, np.random.default_rng(seed).choice(eligible, STREET_COUNT, replace=False))


def restrict_model(model: RouteModel, network: Network, kept_edges: IntArray) -> RouteModel:
    """The fields that the matcher reads, for a network of `kept_edges`. The model is not trained again."""
    turns = model.network.find_turns(kept_edges[network.turns.source], kept_edges[network.turns.target])
    usage = SimpleNamespace(
        turns=model.usage.turns[turns],
        origins=model.usage.origins[kept_edges],
        destinations=model.usage.destinations[kept_edges],
    )
    restricted = SimpleNamespace(
        network=network,
        turn_costs=model.turn_costs[turns],
        costs=SimpleNamespace(edges=model.costs.edges[kept_edges]),
        edge_time_s=model.edge_time_s[kept_edges],
        usage=usage,
    )
    return cast(RouteModel, restricted)


def prepare_experiment(
    network: Network, model: RouteModel | None, gps: pa.Table, reference: pa.Table, seed: int
) -> Experiment:
    is_removed = choose_streets(network, reference, seed)
    edges, kept_edges = PartialRoutes.from_table(network, reference).edges, np.flatnonzero(~is_removed)
    trip_ids = pc.unique(reference["trip_id"].filter(edges.sum_rows(is_removed[edges.values]) > 0))
    damaged = Network(network.nodes, network.edges.take(kept_edges))
    matcher = Matcher(damaged if model is None else restrict_model(model, damaged, kept_edges))
    gps, reference = (table.filter(pc.is_in(table["trip_id"], trip_ids)) for table in (gps, reference))
    return Experiment(matcher, gps, reference, is_removed)


def score_experiment(network: Network, experiment: Experiment) -> FloatArray:
    """A row for each trip: whether it invented road, the same by whole edges, and the share of the rest it found."""
    routes, reference = experiment.matcher.match(experiment.gps), experiment.reference
    trip_ids = np.unique(reference["trip_id"].to_numpy())
    trips, reference_trips = (np.searchsorted(trip_ids, table["trip_id"].to_numpy()) for table in (routes, reference))
    has_invented = [
        np.bincount(trips, measure_invented_m(network, routes, reference, whole_edges), len(trip_ids)) > MAX_INVENTED_M
        for whole_edges in (False, True)
    ]

    def sum_driven_m(table: pa.Table, table_trips: IntArray) -> tuple[IntArray, FloatArray]:
        """The distinct pairs of a trip and a remaining edge, and the length driven on each."""
        parts = PartialRoutes.from_table(network, table)
        edges = parts.edges.values
        keys, inverse = np.unique(
            table_trips[parts.edges.row_indices] * network.edge_count + edges, return_inverse=True
        )
        length_m = (network.length_m * ~experiment.is_removed)[keys % network.edge_count]
        return keys, np.minimum(np.bincount(inverse, parts.compute_driven_fractions()), 1) * length_m

    (keys, found_m), (expected_keys, expected_m) = sum_driven_m(routes, trips), sum_driven_m(reference, reference_trips)
    _, indices, expected_indices = np.intersect1d(keys, expected_keys, return_indices=True)
    shared_m = np.minimum(found_m[indices], expected_m[expected_indices])
    shared_m = np.bincount(keys[indices] // network.edge_count, shared_m, len(trip_ids))
    total_m = np.bincount(expected_keys // network.edge_count, expected_m, len(trip_ids))
    return np.column_stack([*has_invented, shared_m / np.maximum(total_m, 1e-9)])


def main(model: Path, split: str = "test", seed: int = 100, seed_count: int = 10) -> None:
    """MODEL is a Chengdu model that has not seen `split`. The weights were tuned on `valid` with seeds below 100."""
    route_model, (gps, _) = RouteModel.load(model), read_chengdu_split(split)
    network = route_model.network
    rows = [["Method", "Trips", "Invented %", "By whole edges %", "Rest found %", "Worst seed, invented %"]]
    for method, method_model in (("network", None), ("model", route_model)):
        reference = Matcher(method_model or network).match(gps)
        scores = [
            score_experiment(network, prepare_experiment(network, method_model, gps, reference, street_seed))
            for street_seed in range(seed, seed + seed_count)
        ]
        pooled, worst = np.vstack(scores), max(float(seed_scores[:, 0].mean()) for seed_scores in scores)
        rows.append([method, len(pooled), *(100 * pooled.mean(axis=0)).tolist(), 100 * worst])
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
