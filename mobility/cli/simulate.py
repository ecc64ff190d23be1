"""`mobility simulate ...`"""

from typing import Annotated

import typer
from typer import Option

from mobility.cli.options import NETWORK_HELP, Config, ProfileOption, Seed, TableOutput

app = typer.Typer(description="Generate simulated data.", no_args_is_help=True)


@app.command(name="routes")
def simulate_routes(
    network: Annotated[str, Option(description=NETWORK_HELP)],
    trips: Annotated[int, Option(ge=1, description="The number of trips.")],
    out: Annotated[str, Option(description="The output directory for routes.parquet and gps.parquet.")],
    trip_km: Annotated[float | None, Option(description="A typical trip's straight-line length.")] = None,
    gps_interval_s: Annotated[float | None, Option(description="Seconds between fixes. Default: 15.")] = None,
    gps_noise_m: Annotated[float | None, Option(description="Standard deviation of the GPS error. Default: 8.")] = None,
    profile: ProfileOption = None,
    seed: Seed = None,
    config: Config = None,
) -> None:
    """Simulate drivers with hidden preferences, popular areas and rush hours on any network."""
    from mobility.network.io import read_network
    from mobility.simulation.trips import SimulationSettings, write_simulation
    from mobility.storage.atomic_outputs import publish_directory
    from mobility.storage.locations import Location
    from mobility.tables.writers import check_not_overwriting_inputs

    flags = {"trips": trips, "trip_km": trip_km, "gps_interval_s": gps_interval_s, "gps_noise_m": gps_noise_m}
    settings = SimulationSettings().apply_config(config, {**flags, "seed": seed})
    road_network = read_network(network, profile=profile)
    check_not_overwriting_inputs(out, [network])
    with publish_directory(out) as staging_directory:
        fix_count = write_simulation(road_network, settings, staging_directory)
    print(f"{trips:,} simulated trips and their {fix_count:,} fixes: {Location.from_path(out)}")


@app.command(name="stays")
def simulate_stays(
    out: TableOutput,
    trips: Annotated[int, Option(ge=1, description="The number of trips, of about 5.4 stays each.")] = 10_000,
    cities: Annotated[int, Option(ge=2, description="The number of cities, which determines the geography.")] = 1000,
    seed: Annotated[
        int, Option(ge=0, le=10**6, description="Another seed gives other trips among the same cities.")
    ] = 0,
) -> None:
    """Simulate trips in Booking.com's columns."""
    from mobility.pipelines.outputs import open_job_output
    from mobility.runtime.session import ComputeOptions
    from mobility.simulation import stays
    from mobility.storage.locations import Location

    with open_job_output(out, "table", [], ComputeOptions("local")) as output:
        table = stays.simulate_stays(trips, cities, seed)
        output.write([table])
    print(f"Wrote {Location.from_path(out)}: {table.num_rows:,} simulated stays in {trips:,} trips.")
