"""Accuracy, cost of training and speed of prediction of the default destination model.

python -m benchmarks.destinations nomad|diginetica|simulated [--data DIR] [--out DIR]
"""

import argparse
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq

from benchmarks.measuring import DATA, run_mobility
from mobility.cli.display import print_table
from mobility.destinations.evaluation import compute_target_ranks, summarize_ranks
from mobility.destinations.examples import add_row_numbers, build_trip_examples, get_trip_rows
from mobility.destinations.model import DestinationModel
from mobility.reports.destinations import build_method_rows
from mobility.simulation.stays import simulate_stays
from mobility.tables.source import read_table
from mobility.tables.stays import STAYS


def measure_prediction_speed(model: DestinationModel, stays) -> None:
    """The test files list each trip's stays together."""
    offsets = get_trip_rows(build_trip_examples(add_row_numbers(stays))["prefix_length"].to_numpy()).offsets
    model.predict(stays.slice(0, 10))
    start_cpu_s = time.process_time()
    trip_count = model.predict(stays).num_rows
    rate = trip_count / (time.process_time() - start_cpu_s)
    wall_ms, cpu_ms = [], []
    for start, stop in pairwise(offsets[:301]):
        start_s, start_cpu_s = time.perf_counter(), time.process_time()
        model.predict(stays.slice(start, stop - start))
        wall_ms.append(1000 * (time.perf_counter() - start_s))
        cpu_ms.append(1000 * (time.process_time() - start_cpu_s))
    print(f"Prediction over {model.generator.vocabulary.item_count:,} items: {rate:,.0f} trips per CPU-second")
    print(f"One trip: median {np.median(wall_ms):.1f} ms, or {np.median(cpu_ms):.1f} ms of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["nomad", "diginetica", "simulated"])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--out", type=Path, help="Keep the model in this directory, and reuse one that is there.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        directory = arguments.data / arguments.name
        if arguments.name == "simulated":
            directory = Path(temporary_directory)
            pq.write_table(simulate_stays(224_000, 48_000, seed=0), directory / "train.parquet")
            pq.write_table(simulate_stays(10_000, 48_000, seed=1), directory / "test.parquet")
        path = arguments.out or Path(temporary_directory, "model")
        if not path.exists():
            print("Training:", run_mobility("destinations", "train", "--stays", directory / "train.*", "--out", path))
        model, test = DestinationModel.load(path), read_table(directory / "test.*", STAYS)
    metrics = summarize_ranks(compute_target_ranks(model, add_row_numbers(test), "all"))
    print(f"{metrics['cases']:,} cases: every prefix of every test trip")
    print_table(build_method_rows(metrics))
    measure_prediction_speed(model, test)


if __name__ == "__main__":
    main()
