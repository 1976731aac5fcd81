"""The rules of CONTRIBUTING.md."""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from pipeline.runtime.provenance import PACKAGES, SOURCE

LAYERS = [
    {"looped_common"},
    {"data_prep", "pipeline.model", "pipeline.runtime"},
    {"pipeline.inference"},
    {"pipeline.generate"},
    {"pipeline.train", "pipeline.evaluate", "pipeline.analyze", "pipeline.convert"},
    {"pipeline.report", "pipeline.tracking", "pipeline.extend"},
    {"pipeline.execute"},
    {"pipeline.study"},
    {"pipeline.cli"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def part_of(module):
    return next((part for part in LEVELS if f"{module}.".startswith(f"{part}.")), None)


def source_modules():
    for path in (path for package in PACKAGES for path in (SOURCE / package).rglob("*.py")):
        yield ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"), path


def imported_by(path):
    """Every name that a file imports, wherever in it the import stands: type-only and late ones too."""
    package = ".".join(path.parent.relative_to(SOURCE).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def imports():
    """(importing part, imported name)."""
    for module, path in source_modules():
        if module not in ("pipeline", "pipeline.__main__"):
            assert part_of(module), f"{module} is in no layer"
            yield from ((part_of(module), name) for name in imported_by(path))


def test_no_imports_form_a_circle():
    modules = dict(source_modules())
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported_by(path)} & set(modules)
        for module, path in modules.items()
    }
    assert "pipeline.model.config" in graph["pipeline.model.block"]
    TopologicalSorter(graph).prepare()  # its error names the circle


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
    declared = {each.removesuffix("_python") for each in declared}
    declared -= {"backports.zstd", "lz4"}  # fsspec imports these codecs
    assert {module.partition(".")[0] for _, module in imports()} - {*sys.stdlib_module_names, *PACKAGES} == declared


@pytest.mark.parametrize("arguments", [["--help"], ["data", "prepare", "--help"], ["status", "nowhere"]])
def test_the_command_starts_without_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", *arguments]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "mlflow"}


def test_every_benchmark_finds_what_it_imports():
    modules = [f"benchmarks.{path.stem}" for path in SOURCE.glob("benchmarks/*.py")]
    subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], cwd=SOURCE, check=True)
