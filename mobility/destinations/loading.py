"""Turns partitions of stays into partitions of training examples."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mobility.destinations.examples import (
    build_trip_examples,
    find_zero_ids,
    mask_locations,
    replace_column,
    strip_decimal_suffix,
)
from mobility.destinations.positions import assign_cells, ensure_city_column
from mobility.execution.partitions import Partitions
from mobility.tables.ids import find_common_id_type

PARTITION_ROWS = 100_000


class StayPartitions(NamedTuple):
    """Numbered stays, partitioned by trip. A trip's last stay is assumed to be final only if `is_complete`."""

    partitions: Partitions[pa.Table]
    is_complete: bool = True


class _SourceProfile(NamedTuple):
    id_type: pa.DataType
    has_cities: bool
    row_count: int


def build_training_examples(
    sources: Sequence[StayPartitions], cell_resolution: int | None, first_order: float = 0, *, keeps_zero: bool = False
) -> Partitions[pa.Table]:
    """Examples with one type of `city_id`, and with `file_order`, which counts stays from `first_order`.

    With `cell_resolution`, stays without a `city_id` are assigned to H3 cells. `city_id` 0 is a placeholder in a source
    where it occurs only in the last stays of trips, unless `keeps_zero`.
    """
    profiles = [source.partitions.collect(_profile_partition) for source in sources]
    id_type = find_common_id_type({each.id_type for partitions in profiles for each in partitions})
    results = []
    for source, partitions in zip(sources, profiles, strict=True):
        examples = source.partitions.map(_build_examples, (source.is_complete, cell_resolution, first_order))
        masks_zero = not keeps_zero and not any(examples.collect(_has_zero_before_last_stay))
        results.append(examples.map(_normalize_ids, (masks_zero, id_type if cell_resolution is None else pa.string())))
        first_order += max(each.row_count for each in partitions)
    return reduce(add, results)


def has_city_ids(stays: Partitions[pa.Table]) -> bool:
    return any(profile.has_cities for profile in stays.collect(_profile_partition))


def add_file_order(examples: pa.Table, first_order: float = 0) -> pa.Table:
    order = first_order + examples["trip_row"].to_numpy() + examples["prefix_length"].to_numpy()
    return replace_column(examples, "file_order", pa.array(order, pa.float64()))


def cast_city_ids(id_type: pa.DataType, examples: pa.Table) -> pa.Table:
    return replace_column(examples, "city_id", examples["city_id"].cast(id_type))


def _profile_partition(_: None, stays: pa.Table) -> _SourceProfile:
    city_ids = ensure_city_column(stays)["city_id"]
    return _SourceProfile(
        city_ids.type, city_ids.null_count < len(city_ids), int(stays["row"].to_numpy().max(initial=-1)) + 1
    )


def _build_examples(shared: tuple[bool, int | None, float], stays: pa.Table) -> pa.Table:
    is_complete, cell_resolution, first_order = shared
    stays = ensure_city_column(stays)
    if cell_resolution is not None:
        stays = assign_cells(stays, cell_resolution)
    return add_file_order(build_trip_examples(stays, complete=is_complete), first_order)


def _has_zero_before_last_stay(_: None, examples: pa.Table) -> bool:
    return bool(np.any(find_zero_ids(examples["city_id"])[:-1] & (examples["prefix_length"].to_numpy()[1:] > 0)))


def _normalize_ids(shared: tuple[bool, pa.DataType], examples: pa.Table) -> pa.Table:
    masks_zero, id_type = shared
    if masks_zero:
        examples = mask_locations(examples, find_zero_ids(examples["city_id"]))
    if "user_id" in examples.column_names:
        examples = replace_column(examples, "user_id", strip_decimal_suffix(examples["user_id"]))
    return cast_city_ids(id_type, examples)
