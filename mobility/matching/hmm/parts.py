"""Splits a decoded trip into parts, each a connected route that the fixes support."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.matching.diagnostics.confidence import FEATURE_NAMES, extract_features
from mobility.matching.graph.search_graph import SearchGraph, find_edge
from mobility.matching.hmm.alignment import (
    TripArrays,
    enforce_max_speed,
    interpolate_entry_times,
    set_driven_range,
    snap_fixes,
)
from mobility.matching.hmm.decoder import Lattice, Tolerances, Transition
from mobility.matching.hmm.traversals import build_traversals, remove_spurs, remove_stubs
from mobility.matching.jit import ZERO, Record, RecordArray, njit_no_alloc
from mobility.matching.settings import DecoderWeights
from mobility.matching.statuses import MatchStatus

# A row of the result, with the route `traversals[first_traversal:end_traversal]`. `first_fix` and `last_fix` are its
# first and last matched fix. `follows_conflict` marks a part that the map does not connect to the previous one.
PART = np.dtype(
    [
        *((name, np.float64) for name in ("start_s", "end_s", "start_fraction", "end_fraction", "noise_m")),
        ("features", np.float64, (len(FEATURE_NAMES),)),
        *((name, np.int64) for name in ("trip", "number", "status", "first_traversal", "end_traversal")),
        *((name, np.int64) for name in ("first_fix", "last_fix", "follows_conflict")),
    ]
)
# GPS error alone can put a fix this far into a side street.
_MIN_STUB_M = 13.0
# A U-turn splits the route if the end of its edge is this much further than the vehicle had time to drive.
_MAX_U_TURN_OVERSHOOT_M = 100.0


class PartBuffers(NamedTuple):
    """Output arrays, and the index of the first free item in each."""

    parts: RecordArray
    traversals: RecordArray
    part_count: int
    traversal_count: int


@njit(cache=True)
def append_parts(
    graph: SearchGraph,
    weights: DecoderWeights,
    tolerances: Tolerances,
    lattice: Lattice,
    trip: TripArrays,
    buffers: PartBuffers,
) -> PartBuffers:
    """Appends the trip's parts and sets its snaps. `buffers.parts` must have room for one part for every two fixes."""
    parts, traversals, part_count, traversal_count = buffers
    states, first, previous_end = lattice.states, ZERO, ZERO - 1
    _clear_snaps(trip.snaps)
    while first < len(trip.observations):
        if states[trip.observations[first].state].transition == Transition.OFF_MAP:
            first += 1
            continue
        end = _find_part_end(graph, weights, trip.observations, states, first)
        observations, part = trip.observations[first:end], parts[part_count]
        starts_at_conflict = _is_conflict_boundary(trip.observations, states, first)
        ends_at_conflict = _is_conflict_boundary(trip.observations, states, end)
        traversals, route_end = build_traversals(graph, lattice, observations, traversals, traversal_count)
        route = traversals[traversal_count:route_end]
        route = route[: remove_spurs(graph, route, observations, tolerances.error_m)]
        # Next to a conflict, a fix on the missing street is often matched to a side street.
        min_first_m = tolerances.search_radius_m if starts_at_conflict else _MIN_STUB_M
        min_last_m = tolerances.search_radius_m if ends_at_conflict else _MIN_STUB_M
        route = route[: remove_stubs(graph, route, observations, weights.min_straight_stub_m, min_first_m, min_last_m)]
        has_conflict = starts_at_conflict or ends_at_conflict
        is_fragment = has_conflict and observations[-1].route_m - observations[0].route_m < 2 * tolerances.error_m
        part_arrays = TripArrays(trip.fixes, observations, trip.snaps)
        if not is_fragment and _align_part(graph, tolerances, part_arrays, states, route, part, part_count):
            extract_features(observations, states, tolerances.noise_m, has_conflict, part.features)
            part.status = MatchStatus.OK
            part.follows_conflict = previous_end >= 0 and _spans_conflict(
                trip.observations, states, previous_end, first
            )
            part.first_traversal, part.end_traversal = traversal_count, traversal_count + len(route)
            part_count, traversal_count, previous_end = part_count + 1, part.end_traversal, end
        else:
            _clear_snaps(trip.snaps[observations[0].first_fix : observations[-1].end_fix])
        first = end
    return PartBuffers(parts, traversals, part_count, traversal_count)


@njit_no_alloc
def _clear_snaps(snaps: RecordArray) -> None:
    for snap in snaps:
        snap.part, snap.distance_m = -1, np.nan


@njit_no_alloc
def _find_part_end(
    graph: SearchGraph, weights: DecoderWeights, observations: RecordArray, states: RecordArray, first: int
) -> int:
    """A part ends where the decoder starts another or leaves the map, at an implausibly fast detour, at a mid-edge
    U-turn, and after driving through a private road."""
    was_private, has_been_public = _is_on_private_road(graph, states[observations[first].state]), False
    for index in range(first + 1, len(observations)):
        state = states[observations[index].state]
        if state.transition == Transition.START or state.transition == Transition.OFF_MAP:
            return index
        if state.transition != Transition.HOLD and state.detour_speed_mps > weights.max_detour_speed_mps:
            return index
        is_private, has_been_public = _is_on_private_road(graph, state), has_been_public or not was_private
        if has_been_public and was_private and not is_private:
            return index
        was_private = is_private
        if state.transition == Transition.REVERSE:
            previous = states[state.previous]
            elapsed_s = observations[index].arrival_s - observations[previous.anchor].departure_s
            if _is_mid_edge_u_turn(graph, previous, elapsed_s):
                return index
    return len(observations)


@njit_no_alloc
def _is_on_private_road(graph: SearchGraph, state: Record) -> bool:
    """Near either end of a private edge, a fix may belong to the public road."""
    edge = graph.edges[find_edge(graph, state.link, state.offset_m)]
    return edge.is_destination_only and _MIN_STUB_M < state.offset_m - edge.offset_m < edge.length_m - _MIN_STUB_M


@njit_no_alloc
def _is_mid_edge_u_turn(graph: SearchGraph, state: Record, elapsed_s: float) -> bool:
    """Whether reversing at the end of the state's edge, as a single route must, would add road that was not driven."""
    edge = graph.edges[find_edge(graph, state.link, state.offset_m)]
    overshoot_m = edge.offset_m + edge.length_m - state.offset_m
    reachable_m = elapsed_s / 2 * edge.length_m / edge.time_s if elapsed_s > 0 else 0.0
    return overshoot_m > reachable_m + _MAX_U_TURN_OVERSHOOT_M


@njit_no_alloc
def _is_conflict_boundary(observations: RecordArray, states: RecordArray, index: int) -> bool:
    """Whether the part boundary before observation `index` is due to the map: not a trip's end, long gap or U-turn."""
    if index == 0 or index == len(observations) or observations[index].follows_long_gap:
        return False
    return states[observations[index].state].transition != Transition.REVERSE


@njit_no_alloc
def _spans_conflict(observations: RecordArray, states: RecordArray, previous_end: int, first: int) -> bool:
    """Whether the break between two parts contains a conflict boundary and no long gap."""
    for observation in observations[previous_end : first + 1]:
        if observation.follows_long_gap:
            return False
    return _is_conflict_boundary(observations, states, previous_end) or _is_conflict_boundary(
        observations, states, first
    )


@njit_no_alloc
def _align_part(
    graph: SearchGraph,
    tolerances: Tolerances,
    trip: TripArrays,
    states: RecordArray,
    route: RecordArray,
    part: Record,
    part_index: int,
) -> bool:
    """Sets the part's fixes, driven range and times. Returns False if it has under two fixes, or is too fast."""
    first_fix, last_fix = snap_fixes(graph, tolerances, trip, states, route, part_index)
    if first_fix == last_fix:
        return False
    part.first_fix, part.last_fix = first_fix, last_fix
    from_m, to_m = trip.snaps[first_fix].route_m, trip.snaps[last_fix].route_m
    if trip.observations[0].route_m == trip.observations[-1].route_m:
        # The vehicle did not move, so the distance between its fixes is noise.
        from_m = to_m = trip.observations[0].route_m
    set_driven_range(graph, route, from_m, to_m, part)
    interpolate_entry_times(trip.fixes[first_fix : last_fix + 1], trip.snaps[first_fix : last_fix + 1], route, part)
    duration_s = trip.fixes[last_fix].clock_s - trip.fixes[first_fix].clock_s
    return enforce_max_speed(graph, route, part, tolerances.max_speed_mps, duration_s)
