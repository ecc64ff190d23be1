"""`/v1/matrix`: `RouteModel.compute_matrix` over HTTP."""

import time

import numpy as np
import orjson
import pyarrow as pa

from mobility.kernels.arrays import FloatArray
from mobility.network.shortest_paths.many_to_many import LANE_COUNT
from mobility.routes.matrix.builder import MatrixBuilder, TravelMatrix
from mobility.routes.matrix.tables import prepare_matrix
from mobility.routes.travel_time.live_traffic import LiveTraffic
from mobility.serving.endpoints.base import Endpoint, Job, iter_slices
from mobility.serving.http.arrow_codec import write_stream
from mobility.serving.http.departures import Departure, parse_departure
from mobility.serving.http.json_codec import join_json_arrays
from mobility.serving.http.messages import ARROW_MEDIA_TYPE, ApiRequest, ApiResponse, HttpError
from mobility.serving.http.table_requests import POINT_PARSER
from mobility.serving.settings import RequestLimits
from mobility.tables.json_rows import to_json


class MatrixEndpoint(Endpoint):
    """An invalid point has no position, so its row or column is null."""

    def __init__(self, traffic: LiveTraffic, limits: RequestLimits) -> None:
        self.traffic, self.limits = traffic, limits

    def create_job(self, request: ApiRequest) -> Job[ApiResponse]:
        origins = POINT_PARSER.parse(request, self.limits)
        destinations, options = origins.second or origins, origins.options
        check_cell_count(origins.table.num_rows, destinations.table.num_rows, self.limits)
        departure = Departure() if options.time is None else parse_departure(str(options.time), options.read_options)
        model = self.traffic.get_model(departure.time_s, time.time(), departure.zone).close_edges(
            options.closed_edges or None
        )
        builder = prepare_matrix(model, origins.table, destinations.table, departure.get_model_time_s(model))
        matrix = yield from compute_matrix_in_slices(builder, origins.table.num_rows)

        fields = origins.get_response_fields()
        if origins.second and origins.second.errors:
            fields["destination_errors"] = origins.second.list_errors()
        if request.accept == ARROW_MEDIA_TYPE:
            indices = np.indices(matrix.duration_s.shape, np.int32).reshape(2, -1)
            columns = {"origin_index": indices[0], "destination_index": indices[1]}
            columns |= {name: pa.array(values.ravel(), from_pandas=True) for name, values in matrix._asdict().items()}
            table = pa.table(columns, metadata={name: to_json(value) for name, value in fields.items()})
            return ApiResponse(200, write_stream(table), ARROW_MEDIA_TYPE, {"ok": 1})
        for name, values in matrix._asdict().items():
            fields[name] = yield from encode_matrix(values)
        return ApiResponse(200, to_json(fields), status_counts={"ok": 1})


def check_cell_count(row_count: int, column_count: int, limits: RequestLimits, status_code: int = 413) -> None:
    if row_count * column_count > limits.matrix_cells or max(row_count, column_count) > limits.matrix_points:
        message = (
            f"The matrix has {row_count} by {column_count} points. The limits are {limits.matrix_points} on a side "
            f"and {limits.matrix_cells} cells."
        )
        raise HttpError("TooBig", message, status_code)


def compute_matrix_in_slices(builder: MatrixBuilder, row_count: int) -> Job[TravelMatrix]:
    parts = []
    for rows in iter_slices(row_count, LANE_COUNT):
        parts.append(builder.compute_rows(rows.start, rows.stop))
        yield
    return TravelMatrix(*map(np.concatenate, zip(*parts, strict=True)))


def encode_matrix(values: FloatArray) -> Job[orjson.Fragment]:
    """A list for each row, with null for NaN."""
    arrays = []
    for rows in iter_slices(len(values)):
        arrays.append(to_json(list(values[rows])))
        yield
    return join_json_arrays(arrays)
