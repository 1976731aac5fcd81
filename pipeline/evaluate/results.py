"""Tasks and validation sequences as pieces of work, and their results as rows for each item and as scores."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from data_prep import ShardReader
from looped_common.files import sha256_json
from looped_common.intervals import Estimate, mean_of_estimates, proportion, sample_mean
from pipeline.evaluate.catalog import DIFFICULTY, GROUPS, VALIDATION, roll_up
from pipeline.evaluate.queries import Encoder, Task, Tree, grow_trees, in_batches
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.work import PIECE_TOKENS, ByLoops, Piece
from pipeline.model import Layout
from pipeline.runs.scores import Score

ITEM_SCHEMA = pa.schema(
    {"task": pa.string(), "item": pa.int64(), "loops": pa.int64(), "logprobs": pa.list_(pa.float64())}
    | {"gold": pa.int64(), "acc": pa.int8(), "acc_norm": pa.int8(), "score": pa.int8(), "difficulty": pa.int64()}
    | dict.fromkeys(("truncated", "malformed", "non_finite"), pa.bool_())
)


class EncodedTask:
    def __init__(self, task: Task, encoder: Encoder) -> None:
        self.task = task
        encoded = list(encoder.encode(task.items))
        trees = grow_trees(query for item in encoded for query in item.queries if query.scored)
        self._trees = {_hash(piece): piece for piece in in_batches(trees, PIECE_TOKENS, padding=sys.maxsize)}

        # [items, most choices]: where each choice's log-probability is among the results. -1 stands for none.
        slots = {query: slot for slot, query in enumerate(query for tree in trees for query in tree.queries)}
        self._counts = np.array([len(item.pairs) for item in task.items])
        self._offered = np.arange(self._counts.max()) < self._counts[:, None]
        self._slots = np.full(self._offered.shape, -1)
        self._slots[self._offered] = [slots.get(query, -1) for item in encoded for query in item.queries]
        self._lengths = np.ones(self._offered.shape)
        self._lengths[self._offered] = [length for item in task.items for length in item.lengths]
        self._right = np.zeros_like(self._offered)
        for row, item in enumerate(task.items):
            self._right[row, item.golds] = True

        self._truncated = np.array([item.truncated for item in encoded])
        empty_choice = (self._offered & ((self._slots < 0) | (self._lengths == 0))).any(1)
        self._malformed = ~self._right.any(1) | (self._counts < 2) | empty_choice

    def pieces(self, scorer: Scorer) -> list[Piece]:
        return [Piece(key, sum(map(len, trees)), partial(scorer.logprobs, trees)) for key, trees in self._trees.items()]

    def tabulate(self, results: Mapping[str, ByLoops], loops: int) -> pa.Table:
        """This task's rows of items.parquet at one loop count."""
        logprobs = np.concatenate([*(results[key][loops] for key in self._trees), [-np.inf]])[self._slots]
        # argmax would pick a NaN, and give a diverged model the score of always answering A.
        non_finite = ~np.isfinite(np.where(self._slots < 0, 0, logprobs)).all(1)
        rows, items = np.arange(len(logprobs)), self.task.items
        with np.errstate(divide="ignore", invalid="ignore"):
            ranked_by = {"acc": logprobs, "acc_norm": logprobs / self._lengths}
        # The first of equal choices wins, as in the harness.
        correct = {key: self._right[rows, values.argmax(1)] & ~non_finite for key, values in ranked_by.items()}
        offsets = np.concatenate([[0], self._counts.cumsum()]).astype(np.int32)
        return pa.table(
            {
                "task": pa.repeat(self.task.name, len(rows)),
                "item": rows,
                "loops": np.full(len(rows), loops),
                "logprobs": pa.ListArray.from_arrays(offsets, logprobs[self._offered]),
                "gold": [item.golds[0] if item.golds else None for item in items],
                **{key: values.astype(np.int8) for key, values in correct.items()},
                "score": correct[self.task.headline].astype(np.int8),
                "difficulty": [item.difficulty for item in items],
                "truncated": self._truncated,
                "malformed": self._malformed,
                "non_finite": non_finite,
            },
            schema=ITEM_SCHEMA,
        )


def _hash(trees: Sequence[Tree]) -> str:
    targets = [query.tokens[-query.scored :] for tree in trees for query in tree.queries]
    return sha256_json([[(tree.tokens, tree.positions, tree.predictors) for tree in trees], targets])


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


class Validation:
    """The first `count` sequences of a validation split."""

    def __init__(self, reader: ShardReader, count: int | None) -> None:
        self.reader, self.fingerprint, self.length = reader, reader.manifest.fingerprint, reader.manifest.seq_len
        self.count = min(count or len(reader), len(reader))
        step = max(PIECE_TOKENS // self.length, 1)
        spans = [range(start, min(start + step, self.count)) for start in range(0, self.count, step)]
        self._spans = {sha256_json([self.fingerprint, span.start, span.stop]): span for span in spans}

    def pieces(self, scorer: Scorer) -> list[Piece]:
        def score(span: range, loop_counts: Sequence[int]) -> ByLoops:
            return scorer.sequence_losses(torch.from_numpy(self.reader.read(np.asarray(span))), loop_counts)

        return [Piece(key, len(span) * self.length, partial(score, span)) for key, span in self._spans.items()]

    def tabulate(
        self, results: Mapping[str, ByLoops], loop_counts: Sequence[int], layout: Layout
    ) -> tuple[pa.Table, list[Score]]:
        """Each sequence's loss, and their mean, at each loop count."""
        tables, scores = [], []
        for loops in loop_counts:
            loss, state_norm = np.concatenate([results[key][loops] for key in self._spans]).T
            index = {"sequence": np.arange(self.count), "loops": np.full(self.count, loops)}
            tables.append(pa.table(index | {"loss": loss, "state_norm": state_norm}))
            mean = sample_mean(loss)
            scores.append(
                Score(
                    task=VALIDATION,
                    loops=loops,
                    depth=layout.executed_depth(loops),
                    metric="loss",
                    value=mean.value,
                    n=self.count,
                    ci_low=mean.low,
                    ci_high=mean.high,
                    regime=layout.regime(loops),
                    kind=VALIDATION,
                    headline=True,
                    partial=self.count < len(self.reader),
                    non_finite=int((~np.isfinite(loss)).sum()),
                )
            )
        return pa.concat_tables(tables), scores
