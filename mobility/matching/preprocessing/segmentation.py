"""Finds gaps in a feed, and splits a vehicle's fixes into trips at vacant fixes, gaps and stops."""

from typing import NamedTuple

from mobility.kernels.arrays import BoolArray, IntArray
from mobility.matching.jit import ZERO, Record, RecordArray, njit_no_alloc
from mobility.matching.preprocessing.observations import compute_distance_to_m, find_leading_cluster
from mobility.matching.statuses import FixStatus

# An interval is atypical if it is this multiple of at least half of the intervals in the window on either side.
_ATYPICAL_INTERVAL_RATIO, _INTERVAL_WINDOW = 3, 8
# This multiple of `max_gap_s` is a gap in any feed.
_UNCONDITIONAL_GAP_RATIO = 6


class TripLimits(NamedTuple):
    """The `RecoverySettings` that preprocessing reads, in the form that kernels accept."""

    max_speed_mps: float
    max_gap_s: float
    stop_s: float
    stop_radius_m: float


@njit_no_alloc
def mark_gaps(fixes: RecordArray, max_gap_s: float) -> None:
    """Sets `follows_gap`. A feed whose intervals are all long is sparse, and has no gaps."""
    for index in range(len(fixes)):
        interval_s = fixes[index].clock_s - fixes[max(index - 1, 0)].clock_s
        fixes[index].follows_gap = interval_s > max_gap_s and (
            interval_s > _UNCONDITIONAL_GAP_RATIO * max_gap_s or _is_atypical_interval(fixes, index, interval_s)
        )


@njit_no_alloc
def _is_atypical_interval(fixes: RecordArray, index: int, interval_s: float) -> bool:
    first, end = max(index - _INTERVAL_WINDOW, 1), min(index + _INTERVAL_WINDOW + 1, len(fixes))
    neighbour_count, similar_count = end - first - 1, 0
    for other in range(first, end):
        other_s = fixes[other].clock_s - fixes[other - 1].clock_s
        similar_count += other != index and _ATYPICAL_INTERVAL_RATIO * other_s > interval_s
    return neighbour_count > 0 and 2 * similar_count <= neighbour_count


@njit_no_alloc
def split_into_trips(
    fixes: RecordArray, is_vacant: BoolArray, limits: TripLimits, statuses: IntArray, trips: RecordArray
) -> int:
    """Fills `trips` with the ranges of one vehicle's trips, and returns their count."""
    trip_count = first = ZERO
    while first < len(fixes):
        if is_vacant[fixes[first].row]:
            statuses[fixes[first].row] = FixStatus.VACANT
            first += 1
            continue
        end = first + 1
        while end < len(fixes) and not is_vacant[fixes[end].row] and not fixes[end].follows_gap:
            end += 1
        trip_count += _split_at_stops(fixes, first, end, limits, statuses, trips[trip_count:])
        first = end
    return trip_count


@njit_no_alloc
def _split_at_stops(
    fixes: RecordArray, first: int, end: int, limits: TripLimits, statuses: IntArray, trips: RecordArray
) -> int:
    index, trip_count = first, 0
    while index < end:
        size, x_m, y_m = find_leading_cluster(fixes[index:end], limits.stop_radius_m)
        arrival, departure, index = index, index + size - 1, index + size
        if not fixes[departure].clock_s - fixes[arrival].clock_s >= limits.stop_s:
            continue
        # Fixes that approach or leave the centroid belong to the adjacent trips.
        while arrival + 1 < departure and _is_nearer(fixes[arrival + 1], fixes[arrival], x_m, y_m):
            arrival += 1
        while departure - 1 > arrival and _is_nearer(fixes[departure - 1], fixes[departure], x_m, y_m):
            departure -= 1
        stop_first, stop_end = first, departure if index < end else end
        if _leaves_circle(fixes[first : arrival + 1], x_m, y_m, 2 * limits.stop_radius_m):
            trips[trip_count].first_fix, trips[trip_count].end_fix = first, arrival + 1
            trip_count, stop_first = trip_count + 1, arrival + 1
        if not _leaves_circle(fixes[departure:end], x_m, y_m, 2 * limits.stop_radius_m):
            stop_end = index = end
        for stopped in range(stop_first, stop_end):
            statuses[fixes[stopped].row] = FixStatus.STOPPED
        first = stop_end
    if first < end:
        trips[trip_count].first_fix, trips[trip_count].end_fix = first, end
        trip_count += 1
    return trip_count


@njit_no_alloc
def _is_nearer(fix: Record, other: Record, x_m: float, y_m: float) -> bool:
    return compute_distance_to_m(fix, x_m, y_m) < compute_distance_to_m(other, x_m, y_m)


@njit_no_alloc
def _leaves_circle(fixes: RecordArray, x_m: float, y_m: float, radius_m: float) -> bool:
    index = 0
    while index < len(fixes) and compute_distance_to_m(fixes[index], x_m, y_m) <= radius_m:
        index += 1
    return index < len(fixes)
