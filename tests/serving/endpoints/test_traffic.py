"""Reported speeds and closures, over HTTP."""

import time
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import shapely

from mobility.network.graph import Network
from mobility.routes.travel_time.live_traffic import EMPTY_SPEEDS, SPEED_TTL_S, select_current_speeds
from mobility.serving.endpoints.closures import transfer_closures
from mobility.serving.settings import RequestLimits
from tests.serving.api_requests import (
    ID_OFFSET,
    build_queries,
    format_coordinates,
    interpolate_edge,
    sample_point_pairs,
)

DAY_S = 86_400


@pytest.fixture(scope="module")
def pair(model):
    pairs = sample_point_pairs(model.network, 10)
    return pairs[np.argmax(model.predict(pa.Table.from_pylist(build_queries(pairs)))["length_m"].fill_null(0))]


@pytest.fixture(scope="module")
def edge_id(model, pair):
    """In the middle of the route between `pair`."""
    (edges,) = model.predict(pa.Table.from_pylist(build_queries([pair])))["edges"].to_pylist()
    return edges[len(edges) // 2]


def build_speeds(*rows):
    return pa.Table.from_pylist(
        [dict(zip(EMPTY_SPEEDS.column_names, row, strict=True)) for row in rows], EMPTY_SPEEDS.schema
    )


def report(client, **document):
    return client.post("/v1/traffic", json=document).json()


def predict(client, pair, time_s=None, **options):
    queries = [build_queries([pair])[0] | {"time": time_s}]
    return client.post("/v1/routes", json={"queries": queries, **options}).json()["results"][0]


def list_osrm_edge_ids(client, pair, query=""):
    """Those of the route, its alternatives and the shortest route."""
    url = f"/route/v1/car/{format_coordinates(pair)}?annotations=edge_ids&{query}"
    routes = [
        route
        for option in ("alternatives=3", "prefer=shortest")
        for route in client.get(f"{url}&{option}").json()["routes"]
    ]
    return {edge_id for route in routes for edge_id in route["legs"][0]["annotation"]["edge_ids"]}


def test_each_edge_keeps_its_latest_recent_report():
    now = 1e9
    reports = build_speeds(
        ("a", 1, now - 5), ("a", 2, now - 9), ("b", 3, now - SPEED_TTL_S), ("c", 4, now), ("c", 5, now)
    )
    assert select_current_speeds(reports, now) == build_speeds(("a", 1, now - 5), ("c", 5, now))


def test_invalid_speeds_are_listed_and_the_others_stored_until_deleted(client):
    now, valid = time.time(), {"edge_id": ID_OFFSET, "speed_kph": 12}
    invalid = [
        {"edge_id": 5},
        {"speed_kph": -1},
        {"speed_kph": None},
        {"speed_kph": "fast"},
        {"time": now - 4000},
        {"time": now + 4000},
    ]
    response = report(client, speeds=[valid, valid | {"edge_id": ID_OFFSET + 1}, *(valid | item for item in invalid)])
    assert response["accepted"] == 2
    assert [error["message"].split("`")[1] for error in response["errors"]] == [
        name for item in invalid for name in item
    ]
    assert client.delete(f"/v1/traffic?edge_id={ID_OFFSET + 1}").json() == {"deleted": 1}
    (stored,) = client.get("/v1/traffic").json()["speeds"]
    assert valid.items() < stored.items()


def test_only_queries_that_depart_now_use_live_speeds(client, model, pair):
    now = time.time()
    times_s = now + DAY_S, now - DAY_S, None, now + 60
    typical = [predict(client, pair, time_s) for time_s in times_s]
    report(client, speeds=[{"edge_id": ID_OFFSET + edge, "speed_kph": 3.6} for edge in range(model.network.edge_count)])
    queries = [build_queries([pair])[0] | {"time": time_s} for time_s in times_s]
    rows = client.post("/v1/routes", json={"queries": queries}).json()["results"]
    assert rows[:2] == typical[:2]
    assert [row["duration_s"] for row in rows[2:]] == pytest.approx([row["length_m"] for row in rows[2:]])
    url = f"/route/v1/car/{format_coordinates(pair)}?annotations=speed"
    assert set(client.get(url).json()["routes"][0]["legs"][0]["annotation"]["speed"]) == {1}
    (tomorrow,) = client.get(f"{url}&depart_at={now + DAY_S:.0f}").json()["routes"]
    assert tomorrow["duration"] == pytest.approx(typical[0]["duration_s"], abs=0.1)


def test_closed_edges_apply_to_their_own_request_only(client, model, pair, edge_id):
    (expected,) = model.predict(pa.Table.from_pylist(build_queries([pair])), closed_edges=[edge_id]).to_pylist()
    assert predict(client, pair, closed_edges=[edge_id]) == predict(client, pair, closed_edges=f"{edge_id}") == expected
    assert edge_id not in {*expected["edges"], *list_osrm_edge_ids(client, pair, f"closed_edges={edge_id}")}
    assert edge_id in set(predict(client, pair)["edges"]) & list_osrm_edge_ids(client, pair)
    response = client.post("/v1/routes", json={"queries": build_queries([pair]), "closed_edges": [5]})
    assert (response.status_code, "`closed_edges`" in response.json()["message"]) == (400, True)


@pytest.mark.parametrize("selector", ["edge_id", "osm_way_id", "GeoJSON", "WKT"])
def test_closure_applies_from_its_start_to_its_end_until_deleted(client, model, pair, edge_id, selector):
    start_s, edge = round(time.time()) + DAY_S, edge_id - ID_OFFSET
    polygon = shapely.Point(interpolate_edge(model.network, edge, 0.5)).buffer(1e-5)
    closure = {
        "edge_id": {"edge_id": edge_id},
        "osm_way_id": {"osm_way_id": model.network.edges["osm_way_id"][edge].as_py()},
        "GeoJSON": {"polygon": shapely.geometry.mapping(polygon)},
        "WKT": {"polygon": polygon.wkt},
    }[selector] | {"start": start_s, "end": start_s + 600}
    response, retried = (report(client, closures=[closure]) for _ in range(2))
    assert response == retried
    (stored,) = client.get("/v1/traffic?geometry=true").json()["closures"]
    assert response["closures"] == [{"closure_id": stored["closure_id"], "edge_count": len(stored["edges"])}]
    assert edge_id in stored["edges"]
    assert shapely.geometry.shape(stored["geometry"]).intersects(polygon)

    uses_edge = [edge_id in predict(client, pair, start_s + offset_s)["edges"] for offset_s in (-1, 0, 599, 600)]
    assert uses_edge == [True, False, False, True]
    assert list_osrm_edge_ids(client, pair, f"depart_at={start_s}").isdisjoint(stored["edges"])
    assert client.delete("/v1/traffic?closure=x").status_code == 400
    assert client.delete(f"/v1/traffic?closure_id={stored['closure_id']}").json() == {"deleted": 1}
    assert edge_id in predict(client, pair, start_s)["edges"]


def test_closure_replaces_the_one_with_its_id_and_may_only_slow_a_road(client, pair, edge_id):
    report(client, closures=[{"closure_id": "works", "edge_id": edge_id}])
    assert edge_id not in predict(client, pair)["edges"]
    report(client, closures=[{"closure_id": "works", "edge_id": edge_id, "speed_kph": 200}])
    assert edge_id in predict(client, pair)["edges"]
    assert [each["speed_kph"] for each in client.get("/v1/traffic").json()["closures"]] == [200]


def test_invalid_closures_are_listed_or_refused(client, backend, edge_id):
    now, valid = round(time.time()), {"edge_id": edge_id}
    causes = [
        ({"edge_id": 5}, "matches no edge"),
        ({"osm_way_id": -5}, "matches no edge"),
        ({"polygon": "POLYGON ((0 0, 1 0, 1 1, 0 0))"}, "matches no edge"),
        ({"polygon": "LINESTRING (0 0, 1 0)"}, "valid Polygon"),
        ({"polygon": {"type": "Polygon", "coordinates": [[[0], "x"]]}}, "valid Polygon"),
        ({}, "exactly one"),
        (valid | {"osm_way_id": 1}, "exactly one"),
        (valid | {"end": now - 1}, "`end`"),
        (valid | {"start": now + 99, "end": now + 9}, "`end`"),
        (valid | {"speed_kph": -1}, "`speed_kph`"),
    ]
    response = report(client, closures=[*(item for item, _ in causes), valid])
    assert response["accepted"] == 1
    assert [cause in error["message"] for error, (_, cause) in zip(response["errors"], causes, strict=True)] == [
        True
    ] * len(causes)
    assert "'until'" in report(client, closures=[valid | {"until": "x"}])["message"]
    assert "no time zone" in report(client, closures=[valid | {"end": "2099-01-01 10:00"}])["message"]
    assert report(client, closures=[valid | {"end": "2099-01-01 10:00"}], zone="Asia/Tokyo")["accepted"] == 1
    assert client.get("/v1/traffic").json()["closures"][1]["end"] == "2099-01-01T01:00:00.000Z"

    backend.services["routes"] = replace(backend.services["routes"], limits=RequestLimits(closures=3))
    assert report(client, closures=[valid | {"closure_id": "third"}])["accepted"] == 1
    assert report(client, closures=[valid | {"closure_id": "fourth"}])["code"] == "TooBig"


def test_another_network_keeps_closures_by_way_and_polygon_but_not_by_edge(client, backend, model, edge_id):
    network, edge = model.network, edge_id - ID_OFFSET
    polygon = shapely.Point(interpolate_edge(network, edge, 0.5)).buffer(1e-5).wkt
    way_id = network.edges["osm_way_id"][edge].as_py()
    report(client, closures=[{"edge_id": edge_id}, {"osm_way_id": way_id}, {"polygon": polygon}])
    renumbered = Network(network.nodes, network.edges.set_column(0, "edge_id", network.edges["edge_id"][::-1]))
    before, after = (
        transfer_closures(each, backend.traffic.closures)["edges"].to_pylist() for each in (network, renumbered)
    )
    last_id = 2 * ID_OFFSET + network.edge_count - 1
    assert after == [[], *([str(last_id - int(each)) for each in edge_ids] for edge_ids in before[1:])]
