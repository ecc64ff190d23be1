"""`routes update`"""

import logging
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from mobility.errors import InputError, ModelFormatError
from mobility.kernels.arrays import FloatArray
from mobility.network.io import NetworkSource
from mobility.network.migration.fingerprint import get_network_fingerprint
from mobility.pipelines.migrate_routes import match_to_new_network
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.pipelines.route_training_api import open_training_executor, open_trip_source
from mobility.pipelines.train_routes import read_trips
from mobility.routes.model import RouteModel
from mobility.routes.settings import RouteSettings
from mobility.routes.training.trip_partitions import find_time_range_s
from mobility.routes.updating.new_network import move_to_network
from mobility.routes.updating.new_trips import DEFAULT_HALF_LIFE_DAYS, learn_from_trips
from mobility.runtime.inputs import DataSource
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import PathLike
from mobility.storage.provenance import build_provenance
from mobility.tables.writers import Output

logger = logging.getLogger(__name__)


def update_route_model(
    model: RouteModel,
    *,
    network: NetworkSource | None = None,
    routes: DataSource | None = None,
    gps: DataSource | None = None,
    half_life_days: float = DEFAULT_HALF_LIFE_DAYS,
    workers: int | None = None,
    gpus: float | None = None,
    address: str | None = None,
) -> RouteModel:
    """A new model: `model` moved to `network`, and then trained further on `routes` or `gps`. Either step is optional.

    Earlier trips lose half their weight in `half_life_days`. Raises InputError if `model` is from release 0.3.0 or
    earlier, `network` shares no road with it, or no trip is usable and new.
    """
    return _update_model(model, network, routes, gps, half_life_days, ComputeOptions(address, workers, gpus), None)


def write_updated_model(
    model_path: PathLike,
    network: PathLike | None,
    routes: PathLike | None,
    gps: PathLike | None,
    out: PathLike,
    half_life_days: float,
    compute: ComputeOptions,
) -> RouteModel:
    with open_job_output(out, "model", [model_path, network, routes, gps], compute) as output:
        model = _update_model(RouteModel.load(model_path), network, routes, gps, half_life_days, compute, output)
        model.write_files(output.path)
    return model


def _update_model(
    model: RouteModel,
    network: NetworkSource | None,
    routes: DataSource | None,
    gps: DataSource | None,
    half_life_days: float,
    compute: ComputeOptions,
    output: Output | None,
) -> RouteModel:
    if network is None and routes is None and gps is None:
        raise InputError("Nothing to update with. Give a new network, new routes or GPS, or both.")
    if not half_life_days > 0:
        raise InputError(f"Invalid half-life {half_life_days!r}: expected a positive number of days.")
    if model.trainable_state is None:
        raise ModelFormatError(
            "The model was trained by release 0.3.0 or earlier, which did not store what an update needs. Train it "
            "once more with `mobility routes train`; the new model can be updated."
        )
    started_at, settings = datetime.now(UTC), RouteSettings.model_validate(model.manifest["settings"])
    change = None if network is None else match_to_new_network(model.network, network)
    source = None
    if routes is not None or gps is not None:
        source = open_trip_source(model.network if change is None else change.new, routes, gps)
    if output is not None:
        save_bad_rows_when_read(output, source)
    record = dict[str, Any]()
    times_s: FloatArray = np.zeros(0)
    with open_training_executor(compute, source, None if output is None else output.step_cache) as executor:
        if change is not None:
            logger.info("Moving the model to the new network")
            model, retention = move_to_network(model, change, settings, executor)
            record["network"] = {
                "from": get_network_fingerprint(change.old),
                "edges": change.mapping.count_changes(),
                "retention": retention,
            }
        if source is not None:
            loaded = read_trips(model.network, source, settings, executor, from_gps=gps is not None)
            if "time_zone" not in model.manifest and np.isfinite(find_time_range_s(loaded.partitions)).any():
                model = replace(model, manifest=model.manifest | {"time_zone": loaded.time_zone})
            trips = loaded.align_to(model.manifest["time_zone"]) if "time_zone" in model.manifest else loaded.partitions
            model, record["trips"] = learn_from_trips(model, trips, settings, executor, half_life_days)
            record["inputs"], times_s = loaded.counts, find_time_range_s(trips)
    provenance = build_provenance(times_s, started_at, model.manifest["provenance"])
    updates = [*model.manifest.get("updates", ()), {"updated_at": provenance["trained_at"], **record}]
    return replace(model, manifest=model.manifest | {"provenance": provenance, "updates": updates})
