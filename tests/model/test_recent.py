"""Lanes against their equation, and experts against transformers' Qwen3-MoE. tests/convert has Dory's oracle."""

from pathlib import Path

import pytest
import torch

import pipeline.model
from pipeline import LoopedLM
from pipeline.model import ModelError
from pipeline.model.auxiliary import collect, summarize
from pipeline.model.block import AttentionInputs, Modulation
from pipeline.model.cost import forward_flops_per_token
from pipeline.model.rope import frequencies, rotation
from tests.convert.samples import byte_model, exported, load
from tests.tiny import RECENT, random_ids, tiny_config, tiny_model


@pytest.mark.parametrize("name", ["lanes", "experts", "dory"])
def test_an_idea_is_named_in_no_other_file_of_the_model_package(name):
    files = Path(pipeline.model.__file__).parent.glob("*.py")
    assert [path.stem for path in files if name in path.read_text().lower()] == [name]


@pytest.mark.parametrize("loops", [1, 4, 9])
@torch.no_grad()
def test_lanes_follow_their_equation(loops):
    model, ids, lanes = tiny_model(lanes=3), random_ids(), range(3)
    inputs = AttentionInputs(
        *rotation(frequencies(8, model.config.rope_theta, None), None, torch.arange(12)[None]), None, None
    )

    def through(blocks, x):
        for block in blocks:
            x = block(x, inputs, Modulation())
        return x

    streams = [through(model.prelude, model.embed_tokens(ids))] * 3
    for loop in [0, 1, 2, 3, 1, 2, 3, 1, 2][:loops]:
        own = model.lanes.loops[loop]
        y = through(model.core, sum(own.alpha[i] * streams[i] for i in lanes))
        y = model.lanes.norm.weight * y / (y.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        streams = [sum(own.mix[i, j] * streams[j] for j in lanes) + own.beta[i] * y for i in lanes]
    expected = model.lm_head(model.norm(through(model.coda, sum(streams))))
    torch.testing.assert_close(model(ids, loops).logits, expected, atol=1e-5, rtol=0)


def test_lanes_start_by_taking_turns():
    loops = LoopedLM(tiny_config(lanes=2)).lanes.loops
    assert [each.alpha.tolist() for each in loops] == [[1, 0], [0, 1]] * 2
    assert all(each.beta.tolist() == [1, 1] and each.mix.tolist() == [[1, 0], [0, 1]] for each in loops)
    assert tiny_config(lanes=1) == tiny_config()


def test_experts_have_the_logits_balance_loss_and_gradients_of_qwen3_moe_unrolled(tmp_path):
    model, ids = byte_model(**RECENT["experts"]), random_ids(3)
    oracle = load(exported(model, tmp_path, unroll=3), experts_implementation="eager")
    output, notes = collect(None, model.train(), ids, 3)
    weighted, logged = summarize(notes)
    theirs = [oracle(row[None], output_router_logits=True, use_cache=False) for row in ids]
    torch.testing.assert_close(output.logits, torch.cat([each.logits for each in theirs]), atol=1e-5, rtol=0)
    balance = torch.stack([each.aux_loss for each in theirs]).mean()
    assert (logged["balance_loss"].item(), weighted.item()) == pytest.approx((balance.item(), 0.1 * balance.item()))

    picks = torch.stack([torch.stack(each.router_logits[3:5]).topk(2).indices for each in theirs])
    load_in_loop_2 = [logged[f"expert_load/loop2/{expert}"].item() for expert in range(4)]
    assert load_in_loop_2 == pytest.approx((picks.flatten().bincount(minlength=4) / picks.numel()).tolist())

    (output.logits.sin().mean() + weighted).backward()
    (torch.cat([each.logits for each in theirs]).sin().mean() + 0.1 * balance).backward()
    copies, ours = [layer.mlp for layer in oracle.model.layers[1:7:2]], model.core[0].mlp
    torch.testing.assert_close(ours.gate.weight.grad, sum(each.gate.weight.grad for each in copies))
    joined = torch.cat((ours.gate_proj.grad, ours.up_proj.grad), 1)
    torch.testing.assert_close(joined, sum(each.experts.gate_up_proj.grad for each in copies))


def test_an_expert_that_is_never_picked_gets_a_gradient_of_zero():
    model = tiny_model(experts={"count": 16, "active": 1, "width": 8}, layout="1x1")
    model(random_ids(1, 3)).logits.sum().backward()
    assert 13 <= (model.core[0].mlp.down_proj.grad == 0).flatten(1).all(1).sum() < 16


def test_only_active_experts_and_keys_within_a_window_cost_flops():
    def extra(**settings):
        return (forward_flops_per_token(tiny_model(**settings), 16) - forward_flops_per_token(tiny_model(), 16)) / 2

    assert extra(experts={"count": 8, "active": 2}) == 8 * (8 * 32)  # eight blocks run a router
    # Each of ten blocks has 32 channels of scores and of values, for a mean of 3.5 keys in place of 8.
    assert extra(sliding_window=4) == 10 * 2 * 32 * (3.5 - 8)
    assert extra(variant="dory") == 10 * 32 * 32  # the output gate


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lane": 2}, "unknown key 'model.lane'; did you mean 'lanes'"),
        ({"lanes": 2.5}, "model.lanes: must be a whole number"),
        ({"lanes": 2, "initial": "scalar"}, "model.initial: cannot be combined with model.lanes"),
        ({"lanes": 2, "variant": "huginn"}, "model.lanes: cannot be combined with model.variant huginn"),
        ({"experts": 8}, "model.experts: takes keys of its own"),
        ({"experts": {"activ": 1}}, "unknown key 'model.experts.activ'; did you mean 'active'"),
        ({"experts": {"count": "8"}}, "model.experts.count: takes a value like 8"),
        ({"experts": {"count": 1}}, "model.experts.active: must be from 1"),
        ({"experts": {"parts": ["coda"]}, "layout": "2x2"}, "no layer of 0\\+2x2\\+0 would have experts"),
        ({"layer_types": ["sliding_attention"]}, "set model.sliding_window"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "yarn needs factor, original_max"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ModelError, match=message):
        LoopedLM(tiny_config(**settings))
