"""Trips with chosen durations."""

from dataclasses import replace

import numpy as np

from mobility.execution.local import LocalExecutor

WEEK_S = 7 * 86_400


def partition_trips(trips, count=1):
    """`count` partitions and an empty one."""
    parts = [trips.take(rows) for rows in np.array_split(np.arange(len(trips)), count)]
    return LocalExecutor().store_partitions([*parts, trips.sample(0)])


def assign_durations(trips, edge_s, factors=1.0):
    """The trips, each taking `factors` times the driven part of `edge_s`."""
    return replace(trips, end_s=trips.start_s + factors * trips.routes.sum_driven(edge_s))
