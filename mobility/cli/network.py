"""`mobility network ...`"""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from mobility.cli.options import ProfileOption, expand_option_groups
from mobility.errors import InputError

if TYPE_CHECKING:
    from mobility.network.graph import Network

app = typer.Typer(description="Inspect a road network, or convert it.", no_args_is_help=True)

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_HELP_PANEL = "For GIS layers, graphs and tables"
NetworkArgument = Annotated[
    str, Argument(description="An OpenStreetMap, GraphML or GIS file, a directory of tables, or a route model.")
]
DirectedOption = Annotated[
    bool | None,
    Option(
        "--directed/--two-way",
        description="Whether a row is one direction of a road, or both.",
        rich_help_panel=_HELP_PANEL,
    ),
]
OnewayOption = Annotated[
    str | None,
    Option(
        description='The one-way rows: a column, or a rule such as "REVERSE_CO >= 1e6".', rich_help_panel=_HELP_PANEL
    ),
]
BackwardOption = Annotated[
    str | None,
    Option(description='The rows that are one-way against their line, such as "DIR = T".', rich_help_panel=_HELP_PANEL),
]
ColumnsOption = Annotated[
    str | None,
    Option(description="The file's column names, such as edge_id=LINK,source=A,target=B.", rich_help_panel=_HELP_PANEL),
]
CrsOption = Annotated[
    str | None, Option(description="The coordinate system, such as EPSG:27700.", rich_help_panel=_HELP_PANEL)
]
LayerOption = Annotated[
    str | None, Option(description="The layer of roads, if there are several.", rich_help_panel=_HELP_PANEL)
]


@dataclass(frozen=True)
class NetworkFlags:
    """The keyword arguments of `read_network` that both commands accept."""

    profile: ProfileOption = None
    directed: DirectedOption = None
    oneway: OnewayOption = None
    backward: BackwardOption = None
    columns: ColumnsOption = None
    crs: CrsOption = None
    layer: LayerOption = None

    def read_network(self, path: str, *, turn_restrictions: bool = True, largest_component: bool = False) -> Network:
        from mobility.network.io import read_network

        options: dict[str, Any] = asdict(self) | {"columns": _parse_columns(self.columns)}
        return read_network(path, **options, turn_restrictions=turn_restrictions, largest_component=largest_component)


@app.command(name="inspect")
@expand_option_groups()
def inspect_network(
    network_flags: NetworkFlags,
    network: NetworkArgument,
    draw: Annotated[str | None, Option(description="Also draw the components in this .png, .svg or .pdf file.")] = None,
) -> None:
    """Print a network's counts, bounds and components."""
    if draw is not None and not draw.lower().endswith(_IMAGE_SUFFIXES):
        raise InputError(f"Invalid --draw {draw!r}: expected a .png, .svg or .pdf file.")
    road_network = network_flags.read_network(network)
    _print_summary(road_network)
    if draw is not None:
        from matplotlib import rc_context

        from mobility.reports.network import plot_network
        from mobility.storage.atomic_outputs import publish_file
        from mobility.storage.locations import Location

        with publish_file(draw) as staging_file, rc_context({"agg.path.chunksize": 20_000}):
            plot_network(road_network).savefig(staging_file, dpi=200, bbox_inches="tight")
        print(f"Picture: {Location.from_path(draw)}")


@app.command(name="convert")
@expand_option_groups()
def convert_network(
    network_flags: NetworkFlags,
    network: NetworkArgument,
    out: Annotated[
        str, Option(description="A directory for nodes.parquet and edges.parquet, which lists the edge ids.")
    ],
    turn_restrictions: Annotated[bool, Option(description="Keep the turn restrictions and barriers.")] = True,
    largest_component: Annotated[
        bool, Option("--largest-component", description="Keep only the largest strongly connected component.")
    ] = False,
) -> None:
    """Write a network as a directory that any `--network` takes with no further options."""
    from mobility.network.io import write_network
    from mobility.storage.atomic_outputs import publish_directory
    from mobility.storage.locations import Location
    from mobility.tables.writers import check_not_overwriting_inputs

    check_not_overwriting_inputs(out, [network])
    with publish_directory(out) as staging_directory:
        road_network = network_flags.read_network(
            network,
            turn_restrictions=turn_restrictions,
            largest_component=largest_component,
        )
        _print_summary(road_network)
        write_network(road_network, staging_directory)
    print(f"Network: {Location.from_path(out)}")


def _parse_columns(columns: str | None) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in columns.split(",")] if columns else []
    if not all(name and input_name for name, _, input_name in pairs):
        raise InputError(f"Invalid --columns {columns!r}: expected pairs such as edge_id=LINK,name=STREET.")
    return {name.strip(): input_name.strip() for name, _, input_name in pairs}


def _print_summary(network: Network) -> None:
    from mobility.network.migration.fingerprint import get_network_fingerprint
    from mobility.network.summary import summarize_network

    summary = {"Fingerprint": get_network_fingerprint(network), **summarize_network(network)}
    label_width = max(map(len, summary))
    print("\n".join(f"{label:<{label_width}}  {value}" for label, value in summary.items()))
