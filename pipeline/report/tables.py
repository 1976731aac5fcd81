"""The report's tables: each arm on its own, then against its baseline."""

from collections.abc import Mapping, Sequence

import numpy as np

from looped_common.privacy import anonymous
from looped_common.progress import format_count
from pipeline.report.arms import LANDMARKS, Arm, Caveats, having, item_counts, with_parent
from pipeline.report.comparisons import Comparison, Difference, arms_in, best_loops, differences, footing
from pipeline.report.formats import (
    ARM,
    BASELINE,
    BUDGET,
    DEPTH,
    LOOPS,
    SEEDS,
    VERDICT,
    Cell,
    Column,
    Record,
    Table,
    interval_cell,
)
from pipeline.report.measures import HEADLINES, Measure
from pipeline.report.published import departures, published_scores, published_source
from pipeline.report.tidy import training_facts
from pipeline.runtime.study_folder import spelled
from pipeline.train.config import RunConfig

UNCORRECTED = "Each verdict here stands alone, with no correction for their number."
ONE_VERDICT = (
    "A comparison that the summary rests on keeps its corrected verdict, which takes more than 95% intervals. "
    "The others stand alone, with no correction."
)


def arms_table(arms: Sequence[Arm]) -> Table:
    rows = []
    for arm in arms:
        facts = [Cell()] * 8
        if any(run.training for run in arm.runs):
            config, counts = arm.training.config, (arm.training.cost.parameters, arm.training.tokens)
            facts = [*map(Cell.of, (f"{config.model.family} {arm.layout}", scheme(config), config.optim.name))]
            facts += [Cell.of(arm.layout.executed_depth()), *(Cell(format_count(n), (n,)) for n in counts)]
            facts += [Cell(f"{n:.4g}", (n,)) for n in (arm.training.flops, config.optim.lr)]
        seeds = Cell(f"{len(arm.evaluations)} of {len(arm.runs)}", (len(arm.evaluations), len(arm.runs)))
        rows.append([Cell.of(arm.name), Cell.of(arm.baseline), *facts, seeds])
    columns = [
        *map(Column.of_text, ("Arm", "Baseline", "Model", "Conditioning", "Optimizer")),
        Column("Depth at K", ("depth",)),
        Column("Parameters", ("parameters",)),
        Column("Tokens", ("tokens",)),
        Column("Training FLOPs", ("training_flops",)),
        Column("Learning rate", ("lr",)),
        Column("Seeds scored", ("seeds_scored", "seeds")),
    ]
    return Table("arms", "The arms", columns, rows)


def scheme(config: RunConfig) -> str:
    model = config.model
    parts = {
        model.variant: model.variant != "standard",
        f"initial {model.initial}": model.initial != "none",
        f"noise {model.state_noise:g}": model.state_noise > 0,
        f"history {model.history} (w={model.history_window})": model.history != "none",
        model.time: model.time != "none",
        "loop norm": model.loop_norm,
        f"residual scale {model.residual_scale}": model.residual_scale != 1,
        "loop mix": "loop_mix" in model.extensions,
        spelled(model.options): bool(model.options),
        f"{config.train.objective} objective": config.train.objective != "final",
    }
    named = ", ".join(part for part, applies in parts.items() if applies).replace("_", " ") or "none"
    return f"{named}; only {' '.join(patterns)} trained" if (patterns := config.train.trainable) else named


def problems_table(arms: Sequence[Arm]) -> Table:
    rows = [
        [
            *map(Cell.of, (arm.name, run.member.seed, state, anonymous(reason, run.member.run.hosts()))),
            Cell.of("used" if run.evaluation else "missing"),
        ]
        for arm in arms
        for run in arm.runs
        for state, reason in run.problems
    ]
    columns = [ARM, Column("Seed", ("seed",)), *map(Column.of_text, ("State", "Reason", "Scores"))]
    return Table("problems", "Runs that failed, are unfinished or are out of date", columns, rows)


def _score(arm: Arm, measure: Measure, loops: int, remark: str = "") -> Cell:
    """The mean over seeds ± their standard deviation."""
    values = arm.values(measure)[:, arm.loops.index(loops)]
    mean, spread = float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None
    text = measure.format(mean) + (f" ± {measure.format(spread)}" if spread is not None and np.isfinite(mean) else "")
    return Cell(text + remark, (mean, spread, loops))


def _score_column(heading: str, name: str, detail: str = "") -> Column:
    return Column(heading, (name, f"{name}_seed_sd", f"{name}_loops"), detail=detail)


def _counts(arm: Arm, measure: Measure, prefix: str = "") -> Record:
    score = arm.evaluation.scores[measure.task][0] if arm.has(measure) else None
    return {f"{prefix}n": score and score.n, f"{prefix}truncated": score and score.truncated}


def _notes(arms: Sequence[Arm], caveats: Caveats) -> list[str]:
    spread = ["± is the standard deviation over seeds."] if any(len(arm.evaluations) > 1 for arm in arms) else []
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
    notes = [f"{measure.title} is over {item_counts(arms, measure)}.", *_notes(arms, caveats)]
    facts = [_counts(arm, measure) | training_facts(arm, arm.evaluations) for arm in arms]
    columns = [ARM, Column("K", ("K",)), SEEDS, *scores]
    return Table(measure.name, title, columns, rows, notes, facts).without_empty_columns()


def tasks_table(arms: Sequence[Arm], tasks: Sequence[Measure]) -> Table:
    caveats = Caveats.of(arms, tasks)
    shown = [arm for arm in arms if any(map(arm.has, tasks)) and arm.layout.loops in arm.loops]
    rows, facts = [], []
    for arm in shown:
        scores = {task: _score(arm, task, arm.layout.loops).values for task in tasks if arm.has(task)}
        # Eleven columns leave no room for the spread, which the CSV file keeps.
        means = {task: Cell(task.format(values[0], brief=True), values) for task, values in scores.items()}
        rows.append([Cell.of(caveats.label(arm)), *(means.get(task, Cell()) for task in tasks)])
        counts = {key: count for task in tasks for key, count in _counts(arm, task, f"{task.name}_").items()}
        facts.append(counts | training_facts(arm, arm.evaluations))
    columns = [ARM, *(_score_column(task.short_title, task.name, item_counts(arms, task)) for task in tasks)]
    title = "Accuracy (%) on each task at K" if all(task.is_share for task in tasks) else "Each task's score at K"
    return Table("tasks", title, columns, rows, caveats.notes, facts)


def published_table(arms: Sequence[Arm], at_any_size: bool = False) -> Table:
    """For the arms that repeat one of the paper's runs or, if asked, that only share its layout and conditioning."""
    groups = [measure for measure in HEADLINES if not measure.is_loss]
    caveats, rows = Caveats.of(arms, groups), []
    for arm in (arm for arm in arms if arm.evaluations):
        unlike = ", ".join(departures(arm.training))
        if not at_any_size and (unlike or not any(map(arm.has, groups))):
            continue
        for depth, scores in published_scores(arm.training).items():
            for group in (group for group in groups if group.task in scores):
                ours = Cell("not measured")
                if arm.has(group) and depth in arm.depths:
                    ours = _score(arm, group, arm.loops[arm.depths.index(depth)])
                theirs = Cell(group.format(scores[group.task]), (scores[group.task],))
                rows.append([*map(Cell.of, (caveats.label(arm), group.title, depth)), ours, theirs, Cell.of(unlike)])
    columns = [ARM, Column.of_text("Measure"), DEPTH, _score_column("Ours", "ours")]
    columns += [Column("Published", ("published",)), Column.of_text("Ours differs in")]
    origin = (
        f"Published in {published_source()}, for one seed and without intervals. They were not measured here, and "
        "their training text, prompts and choice of BBH subtasks may differ from ours."
    )
    title, notes = "Our scores (%) beside the published ones", [origin, *_notes(arms, caveats)]
    return Table("published", title, columns, rows, notes).without_empty_columns()


def _difference_columns(measure: Measure, heading: str) -> list[Column]:
    return [
        Column(heading, ("difference",)),
        Column(f"95% over {measure.items}", ("items_low", "items_high")),
        Column("95% over seeds", ("seeds_low", "seeds_high")),
        Column("Seeds that agree", ("seeds_agreeing", "seeds_paired")),
        VERDICT,
    ]


def _difference_cells(difference: Difference) -> list[Cell]:
    measure, paired = difference.measure, len(difference.by_seed)
    agreeing = sum(each * difference.value > 0 for each in difference.by_seed)
    return [
        Cell(measure.format(difference.value, signed=True), (difference.value,)),
        interval_cell(measure, difference.over_items),
        interval_cell(measure, difference.over_seeds),
        Cell(f"{agreeing} of {paired}", (agreeing, paired)) if paired > 1 else Cell(),
        Cell(difference.verdict, (difference.verdict,), difference.outcome),
    ]


def differences_table(comparisons: Sequence[Comparison], measure: Measure) -> Table:
    rows = []
    for comparison in comparisons:
        arm = comparison.arm
        names = [Cell.of(arm.name), Cell.of(arm.baseline)]
        if comparison.refusal:
            rows.append([*names, *[Cell()] * 6, Cell.of(f"not compared: {comparison.refusal}"), Cell(), Cell()])
        for at, (name, loops) in enumerate(comparison.landmarks.items()):
            shown = [Cell("", cell.values) for cell in names] if at else names
            count = Cell(f"{loops} ({name})" if loops == arm.nominal_loops(name) else str(loops), (loops,))
            depth = Cell.of(arm.layout.executed_depth(loops))
            cells = _difference_cells(difference := comparison.differences[loops])
            among = Cell(f"{difference.among} comparisons" if difference.among > 1 else "none", (difference.among,))
            rows.append([*shown, count, depth, *cells, among, Cell.of(comparison.budget)])
    title = f"{measure.title}: each arm minus {footing(comparisons)}, in {measure.difference_unit}"
    columns = [ARM, BASELINE, LOOPS, DEPTH, *_difference_columns(measure, "Difference")]
    columns += [Column.of_text("Corrected for"), BUDGET]
    notes = [ONE_VERDICT, measure.seed_note, *Caveats.of(arms_in(comparisons), [measure]).general]
    return Table(f"{measure.name}_differences", title, columns, rows, notes).without_empty_columns()


def parent_table(arms: Sequence[Arm], measure: Measure) -> Table:
    rows = []
    pairs = [(arm, parent) for arm, parent in with_parent(arms, measure) if arm.layout.loops in arm.loops]
    for arm, parent in pairs:
        (found,) = differences(arm, parent, [(arm.layout.loops, parent.loops[0])], [measure])[measure]
        scores = (
            _score(arm, measure, arm.layout.loops),
            Cell(measure.format(level := found.theirs[min(found.theirs)]), (level,)),
        )
        rows.append([Cell.of(arm.name), *scores, *_difference_cells(found)])
    columns = [ARM, _score_column("At K", "at_K"), Column("Untouched parent", ("parent",))]
    columns += _difference_columns(measure, "Difference")
    title = f"{measure.title}: each arm at K minus the untouched parent, in {measure.difference_unit}"
    notes = [
        "This shows what an arm has lost or gained by any means. Only its control shows what loops add.",
        UNCORRECTED,
    ]
    return Table(f"{measure.name}_against_parent", title, columns, rows, notes).without_empty_columns()


def task_differences_table(comparisons: Mapping[Measure, Sequence[Comparison]], landmark: str) -> Table:
    rows, arms, refused = [], [], []
    for of_arm in zip(*comparisons.values(), strict=True):
        found = [comparison.at(landmark) for comparison in of_arm]
        if any(found):
            arm = of_arm[0].arm
            loops = next(each.landmarks[landmark] for each in of_arm if each.at(landmark))
            cells = [_task_cell(difference) if difference else Cell("not compared") for difference in found]
            cells.append(Cell.of(max(comparison.budget for comparison in of_arm)))
            rows.append([*map(Cell.of, (arm.name, arm.baseline, arm.layout.executed_depth(loops))), *cells])
            arms += arms_in(of_arm)
        elif all(comparison.refusal for comparison in of_arm):
            refused.append(of_arm[0].arm.name)
    columns = [Column(task.short_title, (task.name, f"{task.name}_low", f"{task.name}_high")) for task in comparisons]
    notes = ["Bold: the verdict is better or worse. With this many comparisons, some will be bold by chance."]
    notes += [next(iter(comparisons)).seed_note, *Caveats.of(arms, list(comparisons)).general]
    notes += [f"Could not be compared: {', '.join(refused)}."] if refused else []
    title = f"Each task at {landmark}: each arm minus its baseline, in points"
    columns = [ARM, BASELINE, DEPTH, *columns, BUDGET]
    return Table(f"task_differences_{landmark}", title, columns, rows, notes).without_empty_columns()


def _task_cell(difference: Difference) -> Cell:
    text = difference.measure.format(difference.value, signed=True, brief=True)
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
