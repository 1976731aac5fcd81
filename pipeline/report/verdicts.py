"""The report's summary: which arm is best, and how each stands against its baseline.

Among many comparisons some look significant by chance, so everything here is corrected for their number.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from looped_common.errors import some_of
from pipeline.report.arms import Arm, Caveats, commonest, having, item_counts, summary_measures
from pipeline.report.comparisons import ONE_SEED, Comparison, Difference, differences, footing
from pipeline.report.formats import ARM, BASELINE, BUDGET, Cell, Column, Table, interval_cell
from pipeline.report.measures import Measure

Comparisons = Mapping[Measure, Sequence[Comparison]]
WINNER, ONE_SEED_ONLY = "winner", "no winner yet"


class Entry(NamedTuple):
    arm: Arm
    loops: int
    value: float


@dataclass(frozen=True)
class Ranking:
    """The arms on one measure, each at its own K or equally far beyond it.

    Its leads are corrected for the number of rankings. The number of arms needs no correction: the best must beat every
    other in a two-sided test, which holds its level for an arm that was picked by its score (Hung and Fithian's rank
    verification).
    """

    measure: Measure
    landmark: str
    entries: list[Entry]  # the best first
    leads: list[Difference]  # of the best over each of the others
    left_out: list[str]  # unfinished, overflowed or measured otherwise
    level_at_horizon: Entry | None  # the best at K, if that beats everything here
    contest: str = ""  # which arms, unless it is all of them

    @property
    def verdict(self) -> str:
        if rival := self.unbeaten_rival:
            return "within noise" if rival[1].outcome else rival[1].verdict.replace("no interval", "too few items")
        return WINNER if all(lead.over_seeds for lead in self.leads) else ONE_SEED_ONLY

    @property
    def unbeaten_rival(self) -> tuple[Entry, Difference] | None:
        """The nearest rival that is not clearly beaten."""
        return next((pair for pair in zip(self.entries[1:], self.leads, strict=True) if pair[1].outcome < 1), None)

    @property
    def heading(self) -> str:
        is_nominal = all(loops == arm.nominal_loops(self.landmark) for arm, loops, _ in self.entries)
        return f"{self.measure.title} {'at' if is_nominal else 'near'} {self.landmark}{self.contest}"

    @property
    def sentence(self) -> str:
        """What follows the best arm's name."""
        measure, (best, second, *_) = self.measure, self.entries
        lead = f"{measure.format(abs(self.leads[0].value))} {measure.difference_unit}"
        parts = [f"It scores {measure.format(best.value)}, and leads {second.arm.name} by {lead}."]
        if rival := self.unbeaten_rival:
            whose = "That lead" if rival[0] is second else f"Its lead over {rival[0].arm.name}"
            is_judged = self.verdict != "too few items"
            parts.append(f"{whose} is {self.verdict}." if is_judged else "There are too few items to judge that.")
        elif self.verdict == WINNER:
            parts.append(f"Its lead over every arm is beyond the noise of {measure.items} and of seeds.")
        else:
            parts.append(f"That is beyond the noise of the {measure.items}, but with one seed it may be seed noise.")
        if budget := best.arm.budget_against(second.arm):
            parts.append(f"It trained with {budget}.")
        if level := self.level_at_horizon:
            parts.append(f"{level.arm.name} at K is better still, with {measure.format(level.value)}.")
        if short := [arm.name for arm, _, _ in self.entries if len(arm.evaluations) < len(arm.runs)]:
            parts.append(f"Some seeds are missing from {some_of(short)}.")
        if self.left_out:
            parts.append(f"Not ranked: {some_of(self.left_out)}.")
        return " ".join(parts)


def rank(arms: Sequence[Arm]) -> Iterator[Ranking]:
    """All arms together. In a study with a parent, a gain counts only against a baseline, so each meets its own."""
    if not any(arm.parent for arm in arms):
        yield from _rank(arms)
    by_name = {arm.name: arm for arm in arms}
    for arm in (arm for arm in arms if arm.parent and arm.baseline in by_name):
        for ranking in _rank([arm, by_name[str(arm.baseline)]]):
            yield replace(ranking, contest=f", {arm.name} or {arm.baseline}")


def _rank(arms: Sequence[Arm]) -> Iterator[Ranking]:
    """Rank at K, and at the farthest landmark beyond it. If no arm has a baseline, the arms do not compete."""
    for measure in summary_measures(arms) if any(arm.baseline for arm in arms) else []:
        bases = {arm.name: arm.evaluation.bases[measure.task] for arm in having(arms, measure)}
        usual = bases[commonest(bases)]
        landmarks = {arm: arm.landmarks(arm.loops) for arm in arms if bases.get(arm.name) == usual}
        beyond = [name for name in ("2K", "3K") if sum(name in found for found in landmarks.values()) > 1]
        best_at_horizon: Entry | None = None
        for landmark in ["K", *beyond[-1:]]:
            entries = [_entry(arm, measure, found[landmark]) for arm, found in landmarks.items() if landmark in found]
            entries = [entry for entry in entries if math.isfinite(entry.value)]
            if len(entries) < 2:
                continue
            best, *rest = sorted(entries, key=lambda entry: -measure.direction * entry.value)
            leads = [differences(best.arm, arm, [(best.loops, loops)], [measure])[measure][0] for arm, loops, _ in rest]
            # A NonLoop has no scores beyond K, so it is not listed as left out there.
            expected = [arm for arm in arms if landmark == "K" or not arm.evaluations or arm.layout.loops > 1]
            ranked = {entry.arm for entry in entries}
            left_out = [arm.name for arm in expected if arm not in ranked]
            is_beaten = best_at_horizon and measure.direction * (best_at_horizon.value - best.value) > 0
            yield Ranking(measure, landmark, [best, *rest], leads, left_out, best_at_horizon if is_beaten else None)
            best_at_horizon = best


def _entry(arm: Arm, measure: Measure, loops: int) -> Entry:
    return Entry(arm, loops, float(arm.values(measure)[:, arm.loops.index(loops)].mean()))


def winners_table(arms: Sequence[Arm], rankings: Sequence[Ranking]) -> Table:
    rows = []
    for ranking in rankings:
        measure, (best, second, *_), lead = ranking.measure, ranking.entries, ranking.leads[0].judged
        rows.append(
            [
                Cell(ranking.heading, (measure.name, ranking.landmark)),
                Cell.of(best.arm.name),
                Cell(measure.format(best.value), (best.value, best.loops)),
                Cell.of(second.arm.name),
                Cell(measure.format(lead.value, signed=True), (lead.value,)),
                *(interval_cell(measure, interval) for interval in (lead.over_items, lead.over_seeds)),
                Cell(ranking.verdict, (ranking.verdict,), int(ranking.verdict == WINNER)),
                Cell.of(rival[0].arm.name if (rival := ranking.unbeaten_rival) else None),
                Cell.of(best.arm.budget_against(second.arm)),
            ]
        )
    columns = [
        Column("Measure", ("measure", "at"), is_numeric=False),
        Column.of_text("Best"),
        Column("Score", ("value", "loops")),
        Column("Runner-up", ("runner_up",), is_numeric=False),
        Column("Difference", ("difference",)),
        Column("Interval over items", ("items_low", "items_high")),
        Column("Interval over seeds", ("seeds_low", "seeds_high")),
        Column("Against all arms", ("verdict",), is_numeric=False),
        Column.of_text("Not clearly beaten"),
        BUDGET,
    ]
    levels = dict.fromkeys(f"{ranking.leads[0].judged.confidence:.2%}" for ranking in rankings)
    notes = [f"The intervals are corrected, to {' or '.join(levels)} each."]
    notes += Caveats.of(arms, summary_measures(arms)).general
    return Table("winners", "The best arm against the runner-up", columns, rows, notes).without_empty_columns()


def _columns_of_verdicts(arms: Sequence[Arm], comparisons: Comparisons) -> Iterator[tuple[Measure, str]]:
    """Each summary measure at K, and at the farthest landmark beyond it."""
    for measure in summary_measures(arms):
        beyond = [name for name in ("2K", "3K") if any(comparison.at(name) for comparison in comparisons[measure])]
        yield from ((measure, landmark) for landmark in ["K", *beyond[-1:]])


def summary_differences(arms: Sequence[Arm], comparisons: Comparisons) -> list[Difference]:
    """Those that the table of verdicts shows."""
    columns = _columns_of_verdicts(arms, comparisons)
    return [found for measure, landmark in columns for each in comparisons[measure] if (found := each.at(landmark))]


def verdicts_table(arms: Sequence[Arm], comparisons: Comparisons) -> Table:
    counts = sorted({each.among for each in summary_differences(arms, comparisons)} - {1})
    measures, columns = summary_measures(arms), [ARM, BASELINE]
    rows = [[Cell.of(arm.name), Cell.of(arm.baseline)] for arm in arms if arm.baseline is not None and measures]
    for measure, landmark in _columns_of_verdicts(arms, comparisons):
        name = f"{measure.name}_at_{landmark}"
        fields = (name, f"{name}_verdict", f"{name}_loops", f"{name}_corrected_verdict")
        columns.append(Column(f"{measure.title} at {landmark}", fields, False, item_counts(arms, measure)))
        for row, comparison in zip(rows, comparisons[measure], strict=True):
            row.append(_verdict(comparison, landmark))
    one_seed = any("*" in cell.text for row in rows for cell in row[2:])
    for row, of_arm in zip(rows, zip(*(comparisons[measure] for measure in measures), strict=True), strict=True):
        row.append(Cell.of(max(comparison.budget for comparison in of_arm)))
    notes = [f"{measure.title} is in {measure.difference_unit}: {measure.better} is better." for measure in measures]
    if counts:
        among = " or ".join(map(str, counts))
        notes.append(f"Verdicts are corrected for {among} comparisons, here and wherever else they appear.")
    notes += ["* One seed: training again could reverse it."] if one_seed else []
    notes += Caveats.of(arms, measures).general
    title = f"Each arm minus {footing(each for measure in measures for each in comparisons[measure])}"
    return Table("verdicts", title, [*columns, BUDGET], rows, notes).without_empty_columns()


def _verdict(comparison: Comparison, landmark: str) -> Cell:
    if (difference := comparison.at(landmark)) is None:
        text = "not compared" if comparison.refusal else "no equal depth"
        return Cell(text, (None, text, None, text))
    loops, verdict = comparison.landmarks[landmark], difference.verdict
    value = comparison.measure.format(difference.value, signed=True)
    text = ", ".join(dict.fromkeys([value, verdict.replace(ONE_SEED, "*")]))
    text += "" if loops == comparison.arm.nominal_loops(landmark) else f", at r={loops}"
    return Cell(text, (difference.value, verdict, loops, verdict), difference.outcome)
