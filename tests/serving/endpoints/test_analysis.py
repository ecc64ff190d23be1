"""`/v1/score` and `/v1/aggregate`, against the Python API."""

import pyarrow as pa
import pytest

from mobility import Matcher
from mobility.routes.aggregation.settings import AggregationSettings
from mobility.routes.aggregation.tables import aggregate_routes
from mobility.serving.http.schemas import ScoredRouteRow
from tests.serving.api_requests import build_arrow_request, build_json_request, send_batch, send_request


@pytest.fixture(scope="module")
def recovered(model, traces):
    return Matcher(model).match(pa.Table.from_pylist(traces))


@pytest.fixture(scope="module")
def recovered_rows(recovery, traces):
    return send_request(recovery, build_json_request("recover", gps=traces))["results"]


def test_scores_of_recovered_routes_equal_the_python_api(routes, model, recovered, recovered_rows):
    expected = model.score(recovered)
    assert set(expected.column_names) == set(ScoredRouteRow.model_fields)
    assert expected["detour_score"].null_count == 0
    assert send_request(routes, build_arrow_request("score", recovered)) == expected
    halves = send_batch(routes, *(build_json_request("score", routes=recovered_rows[start::2]) for start in (0, 1)))
    assert [half["results"] for half in halves] == [expected.to_pylist()[start::2] for start in (0, 1)]


def test_invalid_route_fails_alone(routes, recovered_rows):
    edges = recovered_rows[0]["edges"]
    items = [{"edges": edges}, {"edges": [edges[0], 5]}, {"edges": edges[::2]}, 7, {"edges": edges, "start_time": "?"}]
    response = send_request(routes, build_json_request("score", routes=items))
    assert [row["status"] for row in response["results"]] == ["ok", "unknown_edge", "disconnected", *["invalid"] * 2]
    assert [error["index"] for error in response["errors"]] == [3, 4]


def test_list_without_bytes_on_the_wire_is_rejected(routes):
    edges = pa.ListArray.from_arrays([0, 2**30], pa.nulls(0).from_buffers(pa.null(), 2**30, [None]))
    assert send_request(routes, build_arrow_request("score", pa.table({"edges": edges})))["code"] == "InvalidBody"


@pytest.mark.parametrize("table", ["edges", "flows"])
def test_aggregates_equal_the_python_api(routes, model, recovered, recovered_rows, table):
    expected = aggregate_routes(model, recovered, AggregationSettings(min_vehicles=1, h3_resolution=9))
    query = f"table={table}&min_vehicles=1&h3_resolution=9"
    assert send_request(routes, build_arrow_request("aggregate", recovered, query)) == getattr(expected, table)
    request = build_json_request("aggregate", routes=recovered_rows, geometry=True)
    actual = send_request(routes, request._replace(query_string=query))
    assert {row.pop("geometry")["type"] for row in actual["results"]} == {"LineString"}
    assert (actual["results"], actual["summary"]) == (getattr(expected, table).to_pylist(), expected.summary)
    assert (
        send_request(routes, build_json_request("aggregate", routes=recovered_rows[:4], table=table))["results"] == []
    )
