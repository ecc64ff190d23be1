"""The paper's ablation, on trips held out of Booking.com's training file.

python -m benchmarks.destinations_ablation [--hidden 3000 --depth 40 --trips 217686] [--device cuda]

The defaults are a small network on a sample of the trips, for a CPU. The values above are the published size.
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.measuring import DATA
from mobility.cli.display import print_table
from mobility.destinations.evaluation import GroundTruth, score_submission
from mobility.destinations.settings import PRESETS
from mobility.execution.local import LocalExecutor
from mobility.pipelines.destinations import fit_sources
from mobility.runtime.inputs import open_source
from mobility.tables.stays import STAYS

# The paper's validation set has 70,662 of 217,686 trips.
HELD_OUT_FRACTION = 0.325


def split_trips(trip_count):
    """The complete trips, the held-out trips with their last cities concealed, and the held-out trips."""
    stays = pd.read_parquet(DATA / "booking" / "train.parquet")
    trip_ids = np.random.default_rng(0).permutation(stays["utrip_id"].unique())[:trip_count]
    held_out_ids, training_ids = np.split(trip_ids, [round(HELD_OUT_FRACTION * len(trip_ids))])
    held_out = stays[stays["utrip_id"].isin(held_out_ids)]
    is_final = ~held_out["utrip_id"].duplicated(keep="last")
    queries = held_out.assign(city_id=held_out["city_id"].where(~is_final, 0), is_final=is_final)
    return stays[stays["utrip_id"].isin(training_ids)], queries, held_out


def train_variants(tables, settings, device):
    def train(changes):
        sources = [open_source(table, STAYS) for table in tables]
        return fit_sources(sources, settings.replace_values(changes), LocalExecutor(device=device))

    basic_network = {"features": False, "examples": "final"}
    yield "Basic", train({"network": basic_network, "fine_tune_epochs": 0, "popularity": 0})
    yield "+ data", train({"network": {"features": False}, "popularity": 0})
    ensemble = train({"members": 5})
    emde = ensemble.generator.emde
    single = replace(ensemble, generator=replace(ensemble.generator, emde=replace(emde, members=emde.members[:1])))
    yield "+ features", replace(single, settings=single.settings.replace_values({"popularity": 0}))
    yield "+ popularity", single
    yield "+ ensemble of 5", ensemble


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=96, help="The width of the layers.")
    parser.add_argument("--depth", type=int, default=4, help="Partitions for each of the two Cleora embeddings.")
    parser.add_argument("--trips", type=int, default=20_000)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    paper = PRESETS["paper"]
    # Adam's best learning rate grows as the layers narrow.
    learning_rate = paper.loop.learning_rate * (paper.network.hidden / arguments.hidden) ** 0.5
    settings = paper.replace_values(
        {
            "sketches": {"directed_depth": arguments.depth, "random_depth": 2 * arguments.depth},
            "network": {"hidden": arguments.hidden},
            "loop": {"learning_rate": learning_rate},
        }
    )
    training, queries, held_out = split_trips(arguments.trips)
    truth = GroundTruth.from_stays(open_source(held_out, STAYS).read(), "held-out trips")
    rows = [["Variant", "Top 4", "Cases"]]
    for name, model in train_variants([training, queries], settings, arguments.device):
        metrics = score_submission(model.move_to_device(arguments.device).predict(queries), truth, name)
        rows.append([name, metrics["methods"]["submission"]["hit_rate_at_4"], metrics["cases"]])
        print(*rows[-1], flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
