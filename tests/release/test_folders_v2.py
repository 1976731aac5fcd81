"""Today's code opens what release 0.2.0 wrote, and gets the same numbers from it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from data_prep import read_manifest, why_outdated
from pipeline import TextGenerator, load_model
from pipeline.runtime.study_folder import StudyFolder
from tests.commands import looped, refusal
from tests.release import stored
from tests.release.stored import V2, assert_same_table

SCORING = "--tasks knowledge --task-data tasks --data data/web --loops 2,4,8 --sequences 12 --precision fp32 --nproc 1"


@pytest.fixture
def gated(released_v2):
    """The tuned study's first run of its plugin's arm."""
    return next(each for each in StudyFolder.open(released_v2 / "runs/studies/tuned").members if each.arm == "Gated")


@pytest.mark.parametrize("name", ["web", "answers", "chain", "parity"])
def test_each_kind_of_data_verifies_and_packs_to_the_same_again(released_v2, name):
    assert looped("data", "verify", f"data/{name}", "--workers", 1) == 0
    assert looped("data", "prepare", f"{name}.yaml", "--out", "again", "--workers", 1) == 0
    expected = json.loads((released_v2 / f"data/{name}/manifest.json").read_text())["fingerprint"]
    assert read_manifest("again").fingerprint == expected


def test_status_knows_the_finished_runs_and_the_killed_one(released_v2, capsys):
    assert looped("status") == 0
    lines = capsys.readouterr().out.splitlines()
    assert all(text in next(line for line in lines if line.split()[:1] == ["cut"]) for text in ("killed", "10/16"))
    assert sum(" finished " in line for line in lines) == 8


def test_the_tuned_study_retrains_nothing_and_now_scores_its_whole_mixture(released_v2):
    def trained():
        return stored.modified("data/**/*", *(f"runs/*/{name}" for name in ("*.json*", "model/*", "attempts/*")))

    V2.unpack(released_v2, "mlflow")
    report, before = released_v2 / "runs/studies/tuned/report", trained()
    expected = shutil.move(report, released_v2 / "expected")
    assert looped("report", "tuned") == 0
    assert {row["state"] for row in stored.table(report / "problems.csv")} == {"stale"}
    assert looped("study", "tuned.yaml", "--nproc", 1) == 0
    assert trained() == before

    # What the release called the validation loss is the loss on the heaviest source.
    scores = (expected / "all_scores.csv").read_text()
    (expected / "all_scores.csv").write_text(scores.replace(",validation_loss,", ",validation_loss_web,"))
    for table in expected.iterdir():
        if table.stem in ("all_scores", "arms") or table.stem.startswith(("task", "knowledge")):
            assert_same_table(report / table.name, table)


def test_evaluation_and_analysis_give_the_released_numbers(released_v2, gated):
    V2.unpack(released_v2, "mlflow")  # a new store would take longer than all the rest
    assert looped("eval", gated.run.path, *SCORING.split(), "--trust-code", "--out", "runs/again") == 0
    assert_same_table(released_v2 / "runs/again/scores.csv", gated.evaluation / "scores.csv")
    assert looped("eval", "models/imported", "--data=data/answers", "--loops=1,2", "--out=runs/answers") == 0
    assert_same_table(released_v2 / "runs/answers/scores.csv", released_v2 / "runs/evals/imported/scores.csv")

    options = "--data data/web --loops 7 --sequences 4 --nproc 1 --trust-code --out again"
    assert looped("analyze", gated.run.path, *options.split()) == 0
    for name in ("geometry", "interaction", "lags", "summary", "pairings"):
        assert_same_table(released_v2 / f"again/{name}.csv", gated.analysis / f"{name}.csv")


def assert_released_logits(model, name):
    expected = V2.recorded("models")[name]
    with torch.no_grad():
        logits = model(torch.tensor([expected["token_ids"]]), loops=6).logits
    assert logits[0, -1, ::8].tolist() == pytest.approx(expected["logits"], abs=2e-4)


@pytest.mark.parametrize("name", V2.recorded("models"))
def test_a_model_gives_the_released_logits_and_text(released_v2, name):
    assert_released_logits(load_model(name, trust_code=True), name)
    generator = TextGenerator(name, device="cpu", trust_code=True)
    completion = generator.generate("The old cat", loops=6, max_new_tokens=12, ignore_eos=True)
    assert completion.token_ids == V2.recorded("models")[name]["token_ids"]


def test_importing_and_exporting_again_give_the_released_models(released_v2):
    from transformers import AutoModelForCausalLM

    V2.unpack(released_v2, "export")
    assert looped("import", "pretrained", "imported", "--layout", "1+1x2+1") == 0
    assert_released_logits(load_model("imported"), "models/imported")
    assert looped("export", "runs/uncut", "again", "--trust-code") == 0
    assert looped("import", "export", "back", "--trust-code") == 0
    assert_released_logits(load_model("back", trust_code=True), "runs/uncut")
    for name in ("export", "again"):
        assert_released_logits(AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True), "runs/uncut")


@pytest.mark.parametrize(
    "keys",
    [
        ["plugins=[examples/gated.py]", "model.initial=gated"],
        ["plugins=[examples/loop_lora.py]", "model.variant=loop_lora"],
        ["plugins=[idea.py, examples/settle.py]", "model.initial=gated", "train.objective=settle"],
    ],
)
def test_the_plugins_that_the_release_showed_pass_the_check(released_v2, keys):
    assert looped("check", "qwen/4x7", "model.layout=1x4", *keys) == 0


def test_a_sync_of_the_moved_store_keeps_its_runs_and_what_was_typed(released_v2, monkeypatch):
    monkeypatch.setenv("LOGNAME", "researcher")
    runs = V2.unpack(released_v2, "mlflow") / "runs"
    before = stored.mlflow_runs(runs)
    assert looped("sync") == 0
    after = {each["name"]: each for each in stored.mlflow_runs(runs)}
    assert sorted(after) == sorted(each["name"] for each in before)
    for old in before:
        new = after[old["name"]]
        assert new["status"] == old["status"] and old["params"].items() <= new["params"].items()
        is_stale = new["tags"].get("looped.eval.status", "").startswith("out of date")
        new["metrics"].pop("tuning_loss/tuned", None)  # which trials gain
        assert new["metrics"] == {key: each for key, each in old["metrics"].items() if not (is_stale and "eval" in key)}
    assert any("eval" in key for each in after.values() for key in each["metrics"])
    (typed,) = (each["tags"] for each in after.values() if each["name"] == "my favourite")
    assert (typed["verdict"], typed["mlflow.note.content"]) == ("keep", "The one for the paper.")


def test_scores_from_rounded_logits_are_out_of_date_until_they_are_made_again(released_v2):
    runs = V2.unpack(released_v2, "mlflow") / "runs"
    study = StudyFolder.open(runs / "studies/rounded")
    (member,) = study.members

    def scores_in_mlflow(key="validation_loss"):
        found = (run for run in stored.mlflow_runs(runs) if run["tags"].get("looped.eval.precision") == "bf16")
        return [run["metrics"].get(f"eval_partial_at_K/{key}") for run in found]

    (before,) = scores_in_mlflow()
    shutil.rmtree(study.report)
    assert looped("report", "rounded") == 0
    assert ["rounded to bf16" in row["reason"] for row in stored.table(study.report / "problems.csv")] == [True] * 2
    assert before and not (study.report / "validation_loss.csv").exists() and scores_in_mlflow() == [None]
    assert looped("export", member.run.path, "refused", "--scores", member.evaluation) == 1

    assert looped("study", "rounded.yaml", "--nproc", 1) == 0
    (((depth, loss),),) = scores_in_mlflow("validation_loss.web")
    assert (depth, loss) != before[0] and loss == pytest.approx(before[0][1], abs=0.01)
    assert len(member.run.attempts()) == 1 and not (study.report / "problems.csv").exists()


def test_conversations_whose_targets_are_the_same_today_pass_without_a_word(released_v2):
    """With the space in its generation prompt, the template gives the release's targets."""
    config = Path("tokenizer/tokenizer_config.json")
    for path in (config, Path("data/chat/manifest.json")):
        path.write_text(path.read_text().replace("assistant:{%", "assistant: {%"))
    assert looped("data", "prepare", "chat.yaml") == 0
    assert why_outdated(Path("data/chat")) is None


def test_conversations_with_other_targets_say_so_and_never_join_new_ones(released_v2, capsys):
    """The model must write the space after the generation prompt, which the release made no target."""
    fingerprint = read_manifest("data/chat").fingerprint
    assert "may now give" in why_outdated(Path("data/chat"))  # its input has moved
    assert looped("data", "prepare", "chat.yaml") == looped("data", "verify", "data/chat") == 0
    assert "would now give other tokens or targets; to pack it again" in capsys.readouterr().err
    assert read_manifest("data/chat").fingerprint == fingerprint
    assert looped("data", "prepare", "chat.yaml", "--out", "data/again") == 0
    base = json.loads(Path("rounded.yaml").read_text())["base"] | {"data.mix": None}
    arms = [{"name": name, "data.path": f"data/{name}"} for name in ("chat", "again")]
    Path("both.yaml").write_text(json.dumps({"base": base, "arms": arms, "evaluate": {"tasks": "none"}}))
    assert "cannot be used together with" in refusal(capsys, "study", "both.yaml", "--nproc", 1)


def test_an_import_says_how_to_get_its_start_token_and_template(released_v2, capsys):
    assert looped("generate", Path("models/imported").absolute(), "--prompt", "The") == 0
    assert "run `looped import pretrained NEW_FOLDER` with its other options again" in capsys.readouterr().err
