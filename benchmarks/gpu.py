"""Measures training on one GPU, without Ray.

python -m benchmarks.gpu [--only routes|destinations] [--baseline DIRECTORY] [--batch-factors N...] [--device cuda]

routes: NeuroMLR's trips a second in San Francisco, against commit 72fe57e's loop on the same device, and its validation
F1 against that of training on the CPU. It is scored alone, since the learned costs would mask its errors.
destinations: the time and the top-4 hit rate of one `--preset paper` network on Booking.com.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.destinations_booking import measure_booking
from benchmarks.measuring import DATA
from mobility import read_network
from mobility.destinations.settings import PRESETS
from mobility.execution.local import LocalExecutor
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.evaluation.metrics import compute_overlap
from mobility.routes.evaluation.scores import get_edge_queries
from mobility.routes.settings import RouteSettings
from mobility.routes.training.stages import train_route_model
from mobility.routes.trips import Trips, validate_routes
from mobility.tables.schemas import ROUTES
from mobility.tables.source import read_table

_BASELINE_COMMIT = "72fe57e"
_CITY = DATA / "sf"
# Few, since an epoch's time includes their loss.
_EARLY_STOPPING_TRIP_COUNT = 2000


class RouteResult(NamedTuple):
    f1: float
    # Without the first epoch, in which kernels are loaded and captured.
    trips_per_s: float
    all_epochs_s: float

    def __str__(self) -> str:
        return f"F1 {self.f1:.2f}, {self.trips_per_s:,.0f} trips a second, {self.all_epochs_s:.1f} s for all epochs"


def measure_routes(device: str, trip_count: int, loop_overrides: dict[str, object]) -> RouteResult:
    network = read_network(_CITY / "network")
    train, valid = (
        Trips.from_table(validate_routes(network, read_table(_CITY / f"routes/{name}.parquet", ROUTES), 2)).sample(
            trip_count
        )
        for name in ("train", "valid")
    )
    settings = RouteSettings(learned_costs=False).replace_values({"loop": loop_overrides})
    model = train_route_model(
        network, train, valid.sample(_EARLY_STOPPING_TRIP_COUNT), settings, LocalExecutor(device=device)
    )
    predicted = model.search(*get_edge_queries(network, valid), valid.start_s).routes
    epochs_s = [epoch["seconds"] for epoch in model.manifest["history"]]
    f1 = compute_overlap(network, predicted, PartialRoutes.from_whole_edges(valid.edges)).f1
    return RouteResult(f1, len(train) / np.median(epochs_s[1:]), sum(epochs_s))


def measure_baseline(source_directory: Path | None, device: str, trip_count: int) -> float:
    """Trips a second."""
    with TemporaryDirectory() as directory:
        if source_directory is None:
            archive = subprocess.check_output(
                ["git", "archive", _BASELINE_COMMIT, "mobility"], cwd=Path(__file__).parents[1]
            )
            subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        command = [sys.executable, "-P", Path(__file__).with_name("gpu_baseline.py"), _CITY, device, str(trip_count)]
        import_path = os.pathsep.join([str(source_directory or directory), *sys.path])
        return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": import_path}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["routes", "destinations"])
    parser.add_argument("--baseline", type=Path, help=f"A checkout of {_BASELINE_COMMIT}. Default: from git.")
    parser.add_argument("--batch-factors", type=int, nargs="*", default=[], help="Other values of gpu_batch_factor.")
    parser.add_argument("--device", default="cuda", help="`cpu`, with few --trips, tests the benchmark itself.")
    parser.add_argument("--trips", type=int, default=sys.maxsize, help="Routes to train on. Default: all.")
    arguments = parser.parse_args()
    device, trip_count = arguments.device, arguments.trips
    if device != "cpu" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. Install a CUDA build of it on a machine that has one.")
    print(device if device == "cpu" else torch.cuda.get_device_name(device), flush=True)

    # The CPU's run takes minutes, so it overlaps the others. It needs 4 idle cores.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        cpu_result = None
        if arguments.only != "destinations":
            cpu_result = pool.submit(measure_routes, "cpu", trip_count, {"mixed_precision": False, "threads": 4})
            result = measure_routes(device, trip_count, {})
            print(f"NeuroMLR: {result}", flush=True)
            baseline = measure_baseline(arguments.baseline, device, trip_count)
            print(
                f"{_BASELINE_COMMIT}: {baseline:,.0f} trips a second. Speed-up {result.trips_per_s / baseline:.1f}",
                flush=True,
            )
            for factor in arguments.batch_factors:
                result = measure_routes(device, trip_count, {"gpu_batch_factor": factor, "min_gpu_steps": 1})
                print(f"NeuroMLR with gpu_batch_factor {factor}: {result}", flush=True)
        if arguments.only != "routes":
            booking = measure_booking(DATA, PRESETS["paper"], device=device)
            print("Booking.com: {training_s:.0f} s, {hit_rate_at_4:.2f} in the top 4".format(**booking), flush=True)
        if cpu_result is not None:
            print(f"NeuroMLR on the CPU: {cpu_result.result()}")


if __name__ == "__main__":
    main()
