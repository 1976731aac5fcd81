import shutil
from dataclasses import replace

import pytest
from rich.console import Console

from looped_common.errors import UserError
from looped_common.files import read_json, write_json
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.study_folder import Member, StudyFolder
from pipeline.study.report import summary_table, write_report
from tests.report.simulated import Simulated, write_evaluation, write_study, write_training


def printed(study):
    console = Console(width=80, record=True, quiet=False)
    console.print(summary_table(study))
    return console.export_text()


def test_every_arm_stays_in_the_report_with_its_reason(tmp_path, report):
    names = ("recoded", "retrained", "unscored", "damaged", "pruned", "erred", "reseeded")
    study = write_study(tmp_path, [Simulated("base"), *(Simulated(name, "base") for name in names)])
    runs = {member.arm: member.run for member in study.members}
    (runs["retrained"].model / "model.safetensors").write_text("new weights")
    write_json(record := runs["recoded"].evaluation / "evaluation.json", read_json(record) | {"changed_code": "abc"})
    shutil.rmtree(runs["unscored"].evaluation)
    (runs["damaged"].evaluation / "validation.parquet").write_text("cut short")
    shutil.rmtree(runs["pruned"].model)
    study.members[-2] = replace(study.members[-2], error="the analysis overflowed")
    study.members[-1] = replace(study.members[-1], seed=7)
    for name, outcome, reason in (("diverged", "diverged", "the gradient was not finite"), ("killed", None, "")):
        write_training(run := RunFolder(tmp_path / name), Simulated(name), 42, outcome, reason, steps_done=5)
        study.members.append(Member(name, "base", 42, run))
    study.members.append(Member("refused", "base", 42, RunFolder(tmp_path / "none"), f"{tmp_path}/web: no such data"))

    made = report(study)
    expected = {
        "recoded": ("stale", "under other code", "missing"),
        "retrained": ("stale", "other weights", "missing"),
        "unscored": ("not evaluated", "no scores yet", "missing"),
        "damaged": ("unreadable", "evaluation cannot be read", "missing"),
        "pruned": ("weights gone", "have been deleted", "used"),
        "erred": ("error", "the analysis overflowed", "used"),
        "reseeded": ("stale", "a run of seed 42", "missing"),
        "diverged": ("diverged", "at step 5 of 20: the gradient was not finite", "missing"),
        "killed": ("killed", "at step 5 of 20", "missing"),
        "refused": ("not started", "no such data", "missing"),
    }
    assert [row["arm"] for row in made.rows("problems")] == list(expected)
    for name, (state, reason, scores) in expected.items():
        row = made.row("problems", arm=name)
        assert (row["state"], row["scores"]) == (state, scores)
        assert reason in row["reason"] and reason in made.page
    assert {row["arm"] for row in made.rows("all_scores")} == {"base", "pruned", "erred"}
    assert len(made.rows("validation_loss")) == len(made.rows("arms")) == len(study.members)
    for name in ("validation_loss.tex", "validation_loss_differences.tex"):
        assert "scores may date from earlier settings: erred" in made.text(name)
    assert "refused, seed 42: not started:" in printed(study)
    assert not [path for path in made.folder.iterdir() if str(tmp_path).encode() in path.read_bytes()]


def test_a_verdict_says_that_a_seed_diverged_in_every_format(tmp_path, report):
    study = write_study(tmp_path, [Simulated("base"), Simulated("lucky", "base")])
    write_training(run := RunFolder(tmp_path / "lost"), Simulated("lucky"), 7, "diverged", "NaN", steps_done=5)
    study.members.append(Member("lucky", "base", 7, run))
    made = report(study)
    for suffix in ("csv", "md", "tex"):
        assert "lucky: only 1 of 2 seeds count (the rest: diverged)" in made.text(f"verdicts.{suffix}")


@pytest.mark.parametrize(
    ("change", "reason"), [({"data": "other"}, "other validation data"), ({"loops": (2,)}, "other loop counts")]
)
def test_a_seed_measured_otherwise_stays_out_of_the_mean(tmp_path, report, change, reason):
    arm = Simulated("arm", seeds=(1, 2, 3))
    study = write_study(tmp_path, [arm])
    write_evaluation(study.members[0].run, replace(arm, **change), 1)
    made = report(study)
    assert {row["seed"] for row in made.rows("all_scores")} == {2, 3}
    assert reason in made.row("problems", seed=1)["reason"]


def test_a_study_that_has_not_begun(tmp_path):
    members = [Member(name, base, 42, RunFolder(tmp_path / name)) for name, base in (("a", None), ("b", "a"))]
    study = StudyFolder(tmp_path, "early", members)
    assert "No arm has scores yet" in write_report(study).read_text(encoding="utf-8")
    assert "b, seed 42: not started" in printed(study)


def test_an_unwritable_folder_is_a_clear_error(tmp_path):
    (tmp_path / "report").write_text("a file")
    with pytest.raises(UserError, match="report: cannot be written"):
        write_report(StudyFolder(tmp_path, "early", [Member("a", None, 42, RunFolder(tmp_path / "a"))]))


def test_a_new_report_removes_the_old_ones_leftovers_and_nothing_else(tmp_path, report):
    study = write_study(tmp_path, [Simulated("a"), Simulated("b", "a")])
    assert report(study).rows("verdicts")
    (study.report / "notes.md").write_text("mine")
    report(replace(study, members=study.members[:1]))
    assert not list(study.report.glob("*differences*")) and (study.report / "notes.md").is_file()


def test_the_terminal_shows_each_arm_below_at_and_beyond_k(tmp_path):
    losses = {(42, loops): [loops + 0.25] * 30 for loops in range(1, 13)}
    arms = [
        Simulated("[red]looped", layout="1x4", losses=losses),
        Simulated("sparse", layout="1x4", losses=losses, loops=(4, 9)),
    ]
    lines = [line.split() for line in printed(write_study(tmp_path, arms)).splitlines()]
    assert ["[red]looped", "4", "1", "2.2500", "4.2500", "8.2500", "12.2500"] in lines
    assert lines[lines.index(["sparse", "4", "1", "4.2500", "9.2500"]) + 1] == ["(r=9)"]
