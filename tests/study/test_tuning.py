"""tests/cluster tunes a study on a real Slurm."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch.nn.functional as F

from pipeline import load_model
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.arms import load_study
from pipeline.study.pending import PendingWork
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
    assert looped("study", "mine.yaml") == 0
    assert list(pd.read_csv(FOLDER / "report/winners.csv").verdict) == ["within noise"]
    warning = "arm0: its best optim.lr, 0.003, is at the edge, the highest tried"
    assert warning in capsys.readouterr().err and warning in (FOLDER / "report/index.html").read_text()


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


def test_trials_scored_on_other_data_keep_their_own_scores(write_study):
    write_study(arms=[{}], tune={"optim.lr": [1e-3]})
    changes = [{}, {"evaluate.data": "shards"}, {"evaluate.data": "a"}, {"evaluate.data": "b"}]
    studies = [PendingWork(load_study("mine.yaml", each)) for each in changes]
    for pending in studies:
        pending.list_trials()
    usual, same, *others = (pending.trials[0].requests[0].out for pending in studies)
    assert usual == same and len({usual, *others}) == 3
