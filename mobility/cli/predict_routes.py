"""`mobility routes predict`"""

from typing import Annotated, Literal

from typer import Option

from mobility.cli.observations import ObservationsOption
from mobility.cli.options import Address, FlagsOnlyConfig, GeoTableOutput, ReadFlags, Workers, expand_option_groups
from mobility.cli.route_arguments import ClosedEdgesOption, ModelArgument
from mobility.runtime.session import ComputeOptions


@expand_option_groups(exclude=("interval_s",))
def run_prediction(
    read_flags: ReadFlags,
    model: ModelArgument,
    queries: Annotated[
        str, Option(description="query_id, an origin and a destination (edge, node or lon/lat), and time.")
    ],
    out: GeoTableOutput,
    search: Annotated[
        Literal["exact", "greedy"], Option(description="Greedy search may not reach the destination.")
    ] = "exact",
    closed_edges: ClosedEdgesOption = None,
    observations: ObservationsOption = None,
    config: FlagsOnlyConfig = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Predict the most likely route for each query."""
    from mobility.pipelines.predict_routes import predict_routes
    from mobility.routes.trips import format_counts
    from mobility.storage.locations import Location

    status_counts = predict_routes(
        model,
        read_flags.build_input(queries),
        out,
        search,
        ComputeOptions(address, workers),
        read_flags.build_other_input(observations),
        closed_edges,
    )
    print(f"{status_counts.total():,} queries ({format_counts({'ok': 0, **status_counts})}): {Location.from_path(out)}")
