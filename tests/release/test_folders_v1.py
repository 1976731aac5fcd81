"""Today's code opens what release 0.1.0 wrote, and gets the same numbers from it."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from data_prep import ShardReader, read_manifest
from looped_common.settings import parse_overrides
from pipeline import TextGenerator, load_model
from pipeline.runtime.run_folder import RunFolder
from pipeline.study.arms import load_study
from pipeline.study.pending import PendingWork
from tests.commands import looped
from tests.release import stored
from tests.release.stored import V1, assert_same_table


def test_the_data_verifies_and_damage_to_it_shows(released):
    assert looped("data", "verify", "data", "--workers", 1) == 0
    shard = released / "data/train/train-000000.tar"
    content = bytearray(shard.read_bytes())
    content[content.index(b"NUMPY") + 140] ^= 1
    shard.write_bytes(content)
    assert looped("data", "verify", "data", "--workers", 1) == 1


def test_the_same_text_packs_to_the_same_data(released):
    recipe = json.loads((released / "tiny.yaml").read_text())["base"]["data.recipe"]
    (released / "recipe.yaml").write_text(json.dumps(recipe | {"out": "again"}))
    assert looped("data", "prepare", "recipe.yaml", "--workers", 1) == 0
    assert (
        read_manifest("again").fingerprint == json.loads((released / "data/manifest.json").read_text())["fingerprint"]
    )
    assert ShardReader("data", "val").read([0, 7]).shape == (2, 48)


def test_status_reads_the_runs(run, capsys):
    assert looped("status") == 0
    output = capsys.readouterr().out
    assert "finished" in output
    assert "H+LG" in output or run.name in output


def test_evaluation_gives_the_released_scores(released, run):
    options = "--tasks knowledge --task-data tasks --data data --loops 2,4,8 --sequences 12 --precision fp32 --nproc 1"
    # Outside runs/, MLflow would need a new store, which takes longer than the evaluation.
    V1.unpack(released, "mlflow")
    assert looped("eval", run, *options.split(), "--out", "runs/again") == 0
    assert_same_table(released / "runs/again/scores.csv", run / "eval/scores.csv")

    def logprobs(folder):
        rows = pq.read_table(folder / "items.parquet").to_pylist()
        return {(row["task"], row["item"], row["loops"], n): p for row in rows for n, p in enumerate(row["logprobs"])}

    assert logprobs(released / "runs/again") == pytest.approx(logprobs(run / "eval"), rel=1e-4)


def test_analysis_gives_the_released_tables(released, run):
    assert looped("analyze", run, "--data", "data", "--loops", 7, "--sequences", 4, "--nproc", 1, "--out", "again") == 0
    for name in ("geometry", "interaction", "lags", "summary", "pairings"):
        assert_same_table(released / f"again/{name}.csv", run / f"analysis/{name}.csv")


def test_the_study_redoes_nothing_and_reports_the_same_numbers(released):
    V1.unpack(released, "mlflow")
    report, before = released / "runs/studies/tiny/report", stored.modified("data/**/*", "runs/qwen-*/**/*")
    expected = shutil.move(report, released / "expected")
    assert looped("study", "tiny.yaml", "--nproc", 1) == 0
    assert stored.modified("data/**/*", "runs/qwen-*/**/*") == before
    assert (report / "index.html").is_file()
    for name in ("all_scores", "all_differences", "verdicts", "validation_loss_best_loops", "knowledge_best_loops"):
        assert_same_table(report / f"{name}.csv", expected / f"{name}.csv")
    assert {path.name for path in expected.iterdir()} <= {path.name for path in report.iterdir()}


def test_the_model_and_its_exports_give_the_released_logits_and_text(released, run):
    from transformers import AutoModelForCausalLM

    expected = V1.recorded("run")
    completion = TextGenerator(run, device="cpu").generate("The old cat", loops=6, max_new_tokens=12, ignore_eos=True)
    assert (completion.text, completion.token_ids) == (expected["text"], expected["token_ids"])

    V1.unpack(released, "export")
    assert looped("export", run, "again") == 0
    exports = [AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True) for name in ("export", "again")]
    assert looped("import", "export", "back") == 0
    for model in (load_model(run), load_model("back"), *exports):
        with torch.no_grad():
            logits = model(torch.tensor([expected["token_ids"]]), loops=6).logits
        assert logits[0, -1, ::8].tolist() == pytest.approx(expected["logits"], abs=2e-4)


def as_if_made_in(folder):
    """Rewrite the store's paths, and its hashes of them, to what the release would have written in `folder`."""
    changes = {f"{stored.MADE_IN}/runs": f"{folder}/runs"}

    def changed(text):
        for old, new in changes.items():
            text = text.replace(old, new)
        return text

    for old, text in json.loads((folder / "hashed.json").read_text()).items():
        new = hashlib.sha256(changed(text).encode()).hexdigest()
        changes |= {old[:length]: new[:length] for length in (32, 16)}
    with closing(sqlite3.connect(folder / "runs/mlflow.db")) as database, database:
        database.create_function("changed", 1, changed)
        for table, column in {
            "experiments": "artifact_location",
            "experiment_tags": "value",
            "runs": "artifact_uri",
            "tags": "value",
            "logged_models": "artifact_location",
            "logged_model_tags": "tag_value",
        }.items():
            database.execute(f"UPDATE {table} SET {column} = changed({column})")


def test_a_sync_keeps_the_released_store_and_what_was_typed_into_it(released, monkeypatch):
    monkeypatch.setenv("LOGNAME", "researcher")
    as_if_made_in(V1.unpack(released, "mlflow"))
    before = stored.mlflow_runs(released / "runs")
    assert looped("sync") == 0
    after = {each["id"]: each for each in stored.mlflow_runs(released / "runs")}
    assert after.keys() == {each["id"] for each in before}
    for old in before:
        new = after[old["id"]]
        assert (new["name"], new["status"]) == (old["name"], old["status"])
        tags = {
            key: value for key, value in old["tags"].items() if not key.startswith(("looped.digest", "looped.place"))
        }
        for part, expected in {"params": old["params"], "metrics": old["metrics"], "tags": tags}.items():
            assert {key: new[part].get(key) for key in expected} == expected
    (typed,) = (each["tags"] for each in after.values() if each["name"] == "my favourite")
    assert (typed["verdict"], typed["mlflow.note.content"]) == ("keep", "The one for the paper.")


def test_a_sync_of_the_moved_store_gives_the_same_runs(released):
    def by_run(found):
        return {each["tags"]["looped.id"]: each for each in found if each["tags"]["looped.kind"] == "run"}

    runs = V1.unpack(released, "mlflow") / "runs"
    before = stored.mlflow_runs(runs)
    assert looped("sync") == 0
    after = stored.mlflow_runs(runs)
    assert len(after) == len(before) == 5
    (study,) = (each for each in after if each["tags"]["looped.kind"] == "study")
    for key, old in by_run(before).items():
        new = by_run(after)[key]
        assert new["tags"]["mlflow.parentRunId"] == study["id"]
        assert new["tags"]["looped.model"].startswith(str(runs))
        for part in ("params", "metrics"):
            assert {name: new[part].get(name) for name in old[part]} == old[part]
    # The release leaves what was typed in the old experiment; anywhere will do.
    client = stored.mlflow_client(runs)
    assert client.search_runs([each.experiment_id for each in client.search_experiments()], "tags.verdict = 'keep'")


@pytest.mark.parametrize(
    ("changes", "is_current"), [([], True), (["evaluate.loops=1"], False), (["evaluate.limit=3"], False)]
)
def test_scores_of_a_deleted_model_stand_only_for_what_was_asked(released, changes, is_current):
    pending = PendingWork(load_study("tiny.yaml", parse_overrides(changes)))
    for run in released.glob("runs/qwen-*"):
        shutil.rmtree(run / "model")
    pending.list_members()
    states = {work.requests[0].status().state for work in pending.members}
    assert states == {"weights gone"} if is_current else "weights gone" not in states


def test_changed_weights_of_a_pruned_run_are_not_taken_for_the_trained_ones(released, run):
    shutil.rmtree(run / "checkpoints")
    assert not RunFolder(run).has_changed_weights()
    save_file(
        {name: 0.5 * each for name, each in load_file(run / "model/model.safetensors").items()}, run / "model/new"
    )
    (run / "model/new").replace(run / "model/model.safetensors")
    assert RunFolder(run).has_changed_weights()
