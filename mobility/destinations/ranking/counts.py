"""Count statistics of the training trips: item transitions, next items by context, and an index of the stays."""

from typing import NamedTuple

import numpy as np

from mobility.destinations.encoding import BOOKER_COUNTRY, COUNTRY, FINAL_FLAG, EncodedStays, Prefixes
from mobility.kernels.arrays import FloatArray, IntArray

# An item table has a row per item, and a context table a row per context seen in training. Both orders are part of the
# model format. Only models of formats 1 to 3 have entries in UNUSED_TABLES.
ITEM_TABLES = ("successors", "predecessors", "covisits", "diffusion")
CONTEXTS = ("last_two", "first_and_last", "last_and_final", "country", "booker", "booker_and_country", "user")
UNUSED_TABLES = ("predecessors", "booker", "booker_and_country", "user")
USER_CONTEXT = CONTEXTS.index("user")
# A context key packs the table index and two values of this many bits.
_KEY_FIELD_BITS = 30


class CountTables(NamedTuple):
    """All item tables, then all context tables, as one CSR matrix of relative frequencies. Rows are sorted by them."""

    offsets: IntArray
    items: IntArray
    frequencies: FloatArray


class TrainingStays(NamedTuple):
    """The training trips, and an inverted index that lists each item's rows and their times in time order."""

    items: IntArray
    trip_indices: IntArray
    trip_offsets: IntArray
    item_offsets: IntArray
    item_rows: IntArray
    item_times: FloatArray


class CountStatistics(NamedTuple):
    """The sorted context keys with their counts, static item features, and label transition log probabilities.

    `hour_log_ratios` [items + 1, hours] compares an item's check-ins with all. It has no column if they are only dates.
    """

    context_keys: IntArray
    context_counts: IntArray
    item_features: FloatArray
    country_log_probs: FloatArray
    category_log_probs: FloatArray
    hour_log_ratios: FloatArray


class CountModel(NamedTuple):
    tables: CountTables
    training_stays: TrainingStays
    statistics: CountStatistics

    @property
    def popularity(self) -> IntArray:
        """The number of training stays at each item."""
        return np.diff(self.training_stays.item_offsets)

    def find_contexts(self, stays: EncodedStays, prefixes: Prefixes) -> tuple[IntArray, IntArray]:
        """Two arrays [prefixes, CONTEXTS]: the row in `tables`, or -1, and the context's count in training."""
        keys, known_keys = compute_context_keys(stays, prefixes), self.statistics.context_keys
        indices = np.minimum(np.searchsorted(known_keys, keys), len(known_keys) - 1)
        is_known = known_keys[indices] == keys
        first_context_row = len(self.tables.offsets) - 1 - len(known_keys)
        return np.where(is_known, first_context_row + indices, -1), self.statistics.context_counts[indices] * is_known

    def drop_user_contexts(self) -> CountModel:
        """A copy without the rows of the "user" table, which is the last."""
        keys, counts = self.statistics.context_keys, self.statistics.context_counts
        kept_count = int(np.searchsorted(keys, USER_CONTEXT << 2 * _KEY_FIELD_BITS))
        offsets = self.tables.offsets[: len(self.tables.offsets) - (len(keys) - kept_count)]
        return self._replace(
            tables=CountTables(offsets, self.tables.items[: offsets[-1]], self.tables.frequencies[: offsets[-1]]),
            statistics=self.statistics._replace(context_keys=keys[:kept_count], context_counts=counts[:kept_count]),
        )


def compute_context_keys(stays: EncodedStays, prefixes: Prefixes) -> IntArray:
    """[prefixes, CONTEXTS]: keys that are unique across tables, or -1 where a component is unknown."""
    rows = prefixes.rows
    last_items = stays.get_earlier_items(rows, 1)
    countries, booker_countries, final_flags = (
        prefixes.categorical[:, column] - 1 for column in (COUNTRY, BOOKER_COUNTRY, FINAL_FLAG)
    )
    zeros = np.zeros(len(rows), np.int64)
    components = (
        (stays.get_earlier_items(rows, 2), last_items),
        (stays.get_first_items(rows), last_items),
        (final_flags, last_items),
        (zeros, countries),
        (zeros, booker_countries),
        (booker_countries, countries),
        (zeros, prefixes.stored_users),
    )
    high, low = np.array(components, np.int64).transpose(1, 2, 0)
    keys = np.arange(len(CONTEXTS)) << 2 * _KEY_FIELD_BITS | high << _KEY_FIELD_BITS | low
    return np.where((high >= 0) & (low >= 0), keys, -1)
