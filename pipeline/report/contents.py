"""What the page holds, in order. Whatever a study did not measure is left out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pipeline.generate.latency import Latency
from pipeline.report import curves, difference_tables, score_tables
from pipeline.report.arms import Arm, having, headline_measures, task_measures
from pipeline.report.comparisons import Comparison
from pipeline.report.diagnostics import diagnostic_pictures
from pipeline.report.drawing import Picture
from pipeline.report.forest import draw_forest
from pipeline.report.formats import Table
from pipeline.report.heat_maps import DIFFICULTIES, draw_heat_maps, levels
from pipeline.report.measures import Measure
from pipeline.report.training_curves import draw_training, read_curves

Comparisons = Mapping[Measure, Sequence[Comparison]]
_MOST_TASK_PANELS = 24


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence["Picture | Table | Section"]  # a section inside another starts folded


def sections(arms: Sequence[Arm], comparisons: Comparisons) -> list[Section]:
    parts = {measure.title: _headline(arms, measure, comparisons[measure]) for measure in headline_measures(arms)}
    parts |= {
        "Published scores": iter([score_tables.published_table(arms)]),
        "Cost of depth": _costs(arms),
        "Tasks": _tasks(arms, comparisons),
        "Diagnostics": _diagnostics(arms),
        "Training": _training(arms),
        "Arms": iter([score_tables.arms_table(arms)]),
    }
    kept = {title: [p for p in found if not isinstance(p, Table) or p.rows] for title, found in parts.items()}
    return [Section(title, found) for title, found in kept.items() if found]


Parts = Iterator[Picture | Table | Section]


def _headline(arms: Sequence[Arm], measure: Measure, comparisons: Sequence[Comparison]) -> Parts:
    caption = f"{measure.title} against executed depth, as the mean over seeds."
    yield Picture(measure.name, caption, partial(curves.draw_curves, arms, [measure], curves.DEPTH))
    yield score_tables.scores_table(arms, measure)
    if any(comparison.differences for comparison in comparisons):
        caption = (
            f"{measure.title}: each arm against its baseline at equal executed depth. Each panel has its own scale."
        )
        yield Picture(f"{measure.name}_differences", caption, partial(draw_forest, comparisons, measure))
    for table in difference_tables.differences_table(comparisons, measure), difference_tables.best_table(arms, measure):
        yield Section(table.title, [table]) if len(arms) > 8 and table.rows else table


def _costs(arms: Sequence[Arm]) -> Parts:
    arms = [arm for arm in arms if arm.evaluations]
    if not (measures := _plotted(arms)):
        return
    caption = "Scores against the FLOPs of a forward pass at the training sequence length, the head included."
    yield Picture("flops", caption, partial(curves.draw_curves, arms, measures, curves.flops(arms)))

    # Times from different machines or batch shapes never share an axis.
    setups: dict[str, dict[Arm, list[Latency]]] = {}
    for arm in arms:
        for rows in (run.timings for run in arm.runs if {row.loops for row in run.timings} & set(arm.loops)):
            row = rows[0]
            shape = f"batch {row.batch}, {row.prompt_tokens} prompt tokens, {row.new_tokens} new tokens"
            setups.setdefault(f"Timed on {row.device}, {row.precision}, {shape}.", {}).setdefault(arm, rows)
    for number, (setup, timings) in enumerate(setups.items(), 1):
        for phase, label in (("decode", "Decoding time per token (ms)"), ("prefill", "Time to the first token (ms)")):
            cost = curves.time_taken(timings, f"{phase}_ms", label)
            draw = partial(curves.draw_curves, list(timings), _plotted(list(timings)), cost, [setup])
            name = f"latency_{phase}" + (f"_{number}" if len(setups) > 1 else "")
            yield Picture(name, f"Scores against the measured {phase} latency.", draw)


def _plotted(arms: Sequence[Arm]) -> list[Measure]:
    return headline_measures(arms) or task_measures(arms)[:_MOST_TASK_PANELS]


def _tasks(arms: Sequence[Arm], comparisons: Comparisons) -> Parts:
    if not (tasks := task_measures(arms)):
        return
    draw = partial(curves.draw_curves, arms, tasks[:_MOST_TASK_PANELS], curves.DEPTH)
    yield Picture("tasks", "Each task against executed depth.", draw)
    yield score_tables.tasks_table(arms, tasks)
    for landmark in ("K", "3K"):
        yield difference_tables.task_differences_table({task: comparisons[task] for task in tasks}, landmark)
    for task, difficulty in DIFFICULTIES.items():
        if any(levels(arm, task) for arm in having(arms, task)):
            caption = f"{task.title} by {difficulty.lower()} and executed depth, on one colour scale."
            yield Picture(f"{task.name}_by_difficulty", caption, partial(draw_heat_maps, arms, task))


def _diagnostics(arms: Sequence[Arm]) -> Parts:
    overlays = [Section(names, pictures) for names, pictures in diagnostic_pictures(arms)]
    yield from overlays[0].parts if len(overlays) == 1 else overlays


def _training(arms: Sequence[Arm]) -> Parts:
    if found := read_curves(arms):
        caption = "One line for each seed, unfinished runs included. Neighbouring steps are averaged."
        yield Picture("training", caption, partial(draw_training, found))
