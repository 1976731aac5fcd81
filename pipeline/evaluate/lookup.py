"""From the names that a user gives to task definitions in lm-evaluation-harness's format."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks._yaml_loader import load_yaml

from looped_common.errors import UserError
from looped_common.progress import note, warn
from pipeline.evaluate.catalog import GROUPS, HARNESS_FILES, TASKS, VALIDATION
from pipeline.evaluate.record import DEFINITIONS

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
