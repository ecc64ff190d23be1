"""Viterbi decoding of one trip's observations, with a beam.

At each observation the vehicle is on a candidate link or off the map. It reaches a link by driving, by holding its
position (it stood still, or the observation is an outlier), or by starting a new part. The off-map state competes with
detours: it explains fixes on a street that the map lacks or forbids without inventing a path around that street.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.geo.spatial_index import find_edges_in_radius
from mobility.kernels.arrays import IntArray, ensure_capacity
from mobility.kernels.prefetch import prefetch
from mobility.matching.graph.search_graph import SearchGraph, find_edge
from mobility.matching.hmm.search import (
    MAX_CANDIDATE_COUNT,
    NO_PATH,
    SAME_LINK,
    SearchStep,
    SearchWorkspace,
    compute_detour_speed_mps,
    compute_u_turn_cost_m,
    search_paths,
)
from mobility.matching.jit import ZERO, Record, RecordArray, njit_no_alloc
from mobility.matching.preprocessing.observations import compute_distance_m
from mobility.matching.settings import DecoderWeights


class Transition(IntEnum):
    START = 0
    DRIVE = 1
    # A U-turn at the previous position, followed by driving.
    REVERSE = 2
    HOLD = 3
    OFF_MAP = 4


# A position on a link, which the vehicle reached at the observation `anchor`. It came by `transition` from the state
# `previous`, through the links `paths[first_link:end_link]`, which are listed last to first. That path is `detour_m`
# longer than the direct one. `score` and `emission_cost` are in nats. `ambiguity` is the filtered probability of the
# other candidates. An OFF_MAP state has only `score`, `transition` and `previous`.
STATE = np.dtype(
    [
        *((name, np.float64) for name in ("score", "offset_m")),
        *((name, np.float32) for name in ("emission_cost", "ambiguity", "detour_m", "detour_speed_mps")),
        *((name, np.int64) for name in ("first_link", "end_link", "previous")),
        *((name, np.int32) for name in ("link", "anchor", "transition")),
    ],
    align=True,
)
_MAX_HOLD_COUNT = 4
# States within this many nats of the best stay alive. They cost no search time until the better ones fail.
_STATE_BEAM_WIDTH = 20.0
_OUTLIER_COST = 10.0
# Starting or ending off the map saves a transition, so it costs this instead.
_OFF_MAP_END_COST = 5.0
# The minimum noise of a stationary receiver.
_STATIONARY_NOISE_M = 15.0
# Junctions are wide and drivers cut corners. So the emission cost of a link's end is capped, below the cost of a detour
# through a side street that the observation happens to lie on.
_JUNCTION_RADIUS_M, _MAX_JUNCTION_EMISSION_COST = 5.0, 2.5
# A step's reach is the distance covered at _SLOW_SPEED_MPS, up to a time and a multiple of the straight-line distance
# beyond which a stop is likelier than a detour.
_SLOW_SPEED_MPS, _MAX_REACH_S, _MAX_CIRCUITY = 7.5, 300.0, 5.0
# The vehicle has left the map if two consecutive observations have no candidate, and it was unmatched for this long.
_MIN_ABSENCE_S = 15.0
# A gap is long, and is not bridged, if it is this many times the typical time of the best path across it.
_LONG_GAP_RATIO = 5.0
# The errors of dense observations are correlated, so their emission costs overstate the evidence for a parallel road.
# A break therefore costs at least _DENSE_BREAK_COST at a step of 0 s, falling to 0 at _DENSE_STEP_S.
_DENSE_BREAK_COST, _DENSE_STEP_S = 30.0, 20.0
# Added to the time available for a detour, because an observation's position is a mean over several seconds.
_DETOUR_SLACK_S = 5.0
_DETOUR_REFERENCE_S, _MIN_DETOUR_TIME_FACTOR = 20.0, 0.4


class Lattice(NamedTuple):
    states: RecordArray
    paths: IntArray


class Tolerances(NamedTuple):
    """The error model of one trip."""

    noise_m: float
    # A fix is often up to `error_m` from the road, and rarely up to `search_radius_m`.
    error_m: float
    search_radius_m: float
    max_speed_mps: float


class _Layer(NamedTuple):
    """The states `first .. end` of one observation. The last is the off-map state."""

    first: int
    end: int
    # The best state on a link, or -1.
    best_on_map: int


class _Entry(NamedTuple):
    """The best predecessor of a state that needs no path, and the score after the transition from it."""

    previous: int
    score: float


@njit(cache=True)
def decode_trip(
    graph: SearchGraph,
    workspace: SearchWorkspace,
    weights: DecoderWeights,
    tolerances: Tolerances,
    observations: RecordArray,
    lattice: Lattice,
) -> Lattice:
    """Sets each observation's `state`. Returns the lattice, which reuses the given buffers if they are large enough."""
    (states, paths), budget = lattice, workspace.expansion_budget
    layer, path_end, last_with_candidates = _Layer(ZERO, ZERO, ZERO - 1), ZERO, ZERO
    for index in range(len(observations)):
        observation = observations[index]
        states = ensure_capacity(states, layer.end + MAX_CANDIDATE_COUNT + _MAX_HOLD_COUNT + 1)
        candidate_count = _find_candidates(graph, workspace, weights, tolerances, observations, index)
        observation.has_candidates = candidate_count > 0
        m_per_nat = _compute_m_per_nat(weights, observations[last_with_candidates], observation)
        step = SearchStep(observation.x_m, observation.y_m, m_per_nat, ZERO, candidate_count)
        break_cost, off_map_cost = _compute_off_map_costs(weights, observations, index)
        start = _find_best_entry(states, layer, break_cost + weights.jump_cost, break_cost / 2)
        base_score, expansion_count = _find_best_entry(states, layer, 0.0, 0.0).score, 0
        _set_start_costs(workspace, step, start.score - base_score)
        if candidate_count and layer.best_on_map >= 0 and budget[0] <= budget[1]:
            on_map = states[layer.first : layer.end - 1]
            step = _initialize_sources(
                graph, workspace, weights, tolerances, observations, index, on_map, base_score, step
            )
            expansion_count = search_paths(graph, workspace, weights, step)
            budget[0] += expansion_count
        observation.follows_long_gap = index > 0 and _is_unbridgeable_gap(workspace, step, observations, index)
        if observation.follows_long_gap:
            break_cost, start = 0.0, _find_best_entry(states, layer, 0.0, 0.0)
            _set_start_costs(workspace, step, 0.0)

        paths = ensure_capacity(paths, path_end + candidate_count * (expansion_count + 1))
        end, path_end = _add_candidate_states(
            workspace, step, base_score, start, index, layer, Lattice(states, paths), path_end
        )
        off_map = _find_best_entry(states, layer, break_cost / 2, 0.0)
        if not observation.follows_long_gap and not _has_left_map(observations, index, last_with_candidates):
            end = _add_hold_states(weights, tolerances, observations, index, states, layer, end)
        states[end].transition, states[end].previous = Transition.OFF_MAP, off_map.previous
        states[end].score = off_map.score + off_map_cost
        layer = _Layer(layer.end, end + 1, _find_best_state(states, layer.end, end))
        last_with_candidates = index if candidate_count else last_with_candidates

    state = _find_best_entry(states, layer, 0.0, 0.0).previous
    for index in range(len(observations) - 1, -1, -1):
        observations[index].state, state = state, states[state].previous
        observations[index].alternative_count = 0
    _count_alternatives(observations, states, np.arange(layer.first, layer.end - 1))
    return Lattice(states, paths)


@njit_no_alloc
def _count_alternatives(observations: RecordArray, states: RecordArray, live_states: IntArray) -> None:
    """Follows the paths to the last observation's `live_states` backward until they merge. Overwrites `live_states`."""
    live_count = len(live_states)
    for index in range(len(observations) - 1, -1, -1):
        if live_count < 2:
            return
        observations[index].alternative_count, distinct_count = live_count - 1, 0
        for slot in range(live_count):
            live_states[distinct_count], duplicate = states[live_states[slot]].previous, 0
            while live_states[duplicate] != live_states[distinct_count]:
                duplicate += 1
            distinct_count += duplicate == distinct_count
        live_count = distinct_count


@njit_no_alloc
def _find_candidates(
    graph: SearchGraph,
    workspace: SearchWorkspace,
    weights: DecoderWeights,
    tolerances: Tolerances,
    observations: RecordArray,
    index: int,
) -> int:
    """Fills `workspace.candidates` and returns their count."""
    observation, radius_m = observations[index], tolerances.search_radius_m
    buffers = workspace.near_links, workspace.near_distances_m, workspace.near_offsets_m
    count = find_edges_in_radius(graph.grid, observation.x_m, observation.y_m, radius_m, *buffers)
    count = count or find_edges_in_radius(graph.grid, observation.x_m, observation.y_m, 2 * radius_m, *buffers)
    for near_link in workspace.near_links[:count]:
        prefetch(graph.links, near_link)
        prefetch(workspace.labels, near_link)
    is_origin, is_destination = index == 0 or observation.follows_gap, _is_last_of_run(observations, index)
    for slot in range(count):
        candidate = workspace.candidates[slot]
        candidate.link, candidate.offset_m = workspace.near_links[slot], workspace.near_offsets_m[slot]
        candidate.distance_m = workspace.near_distances_m[slot]
        link = graph.links[candidate.link]
        cost = _compute_emission_cost(candidate.distance_m, tolerances.noise_m, weights)
        is_at_junction = min(candidate.offset_m, link.length_m - candidate.offset_m) < _JUNCTION_RADIUS_M
        if is_at_junction and candidate.distance_m < tolerances.error_m:
            cost = min(cost, _MAX_JUNCTION_EMISSION_COST)
        candidate.emission_cost, candidate.prior_cost = cost, link.occupancy_cost
        if is_origin or is_destination:
            edge = graph.edges[find_edge(graph, candidate.link, candidate.offset_m)]
            candidate.prior_cost += edge.origin_cost if is_origin else edge.destination_cost
    return count


@njit_no_alloc
def _is_last_of_run(observations: RecordArray, index: int) -> bool:
    return index == len(observations) - 1 or observations[index + 1].follows_gap


@njit_no_alloc
def _compute_emission_cost(distance_m: float, noise_m: float, weights: DecoderWeights) -> float:
    """The cost in nats of an observation at `distance_m` from the vehicle."""
    variance, degrees = weights.road_error_m**2 + (weights.noise_gain * noise_m) ** 2, weights.degrees_of_freedom
    return (degrees + 1) / 2 * np.log(1 + distance_m**2 / (variance * degrees))


@njit_no_alloc
def _compute_m_per_nat(weights: DecoderWeights, previous: Record, observation: Record) -> float:
    reach_m, elapsed_s = compute_distance_m(previous, observation), observation.arrival_s - previous.departure_s
    if elapsed_s > 0:
        reach_m = min(max(reach_m, _SLOW_SPEED_MPS * min(elapsed_s, _MAX_REACH_S)), _MAX_CIRCUITY * reach_m)
    return weights.detour_scale_m + weights.detour_scale_ratio * reach_m


@njit_no_alloc
def _compute_off_map_costs(weights: DecoderWeights, observations: RecordArray, index: int) -> tuple[float, float]:
    """The cost of leaving the map and returning, of which half is charged for each, and the off-map emission cost."""
    # The first observation takes the length of the step after it.
    step_index = min(max(index, 1), len(observations) - 1)
    previous, observation = observations[max(step_index - 1, 0)], observations[step_index]
    elapsed_s = observation.arrival_s - previous.departure_s
    if not elapsed_s >= 0:
        elapsed_s = compute_distance_m(previous, observation) / _SLOW_SPEED_MPS
    break_cost = min(weights.break_cost + weights.break_cost_per_s * elapsed_s, weights.max_break_cost)
    off_map_cost = min(weights.off_map_cost + weights.off_map_cost_per_s * elapsed_s, weights.max_break_cost)
    off_map_cost += _OFF_MAP_END_COST * (index == 0 or index == len(observations) - 1)
    return max(break_cost, _DENSE_BREAK_COST * (1 - elapsed_s / _DENSE_STEP_S)), off_map_cost


@njit_no_alloc
def _find_best_state(states: RecordArray, first: int, end: int) -> int:
    """Returns -1 if the range is empty."""
    best = first if first < end else -1
    for index in range(first + 1, end):
        if states[index].score < states[best].score:
            best = index
    return best


@njit_no_alloc
def _find_best_entry(states: RecordArray, layer: _Layer, cost_from_map: float, cost_from_off_map: float) -> _Entry:
    if layer.end == 0:
        return _Entry(ZERO - 1, 0.0)
    off_map_score = states[layer.end - 1].score + cost_from_off_map
    if layer.best_on_map >= 0 and states[layer.best_on_map].score + cost_from_map <= off_map_score:
        return _Entry(layer.best_on_map, states[layer.best_on_map].score + cost_from_map)
    return _Entry(layer.end - 1, off_map_score)


@njit_no_alloc
def _set_start_costs(workspace: SearchWorkspace, step: SearchStep, start_cost: float) -> None:
    """Gives each candidate the cost of starting a new part there, which a path must beat."""
    for candidate in workspace.candidates[: step.candidate_count]:
        candidate.local_cost_m = (candidate.emission_cost + candidate.prior_cost) * step.m_per_nat
        candidate.cost_m, candidate.predecessor = candidate.local_cost_m + start_cost * step.m_per_nat, NO_PATH


@njit_no_alloc
def _initialize_sources(
    graph: SearchGraph,
    workspace: SearchWorkspace,
    weights: DecoderWeights,
    tolerances: Tolerances,
    observations: RecordArray,
    index: int,
    live_states: RecordArray,
    base_score: float,
    step: SearchStep,
) -> SearchStep:
    """Adds a source for each live state and for its U-turn. Only length beyond the straight line has a cost."""
    observation, count = observations[index], 0
    # Time spent holding does not count, or ignoring one fix would make a detour plausible.
    detour_time_s = observation.arrival_s - observations[index - 1].departure_s + _DETOUR_SLACK_S
    detour_time_s *= _compute_detour_time_factor(detour_time_s)
    for state_index in range(len(live_states)):
        state = live_states[state_index]
        anchor, link = observations[state.anchor], graph.links[state.link]
        straight_m, elapsed_s = compute_distance_m(anchor, observation), observation.arrival_s - anchor.departure_s
        max_length_m = tolerances.max_speed_mps * elapsed_s + 2 * tolerances.search_radius_m
        # At the start of a part, the opposite direction is a separate candidate.
        for is_reversed in range(1 + (link.reverse >= 0 and state.transition != Transition.START)):
            source = workspace.sources[count]
            source.state, source.is_reversed = state_index, is_reversed
            source.link = link.reverse if is_reversed else state.link
            source.offset_m = link.length_m - state.offset_m if is_reversed else state.offset_m
            source.cost_m = (state.score - base_score) * step.m_per_nat - straight_m
            source.cost_m += is_reversed * compute_u_turn_cost_m(weights, step.m_per_nat)
            source.direct_length_m, source.detour_time_s = straight_m + 2 * tolerances.error_m, detour_time_s
            source.max_length_m = np.inf if np.isnan(max_length_m) else max_length_m
            source.min_elapsed_s, source.max_elapsed_s = elapsed_s, observation.departure_s - anchor.arrival_s
            count += 1
    return SearchStep(step.x_m, step.y_m, step.m_per_nat, count, step.candidate_count)


@njit_no_alloc
def _compute_detour_time_factor(time_s: float) -> float:
    """Allows a detour more time in sparse feeds, where detours are common, and less in dense feeds."""
    ratio = time_s / _DETOUR_REFERENCE_S
    return ratio if ratio > 1 else max(ratio**3, _MIN_DETOUR_TIME_FACTOR)


@njit_no_alloc
def _is_unbridgeable_gap(workspace: SearchWorkspace, step: SearchStep, observations: RecordArray, index: int) -> bool:
    """Whether a gap precedes the observation, and the best candidate has no path that accounts for the gap's time."""
    if not observations[index].follows_gap:
        return False
    best_cost_m, path_time_s = np.inf, 0.0
    for candidate in workspace.candidates[: step.candidate_count]:
        if candidate.cost_m < best_cost_m:
            best_cost_m = candidate.cost_m
            path_time_s = 0.0 if candidate.predecessor == NO_PATH else candidate.path_time_s
    return observations[index].arrival_s - observations[index - 1].departure_s > _LONG_GAP_RATIO * path_time_s


@njit_no_alloc
def _has_left_map(observations: RecordArray, index: int, last_with_candidates: int) -> bool:
    if observations[index].has_candidates or index - last_with_candidates < 2:
        return False
    following = observations[min(index + 1, len(observations) - 1)]
    return not following.arrival_s - observations[last_with_candidates].departure_s < _MIN_ABSENCE_S


@njit_no_alloc
def _add_candidate_states(
    workspace: SearchWorkspace,
    step: SearchStep,
    base_score: float,
    start: _Entry,
    index: int,
    layer: _Layer,
    lattice: Lattice,
    path_end: int,
) -> tuple[int, int]:
    """Appends the candidates within the beam after `layer`. Returns the new ends of the states and of the paths."""
    best_cost_m, end, total_odds = np.inf, layer.end, 0.0
    for candidate in workspace.candidates[: step.candidate_count]:
        best_cost_m = min(best_cost_m, candidate.cost_m)
    for candidate in workspace.candidates[: step.candidate_count]:
        if candidate.cost_m > best_cost_m + _STATE_BEAM_WIDTH * step.m_per_nat:
            continue
        state = lattice.states[end]
        state.score, state.anchor = base_score + candidate.cost_m / step.m_per_nat, index
        state.link, state.offset_m, state.first_link = candidate.link, candidate.offset_m, path_end
        state.emission_cost, state.detour_m, state.detour_speed_mps = candidate.emission_cost, 0.0, 0.0
        if candidate.predecessor == NO_PATH:
            state.transition, state.previous = Transition.START, start.previous
        else:
            source = workspace.sources[candidate.source]
            state.transition = Transition.REVERSE if source.is_reversed else Transition.DRIVE
            state.previous = layer.first + source.state
            state.detour_m = max(candidate.path_length_m - source.direct_length_m, 0.0)
            state.detour_speed_mps = compute_detour_speed_mps(candidate.path_length_m, source)
            link, predecessor = candidate.link, candidate.predecessor
            while predecessor != SAME_LINK:
                lattice.paths[path_end] = link
                link, path_end = predecessor, path_end + 1
                predecessor = workspace.labels[link].predecessor if link >= 0 else SAME_LINK
        state.end_link, state.ambiguity = path_end, np.exp((best_cost_m - candidate.cost_m) / step.m_per_nat)
        total_odds, end = total_odds + state.ambiguity, end + 1
    for state in lattice.states[layer.end : end]:
        state.ambiguity = 1 - state.ambiguity / total_odds
    return end, path_end


@njit_no_alloc
def _add_hold_states(
    weights: DecoderWeights,
    tolerances: Tolerances,
    observations: RecordArray,
    index: int,
    states: RecordArray,
    layer: _Layer,
    first_hold: int,
) -> int:
    """Copies the best few on-map states of `layer` to this observation, unmoved. Returns the new end of `states`."""
    observation, end, best = observations[index], first_hold, _find_best_state(states, layer.end, first_hold)
    max_score = states[best].score + _STATE_BEAM_WIDTH if best >= 0 else np.inf
    anchor, cost = -1, 0.0
    for previous in range(layer.first, layer.end - 1):
        if states[previous].anchor != anchor:
            anchor = states[previous].anchor
            distance_m = compute_distance_m(observations[anchor], observation)
            noise_m = max(_STATIONARY_NOISE_M, 1.5 * tolerances.noise_m)
            cost = min(_compute_emission_cost(distance_m, noise_m, weights), _OUTLIER_COST)
            if _is_last_of_run(observations, index) and distance_m > 2 * tolerances.search_radius_m:
                # No later fix can show that the last one is an outlier.
                cost = np.inf
        # A held position pays its anchor's emission cost again.
        score = states[previous].score + min(cost + states[previous].emission_cost, max(cost, _OUTLIER_COST))
        if score >= max_score:
            continue
        slot = end
        if end == first_hold + _MAX_HOLD_COUNT:
            slot = first_hold
            for other in range(first_hold + 1, end):
                if states[other].score > states[slot].score:
                    slot = other
            if score >= states[slot].score:
                continue
        else:
            end += 1
        states[slot] = states[previous]
        states[slot].score, states[slot].transition, states[slot].previous = score, Transition.HOLD, previous
    return end
