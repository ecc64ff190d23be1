"""The turn costs of the baseline routers."""

import numpy as np

from mobility.kernels.arrays import FloatArray
from mobility.routes.costs import mask_mid_road_u_turns
from mobility.routes.model import RouteModel

# Additive smoothing, so that an unseen turn is unlikely but possible.
_PSEUDO_COUNT = 0.1


def compute_baseline_costs(model: RouteModel) -> dict[str, FloatArray]:
    network, turns, counts = model.network, model.network.turns, model.usage.turns + _PSEUDO_COUNT
    costs = {
        "shortest_path": network.length_m[turns.target],
        "quickest_path": model.edge_time_s[turns.target],
        "turn_frequencies": np.log(np.bincount(turns.source, counts)[turns.source] / counts),
    }
    return {name: mask_mid_road_u_turns(network, turn_costs) for name, turn_costs in costs.items()}
