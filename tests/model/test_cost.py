import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pipeline import LoopedLM, ModelConfig
from pipeline.model.cost import count_parameters, forward_flops_per_token
from tests.tiny import FIELD, SCHEMES, random_ids, tiny_model


def full_size(**settings):
    with torch.device("meta"):
        return LoopedLM(ModelConfig(**settings))


@pytest.mark.parametrize(
    ("family", "layout", "count"),
    [
        ("llama", "20x1", 1_007_482_368),
        ("llama", "4x5", 516_699_648),
        ("qwen", "28x1", 596_049_920),
        ("qwen", "4x7", 218_507_264),
    ],
)
def test_the_papers_parameter_counts(family, layout, count):
    assert count_parameters(full_size(family=family, layout=layout)) == count


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"initial": "scalar"}, 1),
        ({"initial": "channel"}, 2 * 1024),
        ({"initial": "residual_channel"}, 2 * 1024),
        ({"initial": "dense"}, 2 * 1024**2),
        ({"history": "scalar", "history_window": 4}, 4),
        ({"history": "channel"}, 2_048),
        ({"history": "dense"}, 2_097_152),
        ({"time": "loop_gate"}, 8),
        ({"time": "branch_gate"}, 64),
        ({"time": "adaln"}, 131_072),
        ({"history": "channel", "time": "loop_gate"}, 2_056),
    ],
    ids=str,
)
def test_the_papers_adapter_sizes(settings, count):
    model = full_size(family="qwen", layout="4x7", **settings)
    assert count_parameters(*model.adapters) == count
    assert count_parameters(model) == 218_507_264 + count


@pytest.mark.parametrize("loops", [None, 1, 7])
@pytest.mark.parametrize("scheme", ["base", "i-h-lg", "i-h-adaln", "loopformer", "huginn", "ouro", "parcae"])
@torch.no_grad()
def test_flops_equal_torchs_count(scheme, loops):
    model, length = tiny_model(**(SCHEMES | FIELD)[scheme]), 16

    def counted(batch):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model(random_ids(batch, length), loops)
        counts = counter.get_flop_counts()["Global"]
        # Attention's batched products cover the whole square, of which a causal kernel needs half.
        return sum(counts.values()) - counts[torch.ops.aten.bmm] // 2

    # The difference leaves out what is computed once for all tokens.
    assert forward_flops_per_token(model, length, loops) * length == counted(2) - counted(1)
