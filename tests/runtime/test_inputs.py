"""Frames and Ray datasets are read as the same rows in a file are."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mobility.errors import EmptyResultError
from mobility.runtime.inputs import open_source
from mobility.tables.schemas import QUERIES
from mobility.tables.source import read_table


@pytest.fixture
def queries():
    edges = list(range(100))
    return pa.table({"query_id": edges, "Origin_Edge": edges, "destination_edge": edges[::-1]})


def read_as_file(table, directory):
    pq.write_table(table, directory / "queries.parquet")
    return read_table(directory / "queries.parquet", QUERIES)


def test_a_frame_and_a_table_are_read_as_a_file_is(queries, tmp_path):
    for data in (queries, queries.to_pandas()):
        assert open_source(data, QUERIES).read() == read_as_file(queries, tmp_path)


@pytest.mark.ray
def test_workers_read_the_blocks_of_a_dataset(ray_executor, queries, tmp_path, monkeypatch):
    import ray.data

    monkeypatch.setattr("mobility.tables.source.SAMPLE_BYTES", 1)
    dataset = ray.data.from_pandas([queries[start : start + 10].to_pandas() for start in range(0, 100, 10)])
    source = open_source(dataset, QUERIES)
    assert not source.is_complete
    partitions = ray_executor.load_batches(source, lambda _, table: table, None, 64)
    assert pa.concat_tables(partitions.collect(lambda _, table: table)) == read_as_file(queries, tmp_path)
    with pytest.raises(EmptyResultError, match="no rows"):
        open_source(dataset.limit(0), QUERIES)
