"""JSON and Arrow items have the meaning, and the errors, of a frame's rows."""

import json
from urllib.parse import urlencode

import pyarrow as pa
import pytest

import mobility
from mobility.errors import InputError
from mobility.serving.endpoints.service import ModelService, prepare_model
from mobility.serving.settings import RequestLimits
from tests.serving.api_requests import (
    ID_OFFSET,
    build_arrow_request,
    build_json_request,
    get_points,
    group_by_trip,
    send_batch,
    send_request,
)

_QUERY = {"query_id": 1, "origin_edge": ID_OFFSET, "destination_edge": ID_OFFSET + 50}
_READABLE_QUERIES = [
    ({"time": 1706689800}, {}),
    ({"time": 1706689800000}, {}),
    ({"timestamp": "2024-01-31T08:30:00Z"}, {}),
    ({"Departure Time": "31/01/2024 16:30"}, {"zone": "Asia/Shanghai"}),
    ({"date": "2024-01-31", "time": "08:30"}, {"zone": "UTC"}),
    ({"depart_at": "2024-01-31T08:30:00Z"}, {"columns": "time=depart_at"}),
    ({"time": "2024|31|01 08h30"}, {"time_format": "%Y|%d|%m %Hh%M", "zone": "UTC"}),
    ({"time": "01/02/2024 08:30"}, {"day_first": True, "zone": "UTC"}),
]
_AMBIGUOUS_QUERIES = [{"depart_at": "2024-01-31T08:30:00Z"}, {"time": "01/02/2024 08:30"}, {"time": 45000.5}]


@pytest.mark.parametrize(("fields", "options"), _READABLE_QUERIES)
def test_query_is_read_as_in_a_frame(routes, model, fields, options):
    table = pa.Table.from_pylist([_QUERY | fields])
    expected = model.predict(mobility.read_table(table, "queries", **options))
    assert expected["duration_s"] != model.predict(pa.Table.from_pylist([_QUERY]))["duration_s"]
    actual = send_request(routes, build_json_request("routes", queries=[_QUERY | fields], **options))
    assert actual == {"results": expected.to_pylist()}
    assert send_request(routes, build_arrow_request("routes", table, urlencode(options))) == expected


@pytest.mark.parametrize("query", [*(_QUERY | fields for fields in _AMBIGUOUS_QUERIES), {"query_id": 1, "from": 2}])
def test_query_is_rejected_with_the_error_of_a_frame(routes, model, query):
    table = pa.Table.from_pylist([query])
    with pytest.raises(InputError) as error:
        model.predict(table)
    expected = str(error.value).replace("The queries table", "`queries`")
    for request in (build_json_request("routes", queries=[query]), build_arrow_request("routes", table)):
        assert send_request(routes, request)["message"].startswith(expected)


def test_unrecognized_time_can_be_ignored(routes):
    queries = [_QUERY | {"created": "2024-01-31T08:30:00Z"}]
    actual = send_request(routes, build_json_request("routes", queries=queries, columns={"time": "@none"}))
    assert actual == send_request(routes, build_json_request("routes", queries=[_QUERY]))


def test_nested_arrow_column_is_rejected_only_if_it_is_read(routes):
    tables = (pa.Table.from_pylist([_QUERY | {name: [1706689800]}]) for name in ("timestamp", "tags"))
    rejected, answered = send_batch(routes, *(build_arrow_request("routes", table) for table in tables))
    assert "`timestamp` must have a scalar type" in rejected["message"]
    assert answered["status"].to_pylist() == ["ok"]


def test_options_and_inferred_formats_apply_to_their_own_request(routes):
    cases = [*_READABLE_QUERIES, *((fields, {}) for fields in _AMBIGUOUS_QUERIES)]
    cases += [({"time": "2024-01-31 08:30"}, {"zone": zone}) for zone in (None, "UTC", "+08:00")]
    cases += [({"query_id": query_id}, {}) for query_id in ("1", "NA", None, 2**64 - 1)]
    requests = [build_json_request("routes", queries=[_QUERY | fields], **options) for fields, options in cases] * 2
    assert send_batch(routes, *requests) == [send_request(routes, request) for request in requests]


def test_aliases_apply_to_fixes_and_stays(recovery, destinations, traces, stays):
    aliases = {"trip_id": "Track ID", "time": "timestamp", "lon": "longitude", "lat": "Lat (deg)"}
    fixes = [{aliases[name]: value for name, value in fix.items()} for fix in reversed(group_by_trip(traces)[0])]
    actual, expected = send_batch(
        recovery, *(build_json_request("recover", gps=gps) for gps in (fixes, group_by_trip(traces)[0]))
    )
    assert actual == expected
    assert actual["results"][0]["status"] == "ok"

    city_id = stays["city_id"][0].as_py()
    items = [{"trip": "a", "city": city_id}], [{"utrip_id": "a", "city_id": city_id}]
    actual, expected = send_batch(destinations, *(build_json_request("destinations", stays=rows) for rows in items))
    assert actual == expected
    assert actual["results"][0]["utrip_id"] == "a"


def test_trip_ids_of_mixed_types_are_returned_unchanged(recovery, destinations, traces, stays):
    ids = [7, "a", 2**64 - 1]
    fixes = [fix | {"trip_id": each} for each, trip in zip(ids, group_by_trip(traces), strict=False) for fix in trip]
    routes = send_request(recovery, build_json_request("recover", gps=fixes))["results"]
    assert [route["trip_id"] for route in routes if route["part"] == 0] == ids
    rows = [{"utrip_id": each, "city_id": stays["city_id"][0].as_py()} for each in ids]
    for response in send_batch(destinations, *[build_json_request("destinations", stays=rows)] * 2):
        assert [row["utrip_id"] for row in response["results"]] == ids


def test_limits_count_the_points_of_a_line_and_the_columns(model, traces):
    points = get_points(group_by_trip(traces)[0])
    service = ModelService.create("recovery", prepare_model(model), "1", RequestLimits(gps=len(points)))
    tables = [[{"trip_id": 1, "polyline": line}] for line in (points, points * 2)]
    tables.append([{f"key_{index}": 1 for index in range(201)}])
    responses = service.handle_batch([build_json_request("recover", gps=gps) for gps in tables])
    assert [response.status_code for response in responses] == [200, 413, 413]
    assert json.loads(responses[0].body)["results"][0]["status"] == "ok"


def test_malformed_json_values_cause_no_server_error(routes, recovery, destinations, traces):
    values = [[[1]], {"a": 1}, True, 1e300, -1e300, float("inf"), 2**64, 10**400, "\ud800", "", "x" * 300, None]
    stay = {"utrip_id": 1, "city_id": 1, "user_id": "a", "checkin": "2024-01-31", "is_final": False, "row_num": 1}
    for service, endpoint, key, item in (
        (routes, "routes", "queries", _QUERY | {"time": 1706689800, "origin_lon": 1.5, "origin_lat": 1.5}),
        (recovery, "recover", "gps", traces[0]),
        (destinations, "destinations", "stays", stay),
    ):
        variants = [item | {name: value} for name in (*item, "\ud800") for value in values]
        requests = [build_json_request(endpoint, **{key: rows}) for each in variants for rows in ([each], [each, item])]
        assert {response.status_code for response in service.handle_batch(requests)} <= {200, 400}
