"""`mobility demo`: every stage, on simulated data."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from mobility.destinations.examples import build_trip_examples
from mobility.destinations.settings import DestinationSettings
from mobility.destinations.training import fit_destination_model
from mobility.execution.local import LocalExecutor
from mobility.network.io import write_network
from mobility.pipelines.destinations import evaluate_destinations, map_trips
from mobility.pipelines.evaluate_routes import evaluate_routes
from mobility.pipelines.predict_routes import predict_routes
from mobility.pipelines.train_routes import train_routes
from mobility.reports.destinations import build_method_rows
from mobility.reports.page import Cell
from mobility.reports.routes import build_comparison_rows
from mobility.routes.settings import RouteSettings
from mobility.runtime.session import ComputeOptions, open_ray_session
from mobility.simulation.city import simulate_city
from mobility.simulation.stays import simulate_stays
from mobility.simulation.trips import SimulationSettings, build_edge_queries, write_simulation
from mobility.storage.atomic_outputs import publish_directory
from mobility.storage.locations import Location, PathLike
from mobility.tables.source import Source
from mobility.tables.stays import STAYS

_TRIP_COUNT = 10_000
_EPOCH_COUNT = 6
Rows = Sequence[Sequence[Cell]]


def run_demo(out: PathLike) -> list[tuple[str, Rows, Location]]:
    """For routes and for destinations: a title, the comparison with baselines, and the report's location."""
    # The demo's files are on this machine, so it never joins a cluster.
    compute = ComputeOptions(address="local")
    with publish_directory(out) as staging_directory, open_ray_session(compute):
        route_rows, routes_report = run_route_demo(staging_directory, compute)
        destination_rows, destinations_report = run_destination_demo(staging_directory / "destinations", compute)
    return [
        (title, rows, Location.from_path(out) / report.relative_to(staging_directory).as_posix())
        for title, rows, report in (
            ("Most likely routes, on held-out simulated trips", route_rows, routes_report),
            ("Next destinations, on held-out simulated stays", destination_rows, destinations_report),
        )
    ]


def run_route_demo(directory: Path, compute: ComputeOptions) -> tuple[Rows, Path]:
    logging.getLogger(__name__).info(f"Simulating a city and {_TRIP_COUNT:,} trips. None of this data is real.")
    network = simulate_city()
    write_network(network, directory / "network")
    write_simulation(network, SimulationSettings(trips=_TRIP_COUNT), directory)
    routes, split_size = pq.read_table(directory / "routes.parquet").sort_by("start_time"), _TRIP_COUNT // 5
    train_path, valid_path, test_path, queries_path = (
        directory / f"{name}.parquet" for name in ("train", "valid", "test", "queries")
    )
    pq.write_table(routes[: 3 * split_size], train_path)
    pq.write_table(routes[3 * split_size : 4 * split_size], valid_path)
    pq.write_table(routes[4 * split_size :], test_path)
    pq.write_table(build_edge_queries(routes[4 * split_size :]), queries_path)

    model_path, report_directory = directory / "model", directory / "evaluation"
    settings = RouteSettings().replace_values({"loop": {"epochs": _EPOCH_COUNT}})
    train_routes(directory / "network", train_path, model_path, settings, compute, valid_path=valid_path)
    predict_routes(model_path, queries_path, directory / "predicted.geojson", "exact", compute)
    metrics = evaluate_routes(model_path, test_path, report_directory, compute, "Simulated trips in a simulated city")
    return build_comparison_rows(metrics["methods"]), report_directory / "report.html"


def run_destination_demo(directory: Path, compute: ComputeOptions) -> tuple[Rows, Path]:
    """Simulates stays, trains and evaluates. Returns the comparison and the report's path."""
    directory.mkdir(parents=True, exist_ok=True)
    train_path, test_path, model_path, report_directory = (
        directory / name for name in ("simulated-train.parquet", "simulated-test.parquet", "model", "report")
    )
    pq.write_table(simulate_stays(8000, 1000, seed=0), train_path)
    pq.write_table(simulate_stays(2000, 1000, seed=1), test_path)
    examples = map_trips(LocalExecutor(), Source.open(train_path, STAYS), build_trip_examples)
    # These networks train in less time than Ray Train takes to start.
    fit_destination_model(
        examples,
        DestinationSettings().replace_values(
            {"members": 1, "ranker": {"cases": 8000}, "sequence": {"loop": {"epochs": 3}}}
        ),
    ).save(model_path)
    metrics = evaluate_destinations(model_path, test_path, report_directory, compute, targets="last")
    return build_method_rows(metrics), report_directory / "report.html"
