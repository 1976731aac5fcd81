"""Scores as tables for the terminal, and as curves."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from rich.console import Console
from rich.table import Table

from looped_common.errors import some_of
from looped_common.plots import as_text, line_style, mark_horizon, new_figure, save_figure
from looped_common.tables import Bold, terminal_table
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
    firsts = [column[0] for column in columns]
    headings = ["\n".join(_heading(score)) for score in firsts]
    rows: list[list[object]] = []
    for row in zip(*columns, strict=True):
        cells = [row[0].loops, row[0].depth, row[0].regime, *map(_cell, row)]
        rows.append([Bold(cell) for cell in cells] if row[0].regime == "horizon" else cells)
    for baseline in ("chance", "majority"):
        values = [getattr(score, baseline) for score in firsts]
        if any(value is not None for value in values):
            rows.append(["", "", baseline, *("" if value is None else f"{100 * value:.1f}" for value in values)])
    rows.append(["", "", "n", *(f"{score.n:,}" for score in firsts)])
    return terminal_table(["loops", "depth", "regime", *headings], rows, ["loops", "depth", *headings], title)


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


_ACROSS = 4
_MOST_PANELS = 32


def draw_curves(scores: Sequence[Score], horizon: int, path: Path) -> None:
    columns = (headline_columns(scores, VALIDATION, "group") + headline_columns(scores, "task"))[:_MOST_PANELS]
    size = (5.6, 3.8) if len(columns) == 1 else (3.6, 2.7)
    figure, panels = new_figure(min(len(columns), _ACROSS), math.ceil(len(columns) / _ACROSS), size)
    for panel, column in zip(panels, columns, strict=False):
        _draw(panel, column, horizon)
    for spare in panels[len(columns) :]:
        spare.remove()
    with_baselines = [panel for panel, column in zip(panels, columns, strict=False) if column[0].chance is not None]
    if with_baselines:
        figure.legend(
            *with_baselines[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
        )
    save_figure(figure, path)


def _draw(panel: Axes, column: Column, horizon: int) -> None:
    first = column[0]
    scale = 1 if first.kind == VALIDATION else 100
    loops = [score.loops for score in column]
    values, lows, highs = (
        [math.nan if getattr(score, key) is None else scale * getattr(score, key) for score in column]
        for key in ("value", "ci_low", "ci_high")
    )
    style = line_style(0 if first.kind == "task" else 1)
    panel.plot(loops, values, **style)  # type: ignore[arg-type]
    if len(column) > 1:
        panel.fill_between(loops, lows, highs, color=style["color"], alpha=0.15, linewidth=0, label="95% interval")
    else:
        panel.vlines(loops, lows, highs, color=style["color"], alpha=0.3, linewidth=6, label="95% interval")
    for label, level, dashes in (("chance", first.chance, ":"), ("majority", first.majority, "-.")):
        if level is not None:
            panel.axhline(scale * level, color="0.3", linestyle=dashes, linewidth=0.9, label=label)
    sample = f" (partial, n = {first.n:,})" if first.partial else ""
    panel.set_title(as_text(first.task) + sample, loc="left", size=10, pad=14)
    panel.set(xlabel="loops", ylabel="loss (nats)" if scale == 1 else f"{first.metric} (%)")
    panel.set_xlim(min(*loops, horizon) - 0.5, max(*loops, horizon) + 0.5)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    mark_horizon(panel, horizon)
