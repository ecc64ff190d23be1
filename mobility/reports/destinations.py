"""The report on a destination model: accuracy beside baselines, by trip length, and a map of the cities."""

import random

import igraph
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from mobility.destinations.emde.cleora import (
    build_transition_graph,
    concatenate_item_vectors,
    initialize_vectors,
    run_cleora,
)
from mobility.destinations.evaluation import CUTOFFS, METHOD_LABELS, GroupMetrics, ModelMetrics, SubmissionMetrics
from mobility.destinations.model import DestinationModel
from mobility.kernels.arrays import FloatArray
from mobility.kernels.top_k import find_top_columns
from mobility.reports.page import Cell, Section, create_panels, render_page

_PLOTTED_METHODS = ("model_informed", "model", "sequence", "emde", "successors", "popularity")
_COMPONENT_LABELS = {
    "sequence": "Sequence model, added to EMDE",
    "emde": "EMDE, added to the sequence model",
    "ranker": "Ranker, added to the scorers",
    "history": "Personal history, added to the model",
}
_METRIC_TEXT = (
    "Top k is the percentage of cases with the true city among the first k. MRR is the mean reciprocal rank within the "
    "first 20, in percent."
)
_MAPPED_CITY_COUNT = 1200
_UMAP_NEIGHBOUR_COUNT = 10
_COLOURED_COUNTRY_COUNT = 18


def build_method_rows(metrics: GroupMetrics) -> list[list[Cell]]:
    """A header, then each method's metrics in percent."""
    methods = metrics["methods"]
    names = map(_format_metric_name, next(iter(methods.values())))
    rows: list[list[Cell]] = [
        [METHOD_LABELS.get(method, method.capitalize()), *values.values()] for method, values in methods.items()
    ]
    return [["Method", *names], *rows]


def _format_metric_name(key: str) -> str:
    return key.replace("hit_rate_at_", "Top ").replace("mrr", "MRR")


def render_submission_report(metrics: SubmissionMetrics, source_name: str) -> str:
    text = f"{source_name} on {metrics['cases']:,} trips. It lacks {metrics['missing_trips']:,}, which count as misses."
    return render_page("Next destination", text, [Section("Accuracy", _METRIC_TEXT, build_method_rows(metrics))])


def render_model_report(model: DestinationModel, metrics: ModelMetrics, source_name: str) -> str:
    description = "the last stay of each trip" if metrics["targets"] == "last" else "every prefix of every trip"
    sections = [
        Section(
            "Accuracy",
            f"{_METRIC_TEXT} A method with target features uses the target stay's dates, booking details and "
            "is_final. The others use only the stays before it.",
            build_method_rows(metrics),
            _plot_accuracy(metrics),
        )
    ]
    if model.ranker is not None or model.generator.sequence is not None:
        sections.append(Section("What each component adds", "Percentage points.", _build_gain_rows(metrics)))
    if calibration := metrics["calibration"]:
        errors = "; ".join(f"{METHOD_LABELS[name]}: {each['error']:.1f}" for name, each in calibration.items())
        text = f"A calibrated score_1 equals Top 1. The mean absolute difference, in points, is as follows. {errors}."
        sections.append(Section("Calibration", text, figure=_plot_calibration(metrics)))
    if len(metrics["by_trip_length"]) > 1:
        text = "The length counts the stays up to and including the one to predict."
        sections.append(Section("By trip length", text, _build_length_rows(metrics), _plot_accuracy_by_length(metrics)))
    if (return_metrics := metrics["returns_to_first_city"])["cases"]:
        text = f"{return_metrics['cases']:,} cases, of three stays or more, return to the trip's first city."
        sections.append(Section("Returns to the first city", text, build_method_rows(return_metrics)))
    sections.append(
        Section(
            "City embeddings",
            f"Cleora vectors of up to {_MAPPED_CITY_COUNT:,} of the most visited cities, laid out by UMAP. "
            "They depend only on the order of stays. Colours show countries.",
            figure=_plot_embeddings(model),
        )
    )
    return render_page("Next destination", f"{metrics['cases']:,} cases from {source_name}: {description}.", sections)


def _plot_accuracy(group: GroupMetrics) -> Figure:
    header, *rows = build_method_rows(group)
    figure, axes = create_panels(len(CUTOFFS) + 1, height_in=0.8 + 0.26 * len(rows))
    for column, panel in enumerate(axes, 1):
        bars = panel.barh([str(row[0]) for row in rows], np.array([row[column] for row in rows]))
        panel.bar_label(bars, fmt="%.1f", padding=2)
        panel.set_title(f"{header[column]} (%)")
        panel.margins(x=0.2)
        panel.invert_yaxis()
        panel.tick_params(labelleft=column == 1)
    return figure


def _build_gain_rows(metrics: ModelMetrics) -> list[list[Cell]]:
    rows: list[list[Cell]] = [["Component", *map(_format_metric_name, metrics["methods"]["model"])]]
    for name, gains in metrics["gains"].items():
        component, _, variant = name.partition("_")
        rows.append([_COMPONENT_LABELS[component] + ", with target features" * bool(variant), *gains.values()])
    return rows


def _plot_calibration(metrics: ModelMetrics) -> Figure:
    figure, (accuracy_panel, count_panel) = create_panels(2)
    accuracy_panel.plot([0, 100], [0, 100], color="0.7", linestyle="--")
    for name, calibration in metrics["calibration"].items():
        scores, hit_rates, counts = np.array(
            [(each["score"], each["hit_rate_at_1"], each["cases"]) for each in calibration["bins"]]
        ).T
        accuracy_panel.plot(scores, hit_rates, marker="o", label=METHOD_LABELS[name])
        count_panel.plot(scores, counts, marker="o")
    accuracy_panel.set(xlabel="score_1 (%)", ylabel="Top 1 (%)")
    count_panel.set(xlabel="score_1 (%)", ylabel="Cases", ylim=(0, None))
    accuracy_panel.legend(frameon=False)
    return figure


def _list_plotted_methods(metrics: ModelMetrics) -> list[str]:
    return [name for name in _PLOTTED_METHODS if name in metrics["methods"]]


def _build_length_rows(metrics: ModelMetrics) -> list[list[Cell]]:
    names = _list_plotted_methods(metrics)
    rows: list[list[Cell]] = [["Stays", "Cases", *(f"{METHOD_LABELS[name]}: Top 4" for name in names)]]
    for length, group in metrics["by_trip_length"].items():
        rows.append([length, group["cases"], *(group["methods"][name]["hit_rate_at_4"] for name in names)])
    return rows


def _plot_accuracy_by_length(metrics: ModelMetrics) -> Figure:
    figure, (accuracy_panel, count_panel) = create_panels(2)
    groups = metrics["by_trip_length"]
    for name in _list_plotted_methods(metrics):
        hit_rates = [group["methods"][name]["hit_rate_at_4"] for group in groups.values()]
        accuracy_panel.plot(list(groups), hit_rates, marker="o", label=METHOD_LABELS[name])
    accuracy_panel.set(xlabel="Stays", ylabel="Top 4 (%)", ylim=(0, None))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    count_panel.bar(list(groups), [group["cases"] for group in groups.values()], color="0.6")
    count_panel.set(xlabel="Stays", ylabel="Cases")
    return figure


def _plot_embeddings(model: DestinationModel) -> Figure:
    vocabulary, popularity = model.generator.vocabulary, model.generator.counts.popularity
    plotted_items = np.argsort(-popularity, kind="stable")[:_MAPPED_CITY_COUNT]
    points, countries = (
        _project_with_umap(_compute_embeddings(model)[plotted_items]),
        vocabulary.item_countries[plotted_items],
    )
    sizes = 6 + 60 * np.sqrt(popularity[plotted_items] / popularity.max())
    figure, (panel,) = create_panels(height_in=7)
    panel.scatter(points[:, 0], points[:, 1], s=sizes, color="0.8", linewidths=0)
    counts = np.bincount(countries)[1:]
    top_countries = np.argsort(-counts, kind="stable")[: min(_COLOURED_COUNTRY_COUNT, np.count_nonzero(counts))]
    colours = np.delete(colormaps["tab20"](np.arange(20)), [14, 15], axis=0)
    handles = []
    for country, colour in zip(top_countries, colours, strict=False):
        in_country = countries == country + 1
        handles.append(
            panel.scatter(points[in_country, 0], points[in_country, 1], s=sizes[in_country], color=colour, linewidths=0)
        )
    if handles:
        names = vocabulary.labels["countries"].take(top_countries).to_pylist()
        legend = figure.legend(handles, [name[:40] for name in names], loc="outside right upper", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    panel.set_axis_off()
    return figure


def _compute_embeddings(model: DestinationModel) -> FloatArray:
    """Runs Cleora on the transition graph of the training trips, which the model stores."""
    stays = model.generator.counts.training_stays
    prefix_lengths = np.arange(len(stays.items)) - stays.trip_offsets[stays.trip_indices]
    graph = build_transition_graph(stays.items, prefix_lengths, len(model.city_ids))
    vectors = initialize_vectors(graph.shape[0], 128, np.random.default_rng(0))
    return concatenate_item_vectors(next(run_cleora(graph, vectors, [max(model.settings.sketches.iterations)])))


def _project_with_umap(vectors: FloatArray) -> FloatArray:
    vectors = vectors - vectors.mean(axis=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    neighbours = find_top_columns(similarity, _UMAP_NEIGHBOUR_COUNT + 1)[:, :-1]
    pairs = np.column_stack([np.repeat(np.arange(len(vectors)), neighbours.shape[1]), neighbours.ravel()])
    graph = igraph.Graph(len(vectors), pairs.tolist(), directed=True)
    distances = np.maximum(1 - similarity[pairs[:, 0], pairs[:, 1]], 1e-6)
    # igraph uses Python's global generator by default. A private one makes the layout reproducible.
    igraph.set_random_number_generator(random.Random(0))
    try:
        return np.array(graph.layout_umap(dist=distances.tolist(), min_dist=0.3, epochs=200).coords)
    finally:
        igraph.set_random_number_generator(random)
