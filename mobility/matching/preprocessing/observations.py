"""Clusters consecutive fixes that lie within GPS error of each other into the observations that the decoder matches.

This makes dense traces cheap, and reduces the jitter of a parked vehicle to one point.
"""

import numpy as np

from mobility.matching.jit import Record, RecordArray, njit_no_alloc

# `clock_s` is `time_s` with equal timestamps spread out. Both are NaN throughout a trip without times.
# `row` is the fix's index in the input table.
FIX = np.dtype(
    [
        *((name, np.float64) for name in ("x_m", "y_m", "time_s", "clock_s")),
        ("row", np.int64),
        ("follows_gap", np.bool_),
    ],
    align=True,
)
# The centroid of `fixes[first_fix:end_fix]`. Decoding sets `state`, `has_candidates` and `follows_long_gap`, which
# marks a gap that is too long to bridge. Route construction sets `traversal` and `route_m`, the position on the route.
# `alternative_count`, also set by decoding, is the number of other states that later fixes could still make the best.
OBSERVATION = np.dtype(
    [
        *((name, np.float64) for name in ("x_m", "y_m", "arrival_s", "departure_s", "route_m")),
        *((name, np.int64) for name in ("first_fix", "end_fix", "state", "traversal", "alternative_count")),
        *((name, np.bool_) for name in ("follows_gap", "follows_long_gap", "has_candidates")),
    ],
    align=True,
)
# A cluster is a stop if it lasts this long and has this many fixes.
_MIN_STOP_S, _MIN_STOP_FIX_COUNT = 15.0, 4
# A larger cluster tolerates more consecutive outliers, each within _OUTLIER_RADII times the cluster radius.
_MAX_OUTLIER_RUN, _OUTLIER_RADII, _FIXES_PER_OUTLIER = 5, 3.0, 12


@njit_no_alloc
def compute_distance_to_m(point: Record, x_m: float, y_m: float) -> float:
    return np.sqrt((point.x_m - x_m) ** 2 + (point.y_m - y_m) ** 2)


@njit_no_alloc
def compute_distance_m(point: Record, other: Record) -> float:
    return compute_distance_to_m(point, other.x_m, other.y_m)


@njit_no_alloc
def _reenters_circle(fixes: RecordArray, x_m: float, y_m: float, radius_m: float) -> bool:
    """Whether one of the fixes lies within the circle before any lies far outside it."""
    for fix in fixes:
        distance_m = compute_distance_to_m(fix, x_m, y_m)
        if not radius_m < distance_m <= _OUTLIER_RADII * radius_m:
            return distance_m <= radius_m
    return False


@njit_no_alloc
def find_leading_cluster(fixes: RecordArray, radius_m: float) -> tuple[int, float, float]:
    """Returns how many leading fixes stay within `radius_m` of their centroid, outliers aside, and the centroid."""
    size, x_m, y_m = 1, fixes[0].x_m, fixes[0].y_m
    while size < len(fixes):
        if not _reenters_circle(fixes[size : size + min(2 + size // 4, _MAX_OUTLIER_RUN + 1)], x_m, y_m, radius_m):
            break
        size += 1
        x_m += (fixes[size - 1].x_m - x_m) / size
        y_m += (fixes[size - 1].y_m - y_m) / size
    return size, x_m, y_m


@njit_no_alloc
def cluster_fixes(fixes: RecordArray, noise_m: float, observations: RecordArray) -> int:
    """Fills `observations` and returns their count. No observation spans a gap."""
    radius_m, count, first = max(22.0, 3 * noise_m), 0, 0
    for end in range(1, len(fixes) + 1):
        if end == len(fixes) or fixes[end].follows_gap:
            count += _cluster_run(fixes, first, end, radius_m, observations[count:])
            first = end
    return count


@njit_no_alloc
def _cluster_run(fixes: RecordArray, run_first: int, run_end: int, radius_m: float, observations: RecordArray) -> int:
    """If the vehicle is moving at the run's first or last fix, that fix is an observation by itself."""
    count, first = 0, run_first
    while first < run_end:
        size, x_m, y_m = find_leading_cluster(fixes[first:run_end], radius_m)
        is_stop = size >= _MIN_STOP_FIX_COUNT and fixes[first + size - 1].clock_s - fixes[first].clock_s >= _MIN_STOP_S
        if size > 1 and not is_stop and (first == run_first or first + size == run_end):
            max_size = 1 if first == run_first else size - 1
            size, x_m, y_m = find_leading_cluster(fixes[first : first + max_size], radius_m)
        end = first + size
        while is_stop and count and _belongs_to_stop(observations[count - 1], count == 1, size, x_m, y_m, radius_m):
            count -= 1
            earlier = observations[count]
            weight = (first - earlier.first_fix) / (end - earlier.first_fix)
            x_m, y_m = x_m + weight * (earlier.x_m - x_m), y_m + weight * (earlier.y_m - y_m)
            first = earlier.first_fix
        observation = observations[count]
        observation.x_m, observation.y_m, observation.first_fix, observation.end_fix = x_m, y_m, first, end
        observation.arrival_s, observation.departure_s = fixes[first].clock_s, fixes[end - 1].clock_s
        observation.follows_gap = fixes[first].follows_gap
        count, first = count + 1, end
    return count


@njit_no_alloc
def _belongs_to_stop(earlier: Record, is_first: bool, size: int, x_m: float, y_m: float, radius_m: float) -> bool:
    """Whether an observation is only the noisy beginning of the following stop, which has `size` fixes."""
    is_outlier = not is_first and _FIXES_PER_OUTLIER * (earlier.end_fix - earlier.first_fix) <= size
    return compute_distance_to_m(earlier, x_m, y_m) <= radius_m * (_OUTLIER_RADII if is_outlier else 1.0)
