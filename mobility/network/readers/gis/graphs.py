"""Builds networks from GraphML files and networkx graphs, as OSMnx makes them."""

import gzip
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from mobility.errors import InputError
from mobility.network.graph import Network
from mobility.network.readers.gis.builder import build_layer_network
from mobility.network.readers.gis.layer import Layer, convert_frame
from mobility.network.readers.limits import MAX_EDGES, check_count
from mobility.network.readers.options import NetworkOptions
from mobility.storage.locations import Location
from mobility.tables.geometries import parse_geometries

if TYPE_CHECKING:
    import networkx

GRAPHML_SUFFIXES = (".graphml", ".graphml.gz")


def read_graphml(file: Location, options: NetworkOptions) -> Network:
    """Raises InputError if the file is not GraphML, or its nodes have no coordinates."""
    # igraph is slow to load, and only this reader needs it.
    import igraph

    with file.open_local_path() as path, warnings.catch_warnings(action="ignore"):
        try:
            graph = (igraph.Graph.Read_GraphMLz if path.lower().endswith(".gz") else igraph.Graph.Read_GraphML)(path)
        except (igraph.InternalError, gzip.BadGzipFile, EOFError) as error:
            raise InputError(f"{file} cannot be read as GraphML ({error}). Check that it is complete.") from None
    # igraph returns a missing attribute as empty text.
    nodes, edges = (
        pd.DataFrame({name: items[name] for name in items.attributes()}, range(len(items))).replace("", None)
        for items in (graph.vs, graph.es)
    )
    node_ids = np.array(graph.vs["id"] if graph.vcount() else [], object)
    u, v = node_ids[np.array(graph.get_edgelist(), np.int64).reshape(-1, 2)].T
    crs = graph["crs"] if "crs" in graph.attributes() else None
    layers = _build_layers(nodes.assign(node_id=node_ids), edges.assign(u=u, v=v), crs, str(file))
    return _build_graph_network(*layers, graph.is_directed(), options, str(file))


def convert_networkx(graph: networkx.Graph, options: NetworkOptions, origin: str) -> Network:
    """Raises InputError if the graph's nodes have no coordinates."""
    check_count(origin, graph.number_of_edges(), MAX_EDGES, "edges")
    nodes = pd.DataFrame([{**data, "node_id": node} for node, data in graph.nodes(data=True)], dtype=object)
    edges = pd.DataFrame([{**data, "u": u, "v": v} for u, v, data in graph.edges(data=True)], dtype=object)
    layers = _build_layers(nodes, edges, graph.graph.get("crs"), origin)
    return _build_graph_network(*layers, graph.is_directed(), options, origin)


def _build_layers(nodes: pd.DataFrame, edges: pd.DataFrame, crs: object, origin: str) -> tuple[Layer, Layer]:
    if not len(edges):
        raise InputError(f"{origin} has no edges.")
    axes = next((list(pair) for pair in (("x", "y"), ("lon", "lat")) if set(pair) <= set(nodes.columns)), None)
    if axes is None:
        raise InputError(f"{origin} has no coordinates. Give its nodes `x` and `y`, as OSMnx does, or `lon` and `lat`.")
    points = shapely.points(nodes[axes].apply(pd.to_numeric, errors="coerce").to_numpy(np.float64))
    geometries = np.full(len(edges), None, object)
    if "geometry" in edges.columns:
        values = edges.pop("geometry").to_numpy(object)
        is_geometry = shapely.is_geometry(values)
        is_wkt = ~is_geometry & pd.notna(values)
        geometries[is_geometry] = values[is_geometry]
        geometries[is_wkt] = parse_geometries(pa.array(map(str, values[is_wkt]), pa.string()))
    node_layer = Layer(convert_frame(nodes[["node_id"]]), points, crs if axes[0] == "x" else "EPSG:4326")
    return Layer(convert_frame(edges), geometries, crs), node_layer


def _build_graph_network(
    edges: Layer, nodes: Layer, is_directed: bool, options: NetworkOptions, origin: str
) -> Network:
    has_orientation = not is_directed and edges.find_column("from") and edges.find_column("to")
    source, target = ("from", "to") if has_orientation else ("u", "v")
    is_inferred = not options.declares_directions
    directed = is_directed if is_inferred else options.directed
    options = replace(options, directed=directed, columns={"source": source, "target": target, **options.columns})
    network = build_layer_network(edges, nodes, options, origin)
    has_oneway_roads = network.edges.num_rows < 2 * (len(edges) - sum(network.left_out.values()))
    if is_inferred and not is_directed and not has_orientation and has_oneway_roads:
        raise InputError(f"{origin} is undirected, so its one-way roads have no direction. Give the directed graph.")
    return network
