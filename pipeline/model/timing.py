"""Time conditioning: gates that depend on where a loop lies on the path from t = 0 to 1."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from .block import Modulation
from .layers import at_least_fp32
from .scheme import Registry, Scheme

if TYPE_CHECKING:
    from .config import ModelConfig

FEATURES = 8


class Gates(NamedTuple):
    loop: Tensor | None = None  # g in h + g·(y − h)
    blocks: Sequence[Modulation] | None = None  # one for each core layer


class TimeScheme(Scheme):
    def forward(self, t: float, delta: float) -> Gates:
        """The gates of the loop that starts at time `t` and lasts `delta`."""
        raise NotImplementedError

    def hidden_matrices(self) -> list[nn.Parameter]:
        return []

    def macs_per_token(self) -> int:
        return 0  # gates are computed once a loop, for all tokens


def dot_features(weights: Tensor, t: float, delta: float) -> Tensor:
    """weights · ψ(t, Δ) over the last axis."""
    angle = math.pi * t
    psi = (t, delta, t * t, delta * delta, t * delta, math.sin(angle), math.cos(angle) - 1, math.sin(2 * angle))
    weights = at_least_fp32(weights)
    # non_blocking, or each loop would wait for the GPU to drain.
    return (weights * torch.tensor(psi, dtype=weights.dtype).to(weights.device, non_blocking=True)).sum(-1)


TIME: Registry[TimeScheme] = Registry()


@TIME.add("loop_gate")
class LoopGate(TimeScheme):
    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        self.q = nn.Parameter(torch.zeros(FEATURES))

    def forward(self, t: float, delta: float) -> Gates:
        return Gates(loop=1 + dot_features(self.q, t, delta))


@TIME.add("branch_gate")
class BranchGate(TimeScheme):
    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        self.q = nn.Parameter(torch.zeros(config.shape.core, 2, FEATURES))

    def forward(self, t: float, delta: float) -> Gates:
        return Gates(blocks=[Modulation(gate) for gate in 1 + dot_features(self.q, t, delta)[..., None]])


@TIME.add("adaln")
class AdaLN(TimeScheme):
    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        self.gate = nn.Parameter(torch.zeros(config.shape.core, 2, config.hidden_size, FEATURES))
        self.scale = nn.Parameter(torch.zeros_like(self.gate))

    def forward(self, t: float, delta: float) -> Gates:
        gates, scales = 1 + dot_features(self.gate, t, delta), dot_features(self.scale, t, delta)
        return Gates(blocks=[Modulation(gate, scale) for gate, scale in zip(gates, scales, strict=True)])
