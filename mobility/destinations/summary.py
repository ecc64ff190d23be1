"""Statistics of an examples table that can be merged across partitions, and from which a vocabulary is built."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from mobility.destinations.encoding import fill_nan
from mobility.destinations.examples import find_targets, strip_decimal_suffix
from mobility.destinations.positions import compute_distances_km, read_positions_km
from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import FloatArray
from mobility.tables.columns import get_floats

# Each label set, and the columns that it encodes.
LABEL_COLUMNS = {
    "countries": ("hotel_country", "booker_country"),
    "devices": ("device_class",),
    "affiliates": ("affiliate_id",),
    "years": ("year",),
    "categories": ("category",),
}
ITEM_LABEL_COLUMNS = ("hotel_country", "category")
TIME_COLUMNS = ("checkin_day", "file_order")
QUANTILE_LEVELS = np.linspace(0, 1, 2049)


class Quantiles(NamedTuple):
    """The values at QUANTILE_LEVELS of `size` numbers."""

    values: FloatArray
    size: int

    @classmethod
    def from_values(cls, values: FloatArray) -> Self:
        known = values[np.isfinite(values)]
        return cls(np.quantile(known if len(known) else np.zeros(1), QUANTILE_LEVELS), len(known))

    def merge(self, other: Quantiles) -> Quantiles:
        if not (self.size and other.size):
            return self if self.size else other
        values, weights = np.append(self.values, other.values), np.repeat([self.size, other.size], len(self.values))
        merged = np.quantile(values, QUANTILE_LEVELS, weights=weights, method="inverted_cdf")
        return Quantiles(merged, self.size + other.size)


class DataTraits(NamedTuple):
    """What the training data provides, which fixes a model's features.

    `time_column` is `checkin_day` or `file_order`. If `cell_resolution` is set, the items are H3 cells.
    """

    time_column: str
    has_hours: bool = False
    has_positions: bool = False
    has_categories: bool = False
    cell_resolution: int | None = None


class ExampleSummary(NamedTuple):
    """`items` has one row per `city_id`. The label tables count stays by `label`, or by city and label."""

    items: pa.Table
    labels: dict[str, pa.Table]
    item_labels: dict[str, pa.Table]
    quantiles: dict[str, Quantiles]
    stay_count: int
    trip_count: int
    max_prefix_length: int
    move_count: int
    log_move_sum: float
    checkin_hours: frozenset[int]

    @property
    def target_count(self) -> int:
        return int(self.items["targets"].to_numpy().sum())

    @property
    def final_count(self) -> int:
        return int(self.items["finals"].to_numpy().sum())

    @property
    def time_column(self) -> str:
        """`checkin_day` if most stays have a check-in, and otherwise `file_order`."""
        return "checkin_day" if self.quantiles["checkin_day"].size > self.stay_count / 2 else "file_order"

    def infer_traits(self, cell_resolution: int | None = None) -> DataTraits:
        # Dates in a zone with daylight saving time fall on two hours.
        has_hours = self.time_column == "checkin_day" and len(self.checkin_hours) > 2
        has_positions = bool(self.items["positions"].to_numpy().any())
        return DataTraits(
            self.time_column, has_hours, has_positions, len(self.labels["categories"]) > 0, cell_resolution
        )


def summarize_examples(examples: Partitions[pa.Table]) -> ExampleSummary:
    return examples.reduce(_summarize_partition, None, _merge_summaries)


def convert_to_months(days: FloatArray) -> FloatArray:
    """Days since 1970 as months since 1970. NaN is preserved."""
    dates = np.floor(fill_nan(days, 0)).astype(np.int64).astype("datetime64[D]")
    return np.where(np.isnan(days), np.nan, dates.astype("datetime64[M]").astype(np.int64))


def read_label_columns(examples: pa.Table, months: FloatArray) -> dict[str, pa.Array]:
    """Each of LABEL_COLUMNS as strings. An absent column is all null."""
    present = set(examples.column_names)
    values = {
        column: examples[column].combine_chunks() if column in present else pa.nulls(examples.num_rows, pa.string())
        for columns in LABEL_COLUMNS.values()
        for column in columns
    }
    if "affiliate_id" in present:
        values["affiliate_id"] = strip_decimal_suffix(values["affiliate_id"])
    values["year"] = pa.array(1970 + months // 12, from_pandas=True).cast(pa.string())
    return values


def sum_groups(table: pa.Table, keys: list[str]) -> pa.Table:
    """One row for each combination of `keys` without nulls. `first_order` is minimised, and other columns summed."""
    functions = {name: "min" if name == "first_order" else "sum" for name in table.column_names if name not in keys}
    groups = table.drop_null().group_by(keys, use_threads=False).aggregate(list(functions.items()))
    return groups.rename_columns({f"{name}_{function}": name for name, function in functions.items()})


def _summarize_partition(_: None, examples: pa.Table) -> ExampleSummary:
    prefix_lengths, is_target = examples["prefix_length"].to_numpy(), find_targets(examples)
    positions_km, ones = read_positions_km(examples), np.ones(examples.num_rows, np.int64)
    items = {
        "city_id": examples["city_id"],
        "first_order": fill_nan(get_floats(examples, "file_order"), 0),
        "visits": ones,
        "targets": is_target.astype(np.int64),
        "finals": (is_target & (get_floats(examples, "is_final") == 1)).astype(np.int64),
        "positions": np.isfinite(positions_km[:, 0]).astype(np.int64),
        **dict(zip("xyz", fill_nan(positions_km, 0).astype(np.float64).T, strict=True)),
    }
    checkin_days = get_floats(examples, "checkin_day")
    values = read_label_columns(examples, convert_to_months(checkin_days))
    tables = {
        name: pa.table({"city_id": examples["city_id"], "label": labels, "visits": ones})
        for name, labels in values.items()
    }
    moves_km = compute_distances_km(positions_km[1:], positions_km[:-1])[prefix_lengths[1:] > 0]
    moves_km = moves_km[moves_km > 0]
    return ExampleSummary(
        sum_groups(pa.table(items), ["city_id"]),
        {
            name: sum_groups(pa.concat_tables(tables[column] for column in columns).drop_columns("city_id"), ["label"])
            for name, columns in LABEL_COLUMNS.items()
        },
        {name: sum_groups(tables[name], ["city_id", "label"]) for name in ITEM_LABEL_COLUMNS},
        {name: Quantiles.from_values(get_floats(examples, name)) for name in TIME_COLUMNS},
        examples.num_rows,
        int((prefix_lengths == 0).sum()),
        int(prefix_lengths.max(initial=0)),
        len(moves_km),
        float(np.log(moves_km).sum()),
        frozenset(np.unique(np.floor(checkin_days[np.isfinite(checkin_days)] % 1 * 24)).tolist()),
    )


def _merge_summaries(first: ExampleSummary, second: ExampleSummary) -> ExampleSummary:
    def merge_tables(left: pa.Table, right: pa.Table) -> pa.Table:
        keys = [name for name in ("city_id", "label") if name in left.column_names]
        return sum_groups(pa.concat_tables([left, right]), keys)

    return ExampleSummary(
        merge_tables(first.items, second.items),
        {name: merge_tables(table, second.labels[name]) for name, table in first.labels.items()},
        {name: merge_tables(table, second.item_labels[name]) for name, table in first.item_labels.items()},
        {name: quantiles.merge(second.quantiles[name]) for name, quantiles in first.quantiles.items()},
        first.stay_count + second.stay_count,
        first.trip_count + second.trip_count,
        max(first.max_prefix_length, second.max_prefix_length),
        first.move_count + second.move_count,
        first.log_move_sum + second.log_move_sum,
        first.checkin_hours | second.checkin_hours,
    )
