"""Moves a table of stored routes to a new network, with its offsets and entry times."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import InputError
from mobility.kernels.arrays import FloatArray, IntArray, Ragged
from mobility.network.graph import Network
from mobility.network.migration.edge_matching import NetworkChange
from mobility.network.migration.fingerprint import (
    FINGERPRINT_COLUMN,
    build_fingerprint_column,
    find_other_fingerprint,
    get_network_fingerprint,
)
from mobility.network.migration.route_migration import MigratedRoutes, MigrationStatus, migrate_partial_routes
from mobility.network.partial_routes import (
    PartialRoutes,
)
from mobility.routes.trips import RouteStatus, Trips, get_routes_schema, validate_routes
from mobility.tables.columns import build_list_column, get_floats
from mobility.tables.schemas import Schema
from mobility.tables.time_zones import get_time_zone
from mobility.tables.zero_copy import StringDecoder, to_timestamps

_STATUS_NAMES = StringDecoder([status.name.lower() for status in MigrationStatus])


def get_migration_schema(old_network: Network) -> Schema:
    """Needs only `edges`, so that it reads predicted routes too."""
    return replace(get_routes_schema(old_network), required=((("edges",),),))


def migrate_route_table(change: NetworkChange, table: pa.Table) -> pa.Table:
    """One row for each row of a conformed table, with its other columns. A route that fails has no edges.

    Raises InputError if the table records a network other than `change.old`.
    """
    if (actual := find_other_fingerprint(change.old, table)) is not None:
        raise InputError(
            f"The routes' edge ids belong to the network {actual} (column `{FINGERPRINT_COLUMN}`), but the network to "
            f"migrate from is {get_network_fingerprint(change.old)}. Give the network or the model that made them."
        )
    unnamed = table.drop_columns([name for name in table.column_names if name == "trip_id"])
    validated = validate_routes(change.old, unnamed.append_column("trip_id", pa.nulls(table.num_rows)), 1)
    trips, old_statuses = Trips.from_table(validated, tuple(RouteStatus)), validated["status"].to_numpy()
    is_unknown, is_disconnected = old_statuses == RouteStatus.UNKNOWN_EDGE, old_statuses == RouteStatus.DISCONNECTED
    is_kept = ~(is_unknown | is_disconnected)[trips.edges.row_indices]
    edges = Ragged(trips.edges.offsets, change.old.edge_rows[trips.edges.values]).filter_values(is_kept)
    routes, entry_s = trips.routes._replace(edges=edges), trips.entry_s[is_kept]
    migrated = migrate_partial_routes(change.mapping, routes)
    statuses = np.select(
        [is_unknown, is_disconnected], [MigrationStatus.UNKNOWN_EDGE, MigrationStatus.DISCONNECTED], migrated.statuses
    )
    new_routes, has_failed = migrated.routes, statuses != MigrationStatus.OK
    start_offset_m, end_offset_m = new_routes.compute_offsets_m(change.new)
    columns = {name: table[name] for name in table.column_names if name != "geometry"}
    for name in columns.keys() & {"start_time", "end_time"}:
        columns[name] = _format_times(get_floats(table, name), table.schema, name)
    if "entry_times" in columns:
        times_s = _interpolate_entry_times(change.old, routes, entry_s, trips.end_s, migrated)
        has_times = Ragged(edges.offsets, entry_s).sum_rows(~np.isnan(entry_s)) > 0
        offsets, times_s = Ragged(new_routes.edges.offsets, times_s).filter_values(
            has_times.repeat(new_routes.edges.sizes)
        )
        columns["entry_times"] = build_list_column(offsets, _format_times(times_s, table.schema, "entry_times"))
    columns |= {
        "status": _merge_statuses(table, statuses),
        "edges": build_list_column(new_routes.edges.offsets, change.new.edge_ids.take(new_routes.edges.values)),
        "length_m": pa.array(new_routes.sum_driven(change.new.length_m), mask=has_failed),
        # An unknown position stays unknown, unless its edge is now part of a longer one.
        "start_offset_m": pa.array(
            start_offset_m, mask=has_failed | (np.isnan(trips.start_fractions) & (new_routes.start_fractions == 0))
        ),
        "end_offset_m": pa.array(
            end_offset_m, mask=has_failed | (np.isnan(trips.end_fractions) & (new_routes.end_fractions == 1))
        ),
        "bridged_m": pa.array(migrated.bridged_m, mask=has_failed),
        FINGERPRINT_COLUMN: build_fingerprint_column(change.new, table.num_rows),
    }
    return pa.table(columns)


def _interpolate_entry_times(
    network: Network, routes: PartialRoutes, entry_s: FloatArray, end_s: FloatArray, migrated: MigratedRoutes
) -> FloatArray:
    """At constant speed along each old edge. Without `end_s`, the last edge has the mean speed of the others."""
    rows = np.flatnonzero(routes.edges.sizes)
    first, last = routes.edges.offsets[rows], routes.edges.offsets[rows + 1] - 1
    last_m = routes.compute_driven_fractions()[last] * network.length_m[routes.edges.values[last]]
    pace_s_m = (entry_s[last] - entry_s[first]) / np.maximum(routes.sum_driven(network.length_m)[rows] - last_m, 1)
    exit_s = np.roll(entry_s, -1)
    exit_s[last] = np.where(end_s[rows] >= entry_s[last], end_s[rows], entry_s[last] + last_m * pace_s_m)
    own_last = (routes.edges.offsets[1:] - 1).repeat(migrated.routes.edges.sizes)
    indices = np.minimum(migrated.entry_positions.astype(np.int64), own_last)
    ratios = migrated.entry_positions - indices
    return entry_s[indices] + np.where(ratios > 0, ratios * (exit_s - entry_s)[indices], 0)


def _format_times(time_s: FloatArray, schema: pa.Schema, name: str) -> pa.Array:
    return to_timestamps(time_s).cast(pa.timestamp("ms", get_time_zone(schema, name)))


def _merge_statuses(table: pa.Table, statuses: IntArray) -> pa.Array:
    """A row keeps the input's `status`, such as `unreachable`, unless migration is what failed."""
    names = _STATUS_NAMES.decode(statuses)
    if "status" not in table.column_names:
        return names
    given = pc.coalesce(table["status"].cast(pa.string()), names)
    is_failure = (statuses == MigrationStatus.NO_ROUTE) & pc.not_equal(given, "ok").to_numpy()
    return pc.if_else((statuses == MigrationStatus.OK) | is_failure, given, names)
