"""Tasks as lm-evaluation-harness runs them: it words the requests, draws the shots and grades the responses."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import utils
from lm_eval.api import metrics
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.models.utils import normalize_gen_kwargs

from data_prep.chat import Chat, ChatError
from looped_common.errors import UserError, some_of
from looped_common.intervals import Estimate
from looped_common.progress import warn_once
from pipeline.evaluate.catalog import BBH_DEFAULT, DIFFICULTY, SIZES
from pipeline.evaluate.lookup import Definition, explain
from pipeline.evaluate.results import Item, Metric, Task, group_weights
from pipeline.evaluate.sources import check_files, read_split, without_progress_bars
from pipeline.runtime.scores import is_share

Doc = dict[str, Any]
Grades = dict[str, dict[int, Any]]  # by metric, then by item: what the harness's `process_results` gave

_ACCURACIES = ("acc", "acc_norm")
_HEADLINES = ("acc_norm", "acc", "bits_per_byte")  # the first that a task declares, or else its first metric
# The harness compiles a template each time it renders one, which takes longer than a GPU does to score it.
_compile = cache(utils.env.from_string)


@dataclass(frozen=True)
class ChatFormat:
    """Words a task as a conversation, as lm-eval's --apply_chat_template does. Each shot is a turn."""

    chat: Chat
    system: str | None

    def render(self, messages: list[Doc], add_generation_prompt: bool = True) -> str:
        try:
            return self.chat.prompt(messages, continues=not add_generation_prompt)
        except ChatError:
            if self.system or messages[0]["role"] != "system":
                raise
        warn_once("the chat template takes no system message, so tasks' descriptions are left out, as in lm-eval")
        return self.render(messages[1:], add_generation_prompt)


@dataclass(frozen=True, kw_only=True)
class HarnessTask(Task):
    harness: ConfigurableTask = field(compare=False)
    requests: list[list[Instance]] = field(compare=False)  # by item
    declared: tuple[str, ...]  # its definition's metrics

    @property
    def is_plain_choice(self) -> bool:
        """Whether the task is multiple choice, graded by the harness's own rule. Such a task gets both accuracies."""
        return _is_plain_choice(self.harness)

    @property
    def needs_greedy(self) -> bool:
        """Whether grading may ask if a continuation is the likeliest one, which takes another pass over the logits."""
        return not self.is_plain_choice or "exact_match" in self.declared

    @staticmethod
    def stopping_of(request: Instance) -> tuple[tuple[str, ...], int]:
        """The texts that end a generated answer, and its most tokens."""
        settings = normalize_gen_kwargs(request.args[1], DEFAULT_MAX_GEN_TOKS)
        return tuple(filter(None, settings["until"])), settings["max_gen_toks"]

    def grade(self, responses: Sequence[Any], failed: np.ndarray) -> tuple[Grades, dict[str, Metric]]:
        """Grade one response to each request. `failed` marks the items on which the model gave NaN or infinity."""
        try:
            with _in_harness():
                grades = self._process(responses)
                # argmax would pick a NaN, and give a diverged model the score of always answering A.
                wrong = dict.fromkeys(np.flatnonzero(failed | [not own for own in self.requests]).tolist(), 0.0)
                for name in filter(is_share, grades):
                    grades[name] |= wrong
                return grades, {name: self._aggregate(name, values, any(failed)) for name, values in grades.items()}
        except Exception as error:  # a task runs Python of its own
            raise UserError(f"{self.name}: lm-eval could not grade its responses ({explain(error)})") from error

    def _process(self, responses: Sequence[Any]) -> Grades:
        for request, response in zip(self.harness.instances, responses, strict=True):
            request.resps = [response] * request.repeats
        self.harness.apply_filters()
        filters = list(self.harness.instances[0].filtered_resps)
        grades: Grades = defaultdict(dict)
        for name in filters:
            for item, own in enumerate(self.requests):
                if own:
                    found = self.harness.process_results(own[0].doc, [each.filtered_resps[name] for each in own])
                    for metric, value in found.items():
                        grades[f"{metric}/{name}" if len(filters) > 1 else metric][item] = value
        if "acc_norm" in grades and self.harness.multiple_input and "acc_norm" not in self.declared:
            grades["acc_norm"] = dict(grades["acc"])  # every choice scores the same text: there is nothing to normalise
        return grades

    def _aggregate(self, name: str, values: dict[int, Any], has_failed: bool) -> Metric:
        own_name = name if name in self.harness.aggregation() else name.rpartition("/")[0] or name
        function = self.harness.aggregation().get(own_name, metrics.mean)
        if has_failed and not (is_share(name) and function is metrics.mean):
            metric = Metric(np.full(len(self.items), math.nan), Estimate(math.nan, None, None))
        else:
            metric = _with_interval(function, values, len(self.items))
        return replace(metric, lower_is_better=self.harness.higher_is_better().get(own_name) is False)


def _with_interval(function: Callable[[list[Any]], float], values: dict[int, Any], count: int) -> Metric:
    """The harness's aggregate of `values`, which some items may lack."""
    items, raw = list(values), list(values.values())
    totals, weights = np.zeros((2, count))
    if function in (metrics.mean, np.mean, metrics.perplexity):
        totals[items], weights[items] = raw, 1
    elif function in (metrics.weighted_perplexity, metrics.bits_per_byte):
        totals[items], weights[items] = np.transpose(raw)
    else:
        return Metric.jackknife(lambda kept: _on_subset(function, raw, kept[items]), count)

    if function in (metrics.perplexity, metrics.weighted_perplexity):
        metric = Metric.ratio(-totals, weights).exponential()
    else:
        metric = Metric.ratio(-totals / math.log(2) if function is metrics.bits_per_byte else totals, weights)
    if math.isinf(metric.estimate.value):  # the harness would raise
        return metric
    return replace(metric, estimate=metric.estimate._replace(value=float(function(raw))))


def _on_subset(function: Callable[[list[Any]], float], values: list[Any], kept: np.ndarray) -> float:
    try:
        return float(function(list(compress(values, kept))))
    except Exception:
        if kept.all():
            raise
        return math.nan  # the metric needs all its items, so it gets no interval


def load_tasks(
    definitions: Sequence[Definition],
    folder: Path | None,
    limit: int | None,
    seed: int = DEFAULT_OTHER_SEED,
    chat: ChatFormat | None = None,
) -> list[HarnessTask]:
    """The first `limit` items of each task, with data from `folder` or else the Hub. `seed` draws the shots."""
    if folder is not None:
        check_files(definitions, folder)
    tasks = []
    for definition in definitions:
        with _in_harness():
            tasks.append(_load(definition, folder, limit, seed, chat))
    is_cut = sum(task.name.startswith("bbh/") for task in tasks) < len(BBH_DEFAULT)
    return [replace(task, partial=True) if is_cut and task.name.startswith("bbh/") else task for task in tasks]


def find_caveats(definitions: Sequence[Definition], tasks: Sequence[HarnessTask], shots: int | None) -> Iterator[str]:
    """Where the scores will not be quite what a user expects."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for definition, task in zip(definitions, tasks, strict=True):
        config = task.harness.config
        if shots and not task.shots:
            kinds["defined as zero-shot, so --num-fewshot does not apply, as in lm-eval"].append(task.name)
        is_kept_apart = task.harness.fewshot_cfg.split == config.test_split
        if task.shots and definition.shot_split == definition.split and not is_kept_apart:
            kinds["shots come from the scored split, as in lm-eval, so an item can be its own shot"].append(task.name)
        decoding = normalize_gen_kwargs(config.generation_kwargs or {})
        if decoding["do_sample"] or decoding.get("num_beams", 1) > 1 or decoding.get("repetition_penalty", 1) != 1:
            kinds["defined with sampling, beams or a penalty, but answered greedily"].append(task.name)
    for group, members in group_weights(tasks).items():
        if len({task.shots for task in tasks if task.name in members}) > 1:
            kinds["has no mean, because its tasks differ in their shots"].append(group.name)
    return (f"{some_of(names)}: {caveat}" for caveat, names in kinds.items())


@contextmanager
def _in_harness() -> Iterator[None]:
    """Silence the harness, and seed as lm-eval does: some tasks shuffle their choices with the global generators."""
    logger = logging.getLogger("lm_eval")
    level, python_state, numpy_state = logger.level, random.getstate(), np.random.get_state()
    logger.setLevel(logging.ERROR)
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    utils.env.from_string = _compile
    try:
        with without_progress_bars(), np.errstate(all="ignore"):
            yield
    finally:
        del utils.env.from_string
        logger.setLevel(level)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _load(
    definition: Definition, folder: Path | None, limit: int | None, seed: int, chat: ChatFormat | None
) -> HarnessTask:
    name = definition.name
    splits = {split: read_split(definition, split, folder) for split in definition.needed_splits}
    scored, datasets = splits[definition.split], {key: split.as_dataset() for key, split in splits.items()}
    try:
        harness = _instantiate(definition, datasets)
    except Exception as error:  # a task file runs templates and Python of its own
        raise UserError(f"{scored.source}: the rows do not fit the task {name} ({explain(error)})") from error
    harness.set_fewshot_seed(seed)
    declared, docs = tuple(harness.aggregation()), harness.task_docs
    if _is_plain_choice(harness):
        harness._metric_fn_list = dict.fromkeys(_ACCURACIES) | harness._metric_fn_list
        for method in ("doc_to_text", "doc_to_choice", "doc_to_target"):
            setattr(harness, method, _once_for_each_doc(getattr(harness, method)))

    items, requests = [], []
    for index, doc in enumerate(docs.select(range(min(limit or len(docs), len(docs))))):
        try:
            requests.append(_requests(harness, doc, index, definition, chat))
            items.append(_item(harness, doc, requests[-1], name, "acc_norm" in declared))
        except Exception as error:
            place = scored.places[index] if len(docs) == len(scored.rows) else f"{scored.source}, item {index}"
            task = f"{name} with {definition.shots} shots" if definition.shots else name
            raise UserError(f"{place}: does not fit the task {task} ({explain(error)})") from error
    if _is_plain_choice(harness) and not any(item.golds for item in items):
        raise UserError(f"{scored.source}: no answer is among its item's choices; check the labels and their type")
    harness._instances = [request for own in requests for request in own]

    candidates = _ACCURACIES[::-1] if _is_plain_choice(harness) else (*_HEADLINES, *declared)
    headline = next((metric for metric in candidates if metric in declared), "acc")
    return HarnessTask(
        name=name,
        items=items,
        partial=len(items) < max(len(docs), SIZES.get(name, 0)),
        headline=f"{headline}/{harness._filters[0].name}" if len(harness._filters) > 1 else headline,
        sha256=scored.sha256,
        answer_is_fixed=isinstance(definition.config.get("doc_to_target"), int),
        shots=definition.shots,
        groups=definition.groups,
        difficulty_unit=DIFFICULTY.get(name),
        harness=harness,
        requests=requests,
        declared=declared,
    )


def _instantiate(definition: Definition, datasets: dict[str, Any]) -> ConfigurableTask:
    """The harness's task, on rows that are already here."""
    config = {key: value for key, value in definition.config.items() if key not in ("tag", "group", "task_list")}
    base = config.pop("class", ConfigurableTask)
    changes = {"dataset": datasets, "download": lambda *_, **__: None}
    if not definition.shots:
        changes["fewshot_docs"] = lambda _: None
    config |= {"num_fewshot": definition.shots, "metric_list": config.get("metric_list") or None}
    return type(base.__name__, (base,), changes)(config=config)


def _is_plain_choice(harness: ConfigurableTask) -> bool:
    return harness.OUTPUT_TYPE == "multiple_choice" and not harness.config.process_results


def _once_for_each_doc(word: Callable[..., Any]) -> Callable[..., Any]:
    """Cache `word` by doc, since grading asks for an item's choices and answer again at each loop count."""
    known: dict[int, tuple[Doc, Any]] = {}  # holding the doc keeps its id from being reused

    def remembered(doc: Doc, *other_wording: Any) -> Any:
        if other_wording:
            return word(doc, *other_wording)
        if id(doc) not in known:
            known[id(doc)] = doc, word(doc)
        return known[id(doc)][1]

    return remembered


def _requests(
    harness: ConfigurableTask, doc: Doc, index: int, definition: Definition, chat: ChatFormat | None
) -> list[Instance]:
    """One round of the harness's `build_all_requests`, so that an error can name its row."""
    as_chat = {"apply_chat_template": True, "chat_template": chat.render} if chat else {}
    turns = {"system_instruction": chat.system, "fewshot_as_multiturn": True} if chat else {}
    prefix, metadata = harness.doc_to_prefix(doc), (definition.name, index, harness.config.repeats)
    context = harness.fewshot_context(doc, num_fewshot=definition.shots, gen_prefix=prefix, **as_chat, **turns)
    requests = harness.construct_requests(doc, context, metadata=metadata, **as_chat)
    requests = requests if isinstance(requests, list) else [requests]
    for request in requests:
        texts = request.args[:1] if request.request_type == "generate_until" else request.args
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("its prompt and its target must be texts")
    return requests


def _item(harness: ConfigurableTask, doc: Doc, requests: list[Instance], name: str, has_acc_norm: bool) -> Item:
    pairs, difficulty = [request.args for request in requests], _difficulty(name, doc)
    if not _is_plain_choice(harness):
        return Item([*pairs, [str(harness.doc_to_target(doc))]], difficulty=difficulty)
    choices = harness.doc_to_choice(doc)
    if not isinstance(choices, list) or not all(isinstance(choice, str) for choice in choices):
        raise TypeError("its choices must be a list of texts")
    gold = harness.doc_to_text(doc) if harness.multiple_input else harness.doc_to_target(doc)
    if isinstance(gold, str):
        gold = choices.index(gold) if gold in choices else None
    golds = [int(index) for index in (gold if isinstance(gold, list) else [gold]) if index in range(len(choices))]
    lengths = [len(choice) if has_acc_norm or not harness.multiple_input else 1 for choice in choices]
    return Item(pairs, lengths, golds, difficulty, chance=len(golds) / max(len(choices), 1))


def _difficulty(name: str, doc: Doc) -> int | None:
    if name == "proofwriter":
        return int(doc["QDep"])
    return int(doc["task_name"].rpartition(".")[2]) if name == "clutrr" else None
