"""What OSRM's responses say of the network: names, OSM ids and waypoints."""

from typing import Any, NamedTuple

import numpy as np
import polyline
import pyarrow as pa

from mobility.geo.geodesy import compute_haversine_m
from mobility.kernels.arrays import FloatArray, IntArray, Ragged, concatenate_ranges
from mobility.network.graph import Network
from mobility.network.junctions import RoadAttributes
from mobility.tables.columns import flatten_lists
from mobility.tables.json_rows import Row


class RoadIndex(NamedTuple):
    attributes: RoadAttributes
    # The OSM id of each point of `network.shapes`, if the network has them.
    point_node_ids: pa.Array | None

    @classmethod
    def from_network(cls, network: Network) -> RoadIndex:
        point_node_ids = None
        if "osm_node_ids" in network.edges.column_names:
            offsets, node_ids = flatten_lists(network.edges["osm_node_ids"].combine_chunks().take(network.edge_rows))
            point_node_ids = node_ids if np.array_equal(offsets, network.shapes.offsets) else None
        return cls(RoadAttributes.from_network(network), point_node_ids)

    def get_segment_node_ids(self, network: Network, edges: IntArray, fractions: FloatArray) -> list[tuple[Any, Any]]:
        """The ids at both ends of the segment at each position, or of its edge if shape points have no ids."""
        if self.point_node_ids is None:
            ids = (network.node_ids.take(nodes[edges]) for nodes in (network.source, network.target))
        else:
            ends = _find_segment_ends(network, edges, fractions)
            ids = (self.point_node_ids.take(points) for points in (ends - 1, ends))
        return list(zip(*(column.to_pylist() for column in ids), strict=True))

    def list_node_ids(
        self, network: Network, edges: IntArray, end_fractions: FloatArray, segment_counts: IntArray
    ) -> list[Any]:
        """An id for each point of a leg's traversals, or for each junction if shape points have no ids.

        As in OSRM, the leg's first and last point take the id of the node before and after them.
        """
        if self.point_node_ids is None:
            edges = edges[np.append(True, edges[1:] != edges[:-1])]
            return network.node_ids.take(np.append(network.source[edges[0]], network.target[edges])).to_pylist()
        starts = _find_segment_ends(network, edges, end_fractions) - segment_counts
        return self.point_node_ids.take(
            np.append(starts[0], concatenate_ranges(starts + 1, segment_counts))
        ).to_pylist()

    def build_waypoints(
        self, edges: IntArray, snapped: FloatArray, requested: FloatArray, has_hints: list[bool]
    ) -> list[Row]:
        """`snapped` and `requested` have a row of lon and lat for each waypoint."""
        snap_m = compute_haversine_m(requested[:, 0], requested[:, 1], snapped[:, 0], snapped[:, 1]).round(2)
        columns = snapped.round(6).tolist(), self.attributes.names.take(edges), snap_m.tolist(), has_hints
        return [
            {"location": location, "name": name, "distance": distance, **({"hint": ""} if has_hint else {})}
            for location, name, distance, has_hint in zip(*columns, strict=True)
        ]


def encode_geometry(points: FloatArray, geometry_format: str | None) -> Row | str:
    if geometry_format == "geojson":
        return {"type": "LineString", "coordinates": points}
    return polyline.encode(points[:, ::-1].tolist(), 6 if geometry_format == "polyline6" else 5)


def _find_segment_ends(network: Network, edges: IntArray, fractions: FloatArray) -> IntArray:
    """The index in `network.shapes` of the first point at or after each position, but never an edge's first point."""
    offsets = network.shapes.offsets
    points = Ragged(offsets, network.segment_index.point_fractions).take(edges)
    passed_counts = points.sum_rows(points.values < fractions[points.row_indices]).astype(np.int64)
    return offsets[edges] + passed_counts.clip(1, points.sizes - 1)
