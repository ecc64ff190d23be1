"""Selects the blend of NeuroMLR and the learned costs on validation trips."""

import numpy as np
from numpy.polynomial.polynomial import polyfit, polyval

from mobility.execution.executor import Executor
from mobility.execution.partitions import Broadcast
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.evaluation.metrics import compute_overlap
from mobility.routes.evaluation.scores import get_edge_queries
from mobility.routes.model import RouteModel
from mobility.routes.search.scoring import NETWORK_ALONE, Blend
from mobility.routes.settings import RouteSettings
from mobility.routes.trips import Trips

# The grid of blends: NeuroMLR's fraction of the weight, and the total weight. Larger fractions lose on real validation
# trips, by less than the noise in a few thousand of them, so they could only be selected by chance.
_NETWORK_FRACTIONS = (0.1, 0.2, 0.35, 0.5, 0.65)
_TOTAL_WEIGHTS = (1.5, 2.5)


def select_blend(
    model: Broadcast[RouteModel], valid: Trips, settings: RouteSettings, executor: Executor
) -> tuple[Blend, float]:
    """The blend with the best F1 on the edge queries of `valid`, and that F1."""
    if not settings.learned_costs:
        return NETWORK_ALONE, executor.map_tasks(_compute_f1, (model, valid), [NETWORK_ALONE])[0]
    blends = [
        Blend(round(total * fraction, 3), round(total * (1 - fraction), 3))
        for total in _TOTAL_WEIGHTS
        for fraction in _NETWORK_FRACTIONS
    ]
    scores = np.reshape(
        executor.map_tasks(_compute_f1, (model, valid), blends), (len(_TOTAL_WEIGHTS), len(_NETWORK_FRACTIONS))
    )
    # Neighbouring blends differ by little more than noise, so a parabola fitted over the fractions decides.
    best = int(polyval(_NETWORK_FRACTIONS, polyfit(_NETWORK_FRACTIONS, scores.T, 2)).argmax())
    return blends[best], float(scores.flat[best])


def _compute_f1(shared: tuple[Broadcast[RouteModel], Trips], blend: Blend) -> float:
    model, valid = shared[0].get(), shared[1]
    predicted = model.search(*get_edge_queries(model.network, valid), valid.start_s, blend=blend).routes
    return compute_overlap(model.network, predicted, PartialRoutes.from_whole_edges(valid.edges)).f1
