"""The JSON and Arrow endpoints, against the Python API."""

import json
from dataclasses import replace
from datetime import datetime
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pytest
import shapely

from mobility import Matcher
from mobility.serving.endpoints.base import Endpoint, run_job
from mobility.serving.endpoints.service import ModelService, prepare_model
from mobility.serving.http.messages import ARROW_MEDIA_TYPE, JSON_MEDIA_TYPE, ApiRequest, ApiResponse
from mobility.serving.http.schemas import PredictedRouteRow, RecoveredRouteRow
from mobility.serving.settings import RequestLimits
from tests.serving.api_requests import (
    ID_OFFSET,
    build_arrow_request,
    build_json_request,
    build_osrm_request,
    build_queries,
    group_by_trip,
    interpolate_edge,
    sample_point_pairs,
    send_batch,
    send_request,
)


@pytest.fixture(scope="module")
def queries(model):
    return [
        {**query, "time": 1.7e9 + 5000 * query["query_id"]}
        for query in build_queries(sample_point_pairs(model.network, 30))
    ]


@pytest.fixture(scope="module")
def stay_rows(stays):
    return json.loads(json.dumps(stays[:40].to_pylist(), default=str))


def to_rows_with_iso_times(table):
    return json.loads(json.dumps(table.to_pylist(), default=lambda time: f"{time:%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z"))


@pytest.mark.parametrize("search", ["exact", "greedy"])
def test_routes_equal_the_python_api(routes, model, queries, search):
    expected = model.predict(pa.Table.from_pylist(queries), search=search)
    assert send_request(routes, build_json_request("routes", queries=queries, search=search)) == {
        "results": expected.to_pylist()
    }
    assert (
        send_request(routes, build_arrow_request("routes", pa.Table.from_pylist(queries), f"search={search}"))
        == expected
    )


def test_recovered_routes_equal_the_python_api(recovery, model, traces):
    expected = Matcher(model).match(pa.Table.from_pylist(traces))
    assert send_request(recovery, build_json_request("recover", gps=traces))["results"] == to_rows_with_iso_times(
        expected
    )
    assert send_request(recovery, build_arrow_request("recover", pa.Table.from_pylist(traces))) == expected


def test_destinations_equal_the_python_api(destinations, destination_model, stays, stay_rows):
    expected = destination_model.predict(stays[:40], top=3)
    assert (
        send_request(destinations, build_json_request("destinations", stays=stay_rows, top=3))["results"]
        == expected.to_pylist()
    )
    assert send_request(destinations, build_arrow_request("destinations", stays[:40], "top=3")) == expected


def test_accept_selects_the_response_format(routes, queries):
    as_json, as_arrow = (
        build_json_request("routes", queries=queries),
        build_arrow_request("routes", pa.Table.from_pylist(queries)),
    )
    assert send_request(routes, as_json._replace(accept=ARROW_MEDIA_TYPE)) == send_request(routes, as_arrow)
    assert send_request(routes, as_arrow._replace(accept=JSON_MEDIA_TYPE)) == send_request(routes, as_json)


def test_geometry_covers_the_driven_part_of_the_edges(routes, model, queries):
    network = model.network
    rows = send_request(routes, build_json_request("routes", queries=[*queries, {}], geometry=True))["results"]
    table = send_request(routes, build_arrow_request("routes", pa.Table.from_pylist(queries), "geometry=true"))
    assert rows.pop()["geometry"] is None
    for row, wkb in zip(rows, table["geometry"].to_pylist(), strict=True):
        edges = np.array(row["edges"]) - ID_OFFSET
        nodes = np.append(network.source[edges[0]], network.target[edges])
        expected = np.stack([network.lon[nodes], network.lat[nodes]], axis=1)
        for end, offset_m in ((0, row["start_offset_m"]), (-1, row["end_offset_m"])):
            expected[end] = interpolate_edge(network, edges[end], offset_m / network.length_m[edges[end]])
        np.testing.assert_allclose(row["geometry"]["coordinates"], expected, atol=1e-7, rtol=0)
        np.testing.assert_allclose(shapely.get_coordinates(shapely.from_wkb(wkb)), expected, atol=1e-7, rtol=0)


def test_openapi_types_list_every_result_column(routes, recovery, queries, traces):
    fixes = [{**fix, "vehicle_id": 1} for fix in traces]
    for row_type, service, request in (
        (PredictedRouteRow, routes, build_json_request("routes", queries=queries, geometry=True)),
        (RecoveredRouteRow, recovery, build_json_request("recover", gps=fixes, geometry=True)),
    ):
        row = send_request(service, request)["results"][0]
        assert set(row) <= set(row_type.model_fields)
        row_type.model_validate(row)


def test_origin_bearing_reaches_the_model(routes, model, queries):
    rows = [{**query, "origin_bearing": bearing} for query in queries for bearing in (0.0, 90.0, 180.0, 270.0)]
    table = pa.Table.from_pylist(rows)
    expected = model.predict(table)
    assert expected != model.predict(table.drop_columns("origin_bearing"))
    assert send_request(routes, build_json_request("routes", queries=rows))["results"] == expected.to_pylist()
    assert send_request(routes, build_arrow_request("routes", table)) == expected


def test_ids_are_returned_unchanged(routes, queries):
    ids = [7, "7", "007", 2**64 - 1, -(2**63), "", "é\n<b>", None, 7]
    rows = send_request(
        routes, build_json_request("routes", queries=[{**queries[0], "query_id": item} for item in ids])
    )["results"]
    assert [row["query_id"] for row in rows] == ids


def test_invalid_query_fails_alone(routes, queries):
    valid = queries[0]
    invalid = [
        ({**valid, "origin_lon": "west"}, "invalid"),
        ({**valid, "time": 1e30}, "invalid"),
        ({**valid, "query_id": [1]}, "invalid"),
        (5, "invalid"),
        ({**valid, "query_id": "\ud800"}, "invalid"),
        ({**valid, "origin_lat": float("nan")}, "invalid_coordinates"),
        ({**valid, "origin_lat": float("inf")}, "invalid_coordinates"),
        ({**valid, "origin_edge": "nowhere"}, "unknown_edge"),
        ({**valid, "origin_node": 2**63}, "unknown_node"),
        ({**valid, "origin_lon": 10, "origin_lat": 10}, "off_network"),
        ({**valid, "origin_lat": 91}, "invalid_coordinates"),
        ({"query_id": 1}, "missing_endpoint"),
    ]
    actual = send_request(
        routes, build_json_request("routes", queries=[valid, *(query for query, _ in invalid), valid])
    )
    first, *failed, last = actual["results"]
    assert first == last == send_request(routes, build_json_request("routes", queries=[valid]))["results"][0]
    assert [(row["status"], row["edges"], row["length_m"]) for row in failed] == [
        (status, [], None) for _, status in invalid
    ]
    assert [error["index"] for error in actual["errors"]] == [1, 2, 3, 4, 5]
    assert "`origin_lon`: 'west' is not a plain number" in actual["errors"][0]["message"]


def test_invalid_arrow_value_fails_alone(routes, queries):
    table = pa.Table.from_pylist([{**queries[0], "time": time} for time in ("2024-01-31T08:30:00Z", "soon")])
    actual = send_request(routes, build_arrow_request("routes", table))
    assert actual["status"].to_pylist() == ["ok", "invalid"]
    assert [error["index"] for error in json.loads(actual.schema.metadata[b"errors"])] == [1]


def test_invalid_fix_is_dropped_and_reported(recovery, traces):
    trip = group_by_trip(traces)[0]
    actual = send_request(
        recovery, build_json_request("recover", gps=[*trip, {**trip[0], "lon": []}, {"lon": 1, "lat": 2}])
    )
    assert actual["results"] == send_request(recovery, build_json_request("recover", gps=trip))["results"]
    assert [error["index"] for error in actual["errors"]] == [len(trip), len(trip) + 1]


def test_trip_with_an_invalid_stay_gets_null_cities(destinations, stay_rows):
    expected = send_request(destinations, build_json_request("destinations", stays=stay_rows))["results"]
    first, *others = send_request(
        destinations, build_json_request("destinations", stays=[{**stay_rows[0], "checkin": "?"}, *stay_rows[1:]])
    )["results"]
    assert others == expected[1:]
    assert first == dict.fromkeys(expected[0]) | {"utrip_id": expected[0]["utrip_id"], "status": "invalid"}


def test_requests_in_a_batch_do_not_affect_each_other(routes, recovery, destinations, queries, traces, stay_rows):
    one, two, three = group_by_trip(traces)[:3]
    by_vehicle = [{"vehicle_id": "cab-7", **{name: fix[name] for name in ("time", "lon", "lat")}} for fix in one]
    batches = {
        "routes": [
            build_json_request("routes", queries=queries[:3]),
            ApiRequest("routes", b"{"),
            build_json_request("routes", queries=[{"origin_edge": "x", "destination_edge": ID_OFFSET}, None]),
            build_json_request(
                "routes", queries=[{"origin_edge": ID_OFFSET, "destination_edge": ID_OFFSET + 50}], geometry=True
            ),
            build_json_request("routes", queries=[{"origin_edge": ID_OFFSET, "destination_edge": ID_OFFSET + 50}]),
            build_json_request("routes", queries=[]),
        ],
        "recover": [
            *(build_json_request("recover", gps=[{**fix, "trip_id": 1} for fix in trip]) for trip in (one, two)),
            build_json_request("recover", gps=[{**fix, "vehicle_id": ID_OFFSET, "lon": 0} for fix in three]),
            *[build_json_request("recover", gps=by_vehicle)] * 2,
            build_json_request("recover", gps=[]),
        ],
        "destinations": [
            *(build_json_request("destinations", stays=[{**row, "utrip_id": 1}]) for row in stay_rows[:2]),
            build_json_request("destinations", stays=[{"utrip_id": 1, "city_id": "Atlantis"}]),
            build_json_request("destinations", stays=stay_rows, top=2),
            build_json_request("destinations", stays=[{"city_id": 1}]),
        ],
    }
    for service, requests in zip((routes, recovery, destinations), batches.values(), strict=True):
        assert all(response.status_code < 500 for response in service.handle_batch(requests))
        assert send_batch(service, *requests) == [send_request(service, request) for request in requests]
    (trip,) = send_request(recovery, build_json_request("recover", gps=by_vehicle))["results"]
    assert (trip["trip_id"], trip["vehicle_id"]) == ("cab-7-0", "cab-7")
    assert datetime.fromisoformat(trip["start_time"]).timestamp() == one[0]["time"]


def test_exception_fails_one_request_and_its_message_is_not_logged(routes, caplog):
    class StatusEndpoint(Endpoint):
        def create_job(self, request):
            yield
            return ApiResponse(int(request.body), b"")

    longitude = str(104.0657).encode()
    requests = [ApiRequest("failing", body) for body in (b"200", longitude, b"201")]
    service = replace(routes, endpoints={"failing": StatusEndpoint()})
    responses = service.handle_batch(requests)
    assert [run_job(service.create_job(request)) for request in requests] == responses
    assert [response.status_code for response in responses] == [200, 500, 201]
    assert longitude not in responses[1].body + caplog.text.encode()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b"[" * 5000, "not JSON"),
        (b'{"queries": [], "\\ud800": 1}', "Options"),
        (b"[]", "queries"),
        (b'{"queries": {}}', "queries"),
        (b'{"queries": [], "geometri": true}', "geometri"),
        (b'{"queries": [], "search": "best"}', "search"),
    ],
)
def test_invalid_body_error_names_the_cause(routes, body, cause):
    (response,) = routes.handle_batch([ApiRequest("routes", body)])
    assert response.status_code == 400
    assert cause in json.loads(response.body)["message"]


def test_item_limit_is_enforced(model, queries):
    service = ModelService.create("routes", prepare_model(model), "1", RequestLimits(queries=3))
    for count, status in ((3, 200), (4, 413)):
        requests = [
            build_json_request("routes", queries=queries[:count]),
            build_arrow_request("routes", pa.Table.from_pylist(queries[:count])),
        ]
        assert [response.status_code for response in service.handle_batch(requests)] == [status] * 2


def test_streams_that_would_expand_are_rejected(routes, queries):
    table, sink = pa.Table.from_pylist(queries), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    compressed = build_arrow_request("routes", table)._replace(body=sink.getvalue().to_pybytes())
    assert "compressed" in send_request(routes, compressed)["message"]
    for arrow_type in (pa.string_view(), pa.dictionary(pa.int32(), pa.string())):
        short, long = (
            table.set_column(0, "query_id", pa.array(["x" * size] * len(table), arrow_type)) for size in (20, 9000)
        )
        assert send_request(routes, build_arrow_request("routes", short))["query_id"][0].as_py() == "x" * 20
        assert "characters" in send_request(routes, build_arrow_request("routes", long))["message"]


def test_malformed_streams_cause_no_server_error(routes, recovery, destinations, queries, traces, stays):
    rng = np.random.default_rng(0)
    unusual_values = [[[1]], [b"\xff"], [float("inf")], [None], [True], [{"a": 1}], [datetime(9999, 1, 1)], [2**63 - 1]]
    tables = pa.Table.from_pylist(queries[:2]), pa.Table.from_pylist(traces[:2]), stays[:2]
    for service, endpoint, table in zip(
        (routes, recovery, destinations), ("routes", "recover", "destinations"), tables, strict=True
    ):
        variants = [
            table.set_column(index, name, pa.array(value * 2))
            for index, name in enumerate(table.column_names)
            for value in unusual_values
        ]
        requests = [build_arrow_request(endpoint, item) for item in (*variants, table[:0], table.select([0]))]
        valid_request = build_arrow_request(endpoint, table)
        for _ in range(60):
            body = bytearray(valid_request.body)
            body[rng.integers(len(body))] = rng.integers(256)
            requests += [
                valid_request._replace(body=bytes(body)),
                valid_request._replace(body=valid_request.body[: rng.integers(len(body))]),
            ]
        requests += [request._replace(accept=JSON_MEDIA_TYPE) for request in requests[: len(variants)]]
        assert {response.status_code for response in service.handle_batch(requests)} - {413} == {200, 400}


@pytest.mark.parametrize("model_zone", [None, "+08:00"])
def test_time_zones_are_interpreted_as_in_python(model, queries, model_zone):
    model = replace(model, manifest=model.manifest | {"time_zone": model_zone})
    service = ModelService.create("routes", prepare_model(model), "1", RequestLimits())
    times = ["2024-01-31T08:30:00+08:00", "2024-01-31T00:30:00Z", "2024-01-31T08:30:00", "2024-01-30T03:00:00"]
    query = queries[0]
    points = [(query[f"{end}_lon"], query[f"{end}_lat"]) for end in ("origin", "destination")]
    results = send_batch(service, *(build_json_request("routes", queries=[query | {"time": time}]) for time in times))
    durations_s = []
    for time, result in zip(times, results, strict=True):
        osrm_result = send_request(service, build_osrm_request("route", points, f"depart_at={quote(time)}"))
        if model_zone and time in times[2:]:
            assert time in result["message"]
            assert time in osrm_result["message"]
        else:
            durations_s.append(result["results"][0]["duration_s"])
            assert osrm_result["routes"][0]["duration"] == pytest.approx(durations_s[-1], abs=0.06)
    # The first two are the same instant, and the first and third have the same wall-clock time.
    if model_zone:
        assert durations_s[0] == durations_s[1]
    else:
        assert durations_s[0] == durations_s[2] != durations_s[1]
