"""Encodes edges and turns as the inputs of `NeuroMLR`, on the training device."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.graph import Network
from mobility.network.roads import MAX_ROAD_CLASSES
from mobility.routes.search.features import build_turn_geometry
from mobility.routes.training.fixed_shapes import Sizer, deduplicate_indices, expand_ranges
from mobility.routes.training.neuromlr import ChoiceBatch, EdgeBatch
from mobility.routes.training.road_classes import compute_log_speeds


class GraphTables[Array](NamedTuple):
    """The network's arrays that a batch is built from."""

    turn_offsets: Array
    turn_sources: Array
    turn_targets: Array
    # See `TurnGeometry`.
    angle_features: Array
    endpoints_km: Array
    # For each edge: its source and target, its features, and its row in the embedding table.
    edge_nodes: Array
    edge_features: Array
    embedding_rows: Array
    # The GCN's propagation matrix, in CSR form.
    arc_offsets: Array
    arc_senders: Array
    arc_weights: Array


def build_propagation_matrix(network: Network) -> sparse.csr_array:
    """Each node aggregates itself and its successors, weighted as in the paper's equation 5."""
    count = network.node_count
    matrix = sparse.csr_array((np.ones(network.edge_count), (network.source, network.target)), (count, count))
    matrix = matrix + sparse.eye_array(count, format="csr")
    degrees = np.diff(matrix.indptr)
    matrix.data = ((degrees.repeat(degrees) * degrees[matrix.indices]) ** -0.5).astype(np.float32)
    return matrix


def build_graph_tables(
    network: Network, road_class: IntArray, propagation: sparse.csr_array
) -> GraphTables[FloatArray | IntArray]:
    """No edge has an embedding yet."""
    geometry = build_turn_geometry(network)
    return GraphTables(
        geometry.offsets.astype(np.int64),
        network.turns.source,
        network.turns.target,
        geometry.angle_features,
        geometry.endpoints_km,
        np.column_stack([network.source, network.target]).astype(np.int64),
        _compute_edge_features(network, road_class),
        np.zeros(network.edge_count, np.int64),
        propagation.indptr.astype(np.int64),
        propagation.indices.astype(np.int64),
        propagation.data,
    )


def _compute_edge_features(network: Network, road_class: IntArray) -> FloatArray:
    """Edges by `EDGE_FEATURE_COUNT`: road class, length, speed and direction."""
    direction = np.arctan2(*(axis[network.target] - axis[network.source] for axis in (network.y_m, network.x_m)))
    log_speed = compute_log_speeds(network)
    numeric = np.column_stack([np.log1p(network.length_m / 100), log_speed, np.cos(direction), np.sin(direction)])
    return np.hstack([np.eye(MAX_ROAD_CLASSES, dtype=np.float32)[road_class], numeric], dtype=np.float32)


class BatchEncoder:
    """A batch holds only the subgraph that it touches, so a step costs no more on a larger network."""

    def __init__(self, tables: GraphTables[FloatArray | IntArray], device: torch.device) -> None:
        # On the CPU these are views, which the workers of a node share. Nothing writes to them.
        self.tables = GraphTables[Tensor](*(from_dlpack(array).to(device) for array in tables))

    def encode_edges(self, edges: Tensor, sizer: Sizer) -> EdgeBatch:
        tables, node_count = self.tables, len(self.tables.arc_offsets) - 1
        edge_nodes = tables.edge_nodes.index_select(0, edges).flatten()
        nodes, node_positions = deduplicate_indices(edge_nodes, node_count, sizer, "nodes")
        is_node = torch.arange(len(nodes), device=edges.device) < sizer.sizes["nodes"]
        first_arcs = tables.arc_offsets.index_select(0, nodes)
        degrees = (tables.arc_offsets.index_select(0, nodes + 1) - first_arcs) * is_node
        arcs = expand_ranges(first_arcs, degrees, sizer.get_length("arcs", degrees.sum()))
        senders = tables.arc_senders.index_select(0, arcs.values)
        neighbours, sender_positions = deduplicate_indices(senders, node_count, sizer, "neighbours")
        # GCNConv returns one row for each input row.
        neighbours = torch.cat([neighbours, nodes[len(neighbours) :]])
        return EdgeBatch(
            nodes,
            neighbours,
            torch.stack([sender_positions, arcs.range_indices]),
            tables.arc_weights.index_select(0, arcs.values) * arcs.is_valid,
            node_positions,
            tables.edge_features.index_select(0, edges),
            tables.embedding_rows.index_select(0, edges),
        )

    def encode_choices(
        self, states: Tensor, trips: Tensor, origins: Tensor, destinations: Tensor, traffic: Tensor, sizer: Sizer
    ) -> ChoiceBatch:
        """Every exit of each of `states`. `trips` has each state's index in `origins`, `destinations` and `traffic`."""
        tables = self.tables
        first_turns = tables.turn_offsets.index_select(0, states)
        exit_counts = tables.turn_offsets.index_select(0, states + 1) - first_turns
        turns = expand_ranges(first_turns, exit_counts, sizer.get_length("turns", exit_counts.sum()))
        exits, turn_trips = (
            tables.turn_targets.index_select(0, turns.values),
            trips.index_select(0, turns.range_indices),
        )
        features = self._compute_turn_features(
            turns.values, exits, origins.index_select(0, turn_trips), destinations.index_select(0, turn_trips)
        )
        edges = self.encode_edges(torch.cat([destinations, states, exits]), sizer)
        return ChoiceBatch(edges, traffic, trips, turns.values, turns.range_indices, turns.is_valid, features)

    def _compute_turn_features(self, turns: Tensor, exits: Tensor, origins: Tensor, destinations: Tensor) -> Tensor:
        """`fill_turn_features` for each turn. Vectors are [2, turns]: east, then north."""
        start, end = self.tables.endpoints_km.index_select(0, exits).T.contiguous().chunk(2)
        along = end - start
        remaining = self.tables.endpoints_km.index_select(0, destinations).T[:2].contiguous() - start
        travelled = start - self.tables.endpoints_km.index_select(0, origins).T[2:].contiguous()
        vectors = torch.stack([along, remaining, remaining - along, travelled])
        edge_km, remaining_km, remaining_after_km, travelled_km = (vectors.square().sum(1) + 1e-6).sqrt()

        def compute_cosine_and_sine(other: Tensor, other_km: Tensor) -> tuple[Tensor, Tensor]:
            scale = edge_km * other_km
            return (along * other).sum(0) / scale, (along[0] * other[1] - along[1] * other[0]) / scale

        features = [
            *self.tables.angle_features.index_select(0, turns).T,
            *compute_cosine_and_sine(remaining, remaining_km),
            (remaining_km - remaining_after_km) / edge_km,
            remaining_km.sqrt() - 1,
            1 / (1 + 10 * remaining_after_km),
            (exits == destinations).float(),
            *compute_cosine_and_sine(travelled, travelled_km),
            travelled_km / (travelled_km + remaining_km),
        ]
        return torch.stack(features).T
