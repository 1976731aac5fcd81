"""How the state moves from one loop to the next."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


def measure_geometry(states: Sequence[Tensor], at_horizon: Tensor) -> dict[str, Tensor]:
    """Each sequence's mean over its tokens, [batch, loops], given h₀ … h_r and h_K."""
    horizon_variance = _variance(at_horizon)
    loops = []
    for before, after in pairwise(states):
        before, after = before.double(), after.double()
        variance = _variance(after)
        per_token = {
            "angle": _angle(before, after),
            "relative_update": _ratio((after - before).norm(dim=-1), before.norm(dim=-1)),
            "variance": variance,
            "horizon_variance": horizon_variance,
            "variance_ratio": _ratio(variance, horizon_variance),
        }
        loops.append({name: values.mean(-1) for name, values in per_token.items()})
    return {name: torch.stack([loop[name] for loop in loops], dim=1) for name in loops[0]}


def _angle(first: Tensor, second: Tensor) -> Tensor:
    """arccos of the cosine, in a form that stays accurate as the state converges and the cosine rounds to 1."""
    first, second = F.normalize(first, dim=-1), F.normalize(second, dim=-1)
    return 2 * torch.atan2((first - second).norm(dim=-1), (first + second).norm(dim=-1))


def _variance(hidden: Tensor) -> Tensor:
    return hidden.double().var(-1, correction=0)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0, numerator / denominator)
