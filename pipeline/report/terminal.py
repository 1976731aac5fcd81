"""The report's gist, for the terminal."""

import re
from typing import Literal

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from pipeline.report.arms import having, read_arms
from pipeline.report.formats import Table, one_line
from pipeline.report.measures import LOSS, OVERALL
from pipeline.report.score_tables import scores_table
from pipeline.runs.study_folder import StudyFolder


def summary_table(study: StudyFolder) -> RenderableType:
    """Validation loss and Overall for each arm below, at and beyond K, then whatever went wrong."""
    arms = read_arms(study, with_items=False)
    tables = [scores_table(arms, measure) for measure in (LOSS, OVERALL) if having(arms, measure)]
    lines = list(dict.fromkeys(note for table in tables for note in table.notes))
    if not tables:
        lines.append("No arm has a validation loss or an Overall score.")
    for arm in arms:
        for run in arm.runs:
            lines += [f"{arm.name}, seed {run.member.seed}: {state}: {reason}" for state, reason in run.problems]
    return Group(*map(_grid, tables), *(Text(one_line(line)) for line in lines))


def _grid(table: Table) -> Grid:
    """The spread goes under its mean, so that four depths fit in 80 columns."""
    title = Text(table.title, style="bold")
    grid = Grid(title=title, title_justify="left", min_width=len(title), box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns:
        justify: Literal["left", "right"] = "right" if column.is_numeric else "left"
        grid.add_column(Text(column.heading), justify=justify, no_wrap=column.is_numeric, overflow="fold")
    for name, *numbers in table.rows:
        grid.add_row(
            Text(one_line(name.text)), *(Text(re.sub(r" (±) | (?=\()", r"\n\1", cell.text)) for cell in numbers)
        )
    return grid
