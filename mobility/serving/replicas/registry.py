"""The source of truth for the live models and the traffic reports. Replicas long-poll it."""

import asyncio
import hashlib
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pyarrow import fs

from mobility.errors import InputError
from mobility.routes.travel_time.live_traffic import EMPTY_SPEEDS
from mobility.serving.settings import ModelKind, ServingSettings
from mobility.serving.traffic_state import TrafficState, TrafficUpdate
from mobility.storage.locations import Location
from mobility.storage.model_format import MANIFEST_NAME

_POLL_TIMEOUT_S = 10.0
# How long `reload_models` and `update_traffic` wait for every replica to apply a change.
_MODEL_PROPAGATION_TIMEOUT_S, _TRAFFIC_PROPAGATION_TIMEOUT_S = 60.0, 5.0


class Revision(NamedTuple):
    registry_id: str
    number: int


class ModelVersion(NamedTuple):
    version: str
    # The prepared model, or a reference to it in the object store.
    reference: Any
    description: dict[str, Any]
    examples: dict[str, Any]


class RegistryState(NamedTuple):
    revision: Revision
    models: dict[ModelKind, ModelVersion]
    # Why the files now at a model's path are not the live version.
    load_errors: dict[ModelKind, str]
    traffic: TrafficState
    # A replica refuses new requests, and acknowledges such a state only when it has answered the others.
    is_draining: bool = False


class _Subscriber(NamedTuple):
    revision: Revision
    last_poll_s: float


# Takes a kind, a path, a version, and whether to validate the model with example requests. Raises if it is invalid.
type ModelLoader = Callable[[ModelKind, str, str, bool], ModelVersion]


class Registry:
    """Keeps each live model in memory, so that a new replica can start even if the files have since been corrupted."""

    def __init__(self, settings: ServingSettings, loader: ModelLoader) -> None:
        """Raises InputError if a model cannot be loaded."""
        self._settings, self._loader = settings, loader
        self._listings = {kind: _list_files(path) for kind, path in settings.models.items()}
        models = {kind: self._load_version(kind, None) for kind in settings.models}
        self.state = RegistryState(Revision(uuid.uuid4().hex, 0), models, {}, TrafficState())
        self._condition, self._reload_lock = asyncio.Condition(), asyncio.Lock()
        self._subscribers: dict[str, _Subscriber] = {}

    async def poll_state(self, subscriber_id: str | None, revision: Revision | None) -> RegistryState | None:
        """Returns the state once its revision differs from `revision`, or None after a timeout.

        With a `subscriber_id`, the call also acknowledges that the subscriber has applied `revision`.
        """
        if subscriber_id is not None and revision is not None:
            self._subscribers[subscriber_id] = _Subscriber(revision, time.monotonic())
            await self._notify_waiters()
        await self._wait_until(lambda: self.state.revision != revision, _POLL_TIMEOUT_S)
        return None if self.state.revision == revision else self.state

    async def unsubscribe(self, subscriber_id: str) -> None:
        self._subscribers.pop(subscriber_id, None)
        await self._notify_waiters()

    async def update_traffic(self, update: TrafficUpdate) -> None:
        """Ignores speeds that were checked against a network which a new model has since replaced."""
        if update.network_fingerprint != _get_network_fingerprint(self.state.models):
            update = update._replace(speeds=EMPTY_SPEEDS)
        await self._publish_state(traffic=self.state.traffic.apply_update(update, time.time()))
        await self._wait_for_subscribers(_TRAFFIC_PROPAGATION_TIMEOUT_S)

    async def reload_models(self) -> dict[ModelKind, str]:
        """Loads changed models, retries those that failed to load, and returns the remaining errors."""
        await self.check_models(retry_failed=True)
        await self._wait_for_subscribers(_MODEL_PROPAGATION_TIMEOUT_S)
        return self.state.load_errors

    async def drain_replicas(self) -> bool:
        """Returns False if a replica still has requests after `shutdown_timeout_s`."""
        await self._publish_state(is_draining=True)
        return await self._wait_for_subscribers(self._settings.shutdown_timeout_s)

    async def watch_models(self) -> None:
        while True:
            await asyncio.sleep(self._settings.watch_s)
            traffic = self.state.traffic.apply_update(TrafficUpdate(), time.time())
            if traffic.row_count < self.state.traffic.row_count:
                await self._publish_state(traffic=traffic)
            await self.check_models()

    async def check_models(self, *, retry_failed: bool = False) -> None:
        async with self._reload_lock:
            for kind, path in self._settings.models.items():
                listing = await asyncio.to_thread(_list_files, path)
                if listing != self._listings.get(kind) or (retry_failed and kind in self.state.load_errors):
                    self._listings[kind] = listing
                    await self._reload_model(kind)

    async def _reload_model(self, kind: ModelKind) -> None:
        models, errors, live = dict(self.state.models), dict(self.state.load_errors), self.state.models[kind]
        try:
            models[kind] = await asyncio.to_thread(self._load_version, kind, live)
            errors.pop(kind, None)
        except Exception as error:
            path = self._settings.models[kind]
            errors[kind] = str(error) if isinstance(error, InputError) else f"Cannot load {path}: {error!r}"
            if isinstance(error, OSError) or isinstance(error.__context__, OSError):
                # A storage error may be transient, so the next check retries even if no file has changed.
                del self._listings[kind]
            if errors != self.state.load_errors:
                logging.getLogger("ray.serve").error(f"Refused a new {kind} model. {errors[kind]}")
        if models[kind] is not live or errors != self.state.load_errors:
            traffic = self.state.traffic
            if _get_network_fingerprint(models) != _get_network_fingerprint(self.state.models):
                # The same edge ids may name other roads now.
                traffic = traffic._replace(speeds=EMPTY_SPEEDS)
            await self._publish_state(models=models, load_errors=errors, traffic=traffic)

    def _load_version(self, kind: ModelKind, live: ModelVersion | None) -> ModelVersion:
        """The first version needs no validation, because each replica validates it while warming up."""
        path = self._settings.models[kind]
        version = _compute_version(path)
        is_live = live is not None and live.version == version
        # Loading also verifies the checksums of a version that is already live.
        loaded = self._loader(kind, path, version, live is not None and not is_live)
        if _compute_version(path) != version:
            raise InputError(f"{path} changed while it was being read.")
        return live if live is not None and is_live else loaded

    async def _publish_state(self, **changes: Any) -> None:
        registry_id, number = self.state.revision
        self.state = self.state._replace(revision=Revision(registry_id, number + 1), **changes)
        await self._notify_waiters()

    async def _wait_for_subscribers(self, timeout_s: float) -> bool:
        """Waits until every subscriber has the current revision. One that has stopped polling is unsubscribed."""
        registry_id, number = self.state.revision

        def is_propagated() -> bool:
            cutoff_s = time.monotonic() - 2 * _POLL_TIMEOUT_S
            self._subscribers = {key: value for key, value in self._subscribers.items() if value.last_poll_s > cutoff_s}
            revisions = (subscriber.revision for subscriber in self._subscribers.values())
            return all(revision.registry_id == registry_id and revision.number >= number for revision in revisions)

        await self._wait_until(is_propagated, timeout_s)
        return is_propagated()

    async def _notify_waiters(self) -> None:
        async with self._condition:
            self._condition.notify_all()

    async def _wait_until(self, predicate: Callable[[], bool], timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with self._condition, asyncio.timeout(timeout_s):
                await self._condition.wait_for(predicate)


def _get_network_fingerprint(models: dict[ModelKind, ModelVersion]) -> str | None:
    return models["routes"].description.get("network_fingerprint") if "routes" in models else None


def _compute_version(path: str) -> str:
    """The digest of the manifest, which contains the checksums of the model's other files."""
    manifest = Location.from_path(path) / MANIFEST_NAME
    return hashlib.sha256(manifest.read_bytes() if manifest.is_file else b"").hexdigest()[:12]


def _list_files(path: str) -> list[tuple[str, int, int]]:
    """The result changes when a file does, or when a symbolic link is retargeted. It is empty on an error."""
    try:
        directory = Location.from_path(path)
        files = directory.filesystem.get_file_info(fs.FileSelector(directory.path, recursive=True))
    except OSError, InputError:
        return []
    return sorted((file.path, file.size, file.mtime_ns) for file in files if file.is_file)
