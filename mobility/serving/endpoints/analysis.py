"""`/v1/score` and `/v1/aggregate`: `RouteModel.score` and `aggregate_routes` over HTTP."""

from dataclasses import replace

import pyarrow as pa

from mobility.routes.aggregation.settings import AggregationSettings
from mobility.routes.aggregation.tables import (
    aggregate_routes,
    build_edge_lines,
    build_flow_lines,
    get_aggregation_schema,
)
from mobility.routes.model import RouteModel
from mobility.routes.trips import get_routes_schema
from mobility.serving.endpoints.tables import TableEndpoint, append_lines, concatenate_tables, mark_invalid_items
from mobility.serving.http.table_requests import (
    AGGREGATION_PARSER,
    ROUTE_PARSER,
    AggregationOptions,
    ParsedRequest,
    TableOptions,
)
from mobility.serving.settings import RequestLimits


class ScoreEndpoint(TableEndpoint[TableOptions]):
    is_row_wise = True

    def __init__(self, model: RouteModel, limits: RequestLimits) -> None:
        super().__init__(replace(ROUTE_PARSER, schema=get_routes_schema(model.network)), limits)
        self.model = model

    def compute_results(self, requests: list[ParsedRequest[TableOptions]]) -> tuple[pa.Table, list[int]]:
        scores = mark_invalid_items(self.model.score(concatenate_tables(requests)), requests)
        return scores, [request.table.num_rows for request in requests]


class AggregationEndpoint(TableEndpoint[AggregationOptions]):
    def __init__(self, model: RouteModel, limits: RequestLimits) -> None:
        super().__init__(replace(AGGREGATION_PARSER, schema=get_aggregation_schema(model.network)), limits)
        self.model = model

    def can_merge(self, request: ParsedRequest[AggregationOptions]) -> bool:
        return False

    def compute_results(self, requests: list[ParsedRequest[AggregationOptions]]) -> tuple[pa.Table, list[int]]:
        (request,) = requests
        options = request.options
        settings = AggregationSettings(**options.model_dump(include=set(AggregationSettings.model_fields)))
        aggregates = aggregate_routes(self.model, request.table, settings)
        request.response_fields["summary"] = aggregates.summary
        table = getattr(aggregates, options.table)
        if options.geometry:
            is_edges = options.table == "edges"
            table = append_lines(
                table, build_edge_lines(self.model.network, table) if is_edges else build_flow_lines(table)
            )
        return table, [table.num_rows]
