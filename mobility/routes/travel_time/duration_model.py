"""The stored correction of a route's travel time."""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import FloatArray
from mobility.kernels.keyed_sums import KeyedSums
from mobility.routes.travel_time.congestion import Congestion, sum_delays
from mobility.routes.travel_time.edge_fit import EdgeEvidence
from mobility.routes.travel_time.edge_times import TimedPaths, TravelTimes, compute_hour_of_week
from mobility.routes.travel_time.features import ZONE

QUANTILES = (0.1, 0.5, 0.9)


class Correction(NamedTuple):
    """Two MLPs, whose outputs are log ratios of a duration to `the sum of its edge times * its hour's factor`.

    A layer has a row for each input, and a last row of biases.
    """

    # Four rows, by features: an input is `(clip(feature, row 0, row 1) - row 2) * row 3`.
    scaling: FloatArray
    # From all features to `QUANTILES`.
    first_layer: FloatArray
    second_layer: FloatArray
    output_layer: FloatArray
    # From the features that need no route to the first MLP's median.
    matrix_layer: FloatArray
    matrix_output_layer: FloatArray


class DurationModel(NamedTuple):
    correction: Correction
    # See `build_edge_table`.
    edge_table: FloatArray
    # Zones by lon and lat. An edge belongs to the nearest.
    zone_centres: FloatArray
    congestion: Congestion
    evidence: EdgeEvidence


def sum_trip_delays(
    trips: TimedPaths, times: TravelTimes, evidence: EdgeEvidence, edge_table: FloatArray, zone_count: int
) -> KeyedSums:
    """`sum_delays`, against the durations that the edge times alone predict."""
    driving_s = evidence.driving_fraction * trips.paths.sum_driven(times.edge_s)
    expected_s = (driving_s + evidence.overhead_s) * times.hour_factor[compute_hour_of_week(trips.start_s)]
    return sum_delays(trips, expected_s, times.edge_s, edge_table[:, ZONE].astype(np.int64), zone_count)
