"""Scores as tables for the terminal."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from looped_common.errors import some_of
from pipeline.evaluate.catalog import BBH_DEFAULT, DIFFICULTY, GROUPS, SIZES, VALIDATION
from pipeline.runs.scores import Score

Column = list[Score]  # one task's headline metric at each loop count

_LEFT_WIDTH = 33  # loops, depth and regime
_LOG_WIDTH = 120


def headline_columns(scores: Sequence[Score], *kinds: str) -> list[Column]:
    columns: dict[str, Column] = {}
    for score in scores:
        if score.headline and score.kind in kinds:
            columns.setdefault(score.task, []).append(score)
    return list(columns.values())


def missing_tasks(scores: Sequence[Score]) -> dict[str, list[str]]:
    """What each group without a score lacks."""
    present = {score.task for score in scores}
    return {
        group: [task for task in members if task not in present]
        for group, members in GROUPS.items()
        if group not in present
    }


def print_scores(scores: Sequence[Score]) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    by_difficulty = headline_columns(scores, "difficulty")
    sections = {
        f"{task} by {unit}": [column for column in by_difficulty if column[0].task.startswith(f"{task}/")]
        for task, unit in DIFFICULTY.items()
    }
    # The summary comes last, to stay on the screen.
    sections |= {"Tasks": headline_columns(scores, "task"), "Summary": headline_columns(scores, VALIDATION, "group")}
    for title, columns in sections.items():
        for block in _blocks(columns, console.width):
            console.print(_table(title, block))
    for line in _remarks(scores):
        console.print(line, soft_wrap=True)


def _heading(score: Score) -> list[str]:
    return [score.task.rpartition("/")[2] + "*" * score.partial, score.metric]


def _cell(score: Score) -> str:
    scale, digits = (1, 4) if score.kind == VALIDATION else (100, 1)
    value = f"{scale * score.value:.{digits}f}"
    if score.ci_low is None or score.ci_high is None:
        return value
    return f"{value} ±{scale * (score.ci_high - score.ci_low) / 2:.{digits}f}"


def _blocks(columns: Sequence[Column], width: int) -> Iterator[list[Column]]:
    """As many columns at a time as fit side by side."""
    block: list[Column] = []
    used = _LEFT_WIDTH
    for column in columns:
        needed = 3 + max(map(len, [*_heading(column[0]), *map(_cell, column)]))
        if block and used + needed > width:
            yield block
            block, used = [], _LEFT_WIDTH
        block.append(column)
        used += needed
    if block:
        yield block


def _table(title: str, columns: Sequence[Column]) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    firsts = [column[0] for column in columns]
    for heading in ("loops", "depth", "regime", *("\n".join(_heading(score)) for score in firsts)):
        table.add_column(Text(heading), justify="left" if heading == "regime" else "right", no_wrap=True)
    for row in zip(*columns, strict=True):
        style = "bold" if row[0].regime == "horizon" else None
        table.add_row(str(row[0].loops), str(row[0].depth), row[0].regime, *map(_cell, row), style=style)
    for baseline in ("chance", "majority"):
        values = [getattr(score, baseline) for score in firsts]
        if any(value is not None for value in values):
            table.add_row("", "", baseline, *("" if v is None else f"{100 * v:.1f}" for v in values), style="dim")
    table.add_row("", "", "n", *(f"{score.n:,}" for score in firsts), style="dim")
    return table


def _remarks(scores: Sequence[Score]) -> Iterator[str]:
    tasks = headline_columns(scores, "task")
    yield ("Accuracies are in %. " if tasks else "") + "± is half the 95% interval."
    if any(score.partial for score in scores):
        yield "* Partial: items were left out, so this is not comparable with a full run."
    for group, missing in missing_tasks(scores).items() if tasks else ():
        yield f"No {group} score: missing {', '.join(missing)}."
    subtasks = {score.task.removeprefix("bbh/") for score in scores if score.kind == "subtask"}
    if subtasks and subtasks != set(BBH_DEFAULT):
        yield f"bbh is not the default {len(BBH_DEFAULT)} subtasks, but the mean of {', '.join(sorted(subtasks))}."
    sizes = {score.task: score.n for score in scores if score.task in SIZES}
    if odd := [f"{task} {size:,} of {SIZES[task]:,}" for task, size in sizes.items() if size != SIZES[task]]:
        yield f"Not the published number of items: {some_of(odd)}."
    for problem in ("truncated", "malformed", "non_finite"):
        counts = {
            column[0].task: max(getattr(score, problem) for score in column)
            for column in headline_columns(scores, VALIDATION, "task")
        }
        if found := [f"{task} {count:,}" for task, count in counts.items() if count]:
            yield f"{problem.replace('_', '-').capitalize()} items: {', '.join(found)}."
