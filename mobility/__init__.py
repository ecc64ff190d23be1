"""Mobility learns from trips how people move."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mobility.errors import InputError

if TYPE_CHECKING:
    from mobility.destinations.model import DestinationModel
    from mobility.matching.matcher import Matcher
    from mobility.network.graph import Network
    from mobility.network.io import read_network
    from mobility.pipelines.destinations import (
        evaluate_destination_model,
        train_destination_model,
        update_destination_model,
    )
    from mobility.pipelines.evaluate_routes import evaluate_route_model
    from mobility.pipelines.migrate_routes import migrate_routes
    from mobility.pipelines.route_training_api import train_route_model
    from mobility.pipelines.update_routes import update_route_model
    from mobility.routes.aggregation.settings import AggregationSettings
    from mobility.routes.aggregation.tables import aggregate_routes
    from mobility.routes.matrix.builder import TravelMatrix
    from mobility.routes.model import RouteModel
    from mobility.tables.public import read_table

__all__ = [
    "AggregationSettings",
    "DestinationModel",
    "InputError",
    "Matcher",
    "Network",
    "RouteModel",
    "TravelMatrix",
    "aggregate_routes",
    "evaluate_destination_model",
    "evaluate_route_model",
    "migrate_routes",
    "read_network",
    "read_table",
    "train_destination_model",
    "train_route_model",
    "update_destination_model",
    "update_route_model",
]

# Imported on first use, so that `mobility --help` does not wait for numba and Arrow.
_EXPORT_MODULES = {
    "AggregationSettings": "mobility.routes.aggregation.settings",
    "DestinationModel": "mobility.destinations.model",
    "Matcher": "mobility.matching.matcher",
    "Network": "mobility.network.graph",
    "RouteModel": "mobility.routes.model",
    "TravelMatrix": "mobility.routes.matrix.builder",
    "aggregate_routes": "mobility.routes.aggregation.tables",
    "evaluate_destination_model": "mobility.pipelines.destinations",
    "evaluate_route_model": "mobility.pipelines.evaluate_routes",
    "migrate_routes": "mobility.pipelines.migrate_routes",
    "read_network": "mobility.network.io",
    "read_table": "mobility.tables.public",
    "train_route_model": "mobility.pipelines.route_training_api",
    "update_route_model": "mobility.pipelines.update_routes",
    "train_destination_model": "mobility.pipelines.destinations",
    "update_destination_model": "mobility.pipelines.destinations",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'mobility' has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name]), name)
