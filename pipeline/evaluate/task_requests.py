"""What each task asks of a model. Its requests become units of work, whose results are graded at each depth."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa

from data_prep import IGNORE, Level
from data_prep.manifest import TaskRecord
from looped_common.errors import UserError
from looped_common.files import sha256_json
from pipeline.evaluate.answers import Prompt, Stopping, answer
from pipeline.evaluate.catalog import TEXT
from pipeline.evaluate.queries import Encoder, Query, Tree, grow_trees, in_batches
from pipeline.evaluate.results import Item, Metric, Task, TaskResults
from pipeline.evaluate.scorer import Scorer
from pipeline.evaluate.work import UNIT_TOKENS, ByDepth, WorkUnit
from pipeline.inference.depths import Depth

if TYPE_CHECKING:  # lm_eval takes seconds to import, and the validation loss does not need it
    from pipeline.evaluate.tasks import HarnessTask

Results = Mapping[str, ByDepth]

# Decoding feeds one token a row, so it needs many more rows to keep a GPU busy.
_ANSWER_UNIT_TOKENS = 4 * UNIT_TOKENS


class TaskRequests(Protocol):
    @property
    def task(self) -> Task: ...

    def work(self, scorer: Scorer) -> list[WorkUnit]: ...

    def grade(self, results: Results, depth: Depth) -> TaskResults: ...

    def loops_taken(self, results: Results, depth: Depth) -> np.ndarray:
        """[items, 2]: the mean loops over the tokens that an item scores or generates, and its weight."""


class _Likelihoods:
    """Requests for a log-probability, each of which is the sum over some queries."""

    def __init__(self, requests: Sequence[Sequence[Query]], greedy: bool = False) -> None:
        queries = [query for request in requests for query in request]
        trees = grow_trees(query for query in queries if query.scored)
        batches = in_batches(trees, UNIT_TOKENS, padding=sys.maxsize)
        self._trees, self._greedy = {_hash(batch) + ("greedy" if greedy else ""): batch for batch in batches}, greedy
        slots = {query: slot for slot, query in enumerate(query for tree in trees for query in tree.queries)}
        self._slots = np.array([slots.get(query, -1) for query in queries], int)  # -1 if it has no tokens to score
        self._owners = np.repeat(np.arange(len(requests)), [len(request) for request in requests])
        self._count = len(requests)
        self.is_empty = self._sum(self._slots < 0) > 0
        self.tokens = self._sum(np.array([query.scored for query in queries]))

    def work(self, scorer: Scorer) -> list[WorkUnit]:
        score = partial(scorer.logprobs, greedy=True) if self._greedy else scorer.logprobs
        return [WorkUnit(key, sum(map(len, trees)), partial(score, trees)) for key, trees in self._trees.items()]

    def collect(self, results: Results, depth: Depth) -> tuple[np.ndarray, np.ndarray]:
        """Each request's log-probability, and whether greedy decoding is known to give its tokens."""
        logprobs = self._column(results, depth, 0, unscored=-np.inf)
        if not self._greedy:
            return logprobs, np.zeros(self._count, bool)
        return logprobs, self._column(results, depth, 1, unscored=1) == 0

    def loops(self, results: Results, depth: Depth) -> np.ndarray:
        """The loops taken, summed over each request's tokens."""
        return self._column(results, depth, -1, unscored=0)

    def _column(self, results: Results, depth: Depth, column: int, unscored: float) -> np.ndarray:
        found = (np.c_[results[key][depth]][:, column] for key in self._trees)
        return self._sum(np.concatenate([*found, [unscored]])[self._slots])

    def _sum(self, by_query: np.ndarray) -> np.ndarray:
        return np.bincount(self._owners, by_query, self._count)


def _hash(trees: Sequence[Tree]) -> str:
    targets = [query.tokens[-query.scored :] for tree in trees for query in tree.queries]
    return sha256_json([[(tree.tokens, tree.positions, tree.predictors) for tree in trees], targets])


class _Answers:
    """Requests for generated text."""

    def __init__(self, requests: Sequence[tuple[Prompt, Stopping]]) -> None:
        self._requests = requests
        self._batches: dict[str, tuple[list[Prompt], Stopping]] = {}
        for stopping in dict.fromkeys(stopping for _, stopping in requests):
            distinct = {prompt for prompt, own in requests if own == stopping}
            prompts = sorted(distinct, key=lambda prompt: (-len(prompt), prompt))
            while prompts:
                size = max(_ANSWER_UNIT_TOKENS // (len(prompts[0]) + stopping.most_tokens), 1)
                batch, prompts = prompts[:size], prompts[size:]
                key = sha256_json([batch, stopping.texts, stopping.most_tokens])
                self._batches[key] = batch, stopping

    def work(self, scorer: Scorer) -> list[WorkUnit]:
        return [
            WorkUnit(key, sum(len(each) + stop.most_tokens for each in prompts), partial(answer, scorer, prompts, stop))
            for key, (prompts, stop) in self._batches.items()
        ]

    def collect(self, results: Results, depth: Depth) -> list[tuple[str, bool]]:
        """Each request's text, and whether the model gave NaN or infinity."""
        return [stopping.read(tokens) for stopping, tokens in self._rows(results, depth)]

    def loops_and_tokens(self, results: Results, depth: Depth) -> np.ndarray:
        """The loops taken and the tokens generated, [requests, 2]."""
        return np.reshape(
            [stopping.loops_and_tokens(tokens) for stopping, tokens in self._rows(results, depth)], (-1, 2)
        )

    def _rows(self, results: Results, depth: Depth) -> list[tuple[Stopping, np.ndarray]]:
        found = {
            (prompt, stopping): tokens
            for key, (prompts, stopping) in self._batches.items()
            for prompt, tokens in zip(prompts, results[key][depth], strict=True)
        }
        return [(stopping, found[prompt, stopping]) for prompt, stopping in self._requests]


class HarnessRequests:
    """Answers the requests of one of lm-evaluation-harness's tasks."""

    def __init__(self, task: "HarnessTask", encoder: Encoder) -> None:
        self.task, self._encoder = task, encoder
        self._requests = [request for own in task.requests for request in own]
        self._items = np.repeat(np.arange(len(task.items)), [len(own) for own in task.requests])
        self._generates = np.array([request.request_type == "generate_until" for request in self._requests])
        self._truncated = np.zeros(len(self._requests), bool)
        self._answers = _Answers([self._prompt(index) for index in np.flatnonzero(self._generates).tolist()])

    def _prompt(self, index: int) -> tuple[Prompt, Stopping]:
        encoder, request = self._encoder, self._requests[index]
        texts, most_tokens = self.task.stopping_of(request)
        if (room := encoder.context_length - most_tokens) < 1:
            raise UserError(
                f"{self.task.name}: its answers take up to {most_tokens} tokens, which leaves no room in the model's "
                f"context of {encoder.context_length}; lower generation_kwargs.max_gen_toks in a task file of your own"
            )
        (tokens,) = encoder.tokens(request.args[:1])
        self._truncated[index] = len(tokens) > room
        tokenizer = encoder.vocabulary.tokenizer
        ends = tuple(tokenizer.decode([each], skip_special_tokens=False) for each in encoder.vocabulary.end_ids)
        return tokens[-room:] or (encoder.prefix,), Stopping(tokenizer, texts + ends, most_tokens)

    @cached_property
    def _likelihoods(self) -> _Likelihoods:
        """Built lazily, so that checking a request does not wait for the tokenizer."""
        pairs = self._encoder.continuations(
            [each.args for each in self._requests if each.request_type == "loglikelihood"]
        )
        queries = []
        for index, request in enumerate(self._requests):
            if request.request_type == "loglikelihood":
                query, self._truncated[index] = next(pairs)
                queries.append([query])
            elif request.request_type == "loglikelihood_rolling":
                queries.append(self._encoder.windows(request.args[0], as_harness=True))
        return _Likelihoods(queries, self.task.needs_greedy)

    def work(self, scorer: Scorer) -> list[WorkUnit]:
        return self._likelihoods.work(scorer) + self._answers.work(scorer)

    def grade(self, results: Results, depth: Depth) -> TaskResults:
        task, scored = self.task, ~self._generates
        logprobs, is_greedy = self._likelihoods.collect(results, depth)
        answers = self._answers.collect(results, depth)
        empty, failed = np.zeros((2, len(self._requests)), bool)
        empty[scored] = self._likelihoods.is_empty
        failed[scored] = ~np.isfinite(logprobs) & ~empty[scored]
        failed[self._generates] = [has_failed for _, has_failed in answers]

        pairs, texts = zip(logprobs.tolist(), is_greedy.tolist(), strict=True), (text for text, _ in answers)
        respond = {"loglikelihood": pairs.__next__, "loglikelihood_rolling": lambda: next(pairs)[0]}
        responses = [respond.get(request.request_type, texts.__next__)() for request in self._requests]
        grades, metrics = task.grade(responses, self._in_any(failed))

        offsets = np.searchsorted(self._items[scored], np.arange(len(task.items) + 1)).astype(np.int32)
        columns: dict[str, Any] = {"logprobs": pa.ListArray.from_arrays(offsets, logprobs)}
        columns |= {"truncated": self._in_any(self._truncated), "non_finite": self._in_any(failed)}
        columns["malformed"] = self._in_any(empty) | [item.is_malformed for item in task.items]
        if answers:
            by_item = dict(zip(self._items[self._generates].tolist(), (text for text, _ in answers), strict=True))
            columns["text"] = [by_item.get(item) for item in range(len(task.items))]
        if grades.keys() - {"acc", "acc_norm"}:
            columns["metrics"] = _as_json(grades, len(task.items))
        return TaskResults(task, metrics, columns)

    def loops_taken(self, results: Results, depth: Depth) -> np.ndarray:
        counts = np.zeros((len(self._requests), 2))
        counts[~self._generates] = np.c_[self._likelihoods.loops(results, depth), self._likelihoods.tokens]
        counts[self._generates] = self._answers.loops_and_tokens(results, depth)
        loops, tokens = (np.bincount(self._items, each, len(self.task.items)) for each in counts.T)
        means = np.where(tokens > 0, loops, loops.sum()) / np.where(tokens > 0, tokens, tokens.sum())
        is_text = all(request.request_type == "loglikelihood_rolling" for request in self._requests)
        return np.c_[means, tokens if is_text else np.ones(len(means))]

    def _in_any(self, requests: np.ndarray) -> np.ndarray:
        """For each item, whether `requests` is true for any of the item's requests."""
        return np.bincount(self._items, requests, len(self.task.items)) > 0


class TextRequests:
    """The loss on documents. Bits per byte do not depend on how a tokenizer cuts them."""

    def __init__(self, documents: Sequence[str], is_cut: bool, encoder: Encoder) -> None:
        self._documents, self._encoder = documents, encoder
        self.task = Task(TEXT, [Item([[text]]) for text in documents], is_cut, "bits_per_byte", sha256_json(documents))

    @cached_property
    def _likelihoods(self) -> _Likelihoods:
        return _Likelihoods([self._encoder.windows(text, as_harness=False) for text in self._documents])

    def work(self, scorer: Scorer) -> list[WorkUnit]:
        return self._likelihoods.work(scorer)

    def grade(self, results: Results, depth: Depth) -> TaskResults:
        logprobs, _ = self._likelihoods.collect(results, depth)
        tokens = self._likelihoods.tokens.astype(int)
        sizes = np.array([len(text.encode()) for text in self._documents])
        metrics = {
            "loss": Metric.ratio(-logprobs, tokens, lower_is_better=True),
            "bits_per_byte": Metric.ratio(-logprobs / math.log(2), sizes, lower_is_better=True),
        }
        counts = {"tokens": dict(enumerate(tokens.tolist())), "bytes": dict(enumerate(sizes.tolist()))}
        columns = {"logprobs": logprobs[:, None].tolist(), "metrics": _as_json(counts, len(sizes))}
        return TaskResults(self.task, metrics, columns | {"non_finite": ~np.isfinite(logprobs)})

    def loops_taken(self, results: Results, depth: Depth) -> np.ndarray:
        tokens = self._likelihoods.tokens
        return np.c_[self._likelihoods.loops(results, depth) / tokens.clip(min=1), tokens]


class GeneratedRequests:
    """A generated folder's held-out task. An item is solved if each of its labels is the likeliest token."""

    def __init__(self, name: str, levels: Sequence[Level], record: TaskRecord, limit: int | None) -> None:
        items, requests = [], []
        for level in levels:
            for inputs, labels in zip(level.inputs[:limit].tolist(), level.labels[:limit].tolist(), strict=True):
                asked = {at: label for at, label in enumerate(labels) if label != IGNORE}
                requests.append([Query((*inputs[: at + 1], label), 1) for at, label in asked.items()])
                golds = list(asked.values()) if len(asked) == 1 else []
                items.append(Item([inputs, labels], golds=golds, difficulty=level.difficulty, chance=level.chance))
        is_cut = len(items) < sum(len(level.inputs) for level in levels)
        unit = levels[0].name.removeprefix(f"{record.name}/").rpartition("_")[0]
        self.task = Task(name, items, is_cut, "acc", record.sha256, difficulty_unit=unit)
        self.generator = record.name
        self._likelihoods = _Likelihoods(requests, greedy=True)

    def work(self, scorer: Scorer) -> list[WorkUnit]:
        return self._likelihoods.work(scorer)

    def grade(self, results: Results, depth: Depth) -> TaskResults:
        logprobs, is_solved = self._likelihoods.collect(results, depth)
        columns = {"logprobs": logprobs[:, None].tolist(), "non_finite": ~np.isfinite(logprobs)}
        return TaskResults(self.task, {"acc": Metric.mean((is_solved & np.isfinite(logprobs)).astype(float))}, columns)

    def loops_taken(self, results: Results, depth: Depth) -> np.ndarray:
        means = self._likelihoods.loops(results, depth) / self._likelihoods.tokens
        return np.c_[means, np.ones(len(means))]


def _as_json(grades: Mapping[str, Mapping[int, Any]], count: int) -> list[str]:
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)

    rows = ({name: values[item] for name, values in grades.items() if item in values} for item in range(count))
    return [json.dumps(row, default=plain) for row in rows]
