"""`routes evaluate --gps`: evaluates recovery on a user's dense GPS, with and without the route model."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.errors import EmptyResultError, InputError
from mobility.matching.diagnostics.summary import RecoverySummary
from mobility.matching.evaluation import TripRoutes, evaluate_intervals, index_fixes
from mobility.matching.matcher import Matcher
from mobility.matching.results import Recovery
from mobility.network.migration.fingerprint import check_network_fingerprint
from mobility.network.partial_routes import PartialRoutes
from mobility.reports.page import Section
from mobility.reports.recovery_scores import build_score_sections
from mobility.tables.ids import IdIndex
from mobility.tables.partitioning import TRIP_KEYS, assign_buckets
from mobility.tables.source import Source

if TYPE_CHECKING:
    from mobility.routes.model import RouteModel

DEFAULT_INTERVALS_S = (60.0, 120.0, 240.0)
# A larger feed is evaluated on a sample of whole trips or vehicles with about this many fixes.
_MAX_SAMPLE_FIX_COUNT = 1_000_000


def evaluate_recovery_sample(
    model: RouteModel,
    source: Source,
    routes: Source | None = None,
    intervals_s: Sequence[float] = DEFAULT_INTERVALS_S,
) -> tuple[dict[str, Any], list[Section]]:
    """Returns metrics for JSON, and report sections. Runs in this process.

    The reference is `routes`, joined on `trip_id`, or else the network-alone match of all the fixes.
    Raises InputError if the inputs leave nothing to evaluate.
    """
    if not intervals_s or not all(0 < interval_s < math.inf for interval_s in intervals_s):
        raise InputError(f"Invalid --intervals {list(intervals_s)}: expected positive seconds, such as 60,120,240.")
    if "time" not in source.types.names or not source.row_count:
        raise InputError(f"{source.name} has no fixes with a `time`, so it cannot be downsampled.")
    matchers = {"network": Matcher(model.network), "model": Matcher(model)}
    known_routes = None if routes is None else routes.read()
    gps, sampling_ratio = _sample_fixes(source, known_routes)
    if known_routes is None:
        gps, reference = _build_dense_reference(gps, matchers["network"], source.name)
    else:
        gps, reference = _join_known_routes(gps, known_routes, matchers["network"], source.name)
    metrics = {
        "reference": "dense match" if known_routes is None else "routes",
        "trips": reference.trip_count,
        "sampled_one_in": sampling_ratio,
        "intervals": evaluate_intervals(matchers, gps, reference, intervals_s),
    }
    return metrics, build_score_sections(metrics)


def _sample_fixes(source: Source, known_routes: pa.Table | None) -> tuple[pa.Table, int]:
    """Returns the fixes of one in `ratio` trips or vehicles, and `ratio`."""
    trip_index = None
    if known_routes is not None and "trip_id" in source.types.names:
        trip_index = IdIndex(pc.unique(known_routes["trip_id"]).drop_null())
    sample, ratio = source.types.empty_table(), 1
    for batch in source.iter_batches():
        batch = batch if trip_index is None else batch.filter(trip_index.find_rows(batch["trip_id"]) >= 0)
        sample = pa.concat_tables([sample, batch.filter(assign_buckets(batch, TRIP_KEYS, ratio) == 0)])
        if sample.num_rows > _MAX_SAMPLE_FIX_COUNT and len(
            half_sample := sample.filter(assign_buckets(sample, TRIP_KEYS, 2 * ratio) == 0)
        ):
            sample, ratio = half_sample, 2 * ratio
    return sample.combine_chunks(), ratio


def _recover_checked(gps: pa.Table, matcher: Matcher, source_name: str) -> Recovery:
    recovery = matcher.recover(gps)
    RecoverySummary.from_recovery(recovery, matcher).check(source_name, matcher.network)
    return recovery


def _build_dense_reference(gps: pa.Table, matcher: Matcher, source_name: str) -> tuple[pa.Table, TripRoutes]:
    recovery = _recover_checked(gps, matcher, source_name)
    gps = index_fixes(gps, recovery.compute_trip_indices())
    reference = TripRoutes.from_table(
        matcher.network, matcher.recover(gps).build_route_table(), len(recovery.traces.trips)
    )
    return _select_complete_trips(gps, reference, f"{source_name}: no trip with times was recovered.")


def _join_known_routes(
    gps: pa.Table, routes: pa.Table, matcher: Matcher, source_name: str
) -> tuple[pa.Table, TripRoutes]:
    """A trip may have several rows in `routes`, as recovered routes do."""
    message = f"{source_name} and --routes share no `trip_id` that has timed fixes and a route on the model's network."
    check_network_fingerprint(matcher.network, routes)
    if not gps.num_rows:
        raise EmptyResultError(message)
    fix_trip_ids = _recover_checked(gps, matcher, source_name).build_fix_table()["trip_id"]
    trip_index = IdIndex(pc.unique(routes["trip_id"]).drop_null())
    parts, trips = PartialRoutes.from_table(matcher.network, routes), trip_index.find_rows(routes["trip_id"])
    has_unknown_edge = np.isin(trips, trips[parts.edges.sum_rows(parts.edges.values < 0) > 0])
    rows = np.flatnonzero((trips >= 0) & ~has_unknown_edge)
    reference = TripRoutes(parts.take(rows), trips[rows], len(trip_index.ids))
    gps, reference = _select_complete_trips(index_fixes(gps, trip_index.find_rows(fix_trip_ids)), reference, message)
    return gps, reference.trim_to_fixes(matcher.network, gps)


def _select_complete_trips(gps: pa.Table, reference: TripRoutes, error_message: str) -> tuple[pa.Table, TripRoutes]:
    """Keeps the trips that have both fixes and a route, and renumbers them."""
    fix_trips = gps["trip_id"].to_numpy()
    is_complete = (np.bincount(fix_trips, minlength=reference.trip_count) > 0) & (reference.count_edges() > 0)
    if not is_complete.any():
        raise EmptyResultError(error_message)
    new_indices = np.where(is_complete, np.cumsum(is_complete) - 1, -1)
    rows = np.flatnonzero(is_complete[reference.trip_indices])
    reference = TripRoutes(
        reference.parts.take(rows), new_indices[reference.trip_indices[rows]], int(is_complete.sum())
    )
    return index_fixes(gps, new_indices[fix_trips]), reference
