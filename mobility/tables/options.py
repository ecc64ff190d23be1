"""What a user declares about an input that the input cannot declare itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from mobility.errors import InputError
from mobility.storage.locations import Location
from mobility.tables.time_zones import is_time_zone

Datum = Literal["wgs84", "gcj02"]
Columns = str | Mapping[str, str] | Sequence[str]
TIME_UNITS = ("s", "ms", "us", "ns", "excel")
# At least one directive, none of which is repeated.
_STRPTIME_FORMAT = r"([^%]*%([aAbBdfHIjmMpSyYzZ])(?!.*%\2))+[^%]*"


@dataclass(frozen=True)
class ReadOptions:
    """The options of `mobility.read_table`. Raises InputError if one is invalid."""

    # Pairs of a schema's column name and the input's, and the names of all of a file's columns in order.
    mapping: tuple[tuple[str, str], ...] = ()
    header: tuple[str, ...] = ()
    datum: Datum = "wgs84"
    zone: str | None = None
    day_first: bool | None = None
    encoding: str | None = None
    interval_s: float | None = None
    time_format: str | None = None
    decimal: str | None = None
    layer: str | None = None
    text_ids: bool = False
    # Input columns that are named like ids, but whose sampled values identify nothing.
    ignored_columns: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.datum not in get_args(Datum):
            raise InputError(f"Invalid --datum {self.datum!r}: expected wgs84 or gcj02.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"Invalid --decimal {self.decimal!r}: expected '.' or ','.")
        if self.interval_s is not None and not 0 < self.interval_s <= 86_400:
            raise InputError(f"Invalid --interval-s {self.interval_s}: expected over 0 and at most 86,400 seconds.")
        if self.time_format not in (None, *TIME_UNITS) and not re.fullmatch(_STRPTIME_FORMAT, self.time_format):
            raise InputError(f"Invalid --time-format {self.time_format!r}: expected strptime codes or {TIME_UNITS}.")
        if self.zone is not None and not is_time_zone(self.zone):
            raise InputError(f"Invalid --zone {self.zone!r}: expected an IANA name or an offset like +08:00.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"Invalid --encoding {self.encoding!r}: expected one like utf-16 or cp1252.") from None


DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class Input(Location):
    """A location with its read options. It is accepted wherever a path is."""

    options: ReadOptions = DEFAULT_OPTIONS


def attach_options(location: Location, options: ReadOptions) -> Input:
    return Input(location.filesystem, location.path, location.scheme, options)


def parse_columns(columns: Columns | None) -> tuple[tuple[tuple[str, str], ...], tuple[str, ...]]:
    """The `mapping` and `header` in `lat=Breite,lon=Laenge`, in `lat,lon,time`, or in a dict or a list."""
    if isinstance(columns, Mapping):
        return tuple((str(name), str(input_name)) for name, input_name in columns.items()), ()
    if isinstance(columns, str):
        columns = columns.split(",") if "," in columns or "=" in columns else columns.split()
    items = [item.partition("=") for item in columns or ()]
    mapping = tuple((name.strip(), input_name.strip()) for name, equals, input_name in items if equals)
    return mapping, tuple(name.strip() for name, equals, _ in items if not equals)
