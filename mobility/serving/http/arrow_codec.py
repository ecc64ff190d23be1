"""Arrow IPC bodies. The reader rejects streams that would expand far beyond their size on the wire."""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.serving.http.messages import HttpError
from mobility.tables.column_matching import Schema, match_columns
from mobility.tables.columns import Kind
from mobility.tables.options import ReadOptions
from mobility.tables.time_zones import get_time_zone

MAX_STRING_LENGTH = 256
_MAX_COLUMN_COUNT = 200
_MAX_STRING_BYTES = 4 * MAX_STRING_LENGTH
_VIEW_TYPES = (pa.string_view(), pa.binary_view())
# Field slots in the flatbuffer tables of Arrow's Message.fbs.
_MESSAGE_HEADER_SLOT, _DICTIONARY_DATA_SLOT, _BATCH_COMPRESSION_SLOT = 2, 1, 3


def check_table_size(origin: str, row_count: int, column_count: int, max_rows: int) -> None:
    for count, limit, unit in ((row_count, max_rows, "rows"), (column_count, _MAX_COLUMN_COUNT, "columns")):
        if count > limit:
            raise HttpError("TooBig", f"{origin} has {count} {unit}, and the limit is {limit}.", 413)


def read_stream(source: pa.BufferReader, schema: Schema, options: ReadOptions, origin: str, max_rows: int) -> pa.Table:
    """Reads the next stream of `source`, without its unused nested columns. Raises HttpError or InputError."""
    try:
        start = source.tell()
        if any(map(_is_compressed, pa.ipc.MessageReader.open_stream(source))):
            raise HttpError("InvalidBody", "The Arrow stream is compressed. Send it without compression.")
        source.seek(start)
        table = pa.ipc.open_stream(source).read_all()
        check_table_size(origin, table.num_rows, table.num_columns, max_rows)
        layout = match_columns(schema, tuple(table.schema.names), origin, options)
        list_names = {layout[name] for name in layout if schema.columns.get(name) in (Kind.ID_LIST, Kind.TIME_LIST)}
        is_readable = [
            _is_scalar_type(field.type) or (field.name in list_names and _is_flat_list_type(field.type))
            for field in table.schema
        ]
        for field, can_read in zip(table.schema, is_readable, strict=True):
            if field.name in layout.values() and not can_read:
                raise HttpError(
                    "InvalidBody",
                    f"`{field.name}` must have a scalar type or be a plain list of ids or times, not {field.type}.",
                )
        table = table.select(np.flatnonzero(is_readable).tolist())
        table.validate(full=True)
        for field, column in zip(table.schema, table.columns, strict=True):
            # Validates the zone in the field's metadata.
            ReadOptions(zone=get_time_zone(pa.schema([field]), field.name) if field.metadata else None)
            if max(map(_get_max_shared_value_bytes, column.chunks), default=0) > _MAX_STRING_BYTES:
                raise HttpError("InvalidBody", f"`{field.name}` has a value of over {MAX_STRING_LENGTH} characters.")
    except (pa.ArrowException, OSError, struct.error, UnicodeError) as error:
        raise HttpError("InvalidBody", f"The body is not an Arrow IPC stream: {error}") from None
    # GeoParquet metadata would pass a client's text to PROJ, which can name files.
    return table.replace_schema_metadata(None)


def write_stream(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def _is_scalar_type(data_type: pa.DataType) -> bool:
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return not value_type.num_fields and not isinstance(value_type, pa.BaseExtensionType)


def _is_flat_list_type(data_type: pa.DataType) -> bool:
    """Whether it is a list whose every item takes bytes on the wire."""
    if not pa.types.is_list(data_type) and not pa.types.is_large_list(data_type):
        return False
    item_checks = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_timestamp,
        pa.types.is_string,
        pa.types.is_large_string,
    )
    return any(check(data_type.value_type) for check in item_checks)


def _get_max_shared_value_bytes(chunk: pa.Array) -> int:
    """Dictionary and view arrays can reference one long value from every row. Returns 0 for other types."""
    if chunk.type in _VIEW_TYPES:
        return int(np.frombuffer(chunk.buffers()[1] or b"", np.int32, 4 * len(chunk))[::4].max(initial=0))
    if not pa.types.is_dictionary(chunk.type):
        return 0
    values = chunk.dictionary
    if pa.types.is_primitive(values.type) or pa.types.is_null(values.type):
        return 0
    if values.type in _VIEW_TYPES:
        return _get_max_shared_value_bytes(values)
    return pc.max(pc.binary_length(values)).as_py() or 0


def _is_compressed(message: pa.Message) -> bool:
    """pyarrow does not expose this, and would decompress the buffers before their size could be checked."""
    if message.type not in ("record batch", "dictionary"):
        return False
    metadata = message.metadata.to_pybytes()
    batch = _find_child_table(metadata, struct.unpack_from("<I", metadata)[0], _MESSAGE_HEADER_SLOT)
    if message.type == "dictionary":
        batch = _find_child_table(metadata, batch, _DICTIONARY_DATA_SLOT)
    # Before metadata version 5, the codec was named in the message's custom metadata.
    return _find_child_table(metadata, batch, _BATCH_COMPRESSION_SLOT) > 0 or b"experimental_compression" in metadata


def _find_child_table(flatbuffer: bytes, table: int, slot: int) -> int:
    """Returns the byte offset of the table that `slot` of `table` references, or 0 if the slot is empty."""
    vtable = table - struct.unpack_from("<i", flatbuffer, table)[0]
    entry = 4 + 2 * slot
    if entry >= struct.unpack_from("<H", flatbuffer, vtable)[0]:
        return 0
    offset = struct.unpack_from("<H", flatbuffer, vtable + entry)[0]
    return offset and table + offset + struct.unpack_from("<I", flatbuffer, table + offset)[0]
