from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from mobility import Network
from mobility.errors import InputError
from mobility.execution.local import LocalExecutor
from mobility.kernels.arrays import Ragged
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.travel_time.durations import (
    estimate_driven_durations,
    estimate_durations,
    estimate_matrix_durations_s,
)
from mobility.routes.travel_time.evaluation import score_travel_times, summarize_travel_times
from mobility.routes.travel_time.migration import migrate_time_components
from mobility.routes.travel_time.traffic import SLOT_S
from mobility.routes.travel_time.training import fit_travel_times
from mobility.tables.zero_copy import to_timestamps
from tests.routes.travel_time.timed_trips import WEEK_S, assign_durations, partition_trips

NOISE = 0.1


def fit_model(model, trips, **options):
    times, duration_model = fit_travel_times(model.network, partition_trips(trips), "UTC", LocalExecutor(), **options)
    return model.replace_components(travel_times=times, duration_model=duration_model, calibration=None)


def simulate_slowdowns(network, trips, first_s, seed):
    """Trips over four days, with log-normal noise and a slowdown that changes every eight hours."""
    rng = np.random.default_rng(seed)
    elapsed_s = rng.uniform(0, 4 * 86_400, len(trips))
    factors = 2 * np.exp(rng.permutation(np.linspace(-0.3, 0.3, 12)))[(elapsed_s // (8 * 3600)).astype(int)]
    trips, noise = replace(trips, start_s=first_s + elapsed_s), np.exp(NOISE * rng.standard_normal(len(trips)))
    return assign_durations(trips, network.free_flow_time_s, factors * noise)


@pytest.fixture(scope="module")
def later_routes(city_tables):
    """The simulated routes, a year after those that `route_model` was trained on."""
    routes = city_tables[0]
    for name in ("start_time", "end_time"):
        time_s = routes[name].cast(pa.int64()).to_numpy() / 1000 + 52 * WEEK_S
        routes = routes.set_column(routes.column_names.index(name), name, to_timestamps(time_s))
    return routes


def test_percentiles_recover_a_known_distribution(route_model, city, city_trips):
    """Noise falls with a trip's duration, which one multiplier for all trips would miss."""
    rng, true_s = np.random.default_rng(0), city_trips.routes.sum_driven(2 * city.free_flow_time_s)
    noise = 0.15 * np.sqrt(np.median(true_s) / true_s)
    repeated = city_trips.take(np.tile(np.arange(len(true_s)), 8))
    repeated = replace(repeated, keys=rng.integers(2**64, size=len(repeated), dtype=np.uint64))
    factors = np.exp(rng.standard_normal((8, len(true_s))) * noise).ravel()
    model = fit_model(route_model, assign_durations(repeated, 2 * city.free_flow_time_s, factors))
    median_s, p10_s, p90_s = estimate_driven_durations(model, city_trips.routes, city_trips.start_s + 52 * WEEK_S)
    for rows in np.array_split(np.argsort(true_s), 4):
        assert np.log(median_s / true_s)[rows].mean() == pytest.approx(0, abs=0.02)
        assert (np.log(p90_s / true_s) / noise)[rows].mean() == pytest.approx(1.28, abs=0.17)
        assert (np.log(p10_s / true_s) / noise)[rows].mean() == pytest.approx(-1.28, abs=0.17)


@pytest.mark.parametrize("trip_count", [1, 5])
def test_very_few_trips_give_finite_ordered_durations(route_model, city_trips, trip_count):
    model = fit_model(route_model, city_trips.sample(trip_count))
    median_s, p10_s, p90_s = estimate_driven_durations(model, city_trips.routes, city_trips.start_s)
    assert ((p10_s > 0) & (p10_s <= median_s) & (median_s <= p90_s)).all()
    assert np.median(median_s / (city_trips.end_s - city_trips.start_s)) == pytest.approx(1, abs=0.4)


@pytest.mark.parametrize("time_s", [np.nan, -1e9, 1.7e9])
def test_a_duration_grows_from_zero_with_the_part_driven(route_model, time_s):
    fractions = np.linspace(0, 1, 21)
    routes = PartialRoutes(Ragged(np.arange(22), np.full(21, 7, np.int32)), np.zeros(21), fractions)
    for duration_s in estimate_driven_durations(route_model, routes, np.full(21, time_s)):
        assert duration_s[0] == 0
        assert (np.diff(duration_s) > 0).all()


def test_a_query_allows_for_other_routes(route_model, city_trips):
    ends = {"origin_edge": city_trips.edges.first_values, "destination_edge": city_trips.edges.last_values}
    times = to_timestamps(city_trips.start_s)
    predicted = route_model.predict(pa.table({"query_id": np.arange(len(times)), **ends, "time": times}))
    scored = route_model.score(
        predicted.append_column("trip_id", predicted["query_id"]).append_column("start_time", times)
    )
    predicted, scored = predicted.to_pandas(), scored.to_pandas()
    assert (predicted.duration_s / scored.duration_s).tolist() == pytest.approx(
        [route_model.calibration.query_median_ratio] * len(scored)
    )
    valid, duration_s = np.argsort(city_trips.start_s)[1200:1600], city_trips.end_s - city_trips.start_s
    assert (duration_s <= predicted.duration_s)[valid].mean() > 0.46
    assert (duration_s <= predicted.duration_p90_s)[valid].mean() == pytest.approx(0.9, abs=0.03)
    assert (predicted.duration_p10_s <= scored.duration_p10_s * 1.000001).all()
    assert (predicted.duration_p90_s >= scored.duration_p90_s * 0.999999).all()
    assert predicted.duration_p90_s.mean() > 1.005 * scored.duration_p90_s.mean()


def test_matrix_cells_approximate_route_durations(route_model, city, city_trips):
    trips, time_s = city_trips.sample(200), float(city_trips.start_s.min()) + 8 * 3600
    base_s, length_m = (np.diag(trips.routes.sum_driven(each)) for each in (route_model.edge_time_s, city.length_m))
    base_s[0, 1] = length_m[0, 1] = np.nan
    ends = trips.edges.first_values, trips.edges.last_values
    matrix_s = estimate_matrix_durations_s(route_model, base_s, length_m, *ends, time_s)
    expected_s = estimate_durations(route_model, trips.routes, np.full(200, time_s)).median_s
    assert np.median(np.abs(np.diag(matrix_s) / expected_s - 1)) < 0.03
    assert np.isnan(matrix_s[0, 1])
    assert not np.tril(matrix_s, -1).any()


def test_observed_trips_reveal_a_slowdown(route_model, city, city_trips):
    history = [simulate_slowdowns(city, city_trips, week * WEEK_S, week) for week in range(5)]
    model, trips = (
        fit_model(route_model, city_trips.concatenate(history)),
        simulate_slowdowns(city, city_trips, 9 * WEEK_S, 9),
    )
    times = {"start_time": to_timestamps(trips.start_s), "end_time": to_timestamps(trips.end_s)}
    edges = pa.ListArray.from_arrays(*trips.edges)
    offsets = {"start_offset_m": np.zeros(len(trips)), "end_offset_m": city.length_m[trips.edges.last_values]}
    observed = model.observe(pa.table({"trip_id": np.arange(len(trips)), "edges": edges, **times, **offsets}))
    traffic = summarize_travel_times(pa.table(score_travel_times(model, trips, observed)))["traffic"]
    before_s, after_s = (
        traffic[name]["driven_route"]["mean_absolute_error_s"] for name in ("without_observations", "with_observations")
    )
    assert after_s < 0.75 * before_s
    assert traffic["trips_with_observations"] > 0.99 * len(trips)


def test_a_departure_sees_only_trips_that_ended_before_its_slot(route_model, later_routes):
    start_s, end_s = (later_routes[name].cast(pa.int64()).to_numpy() / 1000 for name in ("start_time", "end_time"))
    observed = route_model.observe(later_routes)
    for row in np.argsort(start_s)[[500, 1000, 1500]]:
        route, known = later_routes[row : row + 1], later_routes.filter(end_s < start_s[row] // SLOT_S * SLOT_S)
        [expected], [actual], [unobserved] = (
            model.score(route).to_pylist() for model in (route_model.observe(known), observed, route_model)
        )
        for name in ("log_prob", "duration_s", "duration_p90_s"):
            assert actual[name] == pytest.approx(expected[name], rel=1e-6)
        assert actual["duration_s"] != unobserved["duration_s"]


def test_no_observations_change_nothing_and_unusable_ones_are_refused(route_model, later_routes):
    assert route_model.observe(later_routes[:0]).score(later_routes[:20]) == route_model.score(later_routes[:20])
    with pytest.raises(InputError, match=r"only 0 of 2,000 routes .* plausible duration"):
        route_model.observe(later_routes.select(["trip_id", "edges"]))


@pytest.mark.parametrize("decay", [1.0, 0.25])
def test_an_update_weighs_old_trips_by_the_decay(route_model, city, city_trips, decay):
    old = fit_model(route_model, assign_durations(city_trips, city.free_flow_time_s))
    new_trips = assign_durations(city_trips.sample(500), 1.5 * city.free_flow_time_s)
    model = fit_model(old, new_trips, previous=(old.travel_times, old.duration_model), decay=decay)
    old_s, new_s = (
        estimate_driven_durations(each, city_trips.routes, np.full(2000, np.nan)).median_s for each in (old, model)
    )
    assert new_s.sum() / old_s.sum() == pytest.approx((2000 * decay + 500 * 1.5) / (2000 * decay + 500), abs=0.05)


def test_a_migrated_model_keeps_the_times_of_surviving_roads(route_model, city, city_trips):
    """The new map has the edges in reverse order, and its first 50 count as new roads."""
    old_rows = np.arange(city.edge_count)[::-1].copy()
    network, new_rows = Network(city.nodes, city.edges.take(old_rows)), np.arange(city.edge_count)
    overlaps = old_rows[50:], new_rows[50:], network.length_m[50:]
    traffic, times, duration_model = migrate_time_components(route_model, network, *overlaps)
    assert times.edge_s[50:] == pytest.approx(route_model.edge_time_s[old_rows[50:]])
    assert times.edge_s[:50].sum() == pytest.approx(route_model.edge_time_s[old_rows[:50]].sum(), rel=0.1)
    assert duration_model.edge_table[50:] == pytest.approx(
        route_model.duration_model.edge_table[old_rows[50:]], abs=1e-5
    )
    expected = dict(zip(route_model.traffic.edges, route_model.traffic.components.tolist(), strict=True))
    actual = dict(zip(old_rows[traffic.edges], traffic.components.tolist(), strict=True))
    assert actual == {edge: row for edge, row in expected.items() if edge in old_rows[50:]}


def test_evaluation_measures_errors_and_coverage(route_model, city_trips, city_tables):
    summary = summarize_travel_times(pa.table(score_travel_times(route_model, city_trips)))["travel_times"]
    scored, duration_s = route_model.score(city_tables[0]).to_pandas(), city_trips.end_s - city_trips.start_s
    expected = {
        "mean_absolute_error_s": (scored.duration_s - duration_s).abs().mean(),
        "bias_s": (scored.duration_s - duration_s).mean(),
        "p90_coverage": 100 * (duration_s <= scored.duration_p90_s).mean(),
    }
    assert {name: summary["driven_route"][name] for name in expected} == pytest.approx(expected)
    errors_s = [summary[name]["mean_absolute_error_s"] for name in ("driven_route", "query", "straight_line")]
    assert errors_s == sorted(errors_s)
    for grouping in ("by_length", "by_estimated_duration", "by_hour"):
        assert sum(group["trips"] for group in summary[grouping]) == len(city_trips)
