import gc
import random

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models

from pipeline.evaluate.answers import Stopping, answer
from pipeline.evaluate.queries import Query, grow_trees, in_batches
from pipeline.evaluate.scorer import Scorer
from pipeline.model import LoopState
from tests.tiny import FIELD, RECENT, SCHEMES, tiny_model


def random_queries(seed, count=14, alphabet=3):
    """So few distinct tokens that sequences share prefixes, contain one another and repeat."""
    rng = random.Random(seed)
    sequences = [tuple(rng.choices(range(alphabet), k=rng.randint(2, 9))) for _ in range(count)]
    sequences += [sequences[0], (*sequences[0], 1, 2), (*sequences[0][:-1], 50), (60, 61, 62)]
    return [Query(tokens, rng.randint(1, len(tokens) - 1)) for tokens in sequences]


@torch.no_grad()
def plain_logprob(model, query, loops):
    ids = torch.tensor([query.tokens])
    logprobs = model(ids[:, :-1], loops=loops).logits.log_softmax(-1).gather(-1, ids[:, 1:, None])
    return logprobs[0, -query.scored :].sum().item()


def score(model, queries, loop_counts, greedy=False, **options):
    trees = grow_trees(queries)
    ordered = [query for tree in trees for query in tree.queries]
    results = Scorer(model, **{"precision": "fp32"} | options).logprobs(trees, loop_counts, greedy)
    return {loops: [values[ordered.index(query)] for query in queries] for loops, values in results.items()}


@pytest.mark.parametrize("scheme", SCHEMES | FIELD | RECENT)
def test_the_sweep_equals_separate_passes_over_each_sequence(scheme):
    model, queries = tiny_model(**(SCHEMES | FIELD | RECENT)[scheme]), random_queries(0, count=5)
    for loops, found in score(model, queries, [1, 3, 6]).items():
        assert found == pytest.approx([plain_logprob(model, query, loops) for query in queries], abs=1e-4)


@pytest.mark.parametrize("batch_tokens", [1, 60, 100_000])
def test_batch_size_changes_nothing(batch_tokens):
    # Enough scored positions for the logits to come in several chunks.
    model, queries = tiny_model(**SCHEMES["huginn"], vocab_size=70_000), random_queries(1, count=200, alphabet=9)
    found = score(model, queries, [2], batch_tokens=batch_tokens)[2]
    assert found[::10] == pytest.approx([plain_logprob(model, query, 2) for query in queries[::10]], abs=1e-4)


def test_bf16_is_close_to_fp32_and_not_the_same():
    model, queries = tiny_model(), random_queries(2)
    gaps = np.subtract(score(model, queries, [2], precision="bf16")[2], score(model, queries, [2])[2])
    assert 0 < np.abs(gaps).max() < 0.2


@pytest.mark.parametrize(("scheme", "loops_run"), [("history-channel", 9), ("loop_gate", 2 + 5 + 9)])
def test_shared_tokens_and_loops_are_computed_once(scheme, loops_run):
    model, context = tiny_model(**SCHEMES[scheme]), tuple(range(30))
    queries = [Query((*context, 40), 1), Query((*context, 41), 1), Query((*context, 42, 43, 44), 3)]
    core_tokens, head_tokens = [], []
    model.core[0].register_forward_hook(lambda _, inputs, out: core_tokens.append(out.shape[:-1].numel()))
    model.lm_head.register_forward_hook(lambda _, inputs, out: head_tokens.append(out.shape[:-1].numel()))
    score(model, queries, [2, 5, 9])
    assert core_tokens == [30 + 2] * loops_run
    assert head_tokens == [3] * 3


def test_the_states_held_do_not_grow_with_the_loop_counts():
    model, alive = tiny_model(history="channel"), []

    def count_states(*_):
        if len(alive) in (3, 19):
            alive.append(sum(type(thing) is LoopState for thing in gc.get_objects()))
        else:
            alive.append(None)

    model.lm_head.register_forward_hook(count_states)
    gc.collect()
    score(model, [Query((1, 2, 3), 1)], range(1, 21))
    assert alive[19] == alive[3] > 0


@pytest.mark.parametrize("seed", range(5))
def test_batches_keep_to_their_budgets_and_lose_no_tree(seed):
    trees = grow_trees(random_queries(seed, count=200, alphabet=40))
    batches = list(in_batches(trees, tokens=64, padding=6))
    assert [tree for batch in batches for tree in batch] == trees
    for batch in (batch for batch in batches if len(batch) > 1):
        filled = len(batch) * max(map(len, batch))
        assert filled <= 64
        assert filled - sum(map(len, batch)) <= 6
    assert len(batches) < len(trees)


def test_a_continuation_is_greedy_only_if_all_its_tokens_are():
    model, context = tiny_model(), (5, 6, 7)
    first, second = plain_answer(model, context, 3, lambda answer: len(answer) == 2)
    queries = [Query((*context, first, second), 2), Query((*context, first, second + 1), 2), Query((*context, 8, 9), 1)]
    misses = [miss for _, miss in score(model, queries, [3], greedy=True)[3]]
    assert misses == [0, 1, plain_answer(model, (*context, 8), 3, bool) != [9]]


@torch.no_grad()
def plain_answer(model, prompt, loops, has_ended):
    tokens = []
    while not has_ended(tokens):
        tokens.append(model(torch.tensor([[*prompt, *tokens]]), loops=loops).logits[0, -1].argmax().item())
    return tokens


def letters(count):
    return Tokenizer(models.WordLevel({"abcdefg"[token % 7] + str(token): token for token in range(count)}, "a0"))


@pytest.mark.parametrize("scheme", ["history-channel", "i-h-lg", "noise", "huginn", "loop-norm"])
@pytest.mark.parametrize(("shots", "batch_tokens"), [((), None), (tuple(range(20, 30)), 60)])
def test_answers_equal_a_plain_loop_over_each_prompt(scheme, shots, batch_tokens):
    model, rng = tiny_model(**(SCHEMES | FIELD | RECENT)[scheme]), random.Random(4)
    prompts = [(*shots, *rng.choices(range(97), k=length)) for length in (7, 6, 4, 4, 1)]
    found = answer(Scorer(model, "fp32", batch_tokens), prompts, Stopping(letters(97), ("a", "b"), 5), [1, 3])

    def has_ended(tokens):
        return len(tokens) == 5 or any(token % 7 < 2 for token in tokens)

    for loops, answers in found.items():
        expected = [plain_answer(model, prompt, loops, has_ended) for prompt in prompts]
        assert [row[row >= 0].tolist() for row in answers] == expected


def test_shots_and_prompts_pass_through_the_core_once_for_all_loop_counts():
    model, shots, tokens = tiny_model(), tuple(range(40)), []
    model.core[0].register_forward_hook(lambda _, inputs, out: tokens.append(out.shape[:-1].numel()))
    answer(Scorer(model, "fp32"), [(*shots, n, 1, 2) for n in (50, 51, 52)], Stopping(letters(97), (), 4), [2, 5])
    assert sum(tokens) == 5 * (40 + 3 * 2) + (2 + 5) * 3 * 4
