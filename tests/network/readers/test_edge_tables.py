import itertools

import numpy as np
import pytest

from mobility import InputError, read_network
from mobility.network.io import write_network
from tests.network.extracts import list_node_pairs

SIZE = 8
NODES = {"node_id": range(SIZE**2), "lon": np.arange(SIZE**2) % SIZE / 1e3, "lat": np.arange(SIZE**2) // SIZE / 1e3}
# Each street of the grid is a list of (source, target).
STREETS = [
    list(itertools.pairwise(nodes.tolist()))
    for grid in [np.arange(SIZE**2).reshape(SIZE, SIZE)]
    for nodes in (*grid, *grid.T)
]
ROADS = [road for street in STREETS for road in street]


def make_edges(pairs, **columns):
    source, target = zip(*pairs, strict=True)
    return {"edge_id": range(1, len(pairs) + 1), "source": source, "target": target, **columns}


def write_files(directory, **contents):
    for name, content in contents.items():
        (directory / f"{name}.csv").write_text(content)


@pytest.mark.parametrize("flipped_share", [0, 0.5])
@pytest.mark.parametrize("roads", [STREETS[0], ROADS], ids=["street", "grid"])
def test_an_undirected_table_is_rejected_unless_declared(tmp_path, roads, flipped_share):
    rng = np.random.default_rng(0)
    pairs = [road[::-1] if rng.random() < flipped_share else road for road in roads]
    tables = NODES, make_edges(pairs)
    with pytest.raises(InputError, match=f"reverse edges of {len(pairs)} .* {pairs[0][1]} -> {pairs[0][0]} for edge 1"):
        read_network(tables)
    two_way = read_network(tables, directed=False)
    assert list_node_pairs(two_way) == [edge for pair in pairs for edge in (pair, pair[::-1])]
    assert two_way.edges["edge_id"].to_pylist()[:4] == [1, -1, 2, -2]
    write_network(read_network(tables, directed=True), tmp_path)
    assert list_node_pairs(read_network(tmp_path)) == pairs


def test_real_oneway_networks_are_accepted():
    alternating = [road[:: (-1) ** index] for index, street in enumerate(STREETS) for road in street]
    ring = [(0, 1), (1, 9), (9, 8), (8, 0)]
    for edges in (make_edges(alternating), make_edges(ring), make_edges(STREETS[0], highway=["motorway"] * (SIZE - 1))):
        assert read_network((NODES, edges)).edge_count == len(edges["source"])


def test_a_oneway_column_shows_which_reverse_edges_are_missing():
    tables = NODES, make_edges([(0, 1), (1, 9), (9, 0)], oneway=[True, False, True])
    with pytest.raises(InputError, match="9 -> 1 for edge 2"):
        read_network(tables)
    assert list_node_pairs(read_network(tables, directed=False)) == [(0, 1), (1, 9), (9, 1), (9, 0)]


@pytest.mark.parametrize("names", [("node", "link"), ("nodes", "edges")])
def test_gmns_gives_directions_uses_speeds_and_geometry(tmp_path, names):
    links = """link_id,from_node_id,to_node_id,directed,allowed_uses,facility_type,free_speed,geometry_id
1,1,2,1,"auto, bike",arterial,25,7
2,2,3,0,all,local,,
3,3,1,1,walk,sidewalk,,
4,1,3,1,,rail,,
"""
    tables = dict(zip(names, ["node_id,x_coord,y_coord\n1,0,0\n2,100,0\n3,100,100\n", links], strict=True))
    geometry = 'geometry_id,geometry\n7,"LINESTRING (0 0, 0 -50, 100 -50, 100 0)"\n'
    write_files(tmp_path, **tables, geometry=geometry, config="dataset_name,speed,crs\ntown,mph,EPSG:3857\n")
    network = read_network(tmp_path)
    assert list_node_pairs(network) == [(1, 2), (2, 3), (3, 2)]
    assert network.length_m == pytest.approx([200, 100, 100], abs=0.5)
    assert network.edges["speed_kph"][0].as_py() == pytest.approx(40.2, abs=0.1)
    assert network.left_out == {"rows closed to this profile": 1, "rows that are not roads": 1}
    assert list_node_pairs(read_network(tmp_path, profile="foot")) == [(2, 3), (3, 2), (3, 1)]
