"""EMDE's item codes and sparse sketches.

An item's code selects one bucket in each of `depth` partitions of `width` buckets. Codes have shape [items, depth], and
bucket indices are global: those of partition `d` start at `d * width`.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from scipy import sparse

from mobility.destinations.emde.cleora import (
    ItemGraphs,
    Propagator,
    concatenate_item_vectors,
    initialize_vectors,
    run_cleora,
)
from mobility.destinations.encoding import EncodedStays, fill_nan
from mobility.destinations.positions import draw_frequencies
from mobility.destinations.settings import SketchSettings
from mobility.destinations.vocabulary import Vocabulary
from mobility.kernels.arrays import FloatArray, IntArray

# A prefix has one sketch for its first item, one for its last, and one for its decayed sequence.
SKETCHES_PER_PREFIX = 3
_CATEGORY_DEPTH = 2
_RANDOM_BUCKET_FRACTION = 0.25


class Sketches(NamedTuple):
    """Sketches in CSR form: sketch `i` has `weights` in `buckets`, from `offsets[i]` to `offsets[i + 1]`."""

    offsets: IntArray
    buckets: IntArray
    weights: FloatArray


def compute_dlsh_codes(vectors: FloatArray, depth: int, width: int, rng: np.random.Generator) -> IntArray:
    """Density-dependent LSH: each bit of a bucket index is a random projection, thresholded at its median."""
    bit_count = width.bit_length() - 1
    planes = rng.standard_normal((vectors.shape[1], depth * bit_count), np.float32)
    # Scaling the planes standardises the vectors. The median threshold makes centring unnecessary.
    projections = (planes / (vectors.std(axis=0)[:, None] + 1e-9)).T @ vectors.T
    bits = projections > np.median(projections, axis=1, keepdims=True)
    return np.einsum("dbp,b->pd", bits.reshape(depth, bit_count, -1), 1 << np.arange(bit_count))


def compute_item_codes(
    graphs: ItemGraphs,
    vocabulary: Vocabulary,
    settings: SketchSettings,
    propagate: Propagator,
    rng: np.random.Generator,
) -> IntArray:
    """DLSH codes of the Cleora embeddings, random codes, and codes of the items' coordinates and categories."""
    width, item_count = settings.width, vocabulary.item_count
    assert width is not None
    codes = []
    initial_vectors = initialize_vectors(graphs.transitions.shape[0], settings.dimensions, rng)
    for vectors in run_cleora(graphs.transitions, initial_vectors, settings.iterations, propagate):
        codes.append(compute_dlsh_codes(concatenate_item_vectors(vectors), settings.directed_depth, width, rng))
    if settings.covisit_depth:
        initial_vectors = initialize_vectors(item_count, settings.dimensions, rng)
        for vectors in run_cleora(graphs.covisits, initial_vectors, settings.covisit_iterations, propagate):
            codes.append(compute_dlsh_codes(vectors, settings.covisit_depth, width, rng))
    codes.append(rng.integers(width, size=(item_count, settings.random_depth)))
    if settings.position_depth and vocabulary.traits.has_positions:
        angles = vocabulary.item_positions_km @ draw_frequencies(vocabulary.move_scale_km, rng)
        vectors = fill_nan(np.hstack([np.sin(angles), np.cos(angles)]), 0)
        codes.append(compute_dlsh_codes(vectors, settings.position_depth, width, rng))
    if settings.position_depth and vocabulary.traits.has_categories:
        category_codes = rng.integers(width, size=(vocabulary.count_codes("categories"), _CATEGORY_DEPTH))
        codes.append(category_codes[vocabulary.item_categories])
    buckets = np.hstack(codes)
    return np.ascontiguousarray(buckets + np.arange(buckets.shape[1]) * width, np.int32)


def extend_item_codes(codes: IntArray, covisits: sparse.csr_array, width: int, rng: np.random.Generator) -> IntArray:
    """Appends codes for the items of `covisits` after those of `codes`.

    In each partition, a new item takes the bucket of an old neighbour, drawn by weight. A fraction of its buckets, and
    all those of an item without old neighbours, are random, which distinguishes it from its neighbours.
    """
    old_count, depth = codes.shape
    graph = covisits[old_count:, :old_count]
    cumulative = np.append(0, np.cumsum(graph.data, dtype=np.float64))
    starts, stops = cumulative[graph.indptr[:-1], None], cumulative[graph.indptr[1:], None]
    shape = graph.shape[0], depth
    entries = cumulative.searchsorted(starts + rng.random(shape) * (stops - starts), side="right") - 1
    inherited = codes[np.append(graph.indices, 0)[entries], np.arange(depth)]
    is_random = (starts == stops) | (rng.random(shape) < _RANDOM_BUCKET_FRACTION)
    random_codes = rng.integers(width, size=shape) + np.arange(depth) * width
    return np.vstack([codes, np.where(is_random, random_codes, inherited)]).astype(np.int32)


def compute_prefix_sketches(
    stays: EncodedStays, rows: IntArray, codes: IntArray, settings: SketchSettings, *, normalize: bool
) -> Sketches:
    """The sketches of each row's prefix. With `normalize`, each of their partitions has L2 norm 1."""
    assert settings.width is not None
    max_item_counts = np.minimum(stays.prefix_lengths[rows], settings.history) + SKETCHES_PER_PREFIX - 1
    capacity = int(max_item_counts.sum()) * codes.shape[1]
    offsets = np.zeros(len(rows) * SKETCHES_PER_PREFIX + 1, np.int32)
    sketches = Sketches(offsets, np.empty(capacity, np.int32), np.empty(capacity, np.float32))
    accumulator = np.zeros(codes.shape[1] * settings.width, np.float32)
    margin = int(not settings.whole_history)
    _fill_sketches(
        stays.items,
        stays.prefix_lengths,
        rows,
        codes,
        settings.decay,
        settings.history,
        margin,
        normalize,
        accumulator,
        sketches,
    )
    return Sketches(offsets, sketches.buckets[: offsets[-1]], sketches.weights[: offsets[-1]])


@njit(cache=True, nogil=True)
def _fill_sketches(
    items: IntArray,
    prefix_lengths: IntArray,
    rows: IntArray,
    codes: IntArray,
    decay: float,
    max_length: int,
    margin: int,
    normalize: bool,
    accumulator: FloatArray,
    sketches: Sketches,
) -> None:
    """The sequence sketch omits `margin` stays at each end of the prefix, and covers at most `max_length` stays."""
    size = 0
    for prefix, row in enumerate(rows):
        first_row = row - prefix_lengths[row]
        ranges = (
            (first_row, min(first_row + 1, row)),
            (max(first_row, row - 1), row),
            (max(first_row + margin, row - margin - max_length), row - margin),
        )
        for sketch, (start, stop) in enumerate(ranges):
            size = _append_sketch(items, start, stop, codes, decay, normalize, accumulator, sketches, size)
            sketches.offsets[prefix * SKETCHES_PER_PREFIX + sketch + 1] = size


@njit(cache=True)
def _append_sketch(
    items: IntArray,
    start: int,
    stop: int,
    codes: IntArray,
    decay: float,
    normalize: bool,
    accumulator: FloatArray,
    sketches: Sketches,
    size: int,
) -> int:
    """Appends the decayed sum of `items[start:stop]` and returns the new size. `accumulator` starts and ends zeroed."""
    _, buckets, weights = sketches
    for partition in range(codes.shape[1]):
        first_entry, weight = size, 1.0
        for row in range(stop - 1, start - 1, -1):
            if 0 <= items[row] < len(codes) and weight > 1e-12:
                bucket = codes[items[row], partition]
                if accumulator[bucket] == 0:
                    buckets[size] = bucket
                    size += 1
                accumulator[bucket] += weight
            weight *= decay
        squared_norm = 0.0
        for entry in range(first_entry, size):
            squared_norm += accumulator[buckets[entry]] ** 2
        for entry in range(first_entry, size):
            weights[entry] = accumulator[buckets[entry]] / (np.sqrt(squared_norm) if normalize else 1.0)
            accumulator[buckets[entry]] = 0
    return size
