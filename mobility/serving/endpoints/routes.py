"""`/v1/routes`: `RouteModel.predict` over HTTP."""

import time
from dataclasses import replace

import pyarrow as pa

from mobility.network.partial_routes import build_route_lines
from mobility.routes.queries import check_query_coordinates
from mobility.routes.travel_time.live_traffic import LiveTraffic
from mobility.serving.endpoints.tables import TableEndpoint, append_lines, concatenate_tables, mark_invalid_items
from mobility.serving.http.table_requests import (
    QUERY_PARSER,
    ParsedRequest,
    RouteQueryOptions,
)
from mobility.serving.settings import RequestLimits


class RoutesEndpoint(TableEndpoint[RouteQueryOptions]):
    is_row_wise = True

    def __init__(self, traffic: LiveTraffic, limits: RequestLimits) -> None:
        super().__init__(replace(QUERY_PARSER, schema=traffic.model.query_schema), limits)
        self.model, self.traffic = traffic.model, traffic

    def compute_results(self, requests: list[ParsedRequest[RouteQueryOptions]]) -> tuple[pa.Table, list[int]]:
        table, options = concatenate_tables(requests), requests[0].options
        routes = self.traffic.predict_unchecked(
            table, time.time(), search=options.search, closed_edges=options.closed_edges or None
        )
        routes = mark_invalid_items(routes, requests)
        routes = append_lines(routes, build_route_lines(self.model.network, routes)) if options.geometry else routes
        return routes, [request.table.num_rows for request in requests]

    def check_results(self, table: pa.Table, results: pa.Table, rows: slice) -> None:
        check_query_coordinates(self.model.network, table, results[rows])
