from dataclasses import replace

import numpy as np
import pytest

from mobility.routes.travel_time.edge_fit import FOLD_COUNT, JUNCTION_DELAY_S, fit_edge_times
from mobility.routes.travel_time.edge_times import compute_hour_of_week
from tests.routes.travel_time.timed_trips import assign_durations, partition_trips


def fit_edge_s(network, trips, previous=None):
    times = fit_edge_times(network, partition_trips(trips), "UTC", previous).travel_times
    return times.edge_s * times.hour_factor[-1]


@pytest.fixture(scope="module")
def partial_trips(city, city_trips):
    """They start and end at random positions, and take twice the prior time."""
    start_fractions, end_fractions = np.random.default_rng(0).random((2, len(city_trips)))
    trips = replace(city_trips, start_fractions=start_fractions, end_fractions=end_fractions)
    return assign_durations(trips, 2 * (city.free_flow_time_s + JUNCTION_DELAY_S))


@pytest.mark.parametrize("with_entry_times", [False, True])
def test_edge_times_recover_a_slow_road(city, city_trips, with_entry_times):
    edges = city_trips.edges
    slow_edge, true_s = np.bincount(edges.values).argmax(), 1.5 * city.free_flow_time_s
    true_s[slow_edge] *= 3
    elapsed_s = np.cumsum(true_s[edges.values]) - true_s[edges.values]
    entry_s = elapsed_s + (city_trips.start_s - elapsed_s[edges.offsets[:-1]])[edges.row_indices]
    trips = replace(assign_durations(city_trips, true_s), entry_s=entry_s if with_entry_times else entry_s * np.nan)
    times = fit_edge_times(city, partition_trips(trips), "UTC").travel_times
    predicted_s = trips.routes.sum_driven(times.edge_s) * times.hour_factor[compute_hour_of_week(trips.start_s)]
    assert predicted_s == pytest.approx(trips.end_s - trips.start_s, rel=0.15)
    # Whole-trip durations spread some of the delay over neighbouring edges. Without learning, the ratio is a third.
    assert (
        (0.97 if with_entry_times else 0.7) < times.edge_s[slow_edge] * times.hour_factor[-1] / true_s[slow_edge] < 1.03
    )


def test_edge_times_count_only_the_part_driven(city, partial_trips):
    assert fit_edge_s(city, partial_trips) == pytest.approx(2 * (city.free_flow_time_s + JUNCTION_DELAY_S), rel=1e-3)


def test_routes_without_offsets_give_unbiased_times_between_positions(city, partial_trips):
    unknown = np.full(len(partial_trips), np.nan)
    edge_s = fit_edge_s(city, replace(partial_trips, start_fractions=unknown, end_fractions=unknown))
    duration_s = partial_trips.end_s - partial_trips.start_s
    assert partial_trips.routes.sum_driven(edge_s).sum() == pytest.approx(duration_s.sum(), rel=0.01)


def test_a_fixed_overhead_is_not_attributed_to_the_edges_of_short_trips(city, partial_trips):
    trips = replace(partial_trips, end_s=partial_trips.end_s + 15)
    assert fit_edge_times(city, partition_trips(trips), "UTC").evidence.overhead_s == pytest.approx(15, rel=0.25)


def test_a_fold_does_not_see_its_own_trips(city, city_trips):
    is_first_fold = city_trips.keys % FOLD_COUNT == 0
    trips = assign_durations(city_trips, city.free_flow_time_s, np.where(is_first_fold, 1.3, 1.0))
    fit = fit_edge_times(city, partition_trips(trips), "UTC")
    ratios = [trips.routes.sum_driven(edge_s).sum() for edge_s in fit.fold_edge_s] / trips.routes.sum_driven(
        city.free_flow_time_s
    ).sum()
    assert ratios == pytest.approx([1, *[1.3 ** (1 / 4)] * 4], abs=0.015)


def test_the_fit_does_not_depend_on_the_partitions(city, city_trips):
    whole, split = (fit_edge_times(city, partition_trips(city_trips, count), "UTC") for count in (1, 5))
    assert split.fold_edge_s == pytest.approx(whole.fold_edge_s, rel=1e-3)
    assert split.travel_times.hour_factor == pytest.approx(whole.travel_times.hour_factor, rel=1e-3)


def test_untimed_trips_give_no_fit(city, city_trips):
    assert fit_edge_times(city, partition_trips(replace(city_trips, end_s=city_trips.end_s * np.nan)), "UTC") is None
