"""The items and labels of the training data, and the encoding of examples with them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from mobility.destinations.encoding import CATEGORICAL_FEATURES, NUMERIC_FEATURES, EncodedStays, fill_nan
from mobility.destinations.examples import strip_decimal_suffix
from mobility.destinations.positions import (
    compute_cell_centres,
    compute_positions_km,
    convert_to_degrees,
    read_positions_km,
)
from mobility.destinations.summary import (
    LABEL_COLUMNS,
    QUANTILE_LEVELS,
    DataTraits,
    ExampleSummary,
    convert_to_months,
    read_label_columns,
)
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.tables.columns import get_floats
from mobility.tables.ids import IdIndex

_MAX_LABEL_COUNT = 2047
# The networks retrieve candidates among the most visited items that have this fraction of the stays, or this many.
_FREQUENT_VISIT_FRACTION = 0.9
_MIN_FREQUENT_ITEM_COUNT = 4096
_COORDINATE_DECIMALS = 6


@dataclass(frozen=True)
class Vocabulary:
    """Arrays named `item_...` have one row per item. Label code 0 and NaN coordinates mean unknown.

    `time_quantiles` are those of `traits.time_column`. `move_scale_km` is the geometric mean of the distances between
    consecutive stays.
    """

    city_index: IdIndex
    labels: dict[str, IdIndex]
    item_countries: IntArray
    item_categories: IntArray
    item_coordinates: FloatArray
    item_visit_counts: IntArray
    item_target_counts: IntArray
    item_final_counts: IntArray
    time_quantiles: FloatArray
    move_scale_km: float
    traits: DataTraits

    @classmethod
    def from_summary(cls, summary: ExampleSummary, traits: DataTraits, previous: Vocabulary | None = None) -> Self:
        """Items are numbered in order of appearance. Those of `previous`, and its labels, keep their numbers."""
        items = summary.items.sort_by([("first_order", "ascending"), ("city_id", "ascending")])
        city_index = _extend_index(previous.city_index if previous else None, items["city_id"].combine_chunks())
        labels = {}
        for name, table in summary.labels.items():
            frequent = table.sort_by([("visits", "descending"), ("label", "ascending")])["label"].combine_chunks()
            labels[name] = IdIndex(
                _extend_index(previous.labels[name] if previous else None, frequent).ids[:_MAX_LABEL_COUNT]
            )
        item_count, rows = len(city_index.ids), city_index.find_rows(items["city_id"])

        def sum_column(name: str) -> FloatArray:
            return np.bincount(rows, items[name].to_numpy(), item_count)

        def compute_modes(column: str, label_index: IdIndex) -> IntArray:
            table = summary.item_labels[column].sort_by([("visits", "ascending"), ("label", "descending")])
            modes = np.zeros(item_count, np.int32)
            modes[city_index.find_rows(table["city_id"])] = label_index.find_rows(table["label"]) + 1
            return modes

        if traits.cell_resolution is None:
            coordinates = convert_to_degrees(np.column_stack([sum_column(axis) for axis in "xyz"]))
            coordinates[sum_column("positions") == 0] = np.nan
        else:
            coordinates = compute_cell_centres(city_index.ids)
        visit_counts, target_counts, final_counts = (
            sum_column(name).astype(np.int64) for name in ("visits", "targets", "finals")
        )
        return cls(
            city_index,
            labels,
            compute_modes("hotel_country", labels["countries"]),
            compute_modes("category", labels["categories"]),
            coordinates.round(_COORDINATE_DECIMALS),
            np.maximum(visit_counts, 1),
            target_counts,
            final_counts,
            summary.quantiles[traits.time_column].values,
            previous.move_scale_km if previous else math.exp(summary.log_move_sum / max(summary.move_count, 1)),
            traits,
        )

    @property
    def item_count(self) -> int:
        return len(self.city_index.ids)

    @property
    def is_dated(self) -> bool:
        return self.traits.time_column == "checkin_day"

    @cached_property
    def item_positions_km(self) -> FloatArray:
        return compute_positions_km(*self.item_coordinates.T)

    @property
    def item_log_boosts(self) -> FloatArray:
        """The log of the paper's popularity weight."""
        return np.log(np.log(2 + self.item_final_counts)).astype(np.float32)

    @cached_property
    def frequent_items(self) -> IntArray:
        order = np.argsort(-self.item_visit_counts, kind="stable").astype(np.int32)
        cumulative = np.cumsum(self.item_visit_counts[order])
        size = int(cumulative.searchsorted(_FREQUENT_VISIT_FRACTION * cumulative[-1]))
        return order[: max(size, _MIN_FREQUENT_ITEM_COUNT)]

    @property
    def category_sizes(self) -> list[int]:
        """The number of codes of each of CATEGORICAL_FEATURES."""
        return [*map(self.count_codes, ("countries", "countries", "devices", "affiliates", "years")), 13, 8, 8, 3]

    def count_codes(self, label_set: str) -> int:
        """The number of a label set's codes, including 0."""
        return len(self.labels[label_set].ids) + 1

    def encode_examples(self, examples: pa.Table) -> tuple[EncodedStays, pa.Array]:
        """The encoded stays, and the ids of the unseen items in the order of their indices."""
        city_ids = examples["city_id"]
        if city_ids.type == pa.string() and pa.types.is_integer(self.city_index.ids.type):
            city_ids = strip_decimal_suffix(city_ids)
        items = self.city_index.find_rows(city_ids).astype(np.int32)
        is_known = items >= 0
        is_unseen = ~is_known & city_ids.is_valid().to_numpy()
        unseen = city_ids.filter(is_unseen).combine_chunks().dictionary_encode()
        items[is_unseen] = self.item_count + unseen.indices.to_numpy()
        checkin, checkout = get_floats(examples, "checkin_day"), get_floats(examples, "checkout_day")
        months = convert_to_months(checkin)
        label_values = read_label_columns(examples, months)
        codes = {
            column: self.labels[name].find_rows(label_values[column]).astype(np.int32) + 1
            if label_values[column].null_count < len(items)
            else np.zeros(len(items), np.int32)
            for name, columns in LABEL_COLUMNS.items()
            for column in columns
        }
        positions_km = read_positions_km(examples)
        for values, is_missing, defaults in (
            (codes["hotel_country"], codes["hotel_country"] == 0, self.item_countries),
            (codes["category"], codes["category"] == 0, self.item_categories),
            (positions_km, np.isnan(positions_km[:, 0]), self.item_positions_km),
        ):
            values[is_missing & is_known] = defaults[items[is_missing & is_known]]
        for name, numbers in {
            "month": months % 12,
            "checkin_weekday": np.floor(checkin) % 7,
            "checkout_weekday": np.floor(checkout) % 7,
            "is_final": get_floats(examples, "is_final"),
        }.items():
            codes[name] = fill_nan(numbers + 1, 0).astype(np.int32)
        times = np.interp(get_floats(examples, self.traits.time_column), self.time_quantiles, QUANTILE_LEVELS)
        stays = EncodedStays(
            items,
            examples["prefix_length"].to_numpy().astype(np.int32),
            np.stack([get_floats(examples, name) for name in NUMERIC_FEATURES], axis=1),
            np.stack([codes[name] for name in CATEGORICAL_FEATURES], axis=1),
            fill_nan(times, 1).astype(np.float32),
            np.stack([checkin, checkout], axis=1),
            positions_km,
            codes["category"],
        )
        return stays, unseen.dictionary

    def __getstate__(self) -> dict[str, object]:
        """Includes the derived arrays, so that the workers of a node share them."""
        return {**vars(self), "item_positions_km": self.item_positions_km, "frequent_items": self.frequent_items}


def _extend_index(index: IdIndex | None, ids: pa.Array) -> IdIndex:
    """`index`, in the type of `ids`, followed by those of the distinct `ids` that it lacks."""
    if index is None:
        return IdIndex(ids)
    index = IdIndex(index.ids.cast(ids.type))
    return IdIndex(pa.concat_arrays([index.ids, ids.filter(index.find_rows(ids) < 0)]))
