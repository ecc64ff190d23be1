"""Estimates the median and the 10th and 90th percentiles of travel times."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numba import njit
from numba.extending import register_jitable

from mobility.kernels.arrays import FloatArray, IntArray, make_read_only
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.travel_time.duration_model import Correction
from mobility.routes.travel_time.edge_times import compute_hour_of_week
from mobility.routes.travel_time.features import (
    DESTINATION,
    HAS_TIME,
    LOG_HOUR_FACTOR,
    LOG_TIME,
    MATRIX_FEATURE_COUNT,
    ORIGIN,
    X_KM,
    Y_KM,
    FeatureSources,
    compute_features,
    compute_pair_features,
    fill_end_features,
    fill_time_features,
)

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel

_NO_MARGINS = make_read_only(np.zeros((2, 1)))
_MAX_NEGATIVE_LOG_PROB, _SHORT_TRIP_S = 9.0, 300.0


class Durations(NamedTuple):
    """The percentiles are NaN for a model that has none."""

    median_s: FloatArray
    p10_s: FloatArray
    p90_s: FloatArray


def estimate_driven_durations(model: RouteModel, routes: PartialRoutes, local_s: FloatArray) -> Durations:
    """The durations of trips that are known to take `routes`."""
    times, duration_model = model.travel_times, model.duration_model
    if duration_model is None:
        median_s = routes.sum_driven(times.edge_s) * times.hour_factor[compute_hour_of_week(local_s)]
        return Durations(median_s, np.full(len(median_s), np.nan), np.full(len(median_s), np.nan))
    margins = _NO_MARGINS if model.calibration is None else model.calibration.route_margins
    features, base_s = compute_features(_get_sources(model), routes, local_s)
    return Durations(*_compute_quantiles(duration_model.correction, features, base_s, times.hour_factor[-1], margins))


def estimate_durations(
    model: RouteModel, routes: PartialRoutes, local_s: FloatArray, log_probs: FloatArray | None = None
) -> Durations:
    """The durations of the queries that gave `routes`, whose drivers may go another way.

    `log_probs` are the search's uncalibrated ones. They affect only the percentiles.
    """
    durations, calibration = estimate_driven_durations(model, routes, local_s), model.calibration
    if calibration is not None and model.duration_model is not None:
        log_probs = np.zeros(len(local_s)) if log_probs is None else log_probs
        _allow_for_other_routes(*durations, log_probs, calibration.query_margins, calibration.query_median_ratio)
    return durations


def estimate_matrix_durations_s(
    model: RouteModel,
    base_s: FloatArray,
    length_m: FloatArray,
    origin_edges: IntArray,
    destination_edges: IntArray,
    local_s: float,
) -> FloatArray:
    """Medians, origins by destinations, from the sums of edge times and lengths over each path. 0 and NaN are kept."""
    if model.duration_model is None:
        return base_s * model.travel_times.hour_factor[compute_hour_of_week(np.array(local_s))]
    correction, ratio = (
        model.duration_model.correction,
        model.calibration.query_median_ratio if model.calibration else 1.0,
    )
    return _compute_matrix_medians(
        correction, _get_sources(model), base_s, length_m, origin_edges, destination_edges, local_s, ratio
    )


def _get_sources(model: RouteModel) -> FeatureSources:
    assert model.duration_model is not None
    return FeatureSources(model.duration_model.edge_table, *model.travel_times, model.duration_model.congestion)


@register_jitable
def compute_margin_inputs(median_s: FloatArray, log_probs: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """A constant, the route's uncertainty from 0 to 3, and its shortness from 0 to 1. A kernel may pass scalars."""
    uncertainty = np.sqrt(np.fmin(np.abs(log_probs), _MAX_NEGATIVE_LOG_PROB))
    return 0 * median_s + 1, uncertainty, _SHORT_TRIP_S / (_SHORT_TRIP_S + median_s)


@njit(cache=True)
def _allow_for_other_routes(
    median_s: FloatArray,
    p10_s: FloatArray,
    p90_s: FloatArray,
    log_probs: FloatArray,
    margins: FloatArray,
    median_ratio: float,
) -> None:
    """Turns the durations of routes into those of queries, in place. No interval narrows."""
    for row in range(len(median_s)):
        inputs, lower, upper = compute_margin_inputs(median_s[row], log_probs[row]), 0.0, 0.0
        for column in range(margins.shape[1]):
            lower, upper = lower + margins[0, column] * inputs[column], upper + margins[1, column] * inputs[column]
        median_s[row] *= median_ratio
        p10_s[row] = min(p10_s[row] * np.exp(-max(lower, 0.0)), median_s[row])
        p90_s[row] = max(p90_s[row] * np.exp(max(upper, 0.0)), median_s[row])


@njit(cache=True, nogil=True)
def _compute_quantiles(
    correction: Correction,
    features: FloatArray,
    base_s: FloatArray,
    mean_factor: float,
    margins: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The fields of `Durations`. Unlike BLAS, it gives a route the same result in a batch of any size."""
    median_s, p10_s, p90_s = np.zeros(len(base_s)), np.zeros(len(base_s)), np.zeros(len(base_s))
    inputs, outputs = np.empty(features.shape[1], np.float32), np.empty(correction.output_layer.shape[1], np.float32)
    first = np.empty(correction.first_layer.shape[1], np.float32)
    second = np.empty(correction.second_layer.shape[1], np.float32)
    for row in range(len(base_s)):
        for column in range(len(inputs)):
            inputs[column] = _scale_feature(correction.scaling, column, features[row, column])
        _apply_layer(correction.first_layer, inputs, -np.inf, first)
        _apply_layer(correction.second_layer, first, 0.0, second)
        _apply_layer(correction.output_layer, second, 0.0, outputs)
        log_ratio = outputs[1] * _compute_correction_weight(correction.scaling, features[row, LOG_TIME])
        median_s[row] = base_s[row] * mean_factor * np.exp(features[row, LOG_HOUR_FACTOR] + log_ratio)
        lower = max(outputs[1] - outputs[0] + margins[0, 0], 0.0)
        upper = max(outputs[2] - outputs[1] + margins[1, 0], 0.0)
        p10_s[row], p90_s[row] = median_s[row] * np.exp(-lower), median_s[row] * np.exp(upper)
    return median_s, p10_s, p90_s


@njit(cache=True, inline="always", error_model="numpy")
def _compute_correction_weight(scaling: FloatArray, log_time: np.float32) -> np.float32:
    """1 within the range of the training trips' times. Beyond it, the median tends to the sum of the edge times."""
    excess = max(scaling[0, LOG_TIME] - log_time, log_time - scaling[1, LOG_TIME], np.float32(0))
    return np.float32(1) / (np.float32(1) + excess)


@njit(cache=True, inline="always")
def _scale_feature(scaling: FloatArray, column: int, value: np.float32) -> np.float32:
    return (min(max(value, scaling[0, column]), scaling[1, column]) - scaling[2, column]) * scaling[3, column]


@njit(cache=True, _nrt=False)
def _apply_layer(layer: FloatArray, inputs: FloatArray, floor: float, outputs: FloatArray) -> None:
    """A linear layer of the non-zero inputs above `floor`. A `floor` of 0 is a ReLU on the inputs."""
    for unit in range(len(outputs)):
        outputs[unit] = layer[-1, unit]
    for row, value in enumerate(inputs):
        if value > floor and value:
            weights = layer[row]
            for unit in range(len(outputs)):
                outputs[unit] += value * weights[unit]


@njit(cache=True, nogil=True, error_model="numpy")
def _compute_matrix_medians(
    correction: Correction,
    sources: FeatureSources,
    base_s: FloatArray,
    length_m: FloatArray,
    origin_edges: IntArray,
    destination_edges: IntArray,
    local_s: float,
    median_ratio: float,
) -> FloatArray:
    """The first layer is a sum of terms for the origin, the destination and the pair, so only the last is per cell."""
    scaling, layer, table = correction.scaling, correction.matrix_layer, sources.edge_table
    features, column_count = np.zeros(MATRIX_FEATURE_COUNT, np.float32), len(destination_edges)
    fill_time_features(sources.hour_factor, sources.congestion, local_s, features)
    factor = median_ratio * sources.hour_factor[-1] * np.exp(features[LOG_HOUR_FACTOR])
    time_terms = layer[-1] + _sum_terms(correction, features, HAS_TIME, MATRIX_FEATURE_COUNT)
    destination_terms = np.empty((layer.shape[1], column_count), np.float32)
    for column, edge in enumerate(destination_edges):
        fill_end_features(table, edge, features[DESTINATION:])
        for unit, term in enumerate(_sum_terms(correction, features, DESTINATION, HAS_TIME)):
            destination_terms[unit, column] = time_terms[unit] + term
    median_s, pairs = np.empty(base_s.shape), np.empty((ORIGIN, column_count), np.float32)
    log_ratios, weights = np.empty(column_count, np.float32), np.empty(column_count, np.float32)
    for row, origin in enumerate(origin_edges):
        for column, edge in enumerate(destination_edges):
            squared_km = (table[origin, X_KM] - table[edge, X_KM]) ** 2 + (table[origin, Y_KM] - table[edge, Y_KM]) ** 2
            length_km = np.float32(length_m[row, column] * 0.001)
            values = compute_pair_features(np.float32(base_s[row, column]), length_km, squared_km)
            weights[column] = _compute_correction_weight(scaling, values[LOG_TIME])
            for index, value in enumerate(values):
                pairs[index, column] = _scale_feature(scaling, index, value)
        fill_end_features(table, origin, features[ORIGIN:])
        _sum_hidden_units(
            correction, _sum_terms(correction, features, ORIGIN, DESTINATION), destination_terms, pairs, log_ratios
        )
        for column in range(column_count):
            median_s[row, column] = base_s[row, column] * factor * np.exp(log_ratios[column] * weights[column])
    return median_s


@njit(cache=True)
def _sum_terms(correction: Correction, features: FloatArray, start: int, stop: int) -> FloatArray:
    """The contribution of `features[start:stop]` to each hidden unit of the matrix network."""
    terms = np.zeros(correction.matrix_layer.shape[1], np.float32)
    for column in range(start, stop):
        value = _scale_feature(correction.scaling, column, features[column])
        for unit in range(len(terms)):
            terms[unit] += value * correction.matrix_layer[column, unit]
    return terms


@njit(cache=True, _nrt=False)
def _sum_hidden_units(
    correction: Correction,
    origin_terms: FloatArray,
    destination_terms: FloatArray,
    pairs: FloatArray,
    outputs: FloatArray,
) -> None:
    """The matrix network's output for one origin. The inner loop is over destinations, so that it vectorises."""
    layer, x0, x1, x2 = correction.matrix_layer, pairs[0], pairs[1], pairs[2]
    for column in range(len(outputs)):
        outputs[column] = correction.matrix_output_layer[-1, 0]
    for unit, origin_term in enumerate(origin_terms):
        w0, w1, w2, weight = layer[0, unit], layer[1, unit], layer[2, unit], correction.matrix_output_layer[unit, 0]
        terms = destination_terms[unit]
        for column in range(len(outputs)):
            activation = origin_term + terms[column] + w0 * x0[column] + w1 * x1[column] + w2 * x2[column]
            outputs[column] += weight * max(activation, np.float32(0))
