"""`/v1/traffic`: lists the speeds and closures, and validates requests that change them."""

import time
from urllib.parse import parse_qs

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.errors import InputError
from mobility.kernels.arrays import Ragged
from mobility.network.graph import Network
from mobility.network.migration.fingerprint import get_network_fingerprint
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.travel_time.live_traffic import EMPTY_SPEEDS, SPEED_TTL_S
from mobility.serving.endpoints.base import Endpoint, Job
from mobility.serving.endpoints.closures import MAX_SPEED_KPH, check_closure_size, parse_closure_items, resolve_closures
from mobility.serving.http.messages import ApiRequest, ApiResponse
from mobility.serving.http.table_requests import SPEED_PARSER, ParsedRequest, TableOptions
from mobility.serving.settings import RequestLimits
from mobility.serving.traffic_state import TrafficState, TrafficUpdate
from mobility.settings import Settings
from mobility.tables.columns import build_list_column, flatten_lists, get_floats
from mobility.tables.json_rows import Row, to_geojson, to_json, to_json_rows
from mobility.tables.zero_copy import to_timestamps

_MAX_CLOCK_SKEW_S = 300


class ListingOptions(Settings):
    speeds: bool = True
    """List the reported speeds too."""
    geometry: bool = False
    """Add the lines of each closure's edges, as GeoJSON."""


class DeletionOptions(Settings):
    """Without either option, all speeds and closures are deleted."""

    closure_id: tuple[str, ...] = ()
    """A closure to delete."""
    edge_id: tuple[str, ...] = ()
    """An edge whose reported speed is to be deleted."""


class TrafficEndpoint(Endpoint):
    """The replica sends a response's `traffic_update` to the registry before it sends the response."""

    def __init__(self, network: Network, state: TrafficState, limits: RequestLimits) -> None:
        self.network, self.state, self.limits = network, state, limits

    def create_job(self, request: ApiRequest) -> Job[ApiResponse]:
        now_s = time.time()
        if request.method == "POST":
            return (yield from self._add_reports(request, now_s))
        if request.method == "DELETE":
            return self._delete_reports(request, now_s)
        options = ListingOptions().replace_values(request.query_values, "Options")
        speeds, closures = self.state.apply_update(TrafficUpdate(), now_s)
        document = {"closures": self._list_closures(closures, options.geometry)}
        yield
        return ApiResponse(200, to_json(document | ({"speeds": self._list_speeds(speeds)} if options.speeds else {})))

    def _add_reports(self, request: ApiRequest, now_s: float) -> Job[ApiResponse]:
        speed_items, closure_items, options = SPEED_PARSER.read_body(request)
        fields: Row = {}
        if closure_items is None:
            parsed = SPEED_PARSER.parse_items(speed_items, "`speeds`", options, self.limits.speeds)
            accepted = _select_valid_speeds(self.network, parsed, now_s)
            update = TrafficUpdate(speeds=accepted, network_fingerprint=get_network_fingerprint(self.network))
        elif speed_items is None:
            parsed = parse_closure_items(closure_items, options, self.limits)
            accepted = yield from resolve_closures(self.network, parsed, self.limits, now_s)
            update = TrafficUpdate(closures=accepted)
            stored = self.state.apply_update(update, now_s).closures
            check_closure_size(stored.num_rows, stored.nbytes, self.limits)
            counts = {"closure_id": accepted["closure_id"], "edge_count": pc.list_value_length(accepted["edges"])}
            fields["closures"] = pa.table(counts).to_pylist()
        else:
            raise InputError("Send `speeds` and `closures` in separate requests.")
        body = to_json({"accepted": accepted.num_rows, **fields, "errors": parsed.list_errors()})
        counts = {"ok": accepted.num_rows, "invalid": len(parsed.errors)}
        return ApiResponse(200, body, status_counts=counts, traffic_update=update if accepted.num_rows else None)

    def _delete_reports(self, request: ApiRequest, now_s: float) -> ApiResponse:
        values = parse_qs(request.query_string, keep_blank_values=True)
        if request.body:
            raise InputError("DELETE takes no body. Give `closure_id` or `edge_id` in the query string.")
        options = DeletionOptions().replace_values(values, "Options")
        update = TrafficUpdate(
            deleted_edge_ids=options.edge_id, deleted_closure_ids=options.closure_id, deletes_all=not values
        )
        before, after = (self.state.apply_update(each, now_s) for each in (TrafficUpdate(), update))
        return ApiResponse(200, to_json({"deleted": before.row_count - after.row_count}), traffic_update=update)

    def _list_speeds(self, speeds: pa.Table) -> list[Row]:
        edge_ids = self.network.edge_ids.take(self.network.edge_ids.find_rows(speeds["edge_id"]))
        columns = {"edge_id": edge_ids, "speed_kph": speeds["speed_kph"], "time": _get_times(speeds, "time")}
        return to_json_rows(pa.table(columns))

    def _list_closures(self, closures: pa.Table, has_geometry: bool) -> list[Row]:
        offsets, edge_ids = flatten_lists(closures["edges"])
        edges = self.network.edge_ids.find_rows(edge_ids)
        columns = {name: closures[name] for name in ("closure_id", "edge_id", "osm_way_id", "polygon", "speed_kph")}
        columns |= {name: _get_times(closures, name) for name in ("start", "end")}
        rows = to_json_rows(
            pa.table(columns | {"edges": build_list_column(offsets, self.network.edge_ids.take(edges))})
        )
        if has_geometry:
            lines = PartialRoutes.from_whole_edges(Ragged(np.arange(len(edges) + 1), edges)).build_lines(self.network)
            geometries = np.array([shapely.multilinestrings(each) for each in np.split(lines, offsets[1:-1])], object)
            rows = [row | {"geometry": geometry} for row, geometry in zip(rows, to_geojson(geometries), strict=False)]
        return rows


def _select_valid_speeds(network: Network, parsed: ParsedRequest[TableOptions], now_s: float) -> pa.Table:
    """Adds the other reports to `parsed.errors`."""
    table = parsed.table
    speed_kph, time_s = get_floats(table, "speed_kph"), np.nan_to_num(get_floats(table, "time"), nan=now_s)
    violations = {
        "`edge_id` is not an edge of the network.": network.edge_ids.find_rows(table["edge_id"]) < 0,
        f"`speed_kph` must be from 0 to {MAX_SPEED_KPH}.": ~((speed_kph >= 0) & (speed_kph <= MAX_SPEED_KPH)),
        "`time` must be within the last hour.": (time_s <= now_s - SPEED_TTL_S) | (time_s > now_s + _MAX_CLOCK_SKEW_S),
    }
    for message, mask in violations.items():
        parsed.errors = dict.fromkeys(np.flatnonzero(mask).tolist(), message) | parsed.errors
    columns = [table["edge_id"].cast(pa.string()), speed_kph, np.minimum(time_s, now_s)]
    return pa.table(columns, schema=EMPTY_SPEEDS.schema).filter(~np.any(list(violations.values()), axis=0))


def _get_times(table: pa.Table, name: str) -> pa.Array:
    return to_timestamps(get_floats(table, name))
