"""The options of each OSRM service, and the parsers of their values."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mobility.serving.http.departures import parse_departure
from mobility.serving.http.messages import HttpError

MAX_TIMESTAMP_S = 9e9
ANY_BEARING = (math.nan, math.nan)
_MAX_ALTERNATIVES, _MAX_NEAREST_COUNT = 3, 100
_ANNOTATIONS = ("nodes", "distance", "duration", "speed", "weight", "datasources")
# `annotations=true` does not include these, because OSRM lacks them.
_EXTRA_ANNOTATIONS = ("way_ids", "edge_ids")


class OutOfRangeError(ValueError):
    """A value is well formed, but not allowed."""


class QueryOption(NamedTuple):
    """`parse` raises ValueError or KeyError for a value that does not fit `description`."""

    parse: Callable[[str], Any]
    description: str
    per_point: bool = False
    # Joins the items of a list in a URL.
    separator: str = ";"


def _define_choice(*names: str, **values: Any) -> QueryOption:
    values = {name: name for name in names} | values
    return QueryOption(values.__getitem__, " or ".join(values))


def _define_annotations(names: Sequence[str], **values: Sequence[str]) -> QueryOption:
    def parse_annotations(text: str) -> Sequence[str]:
        if not set(selected := values.get(text, text.split(","))) <= set(names):
            raise ValueError(text)
        return selected

    return QueryOption(parse_annotations, ", or ".join([*values, f"some of {','.join(names)}"]), separator=",")


def _parse_bounded(text: str, maximum: float, minimum: float = 0) -> float:
    if not minimum <= (number := float(text)) <= maximum:
        raise OutOfRangeError(text)
    return number


def _parse_positive(text: str) -> float:
    return _parse_bounded(text, 1e9, 1e-9)


def _parse_bearing(text: str) -> tuple[float, float]:
    if not text:
        return ANY_BEARING
    bearing, bearing_range = text.split(",")
    return _parse_bounded(bearing, 360), _parse_bounded(bearing_range, 180)


def _parse_indices(text: str) -> list[int]:
    indices = list(map(int, text.split(";")))
    if min(indices) < 0:
        raise ValueError(text)
    return indices


def _parse_count(text: str, name: str, minimum: int, maximum: int) -> int:
    (count,) = _parse_indices(text)
    if count > maximum:
        raise HttpError("TooBig", f"`{name}` is {count}, and the limit is {maximum}.")
    return int(_parse_bounded(text, maximum, minimum))


def _reject_exclusion(text: str) -> None:
    raise HttpError("InvalidValue", "`exclude` is not supported. To avoid roads, give their ids as `closed_edges`.")


_BOOLEAN_OPTION = _define_choice(true=True, false=False)
_GEOMETRIES_OPTION = _define_choice("polyline", "polyline6", "geojson")
_POINT_SELECTION_OPTION = QueryOption(
    lambda text: [] if text == "all" else _parse_indices(text), "all, or indices of points, such as 0;3"
)
_GENERAL_OPTIONS = {
    "generate_hints": _BOOLEAN_OPTION,
    "skip_waypoints": _BOOLEAN_OPTION,
    "radiuses": QueryOption(
        lambda text: math.nan if text in ("", "unlimited") else _parse_bounded(text, math.inf),
        "metres or unlimited",
        True,
    ),
    "bearings": QueryOption(_parse_bearing, "a bearing to 360 and a range to 180 degrees, such as 90,45", True),
    # Hints are an optimisation, and OSRM also ignores those that it does not recognise.
    "hints": QueryOption(str, "any text", True),
    "approaches": QueryOption({"": None, "unrestricted": None}.__getitem__, "unrestricted", True),
    "snapping": _define_choice("default", "any"),
    "exclude": QueryOption(_reject_exclusion, "absent", separator=","),
    "format": _define_choice("json"),
}
_ROUTE_OPTIONS = {
    "steps": _BOOLEAN_OPTION,
    "annotations": _define_annotations((*_ANNOTATIONS, *_EXTRA_ANNOTATIONS), true=_ANNOTATIONS, false=()),
    "geometries": _GEOMETRIES_OPTION,
    "overview": _define_choice("simplified", "full", "false", "by_legs"),
    "waypoints": QueryOption(_parse_indices, "indices of points, such as 0;3"),
}
_DEPARTURE_OPTIONS = {
    "depart_at": QueryOption(parse_departure, "ISO 8601 or Unix seconds"),
    "closed_edges": QueryOption(
        lambda text: text.split(",") if text else None, "ids of edges to avoid, such as 7,12", separator=","
    ),
}
QUERY_OPTIONS = {
    "route": _ROUTE_OPTIONS
    | _DEPARTURE_OPTIONS
    | {
        "alternatives": QueryOption(
            lambda text: _parse_count(
                {"true": "1", "false": "0"}.get(text, text), "alternatives", 0, _MAX_ALTERNATIVES
            ),
            f"true, false or a number up to {_MAX_ALTERNATIVES}",
        ),
        "continue_straight": _define_choice(default=False, true=True, false=False),
        "prefer": _define_choice("likeliest", "shortest"),
    }
    | _GENERAL_OPTIONS,
    "match": _ROUTE_OPTIONS
    | _GENERAL_OPTIONS
    | {
        "bearings": QueryOption({"": ANY_BEARING}.__getitem__, "empty, as matching takes no bearings", True),
        "timestamps": QueryOption(lambda text: _parse_bounded(text, MAX_TIMESTAMP_S), "Unix seconds", True),
        "gaps": _define_choice("split", "ignore"),
        "tidy": _BOOLEAN_OPTION,
    },
    "table": {
        "sources": _POINT_SELECTION_OPTION,
        "destinations": _POINT_SELECTION_OPTION,
        "annotations": _define_annotations(("duration", "distance")),
        "fallback_speed": QueryOption(_parse_positive, "above 0, in metres per second"),
        "fallback_coordinate": _define_choice("input", "snapped"),
        "scale_factor": QueryOption(_parse_positive, "above 0"),
    }
    | _DEPARTURE_OPTIONS
    | _GENERAL_OPTIONS,
    "nearest": {
        "number": QueryOption(
            lambda text: _parse_count(text, "number", 1, _MAX_NEAREST_COUNT), f"from 1 to {_MAX_NEAREST_COUNT}"
        ),
        "geometries": _GEOMETRIES_OPTION,
    }
    | _GENERAL_OPTIONS,
}
