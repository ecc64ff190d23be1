"""Sources as Ray datasets. Import this only inside `open_ray_session`."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.util.queue import Queue

from mobility.errors import AmbiguousValueError
from mobility.execution.executor import DeviceLoader
from mobility.execution.partitions import Broadcast
from mobility.kernels.arrays import IntArray, compute_offsets
from mobility.runtime.broadcast import RayBroadcast
from mobility.runtime.resources import check_gpus, create_driver_queue
from mobility.runtime.session import ComputeOptions
from mobility.runtime.shared_storage import probe_file_visibility
from mobility.runtime.transport import pack_result, unpack_results
from mobility.tables.bad_rows import SplitReport
from mobility.tables.partitioning import assign_buckets
from mobility.tables.readers.memory import MemorySplit
from mobility.tables.source import TEXT_IDS_HINT, Source, stream_split
from mobility.tables.trip_identity import separate_trips

# A core idles for about a tenth of a second between two tasks, so a large input gets larger batches.
_TASKS_PER_CORE, _MAX_BATCH_ROWS = 4, 125_000
# A shuffle makes an object for each read task and bucket, and the driver keeps track of every object.
_MAX_SPLITS_PER_TASK = 8
# Until every split's row count is known, a row's position is its split's index above these bits and its own below.
_ROW_BITS = 40

# Takes a table and the position of its first row.
type _Annotator = Callable[[pa.Table, int], pa.Table]


class SplitIndex(NamedTuple):
    """For each split, its first row in the source and the index of its file in `labels`."""

    first_rows: IntArray
    file_indices: IntArray
    labels: list[str]


def map_source[Shared, Result](
    source: Source,
    function: Callable[[Shared, pa.Table], Result],
    shared: Shared | DeviceLoader[Shared],
    compute: ComputeOptions,
    batch_rows: int,
    parallelism: int,
) -> Iterator[Result]:
    """`function(shared, table)` for each batch of the source, in order. `shared` is sent to each node once."""
    batch_rows = max(batch_rows, min(math.ceil(source.row_count / (_TASKS_PER_CORE * parallelism)), _MAX_BATCH_ROWS))
    dataset, reports = _read_source(source, compute, lambda table, _: table)
    # One large file would otherwise keep one worker busy and the rest idle.
    dataset = dataset.repartition(target_num_rows_per_block=batch_rows)
    yield from map_blocks(dataset, function, shared, compute)
    _collect_reports(source, reports)


def materialize_source(source: Source, compute: ComputeOptions) -> ray.data.Dataset:
    """The validated rows of the source, in order, in the object store."""
    dataset, reports = _read_source(source, compute, lambda table, _: table)
    dataset = dataset.materialize()
    _collect_reports(source, reports)
    return dataset


def shuffle_source(
    source: Source, keys: Sequence[str], bucket_count: int, compute: ComputeOptions
) -> tuple[ray.data.Dataset, Broadcast[SplitIndex]]:
    """A dataset with one block for each hash bucket of `keys`, and the index that `apply_to_bucket` takes."""

    def add_buckets(table: pa.Table, position: int) -> pa.Table:
        table = table.append_column("row", pa.array(position + np.arange(table.num_rows)))
        return table.append_column("bucket", pa.array(assign_buckets(table, keys, bucket_count)))

    dataset, reports = _read_source(source, compute, add_buckets)
    # This makes each bucket one block.
    dataset = (
        dataset.sort("bucket", boundaries=list(range(1, bucket_count))) if bucket_count > 1 else dataset.repartition(1)
    )
    if reports is not None:
        dataset = dataset.materialize()
        _collect_reports(source, reports)
    labels = source.labels if source.schema.groups_rows else []
    return dataset, RayBroadcast(SplitIndex(compute_offsets(source.split_row_counts), source.file_indices, labels))


def apply_to_bucket[Shared, Result](
    function: Callable[[Shared, pa.Table], Result], index: Broadcast[SplitIndex], shared: Shared, bucket: pa.Table
) -> Result:
    """`function` sees an added column `row`, the index in the source, by which the bucket is sorted."""
    first_rows, file_indices, labels = index.get()
    bucket = bucket.drop_columns("bucket").sort_by("row").combine_chunks()
    splits, rows = np.divmod(bucket["row"].to_numpy(), 1 << _ROW_BITS)
    bucket = bucket.set_column(bucket.column_names.index("row"), "row", pa.array(first_rows[splits] + rows))
    separated = separate_trips(bucket, file_indices[splits], labels) if labels else bucket
    if separated.schema != bucket.schema:
        raise AmbiguousValueError(f"Different trips share an integer id. {TEXT_IDS_HINT}")
    return function(shared, separated)


def map_blocks[Shared, Result](
    dataset: ray.data.Dataset,
    function: Callable[[Shared, pa.Table], Result],
    shared: Shared | DeviceLoader[Shared],
    compute: ComputeOptions,
) -> Iterator[Result]:
    """Runs on GPU actors if `shared` is a `DeviceLoader` and `compute` has GPUs, and otherwise as tasks."""
    arguments, options = (function, RayBroadcast(shared)), _get_block_options(compute)
    if isinstance(shared, DeviceLoader) and compute.gpus:
        check_gpus(compute, compute.gpus, 1)
        options["compute"] = ray.data.ActorPoolStrategy(min_size=1, max_size=compute.workers)
        # An actor that held a core could starve the tasks that read its input.
        options |= {"num_gpus": compute.gpus, "num_cpus": 0}
        # With GPUs, `map_batches` demands a `batch_size`, which would split a bucket.
        results = dataset.map_batches_internal(_GpuWorker, fn_constructor_args=arguments, **options)
    else:
        results = dataset.map_batches(_apply_function, fn_args=arguments, **options)
    for block in iterate_blocks(results):
        yield from unpack_results(block)


def iterate_blocks(dataset: ray.data.Dataset) -> Iterator[pa.Table]:
    return iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))


def list_blocks(dataset: ray.data.Dataset) -> tuple[list[ray.ObjectRef[pa.Table]], list[int]]:
    """The blocks that have rows, and their row counts. No block is fetched."""
    blocks = [
        (reference, metadata.num_rows)
        for bundle in dataset.iter_internal_ref_bundles()
        for reference, metadata in zip(bundle.block_refs, bundle.metadata, strict=True)
        if metadata.num_rows
    ]
    return [reference for reference, _ in blocks], [row_count for _, row_count in blocks]


def _get_block_options(compute: ComputeOptions) -> dict[str, Any]:
    return {"batch_size": None, "batch_format": "pyarrow", "compute": ray.data.TaskPoolStrategy(size=compute.workers)}


def _read_source(
    source: Source, compute: ComputeOptions, annotate: _Annotator
) -> tuple[ray.data.Dataset, Queue | None]:
    """The annotated tables, and, if workers read the splits, the queue on which they send their reports."""
    if source.table is not None:
        tables = _annotate_tables(((0, table) for table in source.iter_batches()), annotate)
    elif not _can_workers_read(source, compute):
        tables = _annotate_tables(source.stream_splits(), annotate)
    else:
        reports, count = create_driver_queue(), len(source.splits)
        arguments = RayBroadcast((source.splits, source.types)), annotate, reports
        min_task_count = _TASKS_PER_CORE * (compute.workers or int(ray.cluster_resources().get("CPU", 1)))
        task_count = min(count, max(min_task_count, math.ceil(count / _MAX_SPLITS_PER_TASK)))
        dataset = ray.data.range(count, override_num_blocks=task_count)
        return dataset.map_batches(_read_splits, fn_args=arguments, **_get_block_options(compute)), reports
    return ray.data.from_arrow_refs([ray.put(table) for table in tables]), None


def _can_workers_read(source: Source, compute: ComputeOptions) -> bool:
    """Workers read a local file only if other nodes have shown that they see it: more may join at any time."""
    files = [split.file for split in source.splits if not (split.start or isinstance(split, MemorySplit))]
    local = [file for file in files if file.is_local]
    return (
        compute.cluster_address is None
        or not local
        or {visible for _, visible in probe_file_visibility(local)} == {True}
    )


def _annotate_tables(tables: Iterator[tuple[int, pa.Table]], annotate: _Annotator) -> Iterator[pa.Table]:
    """`tables` are paired with the ascending indices of their splits."""
    position = 0
    for split_index, table in tables:
        position = max(position, split_index << _ROW_BITS)
        if table.num_rows:
            yield annotate(table, position)
        position += table.num_rows


def _read_splits(indices: pa.Table, plan: Broadcast[Any], annotate: _Annotator, reports: Queue) -> Iterator[pa.Table]:
    splits, types = plan.get()
    for index in indices["id"].to_pylist():
        report = SplitReport()
        yield from _annotate_tables(zip(repeat(index), stream_split(splits[index], types, report)), annotate)
        reports.put((index, report))


def _collect_reports(source: Source, queue: Queue | None) -> None:
    if queue is not None:
        # A retried task reports again.
        reports = dict(queue.get_nowait_batch(queue.qsize()))
        source.finish([reports[index] for index in range(len(source.splits))])


def _apply_function[Shared](
    table: pa.Table, function: Callable[[Shared, pa.Table], object], shared: Broadcast[Shared]
) -> pa.Table:
    return pack_result(function(shared.get(), table))


class _GpuWorker[Shared]:
    def __init__(self, function: Callable[[Shared, pa.Table], object], shared: RayBroadcast[Shared]) -> None:
        self._function, self._shared = function, shared.get("cuda")

    def __call__(self, table: pa.Table) -> pa.Table:
        return pack_result(self._function(self._shared, table))
