"""The `--observations` option."""

from typing import Annotated

from typer import Option

ObservationsOption = Annotated[
    str | None, Option(description="Driven routes with times, as traffic. A departure sees only those known before it.")
]
