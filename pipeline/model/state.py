"""What passes from one loop to the next, and the ways in which a caller can steer a pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .block import AttentionInputs, Mask, Modulation
from .errors import ModelError

Part = Literal["prelude", "core", "coda"]


class Site(NamedTuple):
    """One execution of one block."""

    part: Part
    layer: int  # within the part
    loop: int  # loops completed before this execution
    depth: int  # blocks executed before this execution
    repeat: int = 0  # executions of this block earlier in this loop


class KeyValueCache(Protocol):
    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new tokens' keys and values, [batch, heads, length, head_dim], and return all to attend to."""


# Called in place of each block with the block's input and a function that runs it. Returns the output to go on with.
Tap = Callable[[Site, Tensor, Callable[[Tensor], Tensor]], Tensor]
# Called in place of a run of a part's blocks, with the number and the modulation of each.
StandIn = Callable[[Part, Tensor, AttentionInputs, Sequence[tuple[int, Modulation]]], Tensor]


class Core(Protocol):
    def __call__(self, x: Tensor, layers: Sequence[int] | None = None) -> Tensor:
        """Run the core's layers, or just these, in this order."""


@dataclass(frozen=True)
class Context:
    """Everything optional about a pass. The default is plain causal attention from position 0."""

    positions: Tensor | None = None  # [batch or 1, length], not counting padding
    mask: Mask | None = None  # replaces the causal mask
    cache: KeyValueCache | None = None
    tap: Tap | None = None
    stand_in: StandIn | None = None
    noise_keys: Tensor | None = None  # int64 [batch]; by default model.noise_seed, or random in training mode
    places: Tensor | None = None  # of all keys, cached and new, for windows. By default a cache's columns are positions
    kernel_at: Callable[[Site], Mask] | None = None  # in place of `mask`, another kernel for each executed block

    @classmethod
    def padded(cls, attention_mask: Tensor, new_tokens: int, cache: KeyValueCache | None = None) -> "Context":
        """A context for the last `new_tokens`, from an `attention_mask` that is 0 at padding, as in transformers."""
        real = attention_mask.bool()
        keys = torch.arange(real.shape[1], device=real.device)
        queries = keys[-new_tokens:, None]
        # Padding attends to itself, because a fully masked row gives NaN in some kernels.
        mask = (real[:, None, None, :] & (keys <= queries)) | (keys == queries)
        places = (real.cumsum(1) - 1).clamp(min=0)
        return cls(positions=places[:, -new_tokens:], mask=mask, cache=cache, places=places)


@dataclass(frozen=True)
class LoopState:
    hidden: Tensor  # h_ℓ, [batch, length, width]. Injection and the diagnostics see this tensor
    anchor: Tensor  # h₀, the prelude's output
    earlier: tuple[Tensor, ...]  # h_{ℓ−1}, h_{ℓ−2}, ... as far as the history window reaches; never h₀
    loop: int  # ℓ
    path: tuple[int, ...]  # the relative size of each planned loop's time step
    attention: Mapping[Part, Sequence[AttentionInputs]]  # for each layer
    context: Context
    depth: int = 0  # blocks executed so far
    carries: Mapping[str, Any] = field(default_factory=dict)  # the variant's own state, and each extension's
    owner: str = "variant"

    @property
    def rotation(self) -> tuple[Tensor, Tensor]:
        """The cosines and sines of the core's first layer."""
        return self.attention["core"][0][:2]

    @property
    def carry(self) -> Any:
        """What `first_carry` or the last `loop` returned. Never change it in place: other passes may start from it."""
        return self.carries.get(self.owner)

    @property
    def clock(self) -> tuple[float, float]:
        """t and Δ of the next loop."""
        if not self.path:
            raise ModelError("state.clock: a variant that reads it must set is_time_conditioned = True")
        if self.loop >= len(self.path):
            raise ModelError(f"loops: a time-conditioned model cannot run past the {len(self.path)} loops planned")
        total = sum(self.path)
        return sum(self.path[: self.loop]) / total, self.path[self.loop] / total


TRUNCATION = 3.0


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's step and finaliser, on int64 that wraps around."""
    x = x + (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shift(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)


@dataclass(frozen=True)
class Noise:
    """A pure function of (key, position, channel): no device, batch, padding or cache can change a draw."""

    keys: Tensor  # [batch], int64
    positions: Tensor  # [batch or 1, length]
    width: int

    def normal(self, truncated: bool = False) -> Tensor:
        """Standard normal draws, [batch, length, width], optionally cut at ±3."""
        tokens = _mix(_mix(self.keys)[:, None] + self.positions)
        bits = _shift(_mix(tokens[..., None] + torch.arange(self.width, device=tokens.device)), 40)
        uniform = (2 * bits + 1 - 2**24).float() / 2**24  # exact in fp32, and strictly inside (−1, 1)
        mass = math.erf(TRUNCATION / math.sqrt(2)) if truncated else 1.0
        return math.sqrt(2) * torch.erfinv(mass * uniform)
