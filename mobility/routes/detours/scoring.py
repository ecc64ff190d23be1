"""The table that `RouteModel.score` returns."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import FloatArray, IntArray, Ragged
from mobility.routes.calibration import calibrate_log_probs
from mobility.routes.detours.comparison import compare_routes
from mobility.routes.detours.percentiles import compute_detour_scores
from mobility.routes.travel_time.durations import estimate_driven_durations
from mobility.routes.travel_time.edge_times import get_timed_routes
from mobility.routes.travel_time.local_time import convert_to_local_time
from mobility.routes.trips import (
    TRAINING_STATUSES,
    RouteStatus,
    Trips,
    get_routes_schema,
    get_routes_time_zone,
    validate_routes,
)
from mobility.tables.columns import flatten_lists
from mobility.tables.conformance import TableSource, conform_table
from mobility.tables.zero_copy import StringDecoder

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel

_UNREACHABLE = len(RouteStatus)
_STATUS_NAMES = StringDecoder([*(status.name.lower() for status in RouteStatus), "unreachable"])


def score_routes(model: RouteModel, routes: TableSource) -> pa.Table:
    """One row for each route, in order. A route that does not fit the network gets a `status` that says why."""
    routes = conform_table(routes, get_routes_schema(model.network))
    validated = validate_routes(model.network, routes, 1)
    status = validated["status"].to_numpy().copy()
    rows, trips = np.flatnonzero(np.isin(status, TRAINING_STATUSES)), Trips.from_table(validated, TRAINING_STATUSES)
    trips = trips.shift_to(model.align_times(trips.start_s, get_routes_time_zone(routes.schema)))
    comparison = compare_routes(model, trips)
    status[rows] = np.select(
        [comparison.has_forbidden_turn, np.isnan(comparison.likely_length_m)],
        [RouteStatus.FORBIDDEN_TURN, _UNREACHABLE],
    )
    local_s = convert_to_local_time(trips.start_s, model.manifest.get("time_zone"))
    durations = estimate_driven_durations(model, get_timed_routes(trips), local_s)
    log_probs = calibrate_log_probs(model, trips.edges, comparison.log_probs)
    deviation_indices = np.full(len(status), -1, np.int32)
    deviation_indices[rows] = _map_to_input_indices(model, routes, rows, comparison.deviation_indices)

    def build_column(values: FloatArray) -> pa.Array:
        column = np.full(len(status), np.nan)
        column[rows] = values
        return pa.array(column, from_pandas=True)

    return pa.table(
        {
            "trip_id": routes["trip_id"],
            "status": _STATUS_NAMES.decode(status),
            "log_prob": build_column(np.where(comparison.has_forbidden_turn, np.nan, log_probs)),
            "duration_s": build_column(durations.median_s),
            "duration_p10_s": build_column(durations.p10_s),
            "duration_p90_s": build_column(durations.p90_s),
            "length_m": build_column(comparison.length_m),
            "likely_length_m": build_column(comparison.likely_length_m),
            "detour_score": build_column(compute_detour_scores(model.calibration, comparison)),
            "deviation_index": pa.array(deviation_indices, mask=deviation_indices < 0),
        }
    )


def _map_to_input_indices(model: RouteModel, routes: pa.Table, rows: IntArray, indices: IntArray) -> IntArray:
    """Validation drops consecutive repeats of an edge, which an index into the user's list must count."""
    offsets, edge_ids = flatten_lists(routes["edges"])
    edges = Ragged(offsets, model.network.edge_ids.find_rows(edge_ids)).take(rows)
    input_indices = np.arange(len(edges.values)) - edges.offsets[edges.row_indices]
    is_distinct = (np.diff(edges.values, prepend=-1) != 0) | (input_indices == 0)
    kept = Ragged(edges.offsets, input_indices).filter_values(is_distinct)
    return np.where(indices < 0, -1, kept.values[kept.offsets[:-1] + indices])
