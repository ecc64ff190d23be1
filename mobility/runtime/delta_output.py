"""A Delta Lake table as an output: workers write its files, and one commit replaces the run's date partitions.

Files are written by the datasink of Ray Data's `write_delta`. Its own commit can only append or replace a whole table.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from mobility.errors import OutputError
from mobility.runtime.session import EMBEDDED_RAY_ENVIRONMENT, NO_TELEMETRY_ENVIRONMENT, override_environment
from mobility.storage.atomic_outputs import publish_directory
from mobility.storage.delta_log import (
    DELTA_LOG_NAME,
    get_delta_address,
    open_delta_table,
    require_deltalake,
    translate_delta_errors,
)
from mobility.storage.fingerprints import compute_fingerprint
from mobility.storage.locations import Location, PathLike
from mobility.tables.file_formats import GeometryBuilder, add_geometry
from mobility.tables.writers import Output, check_not_overwriting_inputs

if TYPE_CHECKING:
    from deltalake import DeltaTable
    from deltalake.transaction import AddAction

_DATE_COLUMN, _RUNS_NAME = "date", "_runs"
_PARTITION_NAME = re.compile(rf"{_DATE_COLUMN}=(.*)")


class DeltaTarget(NamedTuple):
    """A table's directory, and the one date that `--out` declares for all rows, if any."""

    directory: Location
    declared_date: date | None

    @classmethod
    def parse(cls, target: Location) -> DeltaTarget | None:
        """None unless `target` ends in `.delta`, is a Delta Lake table, or is `date=YYYY-MM-DD` below one of those."""
        partition = _PARTITION_NAME.fullmatch(target.name)
        directory = target.parent if partition else target
        if not (directory.name.lower().endswith(".delta") or (directory / DELTA_LOG_NAME).is_directory):
            return None
        try:
            return cls(directory, date.fromisoformat(partition[1]) if partition else None)
        except ValueError:
            raise OutputError(f"Invalid partition in {target}: expected {_DATE_COLUMN}=YYYY-MM-DD.") from None

    @property
    def address(self) -> tuple[fs.FileSystem, str, str]:
        return self.directory.filesystem, self.directory.scheme, self.directory.path


class _WrittenFiles(NamedTuple):
    actions: list[AddAction]
    schema: pa.Schema


@dataclass(frozen=True)
class DeltaOutput(Output):
    """`path` and `target` are the run's directory of side files."""

    table: DeltaTarget
    chunks: list[_WrittenFiles] = field(default_factory=list)

    def create_encoder(self, shapes: GeometryBuilder | None = None) -> Callable[[pa.Table], Any]:
        return partial(_write_files, self.table, shapes)

    @contextmanager
    def open_writer(self) -> Iterator[Callable[[Any], None]]:
        yield self.chunks.append


@contextmanager
def open_delta_output(table: DeltaTarget, inputs: Sequence[PathLike]) -> Iterator[Output]:
    """Commits the written files if the block succeeds. Runs with other inputs or dates may write at the same time."""
    directory, input_names = table.directory, [str(Location.from_path(path)) for path in inputs]
    require_deltalake(str(directory))
    check_not_overwriting_inputs(directory, inputs)
    if (directory / DELTA_LOG_NAME).list_relative_paths():
        _open_partitioned_table(table)
    elif directory.is_file or not all(
        child.name in (_RUNS_NAME, DELTA_LOG_NAME) or _PARTITION_NAME.fullmatch(child.name)
        for child in directory.list_children()
    ):
        raise OutputError(f"{directory} exists and is not a Delta Lake table. Choose another output path.")
    run_directory = directory / _RUNS_NAME / str(table.declared_date or compute_fingerprint(input_names)[:12])
    with publish_directory(run_directory) as staging_directory:
        output = DeltaOutput(staging_directory, run_directory, table)
        try:
            yield output
            actions = _assign_undated_files([action for chunk in output.chunks for action in chunk.actions])
            delta_table = _prepare_table(table, output.chunks[0].schema, actions)
        except BaseException:
            with suppress(OSError):
                for action in (action for chunk in output.chunks for action in chunk.actions):
                    (directory / action.path).delete()
            raise
        if actions:
            _commit_files(delta_table, table, actions, run_directory.name)


def _write_files(target: DeltaTarget, shapes: GeometryBuilder | None, table: pa.Table) -> _WrittenFiles:
    """Writes a file for each date. A row's date is the local one of its first time column."""
    # Without Ray, this is its first import, on which it reads settings that a later embedded Ray needs.
    with override_environment(NO_TELEMETRY_ENVIRONMENT | EMBEDDED_RAY_ENVIRONMENT):
        from ray.data._internal.datasource.delta_datasink import DeltaDatasink

    if _DATE_COLUMN in table.column_names:
        raise OutputError(f"These results have their own `{_DATE_COLUMN}` column. Write them as .parquet or .csv.")
    time_name = _find_time_column(table.schema)
    if target.declared_date is None and time_name is not None:
        dates = pc.local_timestamp(table[time_name]).cast(pa.date32())
    else:
        dates = pa.repeat(pa.scalar(target.declared_date, pa.date32()), table.num_rows)
    table = add_geometry(table, shapes)
    schema = pa.schema([(column.name, _to_delta_type(column.type)) for column in table.schema], table.schema.metadata)
    table = table.cast(schema).append_column(_DATE_COLUMN, dates)
    sink = DeltaDatasink(target.directory.path, partition_by=[_DATE_COLUMN], filesystem=target.directory.filesystem)
    actions = sink.write([table], None).add_actions
    if time_name is not None:
        _add_time_statistics(actions, table, time_name)
    return _WrittenFiles(actions, table.schema.remove_metadata())


def _find_time_column(schema: pa.Schema) -> str | None:
    return next((column.name for column in schema if pa.types.is_timestamp(column.type)), None)


def _to_delta_type(data_type: pa.DataType) -> pa.DataType:
    """Delta Lake has times in microseconds, either in UTC or zoneless, and no unsigned integers."""
    if pa.types.is_list(data_type):
        return pa.list_(_to_delta_type(data_type.value_type))
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz and "UTC")
    if pa.types.is_unsigned_integer(data_type):
        return pa.decimal128(20) if data_type == pa.uint64() else pa.int64()
    return data_type


def _add_time_statistics(actions: list[AddAction], table: pa.Table, time_name: str) -> None:
    rows = table.group_by(_DATE_COLUMN).aggregate([(time_name, "min_max")]).to_pylist()
    spans = {str(row[_DATE_COLUMN]): row[f"{time_name}_min_max"] for row in rows}
    for action in actions:
        if (span := spans[str(_get_date(action))])["min"] is not None:
            bounds = {f"{bound}Values": {time_name: time.isoformat()} for bound, time in span.items()}
            action.stats = json.dumps(json.loads(action.stats) | bounds)


def _get_date(action: AddAction) -> str | None:
    return action.partition_values[_DATE_COLUMN]


def _assign_undated_files(actions: list[AddAction]) -> list[AddAction]:
    """Rows without a time join the run's largest partition, since the next run would replace a null partition."""
    row_counts = Counter[str | None]()
    for action in filter(_get_date, actions):
        row_counts[_get_date(action)] += json.loads(action.stats)["numRecords"]
    default_date = max(row_counts, key=row_counts.__getitem__, default=None)
    return [replace(action, partition_values={_DATE_COLUMN: _get_date(action) or default_date}) for action in actions]


def _open_partitioned_table(target: DeltaTarget) -> DeltaTable:
    table = open_delta_table(*target.address)
    if (columns := table.metadata().partition_columns) != [_DATE_COLUMN]:
        raise OutputError(f"{target.directory} is partitioned by {columns}: expected ['{_DATE_COLUMN}'].")
    return table


def _prepare_table(target: DeltaTarget, schema: pa.Schema, actions: list[AddAction]) -> DeltaTable:
    """Creates the table if necessary. Raises OutputError if the files do not belong in it."""
    from deltalake import DeltaTable, Schema

    uri, options = get_delta_address(*target.address)
    with translate_delta_errors(str(target.directory)):
        DeltaTable.create(uri, schema, "ignore", [_DATE_COLUMN], storage_options=options)
    table = _open_partitioned_table(target)
    expected, actual = (
        {f"{column.name}: {column.type}" for column in pa.schema(each.to_arrow())}
        for each in (table.schema(), Schema.from_arrow(schema))
    )
    if expected != actual:
        raise OutputError(
            f"{target.directory} has other columns than these results. Only in the table: {sorted(expected - actual)}. "
            f"Only in the results: {sorted(actual - expected)}. Choose another output path."
        )
    if target.declared_date is None and (time_name := _find_time_column(schema)) is not None:
        _check_replaced_partitions(target, table, actions, time_name)
    return table


def _check_replaced_partitions(
    target: DeltaTarget, table: DeltaTable, actions: list[AddAction], time_name: str
) -> None:
    """A daily feed often has some rows of the adjacent dates, which must not replace those dates' partitions."""
    new_files, old_files = defaultdict(list), defaultdict(list)
    for action in actions:
        stats = json.loads(action.stats)
        span = (stats.get(f"{bound}Values", {}).get(time_name) for bound in ("min", "max"))
        new_files[str(_get_date(action))].append(
            (stats["numRecords"], *(time and datetime.fromisoformat(time) for time in span))
        )
    for row in pa.table(table.get_add_actions(flatten=True)).to_pylist():
        old_files[str(row[f"partition.{_DATE_COLUMN}"])].append(
            (row["num_records"] or 0, row.get(f"min.{time_name}"), row.get(f"max.{time_name}"))
        )
    for day in sorted(new_files.keys() & old_files.keys() - {str(None)}):
        old, new = _Contents.from_files(old_files[day]), _Contents.from_files(new_files[day])
        if not new.overlaps(old) or (len(new_files) > 1 and 2 * new.row_count < old.row_count):
            raise OutputError(
                f"{target.directory} has {old} for {day}, which this run would replace with {new}. The table is "
                f"unchanged. To store all of this run's rows under one date, and replace only that date, give "
                f"--out {target.directory}/{_DATE_COLUMN}=YYYY-MM-DD."
            )


class _Contents(NamedTuple):
    """The size and time span of a partition. The span is empty if the log does not record it."""

    row_count: int
    span: list[datetime]

    @classmethod
    def from_files(cls, files: list[tuple[Any, ...]]) -> _Contents:
        times = [time for _, *span in files for time in span if time is not None]
        return cls(sum(row_count for row_count, *_ in files), [min(times), max(times)] if times else [])

    def overlaps(self, other: _Contents) -> bool:
        """Whether the spans share half of the shorter one."""
        if not (self.span and other.span):
            return True
        (start, end), (other_start, other_end) = self.span, other.span
        return 2 * (min(end, other_end) - max(start, other_start)) >= min(end - start, other_end - other_start)

    def __str__(self) -> str:
        return f"{self.row_count:,} rows" + (" from {:%H:%M} to {:%H:%M}".format(*self.span) if self.span else "")


def _commit_files(table: DeltaTable, target: DeltaTarget, actions: list[AddAction], run_name: str) -> None:
    from deltalake import CommitProperties

    # An empty string stands for null.
    dates = sorted({_get_date(action) or "" for action in actions})
    properties = CommitProperties(custom_metadata={"mobility.sideFiles": f"{_RUNS_NAME}/{run_name}"})
    with translate_delta_errors(str(target.directory)):
        table.create_write_transaction(
            [*actions],
            "overwrite",
            table.schema(),
            [_DATE_COLUMN],
            [(_DATE_COLUMN, "in", dates) if any(dates) else (_DATE_COLUMN, "=", "")],
            commit_properties=properties,
        )
