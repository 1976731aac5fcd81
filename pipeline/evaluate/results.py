"""From each item's result to the rows of items.parquet and of scores.csv: by task, by difficulty and by group."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from looped_common.files import sha256_json
from looped_common.intervals import Estimate, mean_of_estimates, proportion, sample_mean, standard_errors
from pipeline.evaluate.catalog import GROUPS, Group
from pipeline.model import Layout
from pipeline.runtime.scores import Score, is_share

FLAGS = ("truncated", "malformed", "non_finite")
_JACKKNIFE_BLOCKS = 30


@dataclass(frozen=True)
class Item:
    pairs: Sequence[Sequence[Any]]  # what is asked of the model: a context and a continuation for each choice
    lengths: Sequence[int] = ()  # what acc_norm divides by: each choice's characters
    golds: Sequence[int] = ()  # the right choices; none if the label names no choice
    difficulty: int | None = None
    chance: float | None = None  # None where there is nothing to choose from

    @property
    def is_malformed(self) -> bool:
        return self.chance is not None and (not self.golds or len(self.lengths) == 1 or 0 in self.lengths)


@dataclass(frozen=True)
class Task:
    name: str
    items: list[Item]
    partial: bool  # a limit, a short file or too few BBH subtasks left items out
    headline: str
    sha256: str  # of the whole split's rows
    answer_is_fixed: bool = False  # the definition puts the right choice in one place, as SciQ's does
    shots: int = 0
    groups: tuple[Group, ...] = ()
    difficulty_unit: str | None = None

    @cached_property
    def prompt_hash(self) -> str:
        """A hash of the items as worded, since two task files can make different questions of the same rows."""
        return sha256_json([[item.pairs, item.lengths, item.golds] for item in self.items])


@dataclass(frozen=True)
class Metric:
    """`parts` has a value for each item. Their mean is the metric's value, and their spread gives its error."""

    parts: np.ndarray
    estimate: Estimate
    lower_is_better: bool = False

    @classmethod
    def mean(cls, values: np.ndarray, lower_is_better: bool = False) -> "Metric":
        is_binary = ((values == 0) | (values == 1)).all()
        return cls(values, proportion(values) if is_binary else sample_mean(values), lower_is_better)

    @classmethod
    def ratio(cls, totals: np.ndarray, weights: np.ndarray, lower_is_better: bool = False) -> "Metric":
        """Σ totals / Σ weights, by the delta method."""
        if (weights == weights[0]).all():
            return cls.mean(totals / weights, lower_is_better)
        value = totals.sum() / weights.sum()
        parts = value + (totals - value * weights) / weights.mean()
        return cls(parts, sample_mean(parts), lower_is_better)

    @classmethod
    def jackknife(cls, statistic: Callable[[np.ndarray], float], count: int) -> "Metric":
        """For any `statistic` of the items that a mask keeps, such as F1 or BLEU, by leaving out a block at a time."""
        value, blocks = statistic(np.ones(count, bool)), min(count, _JACKKNIFE_BLOCKS)
        if blocks < 2:
            return cls(np.full(count, value), Estimate(value, None, None))
        block = np.arange(count) % blocks
        without = np.array([statistic(block != number) for number in range(blocks)])[block]
        scale = math.sqrt((blocks - 1) * (count - 1)) * standard_errors(blocks - 1) / standard_errors()
        parts = value + scale * (without.mean() - without)
        return cls(parts, sample_mean(parts)._replace(value=value))

    def exponential(self) -> "Metric":
        """A loss as a perplexity."""
        estimate = Estimate._make(None if each is None else float(np.exp(each)) for each in self.estimate)
        return replace(self, parts=estimate.value * (1 + self.parts - self.estimate.value), estimate=estimate)


@dataclass(frozen=True)
class TaskResults:
    """One task's results at one loop count."""

    task: Task
    metrics: dict[str, Metric]
    columns: dict[str, Any] = field(default_factory=dict)  # further columns of items.parquet

    @property
    def headline(self) -> str:
        """A task's own code may report other metrics than it declares."""
        return self.task.headline if self.task.headline in self.metrics else next(iter(self.metrics))

    def table(self, loops: int, schema: pa.Schema) -> pa.Table:
        items = self.task.items
        columns = {"task": pa.repeat(self.task.name, len(items)), "item": np.arange(len(items))}
        columns |= {"loops": np.full(len(items), loops), "score": self.metrics[self.headline].parts}
        columns |= {name: self.metrics[name].parts for name in ("acc", "acc_norm") if name in self.metrics}
        columns["gold"] = [item.golds[0] if item.golds else None for item in items]
        columns["difficulty"] = [item.difficulty for item in items]
        columns |= dict.fromkeys(FLAGS, np.zeros(len(items), bool)) | self.columns
        return pa.table([columns.get(name, pa.nulls(len(items))) for name in schema.names], schema.names).cast(schema)


def item_schema(is_binary: bool) -> pa.Schema:
    """`is_binary` if every item is either right or wrong."""
    return pa.schema(
        {"task": pa.string(), "item": pa.int64(), "loops": pa.int64(), "logprobs": pa.list_(pa.float64())}
        | {"gold": pa.int64()}
        | dict.fromkeys(("acc", "acc_norm", "score"), pa.int8() if is_binary else pa.float64())
        | {"difficulty": pa.int64()}
        | dict.fromkeys(FLAGS, pa.bool_())
        | {"text": pa.string(), "metrics": pa.string()}
    )


def place(loops: int, layout: Layout) -> dict[str, Any]:
    """The columns of a score that say how deep the model ran."""
    return {"loops": loops, "depth": layout.executed_depth(loops), "regime": layout.regime(loops)}


def summarize(graded: Sequence[TaskResults], loops: int, layout: Layout) -> list[Score]:
    """All the scores at one loop count."""
    scores, where = list[Score](), place(loops, layout)
    for results in graded:
        name, rows = results.task.name, np.arange(len(results.task.items))
        scores += _scores(results, rows, task=name, kind="subtask" if name.startswith("bbh/") else "task", **where)
    scores += _bbh(scores)
    headlines = {score.task: score for score in scores if score.headline}
    for group, members in GROUPS.items():
        if all(member in headlines and is_share(headlines[member].metric) for member in members):
            scores += _mean([headlines[member] for member in members], task=group, kind="group", metric="score")
    scores += _harness_groups([results.task for results in graded], scores)
    for results in (results for results in graded if results.task.difficulty_unit):
        levels = np.array([item.difficulty for item in results.task.items])
        for level in np.unique(levels):
            name = f"{results.task.name}/{results.task.difficulty_unit}_{level}"
            scores += _scores(results, np.flatnonzero(levels == level), task=name, kind="difficulty", **where)
    return scores


def with_loops(
    graded: Sequence[TaskResults], loops_taken: Sequence[np.ndarray], loops: int, layout: Layout
) -> list[tuple[Score, float]]:
    """Each score with its mean loops, of at most `loops`. Items' loops are averaged just as their scores are."""
    costs = [
        replace(results, metrics=dict.fromkeys(results.metrics, Metric.ratio(taken.prod(1), taken[:, 1])))
        for results, taken in zip(graded, loops_taken, strict=True)
    ]
    means = (cost.value for cost in summarize(costs, loops, layout))
    return list(zip(summarize(graded, loops, layout), means, strict=True))


def group_weights(tasks: Sequence[Task]) -> dict[Group, dict[str, int]]:
    """What each task weighs in each of the harness's groups."""
    weights: dict[Group, dict[str, int]] = defaultdict(dict)
    for task in tasks:
        for group in task.groups:
            weights[group][task.name] = len(task.items) if group.by_size else 1
    return weights


def _scores(results: TaskResults, rows: np.ndarray, **names: Any) -> Iterator[Score]:
    """Each metric over some of a task's items."""
    task, items = results.task, [results.task.items[row] for row in rows]
    facts: dict[str, Any] = {"n": len(rows), "partial": task.partial, "shots": task.shots}
    facts |= {flag: int(results.columns[flag][rows].sum()) for flag in FLAGS if flag in results.columns}
    baselines: dict[str, Any] = {}
    if chances := [item.chance for item in items if item.chance is not None]:
        commonest = max(Counter(gold for item in items for gold in item.golds).values(), default=0)
        # Always picking SciQ's last choice would score 100%, but a model is never shown that order.
        majority = fmean(chances) if task.answer_is_fixed else commonest / len(items) or None
        baselines = {"chance": fmean(chances), "majority": majority}
    for name, metric in results.metrics.items():
        value, low, high = (metric if len(rows) == len(task.items) else Metric.mean(metric.parts[rows])).estimate
        own = {"metric": name, "headline": name == results.headline, "lower_is_better": metric.lower_is_better}
        own |= baselines if name.startswith("acc") else {}
        yield Score(value=value, ci_low=low, ci_high=high, **names, **facts, **own)  # type: ignore[arg-type]


def _bbh(scores: Sequence[Score]) -> list[Score]:
    subtasks = dict.fromkeys((score.task for score in scores if score.kind == "subtask"), 1)
    return [mean for rows in _in_common(scores, subtasks) for mean in _mean(rows, task="bbh", kind="task")]


def _harness_groups(tasks: Sequence[Task], scores: Sequence[Score]) -> list[Score]:
    """The means that each group declares, and that of its tasks' headline metric if they share one."""
    means = []
    for group, weights in group_weights(tasks).items():
        for rows in _in_common(scores, weights):
            if rows[0].metric.partition("/")[0] in group.metrics or all(row.headline for row in rows):
                means += _mean(rows, [weights[row.task] for row in rows], task=group.name, kind="group")
    return means


def _in_common(scores: Sequence[Score], tasks: Mapping[str, int]) -> list[list[Score]]:
    """For each metric that all of `tasks` have, their scores."""
    by_metric = defaultdict(list)
    for score in scores:
        if score.task in tasks:
            by_metric[score.metric].append(score)
    return [rows for rows in by_metric.values() if len(rows) == len(tasks)]


def _mean(scores: Sequence[Score], weights: Sequence[int] | None = None, **names: Any) -> list[Score]:
    """The scores' mean, or nothing if they differ in their shots."""
    if len({score.shots for score in scores}) > 1:
        return []
    factors = np.ones(len(scores)) if weights is None else np.divide(weights, fmean(weights))
    estimates = np.array([(score.value, score.ci_low, score.ci_high) for score in scores], float) * factors[:, None]
    value, low, high = mean_of_estimates([Estimate(*row) for row in estimates.tolist()])
    columns: dict[str, Any] = {"value": value, "ci_low": low, "ci_high": high}
    if np.isnan(estimates).any():
        columns |= {"ci_low": None, "ci_high": None}
    columns |= {key: sum(getattr(score, key) for score in scores) for key in ("n", *FLAGS)}
    for key in ("chance", "majority"):
        values = [getattr(score, key) for score in scores]
        columns[key] = None if None in values else fmean(values, weights)
    columns |= {"partial": any(score.partial for score in scores), "headline": all(score.headline for score in scores)}
    return [replace(scores[0], **columns | names)]
