"""Arguments that several `routes` commands share."""

from typing import Annotated

from typer import Argument, Option

ModelArgument = Annotated[str, Argument(description="The directory that `routes train` or `routes update` wrote.")]
ClosedEdgesOption = Annotated[
    str | None, Option(metavar="FILE", description="Roads that no route may use: a table of edge_id or osm_way_id.")
]
