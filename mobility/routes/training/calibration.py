"""Calibrates a model's probabilities, intervals and detour scores on trips that it was not trained on."""

import numpy as np
from scipy import optimize, special

from mobility.kernels.arrays import FloatArray, make_read_only
from mobility.routes.calibration import Calibration, apply_log_prob_weights, compute_end_distances_km
from mobility.routes.detours.comparison import RouteComparison, compare_routes
from mobility.routes.detours.percentiles import fit_detour_quantiles
from mobility.routes.model import RouteModel
from mobility.routes.travel_time.duration_model import QUANTILES
from mobility.routes.travel_time.durations import Durations, compute_margin_inputs, estimate_driven_durations
from mobility.routes.travel_time.edge_times import get_timed_routes
from mobility.routes.travel_time.local_time import convert_to_local_time
from mobility.routes.travel_time.trip_queries import predict_trip_routes
from mobility.routes.trips import Trips

# The prior mean leaves a log-probability unchanged. The bounds keep the map increasing, and linear in its tail.
_PRIOR_WEIGHTS, _PRIOR_PRECISION = np.array([1.0, 0.0, 0.5, 0.3]), 2.0
_WEIGHT_BOUNDS = optimize.Bounds([0.5, 0.0, 0.0, 0.1], [4.0, 10.0, 1.5, 1.0])
# The precision of a Gaussian prior at 0 on each margin.
_MARGIN_PRECISION = 10.0
# The ratio of medians is shrunk toward 1 by this many trips.
_PRIOR_TRIPS = 100
# The width over which the pinball loss is smoothed, as a log ratio.
_PINBALL_SMOOTHING = 0.01


def fit_calibration(model: RouteModel, trips: Trips) -> Calibration:
    """`trips` are whole, with their loops, and on the model's clock."""
    model = model.replace_components(calibration=None)
    comparison, timed = compare_routes(model, trips), trips.take(np.flatnonzero(trips.end_s > trips.start_s))
    weights = _fit_log_prob_weights(model, comparison)
    calibration = Calibration(weights, np.zeros((2, 1)), np.zeros((2, 3)), *fit_detour_quantiles(comparison))
    if model.duration_model is None or not len(timed):
        return calibration
    time_zone, queries = model.manifest.get("time_zone"), predict_trip_routes(model, timed)
    calibration = calibration._replace(route_margins=fit_route_margins(model, timed, time_zone))
    local_s, duration_s = convert_to_local_time(timed.start_s, time_zone), timed.end_s - timed.start_s
    estimates = estimate_driven_durations(model.replace_components(calibration=calibration), queries.routes, local_s)
    inputs = np.column_stack(compute_margin_inputs(estimates.median_s, queries.log_probs))
    return calibration._replace(
        query_margins=_fit_margins(estimates, duration_s, inputs),
        query_median_ratio=_fit_median_ratio(estimates.median_s, duration_s),
    )


def _fit_log_prob_weights(model: RouteModel, comparison: RouteComparison) -> FloatArray:
    """Maximises the likelihood of which trips drove exactly the likely route."""
    rows = np.flatnonzero(comparison.likely_log_probs < 0)
    distance_km = compute_end_distances_km(model.scorer.geometry.endpoints_km, *comparison.likely.edges)[rows]
    log_probs, is_exact = comparison.likely_log_probs[rows], comparison.deviation_indices[rows] < 0

    def compute_loss(weights: FloatArray) -> float:
        calibrated = apply_log_prob_weights(make_read_only(weights), distance_km, log_probs) - 1e-6
        log_likelihood = np.where(is_exact, calibrated, np.log(-np.expm1(calibrated))).sum()
        return _PRIOR_PRECISION / 2 * np.square(weights - _PRIOR_WEIGHTS).sum() - log_likelihood

    return optimize.minimize(compute_loss, _PRIOR_WEIGHTS, bounds=_WEIGHT_BOUNDS, method="L-BFGS-B").x


def fit_route_margins(model: RouteModel, trips: Trips, time_zone: str | None) -> FloatArray:
    """`route_margins`, for an uncalibrated model and trips with durations."""
    local_s = convert_to_local_time(trips.start_s, time_zone)
    estimates = estimate_driven_durations(model, get_timed_routes(trips), local_s)
    return _fit_margins(estimates, trips.end_s - trips.start_s, np.ones((len(trips), 1)))


def _fit_median_ratio(median_s: FloatArray, duration_s: FloatArray) -> float:
    """At least 1. A lower ratio would reflect the traffic of the validation period, not the choice of route."""
    ratios = duration_s[median_s > 0] / median_s[median_s > 0]
    return max(float(np.median(ratios) ** (len(ratios) / (len(ratios) + _PRIOR_TRIPS))), 1.0) if len(ratios) else 1.0


def _fit_margins(estimates: Durations, duration_s: FloatArray, inputs: FloatArray) -> FloatArray:
    """For each end of the interval, a quantile regression on `inputs` of how far the trips fell beyond it."""
    rows = np.flatnonzero(estimates.median_s > 0)
    inputs = inputs[rows]

    def compute_loss_and_gradient(margins: FloatArray, excess: FloatArray) -> tuple[float, FloatArray]:
        errors = (excess - inputs @ margins) / _PINBALL_SMOOTHING
        loss = _PINBALL_SMOOTHING * (QUANTILES[-1] * errors + np.logaddexp(0, -errors)).sum()
        gradient = (special.expit(-errors) - QUANTILES[-1]) @ inputs
        return float(loss + _MARGIN_PRECISION / 2 * margins @ margins), gradient + _MARGIN_PRECISION * margins

    excesses = np.log(estimates.p10_s[rows] / duration_s[rows]), np.log(duration_s[rows] / estimates.p90_s[rows])
    fits = (
        optimize.minimize(compute_loss_and_gradient, np.zeros(inputs.shape[1]), (excess,), jac=True)
        for excess in excesses
    )
    return np.array([fit.x for fit in fits])
