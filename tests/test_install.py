"""Looped installed outside the checkout, as a user installs it. Its dependencies are borrowed from this environment."""

import csv
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from data_prep import read_manifest
from pipeline.evaluate import read_scores
from pipeline.runs.finder import find_runs
from pipeline.runs.provenance import SOURCE
from tests.commands import looped

pytestmark = pytest.mark.slow


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, requirement):
    """Returns a function that runs a command in `folder`, with the new environment active."""
    venv = folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv, "install", "--no-deps", "--ignore-installed", requirement)
    # A plain path, so that the .pth file there which points at the checkout is not read.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    variables = {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": "", "HF_HOME": str(folder / ".hub")}

    def installed(*command):
        return run(*command, cwd=folder, env=os.environ | variables)

    assert venv in Path(installed("python", "-c", "import pipeline; print(pipeline.__file__)")).parents
    return installed


def test_a_wheel_runs_the_demo_with_tasks_and_a_second_demo_retrains_nothing(tmp_path, real_data):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, SOURCE)
    installed = install(tmp_path, next(tmp_path.glob("*.whl")))
    smaller = ("train.steps=4", "evaluate.sequences=4", "evaluate.limit=1", "evaluate.loops=[1,4]")
    demo = ("looped", "demo", f"--task-data={real_data}/tasks", "analyze.sequences=2", *smaller)
    shown = installed(*demo)
    assert all(text in shown for text in ("NonLoop", "BaseLoop", "H+LG", "validation_loss.png", "looped ui"))
    runs = find_runs(tmp_path / "runs")
    assert [[attempt.ranks for attempt in each.attempts()] for each in runs] == [[2]] * 3
    assert sum((each.analysis / "interaction.csv").is_file() for each in runs) == 2
    with (runs[0].evaluation / "scores.csv").open() as file:
        assert {"sciq", "hellaswag", "proofwriter", "clutrr", "bbh"} <= {row["task"] for row in csv.DictReader(file)}

    def stamps():
        return {path: path.stat().st_mtime_ns for each in runs for path in each.path.rglob("*") if path.is_file()}

    before = stamps()
    installed(*demo)
    assert stamps() == before
    assert "--nodes=2" in installed("looped", "train", "qwen/4x7", "--cluster=example", "--dry-run")


@pytest.fixture
def texts(tmp_path, real_data):
    (folder := tmp_path / "texts").mkdir()
    documents = pq.read_table(next(real_data.glob("corpus/*.parquet")), columns=["text"])["text"][:100]
    for number, text in enumerate(documents.to_pylist()):
        (folder / f"{number}.txt").write_text(text)
    return folder


def test_a_git_url_runs_the_walkthrough(tmp_path, texts):
    if not (SOURCE / ".git").exists():
        pytest.skip("the source is not a git checkout")
    installed = install(tmp_path, f"git+{SOURCE.as_uri()}")
    shown = []
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", (SOURCE / "docs/walkthrough.md").read_text()):
        if language == "yaml":  # its first line names the file
            (tmp_path / block.split()[1]).write_text(re.sub(r"(steps|sequences): \d+", r"\1: 4", block))
        else:
            shown.append(installed(*{"sh": ("bash", "-ec"), "python": ("python", "-c")}[language], block))

    _, compared, generated, exported = shown
    assert all(text in compared for text in ("Plain", "Looped", "runs/studies/mine/report/index.html"))
    trained, _ = find_runs(tmp_path / "runs")
    assert [score.loops for score in read_scores(trained.evaluation)] == list(range(1, 13))
    assert exported.strip().removeprefix("The") in generated
    assert trained.attempts()[0].code["commit"] == run("git", "rev-parse", "HEAD", cwd=SOURCE).strip()


def test_the_demo_packs_the_text_that_it_is_given(tmp_path, texts, capsys):
    too_long = ("train.steps=100000", "train.allow_repeats=false")  # so that it stops short of training
    assert looped("demo", f"--input={texts}", f"--out={tmp_path / 'demo'}", *too_long) == 1
    assert "100,000 steps need" in capsys.readouterr().err
    assert read_manifest(next(tmp_path.glob("demo/data-*"))).documents.kept == 100
