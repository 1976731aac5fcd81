"""The tables that describe each arm on its own."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from looped_common.progress import format_count
from pipeline.model import ModelConfig
from pipeline.model.cost import count_parameters
from pipeline.report import published
from pipeline.report.arms import LANDMARKS, Arm, having
from pipeline.report.caveats import Caveats
from pipeline.report.formats import Cell, Column, Record, Table
from pipeline.report.measures import HEADLINES, Measure

ARM, DEPTH, LOOPS = Column.of_text("Arm"), Column("Depth", ("depth",)), Column("Loops", ("loops",))
SEEDS = Column("Seeds", ("seeds",))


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
        for depth, scores in published.published_scores(arm.training).items():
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
        f"Published in {published.source()}, for one seed and without intervals. They were not measured here, and "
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
