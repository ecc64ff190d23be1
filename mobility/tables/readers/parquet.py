"""Reads Parquet one row group at a time. The scanner of `pyarrow.dataset` would decode far ahead of its consumer."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from mobility.tables.columns import decode_column
from mobility.tables.readers.splits import BATCH_ROWS, FileSplit, pad_columns, translate_read_error
from mobility.tables.validation import Batch

_MAX_EXPANSION = 1000
_MAX_BATCH_BYTES = 32 << 20
_PROBE_ROWS = 16


def read_parquet(split: FileSplit) -> Iterator[Batch]:
    try:
        with pq.ParquetFile(split.file.path, filesystem=split.file.filesystem, pre_buffer=True) as file:
            yield from _read_row_groups(file, split)
    except (pa.ArrowException, OSError) as error:
        raise translate_read_error(error, split.file, "cannot be read as Parquet, and may be truncated") from None


def _read_row_groups(file: pq.ParquetFile, split: FileSplit) -> Iterator[Batch]:
    """Row groups are assigned to splits as if they were evenly spaced in the file."""
    schema, row_count, group_count = file.schema_arrow, file.metadata.num_rows, file.num_row_groups
    if not row_count:
        yield Batch(schema.empty_table(), size_bytes=split.end - split.start)
        return
    groups = [
        index for index in range(group_count) if split.start <= index * split.size_bytes // group_count < split.end
    ]
    selected = split.select_columns(schema.names)
    split.check_expansion(sum(file.metadata.row_group(index).total_byte_size for index in groups), _MAX_EXPANSION)

    def read_batches(batch_rows: int) -> Iterator[pa.RecordBatch]:
        for index in groups:
            yield from file.iter_batches(batch_rows, [index], selected, use_threads=False)

    # Run-length and dictionary encodings expand further than the footer says.
    probe = next(read_batches(_PROBE_ROWS), None)
    row_bytes = 8 + sum(decode_column(column).nbytes / len(column) for column in probe.columns) if probe else 8
    split.check_expansion(row_bytes * row_count, _MAX_EXPANSION)
    fields = [field if field.name in selected else pa.field(field.name, pa.null()) for field in schema]
    for batch in read_batches(min(BATCH_ROWS, int(_MAX_BATCH_BYTES / row_bytes) + 1)):
        # Several columns may have one name.
        columns = {
            index: column
            for name in selected
            for index, column in zip(
                schema.get_all_field_indices(name),
                batch.select(batch.schema.get_all_field_indices(name)).columns,
                strict=True,
            )
        }
        table = pad_columns(columns, schema.names, batch.num_rows)
        table = pa.Table.from_arrays(table.columns, schema=pa.schema(fields, schema.metadata))
        yield Batch(table, size_bytes=split.size_bytes * batch.num_rows / row_count)
