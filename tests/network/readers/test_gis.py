import gzip
import json
import zipfile
from decimal import Decimal

import geopandas
import networkx
import numpy as np
import osmnx
import pytest
import shapely
from pyarrow import fs

from mobility import InputError, read_network
from mobility.network.io import write_network
from mobility.storage.locations import Location
from tests.network.extracts import list_node_pairs

POSITIONS = {1: (18.0, 59.0), 2: (18.002, 59.0), 3: (18.002, 59.001), 4: (18.0, 59.001), 5: (18.004, 59.0)}
# From, to and whether one-way.
STREETS = [(1, 2, False), (2, 3, False), (4, 3, True), (1, 4, True), (2, 5, False)]
EDGES = sorted([(a, b) for a, b, _ in STREETS] + [(b, a) for a, b, one_way in STREETS if not one_way])


def make_bent_line(a, b):
    return shapely.LineString([POSITIONS[a], np.add(POSITIONS[a], POSITIONS[b]) / 2 + 1e-4, POSITIONS[b]])


def make_streets(**columns):
    return geopandas.GeoDataFrame(columns, geometry=[make_bent_line(a, b) for a, b, _ in STREETS], crs=4326)


def make_directed_rows():
    u, v = zip(*EDGES, strict=True)
    columns = {"u": u, "v": v, "id": range(100, 100 + len(u)), "name": "Åsgatan"}
    return geopandas.GeoDataFrame(columns, geometry=[make_bent_line(a, b) for a, b in EDGES], crs=4326)


def make_graph():
    graph = networkx.MultiDiGraph(crs="epsg:4326", simplified=True)
    graph.add_nodes_from((node, {"x": x, "y": y}) for node, (x, y) in POSITIONS.items())
    for a, b in EDGES:
        attributes = {"osmid": a + b, "oneway": (b, a) not in EDGES, "highway": "primary", "length": 200.0}
        merged = {"osmid": [70, 71], "name": ["High St", "Low St"], "maxspeed": ["30 mph", "20 mph"]}
        graph.add_edge(a, b, **attributes | ({} if 5 in (a, b) else {"geometry": make_bent_line(a, b), **merged}))
    return graph


def list_geometry_ends(network):
    """The nodes at each geometry's two ends. Asserts that the network's source nodes lie there too."""
    node_by_position = {position: node for node, position in POSITIONS.items()}
    points = np.column_stack([network.shapes.lon, network.shapes.lat]).round(6)
    starts, stops = points[network.shapes.offsets[:-1]], points[network.shapes.offsets[1:] - 1]
    assert np.allclose(np.column_stack([network.lon, network.lat])[network.source], starts, rtol=0, atol=1e-5)
    return sorted(
        (node_by_position[tuple(a)], node_by_position[tuple(b)])
        for a, b in zip(starts.tolist(), stops.tolist(), strict=True)
    )


def save_frame(frame, path, **options):
    (frame.to_parquet if path.suffix == ".parquet" else frame.to_file)(path, **options)
    return path


@pytest.mark.parametrize("name", ["a.shp", "a.gpkg", "a.geojson", "a.parquet", "a.fgb", "a.shp.zip"])
@pytest.mark.parametrize("crs", [4326, 3006])
def test_every_format_and_crs_gives_the_same_roads(tmp_path, name, crs):
    rows = make_directed_rows().to_crs(crs)
    network = read_network(save_frame(rows, tmp_path / name))
    assert list_geometry_ends(network) == EDGES
    assert dict(zip(network.edges["edge_id"].to_pylist(), list_node_pairs(network), strict=True)) == dict(
        enumerate(EDGES, 100)
    )
    assert set(network.edges["name"].to_pylist()) == {"Åsgatan"}
    assert list_geometry_ends(read_network(save_frame(rows[["geometry"]], tmp_path / f"bare_{name}"))) == EDGES


@pytest.mark.parametrize("spelling", ["{}", "{}.0", "{}.00"])
@pytest.mark.parametrize("kind", [str, Decimal])
def test_whole_ids_are_integers_however_they_are_written(tmp_path, spelling, kind):
    rows = make_directed_rows()
    rows[["u", "v", "id"]] = rows[["u", "v", "id"]].map(spelling.format).map(kind)
    network = read_network(save_frame(rows, tmp_path / "a.parquet"))
    assert dict(zip(network.edges["edge_id"].to_pylist(), list_node_pairs(network), strict=True)) == dict(
        enumerate(EDGES, 100)
    )


def test_other_containers_and_geometries(tmp_path):
    rows = make_directed_rows()
    (tmp_path / "in").mkdir()
    save_frame(rows, tmp_path / "in/roads.shp", encoding="cp1252")
    (tmp_path / "in/roads.cpg").unlink()
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for file in (tmp_path / "in").iterdir():
            archive.write(file, f"city/{file.name}")
        archive.writestr("__MACOSX/city/._roads.shp", "")
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(rows.to_json().encode()))
    multi = rows.set_geometry(shapely.force_3d(shapely.multilinestrings(rows.geometry.to_numpy()[:, None])), crs=4326)
    native = save_frame(multi, tmp_path / "a.parquet", geometry_encoding="geoarrow")
    # A file system that is not local stands for any other.
    remote = Location(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "in/roads.shp", "far://")
    for given in (tmp_path / "a.zip", tmp_path / "in", tmp_path / "a.geojson.gz", native, multi, remote):
        network = read_network(given)
        assert list_geometry_ends(network) == EDGES
        assert network.edges["name"][0].as_py() == "Åsgatan"


@pytest.mark.parametrize("projected", [False, True])
def test_whatever_osmnx_makes_gives_the_same_roads(tmp_path, projected):
    roads = osmnx.project_graph(make_graph()) if projected else make_graph()
    osmnx.save_graphml(roads, tmp_path / "a.graphml")
    osmnx.save_graph_geopackage(roads, tmp_path / "directed.gpkg", directed=True)
    osmnx.save_graph_geopackage(roads, tmp_path / "undirected.gpkg")
    (tmp_path / "a.graphml.gz").write_bytes(gzip.compress((tmp_path / "a.graphml").read_bytes()))
    frames = osmnx.graph_to_gdfs(roads)
    for given in (roads, osmnx.convert.to_undirected(roads), frames, frames[1], *tmp_path.iterdir()):
        network = read_network(given)
        assert list_geometry_ends(network) == sorted(list_node_pairs(network)) == EDGES
        first = network.edges.to_pylist()[list_node_pairs(network).index((1, 2))]
        assert (first["name"], first["length_m"], round(first["speed_kph"])) == ("High St", 200, 32)
        assert first["osm_way_id"] == "[70, 71]"
    with pytest.raises(InputError, match="one-way roads have no direction"):
        read_network(roads.to_undirected())


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"oneway": [False, False, True, True, False]}, {}),
        ({"ONEWAY": ["no", None, "yes", "yes", ""]}, {}),
        ({"oneway": ["B", "B", "F", "F", "B"]}, {}),
        ({"oneway": [0, 0, 1, 1, None]}, {"directed": False}),
        ({"flow": [None, None, "FT", "FT", None]}, {"oneway": "FLOW"}),
        ({"back": [1, 1, 1e6, 2e6, None]}, {"oneway": "back >= 1e6"}),
        ({"dir": ["x", "x", "p", "q", None]}, {"oneway": "dir = P, 'Q'"}),
        ({"dir": [3.0, 3.0, 1.0, 2.0, 3.0]}, {"oneway": "dir != 3"}),
    ],
)
def test_a_row_for_each_street_gives_both_directions(columns, options):
    network = read_network(make_streets(id=[0, 7, 8, 9, 10], **columns), **options)
    assert list_geometry_ends(network) == EDGES
    assert network.edges["edge_id"].to_pylist() == [0, -11, 7, -7, 8, 9, 10, -10]


def test_rows_may_run_against_their_line():
    rows = make_streets(oneway=["B", "B", "T", "F", "B"], dir=[0, 0, 2, 1, 0])
    rows.loc[2, "geometry"] = rows.geometry[2].reverse()
    assert list_geometry_ends(read_network(rows)) == EDGES
    assert list_geometry_ends(read_network(rows, oneway="dir = 1", backward="dir = 2")) == EDGES


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {}, "does not say whether its rows are directed"),
        ({"oneway": [None] * 5}, {}, "does not say whether"),
        ({"reverse_cost": [1, 1, -1, -1, 1]}, {}, '--oneway "reverse_cost < 0"'),
        ({"oneway": ["F", "F", "T", "T", "F"]}, {}, "row 1: 'F' is ambiguous"),
        ({"dir": [1] * 5}, {"oneway": "way = 1"}, "no column `way`"),
        ({"dir": [1] * 5}, {"oneway": "dir = F"}, "no row matches"),
        ({"dir": [1] * 5}, {"directed": True, "columns": {"edge_id": "dir"}}, "its own id"),
        ({}, {"directed": True, "crs": "nowhere"}, "cannot be transformed"),
    ],
)
def test_ambiguous_layers_are_rejected(columns, options, message):
    with pytest.raises(InputError, match=message):
        read_network(make_streets(**columns), **options)


def test_a_missing_crs_and_a_choice_of_layers_must_be_declared(tmp_path):
    metres = make_directed_rows().to_crs(3006).set_crs(None, allow_override=True)
    with pytest.raises(InputError, match="declares no CRS"):
        read_network(metres)
    assert list_geometry_ends(read_network(metres, crs="EPSG:3006")) == EDGES
    for layer in ("rivers", "streets"):
        make_directed_rows().to_file(tmp_path / "a.gpkg", layer=layer)
    with pytest.raises(InputError, match="rivers, streets"):
        read_network(tmp_path / "a.gpkg")
    assert list_geometry_ends(read_network(tmp_path / "a.gpkg", layer="streets")) == EDGES


def test_lines_join_at_shared_points_and_not_at_bridges():
    lines = ["0 0, 100 0, 200 0", "100 0.03, 100 100", "50 -50, 50 50", "200 0, 300 0", None]
    shapes = shapely.from_wkt([line and f"LINESTRING ({line})" for line in lines])
    columns = {"fclass": ["primary"] * 3 + ["steps", "primary"], "from": "Main St", "to": "High St"}
    network = read_network(geopandas.GeoDataFrame(columns, geometry=shapes, crs=3857), directed=True)
    assert network.edges["edge_id"].to_pylist() == ["0_1", "0_2", "1", "2"]
    assert list_node_pairs(network) == [(0, 1), (1, 2), (1, 3), (4, 5)]
    assert network.left_out == {"rows of a class that this profile does not use": 1, "rows without a line": 1}


def test_nodes_are_located_when_both_directions_share_one_geometry():
    rows = make_directed_rows()
    rows["geometry"] = [make_bent_line(*sorted(pair, reverse=True)) for pair in EDGES]
    network = read_network(rows)
    assert list_geometry_ends(network) == list_node_pairs(network) == EDGES


def test_our_edges_open_in_a_gis_and_geoparquet_directories_are_read(tmp_path):
    network = read_network(make_directed_rows())
    write_network(network, tmp_path)
    assert read_network(tmp_path).edges == network.edges
    assert geopandas.read_parquet(tmp_path / "edges.parquet").crs == "OGC:CRS84"
    make_directed_rows().to_crs(3006).to_parquet(tmp_path / "edges.parquet")
    assert list_geometry_ends(read_network(tmp_path)) == EDGES


@pytest.mark.parametrize("name", ["a.shp", "a.zip", "a.gpkg", "a.geojson", "a.parquet", "a.graphml", "a.graphml.gz"])
def test_a_damaged_file_is_rejected_by_name(tmp_path, name):
    (tmp_path / name).write_text("not this")
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_network(tmp_path / name)


@pytest.mark.parametrize("name", ["a.geojson", "a.json", "a.geojson.gz", "a.zip"])
@pytest.mark.parametrize("kind", [{"type": "Featur"}, {"type": "feature"}, {}])
def test_a_geojson_feature_is_never_skipped_silently(tmp_path, name, kind):
    collection, path = make_directed_rows().to_geo_dict(), tmp_path / name

    def read():
        data = json.dumps(collection).encode("utf-8-sig")
        if name.endswith(".zip"):
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("city/a.geojson", data)
        else:
            path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return read_network(path)

    collection["features"][0]["properties"]["width"] = float("nan")
    assert list_geometry_ends(read()) == EDGES
    del collection["features"][1]["type"]
    collection["features"][1] |= kind
    with pytest.raises(InputError, match=f'1 of its {len(EDGES)} features lack "type"'):
        read()


def test_a_shapefile_that_is_truncated_is_rejected(tmp_path):
    path = save_frame(make_directed_rows(), tmp_path / "a.shp")
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(InputError, match="truncated"):
        read_network(path, directed=True)


def test_san_francisco_s_streets_give_its_published_network(real_data):
    network = read_network(real_data / "formats/sf_streets.zip", oneway="REVERSE_CO >= 1e6")
    expected = read_network(real_data / "sf/network")
    assert (network.node_count, len(network.turns.source)) == (expected.node_count, len(expected.turns.source))
    assert np.sort(network.length_m) == pytest.approx(np.sort(expected.length_m), rel=0.004, abs=0.05)
