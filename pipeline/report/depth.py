"""What more loops buy on a generated task, whose items have a known difficulty."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from looped_common.plots import HORIZON, as_text, mark_horizon, new_figure
from pipeline.report.arms import Arm, Caveats, task_measures
from pipeline.report.figures import Picture, arm_legend, arm_style, footnote, label, levels
from pipeline.report.formats import Cell, Column, Table
from pipeline.report.measures import Measure
from pipeline.report.tables import ARM, scores_table

SOLVED = 90  # % of a level's items, as the mean over seeds
_ACROSS = 5
_CHANCE: dict[str, Any] = {"color": "0.4", "linestyle": ":", "linewidth": 1}
_REMARK: dict[str, Any] = {"size": 8, "color": "0.35", "textcoords": "offset points"}


@dataclass(frozen=True)
class GeneratedTask:
    """One generated task, and the arms that were scored on it."""

    measure: Measure
    arms: list[Arm]

    @property
    def trained(self) -> int | None:
        """The hardest difficulty that every arm was trained on. None if any arm is not known to have seen the task."""
        return min(_hardest_trained(arm)[self.measure.task] or 0 for arm in self.arms) or None

    @property
    def training_note(self) -> str:
        if self.trained is None:
            return "Not every arm was trained on this task."
        return f"Training went up to {self.trained} {self.unit}."

    @property
    def levels(self) -> dict[int, Measure]:
        found = {difficulty: level for arm in self.arms for difficulty, level in levels(arm, self.measure).items()}
        return dict(sorted(found.items()))

    @property
    def focus(self) -> int:
        """The difficulty that represents the task: the hardest that was both trained and scored, if there is one."""
        return max((each for each in self.levels if each <= (self.trained or 0)), default=min(self.levels))

    @property
    def unit(self) -> str:
        return self.levels[self.focus].task.rpartition("/")[2].rpartition("_")[0]

    @property
    def depth_unit(self) -> str:
        """Arms are compared at equal executed depth, which for a looped single layer is its loop count."""
        is_loops = all(arm.depths == arm.loops for arm in self.arms if arm.layout.loops > 1)
        return "Loops" if is_loops and any(arm.layout.loops > 1 for arm in self.arms) else "Executed depth"

    def chance(self, difficulty: int) -> float:
        level = self.levels[difficulty]
        return 100 * (next(arm for arm in self.arms if arm.has(level)).evaluation.scores[level.task][0].chance or 0)

    def accuracy(self, arm: Arm) -> dict[int, np.ndarray]:
        """By difficulty, the mean over seeds at each of the arm's loop counts."""
        return {difficulty: arm.values(level).mean(0) for difficulty, level in levels(arm, self.measure).items()}

    def needed(self, arm: Arm) -> dict[int, int]:
        """The least executed depth that solves each difficulty. Unsolved difficulties are left out."""
        solved = {difficulty: row >= SOLVED for difficulty, row in self.accuracy(arm).items()}
        return {difficulty: arm.depths[row.argmax()] for difficulty, row in solved.items() if row.any()}


def _hardest_trained(arm: Arm) -> dict[str, int | None]:
    return arm.evaluation.record["hardest_trained"] if arm.evaluations else {}


def generated_tasks(arms: Sequence[Arm]) -> list[GeneratedTask]:
    found = (
        GeneratedTask(task, [arm for arm in arms if task.task in _hardest_trained(arm)]) for task in task_measures(arms)
    )
    return [generated for generated in found if generated.arms]


def parts(arms: Sequence[Arm]) -> Iterator[Picture | Table]:
    for generated in generated_tasks(arms):
        caption = (
            f"{generated.measure.title}, a synthetic task: accuracy by difficulty and depth, as the mean over seeds."
        )
        yield Picture(picture_name(generated), caption, partial(draw_task, generated))
        yield gains_table(generated)
        yield needed_table(generated)


def picture_name(generated: GeneratedTask) -> str:
    return f"{generated.measure.name}_depth"


def what_loops_bought(generated: GeneratedTask, arm: Arm) -> str:
    few, many = arm.landmarks(arm.loops).get("K", arm.loops[0]), arm.loops[-1]
    accuracy = dict(zip(arm.loops, generated.accuracy(arm)[generated.focus], strict=True))
    more = f" and {accuracy[many]:.0f}% with {many}" if many > few else ""
    return (
        f"On synthetic problems of {generated.focus} {generated.unit}, where guessing solves "
        f"{generated.chance(generated.focus):.3g}%, the same model solved {accuracy[few]:.0f}% with {few} loops{more}."
    )


def gains_table(generated: GeneratedTask) -> Table:
    level = generated.levels[generated.focus]
    table = scores_table(generated.arms, level)
    return replace(
        table,
        name=f"{generated.measure.name}_gains",
        columns=[*table.columns, Column("K to 3K, by seed", ("least_gain", "greatest_gain"))],
        rows=[[*row, _gains(arm, level)] for arm, row in zip(generated.arms, table.rows, strict=True)],
        notes=[*table.notes, f"Chance is {generated.chance(generated.focus):.3g}%."],
    ).without_empty_columns()


def _gains(arm: Arm, level: Measure) -> Cell:
    ends = arm.layout.loops, arm.nominal_loops("3K")
    if not arm.has(level) or not set(ends) <= set(arm.loops):
        return Cell()
    before, after = (arm.by_seed(level, loops) for loops in ends)
    gains = [after[seed] - before[seed] for seed in before]
    return Cell(", ".join(level.format(gain, signed=True, brief=True) for gain in gains), (min(gains), max(gains)))


def needed_table(generated: GeneratedTask) -> Table:
    caveats, rows = Caveats.of(generated.arms, [generated.measure]), []
    for arm in generated.arms:
        needed = generated.needed(arm)
        rows.append(
            [Cell.of(caveats.label(arm)), *(Cell.of(needed.get(difficulty)) for difficulty in generated.levels)]
        )
    columns = [ARM, *(Column(str(difficulty), (f"{generated.unit}_{difficulty}",)) for difficulty in generated.levels)]
    title = f"{generated.depth_unit} needed to solve {SOLVED}% of {generated.measure.title}"
    title += f", by the {generated.unit} in an item"
    notes = [f"An empty cell was not solved at any depth scored. {generated.training_note}"]
    return Table(f"{generated.measure.name}_needed", title, columns, rows, notes + _notes(generated) + caveats.notes)


def _notes(generated: GeneratedTask) -> list[str]:
    plain = [arm for arm in generated.arms if arm.layout.loops == 1 and generated.depth_unit == "Loops"]
    sampled = [arm for arm in generated.arms if arm.training.config.train.loop_sampling != "fixed"]
    notes = [f"{arm.name} does not loop, and stands at its {arm.depths[0]} layers." for arm in plain]
    return notes + [f"{arm.name} trained at random loop counts around K = {arm.layout.loops}." for arm in sampled]


def draw_task(generated: GeneratedTask) -> Figure:
    """The two summaries, with a heat map for each arm below them, or beside them if there is only one."""
    arms, caveats = generated.arms, Caveats.of(generated.arms, [generated.measure])
    across = min(len(arms), _ACROSS)
    rows = -(-len(arms) // across)
    if len(arms) == 1:
        figure, (curve, *maps, needed) = new_figure(3, size=(3.3, 3.1))
    else:
        figure = Figure(figsize=(9, 3.2 + 2.7 * rows), layout="constrained")
        above, below = figure.subfigures(2, height_ratios=(3.2, 2.7 * rows), squeeze=False).flat
        curve, needed = above.subplots(1, 2)
        maps = [below.add_subplot(rows, across, place) for place in range(1, len(arms) + 1)]
    _draw_focus(curve, generated)
    _draw_needed(needed, generated)
    for place, (panel, arm) in enumerate(zip(maps, arms, strict=True)):
        image = _draw_map(panel, generated, arm)
        panel.set_title(label(caveats.label(arm), 18) if len(arms) > 1 else "Accuracy (%) by difficulty", size=10)
        panel.set_ylabel("" if place % across else _difficulty(generated))
    bar = panel.figure.colorbar(image, ax=maps, pad=0.02, aspect=25, label="Accuracy (%)" if len(arms) > 1 else "")
    if len(chances := {generated.chance(difficulty) for difficulty in generated.levels}) == 1:
        chance = chances.pop()
        ticks = {chance: "chance"} | {at: str(at) for at in (50, 75, 100) if at > chance + 10}
        bar.set_ticks(list(ticks), labels=list(ticks.values()))
    notes = [f"{generated.measure.title} is a synthetic task. {generated.training_note}"]
    notes = [" ".join(notes + _notes(generated))]
    if len(arms) == 1:
        footnote(figure, notes + caveats.notes)
    else:
        caveats.general[:0] = notes
        arm_legend(figure, arms, caveats)
    return figure


def _difficulty(generated: GeneratedTask) -> str:
    return as_text(f"{generated.unit.capitalize()} in an item")


def _frame(panel: Axes, title: str, across: str, up: str) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(True, alpha=0.25, linewidth=0.6)
    panel.set_title(as_text(title), size=10, pad=12)
    panel.set(xlabel=across, ylabel=up)
    panel.xaxis.set_major_locator(MaxNLocator(7, integer=True))


def _draw_focus(panel: Axes, generated: GeneratedTask) -> None:
    level, chance = generated.levels[generated.focus], generated.chance(generated.focus)
    for arm in (arm for arm in generated.arms if arm.has(level)):
        values, style = arm.values(level), arm_style(arm)
        panel.plot(arm.depths, values.mean(0), zorder=2 + (len(arm.loops) == 1), **style)
        panel.fill_between(arm.depths, values.min(0), values.max(0), color=style["color"], alpha=0.15, linewidth=0)
    panel.axhline(chance, **_CHANCE)
    panel.annotate("chance", (1, chance), (0, -14), xycoords=("axes fraction", "data"), ha="right", **_REMARK)
    panel.set_ylim(0, 102)
    if len(horizons := {arm.layout.executed_depth() for arm in generated.arms}) == 1:
        mark_horizon(panel, horizons.pop())
    _frame(panel, f"Items of {generated.focus} {generated.unit}", generated.depth_unit, "Accuracy (%)")


def _draw_needed(panel: Axes, generated: GeneratedTask) -> None:
    for place, arm in enumerate(generated.arms):
        needed, nudge = (
            generated.needed(arm),
            0.07 * (place - (len(generated.arms) - 1) / 2),
        )  # the nudge keeps equal lines from hiding each other
        depths = [needed.get(difficulty, np.nan) + nudge for difficulty in generated.levels]
        panel.plot(list(generated.levels), depths, **arm_style(arm))
    panel.set(xlim=(min(generated.levels) - 0.5, max(generated.levels) + 0.5), ylim=(0, _deepest(generated) + 0.5))
    if generated.trained:
        panel.axvline(generated.trained + 0.5, **_CHANCE)
    panel.yaxis.set_major_locator(MaxNLocator(7, integer=True))
    _frame(panel, f"{generated.depth_unit} needed to solve {SOLVED}%", _difficulty(generated), generated.depth_unit)


def _deepest(generated: GeneratedTask) -> int:
    return max(arm.depths[-1] for arm in generated.arms)


def _draw_map(panel: Axes, generated: GeneratedTask, arm: Arm) -> QuadMesh:
    accuracy, lowest = generated.accuracy(arm), min(map(generated.chance, generated.levels))
    edges = _edges(arm.depths), _edges(list(accuracy))
    image = panel.pcolormesh(*edges, list(accuracy.values()), vmin=lowest, vmax=100, cmap="Blues", rasterized=True)
    if generated.trained:
        panel.axhline(generated.trained + 0.5, **_CHANCE)
    if len(arm.loops) > 1:
        panel.axvline(arm.layout.executed_depth(), **HORIZON)
    panel.set(xlabel=generated.depth_unit, xlim=(0.5, _deepest(generated) + 0.5))
    panel.grid(False)
    for axis in panel.xaxis, panel.yaxis:
        axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 4, 5, 10]))
    return image


def _edges(centres: Sequence[int]) -> list[float]:
    return [centres[0] - 0.5, *((left + right) / 2 for left, right in pairwise(centres)), centres[-1] + 0.5]
