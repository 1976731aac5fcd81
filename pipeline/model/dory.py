"""NVIDIA's Dory. Its states are unit vectors, and each branch pulls the state towards its output at a learned rate.

With U(x) = x/‖x‖, a loop is h ← Core(U(h) + U(e)), and a branch is h ← U(h), then h ← h + |λ|⊙(U(Branch(h)) − h).
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block import (
    ATTENTION,
    FEED_FORWARD,
    MLP,
    AttentionInputs,
    Block,
    Head,
    LayerAttention,
    Linear,
    Modulation,
    at_least_fp32,
    attend,
    for_matmul,
)
from .config import ModelConfig
from .errors import ModelError
from .registry import VARIANTS
from .rope import check_scaling, rotate
from .state import Core, LoopState
from .variants import Variant

_WINDOW, _FULL_EVERY = 1024, 4


def unit(x: Tensor) -> Tensor:
    x = at_least_fp32(x)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


class Unit(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return unit(x)


def _scale(size: int, config: ModelConfig) -> nn.Parameter:
    """As in nGPT, a scale is stored at the size of a weight, so that the learning rate suits both."""
    return nn.Parameter(torch.full((size,), config.initializer_range))


class GatedAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, std, self.head_dim = config.hidden_size, config.initializer_range, config.head_dim
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj, self.gate_proj = Linear(width, queries, std), Linear(width, queries, std)
        self.k_proj, self.v_proj = Linear(width, keys, std), Linear(width, keys, std)
        self.o_proj = Linear(queries, width, std)
        self.sqk, self.s_gate = _scale(queries, config), _scale(queries, config)
        self.query_factor, self.gate_factor = self.head_dim / std**2, width**0.5 / std**2

    def forward(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        x = for_matmul(x, self.q_proj.weight)
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = (rotate(unit(heads), inputs.cos, inputs.sin) for heads in (q, k))
        q = q * (self.query_factor * at_least_fp32(self.sqk).square()).view(-1, self.head_dim)
        gate = torch.sigmoid(self.gate_proj(x) * (self.gate_factor * at_least_fp32(self.s_gate).square()))
        return self.o_proj(unit(gate * attend(q.to(v.dtype), k.to(v.dtype), v, inputs)))


class ScaledMLP(MLP):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.suv_gate = nn.Parameter(torch.ones(config.intermediate_size))
        self.suv_up = nn.Parameter(torch.ones(config.intermediate_size))

    def forward(self, x: Tensor) -> Tensor:
        x = for_matmul(x * x.shape[-1] ** 0.5, self.gate_proj.weight)
        return self.down_proj(unit(F.silu(self.gate_proj(x) * self.suv_gate) * self.up_proj(x) * self.suv_up))


class SphericalBlock(Block):
    def __init__(self, config: ModelConfig) -> None:
        nn.Module.__init__(self)  # it has none of the standard block's parts
        self.self_attn, self.mlp = GatedAttention(config), ScaledMLP(config)  # type: ignore[assignment]
        self.lambda_1, self.lambda_2 = _scale(config.hidden_size, config), _scale(config.hidden_size, config)
        self.rate_factor = config.options["alpha_init"] / config.initializer_range

    def undecayed(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.ndim == 1]

    def forward(self, x: Tensor, inputs: AttentionInputs, modulation: Modulation) -> Tensor:
        x = unit(x)
        pull = unit(self.self_attn(modulation.scaled(x, ATTENTION), inputs)) - x
        x = unit(x + modulation.gated((self.rate_factor * at_least_fp32(self.lambda_1)).abs() * pull, ATTENTION))
        pull = unit(self.mlp(modulation.scaled(x, FEED_FORWARD))) - x
        return x + modulation.gated((self.rate_factor * at_least_fp32(self.lambda_2)).abs() * pull, FEED_FORWARD)


class ScaledHead(Head):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.logit_scale = _scale(config.vocab_size, config)

    def undecayed(self) -> list[nn.Parameter]:
        return [self.logit_scale]

    def scales(self) -> Tensor:
        return at_least_fp32(self.logit_scale) / self.std


@VARIANTS.add("dory", yields=True)
class Dory(Variant):
    block = SphericalBlock
    defaults: ClassVar[dict[str, Any]] = {"tie_word_embeddings": False, "rope_theta": 1e7, "rope_scaling": None}
    declared_options: ClassVar[dict[str, Any]] = {
        "alpha_init": 0.05,  # where each λ starts
        "sliding_rope_theta": 1e4,
        "sliding_rope_scaling": None,
    }
    fixed_keys = ("initializer_range", "options.alpha_init", "options.sliding_rope_")

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        check_scaling(config.options["sliding_rope_scaling"], "model.options.sliding_rope_scaling")
        if min(config.options["alpha_init"], config.options["sliding_rope_theta"]) <= 0:
            raise ModelError("model.options: alpha_init and sliding_rope_theta must be positive numbers")
        if config.qkv_bias:
            raise ModelError("model.qkv_bias: cannot be combined with model.variant dory; remove one of them")

    @classmethod
    def attention_of(cls, config: ModelConfig, layer: int) -> LayerAttention:
        if config.is_sliding(layer) if config.layer_types else (layer + 1) % _FULL_EVERY:
            rope = config.options["sliding_rope_theta"], config.options["sliding_rope_scaling"]
            return LayerAttention(config.sliding_window or _WINDOW, *rope)
        return LayerAttention(None, config.rope_theta, config.rope_scaling)

    @classmethod
    def build_final_norm(cls, config: ModelConfig) -> nn.Module:
        return Unit()

    @classmethod
    def build_head(cls, config: ModelConfig) -> Head:
        return ScaledHead(config)

    def loop(self, x: Tensor, state: LoopState, core: Core) -> Tensor:
        return core(unit(x) + unit(state.anchor))
