"""Fills numba's cache for the image, by running the commands and a server's warm-up on simulated data.

numba compiles a kernel for each combination of argument types, so only real calls give the ones that jobs need.
"""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from mobility import DestinationModel, RouteModel
from mobility.serving.endpoints.service import ModelService, prepare_model
from mobility.serving.settings import RequestLimits

COMMANDS = (
    "routes recover --gps gps.parquet --network network --workers 1 --out recovered --fixes fixes",
    "routes recover --gps gps.parquet --model model --workers 1 --out recovered",
    "routes predict model --queries queries.parquet --workers 1 --out predicted",
    "routes update model --network network --out updated",
    "routes migrate --routes recovered --from model --to updated --out migrated",
)


def compile_kernels(directory: Path) -> None:
    subprocess.run(["mobility", "demo", "--out", directory], check=True)
    for command in COMMANDS:
        subprocess.run(["mobility", *command.split()], cwd=directory, check=True)
    route_model = prepare_model(RouteModel.load(directory / "model"))
    destination_model = prepare_model(DestinationModel.load(directory / "destinations" / "model"))
    for role, model in (("routes", route_model), ("recovery", route_model), ("destinations", destination_model)):
        ModelService.create(role, model, "", RequestLimits())


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        compile_kernels(Path(temporary_directory, "demo"))
