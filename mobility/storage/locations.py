"""Files, directories and glob patterns, on the local file system or behind a URI."""

import glob
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from mobility.errors import InputError
from mobility.storage.delta_log import DELTA_LOG_NAME, list_delta_files
from mobility.storage.retries import is_path_error, retry_storage_errors

# A `?` starts pyarrow's options only in a trailing `?name=value`. Anywhere else it is a wildcard.
_URI = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*://)(?P<authority>[^/?]*)(?P<path>.*?)(?P<options>\?\w{2,}=[^*?\[]*)?", re.DOTALL
)
_THROUGH_FIRST_ESCAPED_SEGMENT = re.compile(r".*?%[0-9A-Fa-f]{2}[^/]*", re.DOTALL)
_WILDCARD = re.compile(r"[*?\[]")
_DELTA_LOG_PATH = re.compile(rf"(|.*/){DELTA_LOG_NAME}/")
_PARTITION_SEGMENTS = re.compile(r"(/\w+=[^/]*)+$")
_HIDDEN_SEGMENT = re.compile(r"(^|/)[_.]")


@dataclass(frozen=True)
class Location:
    """An absolute path on a pyarrow file system. It can be pickled, and its operations retry transient errors."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""

    @classmethod
    def from_path(cls, source: PathLike) -> Location:
        """Parses a local path or a URI. Raises InputError if the URI is invalid."""
        if isinstance(source, Location):
            return source
        text = os.fspath(source)
        uri = _URI.fullmatch(text)
        return _parse_local_path(text) if uri is None else _parse_uri(uri)

    def __str__(self) -> str:
        # The original URI may contain a password.
        return self.scheme + self.path

    def __truediv__(self, name: str) -> Location:
        return self._replace_path(f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return self._replace_path(self.path.rpartition("/")[0])

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def exists(self) -> bool:
        return self._get_file_info().type != fs.FileType.NotFound

    @property
    def is_file(self) -> bool:
        return self._get_file_info().type == fs.FileType.File

    @property
    def is_directory(self) -> bool:
        return self._get_file_info().type == fs.FileType.Directory

    @property
    def size_bytes(self) -> int:
        return self._get_file_info().size

    def contains(self, other: Location) -> bool:
        """Whether `other` is this location or a descendant of it, after resolving symbolic links."""
        ancestor, descendant = (
            os.path.realpath(location.path) if location.is_local else str(location) for location in (self, other)
        )
        return f"{descendant}/".startswith(f"{ancestor}/")

    def read_bytes(self) -> bytes:
        """Raises InputError if the file does not exist."""
        content = self.read_bytes_if_exists()
        if content is None:
            raise InputError(f"{self}: no such file. Check the path.")
        return content

    def read_bytes_if_exists(self) -> bytes | None:
        # Another process may delete the file between the two calls.
        with suppress(FileNotFoundError):
            if self.is_file:
                return self._read_stream()
        return None

    @retry_storage_errors
    def write_bytes(self, content: bytes) -> None:
        """Replaces the file atomically, and creates its parent directories."""
        if self.is_local:
            path = Path(self.path)
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_name(f".{secrets.token_hex(8)}")
            try:
                temporary_path.write_bytes(content)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
        else:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)

    def delete(self) -> None:
        """Deletes this file, or this directory and its contents, if it exists."""
        delete_path = self.filesystem.delete_dir if self.is_directory else self.filesystem.delete_file
        with suppress(FileNotFoundError):
            retry_storage_errors(delete_path)(self.path)

    def list_children(self) -> list[Location]:
        """The files and directories directly in this directory, sorted by name."""
        return [self / name for name in sorted(info.base_name for info in self._list_file_infos(recursive=False))]

    def list_relative_paths(self) -> list[str]:
        """The sorted relative paths of all files below this directory."""
        infos = self._list_file_infos(recursive=True)
        return sorted(info.path[len(self.path) + 1 :] for info in infos if info.type == fs.FileType.File)

    def list_data_files(self) -> list[Location]:
        """This file, the files below this directory, or the matches of this glob pattern.

        Listings skip names that start with `_` or `.`, and the files that a Delta Lake table has replaced.
        Raises InputError if there are no files.
        """
        if self.is_file:
            return [self]
        locations = [self / name for name in self._list_visible_paths()] if self.is_directory else self._expand_glob()
        if not locations:
            raise InputError(f"{self}: no such file, and no data files there. Check the path.")
        return locations

    @contextmanager
    def open_local_path(self) -> Iterator[str]:
        """Yields the local path of this file, or of a temporary copy if it is remote."""
        if self.is_local:
            yield self.path
            return
        with TemporaryDirectory() as directory:
            local_copy = Location.from_path(directory) / self.name
            self.copy_to(local_copy)
            yield local_copy.path

    @retry_storage_errors
    def copy_to(self, target: Location) -> None:
        fs.copy_files(
            self.path,
            target.path,
            source_filesystem=self.filesystem,
            destination_filesystem=target.filesystem,
        )

    def _replace_path(self, path: str) -> Location:
        return Location(self.filesystem, path, self.scheme)

    @retry_storage_errors
    def _get_file_info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    @retry_storage_errors
    def _list_file_infos(self, *, recursive: bool) -> list[fs.FileInfo]:
        return self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))

    @retry_storage_errors
    def _read_stream(self) -> bytes:
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def _list_visible_paths(self) -> list[str]:
        names = self.list_relative_paths()
        visible_names = [name for name in names if not _HIDDEN_SEGMENT.search(name)]
        # A Delta Lake table also holds the files of older versions. This may be its root, above it or a partition.
        prefixes = {match[1] for name in names if (match := _DELTA_LOG_PATH.match(name))}
        tables = [self / prefix.rstrip("/") if prefix else self for prefix in prefixes]
        root = self._replace_path(_PARTITION_SEGMENTS.sub("", self.path))
        if root != self and (root / DELTA_LOG_NAME).is_directory:
            tables.append(root)
        for table in tables:
            current_paths = {
                f"{table.path}/{name}" for name in list_delta_files(self.filesystem, self.scheme, table.path)
            }
            visible_names = [
                name
                for name in visible_names
                if (path := f"{self.path}/{name}") in current_paths or not path.startswith(f"{table.path}/")
            ]
        return visible_names

    def _expand_glob(self) -> list[Location]:
        """The files that match this pattern, and the files below the directories that match it."""
        segments = self.path.split("/")
        for index, segment in enumerate(segments):
            # An existing directory such as `run[1]` is a literal name.
            if _WILDCARD.search(segment) and not self._replace_path("/".join(segments[: index + 1])).is_directory:
                break
        else:
            return []
        root = self._replace_path("/".join(segments[:index]))
        # glob.translate recurses only where `**` is a whole segment, so `**.csv` becomes `**/*.csv`.
        pattern = re.sub(r"(^|/)\*\*(?=[^/])", r"\1**/*", "/".join(segments[index:]))
        regex = re.compile("|".join(glob.translate(variant, recursive=True) for variant in (pattern, f"{pattern}/**")))
        return [root / name for name in root._list_visible_paths() if regex.match(name)]


PathLike = str | os.PathLike[str] | Location


def _parse_local_path(text: str) -> Location:
    path = Path(text).expanduser()
    # A symbolic link to a file keeps its own name, because the suffix identifies the format.
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    return Location(fs.LocalFileSystem(), str(path))


def _parse_uri(uri: re.Match[str]) -> Location:
    """The path is literal, as in the AWS CLI, but a `file://` URI is percent-decoded, as `Path.as_uri` requires.

    If only the other interpretation of a percent escape names an existing file or directory, that one is used.
    """
    scheme, authority, options = uri["scheme"].lower(), uri["authority"], uri["options"] or ""

    def open_path(path: str) -> Location:
        try:
            filesystem, full_path = retry_storage_errors(fs.FileSystem.from_uri)(
                f"{scheme}{authority}{quote(path)}{options}"
            )
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, OSError) and not is_path_error(error):
                raise
            # pyarrow's message can quote the URI, including its credentials.
            reason = str(error).replace(authority, authority.rpartition("@")[2])
            raise InputError(f"Cannot open {scheme} location: {reason}") from None
        if isinstance(filesystem, fs.LocalFileSystem):
            return _parse_local_path(full_path)
        return Location(filesystem, full_path.rstrip("/"), scheme)

    should_decode = scheme == "file://"
    if prefix := _THROUGH_FIRST_ESCAPED_SEGMENT.match(uri["path"]):
        literal_exists, decoded_exists = open_path(prefix[0]).exists, open_path(unquote(prefix[0])).exists
        if literal_exists != decoded_exists:
            should_decode = decoded_exists
    return open_path(unquote(uri["path"]) if should_decode else uri["path"])
