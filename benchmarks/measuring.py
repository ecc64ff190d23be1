"""The data directory, and measurement of the time and memory of a command or a call."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

DATA = Path(os.environ.get("MOBILITY_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


class ResourceUsage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_gb: float
    # Without the pages that it shares with other processes.
    driver_gb: float

    def __str__(self) -> str:
        return (
            f"{self.wall_s:.1f} s, {self.cpu_s:.0f} CPU-s, peak {self.peak_gb:.1f} GB, driver {self.driver_gb:.2f} GB"
        )


def run_mobility(*arguments: object) -> ResourceUsage:
    """Runs the command, and samples the CPU time and memory of its process tree every two seconds."""
    start_s, peak_bytes, driver_bytes, cpu_s = time.perf_counter(), 0, 0, {}
    command = subprocess.Popen([sys.executable, "-m", "mobility", *map(str, arguments)])
    root = psutil.Process(command.pid)
    while command.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            command.wait(2)
            break
        total_bytes, driver_memory = 0, root.memory_info()
        driver_bytes = max(driver_bytes, driver_memory.rss - driver_memory.shared)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                cpu_s[process.pid] = sum(process.cpu_times()[:2])
                total_bytes += process.memory_full_info().pss
        peak_bytes = max(peak_bytes, total_bytes)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, command.args)
    return ResourceUsage(time.perf_counter() - start_s, sum(cpu_s.values()), peak_bytes / 1e9, driver_bytes / 1e9)


def measure_cpu_s(function: Callable[[], object]) -> float:
    start_s = time.process_time()
    function()
    return time.process_time() - start_s
