import os
from pathlib import Path

import numpy as np
import pytest

from mobility import Network
from mobility.network.restrictions import build_restriction_columns
from mobility.routes.settings import RouteSettings
from mobility.routes.training.stages import train_route_model
from mobility.routes.trips import Trips, validate_routes
from mobility.runtime.session import ComputeOptions, open_ray_session
from mobility.simulation.city import simulate_city
from mobility.simulation.trips import SimulationSettings, simulate_trips
from mobility.storage.locations import Location
from mobility.storage.step_cache import StepCache
from mobility.tables.conformance import conform_table
from mobility.tables.schemas import ROUTES
from tests.oracles import split_by_time
from tests.storage.object_store import run_seaweedfs


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("MOBILITY_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"no real data at {directory}; set MOBILITY_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def cluster():
    """One embedded Ray for all tests marked `ray`, started the way the product starts it."""
    with open_ray_session(ComputeOptions()):
        yield


@pytest.fixture
def ray_executor(cluster, tmp_path_factory):
    from mobility.runtime.ray_executor import RayExecutor

    return RayExecutor(
        ComputeOptions(workers=2, gpus=0), StepCache(Location.from_path(tmp_path_factory.mktemp("step_cache")))
    )


@pytest.fixture(scope="session")
def bucket():
    """The URI of an empty bucket on a real S3 server, which the environment names."""
    with run_seaweedfs() as uri:
        yield uri


@pytest.fixture(scope="session")
def city():
    return simulate_city(blocks=14, seed=1)


@pytest.fixture(scope="session")
def restricted_city():
    """Has forbidden turns and forbidden paths via an edge, so some of its edges have restriction copies."""
    network, rng = simulate_city(blocks=8, seed=1), np.random.default_rng(0)
    turns, paths = network.turns, []
    for turn in rng.choice(np.flatnonzero(~network.is_u_turn), 60, replace=False):
        first, second = int(turns.source[turn]), int(turns.target[turn])
        exits = turns.target[turns.offsets[second] : turns.offsets[second + 1]]
        if len(exits) > 3:
            paths.append((first, second, int(rng.choice(exits)))[: 3 if len(paths) % 4 else 2])
    columns = dict(zip(network.edges.column_names, network.edges.columns, strict=True))
    return Network(network.nodes, columns | build_restriction_columns(paths, network.edge_ids.ids))


@pytest.fixture(scope="session")
def restricted_tables(restricted_city):
    return next(simulate_trips(restricted_city, SimulationSettings(trips=600, trip_km=0.8, seed=1)))


@pytest.fixture(scope="session")
def restricted_model(restricted_city, restricted_tables):
    train, valid, _ = split_by_time(
        Trips.from_table(validate_routes(restricted_city, conform_table(restricted_tables[0], ROUTES), 2))
    )
    settings = RouteSettings(hidden=(16,), anchors=8).replace_values({"loop": {"epochs": 2}})
    return train_route_model(restricted_city, train, valid, settings)


@pytest.fixture(scope="session")
def city_tables(city):
    """Simulated routes and their GPS, as users would give them."""
    return next(simulate_trips(city, SimulationSettings(trips=2000, trip_km=1.3, seed=1)))


@pytest.fixture(scope="session")
def city_trips(city, city_tables):
    return Trips.from_table(validate_routes(city, conform_table(city_tables[0], ROUTES), 2))


@pytest.fixture(scope="session")
def route_model(city, city_trips):
    """Trained on the oldest 60% of `city_trips`."""
    train, valid, _ = split_by_time(city_trips)
    return train_route_model(city, train, valid, RouteSettings(hidden=(32, 16)).replace_values({"loop": {"epochs": 6}}))
