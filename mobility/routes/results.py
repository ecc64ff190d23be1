"""Search results, and the table that `RouteModel.predict` returns."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import FloatArray, IntArray, concatenate_ragged
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.queries import QueryStatus, ResolvedQueries
from mobility.routes.search.algorithms import SearchOutcome
from mobility.routes.settings import SearchMethod
from mobility.routes.travel_time.durations import Durations
from mobility.tables.zero_copy import StringDecoder, pack_bitmap, take_ids, wrap_floats, wrap_lists

_STATUS_NAMES = StringDecoder([status.name.lower() for status in QueryStatus])
_STATUS_BY_OUTCOME = np.array(
    [QueryStatus.OK, QueryStatus.OK, QueryStatus.NOT_ARRIVED, QueryStatus.UNREACHABLE], np.int8
)
_METHOD_NAMES = StringDecoder(["exact", "greedy", "cheapest"])


class SearchResult(NamedTuple):
    """One item for each query. Snap distances are NaN where the query gives no point or has no route."""

    routes: PartialRoutes
    log_probs: FloatArray
    outcomes: IntArray
    origin_snap_m: FloatArray
    destination_snap_m: FloatArray

    def replace_rows(self, rows: IntArray, replacement: SearchResult) -> SearchResult:
        order = np.arange(len(self.outcomes))
        order[rows] = len(order) + np.arange(len(rows))
        old, new = ((*result.routes[1:], *result[1:]) for result in (self, replacement))
        start_fractions, end_fractions, *columns = (np.append(*pair)[order] for pair in zip(old, new, strict=True))
        edges = concatenate_ragged([self.routes.edges, replacement.routes.edges]).take(order)
        return SearchResult(PartialRoutes(edges, start_fractions, end_fractions), *columns)


def build_route_table(
    network: Network,
    query_ids: pa.ChunkedArray,
    queries: ResolvedQueries,
    result: SearchResult,
    durations: Durations,
    search: SearchMethod,
) -> pa.Table:
    routes = result.routes
    status = np.where(queries.is_final, queries.status, _STATUS_BY_OUTCOME[result.outcomes])
    has_route = (status == QueryStatus.OK.value) | (status == QueryStatus.NOT_ARRIVED.value)
    method = np.where(result.outcomes == SearchOutcome.CHEAPEST.value, np.int8(2), np.int8(search == "greedy"))
    method[~has_route] = -1
    route_validity, offset_validity = pack_bitmap(has_route), pack_bitmap(routes.edges.sizes > 0)
    quantile_validity = pack_bitmap(has_route & (durations.p10_s >= 0))
    start_offset_m, end_offset_m = routes.compute_offsets_m(network)
    columns = {
        "query_id": query_ids,
        "status": _STATUS_NAMES.decode(status),
        "edges": wrap_lists(routes.edges.offsets, take_ids(network.edge_ids.ids, routes.edges.values)),
        "length_m": wrap_floats(routes.sum_driven(network.length_m), route_validity),
        "duration_s": wrap_floats(durations.median_s, route_validity),
        "log_prob": wrap_floats(np.where(queries.is_final, 0, result.log_probs), route_validity),
        "method": _METHOD_NAMES.decode(method),
        "start_offset_m": wrap_floats(start_offset_m, offset_validity),
        "end_offset_m": wrap_floats(end_offset_m, offset_validity),
        "origin_snap_m": wrap_floats(result.origin_snap_m, pack_bitmap(result.origin_snap_m >= 0)),
        "destination_snap_m": wrap_floats(result.destination_snap_m, pack_bitmap(result.destination_snap_m >= 0)),
        "duration_p10_s": wrap_floats(durations.p10_s, quantile_validity),
        "duration_p90_s": wrap_floats(durations.p90_s, quantile_validity),
    }
    return pa.Table.from_arrays(list(columns.values()), list(columns))
