"""Adapters around the core. The paper's all start as plain BaseLoop.

Initial-state injection is I(h, h₀), at every loop. History injection adds Σ B_j(h_{ℓ−j} − h_ℓ), with one map per lag.
Time conditioning is gates that depend on where a loop lies on the path from t = 0 to 1.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block import Modulation, RMSNorm, at_least_fp32
from .config import ModelConfig
from .constants import constant
from .registry import HISTORY, INITIAL, TIME
from .state import Noise


class Scheme(nn.Module):
    """An adapter around the core. The loop calls it outside autocast, with fp32 states."""

    # If true, the scheme is called under training's autocast, and must keep its output in fp32 itself.
    mixed_precision: ClassVar[bool] = False
    # Its keys in `config.options`, with their defaults. Once a part declares some, an unknown key is refused.
    declared_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The matrices that multiply the state. Muon trains them."""
        return [parameter for parameter in self.parameters() if parameter.ndim == 2]

    def macs_per_token(self) -> int:
        """The least multiply-adds of one loop, for a kernel of your own. torch's products are counted as they run."""
        return 0

    def undecayed(self) -> list[nn.Parameter]:
        """The parameters that weight decay must leave alone."""
        return []


class InitialScheme(Scheme):
    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        """The core's input, given the state and the prelude's output."""
        raise NotImplementedError

    def first_state(self, hidden: Tensor, noise: Noise) -> Tensor:
        """The state before the first loop, given the variant's."""
        return hidden


@INITIAL.add("scalar")
class ScalarInitial(InitialScheme):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.alpha = nn.Parameter(torch.zeros(1))  # not 0-d: DeepSpeed cannot clip those

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return hidden + self.alpha * anchor


@INITIAL.add("channel")
class ChannelInitial(InitialScheme):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.a = nn.Parameter(torch.ones(config.hidden_size))
        self.b = nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return self.a * hidden + self.b * anchor


@INITIAL.add("residual_channel")
class ResidualChannelInitial(InitialScheme):
    """`channel`, but weight decay pulls the state's factor to 1 instead of 0."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.delta_a = nn.Parameter(torch.zeros(config.hidden_size))
        self.b = nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return hidden + self.delta_a * hidden + self.b * anchor


@INITIAL.add("dense")
class DenseInitial(InitialScheme):
    mixed_precision = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.w_h = nn.Parameter(torch.eye(config.hidden_size))
        self.w_0 = nn.Parameter(torch.zeros(config.hidden_size, config.hidden_size))

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        w_h, w_0 = self.w_h.to(hidden.dtype), self.w_0.to(hidden.dtype)
        if not torch.is_autocast_enabled(hidden.device.type):
            return F.linear(hidden, w_h) + F.linear(anchor, w_0)
        # Only what differs from the identity is rounded, so the state passes through whole.
        return hidden + F.linear(hidden, w_h - torch.eye(len(w_h), device=w_h.device)) + F.linear(anchor, w_0)


@INITIAL.add("dense_random")
class RandomDenseInitial(DenseInitial):
    """`dense` as McLeish et al. start it in a pretrained model: random maps, and a first state of faint noise."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        for matrix in (self.w_h, self.w_0):
            nn.init.uniform_(matrix, -((2 * config.hidden_size) ** -0.5), (2 * config.hidden_size) ** -0.5)

    def first_state(self, hidden: Tensor, noise: Noise) -> Tensor:
        return 0.008704 * noise.normal(truncated=True).to(hidden.dtype)


@INITIAL.add("parcae")
class ParcaeInitial(InitialScheme):
    """exp(−Δ⊙A)⊙h + Δ⊙B·N(h₀), with Δ = softplus(dt_bias) and A = exp(A_log). It does not start as BaseLoop."""

    mixed_precision = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.A_log = nn.Parameter(torch.zeros(width))
        self.dt_bias = nn.Parameter(torch.full((width,), math.log(math.sqrt(5) - 1)))  # a decay of √(1/5)
        self.B = nn.Parameter(torch.eye(width))
        self.norm = RMSNorm(width, config.rms_norm_eps)

    @property
    def decay(self) -> Tensor:
        """The state's decay. The clamps keep it strictly inside (0, 1) in fp32 too."""
        rate = F.softplus(at_least_fp32(self.dt_bias)) * at_least_fp32(self.A_log).clamp(max=80).exp()
        return torch.exp(-rate.clamp(1e-6, 80))

    def forward(self, hidden: Tensor, anchor: Tensor) -> Tensor:
        return self.decay * hidden + F.softplus(self.dt_bias) * F.linear(self.norm(anchor), self.B.to(hidden.dtype))

    def hidden_matrices(self) -> list[nn.Parameter]:
        return []

    def undecayed(self) -> list[nn.Parameter]:
        return [self.A_log, self.dt_bias, self.B]


class HistoryScheme(Scheme):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        shape = self.lag_shape(config.hidden_size)
        self.lags = nn.ParameterList(nn.Parameter(torch.zeros(shape)) for _ in range(config.history_window))

    def lag_shape(self, width: int) -> tuple[int, ...]:
        raise NotImplementedError

    def map(self, lag: Tensor, difference: Tensor) -> Tensor:
        return lag * difference

    def forward(self, x: Tensor, hidden: Tensor, earlier: tuple[Tensor, ...]) -> Tensor:
        """`x` plus the history term. `earlier` runs from lag 1, and is shorter than the window in the first loops."""
        for lag, past in zip(self.lags, earlier, strict=False):
            x = x + self.map(lag, past - hidden)
        return x


@HISTORY.add("scalar")
class ScalarHistory(HistoryScheme):
    def lag_shape(self, width: int) -> tuple[int, ...]:
        return (1,)


@HISTORY.add("channel")
class ChannelHistory(HistoryScheme):
    def lag_shape(self, width: int) -> tuple[int, ...]:
        return (width,)


@HISTORY.add("dense")
class DenseHistory(HistoryScheme):
    mixed_precision = True

    def lag_shape(self, width: int) -> tuple[int, ...]:
        return (width, width)

    def map(self, lag: Tensor, difference: Tensor) -> Tensor:
        return F.linear(difference, lag.to(difference.dtype))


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


def dot_features(weights: Tensor, t: float, delta: float) -> Tensor:
    """weights · ψ(t, Δ) over the last axis."""
    angle = math.pi * t
    psi = (t, delta, t * t, delta * delta, t * delta, math.sin(angle), math.cos(angle) - 1, math.sin(2 * angle))
    weights = at_least_fp32(weights)
    return (weights * constant(psi, weights.dtype, weights.device)).sum(-1)


@TIME.add("loop_gate")
class LoopGate(TimeScheme):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.q = nn.Parameter(torch.zeros(FEATURES))

    def forward(self, t: float, delta: float) -> Gates:
        return Gates(loop=1 + dot_features(self.q, t, delta))


@TIME.add("branch_gate")
class BranchGate(TimeScheme):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.q = nn.Parameter(torch.zeros(config.shape.core, 2, FEATURES))

    def forward(self, t: float, delta: float) -> Gates:
        return Gates(blocks=[Modulation(gate) for gate in 1 + dot_features(self.q, t, delta)[..., None]])


@TIME.add("adaln")
class AdaLN(TimeScheme):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.gate = nn.Parameter(torch.zeros(config.shape.core, 2, config.hidden_size, FEATURES))
        self.scale = nn.Parameter(torch.zeros_like(self.gate))

    def forward(self, t: float, delta: float) -> Gates:
        gates, scales = 1 + dot_features(self.gate, t, delta), dot_features(self.scale, t, delta)
        return Gates(blocks=[Modulation(gate, scale) for gate, scale in zip(gates, scales, strict=True)])


INITIAL.base, HISTORY.base, TIME.base = InitialScheme, HistoryScheme, TimeScheme
