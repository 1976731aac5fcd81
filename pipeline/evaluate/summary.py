"""Items' results as rows of scores.csv: by task, by difficulty and by group."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.evaluate.catalog import DIFFICULTY, GROUPS
from pipeline.evaluate.statistics import Estimate, mean_of_estimates, proportion, roll_up
from pipeline.evaluate.task import Task
from pipeline.model import Layout
from pipeline.runs.scores import Score

METRICS = ("acc", "acc_norm")


@dataclass(frozen=True)
class _Facts:
    """The columns of a score that do not depend on the metric."""

    n: int
    partial: bool
    chance: float
    majority: float
    truncated: int
    malformed: int
    non_finite: int

    @classmethod
    def of(cls, task: Task, table: pa.Table, rows: np.ndarray) -> "_Facts":
        items = [task.items[row] for row in rows]
        chance = fmean(len(item.golds) / max(len(item.pairs), 1) for item in items)
        commonest = max(Counter(gold for item in items for gold in item.golds).values(), default=0)
        # Always picking SciQ's last choice would score 100%, but a model is never shown that order.
        majority = chance if task.answer_is_fixed else commonest / len(items)
        counts = {key: int(table[key].to_numpy()[rows].sum()) for key in ("truncated", "malformed", "non_finite")}
        return cls(len(items), task.partial, chance, majority, **counts)

    @classmethod
    def combine(cls, parts: Sequence["_Facts"]) -> "_Facts":
        ways: dict[str, Any] = {"partial": any, "chance": fmean, "majority": fmean}
        return cls(**{f.name: ways.get(f.name, sum)(getattr(part, f.name) for part in parts) for f in fields(cls)})


def summarize(tasks: Sequence[Task], tables: Mapping[str, pa.Table], loops: int, layout: Layout) -> Iterator[Score]:
    """All the scores at one loop count. `tables` holds each task's rows of items.parquet."""
    where: dict[str, Any] = {"loops": loops, "depth": layout.executed_depth(loops), "regime": layout.regime(loops)}

    def score(name: str, kind: str, metric: str, headline: bool, estimate: Estimate, facts: _Facts) -> Score:
        interval: dict[str, Any] = {"value": estimate.value, "ci_low": estimate.low, "ci_high": estimate.high}
        return Score(task=name, kind=kind, metric=metric, headline=headline, **where, **interval, **asdict(facts))

    facts = roll_up({t.name: _Facts.of(t, tables[t.name], np.arange(len(t.items))) for t in tasks}, _Facts.combine)
    estimates = {
        metric: roll_up({t.name: proportion(tables[t.name][metric].to_numpy()) for t in tasks}, mean_of_estimates)
        for metric in (*METRICS, "score")
    }
    headlines = roll_up({task.name: task.headline for task in tasks}, lambda metrics: metrics[0])
    for name in facts:
        if name in GROUPS:
            yield score(name, "group", "score", True, estimates["score"][name], facts[name])
            continue
        kind = "subtask" if name.startswith("bbh/") else "task"
        for metric in METRICS:
            yield score(name, kind, metric, metric == headlines[name], estimates[metric][name], facts[name])

    for task in (task for task in tasks if task.name in DIFFICULTY):
        table = tables[task.name]
        levels = table["difficulty"].to_numpy()
        for level in np.unique(levels):
            name, rows = f"{task.name}/{DIFFICULTY[task.name]}_{level}", np.flatnonzero(levels == level)
            for metric in METRICS:
                estimate = proportion(table[metric].to_numpy()[rows])
                yield score(name, "difficulty", metric, metric == task.headline, estimate, _Facts.of(task, table, rows))
