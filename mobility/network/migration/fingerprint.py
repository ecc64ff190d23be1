"""Network fingerprints, by which a stored route names the network that its edge ids refer to.

The fingerprint is a column, because table metadata does not survive CSV, pandas or the concatenation of files.
"""

from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mobility.errors import InputError
from mobility.kernels.arrays import IntArray
from mobility.network.graph import Network

FINGERPRINT_COLUMN = "network_fingerprint"
# OpenStreetMap's precision.
_UNITS_PER_DEGREE = 1e7
_fingerprints = WeakKeyDictionary[Network, pa.StringScalar]()


def get_network_fingerprint(network: Network) -> str:
    """A hash of every edge's id and shape. Row order, the ids' type, speeds and restrictions do not affect it."""
    return str(_get_scalar(network))


def build_fingerprint_column(network: Network, row_count: int) -> pa.Array:
    return pa.repeat(_get_scalar(network), row_count)


def find_other_fingerprint(network: Network, routes: pa.Table) -> str | None:
    """The first fingerprint in `routes` that is not that of `network`. Rows may record none."""
    if FINGERPRINT_COLUMN not in routes.column_names:
        return None
    recorded = pc.unique(routes[FINGERPRINT_COLUMN]).to_pylist()
    return next((each for each in recorded if each and each != get_network_fingerprint(network)), None)


def check_network_fingerprint(network: Network, routes: pa.Table) -> None:
    """Raises InputError if a row of `routes` records another network."""
    if (actual := find_other_fingerprint(network, routes)) is not None:
        raise InputError(
            f"The routes' edge ids belong to the network {actual} (column `{FINGERPRINT_COLUMN}`), but the given "
            f"network is {get_network_fingerprint(network)}, in which the same ids may name other roads. Convert them "
            "with `mobility routes migrate --routes ROUTES --from OLD_NETWORK --to NEW_NETWORK --out OUT`."
        )


def hash_shapes(network: Network) -> NDArray[np.uint64]:
    """For each row of `edges`, a hash of its points in driving order."""
    offsets = network.shapes.offsets[: network.edges.num_rows + 1]
    degrees = network.shapes.lon[: offsets[-1]], network.shapes.lat[: offsets[-1]]
    return _hash_sequences(offsets, *(np.rint(axis * _UNITS_PER_DEGREE).astype(np.int64) for axis in degrees))


def _get_scalar(network: Network) -> pa.StringScalar:
    if (scalar := _fingerprints.get(network)) is None:
        scalar = _fingerprints[network] = pa.scalar(_compute_fingerprint(network))
    return scalar


def _compute_fingerprint(network: Network) -> str:
    hashes = _mix_bits(hash_shapes(network) + _hash_ids(network.edges["edge_id"]))
    # The prefix keeps a spreadsheet or a CSV reader from taking the digits for a number.
    return f"n{int(hashes.sum()):016x}"


def _hash_ids(ids: pa.ChunkedArray) -> NDArray[np.uint64]:
    try:
        return _mix_bits(ids.cast(pa.int64()).to_numpy().view(np.uint64))
    except pa.ArrowInvalid:
        text = ids.cast(pa.large_string()).combine_chunks()
        offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset :][: len(text) + 1]
        characters = np.frombuffer(text.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
        return _hash_sequences(offsets - offsets[0], characters.astype(np.int64))


def _hash_sequences(offsets: IntArray, *columns: IntArray) -> NDArray[np.uint64]:
    """A hash of each slice `offsets[i] : offsets[i + 1]` of the 64-bit `columns`, which depends on the order."""
    hashes = (1 + np.arange(offsets[-1]) - offsets[:-1].repeat(np.diff(offsets))).view(np.uint64)
    for column in columns:
        hashes = _mix_bits(_mix_bits(hashes) + column.view(np.uint64))
    return np.diff(np.cumulative_sum(hashes, include_initial=True)[offsets])


def _mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of SplitMix64. Stored routes depend on it, so it is not a library's hash, which may change."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return np.bitwise_xor(values, values >> 31)
