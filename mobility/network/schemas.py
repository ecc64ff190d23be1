"""The schemas of a network's two tables."""

from mobility.tables.columns import Kind
from mobility.tables.schemas import Schema

NODES = Schema(
    "nodes",
    {"node_id": Kind.ID, "lon": Kind.NUMBER, "lat": Kind.NUMBER},
    ((("node_id",),), (("lon",),), (("lat",),)),
)
EDGES = Schema(
    "edges",
    {
        "edge_id": Kind.ID,
        "source": Kind.ID,
        "target": Kind.ID,
        "length_m": Kind.NUMBER,
        "highway": Kind.TEXT,
        "road_class": Kind.TEXT,
        "speed_kph": Kind.NUMBER,
        "name": Kind.TEXT,
        # The road's number, such as "A 3".
        "ref": Kind.TEXT,
        # OpenStreetMap's tag, such as "roundabout".
        "junction": Kind.TEXT,
        "osm_way_id": Kind.ID,
        # The OpenStreetMap id of each point of `geometry`.
        "osm_node_ids": Kind.ID_LIST,
        # True for an edge that carries no through traffic.
        "destination_only": Kind.FLAG,
        # The name of the network's profile, equal in all rows. Unlike metadata, a column survives any table format.
        "profile": Kind.TEXT,
        # The edges that may not follow this one.
        "forbidden_turns": Kind.ID_LIST,
        # JSON, such as [[4, 9]]: the sequences of two or more edges that may not follow this one.
        "forbidden_paths": Kind.TEXT,
        "geometry": Kind.GEOMETRY,
    },
    ((("edge_id",),), (("source",),), (("target",),)),
)
RESTRICTION_COLUMNS = ("forbidden_turns", "forbidden_paths")
