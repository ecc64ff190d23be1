"""Travel times of edges and hours, and the timed paths that they are learned from."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mobility.kernels.arrays import FloatArray, IntArray, Ragged, compute_offsets
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.travel_time.local_time import convert_to_local_time
from mobility.routes.trips import Trips

HOURS_PER_WEEK = 168
# A mean speed outside this range indicates a wrong clock or a long stop.
MIN_SPEED_M_S, MAX_SPEED_M_S = 0.3, 70.0


class TimedPaths(NamedTuple):
    """Paths of known duration. Times are local wall-clock seconds."""

    paths: PartialRoutes
    start_s: FloatArray
    end_s: FloatArray
    # The key of each path's trip.
    keys: NDArray[np.uint64]

    @property
    def duration_s(self) -> FloatArray:
        return self.end_s - self.start_s

    def take(self, rows: IntArray) -> TimedPaths:
        return TimedPaths(self.paths.take(rows), self.start_s[rows], self.end_s[rows], self.keys[rows])


class TravelTimes(NamedTuple):
    edge_s: FloatArray
    # One for each hour of the week, and a last one for an unknown time.
    hour_factor: FloatArray


def get_timed_routes(trips: Trips) -> PartialRoutes:
    """The parts that the trips' durations refer to. An end with an unknown position is at its expected position."""
    is_single_edge = trips.edges.sizes == 1
    starts, ends = trips.start_fractions, trips.end_fractions
    expected_starts = np.where(is_single_edge, np.nan_to_num(ends / 2, nan=1 / 3), 0.5)
    starts = np.where(np.isnan(starts), expected_starts, starts)
    ends = np.where(np.isnan(ends), np.where(is_single_edge, (1 + starts) / 2, 0.5), ends)
    return PartialRoutes(trips.edges, starts, ends)


def extract_timed_trips(network: Network, trips: Trips, time_zone: str | None) -> TimedPaths:
    """One path for each trip with a plausible duration. A trip without an end time ends on entering its last edge."""
    routes, has_end = get_timed_routes(trips), ~np.isnan(trips.end_s)
    routes = routes._replace(end_fractions=np.where(has_end, routes.end_fractions, 0.0))
    end_s = np.where(has_end, trips.end_s, trips.entry_s[trips.edges.offsets[1:] - 1])
    return _select_plausible_paths(network, TimedPaths(routes, trips.start_s, end_s, trips.keys), time_zone)


def extract_timed_paths(network: Network, trips: Trips, time_zone: str | None = None) -> TimedPaths:
    """Single edges where a trip has entry times, and otherwise the whole trip."""
    edges, exit_s = trips.edges, np.roll(trips.entry_s, -1)
    is_timed = exit_s > trips.entry_s
    # The time on a trip's first and last edge includes boarding and parking.
    is_timed[edges.offsets[:-1]] = is_timed[edges.offsets[1:] - 1] = False
    whole_rows = np.flatnonzero(edges.sum_rows(is_timed) == 0)
    whole_trips, ones = get_timed_routes(trips).take(whole_rows), np.ones(is_timed.sum(), np.int64)
    paths = PartialRoutes(
        Ragged(
            compute_offsets(np.append(ones, whole_trips.edges.sizes)),
            np.append(edges.values[is_timed], whole_trips.edges.values),
        ),
        np.append(ones * 0.0, whole_trips.start_fractions),
        np.append(ones, whole_trips.end_fractions),
    )
    start_s = np.append(trips.entry_s[is_timed], trips.start_s[whole_rows])
    end_s = np.append(exit_s[is_timed], trips.end_s[whole_rows])
    keys = trips.keys[np.append(edges.row_indices[is_timed], whole_rows)]
    return _select_plausible_paths(network, TimedPaths(paths, start_s, end_s, keys), time_zone)


def _select_plausible_paths(network: Network, timed: TimedPaths, time_zone: str | None) -> TimedPaths:
    """Also converts Unix times to local ones, by the UTC offset at each path's start."""
    length_m, duration_s = timed.paths.sum_driven(network.length_m), timed.duration_s
    timed = timed.take(
        np.flatnonzero((length_m > MIN_SPEED_M_S * duration_s) & (length_m < MAX_SPEED_M_S * duration_s))
    )
    start_s = convert_to_local_time(timed.start_s, time_zone)
    return timed._replace(start_s=start_s, end_s=start_s + timed.duration_s)


def compute_hour_of_week(time_s: FloatArray) -> IntArray:
    """Counted from Thursday 00:00, where Unix time begins. NaN gives `HOURS_PER_WEEK`."""
    return np.where(np.isnan(time_s), HOURS_PER_WEEK, time_s // 3600 % HOURS_PER_WEEK).astype(np.int64)
