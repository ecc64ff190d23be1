"""Opens a batch command's output before its work starts, and checks that a cluster's workers can reach it."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal

import pyarrow as pa

from mobility.errors import OutputError
from mobility.runtime.delta_output import DeltaTarget, open_delta_output
from mobility.runtime.session import ComputeOptions, open_ray_session
from mobility.storage.atomic_outputs import check_not_model_directory, get_work_directory, publish_directory
from mobility.storage.locations import Location, PathLike
from mobility.tables.source import Source
from mobility.tables.writers import Output, check_no_file_suffix, check_not_overwriting_inputs, open_table_output

_SHARED_STORAGE_HINT = "Give a URI such as s3://bucket/path, or an absolute path on storage that every node mounts."


@contextmanager
def open_job_output(
    out: PathLike, kind: Literal["table", "report", "model"], inputs: Iterable[PathLike | None], compute: ComputeOptions
) -> Iterator[Output]:
    """A staged output that replaces `out` if the block succeeds. A cluster that `compute` names is connected within it.

    Raises OutputError at once if `out` is temporary, would overwrite other data, or is not visible to the workers.
    """
    target, input_paths = Location.from_path(out), [path for path in inputs if path is not None]
    # Ray unpacks a job's working directory here, and deletes it some time after the job.
    if target.is_local and "/runtime_resources/working_dir_files/" in target.path:
        raise OutputError(
            f"{out} is in the job's working directory, which Ray deletes after the job. {_SHARED_STORAGE_HINT}"
        )
    with ExitStack() as stack:
        if kind == "table" and (delta_target := DeltaTarget.parse(target)) is not None:
            output = stack.enter_context(open_delta_output(delta_target, input_paths))
        elif kind == "table":
            output = stack.enter_context(open_table_output(out, input_paths))
        else:
            check_no_file_suffix(out, f"a directory for the {kind}")
            check_not_overwriting_inputs(target, input_paths)
            if kind == "report":
                check_not_model_directory(target)
            output = Output(stack.enter_context(publish_directory(target)), target)
        if compute.cluster_address is not None:
            stack.enter_context(open_ray_session(compute))
            if target.is_local:
                _require_shared_storage(output.target)
        yield output


def _require_shared_storage(target: Location) -> None:
    # Imports Ray, which reads its environment variables on import, so the session must be open.
    from mobility.runtime.shared_storage import probe_file_visibility

    probe_file = get_work_directory(target) / "probe"
    probe_file.write_bytes(b"")
    for address, is_visible in probe_file_visibility([probe_file]):
        if not is_visible:
            raise OutputError(
                f"{target} is on a disk that the workers do not share, as node {address} shows. {_SHARED_STORAGE_HINT}"
            )


def save_bad_rows_when_read(output: Output, *sources: Source | None) -> None:
    """Registers a callback that saves each source's bad rows and their reasons, once the source has been read."""
    bad_row_tables = list[pa.Table]()

    def save_bad_rows(source: Source) -> None:
        if source.bad_row_count:
            bad_row_tables.append(source.bad_rows)
            staged_path, published_location = output.get_side_file("bad_rows.csv")
            Output(staged_path, published_location).write(bad_row_tables)
            logging.getLogger(__name__).warning(
                f"Warning: {source.bad_row_count:,} rows of {source.name} are bad. Reasons: {published_location}"
            )

    for source in filter(None, sources):
        source.call_when_complete(partial(save_bad_rows, source))
