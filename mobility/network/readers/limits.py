"""Size limits of network inputs. Each is far above any city, and is checked before the work that it bounds."""

from mobility.errors import LimitExceededError
from mobility.storage.locations import Location

MAX_EDGES = 10_000_000
MAX_POINTS = 100_000_000
# A PBF or compressed file holds about ten times as much as an uncompressed one of its size.
MAX_COMPRESSED_BYTES = 2_000_000_000
MAX_UNCOMPRESSED_BYTES = 10_000_000_000
_COMPRESSED_SUFFIXES = (".pbf", ".o5m", ".gz", ".bz2", ".zip", ".parquet", ".geoparquet")


def check_count(origin: object, count: int, limit: int, unit: str) -> None:
    """Raises LimitExceededError if `count` exceeds `limit`."""
    if count > limit:
        raise LimitExceededError(
            f"{origin} has {count:,} {unit} or more, and the limit is {limit:,}. Clip it to the area of your trips "
            "with `osmium extract --bbox` or `ogr2ogr -spat`."
        )


def check_file_size(file: Location) -> None:
    """Raises LimitExceededError if the file is too large."""
    is_compressed = file.name.lower().endswith(_COMPRESSED_SUFFIXES)
    check_count(file, file.size_bytes, MAX_COMPRESSED_BYTES if is_compressed else MAX_UNCOMPRESSED_BYTES, "bytes")
