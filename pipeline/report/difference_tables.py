"""The tables that say whether a difference is real."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.report.arms import Arm, having
from pipeline.report.best import best_loops
from pipeline.report.caveats import Caveats
from pipeline.report.comparisons import Comparison, Difference, arms_in
from pipeline.report.formats import Cell, Column, Record, Table
from pipeline.report.measures import Measure
from pipeline.report.score_tables import ARM, DEPTH, LOOPS
from pipeline.report.statistics import Interval

_BASELINE, _VERDICT = Column.of_text("Baseline"), Column.of_text("Verdict")


def _difference_columns(measure: Measure, heading: str) -> list[Column]:
    return [
        Column(heading, ("difference",)),
        Column(f"95% over {measure.items}", ("items_low", "items_high")),
        Column("95% over seeds", ("seeds_low", "seeds_high")),
        Column("Seeds that agree", ("seeds_agreeing", "seeds_paired")),
        _VERDICT,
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
    columns = [ARM, _BASELINE, LOOPS, DEPTH, *_difference_columns(measure, "Difference")]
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
    return Table(f"task_differences_{landmark}", title, [ARM, _BASELINE, DEPTH, *columns], rows, notes)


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
