"""Scores under a cache budget and an early exit, against transformers' Dory and against generation."""

import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from data_prep import ShardReader, load_tokenizer
from looped_common.errors import UserError
from pipeline import load_model
from pipeline.evaluate import EvalRequest, evaluate, is_up_to_date, read_scores, read_stepwise_scores
from pipeline.evaluate.answers import Stopping, answer
from pipeline.evaluate.scorer import Scorer
from pipeline.generate.decoder import Decoder
from pipeline.generate.decoding import Decoding, GenerationSettings
from pipeline.inference.depths import Stepwise
from pipeline.model import Context
from tests.convert.samples import load, looped
from tests.convert.test_import import pretrained
from tests.evaluate.samples import EOS, read_rows
from tests.evaluate.test_scorer import letters, plain_logprob, random_queries, score
from tests.tiny import FIELD, RECENT, SCHEMES, tiny_model


@torch.no_grad()
def with_shared_slots(model, tokens, loops, budget):
    """The log-probabilities after each token, by the definition: earlier tokens offer a slot's last writer."""
    slots, found = {}, []

    class Slots:
        def update(self, site, *new):
            slot = slots.setdefault((site.part, site.layer, site.loop % budget if site.part == "core" else 0), {})
            slot[len(found)] = new
            return [torch.cat(each, 2) for each in zip(*slot.values(), strict=True)]

    for token in tokens:
        state = model.embed(torch.tensor([[token]]), loops, Context(torch.tensor([[len(found)]]), cache=Slots()))
        found.append(model.lm_head(model.read_out(model.unroll(state)))[0, 0].log_softmax(-1))
    return torch.stack(found)


@torch.no_grad()
def as_generated(model, tokens, depth):
    """The log-probabilities after each token and its loops, from generation's step, with one row."""
    decoder = Decoder.new(model, depth, 1, len(tokens))
    logits, loops = zip(*(decoder.step(torch.tensor([token]), [at]) for at, token in enumerate(tokens)), strict=True)
    return torch.cat(logits).log_softmax(-1), torch.cat(loops).double()


def of_targets(logprobs, tokens):
    return logprobs.gather(1, torch.tensor(tokens)[1:, None])[:, 0].numpy()


@torch.no_grad()
def test_one_slot_is_dorys_last_loop_mode(tmp_path):
    shape = {"n_input_layers": 2, "n_output_layers": 1, "n_recurrent_loops": 3, "sliding_window": 5}
    pretrained(tmp_path / "hf", "dory", initializer_range=0.3, ngpt_alpha_init=0.3, **shape)
    looped("import", tmp_path / "hf", tmp_path / "ours")
    dory, model = load(tmp_path / "hf", recurrent_kv_cache_mode="last_loop"), load_model(tmp_path / "ours")
    queries, expected = random_queries(3, count=3), []
    for query in queries:
        output, logits = {}, []
        for token in query.tokens[:-1]:
            output = dory(torch.tensor([[token]]), use_cache=True, **{k: v for k, v in output.items() if k != "logits"})
            logits.append(output.logits[0, 0])
        expected.append(of_targets(torch.stack(logits).log_softmax(-1), query.tokens)[-query.scored :].sum().item())
    found = score(model, queries, [3, Stepwise(3, 1)])
    assert found[Stepwise(3, 1)] == pytest.approx(expected, abs=1e-4)
    assert found[3] != pytest.approx(expected, abs=1e-3)

    prompt = [5, 9, 2, 40, 7, 3, 8]
    steps = Decoding(model, [prompt], GenerationSettings(kv_budget=1, max_new_tokens=8))
    theirs = dory.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert [step.choice.token for step in steps] == theirs[0, len(prompt) :].tolist()


@pytest.mark.parametrize("scheme", ["i-h-adaln", "noise", "huginn", "ouro", "lanes", "experts", "window"])
def test_branching_items_are_scored_as_each_would_be_alone(scheme):
    model, queries = tiny_model(**(SCHEMES | FIELD | RECENT)[scheme]), random_queries(0, count=4)
    found = score(model, queries, [Stepwise(3, 2), Stepwise(3, 3)])
    alone = [of_targets(with_shared_slots(model, q.tokens[:-1], 3, 2), q.tokens)[-q.scored :].sum() for q in queries]
    assert found[Stepwise(3, 2)] == pytest.approx(alone, abs=1e-4)
    assert found[Stepwise(3, 3)] == pytest.approx([plain_logprob(model, query, 3) for query in queries], abs=1e-4)


def test_answers_feed_their_prompts_one_token_at_a_time():
    model, prompts = tiny_model(tie_word_embeddings=False), [(9, 8, 7, 6, 5), (9, 8, 2), (11, 12), (13,)]
    budget, early = Stepwise(4, 1), Stepwise(6, threshold=0.02)
    found = answer(Scorer(model, "fp32"), prompts, Stopping(letters(97), ("§",), 3), [4, budget, early])
    for prompt, shared, exited in zip(prompts, found[budget].tolist(), found[early].tolist(), strict=True):
        assert with_shared_slots(model, [*prompt, *shared[:-1]], 4, 1)[-3:].argmax(-1).tolist() == shared
        logprobs, loops = as_generated(model, [*prompt, *exited[:2]], early)
        assert [*logprobs[-3:].argmax(-1).tolist(), loops[-3:].sum()] == exited
    assert (found[budget] != found[4]).any()


def test_the_command_files_both_apart_from_the_plain_scores(model_folder, task_data, shards, tmp_path):
    options = {"model": model_folder, "task_data": task_data, "tasks": "piqa", "data": shards, "limit": 2}
    options |= {"out": (out := tmp_path / "out"), "loops": "1,2,4", "precision": "fp32"}
    request = EvalRequest(**options, kv_budget="1,2", exit_kl="0,0.05")
    printed = looped(*request.arguments(), "--nproc=1").stdout
    assert is_up_to_date(request) and not is_up_to_date(EvalRequest(**options, kv_budget="1,2"))

    model, sequences = load_model(model_folder), ShardReader(shards, "val").read(range(2)).tolist()
    plain = {(s.task, s.loops): s.value for s in read_scores(out) if s.headline}
    scores = {(s.task, s.loops, s.kv_budget, s.threshold): s for s in read_stepwise_scores(out) if s.headline}
    shared = scores["validation", 4, 1, None]
    loss = -np.mean([of_targets(with_shared_slots(model, each[:-1], 4, 1), each) for each in sequences])
    assert shared.value == pytest.approx(loss, abs=1e-5) and abs(loss - plain["validation", 4]) > 1e-4
    assert [scores["validation", 4, budget, None].cached_depth for budget in (1, 2)] == [4, 6]
    for task in ("validation", "piqa"):
        assert scores[task, 2, 2, None].value == plain[task, 2]
        never = scores[task, 4, None, 0]
        assert (never.value, never.mean_loops, never.plain_at_loops) == pytest.approx((plain[task, 4], 4, never.value))

    early, depth = scores["validation", 4, None, 0.05], Stepwise(4, threshold=0.05)
    fed = [(*as_generated(model, each[:-1], depth), each) for each in sequences]
    loss, loops = -np.mean([of_targets(p, ids) for p, _, ids in fed]), np.mean([taken for _, taken, _ in fed])
    assert (early.value, early.mean_loops) == pytest.approx((loss, loops), abs=1e-5) and 2 < loops < 4
    between = plain["validation", 2] + (loops - 2) / 2 * (plain["validation", 4] - plain["validation", 2])
    assert early.plain_at_loops == pytest.approx(between) and f"{loops:.2f}" in printed

    tokenizer, row = load_tokenizer(model_folder), read_rows(task_data / "piqa.jsonl")[0]
    context = f"Question: {row['goal']}\nAnswer:"
    ids, start = tokenizer.encode(f"{context} {row['sol2']}").ids, len(tokenizer.encode(context)) - 1
    item = pq.read_table(out / "kl_exits.parquet", filters=[("threshold", "=", 0.05)]).to_pylist()[0]
    expected = of_targets(as_generated(model, ids[:-1], depth)[0], ids)[start:].sum()
    assert item["logprobs"][1] == pytest.approx(expected, abs=1e-4)
    assert all((out / name).read_bytes().startswith(b"\x89PNG") for name in ("kl_exits.png", "kv_budgets.png"))

    evaluate(EvalRequest(**options))
    assert {(s.task, s.loops): s.value for s in read_scores(out) if s.headline} == plain
    assert not read_stepwise_scores(out)


def test_masked_documents_stay_apart(model_folder, shards, tmp_path, no_pictures):
    options = {"data": shards, "loops": 3, "mask_documents": True, "exit_kl": 0, "limit": 4, "precision": "fp32"}
    (masked,) = evaluate(EvalRequest(model=model_folder, out=tmp_path, **options))
    (stepwise,) = read_stepwise_scores(tmp_path)
    (plain,) = evaluate(EvalRequest(model=model_folder, out=tmp_path, **options | {"mask_documents": False}))
    assert stepwise.value == pytest.approx(masked.value, abs=1e-5) and abs(plain.value - masked.value) > 1e-4


def test_a_texts_mean_loops_are_over_its_tokens_and_never_below_the_fewest(model_folder, tmp_path, no_pictures):
    texts = ["the", "the cold river moves under a red stone and the cold river moves"]
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = {"text": tmp_path / "text.jsonl", "loops": 6, "exit_kl": 0.01, "exit_min_loops": 3, "precision": "fp32"}
    evaluate(EvalRequest(model=model_folder, out=tmp_path / "out", **options))
    model, tokenizer = load_model(model_folder), load_tokenizer(model_folder)
    fed = [[tokenizer.token_to_id(EOS), *tokenizer.encode(text).ids[:-1]] for text in texts]
    loops = torch.cat([as_generated(model, ids, Stepwise(6, None, 0.01, 3))[1] for ids in fed])
    assert 3 == loops.min() < loops.max()
    assert read_stepwise_scores(tmp_path / "out")[0].mean_loops == pytest.approx(loops.mean().item())


def test_a_time_conditioned_model_has_no_early_exit(save_model, shards, tmp_path):
    with pytest.raises(UserError, match=r"--exit-kl: .*time-conditioned"):
        evaluate(EvalRequest(model=save_model(time="loop_gate"), data=shards, out=tmp_path, exit_kl=0.1))


def test_one_slot_at_21_loops_is_as_large_as_one_loops_cache(model_folder, tmp_path):
    def sizes(*more):
        out = tmp_path / str(len(more))
        looped("latency", model_folder, "--loops=1,21", "--prompt-tokens=3", "--new-tokens=2", "--out", out, *more)
        with (out / "latency.csv").open() as file:
            return [int(row["cache_bytes"]) for row in csv.DictReader(file)]

    layer = 2 * 2 * 8 * 4 * 5  # keys and values × heads × head_dim × bytes × tokens
    assert sizes() == [4 * layer, 44 * layer] and sizes("--kv-budget=1") == [4 * layer, 4 * layer]
