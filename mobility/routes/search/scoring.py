"""The probability of each exit of one state, computed when a search expands that state."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray, make_read_only
from mobility.kernels.prefetch import prefetch
from mobility.network.graph import Network
from mobility.network.shortest_paths.core_table import tabulate_core
from mobility.network.shortest_paths.hierarchy import (
    ContractionHierarchy,
    HierarchyWorkspace,
    compute_cost_to_target,
    create_hierarchy_workspace,
    set_target,
)
from mobility.routes.costs import mask_mid_road_u_turns
from mobility.routes.search.features import TurnGeometry, build_turn_geometry, fill_turn_features
from mobility.routes.search.mlp import (
    InferenceWeights,
    Mlp,
    MlpWorkspace,
    build_mlp,
    compute_logit,
    create_mlp_workspace,
    prefetch_edge_vector,
    set_query_activations,
)


class Blend(NamedTuple):
    """An exit's score is `network * its logit - costs * the cheapest cost to the destination through it`."""

    network: float
    costs: float


NETWORK_ALONE = Blend(1.0, 0.0)


class TurnScorer(NamedTuple):
    geometry: TurnGeometry
    mlp: Mlp
    turn_costs: FloatArray
    # `turn_costs`, but infinite for the turns that no search may take.
    search_costs: FloatArray
    # Its distances are lower bounds under `search_costs`, and are exact from model format 3.
    hierarchy: ContractionHierarchy
    blend: Blend
    max_cost_gap: float


class ScoringWorkspace(NamedTuple):
    """Scratch space for one thread."""

    potentials: HierarchyWorkspace
    mlp: MlpWorkspace
    # The query's first and last edge.
    query_edges: IntArray
    # The result of `score_exits`.
    exit_costs: FloatArray


def build_turn_scorer(
    network: Network, weights: InferenceWeights, turn_costs: FloatArray, hierarchy: ContractionHierarchy, blend: Blend
) -> TurnScorer:
    geometry, search_costs = make_read_only((build_turn_geometry(network), mask_mid_road_u_turns(network, turn_costs)))
    hierarchy = tabulate_core(hierarchy, network.spatial_ranks)
    return TurnScorer(geometry, build_mlp(weights), turn_costs, search_costs, hierarchy, blend, weights.max_cost_gap)


def create_scoring_workspace(scorer: TurnScorer) -> ScoringWorkspace:
    return ScoringWorkspace(
        create_hierarchy_workspace(scorer.hierarchy),
        create_mlp_workspace(scorer.mlp),
        np.zeros(2, np.int64),
        np.zeros(np.diff(scorer.geometry.offsets).max()),
    )


@njit(cache=True, _nrt=False)
def begin_query(
    scorer: TurnScorer, workspace: ScoringWorkspace, origin: int, destination: int, traffic: FloatArray
) -> None:
    workspace.query_edges[0], workspace.query_edges[1] = origin, destination
    set_query_activations(scorer.mlp, workspace.mlp, destination, traffic)
    set_target(scorer.hierarchy, workspace.potentials, destination)


@njit(cache=True, forceinline=True, _nrt=False)
def score_exits(scorer: TurnScorer, workspace: ScoringWorkspace, state: int) -> None:
    """Writes the negative log-probability of each turn of `state` to `workspace.exit_costs`.

    A turn that no search may take gets infinity. Drivers do take such turns, so the others are not renormalised.
    """
    geometry, mlp, scores, blend = scorer.geometry, scorer.mlp, workspace.exit_costs, scorer.blend
    first_turn = geometry.offsets[state]
    exit_count = geometry.offsets[state + 1] - first_turn
    if exit_count <= 1:
        scores[:exit_count] = 0.0
        return
    _prefetch_state(geometry, mlp, state)
    prefetch(scorer.search_costs, first_turn)
    cheapest = 0
    for slot in range(exit_count):
        scores[slot] = 0.0
        if blend.costs:
            remaining = compute_cost_to_target(
                scorer.hierarchy, workspace.potentials, geometry.target[first_turn + slot]
            )
            scores[slot] -= blend.costs * (scorer.turn_costs[first_turn + slot] + remaining)
        cheapest = slot if scores[slot] > scores[cheapest] else cheapest
    # The cheapest exit is most often the next state to be scored.
    _prefetch_state(geometry, mlp, geometry.target[first_turn + cheapest])
    min_score, close_count = scores[cheapest] - scorer.max_cost_gap, 0
    for slot in range(exit_count):
        close_count += scores[slot] > min_score
    if blend.network and close_count > 1:
        origin, destination, cheapest_logit = workspace.query_edges[0], workspace.query_edges[1], 0.0
        # Logits are taken relative to that of the cheapest exit, which therefore comes first.
        for rank in range(exit_count):
            slot = cheapest if rank == 0 else rank - (rank <= cheapest)
            if scores[slot] > min_score:
                fill_turn_features(geometry, first_turn + slot, origin, destination, workspace.mlp.turn_features)
                logit = float(compute_logit(mlp, workspace.mlp, state, geometry.target[first_turn + slot]))
                cheapest_logit = logit if rank == 0 else cheapest_logit
                scores[slot] += blend.network * (logit - cheapest_logit)
    max_score = -np.inf
    for slot in range(exit_count):
        max_score = max(max_score, scores[slot])
    total = 0.0
    for slot in range(exit_count):
        total += np.exp(scores[slot] - max_score)
    log_normalizer = max_score + np.log(total)
    for slot in range(exit_count):
        is_allowed = max_score > -np.inf and scorer.search_costs[first_turn + slot] < np.inf
        scores[slot] = log_normalizer - scores[slot] if is_allowed else np.inf


@njit(cache=True, forceinline=True, _nrt=False)
def _prefetch_state(geometry: TurnGeometry, mlp: Mlp, state: int) -> None:
    prefetch_edge_vector(mlp.state, state)
    prefetch(geometry.angle_features, geometry.offsets[state])
    for turn in range(geometry.offsets[state], geometry.offsets[state + 1]):
        prefetch_edge_vector(mlp.exit, geometry.target[turn])
        prefetch(geometry.endpoints_km, geometry.target[turn])
