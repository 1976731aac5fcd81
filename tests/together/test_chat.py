"""One vocabulary from data to export. The oracles are transformers and lm-eval."""

import io
import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from data_prep import ShardReader
from pipeline import TextGenerator, load_model
from pipeline.evaluate import EvalRequest, evaluate
from tests.commands import looped, refusal
from tests.convert.samples import load
from tests.convert.test_import import pretrained
from tests.evaluate.samples import sample_rows, sentence, short_gsm8k, write_rows
from tests.evaluate.test_against_harness import assert_agrees
from tests.templates import EOS, SPECIAL, turns, write_tokenizer
from tests.together.projects import train

ANSWERS = {"cat?": "meow", "dog?": "woof", "cow?": "moo"}
SIZES = {"model.vocab_size": 272, "train.validate_every": 0, "train.allow_repeats": True}


def pack(name, rows, tokenizer, *keys, seq_len=64):
    write_rows(Path(f"{name}.jsonl"), rows)
    options = ["--input", f"{name}.jsonl", "--tokenizer", tokenizer, "--out", name, "--workers", 1]
    assert looped("data", "prepare", *options, "val_fraction=0", *keys, "--seq-len", seq_len) == 0
    return Path(name)


def conversations():
    pairs = [[question, answer] for question, answer in ANSWERS.items()]
    return [{"messages": turns(*one, *other)} for one in pairs for other in [[], *pairs]]


def answer_of_transformers(folder, messages, **settings):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = load(folder, dtype=torch.float32).generate(**inputs, **{"max_new_tokens": 20} | settings)
    return tokenizer, output[0, inputs.input_ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("template", "ends"), [("closed", ["<|close|>"]), ("tags", [EOS, "<|user|>"]), ("lines", [EOS])]
)
def test_a_model_trained_on_conversations_answers_and_stops(template, ends, capsys, monkeypatch):
    data = pack("chats", conversations(), write_tokenizer(Path("tokenizer"), template), "messages_column=messages")
    run = train(data, "chat", **SIZES, **{"train.steps": 150, "optim.lr": 0.02, "data.mask_documents": True})
    capsys.readouterr()
    assert looped("generate", run, "--chat", "--prompt", "dog?", "--json") == 0
    completion = json.loads(capsys.readouterr().out)
    assert (completion["text"].strip(), completion["finish"]) == ("woof", "eos")

    monkeypatch.setattr("sys.stdin", io.StringIO("cat?\n\ncow?\n"))
    assert looped("generate", run, "--chat", "--json") == 0
    _, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (second["prompt"], second["text"].strip(), second["finish"]) == (turns("cat?", "meow", "cow?"), "moo", "eos")

    monkeypatch.setattr("pipeline.generate.text.CHAT_TOKENS", 3)
    for options, length in (([], 3), (["--max-new-tokens", 5], 5)):
        assert looped("generate", run, "--chat", "--prompt", "dog?", "--json", "--ignore-eos", *options) == 0
        assert len(json.loads(capsys.readouterr().out)["token_ids"]) == length

    for out, options in {"looped": [], "unrolled": ["--unroll", 2]}.items():
        assert looped("export", run, out, *options) == 0
        tokenizer, ids = answer_of_transformers(out, turns("dog?"))
        assert ids == completion["token_ids"] and tokenizer.decode(ids[-1]) in ends


def source(template="chatml", **settings):
    """A Llama whose tokenizer starts each text with BOS."""
    pretrained(Path("hf"), "llama", vocab_size=272, num_hidden_layers=2, eos_token_id=259, max_position_embeddings=700)
    return write_tokenizer(Path("hf"), template, adds_bos=True, **settings)


@pytest.fixture
def task_data(tmp_path):
    rng = random.Random(0)
    rows = [sample_rows(rng, index) for index in range(10)]
    for task in ("arc_easy", "winogrande"):
        write_rows(tmp_path / f"tasks/{task}.jsonl", [row[task] for row in rows[:4]])
        write_rows(tmp_path / f"tasks/{task}.fewshot.jsonl", [row[task] for row in rows[4:]])
    write_rows(tmp_path / "tasks/wikitext.jsonl", [{"page": sentence(rng, words)} for words in (8, 400)])
    for name in ("gsm8k", "gsm8k.fewshot"):
        write_rows(
            tmp_path / f"tasks/{name}.jsonl", [{"question": sentence(rng), "answer": f"#### {n}"} for n in range(6)]
        )
    return tmp_path / "tasks"


def assert_scores_as_lm_eval(model, loops, theirs, tasks, task_data, shots=None, chat=False, system=None, limit=None):
    from lm_eval.models.huggingface import HFLM

    from tests.evaluate.stock import stock_results, stock_tasks

    options = {"num_fewshot": shots, "chat": chat, "system": system, "precision": "fp32", "limit": limit}
    request = EvalRequest(model=model, tasks=tasks, task_data=task_data, loops=loops, out=Path("scores"), **options)
    scores = evaluate(request)
    for count, folder in theirs.items():
        lm, stock = HFLM(str(folder), dtype="float32", device="cpu"), stock_tasks(tasks, task_data, Path.cwd())
        if "winogrande" in tasks:  # it has no test split, which changes how the harness draws its shots
            stock |= stock_tasks(["winogrande"], task_data, Path.cwd(), test_split=None, validation_split="test")
        expected = stock_results(lm, stock, limit, shots, apply_chat_template=chat, system_instruction=system)
        assert_agrees(request.out, scores, expected, count, tolerance=2e-3)


def test_an_import_that_starts_texts_with_bos_scores_generates_and_exports_as_its_source(task_data, tmp_path):
    assert looped("import", source(None), "model") == 0
    tasks = ["arc_easy", "wikitext", short_gsm8k(tmp_path, ["w"], most_tokens=8)]
    assert_scores_as_lm_eval("model", "1", {1: "hf"}, tasks, task_data)
    inputs = AutoTokenizer.from_pretrained("hf")("The river", return_tensors="pt")
    expected = load("hf").generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]
    assert TextGenerator("model").generate("The river", max_new_tokens=8).token_ids == expected.tolist()
    load_model("model").save("copy", "model/tokenizer.json", EOS)
    assert looped("export", "copy", "export", "--unroll", 1) == 0
    assert AutoTokenizer.from_pretrained("export")("The river").input_ids == inputs.input_ids[0].tolist()


@pytest.mark.parametrize("template", ["chatml", "marked"], ids=["the template writes no BOS", "it does"])
def test_chat_scores_are_lm_evals_at_every_loop_count(template, task_data, tmp_path):
    assert looped("import", source(template), "model", "--layout", "2x2") == 0
    for loops in (1, 3):
        assert looped("export", "model", f"export-{loops}", "--unroll", loops) == 0
    tasks = ["arc_easy", "winogrande", short_gsm8k(tmp_path, ["w"], most_tokens=8)]
    theirs = {1: "hf", 3: "export-3"}
    assert_scores_as_lm_eval("model", "1,3", theirs, tasks, task_data, 2, chat=True, system="Be brief")
    assert_scores_as_lm_eval("model", "1", {1: "export-1"}, tasks[:1], task_data, 2, chat=True)


def test_training_goes_on_with_its_parents_start_token_and_template(capsys):
    assert looped("import", source(), "model") == 0
    rows = [{"text": f"Text number {number}"} for number in range(60)]
    changes = {
        "train.init_from": "model",
        "model.layout": "2x2",
        "train.validate_every": 0,
        "train.allow_repeats": True,
    }
    Path("child.yaml").write_text(json.dumps(changes | {"train.steps": 2, "train.global_batch": 2, "run.dir": "child"}))
    line = refusal(capsys, "train", "child.yaml", f"data.path={pack('plain', rows, 'hf')}")
    assert "start with no start token" in line and "--tokenizer" in line

    data, oracle = pack("data", rows, "model"), AutoTokenizer.from_pretrained("hf")
    expected = [id_ for row in rows for id_ in (*oracle(row["text"]).input_ids, oracle.eos_token_id)]
    assert ShardReader(data, "train").read([0])[0].tolist() == expected[:64]
    assert ShardReader(pack("asked", rows, "hf", "bos=true"), "train").read([0])[0].tolist() == expected[:64]
    assert looped("train", "child.yaml", f"data.path={data}") == 0
    assert looped("export", "child", "export", "--unroll", 1) == 0
    exported = AutoTokenizer.from_pretrained("export")
    assert exported("a").input_ids == oracle("a").input_ids
    assert exported.apply_chat_template(turns("a", "b")) == oracle.apply_chat_template(turns("a", "b"))


def test_a_pretrained_model_takes_on_a_template_with_new_special_tokens(capsys):
    tokenizer = write_tokenizer(Path("tokenizer"), "closed", special=SPECIAL[:2], extra_special_tokens=SPECIAL[2:])
    text = pack("text", [{"text": f"Text number {number}"} for number in range(60)], tokenizer)
    parent = train(text, "parent", **SIZES)
    assert "has no chat template" in refusal(capsys, "generate", parent, "--chat")
    chats = pack("chats", conversations(), tokenizer, "messages_column=messages")
    mixed = {"data.path": None, "data.mix": {"text": 1, "chats": 1}, "train.init_from": str(parent)}
    generator = TextGenerator(train(chats, "child", **SIZES | mixed))
    oracle = AutoTokenizer.from_pretrained(tokenizer)
    assert generator.encode(turns("a")) == oracle.apply_chat_template(turns("a"), add_generation_prompt=True).input_ids

    pack("other", conversations(), write_tokenizer(Path("second"), "tags"), "messages_column=messages")
    assert "different chat templates" in refusal(
        capsys, "train", "child.yaml", "run.dir=x", "data.mix={other: 1, chats: 1}"
    )


@pytest.mark.slow
def test_smollm2_instruct_packs_chats_and_scores_as_in_transformers(task_data, capsys):
    name, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        turns("Hi:\n\n1. you", "Hello!", "What is the capital of France?"),
    )
    assert looped("import", name, "model") == 0
    tokenizer, expected = answer_of_transformers(name, messages, max_new_tokens=40)
    completion = TextGenerator("model").chat(messages)
    assert (completion.token_ids, completion.finish) == (expected, "eos")
    assert_scores_as_lm_eval("model", "1", {1: name}, ["arc_easy"], task_data, 1, chat=True, limit=2)

    whole = [*messages, {"role": "assistant", "content": "Paris."}]
    inputs, labels, _ = ShardReader(
        pack("data", [{"messages": whole}], name, "messages_column=messages", seq_len=99), "train"
    ).samples([0])
    ids = tokenizer.apply_chat_template(whole, return_dict=False)
    assert inputs[0, : len(ids)].tolist() == ids
    assert tokenizer.decode(labels[labels >= 0]) == "Hello!<|im_end|>Paris.<|im_end|>"
