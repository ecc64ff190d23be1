"""Carries travel times and traffic to a changed map."""

from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.graph import Network
from mobility.routes.travel_time.duration_model import DurationModel
from mobility.routes.travel_time.edge_times import TravelTimes
from mobility.routes.travel_time.features import build_edge_table
from mobility.routes.travel_time.traffic import Traffic

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel

# A road class is shrunk toward the whole network by this much free-flow time.
_PRIOR_FREE_FLOW_S = 300.0


def migrate_time_components(
    model: RouteModel, network: Network, old_rows: IntArray, new_rows: IntArray, shared_m: FloatArray
) -> tuple[Traffic, TravelTimes, DurationModel | None]:
    """Each item of the arrays says that a row of the model's edges and a row of `network.edges` share that length.

    A stretch of road keeps its learned speed. A new one gets its free-flow time, scaled like others of its road class.
    """
    old_count, new_count, durations = model.network.edges.num_rows, network.edges.num_rows, model.duration_model
    traffic = _migrate_traffic(model.traffic, model.network, old_rows, new_rows, shared_m)
    if "time_zone" not in model.manifest and np.array_equal(model.edge_time_s, model.network.free_flow_time_s):
        return traffic, model.travel_times._replace(edge_s=network.free_flow_time_s), None
    overlaps = sparse.csr_array((shared_m, (new_rows, old_rows)), (new_count, old_count))
    covered_m, length_m = overlaps.sum(axis=1), network.length_m[:new_count]
    covered_fraction = np.minimum(covered_m / np.maximum(length_m, 1e-9), 1)

    def average_overlaps(values: FloatArray) -> FloatArray:
        """The mean over the covered part of each new row, times the covered fraction."""
        return overlaps @ values / np.maximum(covered_m, 1e-9) * covered_fraction

    covered_s = average_overlaps((model.edge_time_s / np.maximum(model.network.length_m, 1e-9))[:old_count]) * length_m
    free_flow_s, road_class = network.free_flow_time_s[:new_count], network.road_class[:new_count]
    class_s, class_free_flow_s = (np.bincount(road_class, each) for each in (covered_s, covered_fraction * free_flow_s))
    mean_ratio = model.edge_time_s.sum() / model.network.free_flow_time_s.sum()
    class_ratio = (class_s + _PRIOR_FREE_FLOW_S * mean_ratio) / (class_free_flow_s + _PRIOR_FREE_FLOW_S)
    edge_s = covered_s + (1 - covered_fraction) * free_flow_s * class_ratio[road_class]
    if durations is not None:
        traversals = average_overlaps(durations.evidence.traversals).astype(np.float32)
        durations = durations._replace(
            edge_table=build_edge_table(network, traversals, durations.zone_centres),
            evidence=durations.evidence._replace(traversals=traversals),
        )
    return traffic, model.travel_times._replace(edge_s=edge_s[network.edge_rows]), durations


def _migrate_traffic(
    traffic: Traffic, old_network: Network, old_rows: IntArray, new_rows: IntArray, shared_m: FloatArray
) -> Traffic:
    """A busy edge moves to the row that it overlaps most. One that is gone counts as unobserved from then on."""
    successors, order = np.full(old_network.edges.num_rows, -1), np.argsort(-shared_m, kind="stable")
    rows, first_indices = np.unique(old_rows[order], return_index=True)
    successors[rows] = new_rows[order[first_indices]]
    targets = successors[old_network.edge_rows[traffic.edges]]
    kept = np.flatnonzero(targets >= 0)
    edges, columns = np.unique(targets[kept], return_inverse=True)
    merges = sparse.csr_array((np.ones(len(kept)), (columns, kept)), (len(edges), len(targets)))
    mean_m_s = merges @ traffic.mean_m_s / merges.sum(axis=1)
    return traffic._replace(edges=edges, mean_m_s=mean_m_s, components=merges @ traffic.components)
