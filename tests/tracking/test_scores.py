import shutil
from dataclasses import asdict, replace

import pytest

from looped_common.files import read_json, write_json
from looped_common.tables import write_csv
from pipeline.convert.averaging import average_models
from pipeline.runtime.scores import read_scores, write_scores
from pipeline.tracking import sync
from tests.shards import EOS
from tests.tiny import tiny_model
from tests.tracking.folders import evaluate_run, evaluated, finished_run, lineage
from tests.tracking.reading import losses


@pytest.fixture
def run(runs, data):
    run = finished_run(runs / "arm", data)
    evaluate_run(run, {1: 0.25, 4: 0.5})
    sync(run.evaluation)
    return run


def test_scores_are_on_the_arm_with_executed_depth_as_the_step(run, store):
    assert len(store.runs()) == 1
    assert store.history("arm", "eval/overall") == [(4, 0.25), (10, 0.5)]
    assert {key: value for key, value in store.run("arm").data.metrics.items() if key.startswith("eval")} == {
        "eval/overall": 0.5,
        "eval/sciq": 0.75,
        "eval_at_K/overall": 0.5,
        "eval_at_K/sciq": 0.75,
        "eval_detail/bbh.a_b_c.acc": 0.5,
    }


def test_few_shot_and_checkpoint_scores_have_names_of_their_own(run, store):
    overall = read_scores(run.evaluation)[4]
    write_scores(run.evaluation, [replace(overall, shots=5)])
    rows = [asdict(overall) | {"step": step, "tokens": step, "value": step / 8} for step in (3, 6)]
    write_csv(run.evaluation / "checkpoints.csv", rows)
    sync(run.path)
    assert (store.history("arm", "eval/overall_5shot"), store.history("arm", "eval/overall")) == ([(10, 0.5)], [])
    assert store.history("arm", "eval_by_step/overall_r4") == [(3, 0.375), (6, 0.75)]


def test_more_loop_counts_extend_the_same_run(run, store):
    before = store.run("arm").info.run_id
    store.client.log_metric(before, "my own", 1)
    evaluate_run(run, {1: 0.25, 2: 0.375, 4: 0.5, 8: 0.125})
    sync(run.evaluation)
    assert store.run("arm").info.run_id == before
    assert store.history("arm", "eval/overall") == [(4, 0.25), (6, 0.375), (10, 0.5), (18, 0.125)]
    assert store.run("arm").data.metrics["eval_at_K/overall"] == 0.5


@pytest.mark.parametrize(("again", "points"), [({1: 0.25, 4: 0.0}, [(4, 0.25), (10, 0.0)]), ({1: 0.25}, [(4, 0.25)])])
def test_a_redone_evaluation_leaves_no_old_score(run, store, again, points):
    store.client.set_logged_model_tags(store.models()[0].model_id, {"verdict": "mine"})
    evaluate_run(run, again)
    sync(run.evaluation)
    [model] = store.models()
    assert model.tags["verdict"] == "mine"
    assert store.history("arm", "eval/overall") == points
    assert sorted((m.step, m.value) for m in model.metrics if m.key == "eval/overall") == points
    assert store.history("arm") == losses(range(1, 7))


def test_a_removed_evaluation_takes_its_scores_along(run, store):
    shutil.rmtree(run.evaluation)
    sync(run.path)
    arm = store.run("arm")
    assert not [name for name in (*arm.data.metrics, *arm.data.tags, *store.files(arm)) if "eval" in name]


def test_partial_scores_cannot_pass_for_whole_ones(run, store):
    evaluate_run(run, {1: 0.25, 4: 0.5}, limit=10)
    sync(run.evaluation)
    arm = store.run("arm")
    assert {key.partition("/")[0] for key in arm.data.metrics if "/" in key} == {
        "eval_partial",
        "eval_partial_at_K",
        "eval_partial_detail",
    }
    assert (arm.data.tags["looped.eval.partial"], arm.data.tags["looped.eval.limit"]) == ("True", "10")


def test_an_evaluation_anywhere_else_is_a_child_in_its_runs_store(run, store, tmp_path):
    out = tmp_path / "far" / "away"
    for limit in (5, None):
        evaluated(out, run.checkpoint(3), lineage(run, 3), {4: 0.125}, limit)
        sync(out)
        if limit:
            store.client.set_tag(store.run("far/away").info.run_id, "verdict", "mine")
    child = store.run("far/away")
    assert (child.data.tags["verdict"], store.history("far/away", "eval_partial/overall")) == ("mine", [])
    assert child.data.tags["mlflow.parentRunId"] == store.run("arm").info.run_id
    assert store.history("far/away", "eval/overall") == [(10, 0.125)]
    [link] = child.inputs.model_inputs
    assert store.client.get_logged_model(link.model_id).tags["looped.model"] == str(run.checkpoint(3))


def test_evaluations_of_two_texts_are_two_runs(run, runs, store):
    for name, score in (("a", 0.25), ("b", 0.5)):
        evaluated(runs / "evals" / name, run.model, lineage(run), {4: score})
        write_json(path := runs / "evals" / name / "evaluation.json", read_json(path) | {"task_hashes": {"text": name}})
    sync(runs)
    assert [store.history(f"evals/{name}", "eval/overall") for name in "ab"] == [[(10, 0.25)], [(10, 0.5)]]


def test_a_checkpoints_scores_do_not_pass_for_the_final_models(run, store):
    evaluated(run.evaluation, run.checkpoint(3), lineage(run, 3), {4: 0.125})
    sync(run.evaluation)
    assert (store.history("arm", "eval/overall"), store.history("arm/eval", "eval/overall")) == ([], [(10, 0.125)])
    evaluate_run(run, {4: 0.5})
    sync(run.evaluation)
    assert [each.info.run_name for each in store.runs()] == ["arm"]


def test_scores_of_replaced_weights_leave_the_run(run, store):
    (run.model / "model.safetensors").write_text("other weights")
    sync(run.path)
    assert store.history("arm", "eval/overall") == []
    assert store.run("arm").data.tags["looped.eval.status"].startswith("out of date: it is of other weights")


def test_scores_of_deleted_weights_stay_and_say_so(run, store):
    shutil.rmtree(run.model)
    sync(run.path)
    tags = store.run("arm").data.tags
    assert store.history("arm", "eval/overall") == [(4, 0.25), (10, 0.5)]
    assert (tags["looped.state"], tags["looped.eval.status"]) == ("finished, weights gone", "weights gone")


def test_a_deleted_evaluation_leaves_mlflow_and_returns_with_what_was_typed(run, runs, store):
    evaluated(runs / "early", run.checkpoint(3), lineage(run, 3), {4: 0.125})
    sync(runs)
    store.client.set_tag(store.run("runs/early").info.run_id, "verdict", "mine")
    shutil.rmtree(runs / "early")
    sync(runs)
    assert [each.info.run_name for each in store.runs()] == ["arm"]
    evaluated(runs / "early", run.checkpoint(3), lineage(run, 3), {4: 0.125})
    sync(runs)
    assert store.run("runs/early").data.tags["verdict"] == "mine"


def test_an_imported_models_evaluation_stands_alone(runs, store, tmp_path):
    origin = {"imported_from": "Qwen/Qwen3-0.6B", "revision": "abc"}
    write_json(tmp_path / "imported" / "config.json", {"family": "qwen", "layout": "1+2x4+1", "lineage": origin})
    evaluated(runs / "imported", tmp_path / "imported", origin, {4: 0.5})
    sync(runs)
    [alone] = store.runs("params.K = '4' and params.family = 'qwen'")
    assert "mlflow.parentRunId" not in alone.data.tags
    assert alone.data.tags["looped.model.imported_from"] == "Qwen/Qwen3-0.6B"


def test_an_average_outside_runs_shows_all_its_parents_and_so_do_its_scores(runs, data, store, tmp_path):
    parents = [finished_run(runs / name, data) for name in ("a", "b")]
    for seed, parent in enumerate(parents):
        tiny_model(seed).save(parent.model, data / "tokenizer.json", EOS, lineage(parent) | {"trained_on": []})
    average_models([parent.path for parent in parents], mean := tmp_path / "models/mean")
    sync(mean)
    evaluated(tmp_path / "scored/eval", mean, read_json(mean / "config.json")["lineage"], {4: 0.5})
    sync(tmp_path / "scored/eval")
    for name in ("mean", "scored/eval"):
        tags = store.run(name).data.tags
        linked = [tags[f"looped.parents.{number}.mlflow_run"] for number in (1, 2)]
        assert linked == [store.run("a").info.run_id, store.run("b").info.run_id]
    assert tags["mlflow.parentRunId"] == store.run("mean").info.run_id
    assert "nothing had changed" in sync(mean)
