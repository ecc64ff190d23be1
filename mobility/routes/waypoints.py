"""Routes through a sequence of points, as OSRM's route service asks for them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged
from mobility.network.legs import Leg
from mobility.routes.model import RouteModel
from mobility.routes.search.candidates import TIE_M, Candidates, Points, Snapper, compute_trip_bearings
from mobility.routes.search.selection import Continuity, QueryEndpoints


class LegFailure(NamedTuple):
    # The index in its request of the first point with no road in range, or None if no route joins the points.
    unmatched_point: int | None


def find_legs(
    model: RouteModel,
    waypoints: Points,
    point_offsets: IntArray,
    time_s: FloatArray,
    continue_straight: BoolArray,
    shortest: BoolArray,
) -> list[list[Leg] | LegFailure]:
    """The legs of each request, whose two or more points are `point_offsets[r] .. point_offsets[r + 1]`.

    The last three arrays have one item for each request. A request of two points gets the route of `predict`.
    """
    options = time_s, continue_straight, shortest
    results = _find_legs(model, model.snapper, waypoints, point_offsets, *options)
    for snapper in model.fallback_snappers:
        if not len(failed := np.flatnonzero([result == LegFailure(None) for result in results])):
            break
        offsets, points = Ragged(point_offsets, np.arange(point_offsets[-1])).take(failed)
        failed_options = time_s[failed], continue_straight[failed], shortest[failed]
        retried = _find_legs(model, snapper, waypoints.take(points), offsets, *failed_options)
        for request, result in zip(failed.tolist(), retried, strict=True):
            if not isinstance(result, LegFailure):
                results[request] = result
    return results


def has_road_in_range(model: RouteModel, waypoints: Points) -> BoolArray:
    """Which points have an edge that their radius and bearing allow."""
    candidates, _ = model.snapper.snap(waypoints, np.full(len(waypoints.lon), np.nan), is_origin=False)
    return np.diff(candidates.offsets) > 0


def _find_legs(
    model: RouteModel,
    snapper: Snapper,
    waypoints: Points,
    point_offsets: IntArray,
    time_s: FloatArray,
    continue_straight: BoolArray,
    shortest: BoolArray,
) -> list[list[Leg] | LegFailure]:
    leg_offsets = point_offsets - np.arange(len(point_offsets))
    request = Ragged(leg_offsets, leg_offsets).row_indices
    origins, destinations = _snap_legs(snapper, waypoints, leg_offsets, request)
    continuity = np.where(continue_straight[request], Continuity.SAME_EDGE, Continuity.SAME_POSITION).astype(np.int8)
    continuity[leg_offsets[:-1]] = Continuity.NONE
    traffic = model.get_traffic_vectors(time_s)[request]
    (routes, *_), endpoints = model.select_and_search(origins, destinations, traffic, continuity=continuity)

    bounds, starts, ends = routes.edges.offsets.tolist(), routes.start_fractions.tolist(), routes.end_fractions.tolist()
    origin_counts, destination_counts = np.diff(origins.offsets).tolist(), np.diff(destinations.offsets).tolist()
    results: list[list[Leg] | LegFailure] = []
    for index, (first, end) in enumerate(pairwise(leg_offsets.tolist())):
        candidate_counts = [origin_counts[first], *destination_counts[first:end]]
        legs = [
            Leg(routes.edges.values[bounds[leg] : bounds[leg + 1]], starts[leg], ends[leg]) for leg in range(first, end)
        ]
        if 0 in candidate_counts:
            results.append(LegFailure(candidate_counts.index(0)))
        elif not all(len(leg.edges) for leg in legs):
            results.append(LegFailure(None))
        elif shortest[index]:
            results.append(_find_shortest_legs(model, origins, destinations, endpoints, continuity, legs, first))
        else:
            results.append(legs)
    return results


def _snap_legs(
    snapper: Snapper, waypoints: Points, leg_offsets: IntArray, request: IntArray
) -> tuple[Candidates, Candidates]:
    """A via point has one set of candidates, as the destination of one leg and the origin of the next."""
    legs, first_legs = np.arange(len(request)), leg_offsets[:-1]
    origin_points, destination_points = waypoints.take(legs + request), waypoints.take(legs + request + 1)
    bearings = compute_trip_bearings(snapper.network, *origin_points[:2], *destination_points[:2])
    destinations, _ = snapper.snap(destination_points, bearings, is_origin=False)
    origins, _ = snapper.snap(origin_points.take(first_legs), bearings[first_legs], is_origin=True)
    if len(first_legs) == len(legs):
        return origins, destinations
    list_indices = len(first_legs) + legs - 1
    list_indices[first_legs] = np.arange(len(first_legs))
    # The previous leg fixes a via point's position, and route cost alone selects the direction in which it is left.
    vias = destinations._replace(costs=np.zeros_like(destinations.costs))
    return Candidates.concatenate([origins, vias]).take(list_indices), destinations


def _find_shortest_legs(
    model: RouteModel,
    origins: Candidates,
    destinations: Candidates,
    endpoints: QueryEndpoints,
    continuity: IntArray,
    selected_legs: list[Leg],
    first_leg: int,
) -> list[Leg] | LegFailure:
    """Between the selected positions, in whichever direction of their roads is the shortest."""
    legs: list[Leg] = []
    is_closed = model.conditions.is_closed
    for index, selected_leg in enumerate(selected_legs, first_leg):
        starts = _list_edges_at(origins, index, endpoints.origin_candidates[index])
        if continuity[index] == Continuity.SAME_EDGE:
            edge, network = legs[-1].edges[-1], model.network
            starts = [(int(network.edge_rows[edge] if network.is_terminal_copy[edge] else edge), legs[-1].end_fraction)]
        ends = _list_edges_at(destinations, index, endpoints.destination_candidates[index])
        is_stationary = not endpoints.needs_search[index] and selected_leg.start_fraction == selected_leg.end_fraction
        edge, fraction = int(selected_leg.edges[0]), selected_leg.start_fraction
        edge = starts[0][0] if continuity[index] == Continuity.SAME_EDGE else edge
        leg = (
            Leg(np.array([edge]), fraction, fraction)
            if is_stationary
            else model.shortest_paths.find_leg(starts, ends, is_closed)
        )
        if leg is None:
            return LegFailure(None)
        legs.append(leg)
    return legs


def _list_edges_at(candidates: Candidates, query: int, selected: int) -> list[tuple[int, float]]:
    """The edges and fractions of the query's candidates that lie where the `selected` one does."""
    indices = np.arange(candidates.offsets[query], candidates.offsets[query + 1])
    x_m, y_m = candidates.x_m, candidates.y_m
    indices = indices[np.hypot(x_m[indices] - x_m[selected], y_m[indices] - y_m[selected]) <= TIE_M]
    return list(zip(candidates.edges[indices].tolist(), candidates.fractions[indices].tolist(), strict=True))
