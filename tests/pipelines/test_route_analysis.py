"""`routes score` and `routes aggregate`, run through the command line's entry point."""

import json

import geopandas
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from mobility import aggregate_routes
from mobility.network.io import write_network


@pytest.fixture(scope="module")
def routes(city_tables):
    return city_tables[0].append_column("vehicle_id", pa.array(np.arange(2000) % 40))


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, city, routes, route_model):
    directory = tmp_path_factory.mktemp("route_analysis")
    write_network(city, directory / "network")
    route_model.save(directory / "model")
    pq.write_table(routes, directory / "routes.parquet")
    pq.write_table(pa.table({"trip_id": [1], "edges": [[10**9]]}), directory / "foreign.parquet")
    return directory


def test_score_matches_the_python_api(run_command, work_directory, route_model, routes):
    command = "routes score model --routes routes.parquet --observations routes.parquet --out scores.parquet"
    assert "2,000 ok" in run_command(command)
    expected = route_model.observe(routes).score(routes)
    assert pq.read_table(work_directory / "scores.parquet") == expected
    assert "1 unknown_edge" in run_command("routes score model --routes foreign.parquet --out scores.parquet", 2)
    assert pq.read_table(work_directory / "scores.parquet") == expected


@pytest.mark.parametrize("workers", ["", pytest.param("--workers 2", marks=pytest.mark.ray)])
def test_aggregate_writes_the_python_apis_tables_as_geoparquet(
    request, run_command, work_directory, route_model, routes, workers
):
    if workers:
        request.getfixturevalue("cluster")
    run_command(f"routes aggregate --model model --routes routes.parquet --out aggregates {workers}")
    edges, flows, summary = aggregate_routes(route_model, routes)
    assert json.loads((work_directory / "aggregates/summary.json").read_text()) == summary
    for name, expected in (("edges", edges), ("flows", flows)):
        assert len(expected)
        assert pq.read_table(work_directory / f"aggregates/{name}.parquet", columns=expected.column_names) == expected
    frame, network = geopandas.read_parquet(work_directory / "aggregates/edges.parquet"), route_model.network
    assert shapely.get_x(shapely.get_point(frame.geometry.to_numpy(), 0)) == pytest.approx(
        network.lon[network.source[frame.edge_id]]
    )


def test_aggregate_writes_empty_tables_if_every_row_is_suppressed(run_command, work_directory):
    assert ": 0 rows" in run_command(
        "routes aggregate --network network --routes routes.parquet --out none --min-vehicles 41"
    )
    assert geopandas.read_parquet(work_directory / "none/flows.parquet").empty
    assert "either --network or --model" in run_command("routes aggregate --routes routes.parquet --out none", 2)
