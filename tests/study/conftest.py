import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from pipeline.train.reference import train_plainly
from tests.shards import EOS, make_data, tiny_run


@pytest.fixture
def write_study(tmp_path, monkeypatch):
    """Writes mine.yaml, a study of tiny models on made-up text, in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def write(**content):
        make_data(tmp_path)
        recipe = {"input": "text.jsonl", "tokenizer": "tokenizer.json", "seq_len": 16, "val_fraction": 0.1}
        base = tiny_run("shards") | {"data.recipe": recipe}
        study = {"base": base, "evaluate": {"tasks": "none"}, "analyze": False}
        (tmp_path / "mine.yaml").write_text(json.dumps(study | content))

    return write


@pytest.fixture
def without_pictures(monkeypatch, no_pictures):
    """Nor MLflow. Together they take most of a tiny study's time, and have tests of their own."""
    monkeypatch.setattr("pipeline.study.running.mirroring_study", nullcontext)
    monkeypatch.setattr("pipeline.tracking.try_sync", lambda _: None)


@pytest.fixture
def trained(monkeypatch, in_this_process, without_pictures):
    """The configs that studies train, in order. The plain trainer does it, as a launch takes longer than a tiny run."""
    configs = []

    def launch(job, *_, **__):
        config, run, steps = job.config, job.run, job.steps
        configs.append(config)
        run.create({"id": run.path.name, **job.describe()}, json.loads((job.data / "manifest.json").read_text()))
        run.write_config(config.model_dump())
        attempt, result = run.begin_attempt(1, "cpu"), train_plainly(config, [config.optim.lr] * steps)
        outcome = "finished" if result.model.embed_tokens.weight.abs().max() < 1e6 else "diverged"
        if outcome == "finished":
            result.model.save(run.model, tokenizer=job.data / "tokenizer.json", eos_token=EOS)
        run.end_attempt(attempt, outcome, "")
        return SimpleNamespace(outcome=outcome, reason="")

    monkeypatch.setattr("pipeline.study.stages.launch", launch)
    return configs
