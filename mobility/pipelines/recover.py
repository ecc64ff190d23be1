"""`routes recover`: from a GPS feed to routes, map conflicts, a summary and a report."""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import shapely

from mobility.errors import EmptyResultError, OutputError
from mobility.execution.executor import Executor
from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import ObjectArray
from mobility.matching.diagnostics.summary import RecoverySummary
from mobility.matching.matcher import Matcher
from mobility.network.graph import Network
from mobility.network.partial_routes import build_route_lines
from mobility.pipelines.outputs import open_job_output, save_bad_rows_when_read
from mobility.progress import ProgressReporter
from mobility.runtime.selection import Workload, open_executor
from mobility.runtime.session import ComputeOptions
from mobility.storage.fingerprints import compute_fingerprint
from mobility.storage.locations import Location, PathLike
from mobility.storage.step_cache import StepCache
from mobility.tables.columns import get_floats
from mobility.tables.partitioning import TRIP_KEYS
from mobility.tables.schemas import GPS
from mobility.tables.source import Source
from mobility.tables.writers import Output

_PARTITION_FIX_COUNT = 250_000


class _Shard(NamedTuple):
    """The results for a set of whole trips or vehicles, as the step cache stores them."""

    routes: pa.Table
    fixes: pa.Table | None
    summary: RecoverySummary


type _Encoder = Callable[[pa.Table], Any]


@dataclass(frozen=True)
class _ShardRecovery:
    """A worker's part of a run. `digest` identifies the matcher."""

    matcher: Matcher
    encode_routes: _Encoder
    encode_fixes: _Encoder | None
    step_cache: StepCache | None
    digest: str | None

    def recover_partition(self, partition: pa.Table) -> tuple[Any, Any, RecoverySummary, bool]:
        """The encoded routes and fixes, the summary, and whether an earlier run had matched the partition."""
        match = partial(self._match_fixes, partition)
        if self.step_cache is None:
            shard, is_cached = match(), False
        else:
            inputs = self.digest, self.encode_fixes is None, partition
            shard, is_cached = self.step_cache.load_or_compute(_Shard, inputs, match)
        fixes = self.encode_fixes and self.encode_fixes(shard.fixes)
        return self.encode_routes(shard.routes), fixes, shard.summary, is_cached

    def _match_fixes(self, partition: pa.Table) -> _Shard:
        recovery, fixes = self.matcher.recover(partition.drop_columns("row")), None
        if self.encode_fixes is not None:
            fixes = recovery.build_fix_table().add_column(0, "row", pa.array(partition["row"].to_numpy() + 1))
        return _Shard(recovery.build_route_table(), fixes, RecoverySummary.from_recovery(recovery, self.matcher))


class RecoveryRun:
    """One pass over a feed. It updates `summary`, and at its end raises the errors of `RecoverySummary.check`."""

    def __init__(self, source: Source, matcher: Matcher, executor: Executor) -> None:
        """Raises EmptyResultError if the feed is empty."""
        if not source.row_count:
            raise EmptyResultError(f"{source.name} has no fixes.")
        self._source, self._matcher, self._executor = source, matcher, executor
        self.summary: RecoverySummary

    def iter_chunks(self, encode_routes: _Encoder, encode_fixes: _Encoder | None = None) -> Iterator[tuple[Any, Any]]:
        """Each partition's routes and fixes, which the workers encode. Without `encode_fixes`, the fixes are None."""
        work = self._create_work(encode_routes, encode_fixes)
        results = self._executor.map_groups(self._source, TRIP_KEYS, _ShardRecovery.recover_partition, work)
        return self._merge_summaries(results)

    def load_routes[Value](self, transform: Callable[[pa.Table], Value]) -> Partitions[Value]:
        """`transform(routes)` for each partition. The results stay with the executor."""
        work = self._create_work(transform, None)
        results = self._executor.load_groups(
            self._source, TRIP_KEYS, _ShardRecovery.recover_partition, work, _PARTITION_FIX_COUNT
        )
        # A few at a time, since each summary has arrays as long as the network.
        batches = batched(range(len(results)), self._executor.parallelism, strict=False)
        summaries = (results.take(indices).collect(lambda _, result: (None, *result[1:])) for indices in batches)
        deque(self._merge_summaries(chain.from_iterable(summaries)), maxlen=0)
        return results.map(lambda _, result: result[0])

    def _create_work(self, encode_routes: _Encoder, encode_fixes: _Encoder | None) -> _ShardRecovery:
        step_cache = self._executor.step_cache
        digest = None if step_cache is None else compute_fingerprint(self._matcher.cache_key)
        return _ShardRecovery(self._matcher, encode_routes, encode_fixes, step_cache, digest)

    def _merge_summaries(self, results: Iterable[tuple[Any, Any, RecoverySummary, bool]]) -> Iterator[tuple[Any, Any]]:
        name, network, cache_hits = self._source.name, self._matcher.network, list[bool]()
        progress = ProgressReporter("Fixes matched", self._source.row_count)
        for index, (routes, fixes, summary, is_cached) in enumerate(results):
            self.summary = self.summary.merge(summary) if index else summary
            if index == 1:
                # Partitions are random samples of the feed, so an offset can be rejected without matching the rest.
                self.summary.coordinates.check(network, name, has_results=True)
            progress.advance(int(summary.totals.fix_counts.sum()))
            cache_hits.append(is_cached)
            yield routes, fixes
        if any(cache_hits):
            logging.getLogger(__name__).info(
                f"Resumed: {sum(cache_hits)} of {len(cache_hits)} shards were already finished"
            )
        self.summary.check(name, network)


def recover_routes(
    gps: PathLike,
    matcher: Matcher,
    out: PathLike,
    compute: ComputeOptions,
    *,
    fixes_out: PathLike | None = None,
    other_inputs: Iterable[PathLike] = (),
) -> tuple[dict[str, Any], Location]:
    """Writes the routes and their side files, and the fixes if `fixes_out` is given.

    Returns the summary and the report's location. Raises InputError, and keeps previous outputs, if the feed is
    unusable or no route is recovered.
    """
    inputs = [gps, *other_inputs]
    if fixes_out is not None:
        _check_not_nested(Location.from_path(out), Location.from_path(fixes_out))
    with ExitStack() as stack:
        output = stack.enter_context(open_job_output(out, "table", inputs, compute))
        fixes_output = stack.enter_context(open_job_output(fixes_out, "table", inputs, compute)) if fixes_out else None
        source, network = Source.open(gps, GPS), matcher.network
        save_bad_rows_when_read(output, source)
        encode_routes = output.create_encoder(partial(build_route_lines, network))
        encode_fixes = fixes_output.create_encoder(_build_snapped_points) if fixes_output else None
        with (
            output.open_writer() as append_routes,
            fixes_output.open_writer() if fixes_output else nullcontext(lambda _: None) as append_fixes,
            open_executor(compute, Workload.RECOVERY, source.row_count, output.step_cache) as executor,
        ):
            run = RecoveryRun(source, matcher, executor)
            for routes, fixes in run.iter_chunks(encode_routes, encode_fixes):
                append_routes(routes)
                append_fixes(fixes)
            (page,) = executor.map_tasks(partial(_render_report, source.name), network, [run.summary])
        counts = run.summary.compute_counts(network)
        output.get_side_file("summary.json")[0].write_text(json.dumps(counts, indent=2) + "\n")
        _write_conflicts(run.summary.conflicts.table, Output(*output.get_side_file("map_conflicts.parquet")))
        staged_report, report = output.get_side_file("report.html")
        staged_report.write_text(page, "utf-8")
    return counts, report


def _render_report(source_name: str, network: Network, summary: RecoverySummary) -> str:
    # Matplotlib is slow to import, and every worker imports this module.
    from mobility.reports.recovery import render_recovery_report

    return render_recovery_report(source_name, summary, network)


def _write_conflicts(conflicts: pa.Table, output: Output) -> None:
    output.write([conflicts.drop_columns("geometry")], lambda _: shapely.from_wkb(conflicts["geometry"].to_numpy()))


def _check_not_nested(routes: Location, fixes: Location) -> None:
    if routes.contains(fixes) or fixes.contains(routes):
        raise OutputError(f"--fixes {fixes} and --out {routes} overlap: neither may contain the other.")


def _build_snapped_points(fixes: pa.Table) -> ObjectArray:
    lon, lat = get_floats(fixes, "snapped_lon"), get_floats(fixes, "snapped_lat")
    points, matched_rows = np.full(len(lon), None, object), np.flatnonzero(~np.isnan(lon))
    points[matched_rows] = shapely.points(lon[matched_rows], lat[matched_rows])
    return points
