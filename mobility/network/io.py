"""Reads a network from any supported file or object, and writes a network directory."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from mobility.errors import InputError
from mobility.network.graph import Network
from mobility.network.profiles import ProfileName, get_profile
from mobility.network.readers.edge_tables import (
    DIRECTED_METADATA_KEY,
    convert_edge_tables,
    has_edge_tables,
    read_edge_tables,
)
from mobility.network.readers.gis.builder import build_layer_network
from mobility.network.readers.gis.files import GIS_SUFFIXES, read_layers
from mobility.network.readers.gis.graphs import GRAPHML_SUFFIXES, convert_networkx, read_graphml
from mobility.network.readers.gis.layer import Layer
from mobility.network.readers.limits import check_file_size
from mobility.network.readers.options import NetworkOptions
from mobility.network.readers.osm.reader import read_osm
from mobility.network.schemas import RESTRICTION_COLUMNS
from mobility.network.subnetworks import find_largest_component, select_edges
from mobility.storage.locations import Location
from mobility.storage.model_format import MANIFEST_NAME, ModelFiles
from mobility.tables.conformance import TableSource

if TYPE_CHECKING:
    import networkx

type NetworkSource = TableSource | tuple[TableSource, TableSource] | networkx.Graph | Network

_OSM_FORMATS = ("pbf", "o5m", "osm", "osm.gz", "osm.bz2", "xml", "xml.gz", "xml.bz2")


def read_network(
    path: NetworkSource,
    *,
    profile: ProfileName | None = None,
    directed: bool | None = None,
    oneway: str | None = None,
    backward: str | None = None,
    columns: Mapping[str, str] | None = None,
    crs: str | None = None,
    layer: str | None = None,
    turn_restrictions: bool = True,
    largest_component: bool = False,
) -> Network:
    """Reads a file, directory or URI; a networkx graph; a GeoDataFrame of lines; or a pair of nodes and edges.

    `profile` selects the ways, directions and speeds. It defaults to the one that the input records, else to "car".

    For inputs that do not state these themselves:

    - `directed`: True if each row is one direction of a road, and False if it is the whole road.
    - `oneway`: the column that marks one-way rows, or a rule such as `"REVERSE_CO >= 1e6"` or `"DIR = F,FT"`.
    - `backward`: a rule for the rows that are one-way against their line.
    - `columns`: the layer's names for the columns of `edges`, such as `{"edge_id": "LINK"}`.
    - `crs` overrides the file's own, and `layer` selects one of several.

    For any network, `turn_restrictions=False` allows every turn, and `largest_component` keeps only the largest set of
    edges that all reach each other. Raises InputError if the input is not a network, records another profile, or is
    ambiguous in one of the above.
    """
    options = NetworkOptions(get_profile(profile), directed, oneway, backward, columns or {}, crs, layer)
    network = _read_source(path, options)
    left_out = network.left_out
    if profile is not None and profile != network.profile:
        if "profile" in network.edges.column_names or _is_model(path):
            raise InputError(
                f"{network.origin} was built for the profile {network.profile!r}, and cannot be used with "
                f"{profile!r}. Read its source again with --profile {profile}."
            )
        edges = network.edges.append_column("profile", pa.repeat(profile, network.edges.num_rows))
        network = Network(network.nodes, edges, network.origin)
    if not turn_restrictions:
        network = network.drop_columns(*RESTRICTION_COLUMNS)
    if largest_component:
        is_kept = find_largest_component(network)
        network = select_edges(network, is_kept)
        left_out = {**left_out, "edges outside the largest component": int((~is_kept).sum())}
    network.left_out = left_out
    return network


def write_network(network: Network, directory: Path) -> None:
    """Edges with a geometry are written as GeoParquet."""
    directory.mkdir(parents=True, exist_ok=True)
    metadata = {DIRECTED_METADATA_KEY: "true"}
    if "geometry" in network.edges.column_names:
        columns = {"geometry": {"encoding": "WKB", "geometry_types": []}}
        metadata[b"geo"] = json.dumps({"version": "1.0.0", "primary_column": "geometry", "columns": columns})
    pq.write_table(network.nodes, directory / "nodes.parquet")
    pq.write_table(network.edges.replace_schema_metadata(metadata), directory / "edges.parquet")


def _read_source(source: NetworkSource, options: NetworkOptions) -> Network:
    if isinstance(source, str | os.PathLike | Location):
        return _read_location(Location.from_path(source), options)
    if isinstance(source, Network):
        options.reject_unsupported(source.origin)
        return source
    # networkx and GeoPandas are not dependencies, so their objects are recognised by attribute.
    if hasattr(source, "is_multigraph"):
        return convert_networkx(source, options, "The graph")
    nodes, edges = source if isinstance(source, tuple | list) and len(source) == 2 else (None, source)
    if hasattr(edges, "crs") and hasattr(edges, "columns"):
        node_layer = Layer.from_frame(nodes) if hasattr(nodes, "crs") else None
        return build_layer_network(Layer.from_frame(edges), node_layer, options, "The GeoDataFrame")
    if nodes is None:
        raise InputError(
            f"Cannot read a network from a {type(source).__name__}: expected a path, a networkx graph, a GeoDataFrame "
            "of lines, or a pair of nodes and edges."
        )
    return convert_edge_tables(nodes, edges, options, "The network")


def _read_location(location: Location, options: NetworkOptions) -> Network:
    origin, name = str(location), location.name.lower()
    if _is_model(location):
        options.reject_unsupported(origin)
        tables = ModelFiles.read(location, "routes", "network/").tables
        return Network(tables["network/nodes"], tables["network/edges"], origin)
    if location.is_directory:
        if has_edge_tables(location):
            return read_edge_tables(location, options)
        return build_layer_network(*read_layers(location, options.layer), options, origin)
    if not location.is_file:
        raise InputError(f"{location}: no such file or directory. Check the path.")
    check_file_size(location)
    if name.endswith(GRAPHML_SUFFIXES):
        return read_graphml(location, options)
    if name.endswith(GIS_SUFFIXES):
        return build_layer_network(*read_layers(location, options.layer), options, origin)
    for file_format in _OSM_FORMATS:
        if name.endswith(f".{file_format}"):
            options.reject_unsupported(origin)
            return read_osm(location, file_format, options.profile or get_profile(None))
    raise InputError(
        f"{location} has no known network suffix. A network is an OpenStreetMap extract (.osm.pbf, .osm, .osm.gz), "
        "GraphML, a shapefile (.shp, .zip), a GeoPackage, GeoJSON, GeoParquet, or a directory of tables."
    )


def _is_model(source: NetworkSource) -> bool:
    if not isinstance(source, str | os.PathLike | Location):
        return False
    location = Location.from_path(source)
    return location.is_directory and (location / MANIFEST_NAME).is_file and (location / "network").is_directory
