"""The types from which FastAPI generates the OpenAPI document. Responses are not validated against them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from mobility.serving.endpoints.closures import CLOSURE_PARSER
from mobility.serving.http.messages import ARROW_MEDIA_TYPE, FILE_SUFFIXES, JSON_MEDIA_TYPE
from mobility.serving.http.table_requests import SPEED_PARSER, TableParser
from mobility.serving.osrm.options import QUERY_OPTIONS
from mobility.serving.settings import RequestLimits
from mobility.settings import Settings
from mobility.tables.columns import Kind

type Id = int | str | None
type JsonObject = dict[str, Any]
BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
_PROFILE_PARAMETER = {
    "name": "profile",
    "in": "path",
    "required": True,
    "schema": {"type": "string"},
    "description": "The mode of travel, which must not contradict the model's.",
}
_JSON_TYPES = {
    Kind.ID: ["integer", "string"],
    Kind.TEXT: ["string"],
    Kind.NUMBER: ["number"],
    Kind.TIME: ["string", "number"],
    Kind.FLAG: ["boolean"],
    Kind.ID_LIST: ["array"],
    Kind.TIME_LIST: ["array"],
    Kind.GEOMETRY: ["object", "string"],
}


class ErrorBody(BaseModel):
    code: str
    message: str


class ItemError(BaseModel):
    index: int
    message: str


class RouteRow(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    status: str
    edges: list[Id]
    length_m: float | None
    """The length driven, from `start_offset_m` to `end_offset_m`."""
    start_offset_m: float | None
    """The route's start, measured from the start of its first edge."""
    end_offset_m: float | None
    """The route's end, measured from the start of its last edge."""
    geometry: JsonObject | None = None
    """A GeoJSON line, if requested."""
    network_fingerprint: str | None = None
    """Identifies the network to which the edge ids belong."""


class PredictedRouteRow(RouteRow):
    query_id: Id
    duration_s: float | None
    """The median travel time."""
    duration_p10_s: float | None = None
    duration_p90_s: float | None = None
    log_prob: float | None
    method: str | None
    origin_snap_m: float | None
    """The distance from the origin's coordinates to the route's start."""
    destination_snap_m: float | None
    """The distance from the destination's coordinates to the route's end."""


class RecoveredRouteRow(RouteRow):
    trip_id: Id
    vehicle_id: Id = None
    part: int
    start_time: datetime | None
    end_time: datetime | None
    entry_times: list[datetime | None]
    confidence: float | None
    origin_lon: float | None
    origin_lat: float | None
    destination_lon: float | None
    destination_lat: float | None


class ScoredRouteRow(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    trip_id: Id
    status: str
    log_prob: float | None
    duration_s: float | None
    duration_p10_s: float | None
    duration_p90_s: float | None
    length_m: float | None
    likely_length_m: float | None
    detour_score: float | None
    """A percentile among comparable trips, from 0 to 100."""
    deviation_index: int | None
    """The index in `edges` of the first edge that is off the likely route."""


class DestinationRow(BaseModel):
    """Continues with `city_id_2`, `score_2` and so on, up to `top`."""

    utrip_id: Id
    status: str | None = None
    city_id_1: Id
    score_1: float | None = None
    lon_1: float | None = None
    lat_1: float | None = None
    category_1: str | None = None


class TableBody[Row](BaseModel):
    results: list[Row]
    errors: list[ItemError] = []


class RecoveryBody(TableBody[RecoveredRouteRow]):
    summary: JsonObject | None = None
    fixes: list[JsonObject] | None = None
    bad_row_count: int | None = None


class MatrixBody(BaseModel):
    """A list for each origin, with an item for each destination."""

    duration_s: list[list[float | None]]
    length_m: list[list[float | None]]
    errors: list[ItemError] = []
    destination_errors: list[ItemError] = []


class AggregationBody(TableBody[JsonObject]):
    summary: JsonObject


class TrafficBody(BaseModel):
    accepted: int
    closures: list[JsonObject] = []
    errors: list[ItemError]


class TrafficListBody(BaseModel):
    closures: list[JsonObject]
    speeds: list[JsonObject] = []


class DeletionBody(BaseModel):
    deleted: int


class OsrmRoute(BaseModel):
    distance: float
    duration: float
    legs: list[JsonObject]
    geometry: str | JsonObject | None = None


class OsrmRouteBody(BaseModel):
    code: Literal["Ok"]
    routes: list[OsrmRoute]
    waypoints: list[JsonObject] = []


class OsrmMatchBody(BaseModel):
    code: Literal["Ok"]
    matchings: list[OsrmRoute]
    tracepoints: list[JsonObject | None] = []


class OsrmTableBody(BaseModel):
    code: Literal["Ok"]
    durations: list[list[float | None]] = []
    distances: list[list[float | None]] = []
    sources: list[JsonObject] = []
    destinations: list[JsonObject] = []


class OsrmNearestBody(BaseModel):
    code: Literal["Ok"]
    waypoints: list[JsonObject | list[JsonObject]] = []


class ModelDescription(BaseModel):
    version: str
    bounds: list[float] = []
    profile: str = ""
    time_zone: str | None = None
    network_fingerprint: str = ""
    metrics: Any = None
    refused: str = ""


class ModelsBody(BaseModel):
    routes: ModelDescription | None = None
    destinations: ModelDescription | None = None
    replicas: dict[str, int]
    live_speeds: int
    closures: int
    limits: RequestLimits


def describe_options(options_type: type[Settings]) -> JsonObject:
    options = options_type.model_json_schema()["properties"]
    return {"parameters": [{"name": name, "in": "query", "schema": option} for name, option in options.items()]}


def describe_traffic_request() -> JsonObject:
    operation = describe_table_request(SPEED_PARSER)
    schema = operation["requestBody"]["content"][JSON_MEDIA_TYPE]["schema"]
    schema["properties"]["closures"] = _describe_items(CLOSURE_PARSER)
    schema["oneOf"] = [{"required": schema.pop("required")}, {"required": ["closures"]}]
    return operation


def _describe_items(parser: TableParser[Any]) -> JsonObject:
    columns = {name: {"type": [*_JSON_TYPES[kind], "null"]} for name, kind in parser.schema.columns.items()}
    return {"type": "array", "items": {"type": "object", "properties": columns}}


def describe_table_request(parser: TableParser[Any]) -> JsonObject:
    """The operation's `parameters` and `requestBody`. FastAPI cannot infer them, as it does not parse the body."""
    schema = parser.default_options.model_json_schema()
    options = schema.get("properties", {})
    tables = dict.fromkeys(filter(None, (parser.items_key, parser.second_key)), _describe_items(parser))
    schema |= {"title": parser.items_key, "properties": tables | options, "required": [parser.items_key]}
    binary_types = ARROW_MEDIA_TYPE, *(FILE_SUFFIXES if parser.schema.is_gps else ())
    schema["description"] = "An invalid item is listed in `errors`, and the other items are answered."
    return {
        **describe_options(type(parser.default_options)),
        "requestBody": {
            "required": True,
            "content": {JSON_MEDIA_TYPE: {"schema": schema}, **dict.fromkeys(binary_types, BINARY_CONTENT)},
        },
    }


def describe_osrm_url(endpoint: str) -> JsonObject:
    string = {"schema": {"type": "string"}}
    parameters = [
        _PROFILE_PARAMETER,
        _PROFILE_PARAMETER | {"name": "coordinates", "description": "lon,lat;lon,lat or polyline(...)"},
    ]
    for name, option in QUERY_OPTIONS[endpoint].items():
        description = "For each point: " * option.per_point + option.description
        parameters.append({"name": name, "in": "query", **string, "description": description})
    return {"parameters": parameters}


def describe_osrm_body(endpoint: str) -> JsonObject:
    point = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    schema = {
        "type": "object",
        "description": "The options of the GET request are further keys. A list replaces items between `;` or `,`.",
        "properties": {"coordinates": {"oneOf": [{"type": "array", "items": point}, {"type": "string"}]}}
        | {name: {"description": option.description} for name, option in QUERY_OPTIONS[endpoint].items()},
        "required": ["coordinates"],
    }
    return {
        "parameters": [_PROFILE_PARAMETER],
        "requestBody": {"required": True, "content": {JSON_MEDIA_TYPE: {"schema": schema}}},
    }
