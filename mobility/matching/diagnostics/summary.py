"""Statistics of a recovery run. They can be merged across batches, and their size does not grow with the feed."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mobility.errors import EmptyResultError
from mobility.kernels.arrays import FloatArray, IntArray
from mobility.matching.diagnostics.conflicts import ConflictKind, MapConflicts, find_conflicts
from mobility.matching.matcher import Matcher
from mobility.matching.results import Recovery
from mobility.matching.statuses import FixStatus, MatchStatus, get_status_names
from mobility.network.coordinate_checks import CoordinateSample, describe_offset
from mobility.network.graph import Network
from mobility.network.partial_routes import PartialRoutes

CONFIDENCE_BINS = np.linspace(0, 1, 51)
NOISE_BINS_M = np.arange(0, 200.5, 0.5)
_WORST_MATCH_COUNT, _MAX_DRAWN_FIX_COUNT = 9, 2000
# Phones and trackers in cities stay below this.
_MAX_PLAUSIBLE_NOISE_M = 25.0


class MatchExample(NamedTuple):
    """One part of a trip and its fixes, for drawing."""

    confidence: float
    trip_id: str
    vehicle_id: str | None
    part: int
    route: PartialRoutes
    x_m: FloatArray
    y_m: FloatArray


class RecoveryTotals(NamedTuple):
    # By `FixStatus`, and by the `MatchStatus` of each trip's first row.
    fix_counts: IntArray
    trip_counts: IntArray
    split_trip_count: int
    # Routes in each of `CONFIDENCE_BINS`, and trips in each of `NOISE_BINS_M`.
    confidence_histogram: IntArray
    noise_histogram: IntArray
    # For each edge: the traversals, partial ones counting by their fraction, and the number and total time of those
    # that are complete and timed.
    volumes: FloatArray
    timed_counts: IntArray
    time_s: FloatArray
    length_m: float


@dataclass(frozen=True)
class RecoverySummary:
    totals: RecoveryTotals
    coordinates: CoordinateSample
    conflicts: MapConflicts
    # By ascending confidence.
    worst_matches: list[MatchExample]

    @classmethod
    def from_recovery(cls, recovery: Recovery, matcher: Matcher) -> RecoverySummary:
        traces, routed_parts = recovery.traces, np.flatnonzero(recovery.edges.sizes)
        worst_parts = routed_parts[np.argsort(recovery.confidence[routed_parts], kind="stable")[:_WORST_MATCH_COUNT]]
        return cls(
            _compute_totals(recovery),
            CoordinateSample.from_points(recovery.network, traces.lon, traces.lat),
            find_conflicts(recovery, matcher.restricted_network, matcher.max_speed_mps),
            [_extract_example(recovery, part) for part in worst_parts],
        )

    def merge(self, other: RecoverySummary) -> RecoverySummary:
        examples = sorted(self.worst_matches + other.worst_matches, key=lambda example: example.confidence)
        return RecoverySummary(
            RecoveryTotals(*map(operator.add, self.totals, other.totals, strict=True)),
            self.coordinates.merge(other.coordinates),
            self.conflicts.merge(other.conflicts),
            examples[:_WORST_MATCH_COUNT],
        )

    def check(self, source_name: str, network: Network) -> None:
        """Raises CoordinateError if the fixes are offset or in another area, and EmptyResultError without a route."""
        has_routes = bool(self.totals.trip_counts[MatchStatus.OK])
        self.coordinates.check(network, source_name, has_results=has_routes)
        if not self.coordinates.point_count:
            raise EmptyResultError(f"{source_name} has no row with both `lon` and `lat`. Check those columns.")
        if not has_routes:
            fixes, trips = (
                ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"
                for counts in self._count_statuses()
            )
            raise EmptyResultError(f"{source_name}: no route was recovered. Fixes: {fixes}. Trips: {trips}.")

    def compute_counts(self, network: Network) -> dict[str, Any]:
        """For JSON. Each `in` is the sum of the counts beside it, and `split_trips` are among the `recovered`."""
        totals, (fixes, trips) = self.totals, self._count_statuses()
        conflict_counts = np.bincount(self.conflicts.keys[:, 0], minlength=len(ConflictKind)).tolist()
        return {
            "fixes": {"in": sum(fixes.values()), "matched": fixes.pop("matched"), "dropped": fixes},
            "trips": {"in": sum(trips.values()), "recovered": trips.pop("ok"), "rejected": trips},
            "split_trips": totals.split_trip_count,
            "routes": int(totals.confidence_histogram.sum()),
            "length_km": round(totals.length_m / 1000, 3),
            "median_noise_m": _compute_median(totals.noise_histogram, NOISE_BINS_M),
            "median_confidence": _compute_median(totals.confidence_histogram, CONFIDENCE_BINS),
            "map_conflicts": dict(zip(get_status_names(ConflictKind), conflict_counts, strict=True)),
            "warnings": self._collect_warnings(network),
        }

    def _count_statuses(self) -> tuple[dict[str, int], dict[str, int]]:
        fixes = dict(zip(get_status_names(FixStatus), self.totals.fix_counts.tolist(), strict=True))
        return fixes, dict(zip(get_status_names(MatchStatus), self.totals.trip_counts.tolist(), strict=True))

    def _collect_warnings(self, network: Network) -> list[str]:
        fix_counts, coordinates, warnings = self.totals.fix_counts, self.coordinates, []
        has_unmatched = fix_counts[FixStatus.MATCHED] < 0.95 * fix_counts.sum()
        if has_unmatched and coordinates.inside_if_swapped_count > coordinates.inside_count / 20:
            warnings.append("Many fixes lie on the network with `lon` and `lat` exchanged. Check for swapped columns.")
        if fix_counts[FixStatus.OFF_NETWORK] > fix_counts[FixStatus.MATCHED] / 2:
            warnings.append("Over a third of the fixes are far from any road. Check that the network covers them.")
        if offset := coordinates.find_offset(network):
            warnings.append(describe_offset(offset))
        elif (_compute_median(self.totals.noise_histogram, NOISE_BINS_M) or 0) > _MAX_PLAUSIBLE_NOISE_M:
            warnings.append(f"The median GPS noise exceeds {_MAX_PLAUSIBLE_NOISE_M:.0f} m. Check the network.")
        return warnings


def _compute_totals(recovery: Recovery) -> RecoveryTotals:
    parts, edges, edge_count = recovery.matches.parts, recovery.edges, recovery.network.edge_count
    first_parts = parts[parts["number"] == 0]
    # Only a route's inner edges are complete.
    part_indices, time_s = edges.row_indices, np.diff(recovery.matches.entry_s)[1:]
    is_timed = (part_indices[:-2] == part_indices[2:]) & np.isfinite(time_s)
    volumes = np.bincount(edges.values, recovery.partial_routes.compute_driven_fractions(), edge_count)
    return RecoveryTotals(
        np.bincount(recovery.traces.statuses, minlength=len(FixStatus)),
        np.bincount(first_parts["status"], minlength=len(MatchStatus)),
        int(np.sum(parts["number"] == 1)),
        np.histogram(recovery.confidence, CONFIDENCE_BINS)[0],
        np.histogram(np.minimum(first_parts["noise_m"], NOISE_BINS_M[-1]), NOISE_BINS_M)[0],
        volumes,
        np.bincount(edges.values[1:-1][is_timed], minlength=edge_count),
        np.bincount(edges.values[1:-1][is_timed], time_s[is_timed], edge_count),
        float(np.sum(volumes * recovery.network.length_m)),
    )


def _compute_median(histogram: IntArray, bins: FloatArray) -> float | None:
    if not histogram.any():
        return None
    index = np.searchsorted(np.cumsum(histogram), histogram.sum() / 2)
    return round(float(bins[index : index + 2].mean()), 2)


def _extract_example(recovery: Recovery, part_index: int) -> MatchExample:
    part = recovery.matches.parts[part_index]
    fixes = recovery.traces.fixes[part["first_fix"] : part["last_fix"] + 1]
    fixes = fixes[:: len(fixes) // _MAX_DRAWN_FIX_COUNT + 1]
    trip_id, vehicle_id = (
        ids[part["trip"]].cast(pa.string()).as_py() for ids in (recovery.get_trip_ids(), recovery.get_vehicle_ids())
    )
    route, confidence = recovery.partial_routes.take(np.array([part_index])), float(recovery.confidence[part_index])
    return MatchExample(
        confidence, trip_id, vehicle_id, int(part["number"]), route, fixes["x_m"].copy(), fixes["y_m"].copy()
    )
