"""Under bf16 autocast, only the blocks' and the head's products may lose precision."""

import pytest
import torch
from torch.testing import assert_close

from pipeline.model import Context
from pipeline.runtime.devices import autocast
from tests.tiny import SCHEMES, random_ids, tiny_model

every_scheme = pytest.mark.parametrize("settings", SCHEMES.values(), ids=SCHEMES)


def bf16():
    return autocast("bf16", torch.device("cpu"))


@every_scheme
@torch.no_grad()
def test_states_stay_fp32_while_products_run_in_bf16(settings):
    model, products = tiny_model(**settings), set()
    model.core[0].mlp.register_forward_hook(lambda module, inputs, output: products.add(output.dtype))
    with bf16():
        state = model.unroll(model.embed(random_ids()))
    assert products == {torch.bfloat16}
    for tensor in (state.hidden, state.anchor, *state.earlier):
        assert tensor.dtype == torch.float32
        assert not torch.equal(tensor, tensor.bfloat16().float())


@every_scheme
@torch.no_grad()
def test_injections_and_gates_are_untouched_by_autocast(settings):
    model, ids = tiny_model(**settings), random_ids()

    def run():
        # With an elementwise stand-in for every block, whatever differs is the adapters' doing.
        return model.unroll(model.embed(ids, context=Context(tap=lambda site, x, block: x + x.sin()))).hidden

    gates = []
    if model.time is not None:
        model.time.register_forward_hook(lambda module, inputs, output: gates.append(output))
    exact = run()
    with bf16():
        assert torch.equal(run(), exact)
    assert_close(gates[4:], gates[:4], atol=0, rtol=0)


@pytest.mark.parametrize("time", ["loop_gate", "branch_gate", "adaln"])
@torch.no_grad()
def test_a_gate_of_1_001_is_not_rounded_to_1(time):
    model, ids = tiny_model(time=time, layout="1x1"), random_ids()
    model.core[0].self_attn.o_proj.weight.zero_()  # so that the MLP sees the same input both times
    for parameter in model.time.parameters():
        parameter.zero_()

    def update():
        with bf16():
            state = model.embed(ids)
            return model.step(state).hidden - state.hidden

    plain = update()
    (model.time.gate if time == "adaln" else model.time.q)[..., 1] = 0.001  # Δ is 1
    assert_close(update(), 1.001 * plain, atol=1e-6, rtol=0)


@pytest.mark.parametrize("recompute", ["none", "loop", "block"])
def test_a_shared_weights_gradients_are_summed_in_fp32(recompute):
    model, found = tiny_model(**SCHEMES["i-h-adaln"]), []
    for mode in ("none", recompute):
        model.recompute = mode
        with bf16():
            loss = model(random_ids()).logits.float().square().mean()
        found.append(torch.autograd.grad(loss, model.core[0].mlp.up_proj.weight)[0])
    assert torch.equal(*found)
    assert (found[1] != found[1].bfloat16().float()).float().mean() > 0.5
