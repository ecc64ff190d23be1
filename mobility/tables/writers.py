"""Writes a stream of result tables as a Parquet directory or as one Parquet, CSV or GeoJSON file."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from mobility.errors import OutputError
from mobility.storage.atomic_outputs import (
    check_not_model_directory,
    get_cache_directory,
    get_side_file_name,
    publish_directory,
    publish_file,
)
from mobility.storage.locations import Location, PathLike
from mobility.storage.step_cache import StepCache
from mobility.tables.file_formats import FILE_FORMATS, GeometryBuilder

_FILE_SUFFIXES = tuple(FILE_FORMATS)
# A directory of results has one data file, so that it too is replaced in one step.
_DATA_FILE = "part-00000.parquet"


@dataclass(frozen=True)
class Output:
    """A local staging file or directory, and the location at which it will be published."""

    path: Path
    target: Location

    @property
    def is_directory(self) -> bool:
        return self.path.is_dir()

    @property
    def step_cache(self) -> StepCache:
        """For work that a rerun need not repeat if this run fails."""
        return StepCache(get_cache_directory(self.target))

    def get_side_file(self, name: str) -> tuple[Path, Location]:
        """The staging path and the final location of one of `SIDE_FILES`: in a directory, or beside a file."""
        if self.is_directory:
            return self.path / f"_{name}", self.target / f"_{name}"
        name = get_side_file_name(self.target.name, name)
        return self.path.with_name(name), self.target.parent / name

    def write(self, tables: Iterable[pa.Table], shapes: GeometryBuilder | None = None) -> None:
        """Writes one or more tables of one schema, one at a time. With `shapes`, Parquet is GeoParquet."""
        encode = self.create_encoder(shapes)
        with self.open_writer() as append_chunk:
            for table in tables:
                append_chunk(encode(table))

    def create_encoder(self, shapes: GeometryBuilder | None = None) -> Callable[[pa.Table], Any]:
        """A picklable function that turns a table into a chunk for `open_writer`, so that workers can do that work."""
        return partial(FILE_FORMATS[self._data_path.suffix.lower()].encode, shapes)

    @contextmanager
    def open_writer(self) -> Iterator[Callable[[Any], None]]:
        """Yields a function that appends a chunk. It must be called at least once."""
        with self._data_path.open("wb") as file:
            writer = FILE_FORMATS[self._data_path.suffix.lower()].create_writer(file)
            yield writer.append
            writer.finish()

    @property
    def _data_path(self) -> Path:
        return self.path / _DATA_FILE if self.is_directory else self.path


@contextmanager
def open_table_output(out: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Output]:
    """A staged output that replaces `out` if the block succeeds. Raises OutputError at once if that would lose data."""
    target = Location.from_path(out)
    if not target.name.lower().endswith(_FILE_SUFFIXES):
        check_no_file_suffix(out, f"one of {', '.join(_FILE_SUFFIXES)}, or a directory")
    check_not_overwriting_inputs(target, inputs)
    check_not_model_directory(target)
    with (publish_file if target.name.lower().endswith(_FILE_SUFFIXES) else publish_directory)(target) as staged:
        yield Output(staged, target)


def check_no_file_suffix(out: PathLike, expected: str) -> None:
    """Raises OutputError if `out` would become a new directory whose name promises a file format."""
    target = Location.from_path(out)
    suffix = re.search(r"(?i).(\.[a-z]{2}[a-z0-9]{0,10}|\.h5)$", target.name)
    if suffix and not str(out).endswith("/") and not target.is_directory:
        raise OutputError(
            f"Cannot write {suffix[1]} to {target}: expected {expected}. For a directory of that name, end it with /."
        )


def check_not_overwriting_inputs(out: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raises OutputError if `out` is or holds a file of one of `inputs`, or would be read as one by a rerun."""
    target = Location.from_path(out)
    for source in map(Location.from_path, inputs):
        if any(map(target.contains, source.list_data_files())):
            raise OutputError(f"Writing {target} would replace the input {source}. Choose another output path.")
        # A glob also stands for the files below the directories that it matches.
        segments = list(zip(str(target).split("/"), pattern := str(source).split("/"), strict=False))
        is_match = len(segments) == len(pattern) and all(fnmatchcase(*segment) for segment in segments)
        if (
            source.contains(target)
            or is_match
            or ("**" in source.path and fnmatchcase(str(target), str(source).replace("**/", "*")))
        ):
            raise OutputError(f"The output {target} is inside the input {source}. Choose another output path.")
