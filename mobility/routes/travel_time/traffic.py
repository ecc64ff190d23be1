"""The paper's traffic vector: speeds on the busiest edges over the hour before departure, reduced by PCA."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from mobility.execution.partitions import Partitions
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.kernels.keyed_sums import KeyedSums
from mobility.network.graph import Network
from mobility.routes.travel_time.edge_times import HOURS_PER_WEEK, compute_hour_of_week, extract_timed_paths
from mobility.routes.trips import Trips

BUSIEST_FRACTION = 0.05
# Bounds the table of speeds, which has a row for each slot.
MAX_BUSY_EDGES = 2048
# NeuroMLR is trained on traffic vectors of unit variance.
MAX_COMPONENT = 5.0
# A departure sees the hour that ended when its slot began.
SLOT_S = 600
_SLOTS_PER_HOUR = 3600 // SLOT_S


class Traffic(NamedTuple):
    """An hour's vector is `(speeds - mean_m_s) @ components - mean_vector`, with unobserved edges at their mean."""

    edges: IntArray
    mean_m_s: FloatArray
    components: FloatArray
    mean_vector: FloatArray
    # The sorted slots that follow an hour with observations, and their vectors.
    slots: FloatArray
    observed_vectors: FloatArray
    # One for each hour of the week, and zeros for an unknown time.
    typical_vectors: FloatArray
    # The decayed number of slots behind each typical vector. None before model format 4.
    hour_weights: FloatArray | None = None

    @classmethod
    def create_empty(cls) -> Traffic:
        vector, matrix = np.zeros(0), np.zeros((0, 0), np.float32)
        typical_vectors = np.zeros((HOURS_PER_WEEK + 1, 0), np.float32)
        return cls(vector.astype(np.int64), vector, matrix, vector, vector, matrix, typical_vectors)

    @property
    def width(self) -> int:
        return self.typical_vectors.shape[1]

    def get_vectors(self, time_s: FloatArray) -> FloatArray:
        """The observed vector for each time, or else the typical one for its hour of the week."""
        vectors = self.typical_vectors[compute_hour_of_week(time_s)]
        if len(self.slots):
            rows = np.minimum(np.searchsorted(self.slots, time_s // SLOT_S), len(self.slots) - 1)
            is_observed = self.slots[rows] == time_s // SLOT_S
            vectors[is_observed] = self.observed_vectors[rows[is_observed]]
        return vectors


def fit_traffic(network: Network, partitions: Partitions[Trips], time_zone: str | None, width: int) -> Traffic:
    """The result has fewer than `width` components if the observed speeds have a lower rank."""
    counts = partitions.reduce(_count_timed_traversals, network)
    edge_count = min(math.ceil(BUSIEST_FRACTION * network.edge_count), MAX_BUSY_EDGES)
    edges = np.argsort(-counts, kind="stable")[:edge_count]
    edges = edges[counts[edges] > 0]
    if not len(edges):
        return Traffic.create_empty()
    speeds = partitions.reduce(sum_speeds, (network, edges, time_zone), KeyedSums.merge)
    columns = speeds.keys % len(edges)
    mean_m_s = np.bincount(columns, speeds.values[:, 0]) / np.bincount(columns, speeds.values[:, 1])
    slots, deviations = _compute_hourly_deviations(speeds, mean_m_s)
    components = _compute_principal_components(deviations, width)
    vectors = deviations @ components
    mean_vector = vectors.mean(axis=0)
    vectors = (vectors - mean_vector).astype(np.float32)
    no_history = np.zeros((HOURS_PER_WEEK + 1, vectors.shape[1])), np.zeros(HOURS_PER_WEEK)
    return Traffic(
        edges, mean_m_s, components, mean_vector, slots, vectors, *_average_by_hour(slots, vectors, *no_history)
    )


def update_traffic(
    network: Network, traffic: Traffic, partitions: Partitions[Trips], time_zone: str | None, decay: float
) -> Traffic:
    """Adds new trips, and multiplies the weight of earlier ones by `decay`. The components stay as they are."""
    if not traffic.width:
        return traffic
    speeds = partitions.reduce(sum_speeds, (network, traffic.edges, time_zone), KeyedSums.merge)
    slots, vectors = _project_speeds(traffic, speeds)
    if not len(slots):
        return traffic
    weights = np.zeros(HOURS_PER_WEEK) if traffic.hour_weights is None else traffic.hour_weights
    typical_vectors, hour_weights = _average_by_hour(slots, vectors, traffic.typical_vectors, decay * weights)
    return add_speeds(traffic, speeds)._replace(typical_vectors=typical_vectors, hour_weights=hour_weights)


def add_speeds(traffic: Traffic, speeds: KeyedSums) -> Traffic:
    """Takes the result of `sum_speeds`. Its slots replace those of `traffic`."""
    slots, vectors = _project_speeds(traffic, speeds)
    slots, rows = np.unique(np.append(slots, traffic.slots), return_index=True)
    return traffic._replace(slots=slots, observed_vectors=np.vstack([vectors, traffic.observed_vectors])[rows])


def sum_speeds(shared: tuple[Network, IntArray, str | None], trips: Trips) -> KeyedSums:
    """The sum and the count of speeds, keyed by `slot * len(edges) + the index into edges`."""
    network, edges, time_zone = shared
    timed = extract_timed_paths(network, trips, time_zone)
    edge_columns = np.full(network.edge_count, -1)
    edge_columns[edges] = np.arange(len(edges))
    columns = edge_columns[timed.paths.edges.values]
    path, columns = timed.paths.edges.row_indices[columns >= 0], columns[columns >= 0]
    speed_m_s = (timed.paths.sum_driven(network.length_m) / timed.duration_s)[path]
    # A path's speed is known only once the path has ended.
    keys = (timed.end_s[path] // SLOT_S).astype(np.int64) * len(edges) + columns
    return KeyedSums.from_rows(keys, np.column_stack([speed_m_s, np.ones(len(keys))]).astype(np.float32))


def _count_timed_traversals(network: Network, trips: Trips) -> IntArray:
    return np.bincount(extract_timed_paths(network, trips).paths.edges.values, minlength=network.edge_count)


def _project_speeds(traffic: Traffic, speeds: KeyedSums) -> tuple[FloatArray, FloatArray]:
    """The slots that follow an hour with observations, and their vectors."""
    if not len(speeds.keys):
        return traffic.slots[:0], traffic.observed_vectors[:0]
    slots, deviations = _compute_hourly_deviations(speeds, traffic.mean_m_s)
    vectors = deviations @ traffic.components - traffic.mean_vector
    return slots, vectors.clip(-MAX_COMPONENT, MAX_COMPONENT).astype(np.float32)


def _average_by_hour(
    slots: FloatArray, vectors: FloatArray, previous_vectors: FloatArray, previous_weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """`typical_vectors` and `hour_weights`. An hour of the week without observations takes that hour of other days."""
    hours = compute_hour_of_week(slots * SLOT_S)
    weights = previous_weights + np.bincount(hours, minlength=HOURS_PER_WEEK)
    sums = previous_vectors[:HOURS_PER_WEEK] * previous_weights[:, None]
    np.add.at(sums, hours, vectors)
    daily = sums.reshape(7, 24, sums.shape[1]).sum(axis=0) / np.maximum(weights.reshape(7, 24, 1).sum(axis=0), 1e-9)
    typical = np.where(weights[:, None] > 0, sums / np.maximum(weights[:, None], 1e-9), np.tile(daily, (7, 1)))
    return np.vstack([typical, previous_vectors[-1:]]).astype(np.float32), weights


def _compute_hourly_deviations(speeds: KeyedSums, mean_m_s: FloatArray) -> tuple[FloatArray, sparse.csr_array]:
    """The slots, and slots by edges: the deviation of the preceding hour's speed from the edge's mean."""
    end_slots, column = np.divmod(speeds.keys, len(mean_m_s))
    end_slots, row = np.unique(end_slots, return_inverse=True)
    later_slots = (end_slots[:, None] + np.arange(1, _SLOTS_PER_HOUR + 1)).ravel()
    slots, slot_row = np.unique(later_slots, return_inverse=True)
    window = sparse.csr_array((np.ones(len(slot_row)), (slot_row, np.arange(len(slot_row)) // _SLOTS_PER_HOUR)))

    def sum_by_hour(values: FloatArray) -> sparse.csr_array:
        return window @ sparse.csr_array((values, (row, column)), (len(end_slots), len(mean_m_s)))

    speed_sums, counts = speeds.values.T
    inverse_counts = sum_by_hour(counts)
    inverse_counts.data = 1 / inverse_counts.data
    return slots.astype(float), sum_by_hour(speed_sums - counts * mean_m_s[column]).multiply(inverse_counts).tocsr()


def _compute_principal_components(samples: sparse.csr_array, width: int) -> FloatArray:
    """Columns scaled to give scores of unit variance."""
    mean, ones = samples.mean(axis=0), np.ones((samples.shape[0], 1))
    # ARPACK needs a non-zero matrix with more than `width` rows and columns.
    if abs(samples).max() < 1e-4:
        return np.zeros((samples.shape[1], 0))
    if min(samples.shape) <= 2 * width:
        _, singular_values, axes = np.linalg.svd(samples.toarray() - mean, full_matrices=False)
    else:
        centred = linalg.aslinearoperator(samples) - linalg.aslinearoperator(ones) @ linalg.aslinearoperator(mean[None])
        _, singular_values, axes = linalg.svds(centred, width, rng=0)
    order = np.argsort(-singular_values)[:width]
    # A singular vector's sign is arbitrary, and would depend on rounding.
    axes = axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], 1))
    deviations = singular_values[order] / np.sqrt(samples.shape[0])
    return (axes[order].T / np.maximum(deviations, 1e-6))[:, deviations > 1e-6]
