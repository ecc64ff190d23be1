"""Compares a model with a baseline model on the same trips, also where their networks differ.

The baseline answers each query on its own network. Its route is then moved to the model's network and scored there, so
it misses the roads that it lacks, and a road that has since been removed counts against its precision.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import stdtrit

from mobility.errors import InputError
from mobility.kernels.arrays import FloatArray, IntArray, Ragged
from mobility.network.graph import Network
from mobility.network.migration.edge_matching import NetworkChange
from mobility.network.migration.route_migration import MigrationStatus, match_intervals, migrate_partial_routes
from mobility.network.migration.sources import find_main_matches
from mobility.network.partial_routes import PartialRoutes
from mobility.routes.evaluation.metrics import EdgeIntervals, Overlap, compute_interval_overlap
from mobility.routes.evaluation.scores import COORDINATE_METHOD, predict_coordinate_queries
from mobility.routes.model import RouteModel
from mobility.routes.queries import get_edge_candidates
from mobility.routes.trips import Trips

CONFIDENCE_LEVEL = 0.95
# The model's method in the scores, by the kind of query.
_METHODS = {"coordinate_queries": COORDINATE_METHOD, "edge_queries": "model"}


class Baseline(NamedTuple):
    model: RouteModel
    # From the baseline's network to the evaluated model's.
    change: NetworkChange
    main_matches: IntArray

    @classmethod
    def from_model(cls, model: RouteModel, new_network: Network) -> Baseline:
        change = NetworkChange.from_networks(model.network, new_network)
        return cls(model, change, find_main_matches(change))


def score_baseline(baseline: Baseline, trips: Trips) -> dict[str, Any]:
    """Columns to add to those of `score_trips`. `trips` are on the new network, with times on the baseline's clock.

    A query that the baseline cannot be given, since it lacks the first or the last edge, scores NaN.
    """
    columns: dict[str, Any] = {"baseline_in_training": np.isin(trips.keys, baseline.model.usage.trip_keys)}
    ends = np.stack([trips.edges.first_values, trips.edges.last_values])
    has_ends = (baseline.main_matches[baseline.change.new.edge_rows[ends]] >= 0).all(axis=0)
    for kind, is_scored, score in (
        ("edge_queries", has_ends, _score_edge_queries),
        ("coordinate_queries", trips.has_coordinates, _score_coordinate_queries),
    ):
        overlap = np.full((2, len(trips)), np.nan)
        if is_scored.any():
            overlap[:, is_scored] = score(baseline, trips.take(np.flatnonzero(is_scored)))
        columns |= {f"baseline_{kind}_{name}": values for name, values in zip(Overlap._fields, overlap, strict=True)}
    return columns


def summarize_comparison(baseline: Baseline, scores: pa.Table) -> dict[str, Any]:
    """The entry `baseline` of metrics.json."""
    summary = {
        "edges": baseline.change.mapping.count_changes(),
        "trips_seen_in_training": int(scores["baseline_in_training"].to_numpy().sum()),
        "trips_with_an_end_on_a_new_road": int(np.isnan(scores["baseline_edge_queries_recall"].to_numpy()).sum()),
    }
    comparisons = {}
    for kind, method in _METHODS.items():
        old, new = (
            Overlap._make(scores[prefix + name].to_numpy() for name in Overlap._fields)
            for prefix in (f"baseline_{kind}_", f"{method}.")
        )
        if len(rows := np.flatnonzero(~np.isnan(old.recall))) > 1:
            comparisons[kind] = compare_overlaps(new.take(rows), old.take(rows))
    if not comparisons:
        raise InputError("The baseline can be compared on fewer than 2 trips. Give more routes on roads that it has.")
    return summary | {"comparisons": comparisons}


def compare_overlaps(model: Overlap, baseline: Overlap) -> dict[str, float]:
    """Both F1 scores on the same trips, and a paired confidence interval for their difference, by the delta method."""
    differences, trip_count = _linearize_f1(model) - _linearize_f1(baseline), len(model.recall)
    standard_error = differences.std(ddof=1) / np.sqrt(trip_count)
    margin = float(stdtrit(trip_count - 1, (1 + CONFIDENCE_LEVEL) / 2) * standard_error)
    difference = model.f1 - baseline.f1
    return {
        "trips": trip_count,
        "baseline_f1": baseline.f1,
        "model_f1": model.f1,
        "difference": difference,
        "difference_low": difference - margin,
        "difference_high": difference + margin,
    }


def _linearize_f1(overlap: Overlap) -> FloatArray:
    """Each trip's term in the first-order expansion of F1, in percent, about the two averages."""
    precision, recall = overlap.precision.mean(), overlap.recall.mean()
    weighted = recall**2 * overlap.precision + precision**2 * overlap.recall
    return 200 * weighted / max(float(precision + recall), 1e-12) ** 2


def _score_edge_queries(baseline: Baseline, trips: Trips) -> Overlap:
    old, new, mapping = baseline.change
    ends = np.column_stack([trips.edges.first_values, trips.edges.last_values])
    first, last = (mapping.matches.take(baseline.main_matches[rows]) for rows in new.edge_rows[ends].T)
    origins = get_edge_candidates(old, first.old_rows, is_origin=True)
    destinations = get_edge_candidates(old, last.old_rows, is_origin=False)
    edges = baseline.model.search(origins, destinations, trips.start_s).routes.edges
    # The query gives both end edges, of which the baseline's edges may be only a part.
    given = Ragged(2 * np.arange(len(trips) + 1), ends.ravel()).filter_values((edges.sizes > 0).repeat(2))
    predicted = PartialRoutes(edges, first.old_starts, last.old_ends)
    return _compute_moved_overlap(baseline.change, predicted, PartialRoutes.from_whole_edges(trips.edges), given)


def _score_coordinate_queries(baseline: Baseline, trips: Trips) -> Overlap:
    given = Ragged(np.zeros(len(trips) + 1, np.int64), trips.edges.values[:0])
    predicted = predict_coordinate_queries(baseline.model, trips)
    return _compute_moved_overlap(baseline.change, predicted, trips.routes, given)


def _compute_moved_overlap(
    change: NetworkChange, predicted: PartialRoutes, driven: PartialRoutes, given: Ragged
) -> Overlap:
    """`predicted` is on the old network. `given` lists new edges that count as predicted too."""
    old, new, mapping = change
    predicted = predicted._replace(edges=Ragged(predicted.edges.offsets, old.edge_rows[predicted.edges.values]))
    migrated = migrate_partial_routes(mapping, predicted)
    failed = np.flatnonzero(migrated.statuses != MigrationStatus.OK)
    parts = match_intervals(mapping, predicted.take(failed))
    part_rows = Ragged(parts.offsets, parts.new_rows)
    intervals = (
        EdgeIntervals.from_routes(migrated.routes),
        EdgeIntervals(failed[part_rows.row_indices], parts.new_rows, parts.new_starts, parts.new_ends),
        EdgeIntervals.from_routes(PartialRoutes.from_whole_edges(given)),
    )
    moved = EdgeIntervals._make(map(np.concatenate, zip(*intervals, strict=True)))
    overlap = compute_interval_overlap(new, len(migrated.statuses), moved, EdgeIntervals.from_routes(driven))
    length_m = predicted.take(failed).sum_driven(mapping.old_length_m)
    overlap.precision[failed] *= part_rows.sum_rows(parts.ends_m - parts.starts_m) / np.maximum(length_m, 1e-9)
    return overlap
