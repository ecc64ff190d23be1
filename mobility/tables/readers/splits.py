"""The unit of reading, and a file's bytes and text."""

import bz2
import codecs
import errno
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, Any

import pyarrow as pa

from mobility.errors import InputError, LimitExceededError
from mobility.storage.locations import Location
from mobility.storage.retries import is_path_error
from mobility.tables.column_matching import Schema, match_columns, normalize_name
from mobility.tables.options import ReadOptions

CHUNK_BYTES = 8 << 20
BATCH_ROWS = 1 << 17
MAX_LINE_BYTES = 16 << 20
# A file may decompress to the larger of this size and a multiple of its own.
_MIN_EXPANSION_LIMIT_BYTES = 32 << 20
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
_READ_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)


@dataclass(frozen=True)
class FileSplit:
    """The records of a file that start in bytes `start` to `end`. If it cannot be split, the first split has all."""

    file: Location
    size_bytes: int
    # As much of the path as distinguishes the file from the others of its input.
    label: str
    schema: Schema
    options: ReadOptions
    start: int
    end: int

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.file.name).suffix.lower()

    @property
    def known_keys(self) -> frozenset[str]:
        return self.schema.known_keys | {normalize_name(name) for pair in self.options.mapping for name in pair}

    def select_columns(self, names: Sequence[str]) -> list[str]:
        """The columns whose values validation needs: all of them if it must look for an unrecognised time column."""
        time_columns = self.schema.time_columns
        if time_columns and not match_columns(self.schema, tuple(names), str(self.file)).keys() & time_columns:
            return list(names)
        known_keys = self.known_keys
        return [name for name in names if normalize_name(name) in known_keys]

    def check_expansion(self, decompressed_bytes: float, max_ratio: int = 200) -> None:
        if decompressed_bytes > max(_MIN_EXPANSION_LIMIT_BYTES, max_ratio * self.size_bytes):
            raise LimitExceededError(
                f"{self.file} decompresses to over {max_ratio:,} times its size, which is the limit."
            )

    @contextmanager
    def open_bytes(self) -> Iterator[tuple[IO[bytes], pa.NativeFile]]:
        """The stream that the file's suffix says to decompress, and the stored file beneath it."""
        try:
            with ExitStack() as stack:
                stream = stored = stack.enter_context(self.file.filesystem.open_input_file(self.file.path))
                if self.suffix == ".zip":
                    archive = zipfile.ZipFile(stored)
                    stream = archive.open(self.list_archive(archive)[0])
                elif self.suffix in DECOMPRESSORS:
                    stream = DECOMPRESSORS[self.suffix](stored)
                yield stream, stored
        except UnicodeError:
            encoding = self.options.encoding or "UTF-8"
            raise InputError(
                f"{self.file} is not {encoding} text. Give its --encoding, such as cp1252 or utf-16."
            ) from None
        except _READ_ERRORS as error:
            raise translate_read_error(error, self.file, "cannot be read, and may be truncated or corrupt") from None

    def list_archive(self, archive: zipfile.ZipFile) -> list[str]:
        """The data files of a zip archive: one, or the parts of one shapefile."""
        members = [each for each in archive.infolist() if not each.is_dir() and "__MACOSX" not in each.filename]
        self.check_expansion(sum(each.file_size for each in members))
        names = [each.filename for each in members]
        # zipfile bounds the memory of no other method.
        is_deflated = all(each.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in members)
        if not is_deflated or 1 not in (len(names), sum(name.lower().endswith(".shp") for name in names)):
            raise InputError(
                f"{self.file} must hold one deflated file or shapefile, and holds {len(names)}. Unpack it."
            )
        return names

    @contextmanager
    def open_local_copy(self, suffix: str, *, decode: bool = False) -> Iterator[Path]:
        """The decompressed file, in UTF-8 if `decode`, under a name in which no library sees a glob or a URL."""
        with TemporaryDirectory() as directory:
            path = Path(directory, f"data{suffix}")
            if self.file.is_local and self.suffix == suffix and not decode:
                path.symlink_to(self.file.path)
            else:
                with self.open_bytes() as (stream, _), path.open("wb") as copy:
                    source: IO[Any] = self._open_text(stream) if decode else stream
                    while block := source.read(CHUNK_BYTES):
                        copy.write(block.encode().removeprefix(codecs.BOM_UTF8) if decode else block)
                        self.check_expansion(copy.tell())
            yield path

    def read_head(self) -> str:
        with self.open_bytes() as (stream, _):
            return self._open_text(stream).read(1 << 18).removeprefix("\ufeff")

    def read_chunks(self, *, splittable: bool, quoted: bool = False) -> Iterator[tuple[str, int]]:
        """Whole lines, each chunk with its size in the stored file. If `quoted`, no chunk ends within quotes."""
        is_plain = self.suffix not in (".zip", *DECOMPRESSORS) and self.options.encoding in (None, "utf-8", "utf8")
        is_range = splittable and is_plain and self.end - self.start < self.size_bytes
        if self.start and not is_range:
            return
        with self.open_bytes() as (stream, stored):
            if is_range:
                start, end = (_find_line_start(stored, offset) for offset in (self.start, self.end))
                stream = stored = pa.BufferReader(stored.read_at(end - start, start))
            text, position, character_count = self._open_text(stream), 0, 0
            while chunk := text.read(CHUNK_BYTES):
                lines, quote_count = [chunk], chunk.count('"') if quoted and '"' in chunk else 0
                # A stray quote, as in 5", is never closed, so the search for the closing one is bounded.
                while (len(lines) == 1 or quote_count % 2) and len(lines) < 1000:
                    lines.append(text.readline(MAX_LINE_BYTES))
                    quote_count += quoted * lines[-1].count('"')
                    if len(lines[-1]) == MAX_LINE_BYTES:
                        raise LimitExceededError(f"{self.file} has a line of over 16 MB, which is the limit.")
                chunk = "".join(lines) if character_count else "".join(lines).removeprefix("\ufeff")
                character_count += len(chunk)
                self.check_expansion(character_count)
                yield chunk, stored.tell() - position
                position = stored.tell()

    def _open_text(self, stream: IO[bytes]) -> io.TextIOWrapper:
        return io.TextIOWrapper(stream, self.options.encoding or "utf-8", newline="")


def is_storage_failure(error: Exception, *, is_local: bool) -> bool:
    """Whether the storage failed, so that a rerun may succeed, as opposed to the file being missing or corrupt.

    Parsers raise OSError without an errno. So does remote storage, where it counts as a failure.
    """
    if not isinstance(error, OSError) or isinstance(error, gzip.BadGzipFile) or is_path_error(error):
        return False
    return error.errno not in (None, errno.EINVAL) or not is_local


def translate_read_error(error: Exception, file: Location, problem: str, *, is_local: bool = False) -> Exception:
    """An InputError, or `error` itself if the storage failed. `is_local` says that a local copy of `file` was read."""
    if is_storage_failure(error, is_local=is_local or file.is_local):
        return error
    return InputError(f"{file} {problem} ({error!s:.200}).")


def _find_line_start(file: pa.NativeFile, offset: int) -> int:
    """The first offset from `offset` on at which a line starts, or else the end of the file."""
    while offset and (block := file.read_at(1 << 16, offset - 1)):
        if b"\n" in block:
            return offset + block.index(b"\n")
        offset += len(block)
    return min(offset, file.size())


def pad_columns(columns: dict[int, pa.Array], names: Sequence[str], row_count: int) -> pa.Table:
    """A table with all `names`, in which a column that was not read has no values."""
    return pa.table([columns.get(index, pa.nulls(row_count)) for index in range(len(names))], list(names))
