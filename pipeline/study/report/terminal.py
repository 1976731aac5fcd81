"""The report's gist, for the terminal."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.report.arms import having, read_arms
from pipeline.study.report.formats import Table, one_line
from pipeline.study.report.measures import LOSS, OVERALL
from pipeline.study.report.score_tables import scores_table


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
    grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=False, title_justify="left")
    grid.title, grid.min_width = Text(table.title, style="bold"), len(table.title)
    for column in table.columns:
        grid.add_column(Text(column.heading), justify="right" if column.is_numeric else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(one_line(cell.text).replace(" ± ", " ±")) for cell in row))
    return grid
