"""No two stages may answer one question differently."""

import json
import lzma
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytest import approx

from data_prep import Recipe, prepare, read_manifest
from looped_common.errors import UserError
from pipeline import TextGenerator, load_model
from pipeline.evaluate import read_record, read_scores
from pipeline.inference.heldout import HeldOut
from pipeline.inference.probe import probe_scoring
from pipeline.model import block
from pipeline.runtime import migrations
from pipeline.runtime.run_folder import RunFolder
from pipeline.train import objectives, probe
from pipeline.train.config import build_config
from pipeline.train.reference import read_split
from tests.commands import looped, refusal
from tests.data_prep.file_server import FileServer
from tests.shards import make_answers, make_data, tiny_run
from tests.together.projects import (
    EXAMPLES,
    change_weights,
    plain_loss,
    study,
    table,
    train,
    write_study,
    write_task,
)
from tests.together.trainers import Killed


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path)


def pack(out, **changes):
    settings = {"input": ["text.jsonl"], "tokenizer": "tokenizer.json", "seq_len": 16, "val_fraction": 0.1}
    prepare(Recipe.model_validate(settings | {"out": out} | changes), 1)
    return Path(out).absolute()


def logged(run, key="val_loss/r2"):
    return run.last_metrics(1)[0][key]


def scores_of(folder):
    return table(folder).set_index("measure").value


def test_a_mixture_is_scored_as_training_scores_it_and_each_source_beside_it(data, synced):
    answers = make_answers(data)
    write_study(data, {"data.path": None, "data.mix": {str(data): 3, str(answers): 1}}, analyze={"sequences": 10})
    folder = study()
    run, scores = folder.members[0].run, scores_of(folder)
    by_hand = {"data": plain_loss(run.path, data), "answers": plain_loss(run.path, answers)}
    assert scores["validation_loss"] == approx(0.75 * by_hand["data"] + 0.25 * by_hand["answers"], abs=1e-5)
    assert scores["validation_loss"] == approx(logged(run), abs=1e-5)
    metrics = synced(Path("runs")).run("base, seed 42").data.metrics
    for name, loss in by_hand.items():
        found = scores[f"validation_loss_{name}"], logged(run, f"source_val_loss/{name}/r2")
        assert (*found, metrics[f"eval_at_K/validation_loss.{name}"]) == approx((loss,) * 3, abs=1e-5)
    first_ten = [plain_loss(run.path, source, rows=slice(10)) for source in (data, answers)]
    assert pd.read_csv(run.analysis / "geometry.csv").val_loss[1] == approx(0.75 * first_ten[0] + 0.25 * first_ten[1])


def test_tuning_on_a_mixture_keeps_back_a_quarter_of_each_source(data, tmp_path):
    other = make_data(tmp_path / "more", seed=1, documents=150).rename(tmp_path / "other")
    write_study(data, {"data.path": None, "data.mix": {str(data): 3, str(other): 1}}, tune={"optim.lr": [1e-2]})
    folder = study()
    (trial,), shares = folder.trials, {data: 0.75, other: 0.25}
    cuts = {source: read_manifest(source).sequences("val") * 3 // 4 for source in shares}

    def by_hand(rows):
        return sum(share * plain_loss(trial.run.path, each, rows=rows(cuts[each])) for each, share in shares.items())

    assert trial.loss == approx(by_hand(lambda cut: slice(cut, None)), abs=1e-5)
    assert scores_of(folder)["validation_loss"] == approx(by_hand(slice), abs=1e-5)


def test_a_model_is_scored_with_the_mask_that_it_was_trained_with(data):
    arms = [{"name": "plain"}, {"name": "masked", "data.mask_documents": True}]
    write_study(data, {"train.steps": 12, "optim.lr": 0.03}, arms=arms, analyze={"sequences": 8})
    folder = study()
    run, separator = folder.members[1].run, read_manifest(data).eos_id
    masked, unmasked = plain_loss(run.path, data, separator), plain_loss(run.path, data)
    assert abs(masked - unmasked) > 1e-3
    assert (read_scores(run.evaluation)[0].value, logged(run)) == approx((masked, masked), abs=1e-5)
    analysed = pd.read_csv(run.analysis / "geometry.csv").val_loss[1]
    assert analysed == approx(plain_loss(run.path, data, separator, slice(8)), abs=1e-5)
    assert "another mask" in table(folder, "all_differences").verdict[0]

    folder = study("evaluate.mask_documents=false")
    assert read_scores(folder.members[1].evaluation)[0].value == approx(unmasked, abs=1e-5)
    assert "not compared" not in table(folder, "all_differences").verdict[0]


def test_text_that_a_model_or_its_parent_trained_on_is_not_held_out(data, tmp_path, capsys):
    parent = train(data, "parent")
    other = make_data(tmp_path / "other", seed=1)
    child = train(other, "child", **{"train.init_from": str(parent)})
    shutil.rmtree(data)
    pack(data, val_fraction=0.5)
    Path("renamed.jsonl").write_text("".join(reversed(Path("text.jsonl").read_text().splitlines(True))))
    pack("disguised", input=["renamed.jsonl"], val_fraction=0.5)
    for model, command, scored in ((parent, "eval", data), (child, "eval", "disguised"), (child, "analyze", data)):
        assert "trains on as 'data'" in refusal(capsys, command, model, "--data", scored, "--out", "out")

    unseen = pack("unseen", input=[make_data(tmp_path / "third", seed=2).parent / "text.jsonl"], val_fraction=0.5)
    for scored in (pack("smaller", val_fraction=0.05), unseen):
        assert looped("eval", child, "--data", scored, "--loops=2", "--out", "out") == 0


@pytest.mark.parametrize(("at_a_url", "more"), [(False, {}), (True, {}), (True, {"task_data": None})])
def test_a_study_scores_the_items_that_its_task_file_has_now(data, tmp_path, trainers, at_a_url, more):
    with FileServer(tmp_path) as server:
        write_study(data, evaluate={"tasks": "next.yaml", "loops": 2, **more})
        for items in (10, 14):
            write_task(f"{server.url}/items.jsonl" if at_a_url else "items.jsonl", items)
            assert table(study()).set_index("measure").n["next"] == items
    assert len(trainers.steps) == 1


def test_a_snapshot_that_a_study_names_must_be_of_the_tasks_rows(data, capsys):
    write_task("items.jsonl", 10)
    assert looped("fetch-tasks", "tasks", "--tasks=next.yaml") == 0
    write_study(data, evaluate={"tasks": "next.yaml", "task_data": "tasks", "loops": 2})
    write_task("items.jsonl", 14)
    assert "its source has changed" in refusal(capsys, "study", "mine.yaml")
    assert looped("fetch-tasks", "tasks", "--tasks=next.yaml") == 0
    assert table(study()).set_index("measure").n["next"] == 14


@pytest.mark.parametrize("pattern", ["texts", "texts/*"])
@pytest.mark.parametrize(
    ("name", "content"), [("b.txt", b"w1"), ("b.csv", b"text\nw1\n"), ("b.jsonl.xz", lzma.compress(b'{"text": "w1"}'))]
)
def test_a_file_that_is_added_to_the_input_is_never_ignored(data, pattern, name, content):
    Path("texts").mkdir()
    shutil.copy("text.jsonl", "texts/a.jsonl")
    pack("packed", input=[pattern])
    Path("texts", name).write_bytes(content)
    with pytest.raises(UserError, match=r"1 input file\(s\), not 2|b\.\w+: was added"):
        pack("packed", input=[pattern])


def test_scores_under_an_edited_head_are_never_averaged_with_earlier_ones(data, monkeypatch, synced):
    write_study(data, seeds=[1])
    study()
    with monkeypatch.context() as edit:
        edit.setattr(block, "exact_logits", lambda x, weight, real=block.exact_logits: 5 * (real(x, weight) / 5).tanh())
        folder = study(code=1)
        assert table(folder).empty and "out of date" in table(folder, "problems").reason[0]
        assert not [key for key in synced(Path("runs")).run("base, seed 1").data.metrics if key.startswith("eval")]
    assert len(table(study())) == 1


def test_a_run_under_an_earlier_loss_is_another_experiment(data, monkeypatch, request):
    def doubled(*arguments, real=objectives.cross_entropy, **options):
        total, losses = real(*arguments, **options)
        return 2 * total, losses

    write_study(data)
    study()
    monkeypatch.setattr(objectives, "cross_entropy", doubled)
    probe._probe_objective.cache_clear()
    request.addfinalizer(probe._probe_objective.cache_clear)
    folder = study(code=1)
    assert table(folder).empty and "train.objective final computes something else" in folder.members[0].error


def test_todays_code_computes_what_the_releases_did():
    """If an edit is meant, leave the recorded values: released runs and scores are then rightly told apart."""
    found = {}
    for objective, schedule in (("final", "wsd"), ("every_loop", "cosine"), ("exit_gate", "wsd")):
        changes = {"model.variant": "ouro", "train.objective": objective, "optim.schedule": schedule}
        found |= probe.probe_training(build_config([tiny_run("data", **changes)], "test"))
    assert (found, probe_scoring()) == (migrations.RELEASED_TRAINING_CODE, migrations.RELEASED_SCORING_CODE)


@torch.no_grad()
def test_the_diagnostics_leave_out_padding(data):
    answers = make_answers(data)
    run = train(answers, "run")
    rows = read_split(answers, "val")
    assert looped("analyze", run, "--data", answers, "--loops=2", f"--sequences={len(rows)}", "--out=out") == 0
    model, updates = load_model(run), []
    for inputs, labels, documents in rows:
        is_padded = (labels[documents == documents[-1]] < 0).all()
        before = model.embed(inputs[None, documents < documents[-1]] if is_padded else inputs[None])
        updates.append((model.step(before).hidden - before.hidden).norm(dim=-1) / before.hidden.norm(dim=-1))
    updates = torch.cat(updates, 1)
    assert updates.numel() < 0.95 * rows[:, 0].numel()
    assert pd.read_csv("out/geometry.csv").relative_update[0] == approx(updates.mean().item(), rel=1e-5)


def test_an_untrained_gate_gives_no_exits(data, capsys):
    ouro = {"model.variant": "ouro", "train.allow_untrained": True}
    untrained, trained = train(data, "a", **ouro), train(data, "b", **ouro, **{"train.objective": "exit_gate"})
    tuned = train(data, "c", **ouro, **{"train.init_from": str(trained)})
    for run, has_exits in ((untrained, False), (trained, True), (tuned, True)):
        capsys.readouterr()
        assert looped("eval", run, "--data", data, "--loops=2", "--out", run / "eval") == 0
        assert ((run / "eval/exits.csv").exists(), "never trained" in capsys.readouterr().err) == (
            has_exits,
            not has_exits,
        )
    with pytest.raises(UserError, match="never trained"):
        TextGenerator(untrained).generate("w1", exit_gate=0.5)


def test_parameters_without_a_gradient_stop_a_run_before_its_first_step(data, trainers, capsys):
    lora = {"plugins": [str(EXAMPLES / "loop_lora.py")], "model.variant": "loop_lora", "model.layout": "1x4"}
    lora |= {"train.backprop_loops": 2, "train.checkpoint_every": 1}
    config = build_config([tiny_run(data, **lora)], "test")
    assert probe.find_untrained(config) == [f"variant.adapters.{loop}.{n}.weight" for loop in (0, 1) for n in (0, 1)]
    assert probe.find_untrained(config.updated({"train.loop_sampling": "uniform"})) == []

    run = train(data, "run", "train.allow_untrained=[variant.adapters.0.*]", code=1, **lora)
    assert "no gradient can reach variant.adapters.1.0.weight" in capsys.readouterr().err and not run.exists()
    trainers.kill_after = 2
    with pytest.raises(Killed):
        train(data, "run", "train.allow_untrained=true", **lora)
    trainers.kill_after = None
    assert RunFolder(train(data, "run", **lora)).is_finished(), "a run that has begun, as a released one, goes on"


def test_a_fork_pays_for_the_steps_that_it_inherits_at_its_parents_prices(data, capsys):
    def plan(*changes):
        capsys.readouterr()
        assert looped("plan", "first.yaml", "--json", *changes) == 0
        return json.loads(capsys.readouterr().out)

    keep = {"train.milestones": [2, 3], "train.allow_repeats": True}
    first = train(data, "first", **keep)
    cheap, deep, every = (
        6 * 16 * plan(*changes)["flops_per_token"]
        for changes in ([], ["model.layout=1x8"], ["model.layout=1x8", "train.objective=every_loop"])
    )
    fork = keep | {"model.layout": "1x8", "train.fork_from": str(first / "checkpoints/step-0000002")}
    budget = 2 * cheap + 3 * deep
    second = train(data, "second", **fork | {"train.steps": None, "train.flops": budget})
    planned = plan(*(f"{key}={value}" for key, value in fork.items()), f"train.flops={budget}", "run.dir=unused")
    assert (RunFolder(second).info()["steps"], planned["steps"], planned["flops"]) == (5, 5, budget)

    write_study(
        data, fork | {"train.fork_from": str(second / "checkpoints/step-0000003"), "train.objective": "every_loop"}
    )
    folder = study()
    assert list(table(folder).training_flops) == [approx(2 * cheap + deep + every)]

    for run in (first, second, folder.members[0].run.path):  # as 0.2.0 recorded them, with a mean over a fork's steps
        info = json.loads((run / "run.json").read_text())
        del info["flops"]
        info["flops_per_token"] = {first: cheap, second: budget / 5}.get(run, every) / (6 * 16)
        info["parent"] = info["parent"] and {key: each for key, each in info["parent"].items() if key != "flops"}
        info["parent"] = info["parent"] and info["parent"] | ({"flops_per_token": cheap / 96} if run == second else {})
        (run / "run.json").write_text(json.dumps(info))
    assert looped("report", "mine") == 0
    assert list(table(folder).training_flops) == [approx(2 * cheap + deep + every)]


def test_the_hardest_trained_difficulty_is_that_of_the_training_data():
    def chain(out, steps):
        generator = {"name": "chain", "steps": steps, "test_steps": 12, "items": 200, "test_items": 4}
        prepare(Recipe(generator=generator, out=out, val_fraction=0.1, seq_len=64))
        return out

    easy, hard = chain("easy", 5), chain("hard", 12)
    write_study(easy, {"train.global_batch": 2}, evaluate={"tasks": "none", "loops": 2, "data": hard})
    folder = study(f"model.vocab_size={read_manifest(easy).vocab_size}")
    assert read_record(folder.members[0].evaluation)["hardest_trained"] == {"chain": 5}
    assert "Training went up to 5 steps" in (folder.report / "chain_needed.md").read_text()


def test_a_run_goes_on_where_it_lies_with_its_data_under_any_name(data, tmp_path, trainers):
    trainers.kill_after = 3
    with pytest.raises(Killed):
        train(data, "run", **{"train.checkpoint_every": 2})
    trainers.kill_after = None
    moved = tmp_path / "elsewhere"
    moved.mkdir()
    Path("runs").rename(moved / "results")
    data.rename(moved / "renamed")
    assert looped("train", moved / "results/run/config.yaml") == 0
    assert RunFolder(moved / "results/run").is_finished() and not Path("runs").exists()
    assert [steps for _, steps in trainers.steps] == [3, 2]


def test_renaming_the_data_trains_nothing_again(data, trainers):
    write_study(data, seeds=[1, 2], tune={"optim.lr": [1e-3, 1e-2]}, extend_tuning=0)
    before = table(study())
    assert table(study(f"data.path={data.rename('renamed')}")).equals(before) and len(trainers.steps) == 3


def test_weights_that_were_changed_on_purpose_are_set_aside(data):
    write_study(data)
    folder = study()
    run, before = folder.members[0].run, table(folder)
    changed = change_weights(run)
    assert run.describe_state() == "finished, weights changed"
    assert looped("report", "mine") == 0 and table(folder).empty
    assert table(study()).equals(before)
    assert (run.path / "model-set-aside-1/model.safetensors").read_bytes() == changed

    shutil.rmtree(run.checkpoints)
    changed = change_weights(run)
    assert "no checkpoint has those" in study(code=1).members[0].error
    assert (run.model / "model.safetensors").read_bytes() == changed


@pytest.mark.parametrize("deleted", ["model", "model/model.safetensors"])
def test_every_command_agrees_on_a_run_whose_weights_are_gone(data, trainers, capsys, deleted):
    def delete():
        (shutil.rmtree if deleted == "model" else Path.unlink)(run.path / deleted)
        capsys.readouterr()

    write_study(data)
    folder = study()
    run, before = folder.members[0].run, table(folder)
    weights = (run.model / "model.safetensors").read_bytes()
    for command in (["train", run.path / "config.yaml"], ["generate", run.path, "--prompt=w1", "--max-new-tokens=1"]):
        delete()
        assert looped(*command) == 0 and (run.model / "model.safetensors").read_bytes() == weights

    delete()
    assert looped("status") == 0 and "finished, weights gone" in capsys.readouterr().out
    assert table(study()).equals(before) and list(table(folder, "problems").state) == ["weights gone"]
    assert not run.has_weights(), "nothing needed them"
    before = table(study("evaluate.loops=1,2"))
    assert len(before) == 2 and run.has_weights()

    delete()
    shutil.rmtree(run.checkpoints)
    assert table(study("evaluate.loops=1,2")).equals(before)
    assert looped("train", run.path / "config.yaml") == 0 and "weights are gone" in capsys.readouterr().out
    assert "weights are gone" in refusal(capsys, "eval", run.path, "--data", data, "--out=out")
    assert "weights are gone" in study("evaluate.loops=3", code=1).members[0].error
    assert len(trainers.steps) == 1


def test_a_study_that_would_score_its_own_training_text_stops_before_any_step(data, trainers, capsys):
    wider = pack("wider", val_fraction=0.5)
    write_study(data, evaluate={"tasks": "none", "data": str(wider)})
    assert "trains on as 'data'" in study(code=1).members[0].error
    train(data, "mixed", code=1, **{"data.path": None, "data.mix": {str(data): 1, str(wider): 1}})
    assert "trains on as 'data'" in capsys.readouterr().err and not trainers.steps


def test_an_edit_to_how_losses_are_averaged_makes_scores_out_of_date(data, monkeypatch):
    write_study(data, seeds=[1])
    before = scores_of(study())["validation_loss"]
    monkeypatch.setattr(HeldOut, "loss", lambda self, losses, real=HeldOut.loss: real(self, losses) / math.log(2))
    assert scores_of(study())["validation_loss"] == approx(before / math.log(2))


def test_a_parents_deleted_weights_block_no_child(data, trainers):
    parent = RunFolder(train(data, "parent", **{"model.time": "loop_gate"}))
    shutil.rmtree(parent.model)
    write_study(data, {"train.init_from": str(parent.path)})
    before = table(folder := study())
    assert load_model(folder.members[0].run.path).config.time == "loop_gate" and not parent.has_weights()
    shutil.rmtree(parent.checkpoints)
    assert table(study()).equals(before) and len(trainers.steps) == 2


def test_a_renamed_source_may_still_repeat(data, tmp_path):
    other = make_data(tmp_path / "more", seed=1).rename("other")
    mix = {"data.path": None, "data.mix": {str(data): 1, str(other): 1}, "train.allow_repeats": ["other"]}
    run = train(data, "run", **mix)
    other.rename("a_other")
    assert looped("train", run / "config.yaml") == 0
