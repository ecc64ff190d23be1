"""Hash partitioning of rows by their ids."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import HASH_MULTIPLIER, IntArray

# Trip ids may restart for each vehicle, so the trip id alone would fill few buckets.
TRIP_KEYS = ("vehicle_id", "trip_id")


def assign_buckets(table: pa.Table, keys: Sequence[str], bucket_count: int) -> IntArray:
    """Each row's bucket. It depends only on those `keys` that the table has, in every process and batch."""
    # pandas is slow to import, and a server does not need it.
    import pandas as pd

    hashes = np.zeros(table.num_rows, np.uint64)
    for name in keys:
        if name in table.column_names:
            encoded = table[name].combine_chunks().dictionary_encode(null_encoding="encode")
            ids = encoded.dictionary.cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False)
            hashes = (hashes ^ pd.util.hash_array(ids, categorize=False)[encoded.indices.to_numpy()]) * HASH_MULTIPLIER
    # The high bits of the product depend on all bits of every id.
    return ((hashes >> np.uint64(32)) % np.uint64(bucket_count)).astype(np.int32)
