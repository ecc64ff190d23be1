"""The report of `routes evaluate`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mobility.network.partial_routes import PartialRoutes
from mobility.reports.maps import draw_edges, draw_surroundings
from mobility.reports.page import Cell, Section, create_panels, render_page
from mobility.reports.travel_times import build_travel_time_sections
from mobility.routes.evaluation.comparison import CONFIDENCE_LEVEL
from mobility.routes.evaluation.metrics import compute_overlap
from mobility.routes.evaluation.scores import COORDINATE_METHOD, POPULAR_TRIP_COUNT, get_edge_queries
from mobility.routes.model import RouteModel
from mobility.routes.trips import Trips, format_counts

SAMPLE_COUNT = 6
# Each method's label and colour.
_METHOD_STYLES = {
    COORDINATE_METHOD: ("Model, coordinates", "#08306b"),
    "model": ("Model", "#0b5cad"),
    "model_greedy": ("Model, greedy search", "#6fa8dc"),
    "network_alone": ("NeuroMLR alone", "#7b52ab"),
    "costs_alone": ("Learned costs alone", "#2a9d8f"),
    "shortest_path": ("Shortest path", "#8c8c8c"),
    "quickest_path": ("Quickest path", "#c9a227"),
    "turn_frequencies": ("Turn frequencies", "#d1603d"),
    "model_node_to_node": ("Model, node to node", "#1c2530"),
}
_METRIC_LABELS = {
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "reachability": "Arrived, %",
    "reachability_distance_m": "Missed by, m",
}
_QUERY_LABELS = {"coordinate_queries": "Coordinates", "edge_queries": "Edges"}
_INTERVAL_LABEL = f"{CONFIDENCE_LEVEL:.0%} interval"
_COMPARED_METHODS = ("model", "shortest_path", "quickest_path", "turn_frequencies")


def build_comparison_rows(methods: dict[str, dict[str, float]]) -> list[list[Cell]]:
    rows: list[list[Cell]] = [["Method", *_METRIC_LABELS.values()]]
    rows += [
        [_METHOD_STYLES[method][0], *(scores[name] for name in _METRIC_LABELS)] for method, scores in methods.items()
    ]
    return rows


def build_baseline_rows(baseline: dict[str, Any]) -> list[list[Cell]]:
    """`baseline` is that entry of the metrics."""
    rows: list[list[Cell]] = [["Queries", "Trips", "Baseline F1", "Model F1", "Difference", _INTERVAL_LABEL]]
    for kind, result in baseline["comparisons"].items():
        scores = (f"{result[name]:.2f}" for name in ("baseline_f1", "model_f1"))
        interval = f"{result['difference_low']:+.2f} to {result['difference_high']:+.2f}"
        rows.append([_QUERY_LABELS[kind], result["trips"], *scores, f"{result['difference']:+.2f}", interval])
    return rows


def describe_baseline(baseline: dict[str, Any]) -> str:
    description = "Both models are scored on the same trips, on the evaluated model's network."
    if count := baseline["trips_with_an_end_on_a_new_road"]:
        description += f" Edge queries leave out {count:,} trips that start or end on a road that the baseline lacks."
    if count := baseline["trips_seen_in_training"]:
        description += f" The baseline was trained on {count:,} of the trips, which favours it."
    return description


def describe_scored_routes(metrics: dict[str, Any]) -> str:
    omitted = {status: count for status, count in metrics["routes"].items() if status != "ok" and count}
    description = f"{metrics['trips']:,} of {sum(metrics['routes'].values()):,} routes scored."
    return f"{description} Left out: {format_counts(omitted)}." if omitted else description


def describe_leakage(metrics: dict[str, Any]) -> str:
    """Empty unless the model was trained on some of the scored trips."""
    if not metrics["trips_seen_in_training"]:
        return ""
    return (
        f"The model was trained on {metrics['trips_seen_in_training']:,} of these {metrics['trips']:,} trips, so these "
        "figures overestimate its accuracy. Use other trips, or the held-out figures in the model's manifest.json."
    )


def render_route_report(model: RouteModel, metrics: dict[str, Any], samples: Trips, subject: str) -> str:
    """`subject` says which trips were scored."""
    description = "Precision and recall are weighted by length and averaged over trips; F1 is their harmonic mean. "
    if metrics["trips_with_coordinates"]:
        description += (
            f"The first row scores the {metrics['trips_with_coordinates']:,} trips with coordinates: a query gives "
            "the first and last GPS fix, and only the driven parts of edges count. Elsewhere, a query"
        )
    else:
        description += "A query"
    description += " gives a trip's first and last edge, except node to node, where it gives only the two junctions."
    by_length, by_popularity = metrics["by_length"], metrics["by_popularity"]
    sections = [
        Section("Accuracy", description, build_comparison_rows(metrics["methods"]), _plot_methods(metrics["methods"])),
        Section("By trip length", "The table gives F1.", _build_group_rows(by_length), _plot_by_length(by_length)),
        Section(
            "By origin and destination",
            f"The table gives F1. At least {POPULAR_TRIP_COUNT} training trips drove a popular edge, and none an "
            "unseen one.",
            _build_group_rows(by_popularity),
            _plot_by_popularity(by_popularity),
        ),
        *build_travel_time_sections(metrics),
        Section("Training", "NeuroMLR's cross-entropy for a trip.", figure=_plot_losses(model.manifest)),
        Section(
            "Sample routes",
            "Trips drawn at random. Driven in orange, predicted in blue, from the dot to the star.",
            figure=_plot_sample_routes(model, samples),
        ),
    ]
    if baseline := metrics.get("baseline"):
        sections.insert(0, Section("Against the baseline", describe_baseline(baseline), build_baseline_rows(baseline)))
    introduction = f"{subject}: {describe_scored_routes(metrics)} {describe_leakage(metrics)}"
    return render_page("Route accuracy", introduction, sections)


def _build_group_rows(groups: Sequence[dict[str, Any]]) -> list[list[Cell]]:
    rows: list[list[Cell]] = [["", "Trips", *(_METHOD_STYLES[method][0] for method in _COMPARED_METHODS)]]
    for group in groups:
        rows.append([group["group"], group["trips"], *(group["methods"][name]["f1"] for name in _COMPARED_METHODS)])
    return rows


def _list_plotted_metrics(scores: Iterable[dict[str, float]]) -> list[str]:
    """Arrivals are plotted only if some route does not arrive."""
    has_misses = any(each["reachability"] < 100 for each in scores)
    return ["precision", "recall", *(["reachability", "reachability_distance_m"] if has_misses else [])]


def _plot_methods(methods: dict[str, dict[str, float]]) -> Figure:
    metric_names = _list_plotted_metrics(methods.values())
    figure, axes = create_panels(len(metric_names), height_in=2.6)
    labels, colours = zip(*(_METHOD_STYLES[method] for method in methods), strict=True)
    for panel, metric_name in zip(axes, metric_names, strict=True):
        panel.barh(labels, [scores[metric_name] for scores in methods.values()], color=colours)
        limit = max(1, panel.get_xlim()[1]) if metric_name == "reachability_distance_m" else 100
        panel.set(title=_METRIC_LABELS[metric_name], xlim=(0, limit))
        panel.invert_yaxis()
        panel.tick_params(labelleft=panel is axes[0])
    return figure


def _plot_by_length(groups: Sequence[dict[str, Any]]) -> Figure | None:
    if len(groups) < 2:
        return None
    methods, names = (*_COMPARED_METHODS, "model_greedy"), [group["group"] for group in groups]
    metric_names = _list_plotted_metrics(group["methods"][method] for group in groups for method in methods)[:3]
    figure, axes = create_panels(len(metric_names))
    for panel, metric_name in zip(axes, metric_names, strict=True):
        for method in methods:
            label, colour = _METHOD_STYLES[method]
            values = [group["methods"][method][metric_name] for group in groups]
            panel.plot(names, values, "o-", label=label, color=colour, zorder=3 if method == "model" else 2)
        panel.set_title(_METRIC_LABELS[metric_name])
        panel.tick_params("x", labelrotation=30, labelsize=8)
        panel.set_ylim(min(panel.get_ylim()[0], 95), min(panel.get_ylim()[1] + 0.5, 100.5))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return figure


def _plot_by_popularity(groups: Sequence[dict[str, Any]]) -> Figure:
    figure, (panel,) = create_panels()
    for index, method in enumerate(_COMPARED_METHODS):
        label, colour = _METHOD_STYLES[method]
        values = [group["methods"][method]["f1"] for group in groups]
        panel.bar(np.arange(len(groups)) + (index - 1.5) / 5, values, 0.2, label=label, color=colour)
    panel.set_xticks(range(len(groups)), [group["group"].replace(" to ", "\nto ") for group in groups])
    panel.set(ylabel="F1", ylim=(0, 100))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _plot_losses(manifest: dict[str, Any]) -> Figure:
    figure, (panel,) = create_panels(height_in=2.8)
    epochs = [record["epoch"] for record in manifest["history"]]
    for name, label in (("train_loss", "Training"), ("valid_loss", "Validation")):
        panel.plot(epochs, [record[name] for record in manifest["history"]], ".-", label=label)
    panel.axvline(manifest["best_epoch"], color="#8c8c8c", linestyle=":", label="Epoch kept")
    panel.set(xlabel="Epoch", ylabel="Loss")
    panel.locator_params("x", integer=True)
    panel.legend(frameon=False)
    return figure


def _plot_sample_routes(model: RouteModel, samples: Trips) -> Figure:
    network = model.network
    predicted = model.search(*get_edge_queries(network, samples), samples.start_s).routes
    overlap = compute_overlap(network, predicted, PartialRoutes.from_whole_edges(samples.edges))
    length_m = samples.routes.sum_driven(network.length_m)
    figure, axes = create_panels(min(len(samples), 3), math.ceil(len(samples) / 3))
    for trip, panel in zip(range(len(samples)), axes, strict=False):
        row = np.array([trip])
        driven_edges, predicted_edges = samples.edges.take(row).values, predicted.edges.take(row).values
        nodes = np.append(network.source[np.append(driven_edges, predicted_edges)], network.target[driven_edges[-1]])
        draw_surroundings(panel, network, network.x_m[nodes], network.y_m[nodes])
        draw_edges(panel, network, driven_edges, color="#f4a259", linewidth=5)
        draw_edges(panel, network, predicted_edges, color=_METHOD_STYLES["model"][1], linewidth=1.8)
        for node, marker in ((nodes[0], "o"), (nodes[-1], "*")):
            panel.plot(network.x_m[node], network.y_m[node], marker, color="#1c2530", markersize=9)
        panel.set_title(f"{length_m[trip] / 1000:.1f} km, F1 {overlap.take(row).f1:.0f}", fontsize=10)
    return figure
