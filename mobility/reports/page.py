"""One self-contained HTML page of figures and tables. All text is escaped."""

import base64
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Cell = str | int | float | None


@dataclass(frozen=True)
class Section:
    """The first of `rows` is the table's header. Floats are shown to one decimal place."""

    title: str
    text: str = ""
    rows: Sequence[Sequence[Cell]] = ()
    figure: Figure | None = None


def create_panels(columns: int = 1, rows: int = 1, height_in: float = 3.4) -> tuple[Figure, list[Axes]]:
    """A figure as wide as the page, and its axes in reading order."""
    figure = Figure(figsize=(10, height_in * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def format_cell(cell: Cell) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "-"
    if isinstance(cell, str):
        return cell
    return f"{cell:,.1f}" if isinstance(cell, float) else f"{cell:,}"


def render_page(title: str, introduction: str, sections: Sequence[Section]) -> str:
    """Omits tables without data rows, panels on which nothing is drawn, and sections that are left empty."""
    shown = [section for section in map(_remove_empty_parts, sections) if section is not None]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(png=_encode_png_base64, cell=format_cell)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(title=title, introduction=introduction, sections=shown)


def write_evaluation(output_directory: Path, metrics: dict[str, Any], page: str) -> None:
    (output_directory / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False))
    (output_directory / "report.html").write_text(page, "utf-8")


def _remove_empty_parts(section: Section) -> Section | None:
    rows, figure = section.rows if len(section.rows) > 1 else (), section.figure
    if figure is not None:
        for panel in [panel for panel in figure.axes if not panel.has_data()]:
            panel.remove()
        figure = figure if figure.axes else None
    # The text of a section with a table or a figure describes them.
    is_text_only = section.text and not section.rows and section.figure is None
    return replace(section, rows=rows, figure=figure) if rows or figure or is_text_only else None


def _encode_png_base64(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, metadata={"Software": None})
    return base64.b64encode(buffer.getvalue()).decode()
