"""The travel-time and traffic sections of the report of `routes evaluate`."""

from typing import Any

from matplotlib.figure import Figure

from mobility.reports.page import Cell, Section, create_panels

# Each estimate's label and colour.
_ESTIMATE_STYLES = {
    "driven_route": ("Model, driven route", "#0b5cad"),
    "query": ("Model, query", "#2a9d8f"),
    "straight_line": ("Straight-line regression", "#8c8c8c"),
}
_METRIC_LABELS = {
    "mean_absolute_error_s": "Error, s",
    "bias_s": "Bias, s",
    "p10_coverage": "Under p10, %",
    "p50_coverage": "Under p50, %",
    "p90_coverage": "Under p90, %",
}
_GROUPING_LABELS = {"by_length": "length", "by_estimated_duration": "estimated duration", "by_hour": "local hour"}


def build_travel_time_rows(metrics: dict[str, Any]) -> list[list[Cell]]:
    """Empty if no trip has a duration."""
    if (summary := metrics["travel_times"]) is None:
        return []
    rows: list[list[Cell]] = [["Travel time", *_METRIC_LABELS.values()]]
    rows += [[label, *map(summary[name].get, _METRIC_LABELS)] for name, (label, _) in _ESTIMATE_STYLES.items()]
    return rows


def build_traffic_rows(metrics: dict[str, Any]) -> list[list[Cell]]:
    """Empty without observations."""
    if (traffic := metrics["traffic"]) is None:
        return []
    rows: list[list[Cell]] = [["Traffic", "F1", "Error on the driven route, s", "Error of a query, s"]]
    for name in ("without_observations", "with_observations"):
        errors_s = (traffic[name][estimate]["mean_absolute_error_s"] for estimate in ("driven_route", "query"))
        rows.append([name.replace("_", " ").capitalize(), f"{traffic[name]['f1']:.2f}", *errors_s])
    return rows


def build_travel_time_sections(metrics: dict[str, Any]) -> list[Section]:
    sections = []
    if (summary := metrics["travel_times"]) is not None:
        text = (
            f"On {summary['trips']:,} trips with a duration. The error is the mean absolute error of the median, and "
            "the bias its mean error. A query gives only the trip's ends and departure time. The regression on "
            "straight-line distance is fitted on these trips, which favours it."
        )
        sections.append(Section("Travel times", text, build_travel_time_rows(metrics)))
        sections += [
            Section(f"Travel times by {label}", "", _build_group_rows(summary[name]), _draw_groups(summary[name]))
            for name, label in _GROUPING_LABELS.items()
        ]
    if (traffic := metrics["traffic"]) is not None:
        text = (
            f"{traffic['trips_with_observations']:,} trips departed shortly after an observed one had ended. Each "
            "trip sees only what was known when its ten-minute slot began. F1 is that of the same queries."
        )
        sections.append(Section("What observed traffic adds", text, build_traffic_rows(metrics)))
    return sections


def _build_group_rows(groups: list[dict[str, Any]]) -> list[list[Cell]]:
    """The model's figures are for the driven route."""
    rows: list[list[Cell]] = [["Group", "Trips", *_METRIC_LABELS.values(), "Query error, s", "Regression error, s"]]
    for group in groups:
        others = (group[name]["mean_absolute_error_s"] for name in ("query", "straight_line"))
        rows.append([group["group"], group["trips"], *map(group["driven_route"].get, _METRIC_LABELS), *others])
    return rows


def _draw_groups(groups: list[dict[str, Any]]) -> Figure:
    figure, panels = create_panels(2, height_in=2.8)
    labels = [group["group"].replace(" to ", " to\n") for group in groups]
    for panel, metric in zip(panels, ("mean_absolute_error_s", "p90_coverage"), strict=True):
        for name, (label, colour) in _ESTIMATE_STYLES.items():
            panel.plot(labels, [group[name][metric] for group in groups], "o-", color=colour, label=label)
        panel.set_ylabel(_METRIC_LABELS[metric])
        panel.tick_params(axis="x", labelsize=8)
    panels[0].set_ylim(bottom=0)
    panels[0].legend(frameon=False, fontsize=8)
    panels[1].axhline(90, color="black", linewidth=0.5)
    return figure
