"""A scheme: each token decides how much of the prelude's output to add at each loop.

looped check qwen/4x7 plugins=[examples/gated.py] model.initial=gated model.options.gate_bias=-2
"""

import torch
from torch import Tensor, nn

from pipeline.extend import INITIAL, InitialScheme, ModelConfig


@INITIAL.add("gated")
class Gated(InitialScheme):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.bias = config.options.get("gate_bias", 0.0)
        self.gate = nn.Parameter(torch.zeros(config.hidden_size))
        self.scale = nn.Parameter(torch.zeros(config.hidden_size))  # zero, so that it starts as BaseLoop

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        opening = torch.sigmoid((hidden * self.gate).sum(-1, keepdim=True) + self.bias)
        return hidden + opening * self.scale * anchor
