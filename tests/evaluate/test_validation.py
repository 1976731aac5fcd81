import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

from data_prep import ShardReader, load_tokenizer, read_manifest
from looped_common.errors import UserError
from looped_common.files import sha256_file
from pipeline import load_model
from pipeline.evaluate import EvalRequest, evaluate, is_up_to_date, read_record, read_scores


@pytest.mark.parametrize("settings", [{"history": "channel"}, {"time": "loop_gate"}])
def test_loss_equals_a_plain_forward_pass_at_each_loop_count(save_model, shards, tmp_path, settings):
    folder = save_model(**settings)
    scores = evaluate(EvalRequest(model=folder, data=shards, loops="1,4,6", batch_tokens=100, out=tmp_path))

    reader, model = ShardReader(shards, "val"), load_model(folder)
    ids = torch.from_numpy(reader.read(range(len(reader))))
    stored = pq.read_table(tmp_path / "validation.parquet").to_pylist()
    for score in scores:
        logits = model(ids, loops=score.loops).logits.detach()
        expected = F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none").mean(1)
        assert [row["loss"] for row in stored if row["loops"] == score.loops] == pytest.approx(expected, abs=1e-5)
        assert score.ci_low < score.value == pytest.approx(expected.mean().item(), abs=1e-5)
        assert (score.task, score.metric, score.n, score.partial) == ("validation", "loss", len(ids), False)
    assert [(score.depth, score.regime) for score in scores] == [
        (4, "under-unrolling"),
        (10, "horizon"),
        (14, "extrapolation"),
    ]
    assert read_scores(tmp_path) == scores


@pytest.mark.parametrize(("layout", "loops"), [("1x2", [1, 2, 3, 4, 5, 6]), ("3x1", [1])])
def test_defaults_and_record(save_model, shards, tmp_path, layout, loops):
    folder = save_model(layout=layout)
    scores = evaluate(EvalRequest(model=folder, data=shards, limit=3, out=tmp_path))

    assert [(score.loops, score.n, score.partial) for score in scores] == [(count, 3, True) for count in loops]
    expected = {
        "weights_sha256": sha256_file(folder / "model.safetensors"),
        "data_fingerprint": read_manifest(shards).fingerprint,
        "lineage": {"step": 7},
        "layout": f"0+{layout}+0",
        "loops": loops,
        "tasks": [],
        "limit": 3,
        "precision": "fp32" if not torch.cuda.is_available() else "bf16",
    }
    assert {key: read_record(tmp_path)[key] for key in expected} == expected
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_up_to_date_follows_content_and_not_paths(save_model, shards, tmp_path):
    folder = save_model(tmp_path / "run" / "model")
    options = {"model": tmp_path / "run", "data": shards, "loops": "2", "out": tmp_path / "out"}
    assert not is_up_to_date(EvalRequest(**options))
    evaluate(EvalRequest(**options))

    moved = shutil.copytree(folder, tmp_path / "moved")
    for change in ({}, {"model": moved}, {"batch_tokens": 64}):
        assert is_up_to_date(EvalRequest(**options | change))
    for change in ({"loops": "2,3"}, {"limit": 1}, {"precision": "bf16"}, {"tasks": "piqa"}):
        assert not is_up_to_date(EvalRequest(**options | change))
    save_model(folder, seed=1)
    assert not is_up_to_date(EvalRequest(**options))
    (tmp_path / "out" / "scores.csv").unlink()
    assert not is_up_to_date(EvalRequest(**options | {"model": moved}))


def test_shards_are_scored_only_if_each_id_means_the_same_to_the_model(model_folder, shards, tmp_path):
    other = shutil.copytree(model_folder, tmp_path / "other")
    tokenizer = load_tokenizer(other)
    tokenizer.add_tokens(["riverbank"])
    tokenizer.save(str(other / "tokenizer.json"))
    with_added, plain = (
        evaluate(EvalRequest(model=model, data=shards, loops="2", out=tmp_path / model.name / "eval"))
        for model in (other, model_folder)
    )
    assert with_added[0].value == plain[0].value

    content = json.loads(tokenizer.to_str())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match="another tokenizer"):
        evaluate(EvalRequest(model=other, data=shards, out=tmp_path / "out"))
    assert not (tmp_path / "out").exists()
