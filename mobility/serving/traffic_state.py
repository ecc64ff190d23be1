"""The reported speeds and closures that the registry holds, and the changes that requests make to them."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from mobility.routes.travel_time.live_traffic import EMPTY_SPEEDS, select_current_speeds

# A row for each item that a client sent, with exactly one of `edge_id`, `osm_way_id` and `polygon`. `edges` is what
# that selected in the network `network_fingerprint`. With a `speed_kph`, the edges are slow and not closed.
EMPTY_CLOSURES = pa.schema(
    {
        "closure_id": pa.string(),
        "edge_id": pa.string(),
        "osm_way_id": pa.string(),
        "polygon": pa.binary(),
        "speed_kph": pa.float64(),
        "start": pa.float64(),
        "end": pa.float64(),
        "edges": pa.list_(pa.string()),
        "network_fingerprint": pa.string(),
    }
).empty_table()


class TrafficUpdate(NamedTuple):
    """Applying an update twice equals applying it once, so a request may be retried."""

    speeds: pa.Table = EMPTY_SPEEDS
    # They replace the stored rows that have the same `closure_id`.
    closures: pa.Table = EMPTY_CLOSURES
    deleted_edge_ids: Sequence[str] = ()
    deleted_closure_ids: Sequence[str] = ()
    deletes_all: bool = False
    # The network in which the edge ids of `speeds` were checked.
    network_fingerprint: str | None = None


class TrafficState(NamedTuple):
    speeds: pa.Table = EMPTY_SPEEDS
    closures: pa.Table = EMPTY_CLOSURES

    @property
    def row_count(self) -> int:
        return self.speeds.num_rows + self.closures.num_rows

    def apply_update(self, update: TrafficUpdate, now_s: float) -> TrafficState:
        """Also removes the speeds that have expired and the closures that have ended."""
        speeds, closures = TrafficState() if update.deletes_all else self
        speeds = _remove_rows(speeds, "edge_id", update.deleted_edge_ids)
        closures = _remove_rows(
            closures, "closure_id", [*update.deleted_closure_ids, *update.closures["closure_id"].to_pylist()]
        )
        closures = pa.concat_tables([closures, update.closures])
        return TrafficState(
            select_current_speeds(pa.concat_tables([speeds, update.speeds]), now_s),
            closures.filter(pc.greater(closures["end"], now_s).fill_null(True)).combine_chunks(),
        )


def _remove_rows(table: pa.Table, column: str, ids: Sequence[str]) -> pa.Table:
    return table.filter(pc.invert(pc.is_in(table[column], pa.array(ids, pa.string())))) if ids else table
