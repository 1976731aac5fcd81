"""State noise as a pure function of (key, position, channel).

No generator is involved, so neither the device, the batch, padding nor a cache can change a draw.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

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
