"""The formats of result files. Any process can encode a table as a chunk, and one process appends the chunks."""

from collections.abc import Callable
from typing import IO, Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import shapely

from mobility.errors import OutputError
from mobility.kernels.arrays import ObjectArray
from mobility.tables.columns import build_list_column, flatten_lists
from mobility.tables.json_rows import to_geojson, to_json, to_json_rows
from mobility.tables.parquet_concatenation import ParquetConcatenator, encode_parquet

# Gives each row of a table its shapely geometry, or None.
GeometryBuilder = Callable[[pa.Table], ObjectArray]
# Without a `crs`, GeoParquet means WGS84 longitude and latitude.
_GEOPARQUET_METADATA = {
    "version": "1.1.0",
    "primary_column": "geometry",
    "columns": {"geometry": {"encoding": "WKB", "geometry_types": []}},
}


class ChunkWriter(Protocol):
    def append(self, chunk: Any, /) -> None: ...

    def finish(self) -> None: ...


class FileFormat(NamedTuple):
    encode: Callable[[GeometryBuilder | None, pa.Table], Any]
    create_writer: Callable[[IO[bytes]], ChunkWriter]


def add_geometry(table: pa.Table, shapes: GeometryBuilder | None) -> pa.Table:
    """With `shapes`, the table gets GeoParquet's column and metadata."""
    if shapes is None:
        return table
    table = table.append_column("geometry", pa.array(shapely.to_wkb(shapes(table)), pa.binary()))
    return table.replace_schema_metadata({"geo": to_json(_GEOPARQUET_METADATA)})


def _encode_geoparquet(shapes: GeometryBuilder | None, table: pa.Table) -> pa.Buffer:
    return encode_parquet(add_geometry(table, shapes))


def _encode_csv(_: GeometryBuilder | None, table: pa.Table) -> tuple[pa.Buffer, pa.Buffer]:
    """The header and the rows."""
    table, header, rows = _format_for_csv(table), pa.BufferOutputStream(), pa.BufferOutputStream()
    pyarrow.csv.write_csv(table.schema.empty_table(), header)
    pyarrow.csv.write_csv(table, rows, pyarrow.csv.WriteOptions(include_header=False))
    return header.getvalue(), rows.getvalue()


class _CsvWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def append(self, chunk: tuple[pa.Buffer, pa.Buffer]) -> None:
        self._file.writelines(chunk[1:] if self._file.tell() else chunk)

    def finish(self) -> None:
        pass


def _format_for_csv(table: pa.Table) -> pa.Table:
    """Lists become JSON, and text that a spreadsheet would run as a formula gets a leading apostrophe."""
    columns = []
    for column in table.columns:
        if pa.types.is_list(column.type):
            column = _format_json_lists(column)
        elif column.type == pa.string():
            guarded = pc.replace_substring_regex(column, r"^([=+@\t\r-])", r"'\1")
            column = pc.if_else(pc.match_substring_regex(column, r"^-\d+$"), column, guarded)
        columns.append(column)
    return pa.table(columns, table.column_names)


def _format_json_lists(column: pa.ChunkedArray) -> pa.Array:
    offsets, values = flatten_lists(column.combine_chunks())
    text = values.cast(pa.string())
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        text = pc.binary_join_element_wise('"', pc.replace_substring_regex(text, r'(["\\])', r"\\\1"), '"', "")
    items = pc.binary_join(build_list_column(offsets, text.fill_null("null")), ",")
    return pc.binary_join_element_wise("[", items, "]", "")


def _encode_geojson(shapes: GeometryBuilder | None, table: pa.Table) -> pa.Buffer:
    if shapes is None:
        raise OutputError("These results have no geometry. Write them as .csv or .parquet.")
    features = (
        to_json({"type": "Feature", "geometry": geometry, "properties": row})
        for row, geometry in zip(to_json_rows(table), to_geojson(shapes(table)), strict=True)
    )
    return pa.py_buffer(b",\n".join(features))


class _GeoJsonWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._separator = file, b"\n"
        file.write(b'{"type": "FeatureCollection", "features": [')

    def append(self, features: pa.Buffer) -> None:
        if features.size:
            self._file.writelines([self._separator, features])
            self._separator = b",\n"

    def finish(self) -> None:
        self._file.write(b"\n]}\n")


FILE_FORMATS = {
    ".parquet": FileFormat(_encode_geoparquet, ParquetConcatenator),
    ".csv": FileFormat(_encode_csv, _CsvWriter),
    ".geojson": FileFormat(_encode_geojson, _GeoJsonWriter),
}
