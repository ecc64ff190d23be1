"""Builds a network from tables of nodes and edges: this package's own, or those of GMNS."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mobility.errors import AmbiguousValueError, InputError
from mobility.network.components import label_components
from mobility.network.graph import Network
from mobility.network.readers import gmns
from mobility.network.readers.gis.directions import MAX_UNDIRECTED_TWIN_SHARE, decode_oneway_column
from mobility.network.readers.gis.files import list_layer_files, parse_geo_metadata
from mobility.network.readers.gis.layer import Layer
from mobility.network.readers.limits import MAX_EDGES, check_count
from mobility.network.readers.links import build_edge_ids, list_directed_edges
from mobility.network.readers.options import NetworkOptions
from mobility.network.readers.osm.tags import ONEWAY_FORWARD, TWO_WAY, is_in
from mobility.network.roads import get_labels
from mobility.network.schemas import EDGES, NODES, RESTRICTION_COLUMNS
from mobility.storage.locations import Location
from mobility.tables.columns import Kind
from mobility.tables.conformance import TableSource, conform_table
from mobility.tables.readers.splits import is_storage_failure
from mobility.tables.schemas import Schema
from mobility.tables.source import Source

# A key in the Parquet metadata of `edges`. It records that each row is one direction of a road.
DIRECTED_METADATA_KEY = b"mobility.directed"

_NODE_TABLE = replace(
    NODES,
    columns={**NODES.columns, **gmns.NODE_COLUMNS},
    required=((("node_id",),), (("lon",), ("x_coord",)), (("lat",), ("y_coord",))),
)
_EDGE_TABLE = replace(EDGES, columns={**EDGES.columns, "oneway": Kind.TEXT}, aliases=gmns.LINK_ALIASES)
_GMNS_LINK_TABLE = replace(_EDGE_TABLE, columns={**_EDGE_TABLE.columns, **gmns.LINK_COLUMNS})
_FILE_STEMS = {"nodes": ("nodes", "node"), "edges": ("edges", "link", "links")}
_ONEWAY_HIGHWAYS = ("motorway", "motorway_link", "trunk_link")
# In a real one-way network, most edges lie on a cycle, and traffic can enter and leave almost every junction.
_MIN_CYCLIC_SHARE, _MAX_BLOCKED_JUNCTION_SHARE = 0.5, 0.05


def has_edge_tables(directory: Location) -> bool:
    """Tells a directory of tables from one of GIS files. Both may have `edges.parquet`."""
    try:
        for schema in (_EDGE_TABLE, _NODE_TABLE):
            parquet_schema = _read_parquet_schema(file := _require_table(directory, schema))
            if parse_geo_metadata(parquet_schema):
                schema.find_layout(parquet_schema.names, str(file))
    except InputError:
        files = list_layer_files(directory)
        return not any(
            not file.name.endswith(".parquet") or parse_geo_metadata(_read_parquet_schema(file)) for file in files
        )
    return True


def read_edge_tables(directory: Location, options: NetworkOptions) -> Network:
    """Raises InputError if the directory lacks a table, or if its edges appear to be undirected."""
    nodes = _read_table(_require_table(directory, _NODE_TABLE), _NODE_TABLE)
    edges_file, is_gmns = _require_table(directory, _EDGE_TABLE), gmns.is_node_table(nodes)
    edges = _read_table(edges_file, _GMNS_LINK_TABLE if is_gmns else _EDGE_TABLE)
    if DIRECTED_METADATA_KEY in (_read_parquet_schema(edges_file).metadata or {}) and options.directed is None:
        options = replace(options, directed=True)
    side_tables = {
        schema.name: _read_table(file, schema)
        for schema in (gmns.SIDE_TABLES if is_gmns else ())
        if (file := _find_table(directory, schema))
    }
    return _build_network(nodes, edges, side_tables, options, str(directory))


def convert_edge_tables(nodes: TableSource, edges: TableSource, options: NetworkOptions, origin: str) -> Network:
    """As `read_edge_tables`, for tables in memory."""
    node_table = conform_table(nodes, _NODE_TABLE)
    edge_table = conform_table(edges, _GMNS_LINK_TABLE if gmns.is_node_table(node_table) else _EDGE_TABLE)
    return _build_network(node_table, edge_table, {}, options, origin)


def _build_network(
    nodes: pa.Table, edges: pa.Table, side_tables: dict[str, pa.Table], options: NetworkOptions, origin: str
) -> Network:
    left_out, is_gmns = Counter[str](), gmns.is_node_table(nodes)
    options.reject_unsupported(origin, "directed", *(["crs"] if is_gmns else []))
    if is_gmns:
        nodes, edges = gmns.convert_tables(nodes, edges, side_tables, options, origin, left_out)
    network = Network(nodes, edges, origin)
    if options.directed is False or (options.directed is None and "directed" in edges.column_names):
        network = Network(nodes, _add_reverse_edges(network, edges, origin), origin)
    elif options.directed is None:
        _check_directed(network, edges)
    network.left_out = dict(+left_out)
    return network


def _check_directed(network: Network, edges: pa.Table) -> None:
    """Raises AmbiguousValueError if the table appears to hold one row for each two-way road."""
    source, target = network.source[: len(edges)], network.target[: len(edges)]
    oneway, has_reverse = pc.utf8_lower(get_labels(edges, "oneway")), network.has_reverse_edge
    is_two_way = is_in(oneway, TWO_WAY)
    if is_two_way.any():
        is_suspect = is_two_way
        is_undirected = has_reverse[is_two_way].mean() < 0.5
    else:
        is_oneway = is_in(oneway, ONEWAY_FORWARD) | is_in(get_labels(edges, "highway"), _ONEWAY_HIGHWAYS)
        is_suspect = ~is_oneway & (source != target)
        if is_suspect.sum() < 2 or has_reverse[is_suspect].mean() > MAX_UNDIRECTED_TWIN_SHARE:
            return
        strong = label_components(source, target, network.node_count, "strong")
        out_degrees, in_degrees = (np.bincount(ends, minlength=network.node_count) for ends in (source, target))
        is_blocked = (np.minimum(in_degrees, out_degrees) == 0)[in_degrees + out_degrees > 2]
        is_undirected = (strong[source] == strong[target])[is_suspect].mean() < _MIN_CYCLIC_SHARE
        is_undirected |= is_blocked.sum() > _MAX_BLOCKED_JUNCTION_SHARE * len(is_blocked)
    if is_undirected:
        rows = np.flatnonzero(is_suspect & ~has_reverse)
        examples = ", ".join(
            f"{row['target']!r} -> {row['source']!r} for edge {row['edge_id']!r}"
            for row in edges.take(rows[:3]).select(["edge_id", "source", "target"]).to_pylist()
        )
        raise AmbiguousValueError(
            f"{network.origin}: the edges table appears to be undirected. The reverse edges of {len(rows):,} of its "
            f"{len(edges):,} rows are missing, such as {examples}. A two-way road needs a row for each direction. Add "
            "them with `mobility network convert --two-way`, or confirm that every row is one-way with --directed. In "
            "Python, pass `directed=False` or `directed=True` to `read_network`."
        )


def _add_reverse_edges(network: Network, edges: pa.Table, origin: str) -> pa.Table:
    """Adds the missing reverse edge of each row that `oneway`, or GMNS's `directed`, does not mark as one-way."""
    is_forward_open = is_backward_open = np.ones(len(edges), bool)
    layer = Layer.from_table(edges)
    if column := layer.find_column("directed", "oneway"):
        is_forward_open, is_backward_open = decode_oneway_column(layer, column, origin)
    is_backward_open = is_backward_open & ~(is_forward_open & network.has_reverse_edge)
    rows, is_backward = list_directed_edges(is_forward_open, is_backward_open)
    ids = build_edge_ids(edges["edge_id"].combine_chunks(), np.arange(len(edges)), rows, np.diff(rows, prepend=-1) == 0)
    columns = {name: edges[name].take(rows) for name in edges.column_names}
    source, target = columns["source"], columns["target"].cast(columns["source"].type)
    columns |= {
        "edge_id": ids,
        "source": pc.if_else(is_backward, target, source),
        "target": pc.if_else(is_backward, source, target),
    }
    for name in columns.keys() & RESTRICTION_COLUMNS:
        columns[name] = edges[name].take(pa.array(rows, mask=is_backward))
    return pa.table(columns)


def _find_table(directory: Location, schema: Schema) -> Location | None:
    names = {name.lower(): name for name in (path.partition("/")[0] for path in directory.list_relative_paths())}
    stems = _FILE_STEMS.get(schema.name, (schema.name,))
    candidates = (stem + suffix for stem in stems for suffix in (".parquet", ".csv", ".csv.gz", ""))
    return next((directory / names[name] for name in candidates if name in names), None)


def _require_table(directory: Location, schema: Schema) -> Location:
    if (file := _find_table(directory, schema)) is None:
        raise InputError(
            f"{directory} has no {schema.name}.parquet or {schema.name}.csv. Give a directory with `nodes` and `edges` "
            "tables, GMNS's node.csv and link.csv, or GIS files."
        )
    return file


def _read_table(file: Location, schema: Schema) -> pa.Table:
    source = Source.open(file, schema)
    check_count(source.name, source.row_count, MAX_EDGES, "rows")
    return source.read()


def _read_parquet_schema(file: Location) -> pa.Schema:
    """An empty schema unless the file is valid Parquet. Reading the table reports what is wrong with it."""
    try:
        return (
            pq.read_schema(file.path, filesystem=file.filesystem) if file.name.endswith(".parquet") else pa.schema([])
        )
    except (pa.ArrowException, OSError) as error:
        if is_storage_failure(error, is_local=file.is_local):
            raise
        return pa.schema([])
