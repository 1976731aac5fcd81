"""Looped installed outside the checkout, as a user installs it. Its dependencies are borrowed from this environment."""

import csv
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from pipeline.runs.finder import find_runs
from pipeline.runs.provenance import SOURCE

pytestmark = pytest.mark.slow


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, requirement):
    """Returns a function that runs the installed `looped` in `folder`."""
    venv = folder / "venv"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--no-deps", requirement)
    # A plain path, so that the .pth file there which points at the checkout is not read.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    home = run(venv / "bin/python", "-c", "import pipeline; print(pipeline.__file__)", cwd=folder)
    assert venv in Path(home).parents
    return lambda *arguments: run(venv / "bin/looped", *arguments, cwd=folder)


def test_a_wheel_runs_the_demo_and_a_second_demo_retrains_nothing(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, SOURCE)
    looped = install(tmp_path, next(tmp_path.glob("*.whl")))
    demo = ("demo", "train.steps=4", "evaluate.sequences=4", "analyze.sequences=2")
    shown = looped(*demo)
    assert all(text in shown for text in ("NonLoop", "BaseLoop", "H+LG", "validation_loss.png", "looped ui"))
    runs = find_runs(tmp_path / "runs")
    assert [[attempt.ranks for attempt in each.attempts()] for each in runs] == [[2]] * 3
    assert sum((each.analysis / "interaction.csv").is_file() for each in runs) == 2

    def stamps():
        return {path: path.stat().st_mtime_ns for each in runs for path in each.path.rglob("*") if path.is_file()}

    before = stamps()
    looped(*demo)
    assert stamps() == before
    assert "--nodes=2" in looped("train", "qwen/4x7", "--cluster=example", "--dry-run")


def test_a_git_url_runs_the_demo_on_real_text_and_tasks(tmp_path, real_data):
    if not (SOURCE / ".git").exists():
        pytest.skip("the source is not a git checkout")
    looped = install(tmp_path, f"git+{SOURCE.as_uri()}")
    smaller = [
        "arms=[{model.layout: 2x2}]",
        "train.steps=4",
        "evaluate.sequences=4",
        "evaluate.limit=2",
        "analyze=false",
    ]
    looped("demo", f"--input={real_data}/corpus/*.parquet", f"--task-data={real_data}/tasks", *smaller)
    (trained,) = find_runs(tmp_path / "runs")
    with (trained.evaluation / "scores.csv").open() as file:
        assert {"sciq", "hellaswag", "proofwriter", "clutrr", "bbh"} <= {row["task"] for row in csv.DictReader(file)}
    assert trained.attempts()[0].code["commit"] == run("git", "rev-parse", "HEAD", cwd=SOURCE).strip()
