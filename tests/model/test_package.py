"""The model package stands alone, and its manual is true."""

import ast
import re
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pipeline.model
from pipeline import ModelConfig
from tests.commands import looped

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


def test_the_manuals_plugin_passes_its_check_and_its_study_is_sound(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = MANUAL.with_name("plugins.md").read_text(encoding="utf-8")
    for text, name in re.findall(r"(?s)```\w+\n(# (idea\.\w+)\n.*?)```", page):
        Path(name).write_text(text)
    assert looped(*shlex.split(re.search("looped (check .*)", page)[1]), "model.layout=1x3") == 0
    assert looped("plan", "idea.yaml") == 0
    assert "It starts as BaseLoop" in (printed := capsys.readouterr().out) and re.search(r"Gated.* 4,096", printed)
