"""Tables as CSV, as Markdown and for the terminal. Names from users are escaped in each format."""

import csv
import io
import re
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from looped_common.errors import UserError
from looped_common.files import atomic_file, read_text

Row = TypeVar("Row")


class Bold(str):
    """A cell to show in bold."""


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], floats: str = ".9g") -> None:
    """The first row names the columns, and None is an empty cell. Nine digits are all that fp32 can need."""

    def cell(value: Any) -> Any:
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
            value = f"'{value}"  # otherwise a spreadsheet would run the text as a formula
        return format(value, floats) if isinstance(value, float) else value

    with atomic_file(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        # Before Python 3.13, csv quotes only the line ends that it writes itself.
        has_return = any(isinstance(value, str) and "\r" in value for row in rows for value in row.values())
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\r\n" if has_return else "\n")
        writer.writeheader()
        writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)


def read_csv(path: Path, row_type: type[Row], written_by: str) -> list[Row]:
    """Each row as a dataclass. `written_by` is the command that makes the file, for the message if it is damaged."""
    adapter, rows = TypeAdapter(row_type), csv.DictReader(io.StringIO(read_text(path), newline=""))
    try:
        return [adapter.validate_python({key: value or None for key, value in row.items()}) for row in rows]
    except ValidationError as error:
        raise UserError(f"{path}, line {rows.line_num}: not as `{written_by}` wrote it; run that again") from error


def one_line(value: object) -> str:
    """`value` as text without line breaks or control characters."""
    return " ".join("".join(char if char.isprintable() else " " for char in str(value)).split())


def markdown_text(value: object) -> str:
    """`value` on one line, with Markdown and HTML escaped. An underscore within a word is harmless."""
    text = re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(value))
    return f"**{text}**" if isinstance(value, Bold) else text


def markdown_table(headings: Sequence[str], rows: Iterable[Iterable[object]], numeric: Container[str] = ()) -> str:
    """The columns whose headings are in `numeric` are right-aligned."""
    head, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in (headings, *rows))
    rule = "".join("|---:" if heading in numeric else "|---" for heading in headings) + "|"
    return "\n".join([head, rule, *body])


def terminal_table(
    headings: Sequence[str], rows: Iterable[Iterable[object]], numeric: Container[str] = (), title: str = ""
) -> Table:
    """A table for `show`. The columns whose headings are in `numeric` are right-aligned, and never wrapped."""

    def text(cell: object) -> Text:  # in a Text, rich does not read brackets as markup
        return Text("\n".join(map(one_line, str(cell).split("\n"))), style="bold" if isinstance(cell, Bold) else "")

    table = Table(box=box.SIMPLE_HEAD, show_edge=bool(title), pad_edge=False, collapse_padding=not title)
    if title:
        table.title, table.title_justify, table.min_width = text(Bold(title)), "left", len(title)
    for heading in headings:
        is_numeric = heading in numeric
        table.add_column(text(heading), justify="right" if is_numeric else "left", no_wrap=is_numeric, overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    return table


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    """The first row names the columns."""
    rows = list(rows)
    show(terminal_table(list(rows[0]) if rows else [], [row.values() for row in rows]))


def show(content: RenderableType) -> None:
    """Print on standard output. A log has no width, so nothing in it is wrapped."""
    Console(width=None if sys.stdout.isatty() else 400, markup=False, highlight=False).print(content)
