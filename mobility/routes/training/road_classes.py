"""Road class codes that a model keeps on every map."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import ndimage

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.graph import Network
from mobility.network.roads import MAX_ROAD_CLASSES, get_labels

_OTHER_CODE = MAX_ROAD_CLASSES - 1
# Little was learned about a class with a smaller fraction of the edges.
_MIN_COMMON_FRACTION = 0.01


def list_road_classes(network: Network) -> tuple[str, ...]:
    """The most frequent labels, in the order of their codes. The last code remains for all other labels."""
    codes, rows = np.unique(network.road_class[: network.edges.num_rows], return_index=True)
    return tuple(_get_class_labels(network).take(rows[codes < _OTHER_CODE]).to_pylist())


def look_up_road_classes(network: Network, labels: tuple[str, ...]) -> IntArray:
    """Each edge's index in `labels`.

    Other labels get the last code if `labels` fills all the others. Otherwise training never saw that code, and they
    get the code of the common class whose median speed is nearest to theirs.
    """
    edge_labels = _get_class_labels(network)
    codes = pc.index_in(edge_labels, pa.array(labels, pa.string())).fill_null(_OTHER_CODE).to_numpy().astype(np.int64)
    is_other = codes == _OTHER_CODE
    if len(labels) < _OTHER_CODE and is_other.any() and not is_other.all():
        log_speeds = compute_log_speeds(network)[: len(codes)]
        known_codes, counts = np.unique(codes[~is_other], return_counts=True)
        common_codes = known_codes[counts >= _MIN_COMMON_FRACTION * counts.sum()]
        other_labels = edge_labels.filter(is_other).dictionary_encode().indices.to_numpy()
        other_speeds = np.asarray(ndimage.median(log_speeds[is_other], other_labels, np.unique(other_labels)))
        gaps = np.abs(other_speeds[:, None] - ndimage.median(log_speeds, codes, common_codes))
        codes[is_other] = common_codes[gaps.argmin(axis=1)][other_labels]
    return codes[network.edge_rows]


def compute_log_speeds(network: Network) -> FloatArray:
    """Each edge's free-flow speed, relative to 10 m/s. Stored models depend on these values."""
    return np.log((network.length_m + 1e-3) / (10 * network.free_flow_time_s + 1e-3))


def _get_class_labels(network: Network) -> pa.Array:
    return pc.coalesce(get_labels(network.edges, "highway"), get_labels(network.edges, "road_class"), "")
