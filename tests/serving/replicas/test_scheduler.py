"""Large requests: their slices, their limits, and their cancellation."""

import asyncio
import json
import threading
from dataclasses import replace

import numpy as np
import pytest

from mobility.serving.endpoints.base import Endpoint
from mobility.serving.endpoints.service import ModelService
from mobility.serving.http.messages import ApiRequest, ApiResponse
from mobility.serving.replicas.scheduler import Scheduler, can_batch
from mobility.serving.settings import RequestLimits
from tests.serving.api_requests import (
    build_json_request,
    build_osrm_request,
    build_queries,
    sample_point_pairs,
    send_batch,
    send_request,
)

LARGE_BODY = b" " * 100_000


class CountingEndpoint(Endpoint):
    """The query string is the number of slices, and is appended to `slices` for each."""

    def __init__(self):
        self.slices = []

    def create_job(self, request):
        for _ in range(int(request.query_string)):
            self.slices.append(request.query_string)
            yield
        return ApiResponse(200, b"")


@pytest.fixture(scope="module")
def scattered_fixes(model):
    points = np.reshape(sample_point_pairs(model.network, 500), (-1, 2)).tolist()
    return [{"trip_id": 1, "lon": lon, "lat": lat} for lon, lat in points]


def test_large_requests_take_turns_and_stop_when_cancelled(routes):
    endpoint, scheduler = CountingEndpoint(), Scheduler()
    service = replace(routes, endpoints={"counting": endpoint})

    async def run_scenario():
        def start_request(slice_count):
            request = ApiRequest("counting", LARGE_BODY, str(slice_count))
            return asyncio.create_task(scheduler.run_request(service, request))

        endless = start_request(10**9)
        assert (await start_request(3)).status_code == 200
        assert not endless.done()
        endless.cancel()
        await asyncio.wait([endless])
        await start_request(5)

    asyncio.run(run_scenario())
    assert endpoint.slices.count("3") == 3
    assert endpoint.slices[-5:] == ["5"] * 5


def test_cancellation_interrupts_the_matcher_and_an_ordinary_request_passes_it(recovery, scattered_fixes, traces):
    scheduler, matcher, budgets = Scheduler(), recovery.prepared.matcher, []
    has_started, may_continue = threading.Event(), threading.Event()

    class PausingMatcher:
        def recover(self, gps, budget):
            budgets.append(budget)
            has_started.set()
            may_continue.wait()
            return matcher.recover(gps, budget)

    endpoint = type(recovery.endpoints["recover"])(PausingMatcher(), recovery.limits)
    paused = replace(recovery, endpoints={"recover": endpoint})
    large = build_json_request("recover", gps=scattered_fixes)

    async def run_scenario():
        task = asyncio.create_task(scheduler.run_request(paused, large._replace(body=large.body + LARGE_BODY)))
        await asyncio.to_thread(has_started.wait)
        assert (await scheduler.run_request(recovery, build_json_request("recover", gps=traces))).status_code == 200
        task.cancel()
        await asyncio.wait([task])
        may_continue.set()
        return await scheduler.run_request(recovery, large._replace(body=large.body + LARGE_BODY))

    assert asyncio.run(run_scenario()).status_code == 200
    # The cancelled request expanded no link.
    assert [budget[0] for budget in budgets] == [0]


def test_requests_beyond_the_limits_on_work_and_results_are_refused(recovery, routes, model, scattered_fixes, traces):
    limits = RequestLimits(match_expansions=20_000, result_bytes=10_000)
    recovery, routes = (ModelService.create(role, routes.prepared, "1", limits) for role in ("recovery", "routes"))
    points = [(fix["lon"], fix["lat"]) for fix in scattered_fixes]
    refused = send_batch(
        recovery, build_json_request("recover", gps=scattered_fixes), build_osrm_request("match", points)
    )
    assert [(each["code"], "20000 link expansions" in each["message"]) for each in refused] == [("TooBig", True)] * 2
    assert "results" in send_request(recovery, build_json_request("recover", gps=traces))
    request = build_json_request("routes", queries=build_queries(sample_point_pairs(model.network, 500)))
    assert "10000 bytes" in send_request(routes, request)["message"]


def test_slices_give_the_results_of_single_items(routes, model):
    queries = build_queries(sample_point_pairs(model.network, 200))
    queries[150], queries[70]["query_id"] = queries[150] | {"origin_lon": "?"}, "text"
    whole = send_request(routes, build_json_request("routes", queries=queries, geometry=True))
    singles = routes.handle_batch(
        [build_json_request("routes", queries=[query], geometry=True) for query in queries[:150]]
    )
    assert whole["results"][:150] == [json.loads(single.body)["results"][0] for single in singles]
    assert [index for index, row in enumerate(whole["results"]) if row["status"] == "invalid"] == [150]


def test_only_cheap_requests_are_batched(model):
    pairs = sample_point_pairs(model.network, 50)
    assert can_batch(build_osrm_request("route", pairs[0], "steps=true&hints=" + "x" * 400))
    assert can_batch(build_json_request("routes", queries=build_queries(pairs[:5])))
    assert not can_batch(build_osrm_request("route", pairs[0], "prefer=shortest"))
    assert not can_batch(build_osrm_request("route", [point for pair in pairs for point in pair]))
    assert not can_batch(build_json_request("routes", queries=build_queries(pairs)))
