"""Road classes and free-flow speeds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.profiles import FERRY, Profile
from mobility.tables.columns import get_floats

# Rarer classes share the last index.
MAX_ROAD_CLASSES = 16


def encode_road_classes(edges: pa.Table) -> IntArray:
    """Numbers the values of `highway`, or else of `road_class`, in descending order of frequency."""
    labels = pc.coalesce(get_labels(edges, "highway"), get_labels(edges, "road_class"), "")
    codes = labels.dictionary_encode().indices.to_numpy()
    ranks = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
    return np.minimum(ranks[codes], MAX_ROAD_CLASSES - 1)


def compute_free_flow_speeds_kph(edges: pa.Table, profile: Profile) -> FloatArray:
    """Each row's `speed_kph`, or else the profile's speed for its `highway`."""
    highways = get_labels(edges, "highway")
    indices = pc.index_in(highways, pa.array(profile.speeds_kph)).fill_null(len(profile.speeds_kph))
    typical_kph = np.array([*profile.speeds_kph.values(), profile.default_speed_kph], np.float64)[indices.to_numpy()]
    given_kph = get_floats(edges, "speed_kph")
    speeds_kph = np.where(np.isfinite(given_kph) & (given_kph > 0), given_kph, typical_kph)
    if profile.is_motorized:
        return speeds_kph
    is_ferry = pc.equal(highways, FERRY).fill_null(False).to_numpy(zero_copy_only=False)
    return np.where(is_ferry, speeds_kph, np.minimum(speeds_kph, typical_kph))


def get_labels(edges: pa.Table, column: str) -> pa.Array:
    """A text column, or nulls if the table lacks it."""
    if column not in edges.column_names:
        return pa.nulls(edges.num_rows, pa.string())
    return take_first_list_item(edges[column].combine_chunks())


def take_first_list_item(text: pa.Array) -> pa.Array:
    """OSMnx writes the values of a merged edge as "['primary', 'secondary']". Other text is returned unchanged."""
    return pc.replace_substring_regex(text, r"""^\[\s*(?:'([^']*)'|"([^"]*)").*$""", r"\1\2")
