import json
import re
import shutil
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from data_prep import tokenizer_hash
from looped_common.errors import UserError
from looped_common.settings import find_config, read_layers
from pipeline import TextGenerator, load_model
from pipeline.model import ModelError, ModelFolder
from pipeline.train.config import build_config
from pipeline.train.job import preflight
from pipeline.train.parents import first_model
from tests.convert.samples import BOS, EOS, VOCAB_SIZE, load, looped, write_byte_tokenizer
from tests.data_prep.hub_server import Hub
from tests.shards import SEPARATOR, make_data
from tests.tiny import WIDTHS, random_ids

assert_close = partial(torch.testing.assert_close, atol=1e-5, rtol=0)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}

SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}


def pretrained(folder, model_type="qwen3", dtype=torch.float32, shard="1GB", **settings):
    torch.manual_seed(0)
    sizes = WIDTHS | {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 7, "eos_token_id": 256}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | settings))
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_byte_tokenizer(folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "head_dim": 16},
        {"dtype": torch.bfloat16, "shard": "40KB"},
        {"model_type": "llama", "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"model_type": "llama", "rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}},
        {"model_type": "qwen2", **SLIDING},
        {**SLIDING, "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.5}},
        {"rope_parameters": {"rope_theta": 50.0, **YARN}, "head_dim": 32},
        {
            "rope_parameters": {
                "rope_theta": 50.0,
                **YARN,
                "beta_fast": 2,
                "mscale": 2,
                "mscale_all_dim": 1,
                "truncate": False,
            }
        },
        {
            "rope_parameters": {
                "rope_type": "proportional",
                "rope_theta": 50.0,
                "factor": 2.0,
                "partial_rotary_factor": 0.5,
            }
        },
        MOE,
        MOE | SLIDING | {"norm_topk_prob": True, "mlp_only_layers": [3], "decoder_sparse_step": 2},
    ],
)
def test_an_import_has_the_originals_logits(settings, tmp_path):
    original, ids = pretrained(tmp_path / "hf", **settings), random_ids(length=40)
    looped("import", tmp_path / "hf", tmp_path / "out")
    assert_close(load_model(tmp_path / "out")(ids).logits, original(ids).logits)
    folder = ModelFolder.open(tmp_path / "out")
    assert (folder.config.layout, folder.eos_token) == ("0+7x1+0", EOS)
    looped("export", tmp_path / "out", tmp_path / "export", "--unroll", 1)
    assert_close(load(tmp_path / "export")(ids).logits, original(ids).logits)


def test_yarn_in_the_older_spelling(tmp_path):
    pretrained(tmp_path / "hf")
    older = {key.replace("rope_type", "type"): value for key, value in YARN.items()}
    edit_config(tmp_path / "hf", rope_parameters=None, rope_scaling=older, rope_theta=50.0)
    looped("import", tmp_path / "hf", tmp_path / "out")
    assert load_model(tmp_path / "out").config.rope_scaling == YARN
    assert_close(load_model(tmp_path / "out")(ids := random_ids(length=40)).logits, load(tmp_path / "hf")(ids).logits)


def test_a_regrouped_model_keeps_each_layers_window_and_experts(tmp_path):
    for name, settings in {"windows": SLIDING, "experts": MOE | {"mlp_only_layers": [0, 4]}}.items():
        original = pretrained(tmp_path / name, **settings)
        looped("import", tmp_path / name, tmp_path / f"{name}-out", "--layout", "1+2x1+2", "--core", "4,1")
        original.model.layers = torch.nn.ModuleList(original.model.layers[i] for i in (0, 4, 1, 5, 6))
        original.config.num_hidden_layers = 5
        if name == "windows":
            original.config.layer_types = [original.config.layer_types[i] for i in (0, 4, 1, 5, 6)]
        ids = random_ids()
        assert_close(load_model(tmp_path / f"{name}-out")(ids).logits, original(ids, use_cache=False).logits)


@pytest.mark.parametrize("as_released", [False, True], ids=["as transformers saves it", "in the release's names"])
def test_dory_has_transformers_logits_at_several_loop_counts_and_past_its_window(tmp_path, as_released):
    ropes = {
        "sliding_attention": {"rope_theta": 50.0, **YARN},
        "full_attention": {"rope_type": "default", "rope_theta": 9e3},
    }
    shape = {"n_input_layers": 2, "n_output_layers": 1, "n_recurrent_loops": 3, "sliding_window": 5}
    original = pretrained(
        tmp_path / "hf", "dory", initializer_range=0.3, ngpt_alpha_init=0.3, rope_parameters=ropes, **shape
    )
    if as_released:
        modules = {
            "self_attn": (0, "mixer"),
            "mlp": (1, "mixer"),
            "lambda_1": (0, "attn_alpha"),
            "lambda_2": (1, "mlp_alpha"),
        }

        def renamed(name):
            name = name.replace("self_attn.gate_proj", "self_attn.g_proj").replace("embed_tokens", "embeddings")
            name = re.sub(
                r"layers\.(\d)\.(\w+)",
                lambda at: f"layers.{2 * int(at[1]) + modules[at[2]][0]}.{modules[at[2]][1]}",
                name,
            )
            return name.replace("model.", "backbone.")

        weights = {renamed(name): each for name, each in original.state_dict().items()}
        save_file(weights, tmp_path / "hf/model.safetensors", {"format": "pt"})
    looped("import", tmp_path / "hf", tmp_path / "out")
    model, ids = load_model(tmp_path / "out"), random_ids(length=24)
    assert model.config.layout == "2+4x3+1"
    for loops in (1, 3, 6):
        assert_close(model(ids, loops).logits, load(tmp_path / "hf", n_recurrent_loops=loops)(ids).logits, atol=1e-4)


def test_older_spellings_and_a_head_that_is_tied_in_name_only(tmp_path):
    pretrained(tmp_path / "hf", "llama")
    edit_config(tmp_path / "hf", rope_parameters=None, rope_theta=300, tie_word_embeddings=True)
    edit_config(tmp_path / "hf", rope_scaling={"rope_type": "llama3", **LLAMA3})
    looped("import", tmp_path / "hf", tmp_path / "out")
    original, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), random_ids(length=40)
    assert_close(load_model(tmp_path / "out")(ids).logits, original(ids).logits)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_generation_stops_at_every_end_token_as_transformers_does(file, tmp_path):
    source = tmp_path / "hf"
    original = pretrained(source)
    inputs = AutoTokenizer.from_pretrained(source)("abc", return_tensors="pt")
    free = original.generate(**inputs, max_new_tokens=8)[0, 4:].tolist()
    edit_config(source, "tokenizer_config.json", eos_token=EOS)
    edit_config(source, file, eos_token_id=[free[3], 256])
    if file == "config.json":
        (source / "generation_config.json").unlink()
    expected = load(source).generate(**inputs, max_new_tokens=8)
    assert len(expected[0]) <= 4 + 4

    looped("import", source, tmp_path / "model")
    completion = TextGenerator(tmp_path / "model").generate("abc", max_new_tokens=8)
    assert (completion.token_ids, completion.finish) == (expected[0, 4:].tolist(), "eos")
    looped("export", tmp_path / "model", tmp_path / "export")
    assert torch.equal(load(tmp_path / "export").generate(**inputs, max_new_tokens=8), expected)
    assert tokenizer_hash(tmp_path / "model") == tokenizer_hash(source)  # so data packed with the source's still fits


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_listed_outside_tokenizer_json_keep_their_ids(file, tmp_path):
    source, text = tmp_path / "hf", "a<think>b</think>"
    pretrained(source, vocab_size=264)
    tokens = {"<think>": 258, "</think>": 259}
    if file == "added_tokens.json":
        (source / file).write_text(json.dumps(tokens))
    else:
        edit_config(source, file, added_tokens_decoder={i: {"content": name} for name, i in tokens.items()})
    expected = AutoTokenizer.from_pretrained(source)(text).input_ids
    assert expected[2::2] == [258, 259]
    looped("import", source, tmp_path / "model")
    looped("export", tmp_path / "model", tmp_path / "export", "--unroll", 1)
    assert AutoTokenizer.from_pretrained(tmp_path / "export")(text).input_ids == expected


def test_what_is_not_carried_over_is_named(tmp_path):
    pretrained(source := tmp_path / "hf", attention_dropout=0.1)
    edit_config(source, "generation_config.json", do_sample=True, top_k=20, repetition_penalty=1.1)
    edit_config(source, "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    log = looped("import", source, tmp_path / "model").stderr
    for name in ("attention_dropout", "do_sample, repetition_penalty, top_k", "add_prefix_space"):
        assert name in log


@pytest.mark.parametrize(("core", "sources"), [("average", [[1, 3], [2, 4]]), ("4,2", [[4], [2]]), ("2-3", [[2], [3]])])
def test_a_layout_takes_the_first_layers_the_last_and_a_core_from_between(core, sources, tmp_path):
    original = pretrained(tmp_path / "hf").state_dict()
    looped("import", tmp_path / "hf", tmp_path / "out", "--layout", "1+2x3+2", "--core", core)
    model = load_model(tmp_path / "out")
    assert model.layout.executed_depth() == 9
    assert ModelFolder.open(tmp_path / "out").lineage["core_layers"] == sources
    for block, layers in zip(model.blocks, [[0], *sources, [5], [6]], strict=True):
        for name, parameter in block.named_parameters():
            assert_close(parameter, sum(original[f"model.layers.{layer}.{name}"] for layer in layers) / len(layers))


def test_the_loss_on_a_text_before_and_after_is_transformers(tmp_path):
    original, texts = (
        pretrained(tmp_path / "hf", max_position_embeddings=16),
        ["The water cycle", "Rain falls on hills."],
    )
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in texts))
    options = ["--layout", "1+2x2+2", "--core", "3-4", "--text", tmp_path / "*.jsonl", "--text-column", "body"]
    output = looped("import", tmp_path / "hf", tmp_path / "out", *options, "--text-tokens", 24).stdout
    tokenizer, layers = AutoTokenizer.from_pretrained(tmp_path / "hf"), original.model.layers
    ids = torch.tensor([tokenizer.encode((EOS + BOS).join(texts))])

    def loss(*order):
        original.model.layers = torch.nn.ModuleList(layers[index] for index in order)
        original.config.num_hidden_layers, original.config.layer_types = len(order), ["full_attention"] * len(order)
        first, second = (original(row, labels=row, use_cache=False).loss.item() for row in ids[:, :24].split(16, 1))
        return (15 * first + 7 * second) / 22

    expected = [loss(*range(7)), *(loss(0, *(3, 4) * loops, 5, 6) for loops in (1, 2, 4))]
    assert [float(each) for each in re.findall(r"\d+\.\d{4}", output)] == pytest.approx(expected, abs=1e-4)
    assert "on 22 tokens" in output


def test_the_retrofit_config_starts_as_its_recipe_says_and_keeps_the_context(tmp_path):
    data = make_data(tmp_path, documents=40)
    pretrained(tmp_path / "hf", "llama", num_hidden_layers=16, max_position_embeddings=512)
    shutil.copy(data / "tokenizer.json", tmp_path / "hf")
    looped("import", tmp_path / "hf", tmp_path / "out", "--layout", "4+8x4+4", "--eos-token", SEPARATOR)
    train = {"init_from": str(tmp_path / "out"), "steps": 1, "global_batch": 2}
    changes = {"data": {"path": str(data)}, "train": train, "run": {"root": str(tmp_path)}}
    job = preflight(build_config([*read_layers(find_config("retrofit/smollm2")), changes], "test"), 1)
    model = first_model(job.config, None).eval().requires_grad_(False)
    assert model.config.context_length == 512 > job.manifest.seq_len
    matrix, state = torch.cat((model.initial.w_h, model.initial.w_0)), model.embed(random_ids(8, 32))
    assert (matrix.abs().max(), matrix.std()) == pytest.approx((1 / 8, 1 / 8 / 3**0.5), rel=0.05)
    assert state.hidden.std() == pytest.approx(0.008704, rel=0.05)
    assert_close(state.anchor, load_model(tmp_path / "out").embed(random_ids(8, 32)).hidden)


@pytest.mark.parametrize("status", [None, 404], ids=["the Hub", "a mirror"])
def test_a_hub_name_is_read_at_one_commit(status, tmp_path, monkeypatch):
    original, ids = pretrained(tmp_path / "hf", shard="40KB"), random_ids()
    files = {path.name: path.read_bytes() for path in (tmp_path / "hf").iterdir()}
    with closing(Hub()) as hub:
        commit = hub.publish("lab/model", files)
        hub.fault = lambda method, path: None if path.rpartition("/")[2] in files else status
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        looped("import", "lab/model", tmp_path / "out")
    assert_close(load_model(tmp_path / "out")(ids).logits, original(ids).logits)
    assert ModelFolder.open(tmp_path / "out").lineage["revision"] == commit


def test_training_starts_from_an_import_with_fresh_adapters_that_change_nothing_yet(tmp_path):
    original, ids = pretrained(tmp_path / "hf"), random_ids()
    looped("import", tmp_path / "hf", tmp_path / "out", "--layout", "1+2x3+2", "--core", "3-4")
    adapters = {"initial": "dense", "history": "channel", "history_window": 1, "time": "loop_gate"}
    settings = {"model": adapters, "data": {"path": "data"}, "train": {"steps": 1, "init_from": str(tmp_path / "out")}}
    model = first_model(build_config([settings], "test"), None).eval()
    assert None not in (model.initial, model.history, model.time)
    original.model.layers = torch.nn.ModuleList(original.model.layers[i] for i in (0, 3, 4, 3, 4, 3, 4, 5, 6))
    original.config.num_hidden_layers, original.config.layer_types = 9, ["full_attention"] * 9
    assert_close(model(ids).logits, original(ids, use_cache=False).logits, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "gpt2"}, [], "architecture 'gpt2' is not supported"),
        ({"attention_bias": True}, [], "attention_bias is True"),
        ({"hidden_act": "gelu"}, [], "hidden_act is 'gelu'"),
        ({"quantization_config": {"bits": 4}}, [], "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, [], "code of its own"),
        (
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}},
            [],
            "'longrope'",
        ),
        (SLIDING | {"layer_types": None}, ["--layout", "1+2x2+2"], "differ in their windows; choose the core"),
        ({"model_type": "llama", "sliding_window": 4, "layer_types": None}, [], "sliding_window"),
        ({"partial_rotary_factor": 0.5}, [], "partial_rotary_factor"),
        ({"is_causal": False}, [], "is_causal"),
        ({"hidden_size": "wide"}, [], "config.json is not valid"),
        ({"intermediate_size": 64}, [], r"down_proj.weight is \[32, 48\], but the config calls for \[32, 64\]"),
        ({"eos_token_id": None}, [], "give one with --eos-token"),
        ({}, ["--eos-token", "</s>"], "has no token '</s>'"),
        ({}, ["--layout", "4+2x2+2"], "needs 8 layers, but the model has 7"),
        ({}, ["--layout", "1+2x2+1", "--core", "3"], "names 1 layers"),
        ({}, ["--layout", "1+2x2+1", "--core", "5-6"], "choose from layers 1-5"),
        ({}, ["--layout", "4"], "--layout: '4' is malformed"),
    ],
)
def test_what_cannot_be_represented_is_refused(changes, options, message, tmp_path):
    pretrained(tmp_path / "hf")
    edit_config(tmp_path / "hf", **changes)
    (tmp_path / "hf/generation_config.json").unlink()
    with pytest.raises((UserError, ModelError), match=message):
        looped("import", tmp_path / "hf", tmp_path / "out", *options)
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]


def test_bad_files_and_folders_are_refused(tmp_path):
    source, out = tmp_path / "hf", tmp_path / "out"
    pretrained(source)
    weights = source / "model.safetensors"

    def refused(message, *arguments):
        with pytest.raises((UserError, ModelError), match=message):
            looped("import", *arguments)

    refused("already exists", source, source)
    refused("no such folder", tmp_path / "absent", out)
    refused("has no config.json", tmp_path, out)
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | {"score.weight": torch.ones(2)}, weights)
    refused("score.weight", source, out)
    weights.write_bytes(weights.read_bytes()[:-9])
    refused("damaged", source, out)
    weights.rename(source / "pytorch_model.bin")
    refused("never unpickles", source, out)


@pytest.mark.slow
def test_imported_smollm2_generates_what_transformers_does(tmp_path):
    name, prompts = "HuggingFaceTB/SmolLM2-135M", ["The water cycle begins when", "def fibonacci(n):\n    if n"]
    looped("import", name, tmp_path / "smol")
    completions = TextGenerator(tmp_path / "smol", device="cpu").generate(prompts, max_new_tokens=24)
    original, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    for prompt, completion in zip(prompts, completions, strict=True):
        output = original.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=24, do_sample=False)
        assert prompt + completion.text == tokenizer.decode(output[0], skip_special_tokens=True)
