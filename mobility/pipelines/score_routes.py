"""`routes score`"""

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa

from mobility.errors import EmptyResultError
from mobility.pipelines.observations import read_observations
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.progress import report_progress
from mobility.routes.model import RouteModel
from mobility.routes.trips import format_counts, get_routes_schema
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import PathLike
from mobility.tables.source import Source

_BATCH_ROWS = 20_000


def write_route_scores(
    model_path: PathLike,
    routes_path: PathLike,
    out: PathLike,
    compute: ComputeOptions,
    observations_path: PathLike | None = None,
) -> Counter[str]:
    """Writes a row for each route, in order, and returns how many got each status.

    Raises an InputError, and keeps the previous output, if no route fits the model's network.
    """
    status_counts = Counter[str]()
    with open_job_output(out, "table", [model_path, routes_path, observations_path], compute) as output:
        model = RouteModel.load(model_path)
        source = Source.open(routes_path, get_routes_schema(model.network))
        save_bad_rows_when_read(output, source)
        with open_executor(compute, Workload.ROUTE_EVALUATION, source.row_count, output.step_cache) as executor:
            model = read_observations(model, observations_path, executor)
            tables = executor.map_batches(source, RouteModel.score, model, _BATCH_ROWS)
            tables = report_progress(tables, "Routes scored", source.row_count)
            output.write(_count_statuses(tables, source.name, status_counts))
    return status_counts


def _count_statuses(tables: Iterable[pa.Table], source_name: str, status_counts: Counter[str]) -> Iterator[pa.Table]:
    for table in tables:
        status_counts.update({row["values"]: row["counts"] for row in table["status"].value_counts().to_pylist()})
        yield table
    if not any(status_counts[status] for status in ("ok", "forbidden_turn", "unreachable")):
        raise EmptyResultError(
            f"{source_name}: no route fits the model's network ({format_counts({'ok': 0, **status_counts})}). "
            "`edges` must list its edge ids, not node ids, in driving order."
        )
