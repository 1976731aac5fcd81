import json

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from pipeline import load_model
from pipeline.model import ModelError, ModelFolder
from tests.tiny import SCHEMES, random_ids, tiny_model


@pytest.fixture
def tokenizer(tmp_path):
    built = Tokenizer(models.WordLevel({f"w{n}": n for n in range(50)}, unk_token="w0"))
    built.add_special_tokens(["<eos>"])
    built.save(str(tmp_path / "words.json"))
    return tmp_path / "words.json"


@pytest.fixture
def folder(tmp_path):
    tiny_model(history="channel").save(tmp_path / "model")
    return tmp_path / "model"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("settings", SCHEMES.values(), ids=SCHEMES)
def test_round_trip(settings, tmp_path):
    model, ids = tiny_model(**settings), random_ids()
    model.save(tmp_path)
    loaded = load_model(str(tmp_path))
    assert loaded.config == model.config
    assert torch.equal(loaded(ids, 6).logits, model(ids, 6).logits)
    assert (loaded.lm_head.weight is loaded.embed_tokens.weight) == model.config.tie_word_embeddings
    assert not loaded.training
    assert all(parameter.requires_grad for parameter in loaded.parameters())


@pytest.mark.parametrize("family", ["llama", "qwen"])
def test_the_trunks_tensor_names(family, tmp_path):
    layer = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    layer += ["input_layernorm", "post_attention_layernorm"]
    layer += ["self_attn.q_norm", "self_attn.k_norm"] if family == "qwen" else []
    names = {f"{block}.{name}.weight" for block in ("prelude.0", "core.0", "core.1", "coda.0") for name in layer}
    names |= {"embed_tokens.weight", "norm.weight", "lm_head.weight"}
    model = tiny_model(family=family)
    model.save(tmp_path)
    assert set(model.state_dict()) == names
    assert set(load_file(tmp_path / "model.safetensors")) == names - {"lm_head.weight" if family == "qwen" else ""}


@pytest.mark.parametrize(
    ("scheme", "shapes"),
    [
        ("initial-scalar", {"initial.alpha": [1]}),
        ("initial-channel", {"initial.a": [32], "initial.b": [32]}),
        ("initial-residual_channel", {"initial.delta_a": [32], "initial.b": [32]}),
        ("initial-dense", {"initial.w_h": [32, 32], "initial.w_0": [32, 32]}),
        ("history-scalar", {"history.lags.0": [1], "history.lags.1": [1]}),
        ("history-channel", {"history.lags.0": [32], "history.lags.1": [32]}),
        ("history-dense", {"history.lags.0": [32, 32], "history.lags.1": [32, 32]}),
        ("loop_gate", {"time.q": [8]}),
        ("branch_gate", {"time.q": [3, 2, 8]}),
        ("adaln", {"time.gate": [3, 2, 32, 8], "time.scale": [3, 2, 32, 8]}),
    ],
)
def test_the_adapters_tensor_names(scheme, shapes, tmp_path):
    model, trunk = tiny_model(layout="3x4", **SCHEMES[scheme]), tiny_model(layout="3x4").state_dict()
    model.save(tmp_path)
    for tensors in (model.state_dict(), load_file(tmp_path / "model.safetensors")):
        assert {name: list(tensor.shape) for name, tensor in tensors.items() if name not in trunk} == shapes


def test_a_run_folder_leads_to_its_model_with_tokenizer_and_lineage(tmp_path, tokenizer):
    tiny_model().save(tmp_path / "run/model", tokenizer=str(tokenizer), eos_token="<eos>", lineage={"step": 3})
    opened = ModelFolder.open(tmp_path / "run")
    assert (opened.eos_token, opened.lineage) == ("<eos>", {"step": 3})
    assert opened.tokenizer.read_bytes() == tokenizer.read_bytes()
    assert set(contents(opened.path)) == {"checks.json", "config.json", "model.safetensors", "tokenizer.json"}
    assert len({path.stat().st_mode for path in opened.path.iterdir()}) == 1


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny_model().save("~/model")
    assert ModelFolder.open("~/model").path == tmp_path / "model"


def test_a_model_saved_in_bf16_loads_in_fp32(tmp_path):
    tiny_model().bfloat16().save(tmp_path)
    assert {parameter.dtype for parameter in load_model(tmp_path).parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4}, "format version 4 is newer"),
        ({"format_version": None}, "not a Looped model; `looped import`"),
        ({"histroy": "dense"}, r"config\.json: .*histroy"),
        ({"layout": "4"}, r"config\.json: model\.layout"),
        ({"history_window": 3}, r"history\.lags\.2 is missing"),
        ({"history": "none"}, r"history\.lags\.0 is \[32\], but the config calls for no such tensor"),
        ({"vocab_size": 98}, r"embed_tokens\.weight is \[97, 32\], but the config calls for \[98, 32\]"),
        ({"tie_word_embeddings": False}, r"lm_head\.weight is missing"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    with pytest.raises(ModelError, match=message):
        load_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(folder, encoding):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding=encoding, newline="\r\n")
    assert ModelFolder.open(folder).config.history == "channel"


@pytest.mark.parametrize(("name", "message"), [("config.json", "not a valid JSON"), ("model.safetensors", "damaged")])
def test_a_cut_or_missing_file_is_named(folder, name, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:-10])
    with pytest.raises(ModelError, match=f"{name}: {message}"):
        load_model(folder)
    (folder / name).unlink()
    with pytest.raises(ModelError, match=f"has no {name}"):
        load_model(folder)


def test_a_missing_tokenizer_is_named(folder):
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        _ = ModelFolder.open(folder).tokenizer


def test_a_refused_save_leaves_the_old_model(folder, tokenizer):
    tiny_model().save(folder, tokenizer, "<eos>")
    before = contents(folder)
    for vocab_size, options, message in [
        (97, {"tokenizer": tokenizer, "eos_token": "</s>"}, "eos_token: '</s>' is not a token"),
        (97, {"tokenizer": folder / "config.json"}, "not a readable tokenizer"),
        (50, {"tokenizer": tokenizer}, r"ids up to 50, beyond model\.vocab_size"),
        (50, {}, r"ids up to 50, beyond model\.vocab_size"),  # the tokenizer that is already there
    ]:
        with pytest.raises(ModelError, match=message):
            tiny_model(seed=1, vocab_size=vocab_size).save(folder, **options)
        assert contents(folder) == before
