"""Resolves each query, whether it gives edges, nodes or points, to its candidate first and last edges."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mobility.geo.geodesy import is_valid_lon_lat
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged
from mobility.network.coordinate_checks import check_coordinates
from mobility.network.graph import Network
from mobility.routes.search.candidates import Candidates, Points, Snapper, compute_trip_bearings
from mobility.routes.trips import COORDINATE_COLUMNS
from mobility.tables.columns import get_floats

POINT_COLUMNS = frozenset(("origin_lon", "destination_lon"))
# The weight of log(1 + trips that began or ended on an edge) at a node. At 1, more routes would turn round and pass
# their origin again.
_NODE_PRIOR_WEIGHT = 0.5


class QueryStatus(IntEnum):
    OK = 0
    UNREACHABLE = 1
    NOT_ARRIVED = 2
    UNKNOWN_EDGE = 3
    UNKNOWN_NODE = 4
    OFF_NETWORK = 5
    INVALID_COORDINATES = 6
    MISSING_ENDPOINT = 7


class ResolvedQueries(NamedTuple):
    origins: Candidates
    destinations: Candidates
    status: IntArray
    # True if `status` is final without a search: the query is invalid, or leads from a node to itself.
    is_final: BoolArray


class _ResolvedEnd(NamedTuple):
    candidates: Candidates
    # The node, where the query gives one, and otherwise -1.
    nodes: IntArray
    status: IntArray


def resolve_queries(snapper: Snapper, queries: pa.Table) -> ResolvedQueries:
    """Takes a table conformed to `QUERIES`."""
    bearings = np.full(queries.num_rows, np.nan)
    if POINT_COLUMNS.issubset(queries.schema.names):
        bearings = compute_trip_bearings(snapper.network, *(get_floats(queries, name) for name in COORDINATE_COLUMNS))
    origin, destination = (_resolve_end(snapper, queries, bearings, is_origin) for is_origin in (True, False))
    status = np.where(origin.status != QueryStatus.OK.value, origin.status, destination.status)
    is_same_node = (origin.nodes >= 0) & (origin.nodes == destination.nodes)
    origin.candidates.costs[is_same_node.repeat(np.diff(origin.candidates.offsets))] = np.inf
    is_final = is_same_node | (status != QueryStatus.OK.value)
    return ResolvedQueries(origin.candidates, destination.candidates, status, is_final)


def get_query_points(queries: pa.Table) -> tuple[FloatArray, FloatArray]:
    """The lon and lat of all origins, then of all destinations. NaN where an edge or a node takes precedence."""
    lon, lat = (
        np.append(get_floats(queries, f"origin_{axis}"), get_floats(queries, f"destination_{axis}"))
        for axis in ("lon", "lat")
    )
    for end_lon, prefix in zip(np.split(lon, 2), ("origin", "destination"), strict=True):
        for column in {f"{prefix}_edge", f"{prefix}_node"}.intersection(queries.schema.names):
            end_lon[queries[column].is_valid().to_numpy()] = np.nan
    return lon, lat


def check_query_coordinates(network: Network, queries: pa.Table, routes: pa.Table) -> None:
    """Raises CoordinateError if the points of `queries`, which gave `routes`, are offset, swapped or out of area."""
    if not POINT_COLUMNS.isdisjoint(queries.schema.names):
        snap_m = np.append(get_floats(routes, "origin_snap_m"), get_floats(routes, "destination_snap_m"))
        if not np.isfinite(snap_m).any() and "ok" in routes["status"].unique().to_pylist():
            return
        check_coordinates(network, *get_query_points(queries), snap_m, "The queries")


def get_edge_candidates(network: Network, edges: IntArray, *, is_origin: bool) -> Candidates:
    """One whole edge for each query. A restriction copy counts as its edge."""
    return Candidates.from_edges(Ragged(np.arange(len(edges) + 1), network.edge_rows[edges]), float(not is_origin))


def get_node_candidates(snapper: Snapper, nodes: IntArray, *, is_origin: bool) -> Candidates:
    """The edges that leave or enter each node. Those on which trips often began or ended cost less."""
    network = snapper.network
    edges = (network.outgoing_edges if is_origin else network.incoming_edges).take(nodes)
    edges = edges.filter_values(edges.values < network.edges.num_rows)
    costs = -_NODE_PRIOR_WEIGHT * snapper.get_log_endpoint_counts(edges.values, is_origin=is_origin)
    return Candidates.from_edges(edges, float(not is_origin), costs)


def _resolve_end(snapper: Snapper, queries: pa.Table, trip_bearings: FloatArray, is_origin: bool) -> _ResolvedEnd:
    """A row's edge takes precedence over its node, and its node over its point."""
    network, query_count, prefix = snapper.network, queries.num_rows, "origin" if is_origin else "destination"
    status = np.full(query_count, QueryStatus.MISSING_ENDPOINT, np.int8)
    nodes, column_names = np.full(query_count, -1, np.int32), queries.schema.names
    parts: list[tuple[IntArray, Candidates]] = []

    def assign_rows(column: str, error_status: QueryStatus) -> IntArray:
        """The unassigned rows with a value in `column`. They keep `error_status` unless they get candidates."""
        if column not in column_names:
            return np.zeros(0, np.int64)
        values, is_unassigned = queries[column], status == QueryStatus.MISSING_ENDPOINT.value
        rows = (is_unassigned & values.is_valid().to_numpy() if values.null_count else is_unassigned).nonzero()[0]
        status[rows] = error_status
        return rows

    if len(rows := assign_rows(f"{prefix}_edge", QueryStatus.UNKNOWN_EDGE)):
        edges = network.edge_ids.find_rows(queries[f"{prefix}_edge"])
        rows = rows[edges[rows] >= 0]
        status[rows] = QueryStatus.OK
        parts.append((rows, get_edge_candidates(network, edges[rows], is_origin=is_origin)))
    if len(rows := assign_rows(f"{prefix}_node", QueryStatus.UNKNOWN_NODE)):
        nodes[rows] = network.node_ids.find_rows(queries[f"{prefix}_node"])[rows]
        rows = rows[nodes[rows] >= 0]
        status[rows] = QueryStatus.OK
        parts.append((rows, get_node_candidates(snapper, nodes[rows], is_origin=is_origin)))
    if len(rows := assign_rows(f"{prefix}_lon", QueryStatus.INVALID_COORDINATES)):
        lon, lat, bearing = (get_floats(queries, f"{prefix}_{name}") for name in ("lon", "lat", "bearing"))
        rows = rows[is_valid_lon_lat(lon[rows], lat[rows])]
        points = Points.from_coordinates(lon[rows], lat[rows], bearing[rows])
        candidates, _ = snapper.snap(points, trip_bearings[rows], is_origin=is_origin)
        status[rows] = np.where(np.diff(candidates.offsets), QueryStatus.OK.value, QueryStatus.OFF_NETWORK.value)
        parts.append((rows, candidates))

    if len(parts) == 1 and len(parts[0][0]) == query_count:
        return _ResolvedEnd(parts[0][1], nodes, status)
    # List 0 is empty, for the rows without candidates.
    empty = Candidates.from_edges(Ragged(np.zeros(2, np.int64), np.zeros(0, np.int32)), 0.0)
    list_indices, list_count = np.zeros(query_count, np.int64), 1
    for rows, _ in parts:
        list_indices[rows], list_count = list_count + np.arange(len(rows)), list_count + len(rows)
    return _ResolvedEnd(Candidates.concatenate([empty, *(part for _, part in parts)]).take(list_indices), nodes, status)
