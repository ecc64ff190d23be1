"""Fits workers to a cluster's nodes. Import this only inside `open_ray_session`."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

import ray
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mobility.errors import InputError
from mobility.runtime.session import ComputeOptions

logger = logging.getLogger(__name__)
_REPORT_INTERVAL_S = 60.0

type NodeResources = Mapping[str, float]


def list_nodes() -> list[NodeResources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def count_worker_slots(nodes: Sequence[NodeResources], cpus: float, gpus: float) -> int:
    """How many workers with these resources fit on `nodes`. At least one of `cpus` and `gpus` is positive."""

    def count_node_slots(node: NodeResources) -> float:
        cpu_slots = node.get("CPU", 0) // cpus if cpus else math.inf
        if 0 < gpus < 1:
            # Ray counts in units of 0.0001, and takes a fraction from a single card.
            return min(cpu_slots, node.get("GPU", 0) * (10_000 // max(int(gpus * 10_000), 1)))
        return min(cpu_slots, node.get("GPU", 0) // gpus if gpus else math.inf)

    return int(sum(map(count_node_slots, nodes)))


def select_thread_count(nodes: Sequence[NodeResources], worker_count: int, gpus: float, max_threads: int) -> int:
    """The most cores that each worker can have. If the workers do not fit yet, it is 1, which any new node has."""
    counts = range(max_threads, 1, -1)
    return next((count for count in counts if count_worker_slots(nodes, count, gpus) >= worker_count), 1)


def check_gpus(options: ComputeOptions, gpus: float, worker_count: int) -> None:
    """Raises InputError if an embedded Ray has too few GPUs. A cluster may still grow, so it gets a warning."""
    if gpus > 1 and gpus % 1:
        raise InputError(f"Invalid --gpus {gpus:g}: expected a whole number, or a fraction below 1.")
    if gpus and count_worker_slots(list_nodes(), 0, gpus) < worker_count:
        if options.cluster_address is None:
            raise InputError(
                f"{worker_count} workers with {gpus:g} GPUs each do not fit on this machine's "
                f"{ray.cluster_resources().get('GPU', 0):g}. Lower --gpus."
            )
        _log_waiting(worker_count, 0, gpus)


@contextmanager
def report_waiting(is_waiting: Callable[[], bool], worker_count: int, cpus: float, gpus: float) -> Iterator[None]:
    """Logs a warning at intervals, whenever `is_waiting` returns true."""
    has_finished = Event()

    def poll_state() -> None:
        while not has_finished.wait(_REPORT_INTERVAL_S):
            if is_waiting():
                _log_waiting(worker_count, cpus, gpus)

    (thread := Thread(target=poll_state, daemon=True)).start()
    try:
        yield
    finally:
        has_finished.set()
        thread.join()


def _log_waiting(worker_count: int, cpus: float, gpus: float) -> None:
    request = " and ".join(f"{amount:g} {name}" for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount)
    total, free = ray.cluster_resources(), ray.available_resources()
    supply = " and ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in ("CPU", "GPU"))
    logger.warning(
        f"Waiting for {worker_count} x {request}. The cluster has {supply} free. "
        "If it will not add a node, lower --workers or --gpus."
    )


def get_driver_node_options() -> dict[str, Any]:
    """The options of a task or an actor that must outlive any worker node."""
    node_id = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def create_driver_queue() -> Queue:
    return Queue(actor_options=get_driver_node_options())
