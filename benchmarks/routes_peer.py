"""Routes and matrices beside OSRM (`osrm-bindings`, CH, in process), and the cost of closures.

python -m benchmarks.routes_peer osrm MODEL [--cache DIRECTORY]
python -m benchmarks.routes_peer closures MODEL

For `osrm`, MODEL is trained on formats/porto: `routes train --network greater-porto.osm.pbf --gps train.csv`.
For `closures`, it is trained on San Francisco.
"""

import json
import subprocess
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import osrm
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import typer

from benchmarks.measuring import DATA, measure_cpu_s
from mobility import RouteModel
from mobility.kernels.arrays import FloatArray
from mobility.routes.trips import COORDINATE_COLUMNS

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_OSRM = Path(str(files("osrm")))
_PORTO = DATA / "formats/porto"
_REPEAT_COUNT = 7
_MATRIX_SIZE, _COMPARED_CELL_COUNT = 1000, 10_000
_CLOSED_EDGE_COUNT, _CLOSED_MATRIX_SIZE = 20, 100


def prepare_osrm(directory: Path) -> osrm.OSRM:
    base = directory / "porto.osrm"
    if not (directory / "porto.osrm.hsgr").exists():
        extract = [_PORTO / "greater-porto.osm.pbf", "-p", _OSRM / "share/profiles/car.lua", "-o", directory / "porto"]
        for program, arguments in (("osrm-extract", extract), ("osrm-contract", [base])):
            subprocess.run([_OSRM / "bin" / program, *arguments, "-t", "1"], check=True, capture_output=True)
    return osrm.OSRM(str(base))


def read_porto_ends() -> FloatArray:
    """The first and last fix of each trip, in the order of `COORDINATE_COLUMNS`."""
    lines = map(json.loads, pd.read_csv(_PORTO / "train.csv")["POLYLINE"])
    return np.array([[*line[0], *line[-1]] for line in lines if len(line) > 1])


def build_point_queries(ends: FloatArray) -> pa.Table:
    return pa.table({"query_id": np.arange(len(ends)), **dict(zip(COORDINATE_COLUMNS, ends.T, strict=True))})


def build_point_table(points: FloatArray) -> pa.Table:
    return pa.table({"lon": points[:, 0], "lat": points[:, 1]})


def measure_alternately(*calls: Callable[[], object]) -> FloatArray:
    """The median CPU-seconds of each call, after one run that warms it up."""
    return np.median([[*map(measure_cpu_s, calls)] for _ in range(_REPEAT_COUNT + 1)][1:], axis=0)


def compare_routes(model: RouteModel, engine: osrm.OSRM, ends: FloatArray) -> None:
    """OSRM is asked for its least: no geometry, steps or hints."""
    parameters = [
        osrm.RouteParameters(coordinates=[tuple(row[:2]), tuple(row[2:])], overview="false", generate_hints=False)
        for row in ends.tolist()
    ]

    def run_osrm() -> None:
        for request in parameters:
            engine.Route(request)

    own, peer = len(ends) / measure_alternately(partial(model.predict, build_point_queries(ends)), run_osrm)
    print(f"{len(ends):,} routes, per CPU-second: Mobility {own:,.0f}, OSRM {peer:,.0f}; {own / peer:.2f} times")


def compare_matrices(model: RouteModel, engine: osrm.OSRM, ends: FloatArray) -> None:
    """From the trips' first fixes to their last, with durations and lengths."""
    origins, destinations = ends[:_MATRIX_SIZE, :2], ends[:_MATRIX_SIZE, 2:]
    request = osrm.TableParameters(
        coordinates=[*map(tuple, np.vstack([origins, destinations]).tolist())],
        sources=list(range(_MATRIX_SIZE)),
        destinations=list(range(_MATRIX_SIZE, 2 * _MATRIX_SIZE)),
        annotations=["duration", "distance"],
        generate_hints=False,
    )
    tables = build_point_table(origins), build_point_table(destinations)
    print(f"The first matrix, with its index: {measure_cpu_s(partial(model.compute_matrix, *tables)):.2f} CPU-s")
    own_s, peer_s = measure_alternately(partial(model.compute_matrix, *tables), partial(engine.Table, request))
    print(f"The matrix: Mobility {own_s:.3f} CPU-s, OSRM {peer_s:.3f}; {peer_s / own_s:.2f} times")
    compare_matrix_with_predict(model, origins, destinations)


def compare_matrix_with_predict(model: RouteModel, origins: FloatArray, destinations: FloatArray) -> None:
    rows, columns = np.random.default_rng(0).integers(len(origins), size=(2, _COMPARED_CELL_COUNT))
    routes = model.predict(build_point_queries(np.hstack([origins[rows], destinations[columns]])))
    for name, cells in model.compute_matrix(*map(build_point_table, (origins, destinations)))._asdict().items():
        actual, expected = cells[rows, columns], routes[name].to_numpy()
        errors = np.abs(actual - expected) / np.maximum(expected, 1)
        median, high = 100 * np.nanquantile(errors, [0.5, 0.9])
        disagreements = (np.isnan(actual) != np.isnan(expected)).sum()
        print(f"{name} against predict: median {median:.2f}%, 90th percentile {high:.1f}%; {disagreements} NaN differ")


@app.command(name="osrm")
def compare_with_osrm(model: Path, cache: Path | None = None) -> None:
    """`cache` is a directory that keeps OSRM's graph between runs."""
    route_model, ends = RouteModel.load(model), read_porto_ends()
    with TemporaryDirectory() as directory:
        engine = prepare_osrm(cache or Path(directory))
        compare_routes(route_model, engine, ends)
        compare_matrices(route_model, engine, ends)


@app.command(name="closures")
def measure_closures(model: Path, split: str = "test", query_count: int = 5000) -> None:
    """Closes the busiest edges, and then a random sample of the busiest 1%."""
    route_model = RouteModel.load(model)
    network = route_model.network
    routes = pd.read_parquet(DATA / f"sf/routes/{split}.parquet").merge(pd.read_parquet(DATA / "sf/endpoints.parquet"))
    routes = routes.sample(query_count, random_state=0)
    ends = {"origin_edge": routes["edges"].str[0], "destination_edge": routes["edges"].str[-1]}
    query_tables = {
        "coordinate": build_point_queries(routes[list(COORDINATE_COLUMNS)].to_numpy()),
        "edge": pa.table({"query_id": np.arange(query_count), **ends}),
    }
    busiest = np.argsort(-route_model.usage.edges)[: network.edge_count // 100]
    sampled = np.random.default_rng(0).choice(busiest, _CLOSED_EDGE_COUNT, replace=False)
    for name, edges in (("the busiest", busiest[:_CLOSED_EDGE_COUNT]), ("among the busiest 1%", sampled)):
        closed_ids = network.edge_ids.take(edges)
        for kind, queries in query_tables.items():
            calls = [partial(route_model.predict, queries, closed_edges=ids) for ids in (None, closed_ids)]
            open_s, closed_s = measure_alternately(*calls)
            before, after = results = [call() for call in calls]
            parents = [pc.list_parent_indices(result["edges"]) for result in results]
            counts = [
                len(rows.filter(pc.is_in(pc.list_flatten(result["edges"]), closed_ids)).unique())
                for rows, result in zip(parents, results, strict=True)
            ]
            print(
                f"{_CLOSED_EDGE_COUNT} edges, {name}; {kind} queries: {closed_s / open_s:.2f} times the CPU time; "
                f"{counts[0]:,} routes used one, and now {counts[1]}; "
                f"{after['length_m'].null_count - before['length_m'].null_count} lost their route"
            )
    origins, destinations = np.hsplit(routes[list(COORDINATE_COLUMNS)].to_numpy()[:_CLOSED_MATRIX_SIZE], 2)
    compare_matrix_with_predict(route_model, origins, destinations)
    compare_matrix_with_predict(route_model.close_edges(closed_ids), origins, destinations)
    compute = partial(route_model.compute_matrix, build_point_table(origins), build_point_table(destinations))
    open_s, closed_s = measure_alternately(compute, partial(compute, closed_edges=closed_ids))
    print(f"A matrix of {_CLOSED_MATRIX_SIZE} origins: {open_s:.3f} CPU-s, and {closed_s:.3f} with the last closures")


if __name__ == "__main__":
    app()
