"""A table, and the three ways it is written. Whatever a user named stays text in each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any


@dataclass(frozen=True)
class Cell:
    text: str = ""
    values: tuple[Any, ...] = ()  # for the CSV file: one for each of the column's fields, unrounded
    outcome: int = 0  # 1 or -1 stresses it as better or worse

    @classmethod
    def of(cls, value: object) -> "Cell":
        return cls() if value is None else cls(str(value), (value,))


@dataclass(frozen=True)
class Column:
    heading: str
    fields: tuple[str, ...]  # its columns in the CSV file
    is_numeric: bool = True

    @classmethod
    def of_text(cls, heading: str) -> "Column":
        return cls(heading, (heading.lower().replace(" ", "_"),), is_numeric=False)


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    columns: list[Column]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)

    def without_empty_columns(self) -> "Table":
        kept = [at for at in range(len(self.columns)) if any(row[at].text for row in self.rows)]
        rows = [[row[at] for at in kept] for row in self.rows]
        return Table(self.name, self.title, [self.columns[at] for at in kept], rows, self.notes)


Record = dict[str, Any]


def as_records(table: Table) -> list[Record]:
    """The rows of its CSV file. Each has the notes, as rows get filtered and the file travels alone."""
    return [
        {
            name: value
            for cell, column in zip(row, table.columns, strict=True)
            for name, value in zip_longest(column.fields, cell.values)
        }
        | ({"notes": " ".join(filter(None, table.notes))} if any(table.notes) else {})
        for row in table.rows
    ]


def one_line(text: str) -> str:
    """Without line breaks or control characters."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", one_line(text))


def as_markdown(table: Table) -> str:
    rows = [
        [_markdown(column.heading) for column in table.columns],
        ["---:" if column.is_numeric else ":---" for column in table.columns],
        *(
            [f"**{_markdown(cell.text)}**" if cell.outcome else _markdown(cell.text) for cell in row]
            for row in table.rows
        ),
    ]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([f"**{_markdown(table.title)}**", grid, *map(_markdown, table.notes)]) + "\n"


_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    # After a row's \\, a bracket or a star would be read as its argument.
    | {char: f"{{{char}}}" for char in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}", '"': "''"}
    | {"\N{MINUS SIGN}": "$-$", "±": r"$\pm$", "†": r"\dag{}", "×": r"$\times$"}
)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", one_line(text).translate(_LATEX))


def as_latex(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_latex(' '.join([f'{table.title}.', *table.notes]))}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join('r' if column.is_numeric else 'l' for column in table.columns)}}}",
        r"\toprule",
        line(_latex(column.heading) for column in table.columns),
        r"\midrule",
        *(line(rf"\textbf{{{_latex(c.text)}}}" if c.outcome else _latex(c.text) for c in row) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
