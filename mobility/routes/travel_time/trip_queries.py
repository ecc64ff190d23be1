"""The routes that a model predicts for driven trips from their ends alone."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import FloatArray, concatenate_ragged
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.queries import get_edge_candidates
from mobility.routes.results import SearchResult
from mobility.routes.travel_time.edge_times import get_timed_routes
from mobility.routes.trips import COORDINATE_COLUMNS, Trips
from mobility.tables.columns import get_floats

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel


class QueryRoutes(NamedTuple):
    """The route is empty where the query has none. Log-probabilities are uncalibrated."""

    routes: PartialRoutes
    log_probs: FloatArray


def search_between_ends(model: RouteModel, routes: PartialRoutes, time_s: FloatArray) -> SearchResult:
    """The likeliest routes between the positions at which `routes` start and end."""
    origins = get_edge_candidates(model.network, routes.edges.first_values, is_origin=True)
    destinations = get_edge_candidates(model.network, routes.edges.last_values, is_origin=False)
    return model.search(
        origins._replace(fractions=routes.start_fractions),
        destinations._replace(fractions=routes.end_fractions),
        time_s,
    )


def predict_trip_routes(model: RouteModel, trips: Trips) -> QueryRoutes:
    """From the first and last GPS fix where a trip has them, and otherwise from its positions on its end edges."""
    network, has_points = model.network, trips.has_coordinates
    edge_rows, point_rows = np.flatnonzero(~has_points), np.flatnonzero(has_points)
    result = search_between_ends(model, get_timed_routes(trips.take(edge_rows)), trips.start_s[edge_rows])
    if not len(point_rows):
        return QueryRoutes(result.routes, result.log_probs)
    points = dict(zip(COORDINATE_COLUMNS, trips.coordinates[point_rows].T, strict=True))
    queries = pa.table({"query_id": point_rows, **points, "time": trips.start_s[point_rows]})
    table = model.replace_components(calibration=None).predict_unchecked(queries)
    parts, order = (
        (result.routes, PartialRoutes.from_table(network, table)),
        np.argsort(np.append(edge_rows, point_rows)),
    )
    routes = PartialRoutes(
        concatenate_ragged([part.edges for part in parts]),
        np.concatenate([part.start_fractions for part in parts]),
        np.concatenate([part.end_fractions for part in parts]),
    )
    return QueryRoutes(routes.take(order), np.append(result.log_probs, get_floats(table, "log_prob"))[order])
