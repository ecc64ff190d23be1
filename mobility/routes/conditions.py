"""Closures and reported speeds, as they apply to one departure."""

from typing import NamedTuple

import numpy as np

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, make_read_only
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes

NO_PENALTIES: FloatArray = make_read_only(np.zeros(0, np.float32))


class RoadConditions(NamedTuple):
    """Each array has one item for each edge, copies included, or is empty if it would change nothing."""

    # What driving the edge costs more than usual, in nats, or infinity if it is closed. It is never negative, so the
    # hierarchy's costs remain lower bounds.
    penalties: FloatArray = NO_PENALTIES
    # The time to drive the edge at its reported speed, and the learned time that this replaces. 0 without a report.
    reported_s: FloatArray = NO_PENALTIES
    replaced_s: FloatArray = NO_PENALTIES

    @property
    def is_closed(self) -> BoolArray:
        return np.isinf(self.penalties)

    @property
    def is_affected(self) -> BoolArray:
        return (self.penalties > 0) | (self.replaced_s > 0) if len(self.replaced_s) else self.penalties > 0

    def close_edges(self, network: Network, rows: IntArray) -> RoadConditions:
        """Also closes these rows of `network.edges`, and their copies."""
        if not len(rows):
            return self
        penalties = self.penalties.copy() if len(self.penalties) else np.zeros(network.edge_count, np.float32)
        penalties[network.variants.take(rows).values] = np.inf
        return self._replace(penalties=make_read_only(penalties))

    def adjust_durations_s(self, duration_s: FloatArray, routes: PartialRoutes, edge_time_s: FloatArray) -> FloatArray:
        """Takes the usual durations of `routes`, along the last axis."""
        if not len(self.reported_s):
            return duration_s
        sums = map(routes.sum_driven, (edge_time_s, self.replaced_s, self.reported_s))
        return replace_reported_share(duration_s, *sums)

    def split_durations_s(self, duration_s: FloatArray, routes: PartialRoutes, edge_time_s: FloatArray) -> FloatArray:
        """Gives each traversal its reported time, or else a share of the rest of its route's adjusted duration."""
        edges, fractions = routes.edges, routes.compute_driven_fractions()
        usual_s, reported_s = edge_time_s[edges.values] * fractions, np.zeros(len(fractions))
        if len(self.reported_s):
            usual_s -= self.replaced_s[edges.values] * fractions
            reported_s = self.reported_s[edges.values] * fractions
        factors = np.maximum(duration_s - edges.sum_rows(reported_s), 0) / np.maximum(edges.sum_rows(usual_s), 1e-9)
        return usual_s * factors.repeat(edges.sizes) + reported_s


def replace_reported_share(
    duration_s: FloatArray, base_s: FloatArray, replaced_s: FloatArray, reported_s: FloatArray
) -> FloatArray:
    """Replaces the share `replaced_s / base_s` of each usual duration with `reported_s`."""
    return duration_s * np.maximum(1 - replaced_s / np.maximum(base_s, 1e-9), 0) + reported_s
