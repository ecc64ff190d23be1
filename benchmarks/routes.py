"""Accuracy and speed of route prediction on real trips.

python -m benchmarks.routes train shanghai|chengdu|sf MODEL [--preset paper] [--workers N] [--no-coordinates]
python -m benchmarks.routes score CITY MODEL
python -m benchmarks.routes speed CITY MODEL
python -m benchmarks.routes ablation CITY
python -m benchmarks.routes data-size CITY
"""

import json
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import igraph
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import typer

from benchmarks.measuring import DATA, measure_cpu_s, run_mobility
from mobility import Network, RouteModel, read_network
from mobility.cli.display import print_table
from mobility.network.partial_routes import build_route_lines
from mobility.routes.evaluation.scores import average_scores, score_trips
from mobility.routes.settings import PRESETS
from mobility.routes.trips import COORDINATE_COLUMNS, Trips, validate_routes
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_REPEAT_COUNT = 3


def _read_splits(city: str, *, coordinates: bool = True) -> list[pd.DataFrame | None]:
    """Training, validation and scored routes. A city with no test file is scored on its second file."""
    paths = [DATA / city / "routes" / f"{name}.parquet" for name in ("train", "valid", "test")]
    splits = [pd.read_parquet(path) for path in paths if path.exists()]
    if coordinates and (endpoints := DATA / city / "endpoints.parquet").exists():
        splits = [routes.merge(pd.read_parquet(endpoints), "left", "trip_id") for routes in splits]
    return splits if len(splits) == 3 else [splits[0], None, splits[1]]


def _build_trips(network: Network, routes: pd.DataFrame) -> Trips:
    return Trips.from_table(validate_routes(network, conform_table(routes, ROUTES), 2))


def _build_point_queries(trips: Trips) -> pa.Table:
    points = dict(zip(COORDINATE_COLUMNS, trips.coordinates.T, strict=True))
    return pa.table({"query_id": np.arange(len(trips)), **points, "time": trips.start_s})


@app.command(name="train")
def measure_training(
    city: str, model: Path, preset: str = "default", workers: int = 1, coordinates: bool = True
) -> None:
    """Times the whole of `routes train`. With `coordinates`, routes carry their first and last GPS fix."""
    options = ["--network", DATA / city / "network", "--out", model, "--preset", preset, "--workers", workers]
    with TemporaryDirectory() as directory:
        for name, routes in zip(("routes", "valid"), _read_splits(city, coordinates=coordinates), strict=False):
            if routes is not None:
                routes.to_parquet(path := f"{directory}/{name}.parquet")
                options += [f"--{name}", path]
        usage = run_mobility("routes", "train", *options)
    manifest = json.loads((model / "manifest.json").read_text())
    print(f"{city}, {preset}, {workers} worker(s): {usage}; blend {manifest['blend']}; epoch {manifest['best_epoch']}")


@app.command(name="score")
def measure_accuracy(city: str, model: Path) -> None:
    routes = _read_splits(city)[2]
    with TemporaryDirectory() as directory:
        routes.to_parquet(path := f"{directory}/routes.parquet")
        print(run_mobility("routes", "evaluate", model, "--routes", path, "--out", f"{directory}/out"))
        metrics = json.loads(Path(directory, "out/metrics.json").read_text())
    print({name: round(scores["f1"], 2) for name, scores in metrics["methods"].items()}, f"{metrics['trips']:,} trips")
    print(f"Mean absolute error of travel times: {metrics['duration_mean_absolute_error_s']} s")
    if metrics["trips_with_coordinates"]:
        route_model = RouteModel.load(model)
        predicted = route_model.predict(_build_point_queries(_build_trips(route_model.network, routes)))
        lines, ellipsoid = build_route_lines(route_model.network, predicted), pyproj.Geod(ellps="WGS84")
        geometry_m = sum(ellipsoid.geometry_length(line) for line in lines if line is not None)
        ratio = np.nansum(predicted["length_m"]) / geometry_m
        print(f"`length_m` over the geodesic length of the route between the snapped points: {ratio:.4f}")


@app.command(name="speed")
def measure_speed(city: str, model: Path, bulk: int = 0) -> None:
    """Bulk queries beside igraph on the same queries, one query, and the command on 10 and on `bulk` queries."""
    route_model = RouteModel.load(model)
    network = route_model.network
    trips = _build_trips(network, _read_splits(city)[2])
    first_edges, last_edges = trips.edges.first_values, trips.edges.last_values
    edge_columns = {
        "origin_edge": network.edge_ids.take(first_edges),
        "destination_edge": network.edge_ids.take(last_edges),
    }
    queries = pa.table({"query_id": np.arange(len(trips)), **edge_columns, "time": trips.start_s})

    graph = igraph.Graph(network.node_count, np.column_stack([network.source, network.target]), directed=True)
    graph.es["length_m"] = network.length_m.tolist()
    pairs = list(zip(network.target[first_edges].tolist(), network.source[last_edges].tolist(), strict=True))

    def run_igraph() -> None:
        for origin, destination in pairs:
            graph.get_shortest_path(origin, destination, weights="length_m", output="epath")

    calls = {
        "exact": partial(route_model.predict, queries),
        "greedy": partial(route_model.predict, queries, search="greedy"),
    }
    if trips.has_coordinates.any():
        calls["from coordinates"] = partial(route_model.predict, _build_point_queries(trips))
    print(f"Answered by: {[call()['method'].value_counts().to_pylist() for call in calls.values()]}")
    calls["igraph"] = run_igraph
    rates = len(trips) / np.median([[*map(measure_cpu_s, calls.values())] for _ in range(_REPEAT_COUNT)], axis=0)
    for name, rate in zip(calls, rates, strict=True):
        print(f"{name}: {rate:,.0f} queries per CPU-second, {rate / rates[-1]:.1f} times igraph")

    latencies_ms = []
    for row in range(1000):
        query, start_s = queries.slice(row, 1), time.perf_counter()
        route_model.predict(query)
        latencies_ms.append(1000 * (time.perf_counter() - start_s))
    print("One query: median {:.2f} ms, 99th percentile {:.2f} ms".format(*np.quantile(latencies_ms, [0.5, 0.99])))

    with TemporaryDirectory() as directory:
        for count in filter(None, (10, 10, bulk)):
            pq.write_table(queries.take(np.arange(count) % len(trips)), path := f"{directory}/queries.parquet")
            usage = run_mobility("routes", "predict", model, "--queries", path, "--out", f"{directory}/out")
            print(f"`routes predict` of {count:,} queries: {usage}")


def _train_and_score(
    city: str, preset: str, overrides: dict[str, bool], fraction: float = 1
) -> dict[str, dict[str, float]]:
    # Loads torch, which only this function needs.
    from mobility.routes.training.stages import train_route_model

    network, settings = read_network(DATA / city / "network"), PRESETS[preset].replace_values(overrides)
    trips, valid, test = (_build_trips(network, routes) for routes in _read_splits(city))
    model = train_route_model(network, trips.sample(round(fraction * len(trips))), valid, settings)
    return average_scores(score_trips(model, test))


@app.command(name="ablation")
def run_ablation(city: str) -> None:
    """The published model with components disabled, on a city with a test file."""
    rows = [["Disabled", "F1, exact", "F1, greedy", "Greedy arrived %"]]
    for disabled in ((), ("traffic",), ("gcn",), ("lipschitz",), ("gcn", "lipschitz")):
        scores = _train_and_score(city, "paper", dict.fromkeys(disabled, False))
        greedy = scores["model_greedy"]
        rows.append([", ".join(disabled) or "nothing", scores["model"]["f1"], greedy["f1"], greedy["reachability"]])
    print_table(rows)


@app.command(name="data-size")
def measure_learning_curve(city: str) -> None:
    """The default model on random fractions of the training trips, on a city with a test file."""
    methods = ("model", "network_alone", "turn_frequencies")
    rows = [["Training trips", *methods]]
    for fraction in (0.03, 0.1, 0.3, 1):
        scores = _train_and_score(city, "default", {}, fraction)
        rows.append([f"{fraction:.0%}", *(scores[method]["f1"] for method in methods)])
    print_table(rows)


if __name__ == "__main__":
    app()
