"""Requests that are valid for a given model. They warm up a replica, and they are the examples at /docs."""

from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np

from mobility.network.legs import interpolate_positions
from mobility.routes.model import RouteModel
from mobility.serving.http.messages import ARROW_MEDIA_TYPE, ApiRequest
from mobility.tables.json_rows import to_json

if TYPE_CHECKING:
    from mobility.destinations.model import DestinationModel

# By endpoint: a JSON body, or the path parameters of an OSRM URL.
type Examples = dict[str, dict[str, Any]]

_EXAMPLE_EDGE_COUNT = 8
_OSRM_DETAILS = "steps=true&annotations=true"
# The query strings that together run every kernel of an endpoint.
_WARM_UP_QUERY_STRINGS = {
    "route": (f"{_OSRM_DETAILS}&alternatives=true&bearings=0,180;", "prefer=shortest"),
    "match": (_OSRM_DETAILS,),
    "matrix": ("", "closed_edges={edge_id}"),
    "routes": ("", "closed_edges={edge_id}"),
    "recover": ("summary=true&fixes=true",),
    "destinations": ("", "top=100"),
}


def build_route_examples(model: RouteModel) -> Examples:
    """A short trip that starts on the most used edge and follows the most used turns."""
    network, turns, edges = model.network, model.network.turns, [int(model.usage.edges.argmax())]
    while len(edges) < _EXAMPLE_EDGE_COUNT and len(exits := np.arange(*turns.offsets[edges[-1] : edges[-1] + 2])):
        edges.append(int(turns.target[exits[model.usage.turns[exits].argmax()]]))
    lon, lat, _ = interpolate_positions(
        network, np.array([edges[0], *edges]), np.append(0.25, np.full(len(edges), 0.5))
    )
    points = list(zip(lon.round(6).tolist(), lat.round(6).tolist(), strict=True))
    names = ("query_id", "origin_lon", "origin_lat", "destination_lon", "destination_lat")
    coordinates, profile = [f"{x:.6f},{y:.6f}" for x, y in points], network.profile
    # As text, the ids keep every digit in a browser.
    routes = [{"trip_id": 1, "edges": list(map(str, network.edge_ids.take(np.array(edges)).to_pylist()))}]
    return {
        "routes": {"queries": [dict(zip(names, (1, *points[0], *points[-1]), strict=True))], "geometry": True},
        "recover": {"gps": [{"trip_id": 1, "lon": x, "lat": y} for x, y in points], "geometry": True},
        "score": {"routes": routes},
        "aggregate": {"routes": routes, "min_vehicles": 1},
        "route": {"profile": profile, "coordinates": f"{coordinates[0]};{coordinates[-1]}"},
        "matrix": {"origins": [{"lon": x, "lat": y} for x, y in (points[0], points[-1])]},
        "table": {"profile": profile, "coordinates": f"{coordinates[0]};{coordinates[-1]}"},
        "nearest": {"profile": profile, "coordinates": coordinates[0]},
        "match": {"profile": profile, "coordinates": ";".join(coordinates)},
    }


def build_destination_examples(model: DestinationModel) -> Examples:
    stays = [{"utrip_id": 1, "city_id": city_id} for city_id in model.get_popular_city_ids(3)]
    return {"destinations": {"stays": stays, "scores": True}}


def build_warm_up_requests(examples: Examples) -> list[ApiRequest]:
    requests = []
    edge_ids = examples["score"]["routes"][0]["edges"] if "score" in examples else [""]
    edge_id = quote(edge_ids[len(edge_ids) // 2])
    for endpoint, example in examples.items():
        for query_string in _WARM_UP_QUERY_STRINGS.get(endpoint, ("",)):
            request = ApiRequest(endpoint, to_json(example), query_string.format(edge_id=edge_id))
            is_osrm = "coordinates" in example
            requests += (
                [request._replace(**example)] if is_osrm else [request, request._replace(accept=ARROW_MEDIA_TYPE)]
            )
    return requests
