"""`mobility routes matrix`"""

from dataclasses import replace
from typing import Annotated

from typer import Option

from mobility.cli.observations import ObservationsOption
from mobility.cli.options import Address, FlagsOnlyConfig, ReadFlags, TableOutput, Workers, expand_option_groups
from mobility.cli.route_arguments import ClosedEdgesOption, ModelArgument
from mobility.runtime.session import ComputeOptions


@expand_option_groups(exclude=("interval_s",))
def run_matrix(
    read_flags: ReadFlags,
    model: ModelArgument,
    origins: Annotated[str, Option(description="Points: lon, lat, and point_id if known.")],
    out: TableOutput,
    destinations: Annotated[str | None, Option(description="Points, like --origins. Default: the origins.")] = None,
    time: Annotated[
        str | None, Option(description="The departure, such as 2024-05-06T08:30+01:00. Default: a typical time.")
    ] = None,
    closed_edges: ClosedEdgesOption = None,
    observations: ObservationsOption = None,
    config: FlagsOnlyConfig = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Compute the travel time and length from each origin to each destination."""
    from mobility.pipelines.matrix import write_matrix
    from mobility.storage.locations import Location

    origins_input = read_flags.build_input(origins)
    counts = write_matrix(
        model,
        origins_input,
        read_flags.build_optional_input(destinations),
        out,
        ComputeOptions(address, workers),
        time=time,
        time_options=replace(origins_input.options, mapping=(), header=()),
        closed_edges_path=closed_edges,
        observations_path=read_flags.build_other_input(observations),
    )
    print(
        f"{counts.origin_count:,} origins by {counts.destination_count:,} destinations "
        f"({counts.no_route_count:,} pairs without a route): {Location.from_path(out)}"
    )
