"""The inputs of the networks that correct a route's travel time."""

from typing import NamedTuple

import numpy as np
from numba import njit
from scipy.cluster.vq import vq

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.travel_time.congestion import NETWORK_LEVEL_COUNT, Congestion
from mobility.routes.travel_time.edge_times import HOURS_PER_WEEK
from mobility.routes.travel_time.traffic import SLOT_S

# The first column of each group of features. A matrix has those before `ZONE_CONGESTION`, which need no route.
LOG_TIME, LOG_PACE, LOG_DIRECTNESS = 0, 1, 2
ORIGIN, DESTINATION = 3, 7
HAS_TIME, LOG_HOUR_FACTOR, HARMONICS, WEEKDAYS = 11, 12, 13, 19
NETWORK_CONGESTION = 26
ZONE_CONGESTION = NETWORK_CONGESTION + NETWORK_LEVEL_COUNT
ROUTE = ZONE_CONGESTION + 1
ZONE_FRACTIONS = ROUTE + 8
MATRIX_FEATURE_COUNT = ZONE_CONGESTION

# The columns of `build_edge_table`. Those before `_FREE_FLOW_S` describe an end of a route.
X_KM, Y_KM, _POPULARITY, _LENGTH_KM, _FREE_FLOW_S, _START_BEARING, _END_BEARING, ZONE = range(8)
# Added to distances, so that their logarithms are stable on very short routes.
DISTANCE_FLOOR_KM = 0.1
# In radians.
_MIN_TURN_ANGLE, _MIN_U_TURN_ANGLE = 0.6, 2.6


class FeatureSources(NamedTuple):
    edge_table: FloatArray
    edge_s: FloatArray
    hour_factor: FloatArray
    congestion: Congestion


def compute_edge_centres_km(network: Network) -> FloatArray:
    """Edges by x and y: the midpoint of each edge's nodes."""
    return np.column_stack([axis[network.source] + axis[network.target] for axis in (network.x_m, network.y_m)]) / 2000


def build_edge_table(network: Network, traversals: FloatArray, zone_centres: FloatArray) -> FloatArray:
    """One row of 32 bytes for each edge. Positions are relative to the zones, so they persist across maps."""
    zones_km = np.column_stack(network.projection.to_metres(*zone_centres.T)) / 1000
    centres_km = compute_edge_centres_km(network)
    columns = [
        *(centres_km - zones_km.mean(axis=0)).T,
        np.log1p(traversals[network.edge_rows]),
        network.length_m / 1000,
        network.free_flow_time_s,
        *network.bearings,
        vq(centres_km, zones_km)[0],
    ]
    return np.column_stack(columns).astype(np.float32)


@njit(cache=True, nogil=True)
def compute_features(
    sources: FeatureSources, routes: PartialRoutes, local_s: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Routes by features, and the sum of each route's edge times. A route that takes no time has no features."""
    zone_count = sources.congestion.levels.shape[1] - NETWORK_LEVEL_COUNT
    features, base_s = np.zeros((len(local_s), ZONE_FRACTIONS + zone_count), np.float32), np.zeros(len(local_s))
    offsets, edges = routes.edges
    for row in range(len(local_s)):
        route, fractions = (
            edges[offsets[row] : offsets[row + 1]],
            (routes.start_fractions[row], routes.end_fractions[row]),
        )
        base_s[row] = _fill_route_features(sources.edge_table, sources.edge_s, route, fractions, features[row])
        slot_row = fill_time_features(sources.hour_factor, sources.congestion, local_s[row], features[row])
        for zone in range(zone_count if slot_row >= 0 else 0):
            level = sources.congestion.levels[slot_row, NETWORK_LEVEL_COUNT + zone]
            features[row, ZONE_CONGESTION] += features[row, ZONE_FRACTIONS + zone] * level
    return features, base_s


@njit(cache=True, _nrt=False)
def _fill_route_features(
    table: FloatArray, edge_s: FloatArray, route: IntArray, fractions: tuple[float, float], features: FloatArray
) -> float:
    """Returns the sum of the driven edge times."""
    base_s = length_km = free_flow_s = popularity = x_km = y_km = 0.0
    left_turns = right_turns = u_turns = 0
    for index, edge in enumerate(route):
        fraction = max((fractions[1] if index == len(route) - 1 else 1.0) - (0.0 if index else fractions[0]), 0.0)
        time_s = fraction * edge_s[edge]
        base_s += time_s
        length_km += fraction * table[edge, _LENGTH_KM]
        free_flow_s += fraction * table[edge, _FREE_FLOW_S]
        popularity += time_s * table[edge, _POPULARITY]
        x_km, y_km = x_km + time_s * table[edge, X_KM], y_km + time_s * table[edge, Y_KM]
        features[ZONE_FRACTIONS + int(table[edge, ZONE])] += time_s
        if index:
            angle = table[edge, _START_BEARING] - table[route[index - 1], _END_BEARING]
            angle -= 2 * np.pi * np.rint(angle / (2 * np.pi))
            left_turns, right_turns = left_turns + (angle > _MIN_TURN_ANGLE), right_turns + (angle < -_MIN_TURN_ANGLE)
            u_turns += abs(angle) > _MIN_U_TURN_ANGLE
    if base_s <= 0:
        return 0.0
    first, last = route[0], route[-1]
    squared_km = (table[first, X_KM] - table[last, X_KM]) ** 2 + (table[first, Y_KM] - table[last, Y_KM]) ** 2
    features[LOG_TIME], features[LOG_PACE], features[LOG_DIRECTNESS] = compute_pair_features(
        np.float32(base_s), np.float32(length_km), squared_km
    )
    fill_end_features(table, first, features[ORIGIN:])
    fill_end_features(table, last, features[DESTINATION:])
    counts = np.log(len(route)), np.log1p(left_turns), np.log1p(right_turns), np.log1p(u_turns)
    means = free_flow_s / base_s, popularity / base_s, x_km / base_s, y_km / base_s
    for column, value in enumerate(counts + means):
        features[ROUTE + column] = value
    for column in range(ZONE_FRACTIONS, len(features)):
        features[column] *= np.float32(1 / base_s)
    return base_s


@njit(cache=True, inline="always", error_model="numpy")
def compute_pair_features(
    base_s: np.float32, length_km: np.float32, squared_distance_km: np.float32
) -> tuple[np.float32, np.float32, np.float32]:
    """The features `LOG_TIME`, `LOG_PACE` and `LOG_DIRECTNESS`."""
    log_time, log_length = np.log(base_s), np.log(length_km + np.float32(DISTANCE_FLOOR_KM))
    log_distance = np.float32(0.5) * np.log(squared_distance_km + np.float32(DISTANCE_FLOOR_KM**2))
    return log_time, log_time - log_length, log_distance - log_length


@njit(cache=True, _nrt=False)
def fill_end_features(table: FloatArray, edge: int, features: FloatArray) -> None:
    for column in range(_LENGTH_KM):
        features[column] = table[edge, column]
    features[_LENGTH_KM] = np.log(table[edge, _LENGTH_KM] + 0.001)


@njit(cache=True, _nrt=False)
def fill_time_features(hour_factor: FloatArray, congestion: Congestion, local_s: float, features: FloatArray) -> int:
    """Leaves zeros for an unknown time. Returns the departure's row of `congestion`, or -1."""
    if not np.isfinite(local_s):
        return -1
    hour, angle = int(local_s // 3600 % HOURS_PER_WEEK), 2 * np.pi * (local_s % 86_400 / 86_400)
    features[HAS_TIME] = features[WEEKDAYS + hour // 24] = 1
    features[LOG_HOUR_FACTOR] = np.log(hour_factor[hour] / hour_factor[-1])
    for harmonic in range((WEEKDAYS - HARMONICS) // 2):
        features[HARMONICS + 2 * harmonic] = np.sin((harmonic + 1) * angle)
        features[HARMONICS + 2 * harmonic + 1] = np.cos((harmonic + 1) * angle)
    slot = np.int64(local_s // SLOT_S)
    row = np.searchsorted(congestion.slots, slot)
    if row == len(congestion.slots) or congestion.slots[row] != slot:
        return -1
    for level in range(NETWORK_LEVEL_COUNT):
        features[NETWORK_CONGESTION + level] = congestion.levels[row, level]
    return int(row)
