"""The roads of a command that takes either --network or --model."""

from typing import TYPE_CHECKING

import mobility
from mobility.errors import InputError
from mobility.network.profiles import ProfileName

if TYPE_CHECKING:
    from mobility.network.graph import Network
    from mobility.routes.model import RouteModel


def select_roads_path(network: str | None, model: str | None) -> str:
    """Raises InputError unless exactly one is given."""
    if (network is None) == (model is None):
        raise InputError("Give either --network or --model. A model includes its network.")
    return str(network if model is None else model)


def load_roads(path: str, profile: ProfileName | None, *, is_model: bool) -> Network | RouteModel:
    """Raises InputError if a model was trained for another `profile`."""
    if not is_model:
        return mobility.read_network(path, profile=profile)
    model = mobility.RouteModel.load(path)
    if profile not in (None, model.network.profile):
        raise InputError(f"Invalid --profile {profile}: the model was trained for {model.network.profile}.")
    return model
