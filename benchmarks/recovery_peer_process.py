"""The child process of recovery_peer.py. It runs on Python 3.12, and imports nothing of ours."""

import sys
import time
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory

import fastmm

_SETTINGS = {"max_candidates": 8, "candidate_search_radius": 60, "gps_error": 15, "reverse_tolerance": 20}


def main(pipe: Connection) -> None:
    edges, table_m, tables = pipe.recv()
    roads = fastmm.Network()
    for edge in edges:
        roads.add_edge(*edge)
    roads.finalize()
    with TemporaryDirectory() as directory:
        matcher = fastmm.FastMapMatch(roads, fastmm.TransitionMode.SHORTEST, table_m, cache_dir=tables or directory)
    pipe.send("ready")
    while True:
        pipe.send(match_traces(matcher, pipe.recv()))


def match_traces(matcher: fastmm.FastMapMatch, points: list[list[tuple[float, float]]]) -> tuple[list, float, float]:
    input_started = time.process_time()
    traces = [fastmm.Trajectory.from_xy_tuples(trace) for trace in points]
    started = time.process_time()
    results = [matcher.match(trace, **_SETTINGS) for trace in traces]
    core_s = time.process_time() - started
    routes = [
        [edge.edge_id for part in result.subtrajectories for step in part.segments for edge in step.edges]
        for result in results
    ]
    return routes, time.process_time() - input_started, core_s


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
