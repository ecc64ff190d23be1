"""NeuroMLR's MLP at search time: its stored weights, and the kernels that compute one turn's logit."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from mobility.kernels.arrays import FloatArray, IntArray, ensure_aligned, make_read_only
from mobility.kernels.prefetch import prefetch
from mobility.kernels.simd import compute_less_mask, fill_vector, load_vector, select_if_less, store_vector, sum_lanes
from mobility.routes.search.features import TURN_FEATURE_COUNT

# The kernels compute this many units at once, in registers.
_BLOCK_WIDTH = 64
_MAX_INTEGER = 127
_QUANTIZATION_BATCH_ROWS = 65_536
# By its cost alone, an exit this far behind has a probability below 0.0004.
_MAX_COST_GAP = 8.0


class InferenceWeights(NamedTuple):
    """The trained NeuroMLR, with its GCN and first layer folded into one vector for each edge in each role."""

    # Edges by units: float32, or int8 after `compress_weights`.
    state: NDArray[np.number]
    exit: NDArray[np.number]
    destination: NDArray[np.number]
    traffic: FloatArray
    turn_features: FloatArray
    widths: IntArray
    # For each later layer its bias and then one row for each input; last, the weights of the output.
    layers: FloatArray
    # Empty for float32 vectors. Otherwise each role's factor for each unit, and a last row with the sum of the offsets.
    scales: FloatArray = np.zeros((0, 0), np.float32)
    # An exit whose cost term is this far below the best one's takes that exit's logit in place of its own.
    max_cost_gap: float = np.inf


class _EdgeVectors(NamedTuple):
    """One role's vectors. One of the two tables is empty, so that models of either type share the compiled kernels."""

    floats: FloatArray
    integers: IntArray
    scales: FloatArray


class Mlp(NamedTuple):
    """`InferenceWeights` with every width padded with zeros to a multiple of `_BLOCK_WIDTH`."""

    state: _EdgeVectors
    exit: _EdgeVectors
    destination: _EdgeVectors
    bias: FloatArray
    traffic: FloatArray
    turn_features: FloatArray
    widths: IntArray
    layers: FloatArray


class MlpWorkspace(NamedTuple):
    """Scratch space for one thread."""

    # The query's terms of the first layer.
    query_activations: FloatArray
    turn_features: FloatArray
    layer_input: FloatArray
    layer_output: FloatArray


def compress_weights(weights: InferenceWeights) -> InferenceWeights:
    """Smaller and faster weights, which predict nearly the same.

    Each unit of the edges' vectors is rounded to one of 255 steps across its range, and `max_cost_gap` is set.
    """
    tables, scales, bias = [], [], np.zeros(weights.widths[0], np.float32)
    for floats in weights[:3]:
        low, high = floats.min(axis=0), floats.max(axis=0)
        middle, scale = (low + high) / 2, np.maximum((high - low) / (2 * _MAX_INTEGER), np.float32(1e-12))
        integers = np.empty(floats.shape, np.int8)
        for start in range(0, len(floats), _QUANTIZATION_BATCH_ROWS):
            rows = slice(start, start + _QUANTIZATION_BATCH_ROWS)
            integers[rows] = np.rint((floats[rows] - middle) / scale).clip(-_MAX_INTEGER, _MAX_INTEGER)
        tables.append(integers)
        scales.append(scale)
        bias += middle
    weights = weights._replace(state=tables[0], exit=tables[1], destination=tables[2])
    return weights._replace(scales=np.stack([*scales, bias]), max_cost_gap=_MAX_COST_GAP)


def build_mlp(weights: InferenceWeights) -> Mlp:
    """Shares the edges' vectors with `weights`, unless their width needs padding."""
    widths = -(-weights.widths.astype(np.int64) // _BLOCK_WIDTH) * _BLOCK_WIDTH

    def pad[Scalar: np.generic](array: NDArray[Scalar], *shape: int) -> NDArray[Scalar]:
        padding = [(0, size - old_size) for size, old_size in zip(shape, array.shape, strict=True)]
        return array if array.shape == shape else np.pad(array, padding)

    scales, roles = pad(weights.scales, 4, widths[0]), []
    for table, role_scales in zip(weights[:3], scales, strict=False):
        padded = pad(table, len(table), widths[0])
        floats: NDArray[Any] = np.zeros((0, 0), np.float32) if len(weights.scales) else padded
        integers: NDArray[Any] = padded if len(weights.scales) else np.zeros((0, 0), np.int8)
        roles.append(_EdgeVectors(floats, integers, role_scales))
    layers, remaining = [], weights.layers
    for layer in range(1, len(widths)):
        matrix, remaining = np.split(remaining, [(weights.widths[layer - 1] + 1) * weights.widths[layer]])
        layers.append(pad(matrix.reshape(-1, weights.widths[layer]), widths[layer - 1] + 1, widths[layer]).ravel())
    traffic, turn_features = (pad(rows, len(rows), widths[0]) for rows in (weights.traffic, weights.turn_features))
    all_layers = np.concatenate([*layers, pad(remaining, widths[-1])])
    return make_read_only(Mlp(roles[0], roles[1], roles[2], scales[3], traffic, turn_features, widths, all_layers))


def create_mlp_workspace(mlp: Mlp) -> MlpWorkspace:
    query, layer_input, layer_output = (ensure_aligned(np.zeros(mlp.widths.max(), np.float32)) for _ in range(3))
    return MlpWorkspace(query, np.zeros(TURN_FEATURE_COUNT, np.float32), layer_input, layer_output)


@njit(cache=True, forceinline=True, _nrt=False)
def prefetch_edge_vector(vectors: _EdgeVectors, edge: int) -> None:
    if len(vectors.integers):
        prefetch(vectors.integers, edge)
    else:
        prefetch(vectors.floats, edge)


@njit(cache=True, forceinline=True, _nrt=False)
def _load_edge_block(vectors: _EdgeVectors, edge: int, unit: int) -> FloatArray:
    index = edge * len(vectors.scales) + unit
    if len(vectors.integers):
        return load_vector(vectors.integers, index, _BLOCK_WIDTH) * load_vector(vectors.scales, unit, _BLOCK_WIDTH)
    return load_vector(vectors.floats, index, _BLOCK_WIDTH)


@njit(cache=True, forceinline=True, _nrt=False)
def set_query_activations(mlp: Mlp, workspace: MlpWorkspace, destination: int, traffic: FloatArray) -> None:
    width = mlp.widths[0]
    for unit in range(0, width, _BLOCK_WIDTH):
        total = load_vector(mlp.bias, unit, _BLOCK_WIDTH) + _load_edge_block(mlp.destination, destination, unit)
        for component in range(len(traffic)):
            total += load_vector(mlp.traffic, component * width + unit, _BLOCK_WIDTH) * traffic[component]
        store_vector(workspace.query_activations, unit, total)


@njit(cache=True, forceinline=True, _nrt=False)
def compute_logit(mlp: Mlp, workspace: MlpWorkspace, state: int, exit_edge: int) -> np.float32:
    """The output for one turn, whose features are in `workspace.turn_features`."""
    query_activations, features, inputs, outputs = workspace
    width, start = mlp.widths[0], 0
    for unit in range(0, width, _BLOCK_WIDTH):
        total = load_vector(query_activations, unit, _BLOCK_WIDTH) + _load_edge_block(mlp.state, state, unit)
        total += _load_edge_block(mlp.exit, exit_edge, unit)
        for feature in range(len(mlp.turn_features)):
            total += load_vector(mlp.turn_features, feature * width + unit, _BLOCK_WIDTH) * features[feature]
        store_vector(inputs, unit, total)
    for layer in range(1, len(mlp.widths)):
        input_width, width = width, mlp.widths[layer]
        _apply_layer(mlp.layers, start, inputs, input_width, outputs, width)
        inputs, outputs, start = outputs, inputs, start + (input_width + 1) * width
    total = fill_vector(0, _BLOCK_WIDTH)
    for unit in range(0, width, _BLOCK_WIDTH):
        activations = load_vector(inputs, unit, _BLOCK_WIDTH)
        total += select_if_less(activations, 0, 0, activations) * load_vector(mlp.layers, start + unit, _BLOCK_WIDTH)
    return sum_lanes(total)


@njit(cache=True, forceinline=True, _nrt=False)
def _apply_layer(
    layers: FloatArray, start: int, inputs: FloatArray, input_width: int, outputs: FloatArray, width: int
) -> None:
    """ReLU, then the linear layer that begins at `layers[start]`. Only the rows of positive inputs are summed."""
    for unit in range(0, width, _BLOCK_WIDTH):
        total = load_vector(layers, start + unit, _BLOCK_WIDTH)
        for block in range(0, input_width, _BLOCK_WIDTH):
            mask = compute_less_mask(fill_vector(0, _BLOCK_WIDTH), load_vector(inputs, block, _BLOCK_WIDTH))
            while mask:
                row = block + np.int64(trailing_zeros(mask))
                mask &= mask - np.uint64(1)
                total += load_vector(layers, start + (row + 1) * width + unit, _BLOCK_WIDTH) * inputs[np.uint64(row)]
        store_vector(outputs, unit, total)
