"""The tables of GPS, routes and queries that users supply."""

from mobility.tables.column_matching import DATE, TRACE, ZONE, Schema
from mobility.tables.columns import Kind
from mobility.tables.values import MISSING_MARKERS

__all__ = ["GPS", "QUERIES", "ROUTES", "Schema"]


def _require_each(*names: str) -> tuple[tuple[tuple[str, ...], ...], ...]:
    return tuple(((name,),) for name in names)


def _join_words(firsts: str, seconds: str) -> list[str]:
    return [f"{first}_{second}" for first in firsts.split() for second in seconds.split()]


_AXES = {"lon": "lon longitude lng long", "lat": "lat latitude"}
_ENDS = {"origin": "origin orig o from start source pickup", "destination": "destination dest d to end target dropoff"}
_DEPARTURES = [*_join_words("start departure depart pickup", "time timestamp datetime"), "departure", "started_at"]
_TIMES = [
    "timestamp",
    "datetime",
    *_join_words("gps utc unix fix event", "time timestamp"),
    "recorded_at",
    "ts",
    "epoch",
]
_ZONES = ["tz", "utc_offset", *_join_words("timezone tz", "name id offset")]
_POINT_TIMES = ["timestamps", "times", "coord_times", "coordinate_properties_times"]

GPS = Schema(
    "GPS",
    {
        "trip_id": Kind.ID,
        "vehicle_id": Kind.ID,
        "time": Kind.TIME,
        "lon": Kind.NUMBER,
        "lat": Kind.NUMBER,
        "occupied": Kind.FLAG,
    },
    ((("trip_id",), ("vehicle_id",)), *_require_each("lon", "lat")),
    relative_times=True,
    aliases={
        "trip_id": [*_join_words("track trajectory traj trace journey ride order", "id"), "trip"],
        "vehicle_id": [*_join_words("taxi cab car truck bus device unit driver", "id"), "vehicle", "taxi", "cab"],
        "time": [
            *_TIMES,
            "time_utc",
            "timestamp_utc",
            "timestamp_ms",
            "timestamp_us",
            "timestamp_ns",
            "time_ms",
            *_POINT_TIMES,
        ],
        **{axis: [*names.split(), *_join_words("gps position", names)] for axis, names in _AXES.items()},
        "occupied": ["occupancy", "is_occupied", "hired"],
        TRACE: ["polyline", "geom", "geometry", "wkt"],
        DATE: [],
        ZONE: _ZONES,
    },
    fallback_aliases={"trip_id": ["id", "tid"], "vehicle_id": ["user_id", "uid", "plate"], "lon": ["x"], "lat": ["y"]},
    ids=("trip_id", "vehicle_id"),
    on_bad_row="null_row",
    missing_markers=MISSING_MARKERS,
)
ROUTES = Schema(
    "routes",
    {
        "trip_id": Kind.ID,
        "edges": Kind.ID_LIST,
        "start_time": Kind.TIME,
        "end_time": Kind.TIME,
        "entry_times": Kind.TIME_LIST,
        "start_offset_m": Kind.NUMBER,
        "end_offset_m": Kind.NUMBER,
        "network_fingerprint": Kind.TEXT,
        **{f"{end}_{axis}": Kind.NUMBER for end in _ENDS for axis in _AXES},
    },
    _require_each("trip_id", "edges"),
    aliases={
        "start_time": _DEPARTURES,
        "end_time": [*_join_words("end arrival dropoff", "time timestamp datetime"), "arrival", "ended_at"],
        ZONE: _ZONES,
    },
    fallback_aliases={
        "trip_id": ["route_id", "track_id", "traj_id", "trip", "id"],
        "edges": ["cpath", "edge_ids", "links", "path", "route"],
    },
    ids=("trip_id",),
    on_bad_row="null_row",
    missing_markers=MISSING_MARKERS,
)
QUERIES = Schema(
    "queries",
    {
        "query_id": Kind.ID,
        **{f"{end}_{part}": Kind.ID for end in _ENDS for part in ("edge", "node")},
        **{f"{end}_{part}": Kind.NUMBER for end in _ENDS for part in ("lon", "lat")},
        "origin_bearing": Kind.NUMBER,
        "time": Kind.TIME,
    },
    (
        *_require_each("query_id"),
        *(((f"{end}_edge",), (f"{end}_node",), (f"{end}_lon", f"{end}_lat")) for end in _ENDS),
    ),
    aliases={"time": [*_DEPARTURES, "timestamp", "datetime"], DATE: [], ZONE: _ZONES},
    fallback_aliases={
        "query_id": ["id", "trip_id", "request_id"],
        **{
            f"{end}_{part}": _join_words(firsts, seconds)
            for end, firsts in _ENDS.items()
            for part, seconds in {**_AXES, "edge": "edge edge_id", "node": "node node_id"}.items()
        },
    },
    ids=("query_id",),
    on_bad_row="null_row",
    missing_markers=MISSING_MARKERS,
)
