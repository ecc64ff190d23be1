"""Vectorised WKB for line strings. A shapely object for each edge would take most of the time of reading a network."""

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged, compute_offsets, concatenate_ranges

_HEADER = np.dtype([("little_endian", "u1"), ("geometry_type", "<u4"), ("point_count", "<u4")])
_LINE_STRING = 2
_POINT_BYTES = 16


def list_line_rows(starts: IntArray, ends: IntArray) -> Ragged:
    """For each pair, the rows `start ..= end`, descending if `end < start`."""
    sizes = np.abs(ends - starts) + 1
    steps: IntArray = np.sign(ends - starts).repeat(sizes)
    rows: IntArray = starts.repeat(sizes) + steps * concatenate_ranges(np.zeros_like(sizes), sizes)
    return Ragged(compute_offsets(sizes), rows)


def encode_lines(points: FloatArray, starts: IntArray, ends: IntArray) -> pa.Array:
    """For each pair, the line through the rows `start ..= end` of `points`, reversed if `end < start`."""
    lines = list_line_rows(starts, ends)
    sizes, rows = lines.sizes, lines.values
    headers = np.zeros(len(sizes), _HEADER)
    headers["little_endian"], headers["geometry_type"], headers["point_count"] = 1, _LINE_STRING, sizes
    offsets = compute_offsets(_HEADER.itemsize + _POINT_BYTES * sizes)
    content, is_header = np.empty(offsets[-1], np.uint8), _mark_header_bytes(sizes)
    content[is_header], content[~is_header] = headers.view(np.uint8), points[rows].astype("<f8").view(np.uint8).ravel()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(sizes), buffers).cast(pa.binary())


def decode_lines(wkb: pa.Array) -> Ragged[np.floating] | None:
    """The points of each line, or None unless every value is null or a little-endian, two-dimensional line string."""
    offsets = np.frombuffer(wkb.buffers()[1], np.int32)[wkb.offset : wkb.offset + len(wkb) + 1]
    is_valid, byte_counts = wkb.is_valid().to_numpy(zero_copy_only=False), np.diff(offsets)
    sizes, remainders = np.divmod(byte_counts[is_valid] - _HEADER.itemsize, _POINT_BYTES)
    if not is_valid.any() or byte_counts[~is_valid].any() or remainders.any() or (sizes < 2).any():
        return None
    content, is_header = np.frombuffer(wkb.buffers()[2], np.uint8)[offsets[0] : offsets[-1]], _mark_header_bytes(sizes)
    headers = content[is_header].view(_HEADER)
    is_line = (headers["little_endian"] == 1) & (headers["geometry_type"] == _LINE_STRING)
    if not (is_line & (headers["point_count"] == sizes)).all():
        return None
    return Ragged(compute_offsets(byte_counts // _POINT_BYTES), content[~is_header].view("<f8").reshape(-1, 2))


def _mark_header_bytes(sizes: IntArray) -> BoolArray:
    byte_counts = np.column_stack([np.full(len(sizes), _HEADER.itemsize), _POINT_BYTES * sizes])
    return np.tile([True, False], len(sizes)).repeat(byte_counts.ravel())
