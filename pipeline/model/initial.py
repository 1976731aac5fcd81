"""Initial-state injection: I(h, h₀), at every loop. Each scheme starts as I = h."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .scheme import Registry, Scheme

if TYPE_CHECKING:
    from .config import ModelConfig


class InitialScheme(Scheme):
    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        """The core's input, given the state and the prelude's output."""
        raise NotImplementedError


INITIAL: Registry[InitialScheme] = Registry()


@INITIAL.add("scalar")
class ScalarInitial(InitialScheme):
    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        self.alpha = nn.Parameter(torch.zeros(1))  # not 0-d: DeepSpeed cannot clip those

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return hidden + self.alpha * anchor


@INITIAL.add("channel")
class ChannelInitial(InitialScheme):
    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        self.a = nn.Parameter(torch.ones(config.hidden_size))
        self.b = nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return self.a * hidden + self.b * anchor


@INITIAL.add("residual_channel")
class ResidualChannelInitial(InitialScheme):
    """`channel`, but weight decay pulls the state's factor to 1 instead of 0."""

    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        self.delta_a = nn.Parameter(torch.zeros(config.hidden_size))
        self.b = nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return hidden + self.delta_a * hidden + self.b * anchor


@INITIAL.add("dense")
class DenseInitial(InitialScheme):
    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        self.w_h = nn.Parameter(torch.eye(config.hidden_size))
        self.w_0 = nn.Parameter(torch.zeros(config.hidden_size, config.hidden_size))

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return F.linear(hidden, self.w_h.to(hidden.dtype)) + F.linear(anchor, self.w_0.to(hidden.dtype))
