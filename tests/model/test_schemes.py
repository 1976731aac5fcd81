"""Every scheme against the method's equations."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from pipeline import LoopedLM
from pipeline.model.state import Noise
from pipeline.model.variants import exit_distribution
from tests.model import equations
from tests.tiny import FIELD, SCHEMES, WIDTHS, random_ids, tiny_config, tiny_model

K = 4
ALL_THREE = {"initial": "channel", "history": "channel", "time": "loop_gate"}
CASES = (
    SCHEMES
    | FIELD
    | {
        "window-1": {"history": "dense", "history_window": 1},
        "window-4": {"history": "channel", "history_window": 4},
        "no-boundary": {**ALL_THREE, "layout": "3x4"},
        "history-first": {**ALL_THREE, "injection_order": "history_first"},
        "gate-from-input": {**ALL_THREE, "loop_gate_base": "input"},
        "noisy-injection": {**SCHEMES["noise"], "noise_in_injection": True},
        "huginn-qwen": {"variant": "huginn"},
    }
)
ADAPTED = [name for name, case in SCHEMES.items() if case.keys() & ALL_THREE.keys() and name != "noise"]


def expected_logits(model, ids, loops, **options):
    is_huginn, noise = model.config.variant == "huginn", None
    if is_huginn or model.config.state_noise:
        noise = Noise(torch.tensor([0]), torch.arange(ids.shape[1])[None], WIDTHS["hidden_size"]).normal(is_huginn)[0]
    return torch.stack([equations.logits(model, row, loops, noise, **options) for row in ids]).float()


def loss_of(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


@pytest.mark.parametrize("loops", [1, K, 2 * K + 1])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_logits_follow_the_equations(case, loops):
    model, ids = tiny_model(**CASES[case]), random_ids()
    assert_close(model(ids, loops).logits, expected_logits(model, ids, loops), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", [*SCHEMES, "loop-norm", "parcae", "scaled-bg"])
def test_gradients_follow_the_equations(case):
    """Equal logits would not show a buffered state or h₀ cut off from the gradient."""
    model, ids = tiny_model(**CASES[case]), random_ids(batch=1)
    parameters = dict(model.named_parameters())
    ours = torch.autograd.grad(loss_of(model(ids).logits, ids), parameters)
    expected = torch.autograd.grad(loss_of(expected_logits(model, ids, K), ids), parameters)
    assert_close(ours, expected, atol=2e-5, rtol=1e-3)


@torch.no_grad()
def test_loopformer_follows_an_uneven_path():
    model, ids = tiny_model(**SCHEMES["loopformer"]), random_ids()
    logits = model.lm_head(model.read_out(model.unroll(model.embed(ids, (1, 4, 2)))))
    assert_close(logits, expected_logits(model, ids, 3, steps=[1 / 7, 4 / 7, 2 / 7]), atol=1e-4, rtol=0)


def fresh(**settings):
    torch.manual_seed(0)
    return LoopedLM(tiny_config(**settings))


@pytest.mark.parametrize("case", ADAPTED)
@torch.no_grad()
def test_a_fresh_adapter_gives_baseloops_logits_from_the_same_seed(case):
    model, ids = fresh(**SCHEMES[case]), random_ids()
    base = fresh(family=model.config.family)
    assert_close(model(ids, 2 * K + 1).logits, base(ids, 2 * K + 1).logits, atol=1e-6, rtol=0)


@torch.no_grad()
def test_a_fresh_loopformer_leaves_the_state_alone():
    model = fresh(**SCHEMES["loopformer"])
    state = model.embed(random_ids())
    assert torch.equal(model.unroll(state).hidden, state.hidden)


@pytest.mark.parametrize("case", SCHEMES)
def test_a_few_steps_move_every_parameter(case):
    model, ids = fresh(**SCHEMES[case]), random_ids()
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model(ids).logits, ids).backward()
        optimizer.step()
    for name, parameter in model.named_parameters():
        moved = parameter != before[name]
        # LoopFormer's slowest sines are too small to move a weight in fp32.
        assert moved.all() if name.startswith(("initial.", "history.", "time.q")) else moved.float().mean() > 0.1, name


@pytest.mark.parametrize("family", ["llama", "qwen"])
def test_starting_weights(family):
    for name, parameter in fresh(family=family).named_parameters():
        if parameter.ndim == 2:
            assert parameter.std().item() == pytest.approx(0.02, rel=0.15), name
        else:
            assert (parameter == 1).all(), name


def test_huginns_starting_weights():
    sigma, depth = math.sqrt(2 / (5 * WIDTHS["hidden_size"])), 1 + 2 * K + 1
    model = fresh(**SCHEMES["huginn"])
    assert model.lm_head.weight is model.embed_tokens.weight
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            std = sigma / math.sqrt(2 * depth) if "o_proj" in name or "down_proj" in name else sigma
            assert parameter.std().item() == pytest.approx(std, rel=0.15), name
            assert parameter.abs().max() <= 3 * std, name
        else:
            assert (parameter == (0 if name.endswith("bias") else 1)).all(), name


@pytest.mark.parametrize("a_log", [-1e30, -100.0, 0.0, 100.0, 1e30])
@pytest.mark.parametrize("dt_bias", [-1e30, -100.0, 0.0, 100.0, 1e30])
@torch.no_grad()
def test_parcaes_decay_stays_inside_0_and_1(a_log, dt_bias):
    scheme = fresh(initial="parcae").initial
    scheme.A_log.fill_(a_log), scheme.dt_bias.fill_(dt_bias)
    assert ((scheme.decay > 0) & (scheme.decay < 1)).all()


def test_the_exit_distribution_worked_by_hand():
    leaves = torch.tensor([0.5, 0.2, 0.9])
    assert_close(exit_distribution(leaves.logit()).exp(), torch.tensor([0.5, 0.1, 0.4]))
