"""Content hashes of arrays, tables, settings and containers of them."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

import numpy as np
import pyarrow as pa


def compute_fingerprint(value: object) -> str:
    """A SHA-256 digest that is equal in every process for equal contents, and depends on values, names and types."""
    digest = hashlib.sha256()
    for chunk in _iterate_chunks(value):
        digest.update(len(chunk).to_bytes(8))
        digest.update(chunk)
    return digest.hexdigest()


def serialize_table(table: pa.Table) -> pa.Buffer:
    """An Arrow IPC stream that does not depend on how `table` is chunked."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return sink.getvalue()


def _iterate_chunks(value: object) -> Iterator[bytes | memoryview | pa.Buffer]:
    yield type(value).__qualname__.encode()
    if isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif isinstance(value, pa.Table):
        yield serialize_table(value)
    elif isinstance(value, pa.Array | pa.ChunkedArray):
        yield serialize_table(pa.table([value], [""]))
    elif isinstance(value, list | tuple):
        yield str(len(value)).encode()
        for item in value:
            yield from _iterate_chunks(item)
    elif isinstance(value, Mapping):
        yield from _iterate_chunks(sorted(value.items(), key=lambda item: repr(item[0])))
    elif is_dataclass(value):
        yield from _iterate_chunks([getattr(value, field.name) for field in fields(value)])
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _iterate_chunks(vars(value))
    else:
        yield repr(value).encode()
