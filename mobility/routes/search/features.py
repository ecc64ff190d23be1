"""The default network's inputs beyond those of the paper. `training/encoding.py` computes the same in torch."""

from typing import NamedTuple

import numpy as np
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.graph import Network

TURN_FEATURE_COUNT = 12


class TurnGeometry(NamedTuple):
    """The turn graph in CSR form, with its geometry."""

    offsets: IntArray
    target: IntArray
    # For each turn: the cosine and sine of its angle, and whether it is a U-turn.
    angle_features: FloatArray
    # For each edge: x and y of its source, then of its target.
    endpoints_km: FloatArray


def build_turn_geometry(network: Network) -> TurnGeometry:
    angles = np.column_stack([np.cos(network.turn_angle), np.sin(network.turn_angle), network.is_u_turn])
    positions_km = np.column_stack([network.x_m, network.y_m]) / 1000
    endpoints_km = np.hstack([positions_km[network.source], positions_km[network.target]])
    turns = network.turns
    return TurnGeometry(turns.offsets, turns.target, angles.astype(np.float32), endpoints_km.astype(np.float32))


@njit(cache=True, fastmath=True, forceinline=True, _nrt=False)
def fill_turn_features(geometry: TurnGeometry, turn: int, origin: int, destination: int, out: FloatArray) -> None:
    """Writes the features of `turn`, on a trip from the edge `origin` to the edge `destination`, to `out`."""
    ends, edge, angles = geometry.endpoints_km, geometry.target[turn], geometry.angle_features
    east, north = ends[edge, 2] - ends[edge, 0], ends[edge, 3] - ends[edge, 1]
    remaining_east, remaining_north = ends[destination, 0] - ends[edge, 0], ends[destination, 1] - ends[edge, 1]
    travelled_east, travelled_north = ends[edge, 0] - ends[origin, 2], ends[edge, 1] - ends[origin, 3]
    epsilon = np.float32(1e-6)
    edge_km = np.sqrt(east**2 + north**2 + epsilon)
    remaining_km = np.sqrt(remaining_east**2 + remaining_north**2 + epsilon)
    remaining_after_km = np.sqrt((remaining_east - east) ** 2 + (remaining_north - north) ** 2 + epsilon)
    travelled_km = np.sqrt(travelled_east**2 + travelled_north**2 + epsilon)
    out[0], out[1], out[2] = angles[turn, 0], angles[turn, 1], angles[turn, 2]
    out[3] = (east * remaining_east + north * remaining_north) / (edge_km * remaining_km)
    out[4] = (east * remaining_north - north * remaining_east) / (edge_km * remaining_km)
    out[5] = (remaining_km - remaining_after_km) / edge_km
    out[6] = np.sqrt(remaining_km) - 1
    out[7] = 1 / (1 + 10 * remaining_after_km)
    out[8] = edge == destination
    out[9] = (east * travelled_east + north * travelled_north) / (edge_km * travelled_km)
    out[10] = (east * travelled_north - north * travelled_east) / (edge_km * travelled_km)
    out[11] = travelled_km / (travelled_km + remaining_km)
