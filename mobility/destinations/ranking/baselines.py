"""Count-based baseline rankers. Each returns [prefixes, top] items, best first and padded with -1."""

import numpy as np

from mobility.destinations.encoding import EncodedStays
from mobility.destinations.ranking.counts import CountModel
from mobility.kernels.arrays import IntArray
from mobility.kernels.top_k import backfill_rankings


def rank_by_popularity(counts: CountModel, stays: EncodedStays, rows: IntArray, top: int) -> IntArray:
    """The most visited items, for every row."""
    items = np.argsort(-counts.popularity, kind="stable")[:top]
    return np.broadcast_to(np.pad(items, (0, top - len(items)), constant_values=-1), (len(rows), top))


def rank_by_successors(counts: CountModel, stays: EncodedStays, rows: IntArray, top: int) -> IntArray:
    """The most frequent successors of each prefix's last item, followed by the most visited items."""
    offsets, items, _ = counts.tables
    last_items = stays.get_earlier_items(rows, 1)
    last_items = np.where(last_items < len(counts.popularity), last_items, -1)
    last_items, unique_rows, inverse = np.unique(last_items, return_index=True, return_inverse=True)
    # The successors are the first of the item tables.
    entries = offsets[last_items, None] + np.arange(top)
    exists = (entries < offsets[last_items + 1, None]) & (last_items >= 0)[:, None]
    successors = np.where(exists, items[entries * exists], -1)
    return backfill_rankings(successors, rank_by_popularity(counts, stays, rows[unique_rows], top))[inverse]


BASELINE_RANKERS = {"popularity": rank_by_popularity, "successors": rank_by_successors}
