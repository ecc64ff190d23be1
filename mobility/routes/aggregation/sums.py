"""Counts of trips, vehicles and speeds, which add up over partitions that share no vehicle."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from h3.api import basic_int as h3

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.network.graph import Network
from mobility.network.legs import interpolate_positions
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.aggregation.settings import AggregationSettings
from mobility.routes.travel_time.edge_times import HOURS_PER_WEEK, MAX_SPEED_M_S, get_timed_routes
from mobility.routes.travel_time.local_time import convert_to_local_time
from mobility.routes.trips import TRAINING_STATUSES, RouteStatus, Trips, validate_routes

EDGE_KEYS, FLOW_KEYS = ["edge", "hour"], ["origin_cell", "destination_cell", "hour"]
# The `hour` of a trip without times.
UNKNOWN_HOUR = np.iinfo(np.int32).min
# Speeds are counted in bins of this log width, which gives their percentiles to 1%.
SPEED_BIN_WIDTH = 0.02
_MIN_SPEED_KPH = 0.1
# Rows with one `trip_id` are parts of one trip, unless a longer time separates them.
_MAX_PART_GAP_S = 3600.0
# Unix time begins on a Thursday.
_EPOCH_HOUR_OF_WEEK = 72


class AggregationContext(NamedTuple):
    network: Network
    # The typical time of each edge, in proportion to which a trip without entry times divides its duration.
    edge_s: FloatArray
    time_zone: str | None
    settings: AggregationSettings


class AggregateSums(NamedTuple):
    edges: pa.Table
    # By `EDGE_KEYS` and `bin`.
    speeds: pa.Table
    flows: pa.Table
    # By `RouteStatus`.
    status_counts: IntArray

    def merge(self, other: AggregateSums) -> AggregateSums:
        return AggregateSums(
            _add_tables(self.edges, other.edges, EDGE_KEYS),
            _add_tables(self.speeds, other.speeds, [*EDGE_KEYS, "bin"]),
            _add_tables(self.flows, other.flows, FLOW_KEYS),
            self.status_counts + other.status_counts,
        )


class _Identities(NamedTuple):
    """For each route, codes that the routes of one vehicle, and of one trip, share."""

    vehicles: IntArray
    trips: IntArray
    # The routes, sorted by trip and then by time.
    order: IntArray


def get_vehicle_column(schema: pa.Schema) -> str:
    return "vehicle_id" if "vehicle_id" in schema.names else "trip_id"


def sum_routes(context: AggregationContext, routes: pa.Table) -> AggregateSums:
    """Takes a conformed table that holds all routes of its vehicles."""
    validated = validate_routes(context.network, routes, 1)
    statuses = validated["status"].to_numpy()
    trips, is_usable = Trips.from_table(validated, TRAINING_STATUSES), np.isin(statuses, TRAINING_STATUSES)
    codes = (_encode_ids(routes[name])[is_usable] for name in (get_vehicle_column(routes.schema), "trip_id"))
    identities, paths = _identify_trips(trips, *codes), get_timed_routes(trips)
    return AggregateSums(
        *_sum_edges(context, trips, paths, identities),
        _sum_flows(context, trips, paths, identities),
        np.bincount(statuses, minlength=len(RouteStatus)),
    )


def _encode_ids(ids: pa.ChunkedArray) -> IntArray:
    """Missing ids all get -1, so they count as one vehicle."""
    return pc.fill_null(ids.combine_chunks().dictionary_encode().indices, -1).to_numpy()


def _identify_trips(trips: Trips, vehicles: IntArray, trip_ids: IntArray) -> _Identities:
    order = np.lexsort((trips.start_s, trip_ids, vehicles))
    previous = np.roll(order, 1)
    starts_trip = (vehicles[order] != vehicles[previous]) | (trip_ids[order] != trip_ids[previous])
    starts_trip |= trip_ids[order] < 0
    starts_trip |= trips.start_s[order] - np.fmax(trips.end_s, trips.start_s)[previous] > _MAX_PART_GAP_S
    starts_trip[:1] = True
    codes = np.empty(len(order), np.int64)
    codes[order] = np.cumsum(starts_trip) - 1
    return _Identities(vehicles, codes, order)


def _sum_edges(
    context: AggregationContext, trips: Trips, paths: PartialRoutes, identities: _Identities
) -> tuple[pa.Table, pa.Table]:
    route, fractions = trips.edges.row_indices, paths.compute_driven_fractions()
    entry_s, speed_kph, is_measured = _compute_traversals(context, trips, fractions)
    has_speed = (speed_kph > 0) & (speed_kph < 3.6 * MAX_SPEED_M_S)
    traversals = pa.table(
        {
            "edge": context.network.edge_rows[trips.edges.values],
            "hour": _encode_hours(context, entry_s),
            "trip": identities.trips[route],
            "vehicle": identities.vehicles[route],
            "timed_vehicle": pa.array(identities.vehicles[route], mask=~has_speed),
            "measured": is_measured & has_speed,
            "bin": np.rint(np.log(np.fmax(speed_kph * has_speed, _MIN_SPEED_KPH)) / SPEED_BIN_WIDTH).astype(np.int16),
        }
    ).filter(fractions > 0)
    counts = {f"{name}_count": (name, "count_distinct") for name in ("trip", "vehicle", "timed_vehicle")}
    timed = traversals.filter(traversals["timed_vehicle"].is_valid())
    return (
        _aggregate(traversals, EDGE_KEYS, counts | {"measured_count": ("measured", "sum")}),
        _aggregate(timed, [*EDGE_KEYS, "bin"], {"count": ("trip", "count")}),
    )


def _compute_traversals(
    context: AggregationContext, trips: Trips, fractions: FloatArray
) -> tuple[FloatArray, FloatArray, BoolArray]:
    """For each traversal of an edge: its entry time, its speed or NaN, and whether entry times gave that speed."""
    edges, route, length_m = trips.edges, trips.edges.row_indices, context.network.length_m[trips.edges.values]
    typical_s = context.edge_s[edges.values] * fractions
    elapsed_s = np.cumsum(typical_s) - typical_s
    elapsed_s -= elapsed_s[edges.offsets[:-1]][route]
    is_measured, time_s = ~np.isnan(trips.entry_s), np.roll(trips.entry_s, -1) - trips.entry_s
    # The time on a trip's first and last edge includes boarding and parking.
    time_s[edges.offsets[:-1]] = time_s[edges.offsets[1:] - 1] = np.nan
    scale = ((trips.end_s - trips.start_s) / np.maximum(edges.sum_rows(typical_s), 1e-9))[route]
    time_s = np.where(is_measured, time_s, typical_s * scale)
    entry_s = np.where(is_measured, trips.entry_s, trips.start_s[route] + elapsed_s * np.nan_to_num(scale, nan=1.0))
    return entry_s, 3.6 * length_m * fractions / np.where(time_s > 0, time_s, np.nan), is_measured


def _sum_flows(context: AggregationContext, trips: Trips, paths: PartialRoutes, identities: _Identities) -> pa.Table:
    sorted_trips = identities.trips[identities.order]
    first = identities.order[np.diff(sorted_trips, prepend=-1) > 0]
    last = identities.order[np.diff(sorted_trips, append=len(sorted_trips)) > 0]
    duration_s = trips.end_s[last] - trips.start_s[first]
    is_timed = duration_s > 0
    flows = pa.table(
        {
            "origin_cell": _find_cells(context, trips.edges.first_values[first], paths.start_fractions[first]),
            "destination_cell": _find_cells(context, trips.edges.last_values[last], paths.end_fractions[last]),
            "hour": _encode_hours(context, trips.start_s[first]),
            "vehicle": identities.vehicles[first],
            "timed_vehicle": pa.array(identities.vehicles[first], mask=~is_timed),
            "duration_s": np.where(is_timed, duration_s, 0.0),
            "is_timed": is_timed,
            "length_m": np.bincount(identities.trips, paths.sum_driven(context.network.length_m)).astype(float),
        }
    )
    aggregations = {
        "trip_count": ("vehicle", "count"),
        "vehicle_count": ("vehicle", "count_distinct"),
        "timed_trip_count": ("is_timed", "sum"),
        "timed_vehicle_count": ("timed_vehicle", "count_distinct"),
        "duration_s": ("duration_s", "sum"),
        "length_m": ("length_m", "sum"),
    }
    return _aggregate(flows, FLOW_KEYS, aggregations)


def _find_cells(context: AggregationContext, edges: IntArray, fractions: FloatArray) -> IntArray:
    lon, lat, _ = interpolate_positions(context.network, edges, fractions)
    # The h3 package has no array interface.
    return np.frompyfunc(h3.latlng_to_cell, 3, 1)(lat, lon, context.settings.h3_resolution).astype(np.int64)


def _encode_hours(context: AggregationContext, time_s: FloatArray) -> IntArray:
    hours, period = convert_to_local_time(time_s, context.time_zone) // 3600, context.settings.period
    if period != "hour":
        hours = (hours + _EPOCH_HOUR_OF_WEEK) % (HOURS_PER_WEEK if period == "hour_of_week" else 24)
    return np.where(np.isnan(hours), UNKNOWN_HOUR, hours).astype(np.int32)


def _aggregate(table: pa.Table, keys: list[str], aggregations: dict[str, tuple[str, str]]) -> pa.Table:
    """`aggregations` maps an output column to an input column and an Arrow function."""
    grouped = table.group_by(keys, use_threads=False).aggregate(list(aggregations.values()))
    return grouped.select([*keys, *map("_".join, aggregations.values())]).rename_columns([*keys, *aggregations])


def _add_tables(first: pa.Table, second: pa.Table, keys: list[str]) -> pa.Table:
    sums = {name: (name, "sum") for name in first.column_names if name not in keys}
    return _aggregate(pa.concat_tables([first, second]), keys, sums)
