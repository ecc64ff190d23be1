"""Item graphs, and Cleora: each iteration replaces a node's vector by its neighbours' L2-normalised weighted mean."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy import sparse

from mobility.destinations.examples import get_trip_rows
from mobility.execution.executor import Executor
from mobility.kernels.arrays import FloatArray, IntArray

# One iteration over a whole graph: `propagate_vectors`, or `propagate_in_shards` with its executor.
Propagator = Callable[[sparse.csr_array, FloatArray], FloatArray]
COVISIT_WINDOW = 8
_SHARD_BYTES = 32 << 20


class ItemGraphs(NamedTuple):
    """The results of `build_transition_graph` and `build_covisit_graph`."""

    transitions: sparse.csr_array
    covisits: sparse.csr_array


def count_transitions(items: IntArray, prefix_lengths: IntArray, item_count: int, lag: int = 1) -> sparse.csr_array:
    """[items, items]: how often the column's item occurs `lag` stays after the row's item in a trip."""
    rows = np.flatnonzero((prefix_lengths >= lag) & (items >= 0))
    rows = rows[items[rows - lag] >= 0]
    pairs = items[rows - lag], items[rows]
    return sparse.csr_array((np.ones(len(rows), np.float32), pairs), (item_count, item_count))


def build_covisit_graph(items: IntArray, prefix_lengths: IntArray, item_count: int) -> sparse.csr_array:
    """Symmetric counts of items at most COVISIT_WINDOW stays apart, weighted by 1 / sqrt(lag)."""
    forward: sparse.csr_array = sum(
        count_transitions(items, prefix_lengths, item_count, lag) * lag**-0.5 for lag in range(1, COVISIT_WINDOW + 1)
    )
    return sparse.csr_array(forward + forward.T, dtype=np.float32)


def build_transition_graph(items: IntArray, prefix_lengths: IntArray, item_count: int) -> sparse.csr_array:
    """The bipartite graph of transition counts. Its nodes are the origins, START, the destinations, and END."""
    trips = get_trip_rows(prefix_lengths)
    start_counts, end_counts = (
        np.bincount(items[rows] + 1, minlength=item_count + 1)[1:].astype(np.float32)
        for rows in (trips.first_values, trips.last_values)
    )
    transitions = count_transitions(items, prefix_lengths, item_count)
    forward = sparse.block_array([[transitions, end_counts[:, None]], [start_counts[None, :], None]])
    return sparse.block_array([[None, forward], [forward.T, None]], format="csr")


def initialize_vectors(node_count: int, dimensions: int, rng: np.random.Generator) -> FloatArray:
    vectors = rng.random((node_count, dimensions), np.float32)
    vectors -= 0.5
    return vectors


def propagate_vectors(graph: sparse.csr_array, vectors: FloatArray) -> FloatArray:
    """One iteration for the rows of `graph`, which may be a slice of the nodes."""
    result = np.empty((graph.shape[0], vectors.shape[1]), np.float32)
    offsets, neighbours = graph.indptr.astype(np.int64), graph.indices.astype(np.int32, copy=False)
    _sum_neighbours(offsets, neighbours, graph.data.astype(np.float32, copy=False), vectors, result)
    return result


def propagate_in_shards(executor: Executor, graph: sparse.csr_array, vectors: FloatArray) -> FloatArray:
    """Bit-identical to `propagate_vectors`. Each task takes a range of nodes and reads `vectors` from shared memory."""
    if executor.parallelism == 1:
        return propagate_vectors(graph, vectors)
    shard_count = min(len(vectors), max(executor.parallelism, math.ceil(vectors.nbytes / _SHARD_BYTES)))
    bounds = np.linspace(0, len(vectors), shard_count + 1).astype(np.int64)
    return np.vstack(
        executor.map_tasks(_propagate_shard, vectors, [graph[start:end] for start, end in pairwise(bounds)])
    )


def _propagate_shard(vectors: FloatArray, shard: sparse.csr_array) -> FloatArray:
    return propagate_vectors(shard, vectors)


def run_cleora(
    graph: sparse.csr_array, vectors: FloatArray, iterations: Sequence[int], propagate: Propagator = propagate_vectors
) -> Iterator[FloatArray]:
    """Yields the vectors after each iteration count in `iterations`, in ascending order."""
    for iteration in range(1, max(iterations, default=0) + 1):
        vectors = propagate(graph, vectors)
        if iteration in iterations:
            yield vectors


def concatenate_item_vectors(vectors: FloatArray) -> FloatArray:
    """Concatenates each item's origin and destination vectors from a transition graph."""
    return np.hstack([half[:-1] for half in np.split(vectors, 2)])


@njit(cache=True, fastmath=True, nogil=True)
def _sum_neighbours(
    offsets: IntArray, neighbours: IntArray, weights: FloatArray, vectors: FloatArray, result: FloatArray
) -> None:
    # After L2 normalisation, a weighted sum equals a weighted mean.
    for node in range(len(result)):
        total = result[node]
        for axis in range(len(total)):
            total[axis] = 0
        start, stop = offsets[node], offsets[node + 1]
        unrolled_stop = stop - (stop - start) % 4
        # The loop is bound by memory latency. Unrolling overlaps the loads of four vectors.
        for edge in range(start, unrolled_stop, 4):
            v0, v1 = vectors[neighbours[edge]], vectors[neighbours[edge + 1]]
            v2, v3 = vectors[neighbours[edge + 2]], vectors[neighbours[edge + 3]]
            w0, w1, w2, w3 = weights[edge], weights[edge + 1], weights[edge + 2], weights[edge + 3]
            for axis in range(len(total)):
                total[axis] += w0 * v0[axis] + w1 * v1[axis] + w2 * v2[axis] + w3 * v3[axis]
        for edge in range(unrolled_stop, stop):
            weight, vector = weights[edge], vectors[neighbours[edge]]
            for axis in range(len(total)):
                total[axis] += weight * vector[axis]
        squared_norm = np.float32(0)
        for axis in range(len(total)):
            squared_norm += total[axis] * total[axis]
        scale = np.float32(1 / np.sqrt(squared_norm) if squared_norm > 0 else 0)
        for axis in range(len(total)):
            total[axis] *= scale
