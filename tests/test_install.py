"""Looped installed outside the checkout, as a user installs it. Its dependencies are borrowed from this environment."""

import csv
import os
import re
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from data_prep import read_manifest
from pipeline.evaluate import read_scores
from pipeline.runtime.finder import find_runs
from pipeline.runtime.provenance import SOURCE
from pipeline.runtime.study_folder import StudyFolder
from tests.commands import looped

pytestmark = pytest.mark.slow


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, requirement):
    """Returns a function that runs a command with the new environment active."""
    venv = folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv, "install", "--no-deps", "--ignore-installed", requirement)
    # A plain path, so that the .pth file there which points at the checkout is not read.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    variables = {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": "", "HF_HOME": str(folder / ".hub")}

    def installed(*command, cwd=folder):
        return run(*command, cwd=cwd, env=os.environ | variables)

    assert venv in Path(installed("python", "-c", "import pipeline; print(pipeline.__file__)")).parents
    return installed


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder := tmp_path_factory.mktemp("wheel"), SOURCE)
    return install(folder, next(folder.glob("*.whl")))


@pytest.fixture
def installed(wheel, tmp_path):
    return partial(wheel, cwd=tmp_path)


def stamps(runs):
    return {path: path.stat().st_mtime_ns for each in runs for path in each.path.rglob("*") if path.is_file()}


def test_a_wheel_runs_the_demo_with_tasks_and_a_second_demo_retrains_nothing(installed, tmp_path, real_data):
    smaller = ("train.steps=4", "evaluate.sequences=4", "evaluate.limit=1", "evaluate.loops=[1,4]")
    smaller += ("depth.train.steps=4", "depth.evaluate.limit=4")
    demo = ("looped", "demo", f"--task-data={real_data}/tasks", "analyze.sequences=2", *smaller)
    shown = installed(*demo)
    assert all(text in shown for text in ("NonLoop", "BaseLoop", "H+LG", "validation_loss.png", "looped ui"))
    assert "chain_depth.png" in shown and " ".join(shown.split()).endswith("% with 12.")
    runs = [member.run for member in StudyFolder.open(tmp_path / "runs/demo/studies/demo").members]
    assert [[attempt.ranks for attempt in each.attempts()] for each in runs] == [[2]] * 3
    assert sum((each.analysis / "interaction.csv").is_file() for each in runs) == 2
    with (runs[0].evaluation / "scores.csv").open() as file:
        assert {"sciq", "hellaswag", "proofwriter", "clutrr", "bbh"} <= {row["task"] for row in csv.DictReader(file)}

    before = stamps(runs := find_runs(tmp_path / "runs"))
    installed(*demo)
    assert stamps(runs) == before
    assert "--nodes=2" in installed("looped", "train", "qwen/4x7", "--cluster=example", "--dry-run")


IDEA = """
from pipeline.extend import INITIAL, InitialScheme

@INITIAL.add("blend")
class Blend(InitialScheme):
    def forward(self, hidden, anchor):
        return 0.9 * hidden + 0.1 * anchor
"""
STUDY = """
plugins: [idea.py]
base:
  model: {family: qwen, layout: 1x2, hidden_size: 16, intermediate_size: 32, head_dim: 8, vocab_size: 32}
  model.num_attention_heads: 2
  model.num_key_value_heads: 1
  data: {path: chain, recipe: {generator: {name: chain, items: 400, test_items: 4}}}
  train: {steps: 4, global_batch: 8}
arms: [{name: BaseLoop}, {name: Mine, model.initial: blend}]
evaluate: {tasks: none, loops: 1-3}
analyze: false
"""


def test_a_plugin_and_a_study_give_a_report_and_an_edit_retrains_only_its_arm(installed, tmp_path):
    def study(idea):
        (tmp_path / "idea.py").write_text(idea)
        installed("looped", "study", "mine.yaml", "--nproc=2")
        folder = StudyFolder.open(tmp_path / "runs/studies/mine")
        assert "Mine" in (folder.report / "index.html").read_text()
        return [member.run for member in folder.members]

    def losses(folder):
        return [score.value for score in read_scores(folder) if score.task == "validation"]

    (tmp_path / "mine.yaml").write_text(STUDY)
    baseline, earlier = study(IDEA)
    before = stamps([baseline, earlier])
    same, edited = study(IDEA.replace("0.9 * hidden", "0.1 * hidden"))
    assert same == baseline and edited != earlier and stamps([baseline, earlier]) == before
    assert [[attempt.ranks for attempt in each.attempts()] for each in (baseline, earlier, edited)] == [[2]] * 3

    installed("looped", "eval", earlier.path, "--data=chain", "--loops=1-3", "--out=again", "--trust-code")
    assert losses(tmp_path / "again") == pytest.approx(losses(earlier.evaluation), abs=1e-6)
    assert losses(tmp_path / "again") != pytest.approx(losses(edited.evaluation), abs=1e-4)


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
