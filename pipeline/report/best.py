"""An arm's best loop count. The best of many noisy scores flatters, so one half chooses and the other scores."""

from dataclasses import dataclass

import numpy as np

from pipeline.evaluate import roll_up
from pipeline.report.arms import Arm
from pipeline.report.comparisons import Difference
from pipeline.report.measures import Measure
from pipeline.report.statistics import bootstrap, halves


@dataclass(frozen=True)
class Best:
    loops: int
    value: float  # on the half that did not choose
    gain: Difference | None  # over K, on that same half


def best_loops(arm: Arm, measure: Measure) -> Best | None:
    """None where there is no choice, or too little to make it with."""
    items, tasks = arm.items(), sorted(sample.task for sample in arm.evaluation.bases[measure.task])
    if len(arm.loops) < 2 or any(len(items.get(task, ())) < 2 for task in tasks):
        return None
    parts = {task: halves(task, len(items[task])) for task in tasks}

    def means(values: dict[str, np.ndarray], half: int) -> np.ndarray:
        found = roll_up({task: values[task][parts[task][half]].mean(0, dtype=np.float64) for task in tasks})
        return np.where(np.isfinite(found[measure.task]), found[measure.task], np.nan)

    merit = measure.direction * means(items, 0)
    if np.isnan(merit).all():
        return None
    best = int(np.nanargmax(merit))  # of equals, the cheapest
    by_seed = {seed: means(evaluation.items, 1) for seed, evaluation in arm.evaluations.items()}
    gain = None
    if arm.layout.loops in arm.loops and best != (horizon := arm.loops.index(arm.layout.loops)):
        held_out = {task: items[task][parts[task][1]] for task in tasks}
        (interval,) = bootstrap({task: v[:, [best]] - v[:, [horizon]] for task, v in held_out.items()})[measure.task]
        ours, theirs = ({seed: float(row[at]) for seed, row in by_seed.items()} for at in (best, horizon))
        gain = Difference.of(measure, ours, theirs, interval)
    return Best(arm.loops[best], float(means(items, 1)[best]), gain)
