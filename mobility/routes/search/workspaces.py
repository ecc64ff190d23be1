"""A thread's scratch space for route search."""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.routes.search.scoring import ScoringWorkspace, TurnScorer, create_scoring_workspace

# Greedy search stops after this many steps.
MAX_GREEDY_STEPS = 300


class DijkstraWorkspace(NamedTuple):
    """Between searches, `costs` is infinite everywhere."""

    costs: FloatArray
    parents: IntArray
    reached: IntArray
    heap_keys: FloatArray
    heap_items: IntArray
    route: IntArray
    # The turns that a search with a `margin` scored, and their costs.
    scored_turns: IntArray
    scored_costs: FloatArray


def create_workspaces(scorer: TurnScorer) -> tuple[ScoringWorkspace, DijkstraWorkspace]:
    edge_count, capacity = len(scorer.geometry.offsets) - 1, 2 * len(scorer.geometry.target) + 2
    dijkstra = DijkstraWorkspace(
        np.full(edge_count, np.inf),
        np.empty(edge_count, np.int32),
        np.empty(edge_count, np.int32),
        np.empty(capacity),
        np.empty(capacity, np.int32),
        np.empty(edge_count + MAX_GREEDY_STEPS + 1, np.int32),
        np.empty(capacity, np.int64),
        np.empty(capacity),
    )
    return create_scoring_workspace(scorer), dijkstra
