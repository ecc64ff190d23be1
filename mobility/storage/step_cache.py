"""Caches the results of a run's finished steps, so that a restarted run can skip them.

An entry's key is a hash of the step's inputs and of this package's source code, so entries never become stale. Other
users may be able to write to the storage, so entries are MessagePack, not pickle: decoding constructs only the type
that the caller names.

An entry is a SHA-256 checksum followed by the LZ4-compressed message.
"""

import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from mobility.storage.fingerprints import compute_fingerprint, serialize_table
from mobility.storage.locations import Location

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# MessagePack extension type codes.
_ARRAY_CODE, _TABLE_CODE = 1, 2


@dataclass(frozen=True)
class StepCache:
    """The step cache of one output."""

    directory: Location

    def get_entry_location(self, inputs: object) -> Location:
        """The location of the entry for `inputs`."""
        return self.directory / compute_fingerprint([_compute_source_digest(), inputs])

    def get_or_compute[Result](
        self, result_type: type[Result], inputs: object, compute: Callable[[], Result]
    ) -> Result:
        """Returns the cached result, or computes and caches it. `compute` must depend only on `inputs`."""
        return self.load_or_compute(result_type, inputs, compute)[0]

    def load_or_compute[Result](
        self, result_type: type[Result], inputs: object, compute: Callable[[], Result]
    ) -> tuple[Result, bool]:
        """As `get_or_compute`, and also returns whether it was a cache hit."""
        entry = self.get_entry_location(inputs)
        if (content := _read_entry(entry)) is not None:
            with suppress(ValueError):
                return decode_result(result_type, content), True
        result = compute()
        entry.write_bytes(encode_result(result))
        return result, False


def encode_result(result: object) -> bytes:
    """`result` consists of numeric arrays, Arrow tables and the types that msgspec supports."""
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "lz4") as stream:
        stream.write(msgspec.msgpack.encode(result, enc_hook=_encode_extension))
    payload = sink.getvalue()
    return b"".join([hashlib.sha256(payload).digest(), payload])


def decode_result[Result](result_type: type[Result], content: bytes) -> Result:
    """Decodes an entry. Raises ValueError if it does not match the annotations of `result_type`."""
    message = pa.CompressedInputStream(pa.py_buffer(content)[_CHECKSUM_BYTES:], "lz4").read()
    return msgspec.msgpack.decode(message, type=result_type, ext_hook=_decode_extension, dec_hook=_convert_field)


def _read_entry(entry: Location) -> bytes | None:
    """Returns None if the entry is missing or corrupt."""
    content = entry.read_bytes_if_exists() or b""
    checksum = hashlib.sha256(memoryview(content)[_CHECKSUM_BYTES:]).digest()
    return content if checksum == content[:_CHECKSUM_BYTES] else None


def _encode_extension(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        return msgspec.msgpack.Ext(_ARRAY_CODE, buffer.getbuffer())
    if isinstance(value, pa.Table):
        return msgspec.msgpack.Ext(_TABLE_CODE, memoryview(serialize_table(value)))
    raise TypeError(f"The step cache cannot store a value of type {type(value).__name__}.")


def _decode_extension(code: int, data: memoryview) -> np.ndarray | pa.Table:
    if code == _ARRAY_CODE:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    # The copy aligns the table's buffers.
    table = pa.ipc.open_stream(bytes(data)).read_all()
    table.validate(full=True)
    return table


def _convert_field(field_type: type, value: object) -> object:
    """A NumPy scalar in a field that is annotated as an array was encoded as a Python number."""
    return np.asarray(value) if isinstance(value, int | float) else value


@cache
def _compute_source_digest() -> str:
    source_files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, source_files))).hexdigest()
