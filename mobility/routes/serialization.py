"""Stores the components of a route model, each as one safetensors file.

A component is a field of `RouteModel` whose type is a named tuple, or such a type or None. Its file is named after the
field, and its arrays after the tuple's fields. Those may be arrays, nested named tuples, dicts of arrays, None, or JSON
values. A component or a field that a stored model lacks takes its default. A field of `RouteModel` whose metadata has
`stored=False` is not a component.

The stored names are part of the model format. When a field is renamed, add its stored name to `_STORED_KEYS`.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from mobility.storage.tensor_files import NamedArrays

# By component, the stored keys of its leading fields. Later fields are stored under their own names.
_STORED_KEYS = {
    "weights": ("state", "exit", "destination", "traffic", "move", "widths", "layers"),
    "costs": ("edges", "turns"),
    "hierarchy": ("rank", "offsets", "other", "cost", "core"),
    "traffic": ("edges", "mean_m_s", "components", "centre", "slots", "observed", "usual"),
    "travel_times": ("edge_s", "hour_factor"),
    "usage": ("turns", "edges", "origins", "destinations", "trip_keys"),
    "endpoint_weights": ("origin", "destination", "route", "lateral_offsets_m"),
}
# The manifest holds this field.
_MANIFEST_FIELD = "blend"
_JSON_SUFFIX = ":json"


@cache
def get_component_types(model_type: type) -> dict[str, Any]:
    """The named tuple type of each component of `model_type`, by field name."""
    hints = get_type_hints(model_type)
    types = {
        field.name: _find_tuple_type(hints[field.name])
        for field in fields(model_type)
        if field.metadata.get("stored", True)
    }
    return {name: kind for name, kind in types.items() if kind is not None and name != _MANIFEST_FIELD}


def flatten_components(model: object) -> dict[str, NamedArrays]:
    model_type: type = type(model)
    components = {name: getattr(model, name) for name in get_component_types(model_type)}
    return {
        name: dict(_flatten_tuple(component, "", _STORED_KEYS.get(name, ())))
        for name, component in components.items()
        if component is not None
    }


def restore_components(model_type: type, files: Mapping[str, NamedArrays]) -> dict[str, Any]:
    """The stored components, as keyword arguments of `model_type`."""
    return {
        name: _restore_tuple(kind, files[name], _STORED_KEYS.get(name, ()))
        for name, kind in get_component_types(model_type).items()
        if name in files
    }


def _find_tuple_type(hint: Any) -> Any:
    """The named tuple `T` of a hint `T`, `T[...]` or `T | None`, or else None."""
    for option in get_args(hint) if type(None) in get_args(hint) else (hint,):
        if hasattr(kind := get_origin(option) or option, "_fields"):
            return kind
    return None


def _flatten_tuple(values: Any, prefix: str, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, NDArray[Any]]]:
    for key, value in zip((*keys, *values._fields[len(keys) :]), values, strict=True):
        if isinstance(value, np.ndarray):
            yield prefix + key, value
        elif hasattr(value, "_fields"):
            yield from _flatten_tuple(value, f"{prefix}{key}/")
        elif isinstance(value, dict) and value and all(isinstance(item, np.ndarray) for item in value.values()):
            yield from ((f"{prefix}{key}/{name}", array) for name, array in value.items())
        else:
            text = json.dumps(value, default=np.generic.item)
            yield prefix + key + _JSON_SUFFIX, np.frombuffer(text.encode(), np.uint8)


def _restore_tuple(kind: Any, arrays: NamedArrays, keys: tuple[str, ...] = ()) -> Any:
    values, hints = dict[str, Any](), get_type_hints(kind)
    for name, key in zip(kind._fields, (*keys, *kind._fields[len(keys) :]), strict=True):
        nested = {path.removeprefix(f"{key}/"): array for path, array in arrays.items() if path.startswith(f"{key}/")}
        if key in arrays:
            values[name] = arrays[key]
        elif key + _JSON_SUFFIX in arrays:
            value = json.loads(arrays[key + _JSON_SUFFIX].tobytes())
            values[name] = tuple(value) if get_origin(hints[name]) is tuple else value
        elif nested:
            nested_type = _find_tuple_type(hints[name])
            values[name] = nested if nested_type is None else _restore_tuple(nested_type, nested)
    return kind(**values)
