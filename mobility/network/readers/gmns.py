"""Converts the tables of the General Modeling Network Specification (GMNS) to `nodes` and `edges`."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.errors import InputError
from mobility.network.profiles import KNOWN_HIGHWAYS
from mobility.network.readers.crs import transform_to_wgs84
from mobility.network.readers.gis.layer import Layer
from mobility.network.readers.gis.road_filter import find_usable_rows
from mobility.network.readers.options import NetworkOptions
from mobility.network.readers.osm.speeds import UNITS_KPH
from mobility.network.readers.osm.tags import is_in, map_distinct_values
from mobility.network.roads import get_labels
from mobility.tables.columns import Kind, get_floats
from mobility.tables.geometries import parse_geometries
from mobility.tables.ids import IdIndex
from mobility.tables.schemas import Schema

NODE_COLUMNS = {"x_coord": Kind.NUMBER, "y_coord": Kind.NUMBER}
LINK_COLUMNS = {
    "directed": Kind.FLAG,
    "facility_type": Kind.TEXT,
    "allowed_uses": Kind.TEXT,
    "free_speed": Kind.NUMBER,
    "geometry_id": Kind.ID,
}
LINK_ALIASES = {"edge_id": ("link_id",), "source": ("from_node_id",), "target": ("to_node_id",)}
SIDE_TABLES = (
    Schema("config", {"dataset_name": Kind.TEXT, "crs": Kind.TEXT, "speed": Kind.TEXT}, ()),
    Schema("geometry", {"geometry_id": Kind.ID, "geometry": Kind.GEOMETRY}, ((("geometry_id",),), (("geometry",),))),
)
# GMNS lets each data set define its own uses. These are the names in its examples.
_MOTOR_USES = {"all", "auto", "car", "sov"}
_USES_BY_PROFILE = {
    "car": _MOTOR_USES,
    "taxi": _MOTOR_USES | {"taxi"},
    "motorcycle": _MOTOR_USES | {"motorcycle"},
    "bicycle": {"all", "bike", "bicycle"},
    "foot": {"all", "walk", "pedestrian"},
}
_KNOWN_USES = set().union(*_USES_BY_PROFILE.values(), {"none", "bus", "truck", "hov2", "hov3+", "rail", "railway"})


def is_node_table(nodes: pa.Table) -> bool:
    return "lon" not in nodes.column_names


def convert_tables(
    nodes: pa.Table,
    links: pa.Table,
    side_tables: dict[str, pa.Table],
    options: NetworkOptions,
    origin: str,
    left_out: Counter[str],
) -> tuple[pa.Table, pa.Table]:
    """The edges keep the column `directed`. `length` is ignored, and `free_speed` unless config.csv gives its unit."""
    config: dict[str, str] = next(iter(side_tables["config"].to_pylist()), {}) if "config" in side_tables else {}
    crs = options.crs or config.get("crs")
    lon, lat = transform_to_wgs84(
        np.column_stack([get_floats(nodes, "x_coord"), get_floats(nodes, "y_coord")]), crs, origin
    ).T
    columns = {name: links[name] for name in links.column_names}
    if "geometry" in side_tables and "geometry_id" in columns:
        shared = side_tables["geometry"]
        rows = IdIndex(shared["geometry_id"]).find_rows(columns["geometry_id"])
        lines = shared["geometry"].take(pa.array(rows, mask=rows < 0))
        columns["geometry"] = pc.coalesce(columns["geometry"], lines) if "geometry" in columns else lines
    if "geometry" in columns and crs:
        lines = parse_geometries(columns["geometry"].combine_chunks())
        lines = shapely.transform(lines, lambda points: transform_to_wgs84(points, crs, origin))
        columns["geometry"] = pa.array(shapely.to_wkb(lines), pa.binary())
    if "free_speed" in columns and config.get("speed"):
        columns["speed_kph"] = get_floats(links, "free_speed") * UNITS_KPH.get(config["speed"].lower(), np.nan)
    if "facility_type" in columns:
        classes = pc.utf8_lower(get_labels(links, "facility_type"))
        columns.setdefault("highway" if is_in(classes, KNOWN_HIGHWAYS).any() else "road_class", classes)
    if "directed" in columns:
        columns["directed"] = columns["directed"].fill_null(True)
    edges = pa.table(columns)
    if options.profile is not None:
        profile_uses = _USES_BY_PROFILE[options.profile.name]

        def allows_profile(text: str) -> bool:
            uses = set(re.split(r"[\s,;]+", text.lower())) & _KNOWN_USES
            return not uses or not uses.isdisjoint(profile_uses)

        is_allowed = map_distinct_values(get_labels(edges, "allowed_uses"), allows_profile, True) > 0
        left_out["rows closed to this profile"] += int((~is_allowed).sum())
        edges = edges.filter(is_allowed)
        edges = edges.filter(find_usable_rows(Layer.from_table(edges), options.profile, None, left_out))
        if not len(edges):
            raise InputError(f"{origin} has no links that are open to the profile {options.profile.name!r}.")
    return pa.table({"node_id": nodes["node_id"], "lon": lon, "lat": lat}), edges
