"""What passes from one loop to the next, and the ways in which a caller can steer a pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .errors import ModelError

Part = Literal["prelude", "core", "coda"]


class Site(NamedTuple):
    """One execution of one block."""

    part: Part
    layer: int  # within the part
    loop: int  # loops completed before it
    depth: int  # blocks executed before it


class KeyValueCache(Protocol):
    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new tokens' keys and values, [batch, heads, length, head_dim], and return all to attend to."""


# Called in place of each block with the block's input and a function that runs it. Returns the output to go on with.
Tap = Callable[[Site, Tensor, Callable[[Tensor], Tensor]], Tensor]


@dataclass(frozen=True)
class Context:
    """Everything optional about a pass. The default is plain causal attention from position 0."""

    positions: Tensor | None = None  # [batch or 1, length], not counting padding
    mask: Tensor | None = None  # bool [batch, 1, length, keys], True where a token may look; replaces the causal mask
    cache: KeyValueCache | None = None
    tap: Tap | None = None
    noise_keys: Tensor | None = None  # int64 [batch]; by default model.noise_seed, or random in training mode

    @classmethod
    def padded(cls, attention_mask: Tensor, new_tokens: int, cache: KeyValueCache | None = None) -> "Context":
        """For the last `new_tokens` of a batch whose `attention_mask` is 0 at padding, as in transformers."""
        real = attention_mask.bool()
        keys = torch.arange(real.shape[1], device=real.device)
        queries = keys[-new_tokens:, None]
        # Padding looks at itself, because a row with nothing to look at gives NaN in some kernels.
        mask = (real[:, None, None, :] & (keys <= queries)) | (keys == queries)
        return cls(positions=(real.cumsum(1) - 1).clamp(min=0)[:, -new_tokens:], mask=mask, cache=cache)


@dataclass(frozen=True)
class LoopState:
    hidden: Tensor  # h_ℓ, [batch, length, width]
    anchor: Tensor  # h₀, the prelude's output
    earlier: tuple[Tensor, ...]  # h_{ℓ−1}, h_{ℓ−2}, ... as far as the history window reaches; never h₀
    loop: int  # ℓ
    path: tuple[int, ...]  # the relative size of each planned loop's time step
    rotation: tuple[Tensor, Tensor]
    context: Context

    @property
    def clock(self) -> tuple[float, float]:
        """t and Δ of the next loop."""
        if self.loop >= len(self.path):
            raise ModelError(f"loops: a time-conditioned model cannot run past the {len(self.path)} loops planned")
        total = sum(self.path)
        return sum(self.path[: self.loop]) / total, self.path[self.loop] / total
