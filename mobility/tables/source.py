"""Reads a file, directory or glob as conformed tables: a bounded sample fixes the types, and each split is validated
where it is read."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import AmbiguousValueError, InputError
from mobility.kernels.arrays import IntArray
from mobility.storage.locations import Location, PathLike
from mobility.tables.bad_rows import SplitReport, describe_first_row, merge_bad_rows
from mobility.tables.column_matching import NO_COLUMN, ROW_NUMBER, Schema, find_column, match_columns
from mobility.tables.columns import Kind, combine_chunks, convert_column
from mobility.tables.ids import are_integers, cast_ids, find_common_id_type
from mobility.tables.options import DEFAULT_OPTIONS, Input
from mobility.tables.partitioning import assign_buckets
from mobility.tables.readers.formats import list_splits, read_split
from mobility.tables.readers.splits import BATCH_ROWS, FileSplit
from mobility.tables.time_zones import get_time_zone, with_time_zone
from mobility.tables.trip_identity import separate_trips
from mobility.tables.validation import Batch, infer_options, validate_batch

# The sample ends at either limit. It starts with this many splits, evenly spaced from the first to the last.
SAMPLE_BYTES, _MAX_SAMPLED_SPLITS, _SPACED_SPLITS = 64 << 20, 1000, 8
_BUCKET_ROWS, _MAX_BUCKETS = 4_000_000, 256
TEXT_IDS_HINT = "Give --text-ids to read all ids as text."
_log = logging.getLogger(__name__)


class _TypedTable(NamedTuple):
    """A conformed table, with the narrowest type of each column that has values."""

    table: pa.Table
    types: dict[str, pa.DataType]
    uses_row_numbers: bool


class Source:
    """An input whose tables all have the schema `types`.

    Until all of it has been read, `row_count` is an estimate, and `bad_rows` and `bad_row_count` cover only the sample.
    """

    row_count: int

    def __init__(self, name: str, splits: list[FileSplit]) -> None:
        self.name, self.schema = name, splits[0].schema
        sample = _read_sample(splits)
        tables = [(str(splits[index].file), batch.table) for index, (head, _) in sample.items() for batch in head]
        options = infer_options(tables, self.schema, splits[0].options)
        self.splits = [replace(split, options=options) for split in splits]
        self.file_indices = np.cumsum([split.start == 0 for split in splits]) - 1
        self.labels = [split.label for split in splits if split.start == 0]
        self._reports = [SplitReport() for _ in splits]
        self._callbacks: list[Callable[[], None]] = []
        # Each sampled split resumes where the sample stopped, so that this process parses no row twice.
        self._resumable: dict[int, Iterator[_TypedTable]] = {}
        heads = {}
        for index, (head, rest) in sample.items():
            validated = _validate_split(self.splits[index], chain(head, rest or ()), self._reports[index])
            heads[index] = list(islice(validated, len(head)))
            self._resumable[index] = chain(heads[index], validated)
        self.uses_row_numbers = any(table.uses_row_numbers for head in heads.values() for table in head)
        self.is_complete = False
        # All the rows, once they are in memory.
        self.table: pa.Table | None = None
        table = self._merge_tables(heads)
        self.types: pa.Schema = table.schema
        if len(sample) == len(splits) and all(rest is None for _, rest in sample.values()):
            self.table, self._resumable = table, {}
            self.finish(self._reports)
        else:
            self._summarize_reports(self._reports)
            sampled_bytes = sum(batch.size_bytes for head, _ in sample.values() for batch in head)
            self.row_count = max(
                round(self.row_count * sum(split.end - split.start for split in splits) / max(sampled_bytes, 1)),
                self.row_count + 1,
            )

    @classmethod
    def open(cls, where: PathLike, schema: Schema, *, whole_files: bool = False) -> Source:
        """Raises InputError if there is no such input, or its sample lacks a column, is ambiguous or is mostly bad."""
        location = Location.from_path(where)
        options = location.options if isinstance(location, Input) else DEFAULT_OPTIONS
        source = cls(str(location), list_splits(location, schema, options, whole_files=whole_files))
        if source.uses_row_numbers and len(source.splits) > len(source.labels):
            # A split does not know how many rows precede it.
            return cls.open(where, schema, whole_files=True)
        if schema.is_gps and source.row_count and "time" not in source.types.names:
            _log.warning(f"{location} has no `time`, so its fixes are taken in order. To name one: --columns time=NAME")
        return source

    def read(self) -> pa.Table:
        """All the rows. Their types are inferred from all of them, and replace `types`."""
        if self.table is None:
            self.table = self._merge_tables(
                {index: list(self._resume_split(index)) for index in range(len(self.splits))}
            )
            self.types = self.table.schema
            self.finish(self._reports)
        return self.table

    def iter_batches(self, batch_rows: int = BATCH_ROWS) -> Iterator[pa.Table]:
        """The rows in at least one table. They are in order, except that a large input may have its trips reordered."""
        tables: Iterable[pa.Table]
        if self.table is not None:
            tables = [self.table]
        elif self.schema.groups_rows and (
            "utrip_id" in self.types.names or ("trip_id" in self.types.names and len(self.labels) > 1)
        ):
            tables = self._stream_whole_trips()
        else:
            tables = (table for _, table in self.stream_splits())
        for table in tables:
            yield from (table.slice(start, batch_rows) for start in range(0, table.num_rows, batch_rows))
        if not self.row_count:
            yield self.types.empty_table()

    def stream_splits(self) -> Iterator[tuple[int, pa.Table]]:
        """Each table with the index of its split."""
        for index, split in enumerate(self.splits):
            yield from ((index, _cast_table(table, self.types, split)) for table in self._resume_split(index))
        self.finish(self._reports)

    def finish(self, reports: list[SplitReport]) -> None:
        """Takes the reports of a pass over all the splits. Raises InputError if most rows are bad."""
        self._summarize_reports(reports)
        self.is_complete, self.split_row_counts = True, np.array([report.output_row_count for report in reports])
        while self._callbacks:
            self._callbacks.pop()()

    def call_when_complete(self, callback: Callable[[], None]) -> None:
        """Calls `callback` once `row_count` and `bad_rows` are final."""
        callback() if self.is_complete else self._callbacks.append(callback)

    def _stream_whole_trips(self) -> Iterator[pa.Table]:
        """`separate_trips` needs all the rows of an id, so they are partitioned into temporary files by their ids."""
        bucket_count = min(self.row_count // _BUCKET_ROWS + 1, _MAX_BUCKETS)
        schema = self.types.append(pa.field("row", pa.int64())).append(pa.field("file_index", pa.int64()))
        with TemporaryDirectory() as directory:
            paths, first_row = [f"{directory}/{bucket}.arrows" for bucket in range(bucket_count)], 0
            with ExitStack() as stack:
                files = [stack.enter_context(pa.OSFile(path, "wb")) for path in paths]
                writers = [stack.enter_context(pa.ipc.new_stream(file, schema)) for file in files]
                for index, table in self.stream_splits():
                    rows, first_row = first_row + np.arange(len(table)), first_row + len(table)
                    table = pa.table(
                        [*table.columns, rows, np.full(len(rows), self.file_indices[index])], schema=schema
                    )
                    buckets = assign_buckets(table, self.schema.ids, bucket_count)
                    for bucket, writer in enumerate(writers):
                        writer.write_table(table.filter(buckets == bucket))
            for path in paths:
                table = pa.ipc.open_stream(pa.memory_map(path)).read_all().combine_chunks()
                table = separate_trips(table, table["file_index"].to_numpy(), self.labels)
                if table.schema != schema:
                    raise AmbiguousValueError(f"{self.name}: different trips share an integer id. {TEXT_IDS_HINT}")
                yield table.select(self.types.names)

    def _resume_split(self, index: int) -> Iterator[_TypedTable]:
        if index not in self._resumable:
            self._reports[index] = SplitReport()
            return _validate_split(self.splits[index], read_split(self.splits[index]), self._reports[index])
        return self._resumable.pop(index)

    def _summarize_reports(self, reports: list[SplitReport]) -> None:
        self.row_count = sum(report.output_row_count for report in reports)
        self.bad_row_count: int = sum(report.bad_row_count for report in reports)
        self.bad_rows: pa.Table = merge_bad_rows(reports, [split.start == 0 for split in self.splits])
        if 2 * self.bad_row_count > (row_count := sum(report.input_row_count for report in reports)):
            counts = f"{self.bad_row_count:,} of {row_count:,}"
            raise InputError(
                f"{self.name}: most rows are bad ({counts}). The first: {describe_first_row(self.bad_rows)}"
            )

    def _merge_tables(self, tables: dict[int, list[_TypedTable]]) -> pa.Table:
        indexed = [(index, table) for index in sorted(tables) for table in tables[index]]
        types = _infer_types([table for _, table in indexed], self.splits[0])
        cast = [_cast_table(table, types, self.splits[index]) for index, table in indexed]
        merged = pa.concat_tables(cast or [types.empty_table()]).combine_chunks()
        if not self.schema.groups_rows:
            return merged
        file_indices: IntArray = self.file_indices[[index for index, _ in indexed]].repeat(list(map(len, cast)))
        return separate_trips(merged, file_indices, self.labels)


def read_table(where: PathLike, schema: Schema) -> pa.Table:
    """The whole input as one conformed table. Logs a warning of bad rows, and raises what `Source.open` does."""
    return read_source(where, schema).read()


def read_source(where: PathLike, schema: Schema) -> Source:
    """A source that has been read to its end."""
    source = Source.open(where, schema, whole_files=True)
    source.read()
    if source.bad_row_count:
        _log.warning(f"Bad rows: {source.bad_row_count:,}. The first: {describe_first_row(source.bad_rows)}")
    return source


def add_other_columns(where: PathLike, schema: Schema) -> Schema:
    """`schema`, with the columns of the input that it would ignore added as `Kind.ANY`."""
    names = dict[str, Kind]()
    for split in Source.open(where, schema).splits[:_MAX_SAMPLED_SPLITS]:
        for batch in islice(read_split(split), int(split.start == 0)):
            used = match_columns(schema, tuple(batch.table.column_names), str(split.file), split.options).values()
            names |= {name: Kind.ANY for name in batch.table.column_names if name and name not in used}
    return replace(schema, columns={**names, **schema.columns})


def stream_split(split: FileSplit, types: pa.Schema, report: SplitReport) -> Iterator[pa.Table]:
    """A split's tables, in any process. Fills in `report`."""
    return (_cast_table(table, types, split) for table in _validate_split(split, read_split(split), report))


def _read_sample(splits: list[FileSplit]) -> dict[int, tuple[list[Batch], Iterator[Batch] | None]]:
    """The first batches of some splits, each with an iterator over its remaining batches, or None if it has no more."""
    spaced = np.linspace(0, len(splits) - 1, min(len(splits), _SPACED_SPLITS)).astype(int).tolist()
    sample: dict[int, tuple[list[Batch], Iterator[Batch] | None]] = {}

    def read_batch(index: int) -> int:
        """Returns the size in bytes of the split's next batch."""
        head, rest = sample.get(index) or ([], read_split(splits[index]))
        batches = list(islice(rest or (), 1))
        sample[index] = head + batches, rest if batches else None
        return sum(batch.table.nbytes for batch in batches)

    total_bytes = sum(map(read_batch, spaced))
    for index in range(min(len(splits), _MAX_SAMPLED_SPLITS)):
        while total_bytes < SAMPLE_BYTES and (index not in sample or sample[index][1] is not None):
            total_bytes += read_batch(index)
    return sample


def _validate_split(split: FileSplit, batches: Iterable[Batch], report: SplitReport) -> Iterator[_TypedTable]:
    origin = f"{split.file}, from byte {split.start:,}" if split.start else str(split.file)
    for batch in batches:
        first_row = report.input_row_count + 1
        table, errors, layout = validate_batch(batch, split.schema, split.options, origin, split.label, first_row)
        report.add_batch(str(split.file), batch.table.num_rows, table.num_rows, errors)
        types = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_list = pa.types.is_list(column.type)
            values = combine_chunks(pc.list_flatten(column) if is_list else column)
            if values.null_count < len(values):
                types[name] = values.type
                if split.schema.columns[name] in (Kind.ID, Kind.ID_LIST) and split.options.text_ids:
                    types[name] = pa.string()
                elif split.schema.columns[name] in (Kind.ID, Kind.ID_LIST) and layout[name] in batch.untyped_columns:
                    types[name] = pa.int64() if are_integers(values) else values.type
                types[name] = pa.list_(types[name]) if is_list else types[name]
        yield _TypedTable(table, types, ROW_NUMBER in layout.values())


def _infer_types(tables: list[_TypedTable], split: FileSplit) -> pa.Schema:
    """Every column of any table or of `--columns`. Only ids can differ in type, and text holds them all."""
    schema, fields = split.schema, dict[str, pa.Field]()
    declared = [find_column(schema.columns, pair) for pair in split.options.mapping if NO_COLUMN not in pair]
    required = [] if tables else [name for alternatives in schema.required for name in alternatives[0]]
    for name in filter(None, chain(*(each.table.column_names for each in tables), declared, required)):
        if name in fields:
            continue
        filled = [each for each in tables if name in each.types]
        types = {each.types[name] for each in filled}
        if name == "trip_id":
            types |= {
                each.types.get("vehicle_id", pa.string()) for each in tables if name not in each.table.column_names
            }
        data_type = find_common_id_type(types) if types else convert_column(pa.nulls(0), schema.columns[name]).type
        fields[name] = pa.field(name, data_type)
        if name in schema.time_columns:
            zones = {get_time_zone(each.table.schema, name) for each in filled} or {split.options.zone or "UTC"}
            fields[name] = with_time_zone(
                fields[name], None if None in zones else "UTC" if len(zones) > 1 else zones.pop()
            )
    return pa.schema(fields.values())


def _cast_table(typed: _TypedTable, types: pa.Schema, split: FileSplit) -> pa.Table:
    """Raises InputError if the table does not fit the `types` that the sample gave."""
    table, own_types = typed.table, typed.types
    if "trip_id" in types.names and "trip_id" not in table.column_names and "vehicle_id" in own_types:
        # Beside files that have trip ids, each vehicle of a file without them is one trip.
        table, own_types = (
            table.append_column("trip_id", table["vehicle_id"]),
            {**own_types, "trip_id": own_types["vehicle_id"]},
        )
    for name, data_type in own_types.items():
        if name not in types.names:
            raise InputError(
                f"{split.file} has a `{name}` column that the input's sample lacks. Give --columns {name}={name}."
            )
        if find_common_id_type({data_type, types.field(name).type}) != types.field(name).type:
            raise AmbiguousValueError(
                f"{split.file}, column `{name}`: some ids are not integers, unlike the sample's. {TEXT_IDS_HINT}"
            )
        if get_time_zone(table.schema, name) is None and get_time_zone(types, name) is not None:
            raise AmbiguousValueError(
                f"{split.file}, column `{name}`: some times have no zone, unlike the sample's. Give --zone."
            )
    columns = [
        cast_ids(combine_chunks(table[field.name]), field.type)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in types
    ]
    return pa.table(columns, schema=types)
