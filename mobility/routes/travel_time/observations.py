"""Observed trips as the traffic that a departure sees."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from mobility.errors import InputError
from mobility.kernels.keyed_sums import KeyedSums
from mobility.routes.travel_time.congestion import Congestion
from mobility.routes.travel_time.duration_model import sum_trip_delays
from mobility.routes.travel_time.edge_times import extract_timed_trips
from mobility.routes.travel_time.traffic import add_speeds, sum_speeds
from mobility.routes.trips import (
    TRAINING_STATUSES,
    Trips,
    get_routes_schema,
    get_routes_time_zone,
    validate_routes,
)
from mobility.tables.conformance import TableSource, conform_table

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel


class Observations(NamedTuple):
    """Sums over trips, by the slot in which they became known."""

    speeds: KeyedSums
    delays: KeyedSums
    timed_trip_count: int
    route_count: int

    def merge(self, other: Observations) -> Observations:
        return Observations(
            self.speeds.merge(other.speeds),
            self.delays.merge(other.delays),
            self.timed_trip_count + other.timed_trip_count,
            self.route_count + other.route_count,
        )


def observe_traffic(model: RouteModel, routes: TableSource) -> RouteModel:
    """A model under which a departure sees those of `routes` that were known before its ten-minute slot began."""
    observations = sum_observations(model, conform_table(routes, get_routes_schema(model.network)))
    return apply_observations(model, observations, "The observations")


def sum_observations(model: RouteModel, routes: pa.Table) -> Observations:
    """Takes a conformed routes table."""
    network, durations, time_zone = model.network, model.duration_model, model.manifest.get("time_zone")
    validated = validate_routes(network, routes, 1)
    trips = Trips.from_table(validated, TRAINING_STATUSES)
    trips = trips.shift_to(model.align_times(trips.start_s, get_routes_time_zone(routes.schema)))
    timed, delays = extract_timed_trips(network, trips, time_zone), KeyedSums(np.zeros(0, np.int64), np.zeros((0, 2)))
    if durations is not None:
        zone_count = len(durations.zone_centres)
        delays = sum_trip_delays(timed, model.travel_times, durations.evidence, durations.edge_table, zone_count)
    speeds = sum_speeds((network, model.traffic.edges, time_zone), trips)
    return Observations(speeds, delays, len(timed.keys), routes.num_rows)


def apply_observations(model: RouteModel, observations: Observations, source_name: str) -> RouteModel:
    """Raises InputError if the model cannot use observations, or if most are unusable."""
    durations, traffic = model.duration_model, model.traffic
    if durations is None and not traffic.width:
        raise InputError("The model cannot use observations, because it was trained without times or without traffic.")
    if 2 * observations.timed_trip_count < observations.route_count:
        raise InputError(
            f"{source_name}: only {observations.timed_trip_count:,} of {observations.route_count:,} routes both fit "
            "the model's network and have a plausible duration. Give this network's edge ids in `edges`, with "
            "`start_time` and `end_time`, or with `entry_times`."
        )
    if durations is not None:
        congestion = Congestion.from_delays(observations.delays, len(durations.zone_centres))
        durations = durations._replace(congestion=durations.congestion.overlay(congestion))
    return model.replace_components(traffic=add_speeds(traffic, observations.speeds), duration_model=durations)
