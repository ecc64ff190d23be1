"""The report of a recovery run."""

from typing import Any

import numpy as np
import shapely
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.matching.diagnostics.summary import CONFIDENCE_BINS, NOISE_BINS_M, RecoverySummary
from mobility.network.graph import Network
from mobility.reports.maps import draw_edges, draw_lines, draw_surroundings, find_line_starts, project_lines
from mobility.reports.page import Cell, Section, create_panels, render_page

_BLUE, _ORANGE = "#1f6fb2", "#d9480f"
_CONFLICT_COLORS = {"missing_road": _ORANGE, "wrong_way": "#7048e8", "forbidden_turn": "#2b8a3e"}
_COLOR_LEVEL_COUNT = 48
_MAX_LISTED_CONFLICT_COUNT, _MAX_DRAWN_CONFLICT_COUNT = 15, 2000


def build_summary_rows(counts: dict[str, Any]) -> list[list[Cell]]:
    """Tabulates `RecoverySummary.compute_counts`, omitting reasons with a count of zero."""
    fixes, trips = counts["fixes"], counts["trips"]

    def build_row(name: str, count: int, group: dict[str, Any]) -> list[Cell]:
        return [name, count, 100 * count / max(group["in"], 1)]

    return [
        ["", "Count", "%"],
        build_row("Fixes in", fixes["in"], fixes),
        build_row("  matched", fixes["matched"], fixes),
        *(build_row(f"  dropped: {reason}", count, fixes) for reason, count in fixes["dropped"].items() if count),
        build_row("Trips in", trips["in"], trips),
        build_row("  recovered whole", trips["recovered"] - counts["split_trips"], trips),
        build_row("  recovered, split into parts", counts["split_trips"], trips),
        *(build_row(f"  rejected: {reason}", count, trips) for reason, count in trips["rejected"].items() if count),
        ["Routes out", counts["routes"], None],
        *([f"Map conflicts: {kind}", count, None] for kind, count in counts["map_conflicts"].items() if count),
    ]


def render_recovery_report(source_name: str, summary: RecoverySummary, network: Network) -> str:
    """`summary` must have at least one route."""
    counts = summary.compute_counts(network)
    sections = [
        Section("Counts", " ".join(counts["warnings"]), build_summary_rows(counts)),
        *_build_traffic_sections(summary, network),
        _build_conflict_section(summary, network),
        _build_worst_match_section(summary, network),
        _build_distribution_section(summary),
    ]
    introduction = f"{counts['routes']:,} routes, {counts['length_km']:,.0f} km in all, from {source_name}."
    return render_page("Recovered routes", introduction, sections)


def _build_traffic_sections(summary: RecoverySummary, network: Network) -> list[Section]:
    totals, sections = summary.totals, []
    if len(used_edges := np.flatnonzero(totals.volumes)):
        scale = LogNorm(1, max(float(totals.volumes.max()), 2.0))
        figure = _draw_edge_map(
            network, used_edges, totals.volumes, totals.volumes[used_edges], "Passes", "plasma_r", scale
        )
        sections.append(
            Section("Volumes", "Passes over each edge. A partial pass counts by its fraction.", figure=figure)
        )
    if len(timed_edges := used_edges[totals.time_s[used_edges] > 0]):
        speeds_kph = 3.6 * network.length_m[timed_edges] * totals.timed_counts[timed_edges] / totals.time_s[timed_edges]
        speed_scale = Normalize(0, np.quantile(speeds_kph, 0.98))
        figure = _draw_edge_map(network, timed_edges, totals.volumes, speeds_kph, "km/h", "RdYlBu", speed_scale)
        text = "Distance over time, for all passes that cover the whole edge. Times between fixes are interpolated."
        sections.append(Section("Speeds", text, figure=figure))
    return sections


def _draw_edge_map(
    network: Network,
    edges: IntArray,
    volumes: FloatArray,
    values: FloatArray,
    unit: str,
    colormap: str,
    scale: Normalize,
) -> Figure:
    figure, (axes,) = create_panels(height_in=8.5)
    nodes = np.append(network.source[edges], network.target[edges])
    draw_surroundings(axes, network, network.x_m[nodes], network.y_m[nodes])
    widths = (0.5 + 2 * np.sqrt(volumes[edges] / volumes.max())).round(1)
    color_levels = np.rint(_COLOR_LEVEL_COUNT * np.clip(np.ma.filled(scale(values), 0), 0, 1))
    order = np.lexsort((color_levels, widths))
    line_starts = find_line_starts((widths + 10 * color_levels)[order])
    first_edges = order[line_starts]
    style = {"array": values[first_edges], "linewidths": widths[first_edges], "cmap": colormap, "norm": scale}
    figure.colorbar(draw_edges(axes, network, edges[order], line_starts, **style), label=unit, shrink=0.5)
    return figure


def _build_conflict_section(summary: RecoverySummary, network: Network) -> Section:
    conflicts = summary.conflicts.table[:_MAX_DRAWN_CONFLICT_COUNT]
    if not conflicts.num_rows:
        return Section("Map conflicts", "No trip contradicts the map.")
    lines, kinds = shapely.from_wkb(conflicts["geometry"].to_numpy()), conflicts["kind"].to_numpy()
    trip_counts = conflicts["trip_count"].to_numpy()
    widths = 1 + 4 * np.sqrt(trip_counts / trip_counts.max())
    figure, (axes,) = create_panels(height_in=8.5)
    draw_surroundings(axes, network, *project_lines(network, lines))
    for kind, color in _CONFLICT_COLORS.items():
        if (is_kind := kinds == kind).any():
            draw_lines(axes, network, lines[is_kind], color=color, linewidths=widths[is_kind], label=kind)
    axes.legend(frameon=False, loc="upper right")
    rows: list[list[Cell]] = [["Kind", "Trips", "From edge", "To edge", "Example trip", "Vehicle", "Lat, lon"]]
    for row, centroid in zip(conflicts[:_MAX_LISTED_CONFLICT_COUNT].to_pylist(), shapely.centroid(lines), strict=False):
        ids = str(row["from_edge"]), str(row["to_edge"]), row["example_trip_id"], row["example_vehicle_id"]
        rows.append([row["kind"], row["trip_count"], *ids, f"{centroid.y:.5f}, {centroid.x:.5f}"])
    text = "Where trips used a road, direction or turn that the map lacks or forbids. Wider lines have more trips."
    return Section("Map conflicts", f"{text} The map conflicts file lists all of them.", rows, figure)


def _build_worst_match_section(summary: RecoverySummary, network: Network) -> Section:
    examples = summary.worst_matches
    figure, all_axes = create_panels(3, (len(examples) + 2) // 3)
    rows: list[list[Cell]] = [["Panel", "Trip", "Vehicle", "Part", "Confidence"]]
    for axes in all_axes:
        axes.set_axis_off()
    for number, (axes, example) in enumerate(zip(all_axes, examples, strict=False), 1):
        lines = example.route.build_lines(network)
        route_x_m, route_y_m = project_lines(network, lines)
        draw_surroundings(axes, network, np.append(example.x_m, route_x_m), np.append(example.y_m, route_y_m))
        draw_lines(axes, network, lines, color=_BLUE, linewidth=2)
        axes.plot(example.x_m, example.y_m, "o", color=_ORANGE, markersize=2.5)
        axes.plot(example.x_m[0], example.y_m[0], "o", color="black", markersize=5)
        # Ids go in the table, because Matplotlib would parse `$` as mathematics and lacks many scripts' glyphs.
        axes.set_title(f"{number}: confidence {example.confidence:.2f}", fontsize=10)
        rows.append([number, example.trip_id, example.vehicle_id, example.part, f"{example.confidence:.2f}"])
    return Section("Worst matches", "The least confident routes, under their fixes. Black is the start.", rows, figure)


def _build_distribution_section(summary: RecoverySummary) -> Section:
    figure, (confidence_axes, noise_axes) = create_panels(2, height_in=3)
    confidence_axes.stairs(summary.totals.confidence_histogram, CONFIDENCE_BINS, fill=True, color=_BLUE)
    confidence_axes.set(xlabel="Confidence", ylabel="Routes")
    histogram = summary.totals.noise_histogram
    noise_axes.stairs(histogram, NOISE_BINS_M, fill=True, color=_BLUE)
    p99_m = NOISE_BINS_M[np.searchsorted(np.cumsum(histogram), 0.99 * histogram.sum())]
    noise_axes.set(xlabel="Estimated GPS noise (m)", ylabel="Trips", xlim=(0, p99_m + 5))
    return Section("Confidence and noise", figure=figure)
