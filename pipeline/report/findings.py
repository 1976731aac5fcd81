"""The top of the page: the verdicts at a glance, and what casts doubt on them."""

from collections.abc import Iterator, Mapping, Sequence

from looped_common.errors import some_of
from pipeline.report.arms import Arm, having, headline_measures, task_measures
from pipeline.report.caveats import Caveats
from pipeline.report.comparisons import ONE_SEED, Comparison
from pipeline.report.formats import Cell, Column, Table
from pipeline.report.measures import LOSS, OVERALL, Measure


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


def warnings(arms: Sequence[Arm], comparisons: Mapping[Measure, Sequence[Comparison]]) -> Iterator[str]:
    scored = [arm for arm in arms if arm.evaluations]
    if not scored:
        yield "No arm has scores yet."
    refused: dict[tuple[Arm, str], list[str]] = {}
    for measure, of_measure in comparisons.items():
        for comparison in of_measure:
            if comparison.refusal and comparison.arm.has(measure):
                refused.setdefault((comparison.arm, comparison.refusal.partition(" (")[0]), []).append(measure.title)
    for (arm, reason), titles in refused.items():
        where = "" if len(titles) == sum(map(arm.has, comparisons)) else f" on {some_of(titles)}"
        yield f"{arm.name} is not compared with {arm.baseline}{where}: {reason}."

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
