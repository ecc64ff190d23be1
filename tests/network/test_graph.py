import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import shapely

from mobility import InputError, Network, read_network
from mobility.geo.geodesy import Projection, compute_haversine_m
from mobility.geo.spatial_index import find_nearest_edges
from mobility.kernels.arrays import Ragged
from mobility.network.partial_routes import PartialRoutes
from tests.oracles import build_random_network, list_turns

NODES = {"node_id": [1, 2, 3], "lon": [0.0, 0.001, 0.001], "lat": [0.0, 0.0, 0.001]}
EDGES = {"edge_id": [10, 11, 12], "source": [1, 2, 2], "target": [2, 3, 1]}


def test_turns_join_every_pair_of_edges_that_meet():
    network = build_random_network(0)
    turns = list_turns(network)
    assert list(zip(network.turns.source, network.turns.target, strict=True)) == turns
    first, second = np.divmod(np.arange(network.edge_count**2), network.edge_count)
    number = {turn: index for index, turn in enumerate(turns)}
    expected = [number.get(pair, -1) for pair in zip(first, second, strict=True)]
    assert network.find_turns(first, second).tolist() == expected


def test_lengths_angles_and_speeds_come_from_the_map_when_not_given():
    network = Network(NODES, {**EDGES, "highway": ["motorway", "['residential', 'primary']", None]})
    assert network.length_m == pytest.approx([111.2] * 3, abs=0.1)
    assert network.turn_angle[0] == pytest.approx(np.pi / 2, abs=1e-3)
    assert network.is_u_turn.tolist() == [False, True, True]
    assert network.length_m / network.free_flow_time_s * 3.6 == pytest.approx([90, 25, 30])


def test_geometry_in_the_opposite_direction_is_reversed():
    geometry = ["LINESTRING (0.001 0, 0.0005 -0.001, 0 0)", None, None]
    network = Network(NODES, {**EDGES, "geometry": geometry})
    line, empty_route = PartialRoutes.from_whole_edges(Ragged(np.array([0, 2, 2]), np.array([0, 1]))).build_lines(
        network
    )
    assert shapely.get_coordinates(line).round(9).tolist() == [[0, 0], [0.0005, -0.001], [0.001, 0], [0.001, 0.001]]
    assert empty_route is None
    assert network.length_m[0] == pytest.approx(248.6, abs=0.1)


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        ({}, {"edge_id": [10, 10, 12]}, "`edge_id` 10 appears more than once"),
        ({"node_id": [1, None, 3]}, {}, "`node_id` is empty in row 2"),
        ({}, {"target": [2, 9, 1]}, r"edge 11 \(row 2\) has a source or target"),
        ({"lat": [0.0, 104.0, 0.0]}, {}, "node 2 .* swapped"),
        ({}, {"length_m": [1.0, -1.0, 1.0]}, "negative"),
        ({}, {"geometry": ["POINT (0 0)", None, None]}, "not a WKB or WKT line"),
        ({}, {"geometry": ["LINESTRING (5000 0, 6000 0)", None, None]}, "not in WGS84"),
    ],
)
def test_an_invalid_network_is_rejected_by_name(nodes, edges, message):
    with pytest.raises(InputError, match=message):
        _ = Network(NODES | nodes, EDGES | edges).shapes


def test_a_network_reads_the_same_from_csv(tmp_path):
    network = build_random_network(0, text_ids=True)
    pyarrow.csv.write_csv(network.nodes, tmp_path / "nodes.csv")
    with pytest.raises(InputError, match=r"no edges\.parquet"):
        read_network(tmp_path)
    pyarrow.csv.write_csv(network.edges, tmp_path / "Edges.CSV")
    reloaded = read_network(tmp_path)
    assert (reloaded.nodes, reloaded.edges) == (network.nodes, network.edges)
    assert reloaded.edge_ids.find_rows(pa.array(["007", "7"])).tolist() == [7, -1]


@pytest.mark.parametrize(("lon", "lat"), [(0, 0), (180, -17), (15, 78)])
def test_the_projection_keeps_distances_anywhere(lon, lat):
    rng = np.random.default_rng(0)
    lons, lats = (lon + rng.uniform(-0.2, 0.2, 50) + 180) % 360 - 180, lat + rng.uniform(-0.2, 0.2, 50)
    projection = Projection.from_points(lons, lats)
    x_m, y_m = projection.to_metres(lons, lats)
    expected_m = compute_haversine_m(lons[1:], lats[1:], lons[:-1], lats[:-1])
    assert np.hypot(np.diff(x_m), np.diff(y_m)) == pytest.approx(expected_m, rel=1e-4)
    assert np.allclose(projection.to_degrees(x_m, y_m), (lons, lats), rtol=0, atol=1e-9)


def test_nearest_edges_agree_with_shapely():
    network = build_random_network(1)
    x_m, y_m = np.random.default_rng(0).uniform(-1500, 1500, (2, 300))
    lines = shapely.linestrings(network.shapes.x_m, network.shapes.y_m, indices=np.arange(network.edge_count).repeat(2))
    distances_m = shapely.distance(shapely.points(x_m, y_m)[:, None], lines)
    offsets, edges, _ = find_nearest_edges(network.segment_index, x_m, y_m, 300.0, 1.0)
    for point, row in enumerate(distances_m):
        expected = np.flatnonzero((row <= row.min() + 1) & (row.min() <= 300))
        assert sorted(edges[offsets[point] : offsets[point + 1]]) == expected.tolist()
