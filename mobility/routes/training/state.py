"""What a route model stores so that it can be trained further or moved to another network. It needs no torch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.graph import Network

# In `source_turns`: a turn that continues along one edge of the old network, at a node that is no junction.
TURN_WITHIN_EDGE = -2
# Before the softplus, so such a turn costs almost nothing, and splitting an edge leaves the cost of a route unchanged.
_WITHIN_EDGE_EFFECT = -8.0
# Keys in `TrainableState.weights`. These two parameters grow with the network, and are stored as float16.
NODE_OFFSETS_KEY, EDGE_EMBEDDING_KEY = "node_offsets", "edge_embedding.weight"
# NeuroMLR's logits are proportional to this parameter.
OUTPUT_LAYER_KEY = "output_layer.weight"


class Anchors(NamedTuple):
    """The positions of the Lipschitz anchors, and the moments that standardise the closeness to each."""

    lon: FloatArray
    lat: FloatArray
    mean: FloatArray
    std: FloatArray


class CostEffects(NamedTuple):
    """The parameters of the learned costs, each with its Fisher information: the weight of the evidence for it."""

    # The effects that depend on no map: an intercept, and those of road classes, turn angles and pairs of classes.
    shared: FloatArray
    shared_information: FloatArray
    # Edges by the effects of their street, of their node pair, of themselves, and on the turns onto them.
    edges: FloatArray
    edge_information: FloatArray
    turns: FloatArray
    turn_information: FloatArray


class TrainableState(NamedTuple):
    # NeuroMLR's state dict.
    weights: dict[str, FloatArray | IntArray]
    # Each edge's row in NeuroMLR's embedding table, or 0 if it has none.
    embedding_rows: IntArray
    # The label of each road class code. Other labels share the last code.
    road_classes: tuple[str, ...]
    # None where the settings turn `lipschitz` or `learned_costs` off.
    anchors: Anchors | None
    cost_effects: CostEffects | None


def transfer_state(
    state: TrainableState, network: Network, source_rows: IntArray, source_nodes: IntArray, source_turns: IntArray
) -> TrainableState:
    """The state on `network`. The arrays give the old index of each of its edge rows, nodes and turns, or -1."""
    source_edges, weights, effects = source_rows[network.edge_rows], dict(state.weights), state.cost_effects
    if NODE_OFFSETS_KEY in weights:
        weights[NODE_OFFSETS_KEY] = _take_or_zero(weights[NODE_OFFSETS_KEY], source_nodes)
    if effects is not None:
        turns = _take_or_zero(effects.turns, source_turns)
        turns[source_turns == TURN_WITHIN_EDGE] = _WITHIN_EDGE_EFFECT
        effects = effects._replace(
            edges=_take_or_zero(effects.edges, source_edges),
            turns=turns,
            edge_information=_take_or_zero(effects.edge_information, source_edges),
            turn_information=_take_or_zero(effects.turn_information, source_turns),
        )
    embedding_rows = _take_or_zero(state.embedding_rows, source_edges)
    return state._replace(weights=weights, embedding_rows=embedding_rows, cost_effects=effects)


def _take_or_zero(values: NDArray[Any], indices: IntArray) -> NDArray[Any]:
    """Zeros for a negative index."""
    taken = values[np.maximum(indices, 0)]
    taken[indices < 0] = 0
    return taken
