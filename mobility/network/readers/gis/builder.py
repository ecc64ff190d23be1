"""Builds a network from a line layer, with or without node ids."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.errors import InputError
from mobility.network.graph import Network
from mobility.network.profiles import PROFILES
from mobility.network.readers.gis.directions import read_row_directions
from mobility.network.readers.gis.layer import Layer
from mobility.network.readers.gis.overture import build_overture_tables, is_overture_layer
from mobility.network.readers.gis.road_filter import find_destination_only_rows, find_usable_rows
from mobility.network.readers.gis.topology import connect_by_geometry, connect_by_node_ids
from mobility.network.readers.limits import MAX_EDGES, MAX_POINTS, check_count
from mobility.network.readers.links import list_directed_edges
from mobility.network.readers.options import NetworkOptions
from mobility.network.readers.osm.speeds import parse_speeds_kph
from mobility.network.readers.osm.tags import is_in
from mobility.network.roads import take_first_list_item
from mobility.network.schemas import RESTRICTION_COLUMNS
from mobility.tables.columns import BadValueError, normalize_ids

# For each column of `edges`, the names that layers use for it, in order of preference.
_COLUMN_ALIASES = {
    "edge_id": ("edge_id", "id", "fid", "link_id", "gid", "objectid"),
    "length_m": ("length_m",),
    "highway": ("highway", "fclass"),
    "road_class": ("road_class", "clazz"),
    "speed_kph": ("speed_kph", "kmh", "maxspeed"),
    "name": ("name", "osm_name"),
    "ref": ("ref",),
    "junction": ("junction",),
    "osm_way_id": ("osm_way_id", "osmid", "osm_id"),
}
_logger = logging.getLogger(__name__)


def build_layer_network(layer: Layer, nodes: Layer | None, options: NetworkOptions, origin: str) -> Network:
    """Raises InputError if the layer is not a network, or is ambiguous in a way that `options` does not settle."""
    if not len(layer):
        raise InputError(f"{origin} has no edges.")
    check_count(origin, int(shapely.get_num_coordinates(layer.geometries).sum()), MAX_POINTS, "points")
    if options.crs:
        layer, nodes = replace(layer, crs=options.crs), None if nodes is None else replace(nodes, crs=options.crs)
    if _records_profile(layer):
        options = replace(options, profile=None)
    left_out = Counter[str]()
    if options.profile is not None and is_overture_layer(layer) and not options.declares_directions:
        options.reject_unsupported(f"{origin}, which holds Overture segments", "crs", "layer")
        network = Network(*build_overture_tables(layer, options.profile, origin, left_out), origin)
    else:
        network = Network(*_build_tables(layer, nodes, options, origin, left_out), origin)
    network.left_out = dict(+left_out)
    for reason, count in network.left_out.items():
        _logger.warning(f"Warning: {origin}: left out {reason}: {count:,}.")
    return network


def _build_tables(
    layer: Layer, nodes: Layer | None, options: NetworkOptions, origin: str, left_out: Counter[str]
) -> tuple[pa.Table, pa.Table]:
    mapping = _resolve_column_mapping(layer, options.columns, origin)
    if options.profile is not None:
        rows = np.flatnonzero(find_usable_rows(layer, options.profile, mapping.get("highway"), left_out))
        if not len(rows):
            raise InputError(f"{origin} has no roads that are open to the profile {options.profile.name!r}.")
        layer = layer.take(rows)
    node_columns = (mapping["source"], mapping["target"]) if "source" in mapping else None
    links = connect_by_node_ids(layer, nodes, node_columns, origin, left_out)
    links = links or connect_by_geometry(layer, origin, left_out)
    layer = links.layer
    has_twin = np.bincount(links.rows, links.find_reverse_twins(), len(layer)) > 0
    is_forward_open, is_backward_open = read_row_directions(layer, has_twin, options, origin)
    left_out["reversible roads"] += int((~is_forward_open & ~is_backward_open).sum())

    edge_links, is_backward = list_directed_edges(is_forward_open[links.rows], is_backward_open[links.rows])
    check_count(origin, len(edge_links), MAX_EDGES, "edges")
    attributes = _read_attributes(layer, mapping, is_split=len(links.rows) != len(layer))
    if options.profile is not None and (is_local := find_destination_only_rows(layer, options.profile)).any():
        attributes.setdefault("destination_only", pa.array(is_local))
    columns = links.build_edge_columns(_read_row_ids(layer, mapping, origin), edge_links, is_backward)
    columns |= {name: column.take(links.rows[edge_links]) for name, column in attributes.items()}
    return links.nodes, pa.table(columns)


def _resolve_column_mapping(layer: Layer, columns: Mapping[str, str], origin: str) -> dict[str, str]:
    if unknown := columns.keys() - {*_COLUMN_ALIASES, "source", "target"}:
        raise InputError(
            f"`{min(unknown)}` is not a column of edges. Those are: source, target, {', '.join(_COLUMN_ALIASES)}."
        )
    if ("source" in columns) != ("target" in columns):
        raise InputError("Name the columns of both `source` and `target`, or of neither.")
    return {name: layer.require_column(user_name, origin) for name, user_name in columns.items()}


def _get_candidates(name: str, mapping: Mapping[str, str]) -> tuple[str, ...]:
    return (mapping[name],) if name in mapping else _COLUMN_ALIASES[name]


def _read_row_ids(layer: Layer, mapping: Mapping[str, str], origin: str) -> pa.Array:
    """The first id column whose values are unique, or else the feature ids."""
    for name in filter(layer.find_column, _get_candidates("edge_id", mapping)):
        try:
            ids = normalize_ids(layer.get_column(name))
        except BadValueError:
            continue
        if pc.count_distinct(ids).as_py() == len(ids):
            return ids
    if "edge_id" in mapping:
        raise InputError(f"{origin}: `{mapping['edge_id']}` does not give every row its own id. Name another column.")
    return layer.feature_ids


def _read_attributes(layer: Layer, mapping: Mapping[str, str], *, is_split: bool) -> dict[str, pa.Array]:
    """One value for each row. Attributes of a whole row are dropped if some row is split into several links."""
    attributes = {}
    for name in ("highway", "road_class", "name", "ref", "junction"):
        if column := layer.find_column(*_get_candidates(name, mapping)):
            attributes[name] = take_first_list_item(layer.get_text(column))
    if column := layer.find_column(*_get_candidates("speed_kph", mapping)):
        attributes["speed_kph"] = pa.array(parse_speeds_kph(layer.get_text(column)), from_pandas=True)
    if column := layer.find_column(*_get_candidates("osm_way_id", mapping)):
        try:
            attributes["osm_way_id"] = normalize_ids(layer.get_column(column))
        except BadValueError:
            attributes["osm_way_id"] = layer.get_text(column)
    # Only in OSMnx's layers is `length` known to be in metres.
    length_columns = (*_get_candidates("length_m", mapping), *(["length"] if layer.find_column("u") else []))
    if not is_split and (column := layer.find_column(*length_columns)):
        attributes["length_m"] = layer.get_column(column)
    own_columns = ["destination_only", *(() if is_split else RESTRICTION_COLUMNS)]
    own_columns += ["profile"] if _records_profile(layer) else []
    return attributes | {
        name: layer.table[name].combine_chunks() for name in own_columns if layer.find_column(name) == name
    }


def _records_profile(layer: Layer) -> bool:
    """Whether the layer is the edges.parquet of a converted network, whose rows were already selected."""
    return bool(is_in(layer.get_text("profile"), PROFILES).all())
