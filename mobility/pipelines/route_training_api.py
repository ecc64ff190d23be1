"""Route training from Python, on data in memory, in files or in a Ray dataset."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

from mobility.errors import InputError
from mobility.execution.executor import Executor
from mobility.network.graph import Network
from mobility.network.io import NetworkSource, read_network
from mobility.pipelines.train_routes import fit_route_model
from mobility.routes.model import RouteModel
from mobility.routes.settings import PRESETS
from mobility.routes.trips import get_routes_schema
from mobility.runtime.inputs import DataSource, open_source
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.step_cache import StepCache
from mobility.tables.schemas import GPS
from mobility.tables.source import Source

_TYPICAL_FIXES_PER_TRIP = 20


def train_route_model(
    network: NetworkSource,
    *,
    routes: DataSource | None = None,
    gps: DataSource | None = None,
    valid: DataSource | None = None,
    preset: Literal["default", "paper"] = "default",
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    gpus: float | None = None,
    address: str | None = None,
) -> RouteModel:
    """Trains the model that `routes train` would, on driven `routes` or on `gps`, and returns it unsaved.

    `settings` overrides those of `preset`, as in `{"loop": {"epochs": 5}}`. Without the routes `valid`, the trips are
    split by time. Raises InputError if an input or a setting is invalid, or too few trips are usable.
    """
    if preset not in PRESETS:
        raise InputError(f"Invalid preset {preset!r}: expected one of {', '.join(PRESETS)}.")
    route_settings, road_network = PRESETS[preset].replace_values(settings or {}), read_network(network)
    source = open_trip_source(road_network, routes, gps)
    valid_source = None if valid is None else open_source(valid, get_routes_schema(road_network))
    with open_training_executor(ComputeOptions(address, workers, gpus), source) as executor:
        return fit_route_model(road_network, source, valid_source, route_settings, executor, from_gps=gps is not None)


def open_trip_source(network: Network, routes: DataSource | None, gps: DataSource | None) -> Source:
    if routes is not None and gps is None:
        return open_source(routes, get_routes_schema(network))
    if gps is not None and routes is None:
        return open_source(gps, GPS)
    raise InputError("Give either routes or GPS to learn from, and not both.")


def open_training_executor(
    compute: ComputeOptions, source: Source | None, step_cache: StepCache | None = None
) -> AbstractContextManager[Executor]:
    """Unless `compute` asks for Ray, few trips are learned in this process."""
    trip_count = 0 if source is None else source.row_count // (_TYPICAL_FIXES_PER_TRIP if source.schema.is_gps else 1)
    return open_executor(compute, Workload.SHORT_ROUTE_TRAINING, trip_count, step_cache)
