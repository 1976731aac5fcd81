from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from looped_common.errors import UserError
from pipeline.generate.casting import cast_for_decoding
from pipeline.generate.decoder import Cache, Decoder
from pipeline.generate.decoding import Decoding, GenerationSettings, choose
from pipeline.inference.depths import Stepwise
from pipeline.model import Context
from tests.tiny import FIELD, RECENT, SCHEMES, random_ids, tiny_model

PROMPTS = [[5, 9, 2, 40, 7], [11], [3, 80, 61]]
UNTIMED = [name for name, scheme in (SCHEMES | RECENT).items() if "time" not in scheme and name != "loopformer"]
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def lively(scheme):
    """Untied where possible: a random model with a tied head mostly repeats its last token."""
    return tiny_model(**{"tie_word_embeddings": False, **(SCHEMES | FIELD | RECENT)[scheme]})


def choices(model, prompts, eos_id=None, **settings):
    found = [[] for _ in prompts]
    for step in Decoding(model, prompts, GenerationSettings(**settings), eos_id):
        found[step.prompt].append(step.choice)
    return found


def tokens(*arguments, **settings):
    return [[choice.token for choice in row] for row in choices(*arguments, **settings)]


def uncached_greedy(model, prompt, loops, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(model(torch.tensor([ids]), loops).logits[0, -1].argmax().item())
    return ids[len(prompt) :]


@pytest.mark.parametrize("loops", [1, 6])
@pytest.mark.parametrize("scheme", SCHEMES | FIELD | RECENT)
def test_a_cached_padded_batch_has_the_logits_of_its_rows_alone_and_uncached(scheme, loops):
    model, ids = lively(scheme), random_ids(batch=3, length=9)
    alone = [model(row[None], loops).logits[0] for row in ids]
    for lengths in ([5, 1, 3], [2, 2, 2]):
        decoder = Decoder(model, loops, Cache(len(ids), 9))
        logits, _ = decoder.advance([row[:length].tolist() for row, length in zip(ids, lengths, strict=True)])
        assert_close(logits, torch.stack([row[length - 1] for row, length in zip(alone, lengths, strict=True)]))
        for offset, count in ((0, 1), (1, 3)):
            spans = [slice(length + offset, length + offset + count) for length in lengths]
            fed = [row[span].tolist() for row, span in zip(ids, spans, strict=True)]
            logits = decoder.feed(fed, [span.start for span in spans])
            assert_close(logits, torch.stack([row[span] for row, span in zip(alone, spans, strict=True)]))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_plain_and_speculative_greedy_output_is_that_of_the_uncached_model(scheme):
    model = lively(scheme)
    expected = [uncached_greedy(model, prompt, 4, 7) for prompt in PROMPTS]
    assert tokens(model, PROMPTS, max_new_tokens=7) == expected
    assert tokens(model, PROMPTS, max_new_tokens=7, draft_loops=3, draft_tokens=2) == expected


@pytest.mark.parametrize("scheme", ["history-channel", "h-lg"])
def test_drafts_are_what_the_model_says_at_the_draft_loop_count(scheme):
    model, outcomes = lively(scheme), set()
    for prompt, row in zip(
        PROMPTS, choices(model, PROMPTS, max_new_tokens=20, draft_loops=3, draft_tokens=2), strict=True
    ):
        proposals = model(torch.tensor([prompt + [choice.token for choice in row]]), 3).logits[0].argmax(-1)
        for choice, proposal in zip(row, proposals[len(prompt) - 1 :].tolist(), strict=False):
            assert choice.accepted in (None, choice.token == proposal)
            outcomes.add(choice.accepted)
    assert outcomes == {None, True, False}


@pytest.mark.parametrize("extra", [{}, {"draft_loops": 3}, {"exit_threshold": 0.01}])
def test_rows_stop_on_their_own_at_the_end_token_or_the_contexts_end(extra):
    model = tiny_model(max_position_embeddings=14, history="channel")
    settings = {"max_new_tokens": 12, "temperature": 1, **extra}
    free = [tokens(model, [prompt], seed=7 + index, **settings)[0] for index, prompt in enumerate(PROMPTS)]
    assert [len(row) for row in free] == [9, 12, 11]
    eos = next(token for token in free[2][2:] if token not in free[0] + free[1] + free[2][:2])
    steps = list(Decoding(model, PROMPTS, GenerationSettings(seed=7, **settings), eos))
    assert {step.prompt: step.finish for step in steps if step.finish} == {0: "context", 1: "length", 2: "eos"}
    assert tokens(model, PROMPTS, eos, seed=7, **settings) == [*free[:2], free[2][: free[2].index(eos) + 1]]
    assert tokens(model, PROMPTS, eos, seed=7, ignore_eos=True, **settings) == free


def test_speculative_sampling_gives_the_same_tokens_as_plain_sampling():
    model, settings = lively("h-lg"), {"max_new_tokens": 16, "temperature": 0.8, "top_p": 0.9}
    plain = tokens(model, PROMPTS, seed=3, **settings)
    assert tokens(model, PROMPTS, seed=3, draft_loops=2, **settings) == plain
    assert tokens(model, PROMPTS, seed=30, **settings) != plain


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 1e-300, "top_k": 99}, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_distribution(settings, weights):
    keys = [(seed, place) for seed in range(50) for place in range(60)]
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(len(keys), -1)
    drawn = choose(logits, GenerationSettings(**settings), keys).tolist()
    assert set(drawn) == {token for token, weight in enumerate(weights) if weight}
    assert [drawn.count(token) / len(keys) for token in range(4)] == approx(
        [w / sum(weights) for w in weights], abs=0.03
    )


@pytest.mark.parametrize("scheme", UNTIMED)
def test_early_exit_at_threshold_zero_is_the_full_run(scheme):
    model = lively(scheme)
    assert choices(model, PROMPTS, max_new_tokens=5, exit_threshold=0) == choices(model, PROMPTS, max_new_tokens=5)


def test_threshold_zero_runs_every_loop_even_when_the_output_stands_still():
    model = tiny_model(layout="1x4")
    model.core[0].self_attn.o_proj.weight.zero_()
    model.core[0].mlp.down_proj.weight.zero_()

    def loops(**settings):
        return [choice.loops for choice in choices(model, PROMPTS[:1], max_new_tokens=3, **settings)[0]]

    assert loops(exit_threshold=0) == [4, 4, 4]
    assert loops(exit_threshold=1e-9) == [4, 2, 2]
    assert loops(exit_threshold=1e-9, exit_min_loops=3) == [4, 3, 3]
    assert loops(exit_threshold=1e-9, exit_min_loops=9) == [4, 4, 4]
    assert loops(exit_threshold=1e-9, loops=1) == [1, 1, 1]


def logits_with_exits(model, ids, exits):
    """Uncached: beyond its exit a token's state stands still, and it shows the keys and values of its last loop."""
    seen, exits = {}, torch.tensor(exits)[:, None]

    class Standing:
        def update(self, site, *new):
            if site.part == "core":
                old = seen.get(site.layer, new)
                new = seen[site.layer] = [torch.where(site.loop < exits, *pair) for pair in zip(new, old, strict=True)]
            return new

    state = model.embed(torch.tensor([ids]), int(exits.max()), Context(cache=Standing()))
    for loop in range(exits.max()):
        stepped = model.step(state)
        state = replace(stepped, hidden=torch.where(loop < exits, stepped.hidden, state.hidden))
    return model.lm_head(model.read_out(state))[0, -1]


def test_early_exit_matches_its_definition_written_out():
    model, loops, threshold, used = lively("history-channel"), 8, 0.004, set()
    decoder, ids = (
        Decoder.new(model, Stepwise(loops, threshold=threshold), len(PROMPTS), 12),
        [list(prompt) for prompt in PROMPTS],
    )
    decoder.advance(PROMPTS)
    exits = [[loops] * len(prompt) for prompt in PROMPTS]
    for new in random_ids(batch=4, length=3).tolist():
        logits, counts = decoder.step(torch.tensor(new), [len(row) for row in ids])
        for row, token in enumerate(new):
            ids[row].append(token)
            previous = logits_with_exits(model, ids[row], [*exits[row], 1])
            for count in range(2, loops + 1):
                expected = logits_with_exits(model, ids[row], [*exits[row], count])
                if F.kl_div(previous.log_softmax(0), expected.softmax(0), reduction="sum") < threshold:
                    break
                previous = expected
            exits[row].append(count)
            assert counts[row] == count
            assert_close(logits[row], expected)
        used.add(tuple(counts.tolist()))
    assert any(len(set(counts)) > 1 and max(counts) < loops for counts in used), "rows should leave at different loops"


def through_gate(model, ids, threshold):
    """Uncached, for the last token: its likeliest successor, and the loop at which it exits."""
    state, left = model.embed(torch.tensor([ids])), 1.0
    while state.loop < model.layout.loops and 1 - left < threshold:
        state = model.step(state)
        hidden = model.read_out(state)[0, -1]
        left *= 1 - model.variant.exit_gate(hidden).sigmoid().item()
    return model.lm_head(hidden).argmax().item(), state.loop


@pytest.mark.parametrize("scheme", ["ouro", "ouro-h-adaln"])  # the second has a coda
def test_the_exit_gate_matches_a_plain_loop_over_tokens(scheme):
    model, used = tiny_model(**FIELD[scheme], tie_word_embeddings=False), set()
    for threshold in (0.5, 0.8, 1):
        for prompt, row in zip(PROMPTS, choices(model, PROMPTS, max_new_tokens=5, exit_gate=threshold), strict=True):
            ids = list(prompt)
            for choice in row:
                assert choice[:2] == through_gate(model, ids, threshold)
                ids.append(choice.token)
                used.add(choice.loops)
    assert used == {1, 2, 3, 4}


WIDE = {"hidden_size": 128, "intermediate_size": 512, "vocab_size": 1024, "qkv_bias": True}  # for oneDNN's products


@pytest.mark.parametrize("settings", [*(SCHEMES | FIELD | RECENT).values(), WIDE])
def test_preparing_for_fp32_decoding_changes_only_rounding(settings):
    model, ids = tiny_model(**settings), random_ids()
    expected = model(ids).logits
    assert_close(cast_for_decoding(model, "fp32")(ids).logits, expected)


def test_preparing_for_decoding_keeps_a_hook():
    model, ids = tiny_model(), random_ids()
    model.core[0].mlp.down_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    expected = model(ids).logits
    assert_close(cast_for_decoding(model, "fp32")(ids).logits, expected)


@pytest.mark.parametrize("scheme", ["i-h-adaln", "huginn"])
def test_bf16_decoding_is_what_autocast_computes(scheme):
    model, ids = tiny_model(**SCHEMES[scheme]), random_ids()
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(ids).logits.float()
    decoder = Decoder(cast_for_decoding(model, "bf16"), 4, Cache(len(ids), 12))
    assert_close(decoder.feed(ids.tolist(), [0, 0]), expected, atol=0.02)
    assert decoder.cache.bytes == 10 * 2 * (2 * 2 * 12 * 8) * 2
    assert model.embed_tokens.weight.dtype == model.initial.hidden_matrices()[0].dtype == torch.float32


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name not in UNTIMED])
def test_early_exit_is_refused_for_time_conditioned_models(scheme):
    with pytest.raises(UserError, match="not possible with a time-conditioned model"):
        Decoding(lively(scheme), PROMPTS, GenerationSettings(exit_threshold=0))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_diverged_model_is_an_error_not_a_token(temperature):
    model = tiny_model()
    model.norm.weight[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        tokens(model, PROMPTS, temperature=temperature)


@pytest.mark.parametrize("scheme", ["base", "window"])
def test_each_row_of_a_large_batch_gets_what_it_gets_alone(scheme):
    model, prompts = lively(scheme), [random_ids(1, 1 + 7 * at % 11, seed=at)[0].tolist() for at in range(30)]
    assert tokens(model, prompts, max_new_tokens=3) == [tokens(model, [each], max_new_tokens=3)[0] for each in prompts]
