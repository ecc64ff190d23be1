"""Groups stays into ordered trips, and makes each stay the target of the prefix before it.

An examples table has one row per stay, and each trip's rows are contiguous. A row's prefix is the `prefix_length` rows
above it, so the prefixes need no storage of their own.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import InputError
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged, compute_offsets
from mobility.tables.columns import get_floats

# Numeric features, grouped by what must be known to compute them: the prefix, the target's dates, the trip's end.
PREFIX_FEATURES = ("stays_so_far", "cities_so_far", "days_so_far", "previous_nights")
TARGET_FEATURES = ("nights", "days_since_start", "days_since_previous")
TRIP_END_FEATURES = ("days_to_end", "trip_stays")
SECONDS_PER_DAY = 86_400.0
# The columns that reveal where a stay is.
LOCATION_COLUMNS = ("city_id", "hotel_country", "lon", "lat", "category")
_COPIED_COLUMNS = ("utrip_id", "user_id", "device_class", "affiliate_id", "booker_country", *LOCATION_COLUMNS)


def add_row_numbers(stays: pa.Table, source_name: str = "The stays table") -> pa.Table:
    """Adds `row`, the index in the input, to conformed stays that lack it. Raises InputError on a null `utrip_id`."""
    if "row" not in stays.column_names:
        stays = stays.append_column("row", pa.array(np.arange(stays.num_rows)))
    if stays["utrip_id"].null_count:
        row = stays["row"].filter(stays["utrip_id"].is_null())[0].as_py() + 1
        raise InputError(f"{source_name}, row {row}: `utrip_id` is empty. Every stay requires a trip id.")
    return stays


def build_trip_examples(stays: pa.Table, *, complete: bool = True) -> pa.Table:
    """Builds examples from numbered stays that hold whole trips.

    Where the table does not state `is_final`, a trip's last stay is final if `complete`, and unknown otherwise.
    """
    stays, trips = _sort_stays(stays)
    stated, implied = _read_final_flags(stays), np.zeros(stays.num_rows)
    implied[trips.last_values] = 1 if complete else np.nan
    return _compute_examples(stays, trips, np.where(np.isnan(stated), implied, stated))


def build_query_examples(stays: pa.Table) -> pa.Table:
    """Builds examples from numbered stays. Every trip ends with its target, a row without a city, added if absent."""
    stays, trips = _sort_stays(stays)
    lacks_target = stays["city_id"].is_valid().to_numpy()[trips.offsets[1:] - 1]
    source_rows = np.insert(trips.values, trips.offsets[1:][lacks_target], -1)
    trips = Ragged(compute_offsets(trips.sizes + lacks_target), np.arange(len(source_rows)))
    extended = stays.take(pa.array(source_rows, mask=source_rows < 0))
    for name in ("utrip_id", "row"):
        extended = replace_column(extended, name, stays[name].take(np.maximum.accumulate(source_rows)))
    return _compute_examples(extended, trips, _read_final_flags(extended))


def get_trip_rows(prefix_lengths: IntArray) -> Ragged:
    """The row indices of each trip of an examples table."""
    row_count = len(prefix_lengths)
    return Ragged(np.append(np.flatnonzero(prefix_lengths == 0), row_count), np.arange(row_count))


def get_last_rows(examples: pa.Table) -> IntArray:
    return get_trip_rows(examples["prefix_length"].to_numpy()).last_values


def find_targets(examples: pa.Table) -> BoolArray:
    """Marks the rows that have both a city and a non-empty prefix."""
    return (examples["prefix_length"].to_numpy() > 0) & examples["city_id"].is_valid().to_numpy()


def replace_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Appends the column if `table` lacks it."""
    if name not in table.column_names:
        return table.append_column(name, values)
    return table.set_column(table.column_names.index(name), name, values)


def find_zero_ids(city_ids: pa.ChunkedArray) -> BoolArray:
    """Marks `city_id` 0, Booking.com's placeholder for a concealed city."""
    if city_ids.type == pa.string():
        is_zero = pc.is_in(city_ids, pa.array(["0", "0.0"]))
    else:
        is_zero = pc.invert(city_ids.cast(pa.bool_()))
    return is_zero.fill_null(False).to_numpy()


def mask_locations(table: pa.Table, mask: BoolArray) -> pa.Table:
    """Sets LOCATION_COLUMNS to null where `mask` is true."""
    for name in LOCATION_COLUMNS if mask.any() else ():
        if name in table.column_names:
            table = replace_column(table, name, pc.if_else(mask, None, table[name]))
    return table


def strip_decimal_suffix(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Turns "7.0" into "7". pandas writes an integer column that has nulls as floats."""
    if not pc.any(pc.ends_with(ids, ".0")).as_py():
        return ids
    return pc.replace_substring_regex(ids, r"^(-?\d+)\.0$", r"\1")


def _factorize_column(column: pa.ChunkedArray) -> IntArray:
    """Numbers the distinct values in order of appearance. Null is -1."""
    return column.combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy()


def _sort_stays(stays: pa.Table) -> tuple[pa.Table, Ragged]:
    """Sorts trips by their first row, and stays by check-in, or by row in a trip where a city has no check-in."""
    trip_indices = _factorize_column(stays["utrip_id"])
    checkin = get_floats(stays, "checkin")
    lacks_city = stays["city_id"].is_null().to_numpy()
    is_undated = np.bincount(trip_indices, np.isnan(checkin) & ~lacks_city)[trip_indices] > 0
    # NaN sorts last, which puts an undated target at the end of its trip.
    order = np.lexsort((lacks_city & ~is_undated, np.where(is_undated, 0, checkin), trip_indices))
    return stays.take(order), Ragged(compute_offsets(np.bincount(trip_indices)), np.arange(len(trip_indices)))


def _read_final_flags(stays: pa.Table) -> FloatArray:
    """1, 0 or NaN, from `is_final`, or else from Booking.com's `row_num` and `total_rows`."""
    remaining = get_floats(stays, "total_rows") - get_floats(stays, "row_num")
    flags = np.where(np.isnan(remaining), np.nan, remaining == 0)
    if "is_final" in stays.column_names:
        stated = stays["is_final"].cast(pa.float64()).to_numpy()
        flags = np.where(np.isnan(stated), flags, stated)
    return flags


def _compute_examples(stays: pa.Table, trips: Ragged, final_flags: FloatArray) -> pa.Table:
    trip_indices = trips.row_indices
    first_rows, last_rows = trips.first_values[trip_indices], trips.last_values[trip_indices]
    prefix_lengths = trips.values - first_rows
    checkin, checkout = get_floats(stays, "checkin") / SECONDS_PER_DAY, get_floats(stays, "checkout") / SECONDS_PER_DAY
    nights = checkout - checkin
    previous_end = np.where(prefix_lengths > 0, np.roll(np.where(np.isnan(checkout), checkin, checkout), 1), np.nan)
    is_complete = final_flags[last_rows] == 1
    features = {
        "stays_so_far": prefix_lengths,
        "cities_so_far": _count_prefix_cities(_factorize_column(stays["city_id"]), trip_indices, first_rows),
        "days_so_far": previous_end - checkin[first_rows],
        "previous_nights": np.where(prefix_lengths > 0, np.roll(nights, 1), np.nan),
        "nights": nights,
        "days_since_start": checkin - checkin[first_rows],
        "days_since_previous": checkin - previous_end,
        "days_to_end": np.where(is_complete, checkout[last_rows] - checkin, np.nan),
        "trip_stays": np.where(is_complete, last_rows - first_rows + 1, np.nan),
        "is_final": final_flags,
    }
    return pa.table(
        {
            **{name: stays[name] for name in _COPIED_COLUMNS if name in stays.column_names},
            "trip_row": np.minimum.reduceat(stays["row"].to_numpy(), trips.first_values)[trip_indices],
            "prefix_length": prefix_lengths.astype(np.int32),
            "checkin_day": checkin,
            "checkout_day": checkout,
            **{name: values.astype(np.float32) for name, values in features.items()},
        }
    )


def _count_prefix_cities(cities: IntArray, trip_indices: IntArray, first_rows: IntArray) -> IntArray:
    """The number of distinct cities in each row's prefix."""
    is_first_visit = np.zeros(len(cities), bool)
    is_first_visit[np.unique(trip_indices * (len(cities) + 1) + cities + 1, return_index=True)[1]] = True
    cumulative_counts = compute_offsets(is_first_visit & (cities >= 0))[:-1]
    return cumulative_counts - cumulative_counts[first_rows]
