"""evaluation.json: what a finished evaluation was made from. It is written last, so it vouches for the other files."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from looped_common.errors import UserError
from looped_common.files import read_text, sha256_file, sha256_json
from pipeline.evaluate.request import EvalRequest
from pipeline.runs.freshness import finished_record, is_of_weights
from pipeline.runs.scores import FORMAT_VERSION, RECORD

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
