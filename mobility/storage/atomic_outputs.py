"""Stages an output and publishes it atomically. A failed run leaves the previous output intact.

An object store replaces only one file atomically, so one file commits each output. A table is a single data file. A
model's files have content-addressed names, and its manifest, which is published last, lists the current ones.
"""

import json
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from mobility.errors import OutputError
from mobility.storage.lease import Lease, hold_lease
from mobility.storage.locations import Location, PathLike
from mobility.storage.model_format import MANIFEST_NAME, is_model_directory, remove_content_hash
from mobility.storage.permissions import (
    Permissions,
    apply_permissions,
    read_permissions,
    restrict_directory,
    select_most_restrictive,
)
from mobility.storage.retries import is_path_error

# Lists the files that Mobility wrote in an output directory. No other file is ever deleted.
INVENTORY_NAME = "_files.json"
# The side files that a single-file output can have.
SIDE_FILES = ("summary.json", "report.html", "bad_rows.csv", "map_conflicts.parquet")
# pyarrow's names of the file systems on which a write replaces a file atomically. On Azure and HDFS, opening a file for
# writing truncates it.
_ATOMIC_FILESYSTEMS = ("local", "s3", "gcs")
_CACHE_NAME, _LEASES_NAME, _STAGING_NAME = "cache", "leases", "staging"


def get_side_file_name(output_name: str, side_file: str) -> str:
    """The file name of one of `SIDE_FILES` next to the single-file output `output_name`."""
    return f"_{output_name}.{side_file}"


def get_work_directory(target: Location) -> Location:
    """A run's work directory, for its lease, staged files and step cache. Readers of `target` must not see it."""
    return target.parent / f".{target.name}.unfinished"


def get_cache_directory(target: Location) -> Location:
    """The step cache's directory. It outlives a failed run, and is deleted once `target` is published."""
    return get_work_directory(target) / _CACHE_NAME


def check_not_model_directory(target: Location) -> None:
    if is_model_directory(target):
        raise OutputError(f"{target} holds a model, which only another model may replace. Choose another output path.")


@contextmanager
def publish_file(output_path: PathLike) -> Iterator[Path]:
    """Yields a local staging path, whose file replaces `output_path` if the block succeeds.

    Any `SIDE_FILES` written next to the staging path are published too, and the previous run's are deleted.
    """
    target = Location.from_path(output_path)
    _check_target(target)
    if target.is_directory:
        raise OutputError(f"{target} is a directory, but this output is a file. Choose another output path.")
    side_names = [get_side_file_name(target.name, side_file) for side_file in SIDE_FILES]
    all_names = [target.name, *side_names]
    with _stage_output(target, [target.parent / name for name in all_names]) as (staging_directory, lease):
        yield staging_directory / target.name
        lease.check_held()
        staged_names = [target.name, *(name for name in side_names if (staging_directory / name).exists())]
        _inherit_permissions(staging_directory, staged_names, target.parent, all_names)
        for name in all_names:
            if name in staged_names:
                _commit_path(staging_directory / name, target.parent / name, lease)
            elif (target.parent / name).is_file:
                (target.parent / name).delete()


@contextmanager
def publish_directory(output_path: PathLike) -> Iterator[Path]:
    """Yields a local staging directory, whose files replace those of `output_path` if the block succeeds.

    Raises OutputError before the block runs if `output_path` has files that Mobility did not write, or is leased.
    """
    target = Location.from_path(output_path)
    _check_target(target)
    if target.is_local and os.path.ismount(target.path):
        raise OutputError(f"{target} is a mount point. Give a directory inside it.")
    existing_paths = [target, *_list_local_descendants(target)]
    with _stage_output(target, existing_paths) as (staging_directory, lease):
        _list_owned_files(target)
        if target.is_local and target.is_directory:
            # Staged files then get the group that they would get in a set-group-ID `target`.
            permissions = read_permissions(Path(target.path))
            apply_permissions(staging_directory, permissions._replace(mode=permissions.mode | stat.S_IRWXU))
        yield staging_directory
        lease.check_held()
        staged_names = _list_in_commit_order(staging_directory)
        (staging_directory / INVENTORY_NAME).write_text(json.dumps(sorted(staged_names)))
        try:
            previous_names = _list_owned_files(target)
            if MANIFEST_NAME not in staged_names:
                check_not_model_directory(target)
        except OutputError as error:
            raise OutputError(f"{error} This run's output is in {_move_aside(staging_directory, target)}.") from None
        if target.is_local and not target.is_directory:
            _commit_path(staging_directory, target, lease)
        else:
            _replace_files(staging_directory, staged_names, target, previous_names, lease)


def _check_target(target: Location) -> None:
    if target.filesystem.type_name not in _ATOMIC_FILESYSTEMS:
        raise OutputError(
            f"Cannot write to {target}: uploads to {target.filesystem.type_name} storage are not atomic, so a failed "
            "run could destroy the previous output. Give a local path, or an s3:// or gs:// URI."
        )
    if "/" not in target.path:
        raise OutputError(f"{target} is a whole bucket. Give a path inside it.")


@contextmanager
def _stage_output(target: Location, existing_paths: Iterable[Location]) -> Iterator[tuple[Path, Lease]]:
    """Yields an empty local directory and the lease on `target`. Staged data is as private as `existing_paths`."""
    work_directory = get_work_directory(target)
    with ExitStack() as stack:
        try:
            lease = stack.enter_context(hold_lease(target, work_directory / _LEASES_NAME))
        except OSError as error:
            if is_path_error(error):
                reason = error.strerror or error
                raise OutputError(f"Cannot write to {target}: {reason}. Choose another output path.") from None
            raise OSError(f"{target} was not written: {error}") from error
        is_published = False
        try:
            # Deleting a previous holder's staged files also prevents it from renaming them to `target`.
            _clear_work_directory(work_directory, keep_cache=True)
            if target.is_local:
                output_permissions = [read_permissions(Path(path.path)) for path in existing_paths if path.exists]
                restrict_directory(Path(work_directory.path), output_permissions)
                # On the file system of `target`, so that a commit is a rename.
                staging_root = Path(work_directory.path, _STAGING_NAME)
            else:
                staging_root = Path(stack.enter_context(TemporaryDirectory(prefix="mobility-")))
            staging_directory = staging_root / secrets.token_hex(4)
            staging_directory.mkdir(parents=True)
            yield staging_directory, lease
            is_published = True
        except OSError as error:
            raise OSError(f"{target} was not written: {error}") from error
        finally:
            with suppress(OSError):
                # Cache entries are keyed by their inputs, so they stay valid whatever the cause of a failure.
                if lease.is_held:
                    keep_cache = not is_published and bool(get_cache_directory(target).list_relative_paths())
                    _clear_work_directory(work_directory, keep_cache=keep_cache)
                stack.close()
                _delete_if_unused(work_directory)


def _clear_work_directory(work_directory: Location, *, keep_cache: bool) -> None:
    for child in work_directory.list_children():
        if child.name != _LEASES_NAME and not (keep_cache and child.name == _CACHE_NAME):
            child.delete()


def _delete_if_unused(work_directory: Location) -> None:
    if work_directory.list_relative_paths():
        return
    if work_directory.is_local:
        # Unlike a recursive delete, rmdir fails if another run has just created its lease file.
        for directory, _, _ in Path(work_directory.path).walk(top_down=False):
            directory.rmdir()
    else:
        work_directory.delete()


def _list_local_descendants(target: Location) -> list[Location]:
    """The files and directories that the inventory of a local `target` lists."""
    paths = [Path(name) for name in _read_inventory(target / INVENTORY_NAME)] if target.is_local else []
    return [target / str(ancestor) for path in paths for ancestor in (path, *path.parents[:-1])]


def _read_inventory(inventory: Location) -> list[str]:
    """A missing or corrupt inventory lists no files, so nothing is deleted."""
    with suppress(ValueError, TypeError):
        return [str(name) for name in json.loads(inventory.read_bytes())]
    return []


def _list_owned_files(target: Location) -> list[str]:
    """The relative paths of the files in `target`. Raises OutputError unless Mobility wrote all of them."""
    if target.is_file:
        raise OutputError(f"{target} is a file, but this output is a directory. Choose another output path.")
    names = [name for name in target.list_relative_paths() if name != INVENTORY_NAME]
    owned_names = {
        *_read_inventory(target / INVENTORY_NAME),
        *_read_inventory(get_cache_directory(target) / INVENTORY_NAME),
    }
    if foreign_names := [name for name in names if name not in owned_names]:
        raise OutputError(
            f"{target} contains files that Mobility did not write, such as {foreign_names[0]}. "
            "Choose a new or empty directory, or move them."
        )
    return names


def _list_in_commit_order(staging_directory: Path) -> list[str]:
    """Data files from largest to smallest, then side files, then a model's manifest."""
    return sorted(
        Location.from_path(staging_directory).list_relative_paths(),
        key=lambda name: (name == MANIFEST_NAME, name.startswith("_"), -(staging_directory / name).stat().st_size),
    )


def _move_aside(staging_directory: Path, target: Location) -> Path:
    """Moves a finished output that cannot be published to a new private directory, and returns its path."""
    parent = mkdtemp(prefix=f"{target.name}-", dir=target.parent.path if target.is_local else None)
    return Path(shutil.move(staging_directory, Path(parent, target.name)))


def _replace_files(
    staging_directory: Path, staged_names: list[str], target: Location, previous_names: list[str], lease: Lease
) -> None:
    # If this run is interrupted, the next one must recognize the files of both the old and the new output.
    (get_cache_directory(target) / INVENTORY_NAME).write_bytes(json.dumps([*staged_names, *previous_names]).encode())
    _inherit_permissions(staging_directory, [*staged_names, INVENTORY_NAME], target, [*previous_names, INVENTORY_NAME])
    for name in staged_names:
        if target.is_local:
            _create_parent_directories(Path(target.path), name)
        _commit_path(staging_directory / name, target / name, lease)
    for name in set(previous_names) - set(staged_names):
        lease.check_held()
        (target / name).delete()
        if target.is_local:
            with suppress(OSError):
                os.removedirs((target / name).parent.path)
    _commit_path(staging_directory / INVENTORY_NAME, target / INVENTORY_NAME, lease)


def _inherit_permissions(
    staging_directory: Path, staged_names: list[str], target_directory: Location, previous_names: list[str]
) -> None:
    """Gives each staged file the permissions of the file that it replaces, or else the most restrictive ones."""
    if not target_directory.is_local:
        return
    previous_permissions: dict[str, Permissions] = {
        remove_content_hash(name): read_permissions(path)
        for name in previous_names
        if (path := Path(target_directory.path, name)).is_file()
    }
    if most_restrictive := select_most_restrictive(previous_permissions.values()):
        for name in staged_names:
            permissions = previous_permissions.get(remove_content_hash(name), most_restrictive)
            apply_permissions(staging_directory / name, permissions)


def _create_parent_directories(root: Path, relative_path: str) -> None:
    """Each new directory gets the permissions of its parent."""
    for parent in reversed(Path(relative_path).parents):
        if not (directory := root / parent).exists():
            directory.mkdir()
            apply_permissions(directory, read_permissions(directory.parent))


def _commit_path(staged_path: Path, target: Location, lease: Lease) -> None:
    """Replaces `target` atomically, by a rename or by an upload that becomes visible only when it is complete."""
    if not target.is_local:
        lease.check_held()
        Location.from_path(staged_path).copy_to(target)
        return
    # Without fsync, a power failure can persist the rename and lose the contents.
    for path in filter(Path.is_file, [staged_path, *staged_path.rglob("*")]):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    lease.check_held()
    staged_path.replace(target.path)
