import numpy as np
import pyarrow as pa
import pytest
import shapely

from mobility import InputError, Network
from mobility.kernels.arrays import Ragged
from mobility.network.edge_lookup import find_polygon_edges, find_way_edges
from mobility.network.partial_routes import PartialRoutes
from tests.oracles import to_lists


def test_ways_give_their_edges(city):
    way_ids = pa.array([None if edge % 7 == 0 else 100 + edge % 7 for edge in range(city.edge_count)])
    network = Network(city.nodes, city.edges.append_column("osm_way_id", way_ids))
    expected = [list(range(3, city.edge_count, 7)), [], []]
    assert to_lists(find_way_edges(network, pa.array(["103", "100", None]))) == expected
    with pytest.raises(InputError, match="osm_way_id"):
        find_way_edges(city, way_ids)


@pytest.mark.parametrize(("radius", "is_empty"), [(0.002, False), (1e-9, True)])
def test_a_polygon_gives_the_rows_that_it_intersects(restricted_city, radius, is_empty):
    network, rows = restricted_city, np.arange(restricted_city.edges.num_rows)
    polygon = shapely.Point(network.lon.mean(), network.lat.mean()).buffer(radius)
    lines = PartialRoutes.from_whole_edges(Ragged(np.arange(len(rows) + 1), rows)).build_lines(network)
    expected = rows[shapely.intersects(polygon, lines)].tolist()
    assert find_polygon_edges(network, polygon).tolist() == expected
    assert (not expected) == is_empty
