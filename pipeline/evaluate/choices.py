"""A task as pieces of work, and their results as one row for each item and loop count."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from looped_common.files import sha256_json
from pipeline.evaluate.encoding import Encoder
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.task import Task
from pipeline.evaluate.trees import Tree, grow_trees, in_batches
from pipeline.evaluate.work import PIECE_TOKENS, ByLoops, Piece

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
