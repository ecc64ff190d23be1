"""Reads a request whose body is a CSV or GPX file, with the reader of the commands."""

from pathlib import Path
from tempfile import TemporaryDirectory

from mobility.errors import InputError
from mobility.serving.http.arrow_codec import check_table_size
from mobility.serving.http.messages import FILE_SUFFIXES, ApiRequest, HttpError
from mobility.serving.http.table_requests import ParsedRequest, TableOptions, TableParser
from mobility.serving.settings import RequestLimits
from mobility.storage.locations import Location
from mobility.tables.options import attach_options
from mobility.tables.source import Source

_FILE_STEM = "trace"
_MAX_LISTED_ROWS = 1000


def parse_file_upload[Options: TableOptions](
    parser: TableParser[Options], request: ApiRequest, limits: RequestLimits
) -> ParsedRequest[Options]:
    """The index of an error is that of the file's data row. Raises HttpError or InputError."""
    options = parser.parse_options(request.query_values)
    # The reader recognises Parquet by its content, and a small Parquet file can expand to any size.
    if request.body.startswith(b"PAR1"):
        raise HttpError("InvalidBody", "The file is Parquet. Send CSV, GPX, JSON or an Arrow stream.")
    with TemporaryDirectory() as directory:
        path = Path(directory, _FILE_STEM + FILE_SUFFIXES[request.content_type])
        path.write_bytes(request.body)
        try:
            source = Source.open(
                attach_options(Location.from_path(path), options.read_options), parser.schema, whole_files=True
            )
            table = source.read()
        except InputError as error:
            raise type(error)(str(error).replace(str(path), "The file")) from None
    check_table_size("The file", table.num_rows, 0, getattr(limits, parser.items_key))
    errors = {
        row["row"] - 1: f"`{row['column']}`: " * bool(row["column"]) + f"{row['value'] or ''!r} {row['reason']}"
        for row in source.bad_rows[:_MAX_LISTED_ROWS].to_pylist()
    }
    return ParsedRequest(options, table, errors, response_fields={"bad_row_count": source.bad_row_count})
