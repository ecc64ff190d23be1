"""Parses an OSRM request: a URL, or a JSON body. An unsupported option is an error."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

import numpy as np
import polyline

from mobility.kernels.arrays import IntArray
from mobility.network.profiles import PROFILES
from mobility.routes.model import RouteModel
from mobility.routes.search.candidates import Points
from mobility.serving.http.departures import Departure
from mobility.serving.http.json_codec import parse_json
from mobility.serving.http.messages import ApiRequest, HttpError
from mobility.serving.osrm.options import ANY_BEARING, QUERY_OPTIONS, OutOfRangeError, QueryOption
from mobility.serving.settings import RequestLimits

_NUMBER_PATTERN = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_COORDINATE_PATTERN = re.compile(f"({_NUMBER_PATTERN}),({_NUMBER_PATTERN})")
# Each value is up to six continuation characters and a final one. The polyline package does not validate its input.
_POLYLINE_PATTERN = re.compile(r"polyline(6?)\(((?:(?:[_-~]{0,6}[?-^]){2})++)\)")
_POLYLINE_VALUE_END_PATTERN = re.compile("[?-^]")
# The travel mode of each of our profiles, and of the other profile names that OSRM's clients use.
_TRAVEL_MODES = {
    **{name: profile.travel_mode for name, profile in PROFILES.items()},
    **dict.fromkeys(("driving", "driving-traffic", "auto"), "driving"),
    **dict.fromkeys(("cycling", "bike"), "cycling"),
    **dict.fromkeys(("walking", "walk", "pedestrian"), "walking"),
}
_POINT_LIMITS = {"route": "route_points", "nearest": "route_points", "match": "match_points", "table": "matrix_points"}


@dataclass
class OsrmRequest:
    """The fields from `steps` to `number` are options. A per-point option is empty if it is absent."""

    points: list[tuple[float, float]]
    expansion_budget: IntArray | None = None
    steps: bool = False
    annotations: Sequence[str] = ()
    geometries: str | None = None
    overview: str = "simplified"
    generate_hints: bool = True
    skip_waypoints: bool = False
    radiuses: list[float] = field(default_factory=list)
    bearings: list[tuple[float, float]] = field(default_factory=list)
    waypoints: list[int] = field(default_factory=list)
    alternatives: int = 0
    continue_straight: bool = False
    depart_at: Departure = field(default_factory=Departure)
    closed_edges: list[str] | None = None
    prefer: str = "likeliest"
    timestamps: list[float] = field(default_factory=list)
    gaps: str = "split"
    sources: list[int] = field(default_factory=list)
    destinations: list[int] = field(default_factory=list)
    fallback_speed: float | None = None
    fallback_coordinate: str = "input"
    scale_factor: float = 1.0
    number: int = 1
    # `depart_at` on the clock of the model.
    model_time_s: float = math.nan


def parse_request(api_request: ApiRequest, limits: RequestLimits, model: RouteModel) -> OsrmRequest:
    """Raises HttpError with the code that OSRM gives, or InputError."""
    _check_profile(api_request.profile, model.network.profile)
    service, is_post = api_request.endpoint, api_request.method == "POST"
    max_points = getattr(limits, _POINT_LIMITS[service])
    coordinates, values = _read_body(api_request, max_points) if is_post else _read_url(api_request)
    request = OsrmRequest(_parse_coordinates(coordinates, max_points), api_request.expansion_budget)
    if len(request.points) < 2 and service != "nearest":
        raise HttpError("InvalidOptions", "A request needs at least two points.")
    if not all(abs(lon) <= 180 and abs(lat) <= 90 for lon, lat in request.points):
        code = "InvalidValue" if service in ("route", "match") else "InvalidOptions"
        raise HttpError(code, "Coordinates must be WGS84 degrees, longitude first.")
    for name, text in values:
        value = _parse_option(name, _get_option(service, name), text, len(request.points))
        if hasattr(request, name):
            setattr(request, name, value)
    _check_options(request)
    if "way_ids" in request.annotations and "osm_way_id" not in model.network.edges.column_names:
        raise HttpError("InvalidValue", "`annotations=way_ids` requires a network with the column `osm_way_id`.")
    request.model_time_s = request.depart_at.get_model_time_s(model)
    return request


def concatenate_points(requests: Sequence[OsrmRequest]) -> Points:
    points = [point for request in requests for point in request.points]
    radii = [radius for request in requests for radius in request.radiuses or [math.nan] * len(request.points)]
    bearings = [pair for request in requests for pair in request.bearings or [ANY_BEARING] * len(request.points)]
    (lon, lat), (bearing, bearing_range) = np.array(points).T, np.array(bearings).T
    return Points(lon, lat, np.array(radii), bearing, bearing_range)


def _read_url(api_request: ApiRequest) -> tuple[str, Iterable[tuple[str, str]]]:
    """The text of the coordinates, and each option's name and text."""
    coordinates, query_string = api_request.coordinates, api_request.query_string
    if not coordinates:
        raise HttpError("InvalidUrl", "The URL must end in coordinates.")
    if coordinates.startswith("polyline") and ")" not in coordinates:
        # An unescaped `?` in the polyline has moved its remainder into the query string.
        remainder, _, suffix = unquote(query_string, "latin-1").partition(")")
        coordinates, query_string = f"{coordinates}?{remainder})", suffix.partition("?")[2]
    return coordinates.removesuffix(".json"), parse_qsl(query_string, keep_blank_values=True)


def _read_body(api_request: ApiRequest, max_points: int) -> tuple[str, Iterable[tuple[str, str]]]:
    """As `_read_url`, with the body's values spelled as they are in a URL."""
    document = parse_json(api_request.body, "InvalidQuery")
    if not isinstance(document, dict) or "coordinates" not in document:
        raise HttpError("InvalidQuery", 'The body must be an object like {"coordinates": [[lon, lat], ...]}.')
    if isinstance(coordinates := document.pop("coordinates"), list):
        _check_point_count(len(coordinates), max_points)
    values = [
        (name, _format_value(value, _get_option(api_request.endpoint, name).separator + ","))
        for name, value in document.items()
        if value not in (None, [])
    ]
    return _format_value(coordinates, ";,"), [*parse_qsl(api_request.query_string, keep_blank_values=True), *values]


def _format_value(value: object, separators: str) -> str:
    """`separators` has a character for each level of lists."""
    if isinstance(value, list) and separators:
        return separators[0].join(_format_value(item, separators[1:]) for item in value)
    if isinstance(value, list | dict):
        raise HttpError("InvalidQuery", "The body may hold only numbers, text, booleans, null, and lists of those.")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _get_option(service: str, name: str) -> QueryOption:
    if (option := QUERY_OPTIONS[service].get(name)) is None:
        raise HttpError("InvalidQuery", f"This server's {service} service does not support the option `{name[:40]}`.")
    return option


def _parse_option(name: str, option: QueryOption, text: str, point_count: int) -> object:
    if option.per_point and text and text.count(";") + 1 != point_count:
        raise HttpError("InvalidOptions", f"`{name}` must have an item for each of the {point_count} points.")
    try:
        return list(map(option.parse, text.split(";") if text else ())) if option.per_point else option.parse(text)
    except (ValueError, KeyError) as error:
        code = "InvalidOptions" if isinstance(error, OutOfRangeError) else "InvalidQuery"
        raise HttpError(code, f"`{name}` must be {option.description}.") from None


def _check_options(request: OsrmRequest) -> None:
    last_index, waypoints = len(request.points) - 1, request.waypoints
    for name in ("waypoints", "sources", "destinations"):
        if max(getattr(request, name), default=0) > last_index:
            raise HttpError("InvalidOptions", f"`{name}` must be indices of points, from 0 to {last_index}.")
    if waypoints and (waypoints[0] != 0 or waypoints[-1] != last_index or waypoints != sorted(set(waypoints))):
        raise HttpError("InvalidValue", f"`waypoints` must be increasing, from 0 to {last_index}.")
    if request.timestamps != sorted(request.timestamps):
        raise HttpError("InvalidValue", "`timestamps` must not decrease.")
    if request.alternatives and request.prefer == "shortest":
        raise HttpError("InvalidValue", "`alternatives` cannot be combined with `prefer=shortest`.")


def _check_profile(profile: str, network_profile: str) -> None:
    """As in OSRM, an unknown name is accepted."""
    mode = _TRAVEL_MODES[network_profile]
    if _TRAVEL_MODES.get(profile.lower(), mode) != mode:
        raise HttpError(
            "InvalidValue",
            f"The URL has the profile `{profile}`, but this server's model has the profile `{network_profile}`.",
        )


def _parse_coordinates(text: str, max_points: int) -> list[tuple[float, float]]:
    if match := _POLYLINE_PATTERN.fullmatch(text):
        _check_point_count(len(_POLYLINE_VALUE_END_PATTERN.findall(match[2])) // 2, max_points)
        return polyline.decode(match[2], 6 if match[1] else 5, geojson=True)
    _check_point_count(text.count(";") + 1, max_points)
    matches = list(map(_COORDINATE_PATTERN.fullmatch, text.split(";")))
    if not all(matches):
        raise HttpError("InvalidQuery", "The coordinates must be pairs of lon and lat, or a valid polyline(...).")
    return [(float(match[1]), float(match[2])) for match in matches if match]


def _check_point_count(point_count: int, max_points: int) -> None:
    if point_count > max_points:
        raise HttpError("TooBig", f"The request has {point_count} points, and the limit is {max_points}.")
