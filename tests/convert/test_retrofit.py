"""The lossless import, the choice of a core, and averaged models."""

import csv
import json
import re

import pytest
import torch
from safetensors.torch import load_file

from data_prep import Vocabulary
from looped_common.errors import UserError
from pipeline import load_model
from pipeline.model import ModelError, ModelFolder
from tests.convert.samples import EOS, byte_model, load, looped, save
from tests.convert.test_import import MOE, assert_close, pretrained
from tests.model import equations
from tests.tiny import random_ids, tiny_config, tiny_model


@pytest.mark.parametrize("settings", [{"model_type": "llama", "tie_word_embeddings": True}, MOE], ids=["llama", "moe"])
@torch.no_grad()
def test_a_lossless_import_is_its_parent_at_every_loop_count(tmp_path, settings):
    original, ids = pretrained(tmp_path / "hf", **settings), random_ids()
    looped("import", tmp_path / "hf", tmp_path / "out", "--layout", "2+3x4+2", "--lossless")
    model, expected = load_model(tmp_path / "out"), original(ids).logits
    for loops in (1, 2, 4, 13):
        assert_close(model(ids, loops).logits, expected)
    assert model.config.layout == "2+3x4+2" and not model.loop_mix.weight.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layout", "1+2x3+1"], r"has 4 layers, but --lossless keeps all 7.*as in 4\+2x3\+1, 1\+5x3\+1, 1\+2x3\+4$"),
        (["--layout", "6+2x3+1"], r"has 9 layers.*as in 4\+2x3\+1$"),
        (["--layout", "9+9x3+9"], r"as in 0\+7x3\+0$"),
        ([], "give --layout"),
        (["--layout", "2+3x2+2", "--core", "2-4"], "no --core"),
    ],
)
def test_a_lossless_layout_keeps_every_layer(tmp_path, options, message):
    pretrained(tmp_path / "hf")
    with pytest.raises(UserError, match=message):
        looped("import", tmp_path / "hf", tmp_path / "out", "--lossless", *options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("more", [{}, {"initial": "dense", "history": "channel", "time": "loop_gate"}], ids=str)
@pytest.mark.parametrize("loops", [1, 4, 6])
@torch.no_grad()
def test_the_mix_and_the_adapters_follow_their_equations(more, loops):
    model, ids = tiny_model(loop_mix=True, variant="loop_lora", **more), random_ids(1)
    assert_close(model(ids, loops).logits[0].double(), equations.logits(model, ids[0], loops))


@pytest.mark.parametrize(
    ("other", "refusal"),
    [
        ({"loop_norm": True}, "model.loop_mix: cannot be combined with model.loop_norm"),
        ({"lanes": 2}, "model.lanes: cannot be combined with model.loop_mix"),
        ({"variant": "ouro"}, "model.loop_mix: cannot be combined with model.variant ouro"),
    ],
)
def test_the_mix_is_refused_where_a_closed_loop_would_still_change_the_state(other, refusal):
    with pytest.raises(ModelError, match=refusal):
        tiny_config(loop_mix=True, **other)


@torch.no_grad()
def test_spans_cost_what_repeating_their_layers_costs_in_transformers(tmp_path):
    original = pretrained(tmp_path / "hf", "llama", num_hidden_layers=4, max_position_embeddings=16)
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "Loops are a cheap way to buy depth, or so they say."}))
    looped("import", tmp_path / "hf", tmp_path / "plain")
    options = ["--text", tmp_path / "text.jsonl", "--text-tokens", 40, "--loops", 3, "--longest", 3]
    output = looped("spans", tmp_path / "hf", *options, "--out", tmp_path / "spans").output
    looped("spans", tmp_path / "plain", *options, "--out", tmp_path / "again")
    table = (tmp_path / "spans/spans.csv").read_text()
    assert (tmp_path / "again/spans.csv").read_text() == table

    ids = torch.tensor(
        Vocabulary.open(tmp_path / "plain").encode(["Loops are a cheap way to buy depth, or so they say."])
    )
    layers = list(original.model.layers)

    def loss(order):
        original.model.layers = torch.nn.ModuleList(layers[index] for index in order)
        original.config.num_hidden_layers = len(order)
        rows = ids[:, :40].split(16, 1)
        return sum((row.numel() - 1) * original(row, labels=row, use_cache=False).loss.item() for row in rows) / 37

    rows, plain = list(csv.DictReader(table.splitlines())), loss(range(4))
    assert len(rows) == 4 + 3 + 2 and [int(row["rank"]) for row in rows] == [*range(1, 10)]
    for row in rows:
        first, stop = int(row["first"]), int(row["last"]) + 1
        expected = loss([*range(first), *[*range(first, stop)] * 3, *range(stop, 4)])
        assert (float(row["loss"]), float(row["increase"])) == pytest.approx((expected, expected - plain), abs=1e-5)
        assert row["layout"] == f"{first}+{stop - first}x3+{4 - stop}"
    assert [float(row["loss"]) for row in rows] == sorted(float(row["loss"]) for row in rows)
    assert rows[0]["layout"] in output and (tmp_path / "spans/spans.png").stat().st_size
    with pytest.raises(UserError, match="is looped already"):
        looped("spans", save(byte_model(), tmp_path / "looped"), *options, "--out", tmp_path / "none")


@pytest.fixture
def without_mlflow(monkeypatch):
    monkeypatch.setattr("pipeline.tracking.try_sync", lambda _: None)


def test_an_average_is_the_mean_and_has_seen_what_any_parent_has(tmp_path, without_mlflow):
    def lineage(name, masked):
        recipe = {"data.mask_documents": True, "optim.lr": masked}
        return {"run_id": name, "step": 3, "recipe": recipe, "trained_on": [{"fingerprint": name}]}

    models = [byte_model(seed=seed, layout=f"1+2x{4 + seed}+1", max_position_embeddings=64 - seed) for seed in range(3)]
    folders = [save(model, tmp_path / str(at), lineage(f"r{at}", at)) for at, model in enumerate(models)]
    assert "unrelated" in looped("average", *folders, "--out", tmp_path / "mean").output
    for name, found in load_file(tmp_path / "mean/model.safetensors").items():
        assert_close(found, sum(model.get_parameter(name) for model in models) / 3, atol=1e-6)
    mean = ModelFolder.open(tmp_path / "mean")
    assert (mean.config.layout, mean.config.context_length, mean.eos_token) == ("1+2x4+1", 62, EOS)
    assert [each["run_id"] for each in mean.lineage["averaged_from"]] == ["r0", "r1", "r2"]
    assert [each["fingerprint"] for each in mean.lineage["trained_on"]] == ["r0", "r1", "r2"]
    assert mean.lineage["recipe"] == {"data.mask_documents": True}

    assert "unrelated" not in looped("average", folders[0], tmp_path / "mean", "--out", tmp_path / "twice").output
    looped("export", tmp_path / "twice", tmp_path / "export")
    assert_close(load(tmp_path / "export")(random_ids()).logits, load_model(tmp_path / "twice")(random_ids()).logits)
    assert str(tmp_path) not in (tmp_path / "export/README.md").read_text()


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({}, {"rope_theta": 10.0}, "its rope_theta is 10.0, but 1000000.0"),
        ({}, {"layout": "2+1x4+1"}, re.escape("its layout is 2+1x4+1, but 1+2x4+1")),
        ({}, {"initial": "scalar"}, "its initial is scalar"),
        ({"residual_scale": "inverse_k"}, {"layout": "1+2x2+1"}, "its branch_scale is 0.5"),
        ({"variant": "loop_lora"}, {"layout": "1+2x2+1"}, "differs from the others in variant.adapters.2"),
    ],
)
def test_models_that_differ_in_meaning_are_not_averaged(tmp_path, ours, theirs, message):
    folders = [save(byte_model(**keys), tmp_path / str(at)) for at, keys in enumerate((ours, ours | theirs))]
    with pytest.raises(UserError, match=message):
        looped("average", *folders, "--out", tmp_path / "mean")
    assert not (tmp_path / "mean").exists()


def test_models_of_two_vocabularies_are_not_averaged(tmp_path):
    first, second = (save(byte_model(), tmp_path / name) for name in "ab")
    content = json.loads((second / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (second / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match="has another tokenizer"):
        looped("average", first, second, "--out", tmp_path / "mean")
