"""Finds rows of `network.edges` by edge id, by OpenStreetMap way, or by area."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.errors import InputError
from mobility.kernels.arrays import IntArray, Ragged, group_indices
from mobility.network.graph import Network
from mobility.tables.ids import IdIndex

type EdgeIdList = Iterable[int | str] | pa.Array | pa.ChunkedArray


def find_listed_edges(network: Network, edge_ids: EdgeIdList, name: str) -> IntArray:
    """Raises InputError, naming the parameter `name`, unless every item of `edge_ids` is the id of an edge."""
    if isinstance(edge_ids, str | bytes) or not isinstance(edge_ids, Iterable):
        raise InputError(f"Invalid `{name}` {edge_ids!r}: expected a list of edge ids.")
    is_array = isinstance(edge_ids, pa.Array | pa.ChunkedArray)
    ids: pa.Array = edge_ids if is_array else pa.array(map(str, edge_ids), pa.string())
    rows = network.edge_ids.find_rows(ids)
    if len(unknown := np.flatnonzero(rows < 0)):
        raise InputError(
            f"`{name}` has {len(unknown):,} id(s) that are not edges of the network, "
            f"such as {ids[unknown[0]].as_py()!r}."
        )
    return rows


def find_way_edges(network: Network, way_ids: pa.Array | pa.ChunkedArray) -> Ragged:
    """The edges of each way, in both directions, and none for an unknown way."""
    if "osm_way_id" not in network.edges.column_names:
        raise InputError("The network has no `osm_way_id` column. Give edge ids or a polygon instead of a way.")
    ways = IdIndex(pc.unique(network.edges["osm_way_id"]).drop_null())
    # Group 0 holds the edges without a way, and the last group, for unknown ways, is empty.
    groups = group_indices(ways.find_rows(network.edges["osm_way_id"]) + 1, len(ways.ids) + 2)
    indices = ways.find_rows(way_ids)
    return groups.take(np.where(indices < 0, len(ways.ids), indices) + 1)


def find_polygon_edges(network: Network, polygon: shapely.Geometry) -> IntArray:
    """The edges whose line intersects `polygon`, which is in WGS84."""
    shapes, (west, south, east, north) = network.shapes, polygon.bounds
    overlaps = np.ones(network.edge_count, bool)
    for values, low, high in ((shapes.lon, west, east), (shapes.lat, south, north)):
        overlaps &= np.minimum.reduceat(values, shapes.offsets[:-1]) <= high
        overlaps &= np.maximum.reduceat(values, shapes.offsets[:-1]) >= low
    rows = np.flatnonzero(overlaps[: network.edges.num_rows])
    if not len(rows):
        return rows
    lon, lat = (Ragged(shapes.offsets, values).take(rows) for values in (shapes.lon, shapes.lat))
    shapely.prepare(polygon)
    return rows[shapely.intersects(polygon, shapely.linestrings(lon.values, lat.values, indices=lon.row_indices))]
