"""curves.png: each headline score against the loop count."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from looped_common.plots import as_text, line_style, mark_horizon, new_figure, save_figure
from pipeline.evaluate.catalog import VALIDATION
from pipeline.evaluate.display import Column, headline_columns
from pipeline.runs.scores import Score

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
