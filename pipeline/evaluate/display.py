"""Scores as tables for the terminal, and as curves."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.console import Console
from rich.table import Table

from looped_common.errors import some_of
from looped_common.plots import as_text, line_style, mark_horizon, new_figure, save_figure
from looped_common.progress import format_count
from looped_common.tables import Bold, terminal_table
from pipeline.evaluate.catalog import BBH_DEFAULT, GROUPS, SIZES, TASKS
from pipeline.runs.scores import VALIDATION, CheckpointScore, Score

S = TypeVar("S", bound=Score)
Column = list[Score]  # one metric of one task, at each loop count

_LEFT_WIDTH = 33  # loops, depth and regime
_LOG_WIDTH = 120
_PANELS_ACROSS, _MOST_PANELS = 4, 32


def _columns(scores: Sequence[S], *kinds: str) -> list[list[S]]:
    """Every metric, but for a multiple-choice task's second accuracy."""
    columns = defaultdict(list)
    for score in scores:
        if score.kind in kinds and (score.headline or score.chance is None):
            columns[score.task, score.metric].append(score)
    return list(columns.values())


def missing_tasks(scores: Sequence[Score]) -> dict[str, list[str]]:
    """What each of the study's groups without a score lacks."""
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
    sections = defaultdict(list)
    for column in _columns(scores, "difficulty"):
        sections[column[0].task.rpartition("_")[0].replace("/", " by ")].append(column)
    # The summary comes last, to stay on the screen.
    sections |= {"Tasks": _columns(scores, "task"), "Summary": _columns(scores, VALIDATION, "group")}
    for title, columns in sections.items():
        for block in _blocks(columns, console.width):
            console.print(_table(title, block))
    for line in _remarks(scores):
        console.print(line, soft_wrap=True)


def _heading(score: Score) -> list[str]:
    shots = [f"{score.shots}-shot"] if score.shots else []
    return [score.task.rpartition("/")[2] + "*" * score.partial, *shots, *score.metric.split("/")]


def _cell(score: Score) -> str:
    size = abs(score.value)
    form = ".1f" if score.scale == 100 else ".4f" if size < 100 else ".1f" if size < 1e6 else ".2e"
    value = format(score.scale * score.value, form)
    if score.ci_low is None or score.ci_high is None:
        return value
    return f"{value} ±{score.scale * (score.ci_high - score.ci_low) / 2:{form}}"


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
    yield ("Accuracies are in %. " if any(s.scale == 100 for s in scores) else "") + "± is half the 95% interval."
    if lower := dict.fromkeys(score.metric for score in scores if score.lower_is_better and score.kind != VALIDATION):
        yield f"Lower is better for {', '.join(lower)}."
    if any(score.partial for score in scores):
        yield "* Partial: items were left out, so this is not comparable with a full run."
    for group, missing in missing_tasks(scores).items() if any(score.task in TASKS for score in scores) else ():
        reason = f"missing {', '.join(missing)}" if missing else "its tasks differ in their shots or kind of metric"
        yield f"No {group} score: {reason}."
    subtasks = {score.task.removeprefix("bbh/") for score in scores if score.kind == "subtask"}
    if subtasks and subtasks != set(BBH_DEFAULT):
        yield f"bbh is not the default {len(BBH_DEFAULT)} subtasks, but the mean of {', '.join(sorted(subtasks))}."
    sizes = {score.task: score.n for score in scores if score.task in SIZES}
    if odd := [f"{task} {size:,} of {SIZES[task]:,}" for task, size in sizes.items() if size != SIZES[task]]:
        yield f"Not the published number of items: {some_of(odd)}."
    for problem in ("truncated", "malformed", "non_finite"):
        counts = {
            column[0].task: max(getattr(score, problem) for score in column)
            for column in _columns(scores, VALIDATION, "task")
        }
        if found := [f"{task} {count:,}" for task, count in counts.items() if count]:
            yield f"{problem.replace('_', '-').capitalize()} items: {', '.join(found)}."


def draw_curves(scores: Sequence[Score], horizon: int, path: Path) -> None:
    """Each score against the loop count."""
    figure, panels = _panels(scores)
    for panel, column in panels:
        loops, style = [score.loops for score in column], line_style(0 if column[0].kind == "task" else 1)
        lows, highs = _shown(column, "ci_low"), _shown(column, "ci_high")
        panel.plot(loops, _shown(column, "value"), **style)  # type: ignore[arg-type]
        if len(column) > 1:
            panel.fill_between(loops, lows, highs, color=style["color"], alpha=0.15, linewidth=0, label="95% interval")
        else:
            panel.vlines(loops, lows, highs, color=style["color"], alpha=0.3, linewidth=6, label="95% interval")
        panel.set(xlabel="loops", xlim=(min(*loops, horizon) - 0.5, max(*loops, horizon) + 0.5))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        mark_horizon(panel, horizon)
    _save_with_legend(figure, path)


def draw_checkpoints(scores: Sequence[CheckpointScore], horizon: int, path: Path) -> None:
    """Each score against the training tokens, with a line for each loop count."""
    figure, panels = _panels(scores)
    counts = sorted({score.loops for score in scores})
    colours = ScalarMappable(Normalize(counts[0] - 0.5, counts[-1] + 0.5), colormaps["viridis"])
    for panel, column in panels:
        for loops in counts:
            line = [score for score in column if score.loops == loops]
            style = {"color": colours.to_rgba(loops), "linewidth": 1, "marker": "."}  # type: ignore[arg-type]
            if loops == horizon:
                style |= {"color": "#D55E00", "linewidth": 2, "zorder": 3, "label": f"K = {horizon}"}
            panel.plot([score.tokens for score in line], _shown(line, "value"), **style)  # type: ignore[arg-type]
        panel.set_xlabel("training tokens")
        panel.xaxis.set(major_locator=MaxNLocator(4), major_formatter=lambda tokens, _: format_count(tokens))
    if len(counts) > 1:
        ticks = MaxNLocator(integer=True)
        figure.colorbar(colours, ax=[panel for panel, _ in panels], label="loops", ticks=ticks, fraction=0.05)
    _save_with_legend(figure, path)


def _panels(scores: Sequence[S]) -> tuple[Figure, list[tuple[Axes, list[S]]]]:
    """A panel for each column, with its title and baselines."""
    columns = (_columns(scores, VALIDATION, "group") + _columns(scores, "task"))[:_MOST_PANELS]
    size = (5.6, 3.8) if len(columns) == 1 else (3.6, 2.7)
    figure, panels = new_figure(min(len(columns), _PANELS_ACROSS), math.ceil(len(columns) / _PANELS_ACROSS), size)
    for spare in panels[len(columns) :]:
        spare.remove()
    for panel, (first, *_) in zip(panels, columns, strict=False):
        for label, level, dashes in (("chance", first.chance, ":"), ("majority", first.majority, "-.")):
            if level is not None:
                panel.axhline(first.scale * level, color="0.3", linestyle=dashes, linewidth=0.9, label=label)
        title = (
            first.task + f", {first.shots}-shot" * bool(first.shots) + f" (partial, n = {first.n:,})" * first.partial
        )
        panel.set_title(as_text(title), loc="left", size=10, pad=14)
        panel.set_ylabel(as_text(first.metric) + (" (nats)" if first.metric == "loss" else " (%)" * (first.scale > 1)))
        if "perplexity" in first.metric:
            panel.set_yscale("log")
    return figure, list(zip(panels, columns, strict=False))


def _shown(scores: Sequence[Score], key: str) -> list[float]:
    return [math.nan if getattr(score, key) is None else score.scale * getattr(score, key) for score in scores]


def _save_with_legend(figure: Figure, path: Path) -> None:
    entries = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=3, frameon=False)
    save_figure(figure, path)
