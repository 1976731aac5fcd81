"""Items, worded by lm-evaluation-harness itself, so that the prompts are the field's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lm_eval import utils
from lm_eval.api.task import ConfigurableTask

from looped_common.errors import UserError
from pipeline.evaluate.catalog import BBH_DEFAULT, SIZES
from pipeline.evaluate.queries import Item, Task
from pipeline.evaluate.sources import Definition, Split, check_files, one_line, read_split, without_progress_bars

_ZERO_SHOT: dict[str, Any] = {
    "num_fewshot": 0,
    "training_split": None,
    "fewshot_split": None,
    "fewshot_config": {"samples": []},
}


def load_tasks(definitions: Sequence[Definition], folder: Path | None, limit: int | None) -> list[Task]:
    """The first `limit` items of each task, with data from `folder` or else the Hub."""
    if folder is not None:
        check_files(definitions, folder)
    with _compiling_templates_once(), without_progress_bars():
        tasks = [_load(definition, read_split(definition, folder), limit) for definition in definitions]
    is_cut = sum(task.name.startswith("bbh/") for task in tasks) < len(BBH_DEFAULT)
    return [replace(task, partial=True) if is_cut and task.name.startswith("bbh/") else task for task in tasks]


@contextmanager
def _compiling_templates_once() -> Iterator[None]:
    """The harness compiles a template each time it renders one, which takes longer than a GPU does to score it."""
    utils.env.from_string = cache(utils.env.from_string)
    try:
        yield
    finally:
        del utils.env.from_string


class _LoadedTask(ConfigurableTask):
    def __init__(self, definition: Definition, dataset: Any) -> None:
        self.dataset = {definition.split: dataset}
        config = {key: value for key, value in definition.config.items() if key not in ("tag", "group", "task_list")}
        # Metrics are computed here, and some of the harness's would be downloaded.
        super().__init__(config=config | _ZERO_SHOT | {"metric_list": []})

    def download(self, *_: Any, **__: Any) -> None:
        pass


def _load(definition: Definition, split: Split, limit: int | None) -> Task:
    dataset, name = split.as_dataset(), definition.name
    try:
        task = _LoadedTask(definition, dataset)
    except Exception as error:  # a task file runs templates and Python of its own
        raise UserError(f"{split.source}: the rows do not fit the task {name} ({one_line(error)})") from error
    docs = task.task_docs
    items = []
    for index, doc in enumerate(docs.select(range(min(limit or len(docs), len(docs))))):
        try:
            items.append(_item(task, doc, definition))
        except Exception as error:
            place = split.places[index] if len(docs) == len(split.rows) else f"{split.source}, item {index}"
            raise UserError(f"{place}: does not fit the task {name} ({one_line(error)})") from error
    if not any(item.golds for item in items):
        raise UserError(f"{split.source}: no answer is among its item's choices; check the labels and their type")
    return Task(
        name=name,
        items=items,
        partial=len(items) < max(len(docs), SIZES.get(name, 0)),
        headline="acc_norm" if definition.has_acc_norm else "acc",
        answer_is_fixed=isinstance(definition.config.get("doc_to_target"), int),
        sha256=split.sha256,
    )


def _item(task: ConfigurableTask, doc: dict[str, Any], definition: Definition) -> Item:
    name = definition.name
    context = task.fewshot_context(doc, num_fewshot=0, gen_prefix=task.doc_to_prefix(doc))
    pairs = [request.args for request in task.construct_requests(doc, context, metadata=(name, 0, 1))]
    choices = task.doc_to_choice(doc)
    if not isinstance(choices, list) or not all(isinstance(choice, str) for choice in choices):
        raise TypeError("its choices must be a list of texts")
    gold = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
    if isinstance(gold, str):
        gold = choices.index(gold) if gold in choices else None
    golds = [int(index) for index in (gold if isinstance(gold, list) else [gold]) if index in range(len(choices))]
    # Where the context varies, as in WinoGrande, every choice scores the same text, so there is nothing to normalise.
    # If such a task asks for acc_norm all the same, the harness divides by the context's length.
    lengths = [len(choice) if definition.has_acc_norm or not task.multiple_input else 1 for choice in choices]
    return Item(pairs, lengths, golds, _difficulty(name, doc))


def _difficulty(name: str, doc: dict[str, Any]) -> int | None:
    if name == "proofwriter":
        return int(doc["QDep"])
    return int(doc["task_name"].rpartition(".")[2]) if name == "clutrr" else None
