"""From the names that a user gives to lm-evaluation-harness's task definitions, and from those to their rows."""

import difflib
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

import datasets
import lm_eval.tasks
import pyarrow as pa
from lm_eval.tasks._yaml_loader import load_yaml

from looped_common.errors import UserError, some_of
from looped_common.files import read_json, read_text, sha256_json, write_json, write_text
from looped_common.progress import note, warn
from pipeline.evaluate.catalog import COLUMNS, GROUPS, HARNESS_FILES, TASKS, VALIDATION
from pipeline.evaluate.request import DEFINITIONS

_HARNESS = Path(lm_eval.tasks.__file__).parent


@dataclass(frozen=True)
class Definition:
    name: str
    config: dict[str, Any]

    @property
    def split(self) -> str:
        return self.config.get("test_split") or self.config["validation_split"]

    @property
    def has_acc_norm(self) -> bool:
        """It is among the harness's defaults, so a task that names no metrics has it."""
        metrics = self.config.get("metric_list")
        return not metrics or any(entry["metric"] == "acc_norm" for entry in metrics)


def find_definitions(names: Sequence[str], bbh_subtasks: Sequence[str]) -> list[Definition]:
    """A user's task file replaces a task of the same name, wherever it comes in the list."""
    paths: dict[str, Path] = {}
    for name in names:
        if name == "bbh":
            paths |= {f"bbh/{subtask}": DEFINITIONS / "bbh" / f"{subtask}.yaml" for subtask in bbh_subtasks}
        elif name in HARNESS_FILES:
            paths[name] = _HARNESS / HARNESS_FILES[name]
        elif name in TASKS:
            paths[name] = DEFINITIONS / f"{name}.yaml"
        elif not name.endswith(".yaml"):
            paths |= dict(_harness_tasks(name))
    for path in (Path(name) for name in names if name.endswith(".yaml")):
        name = _own_name(path)
        as_subtask = name.replace("bbh_mc_", "bbh/")
        paths[as_subtask if as_subtask in paths else name] = path
    return [_checked(name, _load(path)) for name, path in paths.items()]


@cache
def _skim_harness() -> tuple[dict[str, Path], set[str]]:
    """The file of each of the harness's tasks, and every word that could name a group or a tag.

    Parsing all its files takes many times as long, which is too long to wait for news of a typo.
    """
    tasks: dict[str, Path] = {}
    words: set[str] = set()
    for path in sorted(_HARNESS.rglob("*"), key=Path.as_posix):
        if path.suffix in (".yaml", ".yml", "") and path.is_file():
            text = path.read_text(encoding="utf-8", errors="replace")
            keys = dict(re.findall(r"""^"?(task|group|tag)"?: *["']?([^\s"']*)""", text, re.MULTILINE))
            if path.suffix == ".yaml" and keys.get("task") and "group" not in keys:
                tasks.setdefault(keys["task"], path)
            if keys.keys() - {"task"}:
                words.update(re.findall(r"""[^\s"',\[\]]+""", text))
    return tasks, words


@cache
def _harness_index() -> dict[str, Any]:
    note("Indexing lm-evaluation-harness's groups")
    return lm_eval.tasks.TaskManager().task_index


def _harness_tasks(name: str) -> Iterator[tuple[str, Path]]:
    """The task of that name, or the members of that group or tag."""
    if name.startswith(("bbh/", "bbh_mc_")):
        raise UserError(f"--tasks: '{name}' is a subtask; write --tasks bbh and name it in --bbh-subtasks")
    tasks, words = _skim_harness()
    if name in tasks:
        yield name, tasks[name]
        return
    if name not in words or name not in _harness_index():
        nearest = difflib.get_close_matches(name.lower(), TASKS, 1, 0.7) or difflib.get_close_matches(name, tasks, 1)
        hint = f"did you mean '{nearest[0]}'? " if nearest else ""
        raise UserError(f"--tasks: unknown task '{name}'; {hint}Give {', '.join(TASKS)}, or a harness task")
    entry = _harness_index()[name]
    if entry.kind.name not in ("GROUP", "TAG"):
        yield name, entry.yaml_path
        return
    for member in sorted(entry.tags) if entry.kind.name == "TAG" else entry.cfg["task"]:
        if not isinstance(member, str):
            raise UserError(f"--tasks: the group '{name}' redefines its members; name the tasks themselves")
        yield from _harness_tasks(member)


def _load(path: Path) -> dict[str, Any]:
    try:
        return load_yaml(path)
    except Exception as error:  # a task file runs Python of its own
        raise UserError(f"{path}: cannot be loaded as a harness task ({one_line(error)})") from error


def _own_name(path: Path) -> str:
    name = _load(path).get("task")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name) or name in (*GROUPS, VALIDATION, "bbh"):
        raise UserError(f"{path}: 'task' must be one name of letters, digits and _, and not that of a group")
    return name


def _checked(name: str, config: dict[str, Any]) -> Definition:
    if config.get("output_type") != "multiple_choice":
        raise UserError(f"{name}: its output_type is not multiple_choice, the only kind that Looped scores")
    if special := [key for key in ("class", "process_results", "doc_to_image", "doc_to_audio") if config.get(key)]:
        raise UserError(f"{name}: sets '{special[0]}', which Looped cannot follow; run lm-eval on a `looped export`")
    if not (config.get("test_split") or config.get("validation_split")):
        raise UserError(f"{name}: has neither a test_split nor a validation_split; add one")
    if config.get("num_fewshot"):
        warn(f"{name}: is defined as {config['num_fewshot']}-shot, and is scored zero-shot")
    return Definition(name, config)


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


Row = dict[str, Any]

_JSON_TYPES: dict[Any, str] = {str: "text in quotes", int: "a whole number", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Split:
    source: str
    places: list[str]  # where each row is, for messages
    rows: list[Row]

    @property
    def sha256(self) -> str:
        return sha256_json(self.rows)

    def as_dataset(self) -> datasets.Dataset:
        columns = {}
        for key in dict.fromkeys(key for row in self.rows for key in row):
            try:
                columns[key] = pa.array([row.get(key) for row in self.rows])
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                raise UserError(f"{self.source}: column '{key}' must hold one type ({one_line(error)})") from error
        return datasets.Dataset(pa.table(columns), fingerprint="rows")


def task_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.jsonl"


def check_files(definitions: Sequence[Definition], folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder; `looped fetch-tasks` makes one for --task-data")
    if missing := [f"{task.name}.jsonl" for task in definitions if not task_file(folder, task.name).is_file()]:
        raise UserError(f"{folder}: lacks {some_of(missing)}; run `looped fetch-tasks`, or choose tasks with --tasks")
    for definition in definitions:
        _check_origin(definition, folder)


def read_split(definition: Definition, folder: Path | None) -> Split:
    split = _from_hub(definition) if folder is None else _from_file(task_file(folder, definition.name))
    if not split.rows:
        raise UserError(f"{split.source}: has no rows")
    for place, row in zip(split.places, split.rows, strict=True):
        _check_row(row, place, definition.name)
    return split


def fetch_tasks(definitions: Sequence[Definition], folder: Path) -> None:
    """Files already there are kept, so an interrupted fetch continues and a snapshot never changes."""
    for definition in definitions:
        path = task_file(folder, definition.name)
        if path.is_file():
            _check_origin(definition, folder)
            note(f"{path}: already there")
            continue
        rows = read_split(definition, None).rows
        write_json(_origin_file(path), _origin(definition))
        write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
        note(f"{path}: {len(rows):,} rows")


def _origin(definition: Definition) -> dict[str, Any]:
    origin = {key: definition.config.get(key) for key in ("dataset_path", "dataset_name", "dataset_kwargs")}
    return json.loads(json.dumps(origin | {"split": definition.split}, default=str))


def _origin_file(rows: Path) -> Path:
    return rows.with_name(f"{rows.stem}.source.json")


def _check_origin(definition: Definition, folder: Path) -> None:
    """Files go by the task's name, which another task file may share. One that was not fetched is taken on trust."""
    path = task_file(folder, definition.name)
    record = _origin_file(path)
    if definition.config.get("dataset_path") and record.is_file() and read_json(record) != _origin(definition):
        raise UserError(
            f"{path}: was fetched from another source than the task {definition.name} now names (see {record.name}); "
            "delete both files, rename the task, or use another folder"
        )


@contextmanager
def without_progress_bars() -> Iterator[None]:
    were_on = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            datasets.enable_progress_bars()


def _check_row(row: Row, place: str, task: str) -> None:
    for column, kind in COLUMNS.get(task.partition("/")[0], {}).items():
        value = row.get(column)
        if _has_null(value):
            raise UserError(f"{place}: column '{column}' is missing or null, and {task} needs it")
        if not isinstance(value, kind):
            wanted = " or ".join(_JSON_TYPES[each] for each in get_args(kind) or [kind])
            raise UserError(f"{place}: column '{column}' must be {wanted}, not {json.dumps(value)[:40]}")


def _has_null(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_null, value.values() if isinstance(value, dict) else value))
    return value is None


def _from_file(path: Path) -> Split:
    split = Split(str(path), [], [])
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        # Files that were joined keep their byte-order marks.
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        place = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{place}: not valid JSON ({error.msg}); write one object on each line") from error
        if not isinstance(row, dict):
            raise UserError(f"{place}: not a JSON object; write one on each line")
        split.places.append(place)
        split.rows.append(row)
    return split


def _from_hub(definition: Definition) -> Split:
    config = definition.config
    source = f"{config.get('dataset_path')} ({definition.name})"
    options = {key: value for key, value in (config.get("dataset_kwargs") or {}).items() if key != "trust_remote_code"}
    metadata = config.get("metadata") or {}
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # telemetry
    try:
        with without_progress_bars():
            if callable(config.get("custom_dataset")):
                splits = config["custom_dataset"](**metadata, **options)
            else:
                splits = datasets.load_dataset(config["dataset_path"], config.get("dataset_name"), **options)
            dataset = splits[definition.split]
            if metadata.get("process_on_fetch"):
                dataset = config["process_docs"](dataset)
    except Exception as error:  # the Hub's client, Arrow and datasets each raise their own
        raise UserError(
            f"{source}: cannot be loaded ({one_line(error)}); "
            "without internet, give --task-data a folder that `looped fetch-tasks` made elsewhere"
        ) from error
    # Through JSON, so that the Hub and a snapshot of it give the same rows.
    rows = json.loads(json.dumps(dataset.to_list(), default=str))
    return Split(source, [f"{source}, row {index}" for index in range(len(rows))], rows)
