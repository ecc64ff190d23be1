"""Runs the Ray Data example of docs/api.md as it is written."""

import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from mobility.simulation.trips import build_edge_queries


@pytest.mark.ray
def test_the_ray_data_example_equals_one_call_of_predict(cluster, city_tables, route_model, tmp_path):
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    [example] = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "map_batches" in code)
    queries = build_edge_queries(city_tables[0])
    route_model.save(tmp_path / "model")
    pq.write_table(queries, tmp_path / "queries.parquet")
    exec(example.replace("s3://my-bucket", str(tmp_path)), {"__name__": "example"})
    expected = route_model.predict(queries).to_pandas().query("status == 'ok' and length_m > 1000")
    actual = pq.read_table(tmp_path / "long-routes").sort_by("query_id").to_pandas()
    assert 0 < len(expected) < len(queries)
    assert actual["query_id"].tolist() == expected["query_id"].tolist()
    assert actual["edges"].map(list).tolist() == expected["edges"].map(list).tolist()
