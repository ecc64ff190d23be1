"""The definition of a kind of table, and the matching of an input's column names to it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Literal

import pyarrow as pa

from mobility.errors import InputError
from mobility.tables.columns import Kind
from mobility.tables.ids import IdIndex
from mobility.tables.options import DEFAULT_OPTIONS, ReadOptions
from mobility.tables.values import MISSING_MARKERS

# Virtual input columns: the file's name, the row's number, and the declaration that there is no such column.
FILE_NAME, ROW_NUMBER, NO_COLUMN = "@file", "@row", "@none"
# Columns that validation consumes: a line or point in place of `lon` and `lat`, the date of a time of day, and the zone
# of a zoneless time.
TRACE, DATE, ZONE = "trace", "date", "time_zone"
_UNIT_SUFFIX = re.compile(r"[(\[]\s*(deg(rees)?|°|dd|wgs ?84|utc|local|unix|[mun]?s)\s*[)\]]")
# What loggers write beside a position. None of these distinguishes vehicles.
_MEASUREMENTS = re.compile(r"|ele(vation)?|alt(itude)?|speed|heading|bearing|course|accuracy|hdop|sat(ellite)?s?")

# Maps a schema's column names to the input's, in the input's order.
type Layout = dict[str, str]


def normalize_name(name: str) -> str:
    """`Trip ID`, `tripId` and `trip_id` give one key, as do `lat` and `Lat (deg)`."""
    return re.sub(r"[\W_]+", "", _UNIT_SUFFIX.sub("", name.lower()))


def find_column(names: Iterable[str], candidates: Iterable[str]) -> str | None:
    """The name that matches the earliest of `candidates`, preferring an exact match."""
    by_key = {key: name for name in [*names][::-1] for key in (normalize_name(name), (name,))}
    return next(filter(None, (by_key.get((each,)) or by_key.get(normalize_name(each)) for each in candidates)), None)


@dataclass(frozen=True, eq=False)
class Schema:
    """A kind of table. Each item of `required` lists alternative sets of columns, one of which must be present."""

    name: str
    columns: Mapping[str, Kind]
    required: tuple[tuple[tuple[str, ...], ...], ...]
    # Whether its times may count seconds from the start of a day or a recording.
    relative_times: bool = False
    # Other names of a column, best first. Fallback aliases apply only while a required column is missing.
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    fallback_aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The columns that identify a row's trip or query, which a bad row keeps.
    ids: tuple[str, ...] = ()
    on_bad_row: Literal["raise", "null_row", "null_value"] = "raise"
    # The text that means "missing" in id and text columns.
    missing_markers: frozenset[str] = frozenset()

    @property
    def is_gps(self) -> bool:
        return TRACE in self.aliases

    @property
    def groups_rows(self) -> bool:
        """Whether the rows with equal `ids` form one trip."""
        return self.is_gps or "utrip_id" in self.ids

    @cached_property
    def known_keys(self) -> frozenset[str]:
        aliases = (name for names in (*self.aliases.values(), *self.fallback_aliases.values()) for name in names)
        return frozenset(map(normalize_name, (*self.columns, *self.aliases, *aliases)))

    @cached_property
    def time_columns(self) -> list[str]:
        return [name for name, kind in self.columns.items() if kind in (Kind.TIME, Kind.TIME_LIST)]

    def with_known_ids(self, *indexes: IdIndex) -> Schema:
        """This schema, except that a marker such as `NA` is an id if one of `indexes` holds it."""
        markers = sorted(MISSING_MARKERS - {""})
        rows = [index.find_rows(pa.array(markers)) for index in indexes if index.ids.type == pa.string()]
        known = {marker for each in rows for marker, row in zip(markers, each, strict=True) if row >= 0}
        return replace(self, missing_markers=self.missing_markers - known) if known else self

    def find_layout(self, names: Iterable[str], origin: str) -> Layout:
        """The layout of `columns` alone. Raises InputError if a required one is missing or is duplicated."""
        layout = match_columns(self, tuple(names), origin)
        layout = {name: input_name for name, input_name in layout.items() if name in self.columns}
        require_columns(self, layout, list(names), origin)
        return layout


def match_columns(
    schema: Schema, names: tuple[str, ...], origin: str, options: ReadOptions = DEFAULT_OPTIONS, in_file: bool = False
) -> Layout:
    """Applies `options.mapping`, then exact names, then aliases. Raises InputError if a name is duplicated."""
    # Long names are not cached, so that requests cannot fill the cache with them.
    match = _match_columns if sum(map(len, names)) < 2000 else _match_columns.__wrapped__
    return match(schema, names, origin, options, in_file)


@lru_cache(maxsize=256)
def _match_columns(schema: Schema, names: tuple[str, ...], origin: str, options: ReadOptions, in_file: bool) -> Layout:
    columns = list(dict.fromkeys((*schema.columns, *schema.aliases)))
    # A pair such as `time=time` only declares that some files have the column.
    pairs = [pair for pair in options.mapping if pair[0] != pair[1] or pair[0] in names or pair[0] not in columns]
    layout = dict(_resolve_pair(pair, columns, names, origin) for pair in pairs)
    declared = set(layout)
    unused = [name for name in names if name not in layout.values() and name not in options.ignored_columns]

    def assign(column: str, candidates: Iterable[str]) -> None:
        if column not in layout and (name := find_column(unused, candidates)):
            if sum(other.strip().lower() == name.strip().lower() for other in unused) > 1:
                raise InputError(f"{origin} has two `{column}` columns. Remove or rename one.")
            layout[column] = name
            unused.remove(name)

    for column in columns:
        assign(column, [column])
    for column in columns:
        assign(column, schema.aliases.get(column, ()))
    for alternatives in _find_unmet_requirements(schema, layout):
        for column in (column for alternative in alternatives for column in alternative):
            assign(column, schema.fallback_aliases.get(column, ()))
    layout = {column: name for column, name in layout.items() if name != NO_COLUMN}
    if TRACE in layout:
        prefers_trace = TRACE in declared or not layout.keys() >= {"lon", "lat"}
        layout = {
            key: name for key, name in layout.items() if key not in (("lon", "lat") if prefers_trace else [TRACE])
        }
    has_only_measurements = all(_MEASUREMENTS.fullmatch(normalize_name(name)) for name in unused)
    if schema.is_gps and in_file and has_only_measurements and not layout.keys() & schema.ids:
        layout["vehicle_id"] = FILE_NAME
    return dict(sorted(layout.items(), key=lambda item: names.index(item[1]) if item[1] in names else len(names)))


def _resolve_pair(pair: tuple[str, str], columns: list[str], names: Sequence[str], origin: str) -> tuple[str, str]:
    """A schema's name and the input's, whichever `pair` has first. An input may already have the schema's name."""
    choices = [(column, right) for left, right in (pair, pair[::-1]) if (column := find_column(columns, [left]))]
    if not choices:
        raise InputError(f"Invalid --columns {'='.join(pair)}: expected one of {', '.join(columns)}.")
    for column, name in (*choices, (choices[0][0], choices[0][0])):
        if found := name if name in (FILE_NAME, ROW_NUMBER, NO_COLUMN) else find_column(names, [name]):
            return column, found
    raise InputError(f"{origin} has no column `{choices[0][1]}`, which --columns names. {_list_names(names)}")


def _find_unmet_requirements(schema: Schema, layout: Layout) -> list[tuple[tuple[str, ...], ...]]:
    present = {*layout, "lon", "lat"} if TRACE in layout else set(layout)
    return [alternatives for alternatives in schema.required if not any(map(present.issuperset, alternatives))]


def require_columns(schema: Schema, layout: Layout, names: Sequence[str], origin: str, in_file: bool = False) -> None:
    """Raises InputError if `layout` lacks a required column."""
    if not (unmet := _find_unmet_requirements(schema, layout)):
        return
    expected = " or ".join(" + ".join(f"`{column}`" for column in alternative) for alternative in unmet[0])
    hint = f"Rename the column, or name it as in --columns {unmet[0][0][0]}=NAME."
    if not layout.keys() - schema.ids:
        example = [column for alternatives in schema.required for column in alternatives[0]]
        hint += f" If the file has no header, list its columns in order, as in --columns {','.join(example)}."
    elif ("vehicle_id",) in unmet[0]:
        hint += f" If each file holds one vehicle, give --columns vehicle_id={FILE_NAME}."
    hint = hint if in_file else "Add or rename the column."
    raise InputError(f"{origin} lacks {expected}, which a {schema.name} table needs. {_list_names(names)} {hint}")


def _list_names(names: Sequence[str]) -> str:
    return f"Its columns are: {', '.join(repr(name[:40])[1:-1] for name in names[:30])}."
