"""Which of the driver's files a cluster's workers can see. Import this only inside `open_ray_session`."""

from collections.abc import Sequence

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mobility.storage.locations import Location

type _FileStats = list[tuple[int | None, int | None]]


def probe_file_visibility(files: Sequence[Location]) -> list[tuple[str, bool]]:
    """For each other node that runs tasks: its address, and whether it finds the same files at these paths."""
    probe, driver_node = ray.remote(_probe_node), ray.get_runtime_context().get_node_id()
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    probes = [
        probe.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)).remote(files)
        for node in nodes
        if node != driver_node
    ]
    # A cluster that has scaled down to its head starts a worker for this task.
    results, expected = ray.get(probes if nodes else [probe.remote(files)]), _stat_files(files)
    return [(address, stats == expected) for node, address, stats in results if node != driver_node]


def _probe_node(files: Sequence[Location]) -> tuple[str, str, _FileStats]:
    return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), _stat_files(files)


def _stat_files(files: Sequence[Location]) -> _FileStats:
    return [(info.size, info.mtime_ns) for file in files for info in [file.filesystem.get_file_info(file.path)]]
