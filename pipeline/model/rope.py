"""Rotary positions. Angles are recomputed in fp32 for each input, so no cast of the model can round them."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .errors import ModelError

if TYPE_CHECKING:
    from .config import ModelConfig

_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def check_scaling(scaling: dict[str, Any] | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    is_llama3 = isinstance(scaling, dict) and scaling.get("rope_type") == "llama3"
    if not is_llama3 or set(scaling) != {"rope_type", *_LLAMA3_KEYS}:
        raise ModelError(f"model.rope_scaling: must be null, or have rope_type: llama3 and {', '.join(_LLAMA3_KEYS)}")
    if not all(isinstance(scaling[key], int | float) and 0 < scaling[key] < math.inf for key in _LLAMA3_KEYS):
        raise ModelError(f"model.rope_scaling: {', '.join(_LLAMA3_KEYS)} must be positive numbers")
    if scaling["low_freq_factor"] >= scaling["high_freq_factor"]:
        raise ModelError("model.rope_scaling: low_freq_factor must be below high_freq_factor")
    return dict(scaling)


def frequencies(config: "ModelConfig") -> Tensor:
    """Radians per position for each pair of channels, on the CPU so that every device gets the same bits."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu") / config.head_dim
    plain = 1.0 / config.rope_theta**exponents
    if config.rope_scaling is None:
        return plain
    # Llama 3.1 slows the pairs that turn rarely within the original length, and blends those in between.
    factor, low, high, original_length = (config.rope_scaling[key] for key in _LLAMA3_KEYS)
    turns = original_length / (2 * math.pi / plain)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * plain / factor + kept * plain


def rotation(config: "ModelConfig", positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [batch, length, 1, head_dim / 2]."""
    angles = positions[..., None, None].float() * frequencies(config).to(positions.device, non_blocking=True)
    return angles.cos(), angles.sin()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
