"""Lists an input's files as splits, and selects each split's reader by the file's suffix."""

import os
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import PurePosixPath

import pyarrow as pa

from mobility.errors import InputError
from mobility.storage.locations import Location
from mobility.storage.retries import retry_iteration
from mobility.tables.column_matching import Schema
from mobility.tables.options import ReadOptions
from mobility.tables.readers import splits
from mobility.tables.readers.delimited import read_delimited
from mobility.tables.readers.json_records import read_json_document, read_json_lines
from mobility.tables.readers.memory import MemorySplit
from mobility.tables.readers.neuromlr import read_pickled_trips
from mobility.tables.readers.splits import DECOMPRESSORS, FileSplit
from mobility.tables.validation import Batch

# Notes, files that operating systems and office programs leave behind, and the sidecars of other files.
_NON_DATA_NAME = re.compile(
    r"(?i)(readme|licen[cs]e)(\.\w+)?|desktop\.ini|(eh)?thumbs\.db|icon\r|~\$.*|.*(~|:zone\.identifier)"
    r"|.*\.(shx|dbf|prj|cpg|qix|qmd|sb[nx]|shp\.xml|gpkg-(wal|shm)|crc|lnk)"
)
_SUFFIXES = re.compile(r"(?i)(\.[a-z]\w*)?(\.(gz|bz2|xz|zst|zip))?$")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsons", ".geojsonl", ".geojsons")


def list_splits(location: Location, schema: Schema, options: ReadOptions, *, whole_files: bool) -> list[FileSplit]:
    """The splits of the data files at `location`, in order."""
    all_files = [(file, file.size_bytes) for file in location.list_data_files()]
    files = [(file, size) for file, size in all_files if size and not _NON_DATA_NAME.fullmatch(file.name)] or all_files
    root = os.path.commonpath([file.path.rpartition("/")[0] or "/" for file, _ in files])
    paths = [file.path[len(root) :].lstrip("/") for file, _ in files]
    labels = [_SUFFIXES.sub("", path, count=1) for path in paths]
    # The second track of `ride.gpx` is `ride-2`, which `ride-2.gpx` would be too.
    stems = {label.rpartition("-")[0] for label in labels if re.search(r"-\d+$", label)}
    labels = paths if len(set(labels)) < len(labels) or not stems.isdisjoint(labels) else labels
    return [
        FileSplit(file, size, label, schema, options, start, min(start + step, size))
        for (file, size), label in zip(files, labels, strict=True)
        for step in [
            size + 1 if whole_files or file.name.lower().endswith(tuple(DECOMPRESSORS)) else splits.CHUNK_BYTES
        ]
        for start in range(0, max(size, 1), step)
    ]


def read_split(split: FileSplit) -> Iterator[Batch]:
    """The split's rows, with a column for each Hive partition in the file's path."""
    if isinstance(split, MemorySplit):
        yield from split.read_batches()
        return
    partitions = _parse_partitions(split.file.parent.path)
    for batch in retry_iteration(partial(_open_reader, split)):
        table = batch.table
        added = [name for name in partitions if name not in table.column_names]
        for name in added:
            table = table.append_column(name, pa.repeat(pa.scalar(partitions[name], pa.string()), table.num_rows))
        yield batch._replace(table=table, untyped_columns=batch.untyped_columns.union(added))


def _parse_partitions(directory: str) -> dict[str, str | None]:
    if not (keys := dict.fromkeys(re.findall(r"/(\w+)=", directory), pa.string())):
        return {}
    # `pyarrow.dataset` is slow to import, and most inputs have no partitions.
    import pyarrow.dataset as ds

    # Values are parsed as text, since type inference would turn the id 007 into 7.
    return ds.get_partition_keys(ds.HivePartitioning(pa.schema(keys)).parse(f"{directory}/"))


def _open_reader(split: FileSplit) -> Iterator[Batch]:
    """The Parquet and GDAL readers are imported on demand, since their libraries are slow to load."""
    name = PurePosixPath(split.file.name.lower())
    with split.open_bytes() as (stream, stored):
        if name.suffix == ".zip":
            members = [member.lower() for member in split.list_archive(zipfile.ZipFile(stored))]
            name = PurePosixPath(next((member for member in members if member.endswith(".shp")), members[0]))
        suffix = PurePosixPath(name.stem).suffix if name.suffix in DECOMPRESSORS else name.suffix
        # Hive and Athena give their Parquet files no suffix.
        suffix = ".parquet" if stream is stored and stream.read(4) == b"PAR1" else suffix
    if suffix in (".parquet", ".geoparquet"):
        from mobility.tables.readers.parquet import read_parquet

        return read_parquet(split)
    if suffix in (".json", *_JSON_LINES_SUFFIXES):
        head = split.read_head().lstrip()
        is_lines = head[:1] != "[" and (suffix != ".json" or re.match(r"\{.*\}\s*\n\s*\{", head))
        if re.search(r'"type"\s*:\s*"Feature(Collection)?"|"features"\s*:\s*\[', head):
            suffix = ".geojsonl" if is_lines else ".geojson"
        else:
            return read_json_lines(split) if is_lines else iter(()) if split.start else read_json_document(split)
    if suffix not in (".pkl", ".pickle", ".gpx", ".geojson", ".geojsonl", ".gpkg", ".shp", ".xlsx"):
        return read_delimited(split)
    if split.start:
        return iter(())
    if suffix in (".pkl", ".pickle"):
        if "edges" not in split.schema.columns:
            raise InputError(
                f"{split.file} is a pickle. Only NeuroMLR's are read, as routes. Save it as Parquet or CSV."
            )
        return iter([Batch(read_pickled_trips(split.file), size_bytes=split.size_bytes)])
    from mobility.tables.readers import gdal

    if suffix.startswith(".geojson"):
        return gdal.read_geojson(split, "GeoJSON" if suffix == ".geojson" else "GeoJSONSeq")
    readers = {".gpx": gdal.read_gpx, ".gpkg": gdal.read_geopackage, ".shp": gdal.read_shapefile}
    return readers.get(suffix, gdal.read_spreadsheet)(split)
