"""Values that each worker deserializes once. Import this only inside `open_ray_session`."""

from functools import lru_cache
from typing import Any

import ray

from mobility.execution.executor import DeviceLoader


class RayBroadcast[Value]:
    def __init__(self, value: Value | DeviceLoader[Value]) -> None:
        self._reference = ray.put(value)

    def get(self, device: str = "cpu") -> Value:
        """`device` applies to a `DeviceLoader`."""
        return _load_object(self._reference, device)


# Tasks reuse worker processes. A task needs at most two objects, and each entry pins its object in the store.
@lru_cache(maxsize=2)
def _load_object(reference: ray.ObjectRef[Any], device: str) -> Any:
    value = ray.get(reference)
    return value.load(device) if isinstance(value, DeviceLoader) else value
