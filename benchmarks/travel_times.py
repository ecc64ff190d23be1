"""Travel times, observed traffic, calibration and detour scores on real trips.

python -m benchmarks.travel_times driven porto|chengdu2014|sf|chengdu [--split valid] [--no-coordinates]
python -m benchmarks.travel_times queries CITY MODEL [--split valid]
python -m benchmarks.travel_times detours CITY MODEL [--split valid]
python -m benchmarks.travel_times aggregate CITY
"""

import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import typer
from scipy import stats

from benchmarks.detour_insertion import DetourGenerator
from benchmarks.measuring import DATA, measure_cpu_s
from mobility import Network, RouteModel, aggregate_routes, read_network
from mobility.cli.display import print_table
from mobility.execution.local import LocalExecutor
from mobility.kernels.arrays import FloatArray, make_read_only
from mobility.reports.travel_times import build_traffic_rows, build_travel_time_rows
from mobility.routes.training.calibration import fit_route_margins
from mobility.routes.training.splitting import split_trips
from mobility.routes.travel_time.congestion import Congestion
from mobility.routes.travel_time.duration_model import sum_trip_delays
from mobility.routes.travel_time.durations import estimate_driven_durations
from mobility.routes.travel_time.edge_times import extract_timed_trips, get_timed_routes
from mobility.routes.travel_time.evaluation import score_travel_times, summarize_travel_times
from mobility.routes.travel_time.training import fit_travel_times
from mobility.routes.trips import TRAINING_STATUSES, Trips, validate_routes
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_DETOUR_COUNT, _EXTRA_FRACTION = 2000, 0.3


def _read_routes(city: str, split: str, *, coordinates: bool = True) -> pd.DataFrame:
    routes, endpoints = pd.read_parquet(DATA / city / "routes" / f"{split}.parquet"), DATA / city / "endpoints.parquet"
    return routes.merge(pd.read_parquet(endpoints), "left", "trip_id") if coordinates and endpoints.exists() else routes


def _build_trips(network: Network, routes: pd.DataFrame) -> Trips:
    return Trips.from_table(validate_routes(network, conform_table(routes, ROUTES), 2), TRAINING_STATUSES)


def _compute_auc(negatives: FloatArray, positives: FloatArray) -> float:
    negatives, positives = (np.asarray(values)[np.isfinite(values)] for values in (negatives, positives))
    return stats.mannwhitneyu(positives, negatives).statistic / (len(positives) * len(negatives))


@app.command(name="driven")
def measure_driven_routes(city: str, split: str = "test", coordinates: bool = True) -> None:
    """Fits and calibrates the travel times as training does. The durations of driven routes need no route model."""
    network, executor = read_network(DATA / city / "network"), LocalExecutor()
    train, valid, scored = (
        _build_trips(network, _read_routes(city, name, coordinates=coordinates)) for name in ("train", "valid", split)
    )
    partitions, start_s = executor.store_partitions([split_trips(network, train, 2)]), time.process_time()
    times, durations = make_read_only(fit_travel_times(network, partitions, "UTC", executor))
    print(f"{city}: fitted in {time.process_time() - start_s:.0f} CPU-s. {len(scored):,} trips of {split}")
    model = SimpleNamespace(travel_times=times, duration_model=durations, calibration=None)
    model.calibration = SimpleNamespace(route_margins=fit_route_margins(model, valid.sample(10_000), "UTC"))
    timed, zone_count = extract_timed_trips(network, scored, "UTC"), len(durations.zone_centres)
    delays = sum_trip_delays(timed, times, durations.evidence, durations.edge_table, zone_count)
    duration_s, routes = scored.end_s - scored.start_s, get_timed_routes(scored)
    for label, congestion in (
        ("Without observations", durations.congestion),
        (
            "With the scored trips as observations",
            durations.congestion.overlay(Congestion.from_delays(delays, zone_count)),
        ),
    ):
        model.duration_model = durations._replace(congestion=make_read_only(congestion))
        median_s, p10_s, p90_s = estimate_driven_durations(model, routes, scored.start_s)
        print(f"{label}: mean absolute error {np.abs(median_s - duration_s).mean():.2f} s")
        print(f"  Under p10 {np.mean(duration_s <= p10_s):.1%}, under p90 {np.mean(duration_s <= p90_s):.1%}")
        for name, values in (("estimated", median_s), ("actual", duration_s)):
            coverage = (np.mean(duration_s[rows] <= p90_s[rows]) for rows in np.array_split(np.argsort(values), 4))
            print(f"  Under p90, by quartile of {name} duration: {', '.join(f'{value:.1%}' for value in coverage)}")
    cpu_s = measure_cpu_s(partial(estimate_driven_durations, model, routes, scored.start_s))
    print(f"{1e6 * cpu_s / len(scored):.1f} CPU-microseconds a route")


@app.command(name="queries")
def measure_queries(city: str, model: Path, split: str = "test") -> None:
    """The tables of `routes evaluate`, with the scored trips as observations."""
    route_model, routes = RouteModel.load(model), _read_routes(city, split)
    scores = pa.table(
        score_travel_times(route_model, _build_trips(route_model.network, routes), route_model.observe(routes))
    )
    print_table(build_traffic_rows(summarize_travel_times(scores)))
    metrics = summarize_travel_times(scores.drop_columns("time_has_observations"))
    print("Without observations:")
    print_table(build_travel_time_rows(metrics))
    groups = metrics["travel_times"]["by_estimated_duration"]
    print("Queries under p90, by quartile:", [round(group["query"]["p90_coverage"], 1) for group in groups])


@app.command(name="detours")
def measure_detours(city: str, model: Path, split: str = "test") -> None:
    """Real trips against copies with a simulated detour, and the calibration of `log_prob` and `detour_score`."""
    route_model, routes = RouteModel.load(model), _read_routes(city, split)
    network, real = route_model.network, route_model.score(routes).to_pandas()
    print(f"{len(routes) / measure_cpu_s(partial(route_model.score, routes)):,.0f} routes scored per CPU-second")
    print({f"over {limit}": f"{(real.detour_score > limit).mean():.1%}" for limit in (50, 90, 95, 99)})
    queries = routes.assign(origin_edge=routes.edges.str[0], destination_edge=routes.edges.str[-1])
    queries = queries[["trip_id", "origin_edge", "destination_edge", "start_time"]]
    for label, each_model in (
        ("Uncalibrated", route_model.replace_components(calibration=None)),
        ("Calibrated", route_model),
    ):
        predicted = each_model.predict(queries).to_pandas()
        is_exact = list(map(np.array_equal, predicted.edges, routes.edges, strict=True))
        frame = pd.DataFrame({"claimed": np.exp(predicted.log_prob), "exact": is_exact})
        quintiles = frame.groupby(pd.qcut(frame.claimed.rank(method="first"), 5, labels=False)).mean()
        print(label, (100 * frame.mean()).round(1).to_dict(), (100 * quintiles).round(1).to_dict("list"))

    sample, generator = routes.sample(min(_DETOUR_COUNT, len(routes)), random_state=0), DetourGenerator(network, 0)
    rows = [["Detours", "Count", "detour_score", "Length over likely length"]]
    for label, allow_loops in (("Any", True), ("Without a repeated node", False)):
        edges = (network.edge_ids.find_rows(pa.array(ids)) for ids in sample.edges)
        detours = [generator.insert_detour(route, _EXTRA_FRACTION, allow_loops=allow_loops) for route in edges]
        detoured = sample.assign(
            edges=[None if route is None else network.edge_ids.take(route).to_pylist() for route in detours]
        )
        scores = route_model.score(detoured.dropna(subset="edges")).to_pandas()
        measures = [(frame.detour_score, frame.length_m / frame.likely_length_m) for frame in (real, scores)]
        rows.append([label, len(scores), *(f"{_compute_auc(*pair):.3f}" for pair in zip(*measures, strict=True))])
    print_table(rows)


@app.command(name="aggregate")
def measure_aggregation(city: str) -> None:
    network, routes = read_network(DATA / city / "network"), pa.table(_read_routes(city, "train"))
    print(aggregate_routes(network, routes).summary)
    print(f"{len(routes) / measure_cpu_s(partial(aggregate_routes, network, routes)):,.0f} routes per CPU-second")


if __name__ == "__main__":
    app()
