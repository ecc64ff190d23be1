"""What all of a model's matrices share."""

from typing import NamedTuple

from mobility.kernels.arrays import FloatArray
from mobility.network.graph import Network
from mobility.network.shortest_paths.contraction import build_hierarchy
from mobility.network.shortest_paths.hierarchy import ContractionHierarchy
from mobility.network.shortest_paths.many_to_many import UnpackedHierarchy, unpack_hierarchy


class MatrixIndex(NamedTuple):
    unpacked: UnpackedHierarchy
    # For each arc, the sum of the edge times and the length.
    arc_time_s: FloatArray
    arc_length_m: FloatArray


def build_matrix_index(
    network: Network, hierarchy: ContractionHierarchy, search_costs: FloatArray, edge_time_s: FloatArray
) -> MatrixIndex:
    if len(hierarchy.core_costs):
        # Models up to format 3 store a table in place of the highest vertices' arcs.
        hierarchy = build_hierarchy(network.turns, search_costs, network.spatial_ranks)
    unpacked = unpack_hierarchy(hierarchy, network.turns, search_costs, network.spatial_ranks)
    return MatrixIndex(unpacked, unpacked.sum_arcs(edge_time_s), unpacked.sum_arcs(network.length_m))
