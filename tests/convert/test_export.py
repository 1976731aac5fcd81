import hashlib
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline.model
from looped_common.errors import UserError
from pipeline.convert.exporting import export_model
from pipeline.convert.folders import new_folder
from pipeline.convert.unrolling import stock_weights
from pipeline.evaluate import EvalRequest, evaluate
from pipeline.runtime.scores import Score, write_scores
from tests.convert.samples import EOS, byte_model, exported, load, looped, plugin_model, save
from tests.generate.test_decoding import uncached_greedy
from tests.shards import make_data
from tests.tiny import FIELD, RECENT, SCHEMES, random_ids, tiny_model

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)
MODELS = SCHEMES | FIELD | RECENT
UNROLLABLE = ("base", "branch_gate", "adaln", "loopformer", "scaled", "scaled-bg", "experts", "window")
CONDITIONED = {**SCHEMES["i-h-lg"], "max_position_embeddings": 64}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exported(byte_model(**CONDITIONED), tmp_path_factory.mktemp("export"))


@pytest.mark.parametrize("version", [None, pytest.param("5.16.0", marks=pytest.mark.slow)], ids=["tested", "oldest"])
def test_both_kinds_work_in_a_process_that_cannot_import_looped(tmp_path, version):
    if version:
        install = ["install", "--quiet", "--no-compile", f"--target={tmp_path / 'first'}"]
        subprocess.run([sys.executable, "-m", "pip", *install, f"transformers=={version}"], check=True)
    cases = [
        ("custom", byte_model(**CONDITIONED)),
        ("custom", plugin_model(tmp_path)),
        ("custom", byte_model(**SCHEMES["huginn"])),
        ("stock", byte_model(layout="2x3", family="llama")),
        ("stock", byte_model(time="adaln")),
    ]
    models = {
        exported(model, tmp_path / str(i), kind, unroll=6 if kind == "stock" else None, trust_code=True): model
        for i, (kind, model) in enumerate(cases)
    }
    text, script = "Loop", Path(__file__).with_name("without_looped.py")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-I", script, text, *models], cwd=tmp_path, env=environment, check=True)
    ids = list(map(Tokenizer.from_file(str(tmp_path / "0/model/tokenizer.json")).token_to_id, text))
    for folder, model in models.items():
        results = load_file(folder / "results.safetensors")
        assert results["generated"].tolist() == [ids + uncached_greedy(model, ids, 6, 5)]
        assert_close(results["logits"], model(torch.tensor([ids]), 6).logits)
        assert (folder / "version").read_text() == (version or transformers.__version__)
        assert any(folder.glob("*.py")) == (folder.name == "custom")


@pytest.mark.parametrize("scheme", ["base", "i-h-lg", "i-h-adaln", "noise", "loopformer", "huginn", "ouro", "parcae"])
@torch.no_grad()
def test_each_kind_of_model_exports_with_a_right_cache_and_padding(scheme, tmp_path):
    model, ids = byte_model(**MODELS[scheme]), random_ids(length=8)
    wrapped = load(exported(model, tmp_path, loops=5))
    mask = torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
    first = wrapped(ids[:, :6], mask[:, :6])  # the cache is on by default, as in stock models
    logits = torch.cat([first.logits, wrapped(ids[:, 6:], mask, cache=first.cache).logits], dim=1)
    assert_close(logits[:1], model(ids[:1], 5).logits)
    assert_close(logits[1:, 3:], model(ids[1:, 3:], 5).logits)


@pytest.mark.parametrize(("scheme", "family"), list(zip(UNROLLABLE[:6], ["llama", "qwen"] * 3, strict=True)))
def test_unrolled_exports_are_stock_models_of_executed_depth(scheme, family, tmp_path):
    model, ids = byte_model(**MODELS[scheme] | {"family": family}), random_ids(length=100)
    stock = AutoModelForCausalLM.from_pretrained(exported(model, tmp_path, unroll=3))
    assert type(stock).__name__ == {"llama": "LlamaForCausalLM", "qwen": "Qwen3ForCausalLM"}[family]
    assert len(stock.model.layers) == (6 if scheme == "loopformer" else 8)
    assert_close(stock(ids).logits, model(ids, 3).logits)


@pytest.mark.parametrize("scheme", [name for name in MODELS if name not in UNROLLABLE])
def test_other_schemes_are_not_unrolled(scheme, tmp_path):
    with pytest.raises(
        UserError, match=r"because (the (huginn|ouro|dory)|model.l|initial-state|history|loop_gate|loop_norm)"
    ):
        exported(byte_model(**MODELS[scheme]), tmp_path, unroll=3)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_generate_takes_padded_batches_beams_and_any_loop_count(export):
    model, wrapped, prompts = byte_model(**CONDITIONED), load(export), ["a longer prompt", "short"]
    tokenizer = AutoTokenizer.from_pretrained(export, trust_remote_code=True)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    for loops, settings in ((4, {}), (7, {"loops": 7}), (2, {"loops": 2}), (2, {"loops": 2, "use_cache": False})):
        expected = [uncached_greedy(model, tokenizer.encode(prompt), loops, 4) for prompt in prompts]
        assert wrapped.generate(**inputs, max_new_tokens=4, **settings)[:, -4:].tolist() == expected
    beams = partial(wrapped.generate, **inputs, max_new_tokens=4, num_beams=3)
    assert torch.equal(beams(), beams(use_cache=False))


def test_the_wrapper_keeps_its_loop_count_ties_and_gates_through_transformers(tmp_path):
    model, ids = byte_model(**SCHEMES["h-lg"]), random_ids()
    wrapped = load(exported(model, tmp_path))
    wrapped.config.loops = 2
    wrapped.save_pretrained(tmp_path / "again")
    again = load(tmp_path / "again")
    logits = model(ids, 2).logits
    assert_close(again(ids, labels=ids).loss, torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:]))
    assert again.get_output_embeddings().weight is again.get_input_embeddings().weight
    halved = load(tmp_path / "again", dtype=torch.bfloat16)
    assert torch.equal(halved.model.looped.time.q, model.time.q)
    assert_close(halved(ids).logits.float(), logits, atol=0.2)
    with pytest.raises(ValueError, match="another loop count"):
        again(ids, cache=again(ids, use_cache=True).cache, loops=3)


def test_the_export_carries_the_models_own_files(export):
    for name in ("looped_lm.py", "block.py", "conditioning.py"):
        assert (export / name).read_bytes() == Path(pipeline.model.__file__).with_name(name).read_bytes()


def test_an_export_that_computes_something_else_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.convert.exporting.stock_weights", lambda _, loops: stock_weights(byte_model(), loops))
    with pytest.raises(UserError, match="logits differ"):
        exported(byte_model(time="branch_gate"), tmp_path, unroll=2)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_nothing_is_overwritten_or_left_behind(tmp_path, modules_cache):
    tiny_model().save(tmp_path / "model")
    result = looped("export", tmp_path / "model", tmp_path / "out")
    assert "the export has no tokenizer" in result.stderr
    assert not any(modules_cache.glob("*/unfinished*"))
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    for out in ("out", "model", "out/config.json"):
        with pytest.raises(UserError, match="already exists"):
            looped("export", tmp_path / "model", tmp_path / out, "--unroll", 2)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before


def test_a_killed_export_is_cleared_away_by_the_next_and_a_live_one_is_not(tmp_path):
    script = f"""import os, pathlib, pipeline.convert.folders as folders
with folders.new_folder(pathlib.Path({str(tmp_path / "killed")!r})) as folder:
    (folder / "half").touch()
    os._exit(0)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list(tmp_path.glob("unfinished_*/*/half"))) == 1
    with new_folder(tmp_path / "live"):
        exported(byte_model(), tmp_path)
        with pytest.raises(UserError, match=f"in use by process {os.getpid()}"):
            exported(byte_model(), tmp_path, "live")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "live", "model"]


def test_the_card_gives_lineage_and_only_this_models_scores(tmp_path):
    model = save(byte_model(), tmp_path / "model", {"run_id": "<b>a|b</b>", "git": {"commit": "abc123"}})
    digest = hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval/evaluation.json").write_text(json.dumps({"format_version": 1, "weights_sha256": digest}))
    rows = [(4, "acc", 0.1, False), (4, "acc_norm", 0.625, True), (8, "acc_norm", 0.5, True)]
    scores = [Score("sciq", r, r, name, x, 8, None, None, "any", "task", main, True) for r, name, x, main in rows]
    write_scores(tmp_path / "eval", scores)

    def card(name, *options):
        looped("export", tmp_path, tmp_path / name, *options)
        return (tmp_path / name / "README.md").read_text(encoding="utf-8")

    text = card("all")
    assert "| run_id | \\<b\\>a\\|b\\</b\\> |\n| git.commit | abc123 |" in text
    assert "| Loops | sciq (acc_norm, partial) |\n|---|---|\n| 4 | 62.50 |\n| 8 | 50.00 |" in text
    assert card("unrolled", "--unroll", 8).endswith("|---|---|\n| 8 | 50.00 |\n")
    record = {"format_version": 1, "weights_sha256": digest, "changed_code": "0123"}
    (tmp_path / "eval/evaluation.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="under other code"):
        card("refused", "--scores", tmp_path / "eval")
    save(byte_model(seed=1), model)
    assert "sciq" not in card("stale")
    with pytest.raises(UserError, match="of other weights"):
        card("refused", "--scores", tmp_path / "eval")


def test_the_card_reads_what_evaluation_writes(tmp_path):
    data = make_data(tmp_path, documents=40)
    tiny_model().save(tmp_path / "run" / "model", data / "tokenizer.json", EOS)
    (score,) = evaluate(EvalRequest(model=tmp_path / "run", data=data, loops=[2], out=tmp_path / "run" / "eval"))
    export_model(tmp_path / "run", tmp_path / "out")
    assert (tmp_path / "out" / "README.md").read_text(encoding="utf-8").endswith(f"| 2 | {score.value:.4f} |\n")


@pytest.mark.slow
def test_stock_lm_eval_scores_and_generates_with_an_export(export, tmp_path):
    items = [{"q": "Sky is", "options": ["blue", "not green"], "a": 0}, {"q": "Up", "options": ["a", "down"], "a": 1}]
    (tmp_path / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "items.jsonl")}}}
    source |= {"test_split": "test", "doc_to_text": "q"}
    choose = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "a"}
    write = {"output_type": "generate_until", "doc_to_target": "q", "generation_kwargs": {"max_gen_toks": 4}}
    for name, task in (("choose", choose), ("write", write)):
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **source, **task}))
    command = [sys.executable, "-I", "-m", "lm_eval", "--model", "hf", "--device", "cpu", "--batch_size", "2"]
    command += ["--model_args", f"pretrained={export},trust_remote_code=True,loops=7", "--tasks", "choose,write"]
    command += ["--include_path", tmp_path, "--log_samples", "--output_path", tmp_path / "results"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache")}, check=True)

    model, tokenizer = byte_model(**CONDITIONED), Tokenizer.from_file(str(export / "tokenizer.json"))
    samples = {
        name: list(map(json.loads, next(tmp_path.rglob(f"samples_{name}*")).read_bytes().splitlines()))
        for name in ("choose", "write")
    }
    for item, chosen, written in zip(items, samples["choose"], samples["write"], strict=True):
        for option, response in zip(item["options"], chosen["filtered_resps"], strict=True):
            ids = torch.tensor(tokenizer.encode(f"{item['q']} {option}").ids)
            logprobs = model(ids[None, :-1], 7).logits[0].log_softmax(-1).gather(1, ids[1:, None])
            assert float(response[0]) == pytest.approx(logprobs[len(item["q"]) - 1 :].sum().item(), abs=1e-3)
        expected = uncached_greedy(model, tokenizer.encode(item["q"]).ids, 7, 4)
        assert written["filtered_resps"] == [tokenizer.decode(expected)]
