"""What more loops buy on a generated task, whose items have a known difficulty."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np

from looped_common import plots
from looped_common.plots import DASHED, DOTTED, ORANGE, Axis, Colours, Figure, Panel, Point, Style
from pipeline.report.arms import Arm, Caveats, item_counts, task_measures
from pipeline.report.curves import CHANCE, DEPTH, SEED_BAND, arm_points
from pipeline.report.figures import Picture, arm_style, levels
from pipeline.report.formats import ARM, Cell, Column, Table
from pipeline.report.measures import Measure
from pipeline.report.tables import scores_table
from pipeline.report.tidy import mean_scores
from pipeline.train.draws import draw_loops

SOLVED = 90  # % of a level's items, as the mean over seeds
_SIZE = (240, 200)
_HARDEST = Style("up to here in training", ORANGE, dash=DOTTED)
_STEPS_LOOKED_AT = 2000
_TASKS = {
    "chain": "An item is a value and a chain of permutations. The model must work out the value after each.",
    "hops": "An item lists each node's successor, and a start. The model must give the node that each hop leads to.",
    "addition": "An item is two numbers. The model must give every digit of their sum.",
}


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


def introduce(generated: GeneratedTask) -> tuple[str, str]:
    """The answer, for the arm that solves most at its deepest, and then what the task and the training were."""
    scored = [arm for arm in generated.arms if generated.focus in generated.accuracy(arm)]
    best = max(scored, key=lambda arm: generated.accuracy(arm)[generated.focus][-1])
    answer = what_loops_bought(generated, best)
    about = [f"The task is {generated.measure.title}.", _TASKS.get(generated.measure.task, ""), generated.training_note]
    about += _notes(generated)
    return (answer if len(scored) == 1 else f"{best.name} has the highest mean. {answer}"), " ".join(
        filter(None, about)
    )


@lru_cache(maxsize=16)
def trained_loops(arm: Arm) -> str:
    """Such as `1 to 7`, from the draws of its first and last steps."""
    training = arm.training
    steps = range(1, training.tokens // (training.config.train.global_batch * training.seq_len) + 1)
    some = {*steps[:_STEPS_LOOKED_AT], *steps[-_STEPS_LOOKED_AT:]}
    counts = {paths.loops for paths in draw_loops(arm.layout.loops, training.config.train, some, len(steps))}
    return " to ".join(map(str, sorted({min(counts), max(counts)})))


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
    notes = [f"{arm.name} does not loop, and stands at its {arm.depths[0]} layers." for arm in plain]
    by_range: dict[str, list[str]] = {}
    for arm in (arm for arm in generated.arms if arm.layout.loops > 1):
        by_range.setdefault(trained_loops(arm), []).append(arm.name)
    return notes + [f"{', '.join(names)} trained with {loops} loops." for loops, names in by_range.items()]


def draw_task(generated: GeneratedTask) -> Figure:
    """The two summaries, and a heat map for each arm."""
    caveats = Caveats.of(generated.arms, [generated.measure])
    panels = [_draw_focus(generated, caveats), _draw_needed(generated, caveats)]
    panels += [_draw_map(generated, arm, caveats) for arm in generated.arms]
    counts = item_counts(generated.arms, generated.levels[generated.focus])
    notes = [
        f"{generated.measure.title} is a synthetic task, with {counts} of each difficulty.",
        generated.training_note,
    ]
    return Figure(panels, 3, notes=[" ".join(notes + _notes(generated)), *caveats.notes])


def _difficulty(generated: GeneratedTask) -> Axis:
    ends = min(generated.levels) - 0.5, max(generated.levels) + 0.5
    return Axis(f"{generated.unit.capitalize()} in an item", ends, is_integer=True)


def _depth(generated: GeneratedTask) -> Axis:
    return Axis(generated.depth_unit, (0.5, max(arm.depths[-1] for arm in generated.arms) + 0.5), is_integer=True)


def _draw_focus(generated: GeneratedTask, caveats: Caveats) -> Panel:
    title, level = f"Items of {generated.focus} {generated.unit}", generated.levels[generated.focus]
    panel = Panel(_depth(generated), Axis("Accuracy (%)", (-2, 102)), title, _SIZE)
    for arm in (arm for arm in generated.arms if arm.has(level)):
        panel.line(arm_style(arm, caveats), arm_points(arm, level, DEPTH), SEED_BAND)
    panel.level(CHANCE, generated.chance(generated.focus))
    if len(horizons := {arm.layout.executed_depth() for arm in generated.arms}) == 1:
        panel.horizon(horizons.pop())
    return panel


def _draw_needed(generated: GeneratedTask, caveats: Caveats) -> Panel:
    title = f"{generated.depth_unit} needed to solve {SOLVED}%"
    panel = Panel(_difficulty(generated), _depth(generated), title, _SIZE)
    for place, arm in enumerate(generated.arms):
        needed, points = generated.needed(arm), []
        nudge = 0.07 * (place - (len(generated.arms) - 1) / 2)  # so that equal lines do not hide each other
        for difficulty in generated.levels:
            facts = {"arm": arm.name, "measure": title, "difficulty": difficulty, "value": needed.get(difficulty)}
            points.append(Point(difficulty, needed.get(difficulty, np.nan) + nudge, facts))
        panel.line(arm_style(arm, caveats), points)
    if generated.trained:
        panel.upright(_HARDEST, generated.trained + 0.5)
    return panel


def _draw_map(generated: GeneratedTask, arm: Arm, caveats: Caveats) -> Panel:
    panel, own = (
        Panel(_depth(generated), _difficulty(generated), caveats.label(arm), _SIZE),
        levels(arm, generated.measure),
    )
    cells = [
        plots.Cell(across, up, row["value"], row | {"difficulty": difficulty})
        for (difficulty, level), up in zip(own.items(), pairwise(_edges(list(own))), strict=True)
        for row, across in zip(mean_scores(arm, level), pairwise(_edges(arm.depths)), strict=True)
    ]
    panel.cells(cells, Colours("Accuracy (%)", min(map(generated.chance, generated.levels)), 100, "blues"))
    if generated.trained:
        panel.level(_HARDEST, generated.trained + 0.5)
    if len(arm.loops) > 1:
        panel.upright(Style("K, as trained", "black", dash=DASHED, width=1), arm.layout.executed_depth())
    return panel


def _edges(centres: Sequence[int]) -> list[float]:
    return [centres[0] - 0.5, *((left + right) / 2 for left, right in pairwise(centres)), centres[-1] + 0.5]
