"""A table, and the formats it is written in. Names from users are escaped in each format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from rich.console import RenderableType

from looped_common.intervals import Interval
from looped_common.tables import Bold, markdown_table, markdown_text, one_line, terminal_table
from pipeline.report.measures import Measure

Record = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    text: str = ""
    values: tuple[Any, ...] = ()  # for the CSV file: one for each of the column's fields, unrounded
    outcome: int = 0  # 1 or -1 highlights the cell as better or worse

    @classmethod
    def of(cls, value: object) -> "Cell":
        return cls() if value is None else cls(str(value), (value,))


@dataclass(frozen=True)
class Column:
    heading: str
    fields: tuple[str, ...]  # its columns in the CSV file
    is_numeric: bool = True
    detail: str = ""  # under the heading on the page

    @classmethod
    def of_text(cls, heading: str) -> "Column":
        return cls(heading, (heading.lower().replace(" ", "_"),), is_numeric=False)


ARM, BASELINE, VERDICT, BUDGET = map(Column.of_text, ("Arm", "Baseline", "Verdict", "Unequal training"))
DEPTH, LOOPS, SEEDS = (Column(heading, (heading.lower(),)) for heading in ("Depth", "Loops", "Seeds"))


def interval_cell(measure: Measure, interval: Interval | None) -> Cell:
    if not interval:
        return Cell()
    return Cell(f"[{', '.join(measure.format(end, signed=True) for end in interval)}]", interval)


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    columns: list[Column]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    facts: list[Record] = field(default_factory=list)  # more about each row, for the CSV file alone

    @property
    def headings(self) -> list[str]:
        return [column.heading for column in self.columns]

    @property
    def numeric(self) -> set[str]:
        return {column.heading for column in self.columns if column.is_numeric}

    @property
    def words(self) -> list[str]:
        details = (column.detail for column in self.columns)
        return [self.title, *self.headings, *details, *self.notes, *(cell.text for row in self.rows for cell in row)]

    def without_empty_columns(self) -> "Table":
        kept = [at for at in range(len(self.columns)) if any(row[at].text for row in self.rows)]
        rows = [[row[at] for at in kept] for row in self.rows]
        return replace(self, columns=[self.columns[at] for at in kept], rows=rows)


def as_records(table: Table) -> list[Record]:
    """The rows of a table's CSV file. Each row has the notes, as rows get filtered and the file is shared alone."""
    return [
        {
            name: value
            for cell, column in zip(row, table.columns, strict=True)
            for name, value in zip_longest(column.fields, cell.values)
        }
        | facts
        | ({"notes": " ".join(filter(None, table.notes))} if any(table.notes) else {})
        for row, facts in zip(table.rows, table.facts or [{}] * len(table.rows), strict=True)
    ]


def as_markdown(table: Table) -> str:
    rows = [[Bold(cell.text) if cell.outcome else cell.text for cell in row] for row in table.rows]
    grid = markdown_table(table.headings, rows, table.numeric)
    return "\n\n".join([markdown_text(Bold(table.title)), grid, *map(markdown_text, table.notes)]) + "\n"


def for_terminal(table: Table) -> RenderableType:
    """The spread goes under its mean, so that four depths fit in 80 columns."""
    rows = [
        [one_line(name.text), *(re.sub(r" (±) | (?=\()", r"\n\1", cell.text) for cell in numbers)]
        for name, *numbers in table.rows
    ]
    return terminal_table(table.headings, rows, table.numeric, table.title)


_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    # After a row's \\, a bracket or a star would be read as its argument.
    | {char: f"{{{char}}}" for char in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}", '"': "''"}
    | {"\N{MINUS SIGN}": "$-$", "±": r"$\pm$", "†": r"\dag{}", "×": r"$\times$"}
    | {"φ": r"$\varphi$", "α": r"$\alpha$", "β": r"$\beta$", "∞": r"$_\infty$", "·": r"$\cdot$"}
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
        line(map(_latex, table.headings)),
        r"\midrule",
        *(line(rf"\textbf{{{_latex(c.text)}}}" if c.outcome else _latex(c.text) for c in row) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
