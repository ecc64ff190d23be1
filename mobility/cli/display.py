"""Results on the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from mobility.reports.page import Cell, format_cell


def print_table(rows: Sequence[Sequence[Cell]]) -> None:
    """The first row is the header."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(rows[0]):
        table.add_column(format_cell(name), justify="right" if index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(format_cell, row))
    Console(markup=False, emoji=False, highlight=False).print(table)
