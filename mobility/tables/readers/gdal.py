"""Reads GPX, GeoJSON, GeoPackage, shapefiles and spreadsheets with GDAL."""

import mmap
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyogrio
from pyogrio.errors import DataLayerError, DataSourceError

from mobility.errors import InputError
from mobility.tables.columns import combine_chunks
from mobility.tables.readers.delimited import HEAD_ROWS, find_header, mark_data_rows, trim_cells
from mobility.tables.readers.splits import BATCH_ROWS, FileSplit, pad_columns, translate_read_error
from mobility.tables.validation import Batch

# GDAL does not report its position in a file. This only affects the estimate of a large input's row count.
_ASSUMED_STORED_RATIO = 2


def read_gpx(split: FileSplit) -> Iterator[Batch]:
    """The first track or route is the trip `label`, the next `label-2`, and so on. Waypoints are ignored."""
    with split.open_local_copy(".gpx") as path:
        if not split.schema.is_gps:
            raise InputError(f"{split.file} is GPX, which cannot hold {split.schema.name}. Give a table.")
        if not _search_file(path, rb"\A[^<]*(<\?.*?>\s*|<!--[\s\S]*?-->\s*)*+<gpx\b"):
            raise InputError(f"{split.file} is not a GPX file: expected <gpx> as its first element, and no DOCTYPE.")
        first_number = 1
        # Each layer costs a pass over the file.
        for kind in ["track", "route"] if _search_file(path, b"<rtept") else ["track"]:
            numbers = np.zeros(1, int)
            for batch in _read_layer(split, str(path), layer=f"{kind}_points", columns=[f"{kind}_fid", "time"]):
                numbers = batch.table[f"{kind}_fid"].to_numpy() + first_number
                distinct, indices = np.unique(numbers, return_inverse=True)
                ids = pa.array([split.label + (f"-{number}" if number > 1 else "") for number in distinct], pa.string())
                yield batch._replace(
                    table=batch.table.drop_columns(f"{kind}_fid").add_column(0, "trip_id", ids.take(indices))
                )
            first_number = numbers.max(initial=0) + 1


def read_geojson(split: FileSplit, driver: str) -> Iterator[Batch]:
    with split.open_local_copy(".geojson", decode=split.options.encoding is not None) as path:
        if _search_file(path, rb'"crs"\s*:\s*\{[^}]*"(href|url)"'):
            raise InputError(f"{split.file} links to its CRS by a URL, which is not fetched. Name the CRS instead.")
        options = {"DATE_AS_STRING": "YES", "FLATTEN_NESTED_ATTRIBUTES": "YES"}
        yield from _read_layer(split, f"{driver}:{path}", return_fids=True, **options)


def read_geopackage(split: FileSplit) -> Iterator[Batch]:
    with split.open_local_copy(".gpkg") as path:
        yield from _read_layer(split, f"GPKG:{path}", layer=_select_layer(split, f"GPKG:{path}"))


def read_shapefile(split: FileSplit) -> Iterator[Batch]:
    with split.open_local_copy(".shp") as path:
        if split.suffix == ".zip":
            with split.open_bytes() as (_, stored), zipfile.ZipFile(stored) as archive:
                for name in split.list_archive(archive):
                    path.with_suffix(Path(name).suffix.lower()).write_bytes(archive.read(name))
        for suffix in (".shx", ".dbf", ".prj", ".cpg") if split.suffix == ".shp" else ():
            part = split.file.parent / (
                split.file.name[:-4] + (suffix if split.file.name[-1] == "p" else suffix.upper())
            )
            if part.is_file:
                path.with_suffix(suffix).write_bytes(part.read_bytes())
        # Without a declared encoding, GDAL would assume Latin-1.
        encoding = split.options.encoding or (None if path.with_suffix(".cpg").exists() else "utf-8")
        yield from _read_layer(split, str(path), encoding=encoding)


def read_spreadsheet(split: FileSplit) -> Iterator[Batch]:
    """Cells are read as text, and the header is found as in CSV."""
    with split.open_local_copy(".xlsx") as path, _translate_errors(split):
        with zipfile.ZipFile(path) as archive:
            split.check_expansion(sum(member.file_size for member in archive.infolist()))
        layer = _select_layer(split, f"XLSX:{path}")
        batches = _read_layer(split, f"XLSX:{path}", layer=layer, HEADERS="DISABLE", FIELD_TYPES="STRING")
        first = next(batches)
        rows = [[cell or "" for cell in row.values()] for row in first.table[:HEAD_ROWS].to_pylist()]
        _, first_row, names = find_header(rows or [[]], split)
        for batch in chain([first._replace(table=first.table[first_row:])], batches):
            columns = dict(
                enumerate(trim_cells(combine_chunks(column)) for column in batch.table.columns[: len(names)])
            )
            table = pad_columns(columns, names, batch.table.num_rows).filter(mark_data_rows(columns, names, split))
            yield batch._replace(table=table, untyped_columns=frozenset(names))


def _search_file(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as file:
        return path.stat().st_size > 0 and bool(
            re.search(pattern, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        )


@contextmanager
def _translate_errors(split: FileSplit) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(f"{split.file} has text that is not UTF-8. Give its --encoding.") from None
    except (DataLayerError, DataSourceError, pa.ArrowException, OSError, zipfile.BadZipFile) as error:
        problem = "needs its --encoding" if "UTF8" in str(error) else "cannot be read, and may be truncated or corrupt"
        raise translate_read_error(error, split.file, problem, is_local=True) from None


def _select_layer(split: FileSplit, path: str) -> str:
    with _translate_errors(split):
        layers = [name for name, _ in pyogrio.list_layers(path)]
    if split.options.layer in layers or (split.options.layer is None and len(layers) == 1):
        return split.options.layer or layers[0]
    raise InputError(f"{split.file} has the layers or sheets {', '.join(layers)}. Choose one with --layer.")


def _read_layer(split: FileSplit, path: str, **options: Any) -> Iterator[Batch]:
    """At least one batch, whose `geometry` column has its CRS in GeoParquet's metadata."""
    with _translate_errors(split), ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):
            layer = pyogrio.open_arrow(
                path, batch_size=BATCH_ROWS, use_pyarrow=True, datetime_as_string=True, **options
            )
            info, reader = stack.enter_context(layer)
        renamed = {info["geometry_name"] or "wkb_geometry": "geometry"}
        metadata, row_count = {"geo": orjson.dumps({"columns": {"geometry": {"crs": info["crs"]}}})}, 0
        for batch in chain(reader, [None]):
            if batch is None and row_count:
                break
            table = reader.schema.empty_table() if batch is None else pa.table(batch)
            table.validate(full=True)
            table = table.rename_columns([renamed.get(name, name) for name in table.column_names])
            if "OGC_FID" in table.column_names:
                # GDAL numbers features from 0 unless they have integer ids of their own.
                has_ids = pc.any(pc.not_equal(table["OGC_FID"], row_count + np.arange(table.num_rows))).as_py()
                table = (
                    table.append_column("id", table["OGC_FID"]) if has_ids and "id" not in table.column_names else table
                )
                table = table.drop_columns("OGC_FID")
            row_count += table.num_rows
            yield Batch(table.replace_schema_metadata(metadata), size_bytes=_ASSUMED_STORED_RATIO * table.nbytes)
