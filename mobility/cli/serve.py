"""`mobility serve`"""

from typing import Annotated

from typer import Option

from mobility.cli.options import Address, Config


def serve_models(
    routes: Annotated[
        str | None, Option(metavar="MODEL", description="A route model, for routes and recovery.")
    ] = None,
    destinations: Annotated[str | None, Option(metavar="MODEL", description="A destination model.")] = None,
    host: Annotated[str, Option(description="A non-loopback address requires a token.")] = "127.0.0.1",
    port: Annotated[int, Option(ge=1, le=65535)] = 8000,
    token_file: Annotated[
        str | None, Option(description="Contains the token that clients must send. Default: MOBILITY_TOKEN.")
    ] = None,
    allow_no_token: Annotated[bool, Option("--allow-no-token", description="Disable authentication.")] = False,
    origin: Annotated[
        list[str] | None, Option(description="An origin whose pages may call the API. May be repeated.")
    ] = None,
    max_replicas: Annotated[
        int | None, Option(ge=1, description="For each deployment. Default: the number of cores.")
    ] = None,
    config: Config = None,
    address: Address = None,
) -> None:
    """Serve models over HTTP, with a map and OSRM's API. A new model at the same path is loaded automatically."""
    from mobility.runtime.session import ComputeOptions
    from mobility.serving.server import run_server
    from mobility.serving.settings import MODEL_KINDS, ServingSettings
    from mobility.storage.locations import Location

    flags = {
        "routes": routes,
        "destinations": destinations,
        "allow_no_token": allow_no_token or None,
        "origins": origin or None,
        "scaling": {role: {"max_replicas": max_replicas} for role in MODEL_KINDS},
    }
    token = None if token_file is None else Location.from_path(token_file).read_bytes().decode(errors="replace")
    run_server(ServingSettings().apply_config(config, flags), host, port, token, ComputeOptions(address))
