"""Computes the rows of one matrix."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mobility.kernels.arrays import BoolArray, FloatArray, IntArray, make_read_only
from mobility.network.shortest_paths.many_to_many import LANE_COUNT, compute_path_sums, restrict_hierarchy
from mobility.network.shortest_paths.one_to_many import search_path_sums
from mobility.routes.conditions import replace_reported_share
from mobility.routes.matrix.ends import (
    apply_direct_paths,
    build_sources,
    build_targets,
    find_equal_points,
    select_snaps,
    snap_points,
)
from mobility.routes.search.candidates import Candidates, Points, Snapper
from mobility.routes.travel_time.durations import estimate_matrix_durations_s
from mobility.routes.travel_time.local_time import convert_to_local_time

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel

_SLICE_CELL_COUNT = 1_000_000


class TravelMatrix(NamedTuple):
    """Origins by destinations. A cell is NaN where no route exists, and 0 between equal points."""

    duration_s: FloatArray
    length_m: FloatArray


class _SnappedEnds(NamedTuple):
    origins: Candidates
    destinations: Candidates


class MatrixBuilder:
    """Snaps the points and prepares the destinations once. It is thread-safe.

    Every cell is first computed without the model's conditions. Those whose path meets a closure or a report are then
    searched again, so no other cell changes.
    """

    def __init__(self, model: RouteModel, origins: Points, destinations: Points, time_s: float) -> None:
        """`time_s` is the departure as `RouteModel.align_times` gives it, or NaN."""
        self._model, self._origins, self._destinations = model, origins, destinations
        self._local_s = convert_to_local_time(np.array([time_s], float), model.manifest.get("time_zone")).item()
        self._ends = self._open_ends = self._snap_ends(model.snapper)
        network, conditions, index = model.network, model.conditions, model.matrix_index
        edge_time_s, arc_time_s = model.edge_time_s, index.arc_time_s
        if len(conditions.penalties):
            self._open_ends = self._snap_ends(model.snapper._replace(penalties=conditions.penalties))
            # NaN spreads to the sum over every path that meets such an edge.
            edge_time_s = np.where(conditions.is_affected, np.nan, edge_time_s)
            arc_time_s = index.unpacked.sum_arcs(edge_time_s)
        self._channels = model.costs.edges, edge_time_s, network.length_m
        self._arc_sums = arc_time_s, index.arc_length_m
        targets = build_targets(network, self._ends.destinations, self._channels)
        self._targets = restrict_hierarchy(index.unpacked.hierarchy, self._arc_sums, targets, is_source=False)
        self._usual_origins, self._usual_destinations = (select_snaps(ends).edges for ends in self._ends)
        self.origin_snaps, self.destination_snaps = map(select_snaps, self._open_ends)

    def list_slices(self) -> list[tuple[int, int]]:
        """Arguments for `compute_rows` that cover the matrix, and bound its memory."""
        row_count = len(self._origins.lon)
        step = LANE_COUNT * max(1, _SLICE_CELL_COUNT // (LANE_COUNT * max(len(self._destinations.lon), 1)))
        return [(start, min(start + step, row_count)) for start in range(0, row_count, step)]

    def compute_rows(self, start: int, stop: int) -> TravelMatrix:
        """The rows of the origins `start .. stop`. A cell does not depend on the slice."""
        model, network, rows = self._model, self._model.network, np.arange(len(self._origins.lon))[start:stop]
        origins, origin_edges = self._ends.origins.take(rows), self._usual_origins[rows]
        terminals = build_sources(network, origins, model.scorer.search_costs, self._channels)
        sources = restrict_hierarchy(model.matrix_index.unpacked.hierarchy, self._arc_sums, terminals, is_source=True)
        cells = compute_path_sums(sources, self._targets, network.spatial_ranks[origin_edges].argsort())
        apply_direct_paths(network, origins, self._ends.destinations, self._channels, cells)
        is_equal = find_equal_points(self._origins.take(rows), self._destinations)
        cells[:, is_equal & (origin_edges >= 0)[:, None] & (self._usual_destinations >= 0)] = 0
        matrix = self._convert_cells(cells, rows)
        if len(model.conditions.penalties) and (is_affected := np.isfinite(cells[0]) & np.isnan(cells[1])).any():
            for values, replacements in zip(matrix, self._search_cells(rows, is_affected), strict=True):
                np.copyto(values, replacements, where=is_affected)
        return matrix

    def _snap_ends(self, snapper: Snapper) -> _SnappedEnds:
        # Costs must add up along a path, so the logarithm in a pair's cost is replaced by its tangent at a mean trip.
        usage, (linear_weight, log_weight) = self._model.usage, snapper.weights.route
        mean_cost = (usage.edges * self._model.costs.edges).sum() / max(int(usage.origins.sum()), 1)
        slope = linear_weight + log_weight / (1 + mean_cost)
        return _SnappedEnds(
            snap_points(snapper, self._origins, slope, is_origin=True),
            snap_points(snapper, self._destinations, slope, is_origin=False),
        )

    def _search_cells(self, rows: IntArray, is_needed: BoolArray) -> TravelMatrix:
        """Only the cells of `is_needed` are valid."""
        model, network, conditions = self._model, self._model.network, self._model.conditions
        origins, destinations = self._open_ends.origins.take(rows), self._open_ends.destinations
        turn_costs = model.scorer.search_costs + conditions.penalties[network.turns.target]
        channels = [model.costs.edges + conditions.penalties, model.edge_time_s, network.length_m]
        if len(conditions.reported_s):
            channels += [conditions.replaced_s, conditions.reported_s]
        terminals = (
            build_sources(network, origins, turn_costs, channels),
            build_targets(network, destinations, channels),
        )
        edge_values = np.stack(channels[1:], axis=1, dtype=np.float32)
        cells = search_path_sums(network.turns, turn_costs, edge_values, *make_read_only(terminals), is_needed)
        apply_direct_paths(network, origins, destinations, channels, cells)
        matrix = self._convert_cells(cells, rows)
        if not len(conditions.reported_s):
            return matrix
        return matrix._replace(duration_s=replace_reported_share(matrix.duration_s, cells[1], cells[3], cells[4]))

    def _convert_cells(self, cells: FloatArray, rows: IntArray) -> TravelMatrix:
        """Sets the sums of the cells without a path to NaN, in place."""
        np.copyto(cells[1:], np.nan, where=np.isinf(cells[0]))
        # Subtracting the undriven part of the last edge may leave a rounding error below 0.
        base_s, length_m = np.maximum(cells[1:3], 0, dtype=np.float64)
        ends = self._usual_origins[rows], self._usual_destinations
        return TravelMatrix(estimate_matrix_durations_s(self._model, base_s, length_m, *ends, self._local_s), length_m)
