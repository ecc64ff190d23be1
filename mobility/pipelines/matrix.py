"""`routes matrix`"""

from collections.abc import Callable
from itertools import batched
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mobility.errors import EmptyResultError
from mobility.execution.partitions import Broadcast
from mobility.pipelines.closures import apply_closed_edges
from mobility.pipelines.observations import read_observations
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.routes.matrix.builder import MatrixBuilder
from mobility.routes.matrix.tables import POINTS, convert_departure, prepare_matrix
from mobility.routes.model import RouteModel
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import PathLike
from mobility.tables.options import DEFAULT_OPTIONS, ReadOptions
from mobility.tables.source import Source

# Computing and encoding this many cells takes about as long as one query.
_CELLS_PER_QUERY = 300
_TASKS_PER_WORKER = 4


class MatrixCounts(NamedTuple):
    origin_count: int
    destination_count: int
    no_route_count: int


class _MatrixJob(NamedTuple):
    builder: MatrixBuilder
    origin_ids: pa.Array
    destination_ids: pa.Array
    encode: Callable[[pa.Table], object]


def write_matrix(
    model_path: PathLike,
    origins_path: PathLike,
    destinations_path: PathLike | None,
    out: PathLike,
    compute: ComputeOptions,
    *,
    time: str | None = None,
    time_options: ReadOptions = DEFAULT_OPTIONS,
    closed_edges_path: PathLike | None = None,
    observations_path: PathLike | None = None,
) -> MatrixCounts:
    """Writes a row for each pair, by origin and then by destination.

    Raises an InputError, and keeps the previous output, if the points fail the coordinate checks or none has a route.
    """
    inputs = [model_path, origins_path, destinations_path, closed_edges_path, observations_path]
    with open_job_output(out, "table", inputs, compute) as output:
        model = apply_closed_edges(RouteModel.load(model_path), closed_edges_path)
        time_s = convert_departure(model, time, time_options)
        sources = [Source.open(path, POINTS) for path in (origins_path, destinations_path) if path is not None]
        save_bad_rows_when_read(output, *sources)
        tables = [source.read() for source in sources]
        origins, destinations = tables[0], tables[-1]
        cell_count, no_route_count = len(origins) * len(destinations), 0
        with (
            open_executor(compute, Workload.ROUTE_PREDICTION, cell_count // _CELLS_PER_QUERY) as executor,
            output.open_writer() as append,
        ):
            model = read_observations(model, observations_path, executor)
            builder = prepare_matrix(model, origins, destinations, time_s)
            job = executor.broadcast(
                _MatrixJob(builder, _get_ids(origins), _get_ids(destinations), output.create_encoder())
            )
            for slices in batched(builder.list_slices(), _TASKS_PER_WORKER * executor.parallelism, strict=False):
                for chunk, null_count in executor.map_tasks(_compute_slice, job, slices):
                    append(chunk)
                    no_route_count += null_count
            if no_route_count == cell_count:
                raise EmptyResultError(f"{sources[0].name}: none of the {cell_count:,} pairs of points has a route.")
    return MatrixCounts(len(origins), len(destinations), no_route_count)


def _get_ids(points: pa.Table) -> pa.Array:
    """`point_id`, or else the row's number from 0."""
    return (
        points["point_id"].combine_chunks() if "point_id" in points.column_names else pa.array(np.arange(len(points)))
    )


def _compute_slice(shared: Broadcast[_MatrixJob], bounds: tuple[int, int]) -> tuple[object, int]:
    """The encoded rows, and how many have no route."""
    job = shared.get()
    matrix = job.builder.compute_rows(*bounds)
    rows, columns = np.indices(matrix.length_m.shape).reshape(2, -1)
    ids = {"origin_id": job.origin_ids.take(bounds[0] + rows), "destination_id": job.destination_ids.take(columns)}
    table = pa.table(
        ids | {name: pa.array(cells.ravel(), from_pandas=True) for name, cells in matrix._asdict().items()}
    )
    return job.encode(table), table["length_m"].null_count
