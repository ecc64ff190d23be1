"""Simulated route choice: A* on perceived costs, which combine preferences, congestion and noise drawn per trip."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray, ensure_capacity
from mobility.kernels.heap import heap_pop, heap_push
from mobility.network.graph import Turns

# Each trip scales each edge's cost by a uniform factor within this distance of 1.
_COST_NOISE = 0.45


class PerceivedCosts(NamedTuple):
    # Free-flow costs, indexed by [driver class, edge] and [driver class, turn]. A forbidden turn costs infinity.
    edge_costs_s: FloatArray
    turn_costs_s: FloatArray
    # Each edge's delay at a congestion level of 1, as a multiple of its free-flow time.
    peak_delay_ratios: FloatArray
    # The position of each edge's target node.
    x_m: FloatArray
    y_m: FloatArray
    # The heuristic's cost per metre of straight line. It is not admissible, so routes are near-optimal only.
    heuristic_s_per_m: float


class TripRequests(NamedTuple):
    """One item for each trip. Each destination must be reachable from its origin."""

    origins: IntArray
    destinations: IntArray
    driver_classes: IntArray
    congestion_levels: FloatArray


@njit(cache=True, nogil=True)
def choose_routes(
    turns: Turns, original_edges: IntArray, costs: PerceivedCosts, requests: TripRequests, seed: int
) -> tuple[IntArray, IntArray]:
    """Returns the routes' offsets and edges. A route ends on its destination or on a restriction copy of it."""
    np.random.seed(seed)  # noqa: NPY002 - numba's own generator, one for each thread
    edge_count, heap_capacity = len(original_edges), len(turns.target) + 2
    path_costs_s, noise_factors, parents = np.empty(edge_count), np.empty(edge_count), np.empty(edge_count, np.int32)
    # Stamping edges with the trip's index avoids a reset between trips.
    reached_by, settled_by = np.full(edge_count, -1), np.full(edge_count, -1)
    heap_keys, heap_items = np.empty(heap_capacity), np.empty(heap_capacity, np.int32)
    offsets, edges = np.zeros(len(requests.origins) + 1, np.int64), np.empty(edge_count, np.int32)
    for trip, origin in enumerate(requests.origins):
        destination, driver_class = requests.destinations[trip], requests.driver_classes[trip]
        path_costs_s[origin], reached_by[origin], edge = 0.0, trip, origin
        heap_size = heap_push(heap_keys, heap_items, 0, 0.0, origin)
        while original_edges[edge] != destination:
            _, edge, heap_size = heap_pop(heap_keys, heap_items, heap_size)
            if settled_by[edge] == trip:
                continue
            settled_by[edge] = trip
            for turn in range(turns.offsets[edge], turns.offsets[edge + 1]):
                next_edge = turns.target[turn]
                if reached_by[next_edge] != trip:
                    reached_by[next_edge], path_costs_s[next_edge] = trip, np.inf
                    noise_factors[next_edge] = np.random.uniform(1 - _COST_NOISE, 1 + _COST_NOISE)  # noqa: NPY002
                delay_factor = 1 + requests.congestion_levels[trip] * costs.peak_delay_ratios[next_edge]
                edge_cost_s = costs.edge_costs_s[driver_class, next_edge] * delay_factor * noise_factors[next_edge]
                cost_s = path_costs_s[edge] + costs.turn_costs_s[driver_class, turn] + edge_cost_s
                if cost_s < path_costs_s[next_edge] and settled_by[next_edge] != trip:
                    path_costs_s[next_edge], parents[next_edge] = cost_s, edge
                    estimate_s = cost_s + _estimate_remaining_s(costs, next_edge, destination)
                    heap_size = heap_push(heap_keys, heap_items, heap_size, estimate_s, next_edge)
        edges = ensure_capacity(edges, offsets[trip] + edge_count)
        offsets[trip + 1] = offsets[trip] + _write_path(parents, origin, edge, edges[offsets[trip] :])
    return offsets, edges[: offsets[-1]]


@njit(cache=True, forceinline=True, _nrt=False)
def _estimate_remaining_s(costs: PerceivedCosts, edge: int, destination: int) -> float:
    distance_m = np.hypot(costs.x_m[edge] - costs.x_m[destination], costs.y_m[edge] - costs.y_m[destination])
    return distance_m * costs.heuristic_s_per_m


@njit(cache=True)
def _write_path(parents: IntArray, first_edge: int, last_edge: int, output: IntArray) -> int:
    """Writes the path's edges to `output` in driving order, and returns their count."""
    output[0], edge_count = last_edge, 1
    while output[edge_count - 1] != first_edge:
        output[edge_count] = parents[output[edge_count - 1]]
        edge_count += 1
    output[:edge_count] = output[:edge_count][::-1].copy()
    return edge_count
