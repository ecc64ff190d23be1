"""The stages from trips to a route model. The executor's tasks do all work that grows with the trips."""

import logging
import math
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from mobility.execution.executor import Executor
from mobility.execution.local import LocalExecutor
from mobility.execution.partitions import Broadcast, Partitions
from mobility.network.graph import Network
from mobility.routes.evaluation.scores import average_scores, score_trips
from mobility.routes.model import RouteModel
from mobility.routes.search.candidates import DEFAULT_ENDPOINT_WEIGHTS
from mobility.routes.search.scoring import NETWORK_ALONE, Blend
from mobility.routes.settings import RouteSettings
from mobility.routes.training.blend import select_blend
from mobility.routes.training.calibration import fit_calibration
from mobility.routes.training.components import ComponentTrainer, Evidence, limit_epochs
from mobility.routes.training.endpoint_weights import (
    average_lateral_offsets_m,
    learn_endpoint_weights,
    sum_lateral_offsets,
)
from mobility.routes.training.state import TrainableState
from mobility.routes.training.trip_partitions import (
    count_trips,
    find_time_range_s,
    prepare_trips,
    sample_trips,
    split_partitions_by_time,
    store_trips,
    sum_usage,
)
from mobility.routes.training.turn_costs import STEP_COUNT, CostSchedule
from mobility.routes.travel_time.traffic import Traffic, fit_traffic, update_traffic
from mobility.routes.travel_time.training import fit_travel_times
from mobility.routes.trips import Trips
from mobility.storage.fingerprints import compute_fingerprint
from mobility.storage.provenance import build_provenance

logger = logging.getLogger(__name__)

_MAX_BLEND_TRIPS = 5_000
_MAX_ENDPOINT_TRIPS = 2_000
_MAX_CALIBRATION_TRIPS = 10_000
_MAX_HELD_OUT_TRIPS = 20_000
# Without `valid`, training continues on all trips for this fraction of the epochs and of the turn costs' steps, at
# this fraction of the learning rate.
_CONTINUATION_LENGTH, _CONTINUATION_RATE = 0.4, 0.5


def train_route_model(
    network: Network,
    trips: Trips | Partitions[Trips],
    valid: Trips | Partitions[Trips] | None,
    settings: RouteSettings,
    executor: Executor | None = None,
    *,
    time_zone: str | None = "UTC",
) -> RouteModel:
    """Without `valid`, splits the trips by time, records the test figures, and then continues on all of them.

    `time_zone` is that of the trips' times, or None if they are zoneless.
    """
    started_at, executor = datetime.now(UTC), executor or LocalExecutor()
    trips = store_trips(trips, executor) if isinstance(trips, Trips) else trips
    if valid is None:
        whole_splits = split_partitions_by_time(trips, executor)
    else:
        whole_splits = [trips, store_trips(valid, executor) if isinstance(valid, Trips) else valid]
    trainer = ComponentTrainer(network, settings, executor)
    splits = [prepare_trips(trainer.shared_network, split, settings) for split in whole_splits]
    counts = {"test": 0} | dict(zip(("train", "valid", "test"), map(count_trips, splits), strict=False))
    if valid is None:
        logger.info(
            "Split by time into {train:,} training, {valid:,} validation and {test:,} test trips".format(**counts)
        )
    train, valid_sample = splits[0], sample_trips(splits[1], _MAX_HELD_OUT_TRIPS, executor)

    usage = sum_usage(trainer.shared_network, train)
    traffic = Traffic.create_empty()
    if settings.traffic:
        traffic = fit_traffic(network, train, time_zone, settings.traffic_components)
    evidence = Evidence(train, usage, traffic, time_zone, store_trips(valid_sample, executor))
    state, epochs = trainer.fit(evidence, limit_epochs(settings, usage), CostSchedule(seed=settings.loop.seed))
    final_model = None
    # This precedes the fits on validation trips, whose search index would otherwise add to the memory of training.
    if valid is None:
        logger.info(f"Continuing on all {sum(counts.values()):,} trips")
        train, newest = prepare_trips(trainer.shared_network, trips, settings), splits[1] + splits[2]
        traffic = update_traffic(network, traffic, newest, time_zone, 1.0)
        final_evidence = Evidence(train, sum_usage(trainer.shared_network, train), traffic, time_zone)
        final_state = _continue_on_all_trips(trainer, state, final_evidence, newest, settings, epochs["best_epoch"])
        final_model = _assemble_model(network, trainer, final_state, final_evidence, executor)
    model = _assemble_model(network, trainer, state, evidence, executor)
    del trainer

    shared_model = executor.broadcast(model)
    blend, validation_f1 = select_blend(shared_model, valid_sample.sample(_MAX_BLEND_TRIPS), settings, executor)
    logger.info(f"Validation F1 {validation_f1:.1f}. Fitting the selection of end edges")
    samples = valid_sample.sample(_MAX_ENDPOINT_TRIPS), sample_trips(whole_splits[1], _MAX_CALIBRATION_TRIPS, executor)
    (fitted,) = executor.map_tasks(_fit_on_validation_trips, (shared_model, blend, settings.loop.seed), [samples])
    metrics: dict[str, Any] = {"validation_f1": validation_f1}
    if final_model is not None:
        logger.info("Scoring the test trips")
        test_sample = sample_trips(splits[2], _MAX_HELD_OUT_TRIPS, executor)
        (metrics["test"],) = executor.map_tasks(_score_test_trips, (shared_model, fitted), [test_sample])
        model, lateral_offsets_m = final_model, final_model.endpoint_weights.lateral_offsets_m
        fitted["endpoint_weights"] = fitted["endpoint_weights"]._replace(lateral_offsets_m=lateral_offsets_m)
    manifest = {
        "settings": settings.model_dump(mode="json"),
        "data_fingerprint": compute_fingerprint(
            [network.source, network.target, *(split.compute_fingerprint() for split in whole_splits)]
        ),
        "trips": {name: counts[name] for name in ("train", "valid", "test")},
        "learned_from": "all trips, the newest 40% included; `metrics` are from before it saw those"
        if valid is None
        else "the training trips",
        "metrics": metrics,
        **epochs,
        **model.manifest,
        "provenance": build_provenance(find_time_range_s(trips), started_at),
    }
    return replace(model, **fitted, manifest=manifest)


def _continue_on_all_trips(
    trainer: ComponentTrainer,
    state: TrainableState,
    evidence: Evidence,
    newest: Partitions[Trips],
    settings: RouteSettings,
    best_epoch: int,
) -> TrainableState:
    """`evidence` has all trips, of which `state` has not seen `newest`."""
    if evidence.usage.turns.sum() > _CONTINUATION_LENGTH * (settings.max_turns or math.inf):
        # One epoch of all trips would exceed the continuation's share of `max_turns`.
        evidence = evidence._replace(network_trips=newest)
    epoch_count, learning_rate = math.ceil(_CONTINUATION_LENGTH * best_epoch), settings.loop.learning_rate
    loop = settings.loop.replace_values({"epochs": epoch_count, "learning_rate": _CONTINUATION_RATE * learning_rate})
    schedule = CostSchedule(round(_CONTINUATION_LENGTH * STEP_COUNT), seed=loop.seed)
    return trainer.fit(evidence, loop, schedule, state)[0]


def _assemble_model(
    network: Network, trainer: ComponentTrainer, state: TrainableState, evidence: Evidence, executor: Executor
) -> RouteModel:
    """A model with everything that is learned from training trips."""
    travel_times, duration_model = fit_travel_times(network, evidence.trips, evidence.time_zone, executor)
    lateral_offsets_m = average_lateral_offsets_m(evidence.trips.reduce(sum_lateral_offsets, network))
    return RouteModel(
        network,
        *trainer.export(state),
        evidence.traffic,
        travel_times,
        evidence.usage,
        NETWORK_ALONE,
        {} if duration_model is None else {"time_zone": evidence.time_zone},
        DEFAULT_ENDPOINT_WEIGHTS._replace(lateral_offsets_m=lateral_offsets_m),
        duration_model=duration_model,
        trainable_state=state,
    )


def _fit_on_validation_trips(
    shared: tuple[Broadcast[RouteModel], Blend, int], samples: tuple[Trips, Trips]
) -> dict[str, Any]:
    """The fields of `RouteModel` that need trips which it has not seen: parts without loops, and whole trips."""
    (shared_model, blend, seed), (parts, whole_trips) = shared, samples
    model = replace(shared_model.get(), blend=blend)
    endpoint_weights = learn_endpoint_weights(model, parts, seed)
    calibration = fit_calibration(model.replace_components(endpoint_weights=endpoint_weights), whole_trips)
    return {"blend": blend, "endpoint_weights": endpoint_weights, "calibration": calibration}


def _score_test_trips(shared: tuple[Broadcast[RouteModel], dict[str, Any]], test: Trips) -> dict[str, dict[str, float]]:
    return average_scores(score_trips(replace(shared[0].get(), **shared[1]), test))
