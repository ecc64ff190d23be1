"""One decoder step: a single multi-source A* search from all live states to all candidates of an observation.

A path's cost is a sum over its links and turns, so initialising each source with its state's score finds every
candidate's best predecessor at once, without a path table. Costs are in equivalent metres of typical road.
"""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.kernels.heap import heap_pop, heap_push
from mobility.kernels.prefetch import prefetch
from mobility.matching.graph.search_graph import SearchGraph
from mobility.matching.jit import ZERO, Record, RecordArray, njit_no_alloc
from mobility.matching.settings import DecoderWeights

MAX_CANDIDATE_COUNT = 24
_MAX_SOURCE_COUNT = 4 * MAX_CANDIDATE_COUNT
# A `predecessor` is the previous link, or `-1 - source` for the first link after a source's own, or one of these.
SAME_LINK, NO_PATH = -1 - _MAX_SOURCE_COUNT, -2 - _MAX_SOURCE_COUNT
# Added to both times of a ratio, to keep the ratio of two short times near 1.
_TIME_RATIO_SLACK_S = 20.0
_U_TURN_COST_M = 120.0

# The best path found to the end of a link. It is valid only if `search_id` is that of the current search.
_LABEL = np.dtype(
    [
        ("search_id", np.int64),
        *((name, np.float32) for name in ("cost_m", "length_m", "time_s")),
        ("predecessor", np.int32),
        ("source", np.int16),
        ("candidate", np.int8),
        ("is_settled", np.bool_),
    ],
    align=True,
)
# A position where the vehicle may have been. A path from it is a detour beyond `direct_length_m`, and impossible beyond
# `max_length_m`. The step took between `min_elapsed_s` and `max_elapsed_s`, which are NaN without times.
# `detour_time_s` is the time allowed for a detour.
_SOURCE = np.dtype(
    [
        *((name, np.float64) for name in ("offset_m", "cost_m", "direct_length_m", "max_length_m")),
        *((name, np.float64) for name in ("min_elapsed_s", "max_elapsed_s", "detour_time_s")),
        *((name, np.int64) for name in ("link", "state", "is_reversed")),
    ]
)
# A position where it may be now. `local_cost_m` is the part of `cost_m` that does not depend on the path:
# `emission_cost` plus `prior_cost`, which are in nats. `path_length_m` and `path_time_s` describe the best path.
_CANDIDATE = np.dtype(
    [
        *((name, np.float64) for name in ("offset_m", "distance_m", "emission_cost", "local_cost_m", "cost_m")),
        *((name, np.float64) for name in ("prior_cost", "path_length_m", "path_time_s")),
        *((name, np.int64) for name in ("link", "source", "predecessor")),
    ]
)


class SearchWorkspace(NamedTuple):
    """Reused by every search, so that no search takes time proportional to the size of the network."""

    labels: RecordArray
    sources: RecordArray
    candidates: RecordArray
    heap_keys: FloatArray
    heap_items: IntArray
    search_count: IntArray
    # Output buffers of the spatial query.
    near_links: IntArray
    near_distances_m: FloatArray
    near_offsets_m: FloatArray
    # The number of link expansions so far, and the number beyond which the decoder searches no more.
    expansion_budget: IntArray


class SearchStep(NamedTuple):
    """The target observation, the scale from nats to metres, and the number of sources and candidates in use."""

    x_m: float
    y_m: float
    m_per_nat: float
    source_count: int
    candidate_count: int


def create_workspace(graph: SearchGraph) -> SearchWorkspace:
    max_degree = int((graph.links["end_exit"] - graph.links["first_exit"]).max())
    heap_capacity = len(graph.exits) + _MAX_SOURCE_COUNT * (max_degree + 1) + 1
    return SearchWorkspace(
        np.zeros(len(graph.links), _LABEL),
        np.zeros(_MAX_SOURCE_COUNT, _SOURCE),
        np.zeros(MAX_CANDIDATE_COUNT, _CANDIDATE),
        np.zeros(heap_capacity, np.float32),
        np.zeros(heap_capacity, np.int32),
        np.zeros(1, np.int64),
        np.zeros(MAX_CANDIDATE_COUNT, np.int32),
        np.zeros(MAX_CANDIDATE_COUNT),
        np.zeros(MAX_CANDIDATE_COUNT),
        np.array([0, np.iinfo(np.int64).max]),
    )


@njit_no_alloc
def search_paths(graph: SearchGraph, workspace: SearchWorkspace, weights: DecoderWeights, step: SearchStep) -> int:
    """Lowers each candidate's `cost_m` to that of its best path within the beam. Returns the number of expansions."""
    links, labels, candidates = graph.links, workspace.labels, workspace.candidates[: step.candidate_count]
    workspace.search_count[0] += 1
    search_id = workspace.search_count[0]
    for index in range(len(candidates)):
        _reset_label(labels[candidates[index].link], search_id, index)
    heap_size = _push_sources(links, workspace, weights, step)
    _open_dead_ends(links, labels, candidates, search_id)
    max_key_m = _compute_max_key_m(candidates, weights, step)
    u_turn_cost_m = compute_u_turn_cost_m(weights, step.m_per_nat)
    expansion_count = 0
    while heap_size:
        key_m, item, heap_size = heap_pop(workspace.heap_keys, workspace.heap_items, heap_size)
        if key_m > max_key_m:
            break
        if item < 0:
            source_index = -1 - item
            link = links[workspace.sources[source_index].link]
            remaining = 1 - workspace.sources[source_index].offset_m / link.length_m
            cost_m = workspace.sources[source_index].cost_m + remaining * link.cost_m
            length_m, time_s = remaining * link.length_m, remaining * link.time_s
        else:
            label, link = labels[item], links[item]
            if label.is_settled:
                continue
            label.is_settled = True
            source_index, cost_m, length_m, time_s = label.source, label.cost_m, label.length_m, label.time_s
        source = workspace.sources[source_index]
        if length_m > source.max_length_m:
            continue
        expansion_count += 1
        for turn in graph.exits[link.first_exit : link.end_exit]:
            label, successor = labels[turn.link], links[turn.link]
            if label.search_id != search_id and turn.enters_dead_end:
                continue
            entry_cost_m = cost_m + (u_turn_cost_m if turn.is_reversal else turn.cost_m)
            if label.search_id != search_id:
                _reset_label(label, search_id, ZERO - 1)
            elif label.candidate >= 0:
                candidate = candidates[label.candidate]
                fraction = candidate.offset_m / successor.length_m
                path_cost_m = entry_cost_m + fraction * successor.cost_m
                path_length_m, path_time_s = length_m + candidate.offset_m, time_s + fraction * successor.time_s
                if _relax_candidate(candidate, path_cost_m, path_length_m, path_time_s, source, weights, step):
                    candidate.source, candidate.predecessor = source_index, item
                    max_key_m = _compute_max_key_m(candidates, weights, step)
            end_cost_m = entry_cost_m + successor.cost_m
            if end_cost_m < label.cost_m and not label.is_settled:
                key_m = end_cost_m + _compute_heuristic_m(successor, weights, step)
                if key_m <= max_key_m:
                    label.cost_m, label.predecessor, label.source = end_cost_m, item, source_index
                    label.length_m, label.time_s = length_m + successor.length_m, time_s + successor.time_s
                    heap_size = heap_push(workspace.heap_keys, workspace.heap_items, heap_size, key_m, turn.link)
                    _prefetch_successors(graph, labels, successor)
    return expansion_count


@njit_no_alloc
def compute_u_turn_cost_m(weights: DecoderWeights, m_per_nat: float) -> float:
    return _U_TURN_COST_M + weights.u_turn_cost * m_per_nat


@njit_no_alloc
def compute_detour_speed_mps(path_length_m: float, source: Record) -> float:
    """The speed that a path needs on top of that of the direct path. It is 0 without times."""
    speed_mps = (path_length_m - source.direct_length_m) / source.detour_time_s
    return speed_mps if speed_mps > 0 else 0.0


@njit_no_alloc
def _reset_label(label: Record, search_id: int, candidate: int) -> None:
    label.search_id, label.cost_m, label.candidate, label.is_settled = search_id, np.inf, candidate, False


@njit_no_alloc
def _prefetch_successors(graph: SearchGraph, labels: RecordArray, link: Record) -> None:
    degree = link.end_exit - link.first_exit
    prefetch(graph.exits, link.first_exit, degree)
    prefetch(graph.links, link.first_successor, degree)
    prefetch(labels, link.first_successor, degree)


@njit_no_alloc
def _open_dead_ends(links: RecordArray, labels: RecordArray, candidates: RecordArray, search_id: int) -> None:
    """Labels the dead-end links that lead to each candidate, because the search skips those without a label."""
    for candidate in candidates:
        link = links[candidate.link].dead_end_parent
        while link >= 0:
            if labels[link].search_id != search_id:
                _reset_label(labels[link], search_id, ZERO - 1)
            link = links[link].dead_end_parent


@njit_no_alloc
def _push_sources(links: RecordArray, workspace: SearchWorkspace, weights: DecoderWeights, step: SearchStep) -> int:
    """Pushes each source, and relaxes a candidate ahead of it on the same link. Returns the heap's size."""
    heap_size = 0
    for index in range(step.source_count):
        source = workspace.sources[index]
        link, label = links[source.link], workspace.labels[source.link]
        if label.search_id == workspace.search_count[0]:
            candidate = workspace.candidates[label.candidate]
            length_m = candidate.offset_m - source.offset_m
            fraction = length_m / link.length_m
            cost_m, time_s = source.cost_m + fraction * link.cost_m, fraction * link.time_s
            if length_m >= 0 and _relax_candidate(candidate, cost_m, length_m, time_s, source, weights, step):
                candidate.source, candidate.predecessor = index, SAME_LINK
        end_cost_m = source.cost_m + (1 - source.offset_m / link.length_m) * link.cost_m
        key_m = end_cost_m + _compute_heuristic_m(link, weights, step)
        heap_size = heap_push(workspace.heap_keys, workspace.heap_items, heap_size, key_m, -1 - index)
    return heap_size


@njit_no_alloc
def _compute_heuristic_m(link: Record, weights: DecoderWeights, step: SearchStep) -> float:
    return weights.heuristic_weight * np.sqrt((link.end_x_m - step.x_m) ** 2 + (link.end_y_m - step.y_m) ** 2)


@njit_no_alloc
def _relax_candidate(
    candidate: Record,
    cost_m: float,
    length_m: float,
    time_s: float,
    source: Record,
    weights: DecoderWeights,
    step: SearchStep,
) -> bool:
    """Accepts a path of `length_m` and typical time `time_s` if it is feasible and the candidate's best so far."""
    cost_m += candidate.local_cost_m
    if cost_m >= candidate.cost_m or length_m > source.max_length_m:
        return False
    cost_m += step.m_per_nat * _compute_timing_cost(time_s, source, weights)
    if cost_m >= candidate.cost_m:
        return False
    candidate.cost_m, candidate.path_length_m, candidate.path_time_s = cost_m, length_m, time_s
    return True


@njit_no_alloc
def _compute_timing_cost(typical_s: float, source: Record, weights: DecoderWeights) -> float:
    """In nats. It is 0 without times."""
    padded_s = typical_s + _TIME_RATIO_SLACK_S
    if typical_s > source.max_elapsed_s:
        return weights.too_fast_cost * np.log(padded_s / (source.max_elapsed_s + _TIME_RATIO_SLACK_S)) ** 2
    if typical_s < source.min_elapsed_s and weights.too_slow_cost:
        # Capped, because a stop explains any delay without a detour.
        return weights.too_slow_cost * min(np.log(padded_s / (source.min_elapsed_s + _TIME_RATIO_SLACK_S)) ** 2, 1.0)
    return 0.0


@njit_no_alloc
def _compute_max_key_m(candidates: RecordArray, weights: DecoderWeights, step: SearchStep) -> float:
    """The largest heap key that could still improve a candidate and leave it within the beam."""
    beam_limit_m, beam_width_m = np.inf, min(weights.beam_width * step.m_per_nat, weights.beam_width_m)
    for candidate in candidates:
        beam_limit_m = min(beam_limit_m, candidate.cost_m + beam_width_m)
    max_key_m = -np.inf
    for candidate in candidates:
        slack_m = weights.heuristic_weight * candidate.distance_m - candidate.local_cost_m
        max_key_m = max(max_key_m, min(candidate.cost_m, beam_limit_m) + slack_m)
    return max_key_m
