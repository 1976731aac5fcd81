"""A variant with a state of its own: each loop starts from attention over the prelude's output and all earlier loops'.

looped check qwen/4x7 plugins=[examples/depth_attention.py] model.variant=depth_attention
"""

import torch
from torch import Tensor, nn

from pipeline.extend import VARIANTS, Core, LoopState, ModelConfig, RMSNorm, Variant, log_value


@VARIANTS.add("depth_attention")
class DepthAttention(Variant):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.query = nn.Parameter(torch.zeros(config.hidden_size))
        self.key_norm = RMSNorm(config.hidden_size, config.rms_norm_eps, weighted=False)

    def first_carry(self, state: LoopState) -> tuple[Tensor, ...]:
        return ()  # the states before the present one

    def loop(self, x: Tensor, state: LoopState, core: Core) -> tuple[Tensor, tuple[Tensor, ...]]:
        sources = torch.stack((*state.carry, x))  # [sources, batch, length, width]
        weights = (self.key_norm(sources) * self.query).sum(-1).softmax(0)
        log_value("weight_of_latest", weights[-1])
        return core((weights[..., None] * sources).sum(0)), (*state.carry, x)
