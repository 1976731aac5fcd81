"""A task's accuracy by the difficulty of its items and by executed depth."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from pipeline.report.arms import Arm
from pipeline.report.caveats import Caveats
from pipeline.report.drawing import footnote, grid, label
from pipeline.report.measures import Measure

DIFFICULTIES = {Measure("proofwriter"): "Proof depth", Measure("clutrr"): "Chain length"}
_MOST_TICKS = 7
_MOST_WRITTEN = 9  # columns that leave room for their numbers


def levels(arm: Arm, task: Measure) -> dict[int, Measure]:
    names = arm.evaluation.scores if arm.has(task) else ()
    return dict(
        sorted((int(name.rpartition("_")[2]), Measure(name)) for name in names if name.startswith(f"{task.task}/"))
    )


def draw_heat_maps(arms: Sequence[Arm], task: Measure) -> Figure:
    arms = [arm for arm in arms if levels(arm, task)]
    tables = [np.array([arm.values(level).mean(0) for level in levels(arm, task).values()]) for arm in arms]
    caveats = Caveats.of(arms, [task])
    # An arm scored on a handful of items would stretch the scale for all the rest.
    usual = np.concatenate([table.flat for arm, table in zip(arms, tables, strict=True) if not caveats.is_marked(arm)])
    scale = Normalize(usual.min(), max(usual.max(), usual.min() + 1))
    figure, panels = grid(len(arms), 3, (4.2 if len(arms) == 1 else 3.5, 2.5))
    for panel, arm, table in zip(panels, arms, tables, strict=True):
        image = panel.pcolormesh(table, norm=scale, cmap="viridis", edgecolors="face", linewidth=0.2)
        panel.grid(False)
        panel.set_title(label(caveats.label(arm)), size=10)
        panel.set(xlabel="Executed depth", ylabel=DIFFICULTIES[task])
        step = math.ceil(len(arm.loops) / _MOST_TICKS)
        step = next((n for n in range(step, arm.layout.loops + 1) if arm.layout.loops % n == 0), step)  # hits 2K too
        anchor = arm.loops.index(arm.layout.loops) if arm.layout.loops in arm.loops else None
        ticks = range((anchor or 0) % step, len(arm.loops), step)
        panel.set_xticks([at + 0.5 for at in ticks], [str(arm.depths[at]) for at in ticks], size=8)
        panel.set_yticks(np.arange(len(table)) + 0.5, map(str, levels(arm, task)), size=8)
        if anchor is not None and len(arm.loops) > 1:
            panel.axvspan(anchor, anchor + 1, fill=False, edgecolor="#D55E00", linewidth=1.6, zorder=3)
        for (row, column), value in np.ndenumerate(table) if len(arm.loops) <= _MOST_WRITTEN else ():
            colour = "black" if scale(value) > 0.6 else "white"
            panel.text(column + 0.5, row + 0.5, f"{value:.0f}", ha="center", va="center", size=7, color=colour)
    rows = math.ceil(len(arms) / 3)
    extend = "both" if any(map(caveats.is_marked, arms)) else "neither"
    title = f"{task.title} accuracy (%)"
    figure.colorbar(image, ax=panels, label=title, shrink=min(1, 1.5 / rows), pad=0.02, extend=extend)
    footnote(figure, ["The outlined column is K.", *caveats.notes])
    return figure
