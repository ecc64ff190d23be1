"""Parses the requests whose body is a table. JSON and Arrow items are conformed exactly as a frame's rows are."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import BeforeValidator, Field, StrictFloat, StrictInt

from mobility.errors import InputError
from mobility.kernels.arrays import IntArray
from mobility.routes.aggregation.settings import AggregationSettings
from mobility.routes.matrix.tables import POINTS
from mobility.routes.settings import SearchMethod
from mobility.serving.http.arrow_codec import MAX_STRING_LENGTH, check_table_size, read_stream
from mobility.serving.http.json_codec import build_table, parse_json, remove_invalid_ids
from mobility.serving.http.messages import ARROW_MEDIA_TYPE, ApiRequest, HttpError
from mobility.serving.settings import RequestLimits
from mobility.settings import Settings
from mobility.tables.column_matching import ROW_NUMBER, Schema, match_columns
from mobility.tables.columns import Kind
from mobility.tables.conformance import conform_table
from mobility.tables.json_rows import Row
from mobility.tables.options import DEFAULT_OPTIONS, Datum, ReadOptions, parse_columns
from mobility.tables.schemas import GPS, QUERIES, ROUTES
from mobility.tables.stays import STAYS
from mobility.tables.validation import Batch, infer_options, validate_batch
from mobility.tables.values import RowError

_ITEM_INDEX = "mobility_item_index"
_ShortText = Annotated[str, Field(max_length=MAX_STRING_LENGTH)]


class TableOptions(Settings):
    """The options of `mobility.read_table` that apply to a table in memory."""

    columns: (
        Annotated[_ShortText, Field(pattern="^[^,]+=[^,]+(,[^,]+=[^,]+)*$")]
        | Annotated[dict[_ShortText, _ShortText], Field(max_length=20)]
        | None
    ) = None
    """The keys that hold the table's columns, such as `time=depart_at,query_id=ref`."""
    zone: _ShortText | None = None
    """The time zone of the times that have none."""
    time_format: _ShortText | None = None
    """strptime codes, or a unit: s, ms, us, ns or excel."""
    day_first: bool | None = None
    decimal: _ShortText | None = None
    encoding: _ShortText | None = None
    """The encoding of an uploaded file."""
    datum: Datum = "wgs84"
    interval_s: float | None = None

    @cached_property
    def read_options(self) -> ReadOptions:
        """Raises InputError if an option is invalid."""
        values = self.model_dump(include=set(TableOptions.model_fields), exclude_defaults=True)
        return ReadOptions(*parse_columns(values.pop("columns", None)), **values) if values else DEFAULT_OPTIONS


class GeometryOptions(TableOptions):
    geometry: bool = False
    """Add each route's line: GeoJSON in JSON, and WKB in Arrow."""


class RecoveryOptions(GeometryOptions):
    summary: bool = False
    """Add `summary`: the counts of dropped fixes and rejected trips, and the warnings, of `routes recover`."""
    fixes: bool = False
    """Add `fixes`: a row for each fix, with its snapped position or the reason that it was dropped."""


class ClosureOptions(TableOptions):
    closed_edges: Annotated[
        tuple[_ShortText | StrictInt, ...],
        BeforeValidator(lambda ids: ids.split(",") * bool(ids) if isinstance(ids, str) else ids),
    ] = ()
    """The ids of edges to avoid, in this request only. In a query string, commas separate them."""


class RouteQueryOptions(GeometryOptions, ClosureOptions):
    search: SearchMethod = "exact"


class MatrixOptions(ClosureOptions):
    time: _ShortText | StrictInt | StrictFloat | None = None
    """The departure, such as ISO 8601 or Unix seconds."""


class AggregationOptions(GeometryOptions, AggregationSettings):
    table: Literal["edges", "flows"] = "edges"


class DestinationQueryOptions(TableOptions):
    top: int = Field(4, ge=1, le=100)
    """The number of cities to return for each trip."""
    scores: bool = False
    """Add `score_1` and so on."""


@dataclass
class ParsedRequest[Options]:
    options: Options
    # Conformed. A value that cannot be read is null.
    table: pa.Table
    # Error messages by item index.
    errors: dict[int, str]
    # The rows of `table` that come from invalid items.
    invalid_rows: list[int] = field(default_factory=list)
    # The values that the JSON items have in each id column. `table` has them as text if their types are mixed.
    json_ids: dict[str, list[Any]] = field(default_factory=dict)
    # The JSON keys that match no column.
    unused_keys: Sequence[str] = ()
    # The items under the parser's `second_key`.
    second: ParsedRequest[Options] | None = None
    expansion_budget: IntArray | None = None
    # The fields of the response beside `results` and `errors`. An endpoint may add to them.
    response_fields: Row = field(default_factory=dict)
    _ids_by_text: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def history(self) -> pa.Table | None:
        return self.second.table if self.second and self.second.table.num_rows else None

    def take_items(self, rows: slice) -> ParsedRequest[Options]:
        """For a request whose `table` has a row for each item. The result has no `errors`."""
        if rows.stop - rows.start == self.table.num_rows:
            return self
        invalid_rows = self.invalid_rows[
            bisect_left(self.invalid_rows, rows.start) : bisect_left(self.invalid_rows, rows.stop)
        ]
        json_ids = {name: ids[rows] for name, ids in self.json_ids.items()}
        return ParsedRequest(self.options, self.table[rows], {}, [row - rows.start for row in invalid_rows], json_ids)

    def get_ids_by_text(self, name: str) -> dict[str, Any]:
        if name not in self._ids_by_text:
            self._ids_by_text[name] = {str(value): value for value in self.json_ids[name] if value is not None}
        return self._ids_by_text[name]

    def get_response_fields(self) -> Row:
        return self.response_fields | {"errors": self.list_errors()} if self.errors else self.response_fields

    def list_errors(self) -> list[Row]:
        return [{"index": index, "message": message} for index, message in sorted(self.errors.items())]


@dataclass(frozen=True)
class TableParser[Options: TableOptions]:
    # The JSON key of the list of items, and the name of its limit.
    items_key: str
    schema: Schema
    default_options: Options
    # Whether items with the same id form a trip. If so, an item needs an id, and otherwise ids are optional.
    groups_by_id: bool = False
    # The JSON key of an optional second list of items. In Arrow, that is a second stream.
    second_key: str | None = None
    # The name of the limit on the number of items, if it is not `items_key`.
    limit_name: str | None = None

    def parse(self, request: ApiRequest, limits: RequestLimits) -> ParsedRequest[Options]:
        """Raises HttpError or InputError if the request as a whole is invalid."""
        items, second_items, options = self.read_body(request)
        max_rows = getattr(limits, self.limit_name or self.items_key)
        parsed = self.parse_items(items, f"`{self.items_key}`", options, max_rows)
        if self.second_key and isinstance(items, pa.BufferReader) and items.tell() < items.size():
            second_items = items
        if second_items is not None:
            parsed.second = self.parse_items(second_items, f"`{self.second_key}`", options, max_rows)
            if self.second_key == "history":
                for index, message in parsed.second.errors.items():
                    raise InputError(f"Item {index} of `history` is invalid: {message}")
        return parsed

    def read_body(self, request: ApiRequest) -> tuple[object, object, Options]:
        """The unparsed values of `items_key` and `second_key`, or None, and the options."""
        values: dict[str, Any] = request.query_values
        if request.content_type == ARROW_MEDIA_TYPE:
            return pa.BufferReader(request.body), None, self.parse_options(values)
        if not isinstance(document := parse_json(request.body), dict):
            raise HttpError("InvalidBody", f'The body must be an object like {{"{self.items_key}": [...]}}.')
        items, second_items = document.pop(self.items_key, None), document.pop(self.second_key, None)
        return items, second_items, self.parse_options(values | document)

    def parse_options(self, values: Mapping[str, Any]) -> Options:
        """Raises InputError if one is unknown or invalid."""
        return self.default_options.replace_values(values, "Options") if values else self.default_options

    def parse_items(self, items: object, origin: str, options: Options, max_rows: int) -> ParsedRequest[Options]:
        try:
            if isinstance(items, pa.BufferReader):
                table = read_stream(items, self.schema, options.read_options, origin, max_rows)
                parsed = ParsedRequest(options, table, {})
            elif isinstance(items, list):
                parsed = self._decode_json_items(items, origin, options, max_rows)
            else:
                raise HttpError("InvalidBody", f"{origin} must be a list of objects.")
            self._conform_items(parsed, origin)
        except InputError:
            raise
        except (pa.ArrowException, ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"{origin} has a value that cannot be read: {error}") from None
        # A line in a GPS table becomes one row for each point.
        check_table_size(origin, parsed.table.num_rows, 0, max_rows)
        return parsed

    def _decode_json_items(
        self, items: list[Any], origin: str, options: Options, max_rows: int
    ) -> ParsedRequest[Options]:
        errors = {index: "The item is not an object." for index, item in enumerate(items) if type(item) is not dict}
        rows = [{} if index in errors else item for index, item in enumerate(items)] if errors else items
        keys = tuple(dict.fromkeys(chain.from_iterable(rows)))
        check_table_size(origin, len(rows), len(keys), max_rows)
        # Without any key, as in an empty list, no required column counts as missing.
        keys = keys or tuple(name for alternatives in self.schema.required for name in alternatives[0])
        layout = match_columns(self.schema, keys, origin, options.read_options)
        id_keys = [key for name, key in layout.items() if self.schema.columns.get(name) in (Kind.ID, Kind.TEXT)]
        errors |= remove_invalid_ids(rows, id_keys)
        json_ids = {
            name: [row.get(layout[name]) for row in rows] for name in self.schema.ids if layout.get(name) in keys
        }
        return ParsedRequest(
            options, build_table(rows, keys), errors, [], json_ids, [key for key in keys if key not in layout.values()]
        )

    def _conform_items(self, parsed: ParsedRequest[Options], origin: str) -> None:
        """Replaces the raw `parsed.table` with the conformed one."""
        table, options = parsed.table, parsed.options.read_options
        for name in () if self.groups_by_id else self.schema.ids:
            if name not in match_columns(self.schema, tuple(table.schema.names), origin, options):
                table = table.append_column(name, pa.nulls(table.num_rows, pa.int64()))
        try:
            parsed.table = conform_table(table, self.schema, origin, options)
        except InputError as error:
            try:
                self._conform_valid_items(parsed, table, origin)
            except InputError:
                # The table as a whole is invalid, and the second message would speak of a file.
                raise error from None
        else:
            if parsed.errors or (self.groups_by_id and parsed.table[self._find_key(parsed.table)].null_count):
                self._conform_valid_items(parsed, table, origin)

    def _conform_valid_items(self, parsed: ParsedRequest[Options], table: pa.Table, origin: str) -> None:
        """Conforms the raw `table`, and lists its invalid items in `parsed`."""
        options = infer_options([(origin, table)], self.schema, parsed.options.read_options)
        options = replace(options, mapping=(*options.mapping, (_ITEM_INDEX, ROW_NUMBER)))
        batch = Batch(table, [RowError(np.array(sorted(parsed.errors), int), pa.nulls(len(parsed.errors)), "")])
        # Given a label, validation lists the invalid rows as it does for a file, instead of raising at the first.
        table, row_errors, _ = validate_batch(batch, self._indexed_schema, options, origin, "", first_row=0)
        for error in row_errors:
            for offset, index in enumerate(error.rows.tolist()):
                message = error._replace(values=error.values[offset:]).describe_first()
                parsed.errors.setdefault(index, f"`{error.column}`: {message}")
        if self.groups_by_id:
            key = self._find_key(table)
            for index in table[_ITEM_INDEX].filter(table[key].is_null()).to_pylist():
                parsed.errors.setdefault(index, f"`{key}` is missing.")
            table = table.filter(table[key].is_valid())
        indices = table[_ITEM_INDEX].to_pylist()
        parsed.invalid_rows = [row for row, index in enumerate(indices) if index in parsed.errors]
        parsed.table = table.drop_columns(_ITEM_INDEX)

    def _find_key(self, table: pa.Table) -> str:
        """The id column that identifies a trip."""
        return next(name for name in self.schema.ids if name in table.schema.names)

    @cached_property
    def _indexed_schema(self) -> Schema:
        """With the item's index as a further id, validation keeps every row."""
        columns, ids = {**self.schema.columns, _ITEM_INDEX: Kind.ID}, (*self.schema.ids, _ITEM_INDEX)
        return replace(self.schema, columns=columns, ids=ids)


_SPEEDS = Schema(
    "speeds",
    {"edge_id": Kind.ID, "speed_kph": Kind.NUMBER, "time": Kind.TIME},
    ((("edge_id",),), (("speed_kph",),)),
    aliases={"time": GPS.aliases["time"]},
    on_bad_row="null_row",
)
QUERY_PARSER = TableParser("queries", QUERIES, RouteQueryOptions())
GPS_PARSER = TableParser("gps", GPS, RecoveryOptions(), groups_by_id=True)
STAY_PARSER = TableParser("stays", STAYS, DestinationQueryOptions(), groups_by_id=True, second_key="history")
SPEED_PARSER = TableParser("speeds", _SPEEDS, TableOptions(), second_key="closures")
AGGREGATION_PARSER = TableParser("routes", ROUTES, AggregationOptions())
POINT_PARSER = TableParser("origins", POINTS, MatrixOptions(), second_key="destinations", limit_name="matrix_points")
ROUTE_PARSER = TableParser("routes", ROUTES, TableOptions())
