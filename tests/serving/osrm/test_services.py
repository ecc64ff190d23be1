"""OSRM's services, against the Python API and plain geometry."""

from itertools import pairwise
from urllib.parse import quote

import numpy as np
import polyline
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.sparse import csgraph

from mobility import Matcher
from mobility.geo.geodesy import compute_haversine_m
from mobility.serving.http.messages import ApiRequest
from tests.serving.api_requests import (
    ID_OFFSET,
    build_osrm_request,
    build_queries,
    format_coordinates,
    get_points,
    group_by_trip,
    interpolate_edge,
    sample_point_pairs,
    send_batch,
    send_request,
)

DETAIL_OPTIONS = "overview=full&geometries=geojson&steps=true&annotations=true"


@pytest.fixture(scope="module")
def pairs(model):
    queries = sample_point_pairs(model.network, 40)
    status = model.predict(pa.Table.from_pylist(build_queries(queries)))["status"].to_pylist()
    return [pair for pair, item in zip(queries, status, strict=True) if item == "ok"]


@pytest.fixture(scope="module")
def two_way_edge(model):
    """An eastbound edge of a two-way avenue."""
    network = model.network
    avenue = np.array(network.edges["highway"].to_pylist()) == "primary"
    return int(np.flatnonzero(avenue & (network.target == network.source + 1))[5])


def compute_length_m(points):
    lon, lat = np.array(points).T
    return compute_haversine_m(lon[:-1], lat[:-1], lon[1:], lat[1:]).sum()


def get_node_ids(network, edge_ids):
    edges = np.array(edge_ids) - ID_OFFSET
    return (ID_OFFSET + np.append(network.source[edges[0]], network.target[edges]).astype(np.int64)).tolist()


def assert_consistent(route):
    line = route["geometry"]["coordinates"]
    assert compute_length_m(line) == pytest.approx(route["distance"], abs=2, rel=1e-3)
    assert sum(len(leg["annotation"]["distance"]) for leg in route["legs"]) == len(line) - 1
    for measure in ("distance", "duration"):
        assert sum(leg[measure] for leg in route["legs"]) == pytest.approx(route[measure], abs=1)
        for leg in route["legs"]:
            assert sum(step[measure] for step in leg["steps"]) == pytest.approx(leg[measure], abs=1)
            assert sum(leg["annotation"][measure]) == pytest.approx(leg[measure], abs=0.3)
    steps = [step["geometry"]["coordinates"] for leg in route["legs"] for step in leg["steps"]]
    assert all(before[-1] == after[0] for before, after in pairwise(steps))


def test_route_equals_the_python_prediction(routes, model, pairs):
    predicted = model.predict(pa.Table.from_pylist(build_queries(pairs))).to_pylist()
    actual = send_batch(routes, *(build_osrm_request("route", pair, DETAIL_OPTIONS) for pair in pairs))
    for pair, row, item in zip(pairs, predicted, actual, strict=True):
        (route,) = item["routes"]
        line = route["geometry"]["coordinates"]
        assert route["legs"][0]["annotation"]["nodes"] == get_node_ids(model.network, row["edges"])
        assert [point["location"] for point in item["waypoints"]] == [line[0], line[-1]]
        np.testing.assert_allclose([line[0], line[-1]], pair, atol=2e-6)
        assert (route["distance"], route["duration"]) == pytest.approx((row["length_m"], row["duration_s"]), abs=0.06)
        assert_consistent(route)


def test_steps_have_road_names_and_correct_modifiers(routes, pairs):
    sides = []
    for item in send_batch(routes, *(build_osrm_request("route", pair, DETAIL_OPTIONS) for pair in pairs)):
        steps = item["routes"][0]["legs"][0]["steps"]
        assert [steps[0]["maneuver"]["type"], steps[-1]["maneuver"]["type"]] == ["depart", "arrive"]
        for before, step in pairwise(steps[:-1]):
            a, b = np.diff([*before["geometry"]["coordinates"][-2:], step["geometry"]["coordinates"][1]], axis=0)
            side = step["maneuver"]["modifier"].split()[-1]
            if side in ("left", "right"):
                sides.append(side)
                assert (a[0] * b[1] - a[1] * b[0] > 0) == (side == "left")
            assert step["name"] != before["name"] or step["maneuver"]["type"] == "continue"
    assert set(sides) == {"left", "right"}


def test_via_points_split_legs_unless_waypoints_omits_them(routes, pairs):
    points = [*pairs[0], *pairs[1]]
    whole = send_request(routes, build_osrm_request("route", points, DETAIL_OPTIONS))
    first_leg, *later_legs = whole["routes"][0]["legs"]
    alone = send_request(routes, build_osrm_request("route", points[:2]))["routes"][0]
    assert first_leg["distance"] == pytest.approx(alone["distance"], abs=0.11)
    # A later leg starts where the one before ended, so it may differ from a route of its own.
    assert [leg["steps"][0]["maneuver"]["location"] for leg in later_legs] == [
        leg["steps"][-1]["maneuver"]["location"] for leg in (first_leg, later_legs[0])
    ]
    assert max(waypoint["distance"] for waypoint in whole["waypoints"]) < 1
    without_waypoints = send_request(routes, build_osrm_request("route", points, f"{DETAIL_OPTIONS}&waypoints=0;3"))
    assert (len(without_waypoints["routes"][0]["legs"]), without_waypoints["waypoints"]) == (1, whole["waypoints"][::3])
    assert without_waypoints["routes"][0]["geometry"] == whole["routes"][0]["geometry"]
    assert_consistent(without_waypoints["routes"][0])


def test_bearings_and_continue_straight_forbid_u_turns(routes, model, two_way_edge):
    near, far = (interpolate_edge(model.network, two_way_edge, fraction) for fraction in (0.25, 0.75))
    half_m = model.network.length_m[two_way_edge] / 2

    def get_distance(points, query=""):
        return send_request(routes, build_osrm_request("route", points, query))["routes"][0]["distance"]

    assert get_distance([near, near]) == 0
    assert get_distance([far, near]) == get_distance([near, far], "bearings=90,60;") == pytest.approx(half_m, abs=0.2)
    assert get_distance([far, near], "bearings=90,60;") > 1.9 * half_m
    assert get_distance([near, far, near]) == pytest.approx(2 * half_m, abs=0.2)
    assert get_distance([near, far, near], "continue_straight=true") > 2.9 * half_m


def test_shortest_route_matches_scipy(routes, model):
    network = model.network
    lengths = csgraph.dijkstra(sparse.csr_array((network.length_m, (network.source, network.target))))
    for start, stop in np.random.default_rng(0).choice(network.node_count, (15, 2)):
        points = [(network.lon[node], network.lat[node]) for node in (start, stop)]
        actual = send_request(routes, build_osrm_request("route", points, "prefer=shortest"))
        assert (actual["routes"][0]["distance"] if "routes" in actual else np.inf) == pytest.approx(
            lengths[start, stop], abs=0.5
        )


def test_alternatives_follow_the_most_likely_route(routes, pairs):
    plain = send_batch(routes, *(build_osrm_request("route", pair, DETAIL_OPTIONS) for pair in pairs))
    actual = send_batch(
        routes, *(build_osrm_request("route", pair, f"{DETAIL_OPTIONS}&alternatives=2") for pair in pairs)
    )
    assert [item["routes"][:1] for item in actual] == [item["routes"] for item in plain]
    assert max(len(item["routes"]) for item in actual) == 3
    for item in actual:
        for route in item["routes"]:
            assert route["geometry"]["coordinates"][-1] == item["waypoints"][1]["location"]
            assert_consistent(route)


def test_geometry_formats_are_equivalent(routes, pairs):
    def get_geometry(query, text=format_coordinates(pairs[0])):  # noqa: B008
        return send_request(routes, ApiRequest("route", query_string=query, coordinates=text))["routes"][0].get(
            "geometry"
        )

    full = get_geometry("overview=full&geometries=geojson")["coordinates"]
    np.testing.assert_allclose(polyline.decode(get_geometry("overview=full"), geojson=True), full, atol=1e-5)
    np.testing.assert_allclose(
        polyline.decode(get_geometry("overview=full&geometries=polyline6"), 6, geojson=True), full, atol=1e-6
    )
    encoded = f"polyline6({polyline.encode(pairs[0], 6, geojson=True)}).json"
    np.testing.assert_allclose(
        get_geometry("overview=full&geometries=geojson", encoded)["coordinates"], full, atol=2e-6
    )
    simplified = get_geometry("geometries=geojson")["coordinates"]
    assert all(point in full for point in simplified)
    assert compute_length_m(simplified) == pytest.approx(compute_length_m(full), rel=0.01)
    assert get_geometry("overview=false") is None


@pytest.mark.parametrize(
    ("text", "query", "code"),
    [
        ("1,2;3", "", "InvalidQuery"),
        ("nan,1;2,3", "", "InvalidQuery"),
        ("polyline(_)", "", "InvalidQuery"),
        ("polyline(é)", "", "InvalidQuery"),
        ("polyline(???)", "", "InvalidQuery"),
        (f"polyline({'~' * 400}??)", "", "InvalidQuery"),
        ("1,2", "", "InvalidOptions"),
        ("1,91;2,3", "", "InvalidValue"),
        (";".join(["1,2"] * 101), "", "TooBig"),
        ("1,2;3,4", "", "NoSegment"),
        ("-30,40;-30.001,40", "radiuses=0.001;0.001", "NoSegment"),
        (None, "exclude=toll", "InvalidValue"),
        (None, "approaches=curb;curb", "InvalidQuery"),
        (None, "steps=yes", "InvalidQuery"),
        (None, "annotations=congestion", "InvalidQuery"),
        (None, "bearings=400,10;", "InvalidOptions"),
        (None, "depart_at=1e30", "InvalidQuery"),
        (None, "timestamps=1;2", "InvalidQuery"),
        (None, "radiuses=5", "InvalidOptions"),
        (None, "waypoints=0;7", "InvalidOptions"),
        (None, "alternatives=4", "TooBig"),
    ],
)
def test_invalid_request_gets_osrm_code_and_does_not_affect_its_batch(routes, pairs, text, query, code):
    valid = build_osrm_request("route", pairs[0], "overview=false&alternatives=true&steps=true&hints=;")
    invalid = ApiRequest("route", query_string=query, coordinates=text or valid.coordinates)
    before, rejected, after = routes.handle_batch([valid, invalid, valid])
    assert (rejected.status_code, list(rejected.status_counts)) == (400, [code])
    assert before == after == routes.handle_batch([valid])[0]
    assert before.status_code == 200


def test_match_equals_the_recovered_route_with_a_leg_between_fixes(recovery, model, traces):
    trips, matcher = group_by_trip(traces), Matcher(model)
    times = [quote(";".join(str(fix["time"]) for fix in trip)) for trip in trips]
    requests = [
        build_osrm_request("match", get_points(trip), f"{DETAIL_OPTIONS}&timestamps={text}")
        for trip, text in zip(trips, times, strict=True)
    ]
    for trip, actual in zip(trips, send_batch(recovery, *requests), strict=True):
        expected, fixes = (table.to_pylist() for table in matcher.match_fixes(pa.Table.from_pylist(trip)))
        (matching,), tracepoints = actual["matchings"], [point for point in actual["tracepoints"] if point]
        assert [point is not None for point in actual["tracepoints"]] == [fix["status"] == "matched" for fix in fixes]
        assert [point["waypoint_index"] for point in tracepoints] == list(range(len(matching["legs"]) + 1))
        assert matching["confidence"] == pytest.approx(expected[0]["confidence"], abs=1e-3)
        passed = {node for leg in matching["legs"] for node in leg["annotation"]["nodes"]}
        nodes = get_node_ids(model.network, expected[0]["edges"])
        assert set(nodes[1:-1]) <= passed <= set(nodes)
        assert matching["distance"] == pytest.approx(expected[0]["length_m"], abs=0.1)
        assert max(point["distance"] for point in tracepoints) < 80
        assert_consistent(matching)


def test_match_handles_outliers_gaps_and_traces_outside_the_network(recovery, traces):
    points = get_points(max(group_by_trip(traces), key=len))
    count = len(points)
    with_outlier, with_zero_radius, split, whole, outside = send_batch(
        recovery,
        build_osrm_request("match", [*points[:2], (0, 0), *points[2:]]),
        build_osrm_request(
            "match", points, "radiuses=" + ";".join("0" if index == 1 else "30" for index in range(count))
        ),
        *(
            build_osrm_request(
                "match",
                points,
                f"gaps={gaps}&timestamps="
                + ";".join(str(20 * index + 5000 * (index > count // 2)) for index in range(count)),
            )
            for gaps in ("split", "ignore")
        ),
        build_osrm_request("match", [(0, 0), (0, 0.001)]),
    )
    assert [index for index, point in enumerate(with_outlier["tracepoints"]) if point is None] == [2]
    assert [index for index, point in enumerate(with_zero_radius["tracepoints"]) if point is None] == [1]
    assert [point["matchings_index"] for point in split["tracepoints"]] == [
        int(index > count // 2) for index in range(count)
    ]
    assert len(whole["matchings"]) == 1
    assert outside["code"] == "NoSegment"


def test_timestamps_apply_when_gaps_are_ignored(recovery, traces):
    fixes = max(group_by_trip(traces), key=len)
    # The fixes lie on roads, so only the times show that the vehicle cannot have been at the third.
    points, times = get_points([*fixes[:2], fixes[-1], *fixes[2:]]), [fix["time"] for fix in (*fixes[:2], *fixes[1:])]
    times[2] += 1
    query = "timestamps=" + ";".join(map(str, times))
    split, whole = (
        send_request(recovery, build_osrm_request("match", points, f"{query}&gaps={gaps}"))
        for gaps in ("split", "ignore")
    )
    assert whole["tracepoints"][2] is None
    assert whole == split


def test_polyline_may_contain_an_unescaped_question_mark(routes, pairs):
    # A repeated point is encoded as "??".
    encoded = f"polyline6({polyline.encode([pairs[0][0], *pairs[0]], 6, geojson=True)})"
    path, _, query_string = f"{encoded}?steps=true".partition("?")
    expected = send_request(routes, ApiRequest("route", query_string="steps=true", coordinates=encoded))
    assert len(expected["routes"][0]["legs"]) == 2
    assert send_request(routes, ApiRequest("route", query_string=query_string, coordinates=path)) == expected


def test_profile_of_another_travel_mode_is_rejected(routes, recovery, traces):
    expected = dict.fromkeys(("car", "driving", "taxi", "any-name"), "Ok")
    expected |= dict.fromkeys(("foot", "walking", "bike", "Bicycle"), "InvalidValue")
    for service, endpoint in ((routes, "route"), (recovery, "match")):
        request = build_osrm_request(endpoint, get_points(group_by_trip(traces)[0]))
        results = send_batch(service, *(request._replace(profile=profile) for profile in expected))
        assert [result["code"] for result in results] == list(expected.values())
        assert "`car`" in results[-1]["message"]


def test_each_part_of_a_trip_is_a_matching(recovery, model, traces):
    """The second trip starts 20 s after the first ends, and too far away to be reached in that time."""
    trips = group_by_trip(traces)
    first = trips[0]
    second = max(trips, key=lambda trip: compute_length_m(get_points([first[-1], trip[0]])))
    shift_s = first[-1]["time"] + 20 - second[0]["time"]
    fixes = [*first, *({**fix, "trip_id": first[0]["trip_id"], "time": fix["time"] + shift_s} for fix in second)]
    expected = Matcher(model).match(pa.Table.from_pylist(fixes))["length_m"].to_pylist()
    timestamps = ";".join(str(fix["time"]) for fix in fixes)
    actual = send_request(
        recovery, build_osrm_request("match", get_points(fixes), f"{DETAIL_OPTIONS}&timestamps={timestamps}")
    )
    assert len(expected) > 1
    assert [matching["distance"] for matching in actual["matchings"]] == pytest.approx(expected, abs=0.1)
    for index, matching in enumerate(actual["matchings"]):
        tracepoints = [point for point in actual["tracepoints"] if point and point["matchings_index"] == index]
        assert len(tracepoints) == len(matching["legs"]) + 1
        assert_consistent(matching)
