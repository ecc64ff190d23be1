from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray, Ragged
from mobility.routes.serialization import flatten_components, restore_components


class Component(NamedTuple):
    rows: Ragged
    weights: dict[str, FloatArray]
    labels: tuple[str, ...]
    optional_rows: Ragged | None
    scale: float = 1.0


@dataclass
class Model:
    component: Component
    absent: Component | None = None
    transient: Component | None = field(default=None, metadata={"stored": False})


def test_nested_fields_round_trip_and_a_missing_field_takes_its_default():
    component = Component(Ragged(np.array([0, 2]), np.array([5, 6])), {"a.weight": np.ones(2)}, ("x", "é"), None, 2.5)
    files = flatten_components(Model(component, transient=component))
    assert list(files) == ["component"]
    restored = restore_components(Model, files)["component"]
    np.testing.assert_equal(restored, component)
    assert (type(restored.rows), type(restored.labels)) == (Ragged, tuple)
    del files["component"]["scale:json"]
    assert restore_components(Model, files)["component"].scale == 1.0
