"""Validates the closures of `/v1/traffic`, and finds the edges that they select."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from shapely.errors import ShapelyError

from mobility.errors import AmbiguousValueError, InputError
from mobility.network.edge_lookup import find_polygon_edges, find_way_edges
from mobility.network.graph import Network
from mobility.network.migration.fingerprint import get_network_fingerprint
from mobility.routes.travel_time.live_traffic import EMPTY_REPORTS
from mobility.serving.endpoints.base import Job
from mobility.serving.http.messages import HttpError
from mobility.serving.http.table_requests import ParsedRequest, TableOptions, TableParser
from mobility.serving.settings import RequestLimits
from mobility.serving.traffic_state import EMPTY_CLOSURES
from mobility.tables.column_matching import Schema
from mobility.tables.columns import Kind
from mobility.tables.json_rows import Row
from mobility.tables.time_zones import get_time_zone

MAX_SPEED_KPH = 300
_SELECTORS = ("edge_id", "osm_way_id", "polygon")
_POLYGON_TYPES = ("Polygon", "MultiPolygon")
_CLOSURES = Schema(
    "closures",
    {
        **dict.fromkeys(("closure_id", "edge_id", "osm_way_id"), Kind.ID),
        "polygon": Kind.GEOMETRY,
        "speed_kph": Kind.NUMBER,
        "start": Kind.TIME,
        "end": Kind.TIME,
    },
    (tuple((name,) for name in _SELECTORS),),
    aliases={"start": ["start_time"], "end": ["end_time"], "osm_way_id": ["way_id"]},
    ids=("closure_id",),
    on_bad_row="null_row",
)
CLOSURE_PARSER = TableParser("closures", _CLOSURES, TableOptions())


def parse_closure_items(items: object, options: TableOptions, limits: RequestLimits) -> ParsedRequest[TableOptions]:
    """Raises HttpError or InputError. An unknown key is an error, since it may be a misspelt `end`."""
    for item in items[: limits.closures] if isinstance(items, list) else ():
        if isinstance(item, dict) and isinstance(item.get("polygon"), dict):
            item["polygon"] = _convert_geojson(item["polygon"])
    parsed = CLOSURE_PARSER.parse_items(items, "`closures`", options, limits.closures)
    for key in parsed.unused_keys:
        raise InputError(f"`closures` has the unknown key {key[:40]!r}: expected {', '.join(_CLOSURES.columns)}.")
    for name in {"start", "end"}.intersection(parsed.table.column_names):
        if parsed.table[name].null_count < parsed.table.num_rows and get_time_zone(parsed.table.schema, name) is None:
            raise AmbiguousValueError(f"`{name}` has no time zone. Add a UTC offset, or give the option `zone`.")
    return parsed


def resolve_closures(
    network: Network, parsed: ParsedRequest[TableOptions], limits: RequestLimits, now_s: float
) -> Job[pa.Table]:
    """Returns the valid closures as `EMPTY_CLOSURES`, and adds the others to `parsed.errors`."""
    schema, fingerprint = EMPTY_CLOSURES.schema, get_network_fingerprint(network)
    fields = pa.schema(field for field in schema if field.name in parsed.table.column_names)
    rows = [dict.fromkeys(schema.names) | row for row in parsed.table.select(fields.names).cast(fields).to_pylist()]
    for index, row in enumerate(rows):
        if message := _find_violation(row, now_s):
            parsed.errors.setdefault(index, message)
    indices = [index for index in range(len(rows)) if index not in parsed.errors]
    closures, size_bytes = [], 0
    for index, edge_ids in zip(indices, _iter_edge_ids(network, [rows[index] for index in indices]), strict=True):
        row = rows[index]
        if len(edge_ids):
            # A retried request must give the same id.
            row["closure_id"] = row["closure_id"] or hashlib.sha256(repr(row).encode()).hexdigest()[:16]
            closures.append(row | {"edges": edge_ids, "network_fingerprint": fingerprint})
            check_closure_size(len(closures), size_bytes := size_bytes + edge_ids.nbytes, limits)
        else:
            selector = next(name for name in _SELECTORS if row[name] is not None)
            parsed.errors[index] = f"`{selector}` matches no edge of the network."
        yield
    return pa.Table.from_pylist(closures, schema)


def check_closure_size(count: int, size_bytes: int, limits: RequestLimits) -> None:
    if count > limits.closures or size_bytes > limits.closure_bytes:
        message = f"The server holds at most {limits.closures} closures and {limits.closure_bytes} bytes of them."
        raise HttpError("TooBig", message, 413)


def transfer_closures(network: Network, closures: pa.Table) -> pa.Table:
    """Selects the edges again for closures that were made in another network.

    An edge id may name another road now, so a closure by `edge_id` then selects nothing.
    """
    fingerprint = get_network_fingerprint(network)
    if not pc.equal(closures["network_fingerprint"], fingerprint).combine_chunks().false_count:
        return closures
    rows = closures.to_pylist()
    stale_rows = [row for row in rows if row["network_fingerprint"] != fingerprint]
    unusable = {"edge_id": None} | ({} if "osm_way_id" in network.edges.column_names else {"osm_way_id": None})
    for row, edge_ids in zip(stale_rows, _iter_edge_ids(network, [row | unusable for row in stale_rows]), strict=True):
        row["edges"] = edge_ids
    return pa.Table.from_pylist(rows, closures.schema)


def build_edge_reports(closures: pa.Table) -> pa.Table:
    """A row of `EMPTY_REPORTS` for each edge of each closure."""
    edges = closures["edges"].combine_chunks()
    reports = closures.select(["speed_kph", "start", "end"]).take(pc.list_parent_indices(edges))
    return reports.append_column("edge_id", edges.flatten()).select(EMPTY_REPORTS.column_names)


def _iter_edge_ids(network: Network, closures: list[Row]) -> Iterator[pa.Array]:
    """The ids, as text, of the edges that each closure selects. Raises InputError for a way if the network has none."""
    edge_ids, way_ids = (pa.array([row[name] for row in closures], pa.string()) for name in _SELECTORS[:2])
    edges = network.edge_ids.find_rows(edge_ids)
    # Indexing the ways takes as long for one as for all.
    distinct_way_ids = way_ids.dictionary_encode()
    ways = find_way_edges(network, distinct_way_ids.dictionary) if way_ids.null_count < len(way_ids) else None
    for index, (row, way_index) in enumerate(zip(closures, distinct_way_ids.indices.to_pylist(), strict=True)):
        if row["polygon"] is not None:
            selected = find_polygon_edges(network, shapely.from_wkb(row["polygon"]))
        elif ways is not None and way_index is not None:
            selected = ways.take(np.array([way_index])).values
        else:
            selected = edges[index : index + (edges[index] >= 0)]
        yield network.edge_ids.take(selected).cast(pa.string())


def _find_violation(closure: Row, now_s: float) -> str | None:
    if sum(closure[name] is not None for name in _SELECTORS) != 1:
        return "A closure must have exactly one of `edge_id`, `osm_way_id` and `polygon`."
    if not 0 <= (closure["speed_kph"] or 0) <= MAX_SPEED_KPH:
        return f"`speed_kph` must be from 0 to {MAX_SPEED_KPH}."
    if closure["end"] is not None and closure["end"] <= max(now_s, closure["start"] or now_s):
        return "`end` must be after `start`, and in the future."
    if closure["polygon"] is not None:
        polygon = shapely.from_wkb(closure["polygon"])
        if polygon.geom_type not in _POLYGON_TYPES or not np.isfinite(polygon.bounds).all() or not polygon.is_valid:
            return "`polygon` must be a valid Polygon or MultiPolygon, in GeoJSON or WKT."
    return None


def _convert_geojson(geometry: Row) -> str:
    """WKT, which is a geometry that `_find_violation` rejects if `geometry` is not a polygon."""
    with suppress(ShapelyError, ValueError, TypeError, LookupError, OverflowError):
        if geometry.get("type") in _POLYGON_TYPES:
            return shapely.to_wkt(shapely.geometry.shape(geometry), rounding_precision=-1)
    return "POINT EMPTY"
