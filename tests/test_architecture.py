"""The rules of docs/architecture.md."""

import ast
import re
import subprocess
import sys
import tomllib

import pytest

from pipeline.runtime.provenance import PACKAGES, SOURCE

LAYERS = [
    {"looped_common"},
    {"data_prep", "pipeline.model"},
    {"pipeline.runtime"},
    {"pipeline.train", "pipeline.evaluate", "pipeline.analyze", "pipeline.serve", "pipeline.tracking"},
    {"pipeline.study"},
    {"pipeline.cli"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def part_of(module):
    return next((part for part in LEVELS if f"{module}.".startswith(f"{part}.")), None)


def imports():
    """(importing part, imported module) for every absolute import, wherever in a file it stands."""
    for path in (path for package in PACKAGES for path in (SOURCE / package).rglob("*.py")):
        module = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
        if module in ("pipeline.__init__", "pipeline.__main__"):
            continue
        assert part_of(module), f"{module} is in no layer"
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part_of(module), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((part_of(module), f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_run_one_way():
    pairs = {(part, part_of(module)) for part, module in imports() if part_of(module) not in (None, part)}
    assert ("pipeline.study", "pipeline.train") in pairs
    assert not {(part, imported) for part, imported in pairs if LEVELS[imported] >= LEVELS[part]}


@pytest.mark.parametrize(("library", "owner"), [("mlflow", "pipeline.tracking"), ("deepspeed", "pipeline.train")])
def test_a_library_has_one_owner(library, owner):
    assert {part for part, module in imports() if module.partition(".")[0] == library} == {owner}


def test_every_library_is_a_declared_dependency():
    requirements = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {re.split("[<>=]", each)[0].replace("-", "_").replace("pyyaml", "yaml") for each in requirements}
    assert {module.partition(".")[0] for _, module in imports()} - {*sys.stdlib_module_names, *PACKAGES} == declared


@pytest.mark.parametrize("arguments", [["--help"], ["data", "prepare", "--help"], ["status", "nowhere"]])
def test_the_command_starts_without_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", *arguments]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "mlflow"}
