import re

from matplotlib.image import imread
from typer.testing import CliRunner

from mobility import read_network
from mobility.cli.network import app
from mobility.network.migration.fingerprint import get_network_fingerprint
from tests.network.extracts import make_restriction, make_way, read_osm
from tests.network.readers.test_gis import EDGES, list_geometry_ends, make_streets


def run_command(*arguments):
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
    return dict(re.findall(r"(?m)^(.+?)  +(.+)$", output))


def test_inspect_counts_and_draws(tmp_path):
    roads = [make_way(1, [11, 21]), make_way(2, [21, 22]), make_way(3, [22, 23], oneway="yes"), make_way(4, [55, 56])]
    read_osm(tmp_path, *roads, make_way(5, [1, 2], access="no"), make_restriction("no_u_turn", 1, 21, 1))
    summary = run_command("inspect", tmp_path / "map.osm", "--draw", tmp_path / "map.png")
    assert summary == {
        "Fingerprint": get_network_fingerprint(read_network(tmp_path / "map.osm")),
        "Profile": "car",
        "Nodes": "6",
        "Destination-only edges": "0",
        "Directed edges": "7",
        "One-way edges": "1",
        "Length of edges": "0.8 km",
        "Longitude": "0.00100 to 0.00500",
        "Latitude": "0.00100 to 0.00600",
        "Forbidden turns": "1",
        "Forbidden longer paths": "0",
        "Weak components": "2; the largest has 4 nodes",
        "Strong components": "3; the largest has 3 nodes",
        "Edges that all reach each other": "4 (57.1%)",
        "Not used: ways closed to this profile": "1",
    }
    assert imread(tmp_path / "map.png").std() > 0


def test_convert_keeps_what_was_declared(tmp_path):
    make_streets(link=list("abcde"), back=[1, 1, -1, -1, 1]).to_file(tmp_path / "streets.gpkg")
    run_command(
        "convert", tmp_path / "streets.gpkg", "--oneway=back<0", "--columns=edge_id=link", "--out", tmp_path / "city"
    )
    network = read_network(tmp_path / "city")
    assert list_geometry_ends(network) == EDGES
    assert network.edges["edge_id"].to_pylist()[:3] == ["a", "-a", "b"]
