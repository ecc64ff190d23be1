"""`mobility routes evaluate`"""

import sys
from typing import Annotated

from typer import Exit, Option

from mobility.cli.observations import ObservationsOption
from mobility.cli.options import Address, FlagsOnlyConfig, ReadFlags, Workers, expand_option_groups
from mobility.cli.route_arguments import ModelArgument
from mobility.errors import InputError
from mobility.runtime.session import ComputeOptions

# 1 and 2 mean that the command could not run.
_WORSE_EXIT_CODE = 3


@expand_option_groups()
def run_evaluation(
    read_flags: ReadFlags,
    model: ModelArgument,
    out: Annotated[str, Option(description="The directory for metrics.json and report.html.")],
    routes: Annotated[str | None, Option(description="Driven routes that the model has not seen.")] = None,
    gps: Annotated[
        str | None, Option(description="Dense GPS: score recovery instead, against --routes if given.")
    ] = None,
    intervals: Annotated[
        str | None, Option(description="With --gps, seconds between kept fixes, such as 60,120,240.")
    ] = None,
    observations: ObservationsOption = None,
    baseline: Annotated[
        str | None, Option(description="An older model to compare with, on this or another version of the network.")
    ] = None,
    fail_if_worse: Annotated[
        bool,
        Option("--fail-if-worse", description=f"Exit with {_WORSE_EXIT_CODE} if the baseline is significantly better."),
    ] = False,
    tolerance: Annotated[float, Option(ge=0, description="The loss of F1 that --fail-if-worse accepts.")] = 0.0,
    config: FlagsOnlyConfig = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Compare a model's routes with baselines, or score its recovery of downsampled GPS."""
    from mobility.cli.display import print_table
    from mobility.pipelines.evaluate_routes import evaluate_recovery, evaluate_routes
    from mobility.reports.routes import (
        build_baseline_rows,
        build_comparison_rows,
        describe_baseline,
        describe_leakage,
        describe_scored_routes,
    )
    from mobility.reports.travel_times import build_traffic_rows, build_travel_time_rows
    from mobility.storage.locations import Location

    if (fail_if_worse and baseline is None) or (tolerance and not fail_if_worse):
        raise InputError("--tolerance needs --fail-if-worse, which needs --baseline.")
    if gps is not None and (baseline is not None or observations is not None):
        raise InputError("--baseline and --observations apply to predicted routes. Give them without --gps.")
    is_worse = False
    if gps is not None:
        try:
            intervals_s = None if intervals is None else [float(interval) for interval in intervals.split(",")]
        except ValueError:
            raise InputError(f"Invalid --intervals {intervals!r}: expected seconds, such as 60,120,240.") from None
        print_table(
            evaluate_recovery(
                model, read_flags.build_input(gps), read_flags.build_other_input(routes), intervals_s, out
            )
        )
    elif routes is None or intervals is not None:
        raise InputError("Give --routes to score predicted routes, or --gps (and --intervals) to score recovery.")
    else:
        metrics = evaluate_routes(
            model,
            read_flags.build_input(routes),
            out,
            ComputeOptions(address, workers),
            baseline_path=baseline,
            observations_path=read_flags.build_optional_input(observations),
        )
        print(describe_scored_routes(metrics))
        print_table(build_comparison_rows(metrics["methods"]))
        for rows in filter(None, (build_travel_time_rows(metrics), build_traffic_rows(metrics))):
            print_table(rows)
        if warning := describe_leakage(metrics):
            print(warning)
        if baseline is not None:
            print(describe_baseline(metrics["baseline"]))
            print_table(build_baseline_rows(metrics["baseline"]))
            is_worse = any(each["difference_high"] < -tolerance for each in metrics["baseline"]["comparisons"].values())
    print(f"Report: {Location.from_path(out) / 'report.html'}")
    if fail_if_worse and is_worse:
        print(f"The model is worse than the baseline by more than {tolerance:g} F1.", file=sys.stderr)
        raise Exit(_WORSE_EXIT_CODE)
