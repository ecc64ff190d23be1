"""Simulated trips on Delhi's real network, at the size of the paper's CityIndia.

python -m benchmarks.city_scale train DIRECTORY [--city delhi|beijing] [--trips N]
python -m benchmarks.city_scale queries|fixes|growth|workers DIRECTORY     (in this order, after `train`)
python -m benchmarks.city_scale driver-share DIRECTORY                     (on Porto's real trips)
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from benchmarks.driver_share import measure_cpu_times
from benchmarks.measuring import DATA, measure_cpu_s, run_mobility
from mobility import Matcher, RouteModel
from mobility.pipelines.predict_routes import predict_routes
from mobility.pipelines.recover import recover_routes
from mobility.routes.evaluation.scores import average_scores, score_trips
from mobility.routes.trips import Trips, validate_routes
from mobility.runtime.session import ComputeOptions, open_ray_session
from mobility.simulation.trips import build_edge_queries
from mobility.tables.columns import to_ragged
from mobility.tables.schemas import ROUTES
from mobility.tables.source import read_table

NETWORK_PATHS = {"delhi": DATA / "delhi" / "network", "beijing": DATA / "formats" / "osm" / "beijing.osm.pbf"}
TRAINING_TRIP_COUNT, HELD_OUT_TRIP_COUNT, MILLION = 450_000, 20_000, 1_000_000
app = typer.Typer(pretty_exceptions_enable=False)


@app.command(name="train")
def measure_training(directory: Path, city: str = "delhi", trips: int = TRAINING_TRIP_COUNT) -> None:
    """Simulates the trips unless `directory` has them, times `routes train`, and scores 5,000 held-out trips."""
    simulated, network = directory / "simulated", ("--network", NETWORK_PATHS[city])
    if not simulated.exists():
        options = "--trips", trips + HELD_OUT_TRIP_COUNT, "--trip-km", 1.93
        print("Simulation:", run_mobility("simulate", "routes", *network, *options, "--out", simulated))
    routes = pq.read_table(simulated / "routes.parquet")
    pq.write_table(routes[:trips], directory / "train.parquet")
    pq.write_table(routes[-HELD_OUT_TRIP_COUNT:], directory / "held-out.parquet")
    print(f"{len(routes[:trips]):,} trips of {to_ragged(routes['edges']).sizes.mean():.1f} edges")
    usage = run_mobility(
        "routes", "train", *network, "--routes", directory / "train.parquet", "--out", directory / "model"
    )
    print("Training:", usage, flush=True)
    model = RouteModel.load(directory / "model")
    held_out = Trips.from_table(
        validate_routes(model.network, read_table(directory / "held-out.parquet", ROUTES)[:5000], 2)
    )
    print({name: round(scores["f1"], 1) for name, scores in average_scores(score_trips(model, held_out)).items()})


@app.command(name="driver-share")
def measure_driver_share(directory: Path, valid: bool = True) -> None:
    """The driver's share of the CPU time of `routes train`."""
    porto = DATA / "porto"
    inputs = ["--network", porto / "network", "--routes", porto / "routes" / "train.parquet"]
    inputs += ["--valid", porto / "routes" / "valid.parquet"] * valid
    times = measure_cpu_times("routes", "train", *inputs, "--out", directory / "porto")
    print(f"{times.total_s:.0f} CPU-s, of which the driver {times.driver_s:.1f}: {times.driver_s / times.total_s:.1%}")


@app.command(name="queries")
def measure_queries(directory: Path) -> None:
    """Loading and speed on the held-out trips, and the slowest of 1,000 queries between random edges."""
    held_out = build_edge_queries(pq.read_table(directory / "held-out.parquet"))
    start_s = time.perf_counter()
    model = RouteModel.load(directory / "model")
    load_end_s = time.perf_counter()
    model.predict(held_out[:1])
    print(f"Loaded in {load_end_s - start_s:.2f} s, first answer {time.perf_counter() - load_end_s:.2f} s later")
    print(f"{HELD_OUT_TRIP_COUNT / measure_cpu_s(partial(model.predict, held_out)):,.0f} held-out queries a CPU-second")
    print(model.predict(held_out).group_by(["status", "method"]).aggregate([([], "count_all")]).to_pylist())

    durations_s, results = [], []
    for edge_pair in np.random.default_rng(0).choice(model.network.edges["edge_id"].to_numpy(), (1000, 2, 1)):
        query = pa.table({"query_id": [0], "origin_edge": edge_pair[0], "destination_edge": edge_pair[1]})
        start_s = time.perf_counter()
        results.append(model.predict(query))
        durations_s.append(time.perf_counter() - start_s)
    print(f"Random edges: median {1000 * np.median(durations_s):.1f} ms, slowest {1000 * max(durations_s):.1f} ms")
    print(
        pa.concat_tables(results)
        .group_by(["status", "method"])
        .aggregate([("length_m", "mean"), ([], "count_all")])
        .to_pylist()
    )


@app.command(name="fixes")
def write_fix_samples(directory: Path) -> None:
    gps = pq.read_table(directory / "simulated" / "gps.parquet")
    for millions in (1, 4, 10):
        pq.write_table(gps[-millions * MILLION :], directory / f"fixes-{millions}.parquet")


@app.command(name="growth")
def measure_input_scaling(directory: Path, model: Path | None = None, routes: Path | None = None) -> None:
    """One million against ten million fixes or, given a `model` and its `routes`, queries drawn from those."""
    for millions in (1, 10):
        if model is None:
            command = "recover", "--model", directory / "model", "--gps", directory / f"fixes-{millions}.parquet"
        else:
            sampled_queries = build_edge_queries(pq.read_table(routes))
            sampled_queries = sampled_queries.take(
                np.random.default_rng(0).integers(len(sampled_queries), size=millions * MILLION)
            )
            pq.write_table(sampled_queries, directory / "queries.parquet")
            command = "predict", model, "--queries", directory / "queries.parquet"
        print(f"{millions} million:", run_mobility("routes", *command, "--workers", 2, "--out", directory / "out"))


@app.command(name="workers")
def measure_worker_scaling(directory: Path) -> None:
    """Two workers against one, from files to files, on a Ray that has already started."""
    queries = build_edge_queries(pq.read_table(directory / "train.parquet"))
    pq.write_table(pa.concat_tables([queries, queries]), directory / "queries.parquet")
    model, out = directory / "model", directory / "out"
    matcher = Matcher(RouteModel.load(model))
    jobs = {
        "900,000 queries": partial(predict_routes, model, directory / "queries.parquet", out, "exact"),
        "4 million fixes": partial(recover_routes, directory / "fixes-4.parquet", matcher, out),
    }
    pq.write_table(queries[:40_000], directory / "warm-up.parquet")
    with open_ray_session(ComputeOptions()):
        # Warm-up: starts the workers and loads their kernels.
        predict_routes(model, directory / "warm-up.parquet", out, "exact", ComputeOptions(workers=2))
        recover_routes(directory / "fixes-1.parquet", matcher, out, ComputeOptions(workers=2))
        for name, job in jobs.items():
            durations_s = []
            for worker_count in (2, 1):
                start_s = time.perf_counter()
                job(ComputeOptions(workers=worker_count))
                durations_s.append(time.perf_counter() - start_s)
            two_workers_s, one_worker_s = durations_s
            speedup = one_worker_s / two_workers_s
            print(f"{name}: {one_worker_s:.1f} s with one worker, {two_workers_s:.1f} s with two, {speedup:.2f}x")


if __name__ == "__main__":
    app()
