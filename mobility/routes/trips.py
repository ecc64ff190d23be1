"""Driven routes as arrays, and their validation."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit
from numpy.typing import NDArray
from pandas.util import hash_array

from mobility.errors import InputError
from mobility.geo.geodesy import is_valid_lon_lat
from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, Ragged, concatenate_ragged
from mobility.network.graph import Network
from mobility.network.migration.fingerprint import check_network_fingerprint
from mobility.network.partial_routes import (
    PartialRoutes,
    convert_offsets_to_fractions,
    get_end_edges,
    project_onto_edges,
)
from mobility.tables.columns import build_list_column, flatten_lists, get_floats, to_ragged
from mobility.tables.schemas import ROUTES, Schema
from mobility.tables.time_zones import get_time_zone

# Enough for one trip in each part of a split.
MIN_TRIP_COUNT = 5
COORDINATE_COLUMNS = ("origin_lon", "origin_lat", "destination_lon", "destination_lat")


class RouteStatus(IntEnum):
    """The result of validating one route."""

    OK = 0
    UNKNOWN_EDGE = 1
    DISCONNECTED = 2
    TOO_SHORT = 3
    HAS_LOOP = 4
    FORBIDDEN_TURN = 5


# No prediction can equal a route with a loop or a forbidden turn, so evaluation omits it. Training splits it.
EVALUATED_STATUSES = (RouteStatus.OK,)
TRAINING_STATUSES = (RouteStatus.OK, RouteStatus.HAS_LOOP, RouteStatus.FORBIDDEN_TURN)


@dataclass(frozen=True)
class Trips:
    """Connected routes of edge indices, with restriction copies where they apply. NaN marks an unknown value."""

    edges: Ragged
    # A hash of each trip's id and edges, by which a model recognises the trips that it was trained on.
    keys: NDArray[np.uint64]
    # Unix seconds. `entry_s` has one item for each edge.
    start_s: FloatArray
    end_s: FloatArray
    entry_s: FloatArray
    # The positions on the first and the last edge, from 0 to 1.
    start_fractions: FloatArray
    end_fractions: FloatArray
    # Trips by `COORDINATE_COLUMNS`: the first and the last GPS fix.
    coordinates: FloatArray

    def __len__(self) -> int:
        return len(self.start_s)

    @classmethod
    def from_table(cls, validated: pa.Table, statuses: tuple[RouteStatus, ...] = EVALUATED_STATUSES) -> Trips:
        """The rows from `validate_routes` that have one of `statuses`."""
        table = validated.filter(np.isin(validated["status"].to_numpy(), statuses))
        names = ("key", "start_s", "end_s", "start_fraction", "end_fraction")
        keys, start_s, end_s, *fractions = (table[name].to_numpy() for name in names)
        coordinates = np.column_stack([table[name].to_numpy() for name in COORDINATE_COLUMNS])
        entry_s = pc.list_flatten(table["entry_s"]).to_numpy()
        return cls(to_ragged(table["edges"]), keys, start_s, end_s, entry_s, fractions[0], fractions[1], coordinates)

    @classmethod
    def concatenate(cls, parts: Sequence[Trips]) -> Trips:
        arrays = (np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)[1:])
        return cls(concatenate_ragged([part.edges for part in parts]), *arrays)

    @property
    def routes(self) -> PartialRoutes:
        """The driven parts. An end with an unknown position covers its whole edge."""
        start_fractions = np.nan_to_num(self.start_fractions, nan=0.0)
        return PartialRoutes(self.edges, start_fractions, np.nan_to_num(self.end_fractions, nan=1.0))

    @property
    def has_coordinates(self) -> BoolArray:
        return np.isfinite(self.coordinates).all(axis=1)

    def take(self, rows: IntArray) -> Trips:
        return Trips(
            self.edges.take(rows),
            self.keys[rows],
            self.start_s[rows],
            self.end_s[rows],
            self.entry_s[self.edges.get_value_indices(rows)],
            self.start_fractions[rows],
            self.end_fractions[rows],
            self.coordinates[rows],
        )

    def shift_to(self, start_s: FloatArray) -> Trips:
        """The same trips and durations, with these start times."""
        shift_s = np.nan_to_num(start_s - self.start_s)
        entry_s = self.entry_s + shift_s[self.edges.row_indices]
        return replace(self, start_s=start_s, end_s=self.end_s + shift_s, entry_s=entry_s)

    def sample(self, count: int) -> Trips:
        """At most `count` trips, drawn with a fixed seed."""
        return self.take(sample_rows(len(self), count))


def sample_rows(row_count: int, count: int) -> IntArray:
    """At most `count` indices below `row_count`, in ascending order, drawn with a fixed seed."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:count])


def find_route_turns(network: Network, routes: Ragged) -> Ragged:
    """The turn after each edge but a route's last, or -1 where two edges do not meet or the turn is forbidden."""
    has_successor = np.ones(len(routes.values), bool)
    has_successor[routes.offsets[1:][routes.sizes > 0] - 1] = False
    offsets, indices = Ragged(routes.offsets, np.arange(len(has_successor))).filter_values(has_successor)
    return Ragged(offsets, network.find_turns(routes.values[indices], routes.values[indices + 1]))


def validate_routes(network: Network, routes: pa.Table, min_edges: int) -> pa.Table:
    """One row for each row of a conformed routes table, with its `status` and the fields of `Trips`.

    Consecutive repeats of an edge count once.
    """
    check_network_fingerprint(network, routes)
    offsets, edge_ids = flatten_lists(routes["edges"])
    edges = Ragged(offsets, network.edge_ids.find_rows(edge_ids))
    entry_s = _read_entry_times(routes, edges)
    is_distinct = (np.diff(edges.values, prepend=-2) != 0) | (np.diff(edges.row_indices, prepend=-1) != 0)
    originals, entry_s = edges.filter_values(is_distinct), entry_s[is_distinct]
    edges = network.substitute_copies(originals)

    turns = find_route_turns(network, edges)
    follows_gap = network.source[edges.values] != network.target[np.roll(edges.values, 1)]
    status = np.select(
        [
            edges.sum_rows(edges.values < 0) > 0,
            edges.sum_rows(follows_gap & (np.diff(edges.row_indices, prepend=-1) == 0)) > 0,
            edges.sizes < min_edges,
            edges.sum_rows(find_loop_midpoints(*originals, network.edge_count)) > 0,
            turns.sum_rows(turns.values < 0) > 0,
        ],
        [
            RouteStatus.UNKNOWN_EDGE,
            RouteStatus.DISCONNECTED,
            RouteStatus.TOO_SHORT,
            RouteStatus.HAS_LOOP,
            RouteStatus.FORBIDDEN_TURN,
        ],
    )
    first_entry_s = np.append(entry_s, np.nan)[np.where(edges.sizes > 0, edges.offsets[:-1], -1)]
    start_s = np.where(np.isnan(get_floats(routes, "start_time")), first_entry_s, get_floats(routes, "start_time"))
    end_s = get_floats(routes, "end_time")
    trip_ids = routes["trip_id"].cast(pa.string()).fill_null("").to_numpy()
    first_edges, last_edges = get_end_edges(edges)
    return pa.table(
        {
            "status": status.astype(np.int8),
            "edges": build_list_column(*edges),
            "key": hash_array(trip_ids, categorize=False) ^ hash_array(edges.sum_rows(edges.values)),
            "start_s": start_s,
            "end_s": np.where(end_s > start_s, end_s, np.nan),
            "entry_s": build_list_column(edges.offsets, entry_s),
            **_read_route_end(network, routes, first_edges, "start", "origin"),
            **_read_route_end(network, routes, last_edges, "end", "destination"),
        }
    )


def get_routes_schema(network: Network) -> Schema:
    """`ROUTES`, under which a marker such as `NA` is an id if `network` has an edge of that id."""
    return ROUTES.with_known_ids(network.edge_ids.row_index)


def get_routes_time_zone(schema: pa.Schema) -> str | None:
    """The time zone of a conformed routes table's departures, or None if they are zoneless."""
    return get_time_zone(schema, "start_time" if "start_time" in schema.names else "entry_times")


def count_statuses(
    statuses: IntArray, source_name: str, usable: tuple[RouteStatus, ...], min_count: int
) -> dict[str, int]:
    """Raises InputError if most routes do not fit the network, or fewer than `min_count` have a `usable` status."""
    counts = np.bincount(statuses, minlength=len(RouteStatus))
    named_counts = {status.name.lower(): int(counts[status]) for status in RouteStatus}
    is_invalid, usable_count = (
        np.isin(statuses, [RouteStatus.UNKNOWN_EDGE, RouteStatus.DISCONNECTED]),
        counts[[*usable]].sum(),
    )
    if is_invalid.sum() > usable_count:
        raise InputError(
            f"{source_name}: most routes do not fit the network ({format_counts(named_counts)}; the first is in row "
            f"{is_invalid.argmax() + 1}). `edges` must list this network's edge ids, not node ids, in driving order."
        )
    if usable_count < min_count:
        raise InputError(
            f"{source_name}: too few usable routes ({format_counts(named_counts)}). Give at least {min_count}."
        )
    return named_counts


def format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count or name == "ok")


def split_rows_by_time(start_s: FloatArray) -> list[IntArray]:
    """The oldest 60%, the next 20% and the newest 20%. Untimed trips count as oldest, in a fixed random order."""
    shuffled = np.random.default_rng(0).permutation(len(start_s))
    order = shuffled[np.argsort(np.nan_to_num(start_s[shuffled], nan=-np.inf), kind="stable")]
    return np.split(order, [len(order) * 3 // 5, len(order) * 4 // 5])


def _read_entry_times(routes: pa.Table, edges: Ragged) -> FloatArray:
    """The entry times of the routes that have one for each edge, and NaN for the other routes."""
    entry_s = np.full(len(edges.values), np.nan)
    if "entry_times" in routes.column_names:
        entry_times = to_ragged(routes["entry_times"])
        rows = np.flatnonzero(entry_times.sizes == edges.sizes)
        entry_s[edges.get_value_indices(rows)] = entry_times.take(rows).values
    return entry_s


def _read_route_end(
    network: Network, routes: pa.Table, edges: IntArray, offset_prefix: str, point_prefix: str
) -> dict[str, FloatArray]:
    """The point at one end of each route, and its fraction along `edges`: by the offset, or else by projection."""
    lon, lat = get_floats(routes, f"{point_prefix}_lon"), get_floats(routes, f"{point_prefix}_lat")
    is_valid = is_valid_lon_lat(lon, lat)
    fractions = convert_offsets_to_fractions(network, edges, get_floats(routes, f"{offset_prefix}_offset_m"))
    if len(rows := np.flatnonzero(is_valid & np.isnan(fractions) & (edges >= 0))):
        fractions[rows] = project_onto_edges(network, edges[rows], lon[rows], lat[rows])
    return {
        f"{offset_prefix}_fraction": fractions,
        f"{point_prefix}_lon": np.where(is_valid, lon, np.nan),
        f"{point_prefix}_lat": np.where(is_valid, lat, np.nan),
    }


@njit(cache=True)
def find_loop_midpoints(offsets: IntArray, edges: IntArray, edge_count: int) -> BoolArray:
    """Marks the item halfway between two visits to an edge. Split before each mark, no route repeats an edge."""
    last_visit, is_midpoint = np.full(edge_count, -1), np.zeros(len(edges), np.bool_)
    for route in range(len(offsets) - 1):
        part_start = offsets[route]
        for index in range(offsets[route], offsets[route + 1]):
            if last_visit[edges[index]] >= part_start:
                part_start = (last_visit[edges[index]] + index + 1) // 2
                is_midpoint[part_start] = True
            last_visit[edges[index]] = index
    return is_midpoint
