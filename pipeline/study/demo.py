"""The demo: the study `demo` on text from this machine, and beside it one model of the study `depth`."""

import ast
import json
import os
import pydoc_data.topics
import signal
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import DEVNULL
from tempfile import TemporaryFile
from typing import Any

import torch

from data_prep.tokenizer import train_tokenizer
from looped_common.errors import UserError
from looped_common.files import sha256_json, write_text
from looped_common.processes import die_with_parent
from looped_common.progress import note
from looped_common.settings import CONFIGS, Tree, flatten, merge, read_tree
from pipeline.runtime.provenance import with_our_code
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.arms import load_study
from pipeline.study.running import run_study

_TASK_ITEMS = 16
_DEPTH = "depth"  # overrides under this key go to the study `depth`
_DEPTH_STUDY = CONFIGS / "studies" / "depth.yaml"
_NOT_DOCUMENTATION = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings"}


def run_demo(inputs: Sequence[str], task_data: Path | None, out: Path, overrides: Tree) -> Iterator[StudyFolder]:
    """Run the demo's studies, and yield each as it ends."""
    for_depth = {key: value for key, value in overrides.items() if key.partition(".")[0] == _DEPTH}
    for_text = {key: value for key, value in overrides.items() if key not in for_depth}
    patterns = [str(Path(pattern).expanduser().absolute()) for pattern in inputs]
    # Other input text gets another data folder, and so other runs.
    name = f"data-{sha256_json(patterns)[:8]}" if patterns else "data"
    text, tokenizer = out / "text" / "python-docs.jsonl", out / "text" / f"{name}-tokenizer.json"
    changes: Tree = {
        "run.root": str(out),
        "data": {"path": str(out / name), "recipe": {"input": patterns or [str(text)], "tokenizer": str(tokenizer)}},
    }
    if task_data:
        changes["evaluate"] = {"tasks": "all", "task_data": str(task_data), "limit": _TASK_ITEMS}
    study = load_study(CONFIGS / "studies" / "demo.yaml", changes | for_text)
    depth = _depth_overrides(study.root, merge({_DEPTH: {}}, for_depth)[_DEPTH])

    if not patterns and not text.is_file():
        note("Collecting Python's documentation strings")
        write_text(text, "".join(json.dumps({"text": each}) + "\n" for each in _python_documentation()))
    if not tokenizer.is_file():
        note("Training a tokenizer")
        train_tokenizer(patterns or [text], study.arms[0].config.model.vocab_size, tokenizer)
    with _in_the_background(depth) as log:
        yield run_study(study, nproc=1 if torch.cuda.device_count() == 1 else 2)
    if depth:
        note("".join(log).rstrip())
        yield StudyFolder.open(load_study(_DEPTH_STUDY, depth).folder)


@contextmanager
def _in_the_background(depth: Tree | None) -> Iterator[list[str]]:
    """Run the depth study on one thread beside the block, and wait for it. The list then holds its output."""
    log: list[str] = []
    if not depth:
        yield log
        return
    keys = [f"{key}={json.dumps(value)}" for key, value in depth.items()]
    command = [sys.executable, "-P", "-m", "pipeline", "study", str(_DEPTH_STUDY), "--nproc=1", *keys]
    environment = with_our_code(os.environ | {"OMP_NUM_THREADS": "1"})
    orphaned = partial(die_with_parent, signal.SIGTERM)
    with (
        TemporaryFile("w+", encoding="utf-8") as output,
        subprocess.Popen(command, env=environment, stdout=DEVNULL, stderr=output, preexec_fn=orphaned) as process,
    ):
        try:
            yield log
        except BaseException:
            process.terminate()
            raise
        note("Waiting for the depth model, which has been training meanwhile")
        code = process.wait()
        output.seek(0)
        log += output
    if code:
        raise UserError(f"the depth model could not be done:\n{''.join(log[-10:]).rstrip()}")


def _depth_overrides(root: Path, overrides: Any) -> Tree | None:
    """What leaves the last arm and the first seed of the study `depth`, untuned."""
    if overrides is False:
        return None
    if not isinstance(overrides, dict):
        raise UserError(f"{_DEPTH}: takes false, to leave that model out, or keys such as {_DEPTH}.train.steps=2000")
    whole = read_tree(_DEPTH_STUDY)
    arm = whole["arms"][-1] | {"tune": {}}
    part = {"name": "demo-depth", "arms": [arm], "seeds": whole["seeds"][:1], "baseline": None}
    data = whole["base"]["data"] | {"path": str(root / "chain")}  # a new path alone would drop the recipe
    changes = part | flatten({"run.root": str(root), "data": data}) | flatten(overrides)
    load_study(_DEPTH_STUDY, changes)  # so that a mistake shows now
    return changes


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
