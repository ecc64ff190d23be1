"""The driver's share of the CPU time that more CSV input adds to `routes recover`. It bounds a cluster's speed-up.

python -m benchmarks.driver_share [--out NAME] [--runs N]

It recovers the first of San Francisco's 12 GPS files, and then all of them, each as one CSV file, on two workers.
The added time is a small difference, so each term is the median of several runs.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import typer

from benchmarks.measuring import DATA

_SAMPLING_INTERVAL_S = 0.5


class CpuTimes(NamedTuple):
    driver_s: float
    total_s: float


def measure_cpu_times(*arguments: object) -> CpuTimes:
    """The driver's time is exact. Each of Ray's processes may lack its last sampling interval."""
    with psutil.Popen([sys.executable, "-m", "mobility", *map(str, arguments)], stdout=subprocess.DEVNULL) as driver:
        children_s = {}
        # WNOWAIT leaves the exited process readable.
        while os.waitid(os.P_PID, driver.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            for child in driver.children(recursive=True):
                with suppress(psutil.Error):
                    children_s[child.pid] = sum(child.cpu_times()[:2])
            time.sleep(_SAMPLING_INTERVAL_S)
        driver_s = sum(driver.cpu_times()[:2])
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, driver.args)
    return CpuTimes(driver_s, driver_s + sum(children_s.values()))


def measure_driver_share(out: str = "routes.parquet", runs: int = 5) -> None:
    """`out` selects the format, as in routes.csv or routes.delta."""
    files, results = sorted((DATA / "sf" / "gps").iterdir()), []
    for selected_files in (files[:1], files):
        with TemporaryDirectory() as directory:
            fixes, gps_path = pq.read_table(selected_files), Path(directory, "gps.csv")
            # Arrow formats a time with a zone many times more slowly.
            times = pc.binary_join_element_wise(fixes["time"].cast(pa.timestamp("ms")).cast(pa.string()), "Z", "")
            pyarrow.csv.write_csv(
                fixes.set_column(1, "time", times), gps_path, pyarrow.csv.WriteOptions(quoting_style="none")
            )
            inputs = "--gps", gps_path, "--network", DATA / "sf" / "network"
            command = "routes", "recover", *inputs, "--workers", 2, "--out"
            usages = [measure_cpu_times(*command, Path(directory, f"{run}-{out}")) for run in range(runs)]
        for usage in usages:
            print(f"{fixes.num_rows:,} fixes: {usage.total_s:.1f} CPU-s, of which the driver {usage.driver_s:.1f}")
        results.append(CpuTimes(*map(median, zip(*usages, strict=True))))
    small, large = results
    share = (large.driver_s - small.driver_s) / (large.total_s - small.total_s)
    print(f"The driver's share of the added CPU time: {share:.1%}")


if __name__ == "__main__":
    typer.run(measure_driver_share)
