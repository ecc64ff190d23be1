"""`mobility destinations ...`"""

from typing import Annotated, Literal

import typer
from typer import Argument, Option

from mobility.cli.options import (
    Address,
    FlagsOnlyConfig,
    ReadFlags,
    TableOutput,
    TrainingFlags,
    Workers,
    expand_option_groups,
)
from mobility.errors import InputError

app = typer.Typer(description="Train, update, apply and evaluate next-destination models.", no_args_is_help=True)

_MODEL_HELP = "The directory that `train` wrote."
_STAYS_HELP = "Stays: utrip_id, and city_id or lon and lat. Optional: category and Booking.com's other columns."
_add_read_options = expand_option_groups(exclude=("interval_s",))
_History = Annotated[
    str | None,
    Option(
        metavar="STAYS", description="Stays with user_id. A trip uses its user's earlier ones. May be the --stays file."
    ),
]


@app.command(name="train")
@_add_read_options
def run_training(
    read_flags: ReadFlags,
    training_flags: TrainingFlags,
    stays: Annotated[str, Option(description=_STAYS_HELP)],
    out: Annotated[str, Option(metavar="MODEL", description="The model's directory.")],
    unlabelled: Annotated[
        str | None,
        Option(description="More training trips, whose last stays are unknown, such as Booking.com's test set."),
    ] = None,
    preset: Annotated[
        Literal["default", "paper"], Option(description="`paper` is the published model, which needs about 14 GB.")
    ] = "default",
    members: Annotated[
        int | None, Option(ge=1, description="EMDE networks in the ensemble. Default: sized to the data.")
    ] = None,
) -> None:
    """Train a next-destination model."""
    from mobility.destinations.settings import PRESETS

    flags = {"members": members, "sequence": {"loop": {"epochs": training_flags.epochs}}}
    settings = training_flags.build_settings(PRESETS[preset], flags)

    from mobility.pipelines.destinations import train_destinations
    from mobility.storage.locations import Location

    compute = training_flags.compute
    model = train_destinations(
        read_flags.build_input(stays), out, settings, compute, read_flags.build_optional_input(unlabelled)
    )
    city_count = len(model.city_ids)
    print(f"Wrote {Location.from_path(out)}: a model of {city_count:,} cities, from {model.metadata['stays']:,} stays.")


@app.command(name="update")
@_add_read_options
def run_update(
    read_flags: ReadFlags,
    training_flags: TrainingFlags,
    model: Annotated[str, Argument(description=_MODEL_HELP)],
    stays: Annotated[str, Option(description=f"{_STAYS_HELP} Only trips that the model has not learned from.")],
    out: Annotated[str, Option(metavar="NEW_MODEL", description="The new model's directory.")],
) -> None:
    """Continue training a model on new stays, which may be in new cities."""
    from mobility.pipelines.destinations import update_destinations
    from mobility.storage.locations import Location

    flags = {"epochs": training_flags.epochs, "seed": training_flags.seed}
    updated = update_destinations(
        model,
        read_flags.build_input(stays),
        out,
        lambda settings: settings.apply_config(training_flags.config, flags),
        training_flags.compute,
    )
    city_count, stay_count = len(updated.city_ids), updated.metadata["stays"]
    print(f"Wrote {Location.from_path(out)}: a model of {city_count:,} cities, from {stay_count:,} stays.")


@app.command(name="predict")
@_add_read_options
def run_prediction(
    read_flags: ReadFlags,
    model: Annotated[str, Argument(description=_MODEL_HELP)],
    stays: Annotated[str, Option(description=f"{_STAYS_HELP} A last stay with no city describes the one to predict.")],
    out: TableOutput,
    top: Annotated[int, Option(ge=1, description="The number of cities for each trip.")] = 4,
    scores: Annotated[bool, Option("--scores", description="Add score_1, score_2 ... beside the cities.")] = False,
    history: _History = None,
    config: FlagsOnlyConfig = None,
    workers: Workers = None,
    gpus: Annotated[float | None, Option(ge=0, description="GPUs for each worker. Default: none.")] = None,
    address: Address = None,
) -> None:
    """Predict the most likely next cities of each trip."""
    from mobility.pipelines.destinations import predict_destinations
    from mobility.runtime.session import ComputeOptions
    from mobility.storage.locations import Location

    trip_count = predict_destinations(
        model,
        read_flags.build_input(stays),
        out,
        ComputeOptions(address, workers, gpus),
        top=top,
        scores=scores,
        history=read_flags.build_optional_input(history),
    )
    print(f"Wrote {Location.from_path(out)}: {trip_count:,} trips.")


@app.command(name="evaluate")
@_add_read_options
def run_evaluation(
    read_flags: ReadFlags,
    model: Annotated[str | None, Argument(description=_MODEL_HELP)] = None,
    stays: Annotated[str | None, Option(description=_STAYS_HELP)] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", description="The directory for metrics.json and report.html.")
    ] = None,
    targets: Annotated[
        Literal["last", "all"], Option(description="Predict each trip's last stay, or every stay after its first.")
    ] = "last",
    truth: Annotated[str | None, Option(description="The concealed last cities: utrip_id and city_id.")] = None,
    submission: Annotated[
        str | None, Option(description="Predicted destinations to score, instead of a model.")
    ] = None,
    history: _History = None,
    config: FlagsOnlyConfig = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Compare a model with baselines, or a submission file with the ground truth."""
    from mobility.cli.display import print_table
    from mobility.destinations.evaluation import GroupMetrics
    from mobility.pipelines.destinations import evaluate_destinations, evaluate_submission
    from mobility.reports.destinations import build_method_rows
    from mobility.runtime.session import ComputeOptions
    from mobility.storage.locations import Location

    metrics: GroupMetrics
    if submission is not None and model is None and history is None and (truth_path := truth or stays):
        metrics = submission_metrics = evaluate_submission(submission, read_flags.build_input(truth_path), out)
        print_table(build_method_rows(metrics))
        if (score := metrics["methods"]["submission"].get("hit_rate_at_4")) is not None:
            print(f"Booking.com's score, Top 4 as a fraction: {score / 100:.4f}")
        if missing_count := submission_metrics["missing_trips"]:
            print(f"The submission lacks {missing_count:,} trips, which count as misses.")
    elif submission is None and model and stays and out:
        metrics = evaluate_destinations(
            model,
            read_flags.build_input(stays),
            out,
            ComputeOptions(address, workers),
            targets=targets,
            truth=read_flags.build_other_input(truth),
            history=read_flags.build_optional_input(history),
        )
        print_table(build_method_rows(metrics))
    else:
        raise InputError(
            "Give either MODEL with --stays, --out and optionally --history, or --submission with --truth."
        )
    print(f"{metrics['cases']:,} cases." + (f" Report: {Location.from_path(out) / 'report.html'}" if out else ""))
