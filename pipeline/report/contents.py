"""What the report holds, in order. Whatever a study did not measure is left out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from looped_common.charts import font_warning
from looped_common.errors import some_of
from pipeline.generate.latency import Latency
from pipeline.report import curves, depth, figures, laws, savings, tables, tuning
from pipeline.report.arms import (
    Arm,
    Caveats,
    all_measures,
    having,
    headline_measures,
    source_measures,
    task_measures,
    with_parent,
)
from pipeline.report.chapters import Chapter
from pipeline.report.comparisons import Comparison, footing
from pipeline.report.figures import Picture
from pipeline.report.formats import Table
from pipeline.report.measures import Measure
from pipeline.report.verdicts import Comparisons, verdicts_table, winners_table
from pipeline.runtime.study_folder import StudyFolder

_MOST_TASK_PANELS = 24


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence["Part"]  # a section inside another starts folded


Part = Picture | Table | Section


def sections(study: StudyFolder, chapter: Chapter) -> list[Section]:
    arms, comparisons, question = chapter.arms, chapter.comparisons, chapter.question
    parts: dict[str, Iterable[Part]] = {
        "Verdicts": [winners_table(arms, chapter.rankings), verdicts_table(arms, comparisons)],
        "What more loops solve": depth.parts(arms),
        "Published scores": [tables.published_table(arms, at_any_size=question is not None)],
        "Scaling law": laws.scaling_laws(arms),
        **{measure.title: _headline(arms, measure, comparisons[measure]) for measure in headline_measures(arms)},
        "Sources": _sources(arms, comparisons),
        "Saturation": [laws.saturation_table(arms)],
        "Tuning": _tuning(study, chapter),
        "Cost of depth": _costs(arms),
        "Cheaper inference": savings.parts(arms),
        "Tasks": _tasks(arms, comparisons),
        "Diagnostics": _diagnostics(arms),
        "Training": _training(arms),
        "Arms": [tables.arms_table(arms)],
    }
    prefix = f"{question.name}_" if question else ""
    return [Section(title, kept) for title, found in parts.items() if (kept := _with_prefix(found, prefix))]


def _with_prefix(parts: Iterable[Part], prefix: str) -> list[Part]:
    """`parts` without empty tables, and with `prefix` before the name of each file."""
    return [
        replace(part, parts=_with_prefix(part.parts, prefix))
        if isinstance(part, Section)
        else replace(part, name=prefix + part.name)
        for part in parts
        if not isinstance(part, Table) or part.rows
    ]


def leaves(parts: Iterable[Part]) -> Iterator[Picture | Table]:
    for part in parts:
        yield from leaves(part.parts) if isinstance(part, Section) else [part]


def _headline(arms: Sequence[Arm], measure: Measure, comparisons: Sequence[Comparison]) -> Iterator[Part]:
    caption = f"{measure.title} against executed depth, as the mean over seeds; {measure.better} is better."
    yield Picture(measure.name, caption, partial(curves.draw_curves, arms, [measure], curves.DEPTH))
    yield tables.scores_table(arms, measure)
    if any(comparison.differences for comparison in comparisons):
        caption = (
            f"{measure.title}: each arm against {footing(comparisons)}, at multiples of K. The thick "
            f"bar is the 95% interval over {measure.items}, and each panel has its own scale."
        )
        yield Picture(f"{measure.name}_differences", caption, partial(figures.draw_forest, comparisons, measure))
    against = tables.differences_table(comparisons, measure), tables.parent_table(arms, measure)
    for table in (*against, tables.best_table(arms, measure)):
        yield Section(table.title, [table]) if len(arms) > 8 and table.rows else table


def _sources(arms: Sequence[Arm], comparisons: Comparisons) -> Iterator[Part]:
    if sources := source_measures(arms):
        caption = "The validation loss on each source of the mixture, against executed depth."
        yield Picture("sources", caption, partial(curves.draw_curves, arms, sources[:_MOST_TASK_PANELS], curves.DEPTH))
    for source in sources:
        found = [
            tables.scores_table(having(arms, source), source),
            tables.differences_table(comparisons[source], source),
        ]
        yield Section(source.title, found)


def _tuning(study: StudyFolder, chapter: Chapter) -> Iterator[Part]:
    trials = [trial for trial in study.trials if not chapter.question or trial.arm in chapter.question.baselines]
    if {trial.arm for trial in trials} & {arm.name for arm in chapter.arms}:
        caption = "Each arm's first seed at each setting, on the validation sequences that only tuning uses."
        yield Picture("tuning", caption, partial(tuning.draw_tuning, study, trials, chapter.arms))
    yield tuning.tuning_table(study, trials)


def _costs(arms: Sequence[Arm]) -> Iterator[Part]:
    arms = [arm for arm in arms if arm.evaluations]
    if not (measures := _plotted(arms)):
        return
    caption = "Scores against the FLOPs of a forward pass at the training sequence length, the head included."
    yield Picture("flops", caption, partial(curves.draw_curves, arms, measures, curves.FLOPS))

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


def _tasks(arms: Sequence[Arm], comparisons: Comparisons) -> Iterator[Part]:
    if not (tasks := task_measures(arms)):
        return
    draw = partial(curves.draw_curves, arms, tasks[:_MOST_TASK_PANELS], curves.DEPTH)
    yield Picture("tasks", "Each task against executed depth.", draw)
    yield tables.tasks_table(arms, tasks)
    for landmark in ("K", "3K"):
        yield tables.task_differences_table({task: comparisons[task] for task in tasks}, landmark)
    drawn_above = [generated.measure for generated in depth.generated_tasks(arms)]
    for task in tasks:
        if task not in drawn_above and any(figures.levels(arm, task) for arm in having(arms, task)):
            caption = f"{task.title} by the difficulty of its items and executed depth, on one colour scale."
            yield Picture(f"{task.name}_by_difficulty", caption, partial(figures.draw_heat_maps, arms, task))


def _diagnostics(arms: Sequence[Arm]) -> Iterator[Part]:
    overlays = [Section(names, pictures) for names, pictures in figures.diagnostic_pictures(arms)]
    yield from overlays[0].parts if len(overlays) == 1 else overlays


def _training(arms: Sequence[Arm]) -> Iterator[Part]:
    if found := curves.read_curves(arms):
        caption = "One line for each seed, unfinished runs included. Neighbouring steps are averaged."
        yield Picture("training", caption, partial(curves.draw_training, found))
    if followed := [arm for arm in arms if any(each.by_step for each in arm.evaluations.values())]:
        draw = partial(curves.draw_checkpoints, followed, _plotted(followed)[:4])
        yield Picture("checkpoints", "The scores of each seed's checkpoints.", draw)


def warnings(study: StudyFolder, arms: Sequence[Arm], found: Sequence[Chapter]) -> Iterator[str]:
    """What casts doubt on the results."""
    scored = [arm for arm in arms if arm.evaluations]
    if not scored:
        yield "No arm has scores yet."
    if unmatched := [
        arm.name for arm in scored if arm.parent and not any(with_parent([arm], each) for each in all_measures([arm]))
    ]:
        yield f"The untouched parent has no current score on the data of {some_of(unmatched)}."
    if closed := [arm.name for arm in scored if arm.training.config.freezes_loop_mix]:
        yield f"loop_mix was frozen in {some_of(closed)}. If it was zero, only the first loop does anything there."
    if untuned := tuning.untuned_arms(study):
        yield f"Not tuned yet, so missing from the results: {', '.join(untuned)}. The table of trials says why."
    yield from tuning.edge_warnings(study)
    for chapter in found:
        yield from _refusals(chapter.comparisons)
    if caution := font_warning("".join(arm.name for arm in arms)):
        yield caution

    caveats = Caveats.of(arms, headline_measures(arms) or task_measures(arms))
    if marked := [arm.name for arm in arms if caveats.is_marked(arm)]:
        yield f"† marks what was measured on other data or under other limits than the rest: {', '.join(marked)}."
    yield from Caveats.of(arms, task_measures(arms)).general
    precisions = {each.record["precision"] for arm in scored for each in arm.evaluations.values()}
    if len(precisions) > 1:
        yield f"The runs were evaluated in different precisions ({', '.join(sorted(precisions))}), which moves scores."
    for arm in scored:
        scores = (score for each in arm.evaluations.values() for column in each.scores.values() for score in column)
        if broken := sorted({score.loops for score in scores if score.non_finite}):
            yield (
                f"{arm.name} gave values that are not finite at r = {some_of([str(loops) for loops in broken])}. "
                "Such a loss is left out of the figures, and such an item counts as wrong."
            )


def _refusals(comparisons: Comparisons) -> Iterator[str]:
    refused: dict[tuple[Arm, str], list[str]] = {}
    for measure, of_measure in comparisons.items():
        for comparison in of_measure:
            if comparison.refusal and comparison.arm.has(measure):
                refused.setdefault((comparison.arm, comparison.refusal.partition(" (")[0]), []).append(measure.title)
    for (arm, reason), titles in refused.items():
        where = "" if len(titles) == sum(map(arm.has, comparisons)) else f" on {some_of(titles)}"
        yield f"{arm.name} is not compared with {arm.baseline}{where}: {reason}."
