"""WKT and WKB from users. GEOS reads collections by recursion, so deep nesting would overflow its stack."""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from mobility.kernels.arrays import ObjectArray
from mobility.tables.values import to_mask

# No WKB this short can nest deeply enough to overflow the stack.
_MAX_UNCHECKED_BYTES = 1 << 14
_LINESTRING, _MULTILINESTRING = 2, 5


def parse_geometries(column: pa.Array) -> ObjectArray:
    """Shapely geometries from text or bytes, with None for what cannot be read. Any point or line can."""
    values = column.to_numpy(zero_copy_only=False)
    with np.errstate(all="ignore"):
        if column.type == pa.string():
            values[to_mask(pc.greater(pc.count_substring(column, "collection", ignore_case=True), 1))] = None
            return shapely.from_wkt(values, on_invalid="ignore")
        for row in np.flatnonzero(to_mask(pc.greater(pc.binary_length(column), _MAX_UNCHECKED_BYTES))):
            values[row] = values[row] if _has_only_lines(values[row]) else None
        return shapely.from_wkb(values, on_invalid="ignore")


def _has_only_lines(wkb: bytes) -> bool:
    start = 0
    while start + 13 <= len(wkb) and wkb[start] in (0, 1):
        order = "><"[wkb[start]]
        (code,) = struct.unpack_from(f"{order}I", wkb, start + 1)
        # ISO gives Z and M in the thousands. PostGIS gives them, and an SRID, in the top three bits.
        thousands, geometry_type = divmod(code & 0xFFFF, 1000)
        axes = 2 + bool(thousands in (1, 3) or code >> 31) + bool(thousands in (2, 3) or code >> 30 & 1)
        if geometry_type != _LINESTRING and (geometry_type != _MULTILINESTRING or start):
            return False
        start += 9 + 4 * (code >> 29 & 1)
        start += 8 * axes * struct.unpack_from(f"{order}I", wkb, start - 4)[0] if geometry_type == _LINESTRING else 0
    return 0 <= len(wkb) - start < 13
