"""`routes migrate`"""

import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from mobility.errors import EmptyResultError
from mobility.network.graph import Network
from mobility.network.io import NetworkSource, read_network
from mobility.network.migration.edge_matching import NetworkChange
from mobility.network.partial_routes import build_route_lines
from mobility.network.profiles import ProfileName
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.progress import ProgressReporter
from mobility.routes.trips import format_counts
from mobility.routes.updating.route_tables import get_migration_schema, migrate_route_table
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import Location, PathLike
from mobility.tables.columns import Kind
from mobility.tables.conformance import TableSource, conform_table, convert_frame
from mobility.tables.options import DEFAULT_OPTIONS
from mobility.tables.source import Source, add_other_columns, read_table

_BATCH_ROWS = 20_000


class _MigratedBatch(NamedTuple):
    # The rows, encoded in the output's format.
    chunk: object
    status_counts: Counter[str]
    migrated_count: int


def migrate_routes(routes: TableSource, old_network: NetworkSource, new_network: NetworkSource) -> pa.Table:
    """The table that `routes migrate` writes: one row for each of `routes`, in order, with its other columns.

    Raises InputError if the routes record a network other than `old_network`, or the two networks share no road.
    """
    old = read_network(old_network)
    change, schema = match_to_new_network(old, new_network), get_migration_schema(old)
    if isinstance(routes, str | os.PathLike | Location):
        return migrate_route_table(change, read_table(routes, add_other_columns(routes, schema)))
    table = (
        routes if isinstance(routes, pa.Table) else convert_frame(routes, schema, "The routes table", DEFAULT_OPTIONS)
    )
    used = schema.find_layout(table.column_names, "The routes table").values()
    others = {name: Kind.ANY for name in table.column_names if name not in used}
    return migrate_route_table(change, conform_table(table, replace(schema, columns={**others, **schema.columns})))


def write_migrated_routes(
    routes_path: PathLike,
    old_path: PathLike,
    new_path: PathLike,
    out: PathLike,
    compute: ComputeOptions,
    profile: ProfileName | None = None,
) -> Counter[str]:
    """Writes a row for each route, in order, and returns how many got each status.

    Raises EmptyResultError, and keeps the previous output, if no route migrates.
    """
    status_counts = Counter[str]()
    with open_job_output(out, "table", [routes_path, old_path, new_path], compute) as output:
        old = read_network(old_path, profile=profile)
        source = Source.open(routes_path, add_other_columns(routes_path, get_migration_schema(old)))
        save_bad_rows_when_read(output, source)
        change = match_to_new_network(old, new_path)
        shared = change, output.create_encoder(partial(build_route_lines, change.new))
        progress, migrated_count = ProgressReporter("Routes migrated", source.row_count), 0
        with (
            open_executor(compute, Workload.ROUTE_PREDICTION, source.row_count, output.step_cache) as executor,
            output.open_writer() as append_chunk,
        ):
            for batch in executor.map_batches(source, _migrate_batch, shared, _BATCH_ROWS):
                append_chunk(batch.chunk)
                status_counts += batch.status_counts
                migrated_count += batch.migrated_count
                progress.advance(batch.status_counts.total())
        if not migrated_count:
            raise EmptyResultError(
                f"{source.name}: no route migrates ({format_counts({'ok': 0, **status_counts})}). The routes must be "
                "of the old network, and the new one must cover the same area."
            )
    return status_counts


def match_to_new_network(old: Network, new_source: NetworkSource) -> NetworkChange:
    """Reads the new network under the profile of `old`."""
    change = NetworkChange.from_networks(old, read_network(new_source, profile=old.profile))
    logging.getLogger(__name__).info(f"Edges: {format_counts(change.mapping.count_changes())}")
    return change


def _migrate_batch(shared: tuple[NetworkChange, Callable[[pa.Table], object]], routes: pa.Table) -> _MigratedBatch:
    change, encode = shared
    table = migrate_route_table(change, routes)
    status_counts = Counter({row["values"]: row["counts"] for row in table["status"].value_counts().to_pylist()})
    return _MigratedBatch(encode(table), status_counts, table.num_rows - table["length_m"].null_count)
