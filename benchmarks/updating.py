"""Accuracy and cost of `routes update` and `routes migrate`, and accuracy on roads withheld from training.

python -m benchmarks.updating new-map [--split valid|test]
python -m benchmarks.updating andorra [--no-same-drivers]
python -m benchmarks.updating new-trips CITY [--updates N] [--initial 0.8] [--split valid|test]
python -m benchmarks.updating inductive [--preset paper] [--split valid|test]

Training runs in this process, and is timed in CPU-seconds. With `--models DIRECTORY`, trained models are reused.
"""

import time
from collections.abc import Callable
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import igraph
import numpy as np
import pandas as pd
import typer
from scipy import sparse

from benchmarks.measuring import DATA, run_mobility
from mobility import (
    Network,
    RouteModel,
    evaluate_route_model,
    migrate_routes,
    read_network,
    read_table,
    update_route_model,
)
from mobility.execution.local import LocalExecutor
from mobility.geo.geodesy import compute_haversine_m
from mobility.network.io import write_network
from mobility.network.migration.edge_matching import NetworkChange
from mobility.network.migration.sources import find_main_matches
from mobility.network.partial_routes import PartialRoutes
from mobility.network.subnetworks import select_edges
from mobility.pipelines.train_routes import fit_route_model
from mobility.routes.evaluation.comparison import compare_overlaps
from mobility.routes.evaluation.metrics import Overlap, compute_overlap
from mobility.routes.evaluation.scores import get_edge_queries
from mobility.routes.settings import PRESETS
from mobility.routes.trips import Trips, get_routes_schema, validate_routes
from mobility.runtime.inputs import open_source
from mobility.simulation.trips import SimulationSettings, _TripSimulator
from tests.map_edits import edit_network

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_COMPARED_METHODS = ("model", "network_alone", "shortest_path", "quickest_path")
_MIN_NEW_ROAD_M = 100
_MAX_SCORED_TRIPS = 20_000
_WITHHELD_CELL_M, _WITHHELD_CELL_FRACTION = 500, 0.04


def _read_routes(city: str, split: str) -> pd.DataFrame:
    routes = pd.read_parquet(DATA / city / "routes" / f"{split}.parquet")
    if (endpoints := DATA / city / "endpoints.parquet").exists():
        routes = routes.merge(pd.read_parquet(endpoints), "left", "trip_id")
    return routes


def _time_call[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    start_s = time.process_time()
    return function(), time.process_time() - start_s


def _train_model(
    network: Network,
    routes: pd.DataFrame,
    valid: pd.DataFrame,
    path: Path | None,
    preset: str = "default",
    **changes: Any,
) -> RouteModel:
    if path is None or not path.exists():
        source, valid_source = (open_source(table, get_routes_schema(network)) for table in (routes, valid))
        settings = PRESETS[preset].replace_values(changes)
        model, cpu_s = _time_call(lambda: fit_route_model(network, source, valid_source, settings, LocalExecutor()))
        model.manifest["cpu_s"] = cpu_s
        if path is None:
            return model
        model.save(path)
    return RouteModel.load(path)


def _evaluate_model(model: RouteModel, routes: pd.DataFrame, baseline: RouteModel | None = None) -> dict[str, Any]:
    sample = routes.sample(min(len(routes), _MAX_SCORED_TRIPS), random_state=0)
    return evaluate_route_model(model, sample, baseline=baseline, address="local")


def _print_scores(name: str, metrics: dict[str, Any]) -> None:
    scores = {
        method: round(each["f1"], 2) for method, each in metrics["methods"].items() if method in _COMPARED_METHODS
    }
    print(
        f"{name}: {metrics['trips']:,} trips, F1 {scores}, time error {metrics['duration_mean_absolute_error_s']:.1f} s"
    )
    for kind, result in metrics.get("baseline", {}).get("comparisons", {}).items():
        print(f"  {kind}:", {key: round(value, 2) for key, value in result.items()}, flush=True)


@app.command(name="new-map")
def measure_new_map(split: str = "test", models: Path | None = None) -> None:
    """Chengdu with every id changed and 2% of its edges split."""
    network, routes = read_network(DATA / "chengdu/network"), _read_routes("chengdu", split)
    train, valid = (_read_routes("chengdu", name) for name in ("train", "valid"))
    model = _train_model(network, train, valid, models and models / "chengdu")
    edited = edit_network(network, split_fraction=0.02)
    with TemporaryDirectory() as directory:
        model.save(f"{directory}/old")
        write_network(edited.network, Path(directory, "map"))
        options = "--network", f"{directory}/map", "--out", f"{directory}/new"
        print("update:", run_mobility("routes", "update", f"{directory}/old", *options))
        updated = RouteModel.load(f"{directory}/new")
    stored = pd.concat(pd.read_parquet(path) for path in (DATA / "chengdu/routes").iterdir())
    migrated = migrate_routes(stored, network, edited.network)["edges"].to_pylist()
    exact_count = sum(
        actual == edited.convert_route(old) for actual, old in zip(migrated, stored["edges"], strict=True)
    )
    print(updated.manifest["updates"][-1]["network"]["edges"], f"{exact_count:,} of {len(stored):,} migrate exactly")
    _print_scores("Old model, old map", _evaluate_model(model, routes))
    new_routes = routes.assign(edges=routes["edges"].map(edited.convert_route))
    _print_scores("Updated model, new map", _evaluate_model(updated, new_routes, model))


@app.command(name="andorra")
def measure_andorra(trips: int = 4000, seed: int = 0, same_drivers: bool = True, models: Path | None = None) -> None:
    """Simulated trips on the maps of 2013 and 2021.

    With `same_drivers`, a road that is on both maps is equally liked on both. Otherwise the preferences of 2013 are
    unrelated to those of 2021, so all that the model learns about a particular road is wrong.
    """
    old, new = (read_network(DATA / f"formats/osm/andorra-{year}.osm.pbf") for year in (2013, 2021))
    settings = SimulationSettings(trip_km=3, gps_interval_s=3600, seed=seed)
    old_simulator, new_simulator = (_TripSimulator(network, settings) for network in (old, new))
    if same_drivers:
        _copy_preferences(new_simulator, old_simulator)
    old_routes = old_simulator.simulate_batch(np.arange(trips))[0].to_pandas()
    scored = new_simulator.simulate_batch(np.arange(trips // 2))[0].to_pandas()
    migrate_routes(old_routes[:1], old, new)
    migrated, cpu_s = _time_call(lambda: migrate_routes(old_routes, old, new).to_pandas())
    print(f"Matching and migration: {cpu_s:.1f} CPU-s")
    print(pd.crosstab(_find_surviving_routes(old, new, old_routes), migrated["status"], rownames=["survives"]))

    path, valid_count = models and models / f"andorra-{seed}-{same_drivers}", len(old_routes) // 5
    model = _train_model(old, old_routes[valid_count:], old_routes[:valid_count], path)
    updated = update_route_model(model, network=new)
    print(f"Trained on {len(old_routes) - valid_count:,} trips.", updated.manifest["updates"][-1]["network"]["edges"])
    is_new = find_main_matches(NetworkChange.from_networks(old, new)) < 0
    is_on_new_roads = _measure_driven_m(new, scored, is_new) >= _MIN_NEW_ROAD_M
    _print_scores("Trips over new roads", _evaluate_model(updated, scored[is_on_new_roads], model))


def _copy_preferences(source: _TripSimulator, target: _TripSimulator) -> None:
    """Each class of driver keeps its turn costs, and its factor on the free-flow time of each road of both maps."""
    change = NetworkChange.from_networks(source.network, target.network)
    matches = change.mapping.matches
    overlaps = sparse.csr_array(
        (matches.new_ends - matches.new_starts, (matches.new_rows, matches.old_rows)),
        (target.network.edges.num_rows, source.network.edge_count),
    )[target.network.edge_rows]
    coverage = overlaps.sum(axis=1)

    def copy_values(source_values: np.ndarray, own_values: np.ndarray) -> np.ndarray:
        return np.where(coverage > 0.5, (overlaps @ source_values.T).T / np.maximum(coverage, 0.5), own_values)

    source_s, target_s = (each.network.free_flow_time_s + 0.1 for each in (source, target))
    factors = copy_values(source.costs.edge_costs_s / source_s, target.costs.edge_costs_s / target_s)
    # Each class's cost for a radian, read off the sharpest right turn.
    source_scales, target_scales = (
        each.costs.turn_costs_s[:, turn] / (-each.network.turn_angle[turn])
        for each in (source, target)
        for turn in [np.where(each.network.is_u_turn, 0, each.network.turn_angle).argmin()]
    )
    target.costs = target.costs._replace(
        edge_costs_s=np.ascontiguousarray(factors * target_s),
        turn_costs_s=target.costs.turn_costs_s * (source_scales / target_scales)[:, None],
        peak_delay_ratios=copy_values(source.costs.peak_delay_ratios, target.costs.peak_delay_ratios),
    )


def _measure_driven_m(network: Network, routes: pd.DataFrame, is_counted: np.ndarray) -> np.ndarray:
    length_m = pd.Series(network.length_m[: len(is_counted)] * is_counted, network.edges["edge_id"].to_numpy())
    return routes["edges"].explode().map(length_m).groupby(level=0, sort=False).sum().to_numpy()


def _find_surviving_routes(old: Network, new: Network, routes: pd.DataFrame) -> np.ndarray:
    """Judged by OpenStreetMap's node ids alone, shape points included, which edge matching does not read.

    A route survives if its nodes that are still on roads lead from its first to its last, by paths whose lengths are
    within 10% plus 20 m of the old ones. A path may skip the nodes of 100 m, as at a rebuilt junction.
    """

    def list_points(network: Network) -> dict[int, tuple[list[int], np.ndarray]]:
        offsets, lon, lat, _, _ = network.shapes
        steps_m = compute_haversine_m(lon[:-1], lat[:-1], lon[1:], lat[1:])
        columns = (network.edges[name].to_pylist() for name in ("edge_id", "osm_node_ids"))
        return {
            edge: (nodes, steps_m[offsets[row] : offsets[row + 1] - 1])
            for row, (edge, nodes) in enumerate(zip(*columns, strict=True))
        }

    old_points = list_points(old)
    graph = igraph.Graph.TupleList(
        (
            (str(first), str(second), step_m)
            for nodes, steps_m in list_points(new).values()
            for (first, second), step_m in zip(pairwise(nodes), steps_m.tolist(), strict=True)
        ),
        directed=True,
        weights=True,
    )
    vertices = {int(name): index for index, name in enumerate(graph.vs["name"])}
    weights = graph.es["weight"]

    @cache
    def measure_path_m(first: int, second: int) -> float:
        if (edge := graph.get_eid(vertices[first], vertices[second], error=False)) >= 0:
            return weights[edge]
        return graph.distances(vertices[first], vertices[second], weights)[0][0]

    def survives(edges: np.ndarray) -> bool:
        nodes = [old_points[edges[0]][0][0], *(node for edge in edges for node in old_points[edge][0][1:])]
        along_m = np.cumsum(np.concatenate([[0], *(old_points[edge][1] for edge in edges)])).tolist()
        kept = [(node, distance_m) for node, distance_m in zip(nodes, along_m, strict=True) if node in vertices]
        if not {nodes[0], nodes[-1]} <= vertices.keys():
            return False
        reached = [kept[0]]
        for node, end_m in kept[1:]:
            recent = takewhile(lambda point: point is reached[-1] or end_m - point[1] <= 100, reversed(reached))  # noqa: B023
            if any(
                abs(measure_path_m(last, node) - (end_m - last_m)) <= 0.1 * (end_m - last_m) + 20
                for last, last_m in recent
            ):
                reached.append((node, end_m))
            elif end_m - reached[-1][1] > 100:
                return False
        return reached[-1] == kept[-1]

    return routes["edges"].map(survives).to_numpy()


@app.command(name="new-trips")
def measure_new_trips(
    city: str, updates: int = 1, initial: float = 0.8, split: str = "test", models: Path | None = None
) -> None:
    """Trains on the oldest fraction `initial` of the training file, and gives the rest to `updates` updates in turn."""
    network, valid = read_network(DATA / city / "network"), _read_routes(city, "valid")
    train, routes = _read_routes(city, "train").sort_values("start_time", kind="stable"), _read_routes(city, split)
    bounds = np.linspace(initial * len(train), len(train), updates + 1).round().astype(int)
    model = _train_model(network, train[: bounds[0]], valid, models and models / f"{city}-{initial}")
    whole = _train_model(network, train, valid, models and models / city)
    trips = Trips.from_table(validate_routes(network, read_table(routes, "routes"), 2))

    def score_model(scored: RouteModel) -> Overlap:
        predicted = scored.search(*get_edge_queries(network, trips), trips.start_s).routes
        return compute_overlap(network, predicted, PartialRoutes.from_whole_edges(trips.edges))

    expected = score_model(whole)
    print("Before the updates:", compare_overlaps(score_model(model), expected), flush=True)
    cpu_s = []
    for start, end in pairwise(bounds):
        start_s = time.process_time()
        model = update_route_model(model, routes=train[start:end], address="local")
        cpu_s.append(time.process_time() - start_s)
        print(f"Update with {end - start:,} trips: {cpu_s[-1]:.0f} CPU-s", flush=True)
    print(f"Training once: {whole.manifest['cpu_s']:.0f} CPU-s. All updates: {sum(cpu_s):.0f} CPU-s")
    print("After the updates:", compare_overlaps(score_model(model), expected))


@app.command(name="inductive")
def measure_withheld_roads(
    preset: str = "default", split: str = "test", epochs: int | None = None, models: Path | None = None
) -> None:
    """Chengdu without the roads in random cells, and without the trips on them. `update` then restores the roads."""
    network = read_network(DATA / "chengdu/network")
    cells = np.unique(np.column_stack([network.x_m, network.y_m]) // _WITHHELD_CELL_M, axis=0, return_inverse=True)[1]
    is_in_withheld_cell = (np.random.default_rng(0).random(cells.max() + 1) < _WITHHELD_CELL_FRACTION)[cells]
    is_withheld = is_in_withheld_cell[network.source] | is_in_withheld_cell[network.target]
    reduced = select_edges(network, ~is_withheld)
    train, valid, routes = (_read_routes("chengdu", name) for name in ("train", "valid", split))
    train, valid = (table[_measure_driven_m(network, table, is_withheld) == 0] for table in (train, valid))
    withheld_m = _measure_driven_m(network, routes, is_withheld)
    print(f"{is_withheld.mean():.1%} of edges withheld; {len(train):,} training trips avoid them")
    for name, changes in (("inductive", {}), ("transductive", {"lipschitz": False, "gcn": False})):
        path, loop = models and models / f"withheld-{preset}-{name}", {"epochs": epochs} if epochs else {}
        model = _train_model(reduced, train, valid, path, preset, loop=loop, **changes)
        updated = update_route_model(model, network=network)
        _print_scores(f"{name}, over withheld roads", _evaluate_model(updated, routes[withheld_m > 0]))
        _print_scores(f"{name}, other trips", _evaluate_model(updated, routes[withheld_m == 0]))


if __name__ == "__main__":
    app()
