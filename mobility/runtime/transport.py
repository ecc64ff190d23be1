"""Carries any picklable result in a Ray Data block, which must be a table, without copying its large buffers again."""

import pickle
from typing import Any

import pyarrow as pa

# Arrow's alignment, which also suits numpy and numba.
_ALIGNMENT_BYTES = 64


def pack_result(result: object) -> pa.Table:
    """A table of one row: the pickle, its out-of-band buffers concatenated, and their sizes."""
    buffers, sink = list[pickle.PickleBuffer](), pa.BufferOutputStream()
    header = pickle.dumps(result, protocol=5, buffer_callback=buffers.append)
    sizes = [buffer.raw().nbytes for buffer in buffers]
    for buffer, size in zip(buffers, sizes, strict=True):
        sink.writelines([buffer.raw(), bytes(-size % _ALIGNMENT_BYTES)])
    content = sink.getvalue()
    offsets = pa.array([0, content.size], pa.int64()).buffers()[1]
    return pa.table(
        {
            "header": pa.array([header], pa.large_binary()),
            "buffers": pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, content]),
            "sizes": pa.array([sizes], pa.list_(pa.int64())),
        }
    )


def unpack_results(block: pa.Table) -> list[Any]:
    """The result in each row. Its arrays are read-only views of `block`."""
    results = []
    for header, content, sizes in zip(*block.columns, strict=True):
        buffers, start = [], 0
        for size in sizes.as_py():
            buffers.append(memoryview(content.as_buffer().slice(start, size)).toreadonly())
            start += size + -size % _ALIGNMENT_BYTES
        results.append(pickle.loads(header.as_buffer(), buffers=buffers))
    return results
