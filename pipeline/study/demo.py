"""The demo: text from this machine, a small tokenizer, and the study in configs/studies/demo.yaml."""

import ast
import json
import pydoc_data.topics
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from data_prep.tokenizer import train_tokenizer
from looped_common.files import sha256_json, write_text
from looped_common.progress import note
from looped_common.settings import CONFIGS, Tree
from pipeline.execute.launch import Placement
from pipeline.runs.study_folder import StudyFolder
from pipeline.study.arms import load_study
from pipeline.study.running import run_study

_TASK_ITEMS = 16
_NOT_DOCUMENTATION = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings"}


def run_demo(inputs: Sequence[str], task_data: Path | None, out: Path, overrides: Tree) -> StudyFolder:
    patterns = [str(Path(pattern).expanduser().absolute()) for pattern in inputs]
    # Other text gets other data, and with it other runs.
    name = f"data-{sha256_json(patterns)[:8]}" if patterns else "data"
    text, tokenizer = out / "text" / "python-docs.jsonl", out / "text" / f"{name}-tokenizer.json"
    changes: Tree = {
        "run.root": str(out),
        "data": {"path": str(out / name), "recipe": {"input": patterns or [str(text)], "tokenizer": str(tokenizer)}},
    }
    if task_data:
        changes["evaluate"] = {"tasks": "all", "task_data": str(task_data), "limit": _TASK_ITEMS}
    study = load_study(CONFIGS / "studies" / "demo.yaml", changes | overrides)

    if not patterns and not text.is_file():
        note("Collecting Python's documentation strings")
        write_text(text, "".join(json.dumps({"text": each}) + "\n" for each in _python_documentation()))
    if not tokenizer.is_file():
        note("Training a tokenizer")
        train_tokenizer(patterns or [text], study.arms[0].config.model.vocab_size, tokenizer)
    return run_study(study, Placement(1 if torch.cuda.device_count() == 1 else 2))


def _python_documentation() -> Iterator[str]:
    """The language reference, and the docstrings of each class and module of the standard library."""
    yield from pydoc_data.topics.topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    folders = [path for path in library.iterdir() if path.is_dir() and path.name not in _NOT_DOCUMENTATION]
    for path in sorted([*library.glob("*.py"), *(path for folder in folders for path in folder.glob("*.py"))]):
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(path.read_bytes())
        owners: list[ast.Module | ast.ClassDef] = [module, *(n for n in module.body if isinstance(n, ast.ClassDef))]
        for owner in owners:
            functions = [node for node in owner.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
            if text := "\n\n".join(filter(None, [ast.get_docstring(owner), *map(ast.get_docstring, functions)])):
                yield text
