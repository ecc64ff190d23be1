"""Route models for tests that need a particular network, and not good predictions."""

from mobility.routes.settings import RouteSettings
from mobility.routes.training.stages import train_route_model
from mobility.routes.trips import Trips, validate_routes
from mobility.simulation.trips import SimulationSettings, simulate_trips
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from tests.oracles import split_by_time


def train_small_model(network):
    routes, _ = next(simulate_trips(network, SimulationSettings(trips=100, trip_km=0.6)))
    train, valid, _ = split_by_time(Trips.from_table(validate_routes(network, conform_table(routes, ROUTES), 2)))
    settings = RouteSettings(hidden=(8,), learned_costs=False).replace_values({"loop": {"epochs": 1}})
    return train_route_model(network, train, valid, settings)
