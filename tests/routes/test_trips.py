from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility import InputError
from mobility.network.legs import interpolate_positions
from mobility.routes.training.splitting import cut_loops, split_trips
from mobility.routes.trips import (
    EVALUATED_STATUSES,
    TRAINING_STATUSES,
    RouteStatus,
    Trips,
    count_statuses,
    find_route_turns,
    validate_routes,
)
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from tests.oracles import list_turns, split_by_time, to_lists


def read_trips(network, **columns):
    table = conform_table({"trip_id": range(len(columns["edges"])), **columns}, ROUTES)
    return Trips.from_table(validate_routes(network, table, 2), TRAINING_STATUSES)


def test_each_route_gets_the_right_status(city, city_trips):
    route = max(to_lists(city_trips.edges), key=len)
    forward, backward = next((a, b) for a, b in list_turns(city) if city.source[a] == city.target[b])
    cases = [
        (route, RouteStatus.OK),
        ([route[0], *route], RouteStatus.OK),
        ([*route, 10**6], RouteStatus.UNKNOWN_EDGE),
        ([route[0], None, route[1]], RouteStatus.UNKNOWN_EDGE),
        (route[::2], RouteStatus.DISCONNECTED),
        (route[:1], RouteStatus.TOO_SHORT),
        ([forward, backward, forward], RouteStatus.HAS_LOOP),
        ([], RouteStatus.TOO_SHORT),
        (None, RouteStatus.TOO_SHORT),
    ]
    table = pa.table({"trip_id": range(len(cases)), "edges": [edges for edges, _ in cases]})
    validated = validate_routes(city, conform_table(table, ROUTES), 2)
    statuses = validated["status"].to_numpy()
    assert statuses.tolist() == [status for _, status in cases]
    assert to_lists(Trips.from_table(validated).edges) == [route, route]
    with pytest.raises(InputError, match=r"most routes do not fit .* row 3"):
        count_statuses(statuses, "routes.csv", EVALUATED_STATUSES, 1)
    with pytest.raises(InputError, match="at least 5"):
        count_statuses(statuses[:3], "routes.csv", EVALUATED_STATUSES, 5)


def test_a_route_end_comes_from_its_offset_or_else_its_point(city, city_trips):
    route = to_lists(city_trips.edges)[0]
    (lon,), (lat,), _ = interpolate_positions(city, np.array(route[:1]), np.array([0.25]))
    offset_m = 0.6 * city.length_m[route[0]]
    points = {"origin_lon": [lon, lon, None], "origin_lat": [lat, lat, None]}
    trips = read_trips(city, edges=[route] * 3, start_offset_m=[offset_m, None, None], **points)
    assert trips.routes.start_fractions == pytest.approx([0.6, 0.25, 0], abs=1e-4)
    assert trips.routes.end_fractions.tolist() == [1, 1, 1]


def test_the_split_is_60_20_20_by_time(city_trips):
    parts = split_by_time(city_trips)
    assert [len(part) / len(city_trips) for part in parts] == pytest.approx([0.6, 0.2, 0.2], abs=1e-3)
    assert all(older.start_s.max() <= newer.start_s.min() for older, newer in pairwise(parts))
    assert sorted(np.concatenate([part.keys for part in parts])) == sorted(city_trips.keys)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.integers(0, 2**32))
def test_splitting_keeps_every_edge_in_legal_loop_free_parts(restricted_city, seed):
    network, rng = restricted_city, np.random.default_rng(seed)
    walks = [[edge] for edge in rng.integers(network.edges.num_rows, size=3)]
    for walk in walks * 30:
        walk.append(rng.choice(network.outgoing_edges.take(network.target[walk[-1:]]).values))
    entry_times = [1.7e9 + 10 * np.arange(31)] * 3
    trips = read_trips(network, edges=walks, entry_times=entry_times, end_time=[1.7e9 + 310] * 3)
    parts = split_trips(network, trips, min_edges=1)
    assert network.edge_rows[parts.edges.values].tolist() == np.concatenate(walks).tolist()
    assert (find_route_turns(network, parts.edges).values >= 0).all()
    assert all(len(set(network.edge_rows[part])) == len(part) for part in to_lists(parts.edges))
    assert (parts.end_s - parts.start_s).tolist() == (10 * parts.edges.sizes).tolist()


def test_a_loop_is_split_at_its_midpoint_or_removed(city):
    cycle = [0]
    while len(cycle) < 4 or city.target[cycle[-1]] != city.source[cycle[0]]:
        turns = np.arange(*city.turns.offsets[cycle[-1] : cycle[-1] + 2])
        turns = turns[~city.is_u_turn[turns]]
        edge = int(city.turns.target[turns[city.turn_angle[turns].argmax()]])
        cycle = cycle[cycle.index(edge) :] if edge in cycle else [*cycle, edge]
    route, middle = [*cycle, cycle[0]], (len(cycle) + 1) // 2
    assert to_lists(split_trips(city, read_trips(city, edges=[route]), 2).edges) == [route[:middle], route[middle:]]
    looped, entry_times = [cycle[-1], *cycle[:-1], cycle[-1], cycle[0]], 1.7e9 + 10 * np.arange(len(cycle) + 2)
    cut = cut_loops(city, read_trips(city, edges=[looped], entry_times=[entry_times], end_time=[1.8e9]))
    assert to_lists(cut.edges) == [[cycle[-1], cycle[0]]]
    assert np.array_equal([*cut.entry_s, *cut.end_s], [np.nan, entry_times[-1], np.nan], equal_nan=True)
