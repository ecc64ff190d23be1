"""`mobility routes recover`"""

import sys
from typing import Annotated

from typer import Option

from mobility.cli.options import (
    NETWORK_HELP,
    Address,
    Config,
    GeoTableOutput,
    ProfileOption,
    ReadFlags,
    Workers,
    expand_option_groups,
)
from mobility.cli.roads import load_roads, select_roads_path


@expand_option_groups()
def run_recovery(
    read_flags: ReadFlags,
    gps: Annotated[str, Option(description="CSV, Parquet, GPX, GeoJSON or JSON Lines: an id, time, lon and lat.")],
    out: GeoTableOutput,
    network: Annotated[str | None, Option(description=NETWORK_HELP)] = None,
    model: Annotated[
        str | None, Option(description="A route model, to match on its network with its learned costs.")
    ] = None,
    fixes: Annotated[
        str | None, Option(description="Also write each fix here, with its snapped position or why it was dropped.")
    ] = None,
    noise_m: Annotated[float | None, Option(description="The GPS error. Default: estimated for each trip.")] = None,
    max_gap_s: Annotated[float | None, Option(description="A longer gap ends a vehicle's trip. Default: 600.")] = None,
    stop_s: Annotated[float | None, Option(description="A longer stop ends a vehicle's trip. Default: 300.")] = None,
    profile: ProfileOption = None,
    config: Config = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Recover routes from GPS fixes by map matching."""
    network_path = select_roads_path(network, model)
    from mobility.cli.display import print_table
    from mobility.matching.matcher import Matcher
    from mobility.matching.settings import RecoverySettings
    from mobility.pipelines.recover import recover_routes
    from mobility.reports.recovery import build_summary_rows
    from mobility.runtime.session import ComputeOptions
    from mobility.storage.locations import Location

    settings = RecoverySettings().apply_config(config, {"noise_m": noise_m, "max_gap_s": max_gap_s, "stop_s": stop_s})
    gps_input = read_flags.build_input(gps)
    matcher = Matcher(load_roads(network_path, profile, is_model=model is not None), settings)
    counts, report_location = recover_routes(
        gps_input, matcher, out, ComputeOptions(address, workers), fixes_out=fixes, other_inputs=[network_path]
    )
    print_table(build_summary_rows(counts))
    print(f"Wrote {Location.from_path(out)}. Report: {report_location}")
    for warning in counts["warnings"]:
        print(f"Warning: {warning}", file=sys.stderr)
