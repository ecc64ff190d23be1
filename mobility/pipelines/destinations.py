"""Trains, applies and scores destination models, from files to files."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from mobility.destinations.evaluation import (
    GroundTruth,
    ModelMetrics,
    SubmissionMetrics,
    TargetSelection,
    compute_target_ranks,
    score_submission,
    summarize_ranks,
)
from mobility.destinations.examples import add_row_numbers
from mobility.destinations.history import HistoryIndex
from mobility.destinations.loading import PARTITION_ROWS, StayPartitions, build_training_examples, has_city_ids
from mobility.destinations.model import DestinationModel
from mobility.destinations.settings import PRESETS, DestinationSettings, UpdateSettings
from mobility.destinations.training import fit_destination_model
from mobility.destinations.updating import continue_training, require_trainable
from mobility.errors import EmptyResultError, InputError
from mobility.execution.executor import DeviceLoader, Executor
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.reports.destinations import render_model_report, render_submission_report
from mobility.reports.page import write_evaluation
from mobility.runtime.inputs import DataSource, open_source
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import Location, PathLike
from mobility.storage.step_cache import StepCache
from mobility.tables.schemas import Schema
from mobility.tables.source import Source, read_table
from mobility.tables.stays import STAYS, SUBMISSION
from mobility.tables.writers import Output

type TripTransform = Callable[[pa.Table], pa.Table]


def map_trips(executor: Executor, source: Source, transform: TripTransform | DeviceLoader[TripTransform]) -> pa.Table:
    """Applies `transform` to the numbered stays of whole trips. A result that has `trip_row` is sorted by it."""
    tables = list(executor.map_groups(source, ["utrip_id"], partial(_transform_trips, source.name), transform))
    result = pa.concat_tables([table for table in tables if table.num_rows] or tables[:1]).combine_chunks()
    if len(tables) == 1 or "trip_row" not in result.column_names:
        return result
    return result.take(np.argsort(result["trip_row"].to_numpy(), kind="stable"))


def _transform_trips(source_name: str, transform: TripTransform, stays: pa.Table) -> pa.Table:
    return transform(add_row_numbers(stays, source_name))


def train_destination_model(
    stays: DataSource,
    *,
    unlabelled: DataSource | None = None,
    preset: Literal["default", "paper"] = "default",
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    gpus: float | None = None,
    address: str | None = None,
) -> DestinationModel:
    """Trains the model that `destinations train` would, and returns it unsaved.

    `unlabelled` holds incomplete trips, whose known stays are used too. `settings` overrides those of `preset`, as in
    `{"sequence": {"hidden": 64}}`. Raises InputError if a table or a setting is invalid, or no trip has two stays.
    """
    if preset not in PRESETS:
        raise InputError(f"Invalid `preset` {preset!r}: expected one of {', '.join(PRESETS)}.")
    resolved_settings = PRESETS[preset].replace_values(settings or {}, "`settings`")
    sources = [open_source(data, STAYS) for data in (stays, unlabelled) if data is not None]
    return _train_on_sources(sources, resolved_settings, ComputeOptions(address, workers, gpus))


def train_destinations(
    stays: PathLike,
    out: PathLike,
    settings: DestinationSettings,
    compute: ComputeOptions,
    unlabelled: PathLike | None = None,
) -> DestinationModel:
    """Trains and saves a model. `unlabelled` holds incomplete trips, whose known stays are used for training too."""
    with open_job_output(out, "model", [stays, unlabelled], compute) as output:
        sources = [Source.open(path, STAYS) for path in (stays, unlabelled) if path is not None]
        save_bad_rows_when_read(output, *sources)
        model = _train_on_sources(sources, settings, compute, output.step_cache)
        model.write_files(output.path)
    return model


def _train_on_sources(
    sources: Sequence[Source],
    settings: DestinationSettings,
    compute: ComputeOptions,
    step_cache: StepCache | None = None,
) -> DestinationModel:
    row_count = sum(source.row_count for source in sources)
    with open_executor(compute, Workload.DESTINATION_TRAINING, row_count, step_cache) as executor:
        model = fit_sources(sources, settings, executor)
        executor.record_metrics(model.metadata["metrics"])
    return model


def fit_sources(sources: Sequence[Source], settings: DestinationSettings, executor: Executor) -> DestinationModel:
    """The first of `sources` holds complete trips, and any other unlabelled ones."""
    stays = _load_stays(sources, executor)
    cell_resolution = None if has_city_ids(stays[0].partitions) else settings.cell_resolution
    examples = build_training_examples(stays, cell_resolution)
    del stays
    return fit_destination_model(examples, settings, executor, cell_resolution)


def _load_stays(sources: Sequence[Source], executor: Executor) -> list[StayPartitions]:
    return [
        StayPartitions(
            executor.load_groups(source, ["utrip_id"], _number_stays, source.name, PARTITION_ROWS), not index
        )
        for index, source in enumerate(sources)
    ]


def _number_stays(source_name: str, stays: pa.Table) -> pa.Table:
    return add_row_numbers(stays, source_name)


def update_destination_model(
    model: DestinationModel,
    stays: DataSource,
    *,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    gpus: float | None = None,
    address: str | None = None,
) -> DestinationModel:
    """What `destinations update` does: returns an unsaved copy of `model` that has also learned from `stays`.

    `settings` overrides the model's `update` settings, as in `{"epochs": 3}`. Raises InputError if the model was
    trained by release 0.3 or earlier, or no trip has two stays.
    """
    update_settings = model.settings.update.replace_values(settings or {}, "`settings`")
    require_trainable(model)
    return _update_from_source(
        model, open_source(stays, model.stay_schema), update_settings, ComputeOptions(address, workers, gpus)
    )


def update_destinations(
    model: PathLike,
    stays: PathLike,
    out: PathLike,
    build_settings: Callable[[UpdateSettings], UpdateSettings],
    compute: ComputeOptions,
) -> DestinationModel:
    """Updates and saves a model. `build_settings` receives the model's own `update` settings."""
    with open_job_output(out, "model", [stays, model], compute) as output:
        previous, source, _ = _load_inputs(model, stays, None, output)
        require_trainable(previous)
        settings = build_settings(previous.settings.update)
        updated = _update_from_source(previous, source, settings, compute, output.step_cache)
        updated.write_files(output.path)
    return updated


def _update_from_source(
    model: DestinationModel,
    source: Source,
    settings: UpdateSettings,
    compute: ComputeOptions,
    step_cache: StepCache | None = None,
) -> DestinationModel:
    with open_executor(compute, Workload.DESTINATION_TRAINING, source.row_count, step_cache) as executor:
        return continue_training(model, _load_stays([source], executor), settings, executor)


def predict_destinations(
    model: PathLike,
    stays: PathLike,
    out: PathLike,
    compute: ComputeOptions,
    *,
    top: int = 4,
    scores: bool = False,
    history: PathLike | None = None,
) -> int:
    """Writes one row per trip, in order of first appearance, and returns the row count.

    Raises EmptyResultError, and keeps any previous output, if `stays` has no trip.
    """
    with open_job_output(out, "table", [stays, model, history], compute) as output:
        loaded_model, source, history_index = _load_inputs(model, stays, history, output)
        load_predictor = partial(_load_predictor, loaded_model, top, scores, history_index)
        predict = DeviceLoader(load_predictor) if compute.gpus else load_predictor("cpu")
        with open_executor(compute, Workload.DESTINATION_PREDICTION, source.row_count, output.step_cache) as executor:
            predictions = map_trips(executor, source, predict).drop_columns("trip_row")
        if not predictions.num_rows:
            raise EmptyResultError(f"{source.name} has no valid stay, so no trip was predicted. {out} is unchanged.")
        output.write([predictions])
    return predictions.num_rows


def _load_predictor(
    model: DestinationModel, top: int, scores: bool, history: HistoryIndex | None, device: str
) -> TripTransform:
    return partial(model.move_to_device(device).predict_conformed, top=top, scores=scores, history=history)


def evaluate_destination_model(
    model: DestinationModel,
    stays: DataSource,
    *,
    targets: TargetSelection = "last",
    truth: DataSource | None = None,
    history: DataSource | None = None,
    workers: int | None = None,
    address: str | None = None,
) -> ModelMetrics:
    """Scores `model` on `stays`, and returns the dictionary that `destinations evaluate` writes to metrics.json.

    `targets` is `last`, for each trip's last stay, or `all`. `truth` fills in concealed last stays, and `history` is as
    in `predict`. Raises InputError if a table is invalid or has no target.
    """
    if targets not in ("last", "all"):
        raise InputError(f"Invalid `targets` {targets!r}: expected 'last' or 'all'.")
    source, ground_truth, history_index = open_source(stays, model.stay_schema), None, None
    if truth is not None:
        ground_truth = GroundTruth.from_stays(open_source(truth, model.stay_schema).read(), "`truth`")
    if history is not None:
        history_index = model.index_history(open_source(history, model.stay_schema).read())
    return _evaluate_source(model, source, targets, ground_truth, history_index, ComputeOptions(address, workers))


def evaluate_destinations(
    model: PathLike,
    stays: PathLike,
    out: PathLike,
    compute: ComputeOptions,
    *,
    targets: TargetSelection,
    truth: PathLike | None = None,
    history: PathLike | None = None,
) -> ModelMetrics:
    """Writes metrics.json and report.html, and returns the metrics. `truth` fills in concealed last stays."""
    with open_job_output(out, "report", [model, stays, truth, history], compute) as output:
        loaded_model, source, history_index = _load_inputs(model, stays, history, output)
        ground_truth = None if truth is None else _read_truth(truth, loaded_model.stay_schema)
        metrics = _evaluate_source(
            loaded_model, source, targets, ground_truth, history_index, compute, output.step_cache
        )
        write_evaluation(
            output.path, dict(metrics), render_model_report(loaded_model, metrics, Location.from_path(stays).name)
        )
    return metrics


def _evaluate_source(
    model: DestinationModel,
    source: Source,
    targets: TargetSelection,
    truth: GroundTruth | None,
    history: HistoryIndex | None,
    compute: ComputeOptions,
    step_cache: StepCache | None = None,
) -> ModelMetrics:
    compute_ranks = partial(compute_target_ranks, model, targets=targets, truth=truth, history=history)
    with open_executor(compute, Workload.DESTINATION_EVALUATION, source.row_count, step_cache) as executor:
        ranks = map_trips(executor, source, compute_ranks)
    if not ranks.num_rows:
        raise EmptyResultError(
            f"{source.name} has no trip with a known city after its first stay"
            f"{' and at its end' if targets == 'last' else ''}. If the last cities are concealed, give --truth."
        )
    metrics = summarize_ranks(ranks)
    metrics["targets"] = targets
    return metrics


def _load_inputs(
    model_path: PathLike, stays: PathLike, history: PathLike | None, output: Output
) -> tuple[DestinationModel, Source, HistoryIndex | None]:
    """Loads the model, opens the stays, indexes the history, and saves the bad rows of both tables beside `output`."""
    model = DestinationModel.load(model_path)
    source = Source.open(stays, model.stay_schema)
    history_source = None if history is None else Source.open(history, model.stay_schema)
    save_bad_rows_when_read(output, source, history_source)
    if history_source is None:
        return model, source, None
    return model, source, model.index_history(history_source.read(), history_source.name)


def evaluate_submission(submission: PathLike, truth: PathLike, out: PathLike | None) -> SubmissionMetrics:
    """Scores predicted destinations against the last stay of each trip in `truth`."""
    metrics = score_submission(
        read_table(submission, SUBMISSION), _read_truth(truth), str(Location.from_path(submission))
    )
    if out is not None:
        with open_job_output(out, "report", [submission, truth], ComputeOptions(address="local")) as output:
            write_evaluation(
                output.path, dict(metrics), render_submission_report(metrics, Location.from_path(submission).name)
            )
    return metrics


def _read_truth(path: PathLike, schema: Schema = STAYS) -> GroundTruth:
    return GroundTruth.from_stays(read_table(path, schema), str(Location.from_path(path)))
