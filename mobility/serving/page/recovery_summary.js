// Sentences that state what a recovery left out.

import { formatCount, formatNumber } from "./api.js";

// By the status of a fix or of a trip.
const REASONS = {
  missing_id: "without a trip id",
  bad_position: "without a valid position",
  missing_time: "without a time",
  bad_time: "with an impossible time",
  duplicate: "repeated",
  jump: "too far from the neighbouring fixes",
  vacant: "from a vacant vehicle",
  stopped: "from a stop between trips",
  off_network: "far from any road",
  outlier: "far from the route",
  isolated: "not on any route",
  too_few_points: "with too few fixes",
  unreachable: "with no legal route between the fixes",
};

export const describeStatus = (status) => REASONS[status] ?? status.replaceAll("_", " ");

/** Such as "3 trips failed: 2 far from any road, 1 with too few fixes." Returns null if every count is 0. */
function describeCounts(counts, singular, plural) {
  const entries = Object.entries(counts).filter(([, count]) => count);
  const total = entries.reduce((sum, [, count]) => sum + count, 0);
  const reasons = entries.map(([status, count]) => `${count === total && count > 1 ? "all" : formatNumber(count)} ${describeStatus(status)}`);
  return total ? `${formatCount(total, singular, plural)}: ${reasons.join(", ")}.` : null;
}

/** Takes the response of /v1/recover for a file. */
export function describeRecovery({ summary, errors, bad_row_count: badRowCount }) {
  return [
    ...summary.warnings,
    badRowCount && `${formatCount(badRowCount, "row")} could not be read. Row ${errors[0].index + 1}: ${errors[0].message}`,
    describeCounts(summary.trips.rejected, "trip failed", "trips failed"),
    describeCounts(summary.fixes.dropped, "fix was dropped", "fixes were dropped"),
    summary.split_trips && `${formatCount(summary.split_trips, "trip is", "trips are")} in parts, between which the route is unknown.`,
  ].filter(Boolean);
}
