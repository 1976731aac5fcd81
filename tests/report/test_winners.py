"""The summary, whose verdicts are corrected for their number."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from pipeline.model.cost import Cost, skeleton
from pipeline.report.arms import Arm
from pipeline.report.chapters import chapters
from pipeline.report.measures import LOSS
from pipeline.report.runs import Evaluation, Run, Sample, Training
from pipeline.runtime.scores import Score
from pipeline.runtime.study_folder import Member, StudyFolder
from tests.report.simulated import Simulated, config_of, write_study

CONFIG = config_of(Simulated("any"), 42)
TRAINING = Training(CONFIG, CONFIG.experiment(), 1000, 16, Cost.of(skeleton(CONFIG.model), 16), 10**9, frozenset())


def made_up_arms(random, arms, seeds, edge=0.0):
    """In memory, at K and 3K. Seeds move the loss far more than sequences do, which is where false wins come from."""
    found = []
    for index in range(arms):
        runs = []
        for seed in range(seeds):
            losses = 3 - edge * (index == 0) + random.normal(0, 0.02, 2) + random.normal(0, 0.005, (12, 2))
            scores = [
                Score("validation", loops, 2 * loops, "loss", loss, 12, None, None, "", "validation", True, False)
                for loops, loss in zip((2, 6), losses.mean(0), strict=True)
            ]
            basis = frozenset([Sample("validation", "data", 12, "loss", 0, None, False, "code")])
            evaluation = Evaluation(
                {"groups": {}}, [2, 6], {"validation": scores}, {"validation": basis}, {"validation": losses}, [], []
            )
            runs.append(Run(Member(str(index), None, seed, None), TRAINING, evaluation))
        found.append(Arm(str(index), "0" if index else None, index, runs))
    return found


def names_a_winner(arms):
    (chapter,) = chapters(StudyFolder(None, "any", []), arms)
    return any(ranking.verdict == "winner" for ranking in chapter.rankings)


def finds_a_difference(arms):
    """Without the correction, and with it."""
    (chapter,) = chapters(StudyFolder(None, "any", []), arms)
    found = [difference for each in chapter.comparisons[LOSS] for difference in each.differences.values()]
    return any(replace(each, among=1).outcome for each in found), any(each.outcome for each in found)


def could_be_one_in_twenty(outcomes):
    return stats.binomtest(sum(outcomes), len(outcomes), 0.05, "greater").pvalue > 0.05


@pytest.mark.parametrize(("arms", "seeds", "studies"), [(2, 2, 2000), (2, 5, 1000), (6, 3, 150), (4, 1, 40)])
def test_among_equal_arms_at_most_one_study_in_twenty_names_a_winner(arms, seeds, studies):
    random = np.random.default_rng(0)
    assert could_be_one_in_twenty([names_a_winner(made_up_arms(random, arms, seeds)) for _ in range(studies)])


def test_a_clear_winner_is_named():
    random = np.random.default_rng(0)
    assert np.mean([names_a_winner(made_up_arms(random, 5, 3, edge=0.2)) for _ in range(30)]) > 0.9


def test_twenty_verdicts_are_wrong_together_at_most_one_time_in_twenty():
    random = np.random.default_rng(0)
    plain, corrected = zip(*(finds_a_difference(made_up_arms(random, 11, 3)) for _ in range(80)), strict=True)
    assert np.mean(plain) > 0.3 and could_be_one_in_twenty(corrected)


def test_a_comparison_has_one_verdict_wherever_it_appears(tmp_path, report):
    text = np.random.default_rng(0).normal(3, 0.5, 30)

    def arm(name, baseline, shifts):
        losses = {(seed, 2): text + shift for seed, shift in enumerate(shifts)}
        return Simulated(name, baseline, seeds=(0, 1, 2), loops=(2,), losses=losses)

    shifts = [-0.07, -0.10, -0.13]
    assert 0.025 < stats.ttest_1samp(shifts, 0).pvalue < 0.05
    arms = [arm("base", None, [0] * 3), arm("narrowly", "base", shifts), arm("same", "base", [0] * 3)]
    arms.append(arm("far ahead", "base", [-1] * 3))
    made = report(study := write_study(tmp_path, arms))
    summary, verdict = made.row("verdicts", arm="narrowly"), "within seed noise"
    assert summary["validation_loss_at_K_verdict"] == verdict
    rows = [made.row(name, arm="narrowly") for name in ("validation_loss_differences", "all_differences")]
    for row in (*rows, study.differences().iloc[0]):
        assert (row["verdict"], row["corrected_for"]) == (verdict, 3) and row["seeds_high"] < 0
    assert made.row("winners")["verdict"] == "winner"
    assert made.row("verdicts", arm="far ahead")["validation_loss_at_K_verdict"] == "better"


def test_the_best_arm_is_named_though_another_beats_its_own_baseline(tmp_path, report):
    arms = [
        Simulated("NonLoop", layout="4x1", edge=0.3),
        Simulated("Base", "NonLoop"),
        Simulated("H", "Base", edge=0.1),
    ]
    made = report(write_study(tmp_path, arms))
    found = [(row["at"], row["best"], row["runner_up"], row["verdict"]) for row in made.rows("winners")]
    assert found == [("K", "NonLoop", "H", "no winner yet"), ("3K", "H", "Base", "no winner yet")]
    assert "with one seed it may be seed noise" in made.page and "NonLoop at K is better still" in made.page


def test_the_best_must_beat_every_arm_and_only_comparable_ones_are_ranked(tmp_path, report):
    same = {"seeds": (1, 2, 3), "loops": (2,)}
    arms = [Simulated("best", edge=0.5, **same), Simulated("second", "best", edge=0.4, **same)]
    arms += [Simulated("erratic", "best", seed_noise=0.5, edge=-0.4, **same)]
    arms += [Simulated("odd", "best", edge=2, data="other", **same)]
    made = report(write_study(tmp_path, arms))
    assert (
        made.row("winners", best="best", runner_up="second", not_clearly_beaten="erratic")["verdict"]
        == "within seed noise"
    )
    assert "Its lead over erratic is within seed noise. Not ranked: odd." in made.page


def test_a_verdict_says_beside_it_that_training_was_unequal(tmp_path, report):
    arms = [Simulated("base"), Simulated("fair", "base"), Simulated("longer", "base", steps=30)]
    made = report(write_study(tmp_path, [*arms, Simulated("deeper", "base", "2x4")]))
    layer, head = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 48 + 32 * 16, 32 * 97
    expected = {
        "fair": None,
        "longer": "1.50× the tokens and 1.50× the FLOPs",
        "deeper": f"{(8 * layer + head) / (4 * layer + head):.2f}× the FLOPs",
    }
    for table in ("verdicts", "validation_loss_differences", "all_differences"):
        assert {row["arm"]: row["unequal_training"] for row in made.rows(table)} == expected
    for table in ("validation_loss", "all_scores"):
        row = made.rows(table, arm="base")[0]
        assert (row["lr"], row["tokens"], row["run"]) == (1e-3, 20 * 1280 * 16, "0-42")
        assert row["training_flops"] == 6 * (4 * layer + head) * row["tokens"]
