import logging
from functools import reduce

import numpy as np
import pandas as pd
import pytest

import mobility
from mobility.errors import CoordinateError
from mobility.geo.gcj02 import from_gcj02, to_gcj02
from mobility.geo.spatial_index import compute_edge_distances_m
from mobility.network.coordinate_checks import CoordinateSample, check_coordinates
from mobility.network.offset_detection import OffsetCause
from mobility.simulation.city import simulate_city


@pytest.fixture(scope="module")
def network():
    """A simulated city in China, where GCJ-02 applies."""
    return simulate_city(blocks=30, seed=2, lon=104.0, lat=30.6)


def sample_points(network, point_count, noise_m=3.0, shift_m=(0, 0), seed=0):
    """Random points on the edges, plus Gaussian noise and a constant shift."""
    rng = np.random.default_rng(seed)
    edges, nodes_m = rng.integers(network.edge_count, size=point_count), np.stack([network.x_m, network.y_m])
    starts_m, ends_m = nodes_m[:, network.source[edges]], nodes_m[:, network.target[edges]]
    points_m = starts_m + rng.random(point_count) * (ends_m - starts_m) + rng.normal(0, noise_m, (2, point_count))
    return network.projection.to_degrees(*(points_m + np.reshape(shift_m, (2, 1))))


def check_points(network, lon, lat):
    snap_distances_m = compute_edge_distances_m(network.segment_index, *network.projection.to_metres(lon, lat), 500.0)
    return check_coordinates(network, lon, lat, snap_distances_m, "The request")


@pytest.mark.parametrize("point_count", [20, 200, 50_000])
def test_gcj02_points_are_rejected(network, point_count):
    with pytest.raises(CoordinateError, match=r"^The request: .*China's GCJ-02.*--datum gcj02"):
        check_points(network, *to_gcj02(*sample_points(network, point_count)))


def test_points_converted_in_error_are_rejected(network):
    with pytest.raises(CoordinateError, match="converted from GCJ-02 in error"):
        check_points(network, *from_gcj02(*sample_points(network, 40)))


@pytest.mark.parametrize("shift_m", [(70, -45), (-330, 260)])
def test_unknown_offset_is_measured(network, shift_m):
    offset = CoordinateSample.from_points(network, *sample_points(network, 300, 8, shift_m)).find_offset(network)
    assert offset.cause is OffsetCause.UNKNOWN
    assert (offset.east_m, offset.north_m) == pytest.approx(shift_m, abs=6)


def test_small_offset_logs_a_warning(network, caplog):
    with caplog.at_level(logging.WARNING):
        offset = check_points(network, *sample_points(network, 300, shift_m=(25, 25)))
    assert offset.length_m == pytest.approx(35, abs=5)
    assert "another datum" in caplog.text


@pytest.mark.parametrize("noise_m", [0, 20, 60, 500])
@pytest.mark.parametrize(("point_count", "request_count"), [(2, 20), (10, 100), (40, 30), (400, 2)])
def test_points_scattered_off_the_roads_are_accepted(network, noise_m, point_count, request_count):
    for seed in range(request_count):
        assert check_points(network, *sample_points(network, point_count, noise_m, seed=seed)) is None


def test_points_along_one_unmapped_road_are_accepted():
    """The road is parallel to a mapped one, onto which the GCJ-02 correction happens to move it."""
    nodes = {"node_id": [0, 1], "lon": [104.0, 104.05], "lat": [30.6, 30.65]}
    single_road = mobility.Network(nodes, {"edge_id": [0], "source": [0], "target": [1]})
    assert check_points(single_road, *to_gcj02(*sample_points(single_road, 200))) is None


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda lon, lat: (lat, lon), "swapped"),
        (lambda lon, lat: (lon * 1e5, lat * 1e5), "not in degrees"),
        (lambda lon, lat: (lon + 3, lat), r"lon 10[67]\..*another city"),
    ],
)
def test_points_outside_the_area_are_rejected_with_the_cause(network, transform, message):
    with pytest.raises(CoordinateError, match=message):
        check_points(network, *transform(*sample_points(network, 2)))


def test_network_may_cover_only_some_points(network):
    lon, lat = sample_points(network, 200)
    lon[40:] += 3
    assert check_points(network, lon, lat) is None
    with pytest.raises(CoordinateError, match="China's GCJ-02"):
        check_points(network, *to_gcj02(lon, lat))


@pytest.mark.parametrize("point_count", [0, 10])
def test_missing_coordinates_are_ignored(network, point_count):
    missing = np.full(point_count, np.nan)
    assert check_coordinates(network, missing, missing, missing, "The request") is None


def test_merged_batches_give_the_sample_of_the_whole(network):
    lon, lat = to_gcj02(*sample_points(network, 3000))
    batches = np.array_split(np.arange(len(lon)), 600)
    samples = [CoordinateSample.from_points(network, lon[rows], lat[rows]) for rows in batches]
    merged, expected = reduce(CoordinateSample.merge, samples), CoordinateSample.from_points(network, lon, lat)
    assert merged[:4] == pytest.approx(expected[:4])
    np.testing.assert_array_equal(merged.points, expected.points)
    with pytest.raises(CoordinateError, match="China's GCJ-02"):
        merged.check(network, "The feed", has_results=True)


def test_real_gcj02_endpoints_are_rejected_until_converted(real_data):
    network = mobility.read_network(real_data / "chengdu/network")
    fixes = pd.read_csv(real_data / "formats/chengdu_gcj02.csv").groupby("trip_id").nth([0, -1])[:40]
    lon, lat = fixes["lon"].to_numpy(), fixes["lat"].to_numpy()
    with pytest.raises(CoordinateError, match="China's GCJ-02"):
        check_points(network, lon, lat)
    assert check_points(network, *from_gcj02(lon, lat)) is None
