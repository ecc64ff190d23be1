"""Builds requests and their inputs, and sends them to a service in this process."""

import json

import numpy as np
import pyarrow as pa

from mobility.serving.http.arrow_codec import write_stream
from mobility.serving.http.messages import ARROW_MEDIA_TYPE, ApiRequest

# Added to every id of the test models. A float64 cannot represent the results.
ID_OFFSET = 2**62 + 1
INJECTED_HTML = "<img src=x onerror=window.hacked=1>"


def build_json_request(endpoint, **document):
    return ApiRequest(endpoint, json.dumps(document).encode())


def build_arrow_request(endpoint, table, query=""):
    return ApiRequest(endpoint, write_stream(table), query, content_type=ARROW_MEDIA_TYPE, accept=ARROW_MEDIA_TYPE)


def build_osrm_request(endpoint, points, query=""):
    return ApiRequest(endpoint, query_string=query, profile="car", coordinates=format_coordinates(points))


def format_coordinates(points):
    return ";".join(f"{lon:.7f},{lat:.7f}" for lon, lat in points)


def send_batch(service, *requests):
    """Returns the decoded response bodies."""
    return [
        pa.ipc.open_stream(response.body).read_all()
        if response.media_type == ARROW_MEDIA_TYPE
        else json.loads(response.body)
        for response in service.handle_batch(list(requests))
    ]


def send_request(service, request):
    return send_batch(service, request)[0]


def interpolate_edge(network, edge, fraction):
    """A point on a straight edge."""
    ends = [network.source[edge], network.target[edge]]
    return tuple(float(np.interp(fraction, [0, 1], degrees[ends])) for degrees in (network.lon, network.lat))


def sample_point_pairs(network, count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        [interpolate_edge(network, edge, rng.uniform(0.2, 0.8)) for edge in rng.choice(network.edge_count, 2)]
        for _ in range(count)
    ]


def build_queries(pairs):
    names = ("query_id", "origin_lon", "origin_lat", "destination_lon", "destination_lat")
    return [dict(zip(names, (index, *start, *stop), strict=True)) for index, (start, stop) in enumerate(pairs)]


def get_points(fixes):
    return [(fix["lon"], fix["lat"]) for fix in fixes]


def group_by_trip(fixes):
    trips = {}
    for fix in fixes:
        trips.setdefault(fix["trip_id"], []).append(fix)
    return list(trips.values())
