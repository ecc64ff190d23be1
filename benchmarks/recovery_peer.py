"""fastmm, set up for the recovery benchmarks.

It has no build past Python 3.12, so it runs in a child process, under the interpreter that FASTMM_PYTHON names.
"""

import os
import subprocess
import time
import weakref
from itertools import pairwise
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import FloatArray, IntArray, Ragged, compute_offsets
from mobility.network.graph import Network


class FastmmProcess:
    """fastmm on some edges of a network, with a path table that reaches `table_m`. It is kept in `tables`, if given."""

    def __init__(self, network: Network, edges: IntArray, table_m: float, tables: Path | None = None) -> None:
        if not (python := os.environ.get("FASTMM_PYTHON")):
            raise SystemExit("Set FASTMM_PYTHON to a Python that has fastmm. See docs/benchmarks.md.")
        self.network, (self._pipe, child_pipe) = network, Pipe()
        with child_pipe:
            command = [python, "-I", Path(__file__).with_name("recovery_peer_process.py"), str(child_pipe.fileno())]
            weakref.finalize(self, _terminate_process, subprocess.Popen(command, pass_fds=[child_pipe.fileno()]))
        offsets, _, _, x_m, y_m = network.shapes
        points = list(zip(x_m.tolist(), y_m.tolist(), strict=True))
        roads = [
            (edge, int(network.source[edge]), int(network.target[edge]), points[offsets[edge] : offsets[edge + 1]])
            for edge in edges.tolist()
        ]
        self._send_request((roads, float(table_m), tables and str(tables)))

    def match(self, gps: pa.Table) -> tuple[Ragged, FloatArray]:
        """Each trip's edges, the CPU seconds in all, and those inside fastmm's `match`. `gps` is by trip and time.

        Passing data between the processes is not counted.
        """
        started = time.process_time()
        x_m, y_m = self.network.projection.to_metres(gps["lon"].to_numpy(), gps["lat"].to_numpy())
        points = list(zip(x_m.tolist(), y_m.tolist(), strict=True))
        bounds = np.flatnonzero(np.diff(gps["trip_id"].to_numpy(), prepend=-1, append=-1))
        traces = [points[first:end] for first, end in pairwise(bounds)]
        input_s = time.process_time() - started
        routes, peer_s, core_s = self._send_request(traces)
        edges = np.array([edge for route in routes for edge in route], np.int64)
        matched_edges = Ragged(compute_offsets(np.array([len(route) for route in routes])), edges)
        return matched_edges, np.array([input_s + peer_s, core_s])

    def _send_request(self, message: Any) -> Any:
        self._pipe.send(message)
        return self._pipe.recv()


def _terminate_process(process: subprocess.Popen) -> None:
    process.terminate()
    process.wait()
