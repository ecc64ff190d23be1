"""Personal history supplied by the caller: for each query trip, the same user's earlier stays.

`user_id` is only a join key between the history and the queries. Nothing in this module is stored in a model.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from mobility.destinations.examples import SECONDS_PER_DAY, get_trip_rows, strip_decimal_suffix
from mobility.errors import InputError
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged
from mobility.tables.columns import get_floats
from mobility.tables.ids import IdIndex

# Bounds the cost of one query. A longer history is truncated to its most recent stays.
MAX_HISTORY_LENGTH = 2048


class UserHistory(NamedTuple):
    """The history of row `i` is `items[starts[i] : stops[i]]`. An unseen item is -1.

    `days` holds the check-ins, which are infinite where unknown.
    """

    items: IntArray
    days: FloatArray
    starts: IntArray
    stops: IntArray

    @classmethod
    def create_empty(cls, row_count: int) -> Self:
        return cls(np.empty(0, np.int32), np.empty(0), np.zeros(row_count, np.int64), np.zeros(row_count, np.int64))

    @property
    def lengths(self) -> IntArray:
        return self.stops - self.starts

    def select_rows(self, rows: IntArray | slice) -> UserHistory:
        return UserHistory(self.items, self.days, self.starts[rows], self.stops[rows])

    def clear_rows(self, mask: BoolArray) -> UserHistory:
        """A copy with an empty history where `mask` is true."""
        return UserHistory(self.items, self.days, self.starts, np.where(mask, self.starts, self.stops))


@dataclass(frozen=True)
class HistoryIndex:
    """Stays sorted by user and check-in.

    `stay_keys` encodes each stay's user and its rank in `distinct_days`. `trip_keys` encodes each distinct pair of
    user and trip, and `trip_starts` is the index of that pair's first stay.
    """

    user_index: IdIndex
    trip_index: IdIndex
    items: IntArray
    days: FloatArray
    distinct_days: FloatArray
    stay_keys: IntArray
    trip_keys: IntArray
    trip_starts: IntArray

    @classmethod
    def from_stays(cls, stays: pa.Table, city_index: IdIndex, source_name: str = "`history`") -> Self:
        """Indexes conformed stays. Raises InputError if the table has rows but no `user_id`."""
        if stays.num_rows and ("user_id" not in stays.column_names or stays["user_id"].null_count == stays.num_rows):
            raise InputError(f"{source_name} has no `user_id`, which is required to join it to the queries.")
        days = pa.array(get_floats(stays, "checkin") / SECONDS_PER_DAY)
        return cls.from_examples(stays.append_column("checkin_day", days), city_index)

    @classmethod
    def from_examples(cls, examples: pa.Table, city_index: IdIndex) -> Self:
        """Indexes the rows that have both a `user_id` and a `city_id`."""
        if "user_id" not in examples.column_names:
            examples = examples.append_column("user_id", pa.nulls(examples.num_rows, pa.string()))
        examples = examples.filter(
            examples["user_id"].is_valid().to_numpy() & examples["city_id"].is_valid().to_numpy()
        )
        user_ids = strip_decimal_suffix(examples["user_id"])
        user_index, trip_index = IdIndex(user_ids.unique()), IdIndex(examples["utrip_id"].drop_null().unique())
        users, days = user_index.find_rows(user_ids).astype(np.int64), get_floats(examples, "checkin_day")
        # An undated history precedes every query. In a dated one, an undated stay cannot be shown to precede any.
        user_has_dates = np.bincount(users, np.isfinite(days))[users] > 0
        days = np.where(np.isnan(days), np.where(user_has_dates, np.inf, -np.inf), days)
        distinct_days, day_ranks = np.unique(days, return_inverse=True)
        stay_keys = _encode_pairs(users, day_ranks)
        order = np.argsort(stay_keys, kind="stable")
        trip_keys = _encode_pairs(users, trip_index.find_rows(examples["utrip_id"]) + 1)[order]
        items = city_index.find_rows(examples["city_id"]).astype(np.int32)[order]
        return cls(
            user_index,
            trip_index,
            items,
            days[order],
            distinct_days,
            stay_keys[order],
            *np.unique(trip_keys, return_index=True),
        )

    def find_earlier_stays(self, examples: pa.Table, lag_days: FloatArray | float = 0.0) -> UserHistory:
        """For each row, its user's stays over `lag_days`, given for each trip, before its trip's first check-in.

        The model reads the trip's own stays from the prefix, so the result does not depend on whether the history
        repeats them. Without dates, row order decides: the history ends where it reaches the query's trip.
        Raises InputError if the history has stays and `examples` has no `user_id` column.
        """
        if not len(self.items) or not examples.num_rows:
            return UserHistory.create_empty(examples.num_rows)
        if "user_id" not in examples.column_names:
            raise InputError("The stays have no `user_id` column, which is required to join them to `history`.")
        trips = get_trip_rows(examples["prefix_length"].to_numpy())
        # An unknown user is -1, whose keys precede all others, so the range is empty.
        users = find_trip_users(examples, trips, self.user_index)
        start_days = np.fmin.reduceat(get_floats(examples, "checkin_day"), trips.first_values) - lag_days
        starts = np.searchsorted(self.stay_keys, _encode_pairs(users, 0))
        # NaN sorts last, so an undated trip follows every stay.
        stops = np.searchsorted(self.stay_keys, _encode_pairs(users, np.searchsorted(self.distinct_days, start_days)))

        trip_indices = self.trip_index.find_rows(examples["utrip_id"].take(trips.first_values))
        trip_keys = _encode_pairs(users, trip_indices + 1)
        matches = np.searchsorted(self.trip_keys, trip_keys) % len(self.trip_keys)
        own_starts = self.trip_starts[matches]
        is_in_history = (trip_indices >= 0) & (self.trip_keys[matches] == trip_keys)
        is_undated = np.isnan(start_days) | np.isinf(self.days[own_starts])
        stops = np.where(is_in_history & is_undated, np.minimum(stops, own_starts), stops)
        starts = np.maximum(starts, stops - MAX_HISTORY_LENGTH)
        return UserHistory(self.items, self.days, starts[trips.row_indices], stops[trips.row_indices])


def find_trip_users(examples: pa.Table, trips: Ragged, user_index: IdIndex) -> IntArray:
    """For each trip, the index of its first stay's `user_id`, or -1."""
    if "user_id" not in examples.column_names:
        return np.full(len(trips.sizes), -1)
    return user_index.find_rows(strip_decimal_suffix(examples["user_id"].take(trips.first_values))).astype(np.int64)


def _encode_pairs(users: IntArray, values: IntArray | int) -> IntArray:
    """int64 keys that sort by user, then by value."""
    return (users << 32) + values
