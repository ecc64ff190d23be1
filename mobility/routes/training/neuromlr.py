"""The NeuroMLR network. A state is a directed edge, and an action is a turn onto one of its exits.

Shapes: E edges, Q trips, C choices, T turns. The MLP's first layer is a sum of one term for each of its inputs, so each
term is computed once for a trip or a choice, not once for every turn.
"""

import warnings
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from mobility.kernels.arrays import FloatArray
from mobility.network.roads import MAX_ROAD_CLASSES
from mobility.routes.search.features import TURN_FEATURE_COUNT
from mobility.routes.settings import RouteSettings

# The import warns of TorchScript, in layers that are not used here.
with warnings.catch_warnings(action="ignore", category=FutureWarning):
    from torch_geometric.nn import GCNConv

EDGE_FEATURE_COUNT = MAX_ROAD_CLASSES + 4
_EDGE_EMBEDDING_WIDTH = 32


class EdgeBatch(NamedTuple):
    """Some edges, with the subgraph that the GCN's second layer needs to embed their sources and targets."""

    # Indices in the network: the edges' distinct nodes, and the nodes that those aggregate, which include themselves.
    nodes: Tensor
    neighbours: Tensor
    arcs: Tensor  # (2, arcs) an index in `neighbours`, and one in `nodes`
    arc_weights: Tensor
    node_positions: Tensor  # (2 * E,) each edge's source and target, as indices in `nodes`
    features: Tensor  # (E, EDGE_FEATURE_COUNT)
    embedding_rows: Tensor  # (E,) each edge's row in the embedding table, or 0 if it has none


class ChoiceBatch(NamedTuple):
    """States, each with all its turns."""

    edges: EdgeBatch  # the trips' destinations, then the choices' states, then the turns' exits
    traffic: Tensor  # (Q, components)
    trips: Tensor  # (C,)
    turns: Tensor  # (T,) indices in the network
    choices: Tensor  # (T,)
    is_turn: Tensor  # (T,) False for padding
    turn_features: Tensor  # (T, TURN_FEATURE_COUNT)


class NeuroMLR(nn.Module):
    node_features: Tensor
    all_arcs: Tensor
    all_arc_weights: Tensor

    def __init__(
        self,
        settings: RouteSettings,
        node_features: FloatArray,
        propagation: sparse.csr_array,
        embedded_edge_count: int,
        traffic_width: int,
    ) -> None:
        super().__init__()
        self.settings, self.trains_nodes = settings, settings.trains_node_vectors
        node_width = node_features.shape[1]
        if self.trains_nodes:
            # Fine-tuning adds to the Lipschitz vectors, so a node that is new to the model has those alone.
            self.node_offsets = nn.Parameter((torch.zeros if settings.lipschitz else torch.randn)(node_features.shape))
            arcs = propagation.tocoo()
            self.register_buffer("all_arcs", torch.tensor(np.stack([arcs.col, arcs.row])).long(), persistent=False)
            self.register_buffer("all_arc_weights", torch.tensor(arcs.data), persistent=False)
        else:
            # The first layer's aggregation of constant vectors is constant.
            node_features = propagation @ node_features
        self.register_buffer("node_features", torch.tensor(node_features), persistent=False)
        if settings.gcn:
            self.first_convolution = GCNConv(node_width, settings.node_width, normalize=False)
            self.second_convolution = GCNConv(settings.node_width, settings.node_width, normalize=False)
            node_width = settings.node_width
        edge_width, hidden = 2 * node_width, settings.hidden
        if settings.extra_inputs:
            self.edge_embedding = nn.Embedding(embedded_edge_count + 1, _EDGE_EMBEDDING_WIDTH)
            nn.init.zeros_(self.edge_embedding.weight)
            self.turn_projection = nn.Linear(TURN_FEATURE_COUNT, hidden[0], bias=False)
            edge_width += EDGE_FEATURE_COUNT + _EDGE_EMBEDDING_WIDTH
        self.state_projection = nn.Linear(edge_width, hidden[0], bias=False)
        self.exit_projection = nn.Linear(edge_width, hidden[0], bias=False)
        self.destination_projection = nn.Linear(edge_width, hidden[0])
        self.traffic_projection = nn.Parameter(torch.zeros(traffic_width, hidden[0]))
        self.hidden_layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(hidden))
        self.output_layer = nn.Linear(hidden[-1], 1, bias=False)

    def embed_edges(self, batch: EdgeBatch) -> Tensor:
        edges = self._embed_nodes(batch).index_select(0, batch.node_positions).view(len(batch.features), -1)
        if not self.settings.extra_inputs:
            return edges
        rows, table = batch.embedding_rows, self.edge_embedding.weight
        if self.training:
            # Dropping some embeddings trains the network for the edges that have none.
            rows = rows * (torch.rand(len(table), device=rows.device) >= self.settings.dropout).index_select(0, rows)
        embeddings = table.index_select(0, rows) * (rows > 0)[:, None]
        return torch.cat([edges, batch.features, embeddings], dim=1)

    def _embed_nodes(self, batch: EdgeBatch) -> Tensor:
        if not self.settings.gcn:
            return self.node_features.index_select(0, batch.nodes) + self.node_offsets.index_select(0, batch.nodes)
        layer = self.first_convolution
        if self.trains_nodes:
            hidden = layer(self.node_features + self.node_offsets, self.all_arcs, self.all_arc_weights)
            hidden = hidden.index_select(0, batch.neighbours)
        else:
            hidden = nn.functional.linear(
                self.node_features.index_select(0, batch.neighbours), layer.lin.weight, layer.bias
            )
        return self.second_convolution(hidden.relu(), batch.arcs, batch.arc_weights).relu()

    def compute_logits(self, batch: ChoiceBatch) -> Tensor:
        """(T,) logits, whose softmax over a state's exits is the probability of each."""
        sizes = [len(batch.traffic), len(batch.trips), len(batch.turns)]
        destinations, states, exits = self.embed_edges(batch.edges).split(sizes)
        trips = self.destination_projection(destinations) + batch.traffic @ self.traffic_projection
        scale = 1.0
        if self.training and self.settings.dropout:
            # One mask for a whole trip, so that the exits of a state are compared by the same units. Applied to the
            # ReLU's terms, it has the same effect as on its output, which has a row for every turn.
            scale = 1 / (1 - self.settings.dropout)
            trips = trips.masked_fill(torch.rand_like(trips, dtype=torch.float32) < self.settings.dropout, -torch.inf)
        choices = scale * (self.state_projection(states) + trips.float().index_select(0, batch.trips))
        weight = self.exit_projection.weight
        if self.settings.extra_inputs:
            # One product for both terms.
            exits, weight = (
                torch.cat([exits, batch.turn_features], 1),
                torch.cat([weight, self.turn_projection.weight], 1),
            )
        hidden = nn.functional.linear(exits, weight * scale)
        hidden = hidden.add_(choices.to(hidden.dtype).index_select(0, batch.choices)).relu_()
        for layer in self.hidden_layers:
            hidden = layer(hidden).relu_()
        return (hidden.float() * self.output_layer.weight).sum(1)

    def forward(self, batch: ChoiceBatch, taken_turns: Tensor, weights: Tensor) -> Tensor:
        """The sum of each choice's cross-entropy times its weight. `taken_turns` has indices in the network."""
        logits, choices = self.compute_logits(batch), batch.choices
        logits = logits.masked_fill(~batch.is_turn, -1e30)
        maxima = torch.zeros_like(weights).scatter_reduce(0, choices, logits.detach(), "amax", include_self=False)
        logits = logits - maxima.index_select(0, choices)
        is_taken = (batch.turns == taken_turns.index_select(0, choices)) & batch.is_turn
        normalizers = torch.zeros_like(weights).index_add(0, choices, logits.exp())
        taken_logits = torch.zeros_like(weights).index_add(0, choices, logits * is_taken)
        # A normalizer is at least 1, unless a full batch truncated the choice's turns. Its weight is then 0.
        return ((normalizers.clamp(min=0.5).log() - taken_logits) * weights).sum()
