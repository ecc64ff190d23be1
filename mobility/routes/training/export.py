"""Folds NeuroMLR's weights into the tables that search reads, so that search needs no torch."""

from typing import Any

import numpy as np
import torch

from mobility.routes.search.mlp import InferenceWeights, compress_weights
from mobility.routes.training.encoding import BatchEncoder
from mobility.routes.training.examples import RouteTask
from mobility.routes.training.fixed_shapes import Sizer
from mobility.training.weights import view_as_tensors

# Limits the memory of the GCN's intermediate results.
_EDGES_PER_BATCH = 1 << 17


@torch.no_grad()
def export_weights(task: RouteTask) -> InferenceWeights:
    """Runs the GCN over the whole network, with the task's initial weights."""
    assert task.initial_weights is not None
    module, encoder = task.create_module().eval(), BatchEncoder(task.tables, torch.device("cpu"))
    module.load_state_dict(view_as_tensors(task.initial_weights))
    settings, edge_count = task.settings, len(task.tables.edge_nodes)
    projections = module.state_projection, module.exit_projection, module.destination_projection
    tables = torch.empty(len(projections), edge_count, settings.hidden[0])
    for edges in torch.arange(edge_count).split(_EDGES_PER_BATCH):
        vectors = module.embed_edges(encoder.encode_edges(edges, Sizer()))
        for table, projection in zip(tables, projections, strict=True):
            table[edges] = projection(vectors)
    layers = [
        torch.cat([layer.get_parameter("bias"), layer.get_parameter("weight").T.flatten()])
        for layer in module.hidden_layers
    ]
    tensors = (
        *tables,
        module.traffic_projection,
        module.turn_projection.weight.T if settings.extra_inputs else torch.zeros(0, settings.hidden[0]),
        torch.tensor(settings.hidden),
        torch.cat([*layers, module.output_layer.weight[0]]),
    )
    arrays: list[Any] = [np.ascontiguousarray(tensor.detach()) for tensor in tensors]
    return compress_weights(InferenceWeights(*arrays))
