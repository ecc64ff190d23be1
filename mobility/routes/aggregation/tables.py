"""The tables of `routes aggregate`."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import shapely
from h3.api import basic_int as h3

from mobility.errors import InputError
from mobility.kernels.arrays import FloatArray, IntArray, ObjectArray, Ragged, compute_offsets
from mobility.network.graph import Network
from mobility.network.migration.fingerprint import FINGERPRINT_COLUMN, build_fingerprint_column
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.aggregation.settings import AggregationSettings
from mobility.routes.aggregation.sums import (
    EDGE_KEYS,
    FLOW_KEYS,
    SPEED_BIN_WIDTH,
    UNKNOWN_HOUR,
    AggregateSums,
    AggregationContext,
    get_vehicle_column,
    sum_routes,
)
from mobility.routes.model import RouteModel
from mobility.routes.trips import (
    TRAINING_STATUSES,
    RouteStatus,
    format_counts,
    get_routes_schema,
    get_routes_time_zone,
)
from mobility.tables.columns import Kind
from mobility.tables.conformance import TableSource, conform_table
from mobility.tables.schemas import GPS, Schema

SPEED_PERCENTILES = (15, 50, 85)


class Aggregates(NamedTuple):
    edges: pa.Table
    flows: pa.Table
    summary: dict[str, Any]


def get_aggregation_schema(network: Network) -> Schema:
    """The routes' schema, with an optional `vehicle_id`."""
    schema = get_routes_schema(network)
    aliases = {**schema.aliases, "vehicle_id": [*GPS.aliases["vehicle_id"], *GPS.fallback_aliases["vehicle_id"]]}
    return replace(schema, columns={**schema.columns, "vehicle_id": Kind.ID}, aliases=aliases)


def aggregate_routes(
    network: Network | RouteModel, routes: TableSource, settings: AggregationSettings | None = None
) -> Aggregates:
    """Volumes and speeds by edge and hour, and flows between H3 cells. Rows of few vehicles are left out.

    Raises InputError if most routes do not fit the network.
    """
    table = conform_table(routes, get_aggregation_schema(get_network(network)))
    context = create_context(network, table.schema, settings or AggregationSettings())
    return build_aggregates(context, sum_routes(context, table), table.schema, "The routes")


def get_network(source: Network | RouteModel) -> Network:
    return source.network if isinstance(source, RouteModel) else source


def create_context(
    source: Network | RouteModel, schema: pa.Schema, settings: AggregationSettings
) -> AggregationContext:
    """Hours are in the routes' time zone or, if that is UTC, in the model's."""
    time_zone = get_routes_time_zone(schema)
    if isinstance(source, Network):
        return AggregationContext(source, source.free_flow_time_s, time_zone, settings)
    if time_zone == "UTC":
        time_zone = source.manifest.get("time_zone") or time_zone
    return AggregationContext(source.network, source.edge_time_s, time_zone, settings)


def build_aggregates(
    context: AggregationContext, sums: AggregateSums, schema: pa.Schema, source_name: str
) -> Aggregates:
    """`schema` is that of the conformed routes."""
    counts = {status.name.lower(): int(sums.status_counts[status]) for status in RouteStatus}
    if sums.status_counts[[*TRAINING_STATUSES]].sum() < max(counts["unknown_edge"] + counts["disconnected"], 1):
        raise InputError(
            f"{source_name}: too few routes fit the network ({format_counts(counts)}). `edges` must list this "
            "network's edge ids, not node ids, in driving order."
        )
    edges, flows = _build_edge_table(context, sums), _build_flow_table(context.settings, sums.flows)
    summary = {
        "routes": counts,
        "settings": context.settings.model_dump(),
        "time_zone": context.time_zone,
        "vehicles_identified_by": get_vehicle_column(schema),
        "edges": {"rows": edges.num_rows, "suppressed_rows": sums.edges.num_rows - edges.num_rows},
        "flows": {"rows": flows.num_rows, "suppressed_rows": sums.flows.num_rows - flows.num_rows},
    }
    return Aggregates(edges, flows, summary)


def build_edge_lines(network: Network, edges: pa.Table) -> ObjectArray:
    """The geometry of each row of `Aggregates.edges`."""
    rows, inverse = np.unique(network.edge_ids.find_rows(edges["edge_id"]), return_inverse=True)
    return PartialRoutes.from_whole_edges(Ragged(np.arange(len(rows) + 1), rows)).build_lines(network)[inverse]


def build_flow_lines(flows: pa.Table) -> ObjectArray:
    """A line between the centres of the cells of each row of `Aggregates.flows`."""
    ends = [[flows[f"{end}_{axis}"].to_numpy() for axis in ("lon", "lat")] for end in ("origin", "destination")]
    return np.asarray(shapely.linestrings(np.transpose(ends, (2, 0, 1))))


def _build_edge_table(context: AggregationContext, sums: AggregateSums) -> pa.Table:
    network, settings = context.network, context.settings
    cells = _select_rows(sums.edges, EDGE_KEYS, settings)
    rows, has_speeds = cells["edge"].to_numpy(), cells["timed_vehicle_count"].to_numpy() >= settings.min_vehicles
    speeds_kph = np.full((len(SPEED_PERCENTILES), cells.num_rows), np.nan)
    speeds_kph[:, has_speeds] = _compute_speed_percentiles_kph(sums.speeds, _combine_keys(cells)[has_speeds])
    has_way_ids = "osm_way_id" in network.edges.column_names
    return pa.table(
        {
            "edge_id": network.edge_ids.take(rows),
            "osm_way_id": network.edges["osm_way_id"].take(rows) if has_way_ids else pa.nulls(len(rows), pa.int64()),
            "hour": _decode_hours(cells["hour"].to_numpy(), settings),
            "trip_count": cells["trip_count"],
            "vehicle_count": cells["vehicle_count"],
            **{
                f"speed_p{percentile}_kph": pa.array(values.round(1), from_pandas=True)
                for percentile, values in zip(SPEED_PERCENTILES, speeds_kph, strict=True)
            },
            "measured_count": cells["measured_count"].cast(pa.int64()),
            FINGERPRINT_COLUMN: build_fingerprint_column(network, len(rows)),
        }
    )


def _combine_keys(table: pa.Table) -> IntArray:
    """One integer for `EDGE_KEYS`, in the same order."""
    return (table["edge"].to_numpy().astype(np.int64) << 32) + table["hour"].to_numpy()


def _compute_speed_percentiles_kph(speeds: pa.Table, keys: IntArray) -> FloatArray:
    """`SPEED_PERCENTILES` by `keys`, by the nearest rank."""
    speeds = speeds.sort_by([(name, "ascending") for name in (*EDGE_KEYS, "bin")])
    ranks, bin_keys = compute_offsets(speeds["count"].to_numpy()), _combine_keys(speeds)
    first, stop = (ranks[np.searchsorted(bin_keys, keys, side)] for side in ("left", "right"))
    targets = first - (np.array(SPEED_PERCENTILES)[:, None] * (first - stop) // 100)
    return np.exp(SPEED_BIN_WIDTH * speeds["bin"].to_numpy()[np.searchsorted(ranks, targets) - 1])


def _build_flow_table(settings: AggregationSettings, sums: pa.Table) -> pa.Table:
    flows, cells, centres = _select_rows(sums, FLOW_KEYS, settings), {}, dict[str, FloatArray]()
    for end in ("origin", "destination"):
        distinct, inverse = np.unique(flows[f"{end}_cell"].to_numpy(), return_inverse=True)
        cells[f"{end}_cell"] = pa.array(map(h3.int_to_str, distinct.tolist()), pa.string()).take(inverse)
        lat, lon = np.reshape(list(map(h3.cell_to_latlng, distinct.tolist())), (-1, 2))[inverse].T
        centres |= {f"{end}_lon": lon, f"{end}_lat": lat}
    mean_duration_s = flows["duration_s"].to_numpy() / np.maximum(flows["timed_trip_count"].to_numpy(), 1)
    has_duration = flows["timed_vehicle_count"].to_numpy() >= settings.min_vehicles
    return pa.table(
        {
            **cells,
            "hour": _decode_hours(flows["hour"].to_numpy(), settings),
            **centres,
            "trip_count": flows["trip_count"],
            "vehicle_count": flows["vehicle_count"],
            "mean_duration_s": pa.array(mean_duration_s.round(1), mask=~has_duration),
            "mean_length_m": (flows["length_m"].to_numpy() / flows["trip_count"].to_numpy()).round(1),
        }
    )


def _select_rows(sums: pa.Table, keys: list[str], settings: AggregationSettings) -> pa.Table:
    kept = sums.filter(sums["vehicle_count"].to_numpy() >= settings.min_vehicles)
    return kept.sort_by([(name, "ascending") for name in keys])


def _decode_hours(hours: IntArray, settings: AggregationSettings) -> pa.Array:
    if settings.period == "hour":
        return pa.array(hours.astype(np.int64) * 3_600_000, pa.timestamp("ms"), mask=hours == UNKNOWN_HOUR)
    return pa.array(hours, mask=hours == UNKNOWN_HOUR)
