import pytest

from mobility.matching.matcher import Matcher
from mobility.routes.settings import RouteSettings
from mobility.routes.training.stages import train_route_model
from mobility.routes.trips import Trips, validate_routes
from mobility.simulation.trips import SimulationSettings, simulate_trips
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from tests.matching.synthetic_networks import build_grid_network
from tests.oracles import split_by_time


@pytest.fixture(scope="session")
def town():
    return build_grid_network()


@pytest.fixture(scope="session")
def town_model(town):
    return train_small_model(town.network)


def train_small_model(network):
    routes, _ = next(simulate_trips(network, SimulationSettings(trips=400, trip_km=1, seed=1)))
    train, valid, _ = split_by_time(Trips.from_table(validate_routes(network, conform_table(routes, ROUTES), 2)))
    settings = RouteSettings(hidden=(8,), anchors=4).replace_values({"loop": {"epochs": 1}})
    return train_route_model(network, train, valid, settings)


@pytest.fixture(scope="session")
def matcher(town):
    return Matcher(town.network)
