"""The stored model format: a JSON manifest, arrays as safetensors files, and tables as Parquet files."""

import hashlib
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from mobility.errors import ModelFormatError
from mobility.storage.locations import Location, PathLike
from mobility.storage.tensor_files import NamedArrays, read_tensors

MANIFEST_NAME = "manifest.json"
FORMAT_VERSION = 5
_CHECKSUM_KEY = "manifest_sha256"
_CONTENT_HASH_LENGTH = 12
_READER_THREAD_COUNT = 4


@dataclass(frozen=True)
class ModelFiles:
    """A stored model. `manifest` includes the model's `kind`. Each entry of `arrays` and `tables` is one file."""

    manifest: dict[str, Any]
    arrays: dict[str, NamedArrays]
    tables: dict[str, pa.Table]

    def write(self, directory: Path) -> None:
        """Writes the files to an empty local directory, such as an output's staging directory."""
        checksums = {}
        for stem, extension, content in self._serialize_files():
            checksum = hashlib.sha256(content).hexdigest()
            # Content-addressed names let the old and the new files coexist until the manifest is replaced.
            name = f"{stem}.{checksum[:_CONTENT_HASH_LENGTH]}.{extension}"
            checksums[name] = checksum
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(content)
        manifest = {**self.manifest, "format_version": FORMAT_VERSION, "sha256": checksums}
        manifest[_CHECKSUM_KEY] = _compute_manifest_checksum(manifest)
        (directory / MANIFEST_NAME).write_text(json.dumps(manifest, indent=1, allow_nan=False))

    @classmethod
    def read(cls, path: PathLike, kind: str, prefix: str = "") -> ModelFiles:
        """Reads the manifest and the files whose names start with `prefix`.

        Raises ModelFormatError unless `path` is an intact model of `kind`, in this format version or an earlier one.
        """
        directory = Location.from_path(path)
        manifest, all_checksums = _read_manifest(directory, kind)
        checksums = {name: checksum for name, checksum in all_checksums.items() if name.startswith(prefix)}
        model_files = cls(manifest, {}, {})
        with ThreadPoolExecutor(_READER_THREAD_COUNT) as executor:
            parsed_files = executor.map(
                _read_verified_file, (directory / name for name in checksums), checksums.values()
            )
            for name, parsed in zip(checksums, parsed_files, strict=True):
                (model_files.arrays if isinstance(parsed, dict) else model_files.tables)[name.partition(".")[0]] = (
                    parsed
                )
        return model_files

    def _serialize_files(self) -> Iterator[tuple[str, str, bytes | pa.Buffer]]:
        """Yields the stem, the extension and the content of each file."""
        for stem, arrays in self.arrays.items():
            contiguous_arrays = {key: np.require(array, requirements="C") for key, array in arrays.items()}
            yield stem, "safetensors", safetensors.numpy.save(contiguous_arrays)
        for stem, table in self.tables.items():
            sink = pa.BufferOutputStream()
            pq.write_table(table, sink)
            yield stem, "parquet", sink.getvalue()


def is_model_directory(path: PathLike) -> bool:
    return (Location.from_path(path) / MANIFEST_NAME).is_file


def remove_content_hash(file_name: str) -> str:
    """Maps `weights.0123456789ab.safetensors` to `weights.safetensors`, which is the same for every model."""
    return re.sub(rf"\.[0-9a-f]{{{_CONTENT_HASH_LENGTH}}}(?=\.\w+$)", "", file_name)


def _read_manifest(directory: Location, kind: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the verified manifest without its checksums, and the SHA-256 checksum of each file."""
    content = (directory / MANIFEST_NAME).read_bytes_if_exists()
    if content is None:
        raise ModelFormatError(
            f"{directory} is not a model: it has no {MANIFEST_NAME}. Give the directory that training wrote."
        )
    try:
        manifest = json.loads(content)
        if (actual_kind := manifest["kind"]) != kind:
            raise ModelFormatError(f"{directory} is a {actual_kind} model, but a {kind} model is required.")
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise ModelFormatError(
                f"{directory} has format {version}, but this release reads formats up to {FORMAT_VERSION}. "
                "Upgrade Mobility."
            )
        # Format 1 has no manifest checksum.
        has_checksum = version > 1 or _CHECKSUM_KEY in manifest
        if has_checksum and manifest.pop(_CHECKSUM_KEY) != _compute_manifest_checksum(manifest):
            raise ValueError("manifest checksum mismatch")
        return manifest, dict(manifest.pop("sha256"))
    except ModelFormatError:
        raise
    except ValueError, KeyError, TypeError:
        raise ModelFormatError(
            f"{directory / MANIFEST_NAME} is corrupt or was altered. Copy the model again."
        ) from None


def _read_verified_file(file: Location, expected_checksum: str) -> NamedArrays | pa.Table:
    if not file.is_file:
        raise ModelFormatError(f"{file} is missing from the model. Copy the model again.")
    if file.name.endswith(".safetensors"):
        with suppress(ValueError):
            arrays, checksum = read_tensors(file)
            if checksum == expected_checksum:
                return arrays
    elif hashlib.sha256(content := file.read_bytes()).hexdigest() == expected_checksum:
        return pq.ParquetFile(pa.BufferReader(content)).read()
    raise ModelFormatError(f"{file} is truncated or altered: its SHA-256 checksum differs. Copy the model again.")


def _compute_manifest_checksum(manifest: dict[str, Any]) -> str:
    """The manifest has a checksum too, because its settings affect predictions."""
    # The round trip converts keys to strings, so that they sort as they will when the manifest is read.
    return hashlib.sha256(json.dumps(json.loads(json.dumps(manifest)), sort_keys=True).encode()).hexdigest()
