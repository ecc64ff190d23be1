"""Simulated trips on any network, as routes and as GPS fixes."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field
from scipy.spatial import KDTree

from mobility.errors import InputError
from mobility.kernels.arrays import FloatArray, IntArray, Ragged, concatenate_ranges
from mobility.network.components import label_components
from mobility.network.graph import Network
from mobility.network.migration.fingerprint import FINGERPRINT_COLUMN, build_fingerprint_column
from mobility.network.roads import MAX_ROAD_CLASSES
from mobility.progress import ProgressReporter
from mobility.settings import Settings
from mobility.simulation.route_choice import PerceivedCosts, TripRequests, choose_routes
from mobility.tables.columns import build_list_column, to_ragged
from mobility.tables.zero_copy import to_timestamps

_TRIPS_PER_BATCH = 20_000
_DRIVER_CLASS_COUNT = 4
_HOTSPOT_COUNT = 8
_DESTINATION_CANDIDATE_COUNT = 6
_FOURIER_FEATURE_COUNT = 16
# Monday, 1 January 2024. Hours of the day are in UTC.
_FIRST_DAY_S = 1_704_067_200
_SECONDS_PER_DAY = 86_400


class SimulationSettings(Settings):
    trips: int = Field(10_000, ge=1, le=100_000_000)
    days: int = Field(14, ge=1, le=3650)
    trip_km: float | None = Field(None, gt=0)
    """The typical straight-line length of a trip. Default: 25 mean edges, or a third of the network's width."""
    gps_interval_s: float = Field(15, ge=1)
    gps_noise_m: float = Field(8, ge=0)
    """The standard deviation of a fix's error, east and north."""
    seed: int = Field(0, ge=0)


def write_simulation(network: Network, settings: SimulationSettings, output_directory: Path) -> int:
    """Writes routes.parquet and gps.parquet, marked as simulated in their metadata. Returns the number of fixes."""
    fix_count, writers = 0, None
    with ExitStack() as stack:
        for tables in simulate_trips(network, settings):
            writers = writers or [
                stack.enter_context(
                    pq.ParquetWriter(output_directory / name, table.schema.with_metadata({"simulated": "true"}))
                )
                for name, table in zip(("routes.parquet", "gps.parquet"), tables, strict=True)
            ]
            for writer, table in zip(writers, tables, strict=True):
                writer.write_table(table)
            fix_count += tables[1].num_rows
    return fix_count


def simulate_trips(network: Network, settings: SimulationSettings) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Yields batches of routes and their GPS fixes. Raises InputError if the network has no cycle."""
    simulator = _TripSimulator(network, settings)
    progress = ProgressReporter("Trips simulated", settings.trips)
    for first_id in range(0, settings.trips, _TRIPS_PER_BATCH):
        trip_ids = np.arange(first_id, min(first_id + _TRIPS_PER_BATCH, settings.trips))
        yield simulator.simulate_batch(trip_ids)
        progress.advance(len(trip_ids))


def build_edge_queries(routes: pa.Table) -> pa.Table:
    """For each timed route, the query from its first edge to its last at its start time."""
    edges = to_ragged(routes["edges"])
    endpoints = {"origin_edge": edges.first_values, "destination_edge": edges.last_values}
    return pa.table({"query_id": routes["trip_id"], **endpoints, "time": routes["start_time"]})


def _compute_rush_hour_level(time_s: FloatArray) -> FloatArray:
    """From 0 to 1, with peaks at 8:00 and 17:30 on weekdays."""
    day, hour = np.divmod((time_s - _FIRST_DAY_S) / 3600, 24)
    return (day % 7 < 5) * (np.exp(-((hour - 8) ** 2) / 2) + np.exp(-((hour - 17.5) ** 2) / 3))


def _find_endpoint_edges(network: Network) -> IntArray:
    """The edges of the largest strongly connected component under permitted turns, without restriction copies."""
    turns, is_permitted = network.turns, ~network.is_mid_road_u_turn
    labels = label_components(turns.source[is_permitted], turns.target[is_permitted], network.edge_count, "strong")
    edges = np.flatnonzero(labels[: network.edges.num_rows] == 0)
    if len(edges) < 2:
        raise InputError(f"Cannot simulate trips. {network.origin} has no two edges that are mutually reachable.")
    return edges


class _TripSimulator:
    """Draws a city's demand, driver preferences and congestion once, then trips from them."""

    def __init__(self, network: Network, settings: SimulationSettings) -> None:
        self.network, self.settings, self.rng = network, settings, np.random.default_rng(settings.seed)
        self.endpoint_edges = _find_endpoint_edges(network)
        # An edge's position is that of its target node.
        self.positions_m = np.column_stack([network.x_m, network.y_m])[network.target]
        self.endpoint_index = KDTree(self.positions_m[self.endpoint_edges])
        width_m = max(np.ptp(self.positions_m[self.endpoint_edges], axis=0).max(), 1.0)
        self.trip_length_m = 1000 * (settings.trip_km or 0) or min(25 * network.length_m.mean(), width_m / 3)

        hotspots_m = self.positions_m[self.rng.choice(self.endpoint_edges, _HOTSPOT_COUNT)]
        hotspot_proximity = np.exp(-((KDTree(hotspots_m).query(self.positions_m)[0] / (0.08 * width_m)) ** 2))
        self.demand_weights = (0.1 + hotspot_proximity) * self.rng.lognormal(0, 1, network.edge_count)
        self.costs = self._sample_perceived_costs(hotspot_proximity)
        self.daily_congestion = self.rng.uniform(0.5, 1.5, settings.days)

    def simulate_batch(self, trip_ids: IntArray) -> tuple[pa.Table, pa.Table]:
        network, rng, trip_count = self.network, self.rng, len(trip_ids)
        start_times_s = self._sample_start_times_s(trip_count)
        days = ((start_times_s - _FIRST_DAY_S) // _SECONDS_PER_DAY).astype(int)
        congestion_levels = _compute_rush_hour_level(start_times_s) * self.daily_congestion[days]
        driver_classes = rng.integers(_DRIVER_CLASS_COUNT, size=trip_count)
        requests = TripRequests(*self._sample_endpoints(trip_count), driver_classes, congestion_levels)
        routes = Ragged(*choose_routes(network.turns, network.edge_rows, self.costs, requests, rng.integers(1 << 31)))
        edges = routes.values
        delay_factors = 1.2 * (1 + congestion_levels[routes.row_indices] * self.costs.peak_delay_ratios[edges])
        edge_times_s = (network.free_flow_time_s[edges] + 0.1) * (delay_factors * rng.lognormal(0, 0.15, len(edges)))
        columns = {
            "trip_id": trip_ids,
            "edges": build_list_column(routes.offsets, network.edge_ids.take(edges)),
            "start_time": to_timestamps(start_times_s),
            "end_time": to_timestamps(start_times_s + routes.sum_rows(edge_times_s)),
            "start_offset_m": np.zeros(trip_count),
            "end_offset_m": network.length_m[routes.last_values],
            FINGERPRINT_COLUMN: build_fingerprint_column(network, trip_count),
        }
        return pa.table(columns), self._sample_fixes(trip_ids, routes, edge_times_s, start_times_s)

    def _sample_random_field(self) -> FloatArray:
        """A standard normal value for each edge, correlated over about a fifth of a trip (random Fourier features)."""
        frequencies = self.rng.normal(0, 10 / self.trip_length_m, (2, _FOURIER_FEATURE_COUNT))
        phases = self.rng.uniform(0, 2 * np.pi, _FOURIER_FEATURE_COUNT)
        return np.cos(self.positions_m @ frequencies + phases).sum(axis=1) / np.sqrt(_FOURIER_FEATURE_COUNT / 2)

    def _sample_perceived_costs(self, hotspot_proximity: FloatArray) -> PerceivedCosts:
        network, rng = self.network, self.rng
        shared_bias = 0.2 * self._sample_random_field() + rng.normal(0, 0.25, network.edges.num_rows)[network.edge_rows]
        class_biases = [
            0.1 * self._sample_random_field() + rng.normal(0, 0.15, MAX_ROAD_CLASSES)[network.road_class]
            for _ in range(_DRIVER_CLASS_COUNT)
        ]
        edge_costs_s = (network.free_flow_time_s + 0.1) * np.exp(shared_bias + np.array(class_biases))
        turn_penalties = np.abs(network.turn_angle) * np.where(network.turn_angle > 0, 1.5, 1) + 10 * network.is_u_turn
        turn_penalties[network.is_mid_road_u_turn] = np.inf
        turn_costs_s = np.outer(rng.uniform(2, 7, _DRIVER_CLASS_COUNT), turn_penalties)
        peak_delay_ratios = (0.3 + hotspot_proximity) * np.exp(0.6 * self._sample_random_field())
        heuristic_s_per_m = float(np.quantile(edge_costs_s[0] / np.maximum(network.length_m, 1), 0.1))
        x_m, y_m = self.positions_m.T.copy()
        return PerceivedCosts(edge_costs_s, turn_costs_s, peak_delay_ratios, x_m, y_m, heuristic_s_per_m)

    def _sample_start_times_s(self, trip_count: int) -> FloatArray:
        minute_starts_s = _FIRST_DAY_S + 60.0 * np.arange(self.settings.days * 1440)
        daily_cycle = np.sin(np.pi * (minute_starts_s % _SECONDS_PER_DAY - 3 * 3600) / _SECONDS_PER_DAY) ** 2
        demand = 0.15 + daily_cycle + 1.5 * _compute_rush_hour_level(minute_starts_s)
        start_minutes_s = self.rng.choice(minute_starts_s, trip_count, p=demand / demand.sum())
        return start_minutes_s + self.rng.integers(60, size=trip_count)

    def _sample_endpoints(self, trip_count: int) -> tuple[IntArray, IntArray]:
        """Draws origins by demand, and each destination by demand among candidates about a trip's length away."""
        rng, edges, weights = self.rng, self.endpoint_edges, self.demand_weights[self.endpoint_edges]
        origins = rng.choice(len(edges), trip_count, p=weights / weights.sum())
        shape = (trip_count, _DESTINATION_CANDIDATE_COUNT)
        angles, radii_m = rng.uniform(0, 2 * np.pi, shape), self.trip_length_m * rng.lognormal(0, 0.4, (trip_count, 1))
        directions = np.dstack([np.cos(angles), np.sin(angles)])
        targets_m = self.positions_m[edges[origins], None] + directions * radii_m[..., None]
        # Several edges end at one node, so one of the two nearest is drawn.
        snap_distances_m, candidates = self.endpoint_index.query(targets_m, k=2)
        candidates = np.take_along_axis(candidates, rng.integers(2, size=(*shape, 1)), axis=2)[..., 0]
        utilities = np.log(weights[candidates]) - 10 * snap_distances_m[..., 0] / self.trip_length_m
        destinations = candidates[np.arange(trip_count), (utilities + rng.gumbel(size=shape)).argmax(axis=1)]
        destinations = (destinations + (destinations == origins)) % len(edges)
        return edges[origins], edges[destinations]

    def _sample_fixes(
        self, trip_ids: IntArray, routes: Ragged, edge_times_s: FloatArray, start_times_s: FloatArray
    ) -> pa.Table:
        """Fixes run from the midpoint of a route's first edge to the midpoint of its last.

        The trips are concatenated on one time axis, so that one interpolation serves them all.
        """
        network, settings = self.network, self.settings
        entry_times_s = np.append(0, np.cumsum(edge_times_s))
        first_indices, last_indices = routes.offsets[:-1], routes.offsets[1:] - 1
        first_fix_s = entry_times_s[first_indices] + edge_times_s[first_indices] / 2
        last_fix_s = entry_times_s[last_indices] + edge_times_s[last_indices] / 2
        fix_counts = np.ceil((last_fix_s - first_fix_s) / settings.gps_interval_s).astype(np.int64) + 1
        trips, fix_numbers = (
            np.arange(len(trip_ids)).repeat(fix_counts),
            concatenate_ranges(np.zeros_like(fix_counts), fix_counts),
        )
        fix_times_s = np.minimum(first_fix_s[trips] + fix_numbers * settings.gps_interval_s, last_fix_s[trips])

        points = Ragged(network.shapes.offsets, np.arange(len(network.shapes.x_m))).take(routes.values)
        fractions, traversals = network.segment_index.point_fractions[points.values], points.row_indices
        point_times_s = entry_times_s[traversals] + fractions * edge_times_s[traversals]
        x_m, y_m = (
            np.interp(fix_times_s, point_times_s, axis_m[points.values])
            + self.rng.normal(0, settings.gps_noise_m, len(trips))
            for axis_m in (network.shapes.x_m, network.shapes.y_m)
        )
        lon, lat = network.projection.to_degrees(x_m, y_m)
        time = to_timestamps(fix_times_s + (start_times_s - entry_times_s[first_indices])[trips])
        return pa.table({"trip_id": trip_ids[trips], "time": time, "lon": lon, "lat": lat})
