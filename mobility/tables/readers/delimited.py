"""Reads CSV with Arrow, as text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mobility.errors import InputError, LimitExceededError
from mobility.kernels.arrays import BoolArray
from mobility.tables.column_matching import normalize_name
from mobility.tables.columns import combine_chunks
from mobility.tables.readers.splits import MAX_LINE_BYTES, FileSplit, pad_columns
from mobility.tables.validation import Batch
from mobility.tables.values import RowError, keep_where, may_contain, to_mask

MAX_COLUMNS = 2000
HEAD_ROWS = 100
# In order of precedence, since semicolons accompany decimal commas, and any cell may hold a space.
_SEPARATORS = "\t;|, "
_TOTALS_ROW = re.compile(r"(?i)[\r\n]\W*(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal)\b[ :\"]*[,;|\t].*[\W]*$")
_SENTINEL = "\x1eend"


def find_header(rows: Sequence[Sequence[str]], split: FileSplit) -> tuple[tuple[int, int], int, list[str]]:
    """How well the best row fits as a header, the index of the first data row, and the column names."""
    known_keys, declared = split.known_keys, list(split.options.header)
    scores = [len(known_keys.intersection(map(normalize_name, row[:MAX_COLUMNS]))) for row in rows]
    best = max(range(len(rows)), key=lambda index: (scores[index], _count_filled(rows[index]) > 1))
    if not declared:
        return (scores[best], len(rows[best]) > 1), best + 1, [name.strip() for name in rows[best]]
    fitting = [index for index, row in enumerate(rows) if _count_filled(row) <= len(declared) <= len(row)]
    first_row = best + 1 if scores[best] >= 2 else next((index for index in fitting if any(rows[index])), 0)
    return (len(fitting), 0), first_row, declared


def read_delimited(split: FileSplit) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))
    head = split.read_head()
    if "\0" in head[:100].partition("\n")[0] or head.count("\0") > HEAD_ROWS:
        raise InputError(f"{split.file} is not CSV text. Give it its format's suffix, or give its --encoding.")
    if not head.strip():
        raise InputError(f"{split.file} is empty. A CSV file needs at least a header.")
    lines = list(islice(io.StringIO(head, newline=""), HEAD_ROWS))
    rows = {mark: [_split_record(line, mark) for line in lines] for mark in _SEPARATORS if mark in head or mark == ","}
    headers = {mark: find_header(rows[mark], split) for mark in rows}
    separator = max(headers, key=lambda mark: headers[mark][0])
    (fit, _), first_row, names = headers[separator]
    width = Counter(len(row) for row in [*rows[separator][first_row:], names] if row).most_common(1)[0][0]
    if max(width, len(names)) > MAX_COLUMNS:
        raise LimitExceededError(f"{split.file} has over {MAX_COLUMNS:,} columns, which is the limit.")
    if split.options.header and not fit:
        hint = "List them all, with _ for any to skip, or give pairs such as lat=NAME."
        raise InputError(f"{split.file} has other than the {len(names)} columns that --columns lists. {hint}")
    # A worker cannot tell whether a line break lies within quotes.
    splittable = "\n" in head and not ('"' in head and any(line.count('"') % 2 for line in head.split("\n")[:-1]))
    skipped = 0 if split.start else sum(map(len, lines[:first_row]))
    for chunk, size_bytes in split.read_chunks(splittable=splittable, quoted=True):
        yield _parse_chunk(chunk[skipped:], separator, names, width, split)._replace(size_bytes=size_bytes)
        skipped = max(skipped - len(chunk), 0)


def _split_record(record: str, separator: str) -> list[str]:
    return next(
        csv.reader(io.StringIO(record.strip(" \r\n"), newline=""), delimiter=separator, skipinitialspace=True), []
    )


def _count_filled(cells: Sequence[str]) -> int:
    """The number of cells up to the last one that has text."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _parse_chunk(chunk: str, separator: str, names: list[str], width: int, split: FileSplit) -> Batch:
    """Arrow parses the rows that have `width` cells. The others are padded, or are errors."""
    selected, name_count = set(split.select_columns(names)), _count_filled(names)
    indices = [index for index, name in enumerate(names[:name_count]) if name in selected] or [0]
    width = max(min(width, name_count + 8), indices[-1] + 1)
    keys = list(map(str, [*indices, *range(name_count, width)]))
    irregular = dict[int, str]()

    def collect_row(row: pyarrow.csv.InvalidRow) -> str:
        irregular[row.number - 1] = row.text
        return "skip"

    # A quote that is never closed swallows the sentinel row.
    data = f"{chunk}\n{_SENTINEL}{separator * width}\n".encode()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(width)))),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=collect_row),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(keys, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            include_columns=keys,
        ),
    )
    if not irregular.pop(table.num_rows + len(irregular) - 1, "").startswith(_SENTINEL):
        line = next((line for line in chunk.splitlines()[::-1] if line.count('"') % 2), "")
        raise InputError(f"{split.file} has a quote that is never closed, in {line[:80]!r}. Close or remove it.")
    rows = {index: _split_record(record, separator) for index, record in irregular.items()}
    excess = {index: row[_count_filled(row) - 1] for index, row in rows.items() if _count_filled(row) > name_count}
    notes = {index: row[0] for index, row in rows.items() if len(row) == 1 and row[0].strip()}
    if rows:
        padded = [[row[int(key)] if int(key) < len(row) else None for row in rows.values()] for key in keys]
        regular = np.delete(np.arange(table.num_rows + len(rows)), list(rows))
        table = pa.concat_tables([table, pa.table(padded, schema=table.schema)])
        table = table.take(np.argsort(np.append(regular, list(rows))))
    columns = {int(key): trim_cells(combine_chunks(table[key])) for key in keys}
    for column in (columns.pop(index) for index in range(name_count, width) if index in columns):
        excess |= {int(row): column[row].as_py() for row in np.flatnonzero(to_mask(column.is_valid()))}
    has_data = mark_data_rows(columns, names, split)
    if (totals := _TOTALS_ROW.search(chunk[-1000:])) and chunk[-1000:].count(totals[0][1:6]) == 1 and has_data.any():
        notes[int(np.flatnonzero(has_data)[-1])] = totals[0].strip()
    if notes:
        is_data = pa.array(~np.isin(np.arange(len(has_data)), list(notes)))
        columns = {index: keep_where(is_data, column) for index, column in columns.items()}
    has_data[[*excess, *notes]] = True
    errors = [
        RowError((has_data.cumsum() - 1)[sorted(values)], pa.array([values[row] for row in sorted(values)]), reason)
        for values, reason in ((excess, "lies beyond the last column."), (notes, "is a note or a total, not a row."))
        if values
    ]
    table = pad_columns(columns, names[:name_count], len(has_data))
    return Batch(table if has_data.all() else table.filter(has_data), errors, untyped_columns=frozenset(names))


def mark_data_rows(columns: dict[int, pa.Array], names: Sequence[str], split: FileSplit) -> BoolArray:
    """False for blank rows and for repeats of the header. Raises InputError at a header in another order."""
    has_data = np.logical_or.reduce([to_mask(pc.not_equal(column, names[index])) for index, column in columns.items()])
    rows, header = np.flatnonzero(has_data), pa.array(names)
    for column in columns.values():
        rows = rows[to_mask(pc.is_in(column.take(rows), header))]
    if len(rows) and len(columns) > 1:
        raise InputError(f"{split.file} has a second header with its columns in another order. Split the file there.")
    return has_data


def trim_cells(column: pa.Array) -> pa.Array:
    if may_contain(column, b'"') and pc.starts_with(column, ' "').true_count:
        column = pc.replace_substring_regex(column, r'^ "(.*)"\s*$', r"\1")
    if may_contain(column, b" \t\r\n\xc2\xe2\xe3"):
        # The last three bytes begin the spaces beyond ASCII.
        column = pc.utf8_trim_whitespace(column)
    if may_contain(column, b"'"):
        # Reverses the CSV writer's escaping of text that a spreadsheet would run as a formula.
        column = pc.replace_substring_regex(column, r"^'([=+@\t\r-])", r"\1")
    has_text = pc.not_equal(column, "")
    return keep_where(has_text, column) if has_text.false_count else column
