"""The parts of training that need no launch."""

import math
import statistics
from collections import Counter
from importlib.metadata import requires

import pytest
import torch
import torch.nn.functional as F
from packaging.requirements import Requirement
from torch.utils._python_dispatch import TorchDispatchMode

from looped_common.errors import UserError
from pipeline.execute import checkup
from pipeline.inference.batches import MicroBatch
from pipeline.runtime.devices import Ranks
from pipeline.train.batches import BatchShape
from pipeline.train.config import build_config
from pipeline.train.cost import total_steps
from pipeline.train.draws import sequence_at
from pipeline.train.fused import find_obstacle
from pipeline.train.losses import cross_entropy
from pipeline.train.optimizers import WarmupStableDecay, newton_schulz
from pipeline.train.settings import OptimSettings, TrainSettings
from tests.tiny import random_ids, tiny_model


@pytest.mark.parametrize("rows", [1, 7, 50, 64])
def test_the_chunked_loss_equals_the_plain_one(rows):
    torch.manual_seed(0)
    inputs = hidden, head, weights = [torch.randn(shape, requires_grad=True) for shape in ((50, 8), (31, 8), 50)]
    targets = torch.randint(31, (50,))
    (ours, losses), plain = (
        cross_entropy(hidden, head, targets, weights, rows),
        F.cross_entropy(hidden @ head.T, targets, reduction="none"),
    )
    torch.testing.assert_close((ours, losses), (plain @ weights, plain))
    torch.testing.assert_close(*(torch.autograd.grad(0.3 * loss, inputs) for loss in (ours, plain @ weights)))


def test_the_loss_never_holds_all_the_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, head = torch.randn(512, 4, requires_grad=True), torch.randn(100, 4, requires_grad=True)
    with Watch():
        cross_entropy(hidden, head, torch.zeros(512, dtype=torch.long), torch.ones(512), rows=32)[0].backward()
    assert max(sizes) == 32 * 100


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_newton_schulz_applies_its_polynomial_to_the_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    u, values, vh = torch.linalg.svd(matrix / (matrix.norm() + 1e-7), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(newton_schulz(matrix[None])[0], u * values @ vh)


def test_the_schedule_warms_up_for_a_twentieth_and_decays_for_a_tenth():
    rates = [WarmupStableDecay(OptimSettings(lr=1.0), 100).lr(step) for step in range(1, 101)]
    assert rates == pytest.approx([0.2, 0.4, 0.6, 0.8, *[1.0] * 87, *(tenths / 10 for tenths in range(9, 0, -1))])


@pytest.mark.parametrize(("batch", "ceiling", "ranks", "expected"), [(1280, 8, 16, (8, 10)), (1280, 8, 128, (5, 2))])
def test_the_micro_batch_is_a_ceiling(batch, ceiling, ranks, expected):
    shape = BatchShape.derive(TrainSettings(global_batch=batch, micro_batch=ceiling), ranks)
    assert (shape.micro_batch, shape.accumulation) == expected


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_each_pass_takes_every_sequence_once(count):
    passes = [[sequence_at(epoch * count + index, count, 42) for index in range(count)] for epoch in range(2)]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(count))
    if count > 3:
        assert passes[0] not in (passes[1], [sequence_at(index, count, 43) for index in range(count)])


def test_the_order_is_well_mixed():
    order = [sequence_at(position, 3000, 42) for position in range(3000)]
    assert abs(statistics.correlation(order, range(3000))) < 0.06
    assert abs(statistics.correlation(order[1:], order[:-1])) < 0.06


def paths_of(count, layout, **changes):
    config = build_config([{"model": {"family": "llama", "layout": layout}}, changes], "test")
    return list(config.paths(range(1, count + 1), count))


def test_huginns_loop_counts_have_its_mean_and_variance():
    counts = [paths.loops for paths in paths_of(3000, "2x8", **{"train.loop_sampling": "lognormal_poisson"})]
    assert statistics.mean(counts) == pytest.approx(1 + 8, abs=0.3)
    assert statistics.variance(counts) == pytest.approx(8 + 64 * (math.exp(0.25) - 1), rel=0.15)


def test_loopformers_short_paths_have_the_probabilities_worked_by_hand():
    counts = Counter(paths.shortcut for paths in paths_of(3000, "3x4", **{"model.variant": "loopformer"}))
    expected = {(4,): 1 / 3, (1, 3): 1 / 9, (2, 2): 1 / 9, (3, 1): 1 / 9}
    expected |= {(1, 1, 2): 1 / 12, (1, 2, 1): 1 / 12, (2, 1, 1): 1 / 6}
    assert {path: count / 3000 for path, count in counts.items()} == pytest.approx(expected, abs=0.025)


def test_a_later_length_replaces_an_inherited_one():
    base = {"model": {"family": "qwen", "layout": "4x7"}, "train.tokens": 12e9}
    assert total_steps(build_config([base], "test"), 2048) == 4578
    assert total_steps(build_config([base, {"train.steps": 3}], "test"), 2048) == 3
    with pytest.raises(UserError, match=r"train\.tokens and train\.steps"):
        build_config([base | {"train.steps": 3}], "test")


def test_without_a_compiler_training_is_told_why_and_the_doctor_fails(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (None, "no-such-compiler"))
    monkeypatch.setattr("torch._inductor.config.force_disable_caches", True)
    assert "compiler" in find_obstacle(torch.device("cpu"))
    has_passed, advice = checkup.check_compiler(Ranks(0, 1, torch.device("cpu")))
    assert not has_passed and "Python.h" in advice


def test_a_containers_torch_is_accepted_and_the_doctor_names_it(monkeypatch):
    (wanted,) = (each for each in map(Requirement, requires("looped-pretrain")) if each.name == "torch")
    assert (
        all(map(wanted.specifier.contains, ("2.11.0a0+abc", "2.14.0a0+abc", "3.0"))) and "2.10" not in wanted.specifier
    )
    monkeypatch.setattr(torch, "__version__", "2.14.0a0+abc")
    label, line = checkup.describe_versions()
    assert label == "note" and "torch 2.14.0a0+abc (tested: 2.13.0)" in line


def test_masked_validation_equals_the_dense_mask_without_ever_making_it():
    model, ids, largest = tiny_model(), random_ids(2, 200), 0
    batch = MicroBatch(ids, ids, (ids % 9 == 0).cumsum(1))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal largest
            result = function(*args, **(kwargs or {}))
            largest = max(largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    dense = model.unroll(model.embed(ids, context=batch.context())).hidden
    with torch.no_grad(), Watch():
        torch.testing.assert_close(model.unroll(model.embed(ids, context=batch.context())).hidden, dense)
    assert largest < 200 * 200
