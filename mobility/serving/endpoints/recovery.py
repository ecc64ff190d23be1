"""`/v1/recover`: `Matcher.match` over HTTP."""

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import IntArray
from mobility.matching.diagnostics.summary import RecoverySummary
from mobility.matching.matcher import Matcher
from mobility.matching.results import Recovery
from mobility.network.partial_routes import build_route_lines
from mobility.serving.endpoints.base import create_expansion_budget
from mobility.serving.endpoints.tables import TableEndpoint, append_lines
from mobility.serving.http.file_uploads import parse_file_upload
from mobility.serving.http.messages import FILE_SUFFIXES, ApiRequest, HttpError
from mobility.serving.http.table_requests import GPS_PARSER, ParsedRequest, RecoveryOptions
from mobility.serving.settings import RequestLimits
from mobility.tables.json_rows import to_json_rows


class RecoveryEndpoint(TableEndpoint[RecoveryOptions]):
    """An invalid fix has no position, so the matcher drops it and keeps its trip."""

    def __init__(self, matcher: Matcher, limits: RequestLimits) -> None:
        super().__init__(GPS_PARSER, limits)
        self.matcher = matcher

    def parse(self, request: ApiRequest) -> ParsedRequest[RecoveryOptions]:
        is_file = request.content_type in FILE_SUFFIXES
        parsed = parse_file_upload(self.parser, request, self.limits) if is_file else super().parse(request)
        parsed.expansion_budget = request.expansion_budget
        return parsed

    def can_merge(self, request: ParsedRequest[RecoveryOptions]) -> bool:
        """The matcher checks the coordinates of a table as a whole, and its overhead for each call is small."""
        return False

    def compute_results(self, requests: list[ParsedRequest[RecoveryOptions]]) -> tuple[pa.Table, list[int]]:
        (request,) = requests
        recovery = recover_within_budget(self.matcher, request.table, request.expansion_budget, self.limits)
        # Without a readable fix there are no coordinates to check, and `errors` already gives the cause.
        if request.table["lon"].null_count < request.table.num_rows:
            recovery.check_coordinates("The GPS table")
        if request.options.summary:
            summary = RecoverySummary.from_recovery(recovery, self.matcher)
            request.response_fields["summary"] = summary.compute_counts(self.matcher.network)
        if request.options.fixes:
            request.response_fields["fixes"] = to_json_rows(recovery.build_fix_table())
        routes = recovery.build_route_table()
        if request.options.geometry:
            routes = append_lines(routes, build_route_lines(self.matcher.network, routes))
        return routes, [len(routes)]


def recover_within_budget(matcher: Matcher, gps: pa.Table, budget: IntArray | None, limits: RequestLimits) -> Recovery:
    """Raises HttpError if matching exceeds `budget`, or without one the limit for a request."""
    budget = create_expansion_budget(limits) if budget is None else budget
    recovery = matcher.recover(gps, budget)
    if np.greater(*budget):
        raise HttpError(
            "TooBig",
            f"Matching these fixes exceeds the limit of {limits.match_expansions} link expansions. Fixes that lie far "
            "apart cost the most: check their order and trip ids, send fewer, or use `mobility routes recover`.",
            413,
        )
    return recovery
