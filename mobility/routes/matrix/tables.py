"""Matrices between users' tables of points."""

from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from mobility.errors import InputError
from mobility.network.coordinate_checks import check_coordinates
from mobility.routes.matrix.builder import MatrixBuilder, TravelMatrix
from mobility.routes.search.candidates import Points
from mobility.tables.columns import Kind, get_floats
from mobility.tables.conformance import TableSource, conform_table
from mobility.tables.options import DEFAULT_OPTIONS, ReadOptions
from mobility.tables.schemas import GPS, Schema
from mobility.tables.time_zones import get_time_zone

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel

# A datetime, ISO 8601 text or Unix seconds.
type Departure = datetime | np.datetime64 | str | float

POINTS = Schema(
    "points",
    {"point_id": Kind.ID, "lon": Kind.NUMBER, "lat": Kind.NUMBER},
    ((("lon",),), (("lat",),)),
    aliases={"point_id": ["id"], "lon": GPS.aliases["lon"], "lat": GPS.aliases["lat"]},
    fallback_aliases={"lon": ["x"], "lat": ["y"]},
    ids=("point_id",),
    on_bad_row="null_row",
)
# 4 GB.
MAX_CELL_COUNT = 250_000_000
_DEPARTURE = Schema("departure", {"time": Kind.TIME}, ((("time",),),))


def convert_departure(model: RouteModel, time: Departure | None, options: ReadOptions = DEFAULT_OPTIONS) -> float:
    """`time`, read like a query's, as `MatrixBuilder` takes it."""
    if time is None:
        return np.nan
    column = np.array([time], "datetime64[us]") if isinstance(time, np.datetime64) else [time]
    table = conform_table({"time": column}, _DEPARTURE, "The matrix's departure", options)
    return model.align_times(get_floats(table, "time"), get_time_zone(table.schema, "time")).item()


def prepare_matrix(model: RouteModel, origins: pa.Table, destinations: pa.Table, time_s: float) -> MatrixBuilder:
    """Takes tables conformed to `POINTS`. Raises CoordinateError if either is swapped, offset or out of area."""
    points = [
        Points.from_coordinates(*(get_floats(end, axis) for axis in ("lon", "lat"))) for end in (origins, destinations)
    ]
    builder = MatrixBuilder(model, points[0], points[1], time_s)
    check_coordinates(model.network, points[0].lon, points[0].lat, builder.origin_snaps.snap_m, "The origins")
    if destinations is not origins:
        check_coordinates(model.network, *points[1][:2], builder.destination_snaps.snap_m, "The destinations")
    return builder


def compute_matrix(
    model: RouteModel, origins: TableSource, destinations: TableSource | None, time: Departure | None
) -> TravelMatrix:
    rows = conform_table(origins, POINTS, "The origins")
    columns = rows if destinations is None else conform_table(destinations, POINTS, "The destinations")
    if len(rows) * len(columns) > MAX_CELL_COUNT:
        raise InputError(
            f"A matrix of {len(rows):,} by {len(columns):,} points exceeds {MAX_CELL_COUNT:,} cells. Split the "
            "origins, or use `mobility routes matrix`, which streams its output."
        )
    builder = prepare_matrix(model, rows, columns, convert_departure(model, time))
    duration_s, length_m = np.empty((2, len(rows), len(columns)))
    for start, stop in builder.list_slices():
        duration_s[start:stop], length_m[start:stop] = builder.compute_rows(start, stop)
    return TravelMatrix(duration_s, length_m)
