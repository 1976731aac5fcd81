"""The report's two tidy tables, of scores and of differences. Its figures, its files and a notebook get these rows."""

from collections.abc import Container, Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from looped_common.intervals import t_interval
from pipeline.report.arms import Arm, Caveats, all_measures, having, read_arms
from pipeline.report.chapters import Chapter, chapters
from pipeline.report.comparisons import Comparison, Difference
from pipeline.report.formats import Record
from pipeline.report.measures import Measure
from pipeline.runtime.study_folder import StudyFolder

if TYPE_CHECKING:
    import pandas as pd

_NUMBERS = ("loops", "depth", "difference", "items_low", "items_high", "seeds_low", "seeds_high")


def read_scores(study: StudyFolder) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(all_scores(read_arms(study, with_items=False)))


def read_differences(study: StudyFolder) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(all_differences(chapters(study, read_arms(study))))


def training_facts(arm: Arm, seeds: Container[int]) -> Record:
    """What a score file says of the runs behind a row."""
    folders = [run.member.run.path.name for run in arm.runs if run.member.seed in seeds]
    facts = (arm.training.config.optim.lr, arm.training.tokens, arm.training.flops) if folders else (None,) * 3
    return dict(zip(("lr", "tokens", "training_flops"), facts, strict=True)) | {"run": ";".join(folders)}


def all_scores(arms: Sequence[Arm]) -> list[Record]:
    records = []
    flops = {(arm, loops): arm.flops(loops) for arm in arms if arm.evaluations for loops in arm.loops}
    for measure in all_measures(arms):
        caveats = Caveats.of(arms, [measure])
        for arm in having(arms, measure):
            facts = {seed: training_facts(arm, [seed]) for seed in arm.evaluations}
            for row in _scores(arm, measure):
                more = {"flops_per_token": flops[arm, row["loops"]], "comparable": int(not caveats.is_marked(arm))}
                records.append(row | more | facts[row["seed"]])
    return records


def _scores(arm: Arm, measure: Measure) -> Iterator[Record]:
    for seed, evaluation in arm.evaluations.items():
        for score in evaluation.scores[measure.task]:
            low, high = (None if end is None else score.scale * end for end in (score.ci_low, score.ci_high))
            yield {
                "arm": arm.name,
                "seed": seed,
                "measure": measure.name,
                "loops": score.loops,
                "depth": score.depth,
                "regime": score.regime,
                "value": score.scale * score.value,
                "low": low,
                "high": high,
                "n": score.n,
                "partial": int(score.partial),
                "truncated": score.truncated,
                "metric": score.metric,
                "shots": score.shots,
            }


def mean_scores(arm: Arm, measure: Measure) -> list[Record]:
    """For each loop count, the mean over seeds. Its interval is over those, or over the items if there is one seed."""
    by_loops: dict[int, list[Record]] = {}
    for row in _scores(arm, measure):
        by_loops.setdefault(row["loops"], []).append(row)
    means = []
    for first, *others in by_loops.values():
        values = [row["value"] for row in (first, *others)]
        mean = {key: first[key] for key in ("arm", "measure", "loops", "depth", "value", "low", "high")}
        mean |= {"interval": None if first["low"] is None else f"95% over {measure.items}", "n": first["n"]}
        if others and np.isfinite(values).all():
            ends = np.clip(t_interval(np.array(values)), 0, 100 if measure.is_share else None).tolist()
            mean |= {
                "value": fmean(values),
                "low": ends[0],
                "high": ends[1],
                "interval": f"95% over {len(values)} seeds",
            }
            mean |= {"lowest_seed": min(values), "highest_seed": max(values)}
        elif not np.isfinite(values).all():
            mean |= {"value": np.nan, "low": None, "high": None, "interval": None}
        means.append(mean)
    return means


def all_differences(found: Sequence[Chapter]) -> list[Record]:
    return [
        row | ({"question": chapter.question.name} if chapter.question else {})
        for chapter in found
        for of_measure in chapter.comparisons.values()
        for comparison in of_measure
        for row in difference_rows(comparison)
    ]


def difference_rows(comparison: Comparison) -> Iterator[Record]:
    """A row for each loop count, or one that says why there is none."""
    arm, measure = comparison.arm, comparison.measure
    names: Record = {"arm": arm.name, "baseline": arm.baseline, "measure": measure.name, **dict.fromkeys(_NUMBERS)}
    if comparison.refusal:
        refusal = {"verdict": f"not compared: {comparison.refusal}"}
        yield names | refusal | dict.fromkeys(("corrected_for", "partial", "unequal_training"))
    caveats = {"partial": int(arm.is_partial(measure)), "unequal_training": comparison.budget}
    for loops, difference in comparison.differences.items():
        yield names | {"loops": loops, "depth": arm.layout.executed_depth(loops)} | describe(difference) | caveats


def describe(difference: Difference) -> Record:
    ends = (end for interval in (difference.over_items, difference.over_seeds) for end in interval or (None, None))
    numbers = dict(zip(_NUMBERS[2:], (difference.value, *ends), strict=True))
    return numbers | {"verdict": difference.verdict, "corrected_for": difference.among}
