"""Moves a route model to a changed network, without trips."""

from dataclasses import replace

import numpy as np

from mobility.execution.executor import Executor
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray
from mobility.network.graph import Network
from mobility.network.migration.edge_matching import NetworkChange
from mobility.network.migration.sources import Sources, find_sources
from mobility.routes.model import RouteModel
from mobility.routes.settings import RouteSettings
from mobility.routes.training.components import export_components
from mobility.routes.training.state import OUTPUT_LAYER_KEY, TURN_WITHIN_EDGE, TrainableState, transfer_state
from mobility.routes.training.turn_costs import shrink_effects
from mobility.routes.travel_time.migration import migrate_time_components
from mobility.routes.usage import Usage

# NeuroMLR loses about three times as much accuracy to new roads as the costs do.
_LOGIT_EXPONENT = 3


def move_to_network(
    model: RouteModel, change: NetworkChange, settings: RouteSettings, executor: Executor
) -> tuple[RouteModel, float]:
    """Matched roads keep what was learned about them. Others get their vectors from the anchors and the GCN.

    Also returns the retention: the fraction of the learned trips' choices at junctions that have no new exit.
    """
    assert model.trainable_state is not None
    network, matches, sources = change.new, change.mapping.matches, find_sources(change)
    usage = transfer_usage(model.usage, change, sources)
    is_choice = _count_exits(network, ~network.is_u_turn) > 1
    is_within_edge = (sources.continued_rows >= 0) & ~is_choice[network.turns.source]
    source_turns = np.where(is_within_edge, TURN_WITHIN_EDGE, sources.turns)
    has_new_exit = _count_exits(network, ~network.is_u_turn & (sources.turns < 0) & (sources.continued_rows < 0)) > 0
    retention = 1 - int(usage.edges[is_choice & has_new_exit].sum()) / max(int(usage.edges[is_choice].sum()), 1)
    state = _shrink_state(model.trainable_state, retention)
    state = transfer_state(state, network, sources.rows, sources.nodes, source_turns)
    shared_m = (matches.new_ends - matches.new_starts) * network.length_m[matches.new_rows]
    traffic, travel_times, duration_model = migrate_time_components(
        model, network, matches.old_rows, matches.new_rows, shared_m
    )
    offsets_m = model.endpoint_weights.lateral_offsets_m
    if len(offsets_m):
        offsets_m = np.append(offsets_m, offsets_m.dtype.type(0))[sources.rows[network.edge_rows]]
    moved = replace(
        model,
        network=network,
        **export_components(network, state, settings, executor)._asdict(),
        traffic=traffic,
        travel_times=travel_times,
        duration_model=duration_model,
        usage=usage,
        endpoint_weights=model.endpoint_weights._replace(lateral_offsets_m=offsets_m),
        trainable_state=state,
        # Closures and delays are indexed by the old edges.
        conditions=RouteModel.conditions,
    )
    return moved, retention


def _count_exits(network: Network, turn_mask: BoolArray) -> IntArray:
    return np.bincount(network.turns.source[turn_mask], minlength=network.edge_count)


def _shrink_state(state: TrainableState, retention: float) -> TrainableState:
    """Moves the costs towards those of an untrained model, and NeuroMLR's logits towards 0. Training undoes both.

    The trips were evidence only against the alternatives that they had. A model without costs has no such fallback.
    """
    if state.cost_effects is None:
        return state
    weights = state.weights | {OUTPUT_LAYER_KEY: state.weights[OUTPUT_LAYER_KEY] * retention**_LOGIT_EXPONENT}
    return state._replace(weights=weights, cost_effects=shrink_effects(state.cost_effects, retention))


def transfer_usage(usage: Usage, change: NetworkChange, sources: Sources) -> Usage:
    """The counts on the new network. Those of restriction copies go to their edges."""
    old, new, matches = change.old, change.new, change.mapping.matches

    def transfer_counts(counts: IntArray, weights: FloatArray) -> IntArray:
        matched_counts = np.bincount(old.edge_rows, counts)[matches.old_rows] * weights
        return np.bincount(matches.new_rows, matched_counts, new.edge_count).round().astype(counts.dtype)

    row_turns = old.find_turns(old.edge_rows[old.turns.source], old.turns.target)
    # The last item, at the index -1, is 0.
    turn_counts = np.bincount(row_turns[row_turns >= 0], usage.turns[row_turns >= 0], len(row_turns) + 1)
    edge_counts = np.append(np.bincount(old.edge_rows, usage.edges), 0)
    turns = turn_counts[sources.turns] + edge_counts[sources.continued_rows]
    return usage._replace(
        turns=np.where(new.turns.source < new.edges.num_rows, turns, 0).astype(usage.turns.dtype),
        # A trip drives every part of a split edge, but starts and ends on only one.
        edges=transfer_counts(usage.edges, matches.new_ends - matches.new_starts),
        origins=transfer_counts(usage.origins, matches.old_ends - matches.old_starts),
        destinations=transfer_counts(usage.destinations, matches.old_ends - matches.old_starts),
    )
