import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pipeline.evaluate import TASKS
from pipeline.report.comparisons import halves
from tests.report.simulated import ALL_TASKS, Simulated, write_study

TEXT = np.random.default_rng(0).normal(3, 0.5, 200)  # sequences differ far more than models do
WOBBLE = np.resize([0.01, -0.01], 200)


def at_horizon(name, baseline, shifts, wobble=WOBBLE):
    losses = {(seed, 2): TEXT + shift + wobble for seed, shift in enumerate(shifts)}
    return Simulated(name, baseline, seeds=tuple(range(len(shifts))), loops=(2,), sequences=200, losses=losses)


def test_verdicts(tmp_path, report):
    cases = {
        "better": [-0.050, -0.051, -0.049],
        "worse": [0.050, 0.051, 0.049],
        "within seed noise": [-0.10, 0.04, -0.03],
        "within noise": [0.0002, 0.0002, 0.0002],
        "better (one seed)": [-0.005],
        "not finite": [np.inf],
    }
    arms = [at_horizon("base", None, [0, 0, 0], 0), *(at_horizon(name, "base", each) for name, each in cases.items())]
    made = report(write_study(tmp_path, arms))
    assert {row["arm"]: row["verdict"] for row in made.rows("validation_loss_differences")} == {v: v for v in cases}

    small = made.row("validation_loss_differences", arm="better (one seed)")
    expected = stats.ttest_rel(TEXT - 0.005 + WOBBLE, TEXT).confidence_interval()
    assert (small["items_low"], small["items_high"]) == pytest.approx(expected, abs=2e-4)
    noisy = made.row("validation_loss_differences", arm="within seed noise")
    assert (noisy["seeds_agreeing"], noisy["seeds_paired"]) == (2, 3)
    spread = made.row("validation_loss", arm="within seed noise")
    assert (spread["at_K"], spread["at_K_seed_sd"]) == pytest.approx((TEXT.mean() - 0.03, 0.07))
    assert "leave out the variance between training seeds" in made.page
    assert "leave out the variance between training seeds" in made.text("validation_loss_differences.tex")
    assert "not finite gave values that are not finite at r = 2." in made.page


def test_arms_meet_at_equal_executed_depth(tmp_path, report):
    def arm(name, baseline, layout, depths):
        losses = {(42, loops): TEXT + len(name) * depth for loops, depth in enumerate(depths, 1)}
        return Simulated(name, baseline, layout, sequences=200, losses=losses)

    arms = [
        arm("a", None, "3x2", range(3, 19, 3)),
        arm("bb", "a", "1+2x2+1", range(4, 15, 2)),
        arm("ccc", "a", "6x1", [6]),
        arm("dddd", "a", "7x1", [7]),
    ]
    made = report(write_study(tmp_path, arms))
    found = [(row["arm"], row["loops"], row["depth"], row["difference"]) for row in made.rows("all_differences")]
    assert found == [("bb", 2, 6, 6), ("bb", 5, 12, 12), ("ccc", 1, 6, 12), ("dddd", None, None, None)]
    assert "dddd is not compared with a: they were evaluated at no common executed depth" in made.page


def test_overall_is_the_papers_mean_of_the_items_on_disk(tmp_path, report):
    common = {"tasks": ALL_TASKS, "items": 200, "loops": (2,), "seeds": (1, 2), "seed_noise": 0}
    study = write_study(tmp_path, [Simulated("base", **common), Simulated("new", "base", edge=0.3, **common)])
    row = report(study).row("overall_differences")

    frames = [pd.read_parquet(member.run.evaluation / "items.parquet") for member in study.members]
    change = 100 * (frames[2].score + frames[3].score - frames[0].score - frames[1].score).astype(float) / 2
    by_task = change.groupby(frames[0].task)
    weights = pd.Series({task: 1 / 11 if task in TASKS else 1 / 22 for task in ALL_TASKS})
    mean, error = (weights * by_task.mean()).sum(), np.sqrt((weights**2 * by_task.var() / 200).sum())
    assert row["difference"] == pytest.approx(mean)
    bounds = (mean - 1.96 * error, mean + 1.96 * error)
    assert (row["items_low"], row["items_high"]) == pytest.approx(bounds, abs=0.2 * error)
    assert mean > 0 and row["verdict"] in ("better", "within seed noise")


def test_the_best_loop_count_is_not_flattered_by_its_choice(tmp_path, report):
    """All twelve loop counts are equally good, so the lowest of their losses would be 1.6 standard errors too low."""
    random, count = np.random.default_rng(0), 12
    arms = [
        Simulated(
            f"arm{at}",
            layout="1x4",
            sequences=100,
            steps=1,
            losses={(42, r): random.normal(3, 1, 100) for r in range(1, 13)},
        )
        for at in range(count)
    ]
    rows = report(write_study(tmp_path, arms)).rows("validation_loss_best_loops")
    assert np.mean([row["value"] for row in rows]) == pytest.approx(3, abs=0.1)
    choosing, scoring = halves("validation", 100)
    assert sorted([*choosing, *scoring]) == list(range(100))
    for arm, row in zip(arms, rows, strict=True):
        assert row["loops"] == min(range(1, 13), key=lambda loops: arm.losses[42, loops][choosing].mean())
        assert row["value"] == pytest.approx(arm.losses[42, row["loops"]][scoring].mean())


def test_a_real_gain_beyond_k_is_found(tmp_path, report):
    arm = Simulated("deep", tasks=ALL_TASKS, items=200, drift=-0.3, loops=(1, 2, 6))
    made = report(write_study(tmp_path, [arm]))
    for measure in ("validation_loss", "overall"):
        row = made.row(f"{measure}_best_loops")
        assert (row["loops"], row["depth"], row["verdict"]) == (6, 12, "better (one seed)")


@pytest.mark.parametrize(
    ("change", "refused", "reason"),
    [
        ({"task_data": "other"}, "overall", "other task data"),
        ({"prompts": "other"}, "overall", "other prompts"),
        ({"items": 20}, "overall", "another limit (20 items against 40"),
        ({"tasks": ALL_TASKS[:-1]}, "overall", "another choice of tasks (bbh/hyperbaton)"),
        ({"data": "other"}, "validation_loss", "other validation data"),
        ({"sequences": 12}, "validation_loss", "another limit (12 sequences against 30)"),
    ],
)
def test_unlike_measurements_are_never_compared_silently(tmp_path, report, change, refused, reason):
    common = {"tasks": ALL_TASKS, "loops": (2,)}
    made = report(write_study(tmp_path, [Simulated("base", **common), Simulated("odd", "base", **common | change)]))
    for measure in ("overall", "validation_loss"):
        row = made.row("all_differences", measure=measure)
        assert (row["difference"] is None) == (reason in row["verdict"]) == (measure == refused)
        assert [row["arm"] for row in made.rows(measure)] == ["base", "odd †" if measure == refused else "odd"]
    assert reason in made.text(f"{refused}.md") and reason in made.text(f"{refused}.tex")
    assert made.row("all_scores", arm="odd", measure=refused)["comparable"] == 0
    assert "odd is not compared with base on" in made.page


def test_published_scores_stand_only_beside_the_papers_own_arms(tmp_path, report):
    def arm(name, model=(), optim=(), **changes):
        model = {"history": "channel", "time": "loop_gate", **dict(model)}
        settings = {"model": model, "optim": {"lr": 1.801e-3, **dict(optim)}}
        full = {"tasks": ALL_TASKS, "loops": (21,), "steps": 4578, "seq_len": 2048, "settings": settings}
        return Simulated(name, layout="4x7", **full | changes)

    arms = [
        arm("paper"),
        arm("narrow", {"hidden_size": 512}),
        arm("window", {"history_window": 3}),
        arm("short", steps=400),
        arm("adamw", optim={"name": "adamw"}),
    ]
    made = report(write_study(tmp_path, arms))
    rows = made.rows("published")
    assert [(row["arm"], row["measure"], row["depth"], row["published"]) for row in rows] == [
        ("paper", "Overall", 56, 37.49),
        ("paper", "Overall", 84, 37.30),
        ("paper", "Knowledge", 84, 56.32),
    ]
    assert rows[0]["ours"] is None
    assert rows[1]["ours"] == made.row("all_scores", arm="paper", measure="overall")["value"]
    assert "They were not measured here" in made.text("published.tex")
