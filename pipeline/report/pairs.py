"""The difference between any two arms, worked out ahead so that the page can answer a reader's choice."""

import itertools
from collections.abc import Sequence
from typing import Any

from looped_common.charts import plain
from pipeline.report.arms import Arm, all_measures, headline_measures, summary_measures
from pipeline.report.chapters import Corrections
from pipeline.report.comparisons import Resampled, meetings, resample, why_not_compared, with_intervals
from pipeline.report.measures import Measure
from pipeline.report.tidy import describe

_MOST = 60_000  # differences on one page, which is 4 MB


def all_pairs(arms: Sequence[Arm], correct: Corrections) -> dict[str, Any] | None:
    """`pairs["2 0"]` has arm 2 minus arm 0, as rows for each measure, or the reason for none."""
    arms = [arm for arm in arms if arm.evaluations]
    ordered = sorted(range(len(arms)), key=lambda at: arms[at].is_control)
    met = {(a, b): meetings(arms[a], arms[b]) for a, b in itertools.combinations(ordered, 2)}
    wanted = list(dict.fromkeys([*summary_measures(arms), *headline_measures(arms), *all_measures(arms)]))
    if not met or not wanted:
        return None
    count = sum(map(len, met.values())) or 1
    if is_cut := count > _MOST:
        met = {
            (a, b): [each for each in pairs if _is_landmark(arms[a], each[0]) or _is_landmark(arms[b], each[1])]
            for (a, b), pairs in met.items()
        }
    measures = wanted[: max(_MOST // count, min(len(wanted), 1 if is_cut else 2))]
    resampled = [_resampled(arm, measures) for arm in arms]
    found = {}
    for (a, b), pairs in met.items():
        rows = [_rows(arms[a], arms[b], pairs, each, resampled[a], resampled[b], correct) for each in measures]
        found[f"{a} {b}"] = {"rows": rows, "is_unequal": bool(arms[a].budget_against(arms[b]))}
    about = [{"title": m.title, "unit": m.difference_unit, "items": m.items, "better": m.better} for m in measures]
    horizons = [arm.layout.executed_depth() for arm in arms]
    baselines = [arm.baseline for arm in arms]
    return {
        "arms": [arm.name for arm in arms],
        "baselines": baselines,
        "horizons": horizons,
        "measures": about,
        "pairs": found,
    }


def _is_landmark(arm: Arm, loops: int) -> bool:
    return loops % arm.layout.loops == 0


def _resampled(arm: Arm, measures: Sequence[Measure]) -> dict[str, Resampled]:
    needed = {sample.task for each in measures if arm.has(each) for sample in arm.evaluation.bases[each.task]}
    found = resample({task: values for task, values in arm.items().items() if task in needed}, arm.evaluation)
    return {each.task: found[each.task] for each in measures if each.task in found}


def _rows(
    arm: Arm,
    other: Arm,
    pairs: list[tuple[int, int]],
    measure: Measure,
    ours: dict[str, Resampled],
    theirs: dict[str, Resampled],
    correct: Corrections,
) -> list[list[Any]] | str:
    if not (arm.has(measure) and other.has(measure)):
        return "one of them has no such score"
    if reason := why_not_compared(arm, other, measure):
        return reason
    intervals = None
    if pairs and measure.task in ours and measure.task in theirs:
        columns = [arm.loops.index(each) for each, _ in pairs], [other.loops.index(each) for _, each in pairs]
        intervals = ours[measure.task].minus(theirs[measure.task], *columns).intervals(measure.is_share)
    return [
        [arm.layout.executed_depth(pair[0]), *pair, *(plain(each, 6) for each in describe(correct(found)).values())]
        for pair, found in zip(pairs, with_intervals(arm, other, pairs, measure, intervals), strict=True)
    ]
