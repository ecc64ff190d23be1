"""`routes predict`"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from mobility.errors import EmptyResultError
from mobility.network.coordinate_checks import CoordinateSample
from mobility.network.graph import Network
from mobility.network.partial_routes import build_route_lines
from mobility.pipelines.closures import apply_closed_edges
from mobility.pipelines.observations import read_observations
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.progress import report_progress
from mobility.routes.model import RouteModel
from mobility.routes.queries import get_query_points
from mobility.routes.settings import SearchMethod
from mobility.routes.trips import format_counts
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import PathLike
from mobility.tables.source import Source

_BATCH_ROWS = 20_000
_POINT_COLUMNS = ["origin_lon", "destination_lon", "origin_lat", "destination_lat"]


def predict_routes(
    model_path: PathLike,
    queries_path: PathLike,
    out: PathLike,
    search: SearchMethod,
    compute: ComputeOptions,
    observations_path: PathLike | None = None,
    closed_edges_path: PathLike | None = None,
) -> Counter[str]:
    """Writes a row for each query, in order, and returns how many got each status.

    Raises an InputError, and keeps the previous output, if the points fail the coordinate checks or none has a route.
    """
    status_counts = Counter[str]()
    with open_job_output(
        out, "table", [model_path, queries_path, observations_path, closed_edges_path], compute
    ) as output:
        model = apply_closed_edges(RouteModel.load(model_path), closed_edges_path)
        source = Source.open(queries_path, model.query_schema)
        save_bad_rows_when_read(output, source)
        with open_executor(compute, Workload.ROUTE_PREDICTION, source.row_count, output.step_cache) as executor:
            model = read_observations(model, observations_path, executor)
            tables = executor.map_batches(source, partial(_predict_batch, search=search), model, _BATCH_ROWS)
            tables = report_progress(tables, "Queries answered", source.row_count)
            checked_tables = _check_batches(tables, model.network, source.name, status_counts)
            output.write(checked_tables, partial(build_route_lines, model.network))
    return status_counts


def _predict_batch(model: RouteModel, queries: pa.Table, search: SearchMethod) -> pa.Table:
    """The routes, with `_POINT_COLUMNS` appended for the coordinate checks, which cover the whole job."""
    routes = model.predict_unchecked(queries, search=search)
    for name, values in zip(_POINT_COLUMNS, np.reshape(get_query_points(queries), (4, -1)), strict=True):
        routes = routes.append_column(name, pa.array(values))
    return routes


def _check_batches(
    tables: Iterable[pa.Table], network: Network, source_name: str, status_counts: Counter[str]
) -> Iterator[pa.Table]:
    sample = CoordinateSample.from_points(network, np.zeros(0), np.zeros(0))
    for table in tables:
        status_counts.update({row["values"]: row["counts"] for row in table["status"].value_counts().to_pylist()})
        lon, lat = np.reshape([table[name].to_numpy() for name in _POINT_COLUMNS], (2, -1))
        sample = sample.merge(CoordinateSample.from_points(network, lon, lat))
        yield table.drop_columns(_POINT_COLUMNS)
    has_results = status_counts["ok"] + status_counts["not_arrived"] > 0
    if sample.point_count:
        sample.check(network, source_name, has_results=has_results)
    if not has_results:
        raise EmptyResultError(f"{source_name}: no query has a route ({format_counts({'ok': 0, **status_counts})}).")
