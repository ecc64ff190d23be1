"""Accuracy with personal history, on New York's check-ins and on San Francisco's cabs.

python -m benchmarks.destinations_personal nyc|sf [--split valid] [--data DIR] [--out DIR]
"""

import argparse
from pathlib import Path

import pandas as pd

import mobility
from benchmarks.measuring import DATA
from mobility.cli.display import print_table
from mobility.reports.destinations import build_method_rows

SPLITS = ("train", "valid", "test")


def read_checkins(data: Path) -> dict[str, pd.DataFrame]:
    return {name: pd.read_parquet(data / "nyc" / f"{name}.parquet") for name in SPLITS}


def select_standard_cases(train: pd.DataFrame, stays: pd.DataFrame) -> pd.DataFrame:
    """The trips whose last check-in has a user and a venue that occur among the training targets, as STHGCN selects."""
    targets, last_stays = train[train["utrip_id"].duplicated()], stays.groupby("utrip_id").tail(1)
    is_known = last_stays["user_id"].isin(targets["user_id"]) & last_stays["city_id"].isin(targets["city_id"])
    return stays[stays["utrip_id"].isin(last_stays["utrip_id"][is_known])]


def read_cab_stays(data: Path) -> dict[str, pd.DataFrame]:
    """Each ride is a trip of two stays with coordinates: the pick-up and the drop-off."""
    endpoints, splits = pd.read_parquet(data / "sf" / "endpoints.parquet"), {}
    for name in SPLITS:
        times = pd.read_parquet(data / "sf/routes" / f"{name}.parquet", columns=["trip_id", "start_time", "end_time"])
        rides = times.merge(endpoints, on="trip_id")
        columns = ["utrip_id", "user_id", "checkin", "lon", "lat"]
        splits[name] = pd.concat(
            rides[["trip_id", "vehicle_id", time, f"{end}_lon", f"{end}_lat"]].set_axis(columns, axis=1)
            for time, end in (("start_time", "origin"), ("end_time", "destination"))
        ).sort_values(["utrip_id", "checkin"], ignore_index=True)
    return splits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["nyc", "sf"])
    parser.add_argument("--split", choices=SPLITS[1:], default="test")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--out", type=Path, help="Keep the model in this directory, and reuse one that is there.")
    arguments = parser.parse_args()
    splits = (read_checkins if arguments.name == "nyc" else read_cab_stays)(arguments.data)
    if arguments.out and arguments.out.exists():
        model = mobility.DestinationModel.load(arguments.out)
    else:
        model = mobility.train_destination_model(splits["train"])
        if arguments.out:
            model.save(arguments.out)
    stays, histories = splits[arguments.split], {"all earlier stays": pd.concat(splits.values(), ignore_index=True)}
    if arguments.name == "nyc":
        stays, histories["the training file"] = select_standard_cases(splits["train"], stays), splits["train"]
    else:
        print("The drop-off's time reveals the ride's length, so only methods without target features apply.")
    for name, history in histories.items():
        metrics = mobility.evaluate_destination_model(model, stays, history=history)
        errors = {method: round(each["error"], 1) for method, each in metrics["calibration"].items()}
        print(f"{metrics['cases']:,} cases, with {name} as history. Calibration error: {errors}")
        print_table(build_method_rows(metrics))


if __name__ == "__main__":
    main()
