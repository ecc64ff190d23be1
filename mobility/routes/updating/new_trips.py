"""Trains a route model further on new trips, while the weight of its earlier trips decays."""

import logging
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobility.errors import InputError
from mobility.execution.executor import Executor
from mobility.execution.partitions import Partitions
from mobility.routes.model import RouteModel
from mobility.routes.settings import RouteSettings
from mobility.routes.training.components import continue_training
from mobility.routes.travel_time.traffic import update_traffic
from mobility.routes.travel_time.training import fit_travel_times
from mobility.routes.trips import Trips

DEFAULT_HALF_LIFE_DAYS = 180.0
_DAY_S = 86_400
# Whatever the gap, the old model still describes the roads that the new trips do not use.
_MIN_RETENTION = 0.01
logger = logging.getLogger(__name__)


def learn_from_trips(
    model: RouteModel, trips: Partitions[Trips], settings: RouteSettings, executor: Executor, half_life_days: float
) -> tuple[RouteModel, dict[str, Any]]:
    """The new model, and what its manifest records of the trips. Their times are on the model's clock.

    Trips that the model has already learned from are skipped. Raises InputError if that is all of them.
    """
    given_count = trips.reduce(_count_trips, None)
    trips = trips.map(_remove_known_trips, model.usage.trip_keys)
    start_s = np.concatenate(trips.collect(lambda _, part: part.start_s))
    if not len(start_s):
        raise InputError(f"The model has already learned from all {given_count:,} of these trips. Give new ones.")
    known_s = start_s[np.isfinite(start_s)]
    median_s = float(np.median(known_s)) if len(known_s) else None
    retention = compute_retention(model.manifest, median_s, half_life_days)
    skipped = f", without {given_count - len(start_s):,} already learned" if given_count > len(start_s) else ""
    logger.info(f"Learning from {len(start_s):,} trips{skipped}. Earlier trips keep {retention:.1%} of their weight")

    network, time_zone = model.network, model.manifest.get("time_zone")
    travel_times, duration_model = fit_travel_times(
        network, trips, time_zone, executor, previous=(model.travel_times, model.duration_model), decay=retention
    )
    traffic = update_traffic(network, model.traffic, trips, time_zone, retention)
    model = replace(model, traffic=traffic, travel_times=travel_times, duration_model=duration_model)
    record = {
        "learned": len(start_s),
        "already_learned": given_count - len(start_s),
        "median_start_s": median_s,
        "retention": retention,
    }
    return continue_training(model, trips, settings, executor, retention), record


def compute_retention(manifest: dict[str, Any], median_start_s: float | None, half_life_days: float) -> float:
    """The factor on the weight of earlier trips, for the time since the model last learned from trips.

    That time is measured between the trips' dates, by medians, which one wrong date cannot move. Where either side has
    no dates, it is the whole days since the model was trained or updated.
    """
    provenance = manifest["provenance"]
    medians_s = [update.get("trips", {}).get("median_start_s") for update in manifest.get("updates", ())]
    previous_s = max(filter(None, medians_s), default=None)
    if previous_s is None and provenance["data_end"]:
        previous_s = datetime.fromisoformat(provenance["data_end"]).timestamp()
    if previous_s is None or median_start_s is None:
        age_days = float((datetime.now(UTC) - datetime.fromisoformat(provenance["trained_at"])).days)
    else:
        age_days = (median_start_s - previous_s) / _DAY_S
    return max(float(0.5 ** (max(age_days, 0) / half_life_days)), _MIN_RETENTION)


def _count_trips(_: None, trips: Trips) -> int:
    return len(trips)


def _remove_known_trips(known_keys: NDArray[np.uint64], trips: Trips) -> Trips:
    return trips.take(np.flatnonzero(~np.isin(trips.keys, known_keys)))
