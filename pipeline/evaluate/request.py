"""What to evaluate, and whether a folder already holds the answer."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from looped_common.errors import UserError, suggest
from looped_common.files import read_text, sha256_file, sha256_json
from looped_common.settings import Settings, as_options, as_text, parse_numbers
from pipeline.evaluate.catalog import BBH_DEFAULT, BBH_MULTIPLE_CHOICE, GROUPS, TASKS
from pipeline.runs.freshness import finished_record, is_of_weights
from pipeline.runs.scores import FORMAT_VERSION, RECORD

# The model's own bound, which cannot be imported without torch.
MAX_LOOPS = 1024


class EvalRequest(Settings):
    """The options of `looped eval`, which docs/evaluation.md describes. A list may be given as comma-separated text."""

    model: Path
    out: Path
    loops: tuple[int, ...] | None = None
    tasks: tuple[str, ...] | None = None
    task_data: Path | None = None
    data: Path | None = None
    limit: int | None = Field(None, ge=1)
    sequences: int | None = Field(None, ge=1)
    bbh_subtasks: tuple[str, ...] = BBH_DEFAULT
    headline: Literal["auto", "acc", "acc_norm"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    batch_tokens: int | None = Field(None, ge=1)

    @field_validator("model", "out", "task_data", "data")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    @field_validator("loops", mode="before")
    @classmethod
    def _parse_loops(cls, value: Any) -> Any:
        return None if value is None else tuple(sorted(set(parse_numbers(as_text(value), lowest=1, highest=MAX_LOOPS))))

    @field_validator("tasks", "bbh_subtasks", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        if value is None:
            return None
        names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
        if not isinstance(names, list | tuple) or not any(names):
            raise ValueError("takes one or more names, separated by commas")
        return tuple(dict.fromkeys(filter(None, names)))

    @field_validator("bbh_subtasks")
    @classmethod
    def _check_subtasks(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in (*BBH_MULTIPLE_CHOICE, "all"):
                raise ValueError(f"'{name}' is not a multiple-choice subtask; {suggest(name, BBH_MULTIPLE_CHOICE)}")
        return tuple(sorted(BBH_MULTIPLE_CHOICE if "all" in names else names))

    @property
    def task_names(self) -> tuple[str, ...]:
        """`data` alone asks for no tasks."""
        if self.tasks is None:
            return () if self.data is not None and self.task_data is None else TASKS
        members = GROUPS | {"all": TASKS}
        return tuple(dict.fromkeys(task for name in self.tasks for task in members.get(name, [name])))

    def arguments(self) -> list[str]:
        """This request as the arguments of `looped`."""
        return ["eval", str(self.model.absolute()), *as_options(self, ["model"])]


DEFINITIONS = Path(__file__).with_name("definitions")


def is_up_to_date(request: EvalRequest) -> bool:
    """Whether `request.out` holds the finished answer to `request`. Data on the Hub is taken to be unchanged."""
    folder = request.model if (request.model / "config.json").is_file() else request.model / "model"
    record = finished_record(request.out / RECORD, FORMAT_VERSION)
    try:
        return (
            record is not None
            and record["inputs_sha256"] == hash_inputs(request, folder, record["tasks"])
            and is_of_weights(record, folder / "model.safetensors")
        )
    except (UserError, OSError, KeyError):
        return False


def hash_inputs(request: EvalRequest, model: Path, tasks: Iterable[str]) -> str:
    """All that decides the results, but for the weights. Files count by content, so folders may move."""
    files = [model / "config.json", model / "tokenizer.json"]
    if request.data is not None:
        files.append(request.data / "manifest.json")
    settings = request.model_dump(include={"loops", "limit", "sequences", "headline", "precision"})
    if request.task_names:
        settings |= {"tasks": request.task_names, "bbh": request.bbh_subtasks, "lm_eval": version("lm-eval")}
        files += sorted(path for path in DEFINITIONS.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
        files += _with_references([Path(name) for name in request.task_names if name.endswith(".yaml")])
        if request.task_data is not None:
            files += [request.task_data / f"{task}.jsonl" for task in tasks]
    return sha256_json([settings, [sha256_file(path) for path in files]])


def _with_references(task_files: list[Path]) -> list[Path]:
    """A user's task files, the files that they include, and the Python beside them that they name."""
    files = [path.resolve() for path in task_files]
    for path in files:  # it grows as references are found
        text = "" if path.suffix == ".py" else read_text(path)
        names = re.findall(r"""\binclude"?: *["']?([^\s"']+)""", text)
        names += [f"{module.replace('.', '/')}.py" for module in re.findall(r"!function +(\S+)\.\w+", text)]
        found = dict.fromkeys((path.parent / name).resolve() for name in names)
        files += [other for other in found if other.is_file() and other not in files]
    return files
