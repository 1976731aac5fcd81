"""tests/cluster tunes a study on a real Slurm."""

import json
import math
from pathlib import Path

import pandas as pd
import pytest
import torch.nn.functional as F

from pipeline import load_model, run_study
from pipeline.execute.jobs import Submission
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.arms import load_study
from pipeline.study.pending import PendingWork
from pipeline.study.tuning import beyond_the_edge
from pipeline.train.reference import read_split
from tests.commands import looped

FOLDER = Path("runs/studies/mine")
SMALL = {"model.layout": "1x2", "train.allow_repeats": True}


def losses(run, sequences):
    logits = load_model(run.path)(sequences).logits[:, :-1]
    return F.cross_entropy(logits.transpose(1, 2), sequences[:, 1:], reduction="none").mean(1).detach()


def test_a_tuned_study_names_its_planted_winner(write_study, trained, capsys):
    arms = [SMALL | {"name": "starved", "train.steps": 2}, SMALL | {"name": "planted", "train.steps": 30}]
    rates = [1e-4, 1e-2, 1e30]
    write_study(arms=arms, seeds=[1, 2, 3], tune={"optim.lr": rates}, evaluate={"tasks": "none", "loops": 2})
    assert looped("study", "mine.yaml") == 0, "a trial that diverges is no failure"
    spent = [(config.train.seed, config.optim.lr) for config in trained]
    assert spent == [(1, rate) for rate in rates] * 2 + [(2, 1e-2)] * 2 + [(3, 1e-2)] * 2

    study, validation = StudyFolder.open(FOLDER), read_split(Path("shards"), "val")
    scores = pd.read_csv(study.report / "all_scores.csv").set_index(["arm", "seed"])
    scored, best = len(validation) * 3 // 4, study.trials[4]
    by_hand = losses(best.run, validation)
    assert best.loss == pytest.approx(by_hand[scored:].mean().item(), abs=1e-5)
    row = scores.loc["planted", 1]
    assert (row.value, row.n) == (pytest.approx(by_hand[:scored].mean().item(), abs=1e-5), scored)
    assert (row.lr, row.tokens, row.run) == (1e-2, 30 * 6 * 16, best.run.path.name)

    (winner,) = pd.read_csv(study.report / "winners.csv").itertuples()
    assert (winner.best, winner.verdict) == ("planted", "winner")
    assert winner.unequal_training == "15.00× the tokens and 15.00× the FLOPs"
    assert list(pd.read_csv(study.report / "tuning.csv").state.fillna("")) == ["", "chosen", "diverged"] * 2
    shown = capsys.readouterr()
    assert "planted is best (winner)" in shown.out and "edge" not in shown.err

    assert looped("study", "mine.yaml", "evaluate.sequences=2") == 0
    assert len(trained) == len(spent) and StudyFolder.open(FOLDER).trials[4].loss == best.loss


def test_equal_arms_give_no_winner_and_a_best_rate_at_the_edge_is_warned_of(write_study, trained, capsys):
    arms = [SMALL | {"name": f"arm{at}", "model.noise_seed": at} for at in range(2)]  # no noise is drawn
    write_study(arms=arms, seeds=[1, 2], tune={"optim.lr": [1e-4, 3e-3]}, evaluate={"tasks": "none", "loops": 2})
    assert looped("study", "mine.yaml", "extend_tuning=0") == 0
    assert list(pd.read_csv(FOLDER / "report/winners.csv").verdict) == ["within noise"]
    warning = "arm0: its best optim.lr, 0.003, is at the edge, the highest tried"
    assert warning in capsys.readouterr().err and warning in (FOLDER / "report/index.html").read_text()


def test_a_list_is_extended_until_its_best_lies_inside_or_the_bound_is_reached(write_study, trained, capsys):
    arm = SMALL | {"train.steps": 20}
    write_study(arms=[arm], seeds=[1, 2], tune={"optim.lr": [1e-5, 1e-4]}, evaluate={"tasks": "none", "loops": 2})
    assert looped("study", "mine.yaml", "extend_tuning=1") == 0
    assert [config.optim.lr for config in trained] == [1e-5, 1e-4, 1e-3, 1e-3] and "edge" in capsys.readouterr().err

    record = json.loads((FOLDER / "study.json").read_text())
    del record["extends_tuning"]  # as a release wrote it
    (FOLDER / "study.json").write_text(json.dumps(record))
    for _ in range(2):
        assert looped("study", "mine.yaml", "tune.optim.lr=[1e-5,1e-4,1e-3]") == 0 and len(trained) == 4
    capsys.readouterr()

    study = run_study("mine.yaml", {"extend_tuning": 9})
    rates, found = zip(*((trial.settings["optim.lr"], trial.loss or math.inf) for trial in study.trials), strict=True)
    assert rates == pytest.approx([1e-5 * 10**power for power in range(len(rates))])
    assert found.index(min(found)) == len(rates) - 2 and "edge" not in capsys.readouterr().err
    assert set(study.scores().lr) == {rates[-2]} and set(study.scores().seed) == {1, 2}


def test_a_value_beyond_the_edge_that_the_data_cannot_give_is_not_tried(write_study, trained, capsys):
    write_study(arms=[{"model.layout": "1x2"}], tune={"train.steps": [1, 30]}, evaluate={"tasks": "none", "loops": 2})
    assert looped("study", "mine.yaml") == 0
    assert [config.train.steps for config in trained] == [1, 30] and "edge" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("values", "losses", "further"),
    [
        ([3e-3, 6e-3, 1.2e-2], [3, 2, 1], [2.4e-2]),
        ([1e-3, 3e-3], [1, math.inf], [0.000333333]),
        ([1, 2, 4], [3, 2, 1], [8]),
        ([1, 2], [1, 2], []),
        ([0, 0.1], [1, 2], []),
        ([0, 0.1], [2, 1], [0.2]),
        ([1.0, 2.0], [1, 1], []),
        ([1.0, 2.0], [math.inf, math.inf], []),
        ([False, True], [2, 1], []),
        (["a", 1], [2, 1], []),
    ],
)
def test_the_value_beyond_an_edge(values, losses, further):
    points = [{"key": value, "other": other} for other in "ab" for value in values]
    found = beyond_the_edge(points, list(zip(points, losses + [loss + 9 for loss in losses], strict=True)), 3)
    assert list(found) == [[{"key": value, "other": other} for other in "ab"] for value in further]


def test_on_slurm_the_job_after_the_trials_submits_those_beyond_and_another_such_job(write_study, trained, monkeypatch):
    write_study(
        arms=[SMALL | {"train.global_batch": 16}],
        seeds=[1, 2],
        tune={"optim.lr": [1e-5, 1e-4]},
        evaluate={"tasks": "none", "loops": 2},
    )
    submitted = []
    monkeypatch.setattr(Submission, "job", lambda _, stage, *__, **keys: submitted.append((stage, keys)) or "1")
    monkeypatch.setattr(Submission, "queued", lambda *_: None)
    run_study("mine.yaml", {"extend_tuning": 0, "seeds": [1], "name": "local"})
    with monkeypatch.context() as patch:  # as if those two trials were still to run
        patch.setattr(RunFolder, "is_finished", lambda _: False)
        assert looped("study", "mine.yaml", "--cluster=example") == 0
    for expected in (["train", "eval", "tune"], ["report"]):  # a trial that then fails is not tried for ever
        submitted.clear()
        assert looped("after-trials", FOLDER.absolute()) == 0
        assert [stage.partition("-")[0] for stage, _ in submitted] == expected
        assert expected == ["report"] or submitted[0][1]["settings"]["optim"]["lr"] == 1e-3


def test_no_seed_is_spent_while_a_trial_is_missing_or_none_worked(write_study, trained, capsys):
    broken = SMALL | {"name": "broken", "tune": {"model.vocab_size": [50, 97]}}
    hopeless = SMALL | {"name": "hopeless", "model.time": "loop_gate", "tune": {"optim.lr": [1e30]}}
    write_study(arms=[broken, hopeless], seeds=[1, 2])
    assert looped("study", "mine.yaml") == 1
    assert "2 of 3 runs could not be done; the first is broken vocab_size=50, seed 1" in capsys.readouterr().err
    assert {config.train.seed for config in trained} == {1}
    assert "Not tuned yet, so missing from the results: broken, hopeless" in (FOLDER / "report/index.html").read_text()


def test_on_slurm_the_trials_come_first_and_one_job_follows_them(write_study, capsys):
    write_study(arms=[{"train.global_batch": 16}], seeds=[1, 2], tune={"optim.lr": [1e-3, 2e-3]})
    assert looped("study", "mine.yaml", "--cluster=example", "--dry-run") == 0
    scripts = capsys.readouterr().out.split("#!")[1:]
    names = [script.split("--job-name=")[1].split()[0] for script in scripts]
    assert [name.partition("-")[0] for name in names] == ["data", "finish", "train", "eval", "train", "eval", "tune"]
    assert f"afterany:{':'.join(names[2:-1])}" in scripts[-1]


def test_the_bill_counts_the_best_trial_once(capsys):
    def bill(*changes):
        assert looped("plan", "allocation", *changes, "--json") == 0
        return json.loads(capsys.readouterr().out)

    plain, tuned = bill(), bill("tune.optim.lr=[1e-3,2e-3,4e-3]", "seeds=[1,2]")
    assert (tuned["runs"], tuned["trials"]) == (5 * 4, 5 * 3)
    assert tuned["gpu_hours"] == pytest.approx(4 * plain["gpu_hours"])
    assert (tuned["most_extra_trials"], plain["most_extra_trials"]) == (5 * 3, 0)
    assert tuned["most_extra_gpu_hours"] == pytest.approx(3 * plain["gpu_hours"])


def test_trials_scored_on_other_data_keep_their_own_scores(write_study):
    write_study(arms=[{}], tune={"optim.lr": [1e-3]})
    changes = [{}, {"evaluate.data": "shards"}, {"evaluate.data": "a"}, {"evaluate.data": "b"}]
    studies = [PendingWork(load_study("mine.yaml", each)) for each in changes]
    for pending in studies:
        pending.list_trials()
    usual, same, *others = (pending.trials[0].requests[0].out for pending in studies)
    assert usual == same and len({usual, *others}) == 3
