"""`mobility routes aggregate`"""

import sys
from typing import Annotated, Literal

from typer import Option

from mobility.cli.options import NETWORK_HELP, Address, Config, ProfileOption, ReadFlags, Workers, expand_option_groups
from mobility.cli.roads import load_roads, select_roads_path
from mobility.runtime.session import ComputeOptions


@expand_option_groups(exclude=("interval_s",))
def run_aggregation(
    read_flags: ReadFlags,
    routes: Annotated[str, Option(description="Driven routes: trip_id, edges, and vehicle_id and times if known.")],
    out: Annotated[str, Option(description="The directory for edges.parquet, flows.parquet and summary.json.")],
    network: Annotated[str | None, Option(description=NETWORK_HELP)] = None,
    model: Annotated[str | None, Option(description="A route model, for its network and its edge times.")] = None,
    min_vehicles: Annotated[int | None, Option(description="Leave out rows of fewer vehicles. Default: 5.")] = None,
    period: Annotated[
        Literal["hour_of_day", "hour_of_week", "hour"] | None,
        Option(description="What `hour` counts. Default: hour_of_day."),
    ] = None,
    h3_resolution: Annotated[int | None, Option(description="Of the flows' cells. Default: 8.")] = None,
    profile: ProfileOption = None,
    config: Config = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Write volumes and speeds by edge and hour, and origin-destination flows, as GeoParquet."""
    path = select_roads_path(network, model)
    from mobility.pipelines.aggregate_routes import write_aggregates
    from mobility.routes.aggregation.settings import AggregationSettings
    from mobility.routes.trips import format_counts
    from mobility.storage.locations import Location

    flags = {"min_vehicles": min_vehicles, "period": period, "h3_resolution": h3_resolution}
    settings = AggregationSettings().apply_config(config, flags)
    source = load_roads(path, profile, is_model=model is not None)
    compute = ComputeOptions(address, workers)
    summary = write_aggregates(source, read_flags.build_input(routes), out, settings, compute, [path])
    print(f"Routes: {format_counts(summary['routes'])}")
    for name in ("edges", "flows"):
        print(
            f"{Location.from_path(out) / f'{name}.parquet'}: {summary[name]['rows']:,} rows, without "
            f"{summary[name]['suppressed_rows']:,} of fewer than {settings.min_vehicles} vehicles"
        )
    if summary["vehicles_identified_by"] == "trip_id" and settings.min_vehicles > 1:
        print("Warning: the routes have no `vehicle_id`, so each trip counted as a vehicle.", file=sys.stderr)
