"""Reads JSON Lines with Arrow. DuckDB cuts a JSON array into its items."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from mobility.tables.readers.splits import BATCH_ROWS, FileSplit, translate_read_error
from mobility.tables.validation import Batch
from mobility.tables.values import RowError

_SAMPLE_LINES = 20


def read_json_lines(split: FileSplit) -> Iterator[Batch]:
    for chunk, size_bytes in split.read_chunks(splittable=True):
        yield _parse_lines(chunk, split)._replace(size_bytes=size_bytes)


def read_json_document(split: FileSplit) -> Iterator[Batch]:
    # DuckDB is slow to import, and only this format needs it.
    import duckdb

    config: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    query = r"SELECT regexp_replace(json, '[\r\n]', ' ', 'g') FROM read_json_objects(?, format = 'auto')"
    with split.open_local_copy(".json", decode=True) as path, duckdb.connect(config=config) as connection:
        try:
            for items in connection.sql(query, params=[str(path)]).to_arrow_reader(BATCH_ROWS):
                chunk = "\n".join(items[0].fill_null("null").to_pylist())
                size_bytes = split.size_bytes * len(chunk) / path.stat().st_size
                yield _parse_lines(chunk, split)._replace(size_bytes=size_bytes)
        except duckdb.IOException as error:
            raise OSError(f"Cannot read the local copy of {split.file}: {error}") from error
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise translate_read_error(error, split.file, "is not valid JSON", is_local=True) from None


def _parse_lines(chunk: str, split: FileSplit) -> Batch:
    """Arrow needs each key to have one type. Any other chunk is parsed line by line, to isolate its bad rows."""
    sample = [record for line in chunk[: 1 << 16].split("\n")[:_SAMPLE_LINES] if (record := _load_object(line))]
    # Arrow would turn ISO 8601 text into timestamps, and lose its offsets.
    text_keys = {key for record in sample for key, value in record.items() if isinstance(value, str)}
    with suppress(pa.ArrowInvalid):
        data = chunk.encode()
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=pa.schema(dict.fromkeys(text_keys, pa.string()))),
        )
        # Arrow rounds an integer that overflows int64.
        largest = max((pc.max(each).as_py() or 0 for each in table.columns if each.type == pa.float64()), default=0)
        if sample and largest < 2**63 and not any("timestamp" in str(each) for each in table.schema.types):
            return Batch(table.select(list(dict.fromkeys([*sample[0], *table.column_names]))))
    lines = [line for line in re.split(r"[\r\n]+", chunk) if line.strip()]
    records = list(map(_load_object, lines))
    rows = np.flatnonzero([record is None for record in records])
    errors = [RowError(rows, pa.array([lines[row] for row in rows]), "is not a JSON object.")] if len(rows) else []
    keys = list(dict.fromkeys(key for record in records for key in record or ()))
    keys = keys or [name for alternatives in split.schema.required for name in alternatives[0]]
    selected = split.select_columns(keys)
    columns = {key: _build_column([(record or {}).get(key) for record in records]) for key in selected}
    return Batch(pa.table({key: columns.get(key, pa.nulls(len(records))) for key in keys}), errors)


def _load_object(line: str) -> dict[str, Any] | None:
    with suppress(orjson.JSONDecodeError):
        # Python's own encoder writes a missing float as NaN.
        record = orjson.loads(re.sub(r'(":\s*)NaN(?=\s*[,}])', r"\1null", line) if "NaN" in line else line)
        return record if isinstance(record, dict) else None
    return None


def _build_column(values: list[Any]) -> pa.Array:
    """Scalars of one type keep it. Anything else becomes text, with lists as JSON."""
    with suppress(pa.ArrowException, OverflowError):
        if not {list, dict} & set(map(type, values)):
            return pa.array(values)
    return pa.array(
        [each if isinstance(each, str | None) else orjson.dumps(each).decode() for each in values], pa.string()
    )
