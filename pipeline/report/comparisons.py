"""Each arm against its baseline, at equal executed depth."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.report.arms import Arm
from pipeline.report.evaluations import mismatch
from pipeline.report.measures import Measure
from pipeline.report.statistics import Interval, bootstrap, seed_interval

ONE_SEED = " (one seed)"


@dataclass(frozen=True)
class Difference:
    measure: Measure
    value: float
    over_items: Interval | None
    over_seeds: Interval | None
    by_seed: tuple[float, ...]  # for the seeds that both sides have

    @classmethod
    def of(
        cls, measure: Measure, ours: dict[int, float], theirs: dict[int, float], over_items: Interval | None
    ) -> "Difference":
        """From each side's score by seed."""
        value = float(np.mean(list(ours.values())) - np.mean(list(theirs.values())))
        by_seed = tuple(ours[seed] - theirs[seed] for seed in ours if seed in theirs)
        return cls(measure, value, over_items, seed_interval(ours, theirs), by_seed)

    @property
    def outcome(self) -> int:
        """1 for better and -1 for worse, if no interval holds zero."""
        if self.over_items is None or (self.over_seeds and self.over_seeds.sign != self.over_items.sign):
            return 0
        return self.over_items.sign * self.measure.direction

    @property
    def verdict(self) -> str:
        if not math.isfinite(self.value):
            return "not finite"
        if self.over_items is None:
            return "no interval"
        if not self.outcome:
            return "within seed noise" if self.over_items.sign else "within noise"
        return ("better" if self.outcome > 0 else "worse") + ("" if self.over_seeds else ONE_SEED)


@dataclass(frozen=True)
class Comparison:
    """One arm and its baseline on one measure."""

    arm: Arm
    baseline: Arm | None  # None if the study has no arm of that name
    measure: Measure
    differences: dict[int, Difference]  # by the arm's loop count
    refusal: str = ""  # why there are none

    @property
    def landmarks(self) -> dict[str, int]:
        return self.arm.landmarks(self.differences) if self.differences else {}

    def at(self, landmark: str) -> Difference | None:
        return self.differences.get(self.landmarks.get(landmark, 0))


def compare(arms: Sequence[Arm], measures: Sequence[Measure]) -> dict[Measure, list[Comparison]]:
    """Every arm that names a baseline is there under every measure, if only with the reason it was not compared."""
    by_name = {arm.name: arm for arm in arms}
    comparisons: dict[Measure, list[Comparison]] = {measure: [] for measure in measures}
    for arm in arms:
        if arm.baseline is not None:
            for comparison in _compare(arm, by_name.get(arm.baseline), measures):
                comparisons[comparison.measure].append(comparison)
    return comparisons


def arms_in(comparisons: Sequence[Comparison]) -> list[Arm]:
    """Both sides of those that were made."""
    return list(
        dict.fromkeys(arm for each in comparisons if each.differences for arm in (each.arm, each.baseline) if arm)
    )


def _compare(arm: Arm, baseline: Arm | None, measures: Sequence[Measure]) -> Iterator[Comparison]:
    refusals = {measure: _refusal(arm, baseline, measure) for measure in measures}
    yield from (Comparison(arm, baseline, measure, {}, refusal) for measure, refusal in refusals.items() if refusal)
    if baseline is None or all(refusals.values()):
        return
    _, ours, theirs = np.intersect1d(arm.depths, baseline.depths, return_indices=True)
    mine, others = arm.items(), baseline.items()
    paired = [task for task in mine if task in others and arm.evaluation.bases[task] == baseline.evaluation.bases[task]]
    with np.errstate(invalid="ignore"):  # both losses may be infinite
        intervals = bootstrap({task: mine[task][:, ours] - others[task][:, theirs] for task in paired})
    for measure in (measure for measure in measures if not refusals[measure]):
        scores = zip(_by_seed(arm, measure, ours), _by_seed(baseline, measure, theirs), strict=True)
        over_items = intervals.get(measure.task, [None] * len(ours))
        differences = {
            arm.loops[column]: Difference.of(measure, *pair, interval)
            for column, pair, interval in zip(ours, scores, over_items, strict=True)
        }
        yield Comparison(arm, baseline, measure, differences)


def _by_seed(arm: Arm, measure: Measure, columns: np.ndarray) -> list[dict[int, float]]:
    return [dict(zip(arm.evaluations, column, strict=True)) for column in arm.values(measure).T[columns].tolist()]


def _refusal(arm: Arm, baseline: Arm | None, measure: Measure) -> str:
    if not arm.has(measure):
        return "it has no score"
    if baseline is None:
        return "its baseline is not in the study"
    if not baseline.has(measure):
        return "its baseline has no score"
    if how := mismatch(arm.evaluation.bases[measure.task], baseline.evaluation.bases[measure.task]):
        return f"measured with {how}"
    if not set(arm.depths) & set(baseline.depths):
        return "they were evaluated at no common executed depth"
    return ""
