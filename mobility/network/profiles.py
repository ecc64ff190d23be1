"""Travel profiles: the access rules, directions, barriers, speeds and matching limits of each kind of traveller."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from mobility.errors import InputError

ProfileName = Literal["car", "taxi", "motorcycle", "bicycle", "foot"]
DEFAULT_PROFILE: ProfileName = "car"
WALKING_SPEED_KPH = 5.0
# The `highway` value of a ferry edge.
FERRY = "ferry"


@dataclass(frozen=True)
class Profile:
    """Tag keys and values are OpenStreetMap's."""

    name: ProfileName
    # OSRM's name for the mode.
    travel_mode: Literal["driving", "cycling", "walking"]
    # The access keys that apply, most specific first. They also qualify `oneway:*`, `restriction:*` and `except`.
    access_keys: tuple[str, ...]
    # `highway` values that are open unless a tag closes them.
    default_highways: frozenset[str]
    # `highway` values that are closed unless one of `access_keys` opens them.
    optional_highways: frozenset[str]
    # `barrier` values that block unless an access tag opens them. Other barriers block only if a tag closes them.
    blocking_barriers: frozenset[str]
    # Typical speeds by `highway` value, and the speed on any other way.
    speeds_kph: Mapping[str, float]
    default_speed_kph: float
    # The default of the matcher's setting `max_speed_kph`.
    max_speed_kph: float
    # A motor vehicle travels at an edge's `speed_kph` and may use a `motorroad`. For others, `speed_kph` is a cap.
    is_motorized: bool = True
    # Whether plain `oneway` and `restriction` tags apply.
    is_vehicle: bool = True
    # The keys whose `opposite*` values open a one-way street in both directions.
    contraflow_keys: tuple[str, ...] = ()
    # Other tags that make a way usable. Their value stands in for a missing `highway`.
    extra_way_tags: tuple[tuple[str, str], ...] = ()


def _add_link_types(*highways: str) -> frozenset[str]:
    return frozenset({*highways, *(f"{highway}_link" for highway in highways)})


_EXPRESSWAYS = _add_link_types("motorway", "trunk")
_STREETS = _add_link_types("primary", "secondary", "tertiary") | {
    *("unclassified", "residential", "living_street", "service", "road")
}
_PATHS = frozenset({"track", "pedestrian", "busway", "path", "footway", "cycleway", "bridleway"})
_WALKWAYS = frozenset({"steps", "corridor", "platform", "elevator"})
# Every `highway` value whose meaning is known, including those that no profile uses.
KNOWN_HIGHWAYS = (_EXPRESSWAYS | _STREETS | _PATHS | _WALKWAYS) | {
    *("proposed", "planned", "construction", "abandoned", "raceway", "bus_guideway", "escape", "via_ferrata")
}
_WALLS = frozenset({"fence", "wall", "yes"})
# Paths often end at the outline of one of these areas, and continue from another point of it.
_WALKABLE_AREAS = (("railway", "platform"), ("man_made", "pier"), ("amenity", "parking"))

_CAR = Profile(
    name="car",
    travel_mode="driving",
    access_keys=("motorcar", "motor_vehicle", "vehicle"),
    default_highways=_EXPRESSWAYS | _STREETS,
    optional_highways=_PATHS,
    blocking_barriers=_WALLS
    | {
        *("block", "bollard", "bus_trap", "chain", "cycle_barrier", "debris", "full-height_turnstile", "horse_stile"),
        *("jersey_barrier", "kissing_gate", "log", "motorcycle_barrier", "planter", "rope", "stile", "sump_buster"),
        *("turnstile", "wicket_gate"),
    },
    speeds_kph={
        "motorway": 90,
        "motorway_link": 50,
        "trunk": 70,
        "trunk_link": 45,
        "primary": 50,
        "primary_link": 40,
        "secondary": 45,
        "secondary_link": 35,
        "tertiary": 40,
        "tertiary_link": 30,
        "residential": 25,
        "service": 15,
        "living_street": 10,
    },
    default_speed_kph=30,
    max_speed_kph=250,
)
_TAXI = replace(_CAR, name="taxi", access_keys=("taxi", "psv", *_CAR.access_keys))
_MOTORCYCLE = replace(
    _CAR,
    name="motorcycle",
    access_keys=("motorcycle", "motor_vehicle", "vehicle"),
    blocking_barriers=_CAR.blocking_barriers - {"bus_trap", "sump_buster"},
)
_BICYCLE = Profile(
    name="bicycle",
    travel_mode="cycling",
    access_keys=("bicycle", "vehicle"),
    default_highways=_STREETS | {"cycleway", "track", "path", "footway", "pedestrian", "platform"},
    optional_highways=_EXPRESSWAYS | {"busway", "bridleway", "corridor", "elevator"},
    blocking_barriers=_WALLS | {"full-height_turnstile", "stile", "turnstile"},
    speeds_kph={
        "track": 12,
        "path": 12,
        **dict.fromkeys(("footway", "pedestrian", "pier", "parking", *_WALKWAYS), WALKING_SPEED_KPH),
    },
    default_speed_kph=15,
    max_speed_kph=80,
    is_motorized=False,
    contraflow_keys=("cycleway", "cycleway:both", "cycleway:left", "cycleway:right"),
    extra_way_tags=_WALKABLE_AREAS,
)
_FOOT = Profile(
    name="foot",
    travel_mode="walking",
    access_keys=("foot",),
    default_highways=_STREETS | _WALKWAYS | {"track", "path", "footway", "pedestrian"},
    optional_highways=_EXPRESSWAYS | {"cycleway", "busway", "bridleway"},
    blocking_barriers=_WALLS,
    speeds_kph={"steps": 2.5},
    default_speed_kph=WALKING_SPEED_KPH,
    max_speed_kph=30,
    is_motorized=False,
    is_vehicle=False,
    extra_way_tags=_WALKABLE_AREAS,
)
PROFILES: Mapping[str, Profile] = {profile.name: profile for profile in (_CAR, _TAXI, _MOTORCYCLE, _BICYCLE, _FOOT)}


def get_profile(name: str | None) -> Profile:
    """Returns the default profile for None. Raises InputError for an unknown name."""
    if name is not None and name not in PROFILES:
        raise InputError(f"Invalid profile {name!r}: expected one of {', '.join(PROFILES)}.")
    return PROFILES[name or DEFAULT_PROFILE]
