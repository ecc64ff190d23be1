"""Groups and sorts the rows of a GPS table, and turns them into cleaned traces, one for each trip."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numba import njit

from mobility.geo.geodesy import Projection, is_valid_lon_lat, project_to_metres
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.matching.jit import RecordArray, njit_no_alloc
from mobility.matching.preprocessing.cleaning import clean_fixes
from mobility.matching.preprocessing.observations import FIX
from mobility.matching.preprocessing.segmentation import TripLimits, mark_gaps, split_into_trips
from mobility.matching.settings import RecoverySettings
from mobility.matching.statuses import FixStatus
from mobility.tables.columns import combine_chunks, get_floats
from mobility.tables.zero_copy import are_plain_integers

# `row` is an input row that holds the trip's ids, and `number` counts a vehicle's trips from 0.
_TRIP = np.dtype([(name, np.int64) for name in ("first_fix", "end_fix", "row", "number")])


class Traces(NamedTuple):
    """A trip's fixes are `fixes[trip.first_fix : trip.end_fix]`. The other arrays have an item for each input row."""

    fixes: RecordArray
    trips: RecordArray
    # A fix that belongs to a trip is ISOLATED until it is matched.
    statuses: IntArray
    lon: FloatArray
    lat: FloatArray


def build_traces(gps: pa.Table, projection: Projection, settings: RecoverySettings, max_speed_mps: float) -> Traces:
    """Takes a conformed GPS table. Trips are in the order in which their ids first appear."""
    names = gps.schema.names
    by_vehicle = "trip_id" not in names
    groups = _encode_ids(gps["vehicle_id" if by_vehicle else "trip_id"])
    if not by_vehicle and "vehicle_id" in names:
        # Some fleets number each vehicle's trips from 1.
        pairs = groups * (len(groups) + 1) + _encode_ids(gps["vehicle_id"]) + 1
        groups = _encode_ids(pa.chunked_array([pa.array(pairs, mask=groups < 0)]))
    lon, lat, time_s = columns = get_floats(gps, "lon"), get_floats(gps, "lat"), get_floats(gps, "time")
    for column in columns:
        # Arrow returns some columns read-only, and numba would compile the kernels for each combination.
        column.setflags(write=False)
    has_occupancy = by_vehicle and "occupied" in names
    is_vacant = ~gps["occupied"].fill_null(True).to_numpy() if has_occupancy else np.zeros(len(lon), bool)
    limits = TripLimits(*map(float, (max_speed_mps, settings.max_gap_s, settings.stop_s, settings.stop_radius_m)))
    fixes, statuses = _project_fixes(_sort_rows(groups, time_s), projection.axes, lon, lat, time_s)
    return Traces(fixes, _find_trips(fixes, groups, by_vehicle, is_vacant, limits, statuses), statuses, lon, lat)


def _encode_ids(ids: pa.ChunkedArray) -> IntArray:
    """Numbers the ids in order of first appearance, with -1 for a missing one."""
    if are_plain_integers(ids):
        values = ids.to_numpy().astype(np.int64, copy=False)
        values.setflags(write=False)
        if len(codes := _rank_sorted_prefix(values)) == len(ids):
            return codes
    codes = combine_chunks(ids).dictionary_encode().indices
    return (codes.fill_null(-1) if codes.null_count else codes).to_numpy().astype(np.int64)


@njit(cache=True)
def _rank_sorted_prefix(ids: IntArray) -> IntArray:
    """The dense ranks of the longest non-decreasing prefix, which need no hash table."""
    ranks = np.zeros(len(ids), np.int64)
    for index in range(1, len(ids)):
        if ids[index] < ids[index - 1]:
            return ranks[:index]
        ranks[index] = ranks[index - 1] + (ids[index] > ids[index - 1])
    return ranks


def _sort_rows(groups: IntArray, time_s: FloatArray) -> IntArray:
    """By group, then time, then row. Most feeds are in that order already, or in time order within each group."""
    order = np.arange(len(groups))
    if _is_sorted(order, groups, time_s):
        return order
    order = np.argsort(groups, kind="stable")
    return order if _is_sorted(order, groups, time_s) else np.lexsort((time_s, groups))


@njit_no_alloc
def _is_sorted(order: IntArray, groups: IntArray, time_s: FloatArray) -> bool:
    for index in range(1, len(order)):
        previous, row = order[index - 1], order[index]
        if groups[previous] > groups[row]:
            return False
        if groups[previous] == groups[row] and not (time_s[previous] <= time_s[row] or np.isnan(time_s[row])):
            return False
    return True


@njit(cache=True, nogil=True)
def _project_fixes(
    order: IntArray, axes: FloatArray, lon: FloatArray, lat: FloatArray, time_s: FloatArray
) -> tuple[RecordArray, IntArray]:
    fixes, statuses = np.empty(len(order), FIX), np.empty(len(order), np.int8)
    for index, row in enumerate(order):
        fix = fixes[index]
        fix.x_m, fix.y_m = project_to_metres(axes, lon[row], lat[row])
        fix.row, fix.time_s = row, time_s[row]
        statuses[row] = FixStatus.ISOLATED if is_valid_lon_lat(lon[row], lat[row]) else FixStatus.BAD_POSITION
    return fixes, statuses


@njit(cache=True, nogil=True)
def _find_trips(
    fixes: RecordArray, groups: IntArray, by_vehicle: bool, is_vacant: BoolArray, limits: TripLimits, statuses: IntArray
) -> RecordArray:
    """Moves each group's usable fixes to the front of its range in `fixes`, and returns the trips."""
    trips, trip_count, first = np.empty(len(fixes), _TRIP), 0, 0
    while first < len(fixes):
        row, end = fixes[first].row, first + 1
        while end < len(fixes) and groups[fixes[end].row] == groups[row]:
            end += 1
        group_fixes = fixes[first:end]
        if groups[row] < 0:
            for fix in group_fixes:
                statuses[fix.row] = FixStatus.MISSING_ID
        else:
            group_fixes = group_fixes[: clean_fixes(group_fixes, limits.max_speed_mps, statuses)]
            mark_gaps(group_fixes, limits.max_gap_s)
            if by_vehicle:
                new_count = split_into_trips(group_fixes, is_vacant, limits, statuses, trips[trip_count:])
            else:
                trips[trip_count].first_fix, trips[trip_count].end_fix, new_count = 0, len(group_fixes), 1
            for number in range(new_count):
                trip = trips[trip_count + number]
                trip.first_fix, trip.end_fix = first + trip.first_fix, first + trip.end_fix
                trip.row, trip.number = row, number
            trip_count += new_count
        first = end
    return trips[:trip_count].copy()
