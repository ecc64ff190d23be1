"""Encodes examples as arrays, and masks the features that a query does not provide."""

from typing import NamedTuple

import numpy as np

from mobility.destinations.examples import PREFIX_FEATURES, TARGET_FEATURES, TRIP_END_FEATURES
from mobility.destinations.history import UserHistory
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray

NUMERIC_FEATURES = (*PREFIX_FEATURES, *TARGET_FEATURES, *TRIP_END_FEATURES)
CATEGORICAL_FEATURES = (
    *("hotel_country", "booker_country", "device_class", "affiliate_id", "year", "month"),
    *("checkin_weekday", "checkout_weekday", "is_final"),
)
# Column indices of the categorical features. In every column, code 0 means unknown.
COUNTRY, BOOKER_COUNTRY, DEVICE, AFFILIATE, YEAR, MONTH, CHECKIN_WEEKDAY, CHECKOUT_WEEKDAY, FINAL_FLAG = range(
    len(CATEGORICAL_FEATURES)
)
# Codes in the FINAL_FLAG column.
NOT_FINAL, IS_FINAL = 1, 2
# The numeric features that need dates, and those of them that need the target's.
DATE_FEATURES = slice(NUMERIC_FEATURES.index("days_so_far"), NUMERIC_FEATURES.index("trip_stays"))
TARGET_DATE_FEATURES = slice(len(PREFIX_FEATURES), NUMERIC_FEATURES.index("trip_stays"))


class EncodedStays(NamedTuple):
    """An encoded examples table. A missing item is -1, and unseen items are numbered after the vocabulary's.

    `times` are quantile levels in the training data, from 0 to 1: by date, or by row order if it has no dates.
    `days` holds the check-in and the check-out in days since 1970, and `positions_km` Cartesian coordinates. Both are
    NaN where unknown. A model may read the position, category and country only of a prefix's stays.
    """

    items: IntArray
    prefix_lengths: IntArray
    numeric: FloatArray
    categorical: IntArray
    times: FloatArray
    days: FloatArray
    positions_km: FloatArray
    categories: IntArray

    @property
    def target_rows(self) -> IntArray:
        """The rows that have both an item and a non-empty prefix."""
        return np.flatnonzero((self.prefix_lengths > 0) & (self.items >= 0))

    def get_earlier_items(self, rows: IntArray, lag: IntArray | int) -> IntArray:
        """The item `lag` stays before each row, or -1 if the prefix is shorter than `lag`."""
        exists = (self.prefix_lengths[rows] >= lag) & (lag > 0)
        return np.where(exists, self.items[np.where(exists, rows - lag, rows)], -1)

    def get_first_items(self, rows: IntArray) -> IntArray:
        """The first item of each row's prefix, or -1."""
        return self.get_earlier_items(rows, self.prefix_lengths[rows])

    def mask_optional_columns(self, mask: BoolArray) -> EncodedStays:
        """A copy without dates and booking details where `mask` is true."""
        numeric, categorical, days = self.numeric.copy(), self.categorical.copy(), self.days.copy()
        numeric[mask, DATE_FEATURES], categorical[mask, BOOKER_COUNTRY:FINAL_FLAG], days[mask] = np.nan, 0, np.nan
        times = np.where(mask, np.float32(1), self.times)
        return self._replace(numeric=numeric, categorical=categorical, days=days, times=times)


class Prefixes(NamedTuple):
    """Target `rows` of `EncodedStays`, with the features that a model may use. COUNTRY is the previous stay's.

    `stored_users` indexes the user ids of a model with stored history, and is -1 otherwise.
    """

    rows: IntArray
    numeric: FloatArray
    categorical: IntArray
    has_details: BoolArray
    stored_users: IntArray
    history: UserHistory

    def select_rows(self, indices: IntArray) -> Prefixes:
        return Prefixes._make([*(values[indices] for values in self[:-1]), self.history.select_rows(indices)])

    def get_target_days(self, stays: EncodedStays) -> FloatArray:
        """Each target's check-in, or NaN where the model may not use it."""
        return np.where(self.has_details, stays.days[self.rows, 0], np.nan)


def build_prefixes(
    stays: EncodedStays,
    rows: IntArray,
    *,
    with_details: BoolArray | bool,
    with_final_flag: BoolArray | bool,
    with_trip_end: BoolArray | bool = False,
) -> Prefixes:
    """Prefixes without personal history. The flags keep the target's dates and booking details, and its `is_final`.

    TRIP_END_FEATURES are kept for a target known to be final, and where `with_trip_end`, which only training sets.
    """
    has_details, has_final_flag, has_trip_end = (
        np.broadcast_to(flag, rows.shape) for flag in (with_details, with_final_flag, with_trip_end)
    )
    categorical = stays.categorical[rows]
    categorical[~has_details, :FINAL_FLAG] = 0
    categorical[~has_final_flag, FINAL_FLAG] = 0
    categorical[:, COUNTRY] = 0
    # The columns from COUNTRY to MONTH default to the previous stay's values.
    inherited = categorical[:, : MONTH + 1]
    previous = stays.categorical[rows - 1, : MONTH + 1] * (stays.prefix_lengths[rows] > 0)[:, None]
    np.copyto(inherited, previous, where=inherited == 0)
    numeric = stays.numeric[rows]
    numeric[~has_details, TARGET_DATE_FEATURES] = np.nan
    numeric[~(has_trip_end | (categorical[:, FINAL_FLAG] == IS_FINAL)), -len(TRIP_END_FEATURES) :] = np.nan
    history = UserHistory.create_empty(len(rows))
    return Prefixes(rows, numeric, categorical, has_details, np.full(len(rows), -1), history)


def plan_batches(stays: EncodedStays, prefixes: Prefixes, batch_size: int) -> list[IntArray]:
    """Splits the indices of `prefixes` into batches of similar prefix length, which need little padding."""
    order = np.argsort(stays.prefix_lengths[prefixes.rows], kind="stable")
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def fill_nan(values: FloatArray, fill_value: float) -> FloatArray:
    """Replaces `np.nan_to_num`, which takes ten times as long on the arrays of one trip."""
    return np.where(np.isnan(values), fill_value, values)
