from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from mobility.errors import AmbiguousValueError
from mobility.routes.settings import RouteSettings
from mobility.routes.training.stages import train_route_model
from mobility.routes.travel_time.edge_times import (
    get_timed_routes,
)
from mobility.routes.travel_time.traffic import MAX_COMPONENT, SLOT_S, fit_traffic, update_traffic
from tests.oracles import to_lists
from tests.routes.travel_time.timed_trips import WEEK_S, partition_trips


@pytest.fixture(scope="module")
def traffic(city, city_trips):
    return fit_traffic(city, partition_trips(city_trips), "UTC", 4)


def test_a_vector_is_the_pca_of_speeds_known_in_the_hour_before(city, city_trips, traffic):
    routes = to_lists(city_trips.edges)
    counts = np.bincount(city_trips.edges.values, minlength=city.edge_count)
    assert len(traffic.edges) == np.ceil(0.05 * city.edge_count)
    assert counts[traffic.edges].min() >= np.delete(counts, traffic.edges).max()

    speeds = get_timed_routes(city_trips).sum_driven(city.length_m) / (city_trips.end_s - city_trips.start_s)
    incidence = np.array([np.isin(traffic.edges, route) for route in routes], float)
    slot_start_s = traffic.slots[:, None] * SLOT_S
    is_known = (city_trips.end_s < slot_start_s) & (city_trips.end_s >= slot_start_s - 3600)
    counts, mean_speeds = is_known @ incidence, speeds @ incidence / incidence.sum(axis=0)
    hourly = np.where(counts, is_known * speeds @ incidence / np.maximum(counts, 1), mean_speeds)
    expected = np.linalg.svd(hourly - hourly.mean(axis=0), full_matrices=False).U[:, :4] * np.sqrt(len(hourly))
    vectors = traffic.get_vectors(slot_start_s[:, 0] + SLOT_S - 1)
    assert vectors * np.sign((vectors * expected).sum(axis=0)) == pytest.approx(expected, abs=0.01)


def test_a_time_without_observations_gets_the_typical_vector_of_its_hour(city_trips, traffic):
    time_s = np.median(city_trips.start_s) + 50 * WEEK_S
    is_same_hour = traffic.slots * SLOT_S % WEEK_S // 3600 == time_s % WEEK_S // 3600
    typical, unknown = traffic.get_vectors(np.array([time_s, np.nan]))
    assert typical == pytest.approx(traffic.observed_vectors[is_same_hour].mean(axis=0), abs=1e-5)
    assert typical.any()
    assert not unknown.any()


def test_traffic_does_not_depend_on_the_partitions(city, city_trips, traffic):
    partitioned = fit_traffic(city, partition_trips(city_trips, 3), "UTC", 4)
    for name in ("edges", "slots", "observed_vectors", "typical_vectors"):
        assert getattr(partitioned, name) == pytest.approx(getattr(traffic, name), abs=1e-3)


def test_an_update_keeps_the_components_and_fades_the_typical_vectors(city, city_trips, traffic):
    later = city_trips.shift_to(city_trips.start_s + 4 * WEEK_S)
    repeated = update_traffic(city, traffic, partition_trips(later), "UTC", 0.5)
    assert repeated.slots.tolist() == [*traffic.slots, *(traffic.slots + 4 * WEEK_S // SLOT_S)]
    expected = traffic.observed_vectors.clip(-MAX_COMPONENT, MAX_COMPONENT)
    assert repeated.observed_vectors[len(traffic.slots) :] == pytest.approx(expected, abs=1e-4)
    assert repeated.hour_weights == pytest.approx(1.5 * traffic.hour_weights)


@pytest.mark.parametrize("time_zone", ["Europe/Berlin", None])
def test_hours_of_the_week_are_local(city, city_trips, time_zone):
    """Trips at 08:00 local time in winter take twice as long. The factor must apply at 08:00 in summer too."""
    trips = city_trips.sample(400)
    is_rush, clock = np.arange(400) % 2, pd.Timestamp("2025-01-07 07:10", tz=time_zone or "UTC").timestamp()
    start_s = clock + 3600 * is_rush
    trips = replace(
        trips, start_s=start_s, end_s=start_s + trips.routes.sum_driven(city.free_flow_time_s) * (1 + is_rush)
    )
    settings = RouteSettings(hidden=(8,), anchors=2, learned_costs=False).replace_values({"loop": {"epochs": 1}})
    model = train_route_model(city, trips, trips.sample(5), settings, time_zone=time_zone)
    queries = pd.DataFrame({"query_id": [0, 1], "origin_edge": 0, "destination_edge": 50})
    zoneless = pd.to_datetime(["2025-07-08 07:10", "2025-07-08 08:10"])
    early_s, rush_s = model.predict(queries.assign(time=zoneless.tz_localize("Europe/Berlin")))[
        "duration_s"
    ].to_pylist()
    assert rush_s > 1.5 * early_s
    if time_zone is None:
        assert model.predict(queries.assign(time=zoneless))["duration_s"].to_pylist() == [early_s, rush_s]
    else:
        with pytest.raises(AmbiguousValueError, match=r"2025-07-08T07:10:00 has no time zone.*--zone"):
            model.predict(queries.assign(time=zoneless))
