"""Aligns the fixes of one part with its route: snapped positions, the driven range, and edge entry times."""

from typing import NamedTuple

import numpy as np

from mobility.matching.graph.search_graph import SearchGraph
from mobility.matching.hmm.decoder import Tolerances, Transition
from mobility.matching.jit import Record, RecordArray, njit_no_alloc
from mobility.matching.preprocessing.observations import compute_distance_m, compute_distance_to_m

# A fix's position on its route. `route_m` and `typical_s` are measured from the route's start, `edge` is an index in
# the network, and `part` is -1 for an unmatched fix.
SNAP = np.dtype(
    [
        *((name, np.float64) for name in ("x_m", "y_m", "distance_m", "route_m", "typical_s")),
        *((name, np.int32) for name in ("part", "edge", "alternative_count")),
    ],
    align=True,
)
# Output times are rounded to this, which must not raise an edge's speed above the limit.
_TIME_RESOLUTION_S = 1e-3


class TripArrays(NamedTuple):
    """The arrays of one trip. `snaps` has an item for each of `fixes`."""

    fixes: RecordArray
    observations: RecordArray
    snaps: RecordArray


@njit_no_alloc
def snap_fixes(
    graph: SearchGraph, tolerances: Tolerances, trip: TripArrays, states: RecordArray, route: RecordArray, part: int
) -> tuple[int, int]:
    """Snaps each fix to the route near its observation. Returns the first and last matched fix, or -1 for both."""
    traversal, first_fix, last_fix = 0, -1, -1
    for observation in trip.observations:
        if not observation.has_candidates:
            continue
        is_held = states[observation.state].transition == Transition.HOLD
        for index in range(observation.first_fix, observation.end_fix):
            fix, snap = trip.fixes[index], trip.snaps[index]
            window_m = 1.5 * compute_distance_m(fix, observation) + (2 * tolerances.search_radius_m if is_held else 0.0)
            from_m, to_m = observation.route_m - window_m, observation.route_m + window_m
            while traversal > 0 and route[traversal].route_m >= from_m:
                traversal -= 1
            while traversal + 1 < len(route) and route[traversal + 1].route_m < from_m:
                traversal += 1
            snap.distance_m, snap.alternative_count = np.inf, observation.alternative_count
            for near in range(traversal, len(route)):
                if near > traversal and route[near].route_m > to_m:
                    break
                _snap_to_traversal(graph, route[near], from_m, to_m, fix, snap)
            if not is_held or snap.distance_m <= tolerances.search_radius_m:
                snap.part, first_fix, last_fix = part, index if first_fix < 0 else first_fix, index
    return first_fix, last_fix


@njit_no_alloc
def _snap_to_traversal(
    graph: SearchGraph, traversal: Record, from_m: float, to_m: float, fix: Record, snap: Record
) -> None:
    """Moves `snap` to the edge's nearest point between two route distances, if that point is nearer."""
    edge, grid = graph.edges[traversal.edge], graph.grid
    shift_m = edge.offset_m - traversal.route_m
    from_m = min(max(from_m + shift_m, edge.offset_m), edge.offset_m + edge.length_m)
    to_m = min(max(to_m + shift_m, edge.offset_m), edge.offset_m + edge.length_m)
    for point in range(edge.first_point, edge.last_point):
        start_m, end_m = grid.point_fractions[point], grid.point_fractions[point + 1]
        if end_m < from_m - 1e-3 or start_m > to_m + 1e-3:
            continue
        length_m, start_x_m, start_y_m = max(end_m - start_m, 1e-9), grid.x_m[point], grid.y_m[point]
        east, north = (grid.x_m[point + 1] - start_x_m) / length_m, (grid.y_m[point + 1] - start_y_m) / length_m
        offset_m = start_m + (fix.x_m - start_x_m) * east + (fix.y_m - start_y_m) * north
        offset_m = min(max(min(max(offset_m, from_m), to_m), start_m), end_m)
        x_m, y_m = start_x_m + (offset_m - start_m) * east, start_y_m + (offset_m - start_m) * north
        distance_m = compute_distance_to_m(fix, x_m, y_m)
        if distance_m < snap.distance_m:
            snap.x_m, snap.y_m, snap.distance_m, snap.edge = x_m, y_m, distance_m, edge.row
            snap.route_m = offset_m - shift_m
            snap.typical_s = traversal.typical_s + edge.time_s * (offset_m - edge.offset_m) / edge.length_m


@njit_no_alloc
def set_driven_range(graph: SearchGraph, route: RecordArray, from_m: float, to_m: float, part: Record) -> None:
    """Sets the part's `start_fraction` and `end_fraction` from two route distances."""
    first, last = route[0], route[-1]
    part.start_fraction = min(max((from_m - first.route_m) / graph.edges[first.edge].length_m, 0.0), 1.0)
    part.end_fraction = min(max((max(from_m, to_m) - last.route_m) / graph.edges[last.edge].length_m, 0.0), 1.0)


@njit_no_alloc
def interpolate_entry_times(fixes: RecordArray, snaps: RecordArray, route: RecordArray, part: Record) -> None:
    """Divides the time between two fixes among the edges between them, in proportion to their typical times."""
    traversal, previous_s, previous_typical_s = 0, np.nan, 0.0
    for index in range(len(fixes)):
        if snaps[index].part < 0:
            continue
        time_s, typical_s = fixes[index].time_s, max(snaps[index].typical_s, previous_typical_s)
        if traversal == 0:
            part.start_s = route[0].entry_s = previous_s = time_s
            traversal = 1
        while traversal < len(route) and route[traversal].typical_s < typical_s:
            fraction = (route[traversal].typical_s - previous_typical_s) / (typical_s - previous_typical_s)
            route[traversal].entry_s = previous_s + (time_s - previous_s) * fraction
            traversal += 1
        previous_s, previous_typical_s = time_s, typical_s
    part.end_s = previous_s
    for unreached in range(traversal, len(route)):
        route[unreached].entry_s = previous_s


@njit_no_alloc
def enforce_max_speed(
    graph: SearchGraph, route: RecordArray, part: Record, max_speed_mps: float, duration_s: float
) -> bool:
    """Shifts entry times so that no edge exceeds `max_speed_mps`. Returns False if `duration_s` is too short for that.

    Position noise and equal timestamps can otherwise give an edge any speed. `duration_s` is measured on `clock_s`.
    """
    if np.isnan(duration_s):
        return True
    min_duration_s = 0.0
    for index in range(len(route)):
        min_duration_s += _compute_min_time_s(graph, route, index, part, max_speed_mps)
    if min_duration_s > duration_s:
        return False
    exit_s = part.end_s = max(part.end_s, part.start_s + min_duration_s)
    for index in range(len(route) - 1, 0, -1):
        latest_s = exit_s - _compute_min_time_s(graph, route, index, part, max_speed_mps)
        exit_s = route[index].entry_s = min(route[index].entry_s, latest_s)
    for index in range(1, len(route)):
        earliest_s = route[index - 1].entry_s + _compute_min_time_s(graph, route, index - 1, part, max_speed_mps)
        route[index].entry_s = min(max(route[index].entry_s, earliest_s), part.end_s)
    return True


@njit_no_alloc
def _compute_min_time_s(
    graph: SearchGraph, route: RecordArray, index: int, part: Record, max_speed_mps: float
) -> float:
    fraction = (part.end_fraction if index == len(route) - 1 else 1.0) - (part.start_fraction if index == 0 else 0.0)
    driven_m = fraction * graph.edges[route[index].edge].network_length_m
    return driven_m / max_speed_mps + _TIME_RESOLUTION_S if driven_m > 0 else 0.0
