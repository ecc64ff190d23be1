"""`mobility routes update`"""

from typing import Annotated

from typer import Option

from mobility.cli.options import Address, FlagsOnlyConfig, Gpus, ReadFlags, Workers, expand_option_groups
from mobility.cli.route_arguments import ModelArgument
from mobility.runtime.session import ComputeOptions


@expand_option_groups()
def run_update(
    read_flags: ReadFlags,
    model: ModelArgument,
    out: Annotated[str, Option(description="The new model's directory.")],
    network: Annotated[str | None, Option(description="A new version of the model's road network.")] = None,
    routes: Annotated[str | None, Option(description="New driven routes, on --network if that is given.")] = None,
    gps: Annotated[str | None, Option(description="New GPS to match and learn from, instead of --routes.")] = None,
    half_life_days: Annotated[
        float | None, Option(description="The time in which earlier trips lose half their weight. Default: 180.")
    ] = None,
    config: FlagsOnlyConfig = None,
    workers: Workers = None,
    gpus: Gpus = None,
    address: Address = None,
) -> None:
    """Move a model to a changed map, train it further on new trips, or both."""
    from mobility.pipelines.update_routes import write_updated_model
    from mobility.routes.updating.new_trips import DEFAULT_HALF_LIFE_DAYS
    from mobility.storage.locations import Location

    inputs = read_flags.build_optional_input(routes), read_flags.build_optional_input(gps)
    half_life_days = DEFAULT_HALF_LIFE_DAYS if half_life_days is None else half_life_days
    write_updated_model(model, network, *inputs, out, half_life_days, ComputeOptions(address, workers, gpus))
    print(f"Model: {Location.from_path(out)}")
