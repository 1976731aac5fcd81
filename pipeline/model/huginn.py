"""Huginn (Geiping et al.): a random first state, the input injected at every loop, and norms around each branch."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block import Block, Modulation
from .initial import InitialScheme
from .layers import AttentionInputs, RMSNorm
from .noise import TRUNCATION, Noise
from .variant import Variant, refuse_conditioning

if TYPE_CHECKING:
    from .config import ModelConfig
    from .looped_lm import LoopedLM


class SandwichBlock(Block):
    qk_bias = True

    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        self.attention_output_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp_output_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, inputs: AttentionInputs, modulation: Modulation) -> Tensor:
        x = self.attention_output_layernorm(x + self.self_attn(self.input_layernorm(x), inputs))
        return self.mlp_output_layernorm(x + self.mlp(self.post_attention_layernorm(x)))


class ConcatInitial(InitialScheme):
    """A·[s; e]."""

    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.empty(config.hidden_size, 2 * config.hidden_size))

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return F.linear(torch.cat((hidden, anchor), dim=-1), self.weight.to(hidden.dtype))


def _sigma(config: "ModelConfig") -> float:
    return math.sqrt(2 / (5 * config.hidden_size))


class Huginn(Variant):
    block = SandwichBlock
    defaults: ClassVar[dict[str, Any]] = {"tie_word_embeddings": True, "rope_theta": 50_000.0, "rope_scaling": None}
    norm_before_coda = True

    def check(self, config: "ModelConfig") -> None:
        refuse_conditioning(config)

    def initial(self, config: "ModelConfig") -> InitialScheme:
        return ConcatInitial(config)

    def initialise(self, model: "LoopedLM") -> None:
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2 and not parameter.is_meta:
                std = _sigma(model.config)
                if name.endswith(("o_proj.weight", "down_proj.weight")):
                    std /= math.sqrt(2 * model.layout.executed_depth())
                nn.init.trunc_normal_(parameter, std=std, a=-TRUNCATION * std, b=TRUNCATION * std)

    def scale_embedding(self, embedded: Tensor) -> Tensor:
        return embedded * math.sqrt(embedded.shape[-1])

    def first_state(self, config: "ModelConfig", anchor: Tensor, noise: Noise, training: bool) -> Tensor:
        return math.sqrt(config.hidden_size) * _sigma(config) * noise.normal(truncated=True).to(anchor.dtype)
