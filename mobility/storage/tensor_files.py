"""Reads a safetensors file directly into the aligned arrays that kernels use.

Loading through the safetensors library holds three copies of a file, and more than doubles a large model's load time.
"""

import hashlib
import json

import numpy as np

from mobility.kernels.arrays import allocate_aligned_zeros
from mobility.storage.locations import Location
from mobility.storage.retries import retry_storage_errors

# The arrays of one file, each with its own dtype.
type NamedArrays = dict[str, np.ndarray]


@retry_storage_errors
def read_tensors(file: Location) -> tuple[NamedArrays, str]:
    """Returns the arrays and the file's SHA-256 checksum. Raises ValueError if the file is truncated or malformed."""
    arrays = {}
    with file.filesystem.open_input_file(file.path) as stream:
        header_size_bytes = stream.read(8)
        header = stream.read(min(int.from_bytes(header_size_bytes, "little"), stream.size()))
        digest = hashlib.sha256(header_size_bytes + header)
        try:
            for name, entry in sorted(json.loads(header).items(), key=lambda item: item[1]["data_offsets"]):
                arrays[name] = allocate_aligned_zeros(entry["shape"], _parse_dtype(entry["dtype"]))
                buffer = arrays[name].reshape(-1).view(np.uint8)
                if len(buffer) and stream.readinto(buffer) < len(buffer):
                    raise ValueError(f"{file} ends inside the array {name!r}")
                digest.update(buffer.data)
        except (AttributeError, LookupError, MemoryError, TypeError) as error:
            raise ValueError(f"{file} has an invalid safetensors header") from error
        # Trailing data must change the checksum.
        digest.update(stream.read(1))
    return arrays, digest.hexdigest()


def _parse_dtype(code: str) -> np.dtype:
    """`code` is a safetensors type name, such as BOOL, F32, I64 or U8."""
    return np.dtype("?" if code == "BOOL" else f"<{code[0].lower()}{int(code[1:]) // 8}")
