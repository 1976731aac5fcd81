"""What a plugin may do with its state, the core, attention and its losses, and what it may not."""

import pytest
import torch

from looped_common.errors import UserError
from pipeline.analyze.measure import CleanPass
from pipeline.evaluate import EvalRequest, evaluate
from pipeline.generate.decoder import Decoder
from pipeline.generate.decoding import Decoding, GenerationSettings
from pipeline.inference.batches import MicroBatch
from pipeline.inference.depths import Stepwise
from pipeline.model import Context
from pipeline.model.cost import Cost, as_run, forward_flops_per_token
from pipeline.model.registry import load_plugin, plugin_modules
from pipeline.train.config import build_config
from pipeline.train.draws import Paths
from pipeline.train.job import preflight
from pipeline.train.objectives import measure
from pipeline.train.probe import describe_plugin_fault
from tests.commands import refusal
from tests.convert.samples import byte_model, exported, load, save
from tests.ideas import HIDDEN_STATE, OWN_ATTENTION, ROUTED, UNEVEN, UNEVEN_PASSES, UNREAD_STATE
from tests.shards import make_data, tiny_run
from tests.tiny import random_ids, tiny_model
from tests.train.test_check import EXAMPLES, findings


@pytest.fixture
def plugin(tmp_path):
    def write(source):
        (path := tmp_path / "idea.py").write_text(source)
        return path

    return write


@pytest.fixture
def uneven(plugin):
    return byte_model(variant="uneven", plugins=[load_plugin(plugin(UNEVEN))], tie_word_embeddings=False)


def failures(*layers):
    return {name: each.detail for name, each in findings(*layers).items() if each.verdict == "FAIL"}


def test_plugins_with_a_state_of_their_own_pass_the_check(plugin):
    assert not failures({"plugins": [str(plugin(UNEVEN))], "model": {"variant": "uneven", "layout": "1+2x4+1"}})
    assert not failures({"plugins": [str(EXAMPLES / "depth_attention.py")], "model.variant": "depth_attention"})
    assert len((EXAMPLES / "depth_attention.py").read_text().splitlines()) < 40


@pytest.mark.parametrize("source", [*HIDDEN_STATE.values(), UNREAD_STATE], ids=[*HIDDEN_STATE, "never read"])
def test_state_kept_between_calls_fails_the_check(plugin, source):
    assert "state.carry" in failures({"plugins": [str(plugin(source))], "model.variant": "stateful"})["state"]


@pytest.mark.parametrize("source", HIDDEN_STATE.values(), ids=HIDDEN_STATE)
def test_no_stage_gives_a_number_for_a_plugin_that_keeps_state(plugin, source, tmp_path, capsys):
    path = plugin(source)
    changes = {"plugins": [str(path)], "model.variant": "stateful"}
    (tmp_path / "run.yaml").write_text(str(tiny_run(make_data(tmp_path), tmp_path / "run", **changes)))
    assert "keeps state between calls" in refusal(capsys, "train", tmp_path / "run.yaml")
    folder = save(byte_model(variant="stateful", plugins=[load_plugin(path)]), tmp_path / "model")
    assert "keeps state" in refusal(capsys, "generate", folder, "--prompt", "a", "--trust-code")
    (tmp_path / "text.txt").write_text("Some text")
    with pytest.raises(UserError, match="keeps state"):
        evaluate(EvalRequest(model=folder, text=tmp_path / "text.txt", out=tmp_path / "out", trust_code=True))


def test_a_declared_key_has_its_default_and_a_misspelt_one_is_refused(plugin):
    base = {"plugins": [str(plugin(UNEVEN))], "model": {"family": "qwen", "layout": "2x4", "variant": "uneven"}}
    explicit = build_config([base, {"model.options.reach": 3}], "test")
    assert explicit.experiment() == build_config([base], "test").experiment() and not explicit.cautions()
    with pytest.raises(ValueError, match=r"unknown key 'model\.options\.raech'; did you mean 'reach'"):
        build_config([base, {"model.options.raech": 4}], "test")
    with pytest.raises(UserError, match=r"model\.options\.reach: takes a value like 3"):
        build_config([base, {"model.options.reach": "far"}], "test")
    dory = build_config([base, {"model.variant": "dory", "model.options": {"reach": 4, "alpha_init": 0.1}}], "test")
    assert not dory.plugins and dory.model.options["alpha_init"] == 0.1 and "reach" not in dory.model.options


def test_flops_and_depth_are_those_of_what_runs(uneven, plugin):
    assert as_run(uneven.config).executed_depth(5) == 1 + (1 + 3 + 1 + 3 + 1) + 1
    matrices, cost = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48, Cost.of(uneven, 16)
    core = [matrices + 2 * 32 * (3 - 9 / 32), matrices + 2 * 32 * 8]  # the first has the window
    by_loop = [sum(core[layer] for layer in layers) for layers in UNEVEN_PASSES]
    assert cost.forward_flops(101) - cost.forward_flops(0) == 2 * (51 * by_loop[0] + 50 * by_loop[1])

    routed = tiny_model(routed=True, plugins=[load_plugin(plugin(ROUTED))])
    assert forward_flops_per_token(routed, 64) - forward_flops_per_token(tiny_model(), 64) == 2 * 8 * (4 * 32)


@pytest.mark.parametrize("recompute", ["none", "loop", "block"])
def test_an_auxiliary_loss_is_the_mean_over_real_tokens_and_blocks(uneven, recompute):
    ids, moves = random_ids(), []
    is_padding = torch.arange(12) >= torch.tensor([[12], [5]])

    def tap(site, x, run):
        moves.append(((y := run(x)) - x).square().mean(-1))
        return y

    uneven.read_out(uneven.unroll(uneven.embed(ids, 3, Context(tap=tap))))
    expected = (torch.stack(moves)[:, 0].mean() + torch.stack(moves)[:, 1, :5].mean()) / 2
    weight = uneven.core[1].mlp.up_proj.weight

    uneven.train().recompute = recompute
    objective = build_config([{"model": {"family": "qwen", "layout": "1x3"}}], "test").objective()
    losses = measure(
        uneven, objective, MicroBatch.of_text(ids)._replace(is_padding=is_padding), Paths(3), torch.tensor(22)
    )
    assert losses["movement"].item() == pytest.approx(expected.item())
    assert {name for name in losses if "/" in name} == {
        f"size/{at}" for at in ("prelude", "loop1", "loop2", "loop3", "coda")
    }
    found = torch.autograd.grad(losses["objective"] - losses["loss"], weight)
    torch.testing.assert_close(found, torch.autograd.grad(0.5 * expected, weight))


@torch.no_grad()
def test_skipping_a_block_equals_a_whole_pass_without_it(uneven):
    clean = CleanPass(uneven, MicroBatch.of_text(ids := random_ids()), 3)
    for source in range(len(clean.sites) - 1):
        updates = []

        def tap(site, x, run, source=source, updates=updates):
            updates.append((y := x if site.depth == source else run(x)) - x)
            return y

        uneven.read_out(uneven.unroll(uneven.embed(ids, 3, Context(tap=tap))))
        expected = torch.stack(
            [(new - old).norm(dim=-1).mean(1) for new, old in zip(updates, clean.updates, strict=True)], 1
        )
        torch.testing.assert_close(clean.responses(source)[:, source + 1 :], expected[:, source + 1 :])


@torch.no_grad()
def test_speculation_and_an_export_with_its_cache_give_plain_decodings_tokens(uneven, tmp_path):
    ids = random_ids(1, 5)
    for _ in range(8):
        ids = torch.cat((ids, uneven(ids).logits[:, -1:].argmax(-1)), 1)
    for settings in ({}, {"draft_loops": 2}, {"exit_threshold": 0}):
        decoding = Decoding(uneven, [ids[0, :5].tolist()], GenerationSettings(max_new_tokens=8, **settings))
        assert [choice.token for _, choice, _ in decoding] == ids[0, 5:].tolist()
    assert torch.equal(load(exported(uneven, tmp_path, trust_code=True)).generate(ids[:, :5], max_new_tokens=8), ids)


@torch.no_grad()
def test_a_token_that_exits_early_gets_the_same_whatever_its_batch(uneven):
    def decode(rows, threshold):
        decoder = Decoder.new(uneven, Stepwise(6, None, threshold, 1), len(rows), 12)
        decoder.advance([row[:4] for row in rows])
        return [decoder.step(torch.tensor([row[at] for row in rows]), [at] * len(rows)) for at in range(4, 12)]

    rows, seen = random_ids(4).tolist(), set()
    for threshold in (0.02, 0.1, 1e9):
        together = decode(rows, threshold)
        for number, row in enumerate(rows):
            for (logits, loops), (alone, own) in zip(together, decode([row], threshold), strict=True):
                torch.testing.assert_close(logits[number], alone[0], atol=1e-5, rtol=0)
                assert loops[number] == own
                seen.add(int(own))
    assert 1 in seen and len(seen) > 2


def test_a_plugins_own_attention_is_counted_at_full_length_and_its_constants_survive(plugin):
    model = tiny_model(variant="dory", layout="1x1", plugins=[code := load_plugin(plugin(OWN_ATTENTION))])
    assert forward_flops_per_token(model, 2048) == 2 * (2 * 32 * 2048 + 32 * 32 + 3 * 32 * 48 + 32 * 97)
    (module,) = plugin_modules([code])
    assert torch.equal(module.projector(32), torch.diag((torch.arange(32) < 4).float()))


def test_what_would_go_wrong_only_under_some_settings_is_refused_under_those(plugin):
    base = {"plugins": [str(plugin(OWN_ATTENTION))], "model": {"family": "qwen", "layout": "1x3", "variant": "dory"}}
    faults = [{}, {"train.recompute": "block"}, {"model.sliding_window": 512}]
    none, recomputed, windowed = (describe_plugin_fault(build_config([base, each], "test")) for each in faults)
    assert none is None and "as train.recompute does" in recomputed and "ignores its window" in windowed


@pytest.mark.parametrize(
    ("parent", "change", "message"),
    [
        ({"variant": "dory"}, {"model.initializer_range": 0.01}, "model.initializer_range: is 0.01, but 0.02"),
        ({"variant": "dory"}, {"model.options.alpha_init": 0.1}, "model.options.alpha_init: is 0.1"),
        ({"lanes": 2}, {"model.layout": "1+2x2+1"}, "lanes.loops.2.alpha would be dropped"),
        ({"experts": {}}, {"model.experts.active": 4}, "would have the shape"),
    ],
)
def test_a_child_keeps_what_its_parents_weights_depend_on(tmp_path, parent, change, message):
    tiny_model(**parent).save(tmp_path / "parent")
    config = tiny_run(make_data(tmp_path), tmp_path / "run", **{"train.init_from": str(tmp_path / "parent")} | change)
    with pytest.raises(UserError, match=message):
        preflight(build_config([config], "test"), 1)
