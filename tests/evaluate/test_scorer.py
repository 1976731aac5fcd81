import gc
import random

import numpy as np
import pytest
import torch

from pipeline.evaluate.queries import Query, grow_trees, in_batches
from pipeline.evaluate.scorer import Scorer
from pipeline.model import LoopState
from tests.tiny import SCHEMES, tiny_model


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


def score(model, queries, loop_counts, **options):
    trees = grow_trees(queries)
    ordered = [query for tree in trees for query in tree.queries]
    results = Scorer(model, **{"precision": "fp32"} | options).logprobs(trees, loop_counts)
    return {loops: [values[ordered.index(query)] for query in queries] for loops, values in results.items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_sweep_equals_separate_passes_over_each_sequence(scheme):
    model, queries = tiny_model(**SCHEMES[scheme]), random_queries(0, count=5)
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
