"""Compares responses field by field with those of the real `osrm-routed`, on the same extract of Monaco."""

import subprocess
from collections import Counter
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import httpx
import numpy as np
import pytest

from mobility import read_network
from mobility.network.legs import interpolate_positions
from tests.serving.api_requests import format_coordinates
from tests.serving.in_process import InProcessBackend
from tests.serving.models import train_small_model
from tests.serving.servers import find_free_port, wait_until

OSRM = Path(str(files("osrm")))
DETAILS = "steps=true&annotations=true&overview=full&geometries=geojson"
# The manual lists these as missing, and as extensions.
OSRM_ONLY_FIELDS = {"lanes", "classes", "destinations", "exits", "pronunciation", "rotary_pronunciation"}
EXTENSION_FIELDS = {"edge_ids"}


@pytest.fixture(scope="module")
def extract(real_data):
    return real_data / "formats/osm/monaco.osm.gz"


@pytest.fixture(scope="module")
def network(extract):
    return read_network(extract)


@pytest.fixture(scope="module")
def clients(extract, network, tmp_path_factory):
    """Ours, then OSRM's."""
    base, port = tmp_path_factory.mktemp("osrm") / "map", find_free_port()
    options = "-t", "1", "-l", "ERROR"
    profile = OSRM / "share/profiles/car.lua"
    subprocess.run([OSRM / "bin/osrm-extract", extract, "-p", profile, "-o", base, *options], check=True)
    subprocess.run([OSRM / "bin/osrm-contract", f"{base}.osrm", *options], check=True)
    with (
        subprocess.Popen(
            [OSRM / "bin/osrm-routed", f"{base}.osrm", "-i", "127.0.0.1", "-p", str(port), *options]
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as osrm,
    ):

        def is_listening():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return osrm.get("/")

        try:
            with InProcessBackend.from_model(train_small_model(network)).serve_http() as ours:
                wait_until(is_listening, "osrm-routed")
                yield ours, osrm
        finally:
            process.kill()


@pytest.fixture(scope="module")
def points(network):
    """Inside long edges of the main component."""
    is_eligible = (network.length_m > 100) & (network.strong_components == 0) & ~network.is_destination_only
    edges = np.random.default_rng(0).choice(np.flatnonzero(is_eligible), 160)
    return np.column_stack(interpolate_positions(network, edges, np.full(len(edges), 0.47))[:2]).round(6).tolist()


@pytest.fixture(scope="module")
def equal_routes(clients, points):
    """Our response and OSRM's, where both chose the same roads."""
    responses = [get_both(clients, "route", points[index : index + 2], DETAILS) for index in range(0, len(points), 2)]
    equal = [pair for pair in responses if len({str(get_leg(each)["annotation"]["nodes"]) for each in pair}) == 1]
    assert len(equal) >= 15
    return equal


def get_both(clients, service, points, query=""):
    return [
        client.get(f"/{service}/v1/car/{format_coordinates(points)}?{query}".rstrip("?")).json() for client in clients
    ]


def get_leg(response):
    return response["routes"][0]["legs"][0]


def list_fields(value, path=""):
    """The path and JSON type of every value that both servers should have."""
    if isinstance(value, dict):
        names = set(value) - EXTENSION_FIELDS - (OSRM_ONLY_FIELDS if "steps" in path else set())
        return {field for name in names for field in list_fields(value[name], f"{path}.{name}")}
    if isinstance(value, list):
        return {field for item in value for field in list_fields(item, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def assert_equal_waypoints(actual, expected):
    assert [waypoint["name"] for waypoint in actual] == [waypoint["name"] for waypoint in expected]
    for name, tolerance in (("location", 1e-5), ("distance", 0.5)):
        np.testing.assert_allclose(*([each[name] for each in side] for side in (actual, expected)), atol=tolerance)


def test_routes_have_the_same_fields_geometry_and_annotations(equal_routes):
    ours, osrm = map(list, zip(*equal_routes, strict=True))
    assert list_fields(ours) == list_fields(osrm)
    for actual, expected in equal_routes:
        assert_equal_waypoints(actual["waypoints"], expected["waypoints"])
        lines = [each["routes"][0]["geometry"]["coordinates"] for each in (actual, expected)]
        np.testing.assert_allclose(*lines, atol=1e-5)
        actual, expected = get_leg(actual), get_leg(expected)
        assert len(actual["annotation"]["nodes"]) == len(lines[0])
        assert actual["distance"] == pytest.approx(expected["distance"], rel=0.005)
        assert actual["annotation"]["distance"] == pytest.approx(expected["annotation"]["distance"], rel=0.005, abs=0.6)


def test_steps_mostly_agree(equal_routes):
    """OSRM also merges nearby manoeuvres, so exact agreement is not expected."""
    ours, osrm = (
        {
            tuple(np.round([*step["maneuver"]["location"], *step["geometry"]["coordinates"][1]], 4)): step
            for response in side
            for step in get_leg(response)["steps"][1:-1]
        }
        for side in zip(*equal_routes, strict=True)
    )
    pairs = [(ours[key], osrm[key]) for key in ours.keys() & osrm.keys()]
    assert len(pairs) > 0.7 * max(len(ours), len(osrm))
    agreements = Counter()
    for actual, expected in pairs:
        actual, expected = actual | actual["maneuver"], expected | expected["maneuver"]
        agreements.update(
            name for name in ("type", "modifier", "exit", "name", "ref") if actual.get(name) == expected.get(name)
        )
        agreements["bearing"] += abs((actual["bearing_after"] - expected["bearing_after"] + 180) % 360 - 180) < 20
        agreements["entry"] += sorted(actual["intersections"][0]["entry"]) == sorted(
            expected["intersections"][0]["entry"]
        )
        assert (actual["mode"], actual["driving_side"]) == (expected["mode"], expected["driving_side"])
    minimums = {"type": 0.7, "modifier": 0.6, "exit": 0.9, "name": 0.9, "ref": 0.9, "bearing": 0.85, "entry": 0.9}
    assert [name for name, minimum in minimums.items() if agreements[name] < minimum * len(pairs)] == []
    assert {"roundabout", "exit roundabout", "turn", "new name"} <= {step["maneuver"]["type"] for step, _ in pairs}


def test_way_ids_are_those_of_the_edges(clients, network, points):
    url = f"/route/v1/car/{format_coordinates(points[:2])}?annotations=distance,way_ids,edge_ids"
    annotation = get_leg(clients[0].get(url).json())["annotation"]
    ways = dict(zip(network.edges["edge_id"].to_pylist(), network.edges["osm_way_id"].to_pylist(), strict=True))
    assert annotation["way_ids"] == [ways[edge] for edge in annotation["edge_ids"]]
    assert len(annotation["way_ids"]) == len(annotation["distance"])


def test_table_has_the_same_fields_and_similar_distances(clients, points):
    query = "annotations=duration,distance&sources=2;0;0&destinations=all&fallback_speed=10"
    actual, expected = get_both(clients, "table", points[:20], query)
    assert list_fields(actual) == list_fields(expected)
    assert actual["fallback_speed_cells"] == expected["fallback_speed_cells"]
    for name in ("sources", "destinations"):
        assert_equal_waypoints(actual[name], expected[name])
    distances = np.array([actual["distances"], expected["distances"]])
    assert np.array_equal(*(distances == 0))
    assert np.median(np.abs(distances[0] - distances[1]) / np.maximum(distances[1], 1)) < 0.1
    actual, expected = get_both(clients, "table", points[:2], "skip_waypoints=true")
    assert list_fields(actual) == list_fields(expected)


def test_nearest_finds_the_same_position(clients, points):
    moved = np.add(points[:10], 5e-5).tolist()
    for point in moved:
        actual, expected = get_both(clients, "nearest", [point])
        assert list_fields(actual) == list_fields(expected)
        assert_equal_waypoints(actual["waypoints"], expected["waypoints"])
        assert set(actual["waypoints"][0]["nodes"]) >= set(expected["waypoints"][0]["nodes"]) - {0}
    actual, expected = get_both(clients, "nearest", moved[:2], "number=3&radiuses=0.001;200")
    assert list_fields(actual) == list_fields(expected)
    assert (actual["waypoints"][0]["code"], len(actual["waypoints"][1])) == ("NoSegment", 3)


@pytest.mark.parametrize("has_waypoints", [False, True])
def test_match_keeps_repeated_fixes(clients, equal_routes, has_waypoints):
    line = max((expected["routes"][0]["geometry"]["coordinates"] for _, expected in equal_routes), key=len)
    trace = [*line[:40:4], line[36], *line[40:60:4], line[56]]
    query = "overview=by_legs" + f"&waypoints=0;{len(trace) - 1}" * has_waypoints
    actual, expected = get_both(clients, "match", trace, query)
    assert list_fields(actual) == list_fields(expected)
    for name in ("waypoint_index", "matchings_index"):
        assert [point[name] for point in actual["tracepoints"]] == [point[name] for point in expected["tracepoints"]]
    distances = [[leg["distance"] for leg in each["matchings"][0]["legs"]] for each in (actual, expected)]
    assert [distance == 0 for distance in distances[0]] == [distance == 0 for distance in distances[1]]
    # The two matchers may place a fix a few metres apart along the same road.
    assert distances[0] == pytest.approx(distances[1], rel=0.01, abs=5)
    for response in (actual, expected):
        counts = [point["alternatives_count"] for point in response["tracepoints"]]
        assert counts[0] == 0 < counts[-1]


def test_post_equals_get(clients, points):
    options = {"steps": True, "annotations": ["nodes", "speed"], "bearings": [[10, 180], None], "radiuses": [None, 50]}
    query = "steps=true&annotations=nodes,speed&bearings=10,180;&radiuses=;50"
    for client, expected in zip(clients, get_both(clients, "route", points[:2], query), strict=True):
        for path in ("/route/v1/car", "/route/v1/car/"):
            assert client.post(path, json={"coordinates": points[:2], "exclude": [], **options}).json() == expected
    actual, expected = (client.post("/nearest/v1/car", json={"coordinates": points[:1]}).json() for client in clients)
    assert list_fields(actual) == list_fields(expected)


def test_errors_have_the_same_status_and_code(clients, points):
    one, two = format_coordinates(points[:1]), format_coordinates(points[:2])
    queries = {
        "route": "exclude=x steps=yes annotations=congestion bearings=400,10; bearings=10,10 timestamps=1;2 radiuses=5 "
        "waypoints=0;7 waypoints=1;0 alternatives=4 alternatives=-1 unknown=1",
        "match": "timestamps=2;1 timestamps=1 waypoints=0 gaps=x",
        "table": "sources=2 sources= annotations=true fallback_speed=0 scale_factor=0 fallback_coordinate=x steps=true",
        "nearest": "number=0 number=101",
    }
    paths = [f"/{service}/v1/car/{two}?{query}" for service, texts in queries.items() for query in texts.split()]
    paths += [f"/route/v1/car/{text}" for text in (one, "1,2;3", "nan,1;2,3", "1,91;2,3", ";".join([one] * 501))]
    paths += [f"/{service}/v1/car/1,2;1.001,2?radiuses=9;9" for service in ("route", "match", "table")]
    paths += ["/nearest/v1/car/1,92", "/nearest/v1/car/1,2?radiuses=9", f"/match/v1/car/{one}"]
    paths += [f"/route/v2/car/{two}", f"/other/v1/car/{two}", f"/route/v1/{two}", "/route", "/route/v1/car/"]
    responses = {path: [client.get(path) for client in clients] for path in paths}
    for body in ({"coordinates": points[:1]}, {"coordinates": [{}, {}]}, {}, {"coordinates": points[:2], "steps": 2}):
        responses[str(body)] = [client.post("/route/v1/car", json=body) for client in clients]
    responses["POST with coordinates"] = [client.post(f"/route/v1/car/{two}", json={}) for client in clients]
    actual, expected = (
        {name: (pair[side].status_code, pair[side].json()["code"]) for name, pair in responses.items()}
        for side in (0, 1)
    )
    assert actual == expected
    assert {status_code for status_code, _ in actual.values()} == {400}
    assert "not trip or tile" in clients[0].get(f"/trip/v1/car/{two}").json()["message"]
