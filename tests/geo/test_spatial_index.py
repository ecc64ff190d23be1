import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from mobility.geo.spatial_index import build_segment_grid, compute_edge_distances_m, find_nearest_edges
from mobility.kernels.arrays import compute_offsets

# Multiples of 25 m put points on cell boundaries, and make segments axis-parallel or of zero length.
POINTS_M = st.tuples(*[st.integers(-20, 20).map(lambda step: 25.0 * step)] * 2)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(POINTS_M, min_size=2, max_size=4), min_size=1, max_size=8),
    st.lists(POINTS_M, min_size=1),
    st.sampled_from([12.3, 77.7, 3000.0]),
)
def test_nearest_edge_queries_match_shapely(lines, points, limit_m):
    grid = build_segment_grid(compute_offsets(np.array([len(line) for line in lines])), *np.concatenate(lines).T.copy())
    x_m, y_m = np.array(points).T.copy()
    distances_m = shapely.distance(shapely.points(points)[:, None], [shapely.LineString(line) for line in lines])
    expected_m = np.where(distances_m.min(axis=1) <= limit_m, distances_m.min(axis=1), np.inf)
    assert compute_edge_distances_m(grid, x_m, y_m, limit_m) == pytest.approx(expected_m, abs=1e-6)

    tie_m = 0.987
    offsets, edges, _ = find_nearest_edges(grid, x_m, y_m, limit_m, tie_m)
    is_expected = (distances_m <= expected_m[:, None] + tie_m) & np.isfinite(expected_m[:, None])
    for point, actual in enumerate(np.split(edges, offsets[1:-1])):
        assert sorted(actual) == np.flatnonzero(is_expected[point]).tolist()
