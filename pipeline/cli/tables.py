"""Tables on standard output."""

import sys
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        for heading in [] if table.columns else row:
            table.add_column(heading, overflow="fold")
        table.add_row(*(Text(str(cell)) for cell in row.values()))  # as Text, brackets in a name are no markup
    show(table)


def show(content: RenderableType) -> None:
    """A log has no width, so nothing in it is wrapped."""
    Console(width=None if sys.stdout.isatty() else 400).print(content)
