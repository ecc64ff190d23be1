"""Matches many trips in one compiled call."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray, ensure_capacity
from mobility.matching.graph.search_graph import SearchGraph
from mobility.matching.hmm.alignment import SNAP, TripArrays
from mobility.matching.hmm.decoder import STATE, Lattice, Tolerances, decode_trip
from mobility.matching.hmm.noise import PRIOR_NOISE_M, estimate_noise_from_roads, estimate_noise_from_route
from mobility.matching.hmm.parts import PART, PartBuffers, append_parts
from mobility.matching.hmm.search import SearchWorkspace
from mobility.matching.hmm.traversals import TRAVERSAL
from mobility.matching.jit import ZERO, Record, RecordArray, njit_no_alloc
from mobility.matching.preprocessing.observations import OBSERVATION, cluster_fixes
from mobility.matching.preprocessing.trips import Traces
from mobility.matching.settings import DecoderWeights
from mobility.matching.statuses import FixStatus, MatchStatus

# A trip is decoded again while its route shows this many times the assumed noise.
_NOISE_RETRY_RATIO, _MAX_PASS_COUNT = 1.4, 4


class Matches(NamedTuple):
    """At least one part for each trip, the parts' concatenated routes, and a snap for each of `Traces.fixes`."""

    parts: RecordArray
    offsets: IntArray
    edges: IntArray
    entry_s: FloatArray
    snaps: RecordArray


@njit(cache=True, nogil=True)
def match_traces(
    graph: SearchGraph,
    workspace: SearchWorkspace,
    weights: DecoderWeights,
    traces: Traces,
    fixed_noise_m: float,
    max_speed_mps: float,
) -> Matches:
    """Also updates `traces.statuses`. Each trip's noise is estimated if `fixed_noise_m` is NaN."""
    snaps, observations = np.empty(len(traces.fixes), SNAP), np.empty(0, OBSERVATION)
    parts, traversals = np.empty(0, PART), np.empty(0, TRAVERSAL)
    lattice = Lattice(np.empty(512, STATE), np.empty(4096, np.int32))
    part_count = traversal_count = ZERO
    for trip_index, span in enumerate(traces.trips):
        fixes = traces.fixes[span.first_fix : span.end_fix]
        observations, parts = (
            ensure_capacity(observations, len(fixes)),
            ensure_capacity(parts, part_count + len(fixes) // 2 + 2),
        )
        noise_m = fixed_noise_m
        if np.isnan(fixed_noise_m):
            observation_count = cluster_fixes(fixes, PRIOR_NOISE_M, observations)
            noise_m = estimate_noise_from_roads(graph, workspace, fixes, observations[:observation_count])
        for _ in range(_MAX_PASS_COUNT):
            observation_count = cluster_fixes(fixes, noise_m, observations)
            trip = TripArrays(fixes, observations[:observation_count], snaps[span.first_fix : span.end_fix])
            tolerances = Tolerances(noise_m, max(30.0, 3 * noise_m), max(50.0, 5 * noise_m), max_speed_mps)
            lattice = decode_trip(graph, workspace, weights, tolerances, trip.observations, lattice)
            buffers = PartBuffers(parts, traversals, part_count, traversal_count)
            _, traversals, part_end, traversal_end = append_parts(graph, weights, tolerances, lattice, trip, buffers)
            noise_m = estimate_noise_from_route(trip.observations, trip.snaps)
            if not np.isnan(fixed_noise_m) or noise_m < _NOISE_RETRY_RATIO * tolerances.noise_m:
                break
        off_network_count = _set_fix_statuses(trip, traces.statuses)
        if part_end == part_count:
            _reject_trip(parts[part_count], len(fixes), off_network_count, traversal_count)
            part_end, noise_m = part_count + 1, np.nan
        for number, part in enumerate(parts[part_count:part_end]):
            part.trip, part.number, part.noise_m = trip_index, number, noise_m
            part.first_fix, part.last_fix = span.first_fix + part.first_fix, span.first_fix + part.last_fix
        part_count, traversal_count = part_end, traversal_end
    return _pack_matches(graph, parts[:part_count], traversals[:traversal_count], snaps)


@njit(cache=True)
def _pack_matches(graph: SearchGraph, parts: RecordArray, traversals: RecordArray, snaps: RecordArray) -> Matches:
    offsets = np.zeros(len(parts) + 1, np.int64)
    edges, entry_s = np.empty(len(traversals), np.int32), np.empty(len(traversals))
    for index, part in enumerate(parts):
        offsets[index + 1] = part.end_traversal
    for index, traversal in enumerate(traversals):
        edges[index], entry_s[index] = graph.edges[traversal.edge].row, traversal.entry_s
    return Matches(parts, offsets, edges, entry_s, snaps)


@njit_no_alloc
def _set_fix_statuses(trip: TripArrays, statuses: IntArray) -> int:
    """Returns the number of fixes that are off the network."""
    off_network_count = 0
    for observation in trip.observations:
        for index in range(observation.first_fix, observation.end_fix):
            row, snap = trip.fixes[index].row, trip.snaps[index]
            if not observation.has_candidates:
                statuses[row], off_network_count = FixStatus.OFF_NETWORK, off_network_count + 1
            elif snap.part >= 0:
                statuses[row] = FixStatus.MATCHED
            elif not np.isnan(snap.distance_m):
                statuses[row] = FixStatus.OUTLIER
    return off_network_count


@njit_no_alloc
def _reject_trip(part: Record, fix_count: int, off_network_count: int, traversal_count: int) -> None:
    part.status = MatchStatus.UNREACHABLE
    if fix_count < 2:
        part.status = MatchStatus.TOO_FEW_POINTS
    elif fix_count - off_network_count < 2 or 2 * off_network_count >= fix_count:
        part.status = MatchStatus.OFF_NETWORK
    part.first_traversal = part.end_traversal = traversal_count
    part.start_s = part.end_s = np.nan
    part.start_fraction = part.end_fraction = 0.0
    part.first_fix = part.last_fix = part.follows_conflict = 0
    for index in range(len(part.features)):
        part.features[index] = np.nan
