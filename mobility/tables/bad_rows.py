"""Counts the rows of a split, and keeps the first of its bad rows with their reasons."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.tables.values import RowError

MAX_KEPT_ROWS = 100_000
_MAX_VALUE_CHARACTERS = 200
BAD_ROWS_SCHEMA = pa.schema(
    {"file": pa.string(), "row": pa.int64(), "column": pa.string(), "value": pa.string(), "reason": pa.string()}
)


@dataclass
class SplitReport:
    """Rows are numbered from 1 within the split. A line is one input row and many output rows."""

    input_row_count: int = 0
    output_row_count: int = 0
    bad_row_count: int = 0
    bad_rows: list[pa.Table] = field(default_factory=list)

    def add_batch(self, file: str, input_row_count: int, output_row_count: int, errors: list[RowError]) -> None:
        if errors and self.bad_row_count < MAX_KEPT_ROWS:
            self.bad_rows.append(
                pa.concat_tables(self._build_error_table(file, error) for error in errors).sort_by("row")
            )
        self.bad_row_count += len(np.unique(np.concatenate([error.rows for error in errors]))) if errors else 0
        self.input_row_count += input_row_count
        self.output_row_count += output_row_count

    def _build_error_table(self, file: str, error: RowError) -> pa.Table:
        values = error.values[:MAX_KEPT_ROWS].to_pylist()
        values = [value if value is None else str(value)[:_MAX_VALUE_CHARACTERS] for value in values]
        rows, count = self.input_row_count + 1 + error.rows[:MAX_KEPT_ROWS], len(values)
        columns = [[file] * count, rows, [error.column] * count, values, [error.reason] * count]
        return pa.table(columns, schema=BAD_ROWS_SCHEMA)


def merge_bad_rows(reports: list[SplitReport], starts_file: list[bool]) -> pa.Table:
    """The first bad rows of consecutive splits, numbered within their files."""
    tables, offset = [BAD_ROWS_SCHEMA.empty_table()], 0
    for report, is_first in zip(reports, starts_file, strict=True):
        offset = 0 if is_first else offset
        tables += (table.set_column(1, "row", pc.add(table["row"], offset)) for table in report.bad_rows)
        offset += report.input_row_count
    return pa.concat_tables(tables)[:MAX_KEPT_ROWS]


def describe_first_row(bad_rows: pa.Table) -> str:
    file, row, column, value, reason = bad_rows[:1].to_pylist()[0].values()
    return f"{file}{f', column `{column}`' if column else ''}, row {row}: {(value or '')[:80]!r} {reason}"
