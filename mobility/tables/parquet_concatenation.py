"""Concatenates Parquet files without decoding their pages, which pyarrow cannot do.

The pages are copied, and the file offsets in each footer are shifted. A footer is a `FileMetaData` of parquet.thrift,
in Thrift's compact protocol.
"""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

_MAGIC, _LENGTH_BYTES = b"PAR1", 4
# The field ids that lead to each file offset: FileMetaData.row_groups, RowGroup.columns, ColumnChunk.meta_data.
_OFFSET_FIELDS = frozenset({(4, 5), (4, 1, 2), (4, 1, 3, 9), (4, 1, 3, 10), (4, 1, 3, 11)})
# The compact protocol's type codes. A struct's booleans are in their field headers. Parquet uses no maps or sets.
_TRUE, _FALSE, _BYTE, _INT16, _INT32, _INT64, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12


def encode_parquet(table: pa.Table) -> pa.Buffer:
    """A file for `ParquetConcatenator`. It has no page index, whose offsets lie outside the footer."""
    sink = pa.BufferOutputStream()
    # Routes share roads, and Zstandard finds the repeated coordinates: a third of Snappy's size, in the same time.
    pq.write_table(table, sink, compression="zstd", compression_level=3, write_page_index=False)
    return sink.getvalue()


class ParquetConcatenator:
    """Appends one or more results of `encode_parquet`, with one schema, to an empty file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._footers = file, list[pq.FileMetaData]()
        file.write(_MAGIC)

    def append(self, content: pa.Buffer) -> None:
        footer_end = len(content) - len(_MAGIC) - _LENGTH_BYTES
        footer_start = footer_end - int.from_bytes(content[footer_end : -len(_MAGIC)].to_pybytes(), "little")
        footer = _shift_offsets(content[footer_start:footer_end].to_pybytes(), self._file.tell() - len(_MAGIC))
        metadata_file = _MAGIC + footer + len(footer).to_bytes(_LENGTH_BYTES, "little") + _MAGIC
        self._footers.append(pq.read_metadata(pa.BufferReader(metadata_file)))
        self._file.write(content[len(_MAGIC) : footer_start])

    def finish(self) -> None:
        (metadata, *other_footers), sink = self._footers, pa.BufferOutputStream()
        for footer in other_footers:
            metadata.append_row_groups(footer)
        metadata.write_metadata_file(sink)
        self._file.write(sink.getvalue()[len(_MAGIC) :])


def _shift_offsets(footer: bytes, shift: int) -> bytes:
    reader, shifted, copied_end = _ThriftReader(footer), bytearray(), 0
    for start, zigzag in reader.find_offsets(_STRUCT, ()):
        # An offset of 0 stands for none. Zigzag encoding doubles a non-negative integer.
        shifted += footer[copied_end:start] + _encode_varint(zigzag and zigzag + 2 * shift)
        copied_end = reader.position
    return bytes(shifted + footer[copied_end:])


def _encode_varint(value: int) -> bytes:
    groups = [value >> bit & 0x7F for bit in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


class _ThriftReader:
    def __init__(self, content: bytes) -> None:
        self._content, self.position = content, 0

    def find_offsets(self, type_code: int, field_ids: tuple[int, ...]) -> Iterator[tuple[int, int]]:
        """Reads one value. Yields the start and the zigzag code of each file offset in it, just after reading it."""
        if type_code in (_INT16, _INT32, _INT64):
            start, value = self.position, self._read_varint()
            if field_ids in _OFFSET_FIELDS:
                yield start, value
        elif type_code == _STRUCT:
            field_id = 0
            while header := self._read_byte():
                field_id = field_id + (header >> 4) if header >> 4 else self._read_varint() // 2
                if header & 0xF not in (_TRUE, _FALSE):
                    yield from self.find_offsets(header & 0xF, (*field_ids, field_id))
        elif type_code == _LIST:
            length, item_type_code = divmod(self._read_byte(), 16)
            for _ in range(self._read_varint() if length == 15 else length):
                yield from self.find_offsets(item_type_code, field_ids)
        else:
            size = (
                self._read_varint() if type_code == _BINARY else {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[type_code]
            )
            self.position += size

    def _read_byte(self) -> int:
        self.position += 1
        return self._content[self.position - 1]

    def _read_varint(self) -> int:
        value = bit = 0
        while (byte := self._read_byte()) & 0x80:
            value, bit = value | (byte & 0x7F) << bit, bit + 7
        return value | byte << bit
