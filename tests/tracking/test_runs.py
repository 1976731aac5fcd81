import json
import shutil
from unittest.mock import Mock

import pytest
import yaml

from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.lock import WriterLock
from pipeline.runtime import run_folder
from pipeline.tracking import sync
from pipeline.tracking.store import find_store
from tests.commands import looped
from tests.tiny import tiny_model
from tests.tracking.folders import (
    evaluate_run,
    evaluated,
    finish,
    finished_run,
    lineage,
    resume,
    start_run,
    take_steps,
    write_study,
)
from tests.tracking.reading import Reader, losses


def test_a_real_score_leads_to_everything_it_came_from(runs, store, data, tmp_path, monkeypatch):
    from pipeline.evaluate import EvalRequest, evaluate

    code, profile = (f"diff --git a/{name} b/{name}\n+é\n" for name in ("pipeline/a.py", "launch/clusters/mine.yaml"))
    # Earlier releases recorded the changes to every file.
    monkeypatch.setattr(run_folder, "code_state", lambda: {"commit": "c0ffee", "diff": profile + code})
    run = finished_run(runs / "arm", data)
    shutil.rmtree(run.model)
    tiny_model().save(run.model, data / "tokenizer.json", "<|endoftext|>", lineage(run))
    scores = evaluate(EvalRequest(model=run.path, out=run.evaluation, data=data, loops="1,4,8"))
    sync(runs)

    [found] = store.runs("metrics.`eval_at_K/validation_loss` > 0")
    assert store.history("arm", "eval/validation_loss") == list(
        zip([4, 10, 18], [s.value for s in scores], strict=True)
    )
    [model] = store.models()
    score = next(metric for metric in model.metrics if metric.key == "eval_at_K/validation_loss")
    assert (score.step, score.value) == (10, scores[1].value)
    assert model.tags["looped.model"] == str(run.model)
    assert not list((runs / "mlflow-artifacts").rglob("*.safetensors"))

    trained = store.client.get_run(model.source_run_id)
    assert trained.info.run_id == found.info.run_id
    assert [(each.model_id, each.step) for each in trained.outputs.model_outputs] == [(model.model_id, 6)]
    inputs = {each.dataset.name: each.dataset for each in trained.inputs.dataset_inputs}
    manifest, profile = read_json(data / "manifest.json"), json.loads(inputs["data"].profile)
    assert profile["fingerprint"] == manifest["fingerprint"]
    assert inputs[score.dataset_name].digest == score.dataset_digest == manifest["fingerprint"][:32]
    assert profile["tokenizer"] == manifest["tokenizer"]
    assert profile["source"] == {"dataset": "HuggingFaceFW/fineweb-edu", "revision": "87f09149"}
    assert trained.data.tags["mlflow.source.git.commit"] == "c0ffee"
    assert trained.data.tags["mlflow.note.content"].endswith("/arm/model\n\nCommit: c0ffee")
    assert store.artifact("arm", "attempts/1/uncommitted.diff", tmp_path) == code
    assert "\ntorch==" in store.artifact("arm", "attempts/1/packages.txt", tmp_path)
    assert yaml.safe_load(store.artifact("arm", "config.yaml", tmp_path))["optim"]["clip"] == 0.25


def test_variants_can_be_searched(runs, store, data):
    base = finished_run(runs / "base", data)
    parent = {"kind": "fork_from", "path": str(base.checkpoint(6)), "run_id": base.info()["id"], "step": 6}
    changes = {"model.layout": "3+2x5+1", "model.history": "channel", "model.time": "loop_gate", "train.seed": 7}
    finished_run(runs / "fork", data, parent=parent, **changes, **{"optim.name": "adamw"})
    sync(runs)

    wanted = {"family": "qwen", "p": 3, "s": 2, "K": 5, "c": 1, "executed_depth": 14, "optimizer": "adamw", "seed": 7}
    wanted |= {"conditioning": "history:channel+time:loop_gate", "`optim.lr`": 0.003}
    [fork] = store.runs(" and ".join(f"params.{key} = '{value}'" for key, value in wanted.items()))
    [origin] = store.runs(f"tags.`looped.id` = '{fork.data.tags['looped.parent.run_id']}'")
    assert (fork.info.run_name, origin.info.run_name, origin.data.params["conditioning"]) == ("fork", "base", "none")


def test_a_crashed_and_resumed_run_is_one_run_with_one_value_a_step(runs, store, data):
    run = start_run(runs / "arm", data, steps=1200)
    take_steps(run, range(1, 6))
    with WriterLock(run.lock):
        sync(runs)
    before = store.run("arm")
    assert (before.info.status, before.data.tags["looped.progress"]) == ("RUNNING", "step 5 of 1,200, loss 0.2000")
    assert store.history("arm") == losses(range(1, 6))  # there is no checkpoint yet
    sync(runs)
    assert store.run("arm").info.status == "KILLED"

    store.client.log_metric(before.info.run_id, "my own", 1, step=5)
    resume(run, 3)
    sync(runs)
    assert store.history("arm") == losses(range(1, 4))
    assert store.run("arm").data.metrics == {"loss": 1 / 3, "lr": 0.001, "my own": 1}
    take_steps(run, range(4, 1201), offset=1)
    finish(run)
    sync(runs)
    assert store.run("arm").info.status == "FINISHED"
    assert store.history("arm") == losses(range(1, 4)) + losses(range(4, 1201), offset=1)


def test_falling_back_behind_mirrored_steps_leaves_none_of_them(runs, store, data):
    run = start_run(runs / "arm", data)
    take_steps(run, range(1, 3), save=True)
    take_steps(run, range(3, 5), save=True)
    evaluated(runs / "early", run.checkpoint(2), lineage(run, 2), {4: 0.5})
    sync(runs)
    store.client.set_tag(store.run("arm").info.run_id, "mlflow.note.content", "my note")

    run.checkpoint(4).rmdir()  # found damaged
    resume(run, 2)
    take_steps(run, range(3, 7), offset=1, save=True)
    sync(run.path)
    assert store.history("arm") == losses([1, 2]) + losses(range(3, 7), offset=1)
    assert store.run("arm").data.tags["mlflow.note.content"] == "my note"
    assert store.run("runs/early").data.tags["mlflow.parentRunId"] == store.run("arm").info.run_id


def test_a_host_that_sees_steps_late_takes_nothing_back(runs, store, data):
    run = start_run(runs / "arm", data)
    take_steps(run, [1])
    seen_late = (run.path / "metrics.jsonl").read_text()
    take_steps(run, [2])
    sync(runs)
    (run.path / "metrics.jsonl").write_text(seen_late)
    with WriterLock(run.lock):
        sync(runs)
    assert store.history("arm") == losses([1, 2])


def test_a_run_restored_from_a_backup_loses_its_later_points_and_keeps_what_the_user_added(runs, store, data, tmp_path):
    run = start_run(runs / "arm", data, steps=300)
    take_steps(run, range(1, 21), save=True)
    backup = shutil.copytree(run.path, tmp_path / "backup")
    take_steps(run, range(21, 301))
    evaluate_run(finish(run), {4: 0.5})
    sync(runs)
    first = store.run("arm").info.run_id
    store.client.set_tag(first, "verdict", "keep")
    store.client.log_param(first, "reviewer", "2")
    store.client.log_metric(first, "eval/human_score", 4, step=7)
    store.client.log_text(first, "a thought", "notes/one.txt")
    store.client.delete_tag(first, "mlflow.note.content")

    shutil.rmtree(run.path)
    shutil.copytree(backup, run.path)
    sync(runs)
    now = store.run("arm")
    assert store.history("arm") == losses(range(1, 21))
    assert now.data.metrics == {"loss": 1 / 20, "lr": 0.001, "eval/human_score": 4}
    assert (now.data.tags["verdict"], now.data.params["reviewer"]) == ("keep", "2")
    assert store.artifact("arm", "notes/one.txt", tmp_path) == "a thought"
    assert "mlflow.note.content" not in now.data.tags and not store.models()


def test_a_long_curve_is_written_in_pieces_and_plugins_may_name_metrics_freely(runs, store, data, monkeypatch):
    monkeypatch.setattr("pipeline.tracking.mirror._POINTS_AT_ONCE", 3)
    run = start_run(runs / "arm", data)
    take_steps(run, range(1, 6))
    run.append_metrics({"step": 6, "loss": 1 / 6, "kl/p(exit)": 2.0})
    sync(runs)
    assert store.history("arm") == losses(range(1, 7))
    assert store.run("arm").data.metrics == {"loss": 1 / 6, "lr": 0.001, "kl/p_exit_": 2.0}


def test_a_diverged_run_shows_its_last_steps_and_no_nan(runs, store, data):
    run = start_run(runs / "arm", data)
    take_steps(run, [1, 2])
    run.append_metrics({"step": 3, "loss": float("nan"), "time": 1.8e9})
    run.end_attempt(1, "diverged", "the gradient was not finite")
    sync(runs)
    assert (store.run("arm").info.status, store.history("arm")) == ("FAILED", losses([1, 2]))


@pytest.mark.parametrize("write", ["log_batch", "log_outputs", "finalize_logged_model"])
def test_a_sync_that_is_cut_short_is_finished_by_the_next(runs, store, data, monkeypatch, write):
    evaluate_run(finished_run(runs / "arm", data), {4: 0.5})
    real = getattr(type(store.client), write)

    def lose_the_answer(*arguments, **options):
        real(*arguments, **options)
        raise ConnectionError("cut")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="cut"):
        patch.setattr(type(store.client), write, lose_the_answer)
        sync(runs)
    sync(runs)
    run = store.run("arm")
    assert (store.history("arm"), store.history("arm", "eval/overall")) == (losses(range(1, 7)), [(10, 0.5)])
    assert (run.info.status, len(run.inputs.dataset_inputs), len(run.outputs.model_outputs)) == ("FINISHED", 2, 1)
    assert [model.status for model in store.models()] == ["READY"]
    assert "config.yaml" in store.files(run)


def test_syncing_again_changes_nothing_and_a_deleted_store_comes_back_whole(runs, store, data):
    base, arm = finished_run(runs / "base", data), start_run(runs / "arm", data)
    take_steps(arm, [1, 2], save=True)
    sync(runs)
    take_steps(arm, range(3, 7))
    evaluate_run(finish(arm), {1: 0.25, 4: 0.5})
    evaluated(runs / "early", arm.checkpoint(2), lineage(arm, 2), {4: 0.125})
    sync(write_study(runs, "second", {"b": base, "a": arm}).path)
    write_study(runs, "first", {"a": arm})
    assert sync(runs).startswith("Mirrored 2 runs, 1 evaluation, 2 studies to runs/mlflow.db")

    def stamps():
        files = [runs / "mlflow.db", *(runs / "mlflow-artifacts").rglob("*")]
        return {path: path.stat().st_mtime_ns for path in files}

    content, before = store.content(), stamps()
    assert "nothing had changed" in sync(runs)
    assert stamps() == before
    (runs / "mlflow.db").unlink()
    shutil.rmtree(runs / "mlflow-artifacts")
    sync(runs)
    assert store.content() == content


def test_a_moved_folder_gets_its_artifacts_at_the_new_place_and_keeps_what_was_typed(runs, store, data, tmp_path):
    write_study(runs, "s", {"a": finished_run(runs / "arm", data)})
    sync(runs)
    for name in ("s", "a, seed 42"):
        store.client.set_tag(store.run(name).info.run_id, "mlflow.note.content", "mine")
    moved = runs.rename(tmp_path / """it's "moved" #1?é%20""")
    sync(moved)
    store = Reader(find_store(moved).uri)
    assert [run.data.tags["mlflow.note.content"] for run in store.runs()] == ["mine", "mine"]
    assert store.run("a, seed 42").data.tags["looped.folder"] == str(moved / "arm")
    assert "optim" in store.artifact("a, seed 42", "config.yaml", tmp_path)
    assert not runs.exists()


def test_a_folder_trained_anew_replaces_its_old_run(runs, store, data):
    finished_run(runs / "arm", data)
    sync(runs)
    shutil.rmtree(runs / "arm")
    finished_run(runs / "arm", data, steps=2)
    sync(runs)
    assert (store.history("arm"), len(store.models())) == (losses([1, 2]), 1)


def test_a_damaged_run_or_a_copy_is_named_and_holds_up_no_other(runs, store, data, capsys):
    (finished_run(runs / "a", data).path / "run.json").write_text("{")
    shutil.copytree(finished_run(runs / "b", data).path, runs / "c")
    assert "2 skipped" in sync(runs)
    damaged, copy = capsys.readouterr().err.splitlines()
    assert "a/run.json, line 1: not valid JSON" in damaged
    assert "c: is a copy of" in copy
    assert [run.info.run_name for run in store.runs()] == ["b"]


@pytest.mark.parametrize("what", ["run", "experiment"])
def test_what_a_user_deletes_stays_deleted_until_they_ask_for_it(runs, store, data, what):
    run = start_run(runs / "arm", data)
    take_steps(run, [1, 2])
    sync(runs)
    resume(run, 1)
    sync(runs)  # so that one retired run lies among the deleted too
    info = store.run("arm").info
    store.client.set_tag(info.run_id, "verdict", "bad")
    getattr(store.client, f"delete_{what}")(getattr(info, f"{what}_id"))
    take_steps(run, range(2, 7))
    assert "1 that you deleted there stay so" in sync(runs)
    assert not store.runs()

    assert looped("sync", "--restore-deleted") == 0
    assert (store.history("arm"), store.run("arm").data.tags["verdict"]) == (losses(range(1, 7)), "bad")


def test_a_retired_run_that_a_user_restores_goes_again(runs, store, data):
    run = start_run(runs / "arm", data)
    take_steps(run, [1, 2])
    sync(runs)
    retired = store.run("arm").info.run_id
    resume(run, 1)
    sync(runs)
    store.client.restore_run(retired)
    sync(runs)
    assert store.history("arm") == losses([1])


@pytest.mark.parametrize("write", ["create_run", "delete_logged_model", "delete_run"])
def test_a_replacement_that_is_cut_short_is_finished_by_the_next_sync(runs, store, data, monkeypatch, write):
    evaluate_run(run := finished_run(runs / "arm", data), {4: 0.5})
    sync(runs)
    store.client.log_metric(store.run("arm").info.run_id, "mine", 1)
    evaluate_run(run, {4: 0.25})
    with monkeypatch.context() as patch, pytest.raises(UserError, match="cut"):
        patch.setattr(type(store.client), write, Mock(side_effect=ConnectionError("cut")))
        sync(runs)
    sync(runs)
    assert (store.history("arm", "eval/overall"), store.history("arm", "mine")) == ([(10, 0.25)], [(0, 1)])
    assert len(store.models()) == 1


def test_a_copied_store_leaves_the_original_alone(runs, store, data, tmp_path):
    run = finished_run(runs / "arm", data)
    evaluated(runs / "early", run.checkpoint(6), lineage(run), {4: 0.5})
    sync(runs)
    store.client.log_text(store.run("arm").info.run_id, "a thought", "mine.txt")
    store.client.delete_run(store.run("runs/early").info.run_id)
    before = store.content()
    sync(copy := shutil.copytree(runs, tmp_path / "copy"))
    copied = Reader(copy / "mlflow.db")
    assert store.content() == before and list(copied.content()) == ["arm"]
    shutil.rmtree(runs)
    assert copied.artifact("arm", "mine.txt", tmp_path) == "a thought"


def test_a_run_whose_folder_is_gone_stays_and_says_so(runs, store, data):
    evaluate_run(finished_run(runs / "arm", data), {4: 0.5})
    sync(runs)
    shutil.rmtree(runs / "arm")
    sync(runs)
    tags = store.run("arm").data.tags
    assert (tags["looped.state"], tags["looped.eval.status"]) == ("folder gone", "out of date: its folder is gone")


def test_a_new_store_may_lie_in_a_folder_of_any_name(data, tmp_path, monkeypatch):
    run = finished_run(tmp_path / """it's "odd" %d?""" / """a'b"c""", data)
    evaluate_run(run, {4: 0.5})
    monkeypatch.chdir(run.path)
    sync(run.path)
    assert Reader(find_store(run.path).uri).history(run.path.name, "eval/overall") == [(10, 0.5)]
    assert {path.name for path in tmp_path.iterdir()} == {run.path.parent.name}


def test_a_damaged_store_says_how_to_rebuild_it(data, tmp_path):
    finished_run(tmp_path / "runs" / "arm", data)
    (tmp_path / "runs" / "mlflow.db").write_text("not a database" * 100)
    with pytest.raises(UserError, match=r"runs/mlflow\.db: .*not a database.*delete it"):
        sync(tmp_path / "runs")
