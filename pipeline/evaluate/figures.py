"""An evaluation's pictures."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from looped_common.plots import as_text, line_style, mark_horizon, new_figure, save_figure
from looped_common.progress import format_count
from pipeline.evaluate.display import S, by_difficulty, columns_of
from pipeline.runtime.scores import SOURCE, VALIDATION, CheckpointScore, ExitScore, Score, StepwiseScore

_PANELS_ACROSS, _MOST_PANELS = 4, 32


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
    _lines_by_loops(figure, panels, horizon, lambda score: score.tokens)
    for panel, _ in panels:
        panel.set_xlabel("training tokens")
        panel.xaxis.set(major_locator=MaxNLocator(4), major_formatter=lambda tokens, _: format_count(tokens))
    _save_with_legend(figure, path)


def draw_difficulty(
    scores: Sequence[Score], horizon: int, path: Path, hardest_trained: Mapping[str, int | None]
) -> None:
    """Accuracy against difficulty, with a line for each loop count."""

    def level(score: Score) -> int:
        return int(score.task.rpartition("_")[2])

    tasks = by_difficulty(scores)
    figure, axes = new_figure(len(tasks))
    rows = [[score for column in columns for score in column] for columns in tasks.values()]
    _lines_by_loops(figure, list(zip(axes, rows, strict=True)), horizon, level)
    for panel, ((task, unit), columns) in zip(axes, tasks.items(), strict=True):
        firsts = [column[0] for column in columns]
        panel.plot(list(map(level, firsts)), _shown(firsts, "chance"), ":", color="0.3", linewidth=0.9, label="chance")
        panel.set(xlabel=as_text(unit), ylabel=f"{firsts[0].metric} (%)")
        panel.set_title(as_text(f"{task} (partial)" if firsts[0].partial else task), loc="left", size=10, pad=14)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if hardest := hardest_trained.get(task):
            mark_horizon(panel, hardest, "hardest in training")
    _save_with_legend(figure, path)


def draw_budgets(budgeted: Sequence[StepwiseScore], scores: Sequence[Score], horizon: int, path: Path) -> None:
    """Each score against the loop count, with a line for each cache budget."""
    figure, panels = _panels(budgeted)
    for panel, column in panels:
        lines = {
            "a slot for each loop": [s for s in scores if (s.task, s.metric) == (column[0].task, column[0].metric)]
        }
        for score in column:
            lines.setdefault(f"a budget of {score.kv_budget}", []).append(score)
        for index, (label, line) in enumerate(lines.items()):
            panel.plot([s.loops for s in line], _shown(line, "value"), label=label, **line_style(index))  # type: ignore[arg-type]
        panel.set_xlabel("loops")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        mark_horizon(panel, horizon)
    _save_with_legend(figure, path)


def draw_exits(exits: Sequence[ExitScore | StepwiseScore], scores: Sequence[Score], path: Path, kind: str) -> None:
    """Each score against the mean loops that its tokens chose, beside the same loops for every token."""
    figure, panels = _panels(exits)
    for panel, column in panels:
        name, horizon = (column[0].task, column[0].metric), column[0].loops
        fixed = [score for score in scores if (score.task, score.metric) == name and score.loops <= horizon]
        lines = {
            "fixed count": ([s.loops for s in fixed], fixed),
            kind: ([s.mean_loops for s in column], column),
        }
        for index, (label, (loops, line)) in enumerate(lines.items()):
            panel.plot(loops, _shown(line, "value"), label=label, **line_style(index))  # type: ignore[arg-type]
        panel.set(xlabel="mean loops", xlim=(0.5, horizon + 0.5))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    _save_with_legend(figure, path)


def _lines_by_loops(
    figure: Figure, panels: Sequence[tuple[Axes, list[S]]], horizon: int, x: Callable[[S], int]
) -> None:
    counts = sorted({score.loops for score in panels[0][1]})
    colours = ScalarMappable(Normalize(counts[0] - 0.5, counts[-1] + 0.5), colormaps["viridis"])
    for panel, scores in panels:
        for loops in counts:
            line = [score for score in scores if score.loops == loops]
            style = {"color": colours.to_rgba(loops), "linewidth": 1, "marker": "."}  # type: ignore[arg-type]
            if loops == horizon:
                style |= {"color": "#D55E00", "linewidth": 2, "zorder": 3, "label": f"K = {horizon}"}
            panel.plot(list(map(x, line)), _shown(line, "value"), **style)  # type: ignore[arg-type]
    if len(counts) > 1:
        ticks = MaxNLocator(integer=True)
        figure.colorbar(colours, ax=[panel for panel, _ in panels], label="loops", ticks=ticks, fraction=0.05)


def _panels(scores: Sequence[S]) -> tuple[Figure, list[tuple[Axes, list[S]]]]:
    """A panel for each column, with its title and baselines."""
    columns = (columns_of(scores, VALIDATION, SOURCE, "group") + columns_of(scores, "task"))[:_MOST_PANELS]
    size = (5.6, 3.8) if len(columns) == 1 else (3.6, 2.7)
    figure, panels = new_figure(min(len(columns), _PANELS_ACROSS), math.ceil(len(columns) / _PANELS_ACROSS), size)
    for spare in panels[len(columns) :]:
        spare.remove()
    for panel, (first, *_) in zip(panels, columns, strict=False):
        for label, level, dashes in (("chance", first.chance, ":"), ("majority", first.majority, "-.")):
            if level is not None:
                panel.axhline(first.scale * level, color="0.3", linestyle=dashes, linewidth=0.9, label=label)
        title = f"{first.task}, {first.shots}-shot" if first.shots else first.task
        title += f" (partial, n = {first.n:,})" if first.partial else ""
        panel.set_title(as_text(title), loc="left", size=10, pad=14)
        panel.set_ylabel(
            as_text(first.metric) + (" (nats)" if first.metric == "loss" else " (%)" if first.scale > 1 else "")
        )
        if "perplexity" in first.metric:
            panel.set_yscale("log")
    return figure, list(zip(panels, columns, strict=False))


def _shown(scores: Sequence[Score], key: str) -> list[float]:
    return [math.nan if getattr(score, key) is None else score.scale * getattr(score, key) for score in scores]


def _save_with_legend(figure: Figure, path: Path) -> None:
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        figure.legend(entries.values(), list(entries), loc="outside lower center", ncols=3, frameon=False)
    save_figure(figure, path)
