"""`mobility routes migrate`"""

from typing import Annotated

from typer import Option

from mobility.cli.options import (
    Address,
    FlagsOnlyConfig,
    GeoTableOutput,
    ProfileOption,
    ReadFlags,
    Workers,
    expand_option_groups,
)
from mobility.runtime.session import ComputeOptions


@expand_option_groups(exclude=("interval_s",))
def run_migration(
    read_flags: ReadFlags,
    routes: Annotated[str, Option(description="Stored routes: driven, recovered or predicted.")],
    old_network: Annotated[str, Option("--from", description="The network, or the model, that the routes are of.")],
    new_network: Annotated[str, Option("--to", description="The new network, or a model that has it.")],
    out: GeoTableOutput,
    profile: ProfileOption = None,
    config: FlagsOnlyConfig = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Move stored routes to a new version of their network."""
    from mobility.pipelines.migrate_routes import write_migrated_routes
    from mobility.routes.trips import format_counts
    from mobility.storage.locations import Location

    compute = ComputeOptions(address, workers)
    counts = write_migrated_routes(read_flags.build_input(routes), old_network, new_network, out, compute, profile)
    print(f"{counts.total():,} routes ({format_counts({'ok': 0, **counts})}): {Location.from_path(out)}")
