"""`mobility routes score`"""

from typing import Annotated

from typer import Option

from mobility.cli.observations import ObservationsOption
from mobility.cli.options import Address, FlagsOnlyConfig, ReadFlags, TableOutput, Workers, expand_option_groups
from mobility.cli.route_arguments import ModelArgument
from mobility.runtime.session import ComputeOptions


@expand_option_groups(exclude=("interval_s",))
def run_scoring(
    read_flags: ReadFlags,
    model: ModelArgument,
    routes: Annotated[str, Option(description="Driven routes: trip_id, edges, and start_time if known.")],
    out: TableOutput,
    observations: ObservationsOption = None,
    config: FlagsOnlyConfig = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Score driven routes: their likelihood, their expected duration, and how much of a detour each is."""
    from mobility.pipelines.score_routes import write_route_scores
    from mobility.routes.trips import format_counts
    from mobility.storage.locations import Location

    inputs = read_flags.build_input(routes), read_flags.build_optional_input(observations)
    status_counts = write_route_scores(model, inputs[0], out, ComputeOptions(address, workers), inputs[1])
    print(f"{status_counts.total():,} routes ({format_counts({'ok': 0, **status_counts})}): {Location.from_path(out)}")
