"""Several residual streams between loops (hyper-connections), as in kschwethelm/looped-lm-scaling.

y = N(Core(Σ α_i·X_i)), and then X_i ← Σ M_ij·X_j + β_i·y. Each loop has its own α, M and β. The coda takes Σ X_i.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .block import RMSNorm
from .config import ModelConfig
from .errors import ModelError
from .registry import EXTENSIONS
from .state import Core, LoopState
from .variants import Extension, Variant, refuse_conditioning

_MOST = 64


class Mixing(nn.Module):
    def __init__(self, count: int, loop: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.eye(count)[loop % count].clone())
        self.beta = nn.Parameter(torch.ones(count))
        self.mix = nn.Parameter(torch.eye(count))


@EXTENSIONS.add("lanes")
class Lanes(Extension):
    @classmethod
    def settle(cls, key: str, value: Any) -> int | None:
        if type(value) is not int or not 1 <= value <= _MOST:
            raise ModelError(f"{key}: must be a whole number from 1 to {_MOST}, not {value!r}")
        return value if value > 1 else None

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        """What acts on the state between loops would not reach the streams."""
        refuse_conditioning(config, "model.lanes", loop_norm=False, state_noise=config.state_noise, time=config.time)
        variant = config.part("variant")
        others = {
            "model.time loop_gate": config.time == "loop_gate",
            "model.loop_mix": "loop_mix" in config.extensions,
            f"model.variant {config.variant}": variant.norm_after_loop or variant.initial is not Variant.initial,
        }
        for other in filter(others.get, others):
            raise ModelError(f"model.lanes: cannot be combined with {other}; remove one of them")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.count = config.extensions["lanes"]
        self.loops = nn.ModuleList(Mixing(self.count, loop) for loop in range(config.shape.loops))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def first_carry(self, state: LoopState) -> Tensor:
        """The streams, [lanes, batch, length, width]."""
        return state.hidden.expand(self.count, -1, -1, -1)

    def loop(self, x: Tensor, state: LoopState, core: Core) -> tuple[Tensor, Tensor]:
        last = min(self.count, len(self.loops))  # beyond K, these loops' weights take turns
        beyond = state.loop - len(self.loops)
        weights: Any = self.loops[state.loop if beyond < 0 else beyond % last - last]
        # Sums, not products: autocast leaves them in fp32.
        streams = state.carry
        y = self.norm(core((weights.alpha[:, None, None, None] * streams).sum(0)))
        mixed = sum(column[:, None, None, None] * each for column, each in zip(weights.mix.T, streams, strict=True))
        streams = mixed + weights.beta[:, None, None, None] * y
        return streams.sum(0), streams

    def hidden_matrices(self) -> list[nn.Parameter]:
        return []

    def undecayed(self) -> list[nn.Parameter]:
        return list(self.loops.parameters())
