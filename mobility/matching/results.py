"""The matcher's result for a table of fixes, and its conversion to output tables."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray, Ragged, concatenate_ranges
from mobility.matching.hmm.batch import Matches
from mobility.matching.jit import RecordArray
from mobility.matching.preprocessing.trips import Traces
from mobility.matching.schemas import build_fix_schema, build_route_schema
from mobility.matching.statuses import FixStatus, MatchStatus, get_status_names
from mobility.network.coordinate_checks import check_coordinates
from mobility.network.graph import Network
from mobility.network.migration.fingerprint import build_fingerprint_column
from mobility.network.partial_routes import PartialRoutes
from mobility.tables.columns import get_floats
from mobility.tables.time_zones import get_time_zone
from mobility.tables.zero_copy import (
    StringDecoder,
    pack_bitmap,
    take_ids,
    to_milliseconds,
    to_timestamps,
    wrap_array,
    wrap_floats,
    wrap_lists,
)

_MATCH_STATUS_NAMES, _FIX_STATUS_NAMES = (
    StringDecoder(get_status_names(MatchStatus)),
    StringDecoder(get_status_names(FixStatus)),
)
_PART_NUMBER_TYPE = pa.int32()
# In the route table: length, confidence, two offsets and four endpoint coordinates.
_FLOAT_COLUMN_COUNT = 8


class Recovery(NamedTuple):
    """`network` is unrestricted, so edge indices are rows of its edges table. `confidence` is for each part."""

    network: Network
    gps: pa.Table
    traces: Traces
    matches: Matches
    confidence: FloatArray

    @property
    def edges(self) -> Ragged:
        """The edge indices of each part."""
        return Ragged(self.matches.offsets, self.matches.edges)

    @property
    def partial_routes(self) -> PartialRoutes:
        parts = self.matches.parts
        return PartialRoutes(self.edges, parts["start_fraction"], parts["end_fraction"])

    def check_coordinates(self, source_name: str, rows: slice | IntArray = slice(None)) -> None:
        """Raises CoordinateError if the fixes in `rows` are offset, swapped, not in degrees, or in another area."""
        lon, lat, distances_m = _collect_checked_fixes(self.traces, self.matches.snaps)[:, rows]
        check_coordinates(self.network, lon, lat, distances_m, source_name)

    def build_route_table(self) -> pa.Table:
        """A row for each part of each trip. A trip without a route has one row, whose status gives the reason."""
        gps, network, routes, input_schema = self.gps, self.network, self.partial_routes, self.gps.schema
        driven_m = routes.sum_driven(network.length_m), *routes.compute_offsets_m(network)
        rows, part_numbers, statuses, offsets, (floats, float_bits), (times_ms, time_bits) = _unpack_parts(
            self.traces, self.matches, self.confidence, *driven_m
        )
        part_count, input_names = len(rows), input_schema.names
        if "trip_id" in input_names:
            trip_ids = take_ids(gps.column("trip_id"), rows)
        else:
            trip_ids = self.get_trip_ids().take(self.matches.parts["trip"])
        vehicle_ids = [take_ids(gps.column("vehicle_id"), rows)] if "vehicle_id" in input_names else []
        edge_ids = take_ids(network.edge_ids.ids, self.matches.edges)
        id_types = [ids.type for ids in (trip_ids, edge_ids, *vehicle_ids)]
        schema = build_route_schema(get_time_zone(input_schema, "time"), *id_types)
        # Slicing one Arrow array costs less than wrapping each column, which matters in a call with one trip.
        all_floats, time_list_type = wrap_floats(floats, float_bits), schema.field("entry_times").type
        all_times = wrap_array(times_ms, time_list_type.value_type, time_bits)
        length_m, confidence, *endpoints = [
            all_floats.slice(index * part_count, part_count) for index in range(_FLOAT_COLUMN_COUNT)
        ]
        entry_times = pa.Array.from_buffers(
            time_list_type, part_count, [None, pa.py_buffer(offsets)], 0, 0, [all_times.slice(2 * part_count)]
        )
        columns = [
            trip_ids,
            wrap_array(part_numbers, _PART_NUMBER_TYPE),
            _MATCH_STATUS_NAMES.decode(statuses),
            wrap_lists(offsets, edge_ids),
            length_m,
            all_times.slice(0, part_count),
            all_times.slice(part_count, part_count),
            confidence,
            entry_times,
            *vehicle_ids,
            *endpoints,
            build_fingerprint_column(network, part_count),
        ]
        return pa.Table.from_arrays(columns, schema=schema)

    def build_fix_table(self) -> pa.Table:
        """A row for each input row, in order, with its snapped position or the reason it was dropped."""
        gps, trips, edge_ids = self.gps, self.traces.trips, self.network.edge_ids.ids
        fix_indices = concatenate_ranges(trips["first_fix"], trips["end_fix"] - trips["first_fix"])
        is_dropped = self.traces.statuses != FixStatus.MATCHED.value
        fix_indices = fix_indices[~is_dropped[self.traces.fixes["row"][fix_indices]]]
        snaps = np.zeros(gps.num_rows, self.matches.snaps.dtype)
        snaps[self.traces.fixes["row"][fix_indices]] = self.matches.snaps[fix_indices]
        if "trip_id" in gps.column_names:
            trip_ids = gps["trip_id"]
        else:
            trip_indices = self.compute_trip_indices()
            trip_ids = self.get_trip_ids().take(pa.array(trip_indices, mask=trip_indices < 0))
        vehicle_ids = [gps["vehicle_id"]] if "vehicle_id" in gps.column_names else []
        lon, lat = self.network.projection.to_degrees(snaps["x_m"], snaps["y_m"])
        id_types = [ids.type for ids in (trip_ids, edge_ids, *vehicle_ids)]
        schema = build_fix_schema(get_time_zone(gps.schema, "time"), *id_types)
        columns = [
            trip_ids,
            *vehicle_ids,
            to_timestamps(get_floats(gps, "time")).view(schema.field("time").type),
            gps["lon"],
            gps["lat"],
            _FIX_STATUS_NAMES.decode(self.traces.statuses),
            pa.array(self.matches.parts["number"].astype(np.int32)).take(pa.array(snaps["part"], mask=is_dropped)),
            edge_ids.take(pa.array(snaps["edge"], mask=is_dropped)),
            *(pa.array(values, mask=is_dropped) for values in (lon, lat, snaps["distance_m"])),
        ]
        return pa.Table.from_arrays(columns, schema=schema)

    def compute_trip_indices(self) -> IntArray:
        """For each input row, the index of its trip, or -1 if preprocessing dropped it."""
        trips = self.traces.trips
        sizes = trips["end_fix"] - trips["first_fix"]
        trip_indices = np.full(self.gps.num_rows, -1)
        trip_indices[self.traces.fixes["row"][concatenate_ranges(trips["first_fix"], sizes)]] = np.arange(
            len(trips)
        ).repeat(sizes)
        return trip_indices

    def get_trip_ids(self) -> pa.ChunkedArray:
        """Each trip's id. In a feed without trip ids, that is its vehicle and number, such as `cab7-0`."""
        if "trip_id" in self.gps.column_names:
            return self.gps["trip_id"].take(self.traces.trips["row"])
        trip_numbers = pa.array(self.traces.trips["number"]).cast(pa.string())
        return pc.binary_join_element_wise(self.get_vehicle_ids().cast(pa.string()), trip_numbers, "-")

    def get_vehicle_ids(self) -> pa.ChunkedArray:
        """Each trip's vehicle id, or null if the feed has none."""
        if "vehicle_id" in self.gps.column_names:
            return self.gps["vehicle_id"].take(self.traces.trips["row"])
        return pa.chunked_array([pa.nulls(len(self.traces.trips), pa.string())])


@njit(cache=True)
def _collect_checked_fixes(traces: Traces, snaps: RecordArray) -> FloatArray:
    """The lon, lat and snap distance of each input row. Rows that lie between trips are NaN throughout."""
    columns = np.full((3, len(traces.statuses)), np.nan)
    for row, status in enumerate(traces.statuses):
        if status != FixStatus.VACANT and status != FixStatus.STOPPED and status != FixStatus.DUPLICATE:
            columns[0, row], columns[1, row] = traces.lon[row], traces.lat[row]
    for trip in traces.trips:
        for index in range(trip.first_fix, trip.end_fix):
            columns[2, traces.fixes[index].row] = snaps[index].distance_m
    return columns


@njit(cache=True)
def _unpack_parts(
    traces: Traces,
    matches: Matches,
    confidence: FloatArray,
    length_m: FloatArray,
    start_offset_m: FloatArray,
    end_offset_m: FloatArray,
) -> tuple[IntArray, IntArray, IntArray, IntArray, tuple[FloatArray, IntArray], tuple[IntArray, IntArray]]:
    """Returns each part's input row, number and status, the list offsets, the floats and the times, in Arrow's layout.

    The float columns are concatenated in schema order. The times are all starts, then all ends, then all entries. Both
    come with a validity bitmap.
    """
    count = len(matches.parts)
    rows, part_numbers, statuses = np.empty(count, np.int64), np.empty(count, np.int32), np.empty(count, np.int8)
    floats, is_valid = np.zeros(_FLOAT_COLUMN_COUNT * count), np.zeros(_FLOAT_COLUMN_COUNT * count, np.bool_)
    time_s = np.empty(2 * count + len(matches.entry_s))
    for index, part in enumerate(matches.parts):
        rows[index], part_numbers[index], statuses[index] = traces.trips[part.trip].row, part.number, part.status
        time_s[index], time_s[count + index] = part.start_s, part.end_s
        if part.status == MatchStatus.OK:
            origin, destination = traces.fixes[part.first_fix].row, traces.fixes[part.last_fix].row
            route_values = length_m[index], confidence[index], start_offset_m[index], end_offset_m[index]
            coordinates = traces.lon[origin], traces.lat[origin], traces.lon[destination], traces.lat[destination]
            for column, value in enumerate(route_values + coordinates):
                floats[column * count + index], is_valid[column * count + index] = value, True
    for index, entry_s in enumerate(matches.entry_s):
        time_s[2 * count + index] = entry_s
    offsets = matches.offsets.astype(np.int32)
    return rows, part_numbers, statuses, offsets, (floats, pack_bitmap(is_valid)), to_milliseconds(time_s)
