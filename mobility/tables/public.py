"""The public function `mobility.read_table`."""

import os
from typing import Literal

import pyarrow as pa

from mobility.errors import InputError
from mobility.storage.locations import Location, PathLike
from mobility.tables.conformance import TableSource, conform_table
from mobility.tables.options import Columns, Datum, ReadOptions, attach_options, parse_columns
from mobility.tables.schemas import GPS, QUERIES, ROUTES
from mobility.tables.source import read_source
from mobility.tables.stays import STAYS
from mobility.tables.trip_identity import separate_users
from mobility.tables.writers import open_table_output

_SCHEMAS = {"gps": GPS, "routes": ROUTES, "queries": QUERIES, "stays": STAYS}


def read_table(
    data: TableSource,
    kind: Literal["gps", "routes", "queries", "stays"],
    *,
    columns: Columns | None = None,
    datum: Datum = "wgs84",
    zone: str | None = None,
    day_first: bool | None = None,
    encoding: str | None = None,
    interval_s: float | None = None,
    time_format: str | None = None,
    decimal: str | None = None,
    layer: str | None = None,
    text_ids: bool = False,
    bad_rows: PathLike | None = None,
) -> pa.Table:
    """A file, directory, glob, URI or frame as a table that `predict` and `match` take, in WGS84 and Unix seconds.

    The keywords are the commands' options. `columns` maps the schema's names to the input's, or lists the columns of a
    file without a header. A file's bad rows are counted in a warning, and saved with their reasons at `bad_rows`.
    Raises InputError if a column is missing, a value is ambiguous, or most rows are bad.
    """
    if kind not in _SCHEMAS:
        raise InputError(f"Invalid kind {kind!r}: expected one of {', '.join(_SCHEMAS)}.")
    options = ReadOptions(
        *parse_columns(columns), datum, zone, day_first, encoding, interval_s, time_format, decimal, layer, text_ids
    )
    if not isinstance(data, str | os.PathLike | Location):
        return separate_users(conform_table(data, _SCHEMAS[kind], options=options))
    source = read_source(attach_options(Location.from_path(data), options), _SCHEMAS[kind])
    if bad_rows is not None:
        with open_table_output(bad_rows, [data]) as output:
            output.write([source.bad_rows])
    return source.read()
