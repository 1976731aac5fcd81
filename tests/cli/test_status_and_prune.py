"""`looped status` and `looped prune`, on run folders that are laid out by hand."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest

from looped_common.files import sha256_file, write_json, write_text
from looped_common.lock import WriterLock
from pipeline.execute.jobs import Submission, submit_on_ranks
from pipeline.execute.profile import Profile
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.study_folder import Member, StudyFolder, Trial
from tests.commands import looped, refusal


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_run(name, checkpoints=(), finished=False, parent=None, milestones=()):
    run = RunFolder(Path("runs", name).absolute())
    origin = parent and {"path": str(parent), "run_id": parent.parts[-3], "step": int(parent.name[5:])}
    info = {"id": name, "name": "qwen-2x4", "steps": 900, "recipe": {"train.seed": 7}, "parent": origin}
    run.create(info, {})
    run.write_config({"train": {"milestones": list(milestones)}})
    for step in checkpoints:
        lineage = {"step": step, "skipped_steps": []}
        write_json(run.checkpoint(step) / "config.json", {"lineage": lineage})
        for part in ("model", "optimizer"):
            write_text(run.checkpoint(step) / f"{part}.safetensors", "x" * 500_000)
        sums = {path.name: sha256_file(path) for path in run.checkpoint(step).iterdir()}
        write_json(run.checkpoint(step) / "checkpoint.json", {"format_version": 1, **lineage, "sha256": sums})
    for part in ("config.json", "model.safetensors") if finished else ():
        write_text(run.model / part, (run.checkpoint(checkpoints[-1]) / part).read_text() if checkpoints else "{}")
    return run


def make_study(name, runs, **more):
    members = [Member(run.path.name, None, 42, run) for run in runs]
    (study := StudyFolder(Path("runs/studies", name).absolute(), name, members, **more)).write()
    return study


def shown(capsys, *arguments):
    assert looped(*arguments) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_status_names_arms_and_seeds_and_outlasts_a_damaged_run(capsys):
    trial = Trial("Tuned", None, 3, make_run("trial"), settings={"optim.lr": 0.003})
    make_study("s", [make_run("done", finished=True), RunFolder(Path("runs/later"))], trials=[trial])
    make_run("alone")
    (make_run("damaged").path / "run.json").write_text("{")
    assert shown(capsys, "status")[2:7] == [
        "done done 42 finished",
        "later later 42 not started",
        "trial Tuned lr=0.003 3 not started",
        "alone qwen-2x4 7 not started",
        "damaged unreadable",
    ]


@pytest.mark.parametrize("padding", [0, 3000])
def test_status_reads_only_the_end_of_the_metrics(capsys, padding):
    run = make_run("long")
    records = [{"step": step, "loss": 1 / step, "seconds": 2, "tokens_per_second": 1500} for step in range(1, 801)]
    lines = [json.dumps(record) + " " * padding for record in records]
    (run.path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 801, "lo']))
    assert run.last_metrics(25) == records[-25:] and run.last_metrics(1000) == records
    with patch.object(json, "loads", wraps=json.loads) as loads:
        assert "800/900 0.0013 1.5k 30m 00s none" in shown(capsys, "status")[2]
    assert loads.call_count < 200


def test_prune_deletes_only_what_it_listed_and_only_on_yes(capsys):
    done = make_run("done", [1, 2, 3, 4, 5], finished=True, milestones=[1])
    (done.checkpoint(2) / "keep").touch()
    make_run("fork", [4], parent=done.checkpoint(3))
    make_run("stopped", [1, 2])
    (make_run("newest-is-damaged", [1, 2]).checkpoint(2) / "model.safetensors").write_text("cut")
    (make_run("model-is-damaged", [1], finished=True).model / "model.safetensors").write_text("y" * 500_000)
    live = make_run("live", [1, 2])
    make_run("never-saved")
    (make_run("among-notes").path / "notes.txt").touch()
    dropped = [make_run("dropped", [1]), make_run("dropped-finished", [1], finished=True)]
    dropped += [make_run("dropped-milestone", [1], milestones=[1]), adopted := make_run("adopted", [1])]
    dropped += [parent := make_run("dropped-parent", [1])]
    make_run("child", [2], parent=parent.checkpoint(1))
    make_study("s", [done, make_run("not-yet-saved")], dropped=dropped)
    busy = make_study("busy", [adopted, make_run("awaited", [1, 2], finished=True)])
    spare = [f"runs/done/checkpoints/step-000000{step}" for step in (4, 5)]
    spare += ["runs/dropped", "runs/never-saved"]
    spare += [f"runs/{name}/checkpoints/step-0000001" for name in ("stopped", "dropped-finished")]

    def files():
        return {path for path in Path("runs").rglob("*") if path.is_file() and path.suffix != ".lock"}

    before = files()
    with WriterLock(live.lock), WriterLock(busy.lock):
        listing = shown(capsys, "prune")
        assert {line.split()[0] for line in listing[2:-2]} == set(spare) and files() == before
        assert "1.0 MB" in listing[2] and "5.0 MB" in listing[-1]
        assert len(shown(capsys, "prune", "runs/done")[2:-2]) == 2  # it knows of the fork beside it
        shown(capsys, "prune", "--yes")
        assert files() == {path for path in before if not any(map(path.is_relative_to, spare))}
        assert shown(capsys, "prune") == ["Nothing in runs can go."]


def test_prune_spares_parents_in_a_moved_folder_and_seeds_that_tuning_may_bring_back(capsys):
    done = make_run("done", [1, 2, 3], finished=True)
    make_run("fork", [4], parent=done.checkpoint(1))
    make_study("still-to-fork", [], parents=[done.checkpoint(2)])
    trial = Trial("Tuned", None, 3, make_run("trial"), settings={"optim.lr": 0.003})
    make_study("tuning", [], trials=[trial], dropped=[make_run("second-seed", [1])])
    Path("runs").rename("moved")
    assert [line.split()[0] for line in shown(capsys, "prune", "moved")[2:-2]] == [
        "moved/done/checkpoints/step-0000003"
    ]


def test_prune_spares_what_a_queued_job_will_score(capsys, monkeypatch):
    done, queue = make_run("done", [1, 2], finished=True), {}
    monkeypatch.setattr("shutil.which", str)
    monkeypatch.setattr("pipeline.execute.slurm.queued_job", lambda _: None)
    monkeypatch.setattr("pipeline.execute.slurm.submit", lambda script: queue.update({"1": script.stem}) or "1")
    monkeypatch.setattr("pipeline.execute.slurm.queue", lambda: queue)
    submit_on_ranks(Submission(Profile(), Path("runs")), ["eval", str(done.checkpoint(1))], Path("elsewhere"))
    assert shown(capsys, "prune")[-1] == "Nothing in runs can go."
    queue.clear()
    assert len(shown(capsys, "prune")[2:-2]) == 2


@pytest.mark.parametrize("command", ["status", "prune"])
def test_a_missing_folder_is_named(capsys, command):
    assert "nowhere: no such folder" in refusal(capsys, command, "nowhere")
