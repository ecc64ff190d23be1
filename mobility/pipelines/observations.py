"""Reads the `--observations` of a command."""

import logging

from mobility.execution.executor import Executor
from mobility.routes.model import RouteModel
from mobility.routes.travel_time.observations import Observations, apply_observations, sum_observations
from mobility.routes.trips import get_routes_schema
from mobility.storage.locations import PathLike
from mobility.tables.source import Source

_PARTITION_ROWS = 50_000


def read_observations(model: RouteModel, path: PathLike | None, executor: Executor) -> RouteModel:
    """`model.observe` for a file of any size, or `model` itself without one."""
    if path is None:
        return model
    source = Source.open(path, get_routes_schema(model.network))
    partitions = executor.load_batches(source, sum_observations, model, _PARTITION_ROWS)
    observations = partitions.reduce(_get_observations, None, Observations.merge)
    observed_model = apply_observations(model, observations, source.name)
    logging.getLogger(__name__).info(
        f"Observations from {source.name}: {observations.timed_trip_count:,} of {source.row_count:,} routes are usable"
    )
    return observed_model


def _get_observations(_: None, observations: Observations) -> Observations:
    return observations
