"""Huginn, Ouro and Nanbeige. The oracles are the makers' logits, transformers' layers, and Huginn's equations."""

import json
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from looped_common.errors import UserError
from pipeline import TextGenerator, load_model
from pipeline.analyze import AnalysisRequest, analyze
from pipeline.evaluate import EvalRequest, evaluate
from pipeline.model import ModelError, ModelFolder
from pipeline.train.config import build_config
from pipeline.train.job import preflight
from pipeline.train.parents import first_model
from tests.convert.samples import VOCAB_SIZE, load, looped, write_byte_tokenizer
from tests.convert.test_import import edit_config, pretrained
from tests.tiny import random_ids

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["huginn", "ouro"])
def test_a_released_format_gives_the_makers_logits_in_every_command(name, real_data, tmp_path):
    expected, folder = load_file(real_data / f"checkpoints/{name}-expected.safetensors"), tmp_path / "model"
    by_loops = {int(key.removeprefix("logits_")): value for key, value in expected.items() if key.startswith("logits_")}
    ids, deepest = expected["input_ids"], max(by_loops)
    assert "warning" not in looped("import", real_data / "checkpoints" / name, folder).stderr
    looped("export", folder, tmp_path / "export")
    model, exported = load_model(folder), load(tmp_path / "export")
    for loops, logits in by_loops.items():
        assert_close(model(ids, loops).logits, logits)
        assert_close(exported(ids, loops=loops).logits, logits)
    if name == "ouro":
        gates = [model.variant.exit_logit(model.read_out(state)) for state in model.sweep(ids, range(1, deepest + 1))]
        theirs = expected["gate_logits"].view(-1, *ids.shape)
        assert_close(torch.stack(gates)[: len(theirs)], theirs)

    row = next(index for index, row in enumerate(ids) if row[:5].all())  # the end token cannot be typed
    prompt = " ".join(f"w{token}" for token in ids[row, :5].tolist())
    for loops, logits in by_loops.items():
        completion = TextGenerator(folder, "cpu").generate(prompt, loops=loops, max_new_tokens=1)
        assert completion.token_ids == [logits[row, 4].argmax()]

    text, data = tmp_path / "text.jsonl", tmp_path / "data"
    text.write_text("".join(json.dumps({"text": f"w{i} w{i + 1} w3 w{i + 2}"}) + "\n" for i in range(1, 60)))
    options = ["--seq-len", 8, "--val-fraction", 0.3, "--workers", 1, "--eos-token", "<|end|>", "encoder=tokenizers"]
    looped("data", "prepare", "--input", text, "--tokenizer", folder, "--out", data, *options)
    scores = evaluate(EvalRequest(model=folder, data=data, loops=[1, 4], out=tmp_path / "eval"))
    assert len({score.value for score in scores}) == 2
    analyze(AnalysisRequest(model=folder, data=data, out=tmp_path / "analysis", sequences=2, resamples=100, loops=4))
    assert (tmp_path / "analysis/analysis.json").is_file()
    train = {"steps": 1, "global_batch": 2, "init_from": str(folder), "allow_untrained": ["variant.exit_gate.*"]}
    job = preflight(build_config([{"data": {"path": str(data)}, "train": train, "run.root": str(tmp_path)}], "test"), 1)
    assert_close(first_model(job.config, None).eval()(ids, deepest).logits, by_loops[deepest])
    assert job.config.model.context_length == 64


def write_checkpoint(folder, settings, tensors, shards=3):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    places = {name: f"part-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name].bfloat16() for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    write_byte_tokenizer(folder / "tokenizer.json")


def huginn(folder, width=24, inner=40, heads=3):
    """Unlike the sample in every size, and padded, sharded and in bf16. Returns its tensors."""
    torch.manual_seed(0)
    shapes = {"wte.weight": (264, width), "ln_f.weight": (width,), "adapter.weight": (width, 2 * width)}
    for block in ("prelude.0", "prelude.1", "core_block.0", "coda.0", "coda.1"):
        shapes |= {f"{block}.norm_{number}.weight": (width,) for number in (1, 2, 3, 4)}
        shapes |= {f"{block}.attn.Wqkv.weight": (3 * width, width), f"{block}.attn.proj.weight": (width, width)}
        shapes |= {f"{block}.mlp.fc.weight": (2 * inner, width), f"{block}.mlp.proj.weight": (width, inner)}
        shapes[f"{block}.attn.qk_bias"] = (2, 1, heads, width // heads)
    tensors = {name: (0.2 * torch.randn(shape) + (len(shape) == 1)).bfloat16() for name, shape in shapes.items()}
    settings = {"model_type": "huginn_raven", "n_embd": width, "intermediate_size": inner, "num_attention_heads": heads}
    settings |= {"n_layers_in_recurrent_block": 1, "mean_recurrence": 3, "rope_base": 300, "norm_eps": 1e-3}
    settings |= {"vocab_size": VOCAB_SIZE, "padded_vocab_size": 264, "padding_multiple": 4096, "eos_token_id": 256}
    stored = {f"transformer.{name}": tensor for name, tensor in tensors.items()}
    write_checkpoint(
        folder, settings, stored | {"lm_head.weight": tensors["wte.weight"].clone(), "freqs_cis": torch.ones(3)}
    )
    return tensors


def huginn_logits(tensors, ids, state, loops):
    w = {name: tensor.float() for name, tensor in tensors.items()}
    turn = torch.exp(1j * torch.arange(ids.shape[1])[:, None, None] * 300 ** -(torch.arange(0, 8, 2) / 8))

    def norm(x, name):
        return F.rms_norm(x, (24,), w[f"{name}.weight"], 1e-3)

    def block(x, at):
        q, k, v = (norm(x, f"{at}.norm_1") @ w[f"{at}.attn.Wqkv.weight"].T).unflatten(-1, (3, 3, 8)).unbind(2)
        pairs = (torch.stack((q, k)) + w[f"{at}.attn.qk_bias"][:, None]).unflatten(-1, (4, 2))
        q, k = torch.view_as_real(torch.view_as_complex(pairs) * turn).flatten(-2)
        mixed = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True)
        x = norm(x + mixed.transpose(1, 2).flatten(2) @ w[f"{at}.attn.proj.weight"].T, f"{at}.norm_2")
        gate, up = (norm(x, f"{at}.norm_3") @ w[f"{at}.mlp.fc.weight"].T).chunk(2, -1)
        return norm(x + (F.silu(gate) * up) @ w[f"{at}.mlp.proj.weight"].T, f"{at}.norm_4")

    embedded = block(block(w["wte.weight"][ids] * math.sqrt(24), "prelude.0"), "prelude.1")
    for _ in range(loops):
        state = block(torch.cat((state, embedded), -1) @ w["adapter.weight"].T, "core_block.0")
    return norm(block(block(norm(state, "ln_f"), "coda.0"), "coda.1"), "ln_f") @ w["wte.weight"].T


def test_huginns_sizes_come_from_its_config(tmp_path):
    tensors, ids = huginn(tmp_path / "hf"), random_ids()
    looped("import", tmp_path / "hf", tmp_path / "out", "--layout", "2+1x5+2")
    model = load_model(tmp_path / "out")
    assert (model.config.layout, model.config.context_length) == ("2+1x5+2", 4096)
    for loops in (1, 5):
        assert_close(model(ids, loops).logits, huginn_logits(tensors, ids, model.embed(ids).hidden, loops))


@pytest.mark.parametrize(
    ("settings", "loops"),
    [({"num_loops": 2}, 2), ({"num_loops": 2, "loop_loss_weights": [0.1, 0.2], "skip_loop_final_norm": True}, 3)],
)
def test_nanbeige_is_a_llama_run_again_and_again(settings, loops, tmp_path):
    source, ids = tmp_path / "hf", random_ids()
    llama = pretrained(source, "llama", torch.bfloat16, "20KB", num_hidden_layers=2, head_dim=16)
    edit_config(source, model_type="nanbeige", auto_map={"AutoModelForCausalLM": "own.Model"}, **settings)
    looped("import", source, tmp_path / "out")
    model, hidden, last_norm = load_model(tmp_path / "out"), llama.model.embed_tokens(ids), torch.nn.Identity()
    assert model.layout.loops == loops
    if "skip_loop_final_norm" in settings:
        llama.model.norm, last_norm = last_norm, llama.model.norm
    for count in (1, 2, 3):
        hidden = llama.model(inputs_embeds=hidden, use_cache=False).last_hidden_state
        assert_close(model(ids, count).logits, llama.lm_head(last_norm(hidden)))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"bias": True}, [], "bias is True"),
        ({"qk_bias": False}, [], "qk_bias is False"),
        ({"num_key_value_heads": 1}, [], "num_key_value_heads is 1"),
        ({"test_time_noise": 0.1}, [], "test_time_noise"),
        ({"init_values": {"embed_scale": 1}}, [], "init_values.embed_scale is 1"),
        ({"n_embd": "wide"}, [], "n_embd must be a whole number"),
        ({"intermediate_size": 20}, [], r"down_proj.weight is \[24, 40\], but the config calls for \[24, 20\]"),
        ({}, ["--layout", "1+2x3+2"], r"looped already, as 2\+1x3\+2"),
        ({"model_type": "nanbeige", "loop_share_kv": True}, [], "loop_share_kv is True"),
        ({"model_type": "nanbeige", "emb_neighbor_num": 4}, [], "emb_neighbor_num is 4"),
        ({"model_type": "nanbeige", "hidden_size": 24, "mlp_bias": True}, [], "mlp_bias is True"),
        ({"model_type": "ouro", "total_ut_steps": 0}, [], "total_ut_steps must be"),
        ({"model_type": "ouro", "early_exit_step": 2}, [], "early_exit_step is 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, options, message, tmp_path):
    huginn(tmp_path / "hf")
    edit_config(tmp_path / "hf", **changes)
    with pytest.raises((UserError, ModelError), match=message):
        looped("import", tmp_path / "hf", tmp_path / "out", *options)
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]


def test_other_blocks_in_huginns_format_are_refused(tmp_path):
    huginn(tmp_path / "hf")
    for path in (tmp_path / "hf").glob("*.safetensors"):
        save_file({name: each.clone() for name, each in load_file(path).items() if "norm_3" not in name}, path)
    with pytest.raises(UserError, match="has no norm_3"):
        looped("import", tmp_path / "hf", tmp_path / "out")


@pytest.mark.slow
def test_an_import_holds_one_copy_of_the_weights(tmp_path):
    huginn(tmp_path / "small")
    size = 4 * sum(tensor.numel() for tensor in huginn(tmp_path / "large", 1536, 4096, 12).values())
    script = """import pathlib, re
from pipeline.convert.importing import import_model
for name in ("small", "large"):
    import_model(name, pathlib.Path(f"{name}-out"))
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split())
    assert 0.5 < 1024 * (after - before) / size < 1.25
    assert ModelFolder.open(tmp_path / "large-out").weights.stat().st_size == pytest.approx(size, rel=0.01)
