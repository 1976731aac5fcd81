"""What to evaluate, and whether a folder already holds the answer."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

import data_prep
from data_prep.manifest import MANIFEST
from looped_common import limits
from looped_common.errors import UserError, suggest
from looped_common.files import read_text, sha256_json
from looped_common.settings import as_text, parse_numbers
from pipeline.evaluate.catalog import BBH_DEFAULT, BBH_MULTIPLE_CHOICE, DEFINITIONS, GROUPS, TASKS, TEXT
from pipeline.runtime.requests import ModelRequest, count_scored
from pipeline.runtime.results import Result, Status
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import CHECKPOINT_SCORES
from pipeline.runtime.weights import CONFIG, TOKENIZER, content_hash

if TYPE_CHECKING:
    from pipeline.evaluate.lookup import Definition

# The model's own bound, which cannot be imported without torch.
MAX_LOOPS = 1024
FEWSHOT_SEED = 1234  # the harness's
EXIT_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)


class EvalRequest(ModelRequest):
    """The options of `looped eval`, which docs/evaluation.md describes. A list may be given as comma-separated text."""

    loops: tuple[int, ...] | None = None
    tasks: tuple[str, ...] | None = None
    task_data: Path | None = None
    limit: int | None = Field(None, ge=1)
    sequences: int | None = Field(None, ge=1)
    share: float = Field(1, gt=0, le=1)  # of each source's validation sequences; a tuned study keeps the rest back
    bbh_subtasks: tuple[str, ...] = BBH_DEFAULT
    headline: Literal["auto", "acc", "acc_norm"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    batch_tokens: int | None = Field(None, ge=1)
    num_fewshot: int | None = Field(None, ge=0, le=limits.SHOTS)
    fewshot_seed: int = FEWSHOT_SEED
    chat: bool = False
    system: str | None = None
    text: tuple[str, ...] = ()
    text_column: str = "text"
    text_encoding: str | None = None
    checkpoints: bool = False
    exit_thresholds: tuple[Annotated[float, Field(ge=0, le=1)], ...] | None = Field(None, max_length=MAX_LOOPS)
    kv_budget: tuple[int, ...] | None = None
    exit_min_loops: int | None = Field(None, ge=2, le=MAX_LOOPS)
    exit_kl: tuple[Annotated[float, Field(ge=0, allow_inf_nan=False)], ...] | None = Field(None, max_length=MAX_LOOPS)
    force: bool = False

    @field_validator("task_data")
    @classmethod
    def _expand_task_data(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    @field_validator("text", mode="before")
    @classmethod
    def _accept_paths(cls, value: Any) -> Any:
        return tuple(map(str, value if isinstance(value, list | tuple) else [] if value is None else [value]))

    @field_validator("loops", "kv_budget", mode="before")
    @classmethod
    def _parse_loops(cls, value: Any) -> Any:
        return None if value is None else tuple(sorted(set(parse_numbers(as_text(value), lowest=1, highest=MAX_LOOPS))))

    @field_validator("exit_thresholds", "exit_kl", mode="before")
    @classmethod
    def _split_thresholds(cls, value: Any) -> Any:
        return None if value is None else () if as_text(value) in ("none", "") else tuple(as_text(value).split(","))

    @field_validator("exit_thresholds", "exit_kl")
    @classmethod
    def _sort_thresholds(cls, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        return values and tuple(sorted(set(values)))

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

    @model_validator(mode="after")
    def _check_system(self) -> Self:
        if self.system is not None and not self.chat:
            raise ValueError("system is a conversation's first message, so it needs chat")
        return self

    @property
    def task_names(self) -> tuple[str, ...]:
        """The harness's tasks. `data` or `text` alone asks for none."""
        if self.tasks is None:
            return () if (self.sources or self.text) and self.task_data is None else TASKS
        members = GROUPS | {"all": TASKS}
        return tuple(dict.fromkeys(task for name in self.tasks for task in members.get(name, [name])))

    def arguments(self) -> list[str]:
        """This request as the arguments of `looped`."""
        return [*self._arguments("eval", ["text"]), *(f"--text={pattern}" for pattern in self.text)]

    @property
    def result(self) -> Result:
        return Result(self.out, "evaluation")

    def status(self) -> Status:
        """Whether `out` holds the finished answer to this request. Data on the Hub is taken to be unchanged."""
        try:
            found = [Status("missing")] if self.force else list(map(_status, split_by_checkpoint(self)))
        except (UserError, OSError, KeyError):
            return Status("missing")  # running the evaluation again will show what is wrong
        return Status("missing") if found[-1].holds and not all(each.holds for each in found) else found[-1]


def split_by_checkpoint(request: EvalRequest) -> list[EvalRequest]:
    """One request for each model to score. The last writes to `request.out`, and is of the run's newest weights."""
    if not request.checkpoints:
        return [request]
    run = RunFolder(request.model.resolve().parent if request.model.name == "model" else request.model)
    if not run.exists():
        raise UserError(f"{request.model}: is not a run's folder, which --checkpoints needs")
    steps = [step for step in run.checkpoint_steps() if step < run.info()["steps"] or not run.is_finished()]
    if not steps and not run.is_finished():
        raise UserError(f"{run.path}: has no checkpoint yet")
    places = [(path, request.out / "checkpoints" / path.name) for path in map(run.checkpoint, steps)]
    earlier = [request.model_copy(update={"model": path, "out": out, "checkpoints": False}) for path, out in places]
    return [*earlier, request.model_copy(update={"model": run.model if run.is_finished() else earlier[-1].model})]


def read_documents(request: EvalRequest) -> tuple[list[str], bool]:
    """The documents that `--text` scores, and whether the limit left any out."""
    texts, documents, size = data_prep.read_texts(request.text, request.text_column, request.text_encoding), [], 0
    for text in islice(texts, request.limit):
        documents.append(text)
        if (size := size + len(text)) > limits.SCORED_TEXT:
            raise UserError(f"--text: has over {limits.SCORED_TEXT:,} characters; give fewer files, or --limit")
    if not documents:
        raise UserError(f"--text: there is no text in {', '.join(request.text)}")
    return documents, next(texts, None) is not None


def is_up_to_date(request: EvalRequest) -> bool:
    return request.status().holds


def _status(request: EvalRequest) -> Status:
    result, model = request.result, request.model_folder
    if not result.exists() or (request.checkpoints and CHECKPOINT_SCORES not in result.record["files"]):
        return Status("missing")
    from pipeline.inference.migrations import with_overlap_checked  # these bring torch
    from pipeline.inference.probe import probe_scoring

    record = result.record
    expected: dict[str, Any] = {"code": probe_scoring()}
    # The model's other files may have been deleted along with its weights.
    if model_hashes := hash_model(model) if (model / CONFIG).is_file() else record["model_hashes"]:
        expected["inputs_sha256"] = hash_inputs(request, model_hashes, record["shots"])
    else:
        expected |= _recorded_inputs(request, record)
    if request.text:
        hashes = expected.get("task_hashes", record["task_hashes"])
        expected["task_hashes"] = hashes | {TEXT: sha256_json(read_documents(request)[0])}
    if record.get("ignored_shots") and not set(request.task_names) <= set(TASKS):
        expected["shots"] = {definition.name: definition.shots for definition in _definitions(request)}
    return with_overlap_checked(result.answers(model, **expected), record, request)


def _recorded_inputs(request: EvalRequest, record: Mapping[str, Any]) -> dict[str, Any]:
    """What the record must say, field by field. It is for one that kept no `model_hashes`, of a deleted model."""
    from pipeline.inference.depths import default_loop_counts
    from pipeline.inference.heldout import HeldOut
    from pipeline.model import Layout

    most, masked = request.sequences or request.limit, request.masks_documents(record["lineage"])
    heldout = HeldOut.open(request.sources, masked, most, request.share)
    definitions = _definitions(request) if request.task_names else []
    expected: dict[str, object] = {
        "loops": list(request.loops or default_loop_counts(Layout.parse(record["layout"]))),
        "limit": request.limit,
        "headline": request.headline,
        "chat": request.chat,
        "system": request.system,
        "shots": {definition.name: definition.shots for definition in definitions},
        "sequences": len(heldout) or None,
        "data_fingerprint": heldout.fingerprint if len(heldout) else None,
        "mask_documents": masked and bool(len(heldout)),
    }
    expected |= {"kv_budgets": list(request.kv_budget or ()), "kl_thresholds": list(request.exit_kl or ())}
    expected["exit_min_loops"] = request.exit_min_loops
    if definitions and request.task_data:
        from pipeline.evaluate.sources import read_split

        rows = {each.name: read_split(each, each.split, request.task_data).sha256 for each in definitions}
        expected["task_hashes"] = record["task_hashes"] | rows
    return expected


def _definitions(request: EvalRequest) -> list["Definition"]:
    from pipeline.evaluate.lookup import find_definitions  # lm_eval takes seconds to import

    return find_definitions(request.task_names, request.bbh_subtasks, request.num_fewshot)


def hash_model(model: Path) -> list[str]:
    return [content_hash(model / CONFIG), content_hash(model / TOKENIZER)]


def hash_inputs(request: EvalRequest, model_hashes: list[str], shots: Mapping[str, int]) -> str:
    """All that decides the results, but for the weights and the text. Files count by content, so folders may move."""
    files = [data / MANIFEST for data in request.sources]
    settings = request.model_dump(include={"loops", "limit", "sequences", "headline", "precision"})
    settings |= request.model_dump(
        include={"exit_thresholds", "mask_documents", "kv_budget", "exit_kl", "exit_min_loops"}, exclude_none=True
    )
    if len(request.sources) > 1:
        settings["mix"] = [[data.name, weight] for data, weight in request.sources.items()]
    if request.share < 1:
        sizes = (data_prep.read_manifest(data).sequences("val") for data in request.sources)
        counts = [count_scored(size, request.sequences or request.limit, request.share) for size in sizes]
        settings["sequences"] = counts[0] if len(counts) == 1 else counts
    if request.text:
        settings[TEXT] = True
    if request.task_names:
        settings |= {"tasks": request.task_names, "bbh": request.bbh_subtasks, "lm_eval": version("lm-eval")}
        settings |= request.model_dump(include={"num_fewshot", "fewshot_seed", "chat", "system"}, exclude_defaults=True)
        files += sorted(path for path in DEFINITIONS.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
        files += task_files(request, shots)
    return sha256_json([settings, [*model_hashes, *map(content_hash, files)]])


def task_files(request: EvalRequest, shots: Mapping[str, int]) -> list[Path]:
    """The user's definitions, and the rows in `task_data`."""
    files = _with_references([Path(name) for name in request.task_names if name.endswith(".yaml")])
    if request.task_data is not None:
        files += [request.task_data / f"{task}.jsonl" for task in shots]
        examples = (request.task_data / f"{task}.fewshot.jsonl" for task, count in shots.items() if count)
        files += filter(Path.is_file, examples)
    return files


def _with_references(definitions: list[Path]) -> list[Path]:
    """A user's task files, the files that they include, and the Python beside them that they name."""
    files = [path.resolve() for path in definitions]
    for path in files:  # the list grows as references are found
        text = "" if path.suffix == ".py" else read_text(path)
        names = re.findall(r"""\binclude"?: *["']?([^\s"']+)""", text)
        names += [f"{module.replace('.', '/')}.py" for module in re.findall(r"!function +(\S+)\.\w+", text)]
        found = dict.fromkeys((path.parent / name).resolve() for name in names)
        files += [other for other in found if other.is_file() and other not in files]
    return files
