"""A study on this machine. tests/test_install.py runs the demo, and tests/cluster a study on Slurm."""

import json
from types import SimpleNamespace

import pytest

from pipeline.cli.main import main
from pipeline.evaluate import read_scores
from pipeline.execute.launch import Placement
from pipeline.runs.study_folder import StudyFolder
from pipeline.study.arms import load_study
from pipeline.study.running import run_study
from tests.commands import looped, refusal
from tests.shards import make_data, tiny_run


def write_study(folder, **content):
    make_data(folder)
    recipe = {"input": "text.jsonl", "tokenizer": "tokenizer.json", "seq_len": 16, "val_fraction": 0.1}
    study = {"base": tiny_run("shards") | {"data.recipe": recipe}, "evaluate": {"tasks": "none"}, "analyze": False}
    (folder / "mine.yaml").write_text(json.dumps(study | content))


def test_a_failed_arm_stops_nothing_and_only_what_is_missing_is_done_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, arms=[{"name": "narrow", "model.vocab_size": 50}, {"name": "good"}])
    assert looped("study", "mine.yaml") == 1
    assert "1 of 2 runs could not be done; the first is narrow" in capsys.readouterr().err
    study = StudyFolder.open(tmp_path / "runs/studies/mine")
    good = study.members[1].run
    assert {score.loops for score in read_scores(good.evaluation)} == set(range(1, 13))
    assert "token ids up to 96" in (study.report / "index.html").read_text()

    scored_at = (good.evaluation / "scores.csv").stat().st_mtime_ns
    assert looped("study", "mine.yaml", "name=another", "arms=[{}]") == 0
    assert (good.evaluation / "scores.csv").stat().st_mtime_ns == scored_at
    assert looped("study", "mine.yaml", "arms=[{}]", "evaluate.loops=4,20") == 0
    assert {score.loops for score in read_scores(good.evaluation)} == {4, 20}
    assert len(good.attempts()) == 1

    assert looped("study", "mine.yaml", "name=changed", "arms=[{}]", "optim.lr=1", f"run.dir={good.path}") == 1
    changed = tmp_path / "runs/studies/changed/report"
    assert "optim.lr: 0.003 -&gt; 1" in (changed / "index.html").read_text()
    assert not (changed / "validation_loss.png").exists(), "the old recipe's scores must not stand for the new one"

    (study.report / "index.html").unlink()
    assert looped("report", "mine") == 0
    assert (study.report / "index.html").is_file()


def test_a_mistake_in_a_late_stage_shows_before_anything_is_trained(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, arms=[{}, {"train.global_batch": 5}])
    assert "5 sequences cannot be divided" in refusal(capsys, "study", "mine.yaml", "--nproc=2")
    assert "did you mean 'loops'" in refusal(capsys, "study", "mine.yaml", "evaluate.lops=3")
    assert "sequences" in refusal(capsys, "study", "mine.yaml", "analyze.sequences=0")
    assert "fetch-tasks" in refusal(capsys, "study", "mine.yaml", "evaluate.tasks=sciq", "evaluate.task_data=nowhere")
    assert not (tmp_path / "shards").exists()


def test_nproc_bounds_the_gpus_that_evaluate(tmp_path, monkeypatch):
    """Eight GPUs are pretended, and the ranks that would start on them are counted."""
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, arms=[{}])
    started = []
    monkeypatch.setattr("pipeline.study.running.process_count", lambda _: 8)
    monkeypatch.setattr("pipeline.study.running.launch", lambda *_: SimpleNamespace(outcome="finished"))
    monkeypatch.setattr("pipeline.study.running.run_on_ranks", lambda ranks, _: started.append(ranks))
    run_study(load_study("mine.yaml"), Placement(2))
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
