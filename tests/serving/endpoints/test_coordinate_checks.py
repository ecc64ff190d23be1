"""Offset, swapped and out-of-area coordinates fail their own request, whatever else is in its batch."""

import numpy as np
import pyarrow as pa
import pytest

from tests.serving.api_requests import (
    build_arrow_request,
    build_json_request,
    build_osrm_request,
    build_queries,
    get_points,
    sample_point_pairs,
    send_batch,
    send_request,
)

_TRANSFORMS = {
    "swapped": lambda points: points[..., ::-1],
    "another city": lambda points: points + 5,
    # About 70 m east and 45 m south.
    "datum": lambda points: points + np.array([0.00082, -0.0004]),
}


def assert_only_the_invalid_request_fails(service, valid, invalid, code, cause):
    *before, rejected, after = send_batch(service, *[valid] * 4, invalid, valid)
    assert rejected["code"] == code
    assert cause in rejected["message"]
    assert before[0] == after == send_request(service, valid)
    assert "message" not in after


@pytest.mark.parametrize("cause", _TRANSFORMS)
def test_route_queries_are_checked(routes, model, cause):
    pairs = np.array(sample_point_pairs(model.network, 150))
    valid, invalid = (build_queries(points.tolist()) for points in (pairs, _TRANSFORMS[cause](pairs)))
    for request in (
        build_json_request("routes", queries=invalid),
        build_arrow_request("routes", pa.Table.from_pylist(invalid)),
    ):
        valid_request = build_json_request("routes", queries=valid)
        assert_only_the_invalid_request_fails(routes, valid_request, request, "InvalidCoordinates", cause)


@pytest.mark.parametrize("cause", _TRANSFORMS)
def test_gps_fixes_are_checked(recovery, city_tables, cause):
    fixes = city_tables[1][:400].select(["trip_id", "lon", "lat"]).to_pylist()
    points = np.array(get_points(fixes))
    transformed = _TRANSFORMS[cause](points).tolist()
    invalid = [{**fix, "lon": lon, "lat": lat} for fix, (lon, lat) in zip(fixes, transformed, strict=True)]
    requests = (build_json_request("recover", gps=rows) for rows in (fixes, invalid))
    assert_only_the_invalid_request_fails(recovery, *requests, "InvalidCoordinates", cause)
    requests = (build_osrm_request("match", trace) for trace in (points, transformed))
    assert_only_the_invalid_request_fails(recovery, *requests, "NoMatch" if cause == "datum" else "NoSegment", cause)
