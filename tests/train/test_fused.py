"""The rearranged blocks and their hand-derived gradients, against autograd on the plain ones."""

import pytest
import torch

from pipeline.model import LoopedLM
from pipeline.model.block import MLP
from pipeline.train.fused import find_difference, is_fusable
from tests.tiny import FIELD, SCHEMES, tiny_model
from tests.train.passes import relative_error, training_pass

CASES = SCHEMES | FIELD


@pytest.fixture(autouse=True)
def _as_written():
    """One test in test_engine.py really compiles. Here the same code runs eagerly, which takes no time."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("recompute", ["none", "loop", "block"])
@pytest.mark.parametrize("name", ["base", "i-h-lg", "i-h-adaln", "loopformer", "scaled-bg", "loop-norm", "ouro"])
def test_the_loss_and_every_gradient_are_the_plain_ones(name, recompute):
    model, masked = tiny_model(**CASES[name]), recompute == "loop"
    expected = training_pass(model, masked=masked)
    model.recompute = recompute
    torch.testing.assert_close(training_pass(model, compiled=True, masked=masked), expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["base", "i-h-adaln", "parcae"])
def test_in_bf16_it_is_as_close_to_fp32_as_the_plain_blocks_are(name):
    _, exact = training_pass(tiny_model(**CASES[name]))
    plain, ours = (training_pass(tiny_model(**CASES[name]), "bf16", compiled)[1] for compiled in (False, True))
    assert 0 < relative_error(ours, exact) < 1.5 * relative_error(plain, exact) < 0.1
    # A sum over the loops in bf16 would leave the low bits empty.
    gradient = ours["core.0.mlp.down_proj.weight"]
    assert not torch.equal(gradient, gradient.bfloat16().float())


@pytest.mark.parametrize("name", CASES)
def test_an_edit_to_the_plain_block_is_noticed(name, monkeypatch):
    model = LoopedLM(tiny_model(**CASES[name]).config)
    assert find_difference(model) is None
    monkeypatch.setattr(MLP, "forward", lambda mlp, x: mlp.down_proj(mlp.gate_proj(x).relu() * mlp.up_proj(x)))
    assert (find_difference(model) is not None) == is_fusable(model.config)
