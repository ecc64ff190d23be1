"""The base class of the endpoints that take a table and return a table."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.errors import InputError
from mobility.kernels.arrays import ObjectArray
from mobility.serving.endpoints.base import Endpoint, Job, catch_request_errors, iter_slices, run_job
from mobility.serving.http.arrow_codec import write_stream
from mobility.serving.http.json_codec import join_json_arrays
from mobility.serving.http.messages import ARROW_MEDIA_TYPE, ApiRequest, ApiResponse, HttpError, build_error_response
from mobility.serving.http.table_requests import ParsedRequest, TableOptions, TableParser
from mobility.serving.settings import RequestLimits
from mobility.tables.json_rows import Row, to_json, to_json_rows


class TableEndpoint[Options: TableOptions](Endpoint):
    """Conforms and checks each request separately, so no response depends on another request in its batch."""

    # Whether each item has one result that depends on no other item, so that a request can be computed in slices.
    is_row_wise = False

    def __init__(self, parser: TableParser[Options], limits: RequestLimits) -> None:
        self.parser, self.limits = parser, limits

    @abstractmethod
    def compute_results(self, requests: list[ParsedRequest[Options]]) -> tuple[pa.Table, list[int]]:
        """Returns the results of all `requests` in order, and each one's row count. May raise InputError.

        The requests have equal options, and their tables have equal schemas.
        """

    def parse(self, request: ApiRequest) -> ParsedRequest[Options]:
        """Raises HttpError or InputError if the request as a whole is invalid."""
        return self.parser.parse(request, self.limits)

    def can_merge(self, request: ParsedRequest[Options]) -> bool:
        """Whether `compute_results` may receive `request` together with others."""
        return True

    def check_results(self, table: pa.Table, results: pa.Table, rows: slice) -> None:
        """Receives one request's table, and its `rows` of `results`. Raises InputError to reject that request."""

    def restore_ids(self, rows: list[Row], request: ParsedRequest[Options]) -> None:
        """Gives the ids in some of a request's results the JSON types that its items had."""
        for name, ids in request.json_ids.items():
            if self.is_row_wise:
                for row, value in zip(rows, ids, strict=True):
                    row[name] = value
                continue
            ids_by_text = request.get_ids_by_text(name)
            for row in rows:
                if isinstance(row.get(name), str):
                    row[name] = ids_by_text.get(row[name], row[name])

    def create_job(self, request: ApiRequest) -> Job[ApiResponse]:
        parsed = self.parse(request)
        yield
        return (yield from self._respond(parsed, request.accept))

    def handle_batch(self, requests: Sequence[ApiRequest]) -> list[ApiResponse]:
        responses: dict[int, ApiResponse] = {}
        groups: dict[Hashable, dict[int, ParsedRequest[Options]]] = defaultdict(dict)
        for index, request in enumerate(requests):
            try:
                parsed = self.parse(request)
            except (HttpError, InputError) as error:
                responses[index] = build_error_response(error)
                continue
            if len(requests) > 1 and request.accept != ARROW_MEDIA_TYPE and self.can_merge(parsed):
                # Unlike the schema's own hash, its serialisation includes the time zones.
                groups[parsed.options.model_dump_json(), parsed.table.schema.serialize().to_pybytes()][index] = parsed
            else:
                groups[index][index] = parsed
        for group in groups.values():
            accept = requests[next(iter(group))].accept
            responses.update(zip(group, self._handle_group(list(group.values()), accept), strict=True))
        return [responses[index] for index in range(len(requests))]

    def _handle_group(self, requests: list[ParsedRequest[Options]], accept: str) -> list[ApiResponse]:
        if len(requests) == 1:
            return [run_job(catch_request_errors(self._respond(requests[0], accept)))]
        try:
            results, row_counts = self.compute_results(requests)
        except InputError:
            # The message may quote one client's data, so each request must get its own.
            return [self._handle_group([request], accept)[0] for request in requests]
        json_rows, responses = to_json_rows(results), []
        for request, (start, end) in zip(requests, pairwise([0, *accumulate(row_counts)]), strict=True):
            try:
                self.check_results(request.table, results, slice(start, end))
            except InputError as error:
                responses.append(build_error_response(error))
                continue
            self.restore_ids(rows := json_rows[start:end], request)
            responses.append(_build_json_response(rows, _count_row_statuses(rows), request))
        return responses

    def _respond(self, request: ParsedRequest[Options], accept: str) -> Job[ApiResponse]:
        results = yield from self._compute_in_slices(request)
        self.check_results(request.table, results, slice(None))
        if accept == ARROW_MEDIA_TYPE:
            return _build_arrow_response(results, request)
        arrays, status_counts = [], Counter[str]()
        for rows in iter_slices(results.num_rows):
            json_rows = to_json_rows(
                results if rows.stop - rows.start == results.num_rows else _copy_rows(results, rows)
            )
            self.restore_ids(json_rows, request.take_items(rows) if self.is_row_wise else request)
            arrays.append(to_json(json_rows))
            status_counts += _count_row_statuses(json_rows)
            yield
        return _build_json_response(join_json_arrays(arrays), status_counts, request)

    def _compute_in_slices(self, request: ParsedRequest[Options]) -> Job[pa.Table]:
        if not self.is_row_wise:
            return self.compute_results([request])[0]
        tables, size_bytes, limit = [], 0, self.limits.result_bytes
        for rows in iter_slices(request.table.num_rows):
            if size_bytes > limit:
                message = f"The first {rows.start} results exceed the limit of {limit} bytes. Send fewer items."
                raise HttpError("TooBig", message, 413)
            tables.append(self.compute_results([request.take_items(rows)])[0])
            size_bytes += tables[-1].get_total_buffer_size()
            yield
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables)


def concatenate_tables(requests: Sequence[ParsedRequest[Any]]) -> pa.Table:
    tables = [request.table for request in requests]
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables).combine_chunks()


def find_invalid_rows(requests: Sequence[ParsedRequest[Any]]) -> list[int]:
    """The rows of `concatenate_tables(requests)` that come from invalid items."""
    offsets = accumulate((request.table.num_rows for request in requests), initial=0)
    return [offset + row for request, offset in zip(requests, offsets, strict=False) for row in request.invalid_rows]


def mark_invalid_items(results: pa.Table, requests: Sequence[ParsedRequest[Any]]) -> pa.Table:
    """Sets `status` in the results, one for each item, of the invalid items."""
    if not (invalid_rows := find_invalid_rows(requests)):
        return results
    status = pc.if_else(pc.is_in(pa.arange(0, len(results)), pa.array(invalid_rows)), "invalid", results["status"])
    return results.set_column(results.column_names.index("status"), "status", status)


def append_lines(results: pa.Table, lines: ObjectArray) -> pa.Table:
    return results.append_column("geometry", pa.array(shapely.to_wkb(lines), pa.binary()))


def _copy_rows(table: pa.Table, rows: slice) -> pa.Table:
    """A slice would keep all the values of its list columns, and `to_json_rows` would convert those."""
    return pa.table([pa.concat_arrays(column.chunks) for column in table[rows].columns], schema=table.schema)


def _count_row_statuses(rows: list[Row]) -> Counter[str]:
    return Counter(row.get("status", "ok") for row in rows)


def _build_arrow_response(results: pa.Table, request: ParsedRequest[Any]) -> ApiResponse:
    statuses = results["status"].to_pylist() if "status" in results.column_names else ["ok"] * results.num_rows
    metadata = {name: to_json(value) for name, value in request.get_response_fields().items()}
    body = write_stream(results.replace_schema_metadata(metadata or None))
    return ApiResponse(200, body, ARROW_MEDIA_TYPE, Counter(statuses))


def _build_json_response(results: object, status_counts: Counter[str], request: ParsedRequest[Any]) -> ApiResponse:
    return ApiResponse(200, to_json({"results": results, **request.get_response_fields()}), status_counts=status_counts)
