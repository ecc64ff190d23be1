"""The nodes, ways and relations of an OpenStreetMap file that matter to a profile, as Arrow arrays.

osmium decodes, filters and looks up locations, and writes the result as OPL text, which Arrow parses. No object
passes through Python.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import osmium
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mobility.errors import InputError
from mobility.kernels.arrays import FloatArray, IntArray, Ragged
from mobility.network.profiles import Profile
from mobility.tables.columns import flatten_lists

_BLOCK_BYTES = 1 << 24
_OPL_FORMAT = "opl,add_metadata=version,locations_on_ways=true"
_NODE_FIELDS = ("id", "version", "visibility", "tags", "x", "y")
_WAY_FIELDS = ("id", "version", "visibility", "tags", "references")
# OPL writes a way's nodes like `Nn7x1.5y2.5,n8xy`, where the second has no location.
_NODES_TO_CSV = bytes.maketrans(b"N,xy", b"\n\n,,")
_XML_DELETION = re.compile(rb"""\s(?:action=["']delete|visible=["']false)["']""")
_XML_OBJECT = re.compile(rb"""<(node|way|relation)\b[^<]*?\sid=["'](-?\d+)""")
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2"}


class OplTags:
    """The tags of many objects, from OPL's `Tkey=value,key=value`."""

    def __init__(self, column: pa.Array) -> None:
        self._object_count = len(column)
        offsets, tags = flatten_lists(pc.split_pattern(pc.utf8_slice_codeunits(column, 1), ","))
        # Most tags repeat, so only the distinct ones are parsed.
        encoded = tags.dictionary_encode()
        pairs = pc.extract_regex(encoded.dictionary, "^(?P<key>[^=]*)=?(?P<value>.*)")
        keys, self._values = pairs.field("key").dictionary_encode(), pairs.field("value")
        self._key_codes = {key: code for code, key in enumerate(keys.dictionary.to_pylist())}
        self._key_by_tag_code, self._tag_codes = keys.indices.to_numpy(), encoded.indices.to_numpy()
        self._key_by_tag = self._key_by_tag_code[self._tag_codes]
        self._object_indices = Ragged(offsets, self._tag_codes).row_indices
        self._columns: dict[str, pa.Array] = {}

    def __getitem__(self, key: str) -> pa.Array:
        """Each object's value, or null."""
        if key not in self._columns:
            self._columns[key] = self._extract_column(key)
        return self._columns[key]

    def _extract_column(self, key: str) -> pa.Array:
        if (key_code := self._key_codes.get(key)) is None:
            return pa.nulls(self._object_count, pa.string())
        codes, tags = np.flatnonzero(self._key_by_tag_code == key_code), np.flatnonzero(self._key_by_tag == key_code)
        value_by_object = np.full(self._object_count, -1, np.int32)
        value_by_object[self._object_indices[tags]] = codes.searchsorted(self._tag_codes[tags])
        values = pa.array(_decode_escapes(self._values.take(codes).to_pylist()), pa.string())
        return values.take(pa.array(value_by_object, mask=value_by_object < 0))


class ObjectBatch(NamedTuple):
    ids: IntArray
    versions: IntArray
    tags: OplTags
    # The nodes of each way, or the members of each relation. Null for nodes.
    references: pa.Array


class Extract:
    """Writes its selection into `work_directory`. Every method raises InputError if the file cannot be read."""

    def __init__(self, path: str, file_format: str, profile: Profile, origin: str, work_directory: Path) -> None:
        """`file_format` is osmium's name of the format, such as `osm.gz`."""
        self._file, self._origin, self._work_directory = osmium.io.File(path, file_format), origin, work_directory
        self._way_keys = ("highway", "route", *(key for key, _ in profile.extra_way_tags))
        locations = osmium.NodeLocationsForWays(osmium.index.create_map("flex_mem"))
        locations.ignore_errors()
        # Two passes, because a file may list its ways before their nodes.
        node_filter = osmium.filter.KeyFilter("barrier", "access", *profile.access_keys)
        self._write_selection("tagged_nodes", osmium.osm.NODE, locations, node_filter)
        way_filter = osmium.filter.KeyFilter(*self._way_keys)
        relation_types = ("restriction", *(f"restriction:{key}" for key in profile.access_keys))
        relation_filter = osmium.filter.TagFilter(*(("type", name) for name in relation_types))
        way_filter.enable_for(osmium.osm.WAY)
        relation_filter.enable_for(osmium.osm.RELATION)
        self._write_selection("roads", osmium.osm.WAY | osmium.osm.RELATION, way_filter, relation_filter, locations)
        # In OPL's notation, such as `w7`.
        self.deleted_ids = _find_deleted_ids(path, file_format) if file_format.startswith(("osm", "xml")) else []

    def read_nodes(self) -> Iterator[ObjectBatch]:
        """The nodes with a barrier or access tag."""
        return self._read_objects("tagged_nodes", "n", _NODE_FIELDS)

    def read_ways(self) -> Iterator[ObjectBatch]:
        return self._read_objects("roads", "w", _WAY_FIELDS)

    def read_relations(self) -> Iterator[ObjectBatch]:
        return self._read_objects("roads", "r", _WAY_FIELDS)

    def read_locations(self, node_ids: IntArray) -> FloatArray:
        """Lon and lat, or NaN, of nodes that osmium's index does not hold.

        Those are nodes with negative ids, which editors assign to new nodes, and nodes located only within ways.
        """
        self._write_selection("nodes", osmium.osm.NODE)
        self._write_selection("ways", osmium.osm.WAY, osmium.filter.KeyFilter(*self._way_keys))
        tables = [
            _parse_points(pc.binary_join_element_wise(",", batch["id"], batch["x"], batch["y"], ""))
            for batch in self._read_batches("nodes", _NODE_FIELDS)
        ]
        tables += [_parse_points(batch["references"]) for batch in self._read_batches("ways", _WAY_FIELDS)]
        located = pd.concat(table.to_pandas().dropna() for table in tables).drop_duplicates("node", keep="last")
        return located.set_index("node").reindex(node_ids).to_numpy()

    def _read_objects(self, selection: str, object_type: str, fields: tuple[str, ...]) -> Iterator[ObjectBatch]:
        deleted_ids = pa.array(self.deleted_ids, pa.string())
        for batch in self._read_batches(selection, fields):
            is_selected = pc.and_not(pc.starts_with(batch["id"], object_type), pc.is_in(batch["id"], deleted_ids))
            if len(batch := batch.filter(is_selected)):
                references = batch["references"] if "references" in fields else pa.nulls(len(batch))
                ids, versions = _parse_integers(batch["id"]), _parse_integers(batch["version"])
                yield ObjectBatch(ids, versions, OplTags(batch["tags"]), references)

    def _write_selection(self, selection: str, entities: osmium.osm.osm_entity_bits, *handlers: Any) -> None:
        output = osmium.io.File(str(self._work_directory / selection), _OPL_FORMAT)
        try:
            with osmium.io.Reader(self._file, entities) as reader, osmium.SimpleWriter(output) as writer:
                if reader.header().has_multiple_object_versions:
                    raise InputError(
                        f"{self._origin} holds history or changes. Make a snapshot with `osmium time-filter`."
                    )
                osmium.apply(reader, *handlers, writer)
        except InputError:
            raise
        except (RuntimeError, ValueError, IndexError, osmium.InvalidLocationError) as error:
            raise InputError(
                f"{self._origin} cannot be read as OpenStreetMap data ({error}). Check that the download is complete, "
                "and that the suffix matches the content: .osm.pbf, .osm, .osm.gz or .osm.bz2."
            ) from None

    def _read_batches(self, selection: str, fields: tuple[str, ...]) -> Iterator[pa.RecordBatch]:
        path = self._work_directory / selection
        if path.stat().st_size:
            with pyarrow.csv.open_csv(
                path,
                pyarrow.csv.ReadOptions(column_names=fields, block_size=_BLOCK_BYTES),
                pyarrow.csv.ParseOptions(delimiter=" ", quote_char=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(fields, pa.string())),
            ) as reader:
                yield from reader


def parse_way_nodes(references: pa.Array) -> tuple[IntArray, pa.Table]:
    """Each way's number of nodes, and their `node`, `lon` and `lat`. A node outside the file has no location."""
    if not len(references):
        return np.zeros(0, np.int64), _parse_points(references)
    # Scanning the buffer is several times faster than `pc.count_substring`.
    _, offsets, characters = references.buffers()
    node_starts = np.flatnonzero(np.frombuffer(characters, np.uint8) == ord("n"))
    way_starts = np.frombuffer(offsets, np.int32, len(references) + 1, 4 * references.offset)
    return np.diff(node_starts.searchsorted(way_starts)), _parse_points(references)


def parse_members(references: str) -> Iterator[tuple[str, int, str]]:
    """The type (`n`, `w` or `r`), the id and the role of each member of one relation."""
    for member in filter(None, references[1:].split(",")):
        name, _, role = member.partition("@")
        yield name[0], int(name[1:]), role


def _find_deleted_ids(path: str, file_format: str) -> list[str]:
    """The objects that XML marks as deleted. osmium ignores JOSM's `action`, and a deleted version has no tags."""
    deleted_ids, remainder = set(), b""
    with pa.input_stream(path, _COMPRESSIONS.get(file_format.rpartition(".")[2])) as stream:
        while block := stream.read(_BLOCK_BYTES):
            # Attribute values cannot contain `<`, so no start tag straddles this split.
            text, separator, tail = (remainder + block).rpartition(b"<")
            remainder = separator + tail
            if b"delete" in text or b"false" in text:
                for marker in _XML_DELETION.finditer(text):
                    if start_tag := _XML_OBJECT.match(text, text.rfind(b"<", 0, marker.start())):
                        deleted_ids.add((start_tag[1][:1] + start_tag[2]).decode())
    return sorted(deleted_ids)


def _parse_points(references: pa.Array) -> pa.Table:
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(references)], references), "")[0].as_buffer().to_pybytes()
    return pyarrow.csv.read_csv(
        pa.BufferReader(b"node,lon,lat\n" + text.translate(_NODES_TO_CSV, b"n")),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types={"node": pa.int64(), "lon": pa.float64(), "lat": pa.float64()}
        ),
    )


def _parse_integers(field: pa.Array) -> IntArray:
    """An OPL field begins with a letter."""
    return pc.utf8_slice_codeunits(field, 1).cast(pa.int64()).to_numpy()


def _decode_escapes(values: list[str]) -> list[str]:
    """OPL writes a special character as its hexadecimal code between percent signs. No tag can hold a NUL."""
    parts = "\0".join(values).split("%")
    characters = {code: chr(int(code, 16)) for code in set(parts[1::2])}
    parts[1::2] = map(characters.__getitem__, parts[1::2])
    return "".join(parts).split("\0")
