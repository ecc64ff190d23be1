from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from mobility.destinations.settings import PRESETS
from mobility.network.graph import Network
from mobility.serving.endpoints.service import ModelService, prepare_model
from mobility.serving.settings import MODEL_KINDS, RequestLimits
from mobility.serving.traffic_state import TrafficState
from mobility.simulation.stays import simulate_stays
from tests.destinations.factories import QUICK_SETTINGS, train_model
from tests.serving.api_requests import ID_OFFSET, INJECTED_HTML
from tests.serving.in_process import InProcessBackend
from tests.serving.servers import ALLOWED_ORIGIN, TOKEN, run_serve_command

# Low enough for tests to exceed.
LIMITS = {"body_bytes": 1 << 20, "body_timeout_s": 5, "queries": 5000}


@pytest.fixture(scope="session")
def model(route_model):
    """`route_model` with ids that a float64 cannot represent, and road names that contain HTML."""
    network = route_model.network
    rows, columns = np.divmod([network.source, network.target], round(network.node_count**0.5))
    names = [
        f"{INJECTED_HTML} Row {a}" if a == b else f"{INJECTED_HTML} Column {c}"
        for a, b, c in zip(*rows, columns[0], strict=True)
    ]

    def add_id_offset(table, *ids):
        return pa.table(
            {name: pc.add(table[name], ID_OFFSET) if name in ids else table[name] for name in table.column_names}
        )

    edges = add_id_offset(network.edges, "edge_id", "source", "target").append_column("name", pa.array(names))
    # A way is a street's two directions between two junctions.
    ends = np.sort([network.source, network.target], axis=0).astype(np.int64)
    edges = edges.append_column("osm_way_id", pa.array(ends[0] * network.node_count + ends[1]))
    return replace(route_model, network=Network(add_id_offset(network.nodes, "node_id"), edges))


@pytest.fixture(scope="session")
def stays():
    stays = simulate_stays(600, 60)
    return stays.set_column(stays.column_names.index("city_id"), "city_id", pc.add(stays["city_id"], ID_OFFSET))


@pytest.fixture(scope="session")
def destination_model(stays):
    return train_model(stays, PRESETS["default"].replace_values(QUICK_SETTINGS))


@pytest.fixture(scope="session")
def routes(model):
    return ModelService.create("routes", prepare_model(model), "1", RequestLimits())


@pytest.fixture(scope="session")
def recovery(routes):
    return ModelService.create("recovery", routes.prepared, "1", RequestLimits())


@pytest.fixture(scope="session")
def in_process_server(routes, recovery):
    backend = InProcessBackend(routes=routes, recovery=recovery)
    with backend.serve_http() as client:
        yield backend, client


@pytest.fixture
def backend(in_process_server, routes):
    """Without the traffic reports and the recorded requests of earlier tests."""
    backend = in_process_server[0]
    backend.services["routes"], backend.traffic, backend.recorded = routes, TrafficState(), []
    return backend


@pytest.fixture
def client(in_process_server, backend):
    """An HTTP client of `backend`, for tests that need no Ray."""
    return in_process_server[1]


@pytest.fixture(scope="session")
def destinations(destination_model):
    return ModelService.create("destinations", prepare_model(destination_model), "1", RequestLimits())


@pytest.fixture(scope="session")
def traces(city_tables):
    """The fixes of the first few simulated trips, as JSON rows."""
    gps = city_tables[1]
    gps = gps.filter(pc.is_in(gps["trip_id"], gps["trip_id"].unique()[:12])).select(["trip_id", "time", "lon", "lat"])
    return [{**row, "time": round(row["time"].timestamp())} for row in gps.to_pylist()]


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory, model, destination_model):
    directory = tmp_path_factory.mktemp("models")
    model.save(directory / "routes")
    destination_model.save(directory / "destinations")
    return directory


@pytest.fixture(scope="session")
def get_running_server(model_directory):
    """Returns a function that starts a server unless the last one is still running."""
    scaling = {role: {"max_replicas": 1, "max_queue": 32} for role in MODEL_KINDS}
    delays = {"upscale_delay_s": 2, "downscale_delay_s": 4, "look_back_period_s": 2}
    scaling["routes"] |= {"max_replicas": 2, "target_ongoing_requests": 6, **delays}
    settings = {"watch_s": 0.5, "limits": LIMITS, "scaling": scaling}
    models = ["--routes", model_directory / "routes", "--destinations", model_directory / "destinations"]
    with ExitStack() as stack:
        servers = []

        def get_server():
            if not servers or servers[-1].process.poll() is not None:
                servers.append(
                    stack.enter_context(run_serve_command([*models, "--origin", ALLOWED_ORIGIN], settings, TOKEN))
                )
            return servers[-1]

        yield get_server


@pytest.fixture
def server(get_running_server):
    """A shared `mobility serve` with both models and a token. A test that changes its state must restore or stop it."""
    return get_running_server()
