"""Separates the trips of different files or users that share an id, and keeps a trip that spans files whole."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import AmbiguousValueError
from mobility.kernels.arrays import BoolArray, IntArray
from mobility.tables.columns import combine_chunks, get_floats

# Consecutive fixes in different files can be of one trip if they are within these limits.
_MAX_GAP_S, _MAX_SPEED_MPS, _GPS_ERROR_M = 300.0, 40.0, 100.0
# Assumed between fixes that have no time.
_DEFAULT_GAP_S = 30.0
_DAY_S = 86_400.0
# The longest gap between consecutive stays of one trip, and the length assumed for a stay that has no `checkout`.
_MAX_STAY_GAP_S, _DEFAULT_STAY_S = 7 * _DAY_S, 28 * _DAY_S
# An id is one trip if this share of its transitions between files is within the limits. The rest may be outliers.
_MIN_CONTINUOUS_SHARE = 0.8
_METRES_PER_DEGREE = 111_195.0


def separate_trips(table: pa.Table, file_indices: IntArray, labels: Sequence[str]) -> pa.Table:
    """Renames each trip that shares its ids with a different trip to `LABEL/ID`, after the file in which it starts.

    `table` holds GPS or stays. It must have all the rows of its ids, in file order, and `file_indices` gives each
    row's index in `labels`. If it is a part of its input, its column `row` gives each row's index in the input.
    """
    are_stays = "utrip_id" in table.column_names
    id_name, time_name = ("utrip_id", "checkin") if are_stays else ("trip_id", "time")
    table = separate_users(table)
    if id_name not in table.column_names or not table.num_rows or file_indices[0] == file_indices[-1]:
        return table
    keys = _encode_values(table, id_name) * (table.num_rows + 1) + _encode_values(table, "vehicle_id")
    # A piece is the rows of one id in one file. Pieces are sorted by id, and then by file.
    order = np.argsort(keys, kind="stable")
    starts_id = np.diff(keys[order], prepend=-1) != 0
    starts_piece = starts_id | (np.diff(file_indices[order], prepend=-1) != 0)
    pieces = np.empty_like(order)
    pieces[order] = starts_piece.cumsum() - 1
    piece_ids, piece_files = starts_id.cumsum()[starts_piece] - 1, file_indices[order][starts_piece]
    rows = order[(np.bincount(piece_ids) > 1)[piece_ids[pieces[order]]]]
    rows = rows if are_stays else rows[np.isfinite(get_floats(table, "lon") + get_floats(table, "lat"))[rows]]
    rows = rows[np.lexsort((get_floats(table, time_name)[rows], keys[rows]))]

    transitions = np.flatnonzero((np.diff(keys[rows]) == 0) & (np.diff(pieces[rows]) != 0))
    before, after = rows[transitions], rows[transitions + 1]
    entries, exits = (np.bincount(pieces[side], minlength=len(piece_ids)) for side in (after, before))
    if are_stays:
        # Pieces that alternate in time, and single stays, are what a shuffle into files leaves of one trip.
        could_be_trip = (np.bincount(pieces) > 1) & (entries <= 1) & (exits <= 1)
        continuous, are_adjacent = _are_stays_continuous(table, before, after, pieces, could_be_trip)
        if "row" not in table.column_names:
            # Row order is no evidence where an id fills a file, since it would end that file in any case.
            fills_file = np.bincount(pieces) == np.bincount(file_indices)[piece_files]
            _reject_ambiguous_trips(table, before[are_adjacent & fills_file[pieces[before]]], file_indices, labels)
    else:
        continuous = _are_fixes_continuous(table, before, after)
    balance = np.bincount(piece_ids[pieces[after]], continuous - _MIN_CONTINUOUS_SHARE, piece_ids[-1] + 1)
    is_shared = (balance < -1e-9)[piece_ids]
    if not is_shared.any():
        return table
    # Among trips that share an id, a piece continues the one in the preceding file if it takes over from it, once.
    continues = continuous & (pieces[after] == pieces[before] + 1) & (file_indices[after] == file_indices[before] + 1)
    continues &= (entries[pieces[after]] == 1) & (exits[pieces[before]] == 1)
    first_pieces = np.arange(len(piece_ids))
    first_pieces[pieces[after][continues]] = 0
    first_files = piece_files[np.maximum.accumulate(first_pieces)]
    return _prefix_ids(table, id_name, pa.array(labels).take(first_files[pieces]), is_shared[pieces])


def separate_users(table: pa.Table) -> pa.Table:
    """Renames the trips of stays to `USER/ID` where several users have one `utrip_id`. Other tables are unchanged."""
    if not {"utrip_id", "user_id"} <= set(table.column_names):
        return table
    trips, users = _encode_values(table, "utrip_id"), _encode_values(table, "user_id")
    one_user_by_trip = np.zeros(table.num_rows + 1, np.int64)
    one_user_by_trip[trips[users > 0]] = users[users > 0]
    is_shared = np.isin(trips, trips[(users > 0) & (users != one_user_by_trip[trips])]) & (users > 0)
    return _prefix_ids(table, "utrip_id", combine_chunks(table["user_id"]), is_shared) if is_shared.any() else table


def _are_fixes_continuous(gps: pa.Table, before: IntArray, after: IntArray) -> BoolArray:
    lon, lat, time_s = (get_floats(gps, name) for name in ("lon", "lat", "time"))
    gap_s = np.nan_to_num(time_s[after] - time_s[before], nan=_DEFAULT_GAP_S)
    degrees = np.hypot((lon[after] - lon[before]) * np.cos(np.radians(lat[after])), lat[after] - lat[before])
    return (gap_s <= _MAX_GAP_S) & (degrees * _METRES_PER_DEGREE <= _MAX_SPEED_MPS * gap_s + _GPS_ERROR_M)


def _are_stays_continuous(
    stays: pa.Table, before: IntArray, after: IntArray, pieces: IntArray, could_be_trip: BoolArray
) -> tuple[BoolArray, BoolArray]:
    """False where the stays overlap, or where two pieces that could each be a trip are too far apart.

    The second array marks the transitions without dates that are continuous only because their rows are adjacent.
    """
    checkin_s, checkout_s = get_floats(stays, "checkin"), get_floats(stays, "checkout")
    gap_s = checkin_s[after] - np.where(np.isnan(checkout_s), checkin_s + _DEFAULT_STAY_S, checkout_s)[before]
    overlaps = checkin_s[after] < checkout_s[before] - _DAY_S
    input_rows = stays["row"].to_numpy() if "row" in stays.column_names else np.arange(stays.num_rows)
    # Without dates, an id with a run of consecutive rows in each file is two trips, unless their user is the same.
    run_starts = (np.diff(input_rows, prepend=-2) != 1) | (np.diff(pieces, prepend=-1) != 0)
    is_one_run, users = np.bincount(pieces, run_starts) == 1, _encode_values(stays, "user_id")
    has_same_user = (users[before] > 0) & (users[before] == users[after])
    are_runs = is_one_run[pieces[before]] & is_one_run[pieces[after]]
    are_apart = np.where(np.isnan(gap_s), are_runs & ~has_same_user, gap_s > _MAX_STAY_GAP_S)
    are_apart &= could_be_trip[pieces[before]] & could_be_trip[pieces[after]]
    are_adjacent = input_rows[after] == input_rows[before] + 1
    return ~overlaps & ~(are_apart & ~are_adjacent), are_apart & are_adjacent & np.isnan(gap_s)


def _reject_ambiguous_trips(stays: pa.Table, rows: IntArray, file_indices: IntArray, labels: Sequence[str]) -> None:
    if len(rows):
        first, second = (labels[index] for index in file_indices[[rows[0], rows[0] + 1]])
        raise AmbiguousValueError(
            f"The `utrip_id` {stays['utrip_id'][rows[0]].as_py()!r} fills the file {first} and begins {second}, and no "
            "`checkin` or `user_id` tells one trip from two. Give --columns user_id=@file if the files hold different "
            "trips, or else join the files."
        )


def _encode_values(table: pa.Table, name: str) -> IntArray:
    """A code from 1 for each distinct value, and 0 for a missing value or column."""
    if name not in table.column_names:
        return np.zeros(table.num_rows, np.int64)
    return combine_chunks(table[name]).dictionary_encode().indices.fill_null(-1).to_numpy().astype(np.int64) + 1


def _prefix_ids(table: pa.Table, name: str, prefixes: pa.Array, is_prefixed: BoolArray) -> pa.Table:
    ids = combine_chunks(table[name]).cast(pa.string())
    renamed = pc.if_else(is_prefixed, pc.binary_join_element_wise(prefixes, ids, "/"), ids)
    return table.set_column(table.column_names.index(name), name, renamed)
