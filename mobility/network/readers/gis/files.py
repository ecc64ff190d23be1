"""Reads layers from GIS files, zip archives and directories."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely

from mobility.errors import InputError
from mobility.kernels.arrays import IntArray
from mobility.network.readers.gis.layer import Layer
from mobility.network.readers.limits import MAX_EDGES, MAX_UNCOMPRESSED_BYTES, check_count, check_file_size
from mobility.network.readers.options import format_option_hint
from mobility.storage.locations import Location
from mobility.tables.columns import flatten_lists
from mobility.tables.geometries import parse_geometries
from mobility.tables.readers.splits import is_storage_failure

_PARQUET_SUFFIXES = (".parquet", ".geoparquet")
_LAYER_SUFFIXES = (".shp", ".gpkg", ".geojson", ".geojson.gz", ".fgb", *_PARQUET_SUFFIXES)
GIS_SUFFIXES = (*_LAYER_SUFFIXES, ".json", ".zip")
_SHAPEFILE_SUFFIXES = (".shp", ".shx", ".dbf", ".prj", ".cpg")
_HIDDEN_PATH = re.compile(r"(^|/)[_.]")


class _LayerEntry(NamedTuple):
    name: str
    # A path that GDAL can open.
    path: str
    may_hold_lines: bool


def read_layers(location: Location, layer_name: str | None) -> tuple[Layer, Layer | None]:
    """The layer of roads in a file, zip archive or directory, and the layer `nodes` if there is one beside it."""
    with _open_local_paths(location) as paths, _translate_errors(location):
        entries = [entry for path in paths for entry in _list_layers(path)]
        roads = _select_road_layer(entries, layer_name, location)
        directory = PurePosixPath(roads.path).parent
        siblings = (entry for entry in entries if PurePosixPath(entry.path).parent == directory)
        nodes = next((entry for entry in siblings if entry.name.lower() == "nodes"), None)
        return _read_layer(roads, location), None if nodes is None else _read_layer(nodes, location)


def list_layer_files(directory: Location) -> list[Location]:
    names = (name for name in directory.list_relative_paths() if not _HIDDEN_PATH.search(name))
    return [directory / name for name in names if name.lower().endswith(_LAYER_SUFFIXES)]


def parse_geo_metadata(schema: pa.Schema) -> dict[str, Any] | None:
    """GeoParquet's metadata of the primary geometry column, with that column's `name`."""
    try:
        geo = json.loads((schema.metadata or {})[b"geo"])
        return {"name": geo["primary_column"], "crs": "OGC:CRS84", **geo["columns"][geo["primary_column"]]}
    except KeyError, TypeError, ValueError:
        return None


@contextmanager
def _translate_errors(location: Location) -> Iterator[None]:
    # GDAL is slow to load, so each function here imports it on use.
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except NotImplementedError:
        raise InputError(
            f"{location} has curves. Save it with straight segments: `ogr2ogr -nlt CONVERT_TO_LINEAR`."
        ) from None
    except (DataLayerError, DataSourceError, pa.ArrowException, zipfile.BadZipFile, OSError, ValueError) as error:
        if is_storage_failure(error, is_local=True):
            raise
        raise InputError(
            f"{location} cannot be read as a GIS file ({error}). Check that it is complete, and that a shapefile has "
            "its .shx and .dbf beside it."
        ) from None


@contextmanager
def _open_local_paths(location: Location) -> Iterator[list[str]]:
    """Yields paths that GDAL can open. Remote files are copied to a temporary directory."""
    files = list_layer_files(location) if location.is_directory else [location]
    stem, _, suffix = location.name.partition(".")
    if stem == "edges" and (nodes := location.parent / f"nodes.{suffix}").is_file:
        files.append(nodes)
    for file in files:
        check_file_size(file)
    if location.is_local:
        yield [path for file in files for path in _list_gdal_paths(file.path, location)]
        return
    root = (location if location.is_directory else location.parent).path
    with TemporaryDirectory() as directory:
        for remote_file in (sidecar for file in files for sidecar in _list_with_sidecars(file)):
            local_path = Path(directory + remote_file.path.removeprefix(root))
            local_path.parent.mkdir(parents=True, exist_ok=True)
            remote_file.copy_to(Location.from_path(local_path))
        yield [path for file in files for path in _list_gdal_paths(directory + file.path.removeprefix(root), location)]


def _list_with_sidecars(file: Location) -> list[Location]:
    if not file.name.lower().endswith(".shp"):
        return [file]
    suffixes = _SHAPEFILE_SUFFIXES if file.name.endswith(".shp") else map(str.upper, _SHAPEFILE_SUFFIXES)
    return [sidecar for suffix in suffixes if (sidecar := file.parent / (file.name[:-4] + suffix)).is_file]


def _list_gdal_paths(path: str, location: Location) -> list[str]:
    """GDAL decompresses through its virtual file systems."""
    if not path.lower().endswith(".zip"):
        return [f"/vsigzip/{path}" if path.lower().endswith(".gz") else path]
    with _translate_errors(location), zipfile.ZipFile(path) as archive:
        size_bytes = sum(member.file_size for member in archive.infolist())
        check_count(location, size_bytes, MAX_UNCOMPRESSED_BYTES, "uncompressed bytes")
        names = [name for name in archive.namelist() if not _HIDDEN_PATH.search(name)]
    return [f"/vsizip/{path}/{name}" for name in names if name.lower().endswith((".shp", ".gpkg", ".geojson", ".fgb"))]


def _list_layers(path: str) -> list[_LayerEntry]:
    import pyogrio

    stem = PurePosixPath(path).name.partition(".")[0]
    if path.lower().endswith(_PARQUET_SUFFIXES):
        geo = parse_geo_metadata(pq.read_schema(path))
        return [_LayerEntry(stem, path, _may_be_lines(geo.get("geometry_types") or ["Unknown"]))] if geo else []
    # Listing the only layer of a GeoJSON file would parse the whole file.
    if not path.lower().endswith((".gpkg", ".shp")):
        return [_LayerEntry(stem, path, stem.lower() != "nodes")]
    return [_LayerEntry(name, path, _may_be_lines([kind])) for name, kind in pyogrio.list_layers(path) if kind]


def _may_be_lines(geometry_types: list[str]) -> bool:
    return any(re.search("Line|Curve|Unknown", geometry_type) for geometry_type in geometry_types)


def _select_road_layer(entries: list[_LayerEntry], layer_name: str | None, location: Location) -> _LayerEntry:
    candidates = [entry for entry in entries if entry.may_hold_lines]
    if not candidates:
        raise InputError(
            f"{location} has no layer of lines. Give a GIS file of roads, or a directory with `nodes` and `edges`."
        )
    for pattern in [re.escape(layer_name)] if layer_name else ["edges", ".*", ".*roads.*", "segments?"]:
        matches = [entry for entry in candidates if re.fullmatch(pattern, entry.name, re.IGNORECASE)]
        if len(matches) == 1:
            return matches[0]
    raise InputError(
        f"{location} has these layers of lines: {', '.join(entry.name for entry in candidates[:30])}. To select the "
        f"roads, name their file, {format_option_hint('layer=NAME', '--layer NAME')}."
    )


def _read_layer(entry: _LayerEntry, location: Location) -> Layer:
    import pyogrio

    lower_path, options = entry.path.lower(), {}
    if lower_path.endswith(_PARQUET_SUFFIXES):
        return _read_geoparquet(entry.path, location)
    if lower_path.endswith((".gpkg", ".shp")):
        info = pyogrio.read_info(entry.path, layer=entry.name)
        check_count(location, info["features"], MAX_EDGES, "rows")
        # By default, the Arrow reader does not decode a shapefile that declares no encoding.
        options = {"layer": entry.name, "encoding": None if info["encoding"] == "UTF-8" else info["encoding"]}
    if lower_path.endswith(".shp") and _is_truncated(Path(entry.path)):
        raise InputError(f"{location}: the .shp file is truncated. Copy it again.")
    feature_count = _count_geojson_features(entry.path) if lower_path.endswith(("json", "json.gz")) else 0
    metadata, table = pyogrio.read_arrow(entry.path, return_fids=True, **options)
    if (skipped_count := feature_count - len(table)) > 0:
        raise InputError(f'{location}: {skipped_count:,} of its {feature_count:,} features lack "type": "Feature".')
    check_count(location, len(table), MAX_EDGES, "rows")
    table.validate(full=True)
    # GDAL puts the feature ids first and the geometry last, even if other columns have their names.
    geometries = shapely.from_wkb(table.columns[-1].to_numpy(), on_invalid="ignore")
    return Layer(table.select(range(1, table.num_columns - 1)), geometries, metadata["crs"], table[0].combine_chunks())


def _count_geojson_features(path: str) -> int:
    """The length of `features`, or 0 if the file is no feature collection. GDAL silently skips mistyped features."""
    if archive_member := re.fullmatch(r"(?i)/vsizip/(.*?\.zip)/(.*)", path):
        stream = zipfile.Path(*archive_member.groups()).open("rb")
    else:
        stream = pa.input_stream(path.removeprefix("/vsigzip/"))
    with io.TextIOWrapper(stream, "utf-8-sig", "replace") as text, suppress(ValueError, TypeError, RecursionError):
        # The hook discards each feature as soon as it is parsed.
        return len(json.load(text, object_hook=lambda item: item.get("features"), parse_float=len, strict=False))
    return 0


def _is_truncated(shapefile: Path) -> bool:
    """GDAL would read the missing lines as empty ones. A zip archive has its own checksums."""
    if not shapefile.is_file():
        return False
    with shapefile.open("rb") as file:
        return 2 * int.from_bytes(file.read(28)[24:], "big") > shapefile.stat().st_size


def _read_geoparquet(path: str, location: Location) -> Layer:
    with pq.ParquetFile(path) as file:
        check_count(location, file.metadata.num_rows, MAX_EDGES, "rows")
        table, geo = file.read(), parse_geo_metadata(file.schema_arrow) or {}
    column, encoding = table[geo["name"]].combine_chunks(), geo.get("encoding", "WKB").upper()
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if encoding == "WKB":
        geometries = parse_geometries(column)
    else:
        offset_levels: list[IntArray] = []
        while not pa.types.is_struct(column.type):
            offsets, column = flatten_lists(column)
            offset_levels.insert(0, offsets)
        points = np.column_stack([column.field(axis).to_numpy(zero_copy_only=False) for axis in "xy"])
        geometries = shapely.from_ragged_array(shapely.GeometryType[encoding], points, offset_levels or None)
    return Layer(table.drop_columns(geo["name"]), geometries, geo["crs"])
