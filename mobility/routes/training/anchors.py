"""Lipschitz embeddings: each node's two-way road distance to a set of anchors."""

import logging

import igraph
import numpy as np
from scipy.spatial import KDTree

from mobility.execution.executor import Executor
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.components import label_components
from mobility.network.graph import Network
from mobility.routes.settings import RouteSettings
from mobility.routes.training.state import Anchors

# An anchor in a strong component with less than this fraction of the largest one's nodes would describe too few.
_MIN_COMPONENT_FRACTION = 0.05


def compute_node_features(
    network: Network, anchors: Anchors | None, settings: RouteSettings, executor: Executor
) -> tuple[FloatArray, Anchors | None]:
    """Nodes by anchors: the closeness 1 / (1 + km), standardised. Selects the anchors unless they are given."""
    if not settings.lipschitz:
        return np.zeros((network.node_count, settings.anchors), np.float32), None
    logging.getLogger(__name__).info(f"Measuring distances to {settings.anchors} anchors")
    candidates = find_anchor_candidates(network)
    if anchors is None:
        # A network with too few candidates repeats some.
        nodes = np.resize(np.random.default_rng(settings.loop.seed).permutation(candidates), settings.anchors)
        lon, lat = network.lon[nodes], network.lat[nodes]
    else:
        lon, lat = anchors.lon, anchors.lat
    index = KDTree(np.column_stack([network.x_m, network.y_m])[candidates])
    nodes = candidates[index.query(np.column_stack(network.projection.to_metres(lon, lat)))[1]]
    batches = np.array_split(nodes, min(len(nodes), executor.parallelism))
    closeness = 1 / (1 + np.hstack(executor.map_tasks(compute_anchor_distances_m, network, batches)) / 1000)
    anchors = anchors or Anchors(lon, lat, closeness.mean(axis=0), closeness.std(axis=0) + 1e-6)
    return (closeness - anchors.mean) / anchors.std, anchors


def find_anchor_candidates(network: Network) -> IntArray:
    """The nodes of the large strong components that have an edge."""
    labels, nodes = (
        label_components(network.source, network.target, network.node_count, "strong"),
        np.unique(network.source),
    )
    sizes = np.bincount(labels)[labels[nodes]]
    return nodes[sizes >= _MIN_COMPONENT_FRACTION * sizes.max()]


def compute_anchor_distances_m(network: Network, anchors: IntArray) -> FloatArray:
    """Nodes by anchors: the mean of the distances in both directions, which is infinite if either is."""
    graph = igraph.Graph(network.node_count, np.column_stack([network.source, network.target]), directed=True)
    graph.es["length_m"] = network.length_m
    distances_m = np.zeros((network.node_count, len(anchors)), np.float32)
    for column, anchor in enumerate(anchors.tolist()):
        for mode in ("out", "in"):
            distances_m[:, column] += graph.distances(anchor, weights="length_m", mode=mode, algorithm="dijkstra")[0]
    return distances_m / 2
