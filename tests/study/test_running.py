"""A study on this machine. tests/test_install.py runs the demo, and tests/cluster a study on Slurm."""

import os
from types import SimpleNamespace

import pandas as pd
import pytest

from looped_common.lock import WriterLock
from pipeline.cli.main import main
from pipeline.evaluate import read_scores
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.arms import load_study
from pipeline.study.pending import PendingWork
from pipeline.study.running import run_study
from tests.commands import looped, refusal
from tests.shards import make_data
from tests.tiny import WIDTHS


def test_a_failed_arm_stops_nothing_and_only_what_is_missing_is_done_again(
    tmp_path, write_study, without_pictures, capsys
):
    write_study(arms=[{"name": "narrow", "model.vocab_size": 50}, {"name": "good"}])
    assert looped("study", "mine.yaml") == 1
    assert "1 of 2 runs could not be done; the first is narrow" in capsys.readouterr().err
    study = StudyFolder.open(tmp_path / "runs/studies/mine")
    good = study.members[1].run
    assert {score.loops for score in read_scores(good.evaluation)} == set(range(1, 13))
    assert "token ids up to 96" in (study.report / "index.html").read_text()

    scored_at = (good.evaluation / "scores.csv").stat().st_mtime_ns
    assert looped("study", "mine.yaml", "arms=[{}]") == 0
    assert StudyFolder.open(study.path).dropped == [study.members[0].run]
    assert (good.evaluation / "scores.csv").stat().st_mtime_ns == scored_at
    assert looped("study", "mine.yaml", "arms=[{}]", "evaluate.loops=4,20") == 0
    assert {score.loops for score in read_scores(good.evaluation)} == {4, 20}
    assert len(good.attempts()) == 1

    assert looped("study", "mine.yaml", "name=changed", "arms=[{}]", "optim.lr=1", f"run.dir={good.path}") == 1
    changed = tmp_path / "runs/studies/changed/report"
    assert "optim.lr: 0.003 -&gt; 1" in (changed / "index.html").read_text()
    assert not (changed / "validation_loss.csv").exists(), "the old recipe's scores must not stand for the new one"

    (study.report / "index.html").unlink()
    assert looped("report", "mine") == 0
    assert (study.report / "index.html").is_file()


def test_a_mistake_in_a_late_stage_shows_before_anything_is_trained(tmp_path, write_study, capsys):
    write_study(arms=[{}, {"train.global_batch": 5}])
    assert "5 sequences cannot be divided" in refusal(capsys, "study", "mine.yaml", "--nproc=2")
    assert "did you mean 'loops'" in refusal(capsys, "study", "mine.yaml", "evaluate.lops=3")
    assert "sequences" in refusal(capsys, "study", "mine.yaml", "analyze.sequences=0")
    assert "fetch-tasks" in refusal(capsys, "study", "mine.yaml", "evaluate.tasks=sciq", "evaluate.task_data=nowhere")
    assert not (tmp_path / "shards").exists()


def test_nproc_bounds_the_gpus_that_evaluate(write_study, in_this_process, without_pictures, monkeypatch):
    """Eight GPUs are pretended, and the ranks that would start on them are counted."""
    write_study(arms=[{}])
    started = []
    monkeypatch.setattr("pipeline.study.stages.process_count", lambda _: 8)
    monkeypatch.setattr("pipeline.study.stages.launch", lambda *_, **__: SimpleNamespace(outcome="finished"))
    monkeypatch.setattr("pipeline.study.stages.run_on_ranks", lambda ranks, _: started.append(ranks))
    run_study(load_study("mine.yaml"), nproc=2)
    assert started == [2]


def test_the_hint_names_the_program_as_it_was_started(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("pipeline.tracking.try_sync", lambda _: None)
    StudyFolder(tmp_path / "runs/studies/new", "new", []).write()
    monkeypatch.setattr("sys.argv", [".venv/bin/looped", "report"])
    with pytest.raises(SystemExit):
        main()
    assert "MLflow: .venv/bin/looped ui" in capsys.readouterr().out


def test_studies_that_share_a_run_keep_their_own_scores(tmp_path, write_study, trained):
    def launch(name, loops, sequences):
        changes = [f"name={name}", f"evaluate.loops={loops}", f"analyze={{sequences: {sequences}}}"]
        assert looped("study", "mine.yaml", *changes) == 0

    def reported(name):
        assert looped("report", name) == 0
        return set(pd.read_csv(f"runs/studies/{name}/report/all_scores.csv").loops)

    def results():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/qwen-*/*/*.json")}

    write_study(arms=[{"model.layout": "1x2"}])
    launch("first", "1,2", 2)
    before = results()
    launch("alike", "1,2", 2)
    assert results() == before
    launch("second", "2,3", 3)
    both = results()
    assert before.items() < both.items() and len(both) == len(before) + 2
    launch("first", "1,2", 2)
    launch("second", "2,3", 3)
    assert results() == both

    launch("first", "2,4", 2)
    assert [reported(name) for name in ("first", "alike", "second")] == [{2, 4}, {1, 2}, {2, 3}]
    assert len(trained) == 1


def test_studies_that_wait_for_one_run_have_a_folder_each(write_study):
    """As on Slurm, where neither has scores when the other is submitted."""
    write_study(arms=[{}])
    folders = []
    for name, loops in (("first", 1), ("alike", 1), ("second", 2)):
        pending = PendingWork(load_study("mine.yaml", {"name": name, "evaluate.loops": loops}))
        pending.list_members()
        pending.record().write()
        folders.append(pending.members[0].requests[0].out)
    assert folders[0] == folders[1] != folders[2]


def test_a_second_launch_says_who_holds_the_study_and_changes_nothing(tmp_path, write_study, capsys):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    write_study(arms=[{"train.global_batch": 16}])
    with WriterLock(StudyFolder(tmp_path / "runs/studies/mine", "mine", []).lock):
        before = files()
        for where in ([], ["--cluster=example"]):
            assert f"is in use by process {os.getpid()}" in refusal(capsys, "study", "mine.yaml", *where)
        assert files() == before


def test_the_whole_paper_at_a_tiny_size(tmp_path, write_study, trained):
    write_study(arms=[{}])
    changes = [f"model.{key}={value}" for key, value in WIDTHS.items()]
    changes += [f"data.path={make_data(tmp_path / 'own')}", "train.steps=1", "train.global_batch=2"]
    changes += ["evaluate.tasks=none", "evaluate.sequences=8", "evaluate.loops=2,4,7", "analyze=false"]
    assert looped("study", "paper", *changes) == 0
    study = StudyFolder.open(tmp_path / "runs/studies/paper")
    assert len(trained) == len({member.run for member in study.members}) == 70

    page = (study.report / "index.html").read_text()
    assert len(study.questions) == 8 and all(f"<h2>{question.title}</h2>" in page for question in study.questions)
    for name, baseline in (("time", "qwen-28x1"), ("history", None)):
        arms = pd.read_csv(study.report / f"{name}_arms.csv", keep_default_na=False).set_index("arm")
        assert list(arms.index) == [arm.name for arm in load_study(name).arms]
        assert arms.baseline["qwen-4x7"] == (baseline or "")
    published = pd.read_csv(study.report / "history_published.csv").set_index(["arm", "measure"])
    row = published.loc["qwen-4x7-h-dense4", "Overall"]
    assert (row.published, row.ours_differs_in) == (30.38, "widths, sequence length, tokens")
