"""Compares each driven route with the likeliest route between its ends."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged, make_read_only
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.search.scoring import NETWORK_ALONE, Blend, ScoringWorkspace, TurnScorer, begin_query, score_exits
from mobility.routes.travel_time.trip_queries import search_between_ends
from mobility.routes.trips import Trips

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel

# In nats, for a turn to which the model gives no probability.
FORBIDDEN_TURN_COST = 15.0


class RouteComparison(NamedTuple):
    """One item for each trip. Log-probabilities are uncalibrated. The likely route is empty if no legal one exists."""

    driven: PartialRoutes
    likely: PartialRoutes
    log_probs: FloatArray
    likely_log_probs: FloatArray
    # How much likelier NeuroMLR alone finds the likely route. Unlike the blend, it was fitted by maximum likelihood.
    log_prob_gaps: FloatArray
    length_m: FloatArray
    likely_length_m: FloatArray
    # The index of the first driven edge that differs from the likely route's, or -1.
    deviation_indices: IntArray
    has_forbidden_turn: BoolArray


def compare_routes(model: RouteModel, trips: Trips) -> RouteComparison:
    """The trips' times must be on the model's clock. Trips may have loops and forbidden turns."""
    network, driven = model.network, trips.routes
    is_reversed = (trips.edges.sizes == 1) & (driven.end_fractions < driven.start_fractions)
    driven = driven._replace(end_fractions=np.where(is_reversed, driven.start_fractions, driven.end_fractions))
    result = search_between_ends(model, driven, trips.start_s)
    likely, traffic = result.routes, model.get_traffic_vectors(trips.start_s)

    def compute_log_probs(routes: Ragged, blend: Blend) -> tuple[FloatArray, BoolArray]:
        # Searches exclude mid-road U-turns, but drivers make them, and the model has their probability.
        scorer = model.scorer._replace(search_costs=model.scorer.turn_costs, blend=blend)
        return _compute_log_probs(scorer, model.workspaces[0], *make_read_only(routes), traffic)

    log_probs, has_forbidden_turn = compute_log_probs(trips.edges, model.blend)
    driven_log_probs, likely_log_probs = (compute_log_probs(each.edges, NETWORK_ALONE)[0] for each in (driven, likely))
    return RouteComparison(
        driven,
        likely,
        log_probs,
        result.log_probs,
        likely_log_probs - driven_log_probs,
        driven.sum_driven(network.length_m),
        np.where(likely.edges.sizes, likely.sum_driven(network.length_m), np.nan),
        _find_deviations(network.edge_rows, *make_read_only(trips.edges), *likely.edges),
        has_forbidden_turn,
    )


@njit(cache=True, nogil=True)
def _compute_log_probs(
    scorer: TurnScorer, workspace: ScoringWorkspace, offsets: IntArray, edges: IntArray, traffic: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Each route's log-probability, and whether it makes a turn that the network forbids."""
    log_probs, has_forbidden_turn = np.zeros(len(offsets) - 1), np.zeros(len(offsets) - 1, np.bool_)
    geometry = scorer.geometry
    for row in range(len(log_probs)):
        first, last = offsets[row], offsets[row + 1] - 1
        if first >= last:
            continue
        begin_query(scorer, workspace, np.int64(edges[first]), np.int64(edges[last]), traffic[row])
        for index in range(first, last):
            state, cost = np.int64(edges[index]), np.nan
            for turn in range(geometry.offsets[state], geometry.offsets[state + 1]):
                if geometry.target[turn] == edges[index + 1]:
                    score_exits(scorer, workspace, state)
                    cost = workspace.exit_costs[turn - geometry.offsets[state]]
            has_forbidden_turn[row] |= np.isnan(cost)
            log_probs[row] -= cost if np.isfinite(cost) else FORBIDDEN_TURN_COST
    return log_probs, has_forbidden_turn


@njit(cache=True)
def _find_deviations(
    edge_rows: IntArray, offsets: IntArray, edges: IntArray, likely_offsets: IntArray, likely_edges: IntArray
) -> IntArray:
    indices = np.full(len(offsets) - 1, -1)
    for row in range(len(indices)):
        driven, likely = (
            edges[offsets[row] : offsets[row + 1]],
            likely_edges[likely_offsets[row] : likely_offsets[row + 1]],
        )
        for index in range(len(driven) if len(likely) else 0):
            if index == len(likely) or edge_rows[driven[index]] != edge_rows[likely[index]]:
                indices[row] = index
                break
    return indices
