import math

import pytest
import torch
from torch.testing import assert_close

from pipeline.model import Context
from pipeline.model.state import Noise
from tests.tiny import SCHEMES, random_ids, tiny_model


def added_noise(model, ids, context=None):
    state = model.embed(ids, context=context)
    return state.hidden if model.config.variant == "huginn" else state.hidden - state.anchor


@pytest.mark.parametrize("truncated", [False, True])
def test_draws_are_normal_and_uncorrelated(truncated):
    draws = Noise(torch.arange(32), torch.arange(64)[None], 64).normal(truncated).double()
    cdf = torch.special.ndtr(draws.flatten().sort().values)
    if truncated:
        tail = math.erfc(3 / math.sqrt(2)) / 2
        cdf = (cdf - tail) / (1 - 2 * tail)
    assert (draws.abs().max() <= 3) == truncated
    noise_floor = 1 / math.sqrt(draws.numel())
    assert (cdf - torch.linspace(0, 1, len(cdf))).abs().max() < 1.95 * noise_floor  # Kolmogorov-Smirnov, p = 0.001
    for shift in [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, -1, 0), (0, 1, -1)]:
        assert (draws * draws.roll(shift, (0, 1, 2))).mean().abs() < 4 * noise_floor


def test_draws_are_splitmix64_so_that_saved_models_keep_their_logits():
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    key, position = 2**63 - 1, 2047
    uniform = torch.tensor([((mix(mix(mix(key) + position) + channel) >> 40) + 0.5) / 2**24 for channel in range(8)])
    draws = Noise(torch.tensor([key]), torch.tensor([[position]]), 8).normal()
    assert_close(draws[0, 0], torch.special.ndtri(uniform))


@pytest.mark.parametrize("scheme", ["noise", "huginn"])
def test_inference_noise_depends_only_on_the_seed_and_the_unpadded_position(scheme):
    model = tiny_model(**SCHEMES[scheme])
    alone = added_noise(model, random_ids(1, 8))[0]
    mask = torch.ones(2, 12)
    mask[1, :4] = 0
    others = added_noise(tiny_model(seed=5, **SCHEMES[scheme]), random_ids(seed=7), Context.padded(mask, 12))
    assert_close(others[0, :8], alone)
    assert_close(others[1, 4:], alone)
    reseeded = added_noise(tiny_model(**SCHEMES[scheme], noise_seed=1), random_ids(1, 8))[0]
    assert (reseeded - alone).std() > alone.std()


def test_state_noise_is_for_training_only_and_leaves_the_injected_state_clean():
    model, ids = tiny_model(state_noise=0.03), random_ids(4, 64)
    clean = tiny_model().embed(ids).hidden
    assert torch.equal(model.embed(ids).hidden, clean)
    state = model.train().embed(ids)
    assert torch.equal(state.anchor, clean)
    assert (state.hidden - clean).std().item() == pytest.approx(0.03, rel=0.05)


def test_training_noise_follows_each_samples_key():
    model, ids = tiny_model(state_noise=1.0).train(), random_ids()
    first = added_noise(model, ids, Context(noise_keys=torch.tensor([11, 12])))
    assert_close(added_noise(model, ids, Context(noise_keys=torch.tensor([12, 11]))), first.flip(0))
    assert (first[0] - first[1]).std() > 1
    assert (added_noise(model, ids) - added_noise(model, ids)).std() > 1
