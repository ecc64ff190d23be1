"""The Serve applications, one for each role.

HAProxy sends a request directly to an application's ingress replicas, so each model is its application's ingress.
The first application also contains the registry.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from mobility.errors import InputError
from mobility.serving.endpoints.service import ModelService, load_model, prepare_model
from mobility.serving.http.app import create_app
from mobility.serving.http.auth import AccessPolicy
from mobility.serving.http.messages import ApiRequest, ApiResponse, HttpError, QueueFullError
from mobility.serving.http.middleware import Activity
from mobility.serving.replicas.metrics import ReplicaMetrics, scrape_node_metrics
from mobility.serving.replicas.registry import ModelVersion, Registry, RegistryState
from mobility.serving.replicas.scheduler import Scheduler, can_batch
from mobility.serving.settings import (
    ENDPOINT_ROLES,
    MODEL_KINDS,
    ModelKind,
    RequestLimits,
    Role,
    ScalingSettings,
    ServingSettings,
)
from mobility.serving.traffic_state import TrafficUpdate

ROUTE_PREFIXES: dict[Role, str] = {"recovery": "/v1/recover", "destinations": "/v1/destinations"}
_DRAIN_POLL_INTERVAL_S, _UNSUBSCRIBE_TIMEOUT_S = 0.1, 1.0
_DEPLOYMENT_OPTIONS = {
    # At INFO, Serve creates a log record for each request even when the access log is off.
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    "health_check_period_s": 2,
    "max_constructor_retry_count": 3,
    # A changed config starts the new replicas before it stops the old ones.
    "max_surge_percent": 100,
}
_REGISTRY_OPTIONS = {
    "ray_actor_options": {"num_cpus": 0},
    "max_ongoing_requests": 10_000,
    "graceful_shutdown_timeout_s": 2,
}
_logger = logging.getLogger("ray.serve")


def get_application_name(role: Role) -> str:
    return f"mobility-{role}"


def get_registry_handle(settings: ServingSettings) -> DeploymentHandle:
    return serve.get_deployment_handle("Registry", get_application_name(settings.roles[0]))


def build_application(role: Role, settings: ServingSettings, access: AccessPolicy) -> serve.Application:
    """Deploy it as `get_application_name(role)`: the first of `settings.roles` at `/`, others at `ROUTE_PREFIXES`."""
    if role not in settings.roles:
        raise InputError(f"The {role} application requires `{MODEL_KINDS[role]}`, the path of a model.")
    scaling: ScalingSettings = getattr(settings.scaling, role)
    deployment = serve.deployment(
        ModelReplica,
        name=role.title(),
        ray_actor_options={"num_cpus": scaling.num_cpus},
        autoscaling_config=scaling.model_dump(exclude={"num_cpus", "max_batch_size", "max_queue"})
        | {"metrics_interval_s": scaling.look_back_period_s / 4},
        # Serve buffers the whole body of a request in its own queue, so the RequestQueues must fill first.
        max_ongoing_requests=2 * sum(getattr(settings.scaling, name).max_queue for name in settings.roles) + 64,
        max_queued_requests=2 * scaling.max_queue + 64,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        graceful_shutdown_timeout_s=settings.shutdown_timeout_s,
        **_DEPLOYMENT_OPTIONS,
    )
    registry = None
    if role == settings.roles[0]:
        options = _REGISTRY_OPTIONS | _DEPLOYMENT_OPTIONS
        registry = serve.deployment(RegistryReplica, name="Registry", **options).bind(settings)
    return deployment.bind(role, settings, access, registry)


def load_model_version(
    limits: RequestLimits, store: Callable[[Any], Any], kind: ModelKind, path: str, version: str, validate: bool
) -> ModelVersion:
    """A ModelLoader, once `limits` and `store` are bound. `store` returns a reference to the prepared model."""
    model = prepare_model(load_model(kind, path))
    for role, role_kind in MODEL_KINDS.items():
        if validate and role_kind == kind:
            ModelService.create(role, model, version, limits)
    return ModelVersion(version, store(model), model.description, model.examples)


class RegistryReplica(Registry):
    """Puts the models in the object store, so that the replicas on a node share one copy of each."""

    def __init__(self, settings: ServingSettings) -> None:
        super().__init__(settings, partial(load_model_version, settings.limits, ray.put))
        self._watch_task = asyncio.create_task(self.watch_models())


@serve.ingress()
class ModelReplica:
    """Implements the application's Backend. Models run in threads, so the event loop keeps accepting requests."""

    async def __init__(  # type: ignore[misc]
        self, role: Role, settings: ServingSettings, access: AccessPolicy, registry: DeploymentHandle | None
    ) -> None:
        self.replica_id = serve.get_replica_context().replica_id.unique_id
        self._role, self._settings, self._access = role, settings, access
        self._registry = registry or await self._wait_for_registry()
        self._metrics, self.activity = ReplicaMetrics(), Activity()
        self.record_request = self._metrics.record_request
        self._handles: dict[Role, DeploymentHandle] = {}
        self._scheduler = Scheduler()
        self._handle_batch.set_max_batch_size(getattr(settings.scaling, role).max_batch_size)
        self._replica_counts: tuple[float, asyncio.Future[dict[str, int]]] | None = None

        self._state: RegistryState = await self._registry.poll_state.remote(None, None)
        self._service = await self._create_service(self._state.models[MODEL_KINDS[role]])
        await self._apply_state(self._state)
        self._poll_task = asyncio.create_task(self._poll_registry())

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica. The registry would otherwise wait for its acknowledgements."""
        self._poll_task.cancel()
        with suppress(RayError, RayServeException, TimeoutError):
            await asyncio.wait_for(self._registry.unsubscribe.remote(self.replica_id), _UNSUBSCRIBE_TIMEOUT_S)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self, self._settings, self._access)

    async def handle_request(self, request: ApiRequest) -> ApiResponse:
        if (role := ENDPOINT_ROLES[request.endpoint]) != self._role:
            return await self._forward_request(role, request)
        if can_batch(request):
            return await self._handle_batch(request)
        response = await self._scheduler.run_request(self._service, request)
        if response.traffic_update is not None:
            await _await_ray_call(self._registry.update_traffic.remote(response.traffic_update))
        return response

    # Without a wait, a batch consists of the requests that arrived while the previous batch ran.
    @serve.batch(batch_wait_timeout_s=0)
    async def _handle_batch(self, requests: list[ApiRequest]) -> list[ApiResponse]:
        self._metrics.batch_size.observe(len(requests))
        return await self._scheduler.run_batch(self._service, requests)

    async def _forward_request(self, role: Role, request: ApiRequest) -> ApiResponse:
        if role not in self._handles:
            lookup = asyncio.to_thread(serve.get_app_handle, get_application_name(role))
            self._handles[role] = await _await_ray_call(lookup)
        return await _await_ray_call(self._handles[role].handle_request.remote(request))

    async def is_ready(self) -> bool:
        return all((await self._get_replica_counts()).values())

    async def describe_models(self) -> dict[str, Any]:
        state = self._state
        models: dict[str, Any] = {
            kind: {"version": model.version, **model.description} for kind, model in state.models.items()
        }
        for kind, message in state.load_errors.items():
            models[kind]["refused"] = message
        return models | {
            "replicas": await self._get_replica_counts(),
            "live_speeds": state.traffic.speeds.num_rows,
            "closures": state.traffic.closures.num_rows,
        }

    def get_examples(self) -> dict[str, Any]:
        return {name: example for model in self._state.models.values() for name, example in model.examples.items()}

    async def reload_models(self) -> dict[str, str]:
        return await _await_ray_call(self._registry.reload_models.remote())

    async def scrape_metrics(self) -> bytes:
        return await asyncio.to_thread(scrape_node_metrics)

    async def _get_replica_counts(self) -> dict[str, int]:
        """Cached for a second, because unauthenticated `/healthz` requests must not overload Serve's controller."""
        cached = self._replica_counts
        if cached is None or (cached[1].done() and time.monotonic() - cached[0] > 1):
            future = asyncio.ensure_future(asyncio.to_thread(self._count_replicas))
            cached = self._replica_counts = time.monotonic(), future
        return await _await_ray_call(asyncio.shield(cached[1]))

    def _count_replicas(self) -> dict[str, int]:
        applications, counts = serve.status().applications, dict[str, int]()
        for role in self._settings.roles:
            status = applications.get(get_application_name(role))
            deployment = status and status.deployments.get(role.title())
            counts[role] = deployment.replica_states.get("RUNNING", 0) if deployment else 0
        return counts

    async def _wait_for_registry(self) -> DeploymentHandle:
        """The applications of one config start in any order."""
        for _ in range(600):
            try:
                return get_registry_handle(self._settings)
            except KeyError, RayServeException:
                await asyncio.sleep(0.5)
        name = get_application_name(self._settings.roles[0])
        raise InputError(f"The application {name} is missing. Deploy it too, under that name.")

    async def _poll_registry(self) -> None:
        while True:
            try:
                if (state := await self._registry.poll_state.remote(self.replica_id, self._state.revision)) is not None:
                    self.activity.is_draining = state.is_draining
                    if state.is_draining and self.activity.request_count:
                        await asyncio.sleep(_DRAIN_POLL_INTERVAL_S)
                    else:
                        await self._apply_state(state)
            except Exception:
                _logger.exception("Polling the registry failed. The current model keeps serving.")
                await asyncio.sleep(2)

    async def _create_service(self, model: ModelVersion) -> ModelService:
        arguments = self._role, await model.reference, model.version, self._settings.limits
        return await asyncio.to_thread(ModelService.create, *arguments)

    async def _apply_state(self, state: RegistryState) -> None:
        """The old service handles requests until the new one is warm."""
        service, model, previous = self._service, state.models[MODEL_KINDS[self._role]], self._state
        if model.version != service.version:
            service = await self._create_service(model)
        if self._role == "routes":
            if state.revision.registry_id != previous.revision.registry_id and previous.traffic.row_count:
                # A restarted registry has lost the reports, and the next state will have them again.
                fingerprint = self._service.prepared.description["network_fingerprint"]
                self._registry.update_traffic.remote(TrafficUpdate(*previous.traffic, network_fingerprint=fingerprint))
                state = state._replace(traffic=previous.traffic) if service is self._service else state
            service = await asyncio.to_thread(service.replace_traffic, state.traffic)
        self._service, self._state = service, state


async def _await_ray_call[Result](call: Awaitable[Result]) -> Result:
    """Translates Ray's exceptions into HttpError."""
    try:
        return await call
    except BackPressureError:
        raise QueueFullError from None
    except RayError, RayServeException:
        raise HttpError("NotReady", "A deployment is starting. Retry after the Retry-After delay.", 503) from None
