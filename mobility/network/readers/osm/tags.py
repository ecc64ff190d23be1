"""Interprets OpenStreetMap's access, direction and barrier tags for a profile."""

from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.network.profiles import KNOWN_HIGHWAYS, PROFILES, Profile

type Direction = Literal["forward", "backward"]

ONEWAY_FORWARD, ONEWAY_BACKWARD = ("yes", "true", "1"), ("-1", "reverse")
TWO_WAY = ("no", "false", "0", "alternating")
_CONTRAFLOW = ("opposite", "opposite_lane", "opposite_track", "opposite_share_busway")


class Access(IntEnum):
    DENIED = -1
    UNSPECIFIED = 0
    # These two allow a route to start or end on the way.
    PRIVATE = 1
    DESTINATION = 2
    ALLOWED = 3


_ACCESS_BY_VALUE = {
    **dict.fromkeys(("no", "restricted", "military", "emergency", "agricultural", "forestry"), Access.DENIED),
    "use_sidepath": Access.DENIED,
    # A mode as a value, as in `access=taxi`, admits only that mode.
    **dict.fromkeys(("bus", "minibus", "share_taxi", "hgv", "goods"), Access.DENIED),
    **{key: Access.DENIED for profile in PROFILES.values() for key in profile.access_keys},
    **dict.fromkeys(("private", "permit", "residents"), Access.PRIVATE),
    **dict.fromkeys(("destination", "customers", "delivery"), Access.DESTINATION),
    **dict.fromkeys(("yes", "designated", "permissive", "official", "public"), Access.ALLOWED),
    **dict.fromkeys(("discouraged", "dismount", "optional_sidepath"), Access.ALLOWED),
}


class Tags(Protocol):
    def __getitem__(self, key: str, /) -> pa.Array:
        """Each object's value for the key, or null."""


def is_in(values: pa.Array, choices: Collection[str]) -> BoolArray:
    return pc.is_in(values, pa.array(list(choices), pa.string())).to_numpy(zero_copy_only=False)


def is_present(values: pa.Array) -> BoolArray:
    return values.is_valid().to_numpy(zero_copy_only=False)


def is_destination_only(access: IntArray) -> BoolArray:
    return (access == Access.PRIVATE) | (access == Access.DESTINATION)


def is_ferry(tags: Tags) -> BoolArray:
    return is_in(tags["route"], ["ferry"]) & ~is_in(tags["highway"], KNOWN_HIGHWAYS)


def has_extra_way_tag(tags: Tags, profile: Profile) -> BoolArray:
    has_tag = np.zeros(len(tags["highway"]), bool)
    for key, value in profile.extra_way_tags:
        has_tag |= is_in(tags[key], [value])
    return has_tag


def is_suitable(tags: Tags, profile: Profile) -> BoolArray:
    """Marks the ways and ferries of a type that the profile can use, whether or not their access tags allow it."""
    highway = tags["highway"]
    # `vehicle=yes` on a path may mean only bicycles, and on a trunk road only motor vehicles.
    mode_access = _read_access(tags, [key for key in profile.access_keys if key != "vehicle"], profile)
    is_opened = mode_access >= Access.DESTINATION
    is_opened |= is_in(highway, ["track"]) & (_read_access(tags, ["vehicle", "access"], profile) >= Access.DESTINATION)
    is_way = is_in(highway, profile.default_highways) | has_extra_way_tag(tags, profile)
    is_way |= is_in(highway, profile.optional_highways) & is_opened
    if not profile.is_motorized:
        return (is_way & (is_opened | ~is_in(tags["motorroad"], ["yes"]))) | is_ferry(tags)
    # A ferry that is tagged for pedestrians or bicycles, and not for motor vehicles, is a passenger ferry.
    carries_vehicles = _read_access(tags, (*profile.access_keys, "motorcar"), PROFILES["car"]) > Access.UNSPECIFIED
    is_passenger_ferry = (is_present(tags["foot"]) | is_present(tags["bicycle"])) & ~carries_vehicles
    return (is_way & ~is_in(tags["area"], ["yes"])) | (is_ferry(tags) & ~is_passenger_ferry)


def read_way_access(tags: Tags, profile: Profile, direction: Direction) -> IntArray:
    """Each way's `Access` in one direction, regardless of `oneway`."""
    keys = [name for key in (*profile.access_keys, "access") for name in (f"{key}:{direction}", key)]
    access = _read_access(tags, keys, profile)
    is_closed = is_in(tags["impassable"], ["yes"])
    if profile.is_vehicle:
        is_closed |= is_in(tags["smoothness"], ["impassable"])
    if profile.is_motorized:
        is_closed |= is_in(tags["service"], ["emergency_access"]) & (access == Access.UNSPECIFIED)
    return np.where(is_closed, Access.DENIED, access)


def read_node_access(tags: Tags, profile: Profile) -> IntArray:
    """Each node's `Access`, from its access tags or else its barrier."""
    access = _read_access(tags, (*profile.access_keys, "access"), profile)
    # The access tags of a crossing describe the way across the road.
    is_crossing = is_in(tags["highway"], ["crossing"]) | is_in(tags["railway"], ["crossing"])
    access[is_crossing & ~is_present(tags["barrier"])] = Access.UNSPECIFIED
    is_blocking = is_in(tags["barrier"], profile.blocking_barriers) & ~is_in(tags["bollard"], ["rising"])
    return np.where(is_blocking & (access == Access.UNSPECIFIED), Access.DENIED, access)


def read_directions(tags: Tags, profile: Profile) -> tuple[BoolArray, BoolArray]:
    """Whether each way runs forward, and backward. A `reversible` way runs in neither direction reliably."""
    oneway = pc.utf8_lower(get_qualified_tag(tags, "oneway", profile))
    is_backward_only, is_reversible = is_in(oneway, ONEWAY_BACKWARD), is_in(oneway, ["reversible"])
    is_forward_only = is_in(oneway, ONEWAY_FORWARD)
    if profile.is_vehicle:
        is_forward_only |= implies_oneway(tags["highway"], tags["junction"]) & ~is_in(oneway, TWO_WAY)
    has_contraflow = np.zeros(len(oneway), bool)
    for key in profile.contraflow_keys:
        has_contraflow |= is_in(tags[key], _CONTRAFLOW) | is_in(tags[f"{key}:oneway"], ["-1", "no"])
    has_contraflow &= ~is_present(tags[f"oneway:{profile.access_keys[0]}"])
    is_forward = ~is_reversible & ~is_backward_only
    is_backward = ~is_reversible & (is_backward_only | ~is_forward_only)
    return is_forward | has_contraflow, is_backward | has_contraflow


def implies_oneway(highway: pa.Array, junction: pa.Array) -> BoolArray:
    return is_in(highway, ["motorway"]) | is_in(junction, ["roundabout", "circular"])


def has_conditional_rule(tags: Tags, profile: Profile) -> BoolArray:
    keys = (*profile.access_keys, "access", *(["oneway"] if profile.is_vehicle else []))
    return is_present(pc.coalesce(*(tags[f"{key}:conditional"] for key in keys)))


def get_qualified_tag(tags: Tags, key: str, profile: Profile) -> pa.Array:
    """The value of `key:mode` for the profile's most specific mode, or else, for a vehicle, that of `key`."""
    keys = [f"{key}:{mode}" for mode in profile.access_keys]
    return pc.coalesce(*(tags[name] for name in ([*keys, key] if profile.is_vehicle else keys)))


def map_distinct_values(column: pa.Array, parse: Callable[[str], float], missing: float) -> FloatArray:
    """Calls `parse` once for each distinct value. A null gives `missing`."""
    if column.null_count == len(column):
        return np.full(len(column), missing, np.float64)
    encoded = column.dictionary_encode()
    results = np.array([*map(parse, encoded.dictionary.to_pylist()), missing], np.float64)
    return results[encoded.indices.fill_null(-1).to_numpy()]


def _read_access(tags: Tags, keys: Sequence[str], profile: Profile) -> IntArray:
    """The `Access` given by the first of `keys` with a known value. In a list, the most permissive value counts."""
    access_by_value = _ACCESS_BY_VALUE | dict.fromkeys(profile.access_keys, Access.ALLOWED)

    def parse_access(text: str) -> Access:
        values = (value.strip() for value in text.lower().split(";"))
        return max((access_by_value[value] for value in values if value in access_by_value), default=Access.UNSPECIFIED)

    levels = [map_distinct_values(tags[key], parse_access, Access.UNSPECIFIED) for key in keys]
    return np.select([level != Access.UNSPECIFIED for level in levels], levels).astype(np.int8)
