"""Operations on trips that stay in partitions. Only row indices, samples and sums reach the calling process."""

import numpy as np
import pyarrow as pa

from mobility.errors import InputError
from mobility.execution.executor import Executor
from mobility.execution.partitions import Broadcast, Partitions
from mobility.kernels.arrays import FloatArray, IntArray, Ragged, compute_offsets
from mobility.network.graph import Network
from mobility.routes.settings import RouteSettings
from mobility.routes.training.splitting import cut_loops, split_trips
from mobility.routes.travel_time.local_time import convert_to_local_time
from mobility.routes.travel_time.traffic import Traffic
from mobility.routes.trips import Trips, find_route_turns, sample_rows, split_rows_by_time
from mobility.routes.usage import Usage, add_usage, count_usage
from mobility.tables.columns import build_list_column

PARTITION_TRIP_COUNT = 25_000


def store_trips(trips: Trips, executor: Executor) -> Partitions[Trips]:
    rows = np.arange(len(trips))
    return executor.store_partitions(map(trips.take, np.split(rows, rows[PARTITION_TRIP_COUNT::PARTITION_TRIP_COUNT])))


def count_trips(trips: Partitions[Trips]) -> int:
    return sum(trips.collect(_get_length))


def sample_trips(trips: Partitions[Trips], count: int, executor: Executor) -> Trips:
    """`Trips.sample` of the concatenated partitions."""
    sizes = trips.collect(_get_length)
    sample = _select_rows(trips, sizes, sample_rows(sum(sizes), count), executor)
    return Trips.concatenate(sample.collect(lambda _, partition: partition))


def split_partitions_by_time(trips: Partitions[Trips], executor: Executor) -> list[Partitions[Trips]]:
    """The training, validation and test trips of `split_rows_by_time`, in their original order."""
    start_s = trips.collect(lambda _, partition: partition.start_s)
    sizes = [len(times) for times in start_s]
    return [_select_rows(trips, sizes, np.sort(rows), executor) for rows in split_rows_by_time(np.concatenate(start_s))]


def find_time_range_s(trips: Partitions[Trips]) -> FloatArray:
    """The earliest and the latest departure, or NaN twice."""
    extremes_s = np.concatenate(trips.collect(lambda _, partition: _find_extremes(partition.start_s)))
    return _find_extremes(extremes_s)


def prepare_trips(network: Broadcast[Network], trips: Partitions[Trips], settings: RouteSettings) -> Partitions[Trips]:
    """Legal routes without loops. Raises InputError if none is left."""
    parts = trips.map(_prepare_partition, (network, settings))
    if not count_trips(parts):
        raise InputError(f"No route has min_edges={settings.min_edges} edges between its loops and forbidden turns.")
    return parts


def sum_usage(network: Broadcast[Network], trips: Partitions[Trips]) -> Usage:
    return trips.reduce(lambda network, partition: count_usage(network.get(), partition), network, add_usage)


def build_example_table(shared: tuple[Broadcast[Network], Traffic, str | None], trips: Trips) -> pa.Table:
    """For each trip: the turns taken where there was a choice, its first and last edge, and the traffic vector."""
    network, traffic, time_zone = shared[0].get(), shared[1], shared[2]
    turns = find_route_turns(network, trips.edges)
    exit_counts = np.diff(network.turns.offsets)[network.turns.source[turns.values]]
    choices = Ragged(turns.offsets, turns.values.astype(np.int32)).filter_values(exit_counts > 1)
    vectors = traffic.get_vectors(convert_to_local_time(trips.start_s, time_zone))
    return pa.table(
        {
            "choices": build_list_column(*choices),
            "origin": trips.edges.first_values.astype(np.int32),
            "destination": trips.edges.last_values.astype(np.int32),
            "traffic": build_list_column(np.arange(len(trips) + 1) * traffic.width, vectors.ravel()),
        }
    )


def _get_length(_: None, trips: Trips) -> int:
    return len(trips)


def _find_extremes(values: FloatArray) -> FloatArray:
    return np.array([np.fmin.reduce(values, initial=np.nan), np.fmax.reduce(values, initial=np.nan)])


def _select_rows(trips: Partitions[Trips], sizes: list[int], rows: IntArray, executor: Executor) -> Partitions[Trips]:
    """`rows` are ascending indices in the concatenated partitions. Partitions without any are omitted."""
    offsets = compute_offsets(np.array(sizes))
    pieces = np.split(rows, np.searchsorted(rows, offsets[1:-1]))
    indices = [index for index, piece in enumerate(pieces) if len(piece)] or [0]
    local_rows = executor.store_partitions(pieces[index] - offsets[index] for index in indices)
    return trips.take(indices).zip(local_rows).map(lambda _, pair: pair[0].take(pair[1]))


def _prepare_partition(shared: tuple[Broadcast[Network], RouteSettings], trips: Trips) -> Trips:
    network, settings = shared[0].get(), shared[1]
    return split_trips(network, cut_loops(network, trips) if settings.loops == "cut" else trips, settings.min_edges)
