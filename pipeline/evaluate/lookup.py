"""From the names that a user gives to task definitions in lm-evaluation-harness's format."""

import difflib
import glob
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval.tasks
from lm_eval.config.group import GroupConfig
from lm_eval.tasks._yaml_loader import load_yaml

from looped_common.errors import UserError
from pipeline.evaluate.catalog import DEFINITIONS, GROUPS, HARNESS_FILES, TASKS, VALIDATION, Group

Config = dict[str, Any]

_HARNESS = Path(lm_eval.tasks.__file__).parent
_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")  # as a `dataset_path`, these read its `data_files`
_GROUP_KEYS = {field.name for field in fields(GroupConfig)}


@dataclass(frozen=True)
class Definition:
    name: str
    config: Config
    shots: int
    groups: tuple[Group, ...]  # the harness's groups that average it
    is_users: bool = False  # defined in a user's task file

    @property
    def may_change(self) -> bool:
        """Whether the rows come from the user's own files, URLs or code. A data set on the Hub is taken as fixed."""
        source = str(self.config.get("dataset_path"))
        is_own = source in _FILE_FORMATS or Path(source).exists() or callable(self.config.get("custom_dataset"))
        return self.is_users and is_own

    @property
    def data_files(self) -> list[Path]:
        """The local files that the definition names."""
        given = (self.config.get("dataset_kwargs") or {}).get("data_files") if self.may_change else None
        entries = given.values() if isinstance(given, dict) else [given or []]
        names = (name for entry in entries for name in (entry if isinstance(entry, list) else [entry]))
        return list(filter(Path.is_file, (Path(each) for name in names for each in glob.glob(str(name)))))  # noqa: PTH207

    @property
    def split(self) -> str:
        return self.config.get("test_split") or self.config["validation_split"]

    @property
    def shot_split(self) -> str | None:
        """The split that the harness draws shots from. None if the definition itself lists them."""
        settings = self.config.get("fewshot_config") or {}
        named = settings.get("split", self.config.get("fewshot_split"))
        if named or settings.get("samples") is not None:
            return named
        return self.config.get("training_split") or self.config.get("validation_split") or self.split

    @property
    def needed_splits(self) -> list[str]:
        return list(dict.fromkeys([self.split, self.shot_split] if self.shots and self.shot_split else [self.split]))


class _Member(NamedTuple):
    name: str
    path: Path | None  # None for a task that is written out inside its group
    overrides: Config
    groups: tuple[Group, ...] = ()


def find_definitions(names: Sequence[str], bbh_subtasks: Sequence[str], shots: int | None = None) -> list[Definition]:
    """A user's task file replaces a task of the same name, wherever it comes in the list."""
    files = {_own_name(Path(name)): Path(name) for name in names if name.endswith(".yaml")}
    members: list[_Member] = []
    for name in names:
        if name == "bbh":
            for subtask in bbh_subtasks:
                path = files.pop(f"bbh_mc_{subtask}", DEFINITIONS / "bbh" / f"{subtask}.yaml")
                members.append(_Member(f"bbh/{subtask}", path, {}))
        elif not name.endswith(".yaml"):
            members += _expand(name, {}, files)
    members += (member for name in files for member in _expand(name, {}, files))

    by_name = defaultdict(list)
    for member in members:
        by_name[member.name].append(member)
    return [_define(same, shots) for same in by_name.values()]


def _expand(entry: str | Config, overrides: Config, files: Mapping[str, Path]) -> Iterator[_Member]:
    """The tasks that a name, or an entry in a group's list, stands for. A group hands its settings down to them."""
    settings = {"task": entry} if isinstance(entry, str) else entry
    name = settings.get("group") or settings["task"]
    overrides = overrides | {key: value for key, value in settings.items() if key not in _GROUP_KEYS}
    found = files.get(name) or _find(name)
    if found is None and isinstance(entry, str):
        raise _unknown(name)
    if isinstance(found, list):  # a tag
        for task in found:
            yield from _expand(task, overrides, files)
        return
    config = _load(found, with_code=False) if found else settings
    if not isinstance(config.get("task"), list):
        yield _Member(name, found, overrides)
        return
    config = _load(found) if found else settings
    overrides = {key: value for key, value in config.items() if key not in _GROUP_KEYS} | overrides
    means = GroupConfig(name, aggregate_metric_list=config.get("aggregate_metric_list")).aggregate_metric_list
    group = [Group(name, tuple(mean.metric for mean in means), means[0].weight_by_size)] if means else []
    for child in config["task"]:
        for member in _expand(child, overrides, {key: path for key, path in files.items() if key != name}):
            yield member._replace(groups=(*member.groups, *group))


def _find(name: str) -> Path | list[str] | None:
    """The file of a task or a group, or the tasks of a tag."""
    if name in TASKS and name != "bbh":
        return _HARNESS / HARNESS_FILES[name] if name in HARNESS_FILES else DEFINITIONS / f"{name}.yaml"
    indexes = (_index(folder) for folder, words in _words_by_folder().items() if name in words)
    entries = [index[name] for index in indexes if name in index]
    if entries and entries[0].yaml_path is None:
        return sorted({task for entry in entries if entry.yaml_path is None for task in entry.tags})
    return entries[0].yaml_path if entries else None


@cache
def _words_by_folder() -> dict[Path, set[str]]:
    """The possible task, group and tag names in each of the harness's folders.

    TaskManager takes nine times as long over all the folders, so it is given only the folders that mention a name.
    """
    naming = re.compile(r"""^"?(?:task|group|tag)"?:(.*(?:\n[ \t#-].*|\n(?=\n))*)""", re.MULTILINE)
    words = defaultdict(set)
    for path in sorted(_HARNESS.glob("*/**/*"), key=Path.as_posix):
        if path.suffix not in (".py", ".pyc", ".md") and path.is_file():
            values = " ".join(naming.findall(path.read_text(encoding="utf-8", errors="replace")))
            words[_HARNESS / path.parts[len(_HARNESS.parts)]].update(re.findall(r"""[^\s"',\[\]]+""", values))
    return words


@cache
def _index(folder: Path) -> dict[str, Any]:
    return lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False).task_index


def _unknown(name: str) -> UserError:
    if name.startswith(("bbh/", "bbh_mc_")):
        return UserError(f"--tasks: '{name}' is a subtask; write --tasks bbh and name it in --bbh-subtasks")
    known = set().union(*_words_by_folder().values())
    nearest = difflib.get_close_matches(name.lower(), TASKS, 1, 0.7) or difflib.get_close_matches(name, known, 1)
    hint = f"did you mean '{nearest[0]}'? " if nearest else ""
    return UserError(f"--tasks: unknown task '{name}'; {hint}Give {', '.join(TASKS)}, or a harness task")


def _load(path: Path, with_code: bool = True) -> Config:
    try:
        return load_yaml(path, resolve_func=with_code)
    except Exception as error:  # a task file runs Python of its own
        raise UserError(f"{path}: cannot be loaded as a harness task ({explain(error)})") from error


def _own_name(path: Path) -> str:
    config = _load(path, with_code=False)
    name = config.get("group" if isinstance(config.get("task"), list) else "task")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name) or name in (*GROUPS, VALIDATION, "bbh"):
        raise UserError(f"{path}: 'task' must be one name of letters, digits and _, and not that of a group")
    return name


def _define(same: Sequence[_Member], shots: int | None) -> Definition:
    """Merge every mention of one task. A plain mention leaves a group's settings for the task in force."""
    name, path = same[0].name, same[0].path
    overrides, *others = [member.overrides for member in same if member.overrides] or [{}]
    if any(other != overrides for other in others):
        raise UserError(f"--tasks: two groups define {name} differently; score them in separate evaluations")
    # Check before importing the task's Python, which may already download a code evaluator.
    outline = (_load(path, with_code=False) if path else {}) | overrides
    if outline.get("unsafe_code"):
        raise UserError(f"{name}: runs the model's output as code, which Looped refuses; use lm-eval in a sandbox")
    if outline.get("doc_to_image") or outline.get("doc_to_audio"):
        raise UserError(f"{name}: needs images or audio, and the model reads only text")

    config: dict[str, Any] = {"task": name} | (_load(path) if path else {}) | overrides
    if kind := config.get("class"):  # a task class names its data in Python
        source = {"dataset_path": kind.DATASET_PATH, "dataset_name": kind.DATASET_NAME}
        config = source | {"validation_split": "validation", "training_split": "train"} | config
    if not (config.get("test_split") or config.get("validation_split")):
        raise UserError(f"{name}: has neither a test_split nor a validation_split; add one")
    default = config.get("num_fewshot")
    # As in the harness, a task that is defined as zero-shot stays so.
    shots = (default or 0) if shots is None or default == 0 else shots
    groups = tuple(dict.fromkeys(group for member in same for group in member.groups))
    is_shipped = path and (path.is_relative_to(_HARNESS) or path.is_relative_to(DEFINITIONS))
    return Definition(name, config, shots, groups, is_users=not is_shipped or "dataset_kwargs" in overrides)


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
