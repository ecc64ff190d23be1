"""`mobility routes train`"""

from typing import Annotated, Literal

from typer import Option

from mobility.cli.options import NETWORK_HELP, ProfileOption, ReadFlags, TrainingFlags, expand_option_groups
from mobility.errors import InputError


@expand_option_groups()
def run_training(
    read_flags: ReadFlags,
    training_flags: TrainingFlags,
    network: Annotated[str, Option(description=NETWORK_HELP)],
    out: Annotated[str, Option(description="The model's directory.")],
    routes: Annotated[str | None, Option(description="Driven routes: trip_id, edges, and times if known.")] = None,
    gps: Annotated[str | None, Option(description="GPS to match and learn from, instead of --routes.")] = None,
    valid: Annotated[str | None, Option(description="Validation routes. Default: split 60/20/20 by time.")] = None,
    preset: Annotated[Literal["default", "paper"], Option(description="`paper` is NeuroMLR as published.")] = "default",
    gcn: Annotated[bool | None, Option(description="Pass node vectors through the GCN. Default: on.")] = None,
    lipschitz: Annotated[
        bool | None, Option(description="Describe nodes by distances to anchors. Default: on.")
    ] = None,
    traffic: Annotated[bool | None, Option(description="Use the traffic before departure. Default: on.")] = None,
    profile: ProfileOption = None,
) -> None:
    """Train a route model."""
    from mobility.cli.display import print_table
    from mobility.pipelines.train_routes import train_routes
    from mobility.reports.routes import build_comparison_rows
    from mobility.routes.settings import PRESETS
    from mobility.storage.locations import Location

    trips_path = routes or gps
    if not trips_path or (routes and gps):
        raise InputError("Give either --routes or --gps.")
    flags = {"gcn": gcn, "lipschitz": lipschitz, "traffic": traffic}
    settings = training_flags.build_settings(PRESETS[preset], flags)
    compute = training_flags.compute
    valid_input = read_flags.build_other_input(valid) if gps else read_flags.build_optional_input(valid)
    model = train_routes(
        network,
        read_flags.build_input(trips_path),
        out,
        settings,
        compute,
        from_gps=bool(gps),
        valid_path=valid_input,
        profile=profile,
    )
    if "test" in model.manifest["metrics"]:
        print("On the test trips, before the model learned from them:")
        print_table(build_comparison_rows(model.manifest["metrics"]["test"]))
    print(f"Model: {Location.from_path(out)}")
