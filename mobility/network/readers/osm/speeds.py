"""Parses OpenStreetMap's speed limits and durations."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.kernels.arrays import FloatArray
from mobility.network.profiles import WALKING_SPEED_KPH, Profile
from mobility.network.readers.osm.tags import Direction, Tags, is_in, map_distinct_values

# For a ferry without `duration`. It includes waiting and boarding.
FERRY_SPEED_KPH = 10.0
KPH_PER_MPH = 1.609344
UNITS_KPH = {"": 1.0, "km/h": 1.0, "kmh": 1.0, "kph": 1.0, "mph": KPH_PER_MPH, "knots": 1.852}
_SPEED = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z/]*)")
_ZONE = re.compile(r"([a-z]{2})(?:-\w+)?:(?:zone:?)?(\d+)")
# For values such as `DE:urban`: the most common limit, and the countries that are known to differ from it.
_IMPLICIT_KPH = {
    "walk": 6,
    "living_street": 10,
    "bicycle_road": 30,
    "urban": 50,
    "rural": 90,
    "trunk": 100,
    "motorway": 120,
    "nsl_restricted": 30 * KPH_PER_MPH,
    "nsl_single": 60 * KPH_PER_MPH,
    "nsl_dual": 70 * KPH_PER_MPH,
}
_NATIONAL_KPH = {
    **dict.fromkeys(("ru:urban", "by:urban"), 60),
    **dict.fromkeys(("de:rural", "at:rural"), 100),
    **dict.fromkeys(("fr:rural", "ch:rural", "dk:rural", "fi:rural", "nl:rural", "no:rural"), 80),
    **dict.fromkeys(("at:motorway", "de:motorway", "fr:motorway", "it:motorway", "ro:motorway"), 130),
    **dict.fromkeys(("gb:motorway", "uk:motorway"), 70 * KPH_PER_MPH),
    "ru:motorway": 110,
    "se:rural": 70,
}
_CLOCK_DURATION = re.compile(r"(?:(\d+):)?(\d+)(?::(\d+))?")
_ISO_DURATION = re.compile(r"PT(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)S)?")


def read_speed_limits_kph(tags: Tags, profile: Profile, direction: Direction) -> FloatArray:
    """Each way's speed limit in one direction, or NaN."""
    keys = (*(f"maxspeed:{key}" for key in profile.access_keys), f"maxspeed:{direction}", "maxspeed")
    limits_kph = parse_speeds_kph(pc.coalesce(*(tags[key] for key in keys)))
    for key in ("maxspeed:type", "zone:maxspeed", "source:maxspeed"):
        limits_kph = np.where(np.isnan(limits_kph), parse_speeds_kph(tags[key]), limits_kph)
    return np.where(is_in(tags[profile.access_keys[0]], ["dismount"]), WALKING_SPEED_KPH, limits_kph)


def parse_speeds_kph(maxspeed: pa.Array) -> FloatArray:
    """NaN for `none`, `signals` and the like. Of several limits, as in `50;30` or OSMnx's lists, the lowest counts."""

    def parse_lowest(text: str) -> float:
        speeds_kph = (_parse_speed_kph(item.strip(" []'\"")) for item in re.split("[;,|]", text.lower()))
        return min((speed_kph for speed_kph in speeds_kph if speed_kph > 0), default=np.nan)

    return map_distinct_values(maxspeed, parse_lowest, np.nan)


def parse_durations_s(durations: pa.Array) -> FloatArray:
    """Reads `mm`, `hh:mm`, `hh:mm:ss` and ISO 8601's `PT1H30M`. Anything else is NaN."""

    def parse_duration_s(text: str) -> float:
        match = _CLOCK_DURATION.fullmatch(text) or _ISO_DURATION.fullmatch(text)
        hours, minutes, seconds = map(float, match.groups("0")) if match else (0, 0, 0)
        return 3600 * hours + 60 * minutes + seconds or np.nan

    return map_distinct_values(durations, parse_duration_s, np.nan)


def _parse_speed_kph(text: str) -> float:
    if number := _SPEED.fullmatch(text):
        return float(number[1]) * UNITS_KPH.get(number[2], np.nan)
    if zone := _ZONE.fullmatch(text):
        return float(zone[2]) * (KPH_PER_MPH if zone[1] in ("gb", "uk", "us") else 1)
    return _NATIONAL_KPH.get(text) or _IMPLICIT_KPH.get(text.rpartition(":")[2], np.nan)
