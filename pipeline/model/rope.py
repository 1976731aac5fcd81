"""Rotary positions, with the scalings that transformers knows under the same names and keys."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .constants import constant
from .errors import ModelError, check_choice

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# For each scaling, the keys that it needs and those that it may have.
SCALING_KEYS = {
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH), ()),
    "linear": (("factor",), ()),
    "proportional": ((), ("factor", "partial_rotary_factor")),
    "yarn": (
        ("factor", _ORIGINAL_LENGTH),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}
Scaling = Mapping[str, Any] | None


def check_scaling(scaling: Scaling, key: str = "model.rope_scaling") -> dict[str, Any] | None:
    if scaling is None:
        return None
    kind = scaling.get("rope_type") if isinstance(scaling, dict) else None
    check_choice(f"{key}: its rope_type", kind, SCALING_KEYS)
    needed, allowed = SCALING_KEYS[str(kind)]
    if not {*needed} <= (given := scaling.keys() - {"rope_type"}) <= {*needed, *allowed}:
        optional = f", and may have {', '.join(allowed)}" if allowed else ""
        raise ModelError(f"{key}: must be null, or {kind} needs {', '.join(needed) or 'no key'}{optional}")
    if not all(
        isinstance(scaling[name], int | float) and 0 < scaling[name] < math.inf for name in given - {"truncate"}
    ):
        raise ModelError(f"{key}: {', '.join(sorted(given - {'truncate'}))} must be positive numbers")
    if kind == "llama3" and scaling["low_freq_factor"] >= scaling["high_freq_factor"]:
        raise ModelError(f"{key}: low_freq_factor must be below high_freq_factor")
    if scaling.get("partial_rotary_factor", 1) > 1:
        raise ModelError(f"{key}: partial_rotary_factor must be at most 1")
    return dict(scaling)


def frequencies(head_dim: int, theta: float, scaling: Scaling) -> tuple[float, ...]:
    """Radians per position for each pair of channels, from the CPU so that every device gets the same bits."""
    return tuple(_frequencies(head_dim, theta, scaling).tolist())


def _frequencies(head_dim: int, theta: float, scaling: Scaling) -> Tensor:
    pairs = torch.arange(head_dim // 2, dtype=torch.float32, device="cpu")
    plain = 1.0 / theta ** (2 * pairs / head_dim)
    if scaling is None:
        return plain
    kind, factor = scaling["rope_type"], scaling.get("factor", 1)
    if kind in ("linear", "proportional"):
        return plain.where(pairs < scaling.get("partial_rotary_factor", 1) * head_dim // 2, 0) / factor
    # Both slow the pairs that turn rarely within the original length, and blend those in between.
    if kind == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((scaling[_ORIGINAL_LENGTH] / (2 * math.pi / plain) - low) / (high - low)).clamp(0, 1)
    else:
        first, last = (
            head_dim / 2 * math.log(scaling[_ORIGINAL_LENGTH] / (2 * math.pi * turns), theta)
            for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
        )
        first, last = (math.floor(first), math.ceil(last)) if scaling.get("truncate", True) else (first, last)
        first, last = max(first, 0), min(last, head_dim - 1)
        kept = 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
    return (1 - kept) * plain / factor + kept * plain


def rotation(rates: tuple[float, ...], scaling: Scaling, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [batch, length, 1, head_dim / 2]. They are not stored, so no model cast can round them."""
    angles = positions[..., None, None].float() * constant(rates, torch.float32, positions.device)
    if scaling is None or scaling["rope_type"] != "yarn":
        return angles.cos(), angles.sin()
    size = _yarn_size(scaling)
    return size * angles.cos(), size * angles.sin()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    swapped = heads.roll(heads.shape[-1] // 2, -1)  # whole rows are faster than their halves, above all backwards
    return heads * torch.cat((cos, cos), -1) + swapped * torch.cat((-sin, sin), -1)


def _yarn_size(scaling: Mapping[str, Any]) -> float:
    """YaRN lengthens queries and keys, so that attention stays as sharp over more positions."""
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    if "mscale" in scaling and "mscale_all_dim" in scaling:
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth
