"""A low-rank adapter for each loop, so that loops which share a core may still differ. They start as no-ops.

Loop ℓ computes Core(x) + B_ℓ·A_ℓ·x. Beyond K, the last loop's adapter serves again.
"""

from typing import Any, ClassVar

from torch import Tensor, nn

from .block import Linear
from .config import ModelConfig
from .errors import ModelError
from .registry import VARIANTS
from .state import Core, LoopState
from .variants import Variant

_HIGHEST_RANK = 2**14


def _low_rank(width: int, rank: int) -> nn.Module:
    return nn.Sequential(Linear(width, rank, std=width**-0.5), Linear(rank, width, std=0))


@VARIANTS.add("loop_lora", yields=True)
class LoopLoRA(Variant):
    declared_options: ClassVar[dict[str, Any]] = {"rank": 8}

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        if not 1 <= config.options["rank"] <= _HIGHEST_RANK:
            raise ModelError(f"model.options.rank: must be from 1 to {_HIGHEST_RANK:,}")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width, rank = config.hidden_size, config.options["rank"]
        self.adapters = nn.ModuleList(_low_rank(width, rank) for _ in range(config.shape.loops))

    def loop(self, x: Tensor, state: LoopState, core: Core) -> Tensor:
        return core(x) + self.adapters[min(state.loop, len(self.adapters) - 1)](x)
