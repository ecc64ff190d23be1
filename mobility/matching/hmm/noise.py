"""Estimates the GPS noise of one trip, as the standard deviation along one axis."""

import numpy as np

from mobility.geo.spatial_index import find_edges_in_radius
from mobility.matching.graph.search_graph import SearchGraph
from mobility.matching.hmm.search import SearchWorkspace
from mobility.matching.jit import ZERO, RecordArray, njit_no_alloc

# The estimate is shrunk toward PRIOR_NOISE_M, with the weight of _PRIOR_FIX_COUNT fixes.
PRIOR_NOISE_M, _PRIOR_FIX_COUNT = 5.0, 6
_MIN_NOISE_M = 3.0
_SAMPLE_SIZE = 24
# A fix further than the last radius from any road is not evidence of noise.
_SEARCH_RADII_M = (15.0, 45.0, 120.0)
# E[sqrt(|X|)] for a standard normal X. Square roots limit the influence of outliers.
_NORMAL_MEAN_ROOT = 0.8222


@njit_no_alloc
def _estimate_noise_m(root_sum: float, count: int) -> float:
    root = (root_sum / _NORMAL_MEAN_ROOT + _PRIOR_FIX_COUNT * np.sqrt(PRIOR_NOISE_M)) / (count + _PRIOR_FIX_COUNT)
    return max(root * root, _MIN_NOISE_M)


@njit_no_alloc
def estimate_noise_from_roads(
    graph: SearchGraph, workspace: SearchWorkspace, fixes: RecordArray, observations: RecordArray
) -> float:
    """Uses the distances to the nearest roads. It underestimates where roads are closer together than the noise."""
    root_sum, count = 0.0, ZERO
    for index in range(0, len(observations), len(observations) // _SAMPLE_SIZE + 1):
        fix = fixes[observations[index].first_fix]
        for radius_m in _SEARCH_RADII_M:
            nearest = workspace.near_links[:1], workspace.near_distances_m[:1], workspace.near_offsets_m[:1]
            if find_edges_in_radius(graph.grid, fix.x_m, fix.y_m, radius_m, *nearest):
                root_sum, count = root_sum + np.sqrt(workspace.near_distances_m[0]), count + 1
                break
    return _estimate_noise_m(root_sum, count)


@njit_no_alloc
def estimate_noise_from_route(observations: RecordArray, snaps: RecordArray) -> float:
    """Uses the distances to the matched route. Each observation counts once, however long the vehicle stood there."""
    root_sum, count = 0.0, ZERO
    for observation in observations:
        distance_m = snaps[observation.first_fix].distance_m
        if distance_m < 2 * _SEARCH_RADII_M[-1]:
            root_sum, count = root_sum + np.sqrt(distance_m), count + 1
    return _estimate_noise_m(root_sum, count)
