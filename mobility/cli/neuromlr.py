"""`mobility routes neuromlr`"""

from typing import Annotated

from typer import Argument, Option

from mobility.cli.options import Address, Config, Gpus, Workers


def reproduce_neuromlr(
    directory: Annotated[
        str, Argument(description="One city as the authors publish it: `map` and three pickles of trips.")
    ],
    out: Annotated[str, Option(description="Receives the directories `network`, `model` and `report`.")],
    epochs: Annotated[int | None, Option(ge=1, description="The maximum number of epochs. Default: 50.")] = None,
    config: Config = None,
    workers: Workers = None,
    gpus: Gpus = None,
    address: Address = None,
) -> None:
    """Train NeuroMLR as published on its authors' files, and print the paper's table for their test trips."""
    from mobility.cli.display import print_table
    from mobility.network.io import write_network
    from mobility.network.readers.neuromlr import NeuroMlrPaths, read_neuromlr_map
    from mobility.pipelines.evaluate_routes import evaluate_routes
    from mobility.pipelines.train_routes import train_routes
    from mobility.reports.routes import build_comparison_rows
    from mobility.routes.settings import PRESETS
    from mobility.runtime.session import ComputeOptions
    from mobility.storage.atomic_outputs import publish_directory
    from mobility.storage.locations import Location

    paths, compute = NeuroMlrPaths.from_directory(directory), ComputeOptions(address, workers, gpus)
    settings = PRESETS["paper"].apply_config(config, {"loop": {"epochs": epochs}})
    network_path, model_path, report_path = (f"{out.rstrip('/')}/{name}" for name in ("network", "model", "report"))
    with publish_directory(network_path) as staging_directory:
        write_network(read_neuromlr_map(Location.from_path(paths.edges)), staging_directory)
    train_routes(network_path, paths.train, model_path, settings, compute, valid_path=paths.validation)
    print_table(build_comparison_rows(evaluate_routes(model_path, paths.test, report_path, compute)["methods"]))
    print(f"Report: {Location.from_path(report_path) / 'report.html'}")
