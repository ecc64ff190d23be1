"""`routes evaluate`"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from mobility.execution.executor import Executor
from mobility.pipelines.observations import read_observations
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.pipelines.recovery_evaluation import DEFAULT_INTERVALS_S, evaluate_recovery_sample
from mobility.progress import report_progress
from mobility.reports.page import Cell, render_page, write_evaluation
from mobility.reports.routes import SAMPLE_COUNT, render_route_report
from mobility.routes.evaluation.comparison import Baseline, score_baseline, summarize_comparison
from mobility.routes.evaluation.scores import score_trips, summarize_scores
from mobility.routes.model import RouteModel
from mobility.routes.travel_time.evaluation import score_travel_times, summarize_travel_times
from mobility.routes.trips import (
    EVALUATED_STATUSES,
    RouteStatus,
    Trips,
    count_statuses,
    get_routes_schema,
    get_routes_time_zone,
    validate_routes,
)
from mobility.runtime.inputs import DataSource, open_source
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import Location, PathLike
from mobility.tables.conformance import TableSource
from mobility.tables.schemas import GPS
from mobility.tables.source import Source

_BATCH_ROWS = 20_000
# Every model is scored on the same trips, whatever it was trained on.
_MIN_EDGES = 2


class _Models(NamedTuple):
    model: RouteModel
    # `model` with the observations, or `model` itself.
    observed_model: RouteModel
    baseline: Baseline | None


def evaluate_route_model(
    model: RouteModel,
    routes: DataSource,
    *,
    baseline: RouteModel | None = None,
    observations: TableSource | None = None,
    workers: int | None = None,
    address: str | None = None,
) -> dict[str, Any]:
    """Scores `model` on driven `routes` of its network, and returns what `routes evaluate` writes to metrics.json.

    `baseline` is another model to compare with, on this or another version of the network. `observations` are timed
    routes, of which each trip sees those known before it. Raises InputError if the routes are of another network, or
    none is usable.
    """
    observed_model = model if observations is None else model.observe(observations)
    source = open_source(routes, get_routes_schema(model.network))
    with open_executor(ComputeOptions(address, workers), Workload.ROUTE_EVALUATION, source.row_count) as executor:
        return _compute_metrics(model, observed_model, baseline, source, executor)


def evaluate_routes(
    model_path: PathLike,
    routes: PathLike,
    out: PathLike,
    compute: ComputeOptions,
    subject: str | None = None,
    *,
    baseline_path: PathLike | None = None,
    observations_path: PathLike | None = None,
) -> dict[str, Any]:
    """Writes metrics.json and report.html, which describes the trips as `subject`, and returns the metrics."""
    with open_job_output(out, "report", [model_path, routes, baseline_path, observations_path], compute) as output:
        model = RouteModel.load(model_path)
        baseline = None if baseline_path is None else RouteModel.load(baseline_path)
        source = Source.open(routes, get_routes_schema(model.network))
        save_bad_rows_when_read(output, source)
        with open_executor(compute, Workload.ROUTE_EVALUATION, source.row_count, output.step_cache) as executor:
            observed_model = read_observations(model, observations_path, executor)
            metrics = _compute_metrics(model, observed_model, baseline, source, executor)
        trip_batches = (
            Trips.from_table(validate_routes(model.network, table, _MIN_EDGES)) for table in source.iter_batches()
        )
        samples = next(filter(len, trip_batches)).sample(SAMPLE_COUNT)
        report = render_route_report(
            model, metrics, samples, subject or f"Routes from {Location.from_path(routes).name}"
        )
        write_evaluation(output.path, metrics, report)
    return metrics


def evaluate_recovery(
    model_path: PathLike, gps: PathLike, routes: PathLike | None, intervals_s: Sequence[float] | None, out: PathLike
) -> Sequence[Sequence[Cell]]:
    """Writes metrics.json and report.html for the recovery of thinned GPS, and returns the report's first table."""
    # A sample is scored, in this process.
    with open_job_output(out, "report", [model_path, gps, routes], ComputeOptions(address="local")) as output:
        model, gps_source = RouteModel.load(model_path), Source.open(gps, GPS)
        routes_source = None if routes is None else Source.open(routes, get_routes_schema(model.network))
        save_bad_rows_when_read(output, gps_source, routes_source)
        metrics, sections = evaluate_recovery_sample(
            model, gps_source, routes_source, intervals_s or DEFAULT_INTERVALS_S
        )
        write_evaluation(
            output.path,
            metrics,
            render_page("Recovery accuracy", f"GPS from {Location.from_path(gps).name}.", sections),
        )
    return sections[0].rows


def _compute_metrics(
    model: RouteModel, observed_model: RouteModel, baseline_model: RouteModel | None, source: Source, executor: Executor
) -> dict[str, Any]:
    logging.getLogger(__name__).info(f"Scoring the model and the baselines on {source.row_count:,} routes")
    baseline = None if baseline_model is None else Baseline.from_model(baseline_model, model.network)
    batches = executor.map_batches(source, _score_batch, _Models(model, observed_model, baseline), _BATCH_ROWS)
    scores = pa.concat_tables(report_progress(batches, "Routes scored", source.row_count))
    statuses = scores["status"].to_numpy()
    counts = count_statuses(statuses, source.name, EVALUATED_STATUSES, 1)
    scores = scores.filter(statuses == RouteStatus.OK)
    comparison = {} if baseline is None else {"baseline": summarize_comparison(baseline, scores)}
    return {"routes": counts, **summarize_scores(scores), **summarize_travel_times(scores), **comparison}


def _score_batch(models: _Models, routes: pa.Table) -> pa.Table:
    """Each route's status, and its scores if it is usable."""
    validated = validate_routes(models.model.network, routes, _MIN_EDGES)
    is_usable = validated["status"].to_numpy() == RouteStatus.OK
    trips, time_zone = Trips.from_table(validated), get_routes_time_zone(routes.schema)

    def align_trips(model: RouteModel) -> Trips:
        return trips.shift_to(model.align_times(trips.start_s, time_zone))

    own_trips = align_trips(models.model)
    scores = score_trips(models.model, own_trips)
    columns = score_travel_times(models.model, own_trips, models.observed_model)
    if models.baseline is not None:
        columns |= score_baseline(models.baseline, align_trips(models.baseline.model))
    for name, values in columns.items():
        scores = scores.append_column(name, pa.array(values))
    scores = scores.take(pa.array(is_usable.cumsum() - 1, mask=~is_usable))
    return scores.append_column("status", validated["status"])
