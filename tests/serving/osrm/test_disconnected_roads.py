"""Points whose nearest road is disconnected from the rest of the network."""

import numpy as np
import pyarrow as pa
import pytest

from mobility.network.graph import Network
from mobility.serving.endpoints.service import ModelService, prepare_model
from mobility.serving.settings import RequestLimits
from mobility.simulation.city import simulate_city
from tests.serving.api_requests import build_osrm_request, build_queries, interpolate_edge, send_request
from tests.serving.models import train_small_model

NEAR, FAR = -2, -1


@pytest.fixture(scope="module")
def disconnected_city():
    """A city with two more edges, the last two, which begin 50 m and 300 m south of its southernmost node."""
    city = simulate_city(blocks=20, seed=1)
    south, ids = city.lat.argmin(), city.node_count + np.arange(4)
    nodes = {
        "node_id": ids,
        "lon": [city.lon[south]] * 4,
        "lat": city.lat[south] - np.array([50, 70, 300, 320]) / 111e3,
    }
    edges = {"edge_id": [9000, 9001], "source": ids[::2], "target": ids[1::2], "highway": ["service"] * 2}
    network = Network(*(pa.concat_tables([a, pa.table(b)]) for a, b in ((city.nodes, nodes), (city.edges, edges))))
    return train_small_model(network), (city.lon[south], city.lat[south])


def test_point_snaps_to_a_nearby_connected_road_only_when_no_route_exists(disconnected_city):
    model, corner = disconnected_city
    centre, near, far = (interpolate_edge(model.network, edge, 0.5) for edge in (200, NEAR, FAR))
    pairs = [(centre, far), (near, centre), (interpolate_edge(model.network, NEAR, 0.1), near), (centre, near)]
    actual = model.predict(pa.Table.from_pylist(build_queries(pairs))).to_pylist()
    assert [row["status"] for row in actual] == ["unreachable", "ok", "ok", "ok"]
    assert actual[2]["edges"] == [9000]
    for row, end in ((actual[1], 0), (actual[3], -1)):
        edge = row["edges"][end]
        assert model.network.lat.argsort()[4] in (model.network.source[edge], model.network.target[edge])

    service = ModelService.create("routes", prepare_model(model), "1", RequestLimits())
    assert send_request(service, build_osrm_request("route", (centre, far)))["code"] == "NoRoute"
    via = send_request(service, build_osrm_request("route", (centre, near, centre)))
    assert via["waypoints"][1]["location"] == pytest.approx(corner, abs=2e-4)
