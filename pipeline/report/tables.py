"""The report's tables: each arm on its own, then against its baseline."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from looped_common.progress import format_count
from pipeline.model import ModelConfig
from pipeline.model.cost import count_parameters
from pipeline.report.arms import LANDMARKS, Arm, Caveats, having
from pipeline.report.comparisons import ONE_SEED, Comparison, Difference, Interval, arms_in, best_loops
from pipeline.report.formats import Cell, Column, Record, Table
from pipeline.report.measures import HEADLINES, LOSS, OVERALL, Measure
from pipeline.report.published import published_scores, published_source

ARM, DEPTH, LOOPS = Column.of_text("Arm"), Column("Depth", ("depth",)), Column("Loops", ("loops",))
SEEDS = Column("Seeds", ("seeds",))
BASELINE, VERDICT = Column.of_text("Baseline"), Column.of_text("Verdict")


def arms_table(arms: Sequence[Arm]) -> Table:
    rows = []
    for arm in arms:
        facts = [Cell()] * 6
        if any(run.training for run in arm.runs):
            config, counts = arm.training.config, (count_parameters(arm.model), arm.training.tokens)
            facts = [*map(Cell.of, (f"{config.model.family} {arm.layout}", _scheme(config.model), config.optim.name))]
            facts += [Cell.of(arm.layout.executed_depth()), *(Cell(format_count(n), (n,)) for n in counts)]
        seeds = Cell(f"{len(arm.evaluations)} of {len(arm.runs)}", (len(arm.evaluations), len(arm.runs)))
        rows.append([Cell.of(arm.name), Cell.of(arm.baseline), *facts, seeds])
    columns = [
        *map(Column.of_text, ("Arm", "Baseline", "Model", "Conditioning", "Optimizer")),
        Column("Depth at K", ("depth",)),
        Column("Parameters", ("parameters",)),
        Column("Tokens", ("tokens",)),
        Column("Seeds scored", ("seeds_scored", "seeds")),
    ]
    return Table("arms", "The arms", columns, rows)


def _scheme(model: ModelConfig) -> str:
    parts = {
        model.variant: model.variant != "standard",
        f"initial {model.initial}": model.initial != "none",
        f"noise {model.state_noise:g}": model.state_noise > 0,
        f"history {model.history} (w={model.history_window})": model.history != "none",
        model.time: model.time != "none",
    }
    return ", ".join(part for part, applies in parts.items() if applies).replace("_", " ") or "none"


def problems_table(arms: Sequence[Arm]) -> Table:
    rows = [
        [*map(Cell.of, (arm.name, run.member.seed, *problem, "used" if run.evaluation else "missing"))]
        for arm in arms
        for run in arm.runs
        for problem in run.problems
    ]
    columns = [ARM, Column("Seed", ("seed",)), *map(Column.of_text, ("State", "Reason", "Scores"))]
    return Table("problems", "Runs that failed, are unfinished or are out of date", columns, rows)


def _score(arm: Arm, measure: Measure, loops: int, remark: str = "") -> Cell:
    """The mean over seeds ± their standard deviation."""
    values = arm.values(measure)[:, arm.loops.index(loops)]
    mean, spread = float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None
    text = measure.format(mean) + (f" ± {measure.format(spread)}" if spread is not None and np.isfinite(mean) else "")
    return Cell(text + remark, (mean, spread, loops))


def _score_column(heading: str, name: str) -> Column:
    return Column(heading, (name, f"{name}_seed_sd", f"{name}_loops"))


def _notes(arms: Sequence[Arm], caveats: Caveats) -> list[str]:
    spread = ["± is the standard deviation over seeds."] * any(len(arm.evaluations) > 1 for arm in arms)
    return spread + caveats.notes


def scores_table(arms: Sequence[Arm], measure: Measure) -> Table:
    caveats, rows = Caveats.of(arms, [measure]), []
    for arm in arms:
        cells, horizon = dict.fromkeys(LANDMARKS, Cell()), None
        if arm.has(measure):
            horizon = arm.layout.loops
            for name, loops in arm.landmarks(arm.loops).items():
                cells[name] = _score(arm, measure, loops, "" if loops == arm.nominal_loops(name) else f" (r={loops})")
        else:
            cells["K"] = Cell(next((p.state for run in arm.runs for p in run.problems), "not measured"))
        seeds = len(arm.evaluations) if arm.has(measure) else 0
        rows.append([*map(Cell.of, (caveats.label(arm), horizon, seeds)), *cells.values()])
    scores = [_score_column(f"At {name}", f"at_{name}".replace("K/2", "half_K")) for name in LANDMARKS]
    title = f"{measure.label} below, at and beyond the training loop count K"
    table = Table(measure.name, title, [ARM, Column("K", ("K",)), SEEDS, *scores], rows, _notes(arms, caveats))
    return table.without_empty_columns()


def tasks_table(arms: Sequence[Arm], tasks: Sequence[Measure]) -> Table:
    caveats = Caveats.of(arms, tasks)
    shown = [arm for arm in arms if any(map(arm.has, tasks)) and arm.layout.loops in arm.loops]
    rows = []
    for arm in shown:
        cells = [_score(arm, task, arm.layout.loops) if arm.has(task) else None for task in tasks]
        # Eleven columns leave no room for the spread, which the CSV file keeps.
        means = [Cell(f"{cell.values[0]:.1f}", cell.values) if cell else Cell() for cell in cells]
        rows.append([Cell.of(caveats.label(arm)), *means])
    columns = [ARM, *(_score_column(task.short_title, task.name) for task in tasks)]
    return Table("tasks", "Accuracy (%) on each task at K", columns, rows, caveats.notes)


def published_table(arms: Sequence[Arm]) -> Table:
    groups = [measure for measure in HEADLINES if not measure.is_loss]
    caveats, rows = Caveats.of(arms, groups), []
    for arm in (arm for arm in arms if any(map(arm.has, groups))):
        for depth, scores in published_scores(arm.training).items():
            for group in (group for group in groups if group.task in scores):
                ours = Cell("not measured")
                if arm.has(group) and depth in arm.depths:
                    ours = _score(arm, group, arm.loops[arm.depths.index(depth)])
                theirs = Cell(group.format(scores[group.task]), (scores[group.task],))
                rows.append([*map(Cell.of, (caveats.label(arm), group.title, depth)), ours, theirs])
    columns = [
        ARM,
        Column.of_text("Measure"),
        DEPTH,
        _score_column("Ours", "ours"),
        Column("Published", ("published",)),
    ]
    origin = (
        f"Published in {published_source()}, for one seed and without intervals. They were not measured here, and "
        "their training text, prompts and choice of BBH subtasks may differ from ours."
    )
    return Table(
        "published", "Our scores (%) beside the published ones", columns, rows, [origin, *_notes(arms, caveats)]
    )


def all_scores(arms: Sequence[Arm], measures: Sequence[Measure]) -> list[Record]:
    def rows() -> Iterator[Sequence[Any]]:
        for measure in measures:
            caveats = Caveats.of(arms, [measure])
            for arm in having(arms, measure):
                flops = {loops: arm.flops(loops) for loops in arm.loops}
                is_odd = caveats.is_marked(arm)
                for seed, evaluation in arm.evaluations.items():
                    for s in evaluation.scores[measure.task]:
                        where = (arm.name, seed, measure.name, s.loops, s.depth, s.regime, flops[s.loops])
                        yield *where, measure.scale * s.value, s.n, int(s.partial), int(not is_odd)

    header = "arm seed measure loops depth regime flops_per_token value n partial comparable"
    return [dict(zip(header.split(), row, strict=True)) for row in rows()]


def _difference_columns(measure: Measure, heading: str) -> list[Column]:
    return [
        Column(heading, ("difference",)),
        Column(f"95% over {measure.items}", ("items_low", "items_high")),
        Column("95% over seeds", ("seeds_low", "seeds_high")),
        Column("Seeds that agree", ("seeds_agreeing", "seeds_paired")),
        VERDICT,
    ]


def _interval(measure: Measure, interval: Interval | None) -> Cell:
    return (
        Cell(f"[{', '.join(measure.format(end, signed=True) for end in interval)}]", interval) if interval else Cell()
    )


def _difference_cells(difference: Difference) -> list[Cell]:
    measure, paired = difference.measure, len(difference.by_seed)
    agreeing = sum(each * difference.value > 0 for each in difference.by_seed)
    return [
        Cell(measure.format(difference.value, signed=True), (difference.value,)),
        _interval(measure, difference.over_items),
        _interval(measure, difference.over_seeds),
        Cell(f"{agreeing} of {paired}", (agreeing, paired)) if paired > 1 else Cell(),
        Cell(difference.verdict, (difference.verdict,), difference.outcome),
    ]


def differences_table(comparisons: Sequence[Comparison], measure: Measure) -> Table:
    rows = []
    for comparison in comparisons:
        arm = comparison.arm
        names = [Cell.of(arm.name), Cell.of(arm.baseline)]
        if comparison.refusal:
            rows.append([*names, *[Cell()] * 6, Cell.of(f"not compared: {comparison.refusal}")])
        for at, (name, loops) in enumerate(comparison.landmarks.items()):
            shown = [Cell("", cell.values) for cell in names] if at else names
            count = Cell(f"{loops} ({name})" if loops == arm.nominal_loops(name) else str(loops), (loops,))
            depth = Cell.of(arm.layout.executed_depth(loops))
            rows.append([*shown, count, depth, *_difference_cells(comparison.differences[loops])])
    title = f"{measure.title}: each arm minus its baseline at equal executed depth, in {measure.difference_unit}"
    columns = [ARM, BASELINE, LOOPS, DEPTH, *_difference_columns(measure, "Difference")]
    notes = [measure.seed_note, *Caveats.of(arms_in(comparisons), [measure]).general]
    return Table(f"{measure.name}_differences", title, columns, rows, notes).without_empty_columns()


def task_differences_table(comparisons: Mapping[Measure, Sequence[Comparison]], landmark: str) -> Table:
    rows, arms, refused = [], [], []
    for of_arm in zip(*comparisons.values(), strict=True):
        found = [comparison.at(landmark) for comparison in of_arm]
        if any(found):
            arm = of_arm[0].arm
            loops = next(each.landmarks[landmark] for each in of_arm if each.at(landmark))
            cells = [_task_cell(difference) if difference else Cell("not compared") for difference in found]
            rows.append([*map(Cell.of, (arm.name, arm.baseline, arm.layout.executed_depth(loops))), *cells])
            arms += arms_in(of_arm)
        elif all(comparison.refusal for comparison in of_arm):
            refused.append(of_arm[0].arm.name)
    columns = [Column(task.short_title, (task.name, f"{task.name}_low", f"{task.name}_high")) for task in comparisons]
    notes = ["Bold: no 95% interval holds zero. With this many comparisons, some will be bold by chance."]
    notes += [next(iter(comparisons)).seed_note, *Caveats.of(arms, list(comparisons)).general]
    notes += [f"Could not be compared: {', '.join(refused)}."] if refused else []
    title = f"Each task at {landmark}: each arm minus its baseline, in points"
    return Table(f"task_differences_{landmark}", title, [ARM, BASELINE, DEPTH, *columns], rows, notes)


def _task_cell(difference: Difference) -> Cell:
    text = f"{difference.value:+z.1f}".replace("-", "\N{MINUS SIGN}")
    return Cell(text, (difference.value, *(difference.over_items or (None, None))), difference.outcome)


def best_table(arms: Sequence[Arm], measure: Measure) -> Table:
    caveats, rows = Caveats.of(arms, [measure]), []
    for arm in having(arms, measure):
        if best := best_loops(arm, measure):
            verdict = "K is the best" if best.loops == arm.layout.loops else "K was not evaluated"
            gain = _difference_cells(best.gain) if best.gain else [*[Cell()] * 4, Cell.of(verdict)]
            where = (caveats.label(arm), arm.layout.loops, best.loops, arm.layout.executed_depth(best.loops))
            rows.append([*map(Cell.of, where), Cell(measure.format(best.value), (best.value,)), *gain])
    columns = [ARM, Column("K", ("K",)), Column("Best loops", ("loops",)), DEPTH, Column(measure.label, ("value",))]
    columns += _difference_columns(measure, "Minus that at K")
    notes = [f"Chosen on one half of the {measure.items}, and scored on the other half only.", measure.seed_note]
    title = f"{measure.title}: each arm's best loop count"
    return Table(f"{measure.name}_best_loops", title, columns, rows, notes + caveats.notes).without_empty_columns()


def all_differences(comparisons: Mapping[Measure, Sequence[Comparison]]) -> list[Record]:
    def rows() -> Iterator[Sequence[Any]]:
        for comparison in (each for of_measure in comparisons.values() for each in of_measure):
            arm = comparison.arm
            names = (arm.name, arm.baseline, comparison.measure.name)
            is_partial = int(arm.is_partial(comparison.measure))
            if comparison.refusal:
                yield *names, *[None] * 7, f"not compared: {comparison.refusal}", None
            for loops, each in comparison.differences.items():
                ends = (end for interval in (each.over_items, each.over_seeds) for end in interval or (None, None))
                yield *names, loops, arm.layout.executed_depth(loops), each.value, *ends, each.verdict, is_partial

    header = "arm baseline measure loops depth difference items_low items_high seeds_low seeds_high verdict partial"
    return [dict(zip(header.split(), row, strict=True)) for row in rows()]


def verdicts_table(arms: Sequence[Arm], comparisons: Mapping[Measure, Sequence[Comparison]]) -> Table:
    """At K, and at the farthest landmark beyond it."""
    measures = [measure for measure in (LOSS, OVERALL) if having(arms, measure)]
    columns = [Column.of_text("Arm"), Column.of_text("Baseline")]
    rows = [[Cell.of(arm.name), Cell.of(arm.baseline)] for arm in arms if arm.baseline is not None and measures]
    for measure in measures:
        beyond = [name for name in ("2K", "3K") if any(comparison.at(name) for comparison in comparisons[measure])]
        for landmark in ["K", *beyond[-1:]]:
            name = f"{measure.name}_at_{landmark}"
            columns.append(
                Column(f"{measure.title} at {landmark}", (name, f"{name}_verdict", f"{name}_loops"), is_numeric=False)
            )
            for row, comparison in zip(rows, comparisons[measure], strict=True):
                row.append(_verdict(comparison, landmark))
    units = [
        f"{measure.title} is in {measure.difference_unit}: {'lower' if measure.is_loss else 'higher'} is better."
        for measure in measures
    ]
    one_seed = any("*" in cell.text for row in rows for cell in row[2:])
    notes = [*units, *["* One seed: training again could reverse it."] * one_seed, *Caveats.of(arms, measures).general]
    return Table("verdicts", "Each arm minus its baseline, at equal executed depth", columns, rows, notes)


def _verdict(comparison: Comparison, landmark: str) -> Cell:
    if (difference := comparison.at(landmark)) is None:
        text = "not compared" if comparison.refusal else "no equal depth"
        return Cell(text, (None, text))
    loops, verdict = comparison.landmarks[landmark], difference.verdict
    text = ", ".join(
        dict.fromkeys([comparison.measure.format(difference.value, signed=True), verdict.replace(ONE_SEED, "*")])
    )
    text += "" if loops == comparison.arm.nominal_loops(landmark) else f", at r={loops}"
    return Cell(text, (difference.value, verdict, loops), difference.outcome)
