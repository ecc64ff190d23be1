"""`routes train`"""

import logging
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mobility.execution.executor import Executor
from mobility.execution.partitions import Partitions
from mobility.matching.matcher import Matcher
from mobility.network.graph import Network
from mobility.network.io import read_network
from mobility.network.profiles import ProfileName
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.pipelines.recover import RecoveryRun
from mobility.routes.model import RouteModel
from mobility.routes.settings import RouteSettings
from mobility.routes.training.stages import train_route_model
from mobility.routes.training.trip_partitions import PARTITION_TRIP_COUNT, find_time_range_s
from mobility.routes.travel_time.local_time import align_times
from mobility.routes.trips import (
    MIN_TRIP_COUNT,
    TRAINING_STATUSES,
    Trips,
    count_statuses,
    format_counts,
    get_routes_schema,
    get_routes_time_zone,
    validate_routes,
)
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import PathLike
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import GPS
from mobility.tables.source import Source
from mobility.tables.time_zones import get_time_zone

logger = logging.getLogger(__name__)


class LoadedTrips(NamedTuple):
    partitions: Partitions[Trips]
    # For the manifest's `inputs`: the statuses of the `routes` and, if they were matched, the counts of `gps`.
    counts: dict[str, Any]
    time_zone: str | None

    def align_to(self, time_zone: str | None) -> Partitions[Trips]:
        """The trips on the clock of a model in `time_zone`. Raises the error of `align_times`."""
        align_times(find_time_range_s(self.partitions), self.time_zone, time_zone)
        return self.partitions.map(_shift_trips, (self.time_zone, time_zone))


def train_routes(
    network_path: PathLike,
    trips_path: PathLike,
    out: PathLike,
    settings: RouteSettings,
    compute: ComputeOptions,
    *,
    from_gps: bool = False,
    valid_path: PathLike | None = None,
    profile: ProfileName | None = None,
) -> RouteModel:
    """Trains and saves a model. With `from_gps`, `trips_path` holds fixes, which are matched to the network first."""
    with open_job_output(out, "model", [network_path, trips_path, valid_path], compute) as output:
        network = read_network(network_path, profile=profile)
        schema = get_routes_schema(network)
        source = Source.open(trips_path, GPS if from_gps else schema)
        valid_source = None if valid_path is None else Source.open(valid_path, schema)
        save_bad_rows_when_read(output, source, valid_source)
        with open_executor(compute, Workload.ROUTE_TRAINING, source.row_count, output.step_cache) as executor:
            model = fit_route_model(network, source, valid_source, settings, executor, from_gps=from_gps)
        model.write_files(output.path)
    return model


def fit_route_model(
    network: Network,
    source: Source,
    valid_source: Source | None,
    settings: RouteSettings,
    executor: Executor,
    *,
    from_gps: bool = False,
) -> RouteModel:
    min_count = MIN_TRIP_COUNT if valid_source is None else 1
    trips, inputs, time_zone = read_trips(network, source, settings, executor, from_gps=from_gps, min_count=min_count)
    valid = None
    if valid_source is not None:
        loaded = read_trips(network, valid_source, settings, executor)
        inputs["valid"] = loaded.counts["routes"]
        valid = loaded.align_to(time_zone) if np.isfinite(find_time_range_s(trips)).any() else loaded.partitions
    model = train_route_model(network, trips, valid, settings, executor, time_zone=time_zone)
    model.manifest["inputs"] = inputs
    executor.record_metrics(model.manifest["metrics"])
    return model


def read_trips(
    network: Network,
    source: Source,
    settings: RouteSettings,
    executor: Executor,
    *,
    from_gps: bool = False,
    min_count: int = 1,
) -> LoadedTrips:
    """The usable routes. Raises the errors of `count_statuses`, and with `from_gps` those of recovery."""
    validate, counts = partial(validate_routes, min_edges=settings.min_edges), dict[str, Any]()
    if from_gps:
        logger.info(f"Matching {source.row_count:,} fixes to the network")
        run = RecoveryRun(source, Matcher(network), executor)
        recovered = run.load_routes(partial(conform_table, schema=get_routes_schema(network)))
        tables = recovered.map(validate, network)
        counts["gps"] = run.summary.compute_counts(network)
        for warning in counts["gps"]["warnings"]:
            logger.warning(warning)
    else:
        tables = executor.load_batches(source, validate, network, PARTITION_TRIP_COUNT)
    statuses = np.concatenate(tables.collect(lambda _, table: table["status"].to_numpy()))
    counts["routes"] = count_statuses(statuses, source.name, TRAINING_STATUSES, min_count)
    suffix = ""
    if counts["routes"]["has_loop"] + counts["routes"]["forbidden_turn"]:
        suffix = ". Routes are split at loops and forbidden turns"
        if settings.loops == "cut":
            suffix = ". Loops are removed, and routes are split at forbidden turns"
    logger.info(f"Routes from {source.name}: {format_counts(counts['routes'])}{suffix}")
    time_zone = get_time_zone(source.types, "time") if from_gps else get_routes_time_zone(source.types)
    return LoadedTrips(tables.map(_convert_to_trips), counts, time_zone)


def _convert_to_trips(_: None, validated: pa.Table) -> Trips:
    return Trips.from_table(validated, TRAINING_STATUSES)


def _shift_trips(zones: tuple[str | None, str | None], trips: Trips) -> Trips:
    return trips.shift_to(align_times(trips.start_s, *zones))
