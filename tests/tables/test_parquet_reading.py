import uuid

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mobility.tables.schemas import GPS, ROUTES
from mobility.tables.source import read_table


def test_uuids_without_arrow_metadata_are_read_as_text(tmp_path):
    rng = np.random.default_rng(0)
    trip_id, edge_id = (str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(2))
    path = tmp_path / "routes.parquet"
    duckdb.sql(f"select '{trip_id}'::uuid as trip_id, ['{edge_id}'::uuid] as edges").write_parquet(str(path))
    assert read_table(path, ROUTES).to_pylist() == [{"trip_id": trip_id, "edges": [edge_id]}]


def test_unused_columns_may_share_a_name(tmp_path):
    """Without a `time` column, every column is read."""
    table = pa.table([["a"], [1], [4.5], [2], [52.0]], ["note", "trip_id", "lon", "note", "lat"])
    pq.write_table(table, tmp_path / "gps.parquet")
    assert read_table(tmp_path / "gps.parquet", GPS).to_pylist() == [{"trip_id": 1, "lon": 4.5, "lat": 52.0}]
