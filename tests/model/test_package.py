"""The model package stands alone, and its manual is true."""

import ast
import importlib
import re
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import pipeline.model
from pipeline import ModelConfig

PACKAGE = Path(pipeline.model.__file__).parent
MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


def python_blocks(heading):
    section = MANUAL.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def test_it_imports_only_torch_and_safetensors():
    imported = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add("." * node.level + (node.module or ""))
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "safetensors"}


def test_the_manual_lists_every_key():
    listed = re.findall(r"^\| `(\w+)`", MANUAL.read_text(encoding="utf-8"), re.MULTILINE)
    assert {field.name for field in fields(ModelConfig)} <= set(listed)


def test_the_manuals_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(python_blocks("Python")), names)
    assert names["logits"].shape == (2, 16, 1000)
    assert names["by_loops"][21].equal(names["logits"])


def test_the_manuals_new_scheme_works(tmp_path, monkeypatch):
    """Follows the manual's steps in a copy of the package."""
    scheme, test = python_blocks("Adding a scheme")
    copy = shutil.copytree(PACKAGE, tmp_path / "extended_model", ignore=shutil.ignore_patterns("__pycache__"))
    with (copy / "conditioning.py").open("a", encoding="utf-8") as file:
        file.write(f"\n\n{scheme}")
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    exec(test.replace("from pipeline import", "from extended_model import"), names)
    names["test_gated_initial"](tmp_path)

    model = names["load_model"](tmp_path)
    flops = importlib.import_module("extended_model.cost").forward_flops_per_token
    assert model.initial.hidden_matrices() == [model.initial.gate]
    with_scheme, model.initial = flops(model, 16), None
    assert with_scheme - flops(model, 16) == 2 * model.layout.loops * model.config.hidden_size**2
