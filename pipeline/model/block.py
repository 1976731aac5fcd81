"""One transformer layer. The residual stream is fp32 whatever the branches compute in."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from .layers import MLP, Attention, AttentionInputs, RMSNorm

if TYPE_CHECKING:
    from .config import ModelConfig

ATTENTION, FEED_FORWARD = 0, 1


class Modulation(NamedTuple):
    """g and σ in u + g ⊙ Branch((1 + σ) ⊙ N(u)). Each is [2, 1] or [2, width], attention first; None is no effect."""

    gate: Tensor | None = None
    scale: Tensor | None = None

    def scaled(self, normed: Tensor, branch: int) -> Tensor:
        return normed if self.scale is None else normed * (1 + self.scale[branch])

    def gated(self, update: Tensor, branch: int) -> Tensor:
        return update if self.gate is None else update * self.gate[branch]


class Block(nn.Module):
    """Llama's and Qwen3's pre-norm layer."""

    weighted_norms = True
    qk_bias = False

    def __init__(self, config: "ModelConfig") -> None:
        super().__init__()
        self.self_attn = Attention(config, self.qk_bias)
        self.mlp = MLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, self.weighted_norms)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, self.weighted_norms)

    def forward(self, x: Tensor, inputs: AttentionInputs, modulation: Modulation) -> Tensor:
        update = self.self_attn(modulation.scaled(self.input_layernorm(x), ATTENTION), inputs)
        x = x + modulation.gated(update, ATTENTION)
        update = self.mlp(modulation.scaled(self.post_attention_layernorm(x), FEED_FORWARD))
        return x + modulation.gated(update, FEED_FORWARD)
