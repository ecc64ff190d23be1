import pickle

import geopandas
import numpy as np
import pytest
import shapely

from mobility import InputError
from mobility.network.readers.neuromlr import read_neuromlr_map
from mobility.storage.locations import Location
from mobility.tables.readers.neuromlr import read_pickled_trips
from mobility.tables.schemas import ROUTES
from mobility.tables.source import read_table
from tests.network.extracts import list_node_pairs


def save_pickle(directory, content, protocol=4):
    (directory / "trips.pkl").write_bytes(pickle.dumps(content, protocol))
    return Location.from_path(directory / "trips.pkl")


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_trips_of_python_and_numpy_numbers_in_seconds_or_milliseconds(tmp_path, protocol):
    trips = [
        ("007", [0, 5], (1_400_000_000, 1_400_000_060)),
        [np.int32(8), np.array([3, 4], ">i4"), np.array([1.4e12, 1.4e12 + 60_000])],
        (9, [np.int64(1)], (np.float64(1.4e9), np.uint32(1_400_000_060))),
    ]
    assert read_table(save_pickle(tmp_path, trips, protocol), ROUTES).to_pydict() == {
        "trip_id": ["007", "8", "9"],
        "edges": [[0, 5], [3, 4], [1]],
        "start_time": [1.4e9] * 3,
        "end_time": [1.4e9 + 60] * 3,
    }


def test_a_pickle_cannot_run_code(tmp_path):
    class Writer:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    for content in ([(1, [Writer()], (0, 1))], [(1, np.array([Writer()]), (0, 1))]):
        with pytest.raises(InputError, match="can run code"):
            read_pickled_trips(save_pickle(tmp_path, content))
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": 1}, "holds a dict"),
        ([(1, [1], (0, 1)), (2, [1])], "trip 2"),
        ([(1, ["a"], (0, 1))], "whole numbers"),
        ([(1, [1.5], (0, 1))], "whole numbers"),
        ([(1, [0] * 10_000, (0, 1))] * 10_000, "too many"),
    ],
)
def test_other_content_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_pickled_trips(save_pickle(tmp_path, content))


def test_the_map_s_edges_are_directed_and_named_by_row(tmp_path):
    points = shapely.points([(104, 30), (104.001, 30)])
    geopandas.GeoDataFrame({"osmid": [8, 9]}, geometry=points, crs=4326).to_file(tmp_path / "nodes.shp")
    lines = [None, shapely.LineString(points)]
    columns = {"u": [8, 8], "v": [9, 9], "id": [5, 6]}
    geopandas.GeoDataFrame(columns, geometry=lines, crs=4326).to_file(tmp_path / "edges.shp")
    network = read_neuromlr_map(Location.from_path(tmp_path / "edges.shp"))
    assert (network.edges["edge_id"].to_pylist(), list_node_pairs(network)) == ([0, 1], [(8, 9), (8, 9)])
