"""Orders and filters the time-sorted fixes of one trip or vehicle.

Each `drop_` kernel moves the remaining fixes to the front, returns their count, and sets the others' `statuses`.
"""

import numpy as np

from mobility.kernels.arrays import IntArray
from mobility.matching.jit import Record, RecordArray, njit_no_alloc
from mobility.matching.preprocessing.observations import compute_distance_m
from mobility.matching.statuses import FixStatus

# GPS error alone can displace a fix by this much.
_JUMP_SLACK_M = 150.0
_SPIKE_SLACK_M, _MAX_ACCELERATION_MPS2 = 80.0, 4.0
# The longest run of fixes that can be dropped as one jump.
_MAX_JUMP_FIX_COUNT = 8
# Bounds the search for duplicates among fixes with equal timestamps.
_MAX_TIE_FIX_COUNT = 64
# Fixes with equal timestamps were recorded over at most this long.
_MAX_CLOCK_RESOLUTION_S = 60.0
# A timestamp this far from all others of its trip or vehicle is a clock error.
_BAD_TIME_DISTANCE_S = 30 * 86_400.0


@njit_no_alloc
def clean_fixes(fixes: RecordArray, max_speed_mps: float, statuses: IntArray) -> int:
    """Applies every filter, and sets `clock_s`."""
    _order_ties(fixes)
    fixes = fixes[: _drop_bad_times(fixes, statuses)]
    fixes = fixes[: _drop_unusable(fixes, statuses)]
    _spread_ties(fixes)
    fixes = fixes[: _drop_jumps(fixes, max_speed_mps, statuses)]
    return _drop_spikes(fixes, statuses)


@njit_no_alloc
def _find_tie_end(fixes: RecordArray, first: int) -> int:
    end = first + 1
    while end < len(fixes) and fixes[end].time_s == fixes[first].time_s:
        end += 1
    return end


@njit_no_alloc
def _order_ties(fixes: RecordArray) -> None:
    """Reverses each run of equal timestamps if the rows are newest first.

    A stable descending sort leaves such runs oldest first, so they are reversed only if that shortens the trace.
    """
    descending_margin, saved_m, previous, first = 0, 0.0, -1, 0
    while first < len(fixes) and np.isfinite(fixes[first].time_s):
        end = _find_tie_end(fixes, first)
        if previous >= 0:
            descending_margin += 1 if fixes[first].row < fixes[previous].row else -1
            if end - previous > 2:
                forward_m = compute_distance_m(fixes[first - 1], fixes[first])
                difference_m = forward_m - compute_distance_m(fixes[previous], fixes[end - 1])
                saved_m += difference_m if np.isfinite(difference_m) else 0.0
        previous, first = first, end
    first = 0
    while descending_margin > 0 and saved_m > 0 and first < len(fixes):
        end = _find_tie_end(fixes, first)
        for offset in range((end - first) // 2):
            left, right = fixes[first + offset], fixes[end - 1 - offset]
            left.x_m, left.y_m, left.row, right.x_m, right.y_m, right.row = (
                right.x_m, right.y_m, right.row, left.x_m, left.y_m, left.row,
            )  # fmt: skip
        first = end


@njit_no_alloc
def _drop_bad_times(fixes: RecordArray, statuses: IntArray) -> int:
    """Drops a minority of fixes whose shared timestamp is far from every other, such as the Unix epoch."""
    kept_count, first, previous_s = 0, 0, -np.inf
    while first < len(fixes):
        end, time_s = _find_tie_end(fixes, first), fixes[first].time_s
        next_s = fixes[end].time_s if end < len(fixes) and np.isfinite(fixes[end].time_s) else np.inf
        is_bad = _BAD_TIME_DISTANCE_S < min(time_s - previous_s, next_s - time_s) < np.inf
        for index in range(first, end):
            if is_bad and 2 * (end - first) < len(fixes):
                statuses[fixes[index].row] = FixStatus.BAD_TIME
            else:
                fixes[kept_count] = fixes[index]
                kept_count += 1
        first, previous_s = end, time_s
    return kept_count


@njit_no_alloc
def _drop_unusable(fixes: RecordArray, statuses: IntArray) -> int:
    """Keeps the first copy of each fix that has a position, and a time unless none has. Missing times sort last."""
    timed_count = 0
    while timed_count < len(fixes) and np.isfinite(fixes[timed_count].time_s):
        timed_count += 1
    has_times = timed_count > 0 and fixes[timed_count - 1].time_s > fixes[0].time_s
    kept_count = 0
    for index in range(len(fixes)):
        fix = fixes[index]
        if statuses[fix.row] == FixStatus.BAD_POSITION:
            continue
        if 0 < timed_count <= index:
            statuses[fix.row] = FixStatus.MISSING_TIME
        elif has_times and _is_duplicate(fixes[max(kept_count - _MAX_TIE_FIX_COUNT, 0) : kept_count], fix):
            statuses[fix.row] = FixStatus.DUPLICATE
        elif not has_times and kept_count and compute_distance_m(fixes[kept_count - 1], fix) == 0:
            # Without times, a repeat of any earlier position may be a second lap.
            statuses[fix.row] = FixStatus.DUPLICATE
        else:
            fixes[kept_count] = fix
            if not has_times:
                fixes[kept_count].time_s = np.nan
            kept_count += 1
    return kept_count


@njit_no_alloc
def _is_duplicate(earlier: RecordArray, fix: Record) -> bool:
    for index in range(len(earlier) - 1, -1, -1):
        if earlier[index].time_s != fix.time_s:
            break
        if compute_distance_m(earlier[index], fix) == 0:
            return True
    return False


@njit_no_alloc
def _spread_ties(fixes: RecordArray) -> None:
    """Sets `clock_s`, spreading fixes with equal timestamps evenly over the time to the next timestamp."""
    first, resolution_s = 0, _MAX_CLOCK_RESOLUTION_S
    while first < len(fixes):
        end = _find_tie_end(fixes, first)
        if end < len(fixes):
            resolution_s = min(fixes[end].time_s - fixes[first].time_s, _MAX_CLOCK_RESOLUTION_S)
        for index in range(first, end):
            fixes[index].clock_s = fixes[index].time_s + resolution_s * (index - first) / (end - first)
        first = end


@njit_no_alloc
def _is_too_fast(before: Record, after: Record, max_speed_mps: float) -> bool:
    return compute_distance_m(before, after) > max_speed_mps * (after.clock_s - before.clock_s) + _JUMP_SLACK_M


@njit_no_alloc
def _drop_jumps(fixes: RecordArray, max_speed_mps: float, statuses: IntArray) -> int:
    """Drops short runs that cannot be reached at `max_speed_mps`. A permanent jump stays, and splits the route."""
    kept_count, index = 0, 0
    while index < len(fixes):
        if kept_count and _is_too_fast(fixes[kept_count - 1], fixes[index], max_speed_mps):
            # Of the two fixes, the one further from a third is the error.
            last = fixes[kept_count - 1]
            third = fixes[kept_count - 2] if kept_count > 1 else fixes[min(index + 2, len(fixes) - 1)]
            if compute_distance_m(third, last) > compute_distance_m(third, fixes[index]) and len(fixes) > 2:
                kept_count -= 1
                statuses[last.row] = FixStatus.JUMP
                continue
            end = index + 1
            while end < min(index + _MAX_JUMP_FIX_COUNT, len(fixes)) and _is_too_fast(last, fixes[end], max_speed_mps):
                end += 1
            is_temporary = end < len(fixes) and (
                compute_distance_m(last, fixes[end]) < compute_distance_m(fixes[end - 1], fixes[end])
            )
            if is_temporary or (index == len(fixes) - 1 and kept_count > 1):
                for dropped in range(index, end):
                    statuses[fixes[dropped].row] = FixStatus.JUMP
                index = end
                continue
        fixes[kept_count] = fixes[index]
        kept_count, index = kept_count + 1, index + 1
    return kept_count


@njit_no_alloc
def _drop_spikes(fixes: RecordArray, statuses: IntArray) -> int:
    """Drops a fix whose excursion from its two neighbours would need more than the maximum acceleration."""
    kept_count = 0
    for index in range(len(fixes)):
        if kept_count and index + 1 < len(fixes):
            before, fix, after = fixes[kept_count - 1], fixes[index], fixes[index + 1]
            via_fix_m = compute_distance_m(before, fix) + compute_distance_m(fix, after)
            excursion_m = (via_fix_m - compute_distance_m(before, after)) / 2
            allowed_m = _MAX_ACCELERATION_MPS2 * (fix.clock_s - before.clock_s) * (after.clock_s - fix.clock_s) / 2
            if excursion_m > allowed_m + _SPIKE_SLACK_M:
                statuses[fix.row] = FixStatus.JUMP
                continue
        fixes[kept_count] = fixes[index]
        kept_count += 1
    return kept_count
