"""Booking.com's challenge: trains with the test trips as `--unlabelled`, and scores the concealed last cities.

python -m benchmarks.destinations_booking [--preset paper] [--data DIR] [--out DIR]
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.destinations import measure_prediction_speed
from benchmarks.measuring import DATA, run_mobility
from mobility.destinations.evaluation import GroundTruth, score_submission
from mobility.destinations.model import DestinationModel
from mobility.destinations.settings import PRESETS, DestinationSettings
from mobility.execution.local import LocalExecutor
from mobility.pipelines.destinations import fit_sources
from mobility.tables.source import Source, read_table
from mobility.tables.stays import STAYS


def score_test_set(data: Path, model: DestinationModel) -> float:
    """The hit rate at 4, in percent."""
    truth = GroundTruth.from_stays(read_table(data / "formats/booking/ground_truth.csv.gz", STAYS), "truth")
    submission = model.predict(data / "booking/test.parquet")
    return score_submission(submission, truth, "predictions")["methods"]["submission"]["hit_rate_at_4"]


def measure_booking(data: Path, settings: DestinationSettings, device: str) -> dict[str, float]:
    """Trains in this process, without Ray."""
    start_s = time.perf_counter()
    sources = [Source.open(data / "booking" / f"{name}.parquet", STAYS) for name in ("train", "test")]
    model = fit_sources(sources, settings, LocalExecutor(device=device))
    training_s = time.perf_counter() - start_s
    return {"training_s": training_s, "hit_rate_at_4": score_test_set(data, model.move_to_device(device))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="default")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--out", type=Path, help="Keep the model in this directory, and reuse one that is there.")
    arguments = parser.parse_args()
    train_path, test_path = (arguments.data / "booking" / f"{name}.parquet" for name in ("train", "test"))
    with TemporaryDirectory() as temporary_directory:
        path = arguments.out or Path(temporary_directory, "model")
        if not path.exists():
            options = "--stays", train_path, "--unlabelled", test_path, "--preset", arguments.preset, "--out", path
            print("Training:", run_mobility("destinations", "train", *options), flush=True)
        model = DestinationModel.load(path)
    print(f"Top 4: {score_test_set(arguments.data, model):.2f}")
    measure_prediction_speed(model, read_table(test_path, STAYS))


if __name__ == "__main__":
    main()
