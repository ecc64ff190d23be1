"""Turn-by-turn instructions for routes, in OSRM's terms."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mobility.kernels.arrays import IntArray, Ragged
from mobility.network.graph import Network
from mobility.network.junctions import RoadAttributes
from mobility.network.legs import interpolate_positions
from mobility.network.maneuvers import NO_MANEUVER, classify_moves, get_successors
from mobility.network.partial_routes import PartialRoutes

# After fewer intersections than this, "end of road" tells the driver no more than "turn".
_MIN_END_OF_ROAD_INTERSECTIONS = 2


class Intersection(NamedTuple):
    # The index in the route of the edge that starts here. For the arrival, the number of edges.
    edge_index: int
    # The direction of each road, and whether the route could have continued on it.
    bearings: list[int]
    entry: list[bool]
    # Indices of `bearings`. A departure has no `in_index`, and an arrival no `out_index`.
    in_index: int | None
    out_index: int | None


@dataclass
class Step:
    maneuver_type: str
    modifier: str | None
    name: str
    ref: str
    is_ferry: bool
    # The manoeuvre is made at the first, and the others are passed before the next step.
    intersections: list[Intersection]
    # For a roundabout that the route leaves again, the number of its exit, from 1.
    exit_number: int | None = None
    rotary_name: str = ""

    @property
    def bearing_before(self) -> int:
        _, bearings, _, in_index, _ = self.intersections[0]
        return 0 if in_index is None else (bearings[in_index] + 180) % 360

    @property
    def bearing_after(self) -> int:
        _, bearings, _, _, out_index = self.intersections[0]
        return 0 if out_index is None else bearings[out_index]


def build_steps(network: Network, roads: RoadAttributes, routes: PartialRoutes) -> list[list[Step]]:
    """The steps of each route, from `depart` to `arrive`. No route may be empty.

    An edge may be listed twice in a row, where a route is split at a waypoint.
    """
    offsets, edges = routes.edges
    is_move = np.append(False, edges[1:] != edges[:-1])
    is_move[offsets[:-1]] = False
    indices = np.flatnonzero(is_move)
    before, after = edges[indices - 1], edges[indices]
    route_indices = offsets.searchsorted(indices, "right") - 1
    labels: list[tuple[str, str, bool]] = list(
        zip(roads.names.take(edges), roads.refs.take(edges), roads.is_ferry[edges].tolist(), strict=True)
    )
    start_bearings, end_bearings = (
        (np.rint(interpolate_positions(network, *end).bearing).astype(int) % 360).tolist()
        for end in (
            (routes.edges.first_values, routes.start_fractions),
            (routes.edges.last_values, routes.end_fractions),
        )
    )

    def create_step(maneuver_type: str, modifier: str | None, index: int, intersection: Intersection) -> Step:
        return Step(maneuver_type, modifier, *labels[index], [intersection])

    steps = [
        [create_step("depart", None, first, Intersection(0, [bearing], [True], None, 0))]
        for first, bearing in zip(offsets.tolist(), start_bearings, strict=False)
    ]
    exit_counts = [0] * len(steps)
    intersections = _build_intersections(network, roads, before, after, indices - offsets[route_indices])
    columns = (column.tolist() for column in (route_indices, indices, *classify_moves(network, roads, before, after)))
    for intersection, route, index, maneuver_type, modifier, passes_exit in zip(intersections, *columns, strict=True):
        previous = steps[route][-1]
        exit_counts[route] = 0 if maneuver_type == "roundabout" else exit_counts[route] + passes_exit
        if maneuver_type == NO_MANEUVER:
            previous.intersections += [intersection] * (len(intersection.bearings) > 2)
            continue
        step = create_step(maneuver_type, modifier, index, intersection)
        if maneuver_type == "end of road" and len(previous.intersections) < _MIN_END_OF_ROAD_INTERSECTIONS:
            step.maneuver_type = "turn"
        elif maneuver_type == "exit roundabout":
            step.exit_number = exit_counts[route] + 1
            if previous.maneuver_type == "roundabout":
                _link_roundabout_steps(steps[route][-2], previous, step)
        steps[route].append(step)
    for route_steps, (first, end), bearing in zip(steps, pairwise(offsets.tolist()), end_bearings, strict=True):
        arrival = Intersection(end - first, [(bearing + 180) % 360], [True], 0, None)
        route_steps.append(create_step("arrive", None, end - 1, arrival))
    return steps


def _link_roundabout_steps(approach: Step, entry: Step, exit_step: Step) -> None:
    """The entry names the exit. A roundabout with a name of its own is a rotary."""
    if entry.name not in ("", approach.name, exit_step.name):
        entry.maneuver_type, exit_step.maneuver_type, entry.rotary_name = "rotary", "exit rotary", entry.name
    entry.name, entry.ref, entry.exit_number = exit_step.name, exit_step.ref, exit_step.exit_number


def _build_intersections(
    network: Network, roads: RoadAttributes, before: IntArray, after: IntArray, edge_indices: IntArray
) -> list[Intersection]:
    arms, nodes = roads.arms, network.target[before]
    first_arms, bearings = arms.bearings.offsets[nodes], arms.bearings.take(nodes)
    in_indices, out_indices = arms.at_target[before] - first_arms, arms.at_source[after] - first_arms
    successors, can_enter = get_successors(network, before), np.zeros(len(bearings.values), bool)
    can_enter[(bearings.offsets[:-1] - first_arms)[successors.row_indices] + arms.at_source[successors.values]] = True
    can_enter[bearings.offsets[:-1] + out_indices] = True
    columns = edge_indices.tolist(), _split_rows(bearings), _split_rows(Ragged(bearings.offsets, can_enter))
    return list(map(Intersection, *columns, in_indices.tolist(), out_indices.tolist(), strict=True))


def _split_rows[Scalar: np.generic](rows: Ragged[Scalar]) -> list[list[Any]]:
    values = rows.values.tolist()
    return [values[start:end] for start, end in pairwise(rows.offsets.tolist())]
