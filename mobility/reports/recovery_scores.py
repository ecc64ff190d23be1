"""The report on recovery from thinned GPS."""

from typing import Any

from mobility.reports.page import Cell, Section, create_panels

_METHODS = {"network": "Network alone", "model": "With the model"}
_REFERENCES = {
    "routes": "the given routes",
    "dense match": "the network-alone match of all their fixes, which is not ground truth and favours that method",
}


def build_score_sections(metrics: dict[str, Any]) -> list[Section]:
    """The first section's rows are also printed in the terminal."""
    results = metrics["intervals"]
    rows: list[list[Cell]] = [["Recovery", "Interval, s", "Precision", "Recall", "F1", "Recovered, %"]]
    by_confidence: list[list[Cell]] = [["Recovery", "Interval, s", "Least confident", "2", "3", "4", "Most"]]
    figure, (axes,) = create_panels(height_in=3)
    for method, name in _METHODS.items():
        for result in results:
            label, scores = [name, f"{result['interval_s']:g}"], result[method]
            rows.append([*label, *(scores[key] for key in ("precision", "recall", "f1", "recovered"))])
            by_confidence.append([*label, *scores["f1_by_confidence"]])
        axes.plot(
            *zip(*sorted((result["interval_s"], result[method]["f1"]) for result in results), strict=True),
            "o-",
            label=name,
        )
    axes.set(xlabel="Seconds between fixes", ylabel="F1")
    axes.legend(frameon=False)
    sampling = f", a sample of one in {metrics['sampled_one_in']}," if metrics["sampled_one_in"] > 1 else ""
    text = f"{metrics['trips']:,} trips{sampling} thinned and compared with {_REFERENCES[metrics['reference']]}."
    return [
        Section("Recovery from sparse GPS", text, rows, figure),
        Section("Confidence", "F1 in each fifth of the recovered trips, ranked by confidence.", by_confidence),
    ]
