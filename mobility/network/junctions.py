"""The roads that meet at each node, and the attributes of edges that turn-by-turn instructions depend on."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, ObjectArray, Ragged, compute_offsets
from mobility.network.graph import Network
from mobility.network.legs import interpolate_positions
from mobility.network.profiles import FERRY
from mobility.network.roads import get_labels

# A road's bearing is measured over this distance from the junction, because its first segment may be very short.
_BEARING_DISTANCE_M = 15.0
_EXPRESSWAYS, _RAMPS = ("motorway", "trunk"), ("motorway_link", "trunk_link")
# A lower rank is a more important road. A link has the rank of its road.
_RANKS = {"motorway": 0, "trunk": 1, "primary": 2, "secondary": 3, "tertiary": 4}
_STREET_RANK, MINOR_RANK = 5, 7
_MINOR_HIGHWAYS = ("service", "track", "path", "footway", "pedestrian", "cycleway", "steps")


class EdgeLabels(NamedTuple):
    """A dictionary-encoded text column: edge `e` has the label `values[codes[e]]`, which is empty if missing."""

    codes: IntArray
    values: ObjectArray

    @classmethod
    def from_column(cls, network: Network, column: str) -> EdgeLabels:
        encoded: pa.DictionaryArray = get_labels(network.edges, column).fill_null("").dictionary_encode()
        return cls(encoded.indices.to_numpy()[network.edge_rows], encoded.dictionary.to_numpy(zero_copy_only=False))

    def take(self, edges: IntArray) -> ObjectArray:
        return self.values[self.codes[edges]]

    def is_in(self, labels: tuple[str, ...]) -> BoolArray:
        return np.isin(self.values, labels)[self.codes]


class Arms(NamedTuple):
    """An arm is a direction in which a road leaves a node. The two edges of a two-way road share their arms."""

    # For each node, its arms' bearings in ascending order, in whole degrees clockwise from north.
    bearings: Ragged
    # For each edge, the index in `bearings.values` of its arm at its source and at its target.
    at_source: IntArray
    at_target: IntArray

    @classmethod
    def from_network(cls, network: Network) -> Arms:
        edges = np.arange(network.edge_count)
        reach = np.minimum(_BEARING_DISTANCE_M / np.maximum(network.length_m, 1e-9), 1.0)
        keys = []
        for nodes, fractions in ((network.source, reach), (network.target, 1 - reach)):
            x_m, y_m = network.projection.to_metres(*interpolate_positions(network, edges, fractions)[:2])
            bearings = np.degrees(np.arctan2(x_m - network.x_m[nodes], y_m - network.y_m[nodes]))
            keys.append(360 * nodes.astype(np.int64) + np.rint(bearings).astype(np.int64) % 360)
        distinct_keys, indices = np.unique(np.concatenate(keys), return_inverse=True)
        arm_nodes, arm_bearings = np.divmod(distinct_keys, 360)
        offsets = compute_offsets(np.bincount(arm_nodes, minlength=network.node_count))
        return cls(Ragged(offsets, arm_bearings.astype(np.int32)), *np.split(indices.astype(np.int32), 2))

    def get_start_bearings(self, edges: IntArray) -> IntArray:
        """The direction of travel on entering each edge."""
        return self.bearings.values[self.at_source[edges]]

    def get_end_bearings(self, edges: IntArray) -> IntArray:
        """The direction of travel on leaving each edge."""
        return (self.bearings.values[self.at_target[edges]] + 180) % 360


class RoadAttributes(NamedTuple):
    """Arrays have one item for each edge."""

    names: EdgeLabels
    refs: EdgeLabels
    ranks: IntArray
    is_expressway: BoolArray
    is_ramp: BoolArray
    is_link: BoolArray
    is_ferry: BoolArray
    is_roundabout: BoolArray
    arms: Arms
    driving_side: Literal["left", "right"]

    @classmethod
    def from_network(cls, network: Network) -> RoadAttributes:
        names, refs, highways, junctions = (
            EdgeLabels.from_column(network, column) for column in ("name", "ref", "highway", "junction")
        )
        ranks = [
            MINOR_RANK if highway in _MINOR_HIGHWAYS else _RANKS.get(highway.removesuffix("_link"), _STREET_RANK)
            for highway in highways.values
        ]
        is_roundabout = junctions.is_in(("roundabout", "circular"))
        return cls(
            names,
            refs,
            np.array(ranks, np.int8)[highways.codes],
            highways.is_in(_EXPRESSWAYS),
            highways.is_in(_RAMPS),
            highways.is_in(tuple(f"{highway}_link" for highway in _RANKS)),
            highways.is_in((FERRY,)),
            is_roundabout,
            Arms.from_network(network),
            _infer_driving_side(network, is_roundabout),
        )


def compute_turn_angles[Degrees: (IntArray, FloatArray)](bearings_before: Degrees, bearings_after: Degrees) -> Degrees:
    """From -180 to 180 degrees. A right turn is positive."""
    return (bearings_after - bearings_before + 180) % 360 - 180


def _infer_driving_side(network: Network, is_roundabout: BoolArray) -> Literal["left", "right"]:
    """Traffic keeps left where roundabouts run clockwise. A network without roundabouts keeps right."""
    turns = network.turns
    return (
        "left" if network.turn_angle[is_roundabout[turns.source] & is_roundabout[turns.target]].sum() < 0 else "right"
    )
