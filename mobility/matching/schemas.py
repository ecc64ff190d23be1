"""The schemas of recovery's output tables.

Ids have the types that they have in the input. Times have the input's `time_zone`, which is None for zoneless times.
"""

from functools import cache

import pyarrow as pa

from mobility.network.migration.fingerprint import FINGERPRINT_COLUMN


@cache
def build_route_schema(
    time_zone: str | None,
    trip_id_type: pa.DataType,
    edge_id_type: pa.DataType,
    vehicle_id_type: pa.DataType | None = None,
) -> pa.Schema:
    """A row for each part of each trip."""
    time_type = pa.timestamp("ms", time_zone)
    endpoints = ("start_offset_m", "end_offset_m", "origin_lon", "origin_lat", "destination_lon", "destination_lat")
    return pa.schema(
        [
            ("trip_id", trip_id_type),
            ("part", pa.int32()),
            ("status", pa.string()),
            ("edges", pa.list_(edge_id_type)),
            ("length_m", pa.float64()),
            ("start_time", time_type),
            ("end_time", time_type),
            ("confidence", pa.float64()),
            ("entry_times", pa.list_(time_type)),
            *([] if vehicle_id_type is None else [("vehicle_id", vehicle_id_type)]),
            *((name, pa.float64()) for name in endpoints),
            (FINGERPRINT_COLUMN, pa.string()),
        ]
    )


@cache
def build_fix_schema(
    time_zone: str | None,
    trip_id_type: pa.DataType,
    edge_id_type: pa.DataType,
    vehicle_id_type: pa.DataType | None = None,
) -> pa.Schema:
    """A row for each input fix."""
    return pa.schema(
        [
            ("trip_id", trip_id_type),
            *([] if vehicle_id_type is None else [("vehicle_id", vehicle_id_type)]),
            ("time", pa.timestamp("ms", time_zone)),
            ("lon", pa.float64()),
            ("lat", pa.float64()),
            ("status", pa.string()),
            ("part", pa.int32()),
            ("edge_id", edge_id_type),
            *((name, pa.float64()) for name in ("snapped_lon", "snapped_lat", "distance_m")),
        ]
    )


def build_conflict_schema(edge_id_type: pa.DataType) -> pa.Schema:
    """A row for each map conflict. `geometry` is a WKB line in WGS84."""
    return pa.schema(
        [
            ("kind", pa.string()),
            ("trip_count", pa.int64()),
            ("from_edge", edge_id_type),
            ("to_edge", edge_id_type),
            ("example_trip_id", pa.string()),
            ("example_vehicle_id", pa.string()),
            ("geometry", pa.binary()),
        ]
    )
