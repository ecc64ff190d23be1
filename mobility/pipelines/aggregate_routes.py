"""`routes aggregate`"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from mobility.network.graph import Network
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.routes.aggregation.settings import AggregationSettings
from mobility.routes.aggregation.sums import AggregateSums, get_vehicle_column, sum_routes
from mobility.routes.aggregation.tables import (
    build_aggregates,
    build_edge_lines,
    build_flow_lines,
    create_context,
    get_aggregation_schema,
    get_network,
)
from mobility.routes.model import RouteModel
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.locations import PathLike
from mobility.tables.source import Source
from mobility.tables.writers import Output

_PARTITION_ROWS = 50_000
_WRITE_ROWS = 200_000


def write_aggregates(
    network: Network | RouteModel,
    routes_path: PathLike,
    out: PathLike,
    settings: AggregationSettings,
    compute: ComputeOptions,
    other_inputs: Sequence[PathLike] = (),
) -> dict[str, Any]:
    """Writes edges.parquet, flows.parquet and summary.json to the directory `out`, and returns the summary."""
    with open_job_output(out, "report", [routes_path, *other_inputs], compute) as output:
        source = Source.open(routes_path, get_aggregation_schema(get_network(network)))
        save_bad_rows_when_read(output, source)
        context = create_context(network, source.types, settings)
        with open_executor(compute, Workload.ROUTE_PREDICTION, source.row_count, output.step_cache) as executor:
            keys = [get_vehicle_column(source.types)]
            partitions = executor.load_groups(source, keys, sum_routes, context, _PARTITION_ROWS)
            sums = partitions.reduce(_get_sums, None, AggregateSums.merge)
        edges, flows, summary = build_aggregates(context, sums, source.types, source.name)
        for name, table, build_lines in (
            ("edges.parquet", edges, partial(build_edge_lines, context.network)),
            ("flows.parquet", flows, build_flow_lines),
        ):
            slices = (table.slice(start, _WRITE_ROWS) for start in range(0, max(table.num_rows, 1), _WRITE_ROWS))
            Output(output.path / name, output.target / name).write(slices, build_lines)
        (output.path / "summary.json").write_text(json.dumps(summary, indent=1))
    return summary


def _get_sums(_: None, sums: AggregateSums) -> AggregateSums:
    return sums
