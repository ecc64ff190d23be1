"""The time zone of a conformed time column, stored in its Arrow field metadata."""

import pyarrow as pa
import pyarrow.compute as pc

TIME_ZONE_KEY = b"mobility.time_zone"


def is_time_zone(name: str) -> bool:
    """Whether `name` is an IANA name or a UTC offset."""
    try:
        pc.assume_timezone(pa.array([0], pa.timestamp("s")), name)
    except pa.ArrowInvalid:
        return False
    return True


def get_time_zone(schema: pa.Schema, column: str) -> str | None:
    """An IANA name, an offset such as `+08:00`, or `UTC`; None if the input's times had no zone.

    Zoned values are Unix seconds, and zoneless values are wall-clock times counted as if in UTC. A column without
    metadata, or an absent one, is `UTC`.
    """
    metadata = schema.field(column).metadata if column in schema.names else None
    return (metadata or {}).get(TIME_ZONE_KEY, b"UTC").decode() or None


def with_time_zone(field: pa.Field, zone: str | None) -> pa.Field:
    """`field` with the metadata that `get_time_zone` reads."""
    return field.with_metadata({TIME_ZONE_KEY: zone or ""})
