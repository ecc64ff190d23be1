import io

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.tables.parquet_concatenation import ParquetConcatenator, encode_parquet


def build_table(row_count, rng):
    """Has over 14 columns, beyond which Thrift encodes a list's length apart."""
    columns = {f"number_{index}": rng.normal(size=row_count) for index in range(13)}
    columns["flag"] = rng.random(row_count) < 0.5
    columns["name"] = pa.array(rng.integers(0, 5, row_count).astype(str), pa.string(), rng.random(row_count) < 0.2)
    columns["edges"] = pa.array([range(size) for size in rng.integers(0, 4, row_count)], pa.list_(pa.int64()))
    columns["time"] = pa.array(rng.integers(0, 1 << 40, row_count), pa.timestamp("ms", "Europe/Lisbon"))
    return pa.table(columns, metadata={"key": "value"})


def concatenate_tables(tables, file):
    concatenator = ParquetConcatenator(file)
    for table in tables:
        concatenator.append(encode_parquet(table))
    concatenator.finish()


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.lists(st.sampled_from([0, 1, 40, 3000]), min_size=1, max_size=5))
def test_the_file_equals_that_of_one_writer(row_counts):
    rng, actual, expected = np.random.default_rng(0), io.BytesIO(), io.BytesIO()
    tables = [build_table(row_count, rng) for row_count in row_counts]
    concatenate_tables(tables, actual)
    with pq.ParquetWriter(expected, tables[0].schema, compression="zstd", compression_level=3) as writer:
        for table in tables:
            writer.write_table(table)
    assert actual.getvalue() == expected.getvalue()


def test_another_implementation_reads_the_file(tmp_path):
    rng = np.random.default_rng(0)
    tables = [build_table(row_count, rng) for row_count in (50, 0, 700)]
    with (tmp_path / "all.parquet").open("wb") as file:
        concatenate_tables(tables, file)
    actual = duckdb.connect().read_parquet(str(tmp_path / "all.parquet")).select("number_12, name, edges").fetchall()
    assert actual == [(row["number_12"], row["name"], row["edges"]) for row in pa.concat_tables(tables).to_pylist()]
