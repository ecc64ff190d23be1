"""Simulated trips in Booking.com's columns.

Cities lie in countries on a plane, and their attractiveness is log-normal. A trip begins in an attractive city, tends
to keep its heading from one nearby city to the next, and sometimes ends where it began.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.spatial import KDTree

from mobility.kernels.arrays import FloatArray, IntArray, Ragged, compute_offsets

_NEIGHBOUR_COUNT = 24
_HUB_COUNT = 8
_MIN_TRIP_LENGTH = 4
_FIRST_DAY = np.datetime64("2016-01-01").astype(np.int32)


class _Geography(NamedTuple):
    """Each city's position, attractiveness and country, and the cities that a trip may move to from it."""

    positions: FloatArray
    attractiveness: FloatArray
    countries: IntArray
    choice_sets: IntArray


def simulate_stays(trips: int, cities: int, seed: int = 0) -> pa.Table:
    """About 5.4 stays a trip. The geography depends on `cities` alone, so two seeds give training and test data."""
    geography, rng = _generate_geography(cities), np.random.default_rng([cities, seed + 1])
    trip_lengths = _MIN_TRIP_LENGTH - 1 + rng.geometric(0.42, trips)
    stays = Ragged(compute_offsets(trip_lengths), _sample_city_sequences(geography, trip_lengths, rng))
    trip_indices = stays.row_indices
    nights = rng.geometric(0.6, len(trip_indices)) + (
        geography.attractiveness[stays.values] > np.quantile(geography.attractiveness, 0.98)
    )
    elapsed_days = compute_offsets(nights)[:-1]
    checkin = (
        _FIRST_DAY
        + rng.integers(0, 420, trips)[trip_indices]
        + elapsed_days
        - elapsed_days[stays.offsets[trip_indices]]
    )
    user_ids = pa.array(seed * 10**8 + 10**6 + trip_indices)
    return pa.table(
        {
            "user_id": user_ids,
            "checkin": pa.array(checkin.astype(np.int32), pa.date32()),
            "checkout": pa.array((checkin + nights).astype(np.int32), pa.date32()),
            "city_id": stays.values + 1,
            "device_class": pa.array(["desktop", "mobile", "tablet"]).take(
                rng.choice(3, trips, p=[0.6, 0.3, 0.1])[trip_indices]
            ),
            "affiliate_id": np.minimum(rng.zipf(1.5, trips), 3000)[trip_indices],
            "booker_country": _format_country_names(rng.integers(0, 5, trips)[trip_indices]),
            "hotel_country": _format_country_names(geography.countries[stays.values]),
            "utrip_id": pc.binary_join_element_wise(user_ids.cast(pa.string()), "1", "_"),
        }
    )


def _generate_geography(city_count: int) -> _Geography:
    rng = np.random.default_rng([city_count, 0])
    country_count = max(1, round(city_count**0.5))
    country_weights = 1 / np.arange(2, country_count + 2)
    countries = rng.choice(country_count, city_count, p=country_weights / country_weights.sum())
    spread = np.sqrt(country_weights / country_weights.sum())[countries, None] / 6
    positions = rng.random((country_count, 2))[countries] + spread * rng.standard_normal((city_count, 2))
    attractiveness = rng.lognormal(0, 1.3, city_count)
    hubs = np.argsort(-attractiveness)[: max(1, city_count // 40)]
    nearby = KDTree(positions).query(positions, range(1, min(_NEIGHBOUR_COUNT, city_count) + 1))[1]
    nearby_hubs = hubs[KDTree(positions[hubs]).query(positions, range(1, min(_HUB_COUNT, len(hubs)) + 1))[1]]
    return _Geography(positions, attractiveness, countries, np.hstack([nearby, nearby_hubs]))


def _sample_city_sequences(geography: _Geography, trip_lengths: IntArray, rng: np.random.Generator) -> IntArray:
    """Samples each transition from a multinomial logit, vectorised over trips."""
    starts = compute_offsets(trip_lengths)[:-1]
    sequences = np.empty(trip_lengths.sum(), np.int64)
    sequences[starts] = rng.choice(
        len(geography.attractiveness),
        len(trip_lengths),
        p=geography.attractiveness**1.5 / (geography.attractiveness**1.5).sum(),
    )
    headings = rng.standard_normal((len(trip_lengths), 2))
    for step in range(1, trip_lengths.max()):
        active_trips = np.flatnonzero(trip_lengths > step)
        rows = starts[active_trips] + step
        choice_sets = geography.choice_sets[sequences[rows - 1]]
        displacements = geography.positions[choice_sets] - geography.positions[sequences[rows - 1], None]
        distances = np.linalg.norm(displacements, axis=2) + 1e-9
        utility = (
            np.log(geography.attractiveness[choice_sets])
            + 1.5 * np.einsum("tox,tx->to", displacements, headings[active_trips]) / distances
        )
        utility -= 2 * np.log1p(distances / np.median(distances, axis=1, keepdims=True))
        chosen = choice_sets[np.arange(len(rows)), (utility + rng.gumbel(size=utility.shape)).argmax(axis=1)]
        is_return = (trip_lengths[active_trips] == step + 1) & (rng.random(len(rows)) < 0.15)
        sequences[rows] = np.where(is_return, sequences[starts[active_trips]], chosen)
    return sequences


def _format_country_names(indices: IntArray) -> pa.Array:
    return pc.binary_join_element_wise("Country", pa.array(indices + 1).cast(pa.string()), " ")
