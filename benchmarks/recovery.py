"""Accuracy and speed of route recovery, beside fastmm in the same run. F1 is over whole edges, which fastmm returns.

python -m benchmarks.recovery tracks [--every 5] [--corridor-m 300] [--tables DIRECTORY]
python -m benchmarks.recovery chengdu MODEL
python -m benchmarks.recovery sf MODEL
python -m benchmarks.recovery feed [--train MODEL]
"""

import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import typer
from scipy.spatial import KDTree

import mobility
from benchmarks.measuring import DATA, run_mobility
from benchmarks.recovery_peer import FastmmProcess
from mobility.cli.display import print_table
from mobility.kernels.arrays import FloatArray, IntArray, Ragged
from mobility.matching.evaluation import TripRoutes, downsample_fixes, index_fixes
from mobility.matching.matcher import Matcher
from mobility.network.partial_routes import PartialRoutes
from mobility.tables.ids import IdIndex
from mobility.tables.schemas import GPS, ROUTES
from mobility.tables.source import Source, read_table

_REPEAT_COUNT = 3
_SPEED_HEADER = ["Fixes per CPU-s", "Times fastmm", "Times its core"]
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class TimedResult(NamedTuple):
    routes: TripRoutes
    # From a table of fixes to lists of edges, and without fastmm's input and output.
    cpu_s: FloatArray


def _run_matcher(matcher: Matcher, gps: pa.Table) -> TimedResult:
    """Times the whole of `Matcher.match`. Trips are numbered from 0."""
    started = time.process_time()
    routes = matcher.match(gps)
    cpu_s = time.process_time() - started
    trip_routes = TripRoutes.from_table(matcher.network, routes, pc.max(gps["trip_id"]).as_py() + 1)
    return TimedResult(trip_routes.extend_to_whole_edges(), np.array([cpu_s, cpu_s]))


def _run_fastmm(peer: FastmmProcess, gps: pa.Table) -> TimedResult:
    edges, cpu_s = peer.match(gps)
    return TimedResult(_as_trip_routes(edges), cpu_s)


def _as_trip_routes(edges: Ragged) -> TripRoutes:
    return TripRoutes(PartialRoutes.from_whole_edges(edges), np.arange(len(edges.sizes)), len(edges.sizes))


def _read_reference(network: mobility.Network, routes: pa.Table) -> TripRoutes:
    return _as_trip_routes(PartialRoutes.from_table(network, routes).edges)


def _map_edges(routes: TripRoutes, edge_map: IntArray) -> TripRoutes:
    edges = routes.parts.edges
    return routes._replace(parts=PartialRoutes.from_whole_edges(Ragged(edges.offsets, edge_map[edges.values])))


def _compare_methods(peer: FastmmProcess, matchers: dict[str, Matcher], gps: pa.Table) -> dict[str, TimedResult]:
    """Interleaves the methods, so that none benefits from warm caches. Times are medians."""
    runs = [
        {"fastmm": _run_fastmm(peer, gps), **{name: _run_matcher(matcher, gps) for name, matcher in matchers.items()}}
        for _ in range(_REPEAT_COUNT)
    ]
    return {
        name: run._replace(cpu_s=np.median([other_run[name].cpu_s for other_run in runs], axis=0))
        for name, run in runs[0].items()
    }


def _index_and_sort_fixes(gps: pa.Table, trips: IntArray) -> pa.Table:
    """In the order that fastmm needs."""
    return downsample_fixes(index_fixes(gps, trips), 0)


def _compute_speeds(fixes: int, cpu_s: FloatArray, peer_s: FloatArray) -> list[int | float]:
    return [int(round(fixes / cpu_s[0], -2)), *(peer_s / cpu_s).tolist()]


@app.command("tracks")
def benchmark_tracks(
    every: int = 1, corridor_m: float | None = None, table_m: float = 4000, tables: Path | None = None
) -> None:
    """One call for each track. fastmm's table for a large map takes minutes and gigabytes, so take only one track
    in `every`, or give fastmm only the roads within `corridor_m` of the true route, which helps it. The directory
    `tables` keeps them for the next run."""
    f1s, cpu_s, fixes = defaultdict(list), defaultdict(float), defaultdict(int)
    intervals_s = (1, 15, 30, 60, 120)
    is_tuning = []
    for number, directory in list(enumerate(sorted((DATA / "tracks").iterdir())))[::every]:
        network, gps = mobility.read_network(directory / "network"), read_table(directory / "gps.parquet", GPS)
        is_tuning.append(number % 2 == 0)
        gps, reference = (
            _index_and_sort_fixes(gps, np.zeros(len(gps), int)),
            _read_reference(network, read_table(directory / "truth.parquet", ROUTES)),
        )
        points = np.column_stack([network.x_m, network.y_m])
        near = KDTree(points[network.source[reference.parts.edges.values]]).query(points)[0] < (corridor_m or np.inf)
        peer = FastmmProcess(network, np.flatnonzero(near[network.source] | near[network.target]), table_m, tables)
        # Parallel pieces between two nodes count as one.
        pairs = network.source.astype(np.int64) * network.node_count + network.target
        _, first, pair = np.unique(pairs, return_index=True, return_inverse=True)
        matchers = {"network": Matcher(network)}
        for interval_s in intervals_s:
            sparse = downsample_fixes(gps, interval_s)
            fixes[interval_s] += len(sparse)
            for name, result in _compare_methods(peer, matchers, sparse).items():
                actual, expected = (_map_edges(routes, first[pair]) for routes in (result.routes, reference))
                f1s[interval_s, name].append(actual.compute_overlap(network, expected).f1)
                cpu_s[interval_s, name] += result.cpu_s
    held_out = np.logical_not(is_tuning)
    print(f"{len(is_tuning)} tracks, {held_out.sum()} of them not used for tuning")
    rows = [["Seconds", "Method", "F1", "Tuning half", "Held-out half", *_SPEED_HEADER]]
    for (interval_s, name), scores in f1s.items():
        means = (f"{np.mean(share):.2f}" for share in (scores, np.array(scores)[is_tuning], np.array(scores)[held_out]))
        speeds = _compute_speeds(fixes[interval_s], cpu_s[interval_s, name], cpu_s[interval_s, "fastmm"])
        rows.append([interval_s, name, *means, *speeds])
    print_table(rows)


@app.command("chengdu")
def benchmark_chengdu(model: Path, split: str = "test") -> None:
    """The model must not have seen `split`. The reference routes are fastmm's own, from all the fixes."""
    route_model = mobility.RouteModel.load(model)
    network, routes = route_model.network, read_table(DATA / "chengdu" / "routes" / f"{split}.parquet", ROUTES)
    gps = read_table(DATA / "chengdu" / "gps.parquet", GPS)
    gps, reference = (
        _index_and_sort_fixes(gps, IdIndex(routes["trip_id"]).find_rows(gps["trip_id"])),
        _read_reference(network, routes),
    )
    peer = FastmmProcess(network, np.arange(network.edge_count), 6000)
    matchers = {"network": Matcher(network), "model": Matcher(route_model)}
    rows = [["Seconds", "Method", "F1", *_SPEED_HEADER]]
    for interval_s in (0, 60, 120, 240):
        sparse, label = downsample_fixes(gps, interval_s), str(interval_s or "all fixes")
        results = _compare_methods(peer, matchers, sparse)
        for name, result in results.items():
            overlap = result.routes.compute_overlap(network, reference)
            rows.append(
                [label, name, f"{overlap.f1:.2f}", *_compute_speeds(len(sparse), result.cpu_s, results["fastmm"].cpu_s)]
            )
    print_table(rows)


@app.command("sf")
def benchmark_sf(model: Path, fixes: int = 200_000) -> None:
    """Speed on the occupied trips among the feed's first `fixes` rows, already cut so that both do the same work."""
    route_model = mobility.RouteModel.load(model)
    network, feed = route_model.network, next(Source.open(DATA / "sf" / "gps", GPS).iter_batches(fixes))
    matchers = {"network": Matcher(network), "model": Matcher(route_model)}
    gps = _index_and_sort_fixes(feed, matchers["network"].recover(feed).compute_trip_indices())
    results = _compare_methods(FastmmProcess(network, np.arange(network.edge_count), 2000), matchers, gps)
    rows = [
        [name, *_compute_speeds(len(gps), result.cpu_s, results["fastmm"].cpu_s)] for name, result in results.items()
    ]
    print_table([["Method", *_SPEED_HEADER], *rows])


@app.command("feed")
def benchmark_feed(train: Path | None = None) -> None:
    """`routes recover` on the whole San Francisco feed or, to write the model `train`, `routes train --gps`."""
    inputs = "--gps", DATA / "sf" / "gps", "--network", DATA / "sf" / "network"
    with TemporaryDirectory() as directory:
        print(run_mobility("routes", "train" if train else "recover", *inputs, "--out", train or f"{directory}/routes"))


if __name__ == "__main__":
    app()
