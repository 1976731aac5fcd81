"""Loops that start as no-ops, so that a pretrained model can loop and still be its parent at step 0.

The first loop runs as it is. Each later one computes h + m⊙(Core(h) − h), with one vector m that starts at zero.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .config import ModelConfig
from .errors import ModelError
from .registry import EXTENSIONS
from .state import Core, LoopState
from .variants import Extension


@EXTENSIONS.add("loop_mix")
class LoopMix(Extension):
    @classmethod
    def settle(cls, key: str, value: Any) -> bool:
        if value is not True:
            raise ModelError(f"{key}: must be true or false, not {value!r}")
        return value

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        """These change the state outside the mix, so a loop with m = 0 would be no no-op."""
        others = {
            "model.loop_norm": config.loop_norm,
            f"model.variant {config.variant}": config.part("variant").norm_after_loop,
        }
        for other in filter(others.get, others):
            raise ModelError(f"model.loop_mix: cannot be combined with {other}; remove one of them")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.zeros(config.hidden_size))

    def loop(self, x: Tensor, state: LoopState, core: Core) -> Tensor:
        # From the state and not from x, so that what is injected is mixed in too.
        return state.hidden + self.weight * (core(x) - state.hidden) if state.loop else core(x)
