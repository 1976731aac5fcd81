"""Scores at each threshold of a learned exit gate equal those of a plain loop over each token."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from data_prep import ShardReader, load_tokenizer
from pipeline import load_model
from pipeline.evaluate import EvalRequest, evaluate, is_up_to_date, read_exit_scores, read_scores
from pipeline.evaluate.answers import Stopping, answer
from pipeline.evaluate.scorer import Scorer
from pipeline.inference.depths import Exit
from tests.convert.samples import looped
from tests.evaluate.samples import read_rows
from tests.evaluate.test_scorer import letters
from tests.tiny import FIELD, tiny_model


@torch.no_grad()
def plain_exits(model, tokens, threshold):
    """For each position, the log-probabilities of the next token and the loop that they come from."""
    state, read_outs = model.embed(torch.tensor([tokens])), []
    for _ in range(model.layout.loops):
        state = model.step(state)
        read_outs.append(model.read_out(state)[0])
    found = []
    for position in range(len(tokens)):
        left = 0.0
        for loop, hidden in enumerate(read_outs, 1):
            left += (1 - left) * model.variant.exit_gate(hidden[position]).sigmoid().item()
            if left >= threshold or loop == len(read_outs):
                found.append((model.lm_head(hidden[position]).log_softmax(-1), loop))
                break
    return found


def plain_targets(model, tokens, threshold):
    """[targets, 2]: each one's log-probability and loop."""
    pairs = zip(plain_exits(model, tokens[:-1], threshold), tokens[1:], strict=True)
    return np.array([(logprobs[token].item(), loop) for (logprobs, loop), token in pairs])


def test_the_command_scores_each_threshold(save_model, task_data, shards, tmp_path):
    folder, out, text = save_model(**FIELD["ouro"]), tmp_path / "out", tmp_path / "notes.txt"
    text.write_text("the cold river moves under a red stone")
    say = {"task": "sciq", "test_split": "test", "doc_to_text": "question", "doc_to_target": "support"}
    (tmp_path / "say.yaml").write_text(json.dumps(say | {"generation_kwargs": {"max_gen_toks": 3, "until": ["§§"]}}))
    options = {"task_data": task_data, "tasks": f"piqa,{tmp_path}/say.yaml", "data": shards, "text": text, "limit": 4}
    request = EvalRequest(model=folder, out=out, loops="1,4", exit_thresholds="1,0.6,0", precision="fp32", **options)
    printed = looped(*request.arguments(), "--nproc=1").stdout

    model, tokenizer = load_model(folder), load_tokenizer(folder)
    scores = {(s.task, s.threshold): s for s in read_exit_scores(out) if s.headline}
    fixed = {(s.task, s.loops): s.value for s in read_scores(out) if s.headline}
    for task in ("validation", "piqa", "sciq", "text"):
        for threshold, loops in ((0, 1), (1, 4)):
            score = scores[task, threshold]
            assert (score.value, score.mean_loops) == pytest.approx((fixed[task, loops], loops))
            assert score.mean_depth == pytest.approx(2 * loops)

    sequences = ShardReader(shards, "val").read(range(4)).tolist()
    logprob, loops = np.mean([plain_targets(model, tokens, 0.6) for tokens in sequences], axis=(0, 1))
    score = scores["validation", 0.6]
    assert (score.value, score.mean_loops) == pytest.approx((-logprob, loops), abs=1e-5)
    assert 1.1 < loops < 3.9
    assert f"{-logprob:.4f} ({loops:.2f})" in printed

    items = pq.read_table(out / "exits.parquet", filters=[("task", "=", "piqa"), ("threshold", "=", 0.6)]).to_pylist()
    for item, row in zip(items, read_rows(task_data / "piqa.jsonl")[:4], strict=True):
        context = f"Question: {row['goal']}\nAnswer:"
        wholes = [tokenizer.encode(f"{context} {row[choice]}").ids for choice in ("sol1", "sol2")]
        choices = [plain_targets(model, ids, 0.6)[len(tokenizer.encode(context)) - 1 :] for ids in wholes]
        assert item["logprobs"] == pytest.approx([choice[:, 0].sum() for choice in choices], abs=1e-4)
        assert item["mean_loops"] == pytest.approx(np.concatenate(choices)[:, 1].mean())
    assert scores["piqa", 0.6].mean_loops == pytest.approx(np.mean([item["mean_loops"] for item in items]))
    assert (out / "exits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("scheme", ["ouro", "ouro-h-adaln"])  # the second has a coda, and is time-conditioned
def test_answers_leave_where_a_plain_loop_does(scheme):
    model, prompts = tiny_model(**FIELD[scheme]), [(9, 8, 7, 6, 5), (4, 3, 2), (11, 12), (13,)]
    found = answer(Scorer(model, "fp32"), prompts, Stopping(letters(97), ("a", "b"), 4), [2, Exit(0.4), Exit(0.8)])
    for threshold in (0.4, 0.8):
        for prompt, row in zip(prompts, found[Exit(threshold)], strict=True):
            tokens, loops = [], 0
            while len(tokens) < 4 and all(token % 7 > 1 for token in tokens):
                logprobs, loop = plain_exits(model, [*prompt, *tokens], threshold)[-1]
                tokens, loops = [*tokens, logprobs.argmax().item()], loops + loop
            assert row[row >= 0].tolist() == [*tokens, loops]


def test_which_thresholds_are_scored(save_model, model_folder, shards, tmp_path, capsys, no_pictures):
    def thresholds(**changes):
        evaluate(request := EvalRequest(**options | changes))
        assert is_up_to_date(request)
        return [score.threshold for score in read_exit_scores(tmp_path)]

    options = {"model": save_model(**FIELD["ouro"]), "data": shards, "loops": 1, "limit": 1, "out": tmp_path}
    assert thresholds() == [0.1, 0.3, 0.5, 0.7, 0.9]
    assert not is_up_to_date(EvalRequest(**options, exit_thresholds=0.5))
    assert thresholds(exit_thresholds=[0.9, 0.5]) == [0.5, 0.9]
    assert "1 of 1 pieces of work are already" in capsys.readouterr().err
    assert thresholds(exit_thresholds="none") == []
    assert thresholds(model=model_folder, exit_thresholds=0.5) == []
    assert "has no exit gate" in capsys.readouterr().err
