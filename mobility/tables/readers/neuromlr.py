"""Reads the pickled trips that NeuroMLR's authors publish."""

from array import array
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from mobility.errors import InputError
from mobility.kernels.arrays import compute_offsets
from mobility.storage.locations import Location
from mobility.tables.columns import build_list_column
from mobility.tables.readers.plain_pickle import read_plain_pickle

MAX_PICKLE_BYTES = 4_000_000_000
_MAX_EDGES = 2**31 - 1
_TRIP_SHAPE = "(trip_id, [edge row numbers], (start, end))"


def read_pickled_trips(file: Location) -> pa.Table:
    """A routes table whose edge ids are row numbers of `map/edges.shp`. Raises InputError for other content."""
    if file.is_file and file.size_bytes > MAX_PICKLE_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_PICKLE_BYTES:,} bytes for a pickle. Save it as Parquet.")
    trips = read_plain_pickle(file)
    if not isinstance(trips, list | tuple):
        raise InputError(f"{file} holds a {type(trips).__name__}, and not a list of {_TRIP_SHAPE}.")
    for row, trip in enumerate(trips):
        if not _is_trip(trip):
            raise InputError(f"{file}, trip {row + 1}: each trip must be {_TRIP_SHAPE}.")
    offsets = compute_offsets(np.array([len(trip[1]) for trip in trips], np.int64))
    # A pickle can repeat a list at no cost, so a small file could otherwise ask for any amount of memory.
    if offsets[-1] > min(_MAX_EDGES, max(100 * file.size_bytes, 10_000_000)):
        raise InputError(f"{file} lists {offsets[-1]:,} edges, which is too many for one file of its size. Split it.")
    ids = [trip[0] for trip in trips]
    are_integers = all(isinstance(each, int) and abs(each) < 2**63 for each in ids)
    try:
        edges = np.asarray(array("q", chain.from_iterable(trip[1] for trip in trips)))
        start, end = (np.fromiter((trip[2][side] for trip in trips), np.float64, len(trips)) for side in (0, 1))
        trip_ids = pa.array(ids, pa.int64()) if are_integers else pa.array(map(str, ids), pa.string())
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{file}: edges must be whole numbers, and times Unix numbers ({error!s:.100}).") from None
    return pa.table(
        {"trip_id": trip_ids, "edges": build_list_column(offsets, edges), "start_time": start, "end_time": end}
    )


def _is_trip(trip: Any) -> bool:
    return (
        isinstance(trip, list | tuple)
        and len(trip) == 3
        and isinstance(trip[0], int | float | str)
        and isinstance(trip[1], list | tuple)
        and isinstance(trip[2], list | tuple)
        and len(trip[2]) == 2
    )
