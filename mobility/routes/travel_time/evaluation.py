"""Measures travel times, and what observed traffic adds to them and to route choice."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mobility.geo.geodesy import compute_haversine_m
from mobility.kernels.arrays import BoolArray, FloatArray
from mobility.network.legs import interpolate_positions
from mobility.routes.evaluation.metrics import Overlap, compute_overlap
from mobility.routes.model import RouteModel
from mobility.routes.travel_time.durations import Durations, estimate_driven_durations, estimate_durations
from mobility.routes.travel_time.edge_times import get_timed_routes
from mobility.routes.travel_time.local_time import convert_to_local_time
from mobility.routes.travel_time.traffic import SLOT_S
from mobility.routes.travel_time.trip_queries import predict_trip_routes
from mobility.routes.trips import Trips

_PREFIX = "time_"
_ESTIMATES = ("driven_route", "query")
_HOURS_PER_GROUP = 3
_REGRESSION_ITERATIONS = 50


def score_travel_times(
    model: RouteModel, trips: Trips, observed_model: RouteModel | None = None
) -> dict[str, FloatArray]:
    """Columns with a row for each trip. Those of `observed_model` are added unless it is None or `model` itself."""
    network, driven = model.network, get_timed_routes(trips)
    local_s = convert_to_local_time(trips.start_s, model.manifest.get("time_zone"))
    origins = interpolate_positions(network, trips.edges.first_values, driven.start_fractions)
    destinations = interpolate_positions(network, trips.edges.last_values, driven.end_fractions)
    columns = {
        "duration_s": trips.end_s - trips.start_s,
        "length_m": driven.sum_driven(network.length_m),
        "distance_m": compute_haversine_m(origins.lon, origins.lat, destinations.lon, destinations.lat),
        "hour": local_s // 3600 % 24,
        **_score_model(model, trips, local_s),
    }
    if observed_model is not None and observed_model is not model:
        columns |= {f"observed_{name}": values for name, values in _score_model(observed_model, trips, local_s).items()}
        congestion = observed_model.duration_model and observed_model.duration_model.congestion
        slots = np.append(observed_model.traffic.slots, congestion.slots if congestion else [])
        columns["has_observations"] = np.isin(local_s // SLOT_S, slots).astype(float)
    return {_PREFIX + name: values for name, values in columns.items()}


def _score_model(model: RouteModel, trips: Trips, local_s: FloatArray) -> dict[str, FloatArray]:
    driven, queries = get_timed_routes(trips), predict_trip_routes(model, trips)
    estimates: tuple[Durations | FloatArray, ...] = (
        estimate_driven_durations(model, driven, local_s),
        np.where(
            queries.routes.edges.sizes > 0,
            estimate_durations(model, queries.routes, local_s, queries.log_probs),
            np.nan,
        ),
    )
    columns = dict(zip(Overlap._fields, compute_overlap(model.network, queries.routes, driven), strict=True))
    for estimate, durations in zip(_ESTIMATES, estimates, strict=True):
        columns |= {f"{estimate}_{name}": values for name, values in zip(Durations._fields, durations, strict=True)}
    return columns


def summarize_travel_times(scores: pa.Table) -> dict[str, Any]:
    """Entries of metrics.json, from the columns of `score_travel_times`. Each is None if it cannot be measured."""
    columns = {
        name.removeprefix(_PREFIX): scores[name].to_numpy() for name in scores.column_names if name.startswith(_PREFIX)
    }
    timed = {name: values[columns["duration_s"] > 0] for name, values in columns.items()}
    travel_times = _summarize_durations(timed) if len(timed["duration_s"]) else None
    return {
        "duration_mean_absolute_error_s": travel_times and travel_times["query"]["mean_absolute_error_s"],
        "travel_times": travel_times,
        "traffic": _summarize_traffic(columns) if "has_observations" in columns else None,
    }


def _summarize_durations(columns: dict[str, FloatArray]) -> dict[str, Any]:
    """With observations, the estimates are those that see them."""
    duration_s, prefix = columns["duration_s"], "observed_" if "has_observations" in columns else ""
    estimates = {name: _get_durations(columns, prefix + name) for name in _ESTIMATES}
    estimates["straight_line"] = _regress_on_distance(columns["distance_m"], duration_s)

    def measure_rows(masks: dict[str, BoolArray]) -> dict[str, Any]:
        errors = {name: _measure_errors(duration_s, estimate, masks[name]) for name, estimate in estimates.items()}
        return {"trips": int(masks["driven_route"].sum()), **errors}

    def measure_groups(values: dict[str, FloatArray], bounds: Iterable[float], unit: str) -> list[dict[str, Any]]:
        """`values` has, for each estimate, what its trips are grouped by."""
        groups = [
            {"group": f"{low:g} to {high:g} {unit}" if high < np.inf else f"over {low:g} {unit}"}
            | measure_rows({name: (each >= low) & (each < high) for name, each in values.items()})
            for low, high in pairwise(bounds)
        ]
        return [group for group in groups if group["trips"]]

    length_km = columns["length_m"] / 1000
    # Each estimate is grouped by its own median. By actual duration, even exact percentiles cover too few long trips.
    minutes: dict[str, FloatArray] = {name: estimate.median_s / 60 for name, estimate in estimates.items()}
    return measure_rows(dict.fromkeys(estimates, np.ones(len(duration_s), bool))) | {
        "by_length": measure_groups(dict.fromkeys(estimates, length_km), _compute_quartile_bounds(length_km), "km"),
        "by_estimated_duration": measure_groups(minutes, _compute_quartile_bounds(minutes["driven_route"]), "min"),
        "by_hour": measure_groups(dict.fromkeys(estimates, columns["hour"]), range(0, 25, _HOURS_PER_GROUP), "h"),
    }


def _summarize_traffic(columns: dict[str, FloatArray]) -> dict[str, Any]:
    summary: dict[str, Any] = {"trips_with_observations": int(columns["has_observations"].sum())}
    duration_s = columns["duration_s"]
    for name, prefix in (("without_observations", ""), ("with_observations", "observed_")):
        summary[name] = {"f1": Overlap(columns[f"{prefix}precision"], columns[f"{prefix}recall"]).f1} | {
            estimate: _measure_errors(duration_s, _get_durations(columns, prefix + estimate), duration_s > 0)
            for estimate in _ESTIMATES
        }
    return summary


def _get_durations(columns: dict[str, FloatArray], estimate: str) -> Durations:
    return Durations(*(columns[f"{estimate}_{name}"] for name in Durations._fields))


def _measure_errors(duration_s: FloatArray, estimate: Durations, mask: BoolArray) -> dict[str, float | None]:
    """Over the trips of `mask` that have an estimate. An error is the estimate minus the duration."""
    mask = mask & ~np.isnan(estimate.median_s)
    duration_s, (median_s, p10_s, p90_s) = duration_s[mask], (values[mask] for values in estimate)
    error_s, has_interval = median_s - duration_s, ~np.isnan(p90_s)
    measures = {
        "mean_absolute_error_s": np.abs(error_s),
        "mean_absolute_percentage_error": 100 * np.abs(error_s) / duration_s,
        "bias_s": error_s,
        "p10_coverage": 100 * (duration_s <= p10_s)[has_interval],
        "p50_coverage": 100 * (duration_s <= median_s),
        "p90_coverage": 100 * (duration_s <= p90_s)[has_interval],
        "interval_width_s": (p90_s - p10_s)[has_interval],
    }
    return {name: float(values.mean()) if len(values) else None for name, values in measures.items()}


def _regress_on_distance(distance_m: FloatArray, duration_s: FloatArray) -> Durations:
    """A line of least absolute error, by reweighted least squares, with percentiles at fixed ratios to it.

    It is fitted on the evaluated trips themselves, which favours it.
    """
    inputs, weights = np.column_stack([np.ones(len(distance_m)), distance_m / 1000]), np.ones(len(distance_m))
    for _ in range(_REGRESSION_ITERATIONS):
        weighted = inputs.T * weights
        median_s = np.maximum(inputs @ np.linalg.lstsq(weighted @ inputs, weighted @ duration_s)[0], 1.0)
        weights = 1 / np.maximum(np.abs(median_s - duration_s), 1.0)
    lower, upper = np.quantile(duration_s / median_s, [0.1, 0.9])
    return Durations(median_s, lower * median_s, upper * median_s)


def _compute_quartile_bounds(values: FloatArray) -> FloatArray:
    return np.unique([0, *np.quantile(values, [0.25, 0.5, 0.75]).round(1), np.inf])
