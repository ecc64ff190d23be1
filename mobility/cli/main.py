"""The entry point. Commands import their pipelines when they run, so that `--help` loads no numba, Arrow or torch."""

import logging
import signal
import sys

import typer

from mobility.cli import destinations, network, routes, simulate
from mobility.cli.demo import run_demo
from mobility.cli.progress import create_log_handler
from mobility.cli.serve import serve_models
from mobility.errors import InputError

app = typer.Typer(
    description="Learns from trips how people move.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(name="demo")(run_demo)
app.add_typer(routes.app, name="routes")
app.add_typer(destinations.app, name="destinations")
app.add_typer(network.app, name="network")
app.add_typer(simulate.app, name="simulate")
app.command(name="serve")(serve_models)


def main(*command: str) -> None:
    """Runs the command line `mobility *command *sys.argv[1:]`. Exits with 2 on InputError and 1 on OSError."""
    logger, handler = logging.getLogger("mobility"), create_log_handler()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [handler]
    # `ray job stop` and Kubernetes send SIGTERM. Raising SystemExit releases leases and deletes staged files.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app([*command, *sys.argv[1:]], prog_name="mobility")
    except (InputError, OSError) as error:
        handler.flush()
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
