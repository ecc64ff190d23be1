"""Models and matchers read from Ray's object store use its shared memory, with no copy of any large array."""

import numpy as np
import pyarrow as pa
import pytest

from mobility.kernels.scratch import ThreadLocal
from mobility.matching.matcher import Matcher
from mobility.routes.travel_time.live_traffic import EMPTY_REPORTS, LiveTraffic
from mobility.serving.endpoints.service import ModelService, prepare_model
from mobility.serving.settings import RequestLimits

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]
# Ray aligns buffers of this size or more, so `make_read_only` does not need to copy them.
MIN_BUFFER_BYTES = 2048


def find_buffer_addresses(value, path=""):
    """The address of each large buffer in `value`, by attribute path. Thread-local scratch space is excluded."""
    if isinstance(value, np.ndarray):
        return {path: value.ctypes.data} if value.nbytes >= MIN_BUFFER_BYTES else {}
    if isinstance(value, pa.Array):
        return {
            f"{path}[{index}]": buffer.address
            for index, buffer in enumerate(value.buffers())
            if buffer and buffer.size >= MIN_BUFFER_BYTES
        }
    children = {}
    if isinstance(value, pa.Table):
        children = {name: value[name].chunk(0) for name in value.column_names}
    elif isinstance(value, tuple):
        children = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif isinstance(value, dict):
        children = value
    elif type(value).__module__.startswith("mobility") and not isinstance(value, ThreadLocal):
        children = vars(value)
    return {
        attribute_path: address
        for name, child in children.items()
        for attribute_path, address in find_buffer_addresses(child, f"{path}.{name}").items()
    }


def find_copied_arrays(value, use_copy):
    """Two calls of `ray.get` simulate two workers. A shared array has the same address in both results."""
    import ray

    reference = ray.put(value)
    copies = [use_copy(ray.get(reference)) for _ in range(2)]
    first, second = map(find_buffer_addresses, copies)
    assert len(first) > 10
    return [attribute_path for attribute_path in first if first[attribute_path] != second[attribute_path]]


def test_a_matcher_is_shared(route_model, city_tables):
    matcher, gps = Matcher(route_model), city_tables[1].slice(0, 500)

    def use_copy(copy):
        assert copy.match_fixes(gps) == matcher.match_fixes(gps)
        return copy

    assert find_copied_arrays(matcher, use_copy) == []


def test_a_route_model_is_shared(route_model, tmp_path):
    network = route_model.network
    route_model.save(tmp_path / "model")
    queries = pa.table(
        {
            "query_id": [1, 2],
            "origin_edge": network.edge_ids.ids.take([5, None]),
            "origin_node": network.node_ids.ids.take([None, 9]),
            "destination_lon": network.lon[-2:],
            "destination_lat": network.lat[-2:],
        }
    )

    def use_copy(copy):
        assert copy.predict(queries) == route_model.predict(queries)
        return copy

    assert find_copied_arrays(type(route_model).load(tmp_path / "model"), use_copy) == []


def test_replicas_share_all_but_the_live_traffic(route_model):
    speeds = pa.table({"edge_id": route_model.network.edge_ids.ids[:1], "speed_kph": [5.0]})

    def use_copy(copy):
        services = [ModelService.create(role, copy, "1", RequestLimits()) for role in ("routes", "recovery")]
        return *services, LiveTraffic(copy.model, speeds, EMPTY_REPORTS).get_model(0.0, 0.0)

    copied_paths = find_copied_arrays(prepare_model(route_model), use_copy)
    assert all(path.startswith(".2.conditions.") for path in copied_paths)
