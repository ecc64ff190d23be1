"""The FastAPI application over real services and a real scheduler, without Ray."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import uvicorn

from mobility.serving.endpoints.service import ModelService, prepare_model
from mobility.serving.http.app import create_app
from mobility.serving.http.auth import AccessPolicy
from mobility.serving.http.middleware import Activity
from mobility.serving.replicas.scheduler import Scheduler
from mobility.serving.settings import ENDPOINT_ROLES, RequestLimits, ServingSettings
from mobility.serving.traffic_state import TrafficState
from tests.serving.servers import TOKEN, create_client


class InProcessBackend:
    replica_id = "replica"

    def __init__(self, **services):
        self.services, self.scheduler, self.recorded = services, Scheduler(), []
        self.traffic, self.activity = TrafficState(), Activity()

    @classmethod
    def from_model(cls, model):
        prepared = prepare_model(model)
        return cls(
            **{role: ModelService.create(role, prepared, "1", RequestLimits()) for role in ("routes", "recovery")}
        )

    async def handle_request(self, request):
        response = await self.scheduler.run_request(self.services[ENDPOINT_ROLES[request.endpoint]], request)
        if response.traffic_update is not None:
            self.traffic = self.traffic.apply_update(response.traffic_update, time.time())
            self.services["routes"] = self.services["routes"].replace_traffic(self.traffic)
        return response

    def get_examples(self):
        return self.services["routes"].prepared.examples

    def record_request(self, endpoint, status_code, latency_s, counts):
        self.recorded.append((endpoint, status_code))

    @contextmanager
    def serve_http(self, token=TOKEN):
        """Yields a client that has the token."""
        settings = ServingSettings(routes="model")
        app = create_app(self, settings, AccessPolicy.from_settings(settings, token, private=True))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
            executor.submit(server.run, [listener])
            try:
                with create_client(listener.getsockname()[1], token) as client:
                    yield client
            finally:
                server.should_exit = True
